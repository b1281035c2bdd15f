package coord

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/watch"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	// loadWait is how long a call waits for its shard to load before it is told to come back.
	loadWait = 2 * time.Second
	// commitWait bounds the wait for replication. It is above replica.lag.time.max.ms, after which a stuck follower is dropped.
	commitWait = 45 * time.Second
	// reloadPause spaces the attempts to load a shard that failed.
	reloadPause = 500 * time.Millisecond
)

// A Runtime hosts the shards of one coordinator that this broker leads.
//
// Its calls fail with NOT_COORDINATOR, COORDINATOR_LOAD_IN_PROGRESS or COORDINATOR_NOT_AVAILABLE when the
// caller should find the coordinator and try again. A write that fails so may still have happened.
type Runtime[S Shard] struct {
	broker   Broker
	opts     Options
	newShard func(partition int32) S

	mu      sync.Mutex
	shards  map[int32]*shardContext[S]
	seen    uint64       // The index of the image that shards reflects.
	changed watch.Signal // Notified when seen moves.
}

// New returns a runtime that does nothing until Run.
func New[S Shard](broker Broker, opts Options, newShard func(partition int32) S) *Runtime[S] {
	return &Runtime[S]{broker: broker, opts: opts, newShard: newShard, shards: map[int32]*shardContext[S]{}}
}

// Run loads and drops shards as leadership moves, until ctx ends.
func (r *Runtime[S]) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	var retry <-chan time.Time
	for {
		image, newer := r.broker.Watch()
		retry = nil
		if r.reconcile(ctx, image, &wg) {
			retry = time.After(reloadPause)
		}
		select {
		case <-newer:
		case <-retry:
		case <-ctx.Done():
			return
		}
	}
}

// reconcile starts a shardContext for each partition that we lead and that has none. It reports whether we lead any.
func (r *Runtime[S]) reconcile(ctx context.Context, image *metadata.Image, wg *sync.WaitGroup) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.shards, func(_ int32, s *shardContext[S]) bool { return s.ctx.Err() != nil || s.log.Context().Err() != nil })
	leading := false
	if t := image.Topics[r.opts.Topic]; t != nil {
		for i, p := range t.Partitions {
			index := int32(i)
			if p.Leader != r.broker.ID() {
				continue
			}
			leading = true
			if r.shards[index] != nil {
				continue
			}
			if log, err := r.broker.CoordinatorLog(t.Name, index); err == nil {
				s := newShardContext(ctx, log, r.newShard(index), r.opts, r.broker.Logger().With("topic", t.Name, "partition", index))
				r.shards[index] = s
				wg.Go(s.run)
			}
		}
	}
	r.seen = image.Index
	r.changed.Notify()
	return leading
}

// Topic returns the coordinator's topic, which it creates if there is none yet.
func (r *Runtime[S]) Topic(ctx context.Context) (*metadata.Topic, error) {
	if image, _ := r.broker.Watch(); image.Topics[r.opts.Topic] != nil {
		return image.Topics[r.opts.Topic], nil
	}
	configs := map[string]string{"cleanup.policy": "compact", "compression.type": "producer"}
	maps.Copy(configs, r.opts.Configs)
	err := r.broker.Change(ctx, metadata.Change{CreateTopic: &metadata.CreateTopic{
		Name: r.opts.Topic, Partitions: r.opts.Partitions, ReplicationFactor: r.opts.ReplicationFactor, Configs: configs, Internal: true,
	}})[0]
	if image, _ := r.broker.Watch(); image.Topics[r.opts.Topic] != nil {
		return image.Topics[r.opts.Topic], nil
	}
	return nil, protocol.Errorf(kerr.CoordinatorNotAvailable, "create %s: %w", r.opts.Topic, err)
}

// Locate gives the partition that holds key, and the broker that coordinates it.
func (r *Runtime[S]) Locate(ctx context.Context, key string) (partition, broker int32, err error) {
	t, err := r.Topic(ctx)
	if err != nil {
		return -1, metadata.NoLeader, err
	}
	partition = PartitionFor(key, len(t.Partitions))
	if broker = t.Partitions[partition].Leader; broker == metadata.NoLeader {
		err = protocol.Errorf(kerr.CoordinatorNotAvailable, "%s-%d has no leader", t.Name, partition)
	}
	return partition, broker, err
}

