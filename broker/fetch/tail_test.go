package fetch

import (
	"testing"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/protocol/batch"
)

func (l *modelLog) write(bytes int) {
	b := batch.Build(batch.NoProducer(), []batch.Record{{Value: make([]byte, bytes)}})
	b.SetBaseOffset(l.end)
	l.batches, l.end = append(l.batches, b), b.EndOffset()
}

// live returns partitions that a session of 100 KB a second has caught up with and handed over.
func live(t *testing.T, partitions int32) *model {
	m := &model{plan: newPlan(Limits{}.withDefaults(), false)}
	m.memory = semaphore.NewWeighted(0)
	for i := range partitions {
		m.logs = append(m.logs, new(modelLog))
		m.logs[i].write(100)
		m.add(Partition{Topic: "t", Index: i}, Position{}, m.logs[i].handle, m.now)
	}
	m.sessionRound(t, 1<<20)
	m.tails.begin(100_000)
	m.spread(m.now)
	return m
}

func TestTailsAreFollowedOnlyWhileTheSessionCouldNotCarryThem(t *testing.T) {
	for name, tc := range map[string]struct{ bytesPerRound, wantStitched int }{
		"heavy traffic keeps the busy partition and returns the quiet one": {20_000, 1},
		"light traffic returns both":                                       {1000, 0},
	} {
		t.Run(name, func(t *testing.T) {
			m := live(t, 2)
			busy := m.logs[0]
			for start := m.now; m.now.Sub(start) < 5*quietFor && m.stitched > 0; {
				busy.write(tc.bytesPerRound)
				for m.launch(firstBytes); len(m.flights) < m.stitched; {
					m.launch(firstBytes)
				}
				for len(m.flights) > 0 {
					m.land(0)
				}
				if busy.next != busy.end {
					t.Fatalf("copied up to offset %d of %d", busy.next, busy.end)
				}
			}
			if m.stitched != tc.wantStitched {
				t.Errorf("spare connections keep %d partitions, want %d", m.stitched, tc.wantStitched)
			}
		})
	}
}

func TestABacklogKeepsNoTrickleFromTheSession(t *testing.T) {
	m := live(t, 2)
	for range 1500 {
		m.logs[0].write(10_000)
	}
	m.find(Partition{Topic: "t"}).sourceEnd = m.logs[0].end
	for m.find(Partition{Topic: "t", Index: 1}).stitch != nil {
		m.logs[1].write(10)
		m.launch(100_000)
		for m.launch(100_000); len(m.flights) > 0; {
			m.land(0)
		}
	}
	if backlog := m.logs[0]; backlog.next == backlog.end {
		t.Error("the trickle went back to the session only once the backlog was copied")
	}
}

func TestConnectionsShareTheTailsEvenly(t *testing.T) {
	m := live(t, 12)
	for connection := range 4 {
		if _, claims := m.claim(lastByName, firstBytes, firstBytes, 4); len(claims) != 3 {
			t.Errorf("connection %d has %d tails, want 3", connection, len(claims))
		}
	}
}

func TestOneBurstIsNotSteadyTraffic(t *testing.T) {
	var g gauge
	for round, strained := range []bool{true, false, true, true, false, true, true, true} {
		if slow := g.observe(1e6, time.Second, strained, false); (slow == 1e6) != (round == 7) {
			t.Errorf("round %d gave the rate %v", round, slow)
		}
	}
}
