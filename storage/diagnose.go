package storage

import (
	"bytes"
	"errors"
	"iter"

	"github.com/kmirror/kmirror/protocol/batch"
)

// readAttempts is how often a read must fail for that to count as damage.
const readAttempts = 3

// diagnose returns the holes between two known points, as narrow as it can prove them.
func (v *view) diagnose(from, to point) ([]hole, error) {
	var corrupt *corruptionError
	for range readAttempts {
		if err := v.verify(from, to, nil); !errors.As(err, &corrupt) {
			return nil, err
		}
	}
	if !v.unsummed {
		holes, err := v.file.pinpoint(from, to)
		if err != nil || len(holes) > 0 {
			return holes, err
		}
	}
	// A batch that passes its CRC, follows without a gap and has the right epoch has no other field to be wrong.
	err := v.file.scan(from.pos, to.pos, bulkWindow, func(sc *scanner, b batch.Batch) (bool, error) {
		after := from.after(b)
		if after.pos == to.pos || after.end >= to.end || b.BaseOffset() != from.end || b.LeaderEpoch() != v.epochs.of(b) {
			return false, nil
		}
		if err := sc.check(b); err != nil {
			return false, err
		}
		from = after
		return true, nil
	})
	if err != nil && !isDamage(err) {
		return nil, err
	}
	return []hole{v.file.newHole(from, to, corrupt.cause)}, nil
}

// A crcScan is one pass over the batches between two points, which goes on after a wrong CRC.
type crcScan struct {
	holes   []hole // One for each batch that failed, or had its header patched.
	reached point  // After the last batch that could be parsed.
}

// proves reports whether the scan ended at to with the expected sum, so that every header it read was right.
func (s crcScan) proves(to point) bool { return s.reached.pos == to.pos && s.reached.sum == to.sum }

func (h *handle) scanCRCs(from, to point, p patch) (s crcScan, err error) {
	s.reached = from
	err = h.scanPatched(from.pos, to.pos, bulkWindow, p, func(sc *scanner, b batch.Batch) (bool, error) {
		after := s.reached.after(b)
		err := sc.check(b)
		if p.header != nil && sc.pos == p.pos {
			err = errHeaderChanged
		} else if err != nil && !errors.Is(err, errWrongCRC) {
			return false, err
		}
		if err != nil {
			found := h.newHole(s.reached, after, err)
			found.header = bytes.Clone(b)
			s.holes = append(s.holes, found)
		}
		s.reached = after
		return true, nil
	})
	if isDamage(err) {
		err = nil // It shows in how far the scan got.
	}
	return s, err
}

// pinpoint returns one hole for each damaged batch between two points, whose sum fields must be valid. It trusts the
// batch boundaries that it finds only if the headers add up to to.sum, either as they are or with one byte corrected.
// If they do not, it returns no holes, and the caller must take a wider range for damaged.
func (h *handle) pinpoint(from, to point) ([]hole, error) {
	first, err := h.scanCRCs(from, to, patch{})
	if err != nil || first.proves(to) {
		return first.holes, err
	}
	var p patch
	if first.reached.pos == to.pos {
		p, err = h.patchBySum(from, to, to.sum-first.reached.sum)
	}
	if err == nil && p.header == nil {
		pos := first.reached.pos
		if len(first.holes) > 0 {
			pos = first.holes[0].from.pos
		}
		p, err = h.patchByCRC(pos, to.pos)
	}
	if isDamage(err) || err == nil && p.header == nil {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	second, err := h.scanCRCs(from, to, p)
	if err != nil || !second.proves(to) {
		return nil, err
	}
	return second.holes, nil
}

// patchBySum looks for a change of one byte in one header that makes up for missing, the expected sum less the actual one.
func (h *handle) patchBySum(from, to point, missing uint64) (p patch, err error) {
	err = h.scan(from.pos, to.pos, bulkWindow, func(sc *scanner, b batch.Batch) (bool, error) {
		want := headerSum(b) + missing
		if widen(uint32(want)) != want {
			return true, nil
		}
		header := bytes.Clone(b)
		for range eachChange(header) {
			if headerSum(header) == want {
				p = patch{sc.pos, header}
				break
			}
		}
		return false, nil
	})
	return p, err
}

// patchByCRC looks for the length or magic with which the batch at pos passes its CRC.
func (h *handle) patchByCRC(pos, size int64) (p patch, err error) {
	if size-pos < batch.HeaderSize {
		return p, nil
	}
	const lengthAt, epochAt, magicAt = 8, 12, 16
	err = h.withScanner(pos, size, lookupWindow, func(sc *scanner) error {
		header, err := sc.read(batch.HeaderSize)
		if err != nil {
			return err
		}
		header = bytes.Clone(header)
		for _, field := range [][]byte{header[magicAt : magicAt+1], header[lengthAt:epochAt]} {
			for range eachChange(field) {
				if n, err := batch.Peek(header); err != nil || int64(n) > size-pos {
					continue
				}
				if err := sc.check(header); err == nil {
					p = patch{pos, header}
					return nil
				} else if !errors.Is(err, errWrongCRC) {
					return err
				}
			}
		}
		return nil
	})
	return p, err
}

// eachChange gives each byte of data every other value in turn, and yields its index. If the loop is left early,
// the change stays.
func eachChange(data []byte) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := range data {
			for range 255 {
				data[i]++
				if !yield(i) {
					return
				}
			}
			data[i]++
		}
	}
}

