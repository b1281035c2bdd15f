package quorum

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	dbName = "raft.db"
	// asidePrefix begins the name of a directory that holds a damaged copy.
	asidePrefix = "damaged-"
)

// A disk is a store's directory. raft.db says which snapshot counts, so a write to it decides every change.
type disk struct {
	dir    string
	logger *slog.Logger
	// db is nil if the next write must make raft.db anew: it is missing or unsound, or an older release wrote it.
	db *database
	// written is the checksum of the contents that db holds.
	written uint32
	// leftovers is set while there may be snapshots beside the one that counts.
	leftovers bool
}

// StoreExists reports whether a directory of the real filesystem holds a store.
func StoreExists(dir string) bool {
	entries, _ := os.ReadDir(dir)
	return slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == dbName || strings.HasPrefix(e.Name(), asidePrefix) })
}

// openDisk reads and checks a directory. With an error that wraps errDamaged it still returns the disk.
func openDisk(dir string, logger *slog.Logger) (*disk, *contents, error) {
	d := &disk{dir: dir, logger: logger, leftovers: true}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, nil, err
	}
	if err := syncDir(filepath.Dir(dir)); err != nil {
		return nil, nil, err
	}
	newest, err := newestSnapshot(dir)
	if err != nil {
		return nil, nil, err
	}
	if newest == "" && !StoreExists(dir) {
		return d, &contents{}, nil
	}
	r, err := d.read()
	if err != nil {
		return d, nil, err
	}
	if r.unsound != nil {
		logger.Warn("the metadata log has damage that does its contents no harm, and will be written anew",
			"file", d.dbPath(), "error", r.unsound)
	} else if r.sealed {
		d.written = r.checksum()
		d.db, err = openDatabase(d.dbPath())
	}
	return d, &r.contents, err
}

func (d *disk) dbPath() string { return filepath.Join(d.dir, dbName) }

// read reads and checks raft.db and its snapshot.
func (d *disk) read() (*reading, error) {
	data, err := readFromDisk(d.dbPath())
	if err != nil {
		return nil, err
	}
	r, err := readDatabase(data)
	if err != nil {
		return nil, damaged(d.dbPath(), err)
	}
	reference := r.values[snapshotKey]
	id := referencedID(reference)
	if !r.sealed {
		if id, err = newestSnapshot(d.dir); err != nil {
			return nil, err
		}
		r.setValue(snapshotKey, nil)
	}
	if id != "" {
		r.snapshot, err = readSnapshot(d.dir, id, reference)
		if err != nil {
			return nil, err
		}
		r.setValue(snapshotKey, r.snapshot.reference())
	}
	if err := r.check(); err != nil {
		return nil, damaged(d.dbPath(), err)
	}
	return r, nil
}

func (d *disk) write(held, next *contents) error {
	if next.snapshot != held.snapshot {
		if d.leftovers { // Or each failed attempt would leave one more.
			if err := d.write(held, held); err != nil {
				return err
			}
		}
		d.leftovers = true
		if err := writeSnapshot(d.dir, next.snapshot); err != nil {
			return err
		}
	}
	if err := d.writeDatabase(held, next); err != nil {
		return err
	}
	d.written = next.checksum()
	d.db.keepHeadroom()
	if d.leftovers {
		d.leftovers = pruneSnapshots(d.dir, next.snapshot) != nil // They only take room, and the next write tries again.
	}
	return nil
}

// writeDatabase appends where it can. To drop entries it writes a new file, which also gives their room back.
func (d *disk) writeDatabase(held, next *contents) error {
	if d.db != nil && next.extends(held) {
		err := d.db.append(next.logs[len(held.logs):], next)
		if !errors.Is(err, errDamaged) {
			return err
		}
		d.logMending(err)
		d.abandon()
	}
	return d.rewrite(next)
}

func (d *disk) logMending(cause error) {
	d.logger.Error("the metadata log is damaged on disk, and is written anew from memory", "error", cause)
}

// abandon stops using raft.db. It is about to be replaced, so an error in closing it means nothing.
func (d *disk) abandon() { _ = d.close() }

func (d *disk) rewrite(next *contents) error {
	temp := d.dbPath() + tempSuffix
	if err := errors.Join(os.MkdirAll(d.dir, 0o700), os.RemoveAll(temp)); err != nil {
		return err
	}
	db, err := openDatabase(temp)
	if err != nil {
		return errors.Join(err, os.RemoveAll(temp))
	}
	err = db.append(next.logs, next)
	if err == nil {
		err = os.Rename(temp, d.dbPath())
	}
	if err != nil {
		return errors.Join(err, db.close(), os.RemoveAll(temp))
	}
	d.abandon()
	if err := syncDir(d.dir); err != nil {
		return errors.Join(err, db.close())
	}
	db.path = d.dbPath()
	d.db = db
	return nil
}

func (d *disk) scrub(held *contents) error {
	if d.db == nil && len(held.values) == 0 {
		return nil // Nothing has been stored.
	}
	r, err := d.read()
	switch {
	case err != nil && !errors.Is(err, errDamaged):
		return err
	case err != nil:
	case d.db == nil:
		return d.write(held, held)
	case r.unsound != nil:
		err = damaged(d.dbPath(), r.unsound)
	case !r.sealed || r.checksum() != d.written:
		err = damaged(d.dbPath(), errors.New("it does not hold what was written last"))
	default:
		return nil
	}
	d.logMending(err)
	if failure := d.mend(held); failure != nil {
		return fmt.Errorf("%w; and it could not be written anew: %w", err, failure)
	}
	return nil
}

func (d *disk) mend(held *contents) error {
	d.abandon()
	if held.snapshot != nil {
		if err := writeSnapshot(d.dir, held.snapshot); err != nil {
			return err
		}
	}
	return d.write(held, held)
}

// setAside makes its directory first. From then on a missing raft.db is damage, and not a first start.
func (d *disk) setAside() (string, error) {
	aside, err := os.MkdirTemp(d.dir, asidePrefix+time.Now().UTC().Format("20060102T150405Z")+"-")
	if err != nil {
		return "", err
	}
	if err := syncDir(d.dir); err != nil {
		return "", err
	}
	for _, name := range []string{dbName, snapshotsName} {
		if err := os.Rename(filepath.Join(d.dir, name), filepath.Join(aside, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", err
		}
	}
	return aside, errors.Join(syncDir(aside), syncDir(d.dir))
}

func (d *disk) close() error {
	db := d.db
	if db == nil {
		return nil
	}
	d.db = nil
	return db.close()
}
