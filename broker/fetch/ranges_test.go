package fetch

import (
	"bytes"
	"slices"
	"sort"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/semaphore"
	"pgregory.net/rapid"

	"github.com/kmirror/kmirror/protocol/batch"
)

// modelLog is a partition on the source, and the copy that a handler makes of it.
type modelLog struct {
	batches    []batch.Batch
	start, end int64
	epoch      int32

	copied []byte
	next   int64
	// skipped are the offsets that the handler jumped over because the start had passed them.
	skipped [][2]int64
}

func (l *modelLog) grow(t *rapid.T, batches int) {
	for range batches {
		records := make([]batch.Record, rapid.SampledFrom([]int{1, 1, 3, 40}).Draw(t, "records"))
		records[0].Value = make([]byte, rapid.SampledFrom([]int{0, 10, 10, 300, 5000}).Draw(t, "bytes"))
		b := batch.Build(batch.NoProducer(), records)
		b.SetBaseOffset(l.end + rapid.SampledFrom([]int64{0, 0, 0, 1, 7, 100_000}).Draw(t, "gap"))
		l.batches = append(l.batches, b)
		l.end = b.EndOffset()
	}
}

// serve answers as Kafka does: the first batch of the response is whole, and later ones are cut at the limit.
func serve(logs []*modelLog, req *kmsg.FetchRequest) map[int32]*kmsg.FetchResponseTopicPartition {
	answers := map[int32]*kmsg.FetchResponseTopicPartition{}
	room := int(req.MaxBytes)
	first := true
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			l := logs[p.Partition]
			rp := answer(nil)
			rp.Partition = p.Partition
			rp.HighWatermark = l.end
			rp.LogStartOffset = l.start
			answers[p.Partition] = &rp
			from := sort.Search(len(l.batches), func(i int) bool { return l.batches[i].EndOffset() > p.FetchOffset })
			if p.CurrentLeaderEpoch != l.epoch {
				rp.ErrorCode = kerr.FencedLeaderEpoch.Code
			} else if p.FetchOffset < l.start {
				rp.ErrorCode = kerr.OffsetOutOfRange.Code
			} else if rest := l.batches[from:]; len(rest) > 0 {
				limit := max(0, min(room, int(p.PartitionMaxBytes)))
				if first {
					limit = max(limit, len(rest[0]))
				}
				all := slices.Concat(rest...)
				rp.RecordBatches = all[:min(limit, len(all))]
				first = false
				room -= len(rp.RecordBatches)
			}
		}
	}
	return answers
}

func (l *modelLog) handle(r Result) Next {
	if r.Err != nil {
		if l.start > l.next {
			l.skipped = append(l.skipped, [2]int64{l.next, l.start})
			l.next = l.start
		}
		return Next{Position: Position{Offset: l.next, CurrentLeaderEpoch: l.epoch}}
	}
	l.copied = append(l.copied, r.Batches...)
	l.next = r.Position.Offset
	return Next{Position: r.Position}
}

// A flight is a request for ranges, which the broker may have answered by now.
type flight struct {
	req     *kmsg.FetchRequest
	claims  []claim
	answers map[int32]*kmsg.FetchResponseTopicPartition
}

type model struct {
	*plan
	logs    []*modelLog
	flights []*flight
	now     time.Time
}

// sessionRound uses no fetch session, whose workings have tests of their own.
func (m *model) sessionRound(t rapid.TB, maxBytes int32) {
	m.now = m.now.Add(m.limits.Backoff)
	if !m.ready(m.now) {
		return
	}
	resp := &kmsg.FetchResponse{Topics: []kmsg.FetchResponseTopic{{Topic: "t"}}}
	answers := serve(m.logs, m.request(lastByName, maxBytes, m.now))
	for i := range int32(len(m.logs)) {
		if answers[i] != nil {
			resp.Topics[0].Partitions = append(resp.Topics[0].Partitions, *answers[i])
		}
	}
	deliveries, err := m.response(resp, m.now, nil)
	if err != nil {
		t.Fatal(err)
	}
	for _, d := range deliveries {
		m.applyNext(d, d.handler(d.result), false, m.now)
	}
}

