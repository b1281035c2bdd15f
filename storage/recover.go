package storage

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"

	"github.com/kmirror/kmirror/storage/vfs"
)

// A recovery builds a Log, which nobody else can see yet, from its files.
type recovery struct {
	*Log
	listing listing
	anchors []anchor
	// current says that the history's producers are those as of End. Taking a
	// segment from its summary leaves them behind.
	current bool

	summariesRead   bool     // The recovery point has been raised by every summary.
	endsInGap       bool     // The last batch that was read began above the end of the one before, and rightly so.
	torn            error    // Why the log ends before its files do, if it does.
	surplus         []cut    // Sealed files that have bytes after their last batch.
	rangesToRecheck []Damage // Offsets to check although a summary covers them.
}

// recover reads the log's directory. It trusts summaries, and checks every batch that none covers. Where the batches
// stop making sense:
//
//	below the recovery point                 a hole; nothing is cut
//	from there to the high watermark         a hole, unless the files just end there, which is a lost tail
//	from the high watermark on               a torn tail, unless sound batches follow bytes that no lost write explains
//
// A lost or torn tail is saved under truncated/, and cut.
func (l *Log) recover(m mark) error {
	r := recovery{Log: l}
	if err := r.loadState(m); err != nil {
		return err
	}
	if err := r.loadSegments(); err != nil {
		return err
	}
	if err := r.catchUp(); err != nil {
		return err
	}
	if s := r.active(); s != nil {
		if err := r.loadIndex(s); err != nil { // Appends extend it.
			return err
		}
	}
	if err := r.planRepairs(); err != nil {
		return err
	}
	r.finish()
	if err := r.checkSuspects(); err != nil {
		return err
	}
	err := r.repairFiles()
	if isFull(err) {
		_ = r.fail(err) // The log can be read meanwhile, and writers get the error.
		return nil
	}
	if err != nil || !r.listing.salvage {
		return err
	}
	return r.salvage()
}

func (r *recovery) repairFiles() error {
	if r.endsInGap && !r.hasGaps { // A release without the gaps file wrote it.
		if err := r.announceGaps(); err != nil {
			return err
		}
	}
	if r.stateInDoubt || r.owed != nil {
		return r.reconcile()
	}
	return r.removeLeftovers(r.listing)
}

func (r *recovery) loadState(m mark) (err error) {
	r.listing, err = r.dir.listMarked(r.id.String(), m)
	if errors.Is(err, os.ErrNotExist) {
		return r.vanishedError(m)
	}
	if err != nil {
		return err
	}
	r.hasGaps = r.listing.hasGaps
	r.gapsUnsynced = r.hasGaps && !r.dir.wasClean
	if r.listing.incarnation == 0 || r.listing.localID != r.id.LocalID {
		if err := r.salvageID(m); err != nil {
			return err
		}
	}
	r.incarnation = r.listing.incarnation
	if m.incarnation != r.incarnation {
		m = mark{}
	}
	f, err := r.readState(m)
	if err == nil && r.listing.salvage && !r.listing.hasState && len(r.listing.bases) == 0 {
		err = fmt.Errorf("%w: %s has no segments", ErrDamaged, r.path("")) // The log goes on from where it ended.
	}
	if errors.Is(err, ErrDamaged) {
		f, err = r.salvageState(m, err)
	}
	if err != nil {
		return err
	}
	if m.generation == f.generation {
		f.highWatermark = max(f.highWatermark, m.highWatermark)
		f.synced = max(f.synced, m.synced)
		r.anchors = m.anchors
	}
	r.state = f.state
	r.epochs = f.epochs
	r.highWatermark = f.highWatermark
	r.synced = f.synced
	r.end = f.firstBase
	return nil
}

// readState reads the state file, and carries out the cut that it may hold.
func (r *recovery) readState(m mark) (f stateFile, err error) {
	if r.listing.hasState {
		if f, err = loadState(r.dir.fs, r.path(stateName)); err != nil {
			return f, err
		}
		r.rooted = true
		if !r.dir.wasClean {
			// The last process may have died between the rename and this.
			if err := r.dir.fs.SyncDir(r.path("")); err != nil {
				return f, err
			}
		}
	}
	if m.generation > f.generation {
		return f, fmt.Errorf("%w: %s is missing or out of date", ErrDamaged, r.path(stateName))
	}
	if f.cut == nil {
		return f, nil
	}
	r.stateInDoubt = true // It holds the cut until it is saved again.
	if err := r.cutFiles(*f.cut); err != nil {
		return f, err
	}
	r.listing, err = r.dir.listMarked(r.id.String(), m)
	return f, err
}

