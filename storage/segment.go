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
	end          int64  // The end offset of the batch before, or the segment's base.
	maxTimestamp int64  // -1 if no record has one.
	sum          uint64 // Of headerSum over the batches. It means nothing in a segment that is unsummed.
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

	// shrunk is set when an append finds the file too short, until the bytes that it lacked have become holes.
	shrunk bool
	// appended is set from an append until Upkeep checks the names of the log's files.
	appended bool

	index    []point // Only appended to. The point at byte 0 is implied.
	unloaded bool    // The index is in the summary only.
	used     bool    // The index was used since the last sweep.

	holes []hole // By position, and never changed in place. The index, if loaded, has both ends of each.
	// unsummed is set if the points come from a summary that has no sums, such as one of format 1. Such a segment is sealed.
	unsummed bool
	// replacement is the tip of the file that Mend is about to put in this one's place.
	replacement *point

	summarized int64  // How many bytes the summary file describes.
	salt       uint32 // Of the summary's later sections.
	producers  []byte // Their state at tip, from sealing until it is in the summary.
}

func newSegment(file *handle, base int64) *segment {
	s := &segment{file: file, base: base}
	s.tip = s.origin()
	s.last = s.origin()
	return s
}

// origin is the point at byte 0.
func (s *segment) origin() point { return point{end: s.base, maxTimestamp: -1} }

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
	p.sum += headerSum(b)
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
	}
	found := s.origin()
	if !beyond(s.last) {
		found = s.last
	}
	i := sort.Search(len(s.index), func(i int) bool { return beyond(s.index[i]) })
	if i > 0 && s.index[i-1].pos > found.pos {
		found = s.index[i-1]
	}
	return found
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

// holding returns the index of the first segment that ends above offset.
func holding(segments []*segment, offset int64) int {
	return sort.Search(len(segments), func(i int) bool { return segments[i].tip.end > offset })
}
