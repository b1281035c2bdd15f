package pull

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/meter"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// confirmAfter is how long the source must go on denying a topic, or being another cluster, to be believed.
	confirmAfter = 2 * time.Second
	// The pause between two requests for the source's metadata is as long as the first took, within these bounds.
	minMetadataPause = 10 * time.Millisecond
	maxMetadataPause = 100 * time.Millisecond
	// The source's metadata is read every minLookInterval for each partitionsPerLook partitions, and at least every refresh interval.
	minLookInterval   = 1500 * time.Millisecond
	partitionsPerLook = 5000
)

// A sourceWatcher follows the metadata of one mirror's source, for the partitions that this broker leads. It tells them who leads on
// the source and when their topic is gone, and it owns their fetchers. It lasts until the mirror's connection settings change, or
// it has no partition left.
type sourceWatcher struct {
	// These never change.
	engine     *Engine
	mirror     string
	connection intent.Connection
	client     *remote.Client
	meter      *meter.Meter
	clock      *markClock
	newCopies  *semaphore.Weighted // Has maxNewCopies.
	audits     *semaphore.Weighted // As many.
	cancel     context.CancelFunc
	done       chan struct{} // Closed when run has returned.
	woken      chan struct{} // Holds one token while run has something new to look at.

	// queue belongs to the scheduler, and has the steps that need this source.
	queue workQueue

	followForks     atomic.Bool
	takesMarks      atomic.Bool
	rollsBack       atomic.Bool
	refreshInterval atomic.Int64 // A time.Duration.
	size            atomic.Int64 // The number of partitions.

	// Only run uses these.
	fetchers     map[fetcherKey]*brokerFetcher
	spares       map[string]*semaphore.Weighted // By address: the connections that its fetchers may open beyond their own.
	missingSince map[string]time.Time           // By topic: since when every answer has denied it.
	foreignSince time.Time                      // Since when every answer has come from another cluster, or zero.

	mu         sync.Mutex
	partitions map[string]map[int32]*partition // By topic and index. No topic's map is empty.
	toRefresh  map[string]bool                 // The topics whose metadata is to be read again.
}

func startWatcher(e *Engine, v *intent.View, m *intent.Mirror) *sourceWatcher {
	ctx, cancel := context.WithCancel(context.Background())
	w := &sourceWatcher{
		engine:       e,
		mirror:       m.Name,
		connection:   m.Settings.Connection,
		client:       e.sources.Open(m.Name, m.Settings.Connection.Source),
		meter:        e.meters.Of(m.Name),
		clock:        e.clockOf(m.Name),
		newCopies:    semaphore.NewWeighted(maxNewCopies),
		audits:       semaphore.NewWeighted(maxNewCopies),
		cancel:       cancel,
		done:         make(chan struct{}),
		woken:        make(chan struct{}, 1),
		fetchers:     map[fetcherKey]*brokerFetcher{},
		spares:       map[string]*semaphore.Weighted{},
		missingSince: map[string]time.Time{},
		partitions:   map[string]map[int32]*partition{},
		toRefresh:    map[string]bool{},
	}
	w.configure(v, m.Settings)
	go w.run(ctx)
	return w
}

// configure takes in the settings that need no new connection.
func (w *sourceWatcher) configure(v *intent.View, s intent.Settings) {
	w.takesMarks.Store(v.TakesMarks())
	w.rollsBack.Store(v.TakesMarks() && s.RollsBack)
	w.followForks.Store(s.FollowForks)
	if old := w.refreshInterval.Swap(int64(s.RefreshInterval)); old != int64(s.RefreshInterval) {
		w.wake()
	}
}

// lookInterval spaces the reads of all the topics' metadata.
func (w *sourceWatcher) lookInterval() time.Duration {
	bySize := minLookInterval * time.Duration(1+w.size.Load()/partitionsPerLook)
	return min(bySize, time.Duration(w.refreshInterval.Load()))
}

// idle reports whether the watcher has no partition.
func (w *sourceWatcher) idle() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.partitions) == 0
}

// close ends a watcher that is idle.
func (w *sourceWatcher) close() {
	w.cancel()
	<-w.done
	for _, fetcher := range w.fetchers {
		fetcher.close()
	}
	w.client.Close()
}

func (w *sourceWatcher) join(p *partition) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.partitions[p.added.topic] == nil {
		w.partitions[p.added.topic] = map[int32]*partition{}
	}
	w.partitions[p.added.topic][p.index] = p
	w.size.Add(1)
}

