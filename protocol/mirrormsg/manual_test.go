package mirrormsg

import (
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// layouts holds each structure's fields, as "name type", in their order on the wire.
type layouts map[string][]string

// add takes in the structures that t leads to, and returns t's name in the manual.
func (l layouts) add(t reflect.Type) string {
	switch {
	case t.Kind() == reflect.Array:
		return "uuid"
	case t == reflect.TypeFor[[]byte]():
		return "bytes"
	case t.Kind() == reflect.Slice:
		return "[]" + l.add(t.Elem())
	case t.Kind() != reflect.Struct:
		return t.Kind().String()
	}
	l[t.Name()] = nil
	for _, f := range reflect.VisibleFields(t) {
		if !f.Anonymous && f.Tag.Get("wire") != "-" {
			l[t.Name()] = append(l[t.Name()], f.Name+" "+l.add(f.Type))
		}
	}
	return t.Name()
}

func readManual(t *testing.T, page string) string {
	text, err := os.ReadFile("../../docs/" + page)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestManualListsEveryKeyAndField(t *testing.T) {
	manual, declared, documented := readManual(t, "protocol.md"), layouts{}, layouts{}
	for _, req := range Requests() {
		declared.add(reflect.TypeOf(req.ResponseKind()).Elem())
		name := strings.TrimSuffix(declared.add(reflect.TypeOf(req).Elem()), "Request")
		if !strings.Contains(manual, fmt.Sprintf("| %d | %s |", req.Key(), name)) {
			t.Errorf("the table of keys lacks %s", name)
		}
	}
	for _, block := range regexp.MustCompile("(?s)```text\n(.*?)```").FindAllStringSubmatch(manual, -1) {
		for _, structure := range regexp.MustCompile(`(?m)^(\S.*)\n((?: .*\n)*)`).FindAllStringSubmatch(block[1], -1) {
			var fields []string
			for line := range strings.Lines(structure[2]) {
				fields = append(fields, strings.Join(strings.Fields(line)[:2], " "))
			}
			for name := range strings.SplitSeq(structure[1], ", ") {
				documented[name] = fields
			}
		}
	}
	if diff := cmp.Diff(declared, documented); diff != "" {
		t.Errorf("(-declared +documented):\n%s", diff)
	}
}

func TestManualExplainsEveryKindOfCause(t *testing.T) {
	source, err := os.ReadFile("causes.go")
	kinds := regexp.MustCompile(`Cause\w+ += "(.*)"`).FindAllStringSubmatch(string(source), -1)
	if len(kinds) == 0 {
		t.Fatalf("found no kinds: %v", err)
	}
	manual := readManual(t, "troubleshooting.md")
	for _, kind := range kinds {
		if !strings.Contains(manual, "| `"+kind[1]+"` |") {
			t.Errorf("%s has no row", kind[1])
		}
	}
}
