package consistency

// This file sorts one producer's pieces into units.

import (
	"cmp"
	"maps"
	"slices"
)

type producerEpoch struct {
	producer int64
	epoch    int16
}

func (p *piece) producerEpoch() producerEpoch { return producerEpoch{p.Piece.Producer, p.Piece.Epoch} }

// A unit is pieces that stand or fall together: those of one transaction or, where that cannot be told, of several in a row.
type unit struct {
	commits []*piece // Those of its pieces that end in a COMMIT. There is at least one.
	single  bool     // It is one transaction.
	// whole says that the newest mark holds all of its pieces and their markers.
	whole bool
	// young says that none of it was decided before the mark after the floor began, so that nothing applied so far depends on it.
	young   bool
	dropped bool
}

func (u *unit) producer() int64 { return u.commits[0].Piece.Producer }

// byProducer groups pieces by producer and epoch, in that order.
func byProducer(pieces []*piece) [][]*piece {
	groups := map[producerEpoch][]*piece{}
	for _, p := range pieces {
		groups[p.producerEpoch()] = append(groups[p.producerEpoch()], p)
	}
	return slices.SortedFunc(maps.Values(groups), func(a, b []*piece) int {
		return cmp.Or(cmp.Compare(a[0].Piece.Producer, b[0].Piece.Producer), cmp.Compare(a[0].Piece.Epoch, b[0].Piece.Epoch))
	})
}

// unitsOf returns, in the producer's order, the units of the pieces of one producer and epoch that have no marker by floor.
func (w *Window) unitsOf(pieces []*piece, floor int64) []*unit {
	if !slices.ContainsFunc(pieces, func(p *piece) bool { return p.Piece.Commits() }) {
		return nil
	}
	sameEpoch := func(p *piece) bool { return p.Piece.Marker != nil && p.Piece.Marker.Epoch == p.Piece.Epoch }
	if !slices.ContainsFunc(pieces, sameEpoch) { // Transaction version 2.
		return []*unit{w.oneTransaction(pieces, floor)}
	}
	if !slices.ContainsFunc(pieces, func(p *piece) bool { return p.in != pieces[0].in }) {
		var units []*unit
		for i, p := range pieces {
			if p.Piece.Commits() {
				units = append(units, w.oneTransaction(pieces[i:i+1], floor))
			}
		}
		return units
	}
	if units, attributed := w.unitsByStates(pieces, floor); attributed {
		return units
	}
	return w.unitsByQuietMarks(pieces, floor)
}

// oneTransaction is for pieces that are all that the marks hold of one. If a marker was there by the mark before the newest, the
// newest has all its data.
func (w *Window) oneTransaction(pieces []*piece, floor int64) *unit {
	open := slices.ContainsFunc(pieces, func(p *piece) bool { return p.Piece.Marker == nil })
	return &unit{
		commits: commitsOf(pieces),
		single:  true,
		whole:   !open && slices.ContainsFunc(pieces, func(p *piece) bool { return p.markerMark < w.newest }),
		young:   activeAfter(pieces, floor+1),
	}
}

func commitsOf(pieces []*piece) []*piece {
	return slices.DeleteFunc(slices.Clone(pieces), func(p *piece) bool { return !p.Piece.Commits() })
}

func activeAfter(pieces []*piece, mark int64) bool {
	return slices.ContainsFunc(pieces, func(p *piece) bool { return p.activeMark > mark })
}

// unitsByQuietMarks parts the pieces at each mark that provably lies between two transactions.
func (w *Window) unitsByQuietMarks(pieces []*piece, floor int64) (units []*unit) {
	rest := slices.SortedFunc(slices.Values(pieces), func(a, b *piece) int { return cmp.Compare(a.markerMark, b.markerMark) })
	young := false
	take := func(count int) {
		if commits := commitsOf(rest[:count]); len(commits) > 0 {
			units = append(units, &unit{commits: commits, whole: rest[count-1].markerMark < w.newest, young: young})
		}
		rest = rest[count:]
	}
	for mark := floor; mark < w.newest; mark++ {
		ended, _ := slices.BinarySearchFunc(rest, mark+1, func(p *piece, mark int64) int { return cmp.Compare(p.markerMark, mark) })
		if isQuiet(rest[ended:], mark) {
			take(ended)
			young = true
		}
	}
	take(len(rest))
	return units
}

// isQuiet reports whether no transaction has a marker on both sides of a mark. Later are the pieces with no marker by then, in order
// of their markers.
func isQuiet(later []*piece, mark int64) bool {
	if !slices.ContainsFunc(later, func(p *piece) bool { return p.activeMark <= mark+1 }) {
		return true // None was decided before the next mark began.
	}
	// One transaction was under way all through, so every marker of those before it is in the next mark. None of them is new there.
	spans := func(p *piece) bool { return p.firstMark <= mark && p.activeMark > mark+1 }
	return later[0].markerMark > mark+1 && slices.ContainsFunc(later, spans)
}
