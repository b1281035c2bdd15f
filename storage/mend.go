package storage

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

// ErrMismatch is Mend's error for a copy whose batches cannot stand in for the damaged ones.
var ErrMismatch = errors.New("the copy does not match what the log had")

const (
	fetchedName = "fetched" + tmpSuffix // The copy's batches for a hole, as they came.
	mendedName  = "mended" + tmpSuffix  // A segment with them in the place of the hole.
)

// A mending replaces one hole.
type mending struct {
	placedHole
	log        *Log
	read       func(offset int64) ([]byte, error)
	generation int64
	start      int64
	epochs     epochs
	unsummed   bool
	endsFile   bool // The hole is the last thing in its segment.

	fetched    *handle
	got        point          // After the fetched batches, had they been written at from as they came.
	stampedSum uint64         // What got.sum would be had they this log's epochs.
	records    int64          // In all of them.
	gapless    bool           // They begin where the hole does, or at the start, and leave no offset out.
	markers    map[int64]bool // The offsets of their markers.
	hasHorizon bool           // A cleaner has rewritten one of them to date its tombstones or marker.
	unrelated  bool           // One of them cannot be what a cleaner left of the batch whose header is known.
	keepEpochs bool           // They came with the epochs that they had here.
}

// Mend replaces the damage in a range with the batches of a sound copy, after saving the damaged bytes under
// truncated/. Read returns the copy's whole batches from the one that holds offset, or the next, or none at its end.
// It is called with no lock held that appends or reads need.
//
// The batches get this log's epochs, and must be the ones that were lost as far as the sums can tell. A compacted log
// also takes fewer records, if no deleted key comes back and no transaction loses its marker. Otherwise the error wraps
// ErrMismatch. An error of read is returned as it is. After an error or a crash, each damaged range is as it was or
// mended. A range that is no longer damaged is left alone.
func (l *Log) Mend(d Damage, read func(offset int64) ([]byte, error)) error {
	defer l.reportDamage()
	l.cleaning.Lock()
	defer l.cleaning.Unlock()
	l.reconcileIfNeeded()
	if err := l.checkNames(l.allSegments(), true); err != nil { // A mend writes by name.
		return err
	}
	to := max(d.EndOffset, d.StartOffset+1)
	for from := d.StartOffset; from < to; {
		if err := l.writable(); err != nil {
			return err
		}
		m := l.planMending(from, to)
		if m == nil {
			break
		}
		m.read = read
		if err := m.run(); err != nil {
			return err
		}
		from = max(m.to.end, m.from.end+1)
	}
	return l.restoreHistory()
}

func (l *Log) planMending(from, to int64) *mending {
	l.mu.Lock()
	defer l.mu.Unlock()
	holes := l.holesIn(from, to)
	if len(holes) == 0 {
		return nil
	}
	h := holes[0]
	return &mending{
		placedHole: h, log: l, generation: l.generation, start: l.start, epochs: l.epochs,
		unsummed: h.segment.unsummed, endsFile: h.to.pos == h.segment.tip.pos, markers: map[int64]bool{},
	}
}

func (m *mending) run() (err error) {
	l := m.log
	if sound, err := l.recheck(m.placedHole); sound || err != nil {
		return l.storageError(err)
	}
	m.fetched = &handle{cache: &l.dir.files, path: l.path(fetchedName)}
	defer func() {
		m.fetched.retire(false)
		l.maintaining.Lock()
		defer l.maintaining.Unlock()
		if !l.closed { // The name is someone else's once the log is removed.
			err = errors.Join(err, l.dir.fs.RemoveAll(m.fetched.path))
		}
	}()
	if err := m.fetch(); err != nil {
		return err
	}
	exact, err := m.judge()
	if err != nil {
		return err
	}
	return l.exclusively(func() error {
		if !m.isCurrent() {
			return l.storageError(errors.New("the log changed while it was being mended; try again"))
		}
		if err := m.saveDamagedBytes(); err != nil {
			return l.storageError(err)
		}
		if exact {
			return m.restoreInPlace()
		}
		return m.rewriteSegment()
	})
}

// isCurrent reports whether the hole is as it was planned for. The caller holds maintaining.
func (m *mending) isCurrent() bool {
	l := m.log
	l.mu.Lock()
	defer l.mu.Unlock()
	same := func(h hole) bool { return h.from == m.from && h.to == m.to }
	return l.generation == m.generation && l.has(m.segment) && slices.ContainsFunc(m.segment.holes, same)
}

