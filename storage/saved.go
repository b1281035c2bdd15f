package storage

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	// damagedSuffix is added to the names of saved files that are not all sound.
	damagedSuffix = ".damaged"

	// pageBytes is the unit in which bytes that cannot be read are left out of a copy.
	pageBytes = 4 << 10
)

// A discard is bad bytes that are about to be cut or overwritten.
type discard struct {
	path      string
	pos, size int64
	wholeFile bool // The file is about to be deleted, so a link will do.
}

// savedName is the file's own, after the position of the bytes if that is not 0.
func (d discard) savedName() string {
	name := filepath.Base(d.path) + damagedSuffix
	if d.pos > 0 {
		return fmt.Sprintf("byte-%d-of-%s", d.pos, name)
	}
	return name
}

// saveDiscards durably keeps bad bytes in a new directory under truncated/, and returns that, or "" if there are none.
func (l *Log) saveDiscards(discards []discard, now time.Time) (dir string, err error) {
	if len(discards) == 0 {
		return "", nil
	}
	if dir, err = l.dir.newTruncatedDir(l.id.String(), now); err != nil {
		return "", l.dir.noteFull(err)
	}
	for _, d := range discards {
		if err = l.saveDiscard(d, filepath.Join(dir, d.savedName())); err != nil {
			break
		}
	}
	if err == nil {
		err = l.dir.fs.SyncDir(dir)
	}
	if err != nil {
		_ = l.dir.fs.RemoveAll(dir) // The log still has the bytes.
		return "", err
	}
	return dir, nil
}

func (l *Log) saveDiscard(d discard, to string) error {
	source := &handle{cache: &l.dir.files, path: d.path}
	defer source.retire(false)
	if d.wholeFile && l.dir.fs.Link(d.path, to) == nil {
		return source.use(vfs.File.Sync)
	}
	return l.writeCopy(to, d.size, func(w io.Writer) error { return source.copyRaw(w, d.pos, d.size) })
}

// writeCopy writes and syncs a file that a repair needs. Only an essential log's may use the reserve: that log cannot
// be written to, or lead, until it is repaired.
func (l *Log) writeCopy(path string, size int64, fill func(io.Writer) error) error {
	if !l.isEssential() {
		if err := l.dir.fits(size); err != nil {
			return err
		}
	}
	return l.dir.noteFull(l.dir.writeSynced(path, func(w io.Writer) error { return fill(l.copyWriter(w)) }))
}

func (l *Log) isEssential() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.cfg.Essential || l.cfg.Coordinator
}

func (l *Log) copyWriter(w io.Writer) io.Writer {
	if l.isEssential() {
		return essentialWriter{l.dir, w}
	}
	return sparingWriter{l.dir, w}
}

// copyRaw writes a stretch of the file, unchecked. Zeroes stand in for bytes that are missing or cannot be read, so
// it is only for what is known to be damaged.
func (h *handle) copyRaw(w io.Writer, pos, size int64) error {
	buf := bulkBuffers.Get().(*[bulkWindow]byte)
	defer bulkBuffers.Put(buf)
	for end := pos + size; pos < end; {
		chunk := buf[:min(bulkWindow, end-pos)]
		clear(chunk)
		err := h.use(func(f vfs.File) error { return readWhatCanBe(f, chunk, pos) })
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return err
		}
		if _, err := w.Write(chunk); err != nil {
			return err
		}
		pos += int64(len(chunk))
	}
	return nil
}

func readWhatCanBe(f vfs.File, p []byte, pos int64) error {
	_, err := f.ReadAt(p, pos)
	if errors.Is(err, syscall.EIO) {
		for at := 0; at < len(p); at += pageBytes {
			_, _ = f.ReadAt(p[at:min(at+pageBytes, len(p))], pos+int64(at)) // A page that fails stays zero.
		}
		return nil
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// newTruncatedDir durably creates truncated/<name>/<time>, later than any that exists.
func (d *Dir) newTruncatedDir(name string, now time.Time) (string, error) {
	parent := filepath.Join(d.path, truncatedName, name)
	if err := vfs.MkdirAll(d.fs, parent); err != nil {
		return "", err
	}
	for ; ; now = now.Add(time.Millisecond) {
		dir := filepath.Join(parent, now.UTC().Format("20060102T150405.000Z"))
		if err := d.fs.Mkdir(dir); errors.Is(err, os.ErrExist) {
			continue
		} else if err != nil {
			return "", err
		}
		// Another log may have created the upper levels, and not yet synced them.
		return dir, errors.Join(d.fs.SyncDir(parent), d.fs.SyncDir(filepath.Dir(parent)), d.fs.SyncDir(d.path))
	}
}
