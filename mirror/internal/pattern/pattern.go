// Package pattern matches whole names against the lists that operators write in flags and settings.
//
// An item that could be a topic's name matches only itself, so that "orders.v1" never takes "orders-v1" along.
package pattern

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A Pattern is a name, or a regular expression in Go's syntax.
type Pattern struct {
	text string
	re   *regexp.Regexp // Nil for a name.
}

func (p Pattern) String() string { return p.text }

// IsName reports whether p matches only its own text.
func (p Pattern) IsName() bool { return p.re == nil }

// Match reports whether p matches all of name.
func (p Pattern) Match(name string) bool {
	return name == p.text || p.re != nil && p.re.MatchString(name)
}

// A List matches what any of its patterns does.
type List []Pattern

// Match reports whether some pattern matches all of name.
func (l List) Match(name string) bool {
	return slices.ContainsFunc(l, func(p Pattern) bool { return p.Match(name) })
}

// Parse reads lists of patterns. Commas separate them, except inside brackets or after a backslash.
func Parse(lists ...string) (List, error) {
	var all List
	for _, list := range lists {
		for _, text := range Split(list) {
			p, err := Compile(text)
			if err != nil {
				return nil, err
			}
			all = append(all, p)
		}
	}
	return all, nil
}

// Compile reads one pattern.
func Compile(text string) (Pattern, error) {
	if !strings.ContainsAny(text, `\+*?()|[]{}^$`) {
		return Pattern{text: text}, nil
	}
	re, err := regexp.Compile(text) // Alone first, or "a)|(b" would escape the anchors.
	if err == nil {
		re, err = regexp.Compile(`^(?:` + text + `)$`)
	}
	switch {
	case err != nil && strings.HasPrefix(text, "*"):
		return Pattern{}, fmt.Errorf("%q is not a regular expression: write .* for any text", text)
	case err != nil:
		return Pattern{}, fmt.Errorf("%q is not a regular expression in Go's syntax: %w", text, err)
	}
	return Pattern{text, re}, nil
}

// Split cuts a list at its commas, except those inside brackets or after a backslash, and drops empty items.
func Split(list string) []string {
	var items []string
	depth := 0
	start := 0
	for i := 0; i < len(list); i++ {
		switch list[i] {
		case '\\':
			i++
		case '(', '[', '{':
			depth++
		case ')', ']', '}':
			depth = max(0, depth-1)
		case ',':
			if depth == 0 {
				items = append(items, strings.TrimSpace(list[start:i]))
				start = i + 1
			}
		}
	}
	items = append(items, strings.TrimSpace(list[start:]))
	return slices.DeleteFunc(items, func(item string) bool { return item == "" })
}
