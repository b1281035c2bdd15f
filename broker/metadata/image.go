// Package metadata is the cluster's replicated state: the records of the metadata log, the immutable
// Image that they build, and the Changes that brokers ask the controller for. It does no I/O.
//
// Invariants of every Image:
//
//   - Nothing reachable from it is ever modified. A topic that did not change keeps its pointer in the
//     next image, so comparing pointers finds what changed.
//   - A partition's leader is in its ISR, and its ISR is among its replicas.
//   - A replica is in at most one of the ISR, the ELR and the last known ELR.
//   - A partition is read-only only if its topic has a ReadOnly, and a topic has one only while a partition is.
//
// The package exists for kmirror's promised Go API (broker.Start and mirror.New) and may change.
package metadata

import (
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// NoLeader is the leader of an offline partition.
const NoLeader = -1

// An Image is the cluster's metadata after some prefix of the log. The zero Image is the one before any record.
type Image struct {
	Index uint64 // Of the last log entry applied.
	Cluster
	Brokers map[int32]*Broker
	Topics  map[string]*Topic
	Configs map[Resource]map[string]string // Dynamic settings of brokers and groups. Topics carry their own.
	ACLs    map[ACL]string                 // To who wrote it: "" for a client, or an extension's name for itself.

	byID       map[protocol.UUID]*Topic
	entries    map[string]map[string][]byte
	partitions int
}

// Cluster is what there is one of.
type Cluster struct {
	ClusterID      string `json:"id"`
	Controller     int32  `json:"controller"`
	NextProducerID int64  `json:"nextProducerId"`
	// Format is the format version that every node can read. It never falls. Zero stands for 1.
	Format int `json:"format,omitempty"`
	// Recovery is the last one that the cluster has been through, if any.
	Recovery Recovery `json:"recovery,omitzero"`
}

// A Recovery is the cluster's new start from one surviving node. Nodes that were in it before are refused afterwards.
type Recovery struct {
	Count int           `json:"count"` // Of all recoveries so far, this one included.
	ID    protocol.UUID `json:"id"`    // Tells apart the recoveries of two survivors.
	Node  int32         `json:"node"`
}

// BrokerState says whether a broker may lead partitions.
type BrokerState string

// A broker is Starting from registration until it has opened its logs, and Fenced once it has stopped or missed its heartbeats.
const (
	Starting BrokerState = "starting"
	Active   BrokerState = "active"
	Stopping BrokerState = "stopping"
	Fenced   BrokerState = "fenced"
)

// A Broker is a node's latest registration.
type Broker struct {
	ID          int32             `json:"id"`
	Epoch       int64             `json:"epoch"`       // Grows with each registration.
	Incarnation protocol.UUID     `json:"incarnation"` // New at each start of the process.
	State       BrokerState       `json:"state"`
	Rack        string            `json:"rack,omitempty"`
	Endpoints   map[string]string `json:"endpoints"`   // Listener name to advertised host:port.
	PeerAddress string            `json:"peerAddress"` // Where other brokers reach it.
	Dirs        []string          `json:"dirs"`        // The ids of its data directories.
	// ControllerAddress is its controller listener. Only a node that has one can vote.
	ControllerAddress string `json:"controllerAddress,omitempty"`
	// Stopped is set while the broker is Fenced after a controlled shutdown, and so has all its logs on disk.
	Stopped bool `json:"stopped,omitempty"`
}

// Serving reports whether clients may be sent to b, which may be nil.
func (b *Broker) Serving() bool { return b != nil && (b.State == Active || b.State == Stopping) }

// A Topic is one creation of a name.
type Topic struct {
	Name string        `json:"name"`
	ID   protocol.UUID `json:"id"`
	// LocalID is new at each creation, unlike ID, which a mirrored topic takes from its source.
	LocalID    uint64            `json:"localId"`
	Internal   bool              `json:"internal,omitempty"` // A coordinator's log.
	Configs    map[string]string `json:"configs,omitempty"`
	ReadOnly   *ReadOnly         `json:"fence,omitempty"`
	Partitions []Partition       `json:"partitions,omitempty"`
}

// A ReadOnly makes a topic read-only for everyone but its owner. It ends one partition at a time.
type ReadOnly struct {
	Owner string `json:"owner"`
	// Reason completes the refusal `topic "t" is read-only ...`.
	Reason string `json:"reason"`
	// Ending lets leaders make their partitions writable, and gives writers a retriable error until they have.
	Ending bool `json:"lifting,omitempty"`
	// Sets holds settings that the topic has for exactly as long as it is read-only.
	Sets map[string]string `json:"sets,omitempty"`
	// Alterable names the settings that others may still change. A trailing * matches any ending.
	Alterable []string `json:"alterable,omitempty"`
}

// Refusal is the error for an attempt to change a read-only topic.
func (r *ReadOnly) Refusal(topic string) error {
	return protocol.Errorf(kerr.PolicyViolation, "topic %q is read-only %s", topic, r.Reason)
}

// Allows reports whether someone other than the owner may change a setting.
func (r *ReadOnly) Allows(setting string) bool {
	_, held := r.Sets[setting]
	return !held && slices.ContainsFunc(r.Alterable, func(name string) bool {
		prefix, wild := strings.CutSuffix(name, "*")
		return name == setting || wild && strings.HasPrefix(setting, prefix)
	})
}

// A Partition's JSON names are short because a record can hold 100,000 of them.
type Partition struct {
	Replicas []int32 `json:"r"` // In order of preference for leadership.
	ISR      []int32 `json:"i"`
	Leader   int32   `json:"l"`
	// LeaderEpoch grows whenever the leader changes or restarts, or a replica is removed or discards its log.
	// Epoch grows with every change to the partition.
	LeaderEpoch  int32         `json:"le,omitempty"`
	Epoch        int32         `json:"e,omitempty"`
	Offline      []int32       `json:"off,omitempty"` // Replicas whose log has failed since their broker registered.
	ReadOnly     bool          `json:"f,omitempty"`
	Reassignment *Reassignment `json:"move,omitempty"`
	Eligibility
	// RiskEpoch is the leader epoch that the last election from outside the ISR began. What a replica wrote before
	// it, and the leader lacks, may exist nowhere else.
	RiskEpoch int32 `json:"re,omitempty"`
	// Fallback lists the running replicas that were in sync when the leader replaced its log, and have not been since. Each holds
	// the old log or the new one, whole, and leads if no other replica can. It is empty unless the partition is read-only.
	Fallback []int32 `json:"fb,omitempty"`
	// LostDirs are the data directories that the last replica to be in sync had when its broker came back without them.
	// Nothing has been written since, so with those it is whole again. It is empty while the partition has a leader.
	LostDirs []string `json:"lost,omitempty"`
	// Grace is what its owner gave the partition when it last became writable.
	Grace *RetentionGrace `json:"grace,omitempty"`
}

// Equal reports whether two partitions say the same.
func (p *Partition) Equal(other *Partition) bool {
	return p.Leader == other.Leader && p.LeaderEpoch == other.LeaderEpoch && p.Epoch == other.Epoch && p.RiskEpoch == other.RiskEpoch &&
		p.ReadOnly == other.ReadOnly && slices.Equal(p.Replicas, other.Replicas) && slices.Equal(p.ISR, other.ISR) &&
		slices.Equal(p.Offline, other.Offline) && slices.Equal(p.Fallback, other.Fallback) && p.SameEligibility(other.Eligibility) &&
		slices.Equal(p.LostDirs, other.LostDirs) &&
		sameTarget(p.Reassignment, other.Reassignment) && sameTarget(p.Grace, other.Grace)
}

// sameTarget is reflect.DeepEqual, and quick for pointers that are mostly nil.
func sameTarget[T any](a, b *T) bool { return a == b || reflect.DeepEqual(a, b) }

// A RetentionGrace lets the records below EndOffset stay for Millis longer than retention.ms.
type RetentionGrace struct {
	EndOffset int64 `json:"end"`
	Millis    int64 `json:"ms"`
}

// A Reassignment is a reassignment under way. Meanwhile the partition's replicas are those of both lists.
type Reassignment struct {
	From []int32 `json:"from"`
	To   []int32 `json:"to"`
}

// Adding lists the replicas that the reassignment creates.
func (r *Reassignment) Adding() []int32 { return Without(r.To, r.From...) }

// Removing lists the replicas that the reassignment deletes.
func (r *Reassignment) Removing() []int32 { return Without(r.From, r.To...) }

// Without returns a copy of a list of brokers with some left out.
func Without(ids []int32, drop ...int32) []int32 {
	return slices.DeleteFunc(slices.Clone(ids), func(id int32) bool { return slices.Contains(drop, id) })
}

// A Resource has dynamic settings. The broker resource with an empty name holds the defaults for all brokers.
type Resource struct {
	Type kmsg.ConfigResourceType `json:"type"`
	Name string                  `json:"name"`
}

// An ACL allows or denies one operation.
type ACL struct {
	ResourceType kmsg.ACLResourceType
	ResourceName string
	PatternType  kmsg.ACLResourcePatternType
	Principal    string
	Host         string
	Operation    kmsg.ACLOperation
	Permission   kmsg.ACLPermissionType
}

// Covers reports whether the ACL is about a resource.
func (a ACL) Covers(kind kmsg.ACLResourceType, name string) bool {
	if a.PatternType == kmsg.ACLResourcePatternTypePrefixed {
		return a.ResourceType == kind && strings.HasPrefix(name, a.ResourceName)
	}
	return a.ResourceType == kind && (a.ResourceName == name || a.ResourceName == "*")
}

func (a ACL) String() string {
	return fmt.Sprintf("%s %s from %s to %s %s %s %q",
		a.Permission, a.Principal, a.Host, a.Operation, a.PatternType, a.ResourceType, a.ResourceName)
}

// An Entry is a record that the broker stores without reading it. A nil Value stands for no entry.
type Entry struct {
	Space string `json:"space"`
	Key   string `json:"key"`
	Value []byte `json:"value"`
}

// TopicByID returns nil if there is no such topic.
func (im *Image) TopicByID(id protocol.UUID) *Topic { return im.byID[id] }

// PartitionCount is the number of partitions in all topics.
func (im *Image) PartitionCount() int { return im.partitions }

// TopicNames lists the topics in order.
func (im *Image) TopicNames() []string { return slices.Sorted(maps.Keys(im.Topics)) }

// Entries returns the entries of one space by key.
func (im *Image) Entries(space string) map[string][]byte { return im.entries[space] }

// Partition looks up a partition, or fails with UNKNOWN_TOPIC_OR_PARTITION.
func (im *Image) Partition(topic string, index int32) (*Topic, Partition, error) {
	t := im.Topics[topic]
	if t == nil {
		return nil, Partition{}, UnknownTopic(topic)
	}
	if index < 0 || int(index) >= len(t.Partitions) {
		return nil, Partition{}, protocol.Errorf(kerr.UnknownTopicOrPartition,
			"topic %q has %d partition(s), so there is no partition %d", topic, len(t.Partitions), index)
	}
	return t, t.Partitions[index], nil
}

// UnknownTopic is the error for a topic that does not exist. It quotes no more than a legal name, since a request
// can get it for each of many partitions.
func UnknownTopic(name string) error {
	return protocol.Errorf(kerr.UnknownTopicOrPartition, "topic %.300q does not exist", name)
}

var legalName = regexp.MustCompile(`^[a-zA-Z0-9._-]{1,249}$`)

// CheckName applies Kafka's rules for topic names, which also make a name safe in a path.
func CheckName(name string) error {
	if !legalName.MatchString(name) || name == "." || name == ".." {
		return protocol.Errorf(kerr.InvalidTopicException,
			`name %q is not allowed: use 1 to 249 ASCII letters, digits, '.', '_' and '-', and neither "." nor ".."`, name)
	}
	return nil
}

// PartitionID names a partition of one creation of a topic.
type PartitionID struct {
	Topic   string `json:"topic"`
	LocalID uint64 `json:"localId,omitempty"` // 0 stands for whichever topic has the name.
	Index   int32  `json:"index"`
}

func (id PartitionID) String() string { return fmt.Sprintf("%s-%d", id.Topic, id.Index) }
