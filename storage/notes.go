package storage

// This file keeps the recovery points that are newer than the checkpoint.

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	notesName = "synced"
	// maxNotesBytes bounds the file while checkpoints fail. A note takes about 100 bytes.
	maxNotesBytes = 64 << 20
)

// A noteFile gets a log's mark after each sync of that log, so that recovery does not take damage to acknowledged
// records for a torn tail. The file itself is never synced: it outlives the process, and perhaps not a power cut.
// A note is true whenever it is read, and one that is lost only leaves recovery with less to go by. So no failure
// to write one is an error.
type noteFile struct {
	mu   sync.Mutex // Taken last.
	file vfs.File   // Nil until the first note, and while the checkpoint covers them all.
	size int64      // Where the next note goes. Only whole notes lie before it.

	// found has the furthest note of each incarnation that the last run left. Only the opening of the Dir uses it.
	found map[int64]mark
}

// note records how far the log is synced. The caller does not hold mu.
func (l *Log) note() {
	m := l.mark()
	var e encoder
	e.bytes([]byte(l.id.Topic))
	e.ints(int64(l.id.Partition), int64(m.localID), m.incarnation, m.generation, m.synced)
	encodeAnchors(&e, m.anchors)
	section := appendSection(nil, e, 0)

	n := &l.dir.notes
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.size > maxNotesBytes {
		return
	}
	if n.file == nil {
		f, err := l.dir.fs.OpenFile(l.dir.join(notesName), readWrite|os.O_CREATE)
		if err != nil {
			return
		}
		n.file = f
	}
	if _, err := n.file.WriteAt(section, n.size); err == nil {
		n.size += int64(len(section))
	}
}

// end returns the position of the next note.
func (n *noteFile) end() int64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.size
}

// dropNotes forgets the notes before a position, which a checkpoint has covered. It needs saving.
func (d *Dir) dropNotes(covered int64) {
	n := &d.notes
	n.mu.Lock()
	defer n.mu.Unlock()
	if covered == 0 {
		return
	}
	if covered == n.size {
		n.closeFile()
		n.size = 0
		_ = d.fs.RemoveAll(d.join(notesName))
		return
	}
	later := make([]byte, n.size-covered)
	if _, err := n.file.ReadAt(later, covered); err != nil {
		return
	}
	n.size = 0
	if _, err := n.file.WriteAt(later, 0); err == nil {
		n.size = int64(len(later))
	}
	_ = n.file.Truncate(n.size)
}

// closeFile needs mu.
func (n *noteFile) closeFile() {
	if n.file != nil {
		_ = n.file.Close()
		n.file = nil
	}
}

// close makes the file take no more notes.
func (n *noteFile) close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.closeFile()
	n.size = maxNotesBytes + 1
}

// loadNotes reads what the last run left, up to the first note that is torn. It adds the logs that the checkpoint
// lacks to marks, which may be nil, and returns that.
func (d *Dir) loadNotes(marks map[logKey]mark) map[logKey]mark {
	data, err := vfs.ReadFile(d.fs, d.join(notesName))
	if err != nil {
		if !errors.Is(err, os.ErrNotExist) {
			d.logger.Warn("recovering without the latest recovery points", "error", err)
		}
		return marks
	}
	if marks == nil {
		marks = map[logKey]mark{}
	}
	n := &d.notes
	n.found = map[int64]mark{}
	for {
		k, m, size := parseNote(data[n.size:])
		if size == 0 {
			break
		}
		n.size += int64(size)
		n.found[m.incarnation] = n.furthest(m)
		if strings.ContainsRune(k.topic, filepath.Separator) {
			continue // A Replacement's. If that was installed, discover finds the note by its incarnation.
		}
		if known, ok := marks[k]; !ok || known.incarnation == m.incarnation {
			marks[k] = furthest(known, m)
		}
	}
	d.changed.Store(true)
	return marks
}

// parseNote returns the first note in data and its size, which is 0 if it is not whole.
func parseNote(data []byte) (k logKey, m mark, size int) {
	if len(data) < sectionHeaderSize {
		return k, m, 0
	}
	length := int64(binary.BigEndian.Uint32(data))
	if length > int64(len(data)-sectionHeaderSize) {
		return k, m, 0
	}
	section := data[:sectionHeaderSize+length]
	d := decoder{rest: section[sectionHeaderSize:]}
	if !bytes.Equal(section, appendSection(nil, d.rest, 0)) {
		return k, m, 0
	}
	k = logKey{string(d.bytes()), int32(d.int())}
	m.localID = uint64(d.int())
	d.ints(&m.incarnation, &m.generation, &m.synced)
	m.anchors = decodeAnchors(&d)
	if d.finish() != nil {
		return k, m, 0
	}
	return k, m, len(section)
}

// furthest returns m, brought up to date by the last run's notes of its incarnation.
func (n *noteFile) furthest(m mark) mark {
	if noted, ok := n.found[m.incarnation]; ok {
		return furthest(m, noted)
	}
	return m
}

// furthest brings a mark, which may be zero, up to date with a note of the same incarnation.
func furthest(m, noted mark) mark {
	switch {
	case noted.generation > m.generation:
		return noted
	case noted.generation == m.generation && noted.synced > m.synced:
		noted.highWatermark = m.highWatermark
		return noted
	}
	return m
}
