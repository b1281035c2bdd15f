package consistency

// This file simulates a source. Its records carry their true transaction, which the code under test never sees.
//
// An exactly-once application copies "in" to "mid", and "mid" to "out". Other producers write transactions to "led" and "out". An
// at-least-once application copies in-0 to "plain". Times are in milliseconds.

import (
	"cmp"
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"sort"

	"github.com/kmirror/kmirror/protocol/batch"
)

var (
	in0, in1   = Partition{"in", 0}, Partition{"in", 1}
	mid0, mid1 = Partition{"mid", 0}, Partition{"mid", 1}
	out0, out1 = Partition{"out", 0}, Partition{"out", 1}
	led0, led1 = Partition{"led", 0}, Partition{"led", 1}
	plain      = Partition{"plain", 0}
	bulk       = Partition{"bulk", 0}
	offsetsLog = Partition{"__consumer_offsets", 0}

	tasks         = []Partition{in0, in1, mid0, mid1}
	dataLogs      = []Partition{in0, in1, mid0, mid1, out0, out1, led0, led1, plain, bulk}
	mirroredNames = []Topic{{"in", 1, 2}, {"mid", 1, 2}, {"out", 1, 2}, {"led", 1, 2}, {"plain", 1, 1}, {"bulk", 1, 1}}
	copier        = OffsetKey{"copier", in0}
)

func taskKey(p Partition) OffsetKey { return OffsetKey{"app", p} }

type flow string

const (
	flowV2    flow = "v2"
	flowOld   flow = "old"
	flowMixed flow = "mixed"
)

type trueTransaction struct {
	producer int64
	commit   bool
	records  map[Partition]int
}

// An entry is a batch of one record, at the offset of its index.
type entry struct {
	batch.Batch
	at      float64
	input   int // The input that it is, or derives from; 0 for none.
	txn     *trueTransaction
	offsets map[OffsetKey]int64
}

type timedState struct {
	State
	at float64
}

type sourceSim struct {
	rand      *rand.Rand
	flow      flow
	now, ends float64
	// Between transactions a producer waits for about idle, and between its steps for step. One in 1/stuck markers is late.
	idle, step, stuck float64
	longOpen          bool

	logs    map[Partition][]entry
	starts  map[Partition][][2]float64 // When, and the offset.
	states  []timedState
	txns    []*trueTransaction // In the order of their decisions.
	skew    map[Partition]float64
	waiting []process

	openAt    map[Partition]map[int64]int64
	committed map[OffsetKey]int64
	pending   map[OffsetKey]int
	owned     map[Partition]bool
	producers int64
}

type process struct {
	due  float64
	next func() (float64, bool)
}

