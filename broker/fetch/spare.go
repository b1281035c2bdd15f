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
	// restFor is how long the session keeps every partition after spare connections have met trouble.
	restFor = 2 * time.Second
)

// A crew is a Fetcher's spare connections. It is guarded by Fetcher.mu.
type crew struct {
	climber
	size, dialing, idle int
	// asleep wakes idle connections. The last to have had work gets the next, so that a surplus runs out of time.
	asleep    []chan struct{}
	restUntil time.Time
	members   sync.WaitGroup
}

// staff gives the crew's work to idle connections, or else opens more. It needs mu.
func (f *Fetcher) staff(ctx context.Context) {
	c := &f.crew
	if c.size == 0 {
		c.climber = climber{width: firstWidth}
	}
	if n := len(c.asleep); n > 0 && n == c.idle && len(f.plan.queue) > 0 { // It wakes the next if it leaves work over.
		close(c.asleep[n-1])
		c.asleep = c.asleep[:n-1]
	}
	for len(f.plan.queue) > 0 && c.idle == 0 && c.size < c.width && ctx.Err() == nil && f.cfg.Spare.Connections.TryAcquire(1) {
		c.size, c.dialing = c.size+1, c.dialing+1
		c.members.Go(func() { (&spare{Fetcher: f}).run(ctx) })
	}
	if f.plan.stitched > 0 && (c.size == 0 || c.width < 2) {
		f.rest(restFor)
	}
	if f.plan.returned {
		f.plan.returned = false
		f.hurry()
	}
}

// rest returns every partition to the session. It needs mu.
func (f *Fetcher) rest(d time.Duration) {
	f.plan.handBackAll()
	f.crew.restUntil = time.Now().Add(d)
}

func (f *Fetcher) dismissCrew() {
	f.crew.members.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.plan.handBackAll() // The memory budget outlives us.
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
	s.crew.dialing, s.busyAt = s.crew.dialing-1, time.Now()
	if s.crew.restart(time.Now()); err != nil { // Perhaps the broker's limit on connections. The session reports an outage.
		s.crew.settle(s.crew.size-1, time.Now())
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
			s.rest(s.cfg.Limits.ReconnectBackoff)
			s.leave(ctx)
			s.mu.Unlock()
			return
		}
	}
}

// leave needs mu.
func (s *spare) leave(ctx context.Context) {
	s.cfg.Spare.Connections.Release(1)
	if s.crew.size--; s.crew.size == 0 && s.plan.stitched > 0 {
		s.rest(holdFor)
	}
	s.staff(ctx)
}

// awaitRanges waits until there may be a range to claim. If it reports false, the connection has left the crew.
func (s *spare) awaitRanges(ctx context.Context) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for until := s.busyAt.Add(idleFor); ctx.Err() == nil && s.crew.size <= s.crew.width; {
		if len(s.plan.queue) > 0 {
			return true
		}
		if time.Now().After(until) {
			s.crew.width, s.crew.trying = min(s.crew.width, max(firstWidth, s.crew.size-1)), false
			break
		}
		work := make(chan struct{})
		s.crew.idle, s.crew.asleep = s.crew.idle+1, append(s.crew.asleep, work)
		s.mu.Unlock()
		select {
		case <-work:
		case <-ctx.Done():
		case <-time.After(time.Until(until)):
		}
		s.mu.Lock()
		s.crew.idle, s.crew.asleep = s.crew.idle-1, slices.DeleteFunc(s.crew.asleep, func(c chan struct{}) bool { return c == work })
	}
	s.leave(ctx)
	return false
}

func (s *spare) fetchRanges(ctx context.Context) error {
	began := time.Now()
	grant := s.cfg.pace(ctx, 2*maxRangeBytes)
	s.mu.Lock()
	version, err := s.conn.Version(kmsg.Fetch.Int16(), s.plan.versionLimit())
	req, claims := s.plan.claim(version, s.crew.climber.size(s.crew.size, began), grant.MaxBytes, s.crew.size)
	s.staff(ctx)
	s.mu.Unlock()
	var round Round
	if err == nil && len(claims) > 0 {
		round, err = s.roundTrip(s.conn, req, &s.resp, &s.buf)
	}
	if grant.Spend(round.Bytes); err != nil || len(claims) == 0 {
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
	if round.Ranged = true; s.cfg.Answered != nil {
		s.cfg.Answered(round)
	}
	obeyThrottle(ctx, &s.resp)
	s.mu.Lock()
	defer s.mu.Unlock()
	// A connection's first request is slowed by TCP, and nothing can be measured while some are idle or dialing,
	// or from tails that the link had room for.
	loaded := round.strained || slices.ContainsFunc(claims, func(c claim) bool { return !c.tail })
	paced := grant.binds(time.Since(began)-grant.Waited) || round.Throttle > 0
	if s.requests++; s.requests > 1 && (loaded && s.crew.idle+s.crew.dialing == 0 || paced) {
		s.crew.observe(began, time.Now(), round.Bytes, s.crew.size, paced)
	}
	s.busyAt = time.Now()
	s.staff(ctx)
	return nil
}

// arrive takes the answer to a claim, and gives the handler all that is then in order.
func (s *spare) arrive(ctx context.Context, c claim, answer *kmsg.FetchResponseTopicPartition, asOf time.Time, due bool) {
	c.handling.Lock()
	defer c.handling.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.plan.fill(c, answer, asOf, due) {
		s.plan.handBack(c.entry)
		s.crew.restUntil = time.Now().Add(restFor)
	}
	for d, ok := s.plan.pop(c.entry); ok && ctx.Err() == nil; d, ok = s.plan.pop(c.entry) {
		s.staff(ctx)
		s.mu.Unlock()
		next := c.handler(d.result)
		s.mu.Lock()
		s.plan.settle(d, next, false, time.Now())
	}
	if waiting := c.span.batches; waiting != nil && !c.void() {
		s.mu.Unlock() // Only the holder of c.handling reads the bytes.
		waiting = slices.Clone(waiting)
		s.mu.Lock()
		c.span.batches = waiting
	}
}
