package consistency

// This file decides which units are dropped.

import (
	"maps"
	"slices"
)

// A stream is batches of which a failover keeps a prefix: those of a partition, or one group's in __consumer_offsets.
type stream struct {
	Partition Partition
	group     string
}

func (p *piece) streams() (streams []stream) {
	if len(p.Piece.Offsets) == 0 {
		return []stream{{Partition: p.in.Partition}}
	}
	for _, o := range p.Piece.Offsets {
		if s := (stream{p.in.Partition, o.Key.Group}); !slices.Contains(streams, s) {
			streams = append(streams, s)
		}
	}
	return streams
}

// A verdict is what becomes of the units.
type verdict struct {
	// cuts has the first COMMIT that is dropped from a stream, and holes the first data.
	cuts, holes map[stream]int64
	// unproven has the producers of units that should be dropped and may not be.
	unproven map[int64]bool
	// repeats says that a unit stays although it has read what is dropped.
	repeats bool
}

// decide drops, until nothing changes, each unit that is not whole or that depends on a dropped one. Each producer's units are in order.
func decide(units []*unit) verdict {
	v := verdict{cuts: map[stream]int64{}, holes: map[stream]int64{}, unproven: map[int64]bool{}}
	for again := true; again; {
		again = false
		fallen := map[int64]bool{}
		for _, u := range units {
			if !u.dropped && v.judge(u, fallen[u.producer()]) {
				v.drop(u)
				again = true
			}
			if u.dropped {
				fallen[u.producer()] = true
			}
		}
	}
	return v
}

// judge reports whether u is to be dropped, and notes if it should be and may not.
func (v *verdict) judge(u *unit, followsDropped bool) bool {
	behind := followsDropped || slices.ContainsFunc(u.commits, v.isBehindCut)
	read := slices.ContainsFunc(u.commits, v.hasReadHole)
	switch {
	case u.whole && !behind && !read:
	case u.young || u.single && behind:
		return true
	case !u.whole || behind:
		v.unproven[u.producer()] = true
	default:
		v.repeats = true
	}
	return false
}

func (v *verdict) isBehindCut(p *piece) bool {
	return slices.ContainsFunc(p.streams(), func(s stream) bool {
		cut, isCut := v.cuts[s]
		return isCut && p.Piece.Last > cut
	})
}

func (v *verdict) hasReadHole(p *piece) bool {
	return slices.ContainsFunc(p.Piece.Offsets, func(o Offset) bool {
		hole, hasHole := v.holes[stream{Partition: o.Key.Partition}]
		return hasHole && o.Offset > hole
	})
}

func (v *verdict) drop(u *unit) {
	u.dropped = true
	for _, p := range u.commits {
		for _, s := range p.streams() {
			lower(v.cuts, s, p.Piece.Marker.Offset)
			lower(v.holes, s, p.Piece.First)
		}
	}
}

func lower[K comparable](offsets map[K]int64, key K, offset int64) {
	if old, present := offsets[key]; !present || offset < old {
		offsets[key] = offset
	}
}

// A component is the producers and the streams that their pieces tie together.
type component struct {
	producers map[int64]bool
	streams   map[stream]bool
	inputs    map[string]bool // The topics whose offsets they commit.
}

func componentsOf(pieces []*piece) (components []component) {
	streamsOf := map[int64]map[stream]bool{}
	producersOf := map[stream][]int64{}
	inputsOf := map[int64][]Offset{}
	for _, p := range pieces {
		inputsOf[p.Piece.Producer] = append(inputsOf[p.Piece.Producer], p.Piece.Offsets...)
		if streamsOf[p.Piece.Producer] == nil {
			streamsOf[p.Piece.Producer] = map[stream]bool{}
		}
		for _, s := range p.streams() {
			if !streamsOf[p.Piece.Producer][s] {
				streamsOf[p.Piece.Producer][s] = true
				producersOf[s] = append(producersOf[s], p.Piece.Producer)
			}
		}
	}
	seen := map[int64]bool{}
	for _, first := range slices.Sorted(maps.Keys(streamsOf)) {
		c := component{producers: map[int64]bool{}, streams: map[stream]bool{}, inputs: map[string]bool{}}
		for queue := []int64{first}; len(queue) > 0; queue = queue[1:] {
			producer := queue[0]
			if seen[producer] {
				continue
			}
			seen[producer] = true
			c.producers[producer] = true
			for _, o := range inputsOf[producer] {
				c.inputs[o.Key.Partition.Topic] = true
			}
			for s := range streamsOf[producer] {
				if !c.streams[s] {
					c.streams[s] = true
					queue = append(queue, producersOf[s]...)
				}
			}
		}
		if len(c.producers) > 0 {
			components = append(components, c)
		}
	}
	return components
}

// names returns the component's topics and groups, each in order.
func (c component) names() (topics, groups []string) {
	topics = slices.Collect(maps.Keys(c.inputs))
	for s := range c.streams {
		if s.group == "" {
			topics = append(topics, s.Partition.Topic)
		} else {
			groups = append(groups, s.group)
		}
	}
	return distinct(topics), distinct(groups)
}

func distinct(names []string) []string {
	slices.Sort(names)
	return slices.Compact(names)
}
