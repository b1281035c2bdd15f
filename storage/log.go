package storage

import (
	"cmp"
	"errors"
	"path/filepath"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
)

var (
	// ErrOverlap is AppendAt's error for offsets that the log already has.
	ErrOverlap = errors.New("batch overlaps the log")
	// ErrDamaged is the error of stored bytes that are wrong, missing or unreadable. It comes with the code KAFKA_STORAGE_ERROR.
	ErrDamaged = errors.New("stored data is damaged")
	// ErrClosed is the error of a Log that was removed, or whose Dir was closed.
	// It comes with the code NOT_LEADER_OR_FOLLOWER, which sends a client elsewhere.
	ErrClosed = errors.New("the log is closed")
)

const defaultSegmentBytes = 1 << 30

// Config is a topic's settings. A zero SegmentAge, FlushMessages, FlushInterval,
// MaxCompactionLag or ProducerExpiry means never.
type Config struct {
	SegmentBytes int64 // 1 GiB if zero. One append is never split, so it can exceed this.
	SegmentAge   time.Duration

	FlushMessages int64
	FlushInterval time.Duration

	// Essential lets appends use the disk's reserve. It is for internal topics that a failover writes to.
	Essential bool
	// Coordinator lets appends use the first half of the reserve. It is for internal topics that clients can make grow.
	Coordinator bool

	Delete, Compact bool
	RetentionBytes  int64         // Negative for no limit.
	RetentionAge    time.Duration // Negative for no limit.

	DeleteRetention, MinCompactionLag, MaxCompactionLag time.Duration
	MinDirtyRatio                                       float64

	ProducerExpiry time.Duration
}

func (c *Config) segmentBytes() int64 {
	if c.SegmentBytes <= 0 {
		return defaultSegmentBytes
	}
	return c.SegmentBytes
}

// Offsets are a log's bounds at one moment. All but Start are exclusive.
type Offsets struct {
	Start, LastStable, HighWatermark, End int64
}

// A Log is one partition's batches. Every method is safe for concurrent use.
type Log struct {
	dir *Dir
	id  LogID

	// Locks, in the order in which they are taken. All but mu are held across I/O.
	cleaning    sync.Mutex // One compaction at a time.
	maintaining sync.Mutex // Syncs, and every change to files other than an append.
	appending   sync.Mutex
	mu          sync.Mutex // Guards all below.

	cfg           *Config    // Shared with other logs, and never changed.
	state                    // Changes only under maintaining too.
	history                  // Its producers change only under appending too.
	segments      []*segment // Only appended to or replaced, so a copy is a snapshot.
	size          int64
	end           int64
	highWatermark int64
	synced        int64        // The recovery point: every batch that ends at or below it is durable.
	incarnation   int64        // Tells this directory from earlier ones of the name; 0 until it exists.
	err           error        // Why the log is offline, until Revive.
	unreconciled  error        // The shortage that left the files different from memory, until reconcile succeeds.
	owed          func() error // The rest of a change that failed halfway. Guarded by appending, not mu.

	reshapes          uint32 // Counts the times that segments were removed, cut or replaced.
	rooted            bool   // The directory's own name is durable.
	unsummarized      bool   // A sealed segment may lack its summary.
	closed            bool
	removed           bool  // Set under maintaining.
	stateInDoubt      bool  // The state file may not be the one that memory implies. Guarded by maintaining, not mu.
	generationUnsaved bool  // Recovery has raised the generation, and the state file does not say so yet.
	everDamaged       bool  // A segment has, or has had, a hole.
	damageUnsaved     bool  // The damage file may not list the holes.
	damageUnreported  bool  // There are holes that have not been logged.
	hasGaps           bool  // The directory has the gaps file. Changes only under appending too.
	gapsUnsynced      bool  // That file's name may not be durable.
	checkPeriod       uint8 // The nameCheckInterval in which Upkeep last checked the files' names, counted modulo 256.

	flushedMs, sweptMs int64 // When Upkeep last did each.

	holds map[string]int64 // By holder: the offset beyond which nothing is compacted.
}

