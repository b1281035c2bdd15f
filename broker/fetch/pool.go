package fetch

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

const (
	// idleFor is how long a spare connection waits for work before it is given back.
	idleFor = 3 * time.Second
	// suspendFor is how long the session keeps every partition after spare connections have met trouble.
	suspendFor = 2 * time.Second
)

// A pool is a Fetcher's spare connections. It is guarded by Fetcher.mu.
type pool struct {
	poolSizer
	expected int64 // Offsets, by Expect, since the session's last request.
	size     int   // Connections that hold a unit of Spare.Connections.
	dialing  int   // Those of them that are not yet open.
	idle     int   // Those that wait for work, or have been woken and have yet to run.
	// asleep wakes idle connections. The last to have had work gets the next, so that surplus ones reach idleFor and close.
	asleep         []chan struct{}
	suspendedUntil time.Time      // The session keeps every partition until then.
	members        sync.WaitGroup // One goroutine for each connection.
}

// dispatch gives the pool's work to idle connections, or else opens more. The caller holds mu.
func (f *Fetcher) dispatch(ctx context.Context) {
	c := &f.pool
	c.width = max(c.width, f.plan.tailConnections())
	if n := len(c.asleep); n > 0 && n == c.idle && len(f.plan.queue) > 0 { // It wakes the next if it leaves work over.
		close(c.asleep[n-1])
		c.asleep = c.asleep[:n-1]
	}
	if len(f.plan.queue) > 0 && c.idle == 0 {
		f.fillPool(ctx)
	}
	if f.plan.ranged > 0 && (c.size == 0 || c.width < 2) {
		f.suspendRanges(suspendFor)
	}
	if f.plan.returned {
		f.plan.returned = false
		f.interruptPoll()
	}
}

// fillPool opens as many connections as the pool may have. The caller holds mu.
func (f *Fetcher) fillPool(ctx context.Context) {
	c := &f.pool
	for c.size < c.width && ctx.Err() == nil && f.cfg.Spare.Connections.TryAcquire(1) {
		c.size++
		c.dialing++
		c.members.Go(func() { (&spare{Fetcher: f}).run(ctx) })
	}
}

// mayStartWide reports whether the link is far, and the pool is not held to a width that it has found to be enough. The caller holds mu.
func (f *Fetcher) mayStartWide() bool {
	return f.plan.roundTrip >= farRoundTrip && time.Now().After(f.pool.holdUntil)
}

// dialAhead opens spare connections on a far link if a large backlog is expected. Those that get no work close after idleFor.
func (f *Fetcher) dialAhead(ctx context.Context) {
	f.mu.Lock()
	defer f.mu.Unlock()
	width := startWidth(float64(f.pool.expected) * assumedOffsetBytes)
	f.pool.expected = 0
	if width > firstWidth && f.pool.size == 0 && f.mayStartWide() {
		f.pool.poolSizer = newPoolSizer(width, 0)
		f.fillPool(ctx)
	}
}

// suspendRanges returns every partition to the session, and keeps them there for d. The caller holds mu.
func (f *Fetcher) suspendRanges(d time.Duration) {
	f.plan.returnAllToSession()
	f.pool.suspendedUntil = time.Now().Add(d)
}

func (f *Fetcher) closePool() {
	f.pool.members.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	// This releases the memory of unfinished ranges. Other fetchers share the budget, and would never get it back.
	f.plan.returnAllToSession()
}

// A spare is one spare connection.
type spare struct {
	*Fetcher
	conn     *protocol.Conn
	buf      []byte
	resp     kmsg.FetchResponse
	requests int
	busyAt   time.Time // When it last had work.
}

