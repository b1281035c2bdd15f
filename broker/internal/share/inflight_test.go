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

// A model is a window with one fate per offset.
type model [40]fate

func (m *model) giveBack(r rules, due func(offset int64, f fate) bool) {
	for o, f := range m {
		if f.holder != "" && due(int64(o), f) {
			m[o] = fate{deliveries: f.deliveries}
			if f.deliveries >= r.maxDeliveries {
				m[o] = fate{done: true}
			}
		}
	}
}

func flatten(t *rapid.T, w *window) (m model) {
	for o := range w.start {
		m[o].done = true
	}
	at, last := w.start, fate{done: true}
	for _, s := range w.spans {
		if s.first != at || s.end <= s.first || s.fate == last {
			t.Fatalf("spans from %d are malformed: %+v", w.start, w.spans)
		}
		for last = s.fate; at < s.end; at++ {
			m[at] = s.fate
		}
	}
	return m
}

func TestWindowMatchesAModelWithOneFatePerOffset(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var w window
		var m model
		r, now := rules{lock: 3, maxDeliveries: 3, maxInFlight: 100, mayRenew: true}, time.Unix(0, 0)
		draw := func(t *rapid.T) (member string, first, end int64) {
			first = w.start + rapid.Int64Range(-2, 10).Draw(t, "first")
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
						m[o] = fate{deliveries: m[o].deliveries + 1, holder: member, expires: now.Add(r.lock).UnixNano()}
						want = append(want, [2]int64{o, int64(m[o].deliveries)})
					}
				}
				ranges, count := w.acquire(nil, first, end, limit, member, r, now)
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
				kind, start := rapid.Int8Range(ackAccept, ackRenew).Draw(t, "type"), max(first, min(w.start, end))
				foreign := slices.ContainsFunc(m[start:end], func(f fate) bool { return f.holder != member })
				if err := w.acknowledge([]ack{{first, end, kind}}, member, r, now); foreign != (err != nil) {
					t.Fatalf("error = %v for %+v", err, m[start:end])
				}
				for o := start; o < end && !foreign; o++ {
					switch kind {
					case ackRenew:
						m[o].expires = now.Add(r.lock).UnixNano()
					case ackRelease:
						m.giveBack(r, func(at int64, _ fate) bool { return at == o })
					default:
						m[o] = fate{done: true}
					}
				}
			},
			"skip": func(t *rapid.T) {
				_, first, _ := draw(t)
				if w.skip(first, first+1); m[first].available() {
					m[first] = fate{done: true}
				}
			},
			"wait": func(*rapid.T) {
				now = now.Add(1)
				w.expire(r, now)
				m.giveBack(r, func(_ int64, f fate) bool { return f.expires <= now.UnixNano() })
			},
			"change leader": func(*rapid.T) {
				w = restore(group.ShareState{Start: w.start, Spans: w.saved()})
				for o, f := range m {
					if f.holder != "" {
						m[o] = fate{deliveries: f.deliveries - 1}
					}
				}
			},
			"": func(t *rapid.T) {
				if got := flatten(t, &w); got != m {
					t.Fatalf("fates (-want +got):\n%s", cmp.Diff(m, got, cmp.AllowUnexported(fate{})))
				}
			},
		})
	})
}

func TestAFullWindowOffersOnlyWhatWasGivenBack(t *testing.T) {
	w, r := window{start: 10}, rules{maxInFlight: 5, maxDeliveries: 5}
	w.acquire(nil, 10, 15, 5, "a", r, time.Time{})
	if offset, ok := w.next(0, r); ok {
		t.Errorf("offset %d is on offer", offset)
	}
	if err := w.acknowledge([]ack{{12, 13, ackRelease}}, "a", r, time.Time{}); err != nil {
		t.Fatal(err)
	}
	if offset, ok := w.next(0, r); !ok || offset != 12 {
		t.Errorf("next = %d, %v, want 12", offset, ok)
	}
}

func FuzzParsedAcksAscendAndCoverTheirBatches(f *testing.F) {
	f.Add(int64(0), int64(2), []byte{1, 1, 2}, int64(3), int64(math.MaxInt64))
	f.Add(int64(0), int64(2), []byte{3}, int64(3), int64(9))
	f.Fuzz(func(t *testing.T, first, last int64, kinds []byte, nextFirst, nextLast int64) {
		batches := []ackBatch{{FirstOffset: first, LastOffset: last}, {FirstOffset: nextFirst, LastOffset: nextLast, AcknowledgeTypes: []int8{ackAccept}}}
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
			floor, covered = a.end, covered+a.end-a.first
		}
		if covered != last-first+nextLast-nextFirst+2 {
			t.Errorf("%+v gave %+v", batches, acks)
		}
	})
}
