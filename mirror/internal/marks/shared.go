package marks

// This file is what others ask of a Taker while it runs: sync about group offsets, and a failover for a fresh plan.

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/consistency"
)

// freshenPatience bounds a failover's wait for further marks.
const freshenPatience = 2 * time.Second

// shared is guarded by Taker.mu.
type shared struct {
	// begun is the last mark that has begun, and planned the last whose plan, if it gave one, is stored.
	begun, planned int64
	// floor and kept are those of the stored plan, or 0 until this taker has stored one.
	floor, kept int64
	stored      header
	isStored    bool // Some plan is.
	// unstored says that the window's offsets are not those that the stored plan counts on.
	unstored bool
	// Marks follow each other closely until the floor has reached wantedFloor, and with no pause until wantedMark.
	wantedFloor, wantedMark int64
	// changed is closed and replaced when a mark ends, or is held.
	changed chan struct{}

	// copies are the topics that the source is itself mirroring. The version counts its changes.
	copies        map[string]bool
	copiesVersion int
	gone          map[string]bool

	// The rest is for Status.
	floorAt      time.Time // When the floor began, or the wait for the first.
	markedAt     time.Time // When the last mark ended.
	held         error     // Why the current mark has not, or nil.
	excused      map[consistency.Partition]time.Time
	whyNoCommits error
	whyNoStates  error
	sawOlderFlow bool
}

// update runs change with the lock held.
func (t *Taker) update(change func(*shared)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change(&t.shared)
}

func (s *shared) notify() {
	close(s.changed)
	s.changed = make(chan struct{})
}

func (t *Taker) noteHeld(why error) {
	t.update(func(s *shared) {
		s.held = why
		s.notify()
	})
}

func (s *shared) noteMark(called callOutcome, whyNoCommits, whyNoStates error, olderFlow bool) {
	s.markedAt = time.Now()
	s.held = nil
	s.whyNoCommits = whyNoCommits
	s.whyNoStates = whyNoStates
	s.sawOlderFlow = s.sawOlderFlow || olderFlow
	excused := map[consistency.Partition]time.Time{}
	for _, p := range called.excused {
		excused[p] = s.markedAt
	}
	for p := range called.leftPartitions() {
		if since, was := s.excused[p]; was {
			excused[p] = since
		}
	}
	s.excused = excused
	s.notify()
}

func (s *shared) noteStored(plan *newPlan, w *consistency.Window) {
	s.stored = plan.header
	s.isStored = true
	s.floor = plan.floor
	s.kept = plan.kept
	s.planned = w.Newest()
	s.unstored = false
	s.held = nil
	if began := w.Began(plan.floor); began.After(s.floorAt) {
		s.floorAt = began
	}
	s.notify()
}

// SetCopies names the topics that the source is itself mirroring.
func (t *Taker) SetCopies(copies map[string]bool) {
	t.update(func(s *shared) {
		if !maps.Equal(s.copies, copies) {
			s.copies = copies
			s.copiesVersion++
		}
	})
}

// A Moment places something among the marks.
type Moment struct {
	// Ended is the last mark that had ended by then, and Begun the last that had begun.
	Ended, Begun int64
}

// Now returns this moment.
func (t *Taker) Now() (now Moment) {
	t.update(func(s *shared) {
		now.Begun = s.begun
		if t.window != nil {
			now.Ended = t.window.Newest()
		}
	})
	return now
}

// Progress is how far the marks allow group offsets to be applied.
type Progress struct {
	// Floor is that of the stored plan, or 0. Offsets that were read before the next mark began can be applied.
	Floor   int64
	FloorAt time.Time // When the floor began.
	// Changed is closed when there may be more.
	Changed <-chan struct{}
}

// Progress returns that of now.
func (t *Taker) Progress() (p Progress) {
	t.update(func(s *shared) { p = Progress{Floor: s.floor, FloorAt: s.floorAt, Changed: s.changed} })
	return p
}

// WantFloor has marks follow each other closely until the floor has reached one.
func (t *Taker) WantFloor(mark int64) {
	t.update(func(s *shared) { s.wantedFloor = max(s.wantedFloor, mark, 1) })
	t.wake()
}

func (t *Taker) wake() {
	select {
	case t.hurry <- struct{}{}:
	default:
	}
}

// WantsPoll reports whether exact offsets need another poll than the last, which began at a moment.
func (t *Taker) WantsPoll(last Moment) (wanted bool) {
	t.update(func(*shared) { wanted = t.window != nil && t.window.WantsPoll(last.Ended) })
	return wanted
}

// Settled is as consistency.Window.Settled. It reports false while no offset may be applied, because the stored plan is about
// to be replaced.
func (t *Taker) Settled(all bool) (offsets []consistency.Offset, ready bool) {
	t.update(func(s *shared) {
		ready = !s.unstored
		if ready && t.window != nil {
			offsets = t.window.Settled(all)
		}
	})
	return offsets, ready
}

// Applied notes that the groups here have offsets that Settled gave, or are not to get them, but for those in some partitions. One
// that is not covered may have been fitted to a copy that lags, and so is given again.
func (t *Taker) Applied(offsets []consistency.Offset, passedOver map[consistency.Partition]bool) {
	t.update(func(*shared) {
		if t.window == nil {
			return
		}
		t.window.Applied(slices.DeleteFunc(offsets, func(o consistency.Offset) bool {
			covered, _ := t.window.Standing(o.Key.Partition)
			return !covered || passedOver[o.Key.Partition]
		}))
	})
}

// PollApplied notes that the groups here have all the offsets of a poll that began at a moment, but for those in the partitions
// that were passed over. In those that are short, some offsets were not reached by the copy.
func (t *Taker) PollApplied(began Moment, passedOver, short map[consistency.Partition]bool) {
	t.update(func(*shared) {
		if t.window == nil {
			return
		}
		for p := range passedOver {
			if covered, _ := t.window.Standing(p); covered {
				return
			}
		}
		t.window.PollApplied(began.Ended, slices.Collect(maps.Keys(short)))
	})
	t.wake()
}

// freshen waits for two more marks, of which the first holds every COMMIT so far and the second shows its transaction whole.
func (t *Taker) freshen(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, freshenPatience)
	defer cancel()
	var wanted int64
	for {
		var done bool
		var changed <-chan struct{}
		t.update(func(s *shared) {
			if wanted == 0 {
				wanted = s.begun + 2
				s.wantedMark = wanted
			}
			stalled := s.held != nil || time.Since(s.markedAt) > maxIdlePeriod
			done = t.window == nil || !t.window.Transactional() || stalled || s.planned >= wanted
			changed = s.changed
		})
		if done {
			return
		}
		t.wake()
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}
