package storage

import (
	"errors"
	"fmt"
	"hash/crc32"
	"math/bits"
	"os"
	"slices"
	"sort"

	"github.com/kmirror/kmirror/protocol/batch"
)

// A batch's CRC leaves out its base offset, length, leader epoch and magic. So each point carries a sum over the
// headers before it, and whoever reads headers goes on to the next known point before believing them. The known
// points are the index, the two ends of each hole, and the points around the last batch.

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)

	errHeaderChanged = errors.New("a batch header is not the one that was written")
)

// headerSum is a header's share of a point's sum. Its upper half follows from the lower, so that the difference
// between a sum and what it should be tells which header has changed.
func headerSum(b batch.Batch) uint64 { return widen(crc32.Checksum(b[:batch.HeaderSize], castagnoli)) }

func widen(crc uint32) uint64 {
	mixed := (uint64(crc) + 1) * 0x9e3779b97f4a7c15
	mixed = (mixed ^ mixed>>29) * 0xbf58476d1ce4e5b9
	return mixed>>32<<32 | uint64(crc)
}

// A view is a copy of a segment whose file is held, with what its log knew at that moment.
type view struct {
	segment
	original *segment
	start    int64
	epochs   epochs
}

// viewOf holds s. The caller holds mu, and must unhold the file.
func (l *Log) viewOf(s *segment) view {
	s.file.hold()
	s.used = true
	return view{*s, s, l.start, l.epochs}
}

// viewing runs look with a view of s that has its index.
func (l *Log) viewing(s *segment, look func(*view) error) error {
	l.mu.Lock()
	v := l.viewOf(s)
	l.mu.Unlock()
	defer v.file.unhold()
	if err := l.withIndex(&v); err != nil {
		return err
	}
	return look(&v)
}

// withIndex makes sure that the view has its index, from the summary or else from the segment.
func (l *Log) withIndex(v *view) error {
	if !v.unloaded {
		return nil
	}
	index, err := v.readIndex(l.dir.fs)
	if isUnsound(err) {
		index, err = v.buildIndex()
	}
	if err != nil {
		return err
	}
	v.index = withHoles(index, v.holes)
	v.unloaded = false
	l.mu.Lock()
	defer l.mu.Unlock()
	if s := v.original; s.unloaded {
		s.index = withHoles(index, s.holes)
		s.unloaded = false
	}
	return nil
}

func (v *view) buildIndex() ([]point, error) {
	v.index = withHoles(nil, v.holes)
	out := newSegment(v.file, v.base)
	err := v.copyInto(out, v.origin(), v.tip)
	return out.index, err
}

// copyInto extends out with the batches and holes between two points.
func (v *view) copyInto(out *segment, from, to point) error {
	return v.walk(from, to, lookupWindow, visitor{
		batch: func(_ *scanner, b batch.Batch, _ point) (bool, error) {
			out.extend(b)
			return true, nil
		},
		hole: func(h hole) (bool, error) {
			out.skip(h)
			return true, nil
		},
	})
}

// ceil returns the first known point that is beyond, or the tip.
func (s *segment) ceil(beyond func(point) bool) point {
	found := s.tip
	if beyond(s.last) {
		found = s.last
	}
	i := sort.Search(len(s.index), func(i int) bool { return beyond(s.index[i]) })
	if i < len(s.index) && s.index[i].pos < found.pos {
		found = s.index[i]
	}
	return found
}

func (s *segment) knownAfter(pos int64) point {
	return s.ceil(func(p point) bool { return p.pos > pos })
}

// A visitor is shown what a segment holds, until it returns false or an error.
type visitor struct {
	// batch gets a header, and the point before it.
	batch func(sc *scanner, header batch.Batch, at point) (more bool, err error)
	// If hole is nil, a hole ends the walk with its error, unless it is below the log's start.
	hole func(hole) (more bool, err error)
}

// A corruptionError says that a walk found bad bytes somewhere between two known points. Log.locateDamage finds out
// which batches they are in.
type corruptionError struct {
	view     view
	from, to point
	cause    error
}

func (s *corruptionError) Error() string { return s.cause.Error() }

