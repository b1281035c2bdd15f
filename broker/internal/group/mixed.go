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

// classicMemberMetadata is what only a classic member of a consumer group has.
type classicMemberMetadata struct {
	SessionTimeout time.Duration  `json:"sessionTimeout"`
	Protocols      []joinProtocol `json:"protocols"`
}

// addPartitions adds partitions of a topic to a set, if the topic exists.
func (s *shard) addPartitions(into partitionSet, topic string, indexes []int32, epoch int32) {
	if t := s.image.Topics[topic]; t != nil {
		for _, index := range indexes {
			into[topicPartition{t.ID, index}] = epoch
		}
	}
}

// asHeartbeat translates a classic member's first subscription into a heartbeat of the consumer protocol.
func (s *shard) asHeartbeat(who *protocol.Caller, m *classicMember, epoch int32) (*heartbeat, bool) {
	var sub kmsg.ConsumerMemberMetadata
	if len(m.Protocols) == 0 || sub.ReadFrom(m.Protocols[0].Metadata) != nil {
		return nil, false
	}
	p := &heartbeat{who: who, groupType: consumerType, member: m.ID, instance: orNil(m.Instance), rack: sub.Rack,
		rebalanceTimeoutMillis: int32(m.RebalanceTimeout.Milliseconds()), topics: append([]string{}, sub.Topics...), owned: partitionSet{},
		classic: &classicMemberMetadata{m.SessionTimeout, m.Protocols}}
	for _, t := range sub.OwnedPartitions {
		s.addPartitions(p.owned, t.Topic, t.Partitions, epoch)
	}
	return p, true
}

// upgrade makes a consumer group of a classic one, whose members keep what they hold.
func (s *shard) upgrade(g *group) error {
	if err := checkRepeats(kerr.GroupMaxSizeReached, g.id, len(g.classic.members)); err != nil {
		return err
	}
	var members []*member
	for _, old := range g.classic.inOrder() {
		p, ok := s.asHeartbeat(nil, old, g.Epoch)
		var given kmsg.ConsumerMemberAssignment
		if !ok || g.ProtocolType != consumerType ||
			len(old.Assignment) > 0 && (given.ReadFrom(old.Assignment) != nil || len(given.UserData) > 0) {
			return protocol.Errorf(kerr.GroupIDNotFound,
				"group %.300q is a classic group whose members are not plain consumers; stop them first", g.id)
		}
		if len(old.Assignment) > 0 { // Otherwise a rebalance is under way, and it has what it said when it joined.
			p.owned = partitionSet{}
		}
		for _, t := range given.Topics {
			s.addPartitions(p.owned, t.Topic, t.Partitions, g.Epoch)
		}
		members = append(members, &member{
			id: old.ID, Instance: old.Instance, Rack: orEmpty(p.rack), ClientID: old.ClientID, Host: old.Host, Classic: p.classic,
			RebalanceTimeout: old.RebalanceTimeout, Topics: p.topics, Epoch: g.Epoch, PreviousEpoch: g.Epoch,
			Assigned: p.owned, Target: p.owned, expires: s.now.Add(old.SessionTimeout),
		})
	}
	for _, old := range g.classic.members {
		old.refuse(kerr.RebalanceInProgress)
	}
	g.header = header{Type: consumerType, ProtocolType: consumerType, Epoch: g.Epoch}
	g.classic = classicGroup{}
	for _, m := range members {
		g.consumerGroup.index(m)
		s.write(memberKey(g.id, m.id), m)
	}
	s.updateTargets(g)
	return nil
}

// downgrade makes a classic group of a consumer group that has only classic members, and reports whether it did.
func (s *shard) downgrade(g *group) bool {
	members := g.consumerGroup.inOrder()
	if len(members) == 0 || slices.ContainsFunc(members, func(m *member) bool { return m.Classic == nil }) {
		return false
	}
	g.header = header{Type: classicType, ProtocolType: consumerType, Epoch: g.Epoch, Leader: members[0].id}
	g.consumerGroup = consumerGroup{}
	for _, m := range members {
		s.erase(memberKey(g.id, m.id))
		g.classic.add(&classicMember{ID: m.id, Instance: m.Instance, ClientID: m.ClientID, Host: m.Host, Protocols: m.Classic.Protocols,
			SessionTimeout: m.Classic.SessionTimeout, RebalanceTimeout: m.RebalanceTimeout, Assignment: s.encode(m.Assigned), expires: m.expires})
	}
	// A generation that no member has, so that all join again even if the coordinator moves first.
	g.Epoch++
	g.Protocol = g.classic.chooseProtocol()
	g.classic.state = stable
	s.writeHeader(g)
	g.Epoch--
	s.rebalance(g)
	return true
}

