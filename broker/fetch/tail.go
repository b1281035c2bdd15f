package fetch

// Live traffic can be more than the session's connection carries. A partition that spare connections have caught up
// with then stays with them, and they ask for its tail: whatever has come after the end that we know.

import "time"

const (
	// quietFor is how long a partition may bring nothing, or all of them too little, before the session has it back.
	quietFor = time.Second
	// tailWait is short, since a connection that waits for one tail can fetch nothing else.
	tailWait = 10 * time.Millisecond
)

// A tailGauge tells whether live partitions bring enough to be worth keeping from the session.
type tailGauge struct {
	wanted      bool
	sessionRate float64 // Bytes a second.
	since       time.Time
	bytes       int
}

// begin takes in that the session has been found slow.
func (g *tailGauge) begin(sessionRate float64) {
	*g = tailGauge{wanted: true, sessionRate: sessionRate}
}

// observe takes in what a live partition has brought. The time until the first has connected does not count.
func (g *tailGauge) observe(bytes int, now time.Time) {
	if g.bytes += bytes; g.since.IsZero() {
		g.since = now
	}
	if took := now.Sub(g.since); took >= quietFor {
		g.wanted, g.since, g.bytes = float64(g.bytes) > g.sessionRate/2*took.Seconds(), now, 0
	}
}

// atTail reports whether all that the source is known to hold has arrived, and nothing more has been asked for.
func (e *entry) atTail() bool { return e.pos.Offset >= e.sourceEnd && len(e.stitch.spans) == 0 }

// claimTail needs no memory from the budget, because a tail is its partition's only span.
func (e *entry) claimTail() claim {
	sp := &span{from: e.pos.Offset, to: e.pos.Offset + 1}
	e.stitch.spans, e.stitch.live = append(e.stitch.spans, sp), true
	return claim{entry: e, of: e.stitch, span: sp, tail: true}
}

// keepsTail reports whether a partition whose tail was empty stays with the spare connections.
func (p *plan) keepsTail(c claim, asOf time.Time) bool {
	return p.tails.wanted && asOf.Sub(c.of.busyAt) < quietFor
}