func (l *Log) path(name string) string { return filepath.Join(l.dir.path, l.id.String(), name) }

func (l *Log) newSegment(base int64) *segment {
	return newSegment(&handle{cache: &l.dir.files, path: l.path(segmentName(base, logSuffix))}, base)
}

// SetConfig replaces the log's settings.
func (l *Log) SetConfig(cfg Config) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cfg = l.dir.shareConfig(cfg)
}

// shareConfig returns one copy of the settings for all the logs that are given them in a row, as a topic's are.
func (d *Dir) shareConfig(cfg Config) *Config {
	shared := d.lastConfig.Load()
	if shared == nil || *shared != cfg {
		shared = new(cfg)
		d.lastConfig.Store(shared)
	}
	return shared
}

// Err returns the failed write or fsync that took the log offline, if any. It
// lasts until Revive succeeds; what the log holds can still be read.
func (l *Log) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// Size is the number of bytes in the log's segments.
func (l *Log) Size() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.size
}

// Offsets returns the log's bounds.
func (l *Log) Offsets() Offsets {
	l.mu.Lock()
	defer l.mu.Unlock()
	return Offsets{l.start, l.lastStable(), l.highWatermark, l.end}
}

func (l *Log) lastStable() int64 { return max(l.start, l.firstUnstable(l.highWatermark)) }

// SetHighWatermark raises the high watermark to offset, or to End if that is lower.
func (l *Log) SetHighWatermark(offset int64) (moved bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if offset = min(offset, l.end); offset <= l.highWatermark {
		return false
	}
	l.highWatermark = offset
	l.settle(offset)
	l.dir.changed.Store(true)
	return true
}

// CleanedTo is the offset below which the cleaner may have acted. It is durable
// before the cleaner acts.
func (l *Log) CleanedTo() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.cleanedTo
}

// setSegments publishes a list that differs by more than an append. The caller holds mu.
func (l *Log) setSegments(segments []*segment) {
	l.segments = segments
	l.size = 0
	for _, s := range segments {
		l.size += s.tip.pos
	}
	l.reshapes++
	l.damageUnsaved = l.everDamaged
	l.dir.changed.Store(true)
}

// active returns the segment that takes appends, or nil. The caller holds mu.
func (l *Log) active() *segment {
	if n := len(l.segments); n > 0 && !l.segments[n-1].sealed {
		return l.segments[n-1]
	}
	return nil
}

// writable returns the reason that the log's files must not change, if any.
func (l *Log) writable() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return l.closedError()
	}
	return cmp.Or(l.err, l.unreconciled)
}

func (l *Log) closedError() error {
	return protocol.Errorf(kerr.NotLeaderForPartition, "%s: %w", l.id, ErrClosed)
}

func (l *Log) storageError(err error) error {
	if err == nil {
		return nil
	}
	return protocol.Errorf(kerr.KafkaStorageError, "%s: %w", l.id, err)
}

// exclusively runs do while nothing else changes the log's files.
func (l *Log) exclusively(do func() error) error {
	return l.maintain(func() error {
		l.appending.Lock()
		defer l.appending.Unlock()
		if err := l.writable(); err != nil {
			return err
		}
		return do()
	})
}

// maintain runs do while nothing but appends changes the log's files.
func (l *Log) maintain(do func() error) error {
	l.reconcileIfNeeded()
	l.maintaining.Lock()
	defer l.maintaining.Unlock()
	if err := l.writable(); err != nil {
		return err
	}
	return do()
}

// close waits for changes under way, and refuses all later ones.
func (l *Log) close(removed bool) {
	l.maintaining.Lock()
	defer l.maintaining.Unlock()
	l.appending.Lock()
	defer l.appending.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.removed = l.removed || removed
}

func retire(segments []*segment, readable bool) {
	for _, s := range segments {
		s.file.retire(readable)
	}
}