func (w *sourceWatcher) leave(p *partition) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.partitions[p.added.topic], p.index)
	w.size.Add(-1)
	if len(w.partitions[p.added.topic]) == 0 {
		delete(w.partitions, p.added.topic)
	}
}

// refreshMetadata has the source's metadata for some topics read again soon.
func (w *sourceWatcher) refreshMetadata(topics ...string) {
	w.mu.Lock()
	for _, name := range topics {
		w.toRefresh[name] = true
	}
	w.mu.Unlock()
	w.wake()
}

// refreshAllMetadata is refreshMetadata for every topic.
func (w *sourceWatcher) refreshAllMetadata() {
	w.mu.Lock()
	for name := range w.partitions {
		w.toRefresh[name] = true
	}
	w.mu.Unlock()
	w.wake()
}

func (w *sourceWatcher) wake() {
	select {
	case w.woken <- struct{}{}:
	default:
	}
}

// takeToRefresh returns, by topic, the partitions whose metadata is to be read again and that are meant to follow the source.
func (w *sourceWatcher) takeToRefresh() map[string][]*partition {
	w.mu.Lock()
	defer w.mu.Unlock()
	topics := map[string][]*partition{}
	for name := range w.toRefresh {
		for _, p := range w.partitions[name] {
			if p.follows() {
				topics[name] = append(topics[name], p)
			}
		}
	}
	clear(w.toRefresh)
	return topics
}

func (w *sourceWatcher) run(ctx context.Context) {
	defer close(w.done)
	var unsettled []string // The topics that the last refresh left in need of another.
	failures := 0          // The refreshes in a row that left any.
	refreshedAll := time.Now()
	untilRefreshAll := func() time.Duration { return w.lookInterval() - time.Since(refreshedAll) }
	for {
		pause := untilRefreshAll()
		if len(unsettled) > 0 {
			pause = min(pause, retry.Backoff(failures))
		}
		if !retry.Wait(ctx, pause, w.woken) {
			return
		}
		if untilRefreshAll() <= 0 {
			refreshedAll = time.Now()
			w.refreshAllMetadata()
			w.client.CloseIdle()
		} else {
			w.refreshMetadata(unsettled...)
		}
		select {
		case <-w.woken: // All that has been asked for so far is in this refresh.
		default:
		}
		began := time.Now()
		unsettled = w.refresh(ctx, w.takeToRefresh())
		failures++
		if len(unsettled) == 0 {
			failures = 0
		}
		w.closeIdleFetchers()
		sleep.For(ctx, max(minMetadataPause, min(time.Since(began), maxMetadataPause)))
	}
}

// refresh reads the metadata of some topics, and tells their partitions. It returns the topics that need another refresh soon.
func (w *sourceWatcher) refresh(ctx context.Context, topics map[string][]*partition) (unsettled []string) {
	if len(topics) == 0 {
		return nil
	}
	asked := time.Now()
	listing, err := w.client.List(ctx, slices.Collect(maps.Keys(topics)))
	w.countAuthenticationFailure(err)
	otherCluster := w.confirmOtherCluster(err)
	var goneTopics map[string]lifecycle.Cause
	if err == nil {
		goneTopics = w.confirmGone(ctx, listing, topics)
	}
	for name, partitions := range topics {
		t := listing.Topics[name]
		gone := goneTopics[name]
		if err != nil {
			t.Err = err
			gone = otherCluster
		}
		complete := !t.Is(partitions[0].added.sourceID) || w.growTo(ctx, name, len(t.Partitions))
		confirms := func(leader int32) bool { // A leader that is cut off from its controller goes on naming itself.
			return complete && (len(listing.Brokers) == 1 || listing.From >= 0 && listing.From != leader)
		}
		placed := true
		for _, p := range partitions {
			if !p.onSourceMetadata(t, asked, gone, confirms) {
				placed = false
			}
		}
		_, missing := w.missingSince[name]
		unconfirmed := !gone.IsSet() && (missing || !w.foreignSince.IsZero())
		if !placed || unconfirmed {
			unsettled = append(unsettled, name)
		}
	}
	return unsettled
}

