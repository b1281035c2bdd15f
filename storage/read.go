package storage

import (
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
		err := read()
		if err == nil {
			return nil
		}
		l.mu.Lock()
		changed, closed := l.reshapes != before, l.closed
		l.mu.Unlock()
		if closed {
			return l.closedError()
		} else if !changed || attempt == maxReadAttempts {
			return l.storageError(err)
		}
	}
}

// A view is a copy of a segment whose file is held.
type view struct {
	segment
	original *segment
}

// view holds s. The caller holds mu, and must unhold the file.
func (s *segment) view() view {
	s.file.hold()
	s.used = true
	return view{*s, s}
}

// withIndex makes sure that the view has its index.
func (l *Log) withIndex(v *view) error {
	if !v.unloaded {
		return nil
	}
	if err := v.loadIndex(l.dir.fs); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	v.original.index, v.original.unloaded = v.index, false
	return nil
}

// Read returns whole batches of one segment, from the one that holds offset or,
// after a gap, the next. It takes only batches that end at or below limit, and at
// most maxBytes of them, or with atLeastOne the first whatever its size. The
// caller must release the Slice.
func (l *Log) Read(offset, limit int64, maxBytes int, atLeastOne bool) (Slice, error) {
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
			v = l.segments[holding(l.segments, offset)].view()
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

func (s *segment) slice(offset, limit, maxBytes int64, atLeastOne bool) (Slice, error) {
	from, to, err := s.seekOffset(offset)
	if err != nil || to.end > limit || to.pos-from.pos > maxBytes && !atLeastOne {
		return Slice{end: offset}, err
	}
	if to.pos-from.pos < maxBytes {
		if to, _, err = s.seek(func(p point) bool { return p.end > limit || p.pos-from.pos > maxBytes }); err != nil {
			return Slice{end: offset}, err
		}
	}
	s.file.hold()
	return Slice{file: s.file, pos: from.pos, size: int(to.pos - from.pos), end: to.end}, nil
}

// Found is a record that was looked up by time, and its batch's leader epoch.
type Found struct {
	Offset, Timestamp int64
	Epoch             int32
}

// search calls look with the log's start and views of the segments below limit
// that hold a timestamp of at least ms.
func (l *Log) search(ms, limit int64, look func(start int64, views []view) error) error {
	return l.retrying(func() error {
		l.mu.Lock()
		var views []view
		start, closed := l.start, l.closed
		for _, s := range l.segments {
			if !closed && s.base < limit && s.tip.maxTimestamp >= ms {
				views = append(views, s.view())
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
		found, ok, err = l.firstSince(views, ms, start, limit)
		return err
	})
	return found, ok, err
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
		err = v.file.scan(from.pos, v.tip.pos, lookupWindow, func(sc *scanner, b batch.Batch) (_ bool, err error) {
			if b.BaseOffset() >= limit || b.EndOffset() <= start || b.MaxTimestamp() < ms {
				return b.BaseOffset() < limit, nil
			}
			if b, err = sc.whole(b); err != nil {
				return false, err
			}
			err = sc.records(b, func(r batch.Record) bool {
				if r.Offset >= start && r.Offset < limit && r.Timestamp >= ms {
					found, ok = Found{r.Offset, r.Timestamp, b.LeaderEpoch()}, true
				}
				return !ok
			})
			return !ok, err
		})
	}
	return found, ok, err
}

// MaxTimestamp returns the first record in [Start, limit) that has the largest timestamp.
func (l *Log) MaxTimestamp(limit int64) (found Found, ok bool, err error) {
	err = l.search(0, limit, func(start int64, views []view) (err error) {
		best := int64(-1)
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
	return found, ok, err
}

func (l *Log) maxTimestampIn(v *view, start, limit int64) (int64, error) {
	if err := l.withIndex(v); err != nil {
		return 0, err
	}
	from := v.floor(func(p point) bool { return p.end > limit })
	best := from.maxTimestamp
	if start > 0 && v.base <= start {
		// The index's running maximum may be that of a deleted record.
		from, best = v.floor(func(p point) bool { return p.end > start }), math.MinInt64
	}
	err := v.file.scan(from.pos, v.tip.pos, lookupWindow, func(sc *scanner, b batch.Batch) (_ bool, err error) {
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
		return true, sc.records(b, func(r batch.Record) bool {
			if r.Offset >= start && r.Offset < limit {
				best = max(best, r.Timestamp)
			}
			return true
		})
	})
	return best, err
}
