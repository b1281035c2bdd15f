package fetch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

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
	done   chan struct{}
	wake   chan struct{}

	mu   sync.Mutex
	plan *plan
	poll *poll // The session's request in flight.
	crew crew
}

// A poll is a request that the broker may be sitting on. A broker answers in order, so the only way
// to get a word in is a new connection.
type poll struct {
	conn        *protocol.Conn
	ends        time.Time
	dialCost    time.Duration
	timer       *time.Timer
	interrupted bool
}

// New starts a Fetcher with no partitions.
func New(cfg Config) *Fetcher {
	cfg.Limits = cfg.Limits.withDefaults()
	ctx, cancel := context.WithCancel(context.Background())
	f := &Fetcher{
		cfg: cfg, cancel: cancel, done: make(chan struct{}), wake: make(chan struct{}, 1),
		plan: newPlan(cfg.Limits, cfg.Replica != nil),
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
	f.hurry()
	f.mu.Unlock()
	awaitHandler(old)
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

// hurry gets a change sent soon: it ends the poll in flight once waiting has cost as much as a new connection would.
func (f *Fetcher) hurry() {
	select {
	case f.wake <- struct{}{}:
	default:
	}
	p := f.poll
	if p == nil || p.timer != nil {
		return
	}
	if patience := f.plan.patience() + 2*p.dialCost; time.Until(p.ends) > 2*patience {
		p.timer = time.AfterFunc(patience, func() {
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
	defer f.dismissCrew()
	backoff := f.cfg.Limits.ReconnectBackoff
	for f.awaitWork(ctx, true) {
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

// awaitWork waits until there is something to ask for. It gives up when ctx ends or, unless evenIfEmpty, no partition is left.
func (f *Fetcher) awaitWork(ctx context.Context, evenIfEmpty bool) bool {
	for ctx.Err() == nil {
		f.mu.Lock()
		ready := f.plan.ready(time.Now())
		empty, waiting, due := len(f.plan.entries) == 0, len(f.plan.waiting) > 0, f.plan.nextDue
		f.mu.Unlock()
		var backoffOver <-chan time.Time
		switch {
		case ready || empty && !evenIfEmpty:
			return ready
		case waiting:
			backoffOver = time.After(time.Until(due))
		}
		select {
		case <-ctx.Done():
		case <-f.wake:
		case <-backoffOver:
		}
	}
	return false
}

// A connection is a Fetcher from one Dial to the next.
type connection struct {
	*Fetcher
	conn     *protocol.Conn
	dialCost time.Duration
	rounds   int
	gauge    gauge

	buffers    [2][]byte // One is read into while the handlers work on the other.
	resp       kmsg.FetchResponse
	deliveries []delivery
	delivering sync.WaitGroup
}

func (f *Fetcher) dial(ctx context.Context) (*protocol.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, f.cfg.Limits.Timeout)
	defer cancel()
	return f.cfg.Dial(ctx)
}

// serve fetches until the connection fails or no partition is left. No handler runs after it returns.
func (c *connection) serve(ctx context.Context) (err error) {
	began := time.Now()
	c.conn, err = c.dial(ctx)
	if err != nil {
		return err
	}
	c.dialCost = time.Since(began)
	hangUp := func() { _ = c.conn.Close() }
	defer c.delivering.Wait()
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	for c.awaitWork(ctx, false) {
		if err := c.round(ctx); err != nil && !errors.Is(err, errSessionLost) {
			return err
		}
	}
	return nil
}

func (c *connection) round(ctx context.Context) error {
	buf := &c.buffers[0]
	if c.cfg.Replica == nil {
		buf = &c.buffers[c.rounds%2]
	}
	maxBytes := c.cfg.Limits.MaxBytes
	if c.cfg.Spare != nil {
		maxBytes = c.gauge.size(maxBytes)
	}
	grant := c.cfg.pace(ctx, maxBytes)
	began := time.Now()
	round, err := c.exchange(buf, grant)
	if grant.Spend(round.Bytes); err != nil {
		return err
	}
	took := time.Since(began)
	c.delivering.Wait()
	clear(c.deliveries)
	c.mu.Lock()
	c.deliveries, err = c.plan.response(&c.resp, round.AsOf, c.deliveries[:0])
	lagging := c.plan.behind && !grant.binds(took) && round.Throttle == 0
	spread := c.cfg.Spare != nil && (c.gauge.observe(round.Bytes, took, lagging) || lagging && c.crew.size > 0) && time.Now().After(c.crew.restUntil)
	c.mu.Unlock()
	if err != nil {
		return err
	}
	c.rounds++
	// After an error the handlers will change the plan, so it pays to hear them first.
	if c.cfg.Replica != nil || spread || len(c.deliveries) == 0 || slices.ContainsFunc(c.deliveries, func(d delivery) bool { return d.result.Err != nil }) {
		c.deliver(ctx, round, false)
	} else {
		c.delivering.Go(func() { c.deliver(ctx, round, true) })
	}
	if spread {
		c.mu.Lock()
		c.plan.spread()
		c.staff(ctx)
		c.mu.Unlock()
	}
	obeyThrottle(ctx, &c.resp)
	return nil
}

func throttleOf(resp *kmsg.FetchResponse) time.Duration {
	return min(maxThrottle, time.Duration(resp.ThrottleMillis)*time.Millisecond)
}

// obeyThrottle waits as long as the broker asks, unless it is so old that it has done the waiting itself.
func obeyThrottle(ctx context.Context, resp *kmsg.FetchResponse) {
	if wait, byClient := resp.Throttle(); wait > 0 && byClient {
		sleep.For(ctx, throttleOf(resp))
	}
}

// roundTrip sends req and decodes its answer into resp, which then points into *buf.
func (f *Fetcher) roundTrip(conn *protocol.Conn, req *kmsg.FetchRequest, resp *kmsg.FetchResponse, buf *[]byte) (round Round, err error) {
	if cap(*buf) > 4*int(f.cfg.Limits.MaxBytes) {
		*buf = nil // One huge batch must not hold memory for good.
	}
	sent := time.Now()
	ends := sent.Add(time.Duration(req.MaxWaitMillis) * time.Millisecond)
	var body []byte
	if err = conn.SetDeadline(ends.Add(f.cfg.Limits.Timeout)); err == nil {
		err = conn.Send(req)
	}
	if err == nil {
		body, *buf, err = conn.Receive(req, *buf)
	}
	if err != nil {
		return round, err
	}
	*resp = kmsg.FetchResponse{Version: req.Version, Topics: resp.Topics[:0]}
	if err := resp.ReadFrom(body); err != nil {
		return round, fmt.Errorf("%w: the fetch response does not parse: %w", protocol.ErrFrame, err)
	}
	round = Round{AsOf: sent, Bytes: len(body), Throttle: throttleOf(resp)}
	if len(resp.Topics) == 0 && time.Now().After(ends) { // The broker sat out the whole wait.
		round.AsOf = ends
	}
	return round, nil
}

// exchange makes the session's next request, whose answer it leaves in c.resp.
func (c *connection) exchange(buf *[]byte, grant Grant) (Round, error) {
	req, p, err := c.begin(grant)
	if err != nil {
		return Round{}, err
	}
	round, err := c.roundTrip(c.conn, req, &c.resp, buf)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.poll = nil; p.timer != nil {
		p.timer.Stop()
	}
	if p.interrupted {
		err = errInterrupted
	}
	return round, err
}

func (c *connection) begin(grant Grant) (*kmsg.FetchRequest, *poll, error) {
	replica := c.cfg.Replica
	brokerEpoch := int64(-1)
	if replica != nil && replica.BrokerEpoch != nil {
		brokerEpoch = replica.BrokerEpoch()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	version, err := c.conn.Version(kmsg.Fetch.Int16(), c.plan.versionLimit())
	if err != nil {
		return nil, nil, err
	} else if version < oldestVersion {
		return nil, nil, protocol.Errorf(kerr.UnsupportedVersion, "the broker serves Fetch only up to version %d, and %d is needed", version, oldestVersion)
	}
	now := time.Now()
	c.plan.paced = grant.Waited > 0
	req := c.plan.request(version, grant.MaxBytes, now)
	if replica != nil {
		req.ClusterID, req.ReplicaID = &replica.ClusterID, replica.ID
		req.ReplicaState.ID, req.ReplicaState.Epoch = replica.ID, brokerEpoch
	}
	c.poll = &poll{conn: c.conn, ends: now.Add(time.Duration(req.MaxWaitMillis) * time.Millisecond), dialCost: c.dialCost}
	return req, c.poll, nil
}

func (c *connection) deliver(ctx context.Context, round Round, overlapped bool) {
	for _, d := range c.deliveries {
		if ctx.Err() != nil {
			return
		}
		c.handle(d, overlapped)
	}
	if c.cfg.Answered != nil {
		c.cfg.Answered(round)
	}
}

func (c *connection) handle(d delivery, overlapped bool) {
	d.handling.Lock()
	defer d.handling.Unlock()
	c.mu.Lock()
	active := d.active() && d.after == d.moves
	c.mu.Unlock()
	if !active {
		return
	}
	next := d.handler(d.result)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.plan.settle(d, next, overlapped, time.Now()) {
		c.hurry()
	}
}
