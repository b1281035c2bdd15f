package group

import (
	"cmp"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/protocol"
)

// maxSweepRecords ends a sweep early, to be continued at the next tick.
const maxSweepRecords = 10_000

// An offset is one commit. Times are in milliseconds since 1970.
type offset struct {
	offset      int64
	leaderEpoch int32
	metadata    string
	time        int64
	expires     int64  // Not zero if an old client chose the retention.
	owner       string // Empty if a client wrote it.
	final       bool   // The owner wrote it as OwnedOffset.Final.
	localID     uint64 // Of the topic.
	logOffset   int64  // Of its record. A transaction's offset does not replace one written after it.
}

func (s *shard) replayOffset(g *group, p partition, value []byte, origin coord.Origin) error {
	if value == nil {
		delete(g.offsets, p)
		for _, offsets := range g.pending {
			delete(offsets, p)
		}
		return nil
	}
	o, err := readOffset(value)
	if err != nil {
		return err
	}
	o.logOffset = origin.Offset
	producer := origin.ProducerID
	if producer < 0 {
		put(&g.offsets, p, o)
		return nil
	}
	if g.pending[producer] == nil {
		put(&g.pending, producer, map[partition]offset{})
	}
	if s.txns[producer] == nil {
		s.txns[producer] = map[*group]bool{}
	}
	g.pending[producer][p] = o
	s.txns[producer][g] = true
	return nil
}

// EndTxn implements coord.TxnEnder.
func (s *shard) EndTxn(producer int64, commit bool, _ int64) {
	for g := range s.txns[producer] {
		for p, o := range g.pending[producer] {
			if old, ok := g.offsets[p]; commit && (!ok || old.logOffset < o.logOffset) {
				put(&g.offsets, p, o)
			}
		}
		delete(g.pending, producer)
		s.reindex(g)
	}
	delete(s.txns, producer)
}

// unsettled reports whether an open transaction holds an offset for p.
func (g *group) unsettled(p partition) bool {
	for _, offsets := range g.pending {
		if _, ok := offsets[p]; ok {
			return true
		}
	}
	return false
}

// A committer is who a commit claims to come from. An admin or a lone consumer gives epoch -1 and no ids.
type committer struct {
	group, member, instance string
	epoch                   int32
	transactional           bool
	// knowsEpochs is set from OffsetCommit v9 on, which understands the errors of consumer groups.
	knowsEpochs bool
}

// A commit is one partition of a request. Its code points into the response, and is left alone if not zero.
type commit struct {
	partition
	offset
	topicID protocol.UUID
	code    *int16
}

// commit writes the offsets of one request. An error is that of every partition.
func (s *shard) commit(who committer, commits []commit) error {
	if err := s.admit(who, commits); err != nil {
		return err
	}
	if err := s.checkNewKeys(who.group, commits); err != nil {
		return err
	}
	limit := s.env.config.Offsets.MaxMetadataBytes
	for _, c := range commits {
		if len(c.metadata) > limit {
			*c.code = kerr.OffsetMetadataTooLarge.Code
			continue
		}
		c.time = s.now.UnixMilli()
		s.writeOffset(who.group, c.partition, c.offset)
	}
	return nil
}

func (s *shard) admit(who committer, commits []commit) error {
	switch g := s.groups[who.group]; {
	case g == nil && who.epoch < 0:
		return nil
	case g == nil && who.knowsEpochs:
		return kerr.GroupIDNotFound
	case g == nil:
		return kerr.IllegalGeneration
	case g.Type == shareType:
		return kerr.GroupIDNotFound
	case who.epoch < 0 && (!g.hasMembers() || who.transactional && who.member == "" && who.instance == ""):
		return nil // Producers before TxnOffsetCommit v3 cannot say which member they work for.
	case g.Type == classicType:
		return s.admitClassic(g, who)
	default:
		return g.consumerGroup.admit(who, commits)
	}
}

// fetchable returns the group whose offsets an OffsetFetch reads, which is a blank one if there is none.
func (s *shard) fetchable(req kmsg.OffsetFetchRequestGroup) (*group, error) {
	g := s.groups[req.Group]
	if g == nil || g.Type == shareType {
		return &group{}, nil
	}
	if g.Type == consumerType && (req.MemberID != nil || req.MemberEpoch >= 0) {
		if m := g.consumerGroup.members[orEmpty(req.MemberID)]; m == nil {
			return nil, kerr.UnknownMemberID
		} else if m.Epoch != req.MemberEpoch {
			return nil, kerr.StaleMemberEpoch
		}
	}
	return g, nil
}

// committed returns a group's offset for a partition of a topic that still exists.
func (s *shard) committed(g *group, p partition) (offset, bool) {
	o, ok := g.offsets[p]
	return o, ok && s.liveTopic(p.topic, o.localID) != nil
}

// committedPartitions lists, in order, the partitions for which committed has an answer.
func (s *shard) committedPartitions(g *group) []partition {
	return slices.DeleteFunc(sortedPartitions(g.offsets), func(p partition) bool {
		_, ok := s.committed(g, p)
		return !ok
	})
}

