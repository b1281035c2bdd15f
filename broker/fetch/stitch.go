package fetch

// A broker's send buffer holds a connection to one small window per round trip. A partition that lags on such
// a connection leaves the session, and is fetched as offset ranges over several, under the one leader epoch of
// its position. An offset counts as absent only if a fetch that began at or before it has passed over it.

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
	batchBytes int
}

func (d *density) observe(batches []byte) {
	var count, end int64
	for b := range batch.All(batches) {
		count, end = count+1, b.EndOffset()
	}
	// A few small batches, as from a hole between two ranges, say less than many.
	weight := min(1, float64(len(batches))/float64(max(1, rangeBatches*d.batchBytes)))
	d.perOffset += weight * (float64(len(batches))/float64(max(1, end-batch.Batch(batches).BaseOffset())) - d.perOffset)
	d.batchBytes += int(weight * float64(len(batches)/int(count)-d.batchBytes))
}

// A span is offsets that one fetch covers: those it is meant to while in flight, and then those it did.
type span struct {
	from, to int64
	batches  []byte // Nil while in flight.
	reserved int64  // Of the memory budget.
}

// A stitch puts one partition's spans in order. They are sorted by from, and may overlap.
type stitch struct {
	spans  []*span
	queued bool
	live   bool      // It has reached its tail once, so what it brings is traffic and not a backlog.
	busyAt time.Time // When it last brought batches.
	// The newest answer's account of the partition.
	logStart int64
	asOf     time.Time
}

// gap returns the first offsets from next up to end that no span covers, if from < to.
func (s *stitch) gap(next, end int64) (from, to int64) {
	for _, sp := range s.spans {
		if sp.from > next {
			return next, min(sp.from, end)
		}
		next = max(next, sp.to)
	}
	return next, end
}

func (s *stitch) sort() {
	slices.SortStableFunc(s.spans, func(a, b *span) int { return cmp.Compare(a.from, b.from) })
}

// ranges is the part of a plan that is about spare connections.
type ranges struct {
	memory   *semaphore.Weighted
	stitched int
	queue    []*entry // Those that may have a gap, in turn.
	returned bool     // An entry has gone back to the session since this was last cleared.
	tails    tailGauge
}

// A claim is a span that a connection is fetching. It is void once the entry has another stitch.
type claim struct {
	*entry
	of   *stitch
	span *span
	tail bool
}

func (c claim) void() bool { return c.stitch != c.of }

// spread takes from the session the partitions that lag, or had batches in its last response. Every delivery must have been settled.
func (p *plan) spread(now time.Time) {
	for _, e := range p.inTurn(func(e *entry) bool {
		return e.active() && e.failures == 0 && (e.pos.Offset < e.sourceEnd || e.servedIn == p.lastRound)
	}) {
		e.stitch, e.outdated = &stitch{busyAt: now}, true
		p.active, p.stitched = p.active-1, p.stitched+1
		p.touch(e)
		p.enqueue(e)
	}
}

func (p *plan) enqueue(e *entry) {
	if e.stitch != nil && !e.stitch.queued {
		e.stitch.queued, p.queue = true, append(p.queue, e)
	}
}

// handBack returns an entry to the session, and drops what was waiting its turn.
func (p *plan) handBack(e *entry) {
	if e.stitch == nil {
		return
	}
	for _, sp := range e.stitch.spans {
		p.memory.Release(sp.reserved)
	}
	e.stitch, e.outdated, p.returned = nil, true, true
	if p.active, p.stitched = p.active+1, p.stitched-1; p.stitched == 0 {
		p.queue = nil
	}
	p.touch(e)
}

func (p *plan) handBackAll() {
	for _, e := range p.entries {
		p.handBack(e)
	}
}

// claim makes a request for about size bytes of ranges and one connection's share of the tails, and never more than
// limit unless one batch is. It returns no claims if there is no work.
func (p *plan) claim(version int16, size, limit int32, connections int) (*kmsg.FetchRequest, []claim) {
	req := kmsg.NewPtrFetchRequest()
	req.Version, req.ReplicaID, req.SessionEpoch = version, -1, -1
	var claims []claim
	total, tails := 0, 0
	for len(p.queue) > 0 && total < int(size)/2+1 && len(claims) < maxClaims {
		e := p.queue[0]
		if e.stitch != nil && e.atTail() && tails*connections >= p.stitched {
			break
		} else if p.queue = p.queue[1:]; e.stitch == nil || !e.stitch.queued {
			continue
		}
		if e.stitch.queued = false; e.atTail() {
			appendPartition(req, e, e.pos.Offset, size)
			claims, tails = append(claims, e.claimTail()), tails+1
		} else if sp, bytes := p.nextSpan(e, int(size), int(limit)); sp != nil {
			appendPartition(req, e, sp.from, int32(bytes))
			claims, total = append(claims, claim{entry: e, of: e.stitch, span: sp}), total+bytes
		}
	}
	for _, c := range claims { // Only now, since a request names a partition once.
		if !c.tail {
			p.enqueue(c.entry)
		}
	}
	if tails > 0 {
		total, req.MinBytes, req.MaxWaitMillis = total+int(size), 1, int32(tailWait.Milliseconds())
	}
	req.MaxBytes = int32(min(total, int(limit)))
	return req, claims
}

