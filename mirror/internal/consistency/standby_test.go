package consistency

// This file simulates a standby: copies that lag, marks, polls, and brokers that restart.

import (
	"maps"
	"slices"
	"sort"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/stored"
)

// A fetchSim is one fetch, and the copy after it.
type fetchSim struct {
	sent, received        float64
	sourceEnd, end, start int64
}

// grants say which internal topics are followed.
type grants struct{ commits, states bool }

// A leaderSim is a partition's leader, or the reader of __consumer_offsets.
type leaderSim struct {
	pieces               Pieces
	read                 int64
	fresh, transactional bool
}

type pollSim struct {
	after   int64 // The mark.
	offsets map[OffsetKey]int64
}

// A durable is all that outlives the death of the source and of every broker.
type durable struct {
	at        float64 // When it was stored.
	summary   Summary
	plans     map[string]TopicPlan
	offsets   map[OffsetKey]int64
	starts    map[Partition]int64
	offsetsAt float64 // Every offset that the source had by then has been applied.
}

type standbySim struct {
	*sourceSim
	grants
	roundTrip float64
	lists     bool // The source answers ListTransactions.
	fetches   map[Partition][]fetchSim

	window     *Window
	leaders    map[Partition]*leaderSim
	statesRead int
	polls      []pollSim
	startsAt   map[int64]map[Partition]int64 // By mark.
	history    []durable
}

func simulateStandby(source *sourceSim, g grants) *standbySim {
	s := &standbySim{sourceSim: source, grants: g, roundTrip: pick(source.rand, 6.0, 30, 80), fetches: map[Partition][]fetchSim{}}
	s.lists = !s.longOpen && s.chance(0.5)
	for _, p := range dataLogs {
		s.fetchAll(p)
	}
	s.history = []durable{{plans: map[string]TopicPlan{}, offsets: map[OffsetKey]int64{}, starts: map[Partition]int64{}}}
	pause := pick(s.rand, 0.0, 0, 50, 300)
	if s.longOpen {
		pause = 400
	}
	for s.now = 0; s.now < s.ends-1000; s.now += pause {
		if s.window == nil || !s.longOpen && s.chance(0.005) {
			s.restartSyncBroker()
		}
		p := pick(s.rand, dataLogs...)
		if !s.longOpen && s.chance(0.01) {
			s.leaders[p].fresh = true
		}
		s.takeMark()
	}
	return s
}

// fetchAll lets led-1 begin late, "bulk" fall behind for good, and out-1 stand still for a while.
func (s *standbySim) fetchAll(p Partition) {
	var last fetchSim
	stallAt := s.between(0, 3*s.ends)
	s.fetches[p] = []fetchSim{{sent: -1}}
	for t := 0.0; t < s.ends+10_000; t = last.received + s.between(0, 25) {
		switch {
		case p == led1 && t == 0:
			t = pick(s.rand, 0.0, 2000)
		case p == out1 && t > stallAt:
			t += 1500
			stallAt += s.ends
		case p == bulk && t > stallAt:
			t += 10 * s.ends
		}
		read := t + s.between(0.1, 1)*s.roundTrip
		f := fetchSim{sent: t, received: read + s.between(0.1, 1)*s.roundTrip, sourceEnd: s.endAt(p, read)}
		if s.chance(0.003) {
			f.received += s.between(100, 900)
		}
		f.end = min(f.sourceEnd, last.end+pick[int64](s.rand, 5, 50, 50))
		f.start = min(f.end, s.startAt(p, read))
		s.fetches[p] = append(s.fetches[p], f)
		last = f
	}
}

func (s *standbySim) copyAt(p Partition, t float64) fetchSim {
	fetches := s.fetches[p]
	return fetches[sort.Search(len(fetches), func(i int) bool { return fetches[i].received > t })-1]
}

// caughtUp returns when the copy first holds all that the source had at a fetch sent after t.
func (s *standbySim) caughtUp(p Partition, t float64) float64 {
	fetches := s.fetches[p]
	i := sort.Search(len(fetches), func(i int) bool { return fetches[i].sent >= t })
	for goal := fetches[i].sourceEnd; fetches[i].end < goal && i+1 < len(fetches); {
		i++
	}
	return fetches[i].received
}

func (s *standbySim) restartSyncBroker() {
	s.window = NewWindow(s.history[len(s.history)-1].plans)
	s.window.SetTopics(mirroredNames)
	s.window.FollowCommits(s.commits)
	s.window.FollowStates(s.grants.states)
	s.polls = nil
	s.startsAt = map[int64]map[Partition]int64{}
	s.statesRead = sort.Search(len(s.sourceSim.states), func(i int) bool { return s.sourceSim.states[i].at > s.now })
	if s.leaders == nil {
		s.leaders = map[Partition]*leaderSim{}
	}
	for _, p := range dataLogs {
		if s.leaders[p] == nil {
			s.leaders[p] = new(leaderSim)
		}
		s.leaders[p].fresh = true
	}
	s.leaders[offsetsLog] = &leaderSim{read: s.stableAt(offsetsLog, s.now)}
}

