package storage

import (
	"errors"
	"math"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// maxReadAttempts bounds how often a read starts over because truncation or
// compaction changed the files under it.
const maxReadAttempts = 8

// retrying runs read again if it failed while the segments were being changed.
func (l *Log) retrying(read func() error) error {
	for attempt := 1; ; attempt++ {
		l.mu.Lock()
		before := l.reshapes
		l.mu.Unlock()
		err := l.checked(read)
		if l.isReadableAgain(err) {
			err = l.checked(read)
		}
		if err == nil {
			return nil
		}
		l.mu.Lock()
		changed := l.reshapes != before
		closed := l.closed
		l.mu.Unlock()
		if closed {
			return l.closedError()
		}
		if !changed || attempt == maxReadAttempts {
			return l.storageError(err)
		}
	}
}

// isReadableAgain reports whether err is that of a hole that the disk could not read, and now can.
func (l *Log) isReadableAgain(err error) bool {
	met, ok := errors.AsType[holeError](err)
	if !ok || !met.unreadable() {
		return false
	}
	l.mu.Lock()
	holes := l.holesIn(met.from.end, met.to.end)
	l.mu.Unlock()
	if len(holes) == 0 {
		return true
	}
	sound, _ := l.recheck(holes[0]) // The caller has an error already.
	return sound
}

// Read returns whole batches of one segment, from the one that holds offset or,
// after a gap, the next. It takes only batches that end at or below limit, and at
// most maxBytes of them, or with atLeastOne the first whatever its size. The
// caller must release the Slice.
//
// It checks every byte of them, and stops before damage. At damage the error wraps ErrDamaged.
func (l *Log) Read(offset, limit int64, maxBytes int, atLeastOne bool) (Slice, error) {
	defer l.reportDamage()
	return l.read(offset, limit, maxBytes, atLeastOne)
}

func (l *Log) read(offset, limit int64, maxBytes int, atLeastOne bool) (Slice, error) {
	out := Slice{end: offset}
	var refusal error
	err := l.retrying(func() (err error) {
		var v view
		l.mu.Lock()
		switch {
		case l.closed:
			refusal = l.closedError()
		case offset < l.start || offset > l.end:
			refusal = protocol.Errorf(kerr.OffsetOutOfRange, "offset %d is outside %s, which runs from %d to %d", offset, l.id, l.start, l.end)
		case offset < min(limit, l.end) && (maxBytes > 0 || atLeastOne):
			v = l.viewOf(l.segments[holding(l.segments, offset)])
		}
		l.mu.Unlock()
		if v.file == nil {
			return nil
		}
		defer v.file.unhold()
		if err = l.withIndex(&v); err == nil {
			out, err = v.slice(offset, limit, int64(maxBytes), atLeastOne)
		}
		return err
	})
	if err == nil {
		err = refusal
	}
	return out, err
}

func (v *view) slice(offset, limit, maxBytes int64, atLeastOne bool) (Slice, error) {
	first := v.floor(func(p point) bool { return p.end > offset })
	latestPos := v.knownAfter(first.pos).pos // Of the first batch.
	last := v.ceil(func(p point) bool { return p.pos >= latestPos && (p.end >= limit || p.pos-latestPos >= maxBytes) })
	out := Slice{end: offset}
	err := v.walk(first, last, bulkWindow, visitor{
		batch: func(sc *scanner, b batch.Batch, at point) (bool, error) {
			switch {
			case b.EndOffset() <= offset:
				return true, nil
			case b.EndOffset() > limit || int64(out.size+b.Size()) > maxBytes && (out.size > 0 || !atLeastOne):
				return false, nil
			case out.size == 0:
				out.pos = at.pos
			}
			out.size += b.Size()
			out.end = b.EndOffset()
			out.sum += headerSum(b)
			return true, sc.check(b)
		},
		hole: func(h hole) (bool, error) {
			if out.size > 0 {
				return false, nil
			}
			if h.to.end <= offset {
				return true, nil
			}
			return false, h.err()
		},
	})
	if err != nil || out.size == 0 {
		return Slice{end: offset}, err
	}
	v.file.hold()
	out.file = v.file
	return out, nil
}

// Found is a record that was looked up by time, and its batch's leader epoch.
type Found struct {
	Offset, Timestamp int64
	Epoch             int32
}

// search calls look with the log's start and views of the segments below limit
// that hold a timestamp of at least ms.
func (l *Log) search(ms, limit int64, look func(start int64, views []view) error) error {
	defer l.reportDamage()
	return l.retrying(func() error {
		l.mu.Lock()
		var views []view
		start := l.start
		closed := l.closed
		for _, s := range l.segments {
			if !closed && s.base < limit && s.tip.maxTimestamp >= ms {
				views = append(views, l.viewOf(s))
			}
		}
		l.mu.Unlock()
		if closed {
			return ErrClosed
		}
		defer func() {
			for _, v := range views {
				v.file.unhold()
			}
		}()
		return look(start, views)
	})
}

// OffsetForTime returns the first record in [Start, limit) whose timestamp is at least ms.
func (l *Log) OffsetForTime(ms, limit int64) (found Found, ok bool, err error) {
	err = l.search(ms, limit, func(start int64, views []view) (err error) {
		if found, ok, err = l.firstSince(views, ms, start, limit); err != nil {
			return err
		}
		if ok {
			return l.timesKnown(found.Offset)
		}
		return l.timesKnown(limit)
	})
	if err != nil {
		return Found{}, false, err
	}
	return found, ok, nil
}

// timesKnown returns the error of a hole below limit whose timestamps the index does not account for.
func (l *Log) timesKnown(limit int64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, h := range l.holesIn(0, limit) {
		if h.guessed {
			return h.err()
		}
	}
	return nil
}

// unlessOlder returns a visitor of holes that fails at one which may have a timestamp of at least ms in [start, limit).
func unlessOlder(ms, start, limit int64) func(hole) (bool, error) {
	return func(h hole) (bool, error) {
		if h.to.end <= start || h.from.end >= limit || h.header != nil && h.header.MaxTimestamp() < ms {
			return h.from.end < limit, nil
		}
		return false, h.err()
	}
}

func (l *Log) firstSince(views []view, ms, start, limit int64) (found Found, ok bool, err error) {
	for i := 0; i < len(views) && !ok && err == nil; i++ {
		v := &views[i]
		if v.tip.maxTimestamp < ms {
			continue
		}
		if err := l.withIndex(v); err != nil {
			return Found{}, false, err
		}
		from := v.floor(func(p point) bool { return p.end > start && p.maxTimestamp >= ms })
		look := func(sc *scanner, b batch.Batch, _ point) (_ bool, err error) {
			if b.BaseOffset() >= limit || b.EndOffset() <= start || b.MaxTimestamp() < ms {
				return b.BaseOffset() < limit, nil
			}
			if b, err = sc.whole(b); err != nil {
				return false, err
			}
			err = sc.skim(b, l.dir.memory, func(r batch.Record) bool {
				if r.Offset >= start && r.Offset < limit && r.Timestamp >= ms {
					found = Found{r.Offset, r.Timestamp, b.LeaderEpoch()}
					ok = true
				}
				return !ok
			})
			return !ok, err
		}
		err = v.walk(from, v.tip, lookupWindow, visitor{look, unlessOlder(ms, start, limit)})
	}
	return found, ok, err
}

// MaxTimestamp returns the first record in [Start, limit) that has the largest timestamp.
func (l *Log) MaxTimestamp(limit int64) (found Found, ok bool, err error) {
	err = l.search(0, limit, func(start int64, views []view) (err error) {
		best := int64(-1)
		err = l.timesKnown(limit)
		// Newest first, because that usually makes the others pointless.
		for i := len(views) - 1; i >= 0 && err == nil; i-- {
			if v := &views[i]; v.tip.maxTimestamp > best {
				var ms int64
				ms, err = l.maxTimestampIn(v, start, limit)
				best = max(best, ms)
			}
		}
		if err == nil && best >= 0 {
			found, ok, err = l.firstSince(views, best, start, limit)
		}
		return err
	})
	if err != nil {
		return Found{}, false, err
	}
	return found, ok, nil
}

func (l *Log) maxTimestampIn(v *view, start, limit int64) (int64, error) {
	if err := l.withIndex(v); err != nil {
		return 0, err
	}
	from := v.floor(func(p point) bool { return p.end > limit })
	best := from.maxTimestamp
	if start > 0 && v.base <= start {
		// The index's running maximum may be that of a deleted record.
		from = v.floor(func(p point) bool { return p.end > start })
		best = math.MinInt64
	}
	look := func(sc *scanner, b batch.Batch, _ point) (_ bool, err error) {
		switch {
		case b.BaseOffset() >= limit:
			return false, nil
		case b.EndOffset() <= start || b.Count() == 0:
			return true, nil
		case b.BaseOffset() >= start && b.EndOffset() <= limit:
			best = max(best, b.MaxTimestamp())
			return true, nil
		}
		if b, err = sc.whole(b); err != nil {
			return false, err
		}
		return true, sc.skim(b, l.dir.memory, func(r batch.Record) bool {
			if r.Offset >= start && r.Offset < limit {
				best = max(best, r.Timestamp)
			}
			return true
		})
	}
	err := v.walk(from, v.tip, lookupWindow, visitor{look, unlessOlder(0, start, limit)})
	return best, err
}
