package consistency

// This file chooses the floor: the mark below which all is settled.

import (
	"slices"
	"time"
)

const (
	// MaxMarkerDelay is how late a marker is taken to be at most, in a partition that the source serves. A piece that is still open
	// is taken to have been undecided that long ago.
	MaxMarkerDelay = 15 * time.Second
	// maxMarkGap is the most that the time between two marks counts towards that. The source may have been down for the rest.
	maxMarkGap = 5 * time.Second
	// quietPatience is how many marks the floor stays behind for the sake of a quiet one.
	quietPatience = 20
)

// passUndecided raises the activeMark of open pieces whose transaction has stayed undecided, so that they do not hold the floor.
func (w *Window) passUndecided(undecided map[int64]bool) {
	var longAgo int64 // The newest mark that began MaxMarkerDelay before the newest of all.
	for mark, at := range w.times {
		if w.times[w.newest].served-at.served >= MaxMarkerDelay {
			longAgo = max(longAgo, mark)
		}
	}
	decided := map[producerEpoch]bool{}
	for _, p := range w.pieces {
		if p.Piece.Commits() && p.Piece.Marker.Epoch > p.Piece.Epoch {
			decided[p.producerEpoch()] = true
		}
	}
	for _, p := range w.pieces {
		switch {
		case p.Piece.Marker != nil || decided[p.producerEpoch()]:
		case w.states.stayedOngoing(p.producerEpoch(), w.newest):
			p.activeMark = w.newest + 1
		case p.firstMark < w.newest && undecided[p.Piece.Producer]: // Its marker would have come before a later transaction began.
			p.activeMark = max(p.activeMark, w.newest)
		default:
			p.activeMark = max(p.activeMark, longAgo+1)
		}
	}
}

// HasIdlePiece reports whether an open piece has had no data lately, and so will hold the floor unless marks have it Undecided.
func (w *Window) HasIdlePiece() bool {
	return slices.ContainsFunc(w.pieces, func(p *piece) bool { return p.Piece.Marker == nil && p.activeMark < w.newest })
}

// Busy reports whether further marks would settle something.
func (w *Window) Busy() bool {
	return len(w.pieces)+len(w.waiting) > 0 || w.commits != nil && len(w.commits.plain) > 0
}

// chooseFloor returns the newest mark that may be the floor, which is at least the floor so far.
//
// A transaction that may be dropped for lack of a marker must have been undecided when the second mark after the floor began. Whatever
// then follows it, or has read it, lies wholly beyond the first mark after the floor, and so may be dropped too.
func (w *Window) chooseFloor() int64 {
	before := w.newest - 1
	floor := before - 2
	for _, p := range w.pieces {
		if p.markerMark > before {
			floor = min(floor, p.activeMark-3)
		}
	}
	oldest := max(1, w.floor, before-quietPatience)
	for _, pieces := range byProducer(w.pieces) {
		if floor <= oldest || w.provable(pieces, floor) || !w.provable(pieces, oldest) {
			continue
		}
		for !w.provable(pieces, floor) {
			floor--
		}
	}
	return max(floor, w.floor)
}

// provable reports whether, with a floor, every unit of one producer's pieces can either stay or be dropped.
func (w *Window) provable(pieces []*piece, floor int64) bool {
	pieces = slices.DeleteFunc(slices.Clone(pieces), func(p *piece) bool { return p.markerMark <= floor })
	return !slices.ContainsFunc(w.unitsOf(pieces, floor), func(u *unit) bool { return !u.whole && !u.young })
}

// raiseFloor settles all that a floor holds. It reports false, and changes nothing, if some covered partition is not known that far back.
func (w *Window) raiseFloor(floor int64) bool {
	for p := range w.waiting {
		if p.since > floor && p.covered && p.transactional {
			return false
		}
	}
	for ; w.floor < floor; w.floor++ {
		delete(w.times, w.floor)
	}
	for p := range w.waiting {
		if p.since <= floor {
			if !p.covered {
				p.coveredAt = w.newest
			}
			if p.offsetsShort {
				p.offsetsShort = false
				w.commits.awaitPoll(w.newest)
			}
			delete(w.waiting, p)
			w.classify(p, true, p.transactional)
			w.touched[p] = true
		}
	}
	settled := func(p *piece) bool { return p.markerMark <= floor }
	for _, p := range w.pieces {
		if settled(p) && p.Piece.Commits() {
			w.commits.settle(p.Piece.Offsets, true)
		}
	}
	w.pieces = slices.DeleteFunc(w.pieces, settled)
	w.commits.settlePlain(floor)
	w.states.prune(floor)
	return true
}