func (m *model) send(size int32) {
	if req, claims := m.claim(lastByName, size, 1<<20, 2); len(claims) > 0 {
		m.flights = append(m.flights, &flight{req: req, claims: claims})
	}
}

func (m *model) receive(i int) {
	f := m.flights[i]
	m.flights = slices.Delete(m.flights, i, i+1)
	if f.answers == nil {
		f.answers = serve(m.logs, f.req)
	}
	for j, c := range f.claims {
		m.now = m.now.Add(100 * time.Millisecond)
		if !m.fill(c, f.answers[c.Index], m.now, j == 0) {
			m.returnToSession(c.entry)
		}
		for d, ok := m.pop(c.entry); ok; d, ok = m.pop(c.entry) {
			m.applyNext(d, d.handler(d.result), false, m.now)
		}
	}
}

func (m *model) act(t *rapid.T) {
	l := rapid.SampledFrom(m.logs).Draw(t, "partition")
	flight := rapid.IntRange(0, max(0, len(m.flights)-1)).Draw(t, "flight")
	switch n := rapid.IntRange(0, 39).Draw(t, "action"); {
	case n < 16:
		m.send(rapid.SampledFrom([]int32{1, 200, 3000}).Draw(t, "size"))
	case n < 26 && len(m.flights) > 0:
		m.receive(flight)
	case n < 29 && len(m.flights) > 0:
		m.flights[flight].answers = serve(m.logs, m.flights[flight].req)
	case n < 35:
		m.sessionRound(t, 200)
		m.tails.begin(rapid.SampledFrom([]float64{1, 1e9}).Draw(t, "rate"))
		m.startRanges(m.now)
	case n == 35 || n == 39:
		l.grow(t, rapid.SampledFrom([]int{1, 5}).Draw(t, "batches"))
	case n == 36:
		l.start = rapid.Int64Range(l.start, l.end).Draw(t, "start")
	case n == 37:
		l.epoch++
	case n == 38 && len(m.flights) > 0: // Its connection fails.
		m.flights = slices.Delete(m.flights, flight, flight+1)
		m.returnAllToSession()
	}
}

func TestReorderedRangesEqualASequentialCopy(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		budget := rapid.SampledFrom([]int64{0, 20_000, 1 << 30}).Draw(t, "budget")
		m := model{plan: newPlan(Limits{}.withDefaults(), false)}
		m.memory = semaphore.NewWeighted(budget)
		for i := range rapid.Int32Range(1, 3).Draw(t, "partitions") {
			l := new(modelLog)
			l.grow(t, rapid.SampledFrom([]int{2, 80}).Draw(t, "backlog")) // A short one is soon down to its tail.
			m.logs = append(m.logs, l)
			m.add(Partition{Topic: "t", Index: i}, Position{}, l.handle, m.now)
		}
		for range 150 {
			m.act(t)
		}
		for steps := 0; m.ranged > 0 || slices.ContainsFunc(m.logs, func(l *modelLog) bool { return l.next < l.end }); steps++ {
			m.send(3000)
			if steps > 2000 {
				t.Fatal("the copy is stuck")
			}
			if len(m.flights) > 0 {
				m.receive(0)
			} else {
				m.sessionRound(t, 10_000)
			}
		}
		for i, l := range m.logs {
			var want []byte
			for _, b := range l.batches {
				if !slices.ContainsFunc(l.skipped, func(s [2]int64) bool { return b.EndOffset() > s[0] && b.EndOffset() <= s[1] }) {
					want = append(want, b...)
				}
			}
			if !bytes.Equal(l.copied, want) {
				t.Fatalf("partition %d: copied %d bytes, want %d", i, len(l.copied), len(want))
			}
		}
		if !m.memory.TryAcquire(budget) {
			t.Fatal("some of the memory budget was never given back")
		}
	})
}
