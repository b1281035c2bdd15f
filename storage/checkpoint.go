package storage

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/kmirror/kmirror/internal/sleep"
)

const checkpointName = "checkpoint"

// A mark is one log's line in the checkpoint. It counts only while the
// incarnation and the generation are still the log's.
type mark struct {
	localID                 uint64
	incarnation, generation int64
	highWatermark, synced   int64
	anchors                 []anchor // Kept in a second section, which format 1 lacks.
}

// An anchor is the tip of a segment, for one that has bytes which no summary describes. It gives recovery a sum to
// check their headers by, as long as the cleaner has stayed below the segment. A segment that is being replaced has
// a second one, for the new file.
type anchor struct {
	base   int64
	tip    point
	epochs epochs // Of its batches, which a hole could hide.
}

// anchors needs mu.
func (l *Log) anchors() (all []anchor) {
	for _, s := range l.segments {
		if (s.summarized < s.tip.pos || s.replacement != nil) && !s.unsummed && !s.hasGuess() {
			all = append(all, anchor{s.base, s.tip, l.epochsOf(s)})
		}
		if s.replacement != nil {
			all = append(all, anchor{s.base, *s.replacement, l.epochsOf(s)})
		}
	}
	return all
}

func (d *Dir) openLogs() []*Log {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.AppendSeq(make([]*Log, 0, len(d.logs)), maps.Values(d.logs))
}

func (l *Log) mark() mark {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.generationUnsaved {
		return mark{l.id.LocalID, l.incarnation, l.generation - 1, l.highWatermark, l.synced, nil}
	}
	return mark{l.id.LocalID, l.incarnation, l.generation, l.highWatermark, l.synced, l.anchors()}
}

// eachMark visits every log that is on disk. If paced, it takes its time.
func (d *Dir) eachMark(paced bool, visit func(logKey, mark)) {
	d.mu.Lock()
	for k, m := range d.unopened {
		visit(k, m)
	}
	logs := slices.Values(slices.AppendSeq(make([]*Log, 0, len(d.logs)), maps.Values(d.logs)))
	d.mu.Unlock()
	if paced {
		logs = sleep.Paced(logs)
	}
	for l := range logs {
		if m := l.mark(); m.incarnation != 0 {
			visit(l.id.key(), m)
		}
	}
}

// Checkpoint durably records every log's high watermark and recovery point. It
// does no I/O if none has moved.
func (d *Dir) Checkpoint() error {
	d.saving.Lock()
	defer d.saving.Unlock()
	d.mu.Lock()
	closed := d.closed
	d.mu.Unlock()
	if closed {
		return nil // Close has the last word.
	}
	return errors.Join(d.emptyTrash(), d.checkpoint(true))
}

// checkpoint needs saving.
func (d *Dir) checkpoint(paced bool) error {
	if !d.changed.Swap(false) {
		return nil
	}
	covered := d.notes.end()
	e := slices.Grow(d.encoded[:0], sectionHeaderSize)[:sectionHeaderSize]
	var anchors encoder
	put := func(k logKey, m mark) {
		e.bytes([]byte(k.topic))
		e.ints(int64(k.partition), int64(m.localID), m.incarnation, m.generation, m.highWatermark, m.synced)
		encodeAnchors(&anchors, m.anchors)
	}
	d.mu.Lock()
	for k, m := range d.vanished { // First, so that a new log of the same name replaces the line.
		put(k, m)
	}
	d.mu.Unlock()
	d.eachMark(paced, put)
	d.encoded = appendSection(e[:0], e[sectionHeaderSize:], 0) // In place.
	d.encoded = appendSection(d.encoded, anchors, 0)
	if err := d.replaceFile(d.join(checkpointName), d.encoded); err != nil {
		d.changed.Store(true)
		return fmt.Errorf("write the checkpoint: %w", err)
	}
	d.dropNotes(covered)
	return nil
}

// loadCheckpoint returns the marks of the checkpoint and of the notes since, or nil if there are neither.
func (d *Dir) loadCheckpoint() (map[logKey]mark, error) {
	marks, err := d.loadMarks()
	d.gapsAnnounced = d.identity.Version >= 2
	if err != nil || d.wasClean {
		return marks, err
	}
	return d.loadNotes(marks), nil
}

// loadMarks returns nil if there is no checkpoint. One that is damaged is set aside, which is then like a crash before
// the first checkpoint.
func (d *Dir) loadMarks() (map[logKey]mark, error) {
	marks, _, err := d.readCheckpoint()
	switch {
	case errors.Is(err, os.ErrNotExist):
		return nil, nil
	case errors.Is(err, errBadSection):
		kept := d.join(checkpointName + damagedSuffix)
		d.logger.Warn("the checkpoint is damaged; recovering as after a crash", "copy", kept)
		d.changed.Store(true)
		if err := d.fs.Rename(d.join(checkpointName), kept); !isFull(err) {
			return nil, err
		}
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("read %s: %w", checkpointName, err)
	}
	return marks, nil
}

func (d *Dir) readCheckpoint() (marks map[logKey]mark, hasAnchors bool, err error) {
	f, err := d.fs.OpenFile(d.join(checkpointName), readOnly)
	if err != nil {
		return nil, false, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	body, err := readSection(f, 0, 0)
	if err != nil {
		return nil, false, err
	}
	size, err := f.Size()
	if err != nil {
		return nil, false, err
	}
	lines := decoder{rest: body}
	anchors := decoder{}
	hasAnchors = size > int64(sectionHeaderSize+len(body))
	if hasAnchors {
		anchors.rest, err = readSection(f, 1, 0)
		if err != nil {
			return nil, false, err
		}
	}
	marks = map[logKey]mark{}
	for len(lines.rest) > 0 {
		k := logKey{string(lines.bytes()), int32(lines.int())}
		m := mark{localID: uint64(lines.int())}
		lines.ints(&m.incarnation, &m.generation, &m.highWatermark, &m.synced)
		if hasAnchors {
			m.anchors = decodeAnchors(&anchors)
		}
		marks[k] = m
	}
	return marks, hasAnchors, errors.Join(lines.finish(), anchors.finish())
}

func encodeAnchors(e *encoder, all []anchor) {
	e.ints(int64(len(all)))
	for _, a := range all {
		e.ints(a.base, int64(a.tip.sum))
		e.point(a.tip)
		a.epochs.encode(e)
	}
}

func decodeAnchors(d *decoder) (all []anchor) {
	for range d.count() {
		base := d.int()
		sum := d.int()
		a := anchor{base, d.point(), decodeEpochs(d)}
		a.tip.sum = uint64(sum)
		all = append(all, a)
	}
	return all
}
