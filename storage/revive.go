package storage

import (
	"errors"
	"math"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

// A change that fails halfway leaves a log's files different from its memory. Memory is then the truth, and nothing
// more is written until the files have been made to match it:
//
//	no space or no descriptor         the files differ from memory; the next write or Upkeep reconciles them
//	a failed fsync, any other error   the log is offline; Revive tidies it, and writes its unsynced bytes again

// fail records that a change to the files stopped halfway, if err is not nil.
func (l *Log) fail(err error) error {
	if !isBusy(err) && !isFull(err) {
		return l.goOffline(err)
	}
	err = l.storageError(l.dir.noteFull(err))
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unreconciled = err
	return err
}

// failUnlessBusy is for the error of an fsync, which is harmless only if it was never tried for want of a descriptor.
// A second fsync could succeed without the data.
func (l *Log) failUnlessBusy(err error) error {
	if isBusy(err) {
		return l.storageError(err)
	}
	return l.goOffline(err)
}

func (l *Log) goOffline(err error) error {
	if err == nil {
		return nil
	}
	err = l.dir.noteFull(err)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err == nil {
		l.err = protocol.Errorf(kerr.KafkaStorageError, "%s is offline: %w", l.id, err)
	}
	return l.err
}

// reconcileIfNeeded finishes what a shortage interrupted. The caller holds no lock.
func (l *Log) reconcileIfNeeded() {
	l.mu.Lock()
	needed := l.unreconciled != nil && l.err == nil && !l.closed
	l.mu.Unlock()
	if !needed {
		return
	}
	l.maintaining.Lock()
	defer l.maintaining.Unlock()
	l.appending.Lock()
	defer l.appending.Unlock()
	if !l.closed && l.Err() == nil {
		_ = l.fail(l.reconcile()) // The caller meets the error in writable.
	}
}

// Revive brings an offline log back, with all that was appended to it, if the filesystem works again. Unsynced bytes
// that turn out to be gone become damage, and damage that turns out to be sound is forgotten. It does nothing to a
// healthy log. After an error the log is still offline, and Revive can be called again.
func (l *Log) Revive() error {
	defer l.reportDamage()
	if err := l.recheckAll(); err != nil {
		return err
	}
	if l.Err() != nil {
		if err := l.bringOnline(); err != nil {
			return err
		}
	}
	l.reconcileIfNeeded()
	if err := l.writable(); err != nil {
		return err
	}
	return l.restoreHistory()
}

func (l *Log) bringOnline() error {
	l.maintaining.Lock()
	defer l.maintaining.Unlock()
	l.appending.Lock()
	defer l.appending.Unlock()
	if l.closed {
		return l.closedError()
	}
	if err := l.restoreFiles(); err != nil {
		return l.storageError(err)
	}
	if err := l.dir.essentially(l.rewriteUnsynced); err != nil {
		return l.storageError(err)
	}
	if err := l.reconcile(); err != nil {
		return l.storageError(err)
	}
	l.mu.Lock()
	l.err = nil
	l.mu.Unlock()
	return l.syncTo(math.MaxInt64)
}

// rewriteUnsynced checks the batches above the recovery point, and writes and syncs them again: after a failed fsync
// the kernel may hold them as clean pages that never reached the disk. The caller holds maintaining and appending.
func (l *Log) rewriteUnsynced() error {
	synced := l.Synced()
	// The last segment is looked at in any case: its file may be what is missing.
	first := max(0, min(holding(l.segments, synced), len(l.segments)-1))
	for _, s := range l.segments[first:] {
		err := l.checked(func() error {
			return l.viewing(s, func(v *view) error { return v.rewriteFrom(min(synced, v.tip.end-1), synced) })
		})
		if err != nil {
			return err
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if s := l.active(); s != nil && len(s.holes) > 0 {
		l.seal(s)
	}
	return nil
}

func (v *view) rewriteFrom(offset, synced int64) error {
	err := v.walk(v.floor(func(p point) bool { return p.end > offset }), v.tip, bulkWindow, visitor{
		batch: func(sc *scanner, b batch.Batch, _ point) (_ bool, err error) {
			if b.EndOffset() <= synced {
				return true, nil
			}
			if b, err = sc.whole(b); err == nil {
				_, err = sc.file.WriteAt(b, sc.pos)
			}
			return true, err
		},
		hole: func(h hole) (bool, error) {
			if h.unreadable() && h.to.end > synced {
				return false, h.err() // If it came back, it would count as synced.
			}
			return true, nil
		},
	})
	if err != nil {
		return err
	}
	return v.sync()
}

// reconcile makes the files match what is in memory. It can be repeated. The caller holds maintaining and appending.
func (l *Log) reconcile() error {
	if l.incarnation != 0 {
		if err := l.reconcileFiles(); err != nil {
			return err
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unreconciled = nil
	l.generationUnsaved = false
	l.dir.changed.Store(true)
	l.unsummarized = true
	return nil
}

func (l *Log) reconcileFiles() error {
	// A rename must be durable before the files that it made leftovers are deleted.
	if err := l.dir.fs.SyncDir(l.path("")); err != nil {
		return err
	}
	if l.owed != nil {
		if err := l.owed(); err != nil {
			return err
		}
		l.owed = nil
	}
	if l.stateInDoubt {
		if err := l.saveState(l.currentState()); err != nil {
			return err
		}
	}
	ls, err := listLog(l.dir.fs, l.path(""))
	if err != nil {
		return err
	}
	// A compaction or a Mend may be under way.
	ls.temporary = slices.DeleteFunc(ls.temporary, func(name string) bool {
		return name == cleanedName || name == fetchedName
	})
	return l.removeLeftovers(ls)
}

// owe runs the rest of a change that is already decided in memory, and leaves it to reconcile if it fails. It must be
// repeatable. The caller holds appending.
func (l *Log) owe(rest func() error) error {
	err := rest()
	if err != nil {
		l.owed = rest
	}
	return l.fail(err)
}

// undoWrite durably removes what a failed append may have left in s.
func (l *Log) undoWrite(s *segment) error {
	if s.tip.pos == 0 {
		if err := l.dir.fs.RemoveAll(s.file.path); err != nil {
			return err
		}
		return l.dir.fs.SyncDir(l.path(""))
	}
	return s.file.use(func(f vfs.File) error {
		if err := f.Truncate(s.tip.pos); err != nil {
			return err
		}
		if err := f.Sync(); err != nil {
			return errors.Join(err, l.goOffline(err))
		}
		return nil
	})
}