func simulateSource(r *rand.Rand, f flow, ends float64) *sourceSim {
	s := &sourceSim{
		rand: r, flow: f, ends: ends, stuck: pick(r, 0, 0.01, 0.04), longOpen: ends > 30_000,
		logs: map[Partition][]entry{}, starts: map[Partition][][2]float64{}, skew: map[Partition]float64{},
		openAt: map[Partition]map[int64]int64{}, committed: map[OffsetKey]int64{}, pending: map[OffsetKey]int{}, owned: map[Partition]bool{},
	}
	pace := pick(r, [2]float64{8, 35}, [2]float64{8, 35}, [2]float64{900, 35}, [2]float64{8, 500})
	s.idle = pace[0]
	s.step = pace[1]
	if s.longOpen {
		s.idle = max(s.idle, 300)
		s.spawn(s.producer(false, 40_000))
	}
	for _, p := range append(dataLogs, offsetsLog) {
		s.skew[p] = s.between(-1.5, 1.5)
		s.openAt[p] = map[int64]int64{}
	}
	for _, app := range []bool{true, true, true, false, false} {
		s.spawn(s.producer(app, 0))
	}
	s.spawn(s.feed)
	s.spawn(s.copyAtLeastOnce)
	s.spawn(s.purge)
	for len(s.waiting) > 0 {
		first := slices.MinFunc(s.waiting, func(a, b process) int { return cmp.Compare(a.due, b.due) })
		i := slices.IndexFunc(s.waiting, func(p process) bool { return p.due == first.due })
		s.waiting = slices.Delete(s.waiting, i, i+1)
		s.now = first.due
		if delay, more := first.next(); more {
			s.waiting = append(s.waiting, process{s.now + delay, first.next})
		}
	}
	return s
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func (s *sourceSim) between(low, high float64) float64 { return low + s.rand.Float64()*(high-low) }

func (s *sourceSim) chance(p float64) bool { return s.rand.Float64() < p }

// spawn runs a process, which yields the times that it waits for.
func (s *sourceSim) spawn(run iter.Seq[float64]) {
	next, _ := iter.Pull(run) // Every process runs to its end.
	s.waiting = append(s.waiting, process{s.now, next})
}

func (s *sourceSim) append(p Partition, e entry) {
	e.at = s.now
	e.SetBaseOffset(int64(len(s.logs[p])))
	s.logs[p] = append(s.logs[p], e)
}

func oneRecord(p batch.Producer) batch.Batch { return batch.Build(p, []batch.Record{{}}) }

func (s *sourceSim) feed(wait func(float64) bool) {
	for input := 1; s.now < s.ends; input++ {
		s.append(pick(s.rand, in0, in1), entry{Batch: oneRecord(batch.NoProducer()), input: input})
		if s.chance(0.3) { // Records outside transactions also lie among those inside.
			s.append(pick(s.rand, bulk, led0), entry{Batch: oneRecord(batch.NoProducer())})
		}
		wait(s.rand.ExpFloat64() * 60)
	}
}

func (s *sourceSim) copyAtLeastOnce(wait func(float64) bool) {
	for s.now < s.ends {
		wait(s.rand.ExpFloat64() * 250)
		end := int64(len(s.logs[in0]))
		for _, e := range s.logs[in0][s.committed[copier]:end] {
			s.append(plain, entry{Batch: oneRecord(batch.NoProducer()), input: e.input})
		}
		wait(s.between(1, 10))
		s.committed[copier] = end
		s.append(offsetsLog, entry{Batch: oneRecord(batch.NoProducer()), offsets: map[OffsetKey]int64{copier: end}})
	}
}

// purge deletes what has been consumed of "mid", as Kafka Streams does.
func (s *sourceSim) purge(wait func(float64) bool) {
	for s.now < s.ends {
		wait(s.rand.ExpFloat64() * 1000)
		for _, p := range []Partition{mid0, mid1} {
			s.starts[p] = append(s.starts[p], [2]float64{s.now, float64(s.committed[taskKey(p)])})
		}
	}
}

// A session is one producer, in the middle of a transaction.
type session struct {
	*sourceSim
	id        int64
	epoch     int16
	v2        bool
	skew      float64 // Of its coordinator.
	positions map[Partition]int64

	txn     *trueTransaction
	listed  []Partition
	offsets map[OffsetKey]int64
}

func (s *sourceSim) producer(app bool, holdOpen float64) iter.Seq[float64] {
	return func(wait func(float64) bool) {
		s.producers++
		p := &session{sourceSim: s, id: s.producers, skew: s.between(-1.5, 1.5), positions: map[Partition]int64{}}
		p.v2 = s.flow == flowV2 || s.flow == flowMixed && s.chance(0.5)
		for s.now < s.ends {
			wait(s.rand.ExpFloat64() * s.idle)
			p.txn = &trueTransaction{producer: p.id, records: map[Partition]int{}}
			p.listed = nil
			p.offsets = map[OffsetKey]int64{}
			for range 1 + s.rand.IntN(4) {
				if app {
					p.process()
				} else {
					p.write(pick(s.rand, led0, led1, out0, out1), entry{})
				}
				wait(s.between(0.3, 1.7) * s.step)
			}
			wait(holdOpen)
			if len(p.offsets) > 0 {
				p.write(offsetsLog, entry{offsets: p.offsets})
				for key := range p.offsets {
					s.pending[key]++
				}
				wait(s.between(0.1, 8))
			}
			if len(p.listed) > 0 {
				p.end(wait)
			}
		}
	}
}

func (p *session) note(phase Phase, epoch int16) {
	state := State{Producer: p.id, Epoch: epoch, Phase: phase, Partitions: slices.Clone(p.listed), Millis: int64(p.now + p.skew)}
	p.states = append(p.states, timedState{state, p.now})
}

func (p *session) write(to Partition, e entry) {
	if !slices.Contains(p.listed, to) {
		p.listed = append(p.listed, to)
		p.note(Ongoing, p.epoch)
		p.openAt[to][p.id] = int64(len(p.logs[to]))
	}
	e.Batch = oneRecord(batch.Producer{ID: p.id, Epoch: p.epoch, Transactional: true})
	e.txn = p.txn
	p.txn.records[to]++
	p.append(to, e)
}

// process reads some of a task's input, at read_committed. It takes up a task only once that has a stable offset.
func (p *session) process() {
	for _, task := range tasks {
		if !p.owned[task] && p.pending[taskKey(task)] == 0 && len(p.positions) < 3 && p.chance(0.5) {
			p.owned[task] = true
			p.positions[task] = p.committed[taskKey(task)]
		}
	}
	if len(p.positions) == 0 {
		return
	}
	task := pick(p.rand, slices.SortedFunc(maps.Keys(p.positions), Partition.Compare)...)
	stable := slices.Min(append(slices.Collect(maps.Values(p.openAt[task])), int64(len(p.logs[task])), p.positions[task]+12))
	for ; p.positions[task] < stable; p.positions[task]++ {
		p.offsets[taskKey(task)] = p.positions[task] + 1
		switch e := p.logs[task][p.positions[task]]; {
		case e.Control() || e.txn != nil && !e.txn.commit:
		case task.Topic == "in":
			p.write(pick(p.rand, mid0, mid1), entry{input: e.input})
		default:
			p.write(pick(p.rand, out0, out1), entry{input: e.input})
		}
	}
}

func (p *session) end(wait func(float64) bool) {
	p.txn.commit = p.chance(0.85)
	p.txns = append(p.txns, p.txn)
	if idle := pick(p.rand, led0, out0); p.chance(0.1) && !slices.Contains(p.listed, idle) { // It gets a marker with no data.
		p.listed = append(p.listed, idle)
	}
	p.v2 = p.v2 || p.flow == flowMixed && p.chance(0.02)
	if timedOut := !p.txn.commit && p.chance(0.3); p.v2 || timedOut {
		p.epoch++
	}
	phases := map[bool][2]Phase{true: {PrepareCommit, CompleteCommit}}[p.txn.commit]
	p.note(phases[0], p.epoch)
	left := len(p.listed)
	for _, to := range p.listed {
		p.spawn(func(wait func(float64) bool) {
			p.mark(to, wait)
			left--
		})
	}
	for _, task := range slices.SortedFunc(maps.Keys(p.positions), Partition.Compare) {
		if !p.txn.commit || p.chance(0.4) {
			p.owned[task] = false
			delete(p.positions, task)
		}
	}
	for left > 0 {
		wait(5)
	}
	p.note(phases[1], p.epoch)
	if p.chance(0.02) {
		p.producers++
		p.id = p.producers
		p.epoch = 0
	}
}

func (p *session) mark(to Partition, wait func(float64) bool) {
	if p.chance(p.stuck) {
		wait(p.between(100, 1500))
	}
	wait(p.between(0.1, 12))
	marker := batch.Marker{ProducerID: p.id, ProducerEpoch: p.epoch, Commit: p.txn.commit}
	p.append(to, entry{Batch: batch.BuildMarker(marker, int64(p.now+p.sourceSim.skew[to]))})
	delete(p.openAt[to], p.id)
	for key, offset := range p.offsets {
		if to == offsetsLog {
			p.pending[key]--
		}
		if to == offsetsLog && p.txn.commit {
			p.committed[key] = offset
		}
	}
	if p.chance(0.03) {
		wait(p.between(1, 30))
		p.append(to, entry{Batch: batch.BuildMarker(marker, int64(p.now+p.sourceSim.skew[to]))})
	}
}

func (s *sourceSim) endAt(p Partition, t float64) int64 {
	return int64(sort.Search(len(s.logs[p]), func(i int) bool { return s.logs[p][i].at > t }))
}

func (s *sourceSim) startAt(p Partition, t float64) (start int64) {
	for _, purge := range s.starts[p] {
		if purge[0] <= t {
			start = int64(purge[1])
		}
	}
	return start
}

// stableAt is the last stable offset.
func (s *sourceSim) stableAt(p Partition, t float64) int64 {
	var pieces Pieces
	stable := s.endAt(p, t)
	for _, e := range s.logs[p][:stable] {
		if e.Transactional() {
			pieces.Note(e.Batch)
		}
	}
	pieces.Forget()
	for _, open := range pieces.Take() {
		stable = min(stable, open.First)
	}
	return stable
}

func (s *sourceSim) ongoingAt(t float64) map[int64]bool {
	ongoing := map[int64]bool{}
	for _, state := range s.states {
		if state.at <= t {
			ongoing[state.Producer] = state.Phase == Ongoing
		}
	}
	return ongoing
}

// offsetsAt is what a poll gives.
func (s *sourceSim) offsetsAt(t float64) map[OffsetKey]int64 {
	offsets := map[OffsetKey]int64{}
	for _, e := range committedEntries(s.logs[offsetsLog][:s.endAt(offsetsLog, t)]) {
		maps.Copy(offsets, e.offsets)
	}
	return offsets
}

// committedEntries is what a read_committed consumer gets once all that is open has been aborted, in the order of the commits.
func committedEntries(log []entry) (visible []entry) {
	held := map[int64][]entry{}
	for _, e := range log {
		marker, isMarker := e.Marker()
		switch {
		case isMarker && marker.Commit:
			visible = append(visible, held[marker.ProducerID]...)
			fallthrough
		case isMarker:
			delete(held, marker.ProducerID)
		case e.Transactional():
			held[e.ProducerID()] = append(held[e.ProducerID()], e)
		default:
			visible = append(visible, e)
		}
	}
	return visible
}
