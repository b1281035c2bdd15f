package replica

import (
	"context"
	"sync"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/storage"
)

// syncRetryPause spaces the attempts to sync a log that could not be opened, as for want of a descriptor.
const syncRetryPause = 50 * time.Millisecond

// A syncQueue syncs logs in rounds. Whatever is queued during one round shares the next.
type syncQueue struct {
	due    chan struct{}
	mu     sync.Mutex
	queued map[*Partition]bool
}

// add puts a log in the next round, without starting one.
func (q *syncQueue) add(p *Partition) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.queued == nil {
		q.queued = map[*Partition]bool{}
	}
	q.queued[p] = true
}

// request puts a log in the next round, and starts that as soon as it can.
func (q *syncQueue) request(p *Partition) {
	q.add(p)
	select {
	case q.due <- struct{}{}:
	default:
	}
}

func (q *syncQueue) take() map[*Partition]bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	round := q.queued
	q.queued = nil
	return round
}

func (q *syncQueue) run(ctx context.Context) {
	for {
		select {
		case <-q.due:
		case <-ctx.Done():
			return
		}
		if !q.syncRound(q.take()) {
			sleep.For(ctx, syncRetryPause)
		}
	}
}

// syncRound syncs some logs, wakes those who wait for them, and reports whether all went well.
func (q *syncQueue) syncRound(round map[*Partition]bool) bool {
	logs := map[*storage.Dir][]*storage.Log{}
	for p := range round {
		logs[p.dir] = append(logs[p.dir], p.log)
	}
	failures := map[*storage.Dir]error{}
	for dir, inDir := range logs {
		if err := dir.SyncLogs(inDir); err != nil {
			failures[dir] = err
		}
	}
	for p := range round {
		if p.checked(failures[p.dir]) != nil && p.log.Err() == nil {
			q.request(p)
		}
		p.mu.Lock()
		p.changed.Notify()
		p.mu.Unlock()
	}
	return len(failures) == 0
}

// Sync makes the log durable on this broker's disk.
func (l *Lead) Sync() error { return l.p.checked(l.p.log.Sync()) }

// SyncSoon has the log made durable in the background, together with others.
func (l *Lead) SyncSoon() {
	if l.p.log.Synced() < l.Offsets().End {
		l.p.set.idleSyncs.request(l.p)
	}
}

// durable reports whether the log up to end is safe from the loss of one machine's memory. If not, it asks for a sync.
// It needs mu.
func (l *Lead) durable(end int64) (bool, error) {
	p := l.p
	if !p.set.durable || l.core.Copied(end) || p.log.Synced() >= end {
		return true, nil
	}
	if err := p.log.Err(); err != nil {
		return false, err
	}
	p.set.ackSyncs.request(p)
	return false, nil
}
