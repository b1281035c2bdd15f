package fetch

// A broker's send buffer holds a connection to one small window per round trip, and even a near one uses only one core at
// each end. A partition that lags on such a connection leaves the session, and is fetched as offset ranges over several, under
// the one leader epoch of its position. An offset counts as absent only if a fetch that began at or before it has passed over it.

import (
	"cmp"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	// A range wastes about one batch at its edges, so it spans at least rangeBatches, within maxRangeBytes.
	rangeBatches  = 12
	maxRangeBytes = 16 << 20
	// maxClaims bounds the partitions in one request for ranges.
	maxClaims = 1000
)

// density is what a partition's recent batches were like. It turns bytes into offsets.
type density struct {
	perOffset  float64 // Bytes; 0 until there is a sample.
	batchBytes int     // The average size of a batch.
}

func (d *density) observe(batches []byte) {
	var count, end int64
	for b := range batch.All(batches) {
		count++
		end = b.EndOffset()
	}
	// A few small batches, as from a hole between two ranges, say less than many.
	weight := min(1, float64(len(batches))/float64(max(1, rangeBatches*d.batchBytes)))
	d.perOffset += weight * (float64(len(batches))/float64(max(1, end-batch.Batch(batches).BaseOffset())) - d.perOffset)
	d.batchBytes += int(weight * float64(len(batches)/int(count)-d.batchBytes))
}

// A span is offsets that one fetch covers: those it is meant to while in flight, and then those it did.
type span struct {
	from, to int64  // to is exclusive.
	batches  []byte // Nil while in flight.
	reserved int64  // Bytes that it holds of Spare.Memory.
}

// A reorderBuffer puts one partition's spans in order. They are sorted by from, and may overlap.
type reorderBuffer struct {
	spans  []*span
	queued bool      // The entry is in ranges.queue.
	live   bool      // It has reached its tail once, so what it brings is traffic and not a backlog.
	busyAt time.Time // When it last brought batches.
	// The newest answer's account of the partition.
	logStart int64
	asOf     time.Time
}

// gap returns the first offsets from next up to end that no span covers, if from < to.
func (s *reorderBuffer) gap(next, end int64) (from, to int64) {
	for _, sp := range s.spans {
		if sp.from > next {
			return next, min(sp.from, end)
		}
		next = max(next, sp.to)
	}
	return next, end
}

func (s *reorderBuffer) sort() {
	slices.SortStableFunc(s.spans, func(a, b *span) int { return cmp.Compare(a.from, b.from) })
}

// ranges is the part of a plan that is about spare connections.
type ranges struct {
	memory   *semaphore.Weighted // Spare.Memory.
	ranged   int                 // How many entries have a reorder buffer.
	queue    []*entry            // Those that may have a gap, in turn.
	returned bool                // An entry has gone back to the session since this was last cleared.
	tails    tailGauge
	// roundTrip is the least time that the broker has taken to begin an answer.
	roundTrip time.Duration
}

// A claim is a span that a connection is fetching. It is stale once the entry has lost the buffer that it was made for.
type claim struct {
	*entry
	buffer *reorderBuffer
	span   *span
	tail   bool // It asks for whatever follows the known end: see tail.go.
}

func (c claim) stale() bool { return c.reorder != c.buffer }

// severalLag reports whether the session has more than one partition with data to fetch.
func (p *plan) severalLag() bool {
	lagging := 0
	for _, e := range p.entries {
		if e.active() && e.pos.Offset < e.sourceEnd {
			lagging++
		}
		if lagging > 1 {
			return true
		}
	}
	return false
}

// startRanges takes from the session the partitions that lag, or had batches in its last response.
// Every delivery must have been through applyNext.
func (p *plan) startRanges(now time.Time) {
	busy := func(e *entry) bool {
		return e.active() && e.failures == 0 && (e.pos.Offset < e.sourceEnd || e.servedIn == p.lastRound)
	}
	for _, e := range p.inTurn(busy) {
		e.reorder = &reorderBuffer{busyAt: now}
		e.outdated = true
		p.active--
		p.ranged++
		p.markDirty(e)
		p.enqueue(e)
	}
}

func (p *plan) enqueue(e *entry) {
	if e.reorder != nil && !e.reorder.queued {
		e.reorder.queued = true
		p.queue = append(p.queue, e)
	}
}

// returnToSession returns an entry to the session, and drops what was waiting its turn.
func (p *plan) returnToSession(e *entry) {
	if e.reorder == nil {
		return
	}
	for _, sp := range e.reorder.spans {
		p.memory.Release(sp.reserved)
	}
	e.reorder = nil
	e.outdated = true
	p.returned = true
	p.active++
	p.ranged--
	if p.ranged == 0 {
		p.queue = nil
	}
	p.markDirty(e)
}

func (p *plan) returnAllToSession() {
	for _, e := range p.entries {
		p.returnToSession(e)
	}
}

