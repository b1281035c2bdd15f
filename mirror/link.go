package mirror

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// silentFor is how long after its poll should have ended a source broker is shown as not answering.
const silentFor = 10 * time.Second

// A link is one connection to a source broker, and what it has heard.
type link struct {
	feed    *feed
	address string
	fetcher *fetch.Fetcher
	parts   atomic.Int32
	outages atomic.Uint64

	mu       sync.Mutex
	asOf     time.Time // Of the last round that told all the news.
	answered time.Time
	down     cause
}

func newLink(f *feed, address string) *link {
	l := &link{feed: f, address: address, answered: time.Now()}
	l.fetcher = fetch.New(fetch.Config{
		Dial:   func(ctx context.Context) (*protocol.Conn, error) { return f.client.Dial(ctx, address) },
		Limits: f.connection.limits, Answered: l.onAnswer, Down: l.onDown,
	})
	return l
}

func (l *link) add(p *part, leader source.Partition) error {
	position, err := p.attach(l, leader)
	if err == nil {
		l.parts.Add(1)
		l.fetcher.Add(fetch.Partition{Topic: p.topic, TopicID: p.sourceID, Index: p.index}, position, p.handle)
	}
	return err
}

func (l *link) onAnswer(r fetch.Round) {
	l.mu.Lock()
	recovered := l.down.Kind != ""
	if l.answered, l.down = time.Now().Add(r.Throttle), (cause{}); r.Throttle == 0 {
		l.asOf = r.AsOf
	}
	l.mu.Unlock()
	if recovered {
		l.feed.engine.log.Info("source broker answers again", "mirror", l.feed.mirror, "address", l.address)
		l.feed.suspect()
	}
}

func (l *link) onDown(err error) {
	l.outages.Add(1)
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

func (l *link) trouble(now time.Time) cause {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.down.Kind == "" && now.Sub(l.answered) > l.feed.connection.limits.MaxWait+silentFor {
		return cause{Kind: mirrormsg.CauseUnreachable, SinceMillis: l.answered.UnixMilli(), Message: fmt.Sprintf("the source broker at %s is silent; waiting", l.address)}
	}
	return l.down
}