// walk visits what lies between two points. The first must be known, and the second known or confirmed by an earlier
// walk. What the visitor has learned from headers is true only if walk does not return a corruptionError.
func (v *view) walk(from, to point, window int, visit visitor) error {
	for more := true; more && from.pos < to.pos; {
		var err error
		i := sort.Search(len(v.holes), func(i int) bool { return v.holes[i].to.pos > from.pos })
		stop := to
		if i < len(v.holes) && v.holes[i].from.pos < to.pos {
			stop = v.holes[i].from
		}
		if stop.pos > from.pos {
			more, err = v.walkSound(from, stop, window, visit)
			from = stop
		} else {
			more, err = v.visitHole(v.holes[i], visit)
			from = v.holes[i].to
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (v *view) visitHole(h hole, visit visitor) (more bool, err error) {
	switch {
	case visit.hole != nil:
		return visit.hole(h)
	case h.to.end <= v.start:
		return true, nil
	}
	return false, h.err()
}

// walkSound is walk for a stretch without holes.
func (v *view) walkSound(from, to point, window int, visit visitor) (more bool, err error) {
	next := func(p point) point {
		if known := v.knownAfter(p.pos); known.pos < to.pos {
			return known
		}
		return to
	}
	confirmed := from
	at := from
	due := next(from)
	more = true
	err = v.file.scan(from.pos, to.pos, window, func(sc *scanner, b batch.Batch) (_ bool, err error) {
		if v.unsummed {
			if err := v.checkWithoutSum(sc, b, at); err != nil {
				return false, err
			}
		}
		after := at.after(b)
		if more {
			if more, err = visit.batch(sc, b, at); err != nil {
				return false, err
			}
		}
		at = after
		if at.pos < due.pos {
			return true, nil
		}
		if at.pos != due.pos || at.end != due.end || !v.unsummed && at.sum != due.sum {
			return false, sc.damaged(errHeaderChanged)
		}
		at = due
		confirmed = due
		due = next(due)
		return more, nil
	})
	if isDamage(err) {
		return false, &corruptionError{*v, confirmed, due, err}
	}
	return more, err
}

// isDamage reports whether the error of a scan speaks of the segment itself.
func isDamage(err error) bool {
	_, bad := errors.AsType[*damageError](err)
	return bad || errors.Is(err, os.ErrNotExist)
}

// checkWithoutSum does what it can for a header that no sum covers. It misses a base offset that moved within a gap.
func (v *view) checkWithoutSum(sc *scanner, b batch.Batch, at point) error {
	flipped := b.EndOffset() > v.start && bits.OnesCount32(uint32(b.LeaderEpoch()^v.epochs.of(b))) == 1
	if flipped || checkOffsets(b, at.end, at.pos == 0) != nil {
		return sc.damaged(errHeaderChanged)
	}
	return sc.check(b)
}

// verify checks every byte between two points, leaving out the known holes.
func (v *view) verify(from, to point, progress func(bytes int) error) error {
	return v.walk(from, to, bulkWindow, visitor{
		batch: func(sc *scanner, b batch.Batch, _ point) (bool, error) {
			if err := sc.check(b); err != nil || progress == nil {
				return true, err
			}
			return true, progress(b.Size())
		},
		hole: func(hole) (bool, error) { return true, nil },
	})
}

// checked runs a function that walks segments, and again whenever that has found a new hole. So the function must
// take new views each time, and change nothing before its last walk.
func (l *Log) checked(do func() error) error {
	for found, falseAlarms := 0, 0; ; {
		err := do()
		s, ok := errors.AsType[*corruptionError](err)
		if !ok {
			return err
		}
		isNew, err := l.locateDamage(s)
		if err == nil && isNew && found > 0 {
			// Where there are two there may be many, and each would cost a run.
			err = l.checkSegment(s.view.original, s.to.end, s.view.tip.end, nil)
		}
		switch {
		case err != nil:
			return err
		case isNew:
			found++
		case falseAlarms == maxReadAttempts:
			return fmt.Errorf("reads of %s give different results: %s", s.view.file.path, s.Error())
		default:
			falseAlarms++
		}
	}
}

// checkSegment finds the holes of s that hold offsets in [from, to).
func (l *Log) checkSegment(s *segment, from, to int64, progress func(bytes int) error) error {
	for from < to {
		err := l.viewing(s, func(v *view) error {
			first := v.floor(func(p point) bool { return p.end > from })
			return v.verify(first, v.ceil(func(p point) bool { return p.end >= to }), progress)
		})
		corrupt, ok := errors.AsType[*corruptionError](err)
		if !ok {
			return err
		}
		isNew, err := l.locateDamage(corrupt)
		if err != nil {
			return err
		}
		if !isNew || !corrupt.view.unloaded { // Or it was only building the index, and has checked nothing yet.
			from = max(from+1, corrupt.to.end)
		}
	}
	return nil
}

// withHoles returns an index that has the two ends of each hole. It does not change the one given.
func withHoles(index []point, holes []hole) []point {
	for _, h := range holes {
		for _, p := range []point{h.from, h.to} {
			i := sort.Search(len(index), func(i int) bool { return index[i].pos >= p.pos })
			if p.pos > 0 && (i == len(index) || index[i].pos != p.pos) {
				index = slices.Insert(slices.Clip(index), i, p)
			}
		}
	}
	return index
}
