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

func TestTwoStatementsMayNotShareALine(t *testing.T) {
	for body, want := range map[string]int{
		"f()\ng()":                        0,
		"defer func() { f() }()":          0,
		"for i := 0; i < 3; i++ { f() }":  0,
		"if err := f(); err != nil {}":    0,
		`f("a; b")`:                       0,
		"f(); g(); h()":                   2,
		"f(\n); g()":                      1,
		"defer func() { f(); g() }()":     1,
		"if f(func() { g(); h() }) {}":    1,
		"switch {\ncase ok: f(); g()\n}":  1,
		"select {\ncase <-c: f(); g()\n}": 1,
	} {
		files := token.NewFileSet()
		file, err := parser.ParseFile(files, "", "package p; func _() { "+body+" }", 0)
		if err != nil {
			t.Fatal(err)
		}
		if got := len(sharedLines(files, file)); got != want {
			t.Errorf("%q: reported %d statements, want %d", body, got, want)
		}
	}
}
