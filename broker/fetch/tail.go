package fetch

// Live traffic can be more than the session's connection carries. A partition that spare connections have caught up
// with then stays with them, and they ask for its tail: whatever has come after the end that we know.
//
// A broker cannot be asked for offsets that it does not have yet, so a record waits for up to a round trip for the next request.
// On a far link a tail is therefore asked for again while earlier requests are on their way, which fetches its records that often.
// Those requests go out together, on a beat, so that each carries a full share of the tails.

import (
	"slices"
	"time"

	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	// quietFor is how long a partition may bring nothing, or all of them too little, before the session has it back.
	quietFor = time.Second
	// tailWait is short, since a connection that waits for one tail can fetch nothing else.
	tailWait = 10 * time.Millisecond

	// A tail is asked for overlapRequests times in a round trip of at least overlapRoundTrip, unless a throttle applies, live
	// traffic is above overlapMaxRate bytes a second, or it would take more than overlapMaxConnections.
	overlapRequests       = 3
	overlapRoundTrip      = 40 * time.Millisecond
	overlapMaxRate        = 4 << 20
	overlapMaxConnections = 30
	// maxTailsInFlight leaves room for answers that are late.
	maxTailsInFlight = overlapRequests + 2
)

// A tailGauge tells whether live partitions bring enough to be worth keeping from the session.
type tailGauge struct {
	wanted      bool      // Partitions that have caught up are to stay with the spare connections.
	sessionRate float64   // What the session's connection carried, in bytes a second.
	since       time.Time // The start of the sample, or zero before the first answer.
	bytes       int       // What live partitions have brought since then.
	rate        float64   // Their bytes a second in the last sample, or 0.
	metered     bool      // See Grant.
}

// begin takes in that the session has been found slow.
func (g *tailGauge) begin(sessionRate float64) {
	*g = tailGauge{wanted: true, sessionRate: sessionRate, metered: g.metered}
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

// freshBytes is the size of those batches that end after an offset.
func freshBytes(batches []byte, offset int64) int {
	for b := range batch.All(batches) {
		if b.EndOffset() > offset {
			break
		}
		batches = batches[len(b):]
	}
	return len(batches)
}

// tailConnections is how many it takes for each overlapping request's answer to fit in one window, or 0 if requests are not to overlap.
func (p *plan) tailConnections() int {
	g := &p.tails
	if !g.wanted || g.metered || g.rate == 0 || g.rate > overlapMaxRate || p.roundTrip < overlapRoundTrip {
		return 0
	}
	shares := 1 + int(g.rate*p.roundTrip.Seconds()/assumedWindow)
	if connections := maxTailsInFlight * shares; connections <= overlapMaxConnections {
		return connections
	}
	return 0
}

// tailShares is into how many requests the tails are divided, given the pool's connections.
func (p *plan) tailShares(connections int) int {
	if wanted := p.tailConnections(); wanted > 0 {
		return max(1, min(wanted, connections)/maxTailsInFlight)
	}
	return connections
}

// nextBeat lets the tails that have been asked for be asked for again.
func (p *plan) nextBeat() {
	for _, e := range p.askedInBeat {
		if e.reorder != nil {
			e.reorder.asked = false
			p.enqueue(e)
		}
	}
	p.askedInBeat = nil
}

// atTail reports whether all that the source is known to hold has arrived, and nothing but the tail has been asked for.
func (e *entry) atTail() bool {
	return e.pos.Offset >= e.sourceEnd && !slices.ContainsFunc(e.reorder.spans, func(sp *span) bool { return !sp.tail })
}

// mayClaimTail is for an entry that is at its tail. If it may not, an answer or the next beat queues the entry again.
func (p *plan) mayClaimTail(e *entry) bool {
	inFlight := len(e.reorder.spans)
	return !e.reorder.asked && (inFlight == 0 || inFlight < maxTailsInFlight && p.tailConnections() > 0)
}

// claimTail needs no memory from the budget, because a tail never waits for another span.
func (p *plan) claimTail(e *entry) claim {
	sp := &span{from: e.pos.Offset, to: e.pos.Offset + 1, tail: true}
	e.reorder.spans = append(e.reorder.spans, sp)
	e.reorder.live = true
	if p.tailConnections() > 0 {
		e.reorder.asked = true
		p.askedInBeat = append(p.askedInBeat, e)
	}
	return claim{entry: e, buffer: e.reorder, span: sp, tail: true}
}

// keepsTail reports whether a partition whose tail was empty stays with the spare connections.
func (p *plan) keepsTail(c claim, asOf time.Time) bool {
	return p.tails.wanted && asOf.Sub(c.buffer.busyAt) < quietFor
}