// growTo reports whether a topic has at least the given number of partitions here. If not, it has them added.
func (w *sourceWatcher) growTo(ctx context.Context, name string, partitions int) bool {
	if t := w.engine.host.Image().Topics[name]; t == nil || len(t.Partitions) >= partitions {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	w.engine.intents.Change(ctx, []string{name}, func(v *intent.View, name string) (*metadata.Change, error) { // Sync reports a failure.
		t := v.Topics[name]
		if t == nil || !t.Follows() || t.Entry.Mirror != w.mirror || len(t.Partitions) >= partitions {
			return nil, nil
		}
		alter := &metadata.AlterTopic{Name: name, LocalID: t.LocalID, Owner: intent.Owner(w.mirror), Partitions: partitions}
		return &metadata.Change{Require: []metadata.Entry{v.TopicEntryAsIs(name)}, AlterTopic: alter}, nil
	})
	return false
}

func (w *sourceWatcher) countAuthenticationFailure(err error) {
	if remote.IsAuthentication(err) {
		w.engine.counters.Authentications.WithLabelValues(w.mirror, "failure").Inc()
	}
}

// confirmOtherCluster takes in how a request for metadata ended. It returns a cause once the address has led to another cluster for
// long enough.
func (w *sourceWatcher) confirmOtherCluster(err error) lifecycle.Cause {
	now := time.Now()
	switch {
	case !errors.Is(err, remote.ErrOtherCluster):
		w.foreignSince = time.Time{}
	case w.foreignSince.IsZero():
		w.foreignSince = now
	case now.Sub(w.foreignSince) >= confirmAfter:
		const format = "%v; the copy is intact: --alter bootstrap.servers, or --remove to fail over"
		return lifecycle.NewCause(mirrormsg.CauseOtherCluster, now, format, err)
	}
	return lifecycle.Cause{}
}

// confirmGone returns the topics that have been deleted or recreated, by the word of every source broker that answers, and the cause.
func (w *sourceWatcher) confirmGone(
	ctx context.Context, listing remote.Listing, topics map[string][]*partition,
) map[string]lifecycle.Cause {
	now := time.Now()
	inDoubt := map[string]protocol.UUID{}
	for name, partitions := range topics {
		t := listing.Topics[name]
		id := partitions[0].added.sourceID
		since, wasMissing := w.missingSince[name]
		switch {
		case !t.Missing():
			delete(w.missingSince, name)
		case !wasMissing:
			w.missingSince[name] = now
		}
		recreated := t.Err == nil && !t.Is(id)
		deleted := t.Missing() && wasMissing && now.Sub(since) >= confirmAfter
		if recreated || deleted {
			inDoubt[name] = id
		}
	}
	if len(inDoubt) == 0 {
		return nil
	}
	known, err := w.client.AnyBrokerKnows(ctx, listing.Brokers, inDoubt)
	if err != nil {
		return nil
	}
	gone := map[string]lifecycle.Cause{}
	for name, id := range inDoubt {
		switch t := listing.Topics[name]; {
		case known[name]:
		case t.Missing():
			const message = "the topic was deleted on the source; the copy is intact: --remove makes it writable"
			gone[name] = lifecycle.NewCause(mirrormsg.CauseDeleted, time.Now(), message)
		default:
			const format = "the topic was recreated on the source, where its id is now %s and not %s; " +
				"the copy is intact: to mirror the new topic, --remove this one, delete it and --add it"
			gone[name] = lifecycle.NewCause(mirrormsg.CauseRecreated, time.Now(), format, t.ID, id)
		}
	}
	return gone
}

// fetcherFor returns the least busy of the fetchers for a source broker. Only run's goroutine may call it.
func (w *sourceWatcher) fetcherFor(address string, throttled bool) *brokerFetcher {
	if w.spares[address] == nil && w.connection.Spares > 0 {
		w.spares[address] = semaphore.NewWeighted(int64(w.connection.Spares))
	}
	var best *brokerFetcher
	for number := range w.connection.Fetchers {
		key := fetcherKey{address: address, throttled: throttled, number: number}
		if w.fetchers[key] == nil {
			w.fetchers[key] = newBrokerFetcher(w, key, w.spares[address])
		}
		if fetcher := w.fetchers[key]; best == nil || fetcher.partitions.Load() < best.partitions.Load() {
			best = fetcher
		}
		if best.partitions.Load() == 0 {
			break
		}
	}
	return best
}

func (w *sourceWatcher) closeIdleFetchers() {
	for key, fetcher := range w.fetchers {
		if fetcher.partitions.Load() == 0 {
			fetcher.close()
			delete(w.fetchers, key)
		}
	}
}
