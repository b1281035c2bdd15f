package share

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

// readBytes is how much of a log is read at a time. It is small because a fetch usually wants only 500 records.
const readBytes = 128 << 10

// A partition is a share-partition: one group's state in one partition, for as long as this broker leads it in one epoch.
type partition struct {
	service *service
	group   string
	replica *replica.Partition
	lead    *replica.Lead

	// storing is held across each call to the coordinator. It is taken before mu.
	storing sync.Mutex

	// mu guards the five fields below.
	mu       sync.Mutex
	inFlight inFlight
	loaded   bool  // inFlight came from the coordinator, and is not known to have been replaced there.
	epoch    int64 // The state epoch that inFlight was loaded in.
	saves    int64 // The last sequence number used.
	saved    int64 // The revision of inFlight that the coordinator has.

	used time.Time // When a request last named it. Guarded by the service's mu.

	waiting sync.Mutex // Guards waiters. Taken last, even after the replica's lock.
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

// update runs f on the in-flight records, and wakes waiters if that may have freed records or made room.
func (p *partition) update(f func(*inFlight) error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.loaded {
		return protocol.Errorf(kerr.InvalidRecordState, "no record of %s is in flight; this broker may have begun to lead it since", p.lead.ID())
	}
	records := &p.inFlight
	revision := p.inFlight.revision
	err := f(records)
	if records.revision != revision {
		p.Changed()
	}
	if records.abandoned > 0 {
		p.service.logger.Warn("gave up on records that reached the delivery count limit",
			"group", p.group, "topic", p.lead.ID().Topic, "partition", p.lead.ID().Index, "records", records.abandoned)
		records.abandoned = 0
	}
	return err
}

func (p *partition) ready() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.loaded
}

// load gets the group's state from its coordinator, and keeps the in-flight records only if nobody else has set the state since.
func (p *partition) load(ctx context.Context) error {
	p.storing.Lock()
	defer p.storing.Unlock()
	state, err := p.service.groups.LoadShare(ctx, p.group, p.lead.ID(), p.lead.Epoch())
	if err == nil && state.Start < 0 {
		// Saved before any delivery: "latest" must not be chosen a second time.
		state.Start, err = p.firstOffset()
		if err == nil {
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
		p.inFlight = restore(state)
		p.loaded = true
		p.epoch = state.Epoch
		p.saves = state.Sequence
		p.saved = 0
	}
	return nil
}

// firstOffset is where share.auto.offset.reset puts a group that has no state.
func (p *partition) firstOffset() (int64, error) {
	values := p.service.groups.Settings(p.group)
	ms, err := settings.ShareStart(values.ShareOffsetReset, time.Now())
	if err != nil {
		return 0, err
	}
	if !p.lead.Settled() {
		return 0, kerr.OffsetNotAvailable
	}
	o := p.lead.Offsets()
	limit := configOf(values).limit(o)
	switch ms {
	case -2: // earliest
		return o.Start, nil
	case -1: // latest
		return limit, nil
	}
	found, ok, err := p.lead.Log().OffsetForTime(ms, limit)
	if !ok {
		return limit, err
	}
	return found.Offset, err
}

// limit is the end of what a group may read.
func (r groupConfig) limit(o storage.Offsets) int64 {
	if r.readCommitted {
		return o.LastStable
	}
	return o.HighWatermark
}

// save returns once the coordinator has all the changes made before the call. Callers that
// queue up share one write. If it fails the changes stay, for the next save.
func (p *partition) save(ctx context.Context) error {
	p.mu.Lock()
	epoch := p.epoch
	wanted := p.inFlight.revision
	p.mu.Unlock()
	p.storing.Lock()
	defer p.storing.Unlock()
	p.mu.Lock()
	p.saves++
	state := group.ShareState{
		Epoch:       p.epoch,
		LeaderEpoch: p.lead.Epoch(),
		Sequence:    p.saves,
		Start:       p.inFlight.start,
		Spans:       p.inFlight.saved(),
	}
	revision := p.inFlight.revision
	lost := !p.loaded || p.epoch != epoch
	done := p.saved >= wanted
	p.mu.Unlock()
	if lost {
		return protocol.Errorf(kerr.NotLeaderForPartition, "the state of group %.300q in %s has been replaced", p.group, p.lead.ID())
	}
	if done {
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
		return protocol.Errorf(kerr.CoordinatorNotAvailable, "save the state of group %.300q in %s: %w", p.group, p.lead.ID(), err)
	}
	return nil
}

// clean reports whether there is no change to save.
func (p *partition) clean() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return !p.loaded || p.saved == p.inFlight.revision
}
