package storage

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	baseDigits = 20
	tmpSuffix  = ".tmp"
)

// parseSegmentName recognizes the names of segments and their summaries.
func parseSegmentName(name string) (base int64, suffix string, ok bool) {
	if len(name) <= baseDigits {
		return 0, "", false
	}
	n, err := strconv.ParseUint(name[:baseDigits], 10, 63)
	suffix = name[baseDigits:]
	return int64(n), suffix, err == nil && (suffix == logSuffix || suffix == summarySuffix)
}

// A listing is the files in a log's directory.
type listing struct {
	localID     uint64
	incarnation int64 // 0 if the id file is missing.
	hasState    bool
	salvage     bool
	bases       []int64 // Of the segments, rising.
	summaries   []int64
	temporary   []string
}

func listLog(fs vfs.FS, path string) (ls listing, err error) {
	entries, err := fs.ReadDir(path)
	for _, e := range entries {
		base, suffix, ok := parseSegmentName(e.Name)
		switch {
		case ok && suffix == logSuffix:
			ls.bases = append(ls.bases, base)
		case ok:
			ls.summaries = append(ls.summaries, base)
		case e.Name == stateName:
			ls.hasState = true
		case e.Name == salvageName:
			ls.salvage, ls.temporary = true, append(ls.temporary, e.Name)
		case strings.HasSuffix(e.Name, tmpSuffix):
			ls.temporary = append(ls.temporary, e.Name)
		case strings.HasSuffix(e.Name, ".id"):
			id, incarnation, _ := strings.Cut(strings.TrimSuffix(e.Name, ".id"), "-")
			a, errA := strconv.ParseUint(id, 16, 64)
			b, errB := strconv.ParseUint(incarnation, 16, 63)
			if errA == nil && errB == nil {
				ls.localID, ls.incarnation = a, int64(b)
			}
		}
	}
	return ls, err
}

// A recovery builds a Log, which nobody else can see yet, from its files.
type recovery struct {
	*Log
	listing listing
	// current says that the history's producers are those as of End. Taking a
	// segment from its summary leaves them behind.
	current bool
}

// recover reads the log's directory. It trusts summaries, and checks the CRC of
// every batch that none covers. Where the batches stop making sense:
//
//	above all that is known to be synced   a torn tail, which is cut
//	below it, with a salvage file          the rest is saved and cut
//	below it otherwise                     an error, and no segment changes
func (l *Log) recover(m mark) error {
	r := recovery{Log: l}
	if err := r.loadState(m); err != nil {
		return err
	}
	var damage *damageError
	err := r.loadSegments()
	if errors.As(err, &damage) {
		err = r.repair(damage)
	}
	if err != nil {
		return err
	}
	if err := r.catchUp(); err != nil {
		return err
	}
	if err := r.removeLeftovers(r.listing); err != nil {
		return err
	}
	r.finish()
	if !r.stateInDoubt {
		return nil
	}
	err = r.tidy()
	if isFull(err) {
		r.markBeforeRecovery = &m
		_ = r.fail(err) // The log can be read meanwhile, and writers get the error.
		return nil
	}
	return err
}

func (r *recovery) loadState(m mark) (err error) {
	fs, dir := r.dir.fs, r.path("")
	if r.listing, err = listLog(fs, dir); err != nil {
		return err
	}
	if r.listing.incarnation == 0 || r.listing.localID != r.id.LocalID {
		return fmt.Errorf("%s lacks the .id file for local id %016x", dir, r.id.LocalID)
	}
	r.incarnation = r.listing.incarnation
	var f stateFile
	if r.listing.hasState {
		if f, err = loadState(fs, r.path(stateName)); err != nil {
			return err
		}
		r.rooted = true
		if !r.dir.wasClean {
			err = fs.SyncDir(dir) // The last process may have died between the rename and this.
		}
		if err == nil && f.cut != nil {
			r.stateInDoubt = true // It still holds the cut, until finish saves it.
			if err = r.cutFiles(*f.cut); err == nil {
				r.listing, err = listLog(fs, dir)
			}
		}
	}
	if m.incarnation == r.incarnation && m.generation > f.generation {
		return fmt.Errorf("%s is missing or out of date", r.path(stateName))
	} else if m.incarnation == r.incarnation && m.generation == f.generation {
		f.highWatermark, f.synced = max(f.highWatermark, m.highWatermark), max(f.synced, m.synced)
	}
	r.state, r.epochs, r.highWatermark, r.synced, r.end = f.state, f.epochs, f.highWatermark, f.synced, f.firstBase
	return err
}

func (r *recovery) missing(upTo int64) error {
	path, pos := r.path(segmentName(r.end, logSuffix)), int64(0)
	if n := len(r.segments); n > 0 {
		path, pos = r.segments[n-1].file.path, r.segments[n-1].tip.pos
	}
	return &damageError{path, pos, fmt.Errorf("offsets %d to %d should follow, in this file or the next, but are missing", r.end, upTo-1)}
}

func (r *recovery) loadSegments() error {
	for i, base := range r.listing.bases {
		switch {
		case base < r.end && r.end <= r.snapshotAt:
			continue // It was deleted, or merged into the segment before it.
		case base < r.end:
			return fmt.Errorf("%s overlaps the segment before it, which ends at %d", r.path(segmentName(base, logSuffix)), r.end)
		case base > r.end:
			return r.missing(base)
		}
		if s := r.active(); s != nil {
			s.sealed = true
			if s.summarized < s.tip.pos {
				r.seal(s)
			}
		}
		if err := r.loadSegment(base, i == len(r.listing.bases)-1); err != nil {
			return err
		}
	}
	if r.end < r.synced {
		return r.missing(r.synced)
	}
	return nil
}

