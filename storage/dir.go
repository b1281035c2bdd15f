package storage

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/budget"
	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	lockName      = ".lock"
	cleanName     = "clean-shutdown"
	truncatedName = "truncated"
	removedSuffix = ".removed"

	defaultMaxOpenFiles = 1024
)

// A LogID names a log. LocalID tells it from earlier logs of the same name.
type LogID struct {
	Topic     string
	Partition int32
	LocalID   uint64
}

// String returns topic-partition, which is the name of the log's directory.
func (id LogID) String() string { return id.Topic + "-" + strconv.Itoa(int(id.Partition)) }

// Compare orders logs by topic and partition.
func (id LogID) Compare(other LogID) int {
	return cmp.Or(cmp.Compare(id.Topic, other.Topic), cmp.Compare(id.Partition, other.Partition))
}

// ParseLogName is the inverse of LogID.String, and so leaves LocalID zero.
func ParseLogName(name string) (id LogID, ok bool) {
	i := strings.LastIndexByte(name, '-')
	partition, err := strconv.ParseUint(name[i+1:], 10, 31)
	if i <= 0 || err != nil {
		return LogID{}, false
	}
	id = LogID{Topic: name[:i], Partition: int32(partition)}
	return id, id.String() == name
}

type logKey struct {
	topic     string
	partition int32
}

func (id LogID) key() logKey { return logKey{id.Topic, id.Partition} }

// DirOptions may be left zero.
type DirOptions struct {
	MaxOpenFiles int // How many segment files stay open; 1024 if zero.
	Logger       *slog.Logger
	// ReserveBytes is the part of the volume that ordinary appends leave free. If zero it is 2% of the volume,
	// within 64 MiB and 1 GiB, and at most a fifth of it.
	ReserveBytes int64
	// Memory is what a lookup by time draws on to decompress batches, or nil for no limit.
	Memory *budget.Budget
}

// A Dir is a locked data directory. Every method is safe for concurrent use.
type Dir struct {
	fs      vfs.FS
	path    string
	logger  *slog.Logger
	memory  *budget.Budget
	lock    io.Closer
	files   fileCache
	reserve reserve
	notes   noteFile
	changed atomic.Bool // Since the last checkpoint.

	lastConfig atomic.Pointer[Config] // See shareConfig.

	// wasClean is set if the last run synced every log and left a checkpoint. Logs that have vanished since do not clear it.
	wasClean bool
	// gapsAnnounced is set if the format shows that the last run was of a release that writes the gaps file.
	gapsAnnounced bool

	// Locks, in the order in which they are taken. A Log's mu comes after them all.
	naming   [64]sync.Mutex // Open and Remove of the names that hash to each.
	nameSeed maphash.Seed
	saving   sync.Mutex // The checkpoint and identity files.
	encoded  encoder    // The last checkpoint, for its memory. Guarded by saving.
	mu       sync.Mutex // Guards all below.

	identity    identityFile
	logs        map[logKey]*Log
	unopened    map[logKey]mark // The other logs on disk.
	vanished    map[logKey]mark // Logs that had synced records, and whose directories are gone.
	replacing   map[logKey]bool // Logs in unopened whose replacement is not yet in their place.
	kept        map[logKey]bool // The vanished logs that KeepVanished has moved to unopened.
	trash       []string        // The directories of removed logs, until they are deleted.
	unrecovered bool            // A log in unopened was closed without a sync.
	closed      bool
}

// OpenDir locks a data directory, creating it if need be. It refuses one in a
// newer format, and one of Apache Kafka's.
func OpenDir(fs vfs.FS, path string, o DirOptions) (*Dir, error) {
	d := &Dir{
		path: filepath.Clean(path), logger: cmp.Or(o.Logger, slog.New(slog.DiscardHandler)),
		files:    fileCache{limit: cmp.Or(o.MaxOpenFiles, defaultMaxOpenFiles), pinned: map[*handle]bool{}},
		nameSeed: maphash.MakeSeed(), logs: map[logKey]*Log{}, unopened: map[logKey]mark{}, replacing: map[logKey]bool{},
	}
	d.fs = yieldingFS{fs, &d.files}
	d.files.fs = d.fs
	d.memory = o.Memory
	d.reserve.configured = max(0, o.ReserveBytes)
	if err := d.open(); err != nil {
		if d.lock != nil {
			err = errors.Join(err, d.lock.Close())
		}
		return nil, fmt.Errorf("data directory %s: %w", path, err)
	}
	_ = d.Room() // Makes the reserve file if it fits. A full directory still serves reads.
	return d, nil
}

