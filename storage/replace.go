package storage

// A replacement is filled under staging/, which a start empties. Its move to replacing/ commits it. The rest, which is to move the
// old log under truncated/ and the new one into its place, is done before the log is next opened, after a crash too.

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	stagingName   = "staging"
	replacingName = "replacing"
)

// A Replacement is a new log that is filled beside an old one, and then takes its place at once. It is safe for concurrent use.
type Replacement struct {
	old *Log
	log *Log // Its directory is under staging/, and its Dir does not list it.

	mu    sync.Mutex
	ended bool // It has been installed or discarded.
}

// NewReplacement starts an empty replacement for l. The error wraps ErrNoRoom unless expectedBytes fit on the disk.
func (l *Log) NewReplacement(expectedBytes int64) (*Replacement, error) {
	d := l.dir
	if err := d.fits(expectedBytes); err != nil {
		return nil, err
	}
	for _, name := range []string{stagingName, replacingName} {
		if err := vfs.MkdirAll(d.fs, d.join(name)); err != nil {
			return nil, l.storageError(d.noteFull(err))
		}
	}
	id := l.id
	id.Topic = filepath.Join(stagingName, fmt.Sprintf("%016x", rand.Uint64()))
	l.mu.Lock()
	defer l.mu.Unlock()
	return &Replacement{old: l, log: &Log{dir: d, id: id, cfg: l.cfg}}, nil
}

// Log is the new log, for reading and for moving its start.
func (r *Replacement) Log() *Log { return r.log }

// AppendAt is Log.AppendAt, but gives up before the disk is so full that other logs must stop.
func (r *Replacement) AppendAt(batches []byte, epoch int32, now time.Time) error {
	if err := r.log.dir.fits(2 * int64(len(batches))); err != nil {
		return err
	}
	return r.log.AppendAt(batches, epoch, now)
}

// Seal makes the new log durable and wholly committed, and closes it. It does the slow part of installing.
func (r *Replacement) Seal() error {
	l := r.log
	if l.Size() == 0 {
		return fmt.Errorf("the replacement for %s is empty", r.old.id)
	}
	l.SetHighWatermark(l.Offsets().End)
	if err := l.Sync(); err != nil {
		return err
	}
	_ = r.old.Sync() // It is about to be saved. A log that cannot be synced may be replaced all the same.
	l.close(false)
	l.maintaining.Lock()
	defer l.maintaining.Unlock()
	return cmp.Or(l.summarize(minSummaryBytes), l.storageError(l.dir.fs.SyncDir(l.path(""))))
}

// Install commits a sealed replacement and closes the old log. The next Open gives the new log, and moves the old one under
// truncated/. After an error the old log is still open and unchanged.
func (r *Replacement) Install() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	d := r.old.dir
	id := r.old.id
	open, _, _, unlock, err := d.claim(id)
	defer unlock()
	if err != nil {
		return err
	}
	if r.ended || open != r.old {
		return r.old.closedError()
	}
	m := r.log.mark()
	retire(r.log.segments, false)
	if err := d.fs.Rename(r.log.path(""), filepath.Join(d.join(replacingName), id.String())); err != nil {
		return r.old.storageError(err)
	}
	r.ended = true
	r.old.close(true)
	retire(r.old.segments, true)
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.logs, id.key())
	d.unopened[id.key()] = m
	d.replacing[id.key()] = true
	d.changed.Store(true)
	return nil
}

// Discard deletes a replacement that has not been installed. What it cannot delete waits for the next start.
func (r *Replacement) Discard() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ended {
		return
	}
	r.ended = true
	r.log.close(true)
	retire(r.log.segments, false)
	_ = r.log.dir.fs.RemoveAll(r.log.path(""))
}

// recoverReplacements finishes those that were committed before a crash, and deletes the others. It returns what the data
// directory then holds.
func (d *Dir) recoverReplacements() ([]vfs.Entry, error) {
	committed, err := d.fs.ReadDir(d.join(replacingName))
	for _, e := range committed {
		err = errors.Join(err, d.swapIn(e.Name))
	}
	if err != nil {
		return nil, err
	}
	if err := d.fs.RemoveAll(d.join(stagingName)); err != nil {
		return nil, err
	}
	return d.fs.ReadDir(d.path)
}

// finishReplacement does what is left of id's replacement, if it has one. The caller holds id's name.
func (d *Dir) finishReplacement(id LogID) error {
	d.mu.Lock()
	unfinished := d.replacing[id.key()] && !d.closed
	d.mu.Unlock()
	if !unfinished {
		return nil
	}
	if err := d.swapIn(id.String()); err != nil {
		return fmt.Errorf("put the new copy of %s in place: %w", id, err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.replacing, id.key())
	return nil
}

// swapIn puts a committed replacement in its log's place. It can be repeated after any error.
func (d *Dir) swapIn(name string) error {
	replacing := d.join(replacingName)
	from := filepath.Join(replacing, name)
	if err := errors.Join(d.fs.SyncDir(replacing), d.fs.SyncDir(d.join(stagingName))); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	_, err := d.fs.ReadDir(from)
	if err == nil {
		err = d.essentially(func() error { return d.saveReplaced(name) })
		if err == nil {
			err = d.fs.Rename(from, d.join(name))
		}
	} else if errors.Is(err, os.ErrNotExist) { // Only the syncs were left.
		err = nil
	}
	if err != nil {
		return err
	}
	return errors.Join(d.fs.SyncDir(d.path), d.fs.SyncDir(replacing))
}

// saveReplaced durably moves a log's directory under truncated/, if it has one.
func (d *Dir) saveReplaced(name string) error {
	if _, err := d.fs.ReadDir(d.join(name)); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	saved, err := d.newTruncatedDir(name, time.Now())
	if err != nil {
		return err
	}
	if err := d.fs.RemoveAll(saved); err != nil { // Only its name is needed.
		return err
	}
	if err := d.fs.Rename(d.join(name), saved); err != nil {
		return err
	}
	d.logger.Warn("replaced a log by a new copy", "partition", name, "saved", saved)
	return errors.Join(d.fs.SyncDir(filepath.Dir(saved)), d.fs.SyncDir(d.path))
}
