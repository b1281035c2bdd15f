package replica

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/storage"
)

// Each upkeepInterval, up to upkeepLogs logs have their turn, which sets the precision of segment.ms and flush.ms:
// a second, or five with 100,000 logs, all of which would cost an idle broker a few percent of a core.
const (
	upkeepInterval = time.Second
	upkeepLogs     = 20_000
)

// Run does the set's timed work until ctx ends. Each job has its own goroutine, so a slow disk or an absent
// controller delays only what depends on it.
func (s *Set) Run(ctx context.Context) {
	var wg sync.WaitGroup
	every := func(interval time.Duration, job func()) {
		wg.Go(func() {
			ticker := time.NewTicker(max(interval, 10*time.Millisecond))
			defer ticker.Stop()
			for {
				select {
				case <-ticker.C:
					job()
				case <-ctx.Done():
					return
				}
			}
		})
	}
	config := s.opts.Config
	every(s.maxLag/4, s.reviewISRs)
	every(restoreInterval, func() {
		s.deleteLeftovers()
		s.restore()
		s.restoreCoordinators()
	})
	var all, waiting []*Partition
	every(upkeepInterval, func() {
		if len(waiting) == 0 {
			clear(all)
			all = slices.AppendSeq(all[:0], s.All)
			waiting = all
		}
		waiting = s.upkeep(waiting)
	})
	unsaved := map[*storage.Dir]bool{}
	every(config.Replica.CheckpointInterval, func() { s.checkpoint(unsaved) })
	every(config.Log.RetentionInterval, s.retain)
	if config.Log.Cleaner {
		every(config.Log.CleanerBackoff, func() { s.compact(ctx) })
	}
	wg.Go(func() { s.keepRoom(ctx) })
	wg.Go(func() { s.ackSyncs.run(ctx) })
	wg.Go(func() { s.idleSyncs.run(ctx) })
	s.outbox.run(ctx, s.opts.Change)
	wg.Wait()
}

func (s *Set) reviewISRs() {
	image := s.state.Load().image
	for p := range sleep.Paced(s.All) {
		p.mu.Lock()
		if p.lead != nil && len(p.meta.Replicas) > 1 {
			p.lead.review(image, time.Now())
		}
		p.mu.Unlock()
	}
}

// healthy reports whether the log can be written, and takes the replica offline if the log has failed on its own.
func (p *Partition) healthy() bool {
	if p.log == nil {
		return false
	}
	p.checkLog()
	return p.log.Err() == nil
}

func (s *Set) healthy(yield func(*Partition) bool) {
	for p := range sleep.Paced(s.All) {
		if p.healthy() && !yield(p) {
			return
		}
	}
}

// report logs the failure of a job, unless it has taken the log offline or the log has been deleted under it.
// A lack of room is logged once in a shortage.
func (s *Set) report(p *Partition, job string, err error) {
	if p.checked(err) == nil || p.log.Err() != nil || errors.Is(err, storage.ErrDamaged) {
		return
	}
	if errors.Is(err, storage.ErrNoRoom) && !p.dir.FirstRefusal(job) {
		return
	}
	if s.holds(p) {
		s.opts.Logger.Error(job+" failed", "topic", p.id.Topic, "partition", p.id.Index, "error", err)
	}
}

// upkeep gives the next logs their turn, and returns those that still wait for theirs.
func (s *Set) upkeep(waiting []*Partition) []*Partition {
	now := time.Now()
	n := min(len(waiting), upkeepLogs)
	for p := range sleep.Paced(slices.Values(waiting[:n])) {
		if p.healthy() {
			s.report(p, "log upkeep", p.log.Upkeep(now))
		}
	}
	return waiting[n:]
}

// checkpoint saves the high watermarks. unsaved holds the directories whose last attempt failed, which has been logged.
func (s *Set) checkpoint(unsaved map[*storage.Dir]bool) {
	for _, dir := range s.opts.Dirs {
		err := dir.CheckpointSparingly()
		if err != nil && !unsaved[dir] {
			s.opts.Logger.Error("cannot save high watermarks; still trying", "dir", dir.Path(), "error", err)
		} else if err == nil && unsaved[dir] {
			s.opts.Logger.Info("high watermarks are saved again", "dir", dir.Path())
		}
		unsaved[dir] = err != nil
	}
}

// retain applies retention where we lead; followers take their start from us. It is suspended while a partition is
// read-only, or the copy of a lost source would be deleted with time.
func (s *Set) retain() {
	for p := range s.healthy {
		lead, err := p.Lead(AnyEpoch)
		if err != nil || p.log.RetainedFrom(time.Now()) <= lead.Offsets().Start {
			continue
		}
		err = lead.write(func(p *Partition, now time.Time) error {
			if start := min(p.retainedFrom(now), p.heldFrom()); p.readOnly == nil && start > lead.Offsets().Start {
				s.opts.Logger.Info("deleting records by retention", "topic", p.id.Topic, "partition", p.id.Index, "below", start)
				return p.log.AdvanceStart(start)
			}
			return nil
		})
		if lead.Err() == nil {
			s.report(p, "retention", err)
		}
	}
}

func (s *Set) compact(ctx context.Context) {
	for p := range s.healthy {
		p.holdCompaction()
		p.holdUnsettled()
		if ctx.Err() == nil && p.log.NeedsCompaction(time.Now()) {
			err := p.log.Compact(ctx, time.Now(), s.opts.Config.Log.CleanerMapBytes)
			if ctx.Err() == nil {
				s.report(p, "compaction", err)
			}
		}
	}
}