func (s *spare) run(ctx context.Context) {
	var err error
	s.conn, err = s.dial(ctx)
	s.mu.Lock()
	s.pool.dialing--
	s.busyAt = time.Now()
	s.pool.restart(time.Now())
	if err != nil { // Perhaps the broker's limit on connections. The session reports an outage.
		s.pool.hold(s.pool.size-1, time.Now())
		s.leave(ctx)
	}
	s.mu.Unlock()
	if err != nil {
		return
	}
	hangUp := func() { _ = s.conn.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	for s.awaitRanges(ctx) {
		if err := s.fetchRanges(ctx); err != nil {
			if s.cfg.Down != nil && ctx.Err() == nil {
				s.cfg.Down(err)
			}
			s.mu.Lock()
			s.suspendRanges(s.cfg.Limits.ReconnectBackoff)
			s.leave(ctx)
			s.mu.Unlock()
			return
		}
	}
}

// leave takes the connection out of the pool. The caller holds mu.
func (s *spare) leave(ctx context.Context) {
	s.cfg.Spare.Connections.Release(1)
	s.pool.size--
	if s.pool.size == 0 && s.plan.ranged > 0 {
		s.suspendRanges(holdFor)
	}
	s.dispatch(ctx)
}

// awaitRanges waits until there may be a range to claim. If it reports false, the connection has left the pool.
func (s *spare) awaitRanges(ctx context.Context) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for until := s.busyAt.Add(idleFor); ctx.Err() == nil && s.pool.size <= s.pool.width; {
		if len(s.plan.queue) > 0 {
			return true
		}
		if time.Now().After(until) {
			s.pool.width = min(s.pool.width, max(firstWidth, s.pool.size-1))
			s.pool.trying = false
			break
		}
		work := make(chan struct{})
		s.pool.idle++
		s.pool.asleep = append(s.pool.asleep, work)
		s.mu.Unlock()
		select {
		case <-work:
		case <-ctx.Done():
		case <-time.After(time.Until(until)):
		}
		s.mu.Lock()
		s.pool.idle--
		s.pool.asleep = slices.DeleteFunc(s.pool.asleep, func(c chan struct{}) bool { return c == work })
	}
	s.leave(ctx)
	return false
}

func (s *spare) fetchRanges(ctx context.Context) error {
	began := time.Now()
	grant := s.cfg.pace(ctx, 2*maxRangeBytes)
	s.mu.Lock()
	version, err := s.conn.Version(kmsg.Fetch.Int16(), s.plan.versionLimit())
	req, claims := s.plan.claim(version, s.pool.requestBytes(s.pool.size, began), grant.MaxBytes, s.pool.size)
	s.dispatch(ctx)
	s.mu.Unlock()
	var round Round
	if err == nil && len(claims) > 0 {
		round, err = s.roundTrip(s.conn, req, &s.resp, &s.buf)
	}
	grant.Spend(round.Bytes)
	if err != nil || len(claims) == 0 {
		return err
	}
	answers := map[key]*kmsg.FetchResponseTopicPartition{}
	for _, t := range s.resp.Topics {
		for i, p := range t.Partitions {
			answers[keyAt(version, t.Topic, t.TopicID, p.Partition)] = &t.Partitions[i]
		}
	}
	for i, c := range claims {
		s.arrive(ctx, c, answers[keyAt(version, c.Topic, c.TopicID, c.Index)], round.AsOf, i == 0 && round.Throttle == 0)
	}
	round.Ranged = true
	if s.cfg.Answered != nil {
		s.cfg.Answered(round)
	}
	obeyThrottle(ctx, &s.resp)
	s.mu.Lock()
	defer s.mu.Unlock()
	// The pool is sized by its throughput, so only requests that show what it can carry are measured. That leaves out
	// a connection's first request, which TCP's slow start holds back. Unless a throttle set the pace, it also leaves out
	// requests made while other connections were idle or dialing, and those that only waited for new records at the ends
	// of logs without saturating the network: they show the producers' rate.
	loaded := round.saturated || slices.ContainsFunc(claims, func(c claim) bool { return !c.tail })
	paced := grant.binds(time.Since(began)-grant.Waited) || round.Throttle > 0
	s.plan.roundTrip = min(s.plan.roundTrip, round.firstByte)
	if paced {
		s.plan.tails.rate = 0 // More connections would not help.
	}
	s.requests++
	if s.requests > 1 && (loaded && s.pool.idle+s.pool.dialing == 0 || paced) {
		s.pool.observe(began, time.Now(), round.Bytes, s.pool.size, paced, s.plan.roundTrip)
	}
	s.busyAt = time.Now()
	s.dispatch(ctx)
	return nil
}

// arrive takes the answer to a claim, and gives the handler all that is then in order. hadRoom is as in plan.fill.
func (s *spare) arrive(ctx context.Context, c claim, answer *kmsg.FetchResponseTopicPartition, asOf time.Time, hadRoom bool) {
	c.handling.Lock()
	defer c.handling.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.plan.fill(c, answer, asOf, hadRoom) {
		s.plan.returnToSession(c.entry)
		s.pool.suspendedUntil = time.Now().Add(suspendFor)
	}
	for d, ok := s.plan.pop(c.entry); ok && ctx.Err() == nil; d, ok = s.plan.pop(c.entry) {
		s.dispatch(ctx)
		s.mu.Unlock()
		next := c.handler(d.result)
		s.mu.Lock()
		s.plan.applyNext(d, next, false, time.Now())
	}
	// Batches that must wait for earlier ones still point into s.buf, which the next response overwrites.
	if waiting := c.span.batches; waiting != nil && !c.stale() {
		s.mu.Unlock() // Only the holder of c.handling reads the bytes.
		waiting = slices.Clone(waiting)
		s.mu.Lock()
		c.span.batches = waiting
	}
}
