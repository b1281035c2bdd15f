package pushplan

import (
	"flag"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/kmirror/kmirror/protocol/batch"
)

var seeds = flag.Uint64("push-seeds", 400, "how many histories the property test tries")

// A kafkaLog takes appends and markers by Kafka's rules for producers.
type kafkaLog struct {
	*memoryLog
	producers map[int64]*producerState
}

type producerState struct {
	epoch            int16
	coordinatorEpoch int32
	nextSequence     int32
}

// A request is a step on its way, or those of its markers that are still to be appended.
type request struct {
	step        Step
	leaderEpoch int32
}

// serve appends a batch or up to some markers, and reports whether all were taken.
func (k *kafkaLog) serve(r request, markers int64) bool {
	p := r.step.Producer
	state := k.producers[p.ID]
	if state == nil {
		state = &producerState{epoch: p.Epoch, coordinatorEpoch: -1, nextSequence: p.Sequence}
	}
	next := *state
	if p.Epoch > state.epoch {
		next = producerState{epoch: p.Epoch, coordinatorEpoch: state.coordinatorEpoch}
	}
	switch {
	case p.Epoch < state.epoch:
		return false
	case r.step.Kind == Append && r.step.Batch.BaseSequence() == next.nextSequence:
		next.nextSequence += r.step.Batch.Count()
		k.put(r.step.Batch)
	case r.step.Kind == Append || r.leaderEpoch < state.coordinatorEpoch || markers == 0:
		return false
	default:
		next.coordinatorEpoch = r.leaderEpoch
		for range markers {
			k.put(batch.BuildMarker(batch.Marker{ProducerID: p.ID, ProducerEpoch: p.Epoch, CoordinatorEpoch: r.leaderEpoch}, 0))
		}
	}
	k.producers[p.ID] = &next
	return r.step.Kind == Append || markers == r.step.End-r.step.Offset
}

type writer struct {
	leaderEpoch int32
	planner     Planner
	// at counts only while sure is set.
	at   Position
	sure bool
}

// A world is a leader and its deposed predecessor, pushing over a network that loses answers and holds requests back.
type world struct {
	t             *testing.T
	random        *rand.Rand
	ours          *memoryLog
	theirs        kafkaLog
	rules         Rules
	leader, stale *writer
	delayed       []request
	// fenced is set if the leader has appended a marker since any was last held back. Until then only the lease and the wait for a
	// still log keep late markers away, so the network delivers them only during that wait.
	fenced bool
}

const producerID = 77

func (w *world) resume(writer *writer) {
	var last batch.Batch
	if n := len(w.theirs.batches); n > 0 {
		last = w.theirs.batches[n-1]
	}
	at, ok := Resume(w.theirs.end, last, producerID, 0)
	if !ok {
		w.t.Fatalf("no producer at offset %d", w.theirs.end)
	}
	at.SpentEpoch = writer.at.SpentEpoch
	writer.at = at
	writer.sure = true
}

// plan reports false at the log's end.
func (w *world) plan(writer *writer) (Step, bool) {
	if !writer.sure {
		w.resume(writer)
	}
	for {
		step, err := writer.planner.Next(writer.at, w.rules)
		check(w.t, err)
		if step.Kind != Read {
			return step, true
		}
		chunk, err := w.ours.reader(func() int { return 1 + w.random.IntN(6) }).Read(w.t.Context(), writer.at.Offset)
		check(w.t, err)
		if !writer.planner.Load(writer.at.Offset, chunk) {
			return step, false
		}
	}
}

// act has a writer take one step, and reports whether it had one to take.
func (w *world) act(writer *writer) bool {
	step, due := w.plan(writer)
	if !due || writer == w.stale && step.Kind == Mark { // Its lease has ended. Its appends need none to be safe.
		return due
	}
	r := request{step: step, leaderEpoch: writer.leaderEpoch}
	writer.at = writer.at.Sending(step)
	writer.sure = false
	markers := step.End - step.Offset
	fate := w.random.IntN(10)
	if fate == 0 {
		w.delayed = append(w.delayed, r)
		w.fenced = w.fenced && step.Kind != Mark
		return true
	}
	if fate == 1 {
		markers = w.random.Int64N(markers + 1)
	}
	taken := w.theirs.serve(r, markers)
	w.fenced = w.fenced || step.Kind == Mark && markers > 0
	if taken && fate > 2 {
		writer.at = writer.at.After(step)
		writer.sure = true
	}
	return true
}

