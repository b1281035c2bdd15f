package fetch

// Live traffic can be more than the session's connection carries. A partition that spare connections have caught up
// with then stays with them, and they ask for its tail: whatever has come after the end that we know.

import "time"

const (
	// quietFor is how long a partition may bring nothing, or all of them too little, before the session has it back.
	quietFor = time.Second
	// tailWait is short, since a connection that waits for one tail can fetch nothing else.
	tailWait = 10 * time.Millisecond
	// tailAnswerBytes is about what TCP sends at once, even on a new connection. A larger answer keeps its records waiting.
	tailAnswerBytes = 12 << 10
)

// A tailGauge tells whether live partitions bring enough to be worth keeping from the session.
type tailGauge struct {
	wanted      bool      // Partitions that have caught up are to stay with the spare connections.
	sessionRate float64   // What the session's connection carried, in bytes a second.
	since       time.Time // The start of the sample, or zero before the first answer.
	bytes       int       // What live partitions have brought since then.
	rate        float64   // Their bytes a second in the last sample, or 0.
}

// begin takes in that the session has been found slow.
func (g *tailGauge) begin(sessionRate float64) {
	*g = tailGauge{wanted: true, sessionRate: sessionRate}
}

// observe takes in what a live partition has brought. The time until the first has connected does not count.
func (g *tailGauge) observe(bytes int, now time.Time) {
	g.bytes += bytes
	if g.since.IsZero() {
		g.since = now
	}
	if took := now.Sub(g.since); took >= quietFor {
		g.rate = float64(g.bytes) / took.Seconds()
		g.wanted = g.rate > g.sessionRate/2
		g.since = now
		g.bytes = 0
	}
}

// tailConnections is how many keep the answers for tails small on a far link. A partition can use only one.
func (p *plan) tailConnections() int {
	if !p.tails.wanted || p.roundTrip < farRoundTrip {
		return 0
	}
	return min(p.ranged, int(p.tails.rate*p.roundTrip.Seconds()/tailAnswerBytes))
}

// atTail reports whether nothing is being asked for, and at most a little is lacking of what the source is known to hold. A range
// for only that would leave all that has come since for the next, and so keep the partition a round trip behind for good.
func (e *entry) atTail() bool {
	lacking := e.sourceEnd - e.pos.Offset
	little := e.density.perOffset > 0 && float64(lacking)*e.density.perOffset <= assumedWindow
	return len(e.reorder.spans) == 0 && (lacking <= 0 || little)
}

// claimTail needs no memory from the budget, because a tail is its partition's only span.
func (e *entry) claimTail() claim {
	sp := &span{from: e.pos.Offset, to: e.pos.Offset + 1}
	e.reorder.spans = append(e.reorder.spans, sp)
	e.reorder.live = true
	return claim{entry: e, buffer: e.reorder, span: sp, tail: true}
}

// keepsTail reports whether a partition whose tail was empty stays with the spare connections.
func (p *plan) keepsTail(c claim, asOf time.Time) bool {
	return p.tails.wanted && asOf.Sub(c.buffer.busyAt) < quietFor
}