// nextSpan covers the start of e's first gap, and returns how many bytes that should take.
func (p *plan) nextSpan(e *entry, size, limit int) (sp *span, bytes int) {
	from, to := e.stitch.gap(e.pos.Offset, e.sourceEnd)
	if from >= to {
		return nil, 0
	}
	d := e.density
	if bytes = min(limit, max(size, min(rangeBatches*d.batchBytes, maxRangeBytes))); d.perOffset > 0 {
		to = min(to, from+max(1, int64(float64(max(bytes, d.batchBytes))/d.perOffset)))
		bytes = int(min(float64(to-from)*d.perOffset*1.02+float64(d.batchBytes), 2*maxRangeBytes))
	} else { // A guess, so that many small partitions share a request. With all offsets claimed, it has no rival.
		bytes = int(min(int64(bytes), 16<<10*min(to-from, 1<<20)))
	}
	sp = &span{from: from, to: to}
	if from > e.pos.Offset { // The first span never waits, so a full budget slows the copy and cannot stop it.
		if sp.reserved = int64(bytes); !p.memory.TryAcquire(sp.reserved) {
			return nil, 0
		}
	}
	e.stitch.spans = append(e.stitch.spans, sp)
	e.stitch.sort()
	return sp, bytes
}

// abandon frees a claim's offsets for another try.
func (p *plan) abandon(c claim) {
	p.memory.Release(c.span.reserved)
	c.of.spans = slices.DeleteFunc(c.of.spans, func(sp *span) bool { return sp == c.span })
}

// fill takes the answer to a claim, whose bytes the span then points to. It reports false for an answer that only
// the session can deal with. If due is set, the broker had room for at least one batch.
func (p *plan) fill(c claim, rp *kmsg.FetchResponseTopicPartition, asOf time.Time, due bool) bool {
	if c.void() {
		return true
	} else if rp == nil {
		p.abandon(c)
		p.enqueue(c.entry)
		return !due
	}
	r, sp := resultOf(rp, Position{Offset: c.span.from}, asOf), c.span
	owed := r.HighWatermark > sp.from
	if r.Err != nil || r.Diverging != nil || len(r.Batches) == 0 && (owed && due || !owed && !c.tail) {
		p.handBack(c.entry)
		return false
	}
	if c.of.live {
		p.tails.observe(len(r.Batches), asOf)
	}
	if len(r.Batches) == 0 && !owed && !p.keepsTail(c, asOf) {
		p.handBack(c.entry)
		return true
	}
	if asOf.After(c.of.asOf) {
		c.sourceEnd, c.of.logStart, c.of.asOf = max(c.sourceEnd, r.HighWatermark), r.LogStartOffset, asOf
	}
	if len(r.Batches) == 0 {
		p.abandon(c)
		p.enqueue(c.entry)
		return true
	}
	c.of.busyAt = asOf
	c.density.observe(r.Batches)
	if extra := int64(len(r.Batches)) - sp.reserved; extra > 0 && sp.from > c.pos.Offset { // One batch can be far larger than foreseen.
		if !p.memory.TryAcquire(extra) {
			p.abandon(c) // The arrival of what comes before it brings another try.
			return true
		}
		sp.reserved += extra
	}
	sp.from, sp.to, sp.batches = min(sp.from, batch.Batch(r.Batches).BaseOffset()), r.Position.Offset, r.Batches
	c.of.sort()
	p.enqueue(c.entry)
	return true
}

// pop returns the batches that come next for e, if they have arrived, and moves its position past them.
func (p *plan) pop(e *entry) (delivery, bool) {
	for s := e.stitch; s != nil; {
		i := slices.IndexFunc(s.spans, func(sp *span) bool { return sp.batches != nil && sp.from <= e.pos.Offset })
		if i < 0 {
			break
		}
		sp := s.spans[i]
		p.memory.Release(sp.reserved)
		fresh := sp.batches
		s.spans, sp.batches = slices.Delete(s.spans, i, i+1), nil
		for b := range batch.All(fresh) {
			if b.EndOffset() > e.pos.Offset {
				e.pos.Offset = sp.to
				p.enqueue(e)
				return delivery{e, Result{
					Position: e.pos, Batches: fresh, HighWatermark: max(e.sourceEnd, sp.to), LogStartOffset: s.logStart, AsOf: s.asOf, Ranged: true,
				}, e.moves}, true
			}
			fresh = fresh[len(b):]
		}
	}
	return delivery{}, false
}
