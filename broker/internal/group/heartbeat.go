package group

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
)

// A heartbeat is the heartbeat of a consumer or share group's member. What has not changed since its last one is nil, or -1.
type heartbeat struct {
	who                               *protocol.Caller
	groupType, group, member          string
	epoch                             int32
	instance, rack, pattern, assignor *string
	rebalanceTimeoutMillis            int32
	topics                            []string
	owned                             partitionSet
	classic                           *classicMemberMetadata // Set if it stands for a JoinGroup.
}

// A heartbeatResult answers a heartbeat.
type heartbeatResult struct {
	member   string
	epoch    int32
	interval time.Duration
	assigned partitionSet // Nil if the member knows.
}

// check refuses a heartbeat that is wrong whatever the state of its group.
func (p *heartbeat) check(assignors []string) error {
	invalid := func(why string) error { return protocol.Errorf(kerr.InvalidRequest, "%s", why) }
	consumer := p.groupType == consumerType
	joining := p.epoch == joinEpoch
	switch {
	case p.group == "" || p.member == "":
		return invalid("the group id and the member id cannot be empty")
	case p.instance != nil && *p.instance == "", p.rack != nil && *p.rack == "":
		return invalid("an instance id or rack must be null or not empty")
	case max(len(p.group), len(p.member), len(orEmpty(p.instance)), len(orEmpty(p.rack)), len(orEmpty(p.pattern))) > maxNameBytes:
		return invalid("an id or pattern is longer than 32767 bytes")
	case p.epoch < staticLeaveEpoch || p.epoch == staticLeaveEpoch && p.instance == nil:
		return invalid("the member epoch must be at least -1, or -2 with an instance id")
	case joining && consumer && (p.rebalanceTimeoutMillis < 0 || p.owned == nil || len(p.owned) > 0):
		return invalid("a member that joins must give a rebalance timeout and an empty list of partitions")
	case joining && consumer && p.topics == nil && p.pattern == nil, joining && !consumer && len(p.topics) == 0:
		return invalid("a member that joins must give a subscription")
	case p.assignor != nil && !slices.Contains(assignors, *p.assignor):
		return protocol.Errorf(kerr.UnsupportedAssignor, "assignor %.100q is not one of group.consumer.assignors, %v", *p.assignor, assignors)
	case p.pattern != nil:
		_, err := compilePattern(*p.pattern)
		return err
	}
	return nil
}

// consumerHeartbeat handles a heartbeat that has passed its check.
func (s *shard) consumerHeartbeat(p *heartbeat) (heartbeatResult, error) {
	g, err := s.groupFor(p)
	if err != nil {
		return heartbeatResult{}, err
	}
	defer s.reindex(g)
	old, err := s.identify(g, p)
	if err != nil {
		s.downgrade(g) // If it was upgraded for this member.
		return heartbeatResult{}, err
	}
	if p.epoch < 0 {
		s.leaveConsumerGroup(g, old, p.epoch)
		return heartbeatResult{member: p.member, epoch: p.epoch}, nil
	}
	m, changed := s.update(g, old, p)
	if changed || g.consumerGroup.targetsCheckedAt != s.image.Index {
		s.updateTargets(g)
	}
	before := m.Assigned
	if s.reconcile(g, m, p.owned) || changed {
		s.write(memberKey(g.id, m.id), m)
	}
	sessionTimeout, interval := s.env.timing(s.image, g)
	m.expires = s.now.Add(sessionTimeout)
	v := heartbeatResult{member: m.id, epoch: m.Epoch, interval: interval}
	// A client sends its subscription again after any error, when it may have missed a reply.
	if p.epoch != m.Epoch || p.topics != nil || p.pattern != nil || !before.same(m.Assigned) || p.owned != nil && !p.owned.same(m.Assigned) {
		v.assigned = partitionSet{}
		maps.Copy(v.assigned, m.Assigned)
	}
	return v, nil
}

// groupFor finds the group, or makes it for a member that joins. A classic group becomes a consumer group.
func (s *shard) groupFor(p *heartbeat) (*group, error) {
	g := s.groups[p.group]
	if p.epoch == joinEpoch && (g == nil || g.Type == classicType && p.groupType == consumerType && !g.hasMembers()) {
		g = s.group(p.group)
		g.header = header{Type: p.groupType, ProtocolType: p.groupType}
		g.classic = classicGroup{}
	} else if p.epoch == joinEpoch && g.Type == classicType && p.groupType == consumerType {
		return g, s.upgrade(g)
	}
	return s.typed(p.group, p.groupType)
}