// encode is an assignment as classic consumers read it.
func (s *shard) encode(partitions partitionSet) []byte {
	var a kmsg.ConsumerMemberAssignment
	partitions.byTopic(func(id protocol.UUID, indexes []int32) {
		if t := s.image.TopicByID(id); t != nil {
			a.Topics = append(a.Topics, kmsg.ConsumerMemberAssignmentTopic{Topic: t.Name, Partitions: indexes})
		}
	})
	return a.AppendTo(nil)
}

// classicMembersSupport reports whether all classic members support a protocol, which the group needs to become classic again.
func (d *consumerGroup) classicMembersSupport(o joinProtocol) bool {
	for _, m := range d.members {
		if m.Classic != nil && !slices.ContainsFunc(m.Classic.Protocols, func(theirs joinProtocol) bool { return theirs.Name == o.Name }) {
			return false
		}
	}
	return true
}

// joinConsumerGroup answers a JoinGroup for a consumer group at once. The member is never the leader.
func (s *shard) joinConsumerGroup(
	g *group, who *protocol.Caller, next *classicMember, req *kmsg.JoinGroupRequest,
) (*kmsg.JoinGroupResponse, error) {
	p, ok := s.asHeartbeat(who, next, 0)
	if !ok || req.ProtocolType != consumerType || !slices.ContainsFunc(next.Protocols, g.consumerGroup.classicMembersSupport) {
		return nil, kerr.InconsistentGroupProtocol
	}
	p.member = cmp.Or(next.ID, newMemberID(cmp.Or(next.Instance, next.ClientID)))
	if next.ID == "" && next.Instance == "" && req.Version >= 4 {
		return joinRefusal(p.member, kerr.MemberIDRequired), nil
	}
	old := g.consumerGroup.members[p.member]
	if sameInstance := g.consumerGroup.static[next.Instance]; sameInstance != nil {
		if old = sameInstance; next.ID != "" && next.ID != old.id {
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
	s.updateTargets(g)
	s.reconcile(g, m, p.owned)
	s.write(memberKey(g.id, m.id), m)
	m.expires = s.now.Add(next.SessionTimeout)
	m.rejoinBy = time.Time{}
	return &kmsg.JoinGroupResponse{
		Generation: m.Epoch, ProtocolType: new(consumerType), Protocol: new(next.Protocols[0].Name), MemberID: m.id,
	}, nil
}

// currentClassicMember is shard.current for a consumer group.
func (s *shard) currentClassicMember(g *group, id, instance string, generation int32) (*member, error) {
	m := g.consumerGroup.members[id]
	if instance != "" {
		m = g.consumerGroup.static[instance]
	}
	switch {
	case m == nil || m.Classic == nil:
		return nil, kerr.UnknownMemberID
	case m.id != id:
		return nil, kerr.FencedInstanceID
	case m.Epoch != generation:
		return nil, kerr.IllegalGeneration
	}
	m.expires = s.now.Add(m.Classic.SessionTimeout)
	if g.consumerGroup.targetsCheckedAt != s.image.Index {
		s.updateTargets(g)
	}
	return m, nil
}

func (s *shard) syncConsumerGroup(g *group, req *kmsg.SyncGroupRequest) (*kmsg.SyncGroupResponse, error) {
	m, err := s.currentClassicMember(g, req.MemberID, orEmpty(req.InstanceID), req.Generation)
	if err != nil {
		return nil, err
	}
	return &kmsg.SyncGroupResponse{
		ProtocolType: new(consumerType), Protocol: new(m.Classic.Protocols[0].Name), MemberAssignment: s.encode(m.Assigned),
	}, nil
}

// heartbeatInConsumerGroup tells a member to join again when that would move it towards its target.
func (s *shard) heartbeatInConsumerGroup(g *group, req *kmsg.HeartbeatRequest) error {
	m, err := s.currentClassicMember(g, req.MemberID, orEmpty(req.InstanceID), req.Generation)
	if err != nil {
		return err
	}
	due := m.Epoch != g.Epoch || len(m.Revoking) > 0
	for p := range m.Target {
		due = due || g.consumerGroup.holders[p] == nil
	}
	if !due {
		return nil
	}
	if m.rejoinBy.IsZero() {
		m.rejoinBy = s.now.Add(m.RebalanceTimeout)
	}
	return kerr.RebalanceInProgress
}
