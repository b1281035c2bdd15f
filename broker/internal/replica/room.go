package replica

// This file keeps internal topics working while a disk is short of room.

import (
	"context"
	"errors"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/storage"
)

const (
	// shrinkInterval spaces the looks at internal topics in a shortage.
	shrinkInterval = 100 * time.Millisecond
	// shrinkBackoff is how long a log is left alone after its compaction has failed.
	shrinkBackoff = 5 * time.Second
)

// Room fails if the disk has no room for an append to a coordinator's log. Unlike a failed append, it leaves the replica online.
func (l *Lead) Room(bytes int64) error {
	if l.isEssential() {
		return nil
	}
	return l.refuse("a coordinator's own writes, such as a group's members,", l.p.dir.RoomForCoordinator(bytes))
}

// RoomForClient is Room for what a client asks a coordinator to store. It fails sooner.
func (l *Lead) RoomForClient(bytes int64) error {
	if l.isEssential() {
		return nil
	}
	return l.refuse("offset commits, share acknowledgements and new transactions", l.p.dir.RoomForClient(bytes))
}

// RoomForEmptyMarker fails if the disk has no room for the marker of a transaction that wrote nothing to this log.
func (l *Lead) RoomForEmptyMarker() error {
	return l.refuse("markers of transactions that wrote nothing here", l.p.dir.RoomToGrow(0))
}

func (l *Lead) isEssential() bool {
	l.p.mu.Lock()
	defer l.p.mu.Unlock()
	return l.p.config.log.Essential
}

// refuse passes on a lack of room, and logs it once in a shortage. If it is not the clients' doing, and so is likely to be
// this disk's alone, the replica makes way for another, provided that enough stay in sync.
func (l *Lead) refuse(what string, cause error) error {
	if cause == nil {
		return nil
	}
	p := l.p
	if p.dir.FirstRefusal(what) {
		p.set.opts.Logger.Error(what+" are refused while the disk has no room for them", "error", cause)
	}
	p.mu.Lock()
	replaceable := len(p.meta.ISR) > max(p.config.minISR, 1)
	p.mu.Unlock()
	if replaceable && p.dir.Overrun() {
		p.fail(cause)
	}
	return cause
}

// restoreCoordinators brings back the coordinators' replicas that lacked room. They need less than ordinary appends, for
// which restore waits.
func (s *Set) restoreCoordinators() {
	for _, p := range s.offline.list() {
		p.mu.Lock()
		waits := p.log != nil && p.config.log.Coordinator && errors.Is(p.failure, storage.ErrNoRoom)
		p.mu.Unlock()
		if waits && p.dir.RoomToGrow(0) == nil && p.logFault() == nil {
			p.clearFailure()
			s.resumeFollowing(p, false)
		}
	}
}

// keepRoom takes back the reserve files, and keeps internal topics small where room is scarce, until ctx ends.
func (s *Set) keepRoom(ctx context.Context) {
	failedAt := map[*Partition]time.Time{}
	for pause := upkeepInterval; sleep.For(ctx, pause); {
		scarce := map[*storage.Dir]bool{}
		for _, dir := range s.opts.Dirs {
			if dir.RetakeReserve() {
				scarce[dir] = true
			}
		}
		if len(scarce) == 0 || !s.opts.Config.Log.Cleaner {
			pause = upkeepInterval
			clear(failedAt)
			continue
		}
		pause = shrinkInterval
		for p := range s.internal {
			if !scarce[p.dir] || time.Since(failedAt[p]) < shrinkBackoff || !p.healthy() {
				continue
			}
			err := p.log.Shrink(ctx, time.Now(), s.opts.Config.Log.CleanerMapBytes)
			if err != nil && ctx.Err() == nil {
				failedAt[p] = time.Now()
				s.report(p, "compaction", err)
			}
		}
	}
}

// internal yields our replicas of internal topics.
func (s *Set) internal(yield func(*Partition) bool) {
	for _, t := range s.state.Load().topics {
		if !t.meta.Internal {
			continue
		}
		for _, p := range t.partitions {
			if p != nil && !yield(p) {
				return
			}
		}
	}
}