func (d *Dir) join(name string) string { return filepath.Join(d.path, name) }

func (d *Dir) open() (err error) {
	if err := vfs.MkdirAll(d.fs, d.path); err != nil {
		return err
	}
	d.lock, err = d.fs.Lock(d.join(lockName))
	if errors.Is(err, vfs.ErrLocked) {
		return fmt.Errorf("another broker is using it; stop that one, or set another log.dirs: %w", err)
	}
	if err != nil {
		return err
	}
	entries, err := d.fs.ReadDir(d.path)
	if err != nil {
		return err
	}
	if slices.Contains(entries, vfs.Entry{Name: reserveName}) {
		d.findReserve()
	}
	if err := d.loadIdentity(entries); err != nil {
		return err
	}
	if slices.Contains(entries, vfs.Entry{Name: replacingName, IsDir: true}) {
		if entries, err = d.recoverReplacements(); err != nil {
			return err
		}
	}
	d.wasClean = slices.Contains(entries, vfs.Entry{Name: cleanName})
	marks, err := d.loadCheckpoint()
	if err != nil {
		return err
	}
	d.wasClean = d.wasClean && marks != nil
	if err := errors.Join(d.fs.RemoveAll(d.join(cleanName)), d.fs.SyncDir(d.path)); err != nil {
		return err
	}
	for _, e := range entries {
		if id, ok := ParseLogName(e.Name); ok && e.IsDir {
			err = d.discover(id, marks[id.key()])
			if _, found := d.unopened[id.key()]; found {
				delete(marks, id.key())
			}
		} else if e.IsDir && strings.HasSuffix(e.Name, removedSuffix) {
			err = d.fs.RemoveAll(d.join(e.Name))
		}
		if err != nil {
			return err
		}
	}
	if d.wasClean && len(marks) > 0 {
		d.logger.Warn("partition directories have disappeared since the last shutdown", "dir", d.path, "count", len(marks))
	}
	maps.DeleteFunc(marks, func(_ logKey, m mark) bool { return m.synced == 0 }) // A power cut can take such a one.
	d.vanished = maps.Collect(maps.All(marks))                                   // Without the room that all marks took.
	return nil
}

// discover learns which log a partition's directory holds.
func (d *Dir) discover(id LogID, m mark) error {
	if !d.wasClean || m.incarnation == 0 {
		ls, err := d.listMarked(id.String(), m)
		if err != nil {
			return err
		}
		if ls.incarnation == 0 && ls.salvage && m.incarnation != 0 {
			ls.incarnation = m.incarnation // Recovery writes the id file again.
		}
		if ls.incarnation == 0 {
			if err := d.setAside(id.String()); !isFull(err) {
				return err
			}
			return nil // It is tried again if a log of that name is written to.
		}
		if ls.incarnation != m.incarnation {
			m = d.notes.furthest(mark{localID: ls.localID, incarnation: ls.incarnation})
		}
	}
	d.unopened[id.key()] = m
	return nil
}

// setAside clears away a directory that has no id file. A crash can do that to
// one that was never synced, but so can a person, so its contents are kept.
func (d *Dir) setAside(name string) error {
	entries, err := d.fs.ReadDir(d.join(name))
	if err != nil {
		return err
	}
	if len(entries) == 0 {
		return d.fs.RemoveAll(d.join(name))
	}
	return d.moveAside(name, "it has no .id file")
}