// Partition gives the partition that holds key, or -1, which no broker coordinates, while there is no topic.
func (r *Runtime[S]) Partition(key string) int32 {
	image, _ := r.broker.Watch()
	if t := image.Topics[r.opts.Topic]; t != nil {
		return PartitionFor(key, len(t.Partitions))
	}
	return -1
}

// Led lists the partitions that this broker coordinates, loaded or not.
func (r *Runtime[S]) Led() []int32 {
	var led []int32
	if image, _ := r.broker.Watch(); image.Topics[r.opts.Topic] != nil {
		for i, p := range image.Topics[r.opts.Topic].Partitions {
			if p.Leader == r.broker.ID() {
				led = append(led, int32(i))
			}
		}
	}
	return slices.Clip(led)
}

// loaded waits, within loadWait, for the shard of a partition that the current image says we lead.
func (r *Runtime[S]) loaded(ctx context.Context, partition int32) (*shardContext[S], error) {
	image, _ := r.broker.Watch()
	if _, p, err := image.Partition(r.opts.Topic, partition); err != nil || p.Leader != r.broker.ID() {
		return nil, protocol.Errorf(kerr.NotCoordinator, "broker %d does not coordinate %s-%d", r.broker.ID(), r.opts.Topic, partition)
	}
	ctx, cancel := context.WithTimeout(ctx, loadWait)
	defer cancel()
	for {
		r.mu.Lock()
		s := r.shards[partition]
		current := r.seen >= image.Index
		wait := r.changed.Changed()
		r.mu.Unlock()
		if current && s == nil {
			return nil, protocol.Errorf(kerr.CoordinatorNotAvailable, "the log of %s-%d is offline", r.opts.Topic, partition)
		}
		if current {
			wait = s.ready
		}
		select {
		case <-wait:
			if current {
				return s, nil
			}
		case <-ctx.Done():
			return nil, protocol.Errorf(kerr.CoordinatorLoadInProgress, "%s-%d is still loading", r.opts.Topic, partition)
		}
	}
}

// Write runs decide on a partition's shard, and writes the records it returns as one atomic batch, even
// if it also returns an error. It returns decide's error once all that the shard has applied is committed.
// decide may change state that is not durable, such as timers, and must not block.
func (r *Runtime[S]) Write(ctx context.Context, partition int32, decide func(S) ([]Record, error)) error {
	return r.WriteAs(ctx, partition, batch.NoProducer(), decide)
}

// WriteAs is Write for records that belong to a producer's transaction.
func (r *Runtime[S]) WriteAs(ctx context.Context, partition int32, p batch.Producer, decide func(S) ([]Record, error)) error {
	return r.call(ctx, partition, func(s *shardContext[S]) (bool, error) {
		records, refusal := decide(s.shard)
		if err := s.appendRecords(p, records); err != nil {
			return false, err
		}
		return len(records) > 0, refusal
	})
}

// Read runs look on a partition's shard, and returns its error once all that it could have seen is committed.
func (r *Runtime[S]) Read(ctx context.Context, partition int32, look func(S) error) error {
	return r.call(ctx, partition, func(s *shardContext[S]) (bool, error) { return false, look(s.shard) })
}

// EndTxn writes a transaction marker to a partition's log.
func (r *Runtime[S]) EndTxn(ctx context.Context, partition int32, m batch.Marker) error {
	return r.call(ctx, partition, func(s *shardContext[S]) (bool, error) {
		return true, s.append(batch.BuildMarker(m, time.Now().UnixMilli()))
	})
}

func (r *Runtime[S]) call(ctx context.Context, partition int32, f func(*shardContext[S]) (wrote bool, err error)) error {
	s, err := r.loaded(ctx, partition)
	if err != nil {
		return err
	}
	var wrote bool
	var end int64
	var outcome error
	run := func() {
		wrote, outcome = f(s)
		end = s.applied
	}
	if err := s.locked(run); err != nil {
		return err
	}
	if wrote && r.opts.Sync {
		err = s.log.Sync()
	}
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, commitWait)
		defer cancel()
		err = s.log.AwaitReplicated(ctx, end)
	}
	if err != nil {
		return retriable(err)
	}
	return outcome
}

// retriable turns the log's errors into those that make a client look for its coordinator again.
func retriable(err error) error {
	if errors.Is(err, kerr.NotLeaderForPartition) || errors.Is(err, kerr.KafkaStorageError) {
		return protocol.Errorf(kerr.NotCoordinator, "%w", err)
	}
	return protocol.Errorf(kerr.CoordinatorNotAvailable, "%w", err)
}
