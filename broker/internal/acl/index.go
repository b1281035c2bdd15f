package acl

import (
	"iter"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
)

// An index finds the ACLs of a resource without looking at the others. It is immutable.
type index struct {
	source   map[metadata.ACL]string // Held so that no other map can take its address.
	patterns map[pattern][]metadata.ACL
	lengths  []int // Of the prefixes, ascending.
}

type pattern struct {
	kind     kmsg.ACLResourceType
	name     string
	prefixed bool
}

func newIndex(acls map[metadata.ACL]string) *index {
	x := &index{source: acls, patterns: map[pattern][]metadata.ACL{}}
	for acl := range acls {
		if ip, err := netip.ParseAddr(strings.Trim(acl.Host, "[]")); err == nil {
			acl.Host = ip.Unmap().String() // Java writes IPv6 addresses in full.
		}
		p := pattern{acl.ResourceType, acl.ResourceName, acl.PatternType == kmsg.ACLResourcePatternTypePrefixed}
		x.patterns[p] = append(x.patterns[p], acl)
		if p.prefixed {
			x.lengths = append(x.lengths, len(p.name))
		}
	}
	slices.Sort(x.lengths)
	x.lengths = slices.Compact(x.lengths)
	return x
}

// indexOf returns the index of an image's ACLs. Images share one map until an ACL changes.
func (a *Authorizer) indexOf(image *metadata.Image) *index {
	current := func(x *index) bool {
		return x != nil && reflect.ValueOf(x.source).UnsafePointer() == reflect.ValueOf(image.ACLs).UnsafePointer()
	}
	if x := a.index.Load(); current(x) {
		return x
	}
	a.indexing.Lock()
	defer a.indexing.Unlock()
	if !current(a.index.Load()) {
		a.index.Store(newIndex(image.ACLs))
	}
	return a.index.Load()
}

// covering yields the ACLs that are about a resource.
func (x *index) covering(kind kmsg.ACLResourceType, name string) iter.Seq[*metadata.ACL] {
	return func(yield func(*metadata.ACL) bool) {
		all := func(p pattern) bool {
			acls := x.patterns[p]
			for i := range acls {
				if !yield(&acls[i]) {
					return false
				}
			}
			return true
		}
		if !all(pattern{kind, "*", false}) || !all(pattern{kind, name, false}) {
			return
		}
		for _, n := range x.lengths {
			if n > len(name) || !all(pattern{kind, name[:n], true}) {
				return
			}
		}
	}
}
