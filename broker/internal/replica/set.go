// Package replica runs the partitions that a broker holds: it opens their logs, leads or follows as the
// metadata says, and keeps the logs up. The protocol's decisions are package replication's.
//
// Invariants:
//
//   - A log is written only through the Lead of the current leader epoch, or by the follower of that epoch.
//   - Once a partition is read-only here, no write starts other than its owner's.
//   - A replica whose log cannot be written, or is damaged, is offline: it leaves the ISR unless it is the last member,
//     and comes back by itself when its log works again.
//   - A follower saves under truncated/ whatever it cuts that may have been committed.
//
// Locks are taken in the order Set.applying, Partition.writing, Partition.mu. A partition at rest has no goroutine or timer.
package replica

import (
	"context"
	"log/slog"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/internal/quota"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

// Options are what a Set takes from its broker.
type Options struct {
	NodeID      int32
	BrokerEpoch int64
	Dirs        []*storage.Dir
	Logger      *slog.Logger
	Config      *settings.BrokerConfig
	TopicConfig func(*metadata.Image, *metadata.Topic) settings.TopicConfig
	Throttles   func(*metadata.Image) settings.ThrottleConfig
	Change      func(context.Context, ...metadata.Change) []error
	Dial        func(ctx context.Context, broker int32) (*protocol.Conn, error)
	Settled     SettledFunc // May be nil.
}

// A Set is all the replicas on one broker.
type Set struct {
	opts    Options
	state   atomic.Pointer[state]
	outbox  outbox
	leaders fetchers
	maxLag  time.Duration
	// durable is set unless acknowledgements may rest on one page cache.
	durable bool
	// Writes wait for ackSyncs. Syncs that nobody waits for, and that may be large, go to idleSyncs.
	ackSyncs, idleSyncs syncQueue

	leaderThrottle, followerThrottle quota.Bucket

	offline offlineReplicas
	// noMeta stays zero, and stands for the metadata of a replica until its first update.
	noMeta metadata.Partition
	// refills has the goroutines that put followers' new logs in place.
	refills sync.WaitGroup

	// applying is held while the replicas or their roles change. It guards leaders and what follows.
	applying  sync.Mutex
	unclaimed map[storage.LogID]*storage.Dir // Logs on disk that the first image has not yet accounted for.
	undeleted map[storage.LogID]*storage.Dir // Logs of replicas that have gone, whose deletion failed.
	logsIn    map[*storage.Dir]int
	lastMeta  map[int32]*metadata.Partition // By leader; see shareMeta.
}

// state is the replicas as of one image. It is immutable.
type state struct {
	image  *metadata.Image
	topics map[string]*topic
}

type topic struct {
	meta       *metadata.Topic
	config     *config
	partitions []*Partition // By index; nil where we hold no replica.
}

// NewSet returns a set that has no replicas until Apply.
func NewSet(opts Options) *Set {
	s := &Set{opts: opts, unclaimed: map[storage.LogID]*storage.Dir{}, logsIn: map[*storage.Dir]int{}}
	s.lastMeta = map[int32]*metadata.Partition{}
	s.undeleted = map[storage.LogID]*storage.Dir{}
	s.state.Store(&state{image: &metadata.Image{}})
	s.outbox.due = make(chan struct{}, 1)
	s.leaders = fetchers{set: s}
	s.maxLag = opts.Config.Replica.MaxLag
	s.durable = opts.Config.Replica.DurableAcks
	s.ackSyncs.due = make(chan struct{}, 1)
	s.idleSyncs.due = make(chan struct{}, 1)
	for _, dir := range opts.Dirs {
		for _, id := range dir.List() {
			s.unclaimed[id] = dir
			s.logsIn[dir]++
		}
	}
	return s
}

// Apply makes the replicas match an image, which must be one that the broker has caught up to: logs that it
// does not assign here are deleted or, by the first call, moved aside.
func (s *Set) Apply(image *metadata.Image) {
	s.applying.Lock()
	defer s.applying.Unlock()
	old := s.state.Load()
	next := &state{image: image, topics: make(map[string]*topic, len(image.Topics))}
	throttles := s.opts.Throttles(image)
	s.leaderThrottle.SetRate(float64(throttles.LeaderRate))
	s.followerThrottle.SetRate(float64(throttles.FollowerRate))
	s.disownStrays(image)
	s.recoverLogs(image)
	for name, t := range old.topics {
		if now := image.Topics[name]; now == nil || now.LocalID != t.meta.LocalID {
			for _, p := range t.partitions {
				s.remove(p)
			}
		}
	}
	defaultsChanged := old.image.Format != image.Format || !maps.EqualFunc(old.image.Configs, image.Configs, maps.Equal)
	for name, meta := range image.Topics {
		t := old.topics[name]
		if t == nil || t.meta.LocalID != meta.LocalID {
			t = &topic{}
		}
		if t.meta != meta || defaultsChanged {
			t = s.applyTopic(image, t, meta, defaultsChanged)
		}
		next.topics[name] = t
	}
	if len(s.unclaimed) == 0 {
		s.unclaimed = nil // A map keeps its room.
	}
	s.state.Store(next)
	s.leaders.closeIdle()
	if !maps.Equal(old.image.Brokers, image.Brokers) {
		s.reviewISRs() // A follower that has caught up may have been waiting for its broker to become active.
	}
}

func (s *Set) applyTopic(image *metadata.Image, old *topic, meta *metadata.Topic, defaultsChanged bool) *topic {
	t := &topic{meta: meta, config: old.config, partitions: make([]*Partition, len(meta.Partitions))}
	copy(t.partitions, old.partitions)
	if old.meta == nil || defaultsChanged || !maps.Equal(old.meta.Configs, meta.Configs) {
		t.config = s.newConfig(image, meta)
	}
	topicChanged := t.config != old.config || meta.ReadOnly != old.meta.ReadOnly || meta.ID != old.meta.ID
	for i, part := range meta.Partitions {
		p := t.partitions[i]
		switch {
		case !slices.Contains(part.Replicas, s.opts.NodeID):
			s.remove(p)
			t.partitions[i] = nil
			continue
		case p == nil:
			p = s.open(metadata.PartitionID{Topic: meta.Name, LocalID: meta.LocalID, Index: int32(i)}, t.config)
			t.partitions[i] = p
		case !topicChanged && part.Epoch == old.meta.Partitions[i].Epoch:
			continue
		case p.installReplacement(part):
			p = s.reopenReplaced(p, t.config)
			t.partitions[i] = p
		}
		p.update(image, meta, t.config)
	}
	return t
}

// shareMeta returns one copy of a partition's metadata for the replicas that have the same, as most with one leader do.
// It needs applying.
func (s *Set) shareMeta(meta metadata.Partition) *metadata.Partition {
	shared := s.lastMeta[meta.Leader]
	if shared == nil || !shared.Equal(&meta) {
		shared = new(meta)
		s.lastMeta[meta.Leader] = shared
	}
	return shared
}

func logID(id metadata.PartitionID) storage.LogID {
	return storage.LogID{Topic: id.Topic, Partition: id.Index, LocalID: id.LocalID}
}

func (s *Set) open(id metadata.PartitionID, c *config) *Partition {
	dir := s.unclaimed[logID(id)]
	delete(s.unclaimed, logID(id))
	if left := s.undeleted[logID(id)]; left != nil { // The replica has come back, and can use what it had.
		delete(s.undeleted, logID(id))
		dir = left
		s.logsIn[dir]++
	}
	if dir == nil {
		dir = slices.MinFunc(s.opts.Dirs, func(a, b *storage.Dir) int { return s.logsIn[a] - s.logsIn[b] })
		s.logsIn[dir]++
	}
	return s.openIn(dir, id, c)
}

func (s *Set) openIn(dir *storage.Dir, id metadata.PartitionID, c *config) *Partition {
	p := &Partition{set: s, id: id, dir: dir, meta: &s.noMeta}
	log, err := dir.Open(logID(id), c.log)
	if err != nil {
		p.fail(p.cannotOpen(err))
		return p
	}
	p.log = log
	p.checkLog()
	return p
}

// disownStrays moves aside the logs that the first image does not assign here. They are kept because the metadata
// has no memory of deletions and moves, and so one that happened cannot be told from metadata that has gone back in time.
func (s *Set) disownStrays(image *metadata.Image) {
	const cause = "the metadata does not assign it to this broker: it was deleted or moved while the broker was down, or " +
		"metadata/ is an older copy"
	for id, dir := range s.unclaimed {
		t, p, err := image.Partition(id.Topic, id.Partition)
		if err != nil || t.LocalID != id.LocalID || !slices.Contains(p.Replicas, s.opts.NodeID) {
			if err := dir.Disown(id, cause); err != nil {
				s.opts.Logger.Error("cannot move a log aside", "topic", id.Topic, "partition", id.Partition, "error", err)
			}
			s.logsIn[dir]--
			delete(s.unclaimed, id)
		}
	}
}

// recoverLogs opens the logs found on disk, several at a time. A log that fails to open does so again, and is
// reported, when its partition claims it.
func (s *Set) recoverLogs(image *metadata.Image) {
	type job struct {
		id     storage.LogID
		dir    *storage.Dir
		config *config
	}
	workers := min(len(s.unclaimed), max(32, 2*runtime.GOMAXPROCS(0))) // With a cold cache, each mostly waits for the disk.
	jobs := make(chan job, workers)
	var opening sync.WaitGroup
	for range workers {
		opening.Go(func() {
			for j := range jobs {
				_, _ = j.dir.Open(j.id, j.config.log)
			}
		})
	}
	var next job
	for _, id := range slices.SortedFunc(maps.Keys(s.unclaimed), storage.LogID.Compare) { // A topic's logs then share their settings.
		if next.id.Topic != id.Topic {
			next.config = s.newConfig(image, image.Topics[id.Topic])
		}
		next.id = id
		next.dir = s.unclaimed[id]
		jobs <- next
	}
	close(jobs)
	opening.Wait()
}

func (s *Set) remove(p *Partition) {
	if p != nil {
		p.stop()
		s.offline.remove(p, nil)
		s.deleteLog(p.dir, logID(p.id))
	}
}

func (s *Set) deleteLog(dir *storage.Dir, id storage.LogID) {
	s.logsIn[dir]--
	if err := dir.Remove(id); err != nil {
		s.opts.Logger.Error("cannot delete a log yet", "topic", id.Topic, "partition", id.Partition, "error", err)
		s.undeleted[id] = dir
	}
}

// deleteLeftovers tries again to delete the logs that could not be. They keep any new log of their name from opening.
func (s *Set) deleteLeftovers() {
	s.applying.Lock()
	defer s.applying.Unlock()
	maps.DeleteFunc(s.undeleted, func(id storage.LogID, dir *storage.Dir) bool { return dir.Remove(id) == nil })
}

// All yields every replica.
func (s *Set) All(yield func(*Partition) bool) {
	for _, t := range s.state.Load().topics {
		for _, p := range t.partitions {
			if p != nil && !yield(p) {
				return
			}
		}
	}
}

// Partition returns our replica of a partition.
func (s *Set) Partition(topic string, index int32) (*Partition, error) {
	state := s.state.Load()
	if _, _, err := state.image.Partition(topic, index); err != nil {
		return nil, err
	}
	if p := state.topics[topic].partitions[index]; p != nil {
		return p, nil
	}
	return nil, protocol.Errorf(kerr.NotLeaderForPartition, "broker %d holds no replica of %s-%d", s.opts.NodeID, topic, index)
}

// AnyEpoch stands for a client that does not say which leader epoch it knows.
const AnyEpoch = -1

// Lead returns our leadership of a partition, if it is in the epoch that the caller knows.
func (s *Set) Lead(topic string, index, epoch int32) (*Lead, error) {
	p, err := s.Partition(topic, index)
	if err != nil {
		return nil, err
	}
	return p.Lead(epoch)
}

// Close ends every leadership and stops following. The logs stay open, for their directories to close.
func (s *Set) Close() {
	defer s.refills.Wait()
	s.applying.Lock()
	defer s.applying.Unlock()
	for p := range s.All {
		p.stop()
	}
	s.leaders.closeIdle()
}
