package storage

import (
	"errors"
	"os"
	"slices"
	"time"

	"github.com/kmirror/kmirror/protocol/batch"
)

// So many zeroes in a row, among bad bytes or at their end, show that a write never arrived.
const (
	unwrittenWithin = 64
	unwrittenAtEnd  = 8
)

// sectorBytes divides every unit in which a disk loses writes.
const sectorBytes = 128

var errMissing = errors.New("the file is missing, or ends too early")

// A tailReader extends a segment, during recovery, over the bytes that no summary covers. It decides which bad bytes
// are holes, and which are the end of the log.
type tailReader struct {
	*recovery
	segment *segment
	size    int64   // Of the file; 0 if it is missing.
	later   []int64 // The names of the later segments.
	anchor  *point  // What the checkpoint says of the file, or nil.

	lastHadGap bool  // The last batch read began above the end of the one before.
	beforeLast point // What the segment's last was before that batch.
}

// dropLast takes the last batch read out of the segment again.
func (t *tailReader) dropLast() {
	s := t.segment
	s.tip = s.last
	s.last = t.beforeLast
	s.index = slices.DeleteFunc(s.index, func(p point) bool { return p.pos >= s.tip.pos })
	t.endsInGap = false
}

func (t *tailReader) read() error {
	s := t.segment
	if t.anchor != nil && t.anchor.pos <= t.size {
		if err := t.readToAnchor(); err != nil || t.torn != nil {
			return err
		}
	}
	for {
		bad, err := t.readSound(t.size)
		if err != nil {
			return err
		}
		if bad == nil && (t.size == 0 && s.tip.pos == 0 || t.anchor != nil && t.anchor.pos > t.size) {
			bad = &damageError{s.file.path, s.tip.pos, errMissing}
		}
		if t.endsInFalseGap() && (bad == nil || !errors.Is(bad, ErrOverlap)) {
			t.dropLast()
			t.torn = &damageError{s.file.path, s.tip.pos, errUnannouncedGap}
			return nil
		}
		if bad == nil {
			return nil
		}
		if more, err := t.passDamage(bad); err != nil || !more {
			return err
		}
	}
}

// readSound extends the segment over batches that pass their CRC and follow each other, and says why it stopped early.
func (t *tailReader) readSound(size int64) (*damageError, error) {
	s := t.segment
	err := s.file.scan(s.tip.pos, size, bulkWindow, func(sc *scanner, b batch.Batch) (bool, error) {
		if err := sc.check(b); err != nil {
			return false, err
		}
		if err := checkOffsets(b, s.tip.end, s.tip.pos == 0); err != nil {
			return false, sc.damaged(err)
		}
		t.lastHadGap = b.BaseOffset() > s.tip.end
		t.endsInGap = t.lastHadGap
		t.beforeLast = s.last
		s.extend(b)
		return true, nil
	})
	// What cannot be read may well be sound, and is never cut.
	if bad, ok := errors.AsType[*damageError](err); ok && !errors.Is(err, errUnreadable) {
		return bad, nil
	}
	return nil, err
}

// readToAnchor extends the segment up to the anchor, with the holes that its sum proves. If it proves nothing, the
// segment stays as it is.
func (t *tailReader) readToAnchor() error {
	s := t.segment
	before := *t.segment
	bad, err := t.readSound(t.anchor.pos)
	t.lastHadGap = false
	if err != nil || s.tip == *t.anchor {
		return err
	}
	*s = before
	holes, err := s.file.pinpoint(s.tip, *t.anchor)
	if err != nil || len(holes) == 0 && bad != nil {
		return err
	}
	if len(holes) == 0 {
		holes = []hole{s.file.newHole(s.tip, *t.anchor, errHeaderChanged)}
	}
	proven := view{segment: segment{file: s.file, base: s.base, tip: *t.anchor, last: s.tip}}
	for _, h := range holes {
		if lost, err := t.isLostTail(h.from, h.from.pos, false); err != nil {
			return err
		} else if lost {
			t.torn = &damageError{s.file.path, h.from.pos, h.cause}
			proven.tip = h.from
			break
		}
		proven.addHole(h)
	}
	err = proven.copyInto(s, s.tip, proven.tip)
	if changed, ok := errors.AsType[*corruptionError](err); ok {
		return changed.cause
	}
	return err
}

// isLostTail reports whether the log ends at a point where bad bytes follow, in the batch at badPos. With short, the file
// is known to lack bytes.
func (t *tailReader) isLostTail(at point, badPos int64, short bool) (bool, error) {
	if err := t.readLaterSummaries(); err != nil || at.end < t.synced {
		return false, err
	}
	if at.pos >= t.size {
		return true, nil
	}
	next, found, err := t.segment.file.nextSound(at.pos, t.size, at.end, t.anchor)
	switch {
	case err != nil:
		return false, err
	case at.end >= t.highWatermark && found:
		return t.segment.file.hasUnwrittenSector(badPos, next.pos, t.size)
	case at.end >= t.highWatermark || found:
		return !found, nil
	}
	longest, atEnd, err := t.segment.file.zeroRuns(at.pos, t.size)
	return short || longest >= unwrittenWithin || atEnd >= unwrittenAtEnd, err
}

