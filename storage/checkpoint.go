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
}

func (d *Dir) openLogs() []*Log {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.AppendSeq(make([]*Log, 0, len(d.logs)), maps.Values(d.logs))
}

func (l *Log) mark() mark {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.markBeforeRecovery != nil {
		return *l.markBeforeRecovery
	}
	return mark{l.id.LocalID, l.incarnation, l.generation, l.highWatermark, l.synced}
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
	e := slices.Grow(d.encoded[:0], sectionHeaderSize)[:sectionHeaderSize]
	put := func(k logKey, m mark) {
		e.bytes([]byte(k.topic))
		e.ints(int64(k.partition), int64(m.localID), m.incarnation, m.generation, m.highWatermark, m.synced)
	}
	d.mu.Lock()
	for k, m := range d.vanished { // First, so that a new log of the same name replaces the line.
		put(k, m)
	}
	d.mu.Unlock()
	d.eachMark(paced, put)
	d.encoded = appendSection(e[:0], e[sectionHeaderSize:], 0) // In place.
	if err := d.replaceFile(d.join(checkpointName), d.encoded); err != nil {
		d.changed.Store(true)
		return fmt.Errorf("write the checkpoint: %w", err)
	}
	return nil
}

func (d *Dir) loadCheckpoint() (map[logKey]mark, error) {
	body, err := loadSection(d.fs, d.join(checkpointName), 0, 0)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	marks, dec := map[logKey]mark{}, decoder{rest: body}
	for len(dec.rest) > 0 {
		k := logKey{string(dec.bytes()), int32(dec.int())}
		marks[k] = mark{uint64(dec.int()), dec.int(), dec.int(), dec.int(), dec.int()}
	}
	if err = errors.Join(err, dec.finish()); err != nil {
		return nil, fmt.Errorf("read %s (deleting it loses no record, and is treated like a crash): %w", checkpointName, err)
	}
	return marks, nil
}