// summary returns the summary of a blank segment, or nil if it has no sound one.
func (r *recovery) summary(blank *segment) (*summary, error) {
	if _, ok := slices.BinarySearch(r.listing.summaries, blank.base); !ok {
		return nil, nil
	}
	sum, err := readSummary(r.dir.fs, blank)
	if isUnsound(err) {
		return nil, nil
	}
	return sum, err
}

// loadSegment adds as much of a segment as is sound.
func (r *recovery) loadSegment(base int64, last bool) (err error) {
	s := r.newSegment(base)
	defer func() {
		if len(r.segments) == 0 || r.segments[len(r.segments)-1] != s {
			s.file.retire(false)
		}
	}()
	var size int64
	if err := s.file.use(func(f vfs.File) (err error) { size, err = f.Size(); return err }); err != nil {
		return err
	}
	sum, err := r.summary(s)
	if err != nil {
		return err
	}
	if sum != nil {
		r.synced = max(r.synced, sum.tip.end)
	}
	if sum != nil && size >= sum.tip.pos {
		if err := r.adopt(s, sum, last || size > sum.tip.pos); err != nil {
			return err
		}
		if size == s.tip.pos {
			return nil
		}
	}
	if err := r.catchUp(); err != nil {
		return err
	}
	adopted := s.tip.pos > 0
	err = s.replay(size, &r.history, true)
	if s.tip.pos > 0 && !adopted {
		r.segments = append(r.segments, s)
	}
	r.end = s.tip.end
	r.settle(r.highWatermark)
	r.current = r.end != r.snapshotAt // The state file knows better than a compacted segment.
	if size == 0 {
		return &damageError{s.file.path, 0, io.ErrUnexpectedEOF}
	}
	return err
}

func (r *recovery) adopt(s *segment, sum *summary, mayGrow bool) error {
	*s = sum.segment
	if mayGrow && s.unloaded {
		if err := s.loadIndex(r.dir.fs); err != nil {
			return err
		}
	}
	for _, e := range sum.epochs {
		r.epochs.observe(e.epoch, e.start)
	}
	r.aborted = append(r.aborted, sum.aborted...)
	r.segments, r.end, r.current = append(r.segments, s), s.tip.end, false
	return nil
}

func (r *recovery) catchUp() (err error) {
	if !r.current {
		r.producers, err = r.producersAt(r.segments)
		r.current = true
	}
	return err
}

func (r *recovery) repair(damage *damageError) error {
	synced := r.end < r.synced
	for _, base := range r.listing.summaries {
		if base < r.end {
			continue
		}
		sum, err := r.summary(r.newSegment(base))
		if err != nil {
			return err
		}
		synced = synced || sum != nil
	}
	if synced && r.listing.salvage {
		return r.salvage(damage)
	} else if synced {
		return fmt.Errorf("%w; to copy the partition from another replica that is in sync, delete its directory; "+
			"to keep what precedes the damage, create the file %s; then restart", damage, r.path(salvageName))
	}
	r.dir.logger.Warn("cutting a tail that was being written when the broker stopped",
		"partition", r.id.String(), "end", r.end, "file", damage.path, "byte", damage.pos, "cause", damage.cause.Error())
	return r.cutTail()
}

// cutTail drops everything after the last sound batch.
func (r *recovery) cutTail() error {
	c := cut{base: r.firstBase}
	if n := len(r.segments); n > 0 {
		if err := r.catchUp(); err != nil {
			return err
		}
		s := r.segments[n-1]
		if s.unloaded {
			if err := s.loadIndex(r.dir.fs); err != nil {
				return err
			}
		}
		c, s.summarized, s.sealed, s.producers = cut{s.base, s.tip.pos}, 0, false, nil
	}
	return r.cutFiles(c)
}

// removeLeftovers deletes the files that belong to no segment of the log.
func (l *Log) removeLeftovers(ls listing) error {
	names := ls.temporary
	for suffix, bases := range map[string][]int64{logSuffix: ls.bases, summarySuffix: ls.summaries} {
		for _, base := range bases {
			if i := holding(l.segments, base); i == len(l.segments) || l.segments[i].base != base {
				names = append(names, segmentName(base, suffix))
			}
		}
	}
	for _, name := range names {
		if err := l.dir.fs.RemoveAll(l.path(name)); err != nil {
			return err
		}
	}
	if len(names) == 0 {
		return nil
	}
	return l.dir.fs.SyncDir(l.path(""))
}

// finish squares the state file, which may speak of lost batches, with the segments.
func (r *recovery) finish() {
	r.setSegments(r.segments)
	if s := r.active(); s != nil && s.tip.end <= r.snapshotAt {
		r.seal(s)
	}
	r.rooted = r.rooted || r.synced > 0
	if r.end < r.start || r.end == r.start && len(r.segments) > 0 {
		retire(r.segments, false)
		plan := r.planEmpty(r.start, r.epochs.before(r.start))
		plan.next.generation = r.generation + 1
		r.state = plan.next.state
		r.history = plan.history
		r.end, r.synced, r.highWatermark = r.start, r.start, r.start
		r.setSegments(nil)
		r.stateInDoubt = true // Once it is saved, the files are leftovers.
		return
	}
	r.aborted = r.abortedIn(r.start, r.end)
	kept := r.epochs.before(r.end)
	lost := r.highWatermark > r.end || len(kept) < len(r.epochs)
	r.highWatermark, r.epochs = max(r.start, min(r.highWatermark, r.end)), kept
	r.settle(r.highWatermark)
	if lost {
		// Or the next recovery would apply the old values to new batches.
		r.generation++
		r.stateInDoubt = true
	}
}
