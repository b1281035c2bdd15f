package storage

import (
	"encoding/binary"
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
	sumsSection             // The sums of the outline's points. Format 1 ends before it.
	indexSumsSection        // The sums of the index's points.
)

// A summary is a copy of a segment, and the history that its batches made.
type summary struct {
	segment
	epochs  epochs
	aborted []abortedTxn
}

func (e *encoder) point(p point) { e.ints(p.pos, p.end, p.maxTimestamp) }

func (d *decoder) point() point { return point{pos: d.int(), end: d.int(), maxTimestamp: d.int()} }

// write saves the summary under a new salt. The bytes it describes must be synced.
func (s *summary) write(fs vfs.FS) error {
	s.salt = rand.Uint32()
	s.summarized = s.tip.pos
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
	data = appendSection(data, index, s.salt)
	if !s.unsummed {
		data = appendSection(data, encodeSums(s.tip, s.last), s.salt)
		data = appendSection(data, encodeSums(s.index...), s.salt)
	}
	return vfs.WriteFile(fs, s.summaryPath(), data)
}

// readSummary returns the outline of the segment that blank stands for.
func readSummary(fs vfs.FS, blank *segment) (_ *summary, err error) {
	f, err := fs.OpenFile(blank.summaryPath(), readOnly)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	body, err := readSection(f, outlineSection, uint32(blank.base))
	if err != nil {
		return nil, err
	}
	s := &summary{segment: *blank}
	d := decoder{rest: body}
	s.salt = uint32(d.int())
	d.ints(&s.createdMs, &s.writtenMs, &s.firstTimestamp)
	s.tip = d.point()
	s.last = d.point()
	s.epochs = decodeEpochs(&d)
	for range d.count() {
		s.aborted = append(s.aborted, abortedTxn{AbortedTxn{d.int(), d.int(), d.int()}, d.int()})
	}
	s.summarized = s.tip.pos
	s.unloaded = s.tip.pos > indexInterval
	if err := d.finish(); err != nil {
		return nil, err
	}
	points := []point{s.tip, s.last}
	err = readSums(f, sumsSection, s.salt, points)
	s.tip = points[0]
	s.last = points[1]
	s.unsummed = isUnsound(err)
	if err != nil && !s.unsummed {
		return nil, err
	}
	return s, nil
}

const sumSize = 8

func encodeSums(points ...point) []byte {
	body := make([]byte, 0, sumSize*len(points))
	for _, p := range points {
		body = binary.BigEndian.AppendUint64(body, p.sum)
	}
	return body
}

func readSums(f vfs.File, section int, salt uint32, into []point) error {
	body, err := readSection(f, section, salt)
	if err != nil {
		return err
	}
	if len(body) != sumSize*len(into) {
		return errBadSection
	}
	for i := range into {
		into[i].sum = binary.BigEndian.Uint64(body[sumSize*i:])
	}
	return nil
}

// readIndex returns the index that the summary holds.
func (s *segment) readIndex(fs vfs.FS) (_ []point, err error) {
	f, err := fs.OpenFile(s.summaryPath(), readOnly)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	body, err := readSection(f, indexSection, s.salt)
	if err != nil {
		return nil, err
	}
	d := decoder{rest: body}
	index := make([]point, d.count())
	var prev point
	for i := range index {
		prev = point{pos: prev.pos + d.int(), end: prev.end + d.int(), maxTimestamp: prev.maxTimestamp + d.int()}
		index[i] = prev
	}
	if err := d.finish(); err != nil || s.unsummed {
		return index, err
	}
	return index, readSums(f, indexSumsSection, s.salt, index)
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
