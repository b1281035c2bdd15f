// Package coord runs coordinators: state machines whose state is a compacted internal topic.
//
// Each partition of the topic has one Shard, on the broker that leads it. A write decides on records,
// appends them, applies them to the shard, and replies once the high watermark has passed them.
//
// Invariants:
//
//   - A shard's durable state changes only through Replay, so it always equals a replay of its log.
//   - No reply, to a read or a write, depends on a record that could still be lost.
//   - There is no rollback. If an append fails or leadership ends, the shard is dropped and loaded again.
//   - Calls into one shard never overlap.
//
// The package exists for kmirror's promised Go API (broker.Start and mirror.New) and may change.
package coord

import (
	"context"
	"log/slog"
	"time"
	"unicode/utf16"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol/batch"
)

// A Record is one entry in a coordinator's log. A nil Value is a tombstone.
type Record struct{ Key, Value []byte }

// Size is about what the record takes in a batch.
func (r Record) Size() int {
	const framingBytes = 12
	return framingBytes + len(r.Key) + len(r.Value)
}

// Origin says where a replayed record stands.
type Origin struct {
	Offset int64
	// ProducerID is -1 unless the record is part of a transaction, which a later EndTxn settles.
	ProducerID int64
}

// A Shard is the state of one partition. It may also be a Starter, Ticker, TxnEnder or Stopper.
type Shard interface {
	// Replay applies one record, whose bytes it may keep. An error takes the shard out of service.
	Replay(Record, Origin) error
}

// A Starter is told when its log has been replayed, before it gets any call.
// The context ends when the shard is dropped.
type Starter interface {
	Start(ctx context.Context, now time.Time)
}

// A Ticker is called every Options.Tick while the disk has room, and may return records to write.
type Ticker interface {
	Tick(now time.Time) []Record
}

// A TxnEnder is given the transaction markers in its log.
type TxnEnder interface {
	EndTxn(producerID int64, commit bool, offset int64)
}

// A Stopper is told when it has been dropped, and gets no call afterwards.
type Stopper interface {
	Stop()
}

// Options describe one kind of coordinator.
type Options struct {
	Topic string
	// Partitions and ReplicationFactor are used when the topic is created, which is at first use.
	Partitions, ReplicationFactor int
	// Configs are the topic's settings, beyond cleanup.policy=compact.
	Configs map[string]string
	// Tick is the interval between a Ticker's calls.
	Tick time.Duration
	// Sync makes each write durable on the leader's disk before the reply.
	Sync bool
}

// Broker is what a runtime needs of the broker that hosts it.
type Broker interface {
	ID() int32
	Logger() *slog.Logger
	// Watch returns the current image, and a channel that is closed when there is a newer one.
	Watch() (*metadata.Image, <-chan struct{})
	Change(context.Context, ...metadata.Change) []error
	// CoordinatorLog returns a partition's log if this broker leads it.
	CoordinatorLog(topic string, partition int32) (Log, error)
}

// A Log is a partition for one leader epoch. Its methods fail once the epoch has ended.
type Log interface {
	// Context ends with the epoch.
	Context() context.Context
	// Bounds gives the log's start and end.
	Bounds() (start, end int64)
	// ReadBatches returns about maxBytes of whole batches from offset on, and none at the log's end.
	ReadBatches(offset int64, maxBytes int) ([]byte, error)
	// AppendOwn appends a batch that the broker made, and returns its base offset.
	AppendOwn(batch.Batch) (int64, error)
	// AwaitReplicated returns once the high watermark has reached end.
	AwaitReplicated(ctx context.Context, end int64) error
	Sync() error
	// Room fails if the disk has no room for an append of this size. RoomForClient fails sooner, to keep some for Room.
	Room(bytes int64) error
	RoomForClient(bytes int64) error
}

// PartitionFor maps a key to one of n partitions as Kafka does, by Java's string hash.
func PartitionFor(key string, n int) int32 {
	var hash int32
	var units [2]uint16
	for _, r := range key {
		for _, unit := range utf16.AppendRune(units[:0], r) {
			hash = 31*hash + int32(unit)
		}
	}
	return max(hash, -hash, 0) % int32(n)
}
