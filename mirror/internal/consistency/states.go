package consistency

// This file uses the source's __transaction_state to tell the transactions of the older flow apart.

import (
	"math"
	"slices"
	"sort"
)

// MaxSkewMillis is how far the clocks of the source's brokers are taken to differ at most.
const MaxSkewMillis = 5

// A Phase is what a record of __transaction_state says of its producer.
type Phase int8

// The phases.
const (
	Idle Phase = iota // Or aborting.
	Ongoing
	PrepareCommit
	CompleteCommit
)

// A State is one record of __transaction_state.
type State struct {
	Producer   int64
	Epoch      int16
	Phase      Phase
	Partitions []Partition
	Millis     int64 // When it was appended.
}

// A transaction is one that was committed. Each of its markers was written between preparedMillis and completedMillis.
type transaction struct {
	epoch                           int16
	partitions                      []Partition // Nil if they are not known.
	preparedMillis, completedMillis int64
	// preparedMark and completedMark are those after which the two records were read. CompletedMark may be never.
	preparedMark, completedMark int64
}

// A stateLog is what has been read of __transaction_state. The methods of a nil one know nothing.
type stateLog struct {
	since     int64                    // The first mark after which it was read.
	committed map[int64][]*transaction // By producer, in order.
	ongoing   map[int64]ongoing        // By producer.
}

type ongoing struct {
	epoch int16
	since int64 // The mark after which its first record was read.
}

// FollowStates says whether the next marks have every record of __transaction_state from some moment before them on.
// It forgets those so far.
func (w *Window) FollowStates(follow bool) {
	w.states = nil
	if follow {
		w.states = &stateLog{since: w.newest + 1, committed: map[int64][]*transaction{}, ongoing: map[int64]ongoing{}}
	}
}

// FollowsStates reports whether the next mark is to have States.
func (w *Window) FollowsStates() bool { return w.states != nil }

func (l *stateLog) add(s State, mark int64) {
	if l == nil {
		return
	}
	was, isOngoing := l.ongoing[s.Producer]
	if s.Phase != Ongoing {
		delete(l.ongoing, s.Producer)
	} else if !isOngoing || was.epoch != s.Epoch {
		l.ongoing[s.Producer] = ongoing{epoch: s.Epoch, since: mark}
	}
	all := l.committed[s.Producer]
	pending := len(all) > 0 && all[len(all)-1].completedMark == never
	if !pending && (s.Phase == PrepareCommit || s.Phase == CompleteCommit) {
		t := &transaction{epoch: s.Epoch, preparedMillis: math.MinInt64, completedMillis: math.MaxInt64, completedMark: never}
		if s.Phase == PrepareCommit { // Otherwise that record came before the first that was read.
			t.partitions = s.Partitions
			t.preparedMillis = s.Millis
			t.preparedMark = mark
		}
		all = append(all, t)
		l.committed[s.Producer] = all
		pending = true
	}
	if pending && s.Phase != PrepareCommit {
		all[len(all)-1].completedMillis = s.Millis
		all[len(all)-1].completedMark = mark
	}
}

// stayedOngoing reports whether one transaction was undecided from before the newest mark until after it.
func (l *stateLog) stayedOngoing(p producerEpoch, newest int64) bool {
	if l == nil {
		return false
	}
	o, isOngoing := l.ongoing[p.producer]
	return isOngoing && o.epoch == p.epoch && o.since < newest
}

// prune forgets the transactions all of whose markers are in the floor.
func (l *stateLog) prune(floor int64) {
	if l == nil {
		return
	}
	for producer, all := range l.committed {
		l.committed[producer] = slices.DeleteFunc(all, func(t *transaction) bool { return t.completedMark < floor })
		if len(l.committed[producer]) == 0 {
			delete(l.committed, producer)
		}
	}
}

// candidates returns the first and the last of a producer's transactions that a COMMIT can belong to.
func candidates(all []*transaction, p *piece) (first, last int, found bool) {
	written := p.Piece.Marker.Millis
	from := sort.Search(len(all), func(i int) bool { return all[i].completedMillis >= written-MaxSkewMillis })
	for i := from; i < len(all) && all[i].preparedMillis <= written+MaxSkewMillis; i++ {
		t := all[i]
		if t.epoch != p.Piece.Marker.Epoch || t.partitions != nil && !slices.Contains(t.partitions, p.in.Partition) {
			continue
		}
		if !found {
			first = i
		}
		last = i
		found = true
	}
	return first, last, found
}

// unitsByStates makes a unit of each transaction, or of several in a row where a COMMIT can belong to more than one. It reports false
// if the markers do not fit the records.
func (w *Window) unitsByStates(pieces []*piece, floor int64) (units []*unit, attributed bool) {
	if w.states == nil || w.states.since > floor {
		return nil, false
	}
	all := w.states.committed[pieces[0].Piece.Producer]
	commits := make([][]*piece, len(all)) // By their first candidate.
	reach := make([]int, len(all))        // The last candidate of any of those.
	for _, p := range commitsOf(pieces) {
		first, last, found := candidates(all, p)
		if !found {
			return nil, false
		}
		commits[first] = append(commits[first], p)
		reach[first] = max(reach[first], last)
	}
	for first := 0; first < len(all); {
		var run []*piece
		last := first
		for i := first; i <= last; i++ {
			run = append(run, commits[i]...)
			last = max(last, reach[i])
		}
		if mostInOnePartition(run) > last-first+1 {
			return nil, false
		}
		if len(run) > 0 {
			units = append(units, &unit{
				commits: run,
				single:  first == last,
				whole:   all[last].completedMark < w.newest || all[last].preparedMark <= floor+1,
				young:   all[first].preparedMark > floor+1 || first == last && activeAfter(run, floor+1),
			})
		}
		first = last + 1
	}
	return units, true
}

func mostInOnePartition(pieces []*piece) (most int) {
	counts := map[*partitionState]int{}
	for _, p := range pieces {
		counts[p.in]++
		most = max(most, counts[p.in])
	}
	return most
}
