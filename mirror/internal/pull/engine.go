// Package pull drives the read-only partitions that this broker leads: it takes each through its life cycle, and copies the source's
// batches into it. What to do is decided in package lifecycle; this package gathers the facts, and acts.
//
//	Engine         follows the intent, and has a partition for each read-only partition that we lead
//	scheduler      has workers take the steps that are due. A partition at rest has no goroutine or timer
//	partition      one partition for one leader epoch: its facts, its steps and its fetch handler
//	sourceWatcher  one for each mirror: follows the source's metadata, and tells the partitions
//	brokerFetcher  one fetch session with one source broker, and what is known of that broker's health
//
// Invariants:
//
//   - Nothing is appended to a log that has not been confirmed against the current source leader's.
//   - A record leaves a log only by following the source's log start, by compaction, or into truncated/.
//   - A partition is writable only after its STOPPED record is durable.
//   - A partition exists, reports and fails over whatever the state of its source and of the client for it.
//
// Each lock is taken only by the methods of its own type. Whoever holds one may take only those in a later line:
//
//	partition.placing
//	scheduler.mu, sourceWatcher.mu, Engine.mu (never two of these)
//	partition.mu
//	brokerFetcher.mu, markClock.mu, auditQueue.mu, changeQueue.mu (never two of these)
package pull

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/meter"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/state"
)

// rangeMemoryBytes bounds the offset ranges that wait to be appended, for all of a broker's mirrors together.
const rangeMemoryBytes = 128 << 20

// Config is what an Engine uses.
type Config struct {
	Host     *broker.Host
	Intents  *intent.Store
	States   *state.Store
	Sources  *remote.Sources
	Meters   *meter.Meters
	Counters *meter.Counters
}

// An Engine drives the read-only partitions that this broker leads.
type Engine struct {
	host        *broker.Host
	log         *slog.Logger
	intents     *intent.Store
	states      *state.Store
	sources     *remote.Sources
	meters      *meter.Meters
	counters    *meter.Counters
	scheduler   scheduler
	shared      *sharedCalls
	audits      *auditQueue
	changes     *changeQueue
	rangeMemory *semaphore.Weighted
	revisions   atomic.Int64 // Numbers the records that this broker writes.

	// Only Run uses these.
	reconciled map[string]*intent.Topic  // The topics of the last view.
	watchers   map[string]*sourceWatcher // By mirror. Between two views, each has a partition.
	background sync.WaitGroup            // Of mendCopies, the audits, the changes, and of the watchers that are being closed.

	mu sync.Mutex
	// partitions is by topic and index, with nil where we do not lead. A slice is replaced, and never changed.
	partitions map[string][]*partition
	clocks     map[string]*markClock // By mirror.
}

// New returns an engine that does nothing until Run.
func New(cfg Config) *Engine {
	return &Engine{
		host:        cfg.Host,
		log:         cfg.Host.Logger(),
		intents:     cfg.Intents,
		states:      cfg.States,
		sources:     cfg.Sources,
		meters:      cfg.Meters,
		counters:    cfg.Counters,
		shared:      newSharedCalls(cfg.Host),
		audits:      newAuditQueue(),
		changes:     newChangeQueue(),
		rangeMemory: semaphore.NewWeighted(rangeMemoryBytes),
		watchers:    map[string]*sourceWatcher{},
		partitions:  map[string][]*partition{},
		clocks:      map[string]*markClock{},
	}
}

// Run follows the intent until ctx ends, and then waits for all that it has started.
func (e *Engine) Run(ctx context.Context) {
	e.background.Go(func() { e.mendCopies(ctx) })
	e.background.Go(func() { e.audits.run(ctx) })
	e.background.Go(func() { e.changes.run(ctx, e.host) })
	for ctx.Err() == nil {
		v, newer := e.intents.Watch()
		e.setRates(v)
		e.reconcile(v)
		e.forgetClocks(v)
		select {
		case <-newer:
		case <-ctx.Done():
		}
	}
	e.reconcile(&intent.View{})
	e.background.Wait()
	e.scheduler.wait()
	e.shared.close()
}

