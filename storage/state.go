package storage

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	stateName = "state"
	// An empty file's name carries the local id and the incarnation, because a
	// name cannot be torn and so needs no fsync of its own.
	idFormat = "%016x-%016x.id"
)

// state is what segments cannot tell. A log that has only ever been appended to
// has the zero state, and no state file.
type state struct {
	generation int64 // Counts cuts. A checkpoint from an earlier generation is void.
	start      int64
	firstBase  int64 // Names the first segment; files below it are leftovers. At most start.

	cleanedTo  int64
	decidedTo  int64 // Every transaction that the cleaner has acted on ends below this.
	dirtyFrom  int64 // Compaction has finished below this. At most cleanedTo.
	cleanDueMs int64 // The earliest delete horizon below dirtyFrom, or 0.

	snapshotAt int64  // A segment boundary, at least cleanedTo and firstBase.
	snapshot   []byte // The producers as of snapshotAt.
}

// A stateFile is a state, and the values that must change atomically with it.
type stateFile struct {
	state
	highWatermark, synced int64
	epochs                epochs
	cut                   *cut // Decided, but perhaps not carried out.
}

// A cut keeps size bytes of the segment named base, and no later segment.
type cut struct{ base, size int64 }

func (f *stateFile) fields() []*int64 {
	return []*int64{
		&f.generation, &f.start, &f.firstBase, &f.cleanedTo, &f.dirtyFrom, &f.cleanDueMs, &f.snapshotAt,
		&f.highWatermark, &f.synced, &f.decidedTo,
	}
}

// currentState returns what the state file would hold now.
func (l *Log) currentState() stateFile {
	l.mu.Lock()
	defer l.mu.Unlock()
	return stateFile{state: l.state, highWatermark: l.highWatermark, synced: l.synced, epochs: l.epochs}
}

// saveState replaces the state file durably. The caller holds maintaining, and
// appending too if the directory may not exist.
func (l *Log) saveState(f stateFile) error {
	var e encoder
	for _, field := range f.fields() {
		e.ints(*field)
	}
	e.bytes(f.snapshot)
	f.epochs.encode(&e)
	if f.cut != nil {
		e.ints(f.cut.base, f.cut.size)
	}
	if err := l.dir.essentially(l.createDir); err != nil {
		return err
	}
	if err := l.syncRoot(); err != nil {
		return err
	}
	// Twice, because the log cannot be opened without it.
	err := l.dir.replaceFile(l.path(stateName), bytes.Repeat(appendSection(nil, e, 0), 2))
	l.stateInDoubt = err != nil && (l.stateInDoubt || errors.Is(err, errInDoubt))
	return err
}

// changeState is saveState for a state that memory does not have yet. After an error memory must stay as it is.
func (l *Log) changeState(next stateFile) error {
	err := l.saveState(next)
	if l.stateInDoubt {
		return l.fail(err)
	}
	if err != nil {
		return l.refuse(err)
	}
	return nil
}

// readStateFile returns the body of whichever copy in a state file is sound, and whether both are. Format 1 wrote one copy.
func readStateFile(fs vfs.FS, path string) (body []byte, intact bool, err error) {
	data, err := vfs.ReadFile(fs, path)
	if err != nil {
		return nil, false, err
	}
	first := data[:len(data)/2]
	second := data[len(data)/2:]
	for _, section := range [][]byte{first, second, data} {
		body = section[min(sectionHeaderSize, len(section)):]
		if bytes.Equal(section, appendSection(nil, body, 0)) {
			return body, bytes.Equal(first, second), nil
		}
	}
	return nil, false, errBadSection
}

func loadState(fs vfs.FS, path string) (f stateFile, err error) {
	body, _, err := readStateFile(fs, path)
	if err == nil {
		d := decoder{rest: body}
		d.ints(f.fields()...)
		f.snapshot = d.bytes()
		f.epochs = decodeEpochs(&d)
		if len(d.rest) > 0 {
			f.cut = &cut{d.int(), d.int()}
		}
		err = d.finish()
	}
	if errors.Is(err, errBadSection) {
		return f, fmt.Errorf("read %s: %w: %w", path, ErrDamaged, err)
	}
	if err != nil {
		return f, fmt.Errorf("read %s: %w", path, err)
	}
	return f, nil
}

// createDir makes the log's directory if there is none, without an fsync.
func (l *Log) createDir() error {
	if l.incarnation != 0 {
		return nil
	}
	fs := l.dir.fs
	incarnation := 1 + rand.Int64N(1<<62)
	err := fs.Mkdir(l.path(""))
	if errors.Is(err, os.ErrExist) { // An earlier attempt, or the start, failed to clear it away.
		if err = l.dir.setAside(l.id.String()); err == nil {
			err = fs.Mkdir(l.path(""))
		}
	}
	if err != nil {
		return err
	}
	f, err := fs.OpenFile(l.path(fmt.Sprintf(idFormat, l.id.LocalID, incarnation)), createNew)
	if err == nil {
		err = f.Close()
	}
	if err != nil {
		_ = fs.RemoveAll(l.path("")) // The next attempt, or the next start, clears it otherwise.
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.incarnation = incarnation
	return nil
}

// syncRoot makes the directory's name durable. The caller holds maintaining.
func (l *Log) syncRoot() error {
	l.mu.Lock()
	rooted := l.rooted
	l.mu.Unlock()
	if rooted {
		return nil
	}
	err := l.dir.fs.SyncDir(l.dir.path)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.rooted = l.rooted || err == nil
	return err
}

// ReadStart returns the start offset of the log in a partition's directory, or 0
// if it was never moved. It needs no lock on the data directory.
func ReadStart(fs vfs.FS, partitionDir string) (int64, error) {
	f, err := loadState(fs, partitionDir+string(os.PathSeparator)+stateName)
	if errors.Is(err, os.ErrNotExist) {
		return 0, nil
	}
	return f.start, err
}
