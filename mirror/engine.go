package mirror

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/gather"
)

// maxWorkers bounds the partitions of one lane that are in a step at once. It is large because steps mostly
// wait, and those that wait together share their requests.
const maxWorkers = 1024

// rangeMemoryBytes bounds the offset ranges that wait their turn, for all of a broker's mirrors together.
const rangeMemoryBytes = 128 << 20

// An engine drives the fenced partitions that this broker leads. A partition at rest has no goroutine or timer.
type engine struct {
	*Extension
	revisions   atomic.Int64
	rangeMemory *semaphore.Weighted
	workers     sync.WaitGroup
	lowerings   *gather.Group[string, broker.OffsetBound, struct{}]
	aborts      *gather.Group[struct{}, metadata.PartitionID, struct{}]
	syncs       *gather.Group[struct{}, *broker.Lead, struct{}]
	syncedAll   time.Time // Only syncMany uses it.

	// Only run uses these.
	seen  map[string]*topic
	feeds map[string]*feed

	// Locks are taken in the order engine.mu, part.placing, feed.mu, part.mu.
	mu    sync.Mutex
	parts map[string][]*part // By topic and partition; nil where we do not lead.
	local lane
}

// A lane is a queue of partitions with something due. Steps that need a source have that mirror's own lane,
// so that a dead source holds up nothing else.
type lane struct {
	queue   []*part
	workers int
}

// A turn is a partition's place in the lanes. It is guarded by engine.mu.
type turn struct {
	queued   *lane
	cancel   context.CancelFunc // Set while a worker has the partition.
	retry    *time.Timer        // Set while it waits after a failed step.
	failures int
}

func newEngine(x *Extension) *engine {
	e := &engine{Extension: x, rangeMemory: semaphore.NewWeighted(rangeMemoryBytes), feeds: map[string]*feed{}, parts: map[string][]*part{}}
	e.syncs, e.lowerings, e.aborts = gather.New(e.syncMany), gather.New(e.lowerMany), gather.New(e.abortMany)
	return e
}

func (e *engine) run(ctx context.Context) {
	for ctx.Err() == nil {
		v, newer := e.view()
		e.setRates(v)
		e.reconcile(v)
		select {
		case <-newer:
		case <-ctx.Done():
		}
	}
	e.reconcile(&view{})
	e.workers.Wait()
	e.syncs.Close()
	e.aborts.Close()
	e.lowerings.Close()
}

// reconcile gives each fenced partition that we lead a part, and each mirror that has parts a feed.
func (e *engine) reconcile(v *view) {
	outdated := map[*feed]bool{}
	for name, f := range e.feeds {
		if m := v.mirrors[name]; m == nil || m.connection != f.connection {
			outdated[f] = true
			delete(e.feeds, name)
		}
	}
	for name := range e.seen {
		if v.topics[name] == nil {
			e.reconcileTopic(v, name)
		}
	}
	for name, t := range v.topics {
		if e.seen[name] != t || len(outdated) > 0 {
			e.reconcileTopic(v, name)
		}
	}
	e.seen = v.topics
	for name, f := range e.feeds {
		if !f.configure(v.mirrors[name]) {
			outdated[f] = true
			delete(e.feeds, name)
		}
	}
	for f := range outdated {
		e.workers.Go(f.close)
	}
}

