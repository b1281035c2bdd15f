package storage

import (
	"bufio"
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

const cleanedName = "cleaned" + tmpSuffix

// errOvertaken ends a compaction whose segments were truncated, deleted or found damaged.
var errOvertaken = errors.New("the log changed during compaction")

// cleanable returns the segments that compaction may touch: sound, sealed, stable, not held and,
// where still dirty, older than MinCompactionLag. The caller holds mu.
func (l *Log) cleanable(nowMs int64) []*segment {
	stable := min(l.lastStable(), l.heldFrom())
	lagMs := l.cfg.MinCompactionLag.Milliseconds()
	for i, s := range l.segments {
		damaged := len(s.holes) > 0 && s.holes[len(s.holes)-1].to.end > l.start
		if damaged || !s.sealed || s.tip.end > stable || s.tip.end > l.dirtyFrom && lagMs > 0 && s.newestMs() > nowMs-lagMs {
			return l.segments[:i]
		}
	}
	return l.segments
}

// NeedsCompaction reports whether enough of the log is dirty, a dirty record is
// older than MaxCompactionLag, or a tombstone or marker has outlived its horizon.
func (l *Log) NeedsCompaction(now time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.cfg.Compact || l.closed || l.err != nil {
		return false
	}
	nowMs := now.UnixMilli()
	var dirty, total int64
	for _, s := range l.cleanable(nowMs) {
		total += s.tip.pos
		if s.tip.end <= l.dirtyFrom {
			continue
		}
		dirty += s.tip.pos
		if lag := l.cfg.MaxCompactionLag; lag > 0 && nowMs-s.firstTimestamp >= lag.Milliseconds() {
			return true
		}
	}
	return total > 0 && l.cleanDueMs > 0 && nowMs >= l.cleanDueMs ||
		dirty > 0 && float64(dirty) >= l.cfg.MinDirtyRatio*float64(total)
}

// A compaction is one pass over a log's cleanable segments.
type compaction struct {
	*cleaner
	log        *Log
	generation int64
	dirtyFrom  int64
	maxBytes   int64
	views      []view
	undecided  map[int64]bool // The producers whose transaction is open at mappedTo.
	superseded *offsetMerger  // Nil unless the keys have been spilled.
}

// Compact keeps the last record of each key in the sealed segments below the last
// stable offset, by Kafka's rules, and merges small segments. Its table of keys
// takes at most maxMapBytes; more keys go through the disk or, if that has no room,
// are left for the next pass. It gives way, without an error, to a truncation.
func (l *Log) Compact(ctx context.Context, now time.Time, maxMapBytes int) error {
	defer l.reportDamage()
	l.cleaning.Lock()
	defer l.cleaning.Unlock()
	l.reconcileIfNeeded()
	if err := l.writable(); err != nil {
		return err
	}
	c := l.planCompaction(now.UnixMilli(), maxMapBytes)
	if c == nil {
		return nil
	}
	err := c.run(ctx)
	if s, ok := errors.AsType[*corruptionError](err); ok {
		_, err = l.locateDamage(s) // The next pass stops before the damage.
		err = errors.Join(s.cause, err)
	}
	for _, v := range c.views {
		v.file.unhold()
	}
	if c.keyless > 0 {
		l.dir.logger.Warn("compaction dropped records that have no key", "partition", l.id.String(), "records", c.keyless)
	}
	switch {
	case err == nil || ctx.Err() != nil && errors.Is(err, ctx.Err()):
		return err
	case l.writable() != nil:
		return l.writable()
	case errors.Is(err, errOvertaken) || errors.Is(err, errGone) || l.currentState().generation != c.generation:
		return nil
	}
	return l.storageError(err)
}

func (l *Log) planCompaction(nowMs int64, maxMapBytes int) *compaction {
	l.mu.Lock()
	defer l.mu.Unlock()
	segments := l.cleanable(nowMs)
	if !l.cfg.Compact || len(segments) == 0 {
		return nil
	}
	c := &compaction{log: l, generation: l.generation, dirtyFrom: l.dirtyFrom, maxBytes: l.cfg.segmentBytes(), undecided: map[int64]bool{}}
	c.cleaner = newCleaner(&l.history, nowMs, l.cfg.DeleteRetention, maxMapBytes)
	for _, s := range segments {
		c.views = append(c.views, l.viewOf(s))
	}
	return c
}

func (c *compaction) run(ctx context.Context) error {
	if err := c.findLatest(ctx); err != nil {
		return err
	}
	if c.superseded != nil {
		defer c.superseded.spool.close()
	}
	n := 0
	for n < len(c.views) && c.views[n].base < c.mappedTo {
		n++
	}
	if n == 0 {
		return nil
	}
	decidedTo, err := c.findMarkers(ctx)
	if err != nil {
		return err
	}
	if err := c.announce(c.views[:n], decidedTo); err != nil {
		return err
	}
	// Oldest first, so that a crash never leaves a value without its tombstone.
	for n > 0 {
		size := c.views[0].tip.pos
		count := 1
		for ; count < n && size+c.views[count].tip.pos <= c.maxBytes; count++ {
			size += c.views[count].tip.pos
		}
		if err := c.rewrite(ctx, c.views[:count]); err != nil {
			return err
		}
		for _, v := range c.views[:count] {
			v.file.unhold()
		}
		c.views = c.views[count:]
		n -= count
	}
	return c.step(nil, func(int) error {
		return c.save(func(s *state) {
			s.dirtyFrom = max(s.dirtyFrom, c.mappedTo)
			s.cleanDueMs = c.dueMs
		})
	})
}

// findLatest learns which records a later one of their key has superseded, and sets mappedTo.
func (c *compaction) findLatest(ctx context.Context) error {
	err := c.mapKeys(ctx)
	if err != nil || c.mappedTo == c.views[len(c.views)-1].tip.end || c.maxKeys < minSpillKeys {
		return err
	}
	c.latest = nil
	err = c.spillKeys(ctx)
	if isFull(err) || errors.Is(err, errOffsetsNotRising) {
		return c.mapKeys(ctx)
	}
	return err
}

// mapKeys notes the last offset of each key in the dirty part, until the table is full.
func (c *compaction) mapKeys(ctx context.Context) error {
	c.latest = map[keyHash]int64{}
	return c.eachRecord(ctx, c.dirtyFrom, c.note)
}

// eachRecord visits the records from an offset on that are neither markers nor aborted, until visit returns false.
func (c *compaction) eachRecord(ctx context.Context, from int64, visit func(batch.Record) bool) error {
	c.mappedTo = c.views[len(c.views)-1].tip.end
	clear(c.undecided)
	more := true
	for _, v := range c.views {
		if v.tip.end <= from || !more {
			continue
		}
		err := c.walk(&v, func(sc *scanner, b batch.Batch, _ point) (_ bool, err error) {
			if v.tip.end > c.dirtyFrom {
				c.track(b)
			}
			if b.EndOffset() <= from || b.Control() || c.isAborted(b) {
				return true, ctx.Err()
			}
			if b, err = sc.whole(b); err != nil {
				return false, err
			}
			err = sc.records(b, func(r batch.Record) bool {
				more = r.Offset < from || visit(r)
				return more
			})
			return more, errors.Join(err, ctx.Err())
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// walk visits every batch of a segment. It leaves out only holes below the log's start.
func (c *compaction) walk(v *view, visit func(*scanner, batch.Batch, point) (bool, error)) error {
	if err := c.log.withIndex(v); err != nil {
		return err
	}
	return v.walk(v.origin(), v.tip, bulkWindow, visitor{batch: visit})
}

// step runs do under maintaining, with the index of group in the log, provided
// that the log still has those segments.
func (c *compaction) step(group []view, do func(at int) error) error {
	l := c.log
	return l.maintain(func() error {
		l.mu.Lock()
		at := 0
		intact := l.generation == c.generation
		if len(group) > 0 {
			at = holding(l.segments, group[0].base)
			intact = intact && at < len(l.segments) && l.segments[at] == group[0].original
		}
		l.mu.Unlock()
		if !intact {
			return errOvertaken
		}
		return do(at)
	})
}

func (c *compaction) save(change func(*state)) error {
	l := c.log
	next := l.currentState()
	change(&next.state)
	if err := l.changeState(next); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.state = next.state
	return nil
}

// announce saves, before any of it is lost, what the segments can still tell:
// the epochs and the producers.
func (c *compaction) announce(views []view, decidedTo int64) error {
	l := c.log
	end := views[len(views)-1].tip.end
	return c.step(views, func(int) error {
		if err := l.syncTo(max(end, decidedTo)); err != nil {
			return err
		}
		at := l.snapshotAt
		snapshot := l.snapshot
		if at < end {
			l.mu.Lock()
			segments := l.segments[:len(views)]
			l.mu.Unlock()
			h, err := l.producersAt(segments, l.start)
			if err != nil {
				return err
			}
			if h.blind != nil {
				return errOvertaken
			}
			at = end
			snapshot = h.producers.encode()
		}
		return c.save(func(s *state) {
			s.cleanedTo = max(s.cleanedTo, c.mappedTo)
			s.snapshotAt = at
			s.snapshot = snapshot
			s.decidedTo = max(s.decidedTo, decidedTo)
		})
	})
}

// rewrite replaces a group of segments with one that holds what is kept of them.
func (c *compaction) rewrite(ctx context.Context, group []view) (err error) {
	l := c.log
	tmp := c.log.path(cleanedName)
	var f vfs.File
	create := func(int) (err error) {
		f, err = l.dir.fs.OpenFile(tmp, overwrite)
		return err
	}
	if err := c.step(group, create); err != nil {
		return err
	}
	defer func() {
		// Under the lock, as the name is someone else's once the log is removed.
		err = errors.Join(err, f.Close())
		l.maintaining.Lock()
		defer l.maintaining.Unlock()
		if !l.closed {
			err = errors.Join(err, l.dir.fs.RemoveAll(tmp))
		}
	}()
	out := l.newSegment(group[0].base)
	out.sealed = true
	out.createdMs = group[0].createdMs
	out.writtenMs = group[len(group)-1].writtenMs
	changed, err := c.copyKept(ctx, group, out, l.compactionWriter(io.NewOffsetWriter(f, 0)))
	if err != nil || !changed {
		return err
	}
	if err := f.Sync(); err != nil {
		return err
	}
	return c.step(group, func(at int) error { return l.swap(at, len(group), cleanedName, out, c.droppedMarkers) })
}

func (c *compaction) copyKept(ctx context.Context, group []view, out *segment, to io.Writer) (changed bool, err error) {
	w := bufio.NewWriterSize(to, bulkWindow)
	end := group[len(group)-1].tip.end
	for _, v := range group {
		err := c.walk(&v, func(sc *scanner, b batch.Batch, _ point) (_ bool, err error) {
			if b, err = sc.whole(b); err != nil {
				return false, err
			}
			if c.superseded != nil {
				if c.dropped, err = c.superseded.appendBelow(c.dropped[:0], b.EndOffset()); err != nil {
					return false, err
				}
			}
			// The last batch stays, if only as a header, so that segments still tile.
			kept, same, err := c.clean(b, b.EndOffset() == end)
			if err != nil {
				return false, sc.badRecords(err)
			}
			changed = changed || !same
			if kept != nil {
				out.extend(kept)
				_, err = w.Write(kept)
			}
			return true, errors.Join(err, ctx.Err())
		})
		if err != nil {
			return false, err
		}
	}
	return changed || len(group) > 1, w.Flush()
}

// swap puts out, whose synced bytes are in the file named tmp, in the place of count segments. The rename decides
// it: recovery takes the segments that the new one covers for leftovers. It forgets the aborted transactions whose
// markers are at the dropped offsets, and empties that set. The caller holds maintaining.
func (l *Log) swap(at, count int, tmp string, out *segment, droppedMarkers map[int64]bool) error {
	fs := l.dir.fs
	l.mu.Lock()
	old := l.segments[at : at+count]
	l.mu.Unlock()
	// While it is in use, readers of the old first segment cannot open the new one by its name.
	if _, err := old[0].file.acquire(readWrite); err != nil {
		return err
	}
	defer old[0].file.release()
	if err := l.dropSummary(old[0]); err != nil {
		return err
	}
	err := fs.SyncDir(l.path(""))
	if err == nil {
		err = fs.Rename(l.path(tmp), out.file.path)
	}
	if err != nil {
		return l.fail(err)
	}
	l.mu.Lock()
	l.setSegments(slices.Concat(l.segments[:at], []*segment{out}, l.segments[at+count:]))
	if len(droppedMarkers) > 0 {
		// A consumer that is told of an abort, but never meets its marker, skips the producer's later records too.
		l.aborted = slices.DeleteFunc(slices.Clone(l.aborted), func(a abortedTxn) bool { return droppedMarkers[a.LastOffset] })
		clear(droppedMarkers)
	}
	sum := l.summaryOf(out)
	summable := l.maySummarize(out) && out.sealed
	l.mu.Unlock()
	old[0].file.retire(true)
	if err = fs.SyncDir(l.path("")); err != nil {
		retire(old[1:], true)
	} else {
		err = l.removeSegments(old[1:])
	}
	if err != nil || !summable {
		return l.fail(err)
	}
	if err := sum.write(fs); err != nil {
		return l.dir.noteFull(err) // Upkeep tries again.
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	out.summarized = sum.summarized
	out.salt = sum.salt
	return nil
}
