package consistency

// This file takes in marks. Each batch is known by the first mark that holds it, so no other file compares offsets with marks.

import (
	"maps"
	"math"
	"slices"
	"time"
)

const (
	// never is the mark of a marker that no mark holds yet.
	never = math.MaxInt64
	// maxPieces bounds a window. Beyond it the window starts anew, and the last plan stands meanwhile.
	maxPieces = 1 << 21
)

// A Mark is what has changed since the mark before.
type Mark struct {
	Began   time.Time
	Reports []Report
	// Commits and States are from the source's internal topics, while those are followed. States must have been read after all else.
	Commits []CommitsReport
	States  []State
	// Undecided has producers whose transaction was seen to be ongoing after the mark before had ended, and before this one began.
	Undecided map[int64]bool
}

// A Report is a partition at one mark. A partition that has had no new batch need not report.
type Report struct {
	Partition Partition
	End       int64
	// Fresh says that Pieces lacks some that ended before this mark, or that the log has a gap there.
	Fresh bool `json:",omitempty"`
	// Transactional says that the log is known to have held a transactional batch.
	Transactional bool `json:",omitempty"`
	// Rewrites counts the times that the log was changed by other means than appending.
	Rewrites int32 `json:",omitempty"`
	// Pieces are as Pieces.Take gives them.
	Pieces []Piece `json:",omitempty"`
}

// A Topic is one that a Window is to cover.
type Topic struct {
	Name       string
	AddEpoch   int64
	Partitions int
}

// A Window is the marks from the floor on. It is for one goroutine.
type Window struct {
	// Marks are numbered from 1. Floor is 0 until the first plan, and then 1 <= floor <= newest-3.
	floor, newest int64
	times         map[int64]markTime // Of the marks from the floor on.
	kept          int64              // See Kept.

	topics map[string]*topicState
	pieces []*piece // Those with no marker by the floor.
	// waiting has the partitions whose since is above the floor, and touched those whose part of the plan may have changed.
	waiting, touched map[*partitionState]bool
	// uncovered counts the partitions that are not covered, and transactional the covered ones that are.
	uncovered, transactional int
	// changed has the topics that TakeChanges is to give, with true unless only the ends of partitions without transactions have moved.
	changed map[string]bool

	commits *commitLog // Nil unless __consumer_offsets is followed.
	states  *stateLog  // Nil unless __transaction_state is followed.
}

type markTime struct {
	began time.Time
	// served is for how long the source had been serving marks by then. A long wait for one counts as maxMarkGap.
	served time.Duration
}

type topicState struct {
	addEpoch   int64
	partitions []*partitionState
}

type partitionState struct {
	Partition Partition
	// since is the first mark after which every piece is known, or 0 if the partition is not in the marks.
	since int64
	// covered says that no plan is made without the partition.
	covered, transactional bool
	// coveredAt is the mark whose plan first covered it. OffsetsShort says that a poll was fitted to its copy before that.
	coveredAt    int64
	offsetsShort bool
	end          int64
	rewrites     int32
	open         map[int64]*piece // By producer.
	planned      PartitionPlan
}

// A piece is a Piece with the marks that hold it.
type piece struct {
	Piece Piece
	in    *partitionState
	since int64 // The partition's when the piece was added. If that has changed, the piece is void.
	// firstMark <= activeMark. No marker of the piece's transaction existed before mark activeMark-1 began: that is so of the mark
	// which holds its last data, and of a later one if it is known to have stayed undecided.
	firstMark, activeMark int64
	markerMark            int64 // Or never.
}

// NewWindow starts from the plans that are stored, by topic. A partition that they cover stays covered.
func NewWindow(stored map[string]TopicPlan) *Window {
	w := &Window{
		times:   map[int64]markTime{},
		topics:  map[string]*topicState{},
		waiting: map[*partitionState]bool{},
		touched: map[*partitionState]bool{},
		changed: map[string]bool{},
	}
	for name, plan := range stored {
		w.grow(Topic{Name: name, AddEpoch: plan.AddEpoch, Partitions: len(plan.Partitions)})
		for i, p := range w.topics[name].partitions {
			p.planned = plan.Partitions[i]
			w.classify(p, !p.planned.Uncovered, p.planned.Transactional)
		}
	}
	return w
}

// SetTopics says which topics there are now.
func (w *Window) SetTopics(topics []Topic) {
	addEpochs := map[string]int64{}
	for _, t := range topics {
		addEpochs[t.Name] = t.AddEpoch
	}
	dropped := map[string]bool{}
	for name, t := range w.topics {
		if addEpoch, present := addEpochs[name]; present && addEpoch == t.addEpoch {
			continue
		}
		for _, p := range t.partitions {
			w.Leave(p.Partition)
			delete(w.touched, p)
		}
		w.uncovered -= len(t.partitions)
		w.changed[name] = true
		delete(w.topics, name)
		dropped[name] = true
	}
	w.forgetOffsetsIn(dropped)
	for _, t := range topics {
		w.grow(t)
	}
}

func (w *Window) grow(t Topic) {
	if w.topics[t.Name] == nil {
		w.topics[t.Name] = &topicState{addEpoch: t.AddEpoch}
		w.commits.awaitPoll(w.newest + 1)
	}
	state := w.topics[t.Name]
	// A transaction can reach a new partition at any time, so that is waited for at once if its topic has had any.
	waitFor := len(state.partitions) < t.Partitions &&
		slices.ContainsFunc(state.partitions, func(p *partitionState) bool { return p.covered && p.transactional })
	for i := len(state.partitions); i < t.Partitions; i++ {
		p := &partitionState{Partition: Partition{Topic: t.Name, Index: int32(i)}, planned: PartitionPlan{Uncovered: true}}
		state.partitions = append(state.partitions, p)
		w.uncovered++
		w.classify(p, waitFor, waitFor)
	}
}

