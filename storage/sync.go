package storage

import (
	"cmp"
	"errors"

	"golang.org/x/sync/errgroup"
)

// parallelSyncs is how many logs are synced file by file, all at once, so that they share a commit of the
// filesystem's journal. For more, one syncfs is cheaper, even though it also waits for other people's files.
const parallelSyncs = 16

// Synced is the recovery point: every batch that ends at or below it is on disk.
func (l *Log) Synced() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.synced
}

// Sync makes every healthy log durable. A log that it fails for goes offline.
func (d *Dir) Sync() error { return d.SyncLogs(d.openLogs()) }

// A dirtyLog is a log that had unsynced batches up to end when a sync began.
type dirtyLog struct {
	*Log
	generation, end int64
}

// SyncLogs makes the healthy ones among some of the directory's logs durable, with as few waits for the disk as it can.
// After an error, each log's Synced says how far it got.
func (d *Dir) SyncLogs(logs []*Log) error {
	var dirty []dirtyLog
	var failure error
	for _, l := range logs {
		l.mu.Lock()
		due := l.synced < l.end && l.err == nil
		state := dirtyLog{l, l.generation, l.end}
		l.mu.Unlock()
		if !due {
			continue
		}
		if err := l.checkUnsyncedNames(); err != nil {
			failure = err
			continue
		}
		dirty = append(dirty, state)
	}
	return cmp.Or(d.syncDirty(dirty), failure)
}

func (d *Dir) syncDirty(dirty []dirtyLog) error {
	if len(dirty) == 1 {
		return dirty[0].sync()
	}
	if len(dirty) > parallelSyncs {
		if err := d.syncFilesystem(dirty); !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
	}
	var g errgroup.Group
	g.SetLimit(parallelSyncs)
	for _, l := range dirty {
		g.Go(l.sync)
	}
	return g.Wait()
}

func (d *Dir) syncFilesystem(dirty []dirtyLog) error {
	err := d.fs.SyncAll(d.path)
	if errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	var failure error
	for _, l := range dirty {
		if err == nil {
			l.markSynced(l.generation, l.end)
		} else {
			failure = l.failUnlessBusy(err) // It does not say whose bytes were lost.
		}
	}
	return failure
}

func (l dirtyLog) sync() error {
	l.maintaining.Lock()
	defer l.maintaining.Unlock()
	if l.removed {
		return nil
	}
	if err := l.Err(); err != nil {
		return err
	}
	return l.syncTo(l.end)
}
