package storage

import (
	"errors"
	"math"
	"os"
	"time"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	// Open reads a last segment of less than minSummaryBytes faster than it
	// would read a summary, and 100,000 small logs are spared a file each.
	minSummaryBytes = 32 << 10
	// resummarizeBytes is how far an active segment's synced part may outgrow its summary.
	resummarizeBytes = 64 << 20
	// sweepInterval is how often idle producers and unused indexes are dropped.
	sweepInterval = time.Minute
)

// Sync makes everything that has been appended durable. It does not hold up appends.
func (l *Log) Sync() error {
	end := l.Offsets().End
	if err := l.checkUnsyncedNames(); err != nil {
		return err
	}
	return l.maintain(func() error { return l.syncTo(end) })
}

// syncTo raises the recovery point to at least offset, or to End. The caller
// holds maintaining.
func (l *Log) syncTo(offset int64) error {
	l.mu.Lock()
	var files []segment
	reached := l.synced
	newNames := false
	for _, s := range l.segments[holding(l.segments, l.synced):] {
		if reached >= offset {
			break
		}
		files = append(files, *s)
		reached = s.tip.end
		newNames = newNames || s.base >= l.synced
	}
	generation := l.generation
	gapsUnsynced := l.gapsUnsynced
	l.mu.Unlock()
	if len(files) == 0 {
		return nil
	}
	for _, s := range files {
		if err := s.sync(); err != nil {
			return l.failUnlessBusy(err)
		}
	}
	if newNames || gapsUnsynced {
		if err := l.dir.fs.SyncDir(l.path("")); err != nil {
			return l.failUnlessBusy(err)
		}
	}
	if err := l.syncRoot(); err != nil {
		return l.failUnlessBusy(err)
	}
	if gapsUnsynced {
		l.mu.Lock()
		l.gapsUnsynced = false
		l.mu.Unlock()
	}
	l.markSynced(generation, reached)
	return nil
}

// sync passes over a file that is known to be missing.
func (s *segment) sync() error {
	err := s.file.use(vfs.File.Sync)
	if len(s.holes) > 0 && errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}

func (l *Log) markSynced(generation, offset int64) {
	l.mu.Lock()
	advances := l.generation == generation && offset > l.synced && l.err == nil
	if advances {
		l.synced = offset
		l.rooted = true
		l.dir.changed.Store(true)
	}
	closed := l.closed // Then a checkpoint follows.
	l.mu.Unlock()
	if advances && !closed {
		l.note()
	}
}

// chores are what Upkeep has to do.
type chores struct{ roll, expire, flush, summarize, reconcile, damage, names bool }

// Upkeep rolls by age, flushes by time, syncs and summarizes rolled segments, forgets idle producers, and
// checks that open files still have their names. It is nearly free when nothing is due, and does nothing to a log
// that is closed or offline.
func (l *Log) Upkeep(now time.Time) error {
	nowMs := now.UnixMilli()
	due := l.chores(nowMs)
	if due.reconcile {
		l.reconcileIfNeeded()
	}
	if due.names {
		if err := l.checkOpenNames(); err != nil {
			return err
		}
	}
	if due.damage {
		defer l.reportDamage()
		if err := l.restoreHistory(); err != nil {
			return err
		}
	}
	if due.roll || due.expire {
		l.appending.Lock()
		l.mu.Lock()
		if s := l.active(); s != nil && l.aged(s, nowMs) {
			l.seal(s)
		}
		if due.expire {
			l.producers.expire(nowMs - l.cfg.ProducerExpiry.Milliseconds())
		}
		l.mu.Unlock()
		l.appending.Unlock()
	}
	if !due.roll && !due.flush && !due.summarize {
		return nil
	}
	return l.maintain(func() error {
		if due.flush {
			if err := l.syncTo(math.MaxInt64); err != nil {
				return err
			}
		}
		return l.summarize(resummarizeBytes)
	})
}

func (l *Log) chores(nowMs int64) (due chores) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || l.err != nil {
		return due
	}
	due.reconcile = l.unreconciled != nil
	due.damage = l.damageUnsaved || l.damageUnreported || l.canSeeAgain()
	interval := sweepInterval
	if l.cfg.ProducerExpiry > 0 {
		interval = min(interval, l.cfg.ProducerExpiry)
	}
	if since := nowMs - l.sweptMs; since >= interval.Milliseconds() || since < 0 {
		l.sweep(nowMs)
		due.names = true
		due.expire = l.cfg.ProducerExpiry > 0 && len(l.producers.byID) > 0
	}
	period := uint8(nowMs / nameCheckInterval.Milliseconds())
	if n := len(l.segments); n > 0 && l.segments[n-1].appended && (due.names || period != l.checkPeriod) {
		due.names = true
		l.segments[n-1].appended = false
		l.checkPeriod = period
	}
	if l.cfg.FlushInterval > 0 && l.synced < l.end && nowMs-l.flushedMs >= l.cfg.FlushInterval.Milliseconds() {
		due.flush = true
		l.flushedMs = nowMs
	}
	due.summarize = l.unsummarized
	if s := l.active(); s != nil {
		due.roll = l.aged(s, nowMs)
		due.summarize = due.summarize || l.synced == l.end && s.tip.pos-s.summarized >= resummarizeBytes
	}
	return due
}

