package storage

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sort"

	"github.com/kmirror/kmirror/protocol/batch"
)

// damageName is the file that lists the damaged offsets. It only tells Open where to look.
const damageName = "damage"

// A Damage is a range of offsets whose stored bytes are wrong, missing or unreadable. EndOffset is exclusive.
type Damage struct {
	StartOffset, EndOffset int64
	Cause                  error // It wraps ErrDamaged, and names the file and the byte.
}

// A hole is a damaged stretch of a segment. Nothing in it is read, except to see whether it has become sound.
type hole struct {
	from, to point
	path     string
	cause    error
	header   batch.Batch // What was written, if the hole is one batch and the sums prove this to be its header.

	// guessed is set if no summary or checkpoint describes the hole. Then to.end is an upper bound, and the hole adds
	// nothing to the sums and timestamps of the points after it.
	guessed bool
	// unsized is set on a guessed hole at the end of a file, where bytes may be missing too.
	unsized bool
}

func (h hole) size() int64 { return h.to.pos - h.from.pos }

// unreadable reports whether the disk refused to read the hole, which may pass.
func (h hole) unreadable() bool { return errors.Is(h.cause, errUnreadable) }

// A holeError is the error of meeting a known hole.
type holeError struct{ hole }

func (h hole) err() error { return holeError{h} }

func (e holeError) Error() string {
	const format = "%s is damaged at byte %d, offsets %d to %d: %v (if no sound copy mends it, see `salvage` in docs/storage.md)"
	return fmt.Sprintf(format, e.path, e.from.pos, e.from.end, e.to.end-1, e.cause)
}

func (e holeError) Unwrap() []error { return []error{ErrDamaged, e.cause} }

// newHole takes the error of a scan for its cause.
func (h *handle) newHole(from, to point, cause error) hole {
	if bad, ok := errors.AsType[*damageError](cause); ok {
		cause = bad.cause
	}
	return hole{from: from, to: to, path: h.path, cause: cause}
}

// skip accounts for a hole at the end of the file. The hole's points may be those of another file.
func (s *segment) skip(h hole) {
	to := point{
		pos:          s.tip.pos + h.size(),
		end:          h.to.end,
		maxTimestamp: max(s.tip.maxTimestamp, h.to.maxTimestamp),
		sum:          s.tip.sum + h.to.sum - h.from.sum,
	}
	h.from, h.to = s.tip, to
	s.last = h.from
	s.tip = h.to
	s.addHole(h)
}

// addHole reports false if the stretch is already known to be damaged.
func (s *segment) addHole(h hole) bool {
	i := sort.Search(len(s.holes), func(i int) bool { return s.holes[i].to.pos > h.from.pos })
	if i < len(s.holes) && s.holes[i].from.pos < h.to.pos {
		return false
	}
	if !s.unloaded {
		s.index = withHoles(s.index, []hole{h})
	}
	s.holes = slices.Clone(s.holes)
	if i > 0 && s.holes[i-1].joins(h) {
		s.holes[i-1].to = h.to
	} else {
		s.holes = slices.Insert(s.holes, i, h)
	}
	return true
}

// joins reports whether two holes can be one, with no knowledge lost.
func (h hole) joins(next hole) bool {
	plain := func(h hole) bool { return h.header == nil && !h.guessed }
	return h.to.pos == next.from.pos && plain(h) && plain(next) && h.unreadable() == next.unreadable()
}

func (s *segment) hasGuess() bool {
	return slices.ContainsFunc(s.holes, func(h hole) bool { return h.guessed })
}

// A placedHole is a hole and its segment.
type placedHole struct {
	hole
	segment *segment
}

// holesIn returns the holes with offsets in [from, to) that are not below the start. The caller holds mu.
func (l *Log) holesIn(from, to int64) (found []placedHole) {
	if !l.everDamaged {
		return nil
	}
	for _, s := range l.segments {
		for _, h := range s.holes {
			// Stray bytes between two batches hold no offset, and count as being at the next one.
			if max(h.to.end, h.from.end+1) > max(from, l.start) && h.from.end < to {
				found = append(found, placedHole{h, s})
			}
		}
	}
	return found
}

