package storage

import (
	"fmt"
	"math"
	"sort"

	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	logSuffix     = ".log"
	summarySuffix = ".summary"

	// indexInterval is the least number of bytes between index entries.
	indexInterval = 8 << 10
)

func segmentName(base int64, suffix string) string { return fmt.Sprintf("%020d%s", base, suffix) }

// A point is a boundary between batches, described by all that lies before it
// in its segment.
type point struct {
	pos          int64
	end          int64 // The end offset of the batch before, or the segment's base.
	maxTimestamp int64 // -1 if no record has one.
}

// A segment is one file of batches. The Log's mu guards its fields; readers work
// on a copy.
type segment struct {
	file *handle
	base int64
	tip  point // After the last batch.
	last point // Before the last batch, where a reader that keeps up begins.

	createdMs, writtenMs int64 // By our clock, or 0 if not yet known.
	firstTimestamp       int64
	sealed               bool // Takes no more appends.

	index    []point // Only appended to. The point at byte 0 is implied.
	unloaded bool    // The index is in the summary only.
	used     bool    // The index was used since the last sweep.

	summarized int64  // How many bytes the summary file describes.
	salt       uint32 // Of the summary's later sections.
	producers  []byte // Their state at tip, from sealing until it is in the summary.
}

func newSegment(file *handle, base int64) *segment {
	origin := point{end: base, maxTimestamp: -1}
	return &segment{file: file, base: base, tip: origin, last: origin}
}

func (s *segment) summaryPath() string {
	return s.file.path[:len(s.file.path)-len(logSuffix)] + summarySuffix
}

// extend accounts for a batch, given its header, at the end of the file.
func (s *segment) extend(b batch.Batch) {
	var indexed int64
	if n := len(s.index); n > 0 {
		indexed = s.index[n-1].pos
	}
	if s.tip.pos == 0 {
		s.firstTimestamp = b.MaxTimestamp()
	} else if s.tip.pos-indexed >= indexInterval {
		s.index = append(s.index, s.tip)
	}
	s.last = s.tip
	s.tip = s.tip.after(b)
}

func (p point) after(b batch.Batch) point {
	p.pos += int64(b.Size())
	p.end = b.EndOffset()
	if b.Count() > 0 {
		p.maxTimestamp = max(p.maxTimestamp, b.MaxTimestamp())
	}
	return p
}

// floor returns the last known point that is not beyond, which must be false
// up to some point and true from there on.
func (s *segment) floor(beyond func(point) bool) point {
	if !beyond(s.tip) {
		return s.tip
	} else if !beyond(s.last) {
		return s.last
	}
	if i := sort.Search(len(s.index), func(i int) bool { return beyond(s.index[i]) }); i > 0 {
		return s.index[i-1]
	}
	return point{end: s.base, maxTimestamp: -1}
}

// seek returns the last point that is not beyond, and the one after it.
func (s *segment) seek(beyond func(point) bool) (at, next point, err error) {
	at, next = s.floor(beyond), s.tip
	if at == s.last {
		return at, next, nil
	}
	err = s.file.scan(at.pos, s.tip.pos, lookupWindow, func(_ *scanner, b batch.Batch) (bool, error) {
		if next = at.after(b); beyond(next) {
			return false, nil
		}
		at = next
		return true, nil
	})
	return at, next, err
}

// seekOffset returns the points around the first batch that ends above offset.
func (s *segment) seekOffset(offset int64) (at, next point, err error) {
	return s.seek(func(p point) bool { return p.end > offset })
}

// maxBaseOffset leaves room for any batch's records.
const maxBaseOffset = math.MaxInt64 - math.MaxUint32

// checkOffsets says why b cannot follow a batch that ends at end. Only the first
// batch of a log may begin below that.
func checkOffsets(b batch.Batch, end int64, first bool) error {
	base := b.BaseOffset()
	switch {
	case base < 0 || base > maxBaseOffset || b.LastOffset() < base:
		return fmt.Errorf("%w: impossible offsets %d to %d", batch.ErrCorrupt, base, b.LastOffset())
	case b.EndOffset() <= end || base < end && !first:
		return fmt.Errorf("%w: offsets %d to %d, where the log ends at %d", ErrOverlap, base, b.LastOffset(), end)
	}
	return nil
}

// replay extends s over its file's batches up to size, and applies them to h.
// Unless verify is set it reads little more than their headers. After an error,
// s and h cover the batches before it.
func (s *segment) replay(size int64, h *history, verify bool) error {
	window := lookupWindow
	if verify {
		window = bulkWindow
	}
	return s.file.scan(s.tip.pos, size, window, func(sc *scanner, b batch.Batch) (_ bool, err error) {
		if verify || b.Control() {
			if b, err = sc.whole(b); err != nil {
				return false, err
			}
		}
		if err := checkOffsets(b, s.tip.end, s.tip.pos == 0); err != nil {
			return false, sc.damaged(err)
		}
		h.apply(b, s.tip.end, b.MaxTimestamp())
		s.extend(b)
		return true, nil
	})
}

// holding returns the index of the first segment that ends above offset.
func holding(segments []*segment, offset int64) int {
	return sort.Search(len(segments), func(i int) bool { return segments[i].tip.end > offset })
}
