package mirrormsg

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"sync"
)

// A layout is the fields of one structure, with those of its embedded structs in line.
type layout struct {
	ordered []field // As declared.
	tagged  []field // By tag.
}

type field struct {
	name  string
	index []int
	since int16  // The first version that has the field, if it is not tagged.
	tag   uint32 // If it is tagged.
}

// layoutCache holds each reflect.Type's *layout, which never changes.
var layoutCache sync.Map

// layoutOf reads a struct's declaration. It panics on a wire tag that it does not know, which any test of the message shows.
func layoutOf(t reflect.Type) *layout {
	if cached, ok := layoutCache.Load(t); ok {
		return cached.(*layout)
	}
	l := new(layout)
	for _, declared := range reflect.VisibleFields(t) {
		f := field{name: declared.Name, index: declared.Index}
		switch option := declared.Tag.Get("wire"); {
		case declared.Anonymous || option == "-":
		case option == "" || scans(option, "since=%d", &f.since):
			l.ordered = append(l.ordered, f)
		case scans(option, "tag=%d", &f.tag):
			l.tagged = append(l.tagged, f)
		default:
			panic(fmt.Sprintf("%s.%s has the unknown wire tag %q", t, declared.Name, option))
		}
	}
	slices.SortFunc(l.tagged, func(a, b field) int { return cmp.Compare(a.tag, b.tag) })
	layoutCache.Store(t, l)
	return l
}

func scans(text, format string, into any) bool {
	_, err := fmt.Sscanf(text, format, into)
	return err == nil
}

// isEmpty reports whether v is what a receiver takes a missing field for.
func isEmpty(v reflect.Value) bool {
	return v.IsZero() || v.Kind() == reflect.Slice && v.Len() == 0
}