// moveAside durably moves a partition's directory under truncated/, and logs why.
func (d *Dir) moveAside(name, cause string) error {
	var to string
	err := d.essentially(func() (err error) {
		to, err = d.newTruncatedDir(name, time.Now())
		return err
	})
	if err != nil {
		return err
	}
	d.logger.Warn("moving a partition directory aside", "cause", cause, "from", d.join(name), "to", to)
	if err := d.fs.Rename(d.join(name), filepath.Join(to, name)); err != nil {
		return err
	}
	if err := errors.Join(d.fs.SyncDir(to), d.fs.SyncDir(d.path)); err != nil {
		return fmt.Errorf("%w: %w", errInDoubt, err)
	}
	return nil
}

// Path is where the directory is.
func (d *Dir) Path() string { return d.path }

// WasClean reports whether the last user closed the directory with every log
// synced. It is false for a new directory, which may stand in for a lost one.
// Vanished lists the logs that have gone since.
func (d *Dir) WasClean() bool { return d.wasClean }

// Vanished returns the logs that had records on disk at the last checkpoint, and whose directories or id files are gone.
// Restarts keep them until ForgetVanished.
func (d *Dir) Vanished() (ids []LogID) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for k, m := range d.vanished {
		ids = append(ids, LogID{k.topic, k.partition, m.localID})
	}
	return ids
}

// ForgetVanished leaves the vanished logs out of the next checkpoint.
func (d *Dir) ForgetVanished() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.vanished) > 0 {
		d.vanished = nil
		d.changed.Store(true)
	}
}

// List returns the logs that are on disk, open or not, by topic and partition.
func (d *Dir) List() []LogID {
	var ids []LogID
	d.eachMark(false, func(k logKey, m mark) { ids = append(ids, LogID{k.topic, k.partition, m.localID}) })
	slices.SortFunc(ids, LogID.Compare)
	return ids
}

// claim locks id's name, and returns what has that name now.
func (d *Dir) claim(id LogID) (l *Log, m mark, unopened bool, unlock func(), err error) {
	lock := &d.naming[maphash.Comparable(d.nameSeed, id.key())%uint64(len(d.naming))]
	lock.Lock()
	err = d.finishReplacement(id)
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		err = protocol.Errorf(kerr.NotLeaderForPartition, "%s: %w", id, ErrClosed)
	}
	m, unopened = d.unopened[id.key()]
	if l = d.logs[id.key()]; l != nil {
		m.localID = l.id.LocalID
	}
	return l, m, unopened, lock.Unlock, err
}

// Open returns a log, recovering it if it is on disk and doing no I/O if not.
// Opening an open log again sets its Config. A log of the same name with another
// LocalID must be removed first.
//
// A log opens with damage in it where it can. Where it cannot, the error wraps ErrDamaged. After any error Open can
// be called again.
func (d *Dir) Open(id LogID, cfg Config) (*Log, error) {
	l, err := d.openLog(id, cfg)
	if err == nil {
		l.reportDamage()
	}
	return l, err
}

func (d *Dir) openLog(id LogID, cfg Config) (*Log, error) {
	if id.Topic == "" || id.Partition < 0 || strings.ContainsAny(id.Topic, "/\\\x00") {
		return nil, fmt.Errorf("topic %q, partition %d cannot name a directory", id.Topic, id.Partition)
	}
	l, m, unopened, unlock, err := d.claim(id)
	defer unlock()
	switch {
	case err != nil:
		return nil, err
	case (l != nil || unopened) && m.localID != id.LocalID:
		return nil, protocol.Errorf(kerr.KafkaStorageError,
			"%s holds the log with local id %016x, not %016x", d.join(id.String()), m.localID, id.LocalID)
	case l != nil:
		l.SetConfig(cfg)
		return l, nil
	}
	l = &Log{dir: d, id: id, cfg: d.shareConfig(cfg)}
	if unopened {
		if err := l.recover(m); err != nil {
			retire(l.segments, false)
			return nil, l.storageError(err)
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.unopened, id.key())
	if unopened && len(d.unopened) == 0 {
		d.unopened = map[logKey]mark{} // A map keeps its room.
	}
	d.logs[id.key()] = l
	d.changed.Store(true)
	return l, nil
}

// Remove closes a log and durably deletes it, wholly or not at all. It does
// nothing if there is no such log, or if the name is now another LocalID's.
func (d *Dir) Remove(id LogID) error {
	l, m, onDisk, unlock, err := d.claim(id)
	defer unlock()
	if err != nil || l == nil && !onDisk || m.localID != id.LocalID {
		return err
	}
	if l != nil {
		l.close(true)
		retire(l.segments, true)
		onDisk = l.incarnation != 0
	}
	trash := d.join(fmt.Sprintf("%016x%s", rand.Uint64(), removedSuffix))
	if onDisk {
		err := d.essentially(func() error { return d.fs.Rename(d.join(id.String()), trash) })
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			d.forgetClosed(l)
			return err
		}
	}
	d.mu.Lock()
	delete(d.logs, id.key())
	delete(d.unopened, id.key())
	d.mu.Unlock()
	if !onDisk {
		return nil
	}
	d.changed.Store(true)
	d.mu.Lock()
	d.trash = append(d.trash, trash)
	d.mu.Unlock()
	return d.emptyTrash()
}

