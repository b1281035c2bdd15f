package share

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage"
)

// readBytes is how much of a log is read at a time. It is small because a fetch usually wants only 500 records.
const readBytes = 128 << 10

// A partition is one group's window on one partition, for as long as this broker leads it in one epoch.
type partition struct {
	service *service
	group   string
	replica *replica.Partition
	lead    *replica.Lead

	// storing is held across each call to the coordinator. It is taken before mu.
	storing sync.Mutex

	mu     sync.Mutex
	window window
	loaded bool
	epoch  int64 // Of the state that the window began as.
	saves  int64 // The last sequence number used.
	saved  int64 // The window's revision that the coordinator has.

	used time.Time // Guarded by the service's mu.

	waiting sync.Mutex // Taken last, even after the replica's lock.
	waiters map[chan<- struct{}]struct{}
}

// Changed wakes the fetches that wait for records. It implements replica.Watcher.
func (p *partition) Changed() {
	p.waiting.Lock()
	defer p.waiting.Unlock()
	for wake := range p.waiters {
		signal(wake)
	}
	clear(p.waiters)
}

func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// notify signals wake at the next change, unless it is withdrawn first.
func (p *partition) notify(wake chan<- struct{}, wanted bool) {
	p.waiting.Lock()
	defer p.waiting.Unlock()
	if wanted {
		p.waiters[wake] = struct{}{}
	} else {
		delete(p.waiters, wake)
	}
}

// update runs f on the window, and wakes waiters if that may have freed records or made room.
func (p *partition) update(f func(*window) error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.loaded {
		return protocol.Errorf(kerr.InvalidRecordState, "no record of %s is in flight; this broker may have begun to lead it since", p.lead.ID())
	}
	w, revision := &p.window, p.window.revision
	err := f(w)
	if w.revision != revision {
		p.Changed()
	}
	if w.abandoned > 0 {
		p.service.logger.Warn("gave up on records that reached the delivery count limit",
			"group", p.group, "topic", p.lead.ID().Topic, "partition", p.lead.ID().Index, "records", w.abandoned)
		w.abandoned = 0
	}
	return err
}

func (p *partition) ready() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.loaded
}

// load gets the group's state from its coordinator, and keeps the window only if nobody else has set the state since.
func (p *partition) load(ctx context.Context) error {
	p.storing.Lock()
	defer p.storing.Unlock()
	state, err := p.service.groups.LoadShare(ctx, p.group, p.lead.ID(), p.lead.Epoch())
	if err == nil && state.Start < 0 {
		// Saved before any delivery: "latest" must not be chosen a second time.
		if state.Start, err = p.firstOffset(); err == nil {
			state.Sequence++
			err = p.service.groups.SaveShare(ctx, p.group, p.lead.ID(), state)
		}
	}
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.loaded || p.epoch != state.Epoch {
		p.window, p.loaded, p.epoch, p.saves, p.saved = restore(state), true, state.Epoch, state.Sequence, 0
	}
	return nil
}

// firstOffset is where share.auto.offset.reset puts a group that has no state.
func (p *partition) firstOffset() (int64, error) {
	values := p.service.groups.Settings(p.group)
	ms, err := settings.ShareStart(values.ShareOffsetReset, time.Now())
	if err != nil {
		return 0, err
	} else if !p.lead.Settled() {
		return 0, kerr.OffsetNotAvailable
	}
	o := p.lead.Offsets()
	limit := rulesOf(values).limit(o)
	switch ms {
	case -2:
		return o.Start, nil
	case -1:
		return limit, nil
	}
	found, ok, err := p.lead.Log().OffsetForTime(ms, limit)
	if !ok {
		return limit, err
	}
	return found.Offset, err
}

// limit is the end of what a group may read.
func (r rules) limit(o storage.Offsets) int64 {
	if r.readCommitted {
		return o.LastStable
	}
	return o.HighWatermark
}

