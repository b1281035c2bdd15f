package props

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Type is the kind of value that a setting takes.
type Type int8

// The types of settings. An Int has 32 bits, and a List is separated by commas.
const (
	String Type = iota
	Bool
	Int
	Long
	Double
	List
	Password
)

// A Def defines one setting.
type Def struct {
	Name    string
	Type    Type
	Default string
	Doc     string
	// Dynamic settings can change without a restart.
	Dynamic bool
	// Min and Max are inclusive bounds of a number. If both are 0 it is unbounded.
	// A Max below Min leaves only the lower bound.
	Min, Max int64
	// OneOf lists the values allowed, in any case. It applies to each item of a List.
	OneOf []string
	// Check is given the trimmed value once the other rules have passed.
	Check func(string) error
	// Fallback names the broker settings that supply the default of a topic or
	// group setting, in order of precedence.
	Fallback []string
}

// A Schema is an immutable set of definitions.
type Schema struct {
	byName map[string]*Def
	sorted []Def
}

// NewSchema joins lists of definitions. Of two with one name, the later stands.
func NewSchema(defs ...[]Def) *Schema {
	latest := map[string]Def{}
	for _, d := range slices.Concat(defs...) {
		latest[d.Name] = d
	}
	s := &Schema{byName: make(map[string]*Def, len(latest))}
	s.sorted = slices.SortedFunc(maps.Values(latest), func(a, b Def) int { return strings.Compare(a.Name, b.Name) })
	for i := range s.sorted {
		s.byName[s.sorted[i].Name] = &s.sorted[i]
	}
	return s
}

// Lookup returns the definition of name.
func (s *Schema) Lookup(name string) (Def, bool) {
	if d := s.byName[name]; d != nil {
		return *d, true
	}
	return Def{}, false
}

// Defs returns every definition, sorted by name.
func (s *Schema) Defs() []Def { return slices.Clone(s.sorted) }

// All yields what Defs returns, without a copy.
func (s *Schema) All() iter.Seq[Def] { return slices.Values(s.sorted) }

// Suggest returns the defined name that an undefined one is a near miss of: at most two
// edits away (one for a short name), apart from case and "_" or "-" written for ".".
func (s *Schema) Suggest(name string) (string, bool) {
	if s.byName[name] != nil {
		return "", false
	}
	typed := strings.NewReplacer("_", ".", "-", ".").Replace(strings.ToLower(name))
	best := ""
	limit := 2
	if len(typed) < 7 {
		limit = 1
	}
	for _, d := range s.sorted {
		if gap := len(d.Name) - len(typed); gap > limit || -gap > 3*limit {
			continue // Too far apart, even if the extra characters take three bytes each.
		}
		if distance := levenshtein.ComputeDistance(typed, d.Name); distance <= limit {
			best = d.Name
			limit = distance - 1
		}
	}
	return best, best != ""
}

// Check reports whether name is defined and may take value.
func (s *Schema) Check(name, value string) error {
	d := s.byName[name]
	if d == nil {
		if near, ok := s.Suggest(name); ok {
			return fmt.Errorf("unknown setting %q; did you mean %q?", name, near)
		}
		return fmt.Errorf("unknown setting %q", name)
	}
	value = trim(value)
	err := d.checkType(value)
	if err == nil && d.Check != nil {
		err = d.Check(value)
	}
	switch {
	case err == nil:
		return nil
	case d.Type == Password:
		return fmt.Errorf("invalid value for %s: %w", name, err)
	case strings.Contains(value, " #"):
		return fmt.Errorf("invalid value %.200q for %s: %w (a comment needs a line of its own)", value, name, err)
	}
	return fmt.Errorf("invalid value %.200q for %s: %w", value, name, err)
}

func (d *Def) checkType(value string) error {
	switch d.Type {
	case Bool:
		if !strings.EqualFold(value, "true") && !strings.EqualFold(value, "false") {
			return errors.New("must be true or false")
		}
	case Int:
		return d.checkInteger(value, math.MinInt32, math.MaxInt32)
	case Long:
		return d.checkInteger(value, math.MinInt64, math.MaxInt64)
	case Double:
		f, err := strconv.ParseFloat(value, 64)
		lo, hi := d.bounds(math.MinInt64, math.MaxInt64)
		if err != nil || math.IsNaN(f) || f < float64(lo) || f > float64(hi) {
			return errors.New("must be a number" + rangeText(lo, hi))
		}
	case List:
		for _, item := range split(value) {
			if err := d.checkChoice(item); err != nil {
				return fmt.Errorf("each item %w", err)
			}
		}
	case String, Password:
		return d.checkChoice(value)
	}
	return nil
}

func (d *Def) checkInteger(value string, lo, hi int64) error {
	lo, hi = d.bounds(lo, hi)
	if n, err := strconv.ParseInt(value, 10, 64); err != nil || n < lo || n > hi {
		return errors.New("must be a whole number" + rangeText(lo, hi))
	}
	return nil
}

// bounds narrows the range of the type to that of the definition.
func (d *Def) bounds(lo, hi int64) (int64, int64) {
	if d.Min == 0 && d.Max == 0 {
		return lo, hi
	}
	if d.Max >= d.Min {
		hi = min(hi, d.Max)
	}
	return max(lo, d.Min), hi
}

func rangeText(lo, hi int64) string {
	switch {
	case hi < math.MaxInt64:
		return fmt.Sprintf(" from %d to %d", lo, hi)
	case lo > math.MinInt64:
		return fmt.Sprintf(", at least %d", lo)
	}
	return ""
}

func (d *Def) checkChoice(value string) error {
	if _, ok := d.choice(value); !ok && len(d.OneOf) > 0 {
		return fmt.Errorf("must be one of %s", strings.Join(d.OneOf, ", "))
	}
	return nil
}

// choice returns value as OneOf spells it, or unchanged if it is not there.
func (d *Def) choice(value string) (string, bool) {
	if d != nil {
		for _, c := range d.OneOf {
			if strings.EqualFold(c, value) {
				return c, true
			}
		}
	}
	return value, false
}