// nextSound finds the first sound batch after the bad one at pos, with offsets from end on. It returns the point
// before that batch, of which only pos and end are set. Known, if not nil, is a point that the file should have.
func (h *handle) nextSound(pos, size, end int64, known *point) (next point, found bool, err error) {
	err = h.withScanner(pos, size, bulkWindow, func(sc *scanner) error {
		// Its own length is the best guide, since a record's value can look like a batch.
		if header, err := sc.read(int(min(batch.HeaderSize, size-pos))); err != nil {
			return err
		} else if n, err := batch.Peek(header); err == nil {
			if next, found, err = sc.soundAt(pos+int64(n), end, known); found || err != nil {
				return err
			}
		}
		for at := pos + 1; at+batch.HeaderSize <= size && !found && err == nil; at++ {
			next, found, err = sc.soundAt(at, end, known)
		}
		return err
	})
	return next, found, err
}

// soundAt reports whether pos has a batch that passes its CRC, and that the end of the file, zeroes or a likely header
// follows. The damage before it may reach into its base offset. So unless what follows confirms that, the point
// returned is the one after the batch.
func (s *scanner) soundAt(pos, end int64, known *point) (_ point, ok bool, err error) {
	header, err := s.likelyHeader(pos, end)
	if header == nil {
		return point{}, false, err
	}
	if err := s.check(header); errors.Is(err, errWrongCRC) {
		return point{}, false, nil
	} else if err != nil {
		return point{}, false, err
	}
	at := point{pos: pos, end: header.BaseOffset()}
	after := pos + int64(header.Size())
	if known != nil && after == known.pos {
		return at, header.EndOffset() == known.end, nil
	}
	following, err := s.likelyHeader(after, end)
	switch {
	case err != nil:
		return point{}, false, err
	case following != nil && following.BaseOffset() == header.EndOffset():
		return at, true, nil
	case following != nil:
		return point{pos: after, end: following.BaseOffset()}, true, nil
	case at.end == end || known != nil && after < known.pos && header.EndOffset() >= known.end:
		return point{}, false, nil
	case s.size-after < batch.HeaderSize:
		return at, true, nil
	}
	// Nothing can confirm it, but it is not inside a record if it is the last before a torn tail.
	rest, err := s.read(batch.HeaderSize)
	if err != nil {
		return point{}, false, err
	}
	_, unlikely := batch.Peek(rest)
	return at, unlikely == nil || allZero(rest), nil
}

// likelyHeader moves to pos, and returns a copy of the header there if it is of a batch that fits.
func (s *scanner) likelyHeader(pos, end int64) (batch.Batch, error) {
	if s.size-pos < batch.HeaderSize {
		return nil, nil
	}
	s.pos = pos
	header, err := s.read(batch.HeaderSize)
	if err != nil {
		return nil, err
	}
	const magicAt, magic = 16, 2
	if header[magicAt] != magic {
		return nil, nil
	}
	if n, bad := batch.Peek(header); bad == nil && int64(n) <= s.size-pos && checkOffsets(header, end, false) == nil {
		return bytes.Clone(header), nil
	}
	return nil, nil
}

func allZero(data []byte) bool { return bytes.Count(data, []byte{0}) == len(data) }
