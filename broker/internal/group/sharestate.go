package group

import (
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// ShareState is how far a share group has got in one partition. The partition's leader works on a copy, and saves it here.
type ShareState struct {
	// Epoch is new whenever someone other than the leader sets the state. A leader with an older copy cannot save.
	Epoch int64 `json:"epoch"`
	// LeaderEpoch and then Sequence order the saves, so that one which was delayed cannot undo a later one.
	LeaderEpoch int32 `json:"leaderEpoch"`
	Sequence    int64 `json:"sequence"`
	// Start is the first offset that is not finished with, or -1 until the leader has chosen it.
	Start int64 `json:"start"`
	// Spans are in order and at or above Start. A record that is in none has not been delivered.
	Spans []ShareSpan `json:"spans,omitempty"`
}

// A ShareSpan is a run of offsets, from First up to but not including End, that have fared alike.
type ShareSpan struct {
	First      int64 `json:"first"`
	End        int64 `json:"end"`
	Deliveries int16 `json:"deliveries,omitempty"`
	Done       bool  `json:"done,omitempty"` // Accepted, rejected, or delivered too often.
}

// end is the offset after the last one that the state says anything about.
func (st ShareState) end() int64 {
	if len(st.Spans) > 0 {
		return st.Spans[len(st.Spans)-1].End
	}
	return st.Start
}

// cut forgets all that is known of the offsets from limit on.
func (st ShareState) cut(limit int64) ShareState {
	next := ShareState{Start: min(st.Start, limit)}
	for _, span := range st.Spans {
		span.End = min(span.End, limit)
		if span.First < span.End {
			next.Spans = append(next.Spans, span)
		}
	}
	return next
}

// lag counts the offsets below end that are not finished with.
func (st ShareState) lag(end int64) int64 {
	lag := end - st.Start
	for _, span := range st.cut(end).Spans {
		if span.Done {
			lag -= span.End - span.First
		}
	}
	return max(lag, 0)
}

// shareState is the value of a shareKind record.
type shareState struct {
	ShareState
	LocalID uint64 `json:"localId"`
	// Owner is empty if a client set Start, or consumed, at Time.
	Owner string `json:"owner,omitempty"`
	Time  int64  `json:"time,omitempty"`
	Final bool   `json:"final,omitempty"` // The owner set it as OwnedOffset.Final.
}

// shareState returns nil unless the group has state for the topic that has the name now.
func (s *shard) shareState(g *group, p partition) *shareState {
	if state := g.shares[p]; state != nil && s.liveTopic(p.topic, state.LocalID) != nil {
		return state
	}
	return nil
}

// becomeShare makes a share group of one that did not exist.
func (s *shard) becomeShare(g *group) error {
	if g.Type != shareType && !g.stored && !g.busy() && !g.hasOffsets() {
		g.header = header{Type: shareType, ProtocolType: shareType}
		s.writeHeader(g)
	}
	_, err := s.typed(g.id, shareType)
	return err
}

// resetShare writes a state under a new epoch. The clock keeps it apart from those of a state that was deleted.
func (s *shard) resetShare(g *group, p partition, state shareState) ShareState {
	state.Epoch = s.now.UnixNano()
	if old := s.shareState(g, p); old != nil {
		state.Epoch = max(state.Epoch, old.Epoch+1)
		state.LeaderEpoch = max(state.LeaderEpoch, old.LeaderEpoch)
	}
	s.write(partitionKey(shareKind, g.id, p), state)
	return state.ShareState
}

// A shareCall is a partition leader's request: to save State, or to load it, when only its LeaderEpoch counts.
type shareCall struct {
	Group     string
	Partition metadata.PartitionID
	Save      bool
	State     ShareState
}

func (s *shard) serveLeader(c *shareCall) (ShareState, error) {
	t, err := s.topicOf(c.Partition)
	if err != nil {
		return ShareState{}, err
	}
	g, err := s.typed(c.Group, shareType)
	if err != nil {
		return ShareState{}, err
	}
	p := partition{t.Name, c.Partition.Index}
	old := s.shareState(g, p)
	switch {
	case old != nil && c.State.LeaderEpoch < old.LeaderEpoch:
		return ShareState{}, protocol.Errorf(kerr.FencedLeaderEpoch,
			"%s has had a newer leader than that of epoch %d", c.Partition, c.State.LeaderEpoch)
	case c.Save && (old == nil || old.Epoch != c.State.Epoch):
		return ShareState{}, protocol.Errorf(kerr.FencedStateEpoch,
			"the offsets of group %.300q in %s have been altered", g.id, c.Partition)
	case s.noRoom != nil && (c.Save || old == nil || old.LeaderEpoch < c.State.LeaderEpoch):
		return ShareState{}, s.noRoom
	case c.Save:
		if c.State.LeaderEpoch > old.LeaderEpoch || c.State.Sequence > old.Sequence {
			s.write(partitionKey(shareKind, g.id, p), shareState{ShareState: c.State, LocalID: t.LocalID, Time: s.now.UnixMilli()})
		}
		return ShareState{}, nil
	case old == nil:
		if err := s.checkNewKeys(g.id, []commit{{partition: p}}); err != nil {
			return ShareState{}, err
		}
		return s.resetShare(g, p, shareState{ShareState: ShareState{Start: -1, LeaderEpoch: c.State.LeaderEpoch}, LocalID: t.LocalID}), nil
	}
	state := *old
	if state.LeaderEpoch < c.State.LeaderEpoch { // From now on the last leader cannot save.
		state.LeaderEpoch = c.State.LeaderEpoch
		state.Sequence = 0
		s.write(partitionKey(shareKind, g.id, p), state)
	}
	return state.ShareState, nil
}

// alterShare sets start offsets for an admin, making the group if need be.
func (s *shard) alterShare(id string, starts []commit) error {
	if err := s.checkNewKeys(id, starts); err != nil {
		return err
	}
	g := s.group(id)
	defer s.reindex(g)
	if err := s.becomeShare(g); err != nil {
		return err
	}
	if g.hasMembers() {
		return notEmpty(id)
	}
	for _, c := range starts {
		s.resetShare(g, c.partition, shareState{ShareState: ShareState{Start: c.offset.offset}, LocalID: c.localID, Time: s.now.UnixMilli()})
	}
	return nil
}

// deleteShare forgets a group's state for some topics, and returns those for which it had any.
func (s *shard) deleteShare(id string, topics map[string]bool) (map[string]bool, error) {
	g, err := s.typed(id, shareType)
	if err != nil {
		return nil, err
	}
	if g.hasMembers() {
		return nil, notEmpty(id)
	}
	had := map[string]bool{}
	for p := range g.shares {
		if topics[p.topic] {
			had[p.topic] = true
			s.erase(partitionKey(shareKind, id, p))
		}
	}
	return had, nil
}
