package group

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// A classicState is a step of the cycle empty, preparing (members join), completing (the leader assigns), stable.
type classicState int

const (
	empty classicState = iota
	preparing
	completing
	stable
)

func (c classicState) String() string {
	return [...]string{"Empty", "PreparingRebalance", "CompletingRebalance", "Stable"}[c]
}

// classicGroup is the membership of a group whose leader assigns. Its state is empty exactly when it has no members.
type classicGroup struct {
	state          classicState
	members        map[string]*classicMember
	static         map[string]*classicMember // By instance id.
	pendingMembers map[string]time.Time      // Ids given out with MEMBER_ID_REQUIRED, and when they lapse.
	joined         int                       // Counts the members ever added, to keep them in order.
	// deadline is for joining while preparing, and afterwards for syncing.
	deadline time.Time
	// gatherUntil holds back a new group's first generation, so that it does not rebalance for each member that starts.
	gatherUntil time.Time
}

type classicMember struct {
	ID               string         `json:"id"`
	Instance         string         `json:"instance,omitempty"`
	ClientID         string         `json:"clientId"`
	Host             string         `json:"host"`
	SessionTimeout   time.Duration  `json:"sessionTimeout"`
	RebalanceTimeout time.Duration  `json:"rebalanceTimeout"`
	Protocols        []joinProtocol `json:"protocols"` // In order of preference.
	Assignment       []byte         `json:"assignment"`

	rank       int
	expires    time.Time // Does not count while a request waits.
	awaitsSync bool
	// Each holds the one reply to a request that waits, and is nil if none does.
	joining chan<- *kmsg.JoinGroupResponse
	syncing chan<- *kmsg.SyncGroupResponse
}

// A joinProtocol is an assignor that a member supports, and its input.
type joinProtocol struct {
	Name     string `json:"name"`
	Metadata []byte `json:"metadata"`
}

func (m *classicMember) protocolNamed(name string) (joinProtocol, bool) {
	if i := slices.IndexFunc(m.Protocols, func(o joinProtocol) bool { return o.Name == name }); i >= 0 {
		return m.Protocols[i], true
	}
	return joinProtocol{}, false
}

// refuse answers the member's waiting requests with an error.
func (m *classicMember) refuse(err error) {
	if m.joining != nil {
		m.joining <- joinRefusal(m.ID, err)
	}
	if m.syncing != nil {
		m.syncing <- &kmsg.SyncGroupResponse{ErrorCode: protocol.Code(err)}
	}
	m.joining, m.syncing = nil, nil
}

func (c *classicGroup) add(m *classicMember) {
	c.joined++
	m.rank = c.joined
	put(&c.members, m.ID, m)
	if m.Instance != "" {
		put(&c.static, m.Instance, m)
	}
}

func (c *classicGroup) inOrder() []*classicMember {
	return slices.SortedFunc(maps.Values(c.members), func(a, b *classicMember) int { return cmp.Compare(a.rank, b.rank) })
}

// find returns the member that a request claims to come from.
func (c *classicGroup) find(id, instance string) (*classicMember, error) {
	m := c.members[id]
	if instance != "" {
		m = c.static[instance]
	}
	if m == nil {
		return nil, kerr.UnknownMemberID
	}
	if m.ID != id {
		return nil, kerr.FencedInstanceID
	}
	return m, nil
}

// current is find for a request that must be of the present generation. It counts as a sign of life.
func (s *shard) current(groupID, id, instance string, generation int32) (*group, *classicMember, error) {
	g := s.groups[groupID]
	if g == nil {
		return nil, nil, kerr.UnknownMemberID
	}
	m, err := g.classic.find(id, instance)
	if err != nil {
		return nil, nil, err
	}
	if generation != g.Epoch {
		return nil, nil, kerr.IllegalGeneration
	}
	m.expires = s.now.Add(m.SessionTimeout)
	return g, m, nil
}

func (s *shard) admitClassic(g *group, who committer) error {
	_, _, err := s.current(g.id, who.member, who.instance, who.epoch)
	if err == nil && !who.transactional && g.classic.state == completing {
		return kerr.RebalanceInProgress
	}
	return err
}

func (s *shard) classicHeartbeat(req *kmsg.HeartbeatRequest) error {
	if g := s.groups[req.Group]; g != nil && g.Type == consumerType {
		return s.heartbeatInConsumerGroup(g, req)
	}
	g, _, err := s.current(req.Group, req.MemberID, orEmpty(req.InstanceID), req.Generation)
	if err == nil && g.classic.state == preparing {
		return kerr.RebalanceInProgress
	}
	return err
}