// eachCopied visits the copy's batches that end above from and begin below to.
func (m *mending) eachCopied(from, to int64, visit func(batch.Batch) error) error {
	for from < to {
		data, err := m.read(from)
		if err != nil {
			return err
		}
		before := from
		for b := range batch.All(data) {
			if err := errors.Join(b.Check(), checkOffsets(b, -1, true)); err != nil {
				return fmt.Errorf("mend %s: the copy is damaged too, at offset %d: %w", m.log.id, from, err)
			}
			if b.BaseOffset() >= to {
				return nil
			}
			if b.EndOffset() <= from {
				continue
			}
			if err := visit(b); err != nil {
				return err
			}
			from = b.EndOffset()
		}
		if from == before {
			// That says nothing of what it will hold, so it is no mismatch.
			return fmt.Errorf("mend %s: the copy has no whole batch from offset %d on", m.log.id, from)
		}
	}
	return nil
}

// fetch writes the copy's batches for the hole to a file, and notes what judge needs to know of them.
func (m *mending) fetch() error {
	l := m.log
	var f vfs.File
	err := l.maintain(func() (err error) {
		f, err = m.fetched.acquire(overwrite)
		return l.storageError(l.dir.noteFull(err))
	})
	if err != nil {
		return err
	}
	defer m.fetched.release()
	w := bufio.NewWriter(l.copyWriter(io.NewOffsetWriter(f, 0)))
	m.got = m.from
	m.stampedSum = m.from.sum
	m.gapless = true
	err = m.eachCopied(max(m.from.end, m.start), m.to.end, func(b batch.Batch) error {
		if b.EndOffset() > m.to.end || checkOffsets(b, m.got.end, m.got.pos == 0) != nil {
			return m.mismatch("its batch of offsets %d to %d does not fit", b.BaseOffset(), b.LastOffset())
		}
		m.gapless = m.gapless && b.BaseOffset() <= max(m.got.end, m.start)
		m.got = m.got.after(b)
		m.records += int64(b.Count())
		if _, ok := b.Marker(); ok {
			m.markers[b.LastOffset()] = true
		}
		_, hasHorizon := b.DeleteHorizon()
		m.hasHorizon = m.hasHorizon || hasHorizon
		m.unrelated = m.unrelated || m.header != nil && !mayBeCleanedFrom(b, m.header)
		header := slices.Clone(b[:batch.HeaderSize])
		m.stamp(header)
		m.stampedSum += headerSum(header)
		_, err := w.Write(b)
		return l.storageError(err)
	})
	if err != nil {
		return err
	}
	return l.storageError(w.Flush())
}

// stamp gives a batch of the copy the epoch that it had here.
func (m *mending) stamp(b batch.Batch) {
	own := m.epochs.of(b)
	next := m.epochs.before(m.to.end + 1).last()
	switch {
	case m.keepEpochs:
	case m.header != nil:
		b.SetLeaderEpoch(m.header.LeaderEpoch())
	case m.guessed && (own < 0 && next < 0 || own <= b.LeaderEpoch() && b.LeaderEpoch() <= next):
		// An epoch may have begun inside the hole, and only the copy knows where.
	case own < 0:
		b.SetLeaderEpoch(next) // The hole begins the log.
	default:
		b.SetLeaderEpoch(own)
	}
}

func (m *mending) mismatch(format string, args ...any) error {
	return fmt.Errorf("mend offsets %d to %d of %s: %w: %s", m.from.end, m.to.end-1, m.log.id, ErrMismatch, fmt.Sprintf(format, args...))
}

// judge refuses the fetched batches, or says whether they are exactly the lost bytes.
func (m *mending) judge() (exact bool, err error) {
	l := m.log
	sameSize := m.got.pos == m.to.pos
	if sameSize && m.got.end == m.to.end && !m.guessed {
		if m.unsummed || m.stampedSum == m.to.sum {
			return true, nil
		}
		if m.got.sum == m.to.sum {
			m.keepEpochs = true
			return true, nil
		}
	}
	l.mu.Lock()
	compacted := l.cfg.Compact
	cleanedTo := l.cleanedTo
	l.mu.Unlock()
	whole := m.gapless && m.got.end == m.to.end
	switch {
	case m.endsFile && m.got.end != m.to.end:
		return false, m.mismatch("it has no batch that ends at %d, as the segment does", m.to.end)
	case m.guessed && sameSize, m.from.end == m.to.end, m.unsized && whole && !compacted:
		return false, nil // Nothing more is known of what was there.
	case m.unsized && m.records == m.to.end-m.from.end && m.from.end >= cleanedTo:
		return false, nil // Neither log has compacted these offsets.
	case m.from.end < m.start && whole && !compacted:
		return false, m.checkNoTxnIsOpen() // The batches below the start were not asked for.
	case !compacted || !m.looksCompacted():
		return false, m.mismatch("its batches are not the ones that were written here")
	case m.from.end < cleanedTo && m.mayHaveMore():
		return false, m.mismatch("it may have records that compaction has removed here")
	}
	if err := m.checkNoTxnIsOpen(); err != nil {
		return false, err
	}
	return false, m.checkNoKeyComesBack()
}

