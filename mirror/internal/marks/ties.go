package marks

// This file remembers which topics transactions tie together. A guarantee holds for them only if they fail over by one plan.

import (
	"maps"
	"slices"

	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
)

// maxUnmirrored bounds the topics that a plan names as written to and not copied.
const maxUnmirrored = 100

// joinComponents returns sets of topics that do not overlap, each in order. It leaves out the topics that are not held.
func joinComponents(components [][]string, held func(topic string) bool) (joined [][]string) {
	setOf := map[string]*[]string{}
	for _, component := range components {
		set := new([]string)
		for _, topic := range component {
			members := []string{topic}
			if other := setOf[topic]; other == set || !held(topic) {
				continue
			} else if other != nil {
				members = *other
			}
			for _, member := range members {
				setOf[member] = set
			}
			*set = append(*set, members...)
		}
	}
	for _, topic := range slices.Sorted(maps.Keys(setOf)) {
		if set := setOf[topic]; len(*set) > 1 {
			joined = append(joined, slices.Sorted(slices.Values(*set)))
			*set = nil
		}
	}
	return joined
}

// noteUnmirrored adds to names the topics that a transaction has written to along with a mirrored one, and that the mirror lacks.
func noteUnmirrored(names []string, states []consistency.State, held func(topic string) bool) []string {
	names = slices.DeleteFunc(slices.Clone(names), held)
	for _, s := range states {
		if !slices.ContainsFunc(s.Partitions, func(p consistency.Partition) bool { return held(p.Topic) }) {
			continue
		}
		for _, p := range s.Partitions {
			if !held(p.Topic) && p.Topic != commitsTopic && !slices.Contains(names, p.Topic) && len(names) < maxUnmirrored {
				names = append(names, p.Topic)
			}
		}
	}
	return names
}

// parted returns the topics of a mirror that are tied to one which has failed over by another plan than that with the given header.
func parted(v *intent.View, mirror string, h header) map[string]bool {
	topics := map[string]bool{}
	for _, component := range h.Summary.Components {
		var earlierStop int64 // The last request that failed one of them over by another plan.
		for _, name := range component {
			t := v.Topics[name]
			if t == nil || t.Entry.Mirror != mirror || !t.Removed() {
				continue
			}
			if plan := t.Entry.Plan; plan == nil || !plan.Promoted && plan.Serial != h.Serial {
				earlierStop = max(earlierStop, t.Entry.Request)
			}
		}
		for _, name := range component {
			if t := v.Topics[name]; t != nil && !t.Removed() && t.Entry.AddEpoch < earlierStop {
				topics[name] = true
			}
		}
	}
	return topics
}

const partedFormat = "transactions tie %s to topics that failed over earlier, so they may be partly visible, and input skipped or repeated"
