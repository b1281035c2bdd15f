package pull

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/meter"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// silentFor is how long after its poll should have ended a source broker is shown as not answering.
	silentFor = 10 * time.Second
	// syncAfter is how long after its poll should have ended a source broker's silence makes us sync what we have copied.
	syncAfter = 500 * time.Millisecond
	// stalledAfter is how long a lag may stay as it is, through responses of at most busyRoundBytes, before the source is asked why.
	stalledAfter   = time.Second
	busyRoundBytes = 512 << 10
	// trendEvery spaces the samples of a fetcher's lag. Two rises in a row under a limit mean that the limit is too low.
	trendEvery = 1500 * time.Millisecond
)

// A fetcherKey names one of a mirror's fetchers.
type fetcherKey struct {
	address string // The source broker's.
	// throttled keeps the partitions under the broker's throttle on fetchers of their own, so that they slow no others.
	throttled bool
	number    int // Below mirror.num.replica.fetchers.
}

// A brokerFetcher is one fetch session with a source broker, and what is known of that broker's health.
type brokerFetcher struct {
	// These never change.
	key             fetcherKey
	watcher         *sourceWatcher
	fetcher         *fetch.Fetcher
	pacer           *meter.Pacer
	requests, bytes prometheus.Counter
	overdue         *time.Timer // Each answer sets it. If it fires, the copies are synced.

	partitions atomic.Int32  // Those that it fetches.
	flowing    atomic.Int32  // Those of them whose last response was good.
	lagging    atomic.Int32  // Those of them that have a lag.
	lag        atomic.Int64  // The sum of their lags.
	pacing     atomic.Int32  // The requests that wait for the throttle.
	outages    atomic.Uint64 // How often the source broker could not be reached. It only grows.

	mu sync.Mutex
	// fullRound is the moment as of which the last round of the session told all the source's news, or zero.
	fullRound time.Time
	// answered is from when an answer is overdue, give or take a poll: the last answer, or the end of the last wait for a limit.
	answered time.Time
	// down is set from a failure to reach the source broker until its next answer.
	down lifecycle.Cause
	// throttled and overQuota are the last times at which our throttle, and the source's quota, held a request back.
	throttled, overQuota time.Time
	trend                lagTrend
	// moved is the last time at which the lag was zero, had changed, or had a reason not to. MovedLag is what it was then.
	moved    time.Time
	movedLag int64
}

// A lagTrend is how a fetcher's lag moves.
type lagTrend struct {
	sampled     time.Time
	lag         int64 // At the last sample.
	rises       int   // The samples in a row at which the lag had grown.
	risingSince time.Time
}

func (t *lagTrend) observe(lag int64, now time.Time) {
	if now.Sub(t.sampled) < trendEvery && lag > 0 {
		return
	}
	t.rises++
	if lag <= t.lag {
		t.rises = 0
		t.risingSince = now
	}
	t.sampled = now
	t.lag = lag
}

// newBrokerFetcher makes a fetcher that may also use the spare connections to its broker, unless spares is nil.
func newBrokerFetcher(w *sourceWatcher, key fetcherKey, spares *semaphore.Weighted) *brokerFetcher {
	now := time.Now()
	f := &brokerFetcher{
		key:      key,
		watcher:  w,
		pacer:    w.engine.meters.NewPacer(w.mirror, key.throttled),
		requests: w.engine.counters.Fetches.WithLabelValues(w.mirror, key.address),
		bytes:    w.engine.counters.FetchBytes.WithLabelValues(w.mirror, key.address),
		answered: now,
		trend:    lagTrend{risingSince: now},
	}
	f.overdue = time.AfterFunc(w.connection.Limits.MaxWait+syncAfter, func() { w.syncCopies(f) })
	cfg := fetch.Config{Dial: f.dial, Limits: w.connection.Limits, Answered: f.onAnswer, Down: f.onDown, Pace: f.pace}
	if spares != nil {
		cfg.Spare = &fetch.Spare{Connections: spares, Memory: w.engine.rangeMemory}
	}
	f.fetcher = fetch.New(cfg)
	return f
}

func (f *brokerFetcher) dial(ctx context.Context) (*protocol.Conn, error) {
	w := f.watcher
	conn, err := w.client.Dial(ctx, f.key.address)
	if err != nil {
		return nil, err
	}
	counters := w.engine.counters
	if w.connection.Secured {
		counters.Authentications.WithLabelValues(w.mirror, "success").Inc()
	}
	labels := prometheus.Labels{"mirror": w.mirror}
	conn.Observe(connObserver{
		fetcher: f, sizes: counters.RequestSizes.With(labels), renewals: counters.Reauthentications.MustCurryWith(labels),
	})
	return conn, nil
}

func (f *brokerFetcher) close() {
	f.fetcher.Close()
	f.overdue.Stop()
	f.pacer.Close()
}

func (f *brokerFetcher) add(p *partition, from fetch.Position) {
	f.partitions.Add(1)
	f.fetcher.Add(fetch.Partition{Topic: p.added.topic, TopicID: p.added.sourceID, Index: p.index}, from, p.onFetch)
}

// remove returns once p's onFetch is not running, and will not be called again.
func (f *brokerFetcher) remove(p *partition) {
	f.fetcher.Remove(fetch.Partition{Topic: p.added.topic, Index: p.index})
	f.partitions.Add(-1)
}

// replaceLag replaces one partition's share of the lag.
func (f *brokerFetcher) replaceLag(was, is int64) {
	if was != is {
		f.lag.Add(is - was)
		f.watcher.meter.Lag.Add(is - was)
		f.lagging.Add(int32(min(1, is) - min(1, was)))
	}
}

