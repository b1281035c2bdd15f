package group

import (
	"bytes"
	"cmp"
	"fmt"
	"hash/fnv"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// The member epochs with a meaning of their own.
const (
	joinEpoch        = 0
	leaveEpoch       = -1
	staticLeaveEpoch = -2 // A static member that has stopped, and keeps its partitions for its next run.
)

// consumerGroup is the membership of a consumer or share group, in which the broker assigns.
type consumerGroup struct {
	members map[string]*member
	static  map[string]*member         // By instance id.
	holders map[topicPartition]*member // Who has each partition Assigned or Revoking. It means nothing in a share group.
	// targetsCheckedAt is the image that the targets were last checked against.
	targetsCheckedAt uint64
}

// A member moves towards its Target, and takes the group's epoch once it has nothing left to give up.
type member struct {
	Instance         string                 `json:"instance,omitempty"`
	Rack             string                 `json:"rack,omitempty"`
	ClientID         string                 `json:"clientId"`
	Host             string                 `json:"host"`
	Principal        string                 `json:"principal"` // Its pattern matches only the topics that it may describe.
	RebalanceTimeout time.Duration          `json:"rebalanceTimeout,omitempty"`
	Topics           []string               `json:"topics,omitempty"`
	Pattern          string                 `json:"pattern,omitempty"`
	Assignor         string                 `json:"assignor,omitempty"`
	Epoch            int32                  `json:"epoch"`
	PreviousEpoch    int32                  `json:"previousEpoch"`
	Target           partitionSet           `json:"target,omitempty"`
	Assigned         partitionSet           `json:"assigned,omitempty"`
	Revoking         partitionSet           `json:"revoking,omitempty"`
	Classic          *classicMemberMetadata `json:"guest,omitempty"` // Set if it speaks the classic protocol.

	id                string
	expires, revokeBy time.Time
	rejoinBy          time.Time // Not zero once a classic member has been told to join again.
}

// name identifies a member across the restarts of a static one.
func (m *member) name() string { return cmp.Or(m.Instance, m.id) }

// A topicPartition is a partition as broker-side assignment names it.
type topicPartition struct {
	topic protocol.UUID
	index int32
}

// partitionSet is a set of partitions. For those that a member holds, it gives the epoch at which it got them.
// Once it belongs to a member it is replaced, never changed.
type partitionSet map[topicPartition]int32

// MarshalText lets a topicPartition be a key in JSON.
func (p topicPartition) MarshalText() ([]byte, error) {
	return fmt.Appendf(nil, "%s:%d", p.topic, p.index), nil
}

// UnmarshalText reverses MarshalText.
func (p *topicPartition) UnmarshalText(text []byte) error {
	topic, index, _ := bytes.Cut(text, []byte(":"))
	n, err := strconv.ParseInt(string(index), 10, 32)
	if err != nil {
		return err
	}
	p.index = int32(n)
	return p.topic.UnmarshalText(topic)
}

// split divides a into what is also in b and what is not.
func (a partitionSet) split(b partitionSet) (in, out partitionSet) {
	for p, epoch := range a {
		if _, ok := b[p]; ok {
			put((*map[topicPartition]int32)(&in), p, epoch)
		} else {
			put((*map[topicPartition]int32)(&out), p, epoch)
		}
	}
	return in, out
}

func (a partitionSet) within(b partitionSet) bool {
	for p := range a {
		if _, ok := b[p]; !ok {
			return false
		}
	}
	return true
}

func (a partitionSet) same(b partitionSet) bool { return len(a) == len(b) && a.within(b) }

func (a partitionSet) sorted() []topicPartition {
	return slices.SortedFunc(maps.Keys(a), func(x, y topicPartition) int {
		return cmp.Or(bytes.Compare(x.topic[:], y.topic[:]), cmp.Compare(x.index, y.index))
	})
}

// byTopic calls f for each topic in order, with its partitions in order.
func (a partitionSet) byTopic(f func(topic protocol.UUID, indexes []int32)) {
	for rest := a.sorted(); len(rest) > 0; {
		topic := rest[0].topic
		var indexes []int32
		for ; len(rest) > 0 && rest[0].topic == topic; rest = rest[1:] {
			indexes = append(indexes, rest[0].index)
		}
		f(topic, indexes)
	}
}

func (d *consumerGroup) index(m *member) {
	put(&d.members, m.id, m)
	if m.Instance != "" {
		put(&d.static, m.Instance, m)
	}
	for _, held := range []partitionSet{m.Assigned, m.Revoking} {
		for p := range held {
			put(&d.holders, p, m)
		}
	}
}

func (d *consumerGroup) unindex(m *member) {
	delete(d.members, m.id)
	delete(d.static, m.Instance)
	for _, held := range []partitionSet{m.Assigned, m.Revoking} {
		for p := range held {
			delete(d.holders, p)
		}
	}
}

func (d *consumerGroup) inOrder() []*member {
	return slices.SortedFunc(maps.Values(d.members), func(a, b *member) int {
		return cmp.Or(cmp.Compare(a.name(), b.name()), cmp.Compare(a.id, b.id))
	})
}

// admit checks a commit. As in KIP-1251, an epoch that a heartbeat has just overtaken is good
// enough for the partitions that the member already had then.
func (d *consumerGroup) admit(who committer, commits []commit) error {
	m := d.members[who.member]
	switch {
	case m == nil:
		return kerr.UnknownMemberID
	case m.Classic == nil && !who.transactional && !who.knowsEpochs:
		return kerr.UnsupportedVersion
	case who.epoch == m.Epoch:
		return nil
	case who.epoch < m.Epoch &&
		!slices.ContainsFunc(commits, func(c commit) bool { return !m.heldSince(topicPartition{c.topicID, c.index}, who.epoch) }):
		return nil
	case who.transactional || m.Classic != nil:
		return kerr.IllegalGeneration
	}
	return kerr.StaleMemberEpoch
}

func (m *member) heldSince(p topicPartition, epoch int32) bool {
	since, held := m.Assigned[p]
	if !held {
		since, held = m.Revoking[p]
	}
	return held && since <= epoch
}

// evict removes a consumer for a LeaveGroup, which an admin or a classic member sends.
func (s *shard) evict(g *group, id, instance string) error {
	m := g.consumerGroup.members[id]
	if instance != "" {
		m = g.consumerGroup.static[instance]
	}
	if m == nil || g.Type != consumerType {
		return kerr.UnknownMemberID
	}
	if id != "" && id != m.id {
		return kerr.FencedInstanceID
	}
	s.removeMember(g, m, "it left, or an admin removed it")
	s.afterRemoval(g)
	return nil
}

// removeMember takes a member out. The caller then calls afterRemoval.
func (s *shard) removeMember(g *group, m *member, why string) {
	s.env.logger.Info("removed a member", "group", g.id, "member", m.id, "reason", why)
	g.consumerGroup.unindex(m)
	s.erase(memberKey(g.id, m.id))
}

func (s *shard) tickConsumerGroup(g *group) {
	before := len(g.consumerGroup.members)
	for _, m := range g.consumerGroup.members {
		if !s.now.Before(m.expires) {
			s.removeMember(g, m, "its session timed out")
		} else if len(m.Revoking) > 0 && !s.now.Before(m.revokeBy) || !m.rejoinBy.IsZero() && !s.now.Before(m.rejoinBy) {
			s.removeMember(g, m, "it did not give up its partitions within the rebalance timeout")
		}
	}
	if len(g.consumerGroup.members) < before {
		s.afterRemoval(g)
	}
}

// afterRemoval follows the removal of members.
func (s *shard) afterRemoval(g *group) {
	if !s.downgrade(g) {
		s.updateTargets(g)
	}
}

// compilePattern compiles a subscription, which must match whole names. Go's syntax is RE2, as Kafka's is.
func compilePattern(pattern string) (*regexp.Regexp, error) {
	re, err := regexp.Compile(pattern)
	if err != nil {
		return nil, protocol.Errorf(kerr.InvalidRegularExpression, "the subscription is not a valid RE2 pattern: %w", err)
	}
	re.Longest()
	return re, nil
}

// resolve gives the existing topics that each member subscribes to, in order.
func (s *shard) resolve(g *group) map[*member][]*metadata.Topic {
	matches := map[[3]string][]string{}
	resolved := make(map[*member][]*metadata.Topic, len(g.consumerGroup.members))
	for _, m := range g.consumerGroup.members {
		key := [3]string{m.Pattern, m.Principal, m.Host}
		if _, done := matches[key]; !done && m.Pattern != "" {
			matches[key] = s.match(m)
		}
		names := slices.Concat(m.Topics, matches[key])
		slices.Sort(names)
		for _, name := range slices.Compact(names) {
			if t := s.image.Topics[name]; t != nil {
				resolved[m] = append(resolved[m], t)
			}
		}
	}
	return resolved
}

func (s *shard) match(m *member) (names []string) {
	re, err := compilePattern(m.Pattern)
	if err != nil {
		return nil // It compiled when the member sent it.
	}
	who := &protocol.Caller{Principal: m.Principal, Host: m.Host, ClientID: m.ClientID}
	for name := range s.image.Topics {
		if re.FindString(name) == name && s.env.mayDescribe(who, name) {
			names = append(names, name)
		}
	}
	return names
}

// updateTargets starts a new epoch with new targets, if members, subscriptions or topics have changed.
func (s *shard) updateTargets(g *group) {
	g.consumerGroup.targetsCheckedAt = s.image.Index
	members := g.consumerGroup.inOrder()
	topics := s.resolve(g)
	assignor := s.chooseAssignor(g, members)
	digest := fnv.New64a()
	line := []byte(assignor)
	subscribers := make([]subscriber, len(members))
	for i, m := range members {
		subscribers[i] = subscriber{topics: topics[m], had: m.Target}
		line = strconv.AppendQuote(line, m.name())
		for _, t := range topics[m] {
			line = strconv.AppendInt(append(line, t.ID[:]...), int64(len(t.Partitions)), 10)
		}
		_, _ = digest.Write(line) // It never fails.
		line = line[:0]
	}
	if digest.Sum64() == g.Digest {
		return
	}
	g.Epoch++
	g.Digest = digest.Sum64()
	g.Protocol = assignor
	g.EmptySince = 0
	if len(members) == 0 {
		g.EmptySince = s.now.UnixMilli()
	}
	s.writeHeader(g)
	for i, target := range assign(assignor, subscribers) {
		if m := members[i]; !target.same(m.Target) {
			m.Target = target
			s.write(memberKey(g.id, m.id), m)
		}
	}
	s.env.logger.Info("group has new targets", "group", g.id, "epoch", g.Epoch, "members", len(members), "assignor", assignor)
}

// chooseAssignor returns the assignor that most members ask for, or else the broker's first.
func (s *shard) chooseAssignor(g *group, members []*member) string {
	if g.Type == shareType {
		return "simple"
	}
	votes := map[string]int{}
	for _, m := range members {
		votes[m.Assignor]++
	}
	allowed := append(slices.Clip(s.env.config.Groups.Assignors), "uniform")
	return slices.MaxFunc(allowed, func(a, b string) int { return cmp.Compare(votes[a], votes[b]) })
}

// state is the group's state as Kafka names it.
func (g *group) state() string {
	if g.Type == classicType {
		return g.classic.state.String()
	}
	if !g.hasMembers() {
		return "Empty"
	}
	for _, m := range g.consumerGroup.members {
		if g.Type == consumerType && (m.Epoch != g.Epoch || len(m.Revoking) > 0 || !m.Assigned.same(m.Target)) {
			return "Reconciling"
		}
	}
	return "Stable"
}
