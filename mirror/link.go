package mirror

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// silentFor is how long after its poll should have ended a source broker is shown as not answering.
	silentFor = 10 * time.Second
	// trendEvery spaces the looks at a link's lag. Two rises in a row under a limit mean that the limit is too low.
	trendEvery = 1500 * time.Millisecond
)

// A link is one fetcher to a source broker, and what it has heard.
type link struct {
	linkKey
	feed            *feed
	fetcher         *fetch.Fetcher
	pacer           *pacer
	requests, bytes prometheus.Counter

	parts, lagging, pacing atomic.Int32 // Pacing counts the requests that wait for the throttle.
	lag                    atomic.Int64
	outages                atomic.Uint64

	mu       sync.Mutex
	asOf     time.Time // Of the last round that told all the news.
	answered time.Time
	down     cause
	// The last times at which our throttle, and the source's quota, held a request back.
	throttled, overQuota time.Time
	trend                trend
}

// linkKey keeps the partitions under the broker's throttle on links of their own, so that they slow no others.
type linkKey struct {
	address string
	listed  bool
	slot    int
}

// A trend is how a link's lag moves.
type trend struct {
	at, risingSince time.Time
	lag             int64
	rises           int
}

func (t *trend) observe(lag int64, now time.Time) {
	if now.Sub(t.at) < trendEvery && lag > 0 {
		return
	} else if t.rises++; lag <= t.lag {
		t.rises, t.risingSince = 0, now
	}
	t.at, t.lag = now, lag
}

// newLink makes a link that may also use the spare connections to its broker, if there are any.
func newLink(f *feed, key linkKey, spares *semaphore.Weighted) *link {
	m, now := f.engine.metrics, time.Now()
	l := &link{
		linkKey: key, feed: f, pacer: f.engine.pacerOf(f.mirror, key.listed), answered: now, trend: trend{risingSince: now},
		requests: m.fetches.WithLabelValues(f.mirror, key.address), bytes: m.fetchBytes.WithLabelValues(f.mirror, key.address),
	}
	cfg := fetch.Config{
		Dial: l.dial, Limits: f.connection.limits, Answered: l.onAnswer, Down: l.onDown, Pace: l.pace,
	}
	if spares != nil {
		cfg.Spare = &fetch.Spare{Connections: spares, Memory: f.engine.rangeMemory}
	}
	l.fetcher = fetch.New(cfg)
	return l
}

func (l *link) dial(ctx context.Context) (*protocol.Conn, error) {
	conn, err := l.feed.client.Dial(ctx, l.address)
	if err != nil {
		return nil, err
	}
	m, labels := l.feed.engine.metrics, prometheus.Labels{"mirror": l.feed.mirror}
	if l.feed.secured {
		m.authentications.WithLabelValues(l.feed.mirror, "success").Inc()
	}
	conn.Observe(connObserver{m.requestSizes.With(labels), m.reauthentications.MustCurryWith(labels)})
	return conn, nil
}

func (l *link) close() {
	l.fetcher.Close()
	l.pacer.close()
}

func (l *link) add(p *part, leader source.Partition) {
	l.parts.Add(1)
	l.fetcher.Add(fetch.Partition{Topic: p.topic, TopicID: p.sourceID, Index: p.index}, p.attach(l, leader), p.handle)
}

// countLag replaces a part's share of the lag.
func (l *link) countLag(was, is int64) {
	if was != is {
		l.lag.Add(is - was)
		l.feed.meter.lag.Add(is - was)
		l.lagging.Add(int32(min(1, is) - min(1, was)))
	}
}

// pace weighs the link by its partitions that lag, so that it is they who share the rate.
func (l *link) pace(ctx context.Context, maxBytes int32) fetch.Grant {
	l.pacing.Add(1)
	defer l.pacing.Add(-1)
	grant := l.pacer.wait(ctx, maxBytes, int(l.lagging.Load()))
	if grant.Waited > 0 {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.throttled, l.answered = time.Now(), time.Now()
	}
	return grant
}

func (l *link) onAnswer(r fetch.Round) {
	l.requests.Inc()
	l.bytes.Add(float64(r.Bytes))
	l.feed.meter.bytes.Add(int64(r.Bytes))
	now := time.Now()
	l.mu.Lock()
	recovered := l.down.Kind != ""
	if l.answered, l.down = now.Add(r.Throttle), (cause{}); r.Throttle > 0 {
		l.overQuota = l.answered
		l.feed.engine.metrics.throttledTime.WithLabelValues(l.feed.mirror, "quota").Add(r.Throttle.Seconds())
	} else if !r.Ranged {
		l.asOf = r.AsOf
	}
	l.trend.observe(l.lag.Load(), now)
	l.mu.Unlock()
	if recovered {
		l.feed.engine.log.Info("source broker answers again", "mirror", l.feed.mirror, "address", l.address)
		l.feed.suspect()
	}
}

func (l *link) onDown(err error) {
	l.outages.Add(1)
	l.feed.countRefusal(err)
	l.mu.Lock()
	first := l.down.Kind == ""
	l.down = renewed(l.down, sourceError{fmt.Errorf("cannot fetch from the source broker at %s: %w", l.address, err)})
	l.mu.Unlock()
	if first {
		l.feed.engine.log.Warn("source broker does not answer", "mirror", l.feed.mirror, "address", l.address, "error", err)
	}
	l.feed.suspect()
}

func (l *link) heard() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.asOf
}

func (l *link) isDown() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.down.Kind != ""
}

// trouble is why the link tells nothing of the source, if it does not.
func (l *link) trouble(now time.Time) cause {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch quiet := l.feed.connection.limits.MaxWait + 2*trendEvery; {
	case l.down.Kind != "":
	case now.Sub(l.overQuota) < trendEvery && now.Sub(l.asOf) > quiet && !l.asOf.IsZero() && l.lag.Load() == 0:
		return quota(l.asOf)
	case now.Sub(l.answered) > l.feed.connection.limits.MaxWait+silentFor && l.pacing.Load() == 0:
		return cause{Kind: mirrormsg.CauseUnreachable, SinceMillis: l.answered.UnixMilli(),
			Message: fmt.Sprintf("the source broker at %s is silent; check it and the network", l.address)}
	}
	return l.down
}

// limit is what makes the link fall ever further behind, if a limit does. One under which it catches up is no trouble.
func (l *link) limit(now time.Time) cause {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.trend.rises < 2:
	case now.Sub(l.throttled) < 2*trendEvery || l.pacing.Load() > 0 && l.throttled.After(l.trend.risingSince):
		rate, setting := l.pacer.rate()
		return cause{Kind: mirrormsg.CauseThrottled, SinceMillis: l.trend.risingSince.UnixMilli(),
			Message: fmt.Sprintf("the throttle of %d bytes/s is below the source's inflow, so the lag grows; raise %s", rate, setting)}
	case now.Sub(l.overQuota) < 2*trendEvery:
		return quota(l.trend.risingSince)
	}
	return cause{}
}

func quota(since time.Time) cause {
	return cause{Kind: mirrormsg.CauseQuota, SinceMillis: since.UnixMilli(),
		Message: "the source's quota holds the mirror back; raise consumer_byte_rate there for its user or client.id"}
}