func (s *standbySim) takeMark() {
	w := s.window
	if s.chance(0.2) || len(s.polls) == 0 && w.WantsPoll(0) {
		s.polls = append(s.polls, pollSim{after: w.Newest(), offsets: s.offsetsAt(s.now)})
	}
	began := s.now
	mark := Mark{Began: time.UnixMilli(int64(began))}
	if s.lists && w.HasIdlePiece() {
		mark.Undecided = s.ongoingAt(began)
	}
	starts := map[Partition]int64{}
	for _, p := range dataLogs {
		reply := s.caughtUp(p, began) + s.between(0, 5)
		if covered, transactional := w.Standing(p); !covered && reply > began+500 || !transactional && reply > began+2000 {
			w.Leave(p)
			continue
		}
		if s.chance(0.03) {
			reply += s.between(0, 400)
		}
		s.now = max(s.now, reply)
		starts[p] = s.copyAt(p, reply).start
		mark.Reports = append(mark.Reports, s.report(p, s.copyAt(p, reply).end))
	}
	if s.commits {
		mark.Commits = []CommitsReport{s.readCommits(s.between(began, s.now))}
	}
	s.now += s.roundTrip
	for all := s.sourceSim.states; s.statesRead < len(all) && all[s.statesRead].at <= s.now; s.statesRead++ {
		mark.States = append(mark.States, all[s.statesRead].State)
	}
	w.Add(mark)
	s.startsAt[w.Newest()] = starts
	if summary, made := w.Plan(); made {
		s.store(summary)
	}
}

func (s *standbySim) report(p Partition, end int64) Report {
	l := s.leaders[p]
	for ; l.read < end; l.read++ {
		if e := s.logs[p][l.read]; e.Transactional() {
			l.transactional = true
			l.pieces.Note(e.Batch)
		}
	}
	if l.fresh {
		l.pieces.Forget()
	}
	r := Report{Partition: p, End: end, Fresh: l.fresh, Transactional: l.transactional, Pieces: l.pieces.Take()}
	l.fresh = false
	return r
}

func (s *standbySim) readCommits(t float64) CommitsReport {
	l := s.leaders[offsetsLog]
	r := CommitsReport{Partition: offsetsLog}
	for end := s.endAt(offsetsLog, t); l.read < end; l.read++ {
		e := s.logs[offsetsLog][l.read]
		var offsets []Offset
		for key, offset := range e.offsets {
			offsets = append(offsets, Offset{Key: key, Offset: offset, Position: l.read})
		}
		if !e.Transactional() {
			r.Plain = append(r.Plain, offsets...)
			continue
		}
		piece := l.pieces.Note(e.Batch)
		if !e.Control() {
			piece.Offsets = append(piece.Offsets, offsets...)
		}
	}
	r.Pieces = l.pieces.Take()
	return r
}

// store makes a plan durable, and then lets the floor have its effects, of which a crash may prevent some.
func (s *standbySim) store(summary Summary) {
	w := s.window
	d := s.history[len(s.history)-1]
	d.at = s.now
	d.summary = summary
	d.plans = maps.Clone(d.plans)
	d.offsets = maps.Clone(d.offsets)
	for name, plan := range w.TakeChanges(s.chance(0.1)) {
		var decoded TopicPlan
		if err := stored.Decode(stored.Encode(plan), &decoded); err != nil {
			panic(err)
		}
		d.plans[name] = decoded
	}
	d.starts = maps.Clone(d.starts)
	maps.Copy(d.starts, s.startsAt[w.Floor()])
	if s.chance(0.7) {
		s.applyOffsets(&d)
	}
	s.history = append(s.history, d)
}

func (s *standbySim) applyOffsets(d *durable) {
	w := s.window
	due := slices.IndexFunc(s.polls, func(p pollSim) bool { return p.after > w.Floor() })
	if due < 0 {
		due = len(s.polls)
	}
	settled := w.Settled(due > 0)
	if due > 0 {
		maps.Copy(d.offsets, s.polls[due-1].offsets)
		w.PollApplied(s.polls[due-1].after, nil)
		s.polls = s.polls[due:]
	}
	for _, o := range settled {
		d.offsets[o.Key] = o.Offset
	}
	w.Applied(settled)
	if due > 0 || s.commits {
		d.offsetsAt = float64(w.Began(w.Floor()).UnixMilli())
	}
}
