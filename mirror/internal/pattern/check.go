package pattern

// This file finds patterns that parse, and that cannot match what their author meant. A filter is not tried on anything when it is
// set, so such a pattern would select nothing without a word.

import (
	"fmt"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
)

var (
	// quoted finds a quote at either end, also inside the brackets of a JSON list.
	quoted = regexp.MustCompile("^\\[?[\"'`“”‘’]|[\"'`“”‘’]\\]?$")
	// commented finds the start of a comment, which a properties file has only on a line of its own.
	commented = regexp.MustCompile(`(^|\s)(#|//|!)|\s;`)
)

// CheckText refuses a pattern that has taken in quotes or a comment. It is for names that may hold any character, as a group's may.
func CheckText(p Pattern) error {
	switch {
	case commented.MatchString(p.text):
		return fmt.Errorf(`%q would match only a name with that comment in it; if that is meant, write the mark in brackets, as [#]`, p)
	case quoted.MatchString(p.text):
		return fmt.Errorf(`%s would match only a name with those quotes in it; remove them or, if they are meant, write \x22 or \x27`, p)
	}
	return nil
}

// CheckTopic is CheckText for the names of topics. It also refuses a pattern that needs a character which no topic's name has.
func CheckTopic(p Pattern) error {
	if err := CheckText(p); err != nil {
		return err
	}
	text := p.text
	if p.IsName() {
		text = regexp.QuoteMeta(text)
	}
	if re, err := syntax.Parse(text, syntax.Perl); err != nil || !canMatchTopic(re) {
		return fmt.Errorf("%q matches no topic, whose name has only letters, digits, '.', '_' and '-'; separate patterns with commas", p)
	}
	return nil
}

const topicCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

// canMatchTopic reports false only if all that re matches has some character outside topicCharacters.
func canMatchTopic(re *syntax.Regexp) bool {
	cannot := func(sub *syntax.Regexp) bool { return !canMatchTopic(sub) }
	switch re.Op {
	case syntax.OpLiteral:
		return strings.Trim(string(re.Rune), topicCharacters) == ""
	case syntax.OpCharClass:
		for bounds := range slices.Chunk(re.Rune, 2) {
			if strings.ContainsFunc(topicCharacters, func(r rune) bool { return bounds[0] <= r && r <= bounds[1] }) {
				return true
			}
		}
		return false
	case syntax.OpConcat, syntax.OpCapture, syntax.OpPlus:
		return !slices.ContainsFunc(re.Sub, cannot)
	case syntax.OpRepeat:
		return re.Min == 0 || canMatchTopic(re.Sub[0])
	case syntax.OpAlternate:
		return slices.ContainsFunc(re.Sub, canMatchTopic)
	}
	return true
}