// forgetClosed turns a log that was closed for a removal that failed into one that can be opened, or removed, again.
func (d *Dir) forgetClosed(l *Log) {
	if l == nil {
		return
	}
	m := l.mark()
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.logs, l.id.key())
	d.unopened[l.id.key()] = m
	delete(d.kept, l.id.key())
	d.unrecovered = true
}

// emptyTrash deletes the directories of removed logs. Those that it fails for wait for the next checkpoint.
func (d *Dir) emptyTrash() error {
	d.mu.Lock()
	trash := d.trash
	d.trash = nil
	d.mu.Unlock()
	if len(trash) == 0 {
		return nil
	}
	err := d.fs.SyncDir(d.path)
	for err == nil && len(trash) > 0 {
		if err = d.fs.RemoveAll(trash[0]); err == nil {
			trash = trash[1:]
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.trash = append(d.trash, trash...)
	return err
}

// Disown moves a log that has not been opened under truncated/, and logs the cause.
func (d *Dir) Disown(id LogID, cause string) error {
	_, m, unopened, unlock, err := d.claim(id)
	defer unlock()
	if err != nil || !unopened || m.localID != id.LocalID {
		return err
	}
	if _, err = d.fs.Stat(d.join(id.String())); errors.Is(err, os.ErrNotExist) {
		d.logger.Warn("forgetting a partition directory that is gone", "cause", cause, "dir", d.join(id.String()))
		err = nil
	} else {
		err = d.moveAside(id.String(), cause)
	}
	if err != nil && !errors.Is(err, errInDoubt) {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.unopened, id.key())
	d.changed.Store(true)
	return err
}

// Close closes every log, syncs it, and unlocks the directory. It marks the
// shutdown as clean unless a log has failed, or was never recovered after a crash.
func (d *Dir) Close() error {
	for i := range d.naming {
		d.naming[i].Lock()
		defer d.naming[i].Unlock()
	}
	d.mu.Lock()
	again := d.closed
	d.closed = true
	clean := d.wasClean && !d.unrecovered || !d.anyUnopenedOnDisk()
	d.mu.Unlock()
	if again {
		return nil
	}
	logs := d.openLogs()
	for _, l := range logs {
		l.reconcileIfNeeded()
		_ = l.checkOpenNames() // The last chance to write a deleted file back. A failure takes the log offline.
		l.close(false)
	}
	err := d.Sync()
	for _, l := range logs {
		l.maintaining.Lock()
		if l.Err() == nil && l.unreconciled == nil {
			l.saveDamage()
			if failure := l.summarize(minSummaryBytes); !isFull(failure) { // The next start can do without summaries.
				err = cmp.Or(err, failure)
			}
		}
		l.maintaining.Unlock()
		clean = clean && l.Err() == nil && l.unreconciled == nil
		retire(l.segments, false)
	}
	d.files.unpinAll()
	d.saving.Lock()
	defer d.saving.Unlock()
	d.changed.Store(true)
	if err = errors.Join(err, d.checkpoint(false)); err == nil && clean {
		if err = vfs.WriteFile(d.fs, d.join(cleanName), nil); err == nil {
			err = d.fs.SyncDir(d.path)
		}
	}
	d.notes.close()
	return errors.Join(err, d.lock.Close())
}