// identify returns the member that sent a heartbeat, or the static one that it takes over from, or nil for a new one.
func (s *shard) identify(g *group, p *heartbeat) (*member, error) {
	m := g.consumerGroup.members[p.member]
	sameInstance := g.consumerGroup.static[orEmpty(p.instance)]
	switch {
	case sameInstance != nil && sameInstance != m && p.epoch != joinEpoch:
		return nil, protocol.Errorf(kerr.FencedInstanceID, "another member has taken instance id %.300q", *p.instance)
	case sameInstance != nil && sameInstance != m && (sameInstance.Epoch != staticLeaveEpoch && sameInstance.Classic == nil || m != nil):
		return nil, protocol.Errorf(kerr.UnreleasedInstanceID, "member %.300q still has instance id %.300q", sameInstance.id, *p.instance)
	case sameInstance != nil && sameInstance != m:
		return sameInstance, nil
	case m == nil && p.epoch == joinEpoch:
		return nil, s.checkRoom(g)
	case m == nil, p.instance != nil && sameInstance == nil && p.epoch != joinEpoch:
		return nil, protocol.Errorf(kerr.UnknownMemberID, "%.300q is not a member of group %.300q", p.member, g.id)
	case p.epoch <= joinEpoch || p.epoch == m.Epoch:
		return m, nil
	case p.epoch == m.PreviousEpoch && m.Epoch != staticLeaveEpoch && (g.Type == shareType || p.owned != nil && p.owned.within(m.Assigned)):
		return m, nil // It missed the reply that gave it its epoch.
	}
	return nil, protocol.Errorf(kerr.FencedMemberEpoch,
		"the member is at epoch %d, not %d; it must give up its partitions and join again", m.Epoch, p.epoch)
}

func (s *shard) checkRoom(g *group) error {
	limit := s.env.config.Groups.MaxConsumerSize
	if g.Type == shareType {
		limit = s.env.config.Groups.MaxShareSize
	}
	if n := len(g.consumerGroup.members); n >= limit {
		return protocol.Errorf(kerr.GroupMaxSizeReached,
			"group %.300q has the %d members that group.%s.max.size allows", g.id, n, g.Type)
	}
	return checkRepeats(kerr.GroupMaxSizeReached, g.id, len(g.consumerGroup.members)+1)
}

func (s *shard) leaveConsumerGroup(g *group, m *member, epoch int32) {
	if epoch == leaveEpoch {
		s.removeMember(g, m, "it left")
		s.afterRemoval(g)
		return
	}
	g.consumerGroup.unindex(m)
	m.Epoch = staticLeaveEpoch
	m.Revoking = nil
	g.consumerGroup.index(m)
	s.write(memberKey(g.id, m.id), m)
}

// update applies what a heartbeat says about its sender, and reports whether any of it is new.
func (s *shard) update(g *group, old *member, p *heartbeat) (*member, bool) {
	if old == nil {
		old = &member{}
	}
	m := *old
	m.id = p.member
	m.ClientID = p.who.ClientID
	m.Host = p.who.Host
	m.Principal = p.who.Principal
	m.Classic = p.classic
	if p.epoch == joinEpoch { // It says all there is, and has given up all that it held.
		m.Instance = orEmpty(p.instance)
		m.Rack = ""
		m.Pattern = ""
		m.Assignor = ""
		m.Topics = nil
		m.Epoch = joinEpoch
		m.Revoking = nil
		m.rejoinBy = time.Time{}
	}
	m.Rack = *cmp.Or(p.rack, &m.Rack)
	m.Pattern = *cmp.Or(p.pattern, &m.Pattern)
	m.Assignor = *cmp.Or(p.assignor, &m.Assignor)
	if p.rebalanceTimeoutMillis >= 0 {
		m.RebalanceTimeout = millis(p.rebalanceTimeoutMillis)
	}
	if p.topics != nil {
		m.Topics = slices.Compact(slices.Sorted(slices.Values(p.topics)))
	}
	details := func(m *member) any {
		return [...]any{m.ClientID, m.Host, m.Principal, m.Rack, m.Pattern, m.Assignor, m.RebalanceTimeout, m.Classic}
	}
	if p.epoch != joinEpoch && details(&m) == details(old) && slices.Equal(m.Topics, old.Topics) {
		return old, false
	}
	if old.id != "" && old.id != m.id {
		s.erase(memberKey(g.id, old.id))
	}
	g.consumerGroup.unindex(old)
	g.consumerGroup.index(&m)
	return &m, true
}

// reconcile takes a member one step towards its target, given what it says that it owns, and reports whether it moved.
func (s *shard) reconcile(g *group, m *member, owned partitionSet) bool {
	if m.Epoch == g.Epoch && len(m.Revoking) == 0 && m.Assigned.same(m.Target) {
		return false
	}
	// mayOwn is false only if the member has just told us that it has none of them.
	mayOwn := func(partitions partitionSet) bool {
		still, _ := partitions.split(owned)
		return g.Type == consumerType && len(partitions) > 0 && (owned == nil || len(still) > 0)
	}
	if mayOwn(m.Revoking) {
		return false
	}
	was := *m
	g.consumerGroup.unindex(m)
	defer g.consumerGroup.index(m)
	m.Assigned, m.Revoking = m.Assigned.split(m.Target)
	if mayOwn(m.Revoking) {
		m.revokeBy = s.now.Add(m.RebalanceTimeout)
		return true
	}
	m.Revoking = nil
	if m.Epoch != g.Epoch {
		m.PreviousEpoch = m.Epoch
		m.Epoch = g.Epoch
	}
	for p := range m.Target {
		if _, has := m.Assigned[p]; !has && (g.Type == shareType || g.consumerGroup.holders[p] == nil) {
			put((*map[topicPartition]int32)(&m.Assigned), p, m.Epoch)
		}
	}
	return was.Epoch != m.Epoch || len(was.Revoking) > 0 || !was.Assigned.same(m.Assigned)
}
