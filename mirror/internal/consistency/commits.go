package consistency

// This file uses the source's __consumer_offsets for group offsets that are exact.

import (
	"maps"
	"slices"
)

// Deleted is the Offset of a tombstone.
const Deleted = -1

// An OffsetKey is a group's place in one partition.
type OffsetKey struct {
	Group     string
	Partition Partition
}

// An Offset is one record of __consumer_offsets.
type Offset struct {
	Key      OffsetKey
	Offset   int64
	Metadata string
	// Position is the record's own offset. Of two that are committed for one key, Kafka takes the one with the greater.
	Position int64

	mark int64 // The first that holds it, if it is outside a transaction.
}

// A CommitsReport is a partition of __consumer_offsets at one mark.
type CommitsReport struct {
	Partition Partition
	Plain     []Offset // Those outside transactions.
	Pieces    []Piece  // Those that have Offsets.
}

// A commitLog is what has been read of __consumer_offsets. The methods of a nil one do nothing.
type commitLog struct {
	since      int64 // The first mark in which it was read.
	partitions map[int32]*partitionState
	plain      map[int64][]Offset // By mark, above the floor.
	// settled has the last offset by the floor of each key that has been committed since the log was first read.
	settled map[OffsetKey]Offset
	// unapplied has the keys of settled that the groups here may lack, with true if a transaction committed one of those offsets.
	unapplied map[OffsetKey]bool
	// based is set once the keys that settled lacks have their offsets from a poll that began after the mark pollAfter.
	based     bool
	pollAfter int64
}

// FollowCommits says whether the next marks have every record of __consumer_offsets from some moment before them on, at which
// no transaction that they lack a part of was undecided. It forgets those so far.
func (w *Window) FollowCommits(follow bool) {
	if w.commits != nil {
		for _, p := range w.commits.partitions {
			p.since = 0
		}
	}
	w.commits = nil
	if follow {
		w.commits = &commitLog{
			since:      w.newest + 1,
			pollAfter:  w.newest + 1,
			partitions: map[int32]*partitionState{},
			plain:      map[int64][]Offset{},
			settled:    map[OffsetKey]Offset{},
			unapplied:  map[OffsetKey]bool{},
		}
	}
}

// FollowsCommits reports whether the next mark is to have Commits.
func (w *Window) FollowsCommits() bool { return w.commits != nil }

func (w *Window) addCommits(r CommitsReport) {
	l := w.commits
	if l == nil {
		return
	}
	if l.partitions[r.Partition.Index] == nil {
		l.partitions[r.Partition.Index] = &partitionState{Partition: r.Partition, since: l.since}
	}
	w.addPieces(l.partitions[r.Partition.Index], r.Pieces)
	for _, o := range r.Plain {
		o.mark = w.newest
		l.plain[w.newest] = append(l.plain[w.newest], o)
	}
}

// exact reports whether the offsets by a floor are known to the last commit.
func (l *commitLog) exact(floor int64) bool { return l != nil && l.based && l.since <= floor }

func (l *commitLog) settle(offsets []Offset, transactional bool) {
	if l == nil {
		return
	}
	for _, o := range offsets {
		if old, known := l.settled[o.Key]; known && old.Position > o.Position {
			continue
		}
		l.settled[o.Key] = o
		l.unapplied[o.Key] = l.unapplied[o.Key] || transactional
		if o.Offset == Deleted { // That is left to a poll, which can tell a deleted group from a deleted topic.
			delete(l.unapplied, o.Key)
		}
	}
}

// awaitPoll notes that some keys' commits have not been read before a mark.
func (l *commitLog) awaitPoll(mark int64) {
	if l != nil {
		l.based = false
		l.pollAfter = mark
	}
}

func (l *commitLog) settlePlain(floor int64) {
	if l == nil {
		return
	}
	for mark, offsets := range l.plain {
		if mark <= floor {
			l.settle(offsets, false)
			delete(l.plain, mark)
		}
	}
}

// forgetOffsetsIn drops all that has been read of a topic's offsets. They mean nothing if it is added again.
func (w *Window) forgetOffsetsIn(topics map[string]bool) {
	l := w.commits
	if l == nil || len(topics) == 0 {
		return
	}
	isIn := func(o Offset) bool { return topics[o.Key.Partition.Topic] }
	maps.DeleteFunc(l.settled, func(_ OffsetKey, o Offset) bool { return isIn(o) })
	maps.DeleteFunc(l.unapplied, func(key OffsetKey, _ bool) bool { return topics[key.Partition.Topic] })
	for mark, offsets := range l.plain {
		l.plain[mark] = slices.DeleteFunc(offsets, isIn)
	}
	for _, p := range w.pieces {
		p.Piece.Offsets = slices.DeleteFunc(slices.Clone(p.Piece.Offsets), isIn)
	}
}

// Settled returns the offsets by the floor that are known from __consumer_offsets: all, or only those that are still to be applied.
// They take the place of what a poll has for their keys.
func (w *Window) Settled(all bool) (offsets []Offset) {
	switch {
	case w.commits == nil:
	case all:
		offsets = slices.DeleteFunc(slices.Collect(maps.Values(w.commits.settled)), func(o Offset) bool { return o.Offset == Deleted })
	default:
		for key := range w.commits.unapplied {
			offsets = append(offsets, w.commits.settled[key])
		}
	}
	return offsets
}

// Applied notes that the groups here have some of the offsets that Settled gave, or are not to get them.
func (w *Window) Applied(offsets []Offset) {
	for _, o := range offsets {
		if w.commits != nil && w.commits.settled[o.Key] == o {
			delete(w.commits.unapplied, o.Key)
		}
	}
}

// PollApplied notes that the groups here have the offsets of a whole poll, which began after a mark had ended and ended before
// the mark after the floor began. In the partitions that are short, some were beyond the copy, and were lowered or left out.
func (w *Window) PollApplied(after int64, short []Partition) {
	for _, name := range short {
		switch p := w.partition(name); {
		case p == nil:
		case !p.covered || p.since == 0:
			p.offsetsShort = true
		case p.coveredAt > after: // Otherwise they are beyond the source's log too.
			w.commits.awaitPoll(w.newest)
		}
	}
	if l := w.commits; l != nil && after >= l.pollAfter {
		l.based = true
		maps.DeleteFunc(l.settled, func(_ OffsetKey, o Offset) bool { // Later polls lack these too.
			return o.Offset == Deleted && o.mark <= after
		})
	}
}

// WantsPoll reports whether exact offsets need another poll, after the last one, which began after a mark.
func (w *Window) WantsPoll(lastAfter int64) bool {
	l := w.commits
	return l != nil && !l.based && lastAfter < l.pollAfter && l.pollAfter <= w.newest
}

// onTop returns the offsets that a failover must commit: those of transactions that are kept, and may not have been applied.
func (l *commitLog) onTop(kept []*piece) map[OffsetKey]Offset {
	offsets := map[OffsetKey]Offset{}
	if l == nil {
		return offsets
	}
	for key, transactional := range l.unapplied {
		if transactional {
			offsets[key] = l.settled[key]
		}
	}
	for _, p := range kept {
		for _, o := range p.Piece.Offsets {
			if o.Position >= max(offsets[o.Key].Position, l.settled[o.Key].Position) {
				offsets[o.Key] = o
			}
		}
	}
	return offsets
}