func (w *world) deliverLate() {
	if len(w.delayed) == 0 {
		return
	}
	i := w.random.IntN(len(w.delayed))
	r := w.delayed[i]
	duringWait := !w.leader.sure && r.step.Offset == w.theirs.end
	if r.step.Kind == Append || w.fenced || duringWait {
		w.theirs.serve(r, r.step.End-r.step.Offset)
		w.delayed = slices.Delete(w.delayed, i, i+1)
	}
}

func (w *world) run() {
	for {
		switch w.random.IntN(12) {
		case 0:
			w.stale = w.leader
			w.leader = &writer{leaderEpoch: w.stale.leaderEpoch + 1}
		case 1, 2:
			w.deliverLate()
		case 3, 4:
			w.act(w.stale)
		default:
			if !w.act(w.leader) {
				return
			}
		}
	}
}

func TestEveryRecordLandsOnItsOffsetThroughLostAnswersAndTwoWriters(t *testing.T) {
	for seed := range *seeds {
		random := rand.New(rand.NewPCG(seed, 1))
		w := world{t: t, random: random, ours: randomLog(t, random), leader: &writer{leaderEpoch: 1}, stale: new(writer)}
		w.theirs = kafkaLog{memoryLog: newLog(0), producers: map[int64]*producerState{}}
		w.rules = Rules{HeadEnd: w.ours.start, MergeBytes: 50 + random.IntN(500), FillerEnd: random.Int64N(2) * random.Int64N(w.ours.end)}
		w.run()
		for len(w.delayed) > 0 && w.fenced {
			w.deliverLate()
		}
		w.theirs.start = w.ours.start
		seen := 0
		check(t, w.theirs.log().Records(t.Context(), 0, func(r batch.Record) bool {
			want, visible := w.ours.visible[r.Offset]
			switch {
			case visible && sameRecord(r, want):
				seen++
			case visible || !IsFiller(r) || r.Offset >= w.rules.FillerEnd:
				t.Fatalf("seed %d: offset %d holds %+v, want %+v", seed, r.Offset, r, want)
			}
			return true
		}))
		if seen != len(w.ours.visible) || w.theirs.end != w.ours.end {
			t.Fatalf("seed %d: %d records up to offset %d, want %d up to %d", seed, seen, w.theirs.end, len(w.ours.visible), w.ours.end)
		}
		for _, b := range w.theirs.batches {
			if !b.Control() && (b.Thinned() || b.Transactional() || b.LogAppendTime() || b.Check() != nil) {
				t.Fatalf("seed %d: Kafka would refuse or change the batch at offset %d", seed, b.BaseOffset())
			}
		}
		c, err := Compare(t.Context(), w.ours.log(), w.theirs.log(), w.ours.start, CompareOptions{})
		if err != nil || c.Differs != None || c.Next != w.ours.end {
			t.Fatalf("seed %d: the comparison gives %+v, %v", seed, c, err)
		}
	}
}

func TestAProducerIsReplacedBeforeItsEpochRunsOut(t *testing.T) {
	l := newLog(0)
	l.mark(1, false)
	var planner Planner
	planner.Load(0, Chunk{Batches: l.batches[0]})
	for spent, want := range map[int16]Kind{math.MaxInt16 - 2: Mark, math.MaxInt16 - 1: NewProducer} {
		if step, _ := planner.Next(Position{SpentEpoch: spent}, Rules{}); step.Kind != want {
			t.Errorf("after epoch %d: got %+v, want kind %d", spent, step, want)
		}
	}
}

func TestTheForecastEndsTombstonesAtTheLastCompactionGap(t *testing.T) {
	l := newLog(5)
	for range manyGaps {
		l.end += 2
		l.write(batch.NoProducer(), "a=1")
	}
	fillerEnd := l.end - 1
	l.write(batch.Producer{ID: 1, Transactional: true}, "b=1")
	l.mark(1, true)
	for tombstones, want := range map[bool]Forecast{
		true:  {Head: 5, Tombstones: 2 * manyGaps, Markers: 1, Gaps: 1, FillerEnd: fillerEnd, FillerMillis: 1000},
		false: {Head: 5, Markers: 2*manyGaps + 1, Gaps: manyGaps + 1},
	} {
		got, err := Predict(t.Context(), l.log(), 0, tombstones, math.MaxInt64)
		want.Cleaned = true
		want.Bytes = int64((manyGaps + 1) * len(l.batches[0]))
		if err != nil || got != want {
			t.Errorf("with tombstones %v: got %+v, %v; want %+v", tombstones, got, err, want)
		}
	}
}
