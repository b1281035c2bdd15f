package tests

import (
	"cmp"
	"os/exec"
	"strings"
	"testing"
)

func TestImportsPointOneWay(t *testing.T) {
	const module = "github.com/kmirror/kmirror/"
	out, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	layers := map[string]int{
		"protocol": 1, "storage": 2, "broker": 3, "mirror": 4,
		"tools": 5, "tests": 5, "internal": 5, "bench": 5, "examples": 5,
	}
	layers["internal/watch"] = 1
	layers["internal/sleep"] = 1 // The rest of internal is for tests and benchmarks.
	layer := func(path string) int { return cmp.Or(layers[path], layers[strings.Split(path, "/")[0]]) }
	lines := strings.Split(strings.TrimSpace(string(out)), "\n")
	if len(lines) < len(layers) {
		t.Fatalf("go list found only %q", lines)
	}
	for _, line := range lines {
		fields := strings.Fields(line)
		from := strings.TrimPrefix(fields[0], module)
		if layer(from) == 0 {
			t.Errorf("%s is in no layer", from)
		}
		for _, imported := range fields[1:] {
			to, ours := strings.CutPrefix(imported, module)
			switch {
			case strings.HasPrefix(to, "github.com/hashicorp/raft") && from != "broker/internal/quorum",
				ours && layer(to) > layer(from),
				ours && from == "mirror/admin" && layer(to) != layers["protocol"],
				ours && layer(from) == layers["mirror"] && layer(to) == layers["storage"]:
				t.Errorf("%s imports %s", from, to)
			}
		}
	}
}
