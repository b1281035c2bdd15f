package intent

import (
	"hash/fnv"
	"maps"
	"slices"
)

// plansFormat is the format version from which mirrors take marks, and store plans.
const plansFormat = 2

// A mirrorIndex is what a View has of one mirror.
type mirrorIndex struct {
	topics    []*Topic // By name.
	following []*Topic // Those of them that follow the source.
	layout    uint64
}

func (v *View) indexed() map[string]mirrorIndex {
	v.indexing.Do(func() {
		v.byMirror = make(map[string]mirrorIndex, len(v.Mirrors))
		for _, name := range slices.Sorted(maps.Keys(v.Topics)) {
			t := v.Topics[name]
			index := v.byMirror[t.Entry.Mirror]
			index.topics = append(index.topics, t)
			if t.Follows() {
				index.following = append(index.following, t)
				index.layout += layoutOf(t)
			}
			v.byMirror[t.Entry.Mirror] = index
		}
	})
	return v.byMirror
}

func layoutOf(t *Topic) uint64 {
	const prime = 1099511628211 // FNV's.
	name := fnv.New64a()
	_, _ = name.Write([]byte(t.Name)) // It never fails.
	sum := (name.Sum64() ^ uint64(t.Entry.AddEpoch)) * prime
	for _, p := range t.Partitions {
		sum = (sum ^ uint64(p.Leader)) * prime
	}
	return sum
}

// Following lists, by name, a mirror's topics that are neither paused nor removed. The caller must not change the slice.
func (v *View) Following(mirror string) []*Topic { return v.indexed()[mirror].following }

// Layout is a checksum of those topics, their partitions and their leaders, which is the same on every broker.
func (v *View) Layout(mirror string) uint64 { return v.indexed()[mirror].layout }

// TakesMarks reports whether every broker is of a release that can.
func (v *View) TakesMarks() bool { return v.Image.FormatVersion() >= plansFormat }
