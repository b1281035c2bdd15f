package storage

// A batch's CRC leaves out its base offset. Until a checkpoint or a note has the sum over its header, only the next
// batch confirms that, and the last batch has none. But most logs never skip an offset, and those that do say so.

import (
	"errors"

	"github.com/kmirror/kmirror/storage/vfs"
)

// gapsName is an empty file that a log gets before the first append that skips offsets. It is durable once that append is.
const gapsName = "gaps"

var errUnannouncedGap = errors.New("its base offset leaves a gap in a log that has none")

// announceGaps creates the gaps file in the log's directory, which exists. The caller holds appending.
func (l *Log) announceGaps() error {
	if err := vfs.WriteFile(l.dir.fs, l.path(gapsName), nil); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hasGaps = true
	l.gapsUnsynced = true
	return nil
}

// endsInFalseGap reports whether the batch that was read last is the log's last, and cannot have been written at its offset.
func (t *tailReader) endsInFalseGap() bool {
	s := t.segment
	if !t.lastHadGap || t.hasGaps || t.anchor != nil && t.anchor.pos >= s.tip.pos {
		return false
	}
	if _, hasNext := t.nextBase(); hasNext || s.last.end < max(t.synced, t.highWatermark, t.cleanedTo) {
		return false
	}
	return t.dir.gapsAnnounced
}
