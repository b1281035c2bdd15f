package storage

import (
	"errors"
	"fmt"
	"slices"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

// AdvanceStart durably deletes the records below offset, which may be inside a
// batch, and raises the high watermark to it. Beyond End it empties the log,
// makes offset the End, and forgets the producers, whose markers may have been
// in the range that was skipped.
func (l *Log) AdvanceStart(offset int64) error {
	if offset <= l.Offsets().Start {
		return l.writable()
	}
	defer l.reportDamage()
	return l.exclusively(func() error {
		if offset <= l.start {
			return nil
		}
		n := holding(l.segments, offset)
		gone := l.segments[:n]
		kept := slices.Clone(l.segments[n:])
		next, err := l.stateFrom(offset, gone, kept)
		if err != nil {
			return l.storageError(err)
		}
		if err := l.changeState(next); err != nil {
			return err
		}
		l.mu.Lock()
		if offset > l.end {
			l.producers = producers{}
		}
		l.aborted = slices.Clone(l.abortedIn(offset, l.end))
		l.state = next.state
		l.epochs = next.epochs
		l.synced = max(l.synced, next.synced)
		l.end = max(l.end, offset)
		l.highWatermark = max(l.highWatermark, offset)
		l.settle(l.highWatermark)
		l.setSegments(kept)
		l.mu.Unlock()
		if err := l.removeSegments(gone); err != nil {
			return l.fail(err)
		}
		return l.replayFromBlindSpot()
	})
}

// stateFrom returns the state for a log that starts at offset.
func (l *Log) stateFrom(offset int64, gone, kept []*segment) (stateFile, error) {
	next := l.currentState()
	next.start = offset
	next.epochs = next.epochs.from(offset)
	if len(kept) == 0 {
		next.firstBase = offset
		next.synced = offset
		next.snapshotAt = offset
		next.snapshot = nil
		if offset == l.end && l.blind == nil {
			next.snapshot = l.producers.encode()
		}
		return next, nil
	}
	next.firstBase = kept[0].base
	if next.snapshotAt < next.firstBase {
		h, err := l.producersAt(gone, offset)
		if err != nil {
			return next, err
		}
		next.snapshotAt = next.firstBase
		next.snapshot = h.producers.encode()
	}
	return next, nil
}

// removeSegments deletes files that recovery would take for leftovers anyway.
func (l *Log) removeSegments(segments []*segment) error {
	retire(segments, true)
	for _, s := range segments {
		if err := errors.Join(l.dir.fs.RemoveAll(s.summaryPath()), l.dir.fs.RemoveAll(s.file.path)); err != nil {
			return err
		}
	}
	return nil
}

// TruncateTo durably drops every batch that does not end at or below offset. End
// becomes the end of the last batch kept, or Start if there is none. Below Start
// it leaves an empty log at offset. A damaged range that holds offset goes whole,
// unless the disk refuses to read it: that is an error.
func (l *Log) TruncateTo(offset int64) error {
	defer l.reportDamage()
	if offset < 0 {
		return fmt.Errorf("truncate %s: negative offset %d", l.id, offset)
	}
	return l.exclusively(func() error {
		if offset >= l.end {
			return nil
		}
		plan, err := l.planTruncation(offset)
		if err != nil {
			return err
		}
		return l.applyCut(plan)
	})
}

// A cutPlan is a log as it will be after a cut. It ends at next.synced.
type cutPlan struct {
	next    stateFile
	kept    []*segment
	history history
}

// planTruncation changes nothing but the recovery point. The offset is below End.
func (l *Log) planTruncation(offset int64) (cutPlan, error) {
	if offset <= l.start {
		return l.planEmpty(offset, l.epochs.before(offset)), nil
	}
	i, at, err := l.locateCut(offset)
	if err != nil {
		return cutPlan{}, l.storageError(err)
	}
	if at.end <= l.start {
		return l.planEmpty(l.start, l.epochs.before(l.start)), nil
	}
	return l.planCutAt(i, at)
}

// locateCut is locate, but refuses an offset inside a range that the disk cannot read. That may pass, and meanwhile
// the batches before the offset would have to go too.
func (l *Log) locateCut(offset int64) (i int, at point, err error) {
	if err := l.recheckAll(); err != nil {
		return 0, point{}, err
	}
	if i, at, err = l.locate(offset); err != nil {
		return 0, point{}, err
	}
	for _, h := range l.allHoles() {
		if h.unreadable() && h.from.end < offset && offset < h.to.end {
			return 0, point{}, h.err()
		}
	}
	return i, at, nil
}

// Reset durably leaves an empty log at offset, with no history.
func (l *Log) Reset(offset int64) error {
	if offset < 0 {
		return fmt.Errorf("reset %s: negative offset %d", l.id, offset)
	}
	return l.exclusively(func() error {
		if l.incarnation == 0 && offset == 0 {
			return nil
		}
		return l.applyCut(l.planEmpty(offset, nil))
	})
}

// locate returns the point before the first batch or hole that ends above offset, which
// is below End, and its segment's index. The caller holds maintaining.
func (l *Log) locate(offset int64) (i int, at point, err error) {
	l.mu.Lock()
	i = holding(l.segments, offset)
	s := l.segments[i]
	l.mu.Unlock()
	err = l.checked(func() error {
		return l.viewing(s, func(v *view) error {
			return v.walk(v.floor(func(p point) bool { return p.end > offset }), v.tip, lookupWindow, visitor{
				batch: func(_ *scanner, b batch.Batch, before point) (bool, error) {
					at = before
					return b.EndOffset() <= offset, nil
				},
				hole: func(h hole) (bool, error) {
					at = h.from
					return h.to.end <= offset, nil
				},
			})
		})
	})
	return i, at, err
}

func (l *Log) planEmpty(offset int64, es epochs) cutPlan {
	next := stateFile{highWatermark: offset, synced: offset, epochs: es, cut: &cut{}}
	next.state = state{start: offset, firstBase: offset, snapshotAt: offset}
	return cutPlan{next: next, history: history{epochs: es}}
}

// planCutAt ends the log at a point in its ith segment.
func (l *Log) planCutAt(i int, at point) (cutPlan, error) {
	// The new state vouches for all that is kept.
	if err := l.syncTo(at.end); err != nil {
		return cutPlan{}, err
	}
	var plan cutPlan
	makePlan := func() (err error) {
		plan, err = l.replayTo(i, at)
		return err
	}
	if err := l.checked(makePlan); err != nil {
		return cutPlan{}, l.storageError(err)
	}
	h := &plan.history
	h.epochs = l.epochs.before(at.end)
	h.aborted = l.abortedIn(0, at.end)
	if l.blind != nil && l.blind.offset < at.end {
		h.blind = earlier(h.blind, l.blind)
	}

	next := l.currentState()
	next.cleanedTo = min(next.cleanedTo, at.end)
	next.dirtyFrom = min(next.dirtyFrom, at.end)
	next.decidedTo = min(next.decidedTo, at.end)
	if h.blind == nil {
		next.snapshotAt = at.end
		next.snapshot = h.producers.encode()
		if at.pos > 0 {
			plan.kept[i].producers = next.snapshot
		}
	} else if next.snapshotAt > at.end {
		next.snapshotAt = next.firstBase
		next.snapshot = nil
	}
	next.highWatermark = min(next.highWatermark, at.end)
	next.synced = at.end
	next.epochs = h.epochs
	next.cut = &cut{l.segments[i].base, at.pos}
	plan.next = next
	return plan, nil
}

// replayTo returns the segments and the producers up to a point in the ith segment.
func (l *Log) replayTo(i int, at point) (plan cutPlan, err error) {
	plan.kept = slices.Clone(l.segments[:i])
	plan.history, err = l.producersAt(plan.kept, l.start)
	if err != nil || at.pos == 0 {
		return plan, err
	}
	err = l.viewing(l.segments[i], func(v *view) error {
		out := v.blankCopy(v.file)
		plan.kept = append(plan.kept, out)
		err := v.replay(v.origin(), at, &plan.history, out)
		out.unsummed = v.unsummed && len(out.holes) > 0
		if err == nil && out.tip.pos != at.pos {
			return fmt.Errorf("the place of the cut has just been found damaged; try again: %w", out.holes[len(out.holes)-1].err())
		}
		return err
	})
	return plan, err
}

// blankCopy returns a sealed segment with the name and dates of s, and nothing in it.
func (s *segment) blankCopy(file *handle) *segment {
	out := newSegment(file, s.base)
	out.createdMs = s.createdMs
	out.writtenMs = s.writtenMs
	out.sealed = true
	return out
}

// applyCut records a cut, which decides it, and then carries it out.
func (l *Log) applyCut(plan cutPlan) error {
	next := plan.next
	next.generation = l.generation + 1
	if err := l.changeState(next); err != nil {
		return err
	}
	l.mu.Lock()
	gone := l.segments[len(plan.kept):]
	l.state = next.state
	l.history = plan.history
	l.unsummarized = true
	l.end = next.synced
	l.synced = next.synced
	l.highWatermark = max(l.start, min(l.highWatermark, l.end))
	l.settle(l.highWatermark)
	l.setSegments(plan.kept)
	l.mu.Unlock()
	retire(gone, false)
	return l.owe(func() error { return l.finishCut(next) })
}

// finishCut carries out the cut that the state file holds, and then clears it.
func (l *Log) finishCut(f stateFile) error {
	if err := l.cutFiles(*f.cut); err != nil {
		return err
	}
	f.cut = nil
	return l.saveState(f)
}

// cutFiles durably removes everything after c. It can be repeated.
func (l *Log) cutFiles(c cut) error {
	fs := l.dir.fs
	entries, err := fs.ReadDir(l.path(""))
	if err != nil {
		return err
	}
	if slices.Contains(entries, vfs.Entry{Name: c.headName()}) {
		if err := fs.Rename(l.path(c.headName()), l.path(segmentName(c.base, logSuffix))); err != nil {
			return err
		}
		if n := len(l.segments); n > 0 {
			l.segments[n-1].file.reopen()
		}
	}
	for _, e := range entries {
		base, suffix, ok := parseSegmentName(e.Name)
		switch {
		case !ok || base < c.base:
		case base == c.base && suffix == logSuffix && c.size > 0:
			err = shorten(fs, l.path(e.Name), c.size)
		default:
			err = fs.RemoveAll(l.path(e.Name))
		}
		if err != nil {
			return err
		}
	}
	return fs.SyncDir(l.path(""))
}

func shorten(fs vfs.FS, path string, size int64) error {
	f, err := fs.OpenFile(path, readWrite)
	if err != nil {
		return err
	}
	if err = f.Truncate(size); err == nil {
		err = f.Sync()
	}
	return errors.Join(err, f.Close())
}