// sweep dates the segments that Open could not, and drops the indexes that
// nobody has used since the last sweep. The caller holds mu.
func (l *Log) sweep(nowMs int64) {
	l.sweptMs = nowMs
	for _, s := range l.segments {
		if s.createdMs == 0 {
			s.createdMs = nowMs
			if s.firstTimestamp > 0 {
				s.createdMs = min(nowMs, s.firstTimestamp)
			}
		}
		if s.writtenMs == 0 {
			s.writtenMs = nowMs
		}
		if s.sealed && !s.used && s.summarized == s.tip.pos && len(s.index) > 0 {
			s.index = nil
			s.unloaded = true
		}
		s.used = false
	}
}

// summarize syncs each sealed segment that needs a summary, and writes that. The
// active segment gets one if it is synced and has grown by minGrowth. The caller
// holds maintaining.
func (l *Log) summarize(minGrowth int64) error {
	l.mu.Lock()
	var due []*summary
	var originals []*segment
	for i, s := range l.segments {
		growth := s.tip.pos - s.summarized
		// The checkpoint has the sum of a small last segment, unless the cleaner may have changed it.
		small := i == len(l.segments)-1 && s.tip.pos < minSummaryBytes && s.base >= l.cleanedTo && !s.unsummed
		if growth == 0 || small || !l.maySummarize(s) ||
			!s.sealed && (growth < minGrowth || l.synced < s.tip.end) {
			continue
		}
		sum := l.summaryOf(s)
		if !s.sealed {
			sum.producers = l.producers.encode()
		}
		due = append(due, sum)
		originals = append(originals, s)
	}
	l.unsummarized = false
	l.mu.Unlock()
	for i, sum := range due {
		err := l.syncTo(sum.tip.end)
		if err == nil {
			err = l.storageError(l.dir.noteFull(sum.write(l.dir.fs))) // It is only a cache, so the log stays healthy.
		}
		l.mu.Lock()
		s := originals[i]
		if err != nil {
			l.unsummarized = true
		} else {
			s.summarized = sum.summarized
			s.salt = sum.salt
			if s.summarized == s.tip.pos {
				s.producers = nil
			}
		}
		l.mu.Unlock()
		if err != nil {
			return err
		}
	}
	return nil
}

// maySummarize reports whether all that a summary of s would say is certain. The caller holds mu.
func (l *Log) maySummarize(s *segment) bool {
	return !s.hasGuess() && (l.blind == nil || s.tip.end <= l.blind.offset)
}

// dropSummary deletes the summary of s, after loading the index, and leaves it to Upkeep to write another.
// The caller holds maintaining.
func (l *Log) dropSummary(s *segment) error {
	err := l.checked(func() error {
		return l.viewing(s, func(v *view) error {
			l.mu.Lock()
			defer l.mu.Unlock()
			if s.unloaded { // A sweep has come between.
				s.index = withHoles(v.index, s.holes)
				s.unloaded = false
			}
			s.summarized = 0
			l.unsummarized = true
			return nil
		})
	})
	if err != nil {
		return err
	}
	return l.dir.fs.RemoveAll(s.summaryPath())
}

// summaryOf returns a snapshot of s and its share of the history. The caller holds mu.
func (l *Log) summaryOf(s *segment) *summary {
	return &summary{*s, l.epochsOf(s), l.abortedIn(s.base, s.tip.end)}
}

// epochsOf needs mu.
func (l *Log) epochsOf(s *segment) epochs { return l.epochs.before(s.tip.end).from(s.base) }

// RetainedFrom returns where retention by time and size would put Start now: the
// end of a segment, not above the high watermark. It changes nothing.
func (l *Log) RetainedFrom(now time.Time) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	from := l.start
	size := l.size
	cfg := l.cfg
	for _, s := range l.segments {
		newestMs := s.newestMs()
		tooOld := cfg.RetentionAge >= 0 && newestMs >= 0 && now.UnixMilli()-newestMs > cfg.RetentionAge.Milliseconds()
		tooMuch := cfg.RetentionBytes >= 0 && size-s.tip.pos >= cfg.RetentionBytes
		if !cfg.Delete || s.tip.end > l.highWatermark || !tooOld && !tooMuch {
			break
		}
		from = s.tip.end
		size -= s.tip.pos
	}
	return from
}

// newestMs is the largest timestamp in s or, without one, the time of the last
// write. It is -1 if that is not known yet.
func (s *segment) newestMs() int64 {
	if s.tip.maxTimestamp < 0 && s.writtenMs > 0 {
		return s.writtenMs
	}
	return s.tip.maxTimestamp
}