func (l *Log) allHoles() []placedHole {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.holesIn(0, math.MaxInt64)
}

// Damage returns the ranges that are known to be damaged, in order. It does no I/O.
func (l *Log) Damage() []Damage {
	var all []Damage
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, h := range l.holesIn(0, math.MaxInt64) {
		all = append(all, Damage{max(h.from.end, l.start), h.to.end, l.storageError(h.err())})
	}
	return all
}

// has reports whether s is still one of the log's segments. The caller holds mu.
func (l *Log) has(s *segment) bool {
	i := sort.Search(len(l.segments), func(i int) bool { return l.segments[i].base >= s.base })
	return i < len(l.segments) && l.segments[i] == s
}

// locateDamage records as holes the damaged batches in the range of a corruptionError, and reports whether any was new.
func (l *Log) locateDamage(s *corruptionError) (isNew bool, err error) {
	holes, err := s.view.diagnose(s.from, s.to)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil || !l.has(s.view.original) { // A cut may have taken the bytes.
		return false, err
	}
	for _, h := range holes {
		if s.view.original.addHole(h) {
			isNew = true
			l.noteDamage()
		}
	}
	return isNew, nil
}

// noteDamage needs mu.
func (l *Log) noteDamage() {
	l.everDamaged = true
	l.damageUnsaved = true
	l.damageUnreported = true
}

// recheck reads a hole again, and forgets it if it is sound.
func (l *Log) recheck(h placedHole) (sound bool, err error) {
	if h.guessed {
		return false, nil // There is nothing to compare it with.
	}
	err = l.viewing(h.segment, func(v *view) error {
		v.holes = nil
		return v.verify(h.from, h.to, nil)
	})
	if _, stillDamaged := errors.AsType[*corruptionError](err); stillDamaged {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	same := func(other hole) bool { return other.from.pos == h.from.pos && other.to.pos == h.to.pos }
	h.segment.holes = slices.DeleteFunc(slices.Clone(h.segment.holes), same)
	l.damageUnsaved = true
	return true, nil
}

// recheckAll forgets the holes that have become sound.
func (l *Log) recheckAll() error {
	for _, h := range l.allHoles() {
		if _, err := l.recheck(h); err != nil && !errors.Is(err, errGone) {
			return l.storageError(err)
		}
	}
	return nil
}

// reportDamage saves the list of damaged offsets if it has changed, and announces new ones. Every exported method
// that may find damage calls it last, with no lock held.
func (l *Log) reportDamage() {
	l.mu.Lock()
	unsaved := l.damageUnsaved
	unreported := l.damageUnreported
	l.damageUnreported = false
	l.mu.Unlock()
	if unsaved && l.maintaining.TryLock() { // A reader does not wait for a sync. Upkeep comes by again.
		if l.writable() == nil {
			l.saveDamage()
		}
		l.maintaining.Unlock()
	}
	if !unreported {
		return
	}
	if all := l.Damage(); len(all) > 0 {
		l.dir.logger.Error("found damage in a log", "partition", l.id.String(), "ranges", len(all), "first", all[0].Cause.Error())
	}
}

// saveDamage writes the damage file if it is out of date. After a failure it stays so. The caller holds maintaining.
func (l *Log) saveDamage() {
	l.mu.Lock()
	unsaved := l.damageUnsaved
	l.damageUnsaved = false
	l.mu.Unlock()
	if !unsaved {
		return
	}
	var e encoder
	for _, h := range l.allHoles() {
		e.ints(h.from.end, h.to.end)
	}
	var err error
	if len(e) == 0 {
		err = l.dir.fs.RemoveAll(l.path(damageName))
	} else {
		err = l.dir.replaceFile(l.path(damageName), appendSection(nil, e, 0))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.damageUnsaved = l.damageUnsaved || err != nil
}

// loadDamage returns the ranges in the damage file, without their causes.
func (l *Log) loadDamage() (all []Damage, err error) {
	body, err := loadSection(l.dir.fs, l.path(damageName), 0, 0)
	if err != nil {
		return nil, err
	}
	d := decoder{rest: body}
	for len(d.rest) > 0 {
		all = append(all, Damage{StartOffset: d.int(), EndOffset: d.int()})
	}
	return all, d.finish()
}
