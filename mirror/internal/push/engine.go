// Package push writes the partitions that this broker leads into another cluster, each record at its own offset. What to send is
// decided in package pushplan; this package gathers the facts, and acts.
//
//	Engine  follows the intent, has a pusher for each pushed partition that we lead, and answers other brokers' calls
//	link    one for each mirror: its client for the target, and its share of memory
//	pusher  one partition for one leader epoch, on a goroutine of its own
//
// Invariants:
//
//   - Only records below the last stable offset are sent, so every leader has the same to send.
//   - Nothing is sent until the target's log has been confirmed to be a prefix of ours, and nothing after an error until that has been
//     done again, on a log that has stood still.
//   - Nothing is sent without a lease. A pusher that may have a predecessor first waits for that one's lease to end.
//   - A pusher deletes nothing on the target but the filler below the log's start.
//
// No lock is held while another is taken.
package push

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/meter"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/mirror/internal/target"
)

// maxBusy bounds the partitions of one mirror that hold a chunk of their log in memory, which takes a few MiB each.
const maxBusy = 128

// Config is what an Engine uses.
type Config struct {
	Host     *broker.Host
	Intents  *intent.Store
	States   *state.Store
	Sources  *remote.Sources
	Meters   *meter.Meters
	Counters *meter.Counters
}

// An Engine drives the pushed partitions that this broker leads.
type Engine struct {
	host     *broker.Host
	intents  *intent.Store
	states   *state.Store
	sources  *remote.Sources
	meters   *meter.Meters
	counters *meter.Counters
	lease    *lease
	// running counts the pushers that have not ended.
	running atomic.Int64

	// Only Run uses these.
	reconciled map[string]*intent.Push // The pushes of the last view.
	links      map[string]*link        // By mirror.
	background sync.WaitGroup

	mu sync.Mutex
	// pushers is by topic and index. One stays until it has ended or has a successor, so that a removal can wait for it.
	pushers map[string]map[int32]*pusher
}

// A link is a mirror as of one view, and what its pushers share. It is immutable.
type link struct {
	mirror *intent.Mirror
	client *target.Client
	busy   *semaphore.Weighted
	meter  *meter.Meter
}

// New returns an engine that does nothing until Run.
func New(cfg Config) *Engine {
	return &Engine{
		host:     cfg.Host,
		intents:  cfg.Intents,
		states:   cfg.States,
		sources:  cfg.Sources,
		meters:   cfg.Meters,
		counters: cfg.Counters,
		lease:    newLease(cfg.Host),
		pushers:  map[string]map[int32]*pusher{},
	}
}

// OpenTarget returns a new client for m's target, which the caller must close.
func (e *Engine) OpenTarget(m *intent.Mirror) *target.Client {
	connection := m.Settings.Connection
	return target.New(e.sources.Open(m.Name, connection.Source), connection.Source.RequestTimeout, connection.Fetchers)
}

// Run follows the intent until ctx ends, and then waits for all that it has started.
func (e *Engine) Run(ctx context.Context) {
	e.background.Go(func() { e.holdFollowers(ctx) })
	for ctx.Err() == nil {
		v, newer := e.intents.Watch()
		e.reconcile(ctx, v)
		select {
		case <-newer:
		case <-ctx.Done():
		}
	}
	e.reconcile(ctx, &intent.View{})
	e.background.Wait()
	e.lease.close()
}

// reconcile makes the links and the pushers match v.
func (e *Engine) reconcile(ctx context.Context, v *intent.View) {
	relinked := e.relink(v)
	for name := range e.reconciled {
		if v.Pushes[name] == nil {
			e.reconcileTopic(ctx, name, nil)
		}
	}
	for name, p := range v.Pushes {
		if e.reconciled[name] != p || relinked {
			e.reconcileTopic(ctx, name, p)
		}
	}
	e.reconciled = v.Pushes
}

// relink reports whether any link has changed.
func (e *Engine) relink(v *intent.View) (changed bool) {
	links := map[string]*link{}
	for name, m := range v.Mirrors {
		switch old := e.links[name]; {
		case !m.Pushes():
			continue
		case old != nil && old.mirror == m:
			links[name] = old
			continue
		case old != nil && old.mirror.Settings.Connection == m.Settings.Connection:
			links[name] = &link{mirror: m, client: old.client, busy: old.busy, meter: old.meter}
		default:
			links[name] = &link{mirror: m, client: e.OpenTarget(m), busy: semaphore.NewWeighted(maxBusy), meter: e.meters.Of(name)}
		}
		changed = true
	}
	for name, old := range e.links {
		if links[name] == nil || links[name].client != old.client {
			e.background.Go(old.client.Close)
		}
	}
	e.links = links
	return changed
}

// reconcileTopic is given nil for a topic that is gone.
func (e *Engine) reconcileTopic(ctx context.Context, name string, push *intent.Push) {
	var want *assignment
	if push != nil && !push.Stopped() && e.links[push.Entry.Mirror] != nil {
		settings := e.host.TopicSettings(push.Topic)
		want = &assignment{push: push, link: e.links[push.Entry.Mirror], values: settings, settings: intent.ParseTopicSettings(settings)}
	}
	old := map[int32]*pusher{}
	for _, p := range e.pushersOf(name) {
		old[p.index] = p
		if want == nil || !p.serves(push) {
			p.cancel()
		}
	}
	if want == nil {
		return
	}
	for i, meta := range push.Partitions {
		index := int32(i)
		if p := old[index]; p != nil && p.serves(push) {
			p.assign(want)
		} else if meta.Leader == e.host.ID() {
			e.start(ctx, want, index, p)
		}
	}
}

// start starts a pusher, unless the partition's log is offline or a newer image is on its way. Predecessor may be nil.
func (e *Engine) start(ctx context.Context, want *assignment, index int32, predecessor *pusher) {
	lead, err := e.host.Lead(want.push.Name, index)
	if err != nil || lead.ID().LocalID != want.push.LocalID {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	p := newPusher(e, want, lead, cancel)
	e.add(p)
	e.background.Go(func() {
		defer close(p.done)
		defer e.remove(p)
		defer cancel()
		if predecessor != nil {
			<-predecessor.done
		}
		p.run(ctx)
	})
}

func (e *Engine) add(p *pusher) {
	e.running.Add(1)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.pushers[p.topic] == nil {
		e.pushers[p.topic] = map[int32]*pusher{}
	}
	e.pushers[p.topic][p.index] = p
}

func (e *Engine) remove(p *pusher) {
	e.running.Add(-1)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.pushers[p.topic][p.index] == p {
		delete(e.pushers[p.topic], p.index)
	}
	if len(e.pushers[p.topic]) == 0 {
		delete(e.pushers, p.topic)
	}
}

func (e *Engine) pushersOf(topic string) []*pusher {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Values(e.pushers[topic]))
}

// pusherOf returns nil if there is none.
func (e *Engine) pusherOf(topic string, index int32) *pusher {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.pushers[topic][index]
}

// watchInterval is the time between two looks at the target's end for an idle partition.
func (e *Engine) watchInterval() time.Duration {
	const partitionsPerSecond = 5000
	return time.Second * time.Duration(1+e.running.Load()/partitionsPerSecond)
}
