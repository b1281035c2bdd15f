package storage

import (
	"errors"
	"math/rand/v2"

	"github.com/kmirror/kmirror/storage/vfs"
)

// A summary file spares Open from reading a segment, or a prefix of it. It is
// never synced: a section that is torn or stale fails its CRC, and is rebuilt.
const (
	outlineSection   = iota // Read by Open.
	producersSection        // Read for the last segment and by truncation. Empty after compaction.
	indexSection            // Read when someone looks into the segment.
)

// A summary is a copy of a segment, and the history that its batches made.
type summary struct {
	segment
	epochs  epochs
	aborted []abortedTxn
}

func (e *encoder) point(p point) { e.ints(p.pos, p.end, p.maxTimestamp) }

func (d *decoder) point() point { return point{d.int(), d.int(), d.int()} }

// write saves the summary under a new salt. The bytes it describes must be synced.
func (s *summary) write(fs vfs.FS) error {
	s.salt, s.summarized = rand.Uint32(), s.tip.pos
	var outline, index encoder
	outline.ints(int64(s.salt), s.createdMs, s.writtenMs, s.firstTimestamp)
	outline.point(s.tip)
	outline.point(s.last)
	s.epochs.encode(&outline)
	outline.ints(int64(len(s.aborted)))
	for _, a := range s.aborted {
		outline.ints(a.ProducerID, a.FirstOffset, a.LastOffset, a.stable)
	}
	index.ints(int64(len(s.index)))
	var prev point
	for _, p := range s.index {
		index.ints(p.pos-prev.pos, p.end-prev.end, p.maxTimestamp-prev.maxTimestamp)
		prev = p
	}
	data := appendSection(nil, outline, uint32(s.base))
	data = appendSection(data, s.producers, s.salt)
	return vfs.WriteFile(fs, s.summaryPath(), appendSection(data, index, s.salt))
}

// readSummary returns the outline of the segment that blank stands for.
func readSummary(fs vfs.FS, blank *segment) (*summary, error) {
	body, err := loadSection(fs, blank.summaryPath(), outlineSection, uint32(blank.base))
	if err != nil {
		return nil, err
	}
	s, d := &summary{segment: *blank}, decoder{rest: body}
	s.salt = uint32(d.int())
	d.ints(&s.createdMs, &s.writtenMs, &s.firstTimestamp)
	s.tip, s.last = d.point(), d.point()
	s.epochs = decodeEpochs(&d)
	for range d.count() {
		s.aborted = append(s.aborted, abortedTxn{AbortedTxn{d.int(), d.int(), d.int()}, d.int()})
	}
	s.summarized, s.unloaded = s.tip.pos, s.tip.pos > indexInterval
	return s, d.finish()
}

// loadIndex fills the index from the summary or, failing that, from the segment.
func (s *segment) loadIndex(fs vfs.FS) error {
	body, err := loadSection(fs, s.summaryPath(), indexSection, s.salt)
	if err != nil && !isUnsound(err) {
		return err
	}
	d := decoder{rest: body}
	index := make([]point, d.count())
	var prev point
	for i := range index {
		prev = point{prev.pos + d.int(), prev.end + d.int(), prev.maxTimestamp + d.int()}
		index[i] = prev
	}
	if errors.Join(err, d.finish()) != nil {
		fresh := newSegment(s.file, s.base)
		if err := fresh.replay(s.tip.pos, new(history), false); err != nil {
			return err
		}
		index = fresh.index
	}
	s.index, s.unloaded = index, false
	return nil
}

// savedProducers returns the producers as of the segment's tip, if they were kept.
func (s *segment) savedProducers(fs vfs.FS) (_ producers, kept bool, err error) {
	body := s.producers
	if body == nil && s.summarized == s.tip.pos {
		body, err = loadSection(fs, s.summaryPath(), producersSection, s.salt)
		if err != nil && !isUnsound(err) {
			return producers{}, false, err
		}
	}
	p, err := decodeProducers(body)
	return p, len(body) > 0 && err == nil, nil
}