// save returns once the coordinator has all the changes made before the call. Callers that
// queue up share one write. If it fails the changes stay, for the next save.
func (p *partition) save(ctx context.Context) error {
	p.mu.Lock()
	epoch, wanted := p.epoch, p.window.revision
	p.mu.Unlock()
	p.storing.Lock()
	defer p.storing.Unlock()
	p.mu.Lock()
	p.saves++
	state := group.ShareState{Epoch: p.epoch, LeaderEpoch: p.lead.Epoch(), Sequence: p.saves, Start: p.window.start, Spans: p.window.saved()}
	revision, lost, done := p.window.revision, !p.loaded || p.epoch != epoch, p.saved >= wanted
	p.mu.Unlock()
	if lost {
		return protocol.Errorf(kerr.NotLeaderForPartition, "the state of group %q in %s has been replaced", p.group, p.lead.ID())
	} else if done {
		return nil
	}
	err := p.service.groups.SaveShare(ctx, p.group, p.lead.ID(), state)
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case err == nil:
		p.saved = revision
	case errors.Is(err, kerr.FencedStateEpoch), errors.Is(err, kerr.FencedLeaderEpoch),
		errors.Is(err, kerr.GroupIDNotFound), errors.Is(err, kerr.UnknownTopicOrPartition):
		p.loaded = false
		return protocol.Errorf(kerr.NotLeaderForPartition, "%w", err)
	default:
		return protocol.Errorf(kerr.CoordinatorNotAvailable, "save the state of group %q in %s: %w", p.group, p.lead.ID(), err)
	}
	return nil
}

// A quota is what a fetch may still take.
type quota struct {
	records int64
	bytes   int
	strict  bool // Whether to stop at the number of records even inside a batch.
	taken   bool // Whether it has anything yet. Its first batch may be of any size.
}

func (q *quota) spent() bool { return q.records <= 0 || q.taken && q.bytes <= 0 }

// A delivery is what one fetch got from one partition: whole batches, and the records in them that are the member's.
type delivery struct {
	batches  []byte
	acquired []acquired
}

// fetch locks records for a member. What it returns beside an error has been locked too.
func (p *partition) fetch(member string, q *quota, r rules, now time.Time) (d delivery, err error) {
	if !p.ready() {
		return d, nil
	}
	err = p.update(func(w *window) error {
		o := p.lead.Offsets()
		w.trim(o.Start)
		w.expire(r, now)
		for at := w.start; !q.spent(); {
			from, ok := w.next(at, r)
			if !ok || from >= r.limit(o) {
				break
			}
			batches, aborted, err := p.read(from, r.limit(o), r.readCommitted)
			if err != nil || len(batches) == 0 {
				return err
			}
			at = from
			for b := range batch.All(batches) {
				w.skip(at, b.BaseOffset()) // Compacted away.
				if at = b.EndOffset(); b.Control() || b.Count() == 0 || isAborted(b, aborted) {
					w.skip(b.BaseOffset(), at)
				} else if !d.take(w, b, member, q, r, now) {
					return nil
				}
			}
		}
		return nil
	})
	return d, err
}

// take acquires what is available of a batch, and reports whether the fetch can go on.
func (d *delivery) take(w *window, b batch.Batch, member string, q *quota, r rules, now time.Time) bool {
	first, ok := w.next(b.BaseOffset(), r)
	switch {
	case !ok || q.spent():
		return false
	case first >= b.EndOffset():
		return true
	case q.taken && len(b) > q.bytes:
		return false
	}
	limit, count := int64(math.MaxInt64), int64(0)
	if q.strict {
		limit = q.records
	}
	d.acquired, count = w.acquire(d.acquired, first, b.EndOffset(), limit, member, r, now)
	d.batches = append(d.batches, b...)
	q.records, q.bytes, q.taken = q.records-count, q.bytes-len(b), true
	return true
}

func (p *partition) read(from, limit int64, readCommitted bool) (batches []byte, aborted []storage.AbortedTxn, err error) {
	slice, err := p.lead.Log().Read(from, limit, readBytes, true)
	if errors.Is(err, kerr.OffsetOutOfRange) {
		return nil, nil, nil // The log's start has just moved, which wakes the fetch.
	} else if err != nil {
		return nil, nil, err
	}
	defer slice.Release()
	if batches, err = slice.AppendTo(nil); err == nil && readCommitted {
		end := from
		for b := range batch.All(batches) {
			end = b.EndOffset()
		}
		aborted, err = p.lead.Log().Aborted(from, end)
	}
	return batches, aborted, errors.Join(p.lead.Err(), err)
}

func isAborted(b batch.Batch, aborted []storage.AbortedTxn) bool {
	return b.Transactional() && slices.ContainsFunc(aborted, func(txn storage.AbortedTxn) bool {
		return txn.ProducerID == b.ProducerID() && txn.FirstOffset <= b.LastOffset() && b.BaseOffset() <= txn.LastOffset
	})
}

// clean reports whether there is no change to save.
func (p *partition) clean() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return !p.loaded || p.saved == p.window.revision
}
