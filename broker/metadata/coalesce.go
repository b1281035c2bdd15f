package metadata

// This file shortens a list of records. A broker's start or a failover changes every partition, and most of them in the same way.

import "slices"

// maxKinds bounds the records of one topic with which the next is compared.
const maxKinds = 32

// Coalesce returns records that have the same effect, with one for the partitions of a topic that become alike.
// They need format version 2.
func Coalesce(records []Record) []Record {
	var shorter []Record
	// These describe the records of partitions since the last of another kind. Their order matters only within a partition.
	kinds := map[string][]*PartitionRecord{}
	seen := map[PartitionID]bool{}
	for _, r := range records {
		p := r.Partition
		single := p != nil && len(p.Also) == 0
		if len(seen) > 0 && (!single || seen[PartitionID{Topic: p.Topic, Index: p.Index}]) {
			kinds = map[string][]*PartitionRecord{}
			seen = map[PartitionID]bool{}
		}
		if !single {
			shorter = append(shorter, r)
			continue
		}
		seen[PartitionID{Topic: p.Topic, Index: p.Index}] = true
		known := kinds[p.Topic]
		if i := slices.IndexFunc(known, func(kind *PartitionRecord) bool { return kind.Equal(&p.Partition) }); i >= 0 {
			known[i].Also = append(known[i].Also, p.Index)
			continue
		}
		kind := &PartitionRecord{Topic: p.Topic, Index: p.Index, Partition: p.Partition}
		shorter = append(shorter, Record{Partition: kind})
		if len(known) < maxKinds {
			kinds[p.Topic] = append(known, kind)
		}
	}
	return shorter
}

// clipped returns p with no spare room in its lists, so that partitions can share them and still be appended to.
func (p Partition) clipped() Partition {
	for _, list := range []*[]int32{&p.Replicas, &p.ISR, &p.Offline, &p.Fallback, &p.ELR, &p.LastKnownELR} {
		*list = slices.Clip(*list)
	}
	p.LostDirs = slices.Clip(p.LostDirs)
	return p
}
