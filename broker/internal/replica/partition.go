package replica

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/internal/replication"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/watch"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

// A Watcher is told, with the partition locked, that its offsets or leadership may have changed.
type Watcher interface{ Changed() }

// A Partition is one replica.
type Partition struct {
	set *Set
	id  metadata.PartitionID
	dir *storage.Dir
	log *storage.Log // Nil if it could not be opened. Then a new Partition takes this one's place once it can.

	following *follower // Guarded by the set's applying.
	nextMend  time.Time // Only the set's Mend uses it.
	// departure is set from when the replica asks to discard its log until it has, or might rejoin the ISR without.
	departure atomic.Pointer[departure]
	// unsettled is the next hold of holdUnsettled, which alone uses it.
	unsettled *stableSample
	// holdPosition is nil until MoveHold.
	holdPosition atomic.Pointer[holdPosition]

	// writing is held across a leader's check and its write, and across a change of role or of readOnly.
	writing sync.Mutex
	// replacement is set while a new log waits for its leader epoch. Guarded by writing.
	replacement *Replacement

	mu       sync.Mutex
	meta     *metadata.Partition // Shared with other replicas, and never changed. Not nil.
	readOnly *metadata.ReadOnly  // Nil while this partition is writable.
	config   *config
	lead     *Lead
	failure  error // Why the replica is offline. Always set if log is nil.
	watchers []Watcher
	changed  watch.Signal // For the calls of Lead.await.
}

// ID names the partition.
func (p *Partition) ID() metadata.PartitionID { return p.id }

// Dir is the data directory that holds the replica.
func (p *Partition) Dir() *storage.Dir { return p.dir }

// Log returns the log, for reading.
func (p *Partition) Log() (*storage.Log, error) {
	if p.log == nil {
		return nil, p.Failure()
	}
	return p.log, nil
}

// update takes in a newer version of the partition's metadata.
func (p *Partition) update(image *metadata.Image, t *metadata.Topic, c *config) {
	meta := t.Partitions[p.id.Index]
	self := p.set.opts.NodeID
	throttling := throttlingOf(c.followerThrottled, p.id.Index, meta, self)
	if f := p.following; f != nil && (f.epoch != meta.LeaderEpoch || f.partition.TopicID != t.ID || f.throttling != throttling) {
		p.unfollow()
	}
	p.writing.Lock()
	p.mu.Lock()
	if c != p.config && p.log != nil {
		p.log.SetConfig(c.log)
	}
	lostCopy := len(meta.ISR) == 1 && len(p.meta.ISR) > 1
	p.meta = p.set.shareMeta(meta)
	p.config = c
	p.readOnly = nil
	if meta.ReadOnly {
		p.readOnly = t.ReadOnly
	}
	if p.lead != nil && p.lead.epoch != meta.LeaderEpoch {
		p.endLead()
	}
	if p.lead != nil {
		p.lead.core.Observe(p.meta, c.commitISR(), time.Now())
	} else if meta.Leader == self && p.log != nil {
		p.lead = &Lead{p: p, epoch: meta.LeaderEpoch, core: replication.Lead(p.meta, c.commitISR(), p.log.Offsets().End, time.Now())}
		p.lead.ctx, p.lead.cancel = context.WithCancelCause(context.Background())
	}
	p.advance()
	if p.lead != nil {
		p.lead.review(image, time.Now())
	}
	if p.lead != nil && lostCopy && p.set.durable {
		p.lead.SyncSoon() // What was acknowledged from two page caches may now be in this one alone.
	}
	failed := p.failure != nil
	if failed != slices.Contains(meta.Offline, self) {
		p.reportHealth()
	}
	p.mu.Unlock()
	p.writing.Unlock()
	if p.following == nil && p.log != nil && meta.Leader != self && meta.Leader != metadata.NoLeader {
		p.follow(image, t, meta)
	}
}

// stop ends the replica's role for good.
func (p *Partition) stop() {
	p.unfollow()
	p.writing.Lock()
	defer p.writing.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	meta := *p.meta
	meta.Leader = metadata.NoLeader
	p.meta = p.set.shareMeta(meta)
	if p.lead != nil {
		p.endLead()
	}
	p.notify()
}

func (p *Partition) endLead() {
	p.lead.cancel(kerr.NotLeaderForPartition)
	p.lead = nil
}

// advance moves the high watermark as far as it may go, and tells everyone who waits. It needs mu.
func (p *Partition) advance() {
	if p.lead != nil {
		p.log.SetHighWatermark(p.lead.core.HighWatermark(p.log, p.log.Offsets().End))
	}
	p.notify()
}

func (p *Partition) notify() {
	for _, w := range p.watchers {
		w.Changed()
	}
	p.changed.Notify()
}

// Watch adds a watcher, until Unwatch.
func (p *Partition) Watch(w Watcher) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.watchers = append(p.watchers, w)
}

// Unwatch removes a watcher.
func (p *Partition) Unwatch(w Watcher) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if i := slices.Index(p.watchers, w); i >= 0 {
		p.watchers = slices.Delete(p.watchers, i, i+1)
	}
}

// Lead returns our leadership, if it is in the epoch that the caller knows.
func (p *Partition) Lead(epoch int32) (*Lead, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case epoch >= 0 && epoch < p.meta.LeaderEpoch:
		return nil, protocol.Errorf(kerr.FencedLeaderEpoch, "%s is in leader epoch %d, not %d", p.id, p.meta.LeaderEpoch, epoch)
	case epoch > p.meta.LeaderEpoch:
		return nil, protocol.Errorf(kerr.UnknownLeaderEpoch,
			"broker %d has not yet heard of leader epoch %d of %s", p.set.opts.NodeID, epoch, p.id)
	case p.lead != nil:
		return p.lead, nil
	case p.meta.Leader == p.set.opts.NodeID:
		return nil, p.failure
	}
	return nil, p.notLeader()
}

func (p *Partition) notLeader() error { return notLeaderError{p} }

// A notLeaderError costs nothing until it is printed. Most are only compared with nil, for each of many partitions.
type notLeaderError struct{ p *Partition }

func (e notLeaderError) Error() string {
	return fmt.Sprintf("broker %d does not lead %s", e.p.set.opts.NodeID, e.p.id)
}

func (notLeaderError) Unwrap() error { return kerr.NotLeaderForPartition }

func (p *Partition) logger() *slog.Logger {
	return p.set.opts.Logger.With("topic", p.id.Topic, "partition", p.id.Index)
}
