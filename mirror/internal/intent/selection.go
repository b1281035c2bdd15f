package intent

import (
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/pattern"
	"github.com/kmirror/kmirror/protocol"
)

// Pick returns, sorted, the names that patterns select. A name for which byNameOnly reports true is selected by nothing but itself;
// byNameOnly may be nil. Every pattern must select something, and where says among what, for the error.
func Pick(patterns, names []string, byNameOnly func(string) bool, where string) ([]string, error) {
	list, err := pattern.Parse(patterns...)
	if err != nil {
		return nil, protocol.Errorf(kerr.InvalidRequest, "%w", err)
	}
	if len(list) == 0 {
		return nil, protocol.Errorf(kerr.InvalidRequest, "no topic is named")
	}
	picked := map[string]bool{}
	known := make(map[string]bool, len(names))
	for _, name := range names {
		known[name] = true
	}
	for _, p := range list {
		if p.IsName() && known[p.String()] { // A swap names thousands.
			picked[p.String()] = true
			continue
		}
		found := false
		for _, name := range names {
			if p.Match(name) && (p.IsName() || byNameOnly == nil || !byNameOnly(name)) {
				picked[name] = true
				found = true
			}
		}
		if !found {
			return nil, protocol.Errorf(kerr.UnknownTopicOrPartition, "no topic %s matches %q", where, p)
		}
	}
	return slices.Sorted(maps.Keys(picked)), nil
}

// Named returns the names that patterns give in full, which Pick has accepted.
func Named(patterns []string) map[string]bool {
	list, _ := pattern.Parse(patterns...)
	named := map[string]bool{}
	for _, p := range list {
		if p.IsName() {
			named[p.String()] = true
		}
	}
	return named
}

// OnlyNames reports whether each of patterns gives names in full.
func OnlyNames(patterns []string) bool {
	list, err := pattern.Parse(patterns...)
	return err == nil && !slices.ContainsFunc(list, func(p pattern.Pattern) bool { return !p.IsName() })
}

// Select returns the topics of a mirror that patterns select, by name. With skipRemoved, a topic that has been removed from the
// mirror is selected only by its own name.
func (v *View) Select(mirror string, patterns []string, skipRemoved bool) ([]*Topic, error) {
	byNameOnly := func(name string) bool { return skipRemoved && v.Topics[name].Removed() }
	names, err := Pick(patterns, Names(v.TopicsOf(mirror)), byNameOnly, fmt.Sprintf("in mirror %q", mirror))
	if err != nil {
		return nil, err
	}
	topics := make([]*Topic, len(names))
	for i, name := range names {
		topics[i] = v.Topics[name]
	}
	return topics, nil
}

// Awaits reports whether some mirror would discover a topic of this name on its source.
func (s *Store) Awaits(topic string) bool {
	v := s.View()
	for name, m := range v.Mirrors {
		if m.Settings.Topics.Match(topic) && !v.Disarmed(name) {
			return true
		}
	}
	return false
}
