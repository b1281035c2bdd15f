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
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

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
	shards *coord.Runtime[shard]
	reads  *gather.Group[int32, mirrormsg.StateQuery, mirrormsg.StateResult]  // By shard.
	writes *gather.Group[int32, mirrormsg.TopicStates, mirrormsg.StateResult] // By shard.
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
	}, func(int32) shard { return newShard() })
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

// Locate returns the coordinator of a key, which is a topic id in text form or a mirror's name.
func (s *Store) Locate(ctx context.Context, key string) (int32, error) {
	_, coordinator, err := s.shards.Locate(ctx, key)
	return coordinator, err
}

// Read returns the records that exist of some of a topic's partitions, or of all if none is named, in order.
func (s *Store) Read(ctx context.Context, key Key, partitions ...int32) ([]lifecycle.Record, error) {
	return callShard(ctx, s, s.reads, key, mirrormsg.StateQuery{StateKey: key.wire(), Partitions: partitions})
}

// ReadOne returns a partition's record, or the zero Record if it has none.
func (s *Store) ReadOne(ctx context.Context, key Key, partition int32) (lifecycle.Record, error) {
	records, err := s.Read(ctx, key, partition)
	if len(records) == 0 {
		return lifecycle.Record{}, err
	}
	return records[0], nil
}

// Write stores a record durably, unless a newer one is there. After any other error the record may or may not be stored, and it
// is safe to write it again.
func (s *Store) Write(ctx context.Context, key Key, r lifecycle.Record) error {
	states := mirrormsg.TopicStates{StateKey: key.wire(), States: []mirrormsg.PartitionState{toWire(r)}}
	newer, err := callShard(ctx, s, s.writes, key, states)
	if err == nil && len(newer) > 0 {
		return protocol.Errorf(kerr.FencedLeaderEpoch, "a later leader, of epoch %d, has written the partition's state", newer[0].LeaderEpoch)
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

func callShard[In any](
	ctx context.Context, s *Store, calls *gather.Group[int32, In, mirrormsg.StateResult], key Key, in In,
) ([]lifecycle.Record, error) {
	var result mirrormsg.StateResult
	index, _, err := s.shards.Locate(ctx, key.shardKey())
	if err == nil {
		result, err = calls.Do(ctx, index, in)
	}
	if err == nil {
		err = result.Err()
	}
	if err != nil {
		return nil, fmt.Errorf("reach %s-%d: %w", Topic, index, err)
	}
	records := make([]lifecycle.Record, len(result.States))
	for i, state := range result.States {
		if records[i], err = fromWire(state); err != nil {
			return nil, err
		}
	}
	return records, nil
}

// A reply is a coordinator's response, or why there is none.
type reply struct {
	resp kmsg.Response
	err  error
}

// send takes a request to a shard's leader, once. A partition retries with its own backoff, and a description must not wait.
func (s *Store) send(ctx context.Context, index int32, req kmsg.Request) (kmsg.Response, error) {
	r := coord.Route(ctx, s.host, coord.Request[reply]{
		Topic:  Topic,
		Shards: []int32{index},
		Send: func(ctx context.Context, leader int32, _ []int32) []reply {
			resp, err := s.host.Send(ctx, leader, req)
			return []reply{{resp, err}}
		},
	})[index]
	return r.resp, r.err
}

func (s *Store) sendReads(ctx context.Context, index int32, queries []mirrormsg.StateQuery) ([]mirrormsg.StateResult, error) {
	answer, err := s.send(ctx, index, &mirrormsg.ReadMirrorStatesRequest{Topics: queries})
	if err != nil {
		return nil, err
	}
	resp := answer.(*mirrormsg.ReadMirrorStatesResponse)
	return resp.Topics, resp.Err()
}

func (s *Store) sendWrites(ctx context.Context, index int32, topics []mirrormsg.TopicStates) ([]mirrormsg.StateResult, error) {
	answer, err := s.send(ctx, index, &mirrormsg.WriteMirrorStatesRequest{Topics: topics})
	if err != nil {
		return nil, err
	}
	resp := answer.(*mirrormsg.WriteMirrorStatesResponse)
	return resp.Topics, resp.Err()
}
