package push

// This file gets the tombstones that fill a compacted topic's gaps removed. The target's cleaner does that, but only in closed
// segments, and only an append closes one.

import (
	"context"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/pushplan"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/protocol/batch"
)

// cleanerPatience is how long filler may outlive the closing of its segment before a promotion has that done again, for a replica
// that was away and so has not closed its own. It is twice Kafka's log.cleaner.backoff.ms, and doubles each time, so that a slow cleaner
// gets to finish.
const cleanerPatience = 30 * time.Second

// rolls reports whether step can close the segment that holds the last tombstone. Kafka goes by the step's timestamp, which for a
// marker is its own clock's.
func (p *pusher) rolls(ctx context.Context, step pushplan.Step) (bool, error) {
	progress := p.record.Push
	s := p.session
	if progress.FillerEnd == 0 || progress.RolledMillis != 0 || step.Offset < progress.FillerEnd || s.cannotRoll {
		return false, nil
	}
	if step.Kind == pushplan.Append && step.Batch.MaxTimestamp() <= progress.FillerMillis+1 {
		return false, nil
	}
	theirs := p.want.link.client.UncommittedLog(s.leader, remote.Offsets{HighWatermark: step.Offset})
	last, err := batchAt(ctx, theirs, progress.FillerEnd-1)
	if err != nil {
		s.cannotRoll = ctx.Err() == nil // A promotion makes up for it.
		return false, ctx.Err()
	}
	_, hasHorizon := last.DeleteHorizon()
	s.cannotRoll = !hasHorizon || last.EndOffset() != progress.FillerEnd // Another replica had a record where ours had the last gap.
	return !s.cannotRoll, nil
}

// skipForCleaner adds two empty offsets to the log here, which must be closed: one for a last tombstone, and one for a marker that
// closes its segment.
func (p *pusher) skipForCleaner(ctx context.Context) error {
	offsets, err := p.lead.ClosedOffsets()
	if err != nil || offsets.End != p.session.at.Offset {
		return nil // The promotion has ended, or will ask again.
	}
	r := p.record
	r.Push.FillerEnd = offsets.End + 1
	r.Push.RolledMillis = 0
	r.Push.Skips++
	if err := p.save(ctx, r); err != nil {
		return err
	}
	p.session.cannotRoll = false
	return p.lead.Skip(2)
}

// isOutOfReach reports whether waiting for the target's cleaner is of no use.
func isOutOfReach(progress lifecycle.PushProgress) bool {
	const maxDoublings = 12
	return time.Since(time.UnixMilli(progress.RolledMillis)) > cleanerPatience<<min(progress.Skips, maxDoublings)
}

// findFiller returns the offset of some filler that an in-sync replica of the target still holds, or None. Each cleans on its own.
func (p *pusher) findFiller(
	ctx context.Context, client *target.Client, leader remote.Partition, offsets remote.Offsets, progress lifecycle.PushProgress,
) (int64, error) {
	if progress.FillerEnd == 0 {
		return pushplan.None, nil
	}
	replicas, err := client.Replicas(ctx, leader)
	if err != nil {
		return 0, err
	}
	for id, replica := range replicas {
		log := client.UncommittedLog(replica, offsets)
		log.End = min(log.End, progress.FillerEnd)
		found := int64(pushplan.None)
		clean := max(progress.FillerStart, p.noteClean(id, 0))
		err := log.Records(ctx, clean, func(r batch.Record) bool {
			clean = r.Offset
			if pushplan.IsFiller(r) {
				found = r.Offset
			}
			return found == pushplan.None
		})
		if err != nil || found != pushplan.None {
			p.noteClean(id, clean)
			return found, err
		}
		p.noteClean(id, log.End)
	}
	return pushplan.None, nil
}

// noteClean returns the highest offset that it has been given for a broker of the target.
func (p *pusher) noteClean(broker int32, offset int64) int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.clean[broker] = max(p.clean[broker], offset)
	return p.clean[broker]
}
