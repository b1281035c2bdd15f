package pattern

import (
	"slices"
	"strings"
	"testing"
)

func TestListsMatchWholeNames(t *testing.T) {
	names := []string{"a", "aa", "aaa", "ab", "orders.v1", "orders-v1"}
	for list, want := range map[string]string{
		"a":             "a",
		"a.*":           "a aa aaa ab",
		"a|ab":          "a ab",
		" a , ab, ":     "a ab", //nolint:gocritic // As people type it.
		"a{2,3},ab":     "aa aaa ab",
		"orders.v1":     "orders.v1",
		"orders[.,-]v1": "orders.v1 orders-v1",
		"":              "",
	} {
		l, err := Parse(list)
		got := strings.Join(slices.DeleteFunc(slices.Clone(names), func(n string) bool { return !l.Match(n) }), " ")
		if err != nil || got != want {
			t.Errorf("%q matches %q, %v; want %q", list, got, err, want)
		}
	}
}

func TestBadPatternsAreNamed(t *testing.T) {
	for list, want := range map[string]string{"*": "write .*", "a)|(b": `"a)|(b"`, "ok,(?!x)": `"(?!x)"`} {
		if _, err := Parse(list); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want an error with %s", list, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(`a{1,2}, b\,c,[`)
	f.Fuzz(func(t *testing.T, list string) {
		l, _ := Parse(list)
		for _, p := range l {
			if p.String() == "" || !strings.Contains(list, p.String()) {
				t.Fatalf("%q yields the pattern %q", list, p)
			}
		}
	})
}

func FuzzCheckTopic(f *testing.F) {
	f.Add(`(a b|c{0,2})[^ ]+`, "cx")
	f.Add(`a b`, "a b")
	f.Fuzz(func(t *testing.T, text, name string) {
		p, err := Compile(text)
		legal := name != "" && strings.Trim(name, topicCharacters) == ""
		if err == nil && legal && p.Match(name) && CheckText(p) == nil && CheckTopic(p) != nil {
			t.Fatalf("%q matches %q, and is refused", text, name)
		}
	})
}