// sync sends the member's assignment to reply, once the leader has given it. After an error it sends nothing.
func (s *shard) sync(req *kmsg.SyncGroupRequest, reply chan<- *kmsg.SyncGroupResponse) error {
	if g := s.groups[req.Group]; g != nil && g.Type == consumerType {
		resp, err := s.syncConsumerGroup(g, req)
		if err == nil {
			reply <- resp
		}
		return err
	}
	g, m, err := s.current(req.Group, req.MemberID, orEmpty(req.InstanceID), req.Generation)
	switch {
	case err != nil:
		return err
	case req.ProtocolType != nil && *req.ProtocolType != g.ProtocolType, req.Protocol != nil && *req.Protocol != g.Protocol:
		return kerr.InconsistentGroupProtocol
	case g.classic.state == preparing:
		return kerr.RebalanceInProgress
	}
	m.refuse(kerr.RebalanceInProgress) // An earlier request, which the client has given up on.
	m.syncing = reply
	m.awaitsSync = false
	if g.classic.state == stable {
		s.answerSync(g, m)
	} else if m.ID == g.Leader {
		for _, a := range req.GroupAssignment {
			if assignee := g.classic.members[a.MemberID]; assignee != nil {
				assignee.Assignment = bytes.Clone(a.MemberAssignment)
			}
		}
		g.classic.state = stable
		s.writeHeader(g)
		for _, waiter := range g.classic.members {
			s.answerSync(g, waiter)
		}
		s.env.logger.Info("group is stable", "group", g.id, "generation", g.Epoch, "members", len(g.classic.members))
	}
	return nil
}

func (s *shard) answerSync(g *group, m *classicMember) {
	if m.syncing != nil {
		m.syncing <- &kmsg.SyncGroupResponse{ProtocolType: new(g.ProtocolType), Protocol: new(g.Protocol), MemberAssignment: m.Assignment}
		m.syncing = nil
		m.expires = s.now.Add(m.SessionTimeout)
	}
}

// leave removes one member from a group of any type. An admin may name a static member by its instance id alone.
func (s *shard) leave(g *group, id, instance string) error {
	defer s.reindex(g)
	if g.Type != classicType {
		return s.evict(g, id, instance)
	}
	c := &g.classic
	if _, ok := c.pendingMembers[id]; ok {
		delete(c.pendingMembers, id)
		s.tryGeneration(g)
		return nil
	}
	if m := c.static[instance]; id == "" && m != nil {
		id = m.ID
	}
	m, err := c.find(id, instance)
	if err == nil {
		s.removeClassic(g, m, "it left")
		s.rebalance(g)
	}
	return err
}

func (s *shard) removeClassic(g *group, m *classicMember, why string) {
	s.env.logger.Info("removed a member", "group", g.id, "member", m.ID, "reason", why)
	m.refuse(kerr.UnknownMemberID)
	delete(g.classic.members, m.ID)
	delete(g.classic.static, m.Instance)
}

func (s *shard) tickClassic(g *group) {
	c := &g.classic
	maps.DeleteFunc(c.pendingMembers, func(_ string, lapses time.Time) bool { return !s.now.Before(lapses) })
	before := len(c.members)
	for _, m := range c.members {
		if m.joining == nil && m.syncing == nil && !s.now.Before(m.expires) {
			s.removeClassic(g, m, "its session timed out")
		} else if m.awaitsSync && !s.now.Before(c.deadline) {
			s.removeClassic(g, m, "it did not sync within the rebalance timeout")
		}
	}
	if len(c.members) < before {
		s.rebalance(g)
	} else {
		s.tryGeneration(g)
	}
}

func (g *group) classicSubscriptions() (map[string]bool, bool) {
	topics := map[string]bool{}
	for _, m := range g.classic.members {
		if g.ProtocolType != consumerType {
			return nil, false
		}
		for _, o := range m.Protocols {
			r := kbin.Reader{Src: o.Metadata}
			r.Int16() // Every version starts with the topics.
			for n := r.ArrayLen(); n > 0 && r.Ok(); n-- {
				topics[r.String()] = true
			}
			if !r.Ok() {
				return nil, false
			}
		}
	}
	return topics, true
}
