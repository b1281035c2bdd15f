package fetch

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/protocol"
)

// maxThrottle bounds how long a broker can make us wait.
const maxThrottle = 5 * time.Minute

// errInterrupted means that we closed the connection ourselves, to end a long poll.
var errInterrupted = errors.New("poll interrupted")

// A Fetcher fetches any number of partitions from one broker. It is connected only while it has some.
type Fetcher struct {
	cfg    Config
	cancel context.CancelFunc
	done   chan struct{} // Closed when run has returned.
	wake   chan struct{} // Tells awaitWork that the plan has changed.

	// mu guards the fields below, with the plan's entries. An entry's handling lock is taken before it.
	mu   sync.Mutex
	plan *plan
	poll *poll // The session's request in flight.
	pool pool
}

// A poll is a request that the broker may hold until its MaxWait is over. A broker answers in order, so the only way
// to send another request sooner is a new connection.
type poll struct {
	conn        *protocol.Conn
	ends        time.Time     // When MaxWait is over.
	dialCost    time.Duration // How long conn took to open.
	timer       *time.Timer   // Closes conn. It is nil until interruptPoll sets it.
	interrupted bool          // The timer has closed conn, so the request's failure is no outage.
}

// New starts a Fetcher with no partitions.
func New(cfg Config) *Fetcher {
	cfg.Limits = cfg.Limits.withDefaults()
	ctx, cancel := context.WithCancel(context.Background())
	f := &Fetcher{
		cfg:    cfg,
		cancel: cancel,
		done:   make(chan struct{}),
		wake:   make(chan struct{}, 1),
		plan:   newPlan(cfg.Limits, cfg.Replica != nil),
	}
	if cfg.Spare != nil {
		f.plan.memory = cfg.Spare.Memory
	}
	go f.run(ctx)
	return f
}

// Add fetches a partition from pos on. If the partition is there already, it is first removed as by Remove.
func (f *Fetcher) Add(p Partition, pos Position, h Handler) {
	f.mu.Lock()
	old := f.plan.add(p, pos, h, time.Now())
	f.interruptPoll()
	f.mu.Unlock()
	awaitHandler(old)
}

// Expect says that a partition which has just been added lags by so many offsets. On a far link, spare connections are then opened
// while the first answer is on its way.
func (f *Fetcher) Expect(offsets int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pool.expected += offsets
}

// Remove stops fetching a partition. It waits for that partition's handler, so the caller must hold no lock that the handler takes.
func (f *Fetcher) Remove(p Partition) {
	f.mu.Lock()
	e := f.plan.find(p)
	f.plan.remove(e)
	f.mu.Unlock()
	awaitHandler(e)
}

func awaitHandler(e *entry) {
	if e != nil {
		e.handling.Lock()
		defer e.handling.Unlock()
	}
}

// Len is the number of partitions.
func (f *Fetcher) Len() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.plan.entries)
}

// Close ends the connection and waits for the handlers and hooks, from which it must not be called.
func (f *Fetcher) Close() {
	f.cancel()
	<-f.done
}

// interruptPoll gets a change sent soon: it ends the poll in flight once waiting has cost as much as a new connection would.
// The caller holds mu.
func (f *Fetcher) interruptPoll() {
	select {
	case f.wake <- struct{}{}:
	default:
	}
	p := f.poll
	if p == nil || p.timer != nil {
		return
	}
	if delay := f.plan.shortWait() + 2*p.dialCost; time.Until(p.ends) > 2*delay {
		p.timer = time.AfterFunc(delay, func() {
			f.mu.Lock()
			defer f.mu.Unlock()
			if f.poll == p {
				p.interrupted = true
				_ = p.conn.Close()
			}
		})
	}
}

func (f *Fetcher) run(ctx context.Context) {
	defer close(f.done)
	defer f.closePool()
	backoff := f.cfg.Limits.ReconnectBackoff
	for f.awaitWork(ctx, false) {
		c := connection{Fetcher: f}
		err := c.serve(ctx)
		f.mu.Lock()
		f.plan.restart()
		f.mu.Unlock()
		if c.rounds > 0 {
			backoff = f.cfg.Limits.ReconnectBackoff
		}
		if err == nil || errors.Is(err, errInterrupted) || ctx.Err() != nil {
			continue
		}
		if f.cfg.Down != nil {
			f.cfg.Down(err)
		}
		sleep.For(ctx, backoff)
		backoff = min(2*backoff, f.cfg.Limits.ReconnectBackoffMax)
	}
}

// awaitWork waits until there is something to ask for, and gives up when ctx ends. If connected, it also gives up when
// no partition is left, or after Limits.Timeout: a broker closes an unused connection, which would look like an outage.
func (f *Fetcher) awaitWork(ctx context.Context, connected bool) bool {
	var unused <-chan time.Time
	for ctx.Err() == nil {
		f.mu.Lock()
		ready := f.plan.ready(time.Now())
		empty := len(f.plan.entries) == 0
		waiting := len(f.plan.waiting) > 0
		due := f.plan.nextDue
		f.mu.Unlock()
		var backoffOver <-chan time.Time
		switch {
		case ready || empty && connected:
			return ready
		case waiting:
			backoffOver = time.After(time.Until(due))
		}
		if connected && unused == nil {
			unused = time.After(f.cfg.Limits.Timeout)
		}
		select {
		case <-ctx.Done():
		case <-f.wake:
		case <-backoffOver:
		case <-unused:
			return false
		}
	}
	return false
}