// passDamage deals with bad bytes at the segment's tip that no sum explains, and reports whether batches follow them.
func (t *tailReader) passDamage(bad *damageError) (more bool, err error) {
	s := t.segment
	if t.lastHadGap && errors.Is(bad, ErrOverlap) {
		s.tip = s.last // Either of the two batches may be the one that has moved.
		t.endsInGap = false
	}
	t.lastHadGap = false
	next, hasNext := t.nextBase()
	if hasNext && next == s.tip.end {
		t.surplus = append(t.surplus, cut{s.base, s.tip.pos}) // No offset is missing.
		return false, nil
	}
	short := errors.Is(bad, batch.ErrPartial) || t.anchor != nil && t.anchor.pos > t.size
	if lost, err := t.isLostTail(s.tip, bad.pos, short); err != nil || lost {
		t.torn = bad
		return false, err
	}
	h := s.file.newHole(s.tip, s.tip, bad)
	h.guessed = true
	var sound point
	if bad.pos < t.size {
		if sound, more, err = s.file.nextSound(bad.pos, t.size, s.tip.end, t.anchor); err != nil {
			return false, err
		}
	}
	if !hasNext {
		next = max(t.synced, t.highWatermark)
	}
	switch a := t.anchor; {
	case more:
		h.to.pos = sound.pos
		h.to.end = sound.end
	case a != nil && a.pos >= t.size && a.end > s.tip.end && a.end <= next && !s.hasGuess():
		h.to = *a
		h.guessed = false
	default:
		h.to.pos = max(t.size, s.tip.pos+1)
		h.to.end = next
		h.unsized = true
	}
	s.skip(h)
	return more, nil
}

// nextBase returns the name of the segment that should follow this one.
func (t *tailReader) nextBase() (base int64, ok bool) {
	i, _ := slices.BinarySearch(t.later, t.segment.tip.end)
	if i == len(t.later) {
		return 0, false
	}
	return t.later[i], true
}

// hasUnwrittenSector reports whether a stretch that begins with a batch reaches into a sector that a power cut may have
// lost. Appends only extend a file, so such a sector is all zeroes from its start, or from the start of that batch.
func (h *handle) hasUnwrittenSector(from, to, size int64) (found bool, err error) {
	err = h.withScanner(from, size, bulkWindow, func(sc *scanner) error {
		for sc.pos < to && !found {
			end := min(size, (sc.pos/sectorBytes+1)*sectorBytes)
			data, err := sc.read(int(end - sc.pos))
			if err != nil {
				return err
			}
			found = allZero(data)
			sc.pos = end
		}
		return nil
	})
	return found, err
}

// zeroRuns measures the longest run of zeroes in a stretch of the file, and the one that ends it.
func (h *handle) zeroRuns(from, to int64) (longest, atEnd int64, err error) {
	err = h.withScanner(from, to, bulkWindow, func(sc *scanner) error {
		for sc.pos < to {
			data, err := sc.read(int(min(bulkWindow, to-sc.pos)))
			if err != nil {
				return err
			}
			for _, b := range data {
				atEnd++
				if b != 0 {
					atEnd = 0
				}
				longest = max(longest, atEnd)
			}
			sc.pos += int64(len(data))
		}
		return nil
	})
	return longest, atEnd, err
}

// planRepairs leaves it to Log.reconcile to save and cut the bytes that are not part of the log.
func (r *recovery) planRepairs() error {
	cuts := r.surplus
	if n := len(r.segments); r.torn != nil && n > 0 {
		cuts = append(cuts, cut{r.segments[n-1].base, r.segments[n-1].tip.pos})
	}
	// A file that seems to be a leftover may be the one that is missing, under a damaged name.
	lacksFile := slices.ContainsFunc(r.segments, func(s *segment) bool {
		_, isFile := slices.BinarySearch(r.listing.bases, s.base)
		return !isFile
	})
	if len(cuts) == 0 && r.torn == nil && !lacksFile {
		return nil
	}
	for _, name := range r.leftovers(r.listing) {
		if base, suffix, _ := parseSegmentName(name); suffix == logSuffix && (base >= r.end || lacksFile || r.listing.salvage) {
			cuts = append(cuts, cut{base: base})
		}
	}
	var discards []discard
	for _, c := range cuts {
		d, err := r.discardAfter(c)
		if err != nil {
			return err
		}
		if d.size > 0 {
			discards = append(discards, d)
		}
	}
	l := r.Log
	torn := r.torn
	end := r.end
	var saved string
	r.owed = func() (err error) {
		if saved == "" {
			if saved, err = l.saveDiscards(discards, time.Now()); err != nil {
				return err
			}
		}
		if torn != nil {
			l.dir.logger.Warn("cutting a tail that was being written when the broker stopped",
				"partition", l.id.String(), "end", end, "saved", saved, "cause", torn.Error())
		}
		return l.shortenFiles(cuts)
	}
	return nil
}

// discardAfter describes what a file has beyond a cut. Its size is 0 if that is nothing, or only zeroes.
func (r *recovery) discardAfter(c cut) (discard, error) {
	file := r.newSegment(c.base).file
	defer file.retire(false)
	d := discard{path: file.path, pos: c.size, wholeFile: c.size == 0}
	size, err := fileSize(r.dir.fs, d.path)
	if errors.Is(err, os.ErrNotExist) {
		return d, nil
	}
	if err != nil {
		return d, err
	}
	zeroes, _, err := file.zeroRuns(c.size, size)
	if zeroes < size-c.size {
		d.size = size - c.size
	}
	return d, err
}

// shortenFiles durably takes the bytes beyond each cut off a file that stays. Files that go are left to removeLeftovers.
func (l *Log) shortenFiles(cuts []cut) error {
	for _, c := range cuts {
		path := l.path(segmentName(c.base, logSuffix))
		if size, err := fileSize(l.dir.fs, path); c.size == 0 || errors.Is(err, os.ErrNotExist) || err == nil && size <= c.size {
			continue
		}
		if err := shorten(l.dir.fs, path, c.size); err != nil {
			return err
		}
	}
	return nil
}