func (e *engine) reconcileTopic(v *view, name string) {
	e.mu.Lock()
	old := e.parts[name]
	e.mu.Unlock()
	t := v.topics[name]
	var parts []*part
	var copying *copyRules
	if t != nil && !t.stopped() {
		parts, copying = make([]*part, len(t.Partitions)), rulesOf(e.host.TopicSettings(t.Topic), e.host.ID())
	}
	leads := func(i int) bool {
		return i < len(parts) && t.Partitions[i].Fenced && t.Partitions[i].Leader == e.host.ID()
	}
	for i, p := range old {
		switch {
		case p == nil:
		case leads(i) && p.lead.Err() == nil && p.run == t.Run && p.feed == e.feeds[t.Mirror]:
			parts[i] = p
		default:
			e.retire(p) // Before its successor exists, which may want the same fetcher.
		}
	}
	for i := range parts {
		if parts[i] == nil && leads(i) {
			if parts[i] = e.newPart(v, t, int32(i)); i < len(old) {
				parts[i].succeed(old[i])
			}
		}
		if p := parts[i]; p != nil && p.setWant(t.topicEntry, copying) {
			e.interrupt(p)
		} else if p != nil && p.misplaced() {
			p.feed.suspect(name)
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.parts[name] = parts; !slices.ContainsFunc(parts, func(p *part) bool { return p != nil }) {
		delete(e.parts, name)
	}
}

// newPart returns nil if the partition's log is offline, or a newer image is on its way.
func (e *engine) newPart(v *view, t *topic, index int32) *part {
	lead, err := e.host.Lead(t.Name, index)
	if err != nil || lead.ID().LocalID != t.LocalID {
		return nil
	}
	f := e.feeds[t.Mirror]
	if f == nil {
		if f, err = newFeed(e, v.mirrors[t.Mirror]); err != nil {
			e.log.Error("cannot make a client for the source", "mirror", t.Mirror, "error", err)
			return nil
		}
		e.feeds[t.Mirror] = f
	}
	p := &part{engine: e, feed: f, lead: lead, topic: t.Name, index: index, key: t.stateKey(), run: t.Run, sourceID: t.SourceTopicID}
	p.progress.sourceEnd = unknown
	f.join(p)
	return p
}

func (e *engine) retire(p *part) {
	p.mu.Lock()
	p.retired = true
	p.mu.Unlock()
	e.interrupt(p)
	p.feed.leave(p)
}

// partsOf returns a topic's parts, which the caller must not change.
func (e *engine) partsOf(topic string) []*part {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.parts[topic]
}

// interrupt is kick that also ends p's step or backoff, which newer facts have overtaken.
func (e *engine) interrupt(p *part) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if p.turn.cancel != nil {
		p.turn.cancel()
	}
	if p.turn.retry != nil {
		p.turn.retry.Stop()
	}
	p.turn.retry, p.turn.failures = nil, 0
	e.enqueue(p)
}

// kick has p's next step taken, if one is due.
func (e *engine) kick(p *part) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.enqueue(p)
}

func (e *engine) enqueue(p *part) {
	if p.turn.cancel != nil || p.turn.retry != nil { // Either ends in another enqueue.
		return
	}
	l := p.lane()
	if l == p.turn.queued {
		return
	}
	if p.turn.queued = l; l == nil {
		return
	}
	if l.queue = append(l.queue, p); l.workers < maxWorkers {
		l.workers++
		e.workers.Go(func() { e.work(l) })
	}
}

func (e *engine) work(l *lane) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for len(l.queue) > 0 {
		p := l.queue[0]
		if l.queue[0], l.queue = nil, l.queue[1:]; p.turn.queued != l {
			continue
		}
		ctx, cancel := context.WithCancel(context.Background()) // Retiring the part ends it.
		p.turn.queued, p.turn.cancel = nil, cancel
		e.mu.Unlock()
		err := p.advance(ctx, l)
		e.mu.Lock()
		if p.turn.cancel = nil; err != nil && ctx.Err() == nil {
			e.backOff(p)
		} else {
			p.turn.failures = 0
		}
		cancel()
		e.enqueue(p)
	}
	l.queue = nil
	l.workers--
}

func (e *engine) backOff(p *part) {
	var timer *time.Timer
	timer = time.AfterFunc(backoff(p.turn.failures), func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		if p.turn.retry == timer {
			p.turn.retry = nil
			e.enqueue(p)
		}
	})
	p.turn.retry = timer
	p.turn.failures++
}

// backoff is the pause after some failures in a row.
func backoff(failures int) time.Duration {
	return min(time.Second, 20*time.Millisecond<<min(failures, 10))
}

// wait returns after d, or sooner if wake is ready. It reports false if ctx has ended.
func wait(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-ctx.Done():
	case <-wake:
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
