package group

import (
	"cmp"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// This file lets consumers change protocol in a rolling restart. A classic group becomes a consumer group when the
// first member of the new protocol joins, and a classic one again when the last leaves. In between, the broker assigns for
// all: a classic member's generation is its epoch, and it learns of changes by being told to join again.

// guest is what only a classic member of a consumer group has.
type guest struct {
	SessionTimeout time.Duration `json:"sessionTimeout"`
	Protocols      []offer       `json:"protocols"`
}

// slotsOf adds partitions of a topic to a set, if the topic exists.
func (s *shard) slotsOf(into slots, topic string, indexes []int32, epoch int32) {
	if t := s.image.Topics[topic]; t != nil {
		for _, index := range indexes {
			into[slot{t.ID, index}] = epoch
		}
	}
}

// asPulse says in the new protocol what a classic member's first offer says.
func (s *shard) asPulse(who *protocol.Caller, m *classicMember, epoch int32) (*pulse, bool) {
	var sub kmsg.ConsumerMemberMetadata
	if len(m.Protocols) == 0 || sub.ReadFrom(m.Protocols[0].Metadata) != nil {
		return nil, false
	}
	p := &pulse{who: who, groupType: consumerType, member: m.ID, instance: orNil(m.Instance), rack: sub.Rack,
		rebalanceTimeoutMillis: int32(m.RebalanceTimeout.Milliseconds()), topics: append([]string{}, sub.Topics...), owned: slots{},
		guest: &guest{m.SessionTimeout, m.Protocols}}
	for _, t := range sub.OwnedPartitions {
		s.slotsOf(p.owned, t.Topic, t.Partitions, epoch)
	}
	return p, true
}

// upgrade makes a consumer group of a classic one, whose members keep what they hold.
func (s *shard) upgrade(g *group) error {
	var members []*member
	for _, old := range g.classic.inOrder() {
		p, ok := s.asPulse(nil, old, g.Epoch)
		var given kmsg.ConsumerMemberAssignment
		if !ok || g.ProtocolType != consumerType ||
			len(old.Assignment) > 0 && (given.ReadFrom(old.Assignment) != nil || len(given.UserData) > 0) {
			return protocol.Errorf(kerr.GroupIDNotFound, "group %q is a classic group whose members are not plain consumers; stop them first", g.id)
		}
		if len(old.Assignment) > 0 { // Otherwise a rebalance is under way, and it has what it said when it joined.
			p.owned = slots{}
		}
		for _, t := range given.Topics {
			s.slotsOf(p.owned, t.Topic, t.Partitions, g.Epoch)
		}
		members = append(members, &member{
			id: old.ID, Instance: old.Instance, Rack: orEmpty(p.rack), ClientID: old.ClientID, Host: old.Host, Guest: p.guest,
			RebalanceTimeout: old.RebalanceTimeout, Topics: p.topics, Epoch: g.Epoch, PreviousEpoch: g.Epoch,
			Assigned: p.owned, Target: p.owned, expires: s.now.Add(old.SessionTimeout),
		})
	}
	for _, old := range g.classic.members {
		old.refuse(kerr.RebalanceInProgress)
	}
	g.header = header{Type: consumerType, ProtocolType: consumerType, Epoch: g.Epoch}
	g.classic = classic{}
	for _, m := range members {
		g.modern.index(m)
		s.write(memberKey(g.id, m.id), m)
	}
	s.plan(g)
	return nil
}

// downgrade makes a classic group of a consumer group that has only classic members, and reports whether it did.
func (s *shard) downgrade(g *group) bool {
	members := g.modern.inOrder()
	if len(members) == 0 || slices.ContainsFunc(members, func(m *member) bool { return m.Guest == nil }) {
		return false
	}
	g.header = header{Type: classicType, ProtocolType: consumerType, Epoch: g.Epoch, Leader: members[0].id}
	g.modern = modern{}
	for _, m := range members {
		s.erase(memberKey(g.id, m.id))
		g.classic.add(&classicMember{ID: m.id, Instance: m.Instance, ClientID: m.ClientID, Host: m.Host, Protocols: m.Guest.Protocols,
			SessionTimeout: m.Guest.SessionTimeout, RebalanceTimeout: m.RebalanceTimeout, Assignment: s.encode(m.Assigned), expires: m.expires})
	}
	// A generation that no member has, so that all join again even if the coordinator moves first.
	g.Epoch = g.Epoch + 1
	g.Protocol = g.classic.chooseProtocol()
	g.classic.state = stable
	s.writeHeader(g)
	g.Epoch--
	s.rebalance(g)
	return true
}

// encode is an assignment as classic consumers read it.
func (s *shard) encode(partitions slots) []byte {
	var a kmsg.ConsumerMemberAssignment
	partitions.byTopic(func(id protocol.UUID, indexes []int32) {
		if t := s.image.TopicByID(id); t != nil {
			a.Topics = append(a.Topics, kmsg.ConsumerMemberAssignmentTopic{Topic: t.Name, Partitions: indexes})
		}
	})
	return a.AppendTo(nil)
}

// guestsOffer reports whether all classic members support a protocol, which the group needs to become classic again.
func (d *modern) guestsOffer(o offer) bool {
	for _, m := range d.members {
		if m.Guest != nil && !slices.ContainsFunc(m.Guest.Protocols, func(theirs offer) bool { return theirs.Name == o.Name }) {
			return false
		}
	}
	return true
}

// joinAsGuest answers a JoinGroup for a consumer group at once. The member is never the leader.
func (s *shard) joinAsGuest(
	g *group, who *protocol.Caller, next *classicMember, req *kmsg.JoinGroupRequest,
) (*kmsg.JoinGroupResponse, error) {
	p, ok := s.asPulse(who, next, 0)
	if !ok || req.ProtocolType != consumerType || !slices.ContainsFunc(next.Protocols, g.modern.guestsOffer) {
		return nil, kerr.InconsistentGroupProtocol
	}
	p.member = cmp.Or(next.ID, newMemberID(cmp.Or(next.Instance, next.ClientID)))
	if next.ID == "" && next.Instance == "" && req.Version >= 4 {
		return joinRefusal(p.member, kerr.MemberIDRequired), nil
	}
	old := g.modern.members[p.member]
	if namesake := g.modern.static[next.Instance]; namesake != nil {
		if old = namesake; next.ID != "" && next.ID != old.id {
			return nil, kerr.FencedInstanceID
		}
	}
	if old == nil {
		if err := s.checkRoom(g); err != nil {
			return nil, err
		}
	} else if old.id == p.member && old.Epoch > joinEpoch {
		p.epoch = old.Epoch // It may own partitions, unlike a member of the new protocol that joins.
	}
	m, _ := s.update(g, old, p)
	s.plan(g)
	s.reconcile(g, m, p.owned)
	s.write(memberKey(g.id, m.id), m)
	m.expires = s.now.Add(next.SessionTimeout)
	m.rejoinBy = time.Time{}
	return &kmsg.JoinGroupResponse{
		Generation: m.Epoch, ProtocolType: new(consumerType), Protocol: new(next.Protocols[0].Name), MemberID: m.id,
	}, nil
}

// currentGuest is shard.current for a consumer group.
func (s *shard) currentGuest(g *group, id, instance string, generation int32) (*member, error) {
	m := g.modern.members[id]
	if instance != "" {
		m = g.modern.static[instance]
	}
	switch {
	case m == nil || m.Guest == nil:
		return nil, kerr.UnknownMemberID
	case m.id != id:
		return nil, kerr.FencedInstanceID
	case m.Epoch != generation:
		return nil, kerr.IllegalGeneration
	}
	m.expires = s.now.Add(m.Guest.SessionTimeout)
	if g.modern.planned != s.image.Index {
		s.plan(g)
	}
	return m, nil
}

func (s *shard) syncAsGuest(g *group, req *kmsg.SyncGroupRequest) (*kmsg.SyncGroupResponse, error) {
	m, err := s.currentGuest(g, req.MemberID, orEmpty(req.InstanceID), req.Generation)
	if err != nil {
		return nil, err
	}
	return &kmsg.SyncGroupResponse{
		ProtocolType: new(consumerType), Protocol: new(m.Guest.Protocols[0].Name), MemberAssignment: s.encode(m.Assigned),
	}, nil
}

// heartbeatAsGuest tells a member to join again when that would move it towards its target.
func (s *shard) heartbeatAsGuest(g *group, req *kmsg.HeartbeatRequest) error {
	m, err := s.currentGuest(g, req.MemberID, orEmpty(req.InstanceID), req.Generation)
	if err != nil {
		return err
	}
	due := m.Epoch != g.Epoch || len(m.Revoking) > 0
	for p := range m.Target {
		due = due || g.modern.holders[p] == nil
	}
	if !due {
		return nil
	}
	if m.rejoinBy.IsZero() {
		m.rejoinBy = s.now.Add(m.RebalanceTimeout)
	}
	return kerr.RebalanceInProgress
}