// saveDamagedBytes needs maintaining.
func (m *mending) saveDamagedBytes() error {
	l := m.log
	size, err := fileSize(l.dir.fs, m.path)
	if errors.Is(err, os.ErrNotExist) || err == nil && size <= m.from.pos {
		return nil
	}
	if err != nil {
		return err
	}
	damaged := discard{path: m.path, pos: m.from.pos, size: min(m.size(), size-m.from.pos)}
	saved, err := l.saveDiscards([]discard{damaged}, time.Now())
	if err == nil {
		l.dir.logger.Warn("mending damage from a copy", "partition", l.id.String(), "saved", saved, "cause", m.err().Error())
	}
	return err
}

// writeFetched writes the fetched batches with their epochs, and extends out over them unless that is nil.
func (m *mending) writeFetched(to io.Writer, out *segment) error {
	w := bufio.NewWriterSize(to, int(min(bulkWindow, m.got.pos-m.from.pos)))
	err := m.fetched.scan(0, m.got.pos-m.from.pos, bulkWindow, func(sc *scanner, b batch.Batch) (_ bool, err error) {
		if b, err = sc.whole(b); err != nil {
			return false, err
		}
		m.stamp(b)
		if out != nil {
			out.extend(b)
		}
		_, err = w.Write(b)
		return true, err
	})
	if err != nil {
		return err
	}
	return w.Flush()
}

// restoreInPlace writes the lost bytes back. Nobody reads them until the hole is forgotten, and a crash leaves
// bytes that the same sums find damaged or sound.
func (m *mending) restoreInPlace() error {
	l := m.log
	f, err := l.dir.fs.OpenFile(m.path, readWrite|os.O_CREATE)
	if err != nil {
		return l.refuse(err)
	}
	if err = m.writeFetched(io.NewOffsetWriter(f, m.from.pos), nil); err != nil {
		err = l.storageError(l.dir.noteFull(err))
	} else {
		err = l.failUnlessBusy(f.Sync())
	}
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	if err := l.dir.fs.SyncDir(l.path("")); err != nil { // The file may be new.
		return l.failUnlessBusy(err)
	}
	m.segment.file.reopen()
	sound, err := l.recheck(m.placedHole)
	if err == nil && !sound {
		err = fmt.Errorf("it was written again, and still: %w", m.err())
	}
	return l.storageError(err)
}

// rewriteSegment replaces the segment with one that has the fetched batches in the place of the hole.
func (m *mending) rewriteSegment() error {
	l := m.log
	s := m.segment
	if err := l.syncTo(l.end); err != nil {
		return err
	}
	l.mu.Lock()
	if !s.sealed {
		l.seal(s)
	}
	l.mu.Unlock()
	var out *segment
	err := l.checked(func() error {
		return l.viewing(s, func(v *view) error {
			out = v.blankCopy(l.newSegment(s.base).file)
			out.producers = v.producers
			return l.writeCopy(l.path(mendedName), v.tip.pos, func(w io.Writer) error { return m.splice(v, w, out) })
		})
	})
	if err != nil {
		return l.storageError(err)
	}
	out.unsummed = m.unsummed && len(out.holes) > 0
	if err := m.createIfMissing(); err != nil {
		return l.refuse(err)
	}
	// A crash may leave either file, so the checkpoint must have the sums of both.
	l.mu.Lock()
	if !out.unsummed && !out.hasGuess() {
		s.replacement = &out.tip
	}
	l.mu.Unlock()
	l.dir.changed.Store(true)
	if err := l.dir.Checkpoint(); err != nil {
		return l.storageError(err)
	}
	l.mu.Lock()
	dropped := map[int64]bool{}
	for _, a := range l.abortedIn(m.from.end, m.to.end) {
		dropped[a.LastOffset] = !m.markers[a.LastOffset]
	}
	l.mu.Unlock()
	return l.swap(holding(l.segments, s.base), 1, mendedName, out, dropped)
}

// splice writes the segment's bytes with the fetched batches in the place of the hole, and makes out describe them.
func (m *mending) splice(v *view, to io.Writer, out *segment) error {
	w := bufio.NewWriterSize(to, bulkWindow)
	err := v.walk(v.origin(), v.tip, bulkWindow, visitor{
		batch: func(sc *scanner, b batch.Batch, _ point) (_ bool, err error) {
			if b, err = sc.whole(b); err == nil {
				out.extend(b)
				_, err = w.Write(b)
			}
			return true, err
		},
		hole: func(h hole) (bool, error) {
			if h.from == m.from && h.to == m.to {
				return true, m.writeFetched(w, out)
			}
			out.skip(h)
			return true, v.file.copyRaw(w, h.from.pos, h.size())
		},
	})
	if err != nil {
		return err
	}
	return w.Flush()
}

// createIfMissing gives swap a file to hold open.
func (m *mending) createIfMissing() error {
	f, err := m.log.dir.fs.OpenFile(m.path, readWrite|os.O_CREATE)
	if err != nil {
		return err
	}
	return f.Close()
}
