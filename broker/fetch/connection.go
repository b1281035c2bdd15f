package fetch

import (
	"cmp"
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

// A connection is a Fetcher from one Dial to the next.
type connection struct {
	*Fetcher
	conn     *protocol.Conn
	dialCost time.Duration // How long conn took to open.
	rounds   int           // Responses accepted on conn.
	gauge    gauge

	buffers    [2][]byte // One is read into while the handlers work on the other.
	resp       kmsg.FetchResponse
	deliveries []delivery     // Of the last response.
	delivering sync.WaitGroup // The goroutine, if any, that gives deliveries to the handlers.
}

func (f *Fetcher) dial(ctx context.Context) (*protocol.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, f.cfg.Limits.Timeout)
	defer cancel()
	return f.cfg.Dial(ctx)
}

// serve fetches until the connection fails or has no use. No handler runs after it returns.
func (c *connection) serve(ctx context.Context) (err error) {
	began := time.Now()
	c.conn, err = c.dial(ctx)
	if err != nil {
		return err
	}
	c.dialCost = time.Since(began)
	c.mu.Lock()
	c.plan.roundTrip = c.dialCost / 2 // It takes at least that many.
	c.mu.Unlock()
	hangUp := func() { _ = c.conn.Close() }
	defer c.delivering.Wait()
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	for c.awaitWork(ctx, true) {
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
		maxBytes = c.gauge.requestBytes(maxBytes)
		if c.rounds == 0 && c.dialCost/2 >= farRoundTrip { // Its answer says whether spare connections are needed.
			maxBytes = min(maxBytes, assumedWindow)
		}
	}
	grant := c.cfg.pace(ctx, maxBytes)
	if c.cfg.Spare != nil && grant.MaxBytes == maxBytes && grant.Waited == 0 {
		c.dialAhead(ctx)
	}
	began := time.Now()
	round, err := c.exchange(buf, grant)
	grant.Spend(round.Bytes)
	if err != nil {
		return err
	}
	took := time.Since(began)
	c.delivering.Wait()
	clear(c.deliveries)
	if len(c.resp.Topics) == 0 && cap(c.deliveries) > maxClaims { // The room for a round of very many partitions is not kept.
		c.deliveries = nil
		c.resp.Topics = nil
		c.buffers = [2][]byte{}
	}
	c.mu.Lock()
	c.plan.roundTrip = min(c.plan.roundTrip, round.firstByte)
	c.deliveries, err = c.plan.response(&c.resp, round.AsOf, c.deliveries[:0])
	useRanges := c.cfg.Spare != nil && c.prepareSpares(round, took, grant)
	c.mu.Unlock()
	if err != nil {
		return err
	}
	c.rounds++
	for i := 0; useRanges && i < len(c.deliveries); i++ {
		c.deliveries[i].result.Ranged = len(c.deliveries[i].result.Batches) > 0
	}
	// After an error the handlers will change the plan, so the next request waits for them.
	failed := func(d delivery) bool { return d.result.Err != nil }
	if c.cfg.Replica != nil || useRanges || len(c.deliveries) == 0 || slices.ContainsFunc(c.deliveries, failed) {
		c.deliver(ctx, round, false)
	} else {
		c.delivering.Go(func() { c.deliver(ctx, round, true) })
	}
	if useRanges {
		c.mu.Lock()
		c.plan.startRanges(time.Now())
		c.dispatch(ctx)
		c.mu.Unlock()
	}
	obeyThrottle(ctx, &c.resp)
	return nil
}

// prepareSpares takes in a round. If spare connections should take over the partitions that keep the session busy, it sizes the pool
// for that and reports true. The caller holds mu.
func (c *connection) prepareSpares(round Round, took time.Duration, grant Grant) bool {
	free := !grant.binds(took) && round.Throttle == 0
	saturated := free && round.saturated
	behind := free && c.plan.behind
	rate := c.gauge.observe(round.Bytes, took, saturated, behind)
	farWidth := 0
	if behind && c.plan.ranged == 0 && c.mayStartWide() {
		farWidth = startWidth(c.backlogBytes())
	}
	if farWidth > firstWidth {
		rate = max(rate, float64(round.Bytes)/took.Seconds())
	}
	slow := rate > 0 && (rate < slowRate || farWidth > firstWidth)
	if slow {
		c.plan.tails.begin(rate)
	}
	followingTails := c.plan.ranged > 0 && c.plan.tails.wanted
	wanted := slow || rate > 0 && behind && c.plan.severalLag() || behind && c.pool.size > 0 || saturated && followingTails
	if !wanted || time.Now().Before(c.pool.suspendedUntil) {
		return false
	}
	if c.pool.size == 0 {
		c.pool.poolSizer = newPoolSizer(firstWidth, rate)
	}
	c.pool.width = max(c.pool.width, farWidth)
	return true
}

// backlogBytes estimates what the last response has left behind. The caller holds mu.
func (c *connection) backlogBytes() float64 {
	var offsets int64
	var perOffset float64 // Most partitions have shown no batch yet, so all go by the same.
	for _, d := range c.deliveries {
		offsets += max(0, d.sourceEnd-d.pos.Offset)
		perOffset = cmp.Or(perOffset, d.density.perOffset)
	}
	return float64(offsets) * perOffset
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
	if err = conn.SetPatience(ends.Sub(sent), f.cfg.Limits.Timeout); err == nil {
		err = conn.Send(req)
	}
	if err == nil {
		body, *buf, err = conn.Receive(req, *buf)
	}
	if err != nil {
		return round, err
	}
	saturated := time.Since(conn.FirstByteAt()) >= max(saturationTime, time.Since(sent)/3)
	*resp = kmsg.FetchResponse{Version: req.Version, Topics: resp.Topics[:0]}
	if err := resp.ReadFrom(body); err != nil {
		return round, fmt.Errorf("%w: the fetch response does not parse: %w", protocol.ErrFrame, err)
	}
	round = Round{AsOf: sent, Bytes: len(body), Throttle: throttleOf(resp), saturated: saturated, firstByte: conn.FirstByteAt().Sub(sent)}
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
	c.poll = nil
	if p.timer != nil {
		p.timer.Stop()
	}
	if p.interrupted {
		err = errInterrupted
	}
	return round, err
}

// begin makes the session's next request, and registers it as the poll in flight.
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
	}
	if version < oldestVersion {
		return nil, nil, protocol.Errorf(kerr.UnsupportedVersion,
			"the broker serves Fetch only up to version %d, and %d is needed", version, oldestVersion)
	}
	now := time.Now()
	c.plan.paced = grant.Waited > 0
	req := c.plan.request(version, grant.MaxBytes, now)
	if replica != nil {
		req.ClusterID = &replica.ClusterID
		req.ReplicaID = replica.ID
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
	if c.plan.applyNext(d, next, overlapped, time.Now()) {
		c.interruptPoll()
	}
}