// claim makes a request for about size bytes of ranges and one connection's share of the tails, and never more than
// limit unless one batch is. It returns no claims if there is no work.
func (p *plan) claim(version int16, size, limit int32, connections int) (*kmsg.FetchRequest, []claim) {
	req := kmsg.NewPtrFetchRequest()
	req.Version = version
	req.ReplicaID = -1
	req.SessionEpoch = -1
	var claims []claim
	total := 0
	tails := 0
	for len(p.queue) > 0 && total < int(size)/2+1 && len(claims) < maxClaims {
		e := p.queue[0]
		if e.reorder != nil && e.atTail() && tails*connections >= p.ranged {
			break
		}
		p.queue = p.queue[1:]
		if e.reorder == nil || !e.reorder.queued {
			continue
		}
		e.reorder.queued = false
		if e.atTail() {
			appendPartition(req, e, e.pos.Offset, size)
			claims = append(claims, e.claimTail())
			tails++
		} else if sp, bytes := p.nextSpan(e, int(size), int(limit)); sp != nil {
			appendPartition(req, e, sp.from, int32(bytes))
			claims = append(claims, claim{entry: e, buffer: e.reorder, span: sp})
			total += bytes
		}
	}
	for _, c := range claims { // Only now, since a request names a partition once.
		if !c.tail {
			p.enqueue(c.entry)
		}
	}
	if tails > 0 {
		total += int(size)
		req.MinBytes = 1
		req.MaxWaitMillis = int32(tailWait.Milliseconds())
	}
	req.MaxBytes = int32(min(total, int(limit)))
	return req, claims
}

// nextSpan covers the start of e's first gap, and returns how many bytes that should take.
func (p *plan) nextSpan(e *entry, size, limit int) (sp *span, bytes int) {
	from, to := e.reorder.gap(e.pos.Offset, e.sourceEnd)
	if from >= to {
		return nil, 0
	}
	d := e.density
	bytes = min(limit, max(size, min(rangeBatches*d.batchBytes, maxRangeBytes)))
	if d.perOffset > 0 {
		to = min(to, from+max(1, int64(float64(max(bytes, d.batchBytes))/d.perOffset)))
		bytes = int(min(float64(to-from)*d.perOffset*1.02+float64(d.batchBytes), 2*maxRangeBytes))
	} else { // A guess, so that many small partitions share a request. The span covers the whole gap, so none overlaps it.
		bytes = int(min(int64(bytes), 16<<10*min(to-from, 1<<20)))
	}
	sp = &span{from: from, to: to}
	if from > e.pos.Offset { // The first span never waits, so a full budget slows the copy and cannot stop it.
		sp.reserved = int64(bytes)
		if !p.memory.TryAcquire(sp.reserved) {
			return nil, 0
		}
	}
	e.reorder.spans = append(e.reorder.spans, sp)
	e.reorder.sort()
	return sp, bytes
}

// abandon frees a claim's offsets for another try.
func (p *plan) abandon(c claim) {
	p.memory.Release(c.span.reserved)
	c.buffer.spans = slices.DeleteFunc(c.buffer.spans, func(sp *span) bool { return sp == c.span })
}

// fill takes the answer to a claim, whose bytes the span then points to. It reports false for an answer that only
// the session can deal with. If hadRoom is set, the broker had room for at least one batch.
func (p *plan) fill(c claim, rp *kmsg.FetchResponseTopicPartition, asOf time.Time, hadRoom bool) bool {
	if c.stale() {
		return true
	}
	if rp == nil {
		p.abandon(c)
		p.enqueue(c.entry)
		return !hadRoom
	}
	r := resultOf(rp, Position{Offset: c.span.from}, asOf)
	sp := c.span
	hasData := r.HighWatermark > sp.from
	if r.Err != nil || r.Diverging != nil || len(r.Batches) == 0 && (hasData && hadRoom || !hasData && !c.tail) {
		p.returnToSession(c.entry)
		return false
	}
	if c.buffer.live {
		p.tails.observe(len(r.Batches), asOf)
	}
	if len(r.Batches) == 0 && !hasData && !p.keepsTail(c, asOf) {
		p.returnToSession(c.entry)
		return true
	}
	if asOf.After(c.buffer.asOf) {
		c.sourceEnd = max(c.sourceEnd, r.HighWatermark)
		c.buffer.logStart = r.LogStartOffset
		c.buffer.asOf = asOf
	}
	if len(r.Batches) == 0 {
		p.abandon(c)
		p.enqueue(c.entry)
		return true
	}
	c.buffer.busyAt = asOf
	c.density.observe(r.Batches)
	// One batch can be far larger than predicted.
	if extra := int64(len(r.Batches)) - sp.reserved; extra > 0 && sp.from > c.pos.Offset {
		if !p.memory.TryAcquire(extra) {
			p.abandon(c) // The arrival of what comes before it brings another try.
			return true
		}
		sp.reserved += extra
	}
	sp.from = min(sp.from, batch.Batch(r.Batches).BaseOffset())
	sp.to = r.Position.Offset
	sp.batches = r.Batches
	c.buffer.sort()
	p.enqueue(c.entry)
	return true
}

// pop returns the batches that come next for e, if they have arrived, and moves its position past them.
func (p *plan) pop(e *entry) (delivery, bool) {
	for s := e.reorder; s != nil; {
		i := slices.IndexFunc(s.spans, func(sp *span) bool { return sp.batches != nil && sp.from <= e.pos.Offset })
		if i < 0 {
			break
		}
		sp := s.spans[i]
		p.memory.Release(sp.reserved)
		fresh := sp.batches
		s.spans = slices.Delete(s.spans, i, i+1)
		sp.batches = nil
		for b := range batch.All(fresh) {
			if b.EndOffset() > e.pos.Offset {
				e.pos.Offset = sp.to
				p.enqueue(e)
				result := Result{
					Position:       e.pos,
					Batches:        fresh,
					HighWatermark:  max(e.sourceEnd, sp.to),
					LogStartOffset: s.logStart,
					AsOf:           s.asOf,
					Ranged:         true,
				}
				return delivery{e, result, e.moves}, true
			}
			fresh = fresh[len(b):]
		}
	}
	return delivery{}, false
}
