package node

// This file stops additions to the metadata while there is still room for a failover and for deletion.

import (
	"errors"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

const (
	// shortTag is an empty tagged field. In a heartbeat it says that the sender has no room for more metadata, and in
	// the answer that the quorum has none.
	shortTag = formatTag + 1
	// recordBytes is about what a topic, a partition or an ACL takes in the metadata log, its names aside.
	recordBytes = 256
	// metadataCopies counts the log and two snapshots.
	metadataCopies = 3
	// maxTopicPartitions is the controller's limit.
	maxTopicPartitions = 200_000
)

var errQuorumShort = errors.New("no room on the disk of the controller, or on those of most voters; free some space")

// growth knows whether the metadata may grow.
type growth struct {
	nodeID int32
	voters func() []int32
	dir    *storage.Dir // The one with the metadata log.
	// refused is set if the controller's answer to our last heartbeat said that the quorum is short of disk space.
	refused atomic.Bool

	mu sync.Mutex
	// short holds, for each other node, whether its last heartbeat to this node said that it is short of disk space.
	short map[int32]bool
}

func (g *growth) isShort() bool { return g.dir.RoomToGrow(0) != nil }

func (g *growth) noteVoter(id int32, short bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.short[id] = short
}

// quorumIsShort reports, on the controller, whether it is short of room or no majority of the voters has any.
func (g *growth) quorumIsShort() bool {
	if g.isShort() {
		return true
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	roomy := 0
	voters := g.voters()
	for _, id := range voters {
		if !g.short[id] {
			roomy++
		}
	}
	return roomy <= len(voters)/2
}

func putShortTag(tags *kmsg.Tags, short bool) {
	if short {
		tags.Set(shortTag, nil)
	}
}

func hasShortTag(tags *kmsg.Tags) (found bool) {
	tags.Each(func(tag uint32, _ []byte) { found = found || tag == shortTag })
	return found
}

// RoomToGrow fails with KAFKA_STORAGE_ERROR if this node or the quorum has no room for so many more bytes of metadata.
func (c *ControllerClient) RoomToGrow(bytes int64) error {
	err := c.growth.dir.RoomToGrow(metadataCopies * bytes)
	alone := c.quorum.Alone() // Then our own disk is the quorum's, and we have just measured it.
	if err == nil && !alone && c.growth.refused.Load() {
		err = errQuorumShort
	}
	if err != nil {
		return protocol.Errorf(kerr.KafkaStorageError, "%w, and the change was not made: %w", metadata.ErrUndecided, err)
	}
	return nil
}

// addedBytes is about how much a completed change adds to the metadata. It is 0 for one that must not wait for room: what
// brokers say of themselves, what an owner does to its topics, and whatever may free space. A claim of producer ids
// only replaces a number.
func addedBytes(image *metadata.Image, change metadata.Change) int64 {
	switch {
	case change.ValidateOnly:
		return 0
	case change.CreateTopic != nil && !change.CreateTopic.Internal:
		t := change.CreateTopic
		return partitionBytes(t.Name, max(t.Partitions, len(t.Assignment))) + recordBytes + settingsBytes(nil, t.Configs)
	case change.AlterTopic != nil && change.AlterTopic.Owner == "":
		alter := change.AlterTopic
		t := image.Topics[alter.Name]
		if t == nil {
			return 0
		}
		return partitionBytes(t.Name, alter.Partitions-len(t.Partitions)) + settingsBytes(t.Configs, alter.Set)
	case change.SetConfigs != nil:
		return settingsBytes(image.Configs[change.SetConfigs.Resource], change.SetConfigs.Set)
	case change.CreateACL != nil:
		return recordBytes + int64(len(change.CreateACL.ResourceName)+len(change.CreateACL.Principal))
	}
	return 0
}

// partitionBytes passes over a count that the controller refuses anyway, so that it gets its own error.
func partitionBytes(topic string, count int) int64 {
	if count <= 0 || count > maxTopicPartitions {
		return 0
	}
	return int64(count) * int64(recordBytes+min(len(topic), recordBytes))
}

// settingsBytes counts the settings that are new or changed, other than those that decide what is deleted.
func settingsBytes(old, set map[string]string) (bytes int64) {
	for name, value := range set {
		if old[name] != value && !mayFreeSpace(name) {
			bytes += recordBytes + int64(len(value))
		}
	}
	return bytes
}

func mayFreeSpace(setting string) bool {
	for _, word := range []string{"retention", "segment", "roll", "clean", "compaction"} {
		if strings.Contains(setting, word) {
			return true
		}
	}
	return false
}
