// Package manual keeps the generated parts of docs/ true to the code. A part lies between the comments
// "Generated: NAME" and "End", and `make docs` rewrites them all.
//
// It exists for kmirror's own tests.
package manual

import (
	"flag"
	"fmt"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kmirror/kmirror/protocol/props"
)

var rewrite = flag.Bool("rewrite-docs", false, "rewrite the generated parts of docs/")

// Check fails the test unless the named part of a page holds text.
func Check(t *testing.T, path, name, text string) {
	t.Helper()
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	begin, end := "<!-- Generated: "+name+" -->\n", "<!-- End -->"
	before, rest, _ := strings.Cut(string(page), begin)
	have, after, found := strings.Cut(rest, end)
	if !found {
		t.Fatalf("%s lacks %q, or its %q", path, begin, end)
	} else if *rewrite {
		err = os.WriteFile(path, []byte(before+begin+text+end+after), 0o600)
	} else if diff := cmp.Diff(text, have); diff != "" {
		err = fmt.Errorf("%s is out of date; run make docs (-code +page):\n%s", path, diff)
	}
	if err != nil {
		t.Error(err)
	}
}

// SettingsTable renders definitions in the order of their names.
func SettingsTable(defs ...[]props.Def) string {
	var table strings.Builder
	table.WriteString("| Setting | Default | Takes | Meaning |\n|---|---|---|---|\n")
	for _, d := range props.NewSchema(defs...).Defs() {
		meaning := strings.NewReplacer("_", `\_`, "*", `\*`, "|", `\|`, "<", `\<`).Replace(d.Doc)
		fmt.Fprintf(&table, "| `%s` | %s | %s | %s |\n", d.Name, defaultOf(d), takes(d), meaning)
	}
	return table.String()
}

func code(words ...string) string {
	return strings.ReplaceAll("`"+strings.Join(words, "`, `")+"`", "``", "empty")
}

func defaultOf(d props.Def) string {
	var parts []string
	if len(d.Fallback) == 1 && d.Fallback[0] == d.Name {
		parts = append(parts, "the broker's")
	} else if len(d.Fallback) > 0 {
		parts = append(parts, code(d.Fallback...))
	}
	switch {
	case d.Default == fmt.Sprint(int64(math.MaxInt64)):
		parts = append(parts, "2^63-1")
	case d.Default != "" && len(d.Default) < 40:
		parts = append(parts, code(d.Default))
	case d.Default != "":
		parts = append(parts, code(strings.Split(d.Default, ",")...))
	}
	return strings.Join(parts, ", else ")
}

func takes(d props.Def) string {
	text := map[props.Type]string{
		props.String: "text", props.Bool: "boolean", props.Int: "int", props.Long: "long", props.Double: "number",
		props.List: "list", props.Password: "secret",
	}[d.Type]
	switch {
	case len(d.OneOf) > 0 && d.Type == props.List:
		text = "list of " + code(d.OneOf...)
	case len(d.OneOf) > 0:
		text = code(d.OneOf...)
	case d.Min == 0 && d.Max == 0, d.Min == math.MinInt32, d.Min == math.MinInt64:
	case d.Max < d.Min || d.Max >= math.MaxInt32:
		text += fmt.Sprintf(", from %d", d.Min)
	default:
		text += fmt.Sprintf(", %d to %d", d.Min, d.Max)
	}
	if d.Dynamic {
		text += "; live"
	}
	return text
}