func (r *recovery) loadSegments() error {
	bases, err := r.segmentBases()
	if err != nil {
		return err
	}
	for r.torn == nil {
		for ; len(bases) > 0 && bases[0] < r.end; bases = bases[1:] {
			// At or below snapshotAt it was deleted, or merged into the segment before it.
			if _, isFile := slices.BinarySearch(r.listing.bases, bases[0]); isFile && r.end > r.snapshotAt {
				return r.overlap(bases[0])
			}
		}
		if len(bases) == 0 && r.end >= r.synced {
			return nil
		}
		if len(bases) > 0 && bases[0] == r.end {
			bases = bases[1:]
		}
		if err := r.loadSegment(bases); err != nil {
			return err
		}
	}
	return nil
}

// segmentBases returns the names of the segments, with those of which only a sound summary is left.
func (r *recovery) segmentBases() ([]int64, error) {
	bases := slices.Clone(r.listing.bases)
	for _, base := range r.listing.summaries {
		if _, isFile := slices.BinarySearch(r.listing.bases, base); isFile || base < r.firstBase {
			continue
		}
		if sum, err := r.summary(r.newSegment(base)); err != nil {
			return nil, err
		} else if sum != nil {
			bases = append(bases, base)
		}
	}
	slices.Sort(bases)
	return bases, nil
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

// loadSegment adds the segment that is named for End, whether its file exists or not. Later ones have the given names.
func (r *recovery) loadSegment(later []int64) error {
	s := r.newSegment(r.end)
	defer func() {
		if !r.has(s) {
			s.file.retire(false)
		}
	}()
	var size int64
	err := s.file.use(func(f vfs.File) (err error) {
		size, err = f.Size()
		return err
	})
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := r.chooseAnchor(s, size); err != nil {
		return err
	}
	sum, err := r.summary(s)
	if err != nil {
		return err
	}
	if sum != nil {
		r.synced = max(r.synced, sum.tip.end)
	}
	if sum != nil && (size <= sum.tip.pos || !sum.unsummed) {
		if err := r.adopt(s, sum, size); err != nil || size <= s.tip.pos && r.anchorOf(s) == nil {
			return err
		}
	}
	return r.loadUnsummarized(s, size, later)
}

// add puts a segment at the end of the log, and seals the one before.
func (r *recovery) add(s *segment) {
	if before := r.active(); before != nil {
		before.sealed = true
		if before.summarized < before.tip.pos {
			r.seal(before)
		}
	}
	r.segments = append(r.segments, s)
}

func (r *recovery) adopt(s *segment, sum *summary, size int64) error {
	*s = sum.segment
	s.sealed = s.unsummed || size < s.tip.pos
	r.add(s)
	for _, e := range sum.epochs {
		r.epochs.observe(e.epoch, e.start)
	}
	r.aborted = append(r.aborted, sum.aborted...)
	r.end = s.tip.end
	r.current = false
	if size < s.tip.pos {
		r.rangesToRecheck = append(r.rangesToRecheck, Damage{StartOffset: s.base, EndOffset: s.tip.end})
	}
	if s.sealed || size == s.tip.pos && r.anchorOf(s) == nil {
		return nil
	}
	return r.loadIndex(s) // The rest of the file extends it.
}

func (r *recovery) loadIndex(s *segment) error {
	return r.checked(func() error { return r.viewing(s, func(*view) error { return nil }) })
}

// loadUnsummarized extends s over the rest of its file, and applies that to the history.
func (r *recovery) loadUnsummarized(s *segment, size int64, later []int64) error {
	if err := r.catchUp(); err != nil {
		return err
	}
	from := s.tip
	t := tailReader{recovery: r, segment: s, size: size, later: later, anchor: r.anchorOf(s)}
	if err := t.read(); err != nil || s.tip.pos == from.pos {
		return err
	}
	if from.pos == 0 {
		r.add(s)
	}
	if i := slices.IndexFunc(r.anchors, func(a anchor) bool { return a.base == s.base }); i >= 0 && len(s.holes) > 0 {
		for _, e := range r.anchors[i].epochs.before(s.tip.end) {
			r.epochs.observe(e.epoch, e.start)
		}
	}
	err := r.viewing(s, func(v *view) error { return v.replay(from, v.tip, &r.history, nil) })
	if changed, ok := errors.AsType[*corruptionError](err); ok {
		return changed.cause // It was sound a moment ago.
	}
	if err != nil {
		return err
	}
	if len(s.holes) > 0 {
		r.noteDamage()
		r.seal(s) // Its file may be shorter than it should be.
	}
	r.end = s.tip.end
	r.settle(r.highWatermark)
	r.current = r.end != r.snapshotAt // The state file knows better than a compacted segment.
	return nil
}

// anchorOf returns the tip that the checkpoint has for s, if that is further than s has got.
func (r *recovery) anchorOf(s *segment) *point {
	i := slices.IndexFunc(r.anchors, func(a anchor) bool { return a.base == s.base })
	if i < 0 || s.base < r.cleanedTo || r.anchors[i].tip.pos <= s.tip.pos || s.unsummed {
		return nil
	}
	return &r.anchors[i].tip
}

// chooseAnchor settles whether Mend replaced the file of a blank segment, if the checkpoint allows for both.
func (r *recovery) chooseAnchor(s *segment, size int64) error {
	i := slices.IndexFunc(r.anchors, func(a anchor) bool { return a.base == s.base })
	if i < 0 || i+1 == len(r.anchors) || r.anchors[i+1].base != s.base {
		return nil
	}
	before := r.anchors[i].tip
	after := r.anchors[i+1].tip
	replaced := size == after.pos
	if replaced && size == before.pos {
		found, err := s.file.scanCRCs(s.origin(), after, patch{})
		if err != nil {
			return err
		}
		replaced = found.proves(after)
	}
	if replaced {
		r.anchors = slices.Delete(slices.Clone(r.anchors), i, i+1)
	}
	return nil
}

// readLaterSummaries raises the recovery point by the summaries of segments that are not loaded yet.
func (r *recovery) readLaterSummaries() error {
	for _, base := range r.listing.summaries {
		if base < r.end || r.summariesRead {
			continue
		}
		sum, err := r.summary(r.newSegment(base))
		if err != nil {
			return err
		}
		if sum != nil {
			r.synced = max(r.synced, sum.tip.end)
		}
	}
	r.summariesRead = true
	return nil
}

func (r *recovery) catchUp() error {
	if r.current {
		return nil
	}
	h, err := r.producersAt(r.segments, r.start)
	r.producers = h.producers
	r.blind = earlier(r.blind, h.blind)
	r.current = true
	return err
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
		r.end = r.start
		r.synced = r.start
		r.highWatermark = r.start
		r.setSegments(nil)
		r.generationUnsaved = true
		r.stateInDoubt = true // Once it is saved, the files are leftovers.
		return
	}
	r.aborted = r.abortedIn(r.start, r.end)
	kept := r.epochs.before(r.end)
	lost := r.highWatermark > r.end || len(kept) < len(r.epochs)
	lost = lost || slices.ContainsFunc(r.anchors, func(a anchor) bool { return a.tip.end > r.end })
	r.highWatermark = max(r.start, min(r.highWatermark, r.end))
	r.epochs = kept
	r.settle(r.highWatermark)
	if lost {
		// Or the next recovery would apply the old values to new batches.
		r.generation++
		r.generationUnsaved = true
		r.stateInDoubt = true
	}
}

// checkSuspects reads the offsets that were damaged before the restart, and those that a short file should hold.
func (r *recovery) checkSuspects() error {
	if r.listing.hasDamage {
		listed, err := r.loadDamage()
		if errors.Is(err, errBadSection) {
			listed = []Damage{{EndOffset: math.MaxInt64}}
		} else if err != nil {
			return err
		}
		r.rangesToRecheck = append(r.rangesToRecheck, listed...)
		r.damageUnsaved = true
	}
	for _, d := range r.rangesToRecheck {
		for _, s := range r.segments {
			if err := r.checkSegment(s, max(d.StartOffset, s.base), min(d.EndOffset, s.tip.end), nil); err != nil {
				return err
			}
		}
	}
	return nil
}
