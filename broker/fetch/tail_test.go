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
	l.batches = append(l.batches, b)
	l.end = b.EndOffset()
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
	m.startRanges(m.now)
	return m
}

func TestTailsAreFollowedOnlyWhileTheSessionCouldNotCarryThem(t *testing.T) {
	for name, tc := range map[string]struct{ bytesPerRound, wantRanged int }{
		"heavy traffic keeps the busy partition and returns the quiet one": {20_000, 1},
		"light traffic returns both":                                       {1000, 0},
	} {
		t.Run(name, func(t *testing.T) {
			m := live(t, 2)
			busy := m.logs[0]
			for start := m.now; m.now.Sub(start) < 5*quietFor && m.ranged > 0; {
				busy.write(tc.bytesPerRound)
				m.send(firstBytes)
				for len(m.flights) < m.ranged {
					m.send(firstBytes)
				}
				for len(m.flights) > 0 {
					m.receive(0)
				}
				if busy.next != busy.end {
					t.Fatalf("copied up to offset %d of %d", busy.next, busy.end)
				}
			}
			if m.ranged != tc.wantRanged {
				t.Errorf("spare connections keep %d partitions, want %d", m.ranged, tc.wantRanged)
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
	for m.find(Partition{Topic: "t", Index: 1}).reorder != nil {
		m.logs[1].write(10)
		m.send(100_000)
		m.send(100_000)
		for len(m.flights) > 0 {
			m.receive(0)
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
	for round, saturated := range []bool{true, false, true, true, false, true, true, true} {
		if slow := g.observe(1e6, time.Second, saturated, false); (slow == 1e6) != (round == 7) {
			t.Errorf("round %d gave the rate %v", round, slow)
		}
	}
}

func TestTailsGetConnectionsOfTheirOwnOnlyOnAFarLink(t *testing.T) {
	m := live(t, 16)
	for _, tc := range []struct {
		roundTrip time.Duration
		rate      float64
		want      int
	}{{time.Millisecond, 50e6, 0}, {100 * time.Millisecond, 1e6, 8}, {100 * time.Millisecond, 20e6, 16}} {
		m.roundTrip = tc.roundTrip
		m.tails.rate = tc.rate
		if got := m.tailConnections(); got != tc.want {
			t.Errorf("%+v: got %d connections", tc, got)
		}
	}
}

func TestAPartitionThatIsALittleBehindCatchesUpWithTraffic(t *testing.T) {
	m := live(t, 1)
	log := m.logs[0]
	e := m.find(Partition{Topic: "t"})
	e.density.observe(log.batches[0])
	log.write(100)
	e.sourceEnd = log.end
	for range 20 {
		log.write(100)
	}
	m.send(firstBytes)
	m.receive(0)
	if log.next != log.end {
		t.Errorf("one answer brought the copy to offset %d of %d", log.next, log.end)
	}
}