func (e *Engine) setRates(v *intent.View) {
	rates := make(map[string]int64, len(v.Mirrors))
	for name, m := range v.Mirrors {
		rates[name] = m.Settings.ThrottledRate
	}
	e.meters.SetRates(v.Broker.ThrottledRate, rates)
}

// reconcile makes the partitions and the watchers match v.
func (e *Engine) reconcile(v *intent.View) {
	var outdated []*sourceWatcher
	for name, w := range e.watchers {
		if m := v.Mirrors[name]; m == nil || m.Settings.Connection != w.connection {
			outdated = append(outdated, w)
			delete(e.watchers, name)
		}
	}
	for name := range e.reconciled {
		if v.Topics[name] == nil {
			e.reconcileTopic(v, name)
		}
	}
	byShard := map[int32][]string{} // Partitions that take their steps together then share the syncs of their records.
	for name, t := range v.Topics {
		if e.reconciled[name] != t || len(outdated) > 0 {
			shard := e.states.ShardOf(t.StateKey())
			byShard[shard] = append(byShard[shard], name)
		}
	}
	for _, names := range byShard {
		for _, name := range names {
			e.reconcileTopic(v, name)
		}
	}
	e.reconciled = v.Topics
	for name, w := range e.watchers {
		w.configure(v, v.Mirrors[name].Settings)
		if w.idle() {
			outdated = append(outdated, w)
			delete(e.watchers, name)
		}
	}
	for _, w := range outdated {
		e.background.Go(w.close)
	}
}

func (e *Engine) reconcileTopic(v *intent.View, name string) {
	t := v.Topics[name]
	var partitions []*partition
	var settings *intent.TopicSettings
	var asked *lifecycle.Intent
	var added *addedTopic
	if t != nil && !t.Stopped() {
		partitions = make([]*partition, len(t.Partitions))
		asked = new(t.Entry.Intent())
		added = &addedTopic{topic: t.Name, key: t.StateKey(), addEpoch: t.Entry.AddEpoch, sourceID: t.Entry.SourceTopicID}
		settings = intent.ParseTopicSettings(e.host.TopicSettings(t.Topic))
	}
	ours := func(i int) bool {
		return i < len(partitions) && t.Partitions[i].ReadOnly && t.Partitions[i].Leader == e.host.ID()
	}
	old := e.partitionsOf(name)
	for i, p := range old {
		switch {
		case p == nil:
		case ours(i) && p.isCurrent(t) && p.watcher == e.watchers[t.Entry.Mirror]:
			partitions[i] = p
		default:
			p.retire() // Before its successor exists, which may want the same fetcher.
		}
	}
	for i, p := range partitions {
		if p == nil && ours(i) {
			p = e.newPartition(v, t, added, int32(i))
			partitions[i] = p
			if p != nil && i < len(old) {
				p.inherit(old[i])
			}
		}
		if p != nil {
			p.onIntent(asked, settings)
		}
	}
	e.setPartitions(name, partitions)
}

// newPartition returns nil if the partition's log is offline, or a newer image is on its way.
func (e *Engine) newPartition(v *intent.View, t *intent.Topic, added *addedTopic, index int32) *partition {
	lead, err := e.host.Lead(t.Name, index)
	if err != nil || lead.ID().LocalID != t.LocalID {
		return nil
	}
	w := e.watchers[t.Entry.Mirror]
	if w == nil {
		w = startWatcher(e, v, v.Mirrors[t.Entry.Mirror])
		e.watchers[t.Entry.Mirror] = w
	}
	p := &partition{
		engine:   e,
		watcher:  w,
		lead:     lead,
		index:    index,
		added:    added,
		intent:   &lifecycle.Intent{},
		progress: progress{sourceEnd: notKnown},
	}
	w.join(p)
	return p
}

// partitionsOf returns a topic's partitions, which the caller must not change.
func (e *Engine) partitionsOf(topic string) []*partition {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.partitions[topic]
}

func (e *Engine) setPartitions(topic string, partitions []*partition) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if slices.ContainsFunc(partitions, func(p *partition) bool { return p != nil }) {
		e.partitions[topic] = partitions
	} else {
		delete(e.partitions, topic)
	}
}
