// Package state keeps each mirrored partition's lifecycle.Record, and each mirror's plan for a failover, in the
// compacted topic __mirror_state.
//
// Invariants:
//
//   - There is one record for each source cluster, topic id and partition. A topic's records are all in one shard.
//   - A record is never replaced by an older one, so a leader that has been deposed cannot undo its successor's work.
//   - A write returns once it is on the coordinator's disk and with its in-sync replicas.
package state

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// Topic is the name of the internal topic.
const Topic = "__mirror_state"

// localTimeout bounds a call on a shard of this broker's, as request.timeout.ms does one on another's.
const localTimeout = 30 * time.Second

// A Key names the records of one topic. It has no mirror's name, so that the records outlive the mirror, for a failback.
type Key struct {
	SourceClusterID string
	TopicID         protocol.UUID
}

func (k Key) shardKey() string { return k.TopicID.String() }

// ShardOf returns the partition of Topic that holds a topic's records.
func ShardOf(k Key, shards int) int32 { return coord.PartitionFor(k.shardKey(), shards) }

// Coordinator returns the broker that leads the shard of a key, or -1 if there is none.
func Coordinator(image *metadata.Image, key string) int32 {
	t := image.Topics[Topic]
	if t == nil {
		return metadata.NoLeader
	}
	return t.Partitions[coord.PartitionFor(key, len(t.Partitions))].Leader
}

// A Store serves the shards that this broker coordinates, and reaches those of the others. Concurrent calls share requests.
type Store struct {
	host   *broker.Host
	shards *coord.Runtime[*shard]
	reads  *gather.Group[int32, query, result]  // By shard.
	writes *gather.Group[int32, update, result] // By shard.
}

// New returns a store that serves nothing until Run. Partitions and replicationFactor are used when the topic is created.
func New(host *broker.Host, partitions, replicationFactor int) *Store {
	s := &Store{host: host}
	s.shards = coord.New(host, coord.Options{
		Topic:             Topic,
		Partitions:        partitions,
		ReplicationFactor: replicationFactor,
		Sync:              true,
		// A failover must work with whatever brokers are left.
		Configs: map[string]string{"min.insync.replicas": "1", "segment.bytes": "16777216"},
	}, func(int32) *shard { return newShard() })
	s.reads = gather.New(s.sendReads)
	s.writes = gather.New(s.sendWrites)
	return s
}

// Run serves this broker's shards until ctx ends.
func (s *Store) Run(ctx context.Context) {
	s.shards.Run(ctx)
	s.reads.Close()
	s.writes.Close()
}

// CreateTopic creates __mirror_state, unless it exists.
func (s *Store) CreateTopic(ctx context.Context) error {
	_, err := s.shards.Topic(ctx)
	return err
}

// ShardOf returns the partition of Topic that holds a topic's records, or -1 if Topic does not exist yet.
func (s *Store) ShardOf(k Key) int32 { return s.shards.Partition(k.shardKey()) }

// Locate returns the coordinator of a key, which is a topic id in text form or a mirror's name.
func (s *Store) Locate(ctx context.Context, key string) (int32, error) {
	_, coordinator, err := s.shards.Locate(ctx, key)
	return coordinator, err
}

// Read returns the records that exist of some of a topic's partitions, or of all if none is named, in order.
func (s *Store) Read(ctx context.Context, key Key, partitions ...int32) ([]lifecycle.Record, error) {
	found, err := s.ReadPacked(ctx, key, partitions...)
	records := make([]lifecycle.Record, len(found))
	for i, r := range found {
		records[i] = r.Unpack()
	}
	return records, err
}

// ReadPacked is Read for a caller that holds many records at once.
func (s *Store) ReadPacked(ctx context.Context, key Key, partitions ...int32) ([]*lifecycle.Packed, error) {
	return callShard(ctx, s, s.reads, key, query{key: key, partitions: partitions})
}

// ReadOne returns a partition's record, or the zero Record if it has none.
func (s *Store) ReadOne(ctx context.Context, key Key, partition int32) (lifecycle.Record, error) {
	found, err := s.ReadPacked(ctx, key, partition)
	if len(found) == 0 {
		return lifecycle.Record{}, err
	}
	return found[0].Unpack(), nil
}

// Write stores a record durably, unless a newer one is there. After any other error the record may or may not be stored, and it
// is safe to write it again.
func (s *Store) Write(ctx context.Context, key Key, r lifecycle.Record) error {
	newer, err := callShard(ctx, s, s.writes, key, update{key: key, record: r.Pack()})
	if err == nil && len(newer) > 0 {
		const format = "a later leader, of epoch %d, has written the partition's state"
		return protocol.Errorf(kerr.FencedLeaderEpoch, format, newer[0].Unpack().LeaderEpoch)
	}
	return err
}

// ForgetDeleted drops the records of deleted topics from the shards that this broker coordinates.
func (s *Store) ForgetDeleted(ctx context.Context) error {
	var err error
	for _, index := range s.shards.Led() {
		err = errors.Join(err, s.forgetDeletedIn(ctx, index))
	}
	return err
}

func callShard[In any](ctx context.Context, s *Store, calls *gather.Group[int32, In, result], key Key, in In) ([]*lifecycle.Packed, error) {
	var r result
	index, _, err := s.shards.Locate(ctx, key.shardKey())
	if err == nil {
		r, err = calls.Do(ctx, index, in)
	}
	if err = cmp.Or(err, r.err); err != nil {
		return nil, fmt.Errorf("reach %s-%d: %w", Topic, index, err)
	}
	return r.records, nil
}

// leaderOf returns the broker that leads a shard. It is asked once: a partition retries with its own backoff, and a description must
// not wait.
func (s *Store) leaderOf(index int32) int32 {
	return s.host.Image().Topics[Topic].Partitions[index].Leader
}

func (s *Store) sendReads(ctx context.Context, index int32, queries []query) ([]result, error) {
	leader := s.leaderOf(index)
	if leader == s.host.ID() {
		ctx, cancel := context.WithTimeout(ctx, localTimeout)
		defer cancel()
		return s.readShard(ctx, index, queries)
	}
	req := &mirrormsg.ReadMirrorStatesRequest{}
	for _, q := range queries {
		req.Topics = append(req.Topics, mirrormsg.StateQuery{StateKey: q.key.wire(), Partitions: q.partitions})
	}
	answer, err := s.host.Send(ctx, leader, req)
	if err != nil {
		return nil, err
	}
	resp := answer.(*mirrormsg.ReadMirrorStatesResponse)
	return resultsOf(resp.Topics), resp.Err()
}

func (s *Store) sendWrites(ctx context.Context, index int32, updates []update) ([]result, error) {
	leader := s.leaderOf(index)
	if leader == s.host.ID() {
		ctx, cancel := context.WithTimeout(ctx, localTimeout)
		defer cancel()
		return s.writeShard(ctx, index, updates)
	}
	req := &mirrormsg.WriteMirrorStatesRequest{}
	for _, u := range updates {
		states := []mirrormsg.PartitionState{toWire(&u.record)}
		req.Topics = append(req.Topics, mirrormsg.TopicStates{StateKey: u.key.wire(), States: states})
	}
	answer, err := s.host.Send(ctx, leader, req)
	if err != nil {
		return nil, err
	}
	resp := answer.(*mirrormsg.WriteMirrorStatesResponse)
	return resultsOf(resp.Topics), resp.Err()
}
