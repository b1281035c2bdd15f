package consistency

// This file makes a plan. The JSON of its types is stored, so a field may be added, but never renamed or given another meaning.

import (
	"cmp"
	"maps"
	"reflect"
	"slices"

	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A Summary is what a plan says of the whole mirror.
type Summary struct {
	// Exact says that the groups get the offsets of just those transactions that are kept.
	Exact bool `json:"exact,omitzero"`
	// UnprovenProducers could not be shown to keep their transactions whole. Their components fail over uncut, with UnprovenGroups.
	UnprovenProducers []int64  `json:"unprovenProducers,omitempty"`
	UnprovenGroups    []string `json:"unprovenGroups,omitempty"`
	// Components are the sets of two or more topics that transactions tie together, as their output or their input.
	Components [][]string     `json:"components,omitempty"`
	Unknown    stored.Unknown `json:"-"`
}

// Guarantee is the one that holds for all covered partitions.
func (s Summary) Guarantee() string {
	if len(s.UnprovenProducers) > 0 {
		return mirrormsg.GuaranteeAtLeastOnce
	}
	return s.Proven()
}

// Proven is the guarantee of the partitions that are covered, and in no unproven component.
func (s Summary) Proven() string {
	if s.Exact {
		return mirrormsg.GuaranteeExactlyOnce
	}
	return mirrormsg.GuaranteeWholeTransactions
}

// A TopicPlan is one topic's part of a plan.
type TopicPlan struct {
	AddEpoch   int64           `json:"run"`
	Partitions []PartitionPlan `json:"partitions,omitempty"` // By index. Any beyond them is not covered.
	Unknown    stored.Unknown  `json:"-"`
}

// Of returns a partition's part.
func (t TopicPlan) Of(index int32) PartitionPlan {
	if int(index) < len(t.Partitions) {
		return t.Partitions[index]
	}
	return PartitionPlan{Uncovered: true}
}

// A PartitionPlan says which COMMITs a partition loses: all from Cut on, but for Keep.
type PartitionPlan struct {
	// Uncovered and Unproven each say that it loses none.
	Uncovered     bool  `json:"uncovered,omitzero"`
	Unproven      bool  `json:"unproven,omitzero"`
	Transactional bool  `json:"transactional,omitzero"`
	Rewrites      int32 `json:"rewrites,omitzero"` // The plan is void for a log with another count.

	// End is the log's at the newest mark, or an earlier one after which it has had no transactional batch.
	End int64 `json:"end,omitzero"`
	// CutBack and FromBack are the distances of Cut and From below End.
	CutBack  int64 `json:"cutBack,omitzero"`
	FromBack int64 `json:"fromBack,omitzero"`
	// Keep has the offsets of the COMMITs after Cut that are to be written again, in order.
	Keep []int64 `json:"keep,omitempty"`
	// Offsets are to be committed in the partition, by group.
	Offsets []GroupOffset  `json:"offsets,omitempty"`
	Unknown stored.Unknown `json:"-"`
}

// Cut is the first COMMIT that the plan drops, or End.
func (p PartitionPlan) Cut() int64 { return p.End - p.CutBack }

// From is at or below Cut, and below the data of every piece that is not kept.
func (p PartitionPlan) From() int64 { return p.End - p.FromBack }

// A GroupOffset is one that a failover commits.
type GroupOffset struct {
	Group    string         `json:"group"`
	Offset   int64          `json:"offset"`
	Metadata string         `json:"metadata,omitempty"`
	Unknown  stored.Unknown `json:"-"`
}

// Plan raises the floor and makes the plan for the newest mark, whose topics TakeChanges then gives. It reports false if it can make
// none yet. The last one then stands.
func (w *Window) Plan() (Summary, bool) {
	floor := w.chooseFloor()
	if floor == 0 || !w.raiseFloor(floor) {
		if !w.Transactional() {
			w.kept = w.newest
		}
		return Summary{}, false
	}
	pieces := slices.DeleteFunc(slices.Clone(w.pieces), func(p *piece) bool { return p.since > floor })
	var units []*unit
	for _, ofProducer := range byProducer(pieces) {
		units = append(units, w.unitsOf(ofProducer, floor)...)
	}
	v := decide(units)
	summary, uncut := summarize(componentsOf(pieces), v.unproven)
	summary.Exact = w.commits.exact(floor) && !v.repeats

	w.kept = w.newest
	var kept, lost []*piece
	for _, u := range units {
		switch {
		case uncut[u.producer()]:
		case u.dropped:
			lost = append(lost, u.commits...)
		default:
			kept = append(kept, u.commits...)
		}
	}
	for _, p := range lost {
		w.kept = min(w.kept, p.markerMark-1)
	}
	w.planPartitions(pieces, kept, lost, uncut)
	return summary, true
}

// summarize also returns the producers of every component that has an unproven one. To cut around it would tear more than not to.
func summarize(components []component, unproven map[int64]bool) (s Summary, uncut map[int64]bool) {
	uncut = map[int64]bool{}
	for _, c := range components {
		topics, groups := c.names()
		if len(topics) > 1 && !slices.ContainsFunc(s.Components, func(other []string) bool { return slices.Equal(other, topics) }) {
			s.Components = append(s.Components, topics)
		}
		if slices.ContainsFunc(slices.Collect(maps.Keys(c.producers)), func(producer int64) bool { return unproven[producer] }) {
			maps.Copy(uncut, c.producers)
			s.UnprovenGroups = append(s.UnprovenGroups, groups...)
		}
	}
	s.UnprovenProducers = slices.Sorted(maps.Keys(unproven))
	s.UnprovenGroups = distinct(s.UnprovenGroups)
	return s, uncut
}

// planPartitions renews the part of each partition that has pieces or offsets, or had, or has reported.
func (w *Window) planPartitions(pieces, kept, lost []*piece, uncut map[int64]bool) {
	plans := map[*partitionState]*PartitionPlan{}
	of := func(p *partitionState) *PartitionPlan {
		if plans[p] == nil {
			plans[p] = &PartitionPlan{Transactional: p.transactional, Rewrites: p.rewrites, End: p.end}
		}
		return plans[p]
	}
	for _, p := range pieces {
		plan := of(p.in)
		plan.Unproven = plan.Unproven || uncut[p.Piece.Producer]
		if p.Piece.Marker == nil {
			plan.FromBack = max(plan.FromBack, plan.End-p.Piece.First)
		}
	}
	for _, p := range lost {
		plan := of(p.in)
		plan.CutBack = max(plan.CutBack, plan.End-p.Piece.Marker.Offset)
		plan.FromBack = max(plan.FromBack, plan.End-p.Piece.First)
	}
	for _, p := range kept {
		if plan := of(p.in); p.Piece.Marker.Offset > plan.Cut() {
			plan.Keep = append(plan.Keep, p.Piece.Marker.Offset)
		}
	}
	for _, o := range w.commits.onTop(kept) {
		if p := w.partition(o.Key.Partition); p != nil {
			of(p).Offsets = append(of(p).Offsets, GroupOffset{Group: o.Key.Group, Offset: o.Offset, Metadata: o.Metadata})
		}
	}
	busy := slices.Collect(maps.Keys(plans))
	for p := range w.touched {
		if plans[p] == nil && w.partition(p.Partition) == p {
			w.setPlan(p, PartitionPlan{Transactional: p.transactional, Rewrites: p.rewrites, End: p.end})
		}
	}
	w.touched = map[*partitionState]bool{}
	for _, p := range busy {
		w.touched[p] = true
	}
	for p, plan := range plans {
		if w.partition(p.Partition) == p { // Or else it is of __consumer_offsets.
			w.setPlan(p, *plan)
		} else {
			delete(w.touched, p)
		}
	}
}

func (w *Window) setPlan(p *partitionState, plan PartitionPlan) {
	slices.Sort(plan.Keep)
	slices.SortFunc(plan.Offsets, func(a, b GroupOffset) int { return cmp.Compare(a.Group, b.Group) })
	if !p.covered {
		plan = PartitionPlan{Uncovered: true, Transactional: p.transactional, Offsets: plan.Offsets}
	}
	old := p.planned
	p.planned = plan
	if reflect.DeepEqual(old, plan) {
		return
	}
	old.End = plan.End
	w.changed[p.Partition.Topic] = w.changed[p.Partition.Topic] || plan.Transactional || !reflect.DeepEqual(old, plan)
}

// TakeChanges returns the topics whose part of the plan has changed since they were last given, with nil for one that has gone.
// Unless all is set it leaves out those whose old part still holds, and only makes a failover read more.
func (w *Window) TakeChanges(all bool) map[string]*TopicPlan {
	changes := map[string]*TopicPlan{}
	for name, matters := range w.changed {
		if !matters && !all {
			continue
		}
		delete(w.changed, name)
		changes[name] = nil
		if t := w.topics[name]; t != nil {
			changes[name] = &TopicPlan{AddEpoch: t.addEpoch, Partitions: make([]PartitionPlan, 0, len(t.partitions))}
			for _, p := range t.partitions {
				changes[name].Partitions = append(changes[name].Partitions, p.planned)
			}
		}
	}
	return changes
}
