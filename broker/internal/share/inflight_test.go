package share

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/kmirror/kmirror/broker/internal/group"
)

// A model is an inFlight with one recordState per offset.
type model [40]recordState

func (m *model) release(r groupConfig, due func(offset int64, f recordState) bool) {
	for o, f := range m {
		if f.holder != "" && due(int64(o), f) {
			m[o] = recordState{deliveries: f.deliveries}
			if f.deliveries >= r.maxDeliveries {
				m[o] = recordState{done: true}
			}
		}
	}
}

func flatten(t *rapid.T, records *inFlight) (m model) {
	for o := range records.start {
		m[o].done = true
	}
	at := records.start
	last := recordState{done: true}
	for _, s := range records.spans {
		if s.first != at || s.end <= s.first || s.recordState == last {
			t.Fatalf("spans from %d are malformed: %+v", records.start, records.spans)
		}
		for last = s.recordState; at < s.end; at++ {
			m[at] = s.recordState
		}
	}
	return m
}

func TestInFlightMatchesAModelWithOneStatePerOffset(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var records inFlight
		var m model
		r := groupConfig{lock: 3, maxDeliveries: 3, maxInFlight: 100, mayRenew: true}
		now := time.Unix(0, 0)
		draw := func(t *rapid.T) (member string, first, end int64) {
			first = records.start + rapid.Int64Range(-2, 10).Draw(t, "first")
			first = max(0, min(first, int64(len(m)-1)))
			return rapid.SampledFrom([]string{"a", "b"}).Draw(t, "member"), first, min(first+rapid.Int64Range(1, 6).Draw(t, "n"), int64(len(m)))
		}
		t.Repeat(map[string]func(*rapid.T){
			"acquire": func(t *rapid.T) {
				member, first, end := draw(t)
				limit := rapid.SampledFrom([]int64{2, math.MaxInt64}).Draw(t, "limit")
				var got, want [][2]int64
				for o := first; o < end && int64(len(want)) < limit; o++ {
					if m[o].available() {
						m[o] = recordState{deliveries: m[o].deliveries + 1, holder: member, expires: now.Add(r.lock).UnixNano()}
						want = append(want, [2]int64{o, int64(m[o].deliveries)})
					}
				}
				ranges, count := records.acquire(nil, first, end, limit, member, r, now)
				for _, a := range ranges {
					for o := a.FirstOffset; o <= a.LastOffset; o++ {
						got = append(got, [2]int64{o, int64(a.DeliveryCount)})
					}
				}
				if !slices.Equal(got, want) || int(count) != len(want) {
					t.Fatalf("acquired %d: %v, want %v", count, got, want)
				}
			},
			"acknowledge": func(t *rapid.T) {
				member, first, end := draw(t)
				kind := rapid.Int8Range(ackAccept, ackRenew).Draw(t, "type")
				start := max(first, min(records.start, end))
				foreign := slices.ContainsFunc(m[start:end], func(f recordState) bool { return f.holder != member })
				if err := records.acknowledge([]ack{{first, end, kind}}, member, r, now); foreign != (err != nil) {
					t.Fatalf("error = %v for %+v", err, m[start:end])
				}
				for o := start; o < end && !foreign; o++ {
					switch kind {
					case ackRenew:
						m[o].expires = now.Add(r.lock).UnixNano()
					case ackRelease:
						m.release(r, func(at int64, _ recordState) bool { return at == o })
					default:
						m[o] = recordState{done: true}
					}
				}
			},
			"skip": func(t *rapid.T) {
				_, first, _ := draw(t)
				records.skip(first, first+1)
				if m[first].available() {
					m[first] = recordState{done: true}
				}
			},
			"wait": func(*rapid.T) {
				now = now.Add(1)
				records.expire(r, now)
				m.release(r, func(_ int64, f recordState) bool { return f.expires <= now.UnixNano() })
			},
			"change leader": func(*rapid.T) {
				records = restore(group.ShareState{Start: records.start, Spans: records.saved()})
				for o, f := range m {
					if f.holder != "" {
						m[o] = recordState{deliveries: f.deliveries - 1}
					}
				}
			},
			"": func(t *rapid.T) {
				if got := flatten(t, &records); got != m {
					t.Fatalf("states (-want +got):\n%s", cmp.Diff(m, got, cmp.AllowUnexported(recordState{})))
				}
			},
		})
	})
}

func TestAtTheInFlightLimitOnlyReleasedRecordsAreOffered(t *testing.T) {
	records := inFlight{start: 10}
	r := groupConfig{maxInFlight: 5, maxDeliveries: 5}
	records.acquire(nil, 10, 15, 5, "a", r, time.Time{})
	if offset, ok := records.next(0, r); ok {
		t.Errorf("offset %d is on offer", offset)
	}
	if err := records.acknowledge([]ack{{12, 13, ackRelease}}, "a", r, time.Time{}); err != nil {
		t.Fatal(err)
	}
	if offset, ok := records.next(0, r); !ok || offset != 12 {
		t.Errorf("next = %d, %v, want 12", offset, ok)
	}
}

func FuzzParsedAcksAscendAndCoverTheirBatches(f *testing.F) {
	f.Add(int64(0), int64(2), []byte{1, 1, 2}, int64(3), int64(math.MaxInt64))
	f.Add(int64(0), int64(2), []byte{3}, int64(3), int64(9))
	f.Fuzz(func(t *testing.T, first, last int64, kinds []byte, nextFirst, nextLast int64) {
		batches := []ackBatch{
			{FirstOffset: first, LastOffset: last},
			{FirstOffset: nextFirst, LastOffset: nextLast, AcknowledgeTypes: []int8{ackAccept}},
		}
		for _, kind := range kinds {
			batches[0].AcknowledgeTypes = append(batches[0].AcknowledgeTypes, int8(kind))
		}
		acks, err := parseAcks(batches, false)
		if err != nil {
			return
		}
		var floor, covered int64
		for _, a := range acks {
			if a.first < floor || a.end <= a.first || a.kind > ackReject {
				t.Fatalf("%+v gave %+v", batches, acks)
			}
			floor = a.end
			covered += a.end - a.first
		}
		if covered != last-first+nextLast-nextFirst+2 {
			t.Errorf("%+v gave %+v", batches, acks)
		}
	})
}
