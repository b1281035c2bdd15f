package props

import (
	"math"
	"strconv"
	"strings"
	"time"
)

// Values reads settings from layers of maps, which it neither copies nor changes.
// A getter returns the zero value for a setting that is undefined or does not
// parse, so check settings where they come in, and read those whose names are fixed with [Decode].
type Values struct {
	schema *Schema
	layers []map[string]string
}

// Values returns a view in which the first layer that has a key wins, and then the key's default.
func (s *Schema) Values(layers ...map[string]string) Values { return Values{s, layers} }

func (v Values) def(name string) *Def {
	if v.schema == nil {
		return nil
	}
	return v.schema.byName[name]
}

// IsSet reports whether a layer has the setting.
func (v Values) IsSet(name string) bool {
	for _, layer := range v.layers {
		if _, ok := layer[name]; ok {
			return true
		}
	}
	return false
}

func (v Values) text(name string) string {
	for _, layer := range v.layers {
		if value, ok := layer[name]; ok {
			return trim(value)
		}
	}
	if d := v.def(name); d != nil {
		return d.Default
	}
	return ""
}

// String returns a setting of any type as trimmed text. A choice is spelled as in [Def.OneOf].
func (v Values) String(name string) string {
	value, _ := v.def(name).choice(v.text(name))
	return value
}

// Bool returns a Bool setting.
func (v Values) Bool(name string) bool { return strings.EqualFold(v.text(name), "true") }

// Int returns an Int setting.
func (v Values) Int(name string) int { return int(max(math.MinInt, min(v.Long(name), math.MaxInt))) }

// Int32 returns an Int setting.
func (v Values) Int32(name string) int32 {
	return int32(max(math.MinInt32, min(v.Long(name), math.MaxInt32)))
}

// Long returns an Int or Long setting.
func (v Values) Long(name string) int64 {
	n, _ := strconv.ParseInt(v.text(name), 10, 64)
	return n
}

// Float returns a Double setting.
func (v Values) Float(name string) float64 {
	f, _ := strconv.ParseFloat(v.text(name), 64)
	return f
}

// List returns the trimmed, non-empty items of a List setting. Choices are spelled as in [Def.OneOf].
func (v Values) List(name string) []string {
	items := split(v.text(name))
	d := v.def(name)
	for i := range items {
		items[i], _ = d.choice(items[i])
	}
	return items
}

// Millis returns a number of milliseconds as a duration, saturating at about 292 years either way.
func (v Values) Millis(name string) time.Duration { return v.duration(name, time.Millisecond) }

func (v Values) duration(name string, unit time.Duration) time.Duration {
	limit := math.MaxInt64 / int64(unit)
	switch n := v.Long(name); {
	case n > limit:
		return math.MaxInt64
	case n < -limit:
		return math.MinInt64
	default:
		return time.Duration(n) * unit
	}
}

// trim removes what Java's String.trim does: spaces and control characters.
func trim(s string) string { return strings.TrimFunc(s, func(r rune) bool { return r <= ' ' }) }

func split(list string) []string {
	var items []string
	for item := range strings.SplitSeq(list, ",") {
		if item = trim(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}