func sortedPartitions[V any](m map[partition]V) []partition {
	return slices.SortedFunc(maps.Keys(m), func(a, b partition) int {
		return cmp.Or(cmp.Compare(a.topic, b.topic), cmp.Compare(a.index, b.index))
	})
}

func (s *shard) fetch(g *group, p partition, requireStable bool) kmsg.OffsetFetchResponseGroupTopicPartition {
	answer := noOffset(p.index, nil)
	if requireStable && g.unsettled(p) {
		answer.ErrorCode = kerr.UnstableOffsetCommit.Code
	} else if o, ok := s.committed(g, p); ok {
		answer.Offset = o.offset
		answer.LeaderEpoch = o.leaderEpoch
		answer.Metadata = &o.metadata
	}
	return answer
}

func noOffset(index int32, err error) kmsg.OffsetFetchResponseGroupTopicPartition {
	return kmsg.OffsetFetchResponseGroupTopicPartition{
		Partition: index, Offset: -1, LeaderEpoch: -1, Metadata: new(""), ErrorCode: protocol.Code(err),
	}
}

// subscriptions returns the topics that a group's members read. It reports false if there is
// no telling: they are not consumers, or their metadata does not parse.
func (s *shard) subscriptions(g *group) (map[string]bool, bool) {
	if g.Type == classicType {
		return g.classicSubscriptions()
	}
	topics := map[string]bool{}
	for _, subscribed := range s.resolve(g) {
		for _, t := range subscribed {
			topics[t.Name] = true
		}
	}
	return topics, true
}

// deleteOffsets removes offsets, except those of topics that members read. Only the partition and code of each commit count.
func (s *shard) deleteOffsets(id string, targets []commit) error {
	g := s.groups[id]
	if g == nil || g.Type == shareType {
		return kerr.GroupIDNotFound
	}
	if g.hasMembers() && g.ProtocolType != consumerType {
		return kerr.NonEmptyGroup
	}
	if !g.stored && !g.busy() {
		s.writeHeader(g) // As in Kafka, the group outlasts its last offset until the next sweep.
	}
	subscribed, known := s.subscriptions(g)
	erased := map[partition]bool{}
	for _, t := range targets {
		_, ok := g.offsets[t.partition]
		if !known || subscribed[t.topic] {
			*t.code = kerr.GroupSubscribedToTopic.Code
		} else if !erased[t.partition] && (ok || g.unsettled(t.partition)) {
			erased[t.partition] = true
			s.erase(partitionKey(offsetKind, id, t.partition))
		}
	}
	return nil
}

// deleteGroup removes a group without members, and all that it has.
func (s *shard) deleteGroup(id string) error {
	g := s.groups[id]
	if g == nil {
		return notFound(id)
	}
	if g.hasMembers() {
		return notEmpty(id)
	}
	for _, offsets := range append(slices.Collect(maps.Values(g.pending)), g.offsets) {
		for p := range offsets {
			s.erase(partitionKey(offsetKind, id, p))
		}
	}
	for p := range g.shares {
		s.erase(partitionKey(shareKind, id, p))
	}
	s.forget(g)
	return nil
}

// forget erases the header of a group without members.
func (s *shard) forget(g *group) {
	if g.stored {
		s.withdrawClassic(g)
		s.erase(groupKey(headerKind, g.id))
	}
	g.header = header{Type: classicType}
	g.stored = false
	g.classic = classicGroup{}
	s.reindex(g)
}

// sweep removes expired offsets, those of deleted topics, and the groups that are left with
// nothing. Share groups stay until they are deleted. It reports whether it got through all groups.
func (s *shard) sweep() bool {
	for _, g := range s.groups {
		if len(s.records) >= maxSweepRecords || s.bytes >= maxTickBytes {
			return false
		}
		for p, state := range g.shares {
			if s.liveTopic(p.topic, state.LocalID) == nil {
				s.erase(partitionKey(shareKind, g.id, p))
			}
		}
		if kept := s.expire(g); kept == 0 && g.Type != shareType && !g.busy() && len(g.pending) == 0 {
			s.forget(g)
		}
	}
	return true
}

// expire erases the offsets of a group that are due, and counts the others.
func (s *shard) expire(g *group) (kept int) {
	if len(g.offsets) == 0 {
		return 0
	}
	now := s.now.UnixMilli()
	retention := s.env.config.Offsets.Retention.Milliseconds()
	subscribed, known := s.subscriptions(g)
	for p, o := range g.offsets {
		t := s.liveTopic(p.topic, o.localID)
		switch due := cmp.Or(o.expires, max(o.time, g.EmptySince)+retention); {
		case g.unsettled(p), t != nil && (!known || subscribed[p.topic]):
		case t != nil && t.ReadOnly != nil && o.owner != "":
			// This may be the only copy left of a lost source's offset. Renewing it, rather
			// than just sparing it, leaves its consumers time to come over after a failover.
			if now-o.time > retention/10 {
				o.time = now
				s.writeOffset(g.id, p, o)
			}
		case t == nil || now >= due:
			s.erase(partitionKey(offsetKind, g.id, p))
			continue
		}
		kept++
	}
	if expired := len(g.offsets) - kept; expired > 0 {
		s.env.logger.Info("removed offsets that expired or whose topic was deleted", "group", g.id, "offsets", expired)
	}
	return kept
}
