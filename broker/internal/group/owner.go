package group

import (
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// An OwnedOffset is a commit that an owner, such as a mirror, makes on a group's behalf.
type OwnedOffset struct {
	Group string
	// Share makes Offset the start offset of a share group.
	Share     bool
	Partition metadata.PartitionID
	Offset    int64 // Or NoOffset, or Adopt.
	Metadata  string
	// Final has the offset written even if it is unchanged, so that no earlier lookup can undo it.
	Final bool `json:",omitempty"`
	// Since protects an offset that a client has written at or after this time.
	Since time.Time
	// Age is how long ago the owner began to look Offset up, and protects what the owner has written since.
	// It is not a time, so that brokers whose clocks differ hold nothing back.
	Age time.Duration
	// Delay is how much longer ago than that Offset was true. That time protects only what the owner has written as Final.
	Delay time.Duration `json:",omitempty"`
}

const (
	// NoOffset, as an Offset, deletes what the owner has written.
	NoOffset = -1
	// Adopt, as an Offset, makes what a client has written before Since count as written by the owner.
	Adopt = -2
)

// predates reports whether c was looked up before a write of the past.
func (c OwnedOffset) predates(writtenMillis int64, final bool, now time.Time) bool {
	age := c.Age
	if final {
		age += c.Delay
	}
	return now.Add(-age).UnixMilli() < writtenMillis && writtenMillis <= now.UnixMilli()
}

// An Outcome says what became of an OwnedOffset.
type Outcome int8

// The outcomes. Only Applied changes anything.
const (
	Failed    Outcome = iota // See the error.
	Applied                  // The group is at the offset now, and perhaps was before.
	Active                   // Members read the topic from another offset, or an open transaction commits the partition.
	Moved                    // A client has written the offset since the given time.
	Overtaken                // The owner has written the offset since it read this one.
)

// A Bound is the highest offset that groups may have in a partition.
type Bound struct {
	Partition metadata.PartitionID
	Offset    int64
}

// topicOf returns the topic of a partition that must exist.
func (s *shard) topicOf(id metadata.PartitionID) (*metadata.Topic, error) {
	t, _, err := s.image.Partition(id.Topic, id.Index)
	if err == nil && id.LocalID != 0 && id.LocalID != t.LocalID {
		return nil, protocol.Errorf(kerr.UnknownTopicOrPartition, "topic %.300q has been deleted and created again", id.Topic)
	}
	return t, err
}

func (s *shard) commitAsOwner(owner string, c OwnedOffset) (Outcome, error) {
	t, err := s.topicOf(c.Partition)
	if err != nil {
		return Failed, err
	}
	if err := checkLength(c.Group); err != nil {
		return Failed, err
	}
	g := s.group(c.Group)
	p := partition{t.Name, c.Partition.Index}
	defer s.reindex(g)
	switch {
	case c.Offset == NoOffset:
		return s.deleteAsOwner(g, p, owner, c), nil
	case c.Offset == Adopt:
		return Applied, s.adopt(g, p, owner, c.Since)
	case c.Offset < 0:
		return Failed, protocol.Errorf(kerr.InvalidRequest, "offset %d is negative", c.Offset)
	case c.Share:
		return s.startAsOwner(g, p, t, owner, c)
	case g.Type == shareType:
		return Failed, protocol.Errorf(kerr.GroupIDNotFound, "group %.300q is a share group here", g.id)
	}
	old, ok := s.committed(g, p)
	if ok && old.owner == "" && old.time >= c.Since.UnixMilli() {
		return Moved, nil
	}
	if ok && old.owner == owner && c.predates(old.time, old.final, s.now) {
		return Overtaken, nil
	}
	unchanged := ok && old.owner == owner && old.offset == c.Offset && old.metadata == c.Metadata
	if unchanged && !c.Final {
		return Applied, nil
	}
	if s.inUse(g, p) && !unchanged {
		return Active, nil
	}
	if err := s.checkOwnersWrite(g, p); err != nil {
		return Failed, err
	}
	s.writeOffset(g.id, p, offset{
		offset: c.Offset, leaderEpoch: -1, metadata: c.Metadata, time: s.now.UnixMilli(), owner: owner, final: c.Final, localID: t.LocalID,
	})
	return Applied, nil
}

// inUse reports whether a member may hold a partition, or a transaction is committing it.
func (s *shard) inUse(g *group, p partition) bool {
	if g.unsettled(p) || len(g.classic.pendingMembers) > 0 {
		return true
	}
	if !g.hasMembers() {
		return false
	}
	subscribed, known := s.subscriptions(g)
	return !known || subscribed[p.topic]
}

// deleteAsOwner leaves alone what anyone else has written.
func (s *shard) deleteAsOwner(g *group, p partition, owner string, c OwnedOffset) Outcome {
	kind := int16(offsetKind)
	old, _ := s.committed(g, p)
	if share := s.shareState(g, p); c.Share && share != nil {
		kind = shareKind
		old = offset{owner: share.Owner, time: share.Time, final: share.Final}
	}
	switch {
	case old.owner != owner:
	case c.predates(old.time, old.final, s.now):
		return Overtaken
	case s.inUse(g, p):
		return Active
	default:
		s.erase(partitionKey(kind, g.id, p))
	}
	return Applied
}

func (s *shard) adopt(g *group, p partition, owner string, since time.Time) error {
	if s.noRoom != nil {
		return s.noRoom
	}
	if old, ok := s.committed(g, p); ok && old.owner == "" && old.time < since.UnixMilli() {
		old.owner = owner
		s.writeOffset(g.id, p, old)
	}
	if old := s.shareState(g, p); old != nil && old.Owner == "" && old.Time < since.UnixMilli() && !s.inUse(g, p) {
		state := *old
		state.Owner = owner
		s.resetShare(g, p, state)
	}
	return nil
}

// Owned are the partitions of a topic in which a group's offset was last written by an owner.
type Owned struct {
	Group, Topic string
	Partitions   []int32
}

type ownedQuery struct {
	Topics []string // In order.
	Share  bool
}

func (s *shard) owned(owner string, q *ownedQuery) (all []Owned) {
	for _, g := range s.groups {
		byTopic := map[string][]int32{}
		add := func(p partition, writer string) {
			if _, wanted := slices.BinarySearch(q.Topics, p.topic); wanted && writer == owner {
				byTopic[p.topic] = append(byTopic[p.topic], p.index)
			}
		}
		for p := range g.offsets {
			if o, live := s.committed(g, p); live && !q.Share {
				add(p, o.owner)
			}
		}
		for p := range g.shares {
			if state := s.shareState(g, p); state != nil && q.Share {
				add(p, state.Owner)
			}
		}
		for topic, partitions := range byTopic {
			all = append(all, Owned{Group: g.id, Topic: topic, Partitions: partitions})
		}
	}
	return all
}

func (s *shard) checkOwnersWrite(g *group, p partition) error {
	if s.noRoom != nil {
		return s.noRoom
	}
	return s.checkNewKeys(g.id, []commit{{partition: p}})
}

func (s *shard) startAsOwner(g *group, p partition, t *metadata.Topic, owner string, c OwnedOffset) (Outcome, error) {
	if g.Type != shareType && g.busy() {
		return Active, nil
	}
	if g.Type != shareType && s.noRoom != nil {
		return Failed, s.noRoom
	}
	if err := s.becomeShare(g); err != nil {
		return Failed, err
	}
	old := s.shareState(g, p)
	if old != nil && old.Owner == "" && old.Time >= c.Since.UnixMilli() {
		return Moved, nil
	}
	if old != nil && old.Owner == owner && c.predates(old.Time, old.Final, s.now) {
		return Overtaken, nil
	}
	unchanged := old != nil && old.Owner == owner && old.Start == c.Offset
	inUse := s.inUse(g, p)
	if inUse && !unchanged {
		return Active, nil
	}
	if !unchanged || c.Final && !inUse {
		if err := s.checkOwnersWrite(g, p); err != nil {
			return Failed, err
		}
		s.resetShare(g, p, shareState{
			ShareState: ShareState{Start: c.Offset}, LocalID: t.LocalID, Owner: owner, Time: s.now.UnixMilli(), Final: c.Final,
		})
	}
	return Applied, nil
}

// limitsOf returns the bounds of the partitions that exist.
func (s *shard) limitsOf(bounds []Bound) map[partition]int64 {
	limits := map[partition]int64{}
	for _, b := range bounds {
		if _, err := s.topicOf(b.Partition); err == nil {
			limits[partition{b.Partition.Topic, b.Partition.Index}] = b.Offset
		}
	}
	return limits
}

// lower brings offsets and share start offsets down to their bounds, and counts those that it changed. If an owner is
// named, it touches only what that owner wrote. Who wrote an offset, and when, stays as it was.
// Without an owner it leaves an offset that a transaction holds, whose commit would otherwise be void. See producersBeyond.
func (s *shard) lower(bounds []Bound, owner string) (lowered int) {
	limits := s.limitsOf(bounds)
	for _, g := range s.groups {
		for p, o := range g.offsets {
			if limit, ok := limits[p]; ok && o.offset > limit && s.liveTopic(p.topic, o.localID) != nil {
				if owner == "" && g.unsettled(p) || owner != "" && o.owner != owner {
					continue
				}
				o.offset = limit
				o.leaderEpoch = -1
				s.writeOffset(g.id, p, o)
				lowered++
			}
		}
		for p := range g.shares {
			limit, ok := limits[p]
			if old := s.shareState(g, p); ok && old != nil && old.end() > limit && (owner == "" || old.Owner == owner) {
				state := *old
				state.ShareState = old.cut(limit)
				s.resetShare(g, p, state)
				lowered++
			}
		}
	}
	return lowered
}

// producersBeyond lists the producers whose open transaction holds an offset above its bound, or would replace one that is.
func (s *shard) producersBeyond(bounds []Bound) (producers []int64) {
	if len(s.txns) == 0 {
		return nil
	}
	limits := s.limitsOf(bounds)
	for producer, groups := range s.txns {
		for g := range groups {
			for p, held := range g.pending[producer] {
				limit, bounded := limits[p]
				if !bounded {
					continue
				}
				old, committed := s.committed(g, p)
				holdsBeyond := held.offset > limit && s.liveTopic(p.topic, held.localID) != nil
				if holdsBeyond || committed && old.offset > limit {
					producers = append(producers, producer)
				}
			}
		}
	}
	return producers
}

// consumers lists the groups that have members reading one of the partitions. Unless membersOnly is set, it adds those that are
// committing one in a transaction.
func (s *shard) consumers(ids []metadata.PartitionID, membersOnly bool) (groups []string) {
	for _, g := range s.groups {
		if !g.hasMembers() && len(g.pending) == 0 {
			continue
		}
		subscribed, known := s.subscriptions(g)
		if slices.ContainsFunc(ids, func(id metadata.PartitionID) bool {
			p := partition{id.Topic, id.Index}
			_, committed := s.committed(g, p)
			return subscribed[id.Topic] || !known && committed || !membersOnly && g.unsettled(p)
		}) {
			groups = append(groups, g.id)
		}
	}
	return groups
}
