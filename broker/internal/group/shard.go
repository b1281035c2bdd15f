// Package group is the group coordinator: classic groups, consumer groups (KIP-848), the members and
// durable state of share groups (KIP-932), and committed offsets, all in __consumer_offsets.
//
// A shard decides and does no I/O; a Coordinator authorizes requests and runs them on shards.
//
// Invariants:
//
//   - Offsets and share state change only by replaying records. Membership changes in place, and is
//     written in the same step; of a classic group only finished generations are written, as in Kafka.
//   - No two members of a consumer group hold a partition at once, and one that must give up a partition
//     holds it until it says that it has.
//   - An offset belongs to one creation of a topic, and is invisible once that topic is deleted.
//   - An owner, such as a mirror, never overwrites the offsets of a group that has members.
package group

import (
	"context"
	"log/slog"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

// maxNameBytes bounds ids, as the older versions of the protocol do.
const maxNameBytes = 1<<15 - 1

// The types of group, as ListGroups names them.
const (
	classicType  = "classic"
	consumerType = "consumer"
	shareType    = "share"
)

// environment is what shards read of the broker around them.
type environment struct {
	image       func() *metadata.Image
	mayDescribe func(who *protocol.Caller, topic string) bool
	logger      *slog.Logger
	config      settings.BrokerConfig
	// A group's settings are its own, of schema, and then broker's. defaults are those of a group that has none of its own.
	schema   *props.Schema
	broker   props.Values
	defaults settings.GroupConfig
}

func newEnvironment(
	broker props.Values, image func() *metadata.Image, mayDescribe func(*protocol.Caller, string) bool, logger *slog.Logger,
) *environment {
	e := &environment{image: image, mayDescribe: mayDescribe, logger: logger, schema: settings.Group(), broker: broker}
	e.config = props.Decode[settings.BrokerConfig](broker)
	e.defaults = props.Decode[settings.GroupConfig](settings.TopicValues(e.schema, nil, broker))
	return e
}

func (e *environment) groupSettings(image *metadata.Image, id string) settings.GroupConfig {
	own := image.Configs[metadata.Resource{Type: kmsg.ConfigResourceTypeGroupConfig, Name: id}]
	if len(own) == 0 {
		return e.defaults
	}
	return props.Decode[settings.GroupConfig](settings.TopicValues(e.schema, own, e.broker))
}

// timing gives the session timeout and the heartbeat interval of a consumer group or a share group.
func (e *environment) timing(image *metadata.Image, g *group) (sessionTimeout, heartbeatInterval time.Duration) {
	c := e.groupSettings(image, g.id)
	if g.Type == shareType {
		return c.ShareSessionTimeout, c.ShareHeartbeatInterval
	}
	return c.ConsumerSessionTimeout, c.ConsumerHeartbeatInterval
}

// A group exists while it has a stored header, members or offsets.
type group struct {
	id string
	header
	stored bool // Whether the log holds a header.
	// published is set while the log holds a classicKind record. That implies stored.
	published bool

	classic       classicGroup
	consumerGroup consumerGroup

	offsets map[partition]offset
	pending map[int64]map[partition]offset // By producer, until its transaction ends.
	shares  map[partition]*shareState
}

// A header is what is stored of a group apart from its offsets and its broker-assigned members.
type header struct {
	Type         string `json:"type"`
	ProtocolType string `json:"protocolType,omitempty"`
	Epoch        int32  `json:"epoch"` // In a classic group, the generation.
	EmptySince   int64  `json:"emptySince,omitempty"`
	Protocol     string `json:"protocol,omitempty"` // The assignor that the members chose.
	Leader       string `json:"leader,omitempty"`
	Digest       uint64 `json:"digest,omitempty"` // Of all that the targets were computed from.
}

type partition struct {
	topic string
	index int32
}

func (g *group) hasMembers() bool { return len(g.classic.members)+len(g.consumerGroup.members) > 0 }

// busy reports whether the group has members, or clients that are about to be.
func (g *group) busy() bool { return g.hasMembers() || len(g.classic.pendingMembers) > 0 }

func (g *group) hasOffsets() bool { return len(g.offsets)+len(g.pending)+len(g.shares) > 0 }

// A shard holds the groups of one partition of __consumer_offsets.
type shard struct {
	env    *environment
	groups map[string]*group
	busy   map[*group]bool           // The groups that have deadlines.
	txns   map[int64]map[*group]bool // The groups in which each producer has pending offsets.

	dropped   <-chan struct{} // Nil while loading.
	nextSweep time.Time

	// Valid during one step.
	now     time.Time
	image   *metadata.Image
	records []coord.Record
	bytes   int // The size of records.
	// added counts, by group id, the keys that records add to groups with long ids.
	added map[string]int
	// noRoom is set if the disk has no room for what an owner or a share partition's leader asks to write.
	noRoom error
}

func newShard(env *environment) *shard {
	return &shard{env: env, groups: map[string]*group{}, busy: map[*group]bool{}, txns: map[int64]map[*group]bool{}}
}

// step runs one decision, and returns the records that it wrote.
func (s *shard) step(now time.Time, decide func(*shard) error) ([]coord.Record, error) {
	s.now = now
	s.image = s.env.image()
	err := decide(s)
	records := s.records
	s.image = nil
	s.records = nil
	s.bytes = 0
	s.added = nil
	s.noRoom = nil
	return records, err
}

// group returns the group with an id, adding it if there is none. The caller calls reindex afterwards.
func (s *shard) group(id string) *group {
	g := s.groups[id]
	if g == nil {
		g = &group{id: id, header: header{Type: classicType}}
		s.groups[id] = g
	}
	return g
}

// reindex brings the shard's indexes up to date with a group that has changed.
func (s *shard) reindex(g *group) {
	if g.busy() {
		s.busy[g] = true
		return
	}
	delete(s.busy, g)
	if !g.stored && !g.hasOffsets() {
		delete(s.groups, g.id)
	}
}

// Start implements coord.Starter. Every member gets a whole session to find the new coordinator.
func (s *shard) Start(ctx context.Context, now time.Time) {
	s.dropped = ctx.Done()
	s.nextSweep = now.Add(s.env.config.Offsets.RetentionInterval)
	image := s.env.image()
	for g := range s.busy {
		for _, m := range g.classic.members {
			m.expires = now.Add(m.SessionTimeout)
		}
		session, _ := s.env.timing(image, g)
		for _, m := range g.consumerGroup.members {
			m.expires = now.Add(session)
			m.revokeBy = now.Add(m.RebalanceTimeout)
			if m.Classic != nil {
				m.expires = now.Add(m.Classic.SessionTimeout)
			}
			g.consumerGroup.index(m)
		}
	}
}

// Tick implements coord.Ticker.
func (s *shard) Tick(now time.Time) []coord.Record {
	records, _ := s.step(now, func(s *shard) error {
		for g := range s.busy {
			if s.bytes >= maxTickBytes {
				return nil
			}
			if g.Type == classicType {
				s.tickClassic(g)
			} else {
				s.tickConsumerGroup(g)
			}
			s.reindex(g)
		}
		if !now.Before(s.nextSweep) && s.sweep() {
			s.nextSweep = now.Add(s.env.config.Offsets.RetentionInterval)
		}
		return nil
	})
	return records
}

// liveTopic returns the topic that an offset was written for, or nil if it has been deleted.
func (s *shard) liveTopic(name string, localID uint64) *metadata.Topic {
	if t := s.image.Topics[name]; t != nil && t.LocalID == localID {
		return t
	}
	return nil
}

func checkGroupID(id string) error {
	if id == "" {
		return protocol.Errorf(kerr.InvalidGroupID, "the group id is empty")
	}
	return checkLength(id)
}

// checkLength is for the offset APIs, which in Kafka still take the empty group id.
func checkLength(id string) error {
	if len(id) > maxNameBytes {
		return protocol.Errorf(kerr.InvalidGroupID, "a group id of %d bytes is above the limit of %d", len(id), maxNameBytes)
	}
	return nil
}

// typed returns a group that must exist and be of a type.
func (s *shard) typed(id, groupType string) (*group, error) {
	switch g := s.groups[id]; {
	case g == nil:
		return nil, notFound(id)
	case g.Type != groupType:
		return nil, protocol.Errorf(kerr.GroupIDNotFound, "group %.300q is a %s group, not a %s group", id, g.Type, groupType)
	default:
		return g, nil
	}
}

func notFound(id string) error {
	return protocol.Errorf(kerr.GroupIDNotFound, "group %.300q does not exist", id)
}

func notEmpty(id string) error {
	return protocol.Errorf(kerr.NonEmptyGroup, "group %.300q has members; stop them first", id)
}

func millis(ms int32) time.Duration { return time.Duration(ms) * time.Millisecond }

// orNil is the wire form of a nullable string.
func orNil(s string) *string {
	if s == "" {
		return nil
	}
	return &s
}

func orEmpty(s *string) string {
	if s == nil {
		return ""
	}
	return *s
}
