package settings

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// No test can start the containers, so this one at least checks what they and the service would be given.
func TestPackagedSettingsResolve(t *testing.T) {
	read := func(name string) string {
		text, err := os.ReadFile("../../../packaging/" + name)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	cases := []string{read("server.properties"), regexp.MustCompile(`(?m)^CMD.*`).FindString(read("Dockerfile"))}
	services, shared, _ := strings.Cut(read("compose.yaml"), "content: |")
	for _, node := range strings.Split(services, "command:")[1:] {
		cases = append(cases, node+shared)
	}
	if len(cases) != 5 {
		t.Fatalf("found %d sets of settings, want 5", len(cases))
	}
	for _, text := range cases {
		given := map[string]string{}
		for _, pair := range regexp.MustCompile(`([a-z.]+)=([^\s"]+)`).FindAllStringSubmatch(strings.ReplaceAll(text, "--override=", ""), -1) {
			given[pair[1]] = pair[2]
		}
		if node, err := Resolve(Broker(), given); err != nil || len(node.Ignored) > 0 || given["listeners"] == "" {
			t.Errorf("%v: ignored %v, error %v", given, node.Ignored, err)
		}
	}
}
