package pull

// This file moves a log's start after the source's. Records that were deleted on purpose wait for the floor: an application may have
// deleted its input because of output that a failover would not keep.

import (
	"context"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
)

// A startState is how a log's start stands to the source's. It is guarded by partition.mu.
type startState struct {
	source int64 // As last seen above the log's start.
	// The source's start was at held by heldAt, which is zero if nothing is held.
	held   int64
	heldAt time.Time
	due    int64 // The start may move up to here. Zero once it has.
}

// chooseStart puts on record the offset from which the source's log is wanted. A log that has been written to keeps its start.
func (p *partition) chooseStart(ctx context.Context, f *lifecycle.Facts) error {
	log := spanOf(p.lead)
	offset := log.Start
	if log.End == 0 {
		leader, _, err := p.watcher.client.Locate(ctx, p.added.topic, p.added.sourceID, p.index)
		if err != nil {
			return remote.Blame(err)
		}
		p.mu.Lock()
		pacer := p.engine.meters.NewPacer(p.watcher.mirror, p.throttledLocked())
		p.mu.Unlock()
		defer pacer.Close()
		offset, err = p.watcher.client.StartOffset(ctx, leader, f.Intent.Start.Millis, pacer.Paced)
		if err != nil {
			return remote.Blame(err)
		}
	}
	f.Record.StartOffset = offset
	return p.save(ctx, f.Record)
}

// followStart takes in the source's start.
func (p *partition) followStart(sourceStart int64) error {
	log := spanOf(p.lead)
	if sourceStart <= log.Start {
		return nil
	}
	p.mu.Lock()
	known := sourceStart == p.start.get().source && p.startIsHeldLocked()
	p.start.edit().source = sourceStart
	p.mu.Unlock()
	if known {
		return nil
	}
	if sourceStart > log.End || !p.watcher.takesMarks.Load() || p.retentionDeletes(sourceStart) {
		return p.advanceStart(sourceStart)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.start.get().heldAt.IsZero() {
		p.start.edit().held = sourceStart
		p.start.edit().heldAt = time.Now()
	}
	p.rest.Store(nil)
	return nil
}

// retentionDeletes reports whether the topic's retention would delete the records below end too.
func (p *partition) retentionDeletes(end int64) bool {
	p.mu.Lock()
	keep := p.settings.Retention
	p.mu.Unlock()
	newest, err := p.lead.ReadBatches(end-1, 1)
	return err != nil || keep.Expires(p.lead.Size(), lifecycle.LastBatchOf(newest).MaxTimestamp, time.Now())
}

// advanceStart logs it if the topic's retention would have kept the records. Someone has then deleted them on purpose.
func (p *partition) advanceStart(start int64) error {
	log := spanOf(p.lead)
	if end := min(start, log.End, p.lead.HeldFrom()); end > log.Start && !p.retentionDeletes(end) {
		p.engine.log.Info("deleting records as the source has, ahead of the topic's retention",
			"mirror", p.watcher.mirror, "topic", p.added.topic, "partition", p.index, "from", log.Start, "to", end-1)
	}
	return p.lead.AdvanceStart(start)
}

// releaseStartLocked makes due what was held by the time of a floor.
func (p *partition) releaseStartLocked(floor time.Time) {
	if heldAt := p.start.get().heldAt; heldAt.IsZero() || !heldAt.Before(floor) {
		return
	}
	s := p.start.edit()
	s.due = min(s.held, s.source)
	s.heldAt = time.Time{}
	if s.source > s.held {
		s.held = s.source
		s.heldAt = time.Now()
	}
}

func (p *partition) startIsHeldLocked() bool {
	return !p.start.get().heldAt.IsZero() || p.start.get().due > 0
}

// moveDueStart is the chore of moving the start up to what is due.
func (p *partition) moveDueStart() error {
	p.mu.Lock()
	due := p.start.get().due
	p.mu.Unlock()
	if err := p.advanceStart(min(due, spanOf(p.lead).End)); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.start.get().due == due {
		p.start.edit().due = 0
	}
	return nil
}