// pace weighs the fetcher by its partitions that lag, so that it is they who share the rate.
func (f *brokerFetcher) pace(ctx context.Context, maxBytes int32) fetch.Grant {
	f.pacing.Add(1)
	defer f.pacing.Add(-1)
	grant := f.pacer.Wait(ctx, maxBytes, int(f.lagging.Load()))
	if grant.Waited > 0 {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.throttled = time.Now()
		f.answered = f.throttled
	}
	return grant
}

func (f *brokerFetcher) onAnswer(r fetch.Round) {
	w := f.watcher
	f.overdue.Reset(w.connection.Limits.MaxWait + syncAfter)
	f.requests.Inc()
	f.bytes.Add(float64(r.Bytes))
	w.meter.Bytes.Add(int64(r.Bytes))
	if f.flowing.Load() > 0 { // An answer that holds only errors says nothing of the lag.
		w.meter.Answered.Store(true)
	}
	now := time.Now()
	f.mu.Lock()
	wasDown := f.down.IsSet()
	f.down = lifecycle.Cause{}
	f.answered = now.Add(r.Throttle)
	if r.Throttle > 0 {
		f.overQuota = f.answered
		w.engine.counters.ThrottledSeconds.WithLabelValues(w.mirror, "quota").Add(r.Throttle.Seconds())
	} else if !r.Ranged {
		f.fullRound = r.AsOf
	}
	lag := f.lag.Load()
	f.trend.observe(lag, now)
	stalled := now.Sub(f.moved) > stalledAfter
	if lag == 0 || lag != f.movedLag || r.Throttle > 0 || r.Ranged || r.Bytes > busyRoundBytes || f.moved.IsZero() {
		stalled = false
		f.moved = now
		f.movedLag = lag
	} else if stalled {
		f.moved = now
	}
	f.mu.Unlock()
	if stalled {
		for _, p := range w.partitionsWith(f) {
			p.onStall()
		}
	}
	if wasDown {
		w.engine.log.Info("source broker answers again", "mirror", w.mirror, "address", f.key.address)
		w.refreshAllMetadata()
	}
}

// onSlowAnswer notes that an answer is still arriving, so that the source broker is not silent.
func (f *brokerFetcher) onSlowAnswer() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.answered = time.Now()
}

func (f *brokerFetcher) onDown(err error) {
	w := f.watcher
	f.outages.Add(1)
	w.countAuthenticationFailure(err)
	f.mu.Lock()
	wasDown := f.down.IsSet()
	f.down = causeAfter(f.down, remote.Blame(fmt.Errorf("cannot fetch from the source broker at %s: %w", f.key.address, err)))
	if !wasDown && !f.answered.IsZero() { // A broker that hangs is found out only by a timeout.
		f.down.SinceMillis = min(f.down.SinceMillis, f.answered.UnixMilli())
	}
	f.mu.Unlock()
	if !wasDown {
		w.syncCopies(f)
		w.engine.log.Warn("source broker does not answer", "mirror", w.mirror, "address", f.key.address, "error", err)
	}
	w.refreshAllMetadata()
}

func (f *brokerFetcher) lastFullRound() time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.fullRound
}

func (f *brokerFetcher) isDown() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.down.IsSet()
}

// whySilent returns why the fetcher learns nothing of the source, if it does not.
func (f *brokerFetcher) whySilent(now time.Time) lifecycle.Cause {
	f.mu.Lock()
	defer f.mu.Unlock()
	poll := f.watcher.connection.Limits.MaxWait
	if f.down.IsSet() {
		return f.down
	}
	noRecentNews := !f.fullRound.IsZero() && now.Sub(f.fullRound) > poll+2*trendEvery
	if now.Sub(f.overQuota) < trendEvery && noRecentNews && f.lag.Load() == 0 {
		return quotaCause(f.fullRound)
	}
	if now.Sub(f.answered) > poll+silentFor && f.pacing.Load() == 0 {
		const format = "the source broker at %s is silent; check it and the network"
		return lifecycle.NewCause(mirrormsg.CauseUnreachable, f.answered, format, f.key.address)
	}
	return lifecycle.Cause{}
}

// whyFallingBehind returns the limit that makes the lag grow, if one does. A limit under which the fetcher catches up is no cause.
func (f *brokerFetcher) whyFallingBehind(now time.Time) lifecycle.Cause {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.trend.rises < 2 {
		return lifecycle.Cause{}
	}
	if now.Sub(f.throttled) < 2*trendEvery || f.pacing.Load() > 0 && f.throttled.After(f.trend.risingSince) {
		const format = "the throttle of %d bytes/s is below the source's inflow, so the lag grows; raise %s"
		rate, setting := f.pacer.Rate()
		return lifecycle.NewCause(mirrormsg.CauseThrottled, f.trend.risingSince, format, rate, setting)
	}
	if now.Sub(f.overQuota) < 2*trendEvery {
		return quotaCause(f.trend.risingSince)
	}
	return lifecycle.Cause{}
}

func quotaCause(since time.Time) lifecycle.Cause {
	const message = "the source's quota holds the mirror back; raise consumer_byte_rate there for its user or client.id"
	return lifecycle.NewCause(mirrormsg.CauseQuota, since, message)
}

// A connObserver measures a fetch connection above TLS, where requests can be told apart.
type connObserver struct {
	fetcher  *brokerFetcher
	sizes    prometheus.Observer
	renewals prometheus.ObserverVec
}

func (o connObserver) Sent(bytes int) { o.sizes.Observe(float64(bytes)) }

func (o connObserver) Receiving() { o.fetcher.onSlowAnswer() }

func (o connObserver) Renewed(took time.Duration, err error) {
	result := "success"
	if err != nil {
		result = "failure"
	}
	o.renewals.WithLabelValues(result).Observe(took.Seconds())
}
