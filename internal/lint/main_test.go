package main

import (
	"go/parser"
	"go/token"
	"testing"
)

func TestAHeaderMayRunOnlyWhatItTests(t *testing.T) {
	for header, want := range map[string]bool{
		"if ok":                          false,
		"if err := f(); err != nil":      false,
		"if v, ok := m[k]; ok":           false,
		"if p.err = f(); p.err != nil":   false,
		"if a, b := f(), g(); a != b":    false,
		"switch v := f(); v":             false,
		"if f(); ok":                     true,
		"if n++; n > 3":                  true,
		"if x = f(); ok":                 true,
		"if p.x = f(); p.y":              true,
		"if a, b = f(), g(); a":          true,
		"if ok {} else if x = f(); done": true,
		"switch x = f(); y":              true,
	} {
		file, err := parser.ParseFile(token.NewFileSet(), "", "package p; func _() { "+header+" {} }", 0)
		if err != nil {
			t.Fatal(err)
		}
		if got := len(foldedHeaders(file)) > 0; got != want {
			t.Errorf("%s: reported %v, want %v", header, got, want)
		}
	}
}