func (w *Window) partition(name Partition) *partitionState {
	if t := w.topics[name.Topic]; t != nil && name.Index >= 0 && int(name.Index) < len(t.partitions) {
		return t.partitions[name.Index]
	}
	return nil
}

// classify sets two fields of p, and keeps the counts.
func (w *Window) classify(p *partitionState, covered, transactional bool) {
	count := func(by int) {
		if !p.covered {
			w.uncovered += by
		} else if p.transactional {
			w.transactional += by
		}
	}
	count(-1)
	p.covered = covered
	p.transactional = transactional
	count(1)
}

// Standing reports whether a partition is covered, and whether it has shown transactional batches.
func (w *Window) Standing(name Partition) (covered, transactional bool) {
	p := w.partition(name)
	return p != nil && p.covered, p != nil && p.transactional
}

// Covers reports whether the last plan covers every partition of a topic.
func (w *Window) Covers(t Topic) bool {
	state := w.topics[t.Name]
	if state == nil || state.addEpoch != t.AddEpoch || len(state.partitions) < t.Partitions {
		return false
	}
	return !slices.ContainsFunc(state.partitions, func(p *partitionState) bool { return p.planned.Uncovered })
}

// Transactional reports whether a covered partition has shown transactional batches.
func (w *Window) Transactional() bool { return w.transactional > 0 }

// Outside counts the partitions that are not in the marks, unless all are covered.
func (w *Window) Outside() (outside int) {
	if w.uncovered == 0 {
		return 0
	}
	for _, t := range w.topics {
		for _, p := range t.partitions {
			if p.since == 0 {
				outside++
			}
		}
	}
	return outside
}

// IsOutside reports whether the window has a partition that is not in the marks.
func (w *Window) IsOutside(name Partition) bool {
	p := w.partition(name)
	return p != nil && p.since == 0
}

// Leave takes a partition out of the marks, because it has not reached the next. It comes back with its next report.
func (w *Window) Leave(name Partition) {
	p := w.partition(name)
	if p == nil || p.since == 0 && !p.covered {
		return
	}
	w.classify(p, false, p.transactional)
	p.since = 0
	p.open = nil
	delete(w.waiting, p)
	w.touched[p] = true
}

// Newest is the number of the last mark that was added.
func (w *Window) Newest() int64 { return w.newest }

// Floor is that of the last plan, or 0.
func (w *Window) Floor() int64 { return w.floor }

// Kept returns the newest mark of which the last plan drops no COMMIT, or 0.
func (w *Window) Kept() int64 { return w.kept }

// Began returns when a mark from the floor on began.
func (w *Window) Began(mark int64) time.Time { return w.times[mark].began }

// Add takes in the next mark. Every partition that is in the marks, and has not just left them, must have reached it.
func (w *Window) Add(m Mark) {
	last := w.times[w.newest]
	w.newest++
	w.times[w.newest] = markTime{began: m.Began, served: last.served + min(m.Began.Sub(last.began), maxMarkGap)}
	if len(w.pieces) > maxPieces {
		w.startAnew()
	}
	for _, r := range m.Reports {
		if p := w.partition(r.Partition); p != nil {
			w.addReport(p, r)
		}
	}
	for _, r := range m.Commits {
		w.addCommits(r)
	}
	for _, s := range m.States {
		w.states.add(s, w.newest)
	}
	w.pieces = slices.DeleteFunc(w.pieces, func(p *piece) bool { return p.since != p.in.since })
	w.passUndecided(m.Undecided)
}

func (w *Window) addReport(p *partitionState, r Report) {
	if r.Fresh || p.since == 0 || p.rewrites != r.Rewrites {
		p.since = w.newest
		p.open = nil
		w.waiting[p] = true
	}
	w.classify(p, p.covered, p.transactional || r.Transactional)
	p.end = r.End
	p.rewrites = r.Rewrites
	w.touched[p] = true
	w.addPieces(p, r.Pieces)
}

func (w *Window) addPieces(in *partitionState, pieces []Piece) {
	for _, news := range pieces {
		p := in.open[news.Producer]
		if p == nil {
			p = &piece{in: in, since: in.since, firstMark: w.newest, activeMark: w.newest, markerMark: never}
			w.pieces = append(w.pieces, p)
		} else if news.Last != p.Piece.Last {
			p.activeMark = max(p.activeMark, w.newest)
		}
		p.Piece = news
		switch {
		case news.Marker != nil:
			p.markerMark = w.newest
			delete(in.open, news.Producer)
		case in.open == nil:
			in.open = map[int64]*piece{news.Producer: p}
		default:
			in.open[news.Producer] = p
		}
	}
}

// startAnew forgets the pieces that have ended, as if every partition had given a fresh report.
func (w *Window) startAnew() {
	w.FollowCommits(false)
	w.FollowStates(false)
	for _, old := range w.pieces {
		if p := old.in; p.since == old.since && w.partition(p.Partition) == p {
			r := Report{Partition: p.Partition, End: p.end, Fresh: true, Rewrites: p.rewrites}
			for open := range maps.Values(p.open) {
				r.Pieces = append(r.Pieces, open.Piece)
			}
			w.addReport(p, r)
		}
	}
}
