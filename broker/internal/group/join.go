package group

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

const (
	// maxProtocols bounds the assignors that one member offers. Clients have a handful.
	maxProtocols = 100
	// maxInvited bounds the member ids that a group has given out and that have not been used yet.
	maxInvited = 100_000
)

func joinRefusal(memberID string, err error) *kmsg.JoinGroupResponse {
	return &kmsg.JoinGroupResponse{ErrorCode: protocol.Code(err), Generation: -1, MemberID: memberID}
}

// newMemberID has Kafka's shape: the client's own name for itself, and a UUID.
func newMemberID(prefix string) string {
	var b [16]byte
	_, _ = rand.Read(b[:]) // It never fails.
	prefix = strings.ToValidUTF8(prefix[:min(len(prefix), 1024)], "")
	return fmt.Sprintf("%s-%x-%x-%x-%x-%x", prefix, b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}

// applicant returns the member that a JoinGroup request describes.
func applicant(who *protocol.Caller, req *kmsg.JoinGroupRequest) *classicMember {
	m := &classicMember{ID: req.MemberID, Instance: orEmpty(req.InstanceID), ClientID: who.ClientID, Host: who.Host,
		SessionTimeout: millis(req.SessionTimeoutMillis), RebalanceTimeout: millis(req.RebalanceTimeoutMillis)}
	if req.RebalanceTimeoutMillis < 0 {
		m.RebalanceTimeout = m.SessionTimeout
	}
	for _, p := range req.Protocols {
		m.Protocols = append(m.Protocols, joinProtocol{p.Name, bytes.Clone(p.Metadata)})
	}
	return m
}

// join sends the member's generation to reply, now or when it has formed. After an error it sends nothing.
func (s *shard) join(who *protocol.Caller, req *kmsg.JoinGroupRequest, reply chan<- *kmsg.JoinGroupResponse) error {
	g := s.group(req.Group)
	next := applicant(who, req)
	defer s.reindex(g)
	if err := s.checkApplicant(next, req.ProtocolType); err != nil {
		return err
	}
	if g.Type == consumerType && g.hasMembers() {
		resp, err := s.joinConsumerGroup(g, who, next, req)
		if err == nil {
			reply <- resp
		}
		return err
	}
	known, err := s.checkJoin(g, next, req.ProtocolType)
	if err != nil {
		return err
	}
	c := &g.classic
	if g.Type != classicType { // An empty consumer group changes protocol, and keeps its offsets.
		g.header = header{Type: classicType, EmptySince: g.EmptySince}
		s.writeHeader(g)
	}
	if next.ID == "" {
		next.ID = newMemberID(cmp.Or(next.Instance, next.ClientID))
		if next.Instance == "" && req.Version >= 4 {
			// A client that loses our reply and tries again must not leave a member behind each time.
			put(&c.pendingMembers, next.ID, s.now.Add(next.SessionTimeout))
			reply <- joinRefusal(next.ID, kerr.MemberIDRequired)
			return nil
		}
	}
	next.joining = reply
	if known != nil {
		s.rejoin(g, known, next, req.Version)
		return nil
	}
	delete(c.pendingMembers, next.ID)
	c.add(next)
	g.ProtocolType = req.ProtocolType
	if c.state == empty || s.now.Before(c.gatherUntil) {
		c.gatherUntil = s.now.Add(s.env.config.Groups.InitialRebalanceDelay)
	}
	s.rebalance(g)
	return nil
}

func (s *shard) checkApplicant(m *classicMember, protocolType string) error {
	if m.SessionTimeout < s.env.config.Groups.MinSessionTimeout || m.SessionTimeout > s.env.config.Groups.MaxSessionTimeout {
		return kerr.InvalidSessionTimeout
	}
	if len(m.Protocols) > maxProtocols || max(len(m.ID), len(m.Instance), len(protocolType)) > maxNameBytes {
		return kerr.InvalidRequest
	}
	return nil
}

// checkJoin decides whether a client may join, and returns the member that it is or replaces, if any.
func (s *shard) checkJoin(g *group, next *classicMember, protocolType string) (known *classicMember, err error) {
	c := &g.classic
	limits := &s.env.config
	_, isPending := c.pendingMembers[next.ID]
	switch {
	case g.Type == shareType:
		return nil, kerr.InconsistentGroupProtocol
	case next.ID == "" && len(c.pendingMembers) >= maxInvited:
		return nil, kerr.CoordinatorLoadInProgress // The client backs off while some lapse.
	case next.ID == "":
		known = c.static[next.Instance]
	case !isPending || next.Instance != "":
		if known, err = c.find(next.ID, next.Instance); err != nil {
			return nil, err
		}
	}
	if known == nil && len(c.members) >= limits.Groups.MaxClassicSize {
		return nil, kerr.GroupMaxSizeReached
	}
	if protocolType == "" || len(c.members) > 0 && protocolType != g.ProtocolType ||
		!slices.ContainsFunc(next.Protocols, func(o joinProtocol) bool { return c.allOffer(o.Name) }) {
		return nil, kerr.InconsistentGroupProtocol
	}
	return known, nil
}

func (c *classicGroup) allOffer(name string) bool {
	for _, m := range c.members {
		if _, ok := m.protocolNamed(name); !ok {
			return false
		}
	}
	return true
}

// rejoin puts next in the place of old: the same member, or an earlier run of a static one.
func (s *shard) rejoin(g *group, old, next *classicMember, version int16) {
	c := &g.classic
	restarted := old.ID != next.ID
	leader := g.Leader
	unchanged := slices.EqualFunc(old.Protocols, next.Protocols, func(a, b joinProtocol) bool {
		return a.Name == b.Name && bytes.Equal(a.Metadata, b.Metadata)
	})
	if restarted {
		old.refuse(kerr.FencedInstanceID)
	} else {
		old.refuse(kerr.RebalanceInProgress)
	}
	next.Instance = old.Instance
	next.Assignment = old.Assignment
	next.rank = old.rank
	next.awaitsSync = old.awaitsSync
	delete(c.members, old.ID)
	c.members[next.ID] = next
	if next.Instance != "" {
		c.static[next.Instance] = next
	}
	if leader == old.ID {
		g.Leader = next.ID
	}
	switch {
	case restarted && c.state == stable && c.chooseProtocol() == g.Protocol:
		// The point of static membership: it gets its old assignment back, and nobody else notices.
		s.writeHeader(g)
		resp := g.generation(next)
		resp.SkipAssignment = version >= 9 && g.Leader == next.ID
		if !resp.SkipAssignment {
			// An older client would assign if it knew that it leads.
			resp.LeaderID = leader
			resp.Members = nil
		}
		s.answerJoin(next, resp)
	case !restarted && unchanged && (c.state == completing || c.state == stable && next.ID != g.Leader):
		s.answerJoin(next, g.generation(next)) // It missed our reply. A leader joins again to ask for a rebalance.
	default:
		s.rebalance(g)
	}
}

func (s *shard) answerJoin(m *classicMember, resp *kmsg.JoinGroupResponse) {
	m.joining <- resp
	m.joining = nil
	m.expires = s.now.Add(m.SessionTimeout)
}

// generation describes the present generation to a member. Only the leader is told of the others.
func (g *group) generation(to *classicMember) *kmsg.JoinGroupResponse {
	resp := &kmsg.JoinGroupResponse{
		Generation: g.Epoch, ProtocolType: new(g.ProtocolType), Protocol: new(g.Protocol), LeaderID: g.Leader, MemberID: to.ID,
	}
	if to.ID == g.Leader {
		for _, m := range g.classic.inOrder() {
			o, _ := m.protocolNamed(g.Protocol)
			resp.Members = append(resp.Members, kmsg.JoinGroupResponseMember{
				MemberID: m.ID, InstanceID: orNil(m.Instance), ProtocolMetadata: o.Metadata,
			})
		}
	}
	return resp
}

// rebalance makes all members join again, unless they are doing so already.
func (s *shard) rebalance(g *group) {
	c := &g.classic
	if c.state != preparing {
		c.state = preparing
		c.deadline = s.now.Add(c.rebalanceTimeout())
		for _, m := range c.members {
			m.awaitsSync = false
			if m.syncing != nil {
				m.refuse(kerr.RebalanceInProgress)
				m.expires = s.now.Add(m.SessionTimeout)
			}
		}
	}
	s.tryGeneration(g)
}

func (c *classicGroup) rebalanceTimeout() (longest time.Duration) {
	for _, m := range c.members {
		longest = max(longest, m.RebalanceTimeout)
	}
	return longest
}

// tryGeneration starts the next generation if all have joined or the time is up.
func (s *shard) tryGeneration(g *group) {
	c := &g.classic
	if c.state != preparing {
		return
	}
	late := !s.now.Before(c.deadline)
	for _, m := range c.members {
		if !late && (m.joining == nil || len(c.pendingMembers) > 0 || s.now.Before(c.gatherUntil)) {
			return
		}
		if m.joining == nil && m.Instance == "" { // A static member keeps its place for its whole session.
			s.removeClassic(g, m, "it did not join within the rebalance timeout")
		}
	}
	c.gatherUntil = time.Time{}
	c.deadline = s.now.Add(c.rebalanceTimeout())
	if len(c.members) == 0 {
		c.state = empty
		g.header = header{Type: classicType, ProtocolType: g.ProtocolType, Epoch: g.Epoch + 1, EmptySince: s.now.UnixMilli()}
		s.writeHeader(g)
		return
	}
	present := slices.DeleteFunc(c.inOrder(), func(m *classicMember) bool { return m.joining == nil })
	if len(present) == 0 {
		return // Only absent static members are left. One returns, or their sessions end.
	}
	if leader := c.members[g.Leader]; leader == nil || leader.joining == nil {
		g.Leader = present[0].ID
	}
	c.state = completing
	g.Epoch++
	g.Protocol = c.chooseProtocol()
	g.EmptySince = 0
	for _, m := range c.members {
		m.Assignment = nil
	}
	for _, m := range present {
		m.awaitsSync = true
		s.answerJoin(m, g.generation(m))
	}
}

// chooseProtocol lets each member vote for its favourite among the protocols that all support.
func (c *classicGroup) chooseProtocol() (winner string) {
	members := c.inOrder()
	votes := map[string]int{}
	for _, o := range members[0].Protocols {
		if c.allOffer(o.Name) {
			votes[o.Name] = 0
		}
	}
	most := 0
	for _, m := range members {
		for _, o := range m.Protocols {
			if n, common := votes[o.Name]; common {
				votes[o.Name] = n + 1
				if n+1 > most {
					winner = o.Name
					most = n + 1
				}
				break
			}
		}
	}
	return winner
}
