package mirror

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/kmirror/kmirror/broker/fetch"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// secondLookAfter is how long the source must go on denying a topic, or being another cluster, to be believed.
	secondLookAfter = 2 * time.Second
	// lookPause spaces requests for the source's metadata.
	lookPause = 10 * time.Millisecond
)

// A feed is one mirror's presence on one broker. It follows the source's metadata, keeps each part that is
// MIRRORING on a link to its source leader, and finds out when a topic is gone.
type feed struct {
	engine     *engine
	mirror     string
	connection connection
	client     *source.Client
	secured    bool // By TLS or SASL.
	meter      *meter
	lane       lane // Guarded by engine.mu.

	followsForks atomic.Bool
	refresh      atomic.Int64 // A time.Duration.

	cancel context.CancelFunc
	done   chan struct{}
	wake   chan struct{}

	// Only run uses these.
	links        map[linkKey]*link
	spares       map[string]*semaphore.Weighted // By address.
	missingSince map[string]time.Time
	foreignSince time.Time

	mu       sync.Mutex
	parts    map[string]map[int32]*part
	suspects map[string]bool // Topics whose metadata is to be read again.
}

func newFeed(e *engine, m *mirror) (*feed, error) {
	client, err := e.sourceOf(m)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	f := &feed{
		engine: e, mirror: m.name, connection: m.connection, client: client, cancel: cancel, done: make(chan struct{}), wake: make(chan struct{}, 1),
		secured: !strings.EqualFold(cmp.Or(m.settings.String("security.protocol"), "PLAINTEXT"), "PLAINTEXT"),
		meter:   e.meters.of(m.name), links: map[linkKey]*link{}, spares: map[string]*semaphore.Weighted{},
		missingSince: map[string]time.Time{}, parts: map[string]map[int32]*part{}, suspects: map[string]bool{},
	}
	f.configure(m)
	go f.run(ctx)
	return f, nil
}

// configure takes in the settings that need no new connection, and reports whether the feed still has a part.
func (f *feed) configure(m *mirror) bool {
	f.followsForks.Store(m.settings.String("mirror.divergence.policy") == "follow")
	if refresh := int64(m.settings.Millis("mirror.metadata.refresh.interval.ms")); f.refresh.Swap(refresh) != refresh {
		f.poke()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.parts) > 0
}

// close ends a feed that has no parts left.
func (f *feed) close() {
	f.cancel()
	<-f.done
	for _, l := range f.links {
		l.close()
	}
	f.client.Close()
}

func (f *feed) join(p *part) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.parts[p.topic] == nil {
		f.parts[p.topic] = map[int32]*part{}
	}
	f.parts[p.topic][p.index] = p
}

func (f *feed) leave(p *part) {
	f.setFetching(p, false)
	f.mu.Lock()
	defer f.mu.Unlock()
	if delete(f.parts[p.topic], p.index); len(f.parts[p.topic]) == 0 {
		delete(f.parts, p.topic)
	}
}

// setFetching has p put with a fetcher soon, or takes it from its fetcher now.
func (f *feed) setFetching(p *part, fetching bool) {
	p.placing.Lock()
	defer p.placing.Unlock()
	p.mu.Lock()
	p.fetching = fetching && !p.retired
	p.mu.Unlock()
	if fetching {
		f.suspect(p.topic)
	} else {
		detach(p)
	}
}

// detach needs p.placing.
func detach(p *part) {
	if l := p.link; l != nil {
		l.fetcher.Remove(fetch.Partition{Topic: p.topic, Index: p.index})
		p.mu.Lock()
		p.standStill()
		p.countLag(0)
		p.link = nil
		p.mu.Unlock()
		l.parts.Add(-1)
	}
}

// suspect has the source's metadata for some topics read again, or for all if none is named.
func (f *feed) suspect(topics ...string) {
	f.mu.Lock()
	if len(topics) == 0 {
		topics = slices.Collect(maps.Keys(f.parts))
	}
	for _, name := range topics {
		f.suspects[name] = true
	}
	f.mu.Unlock()
	f.poke()
}

func (f *feed) poke() {
	select {
	case f.wake <- struct{}{}:
	default:
	}
}

// takeSuspects returns the parts of the suspect topics that are meant to follow the source.
func (f *feed) takeSuspects() map[string][]*part {
	f.mu.Lock()
	defer f.mu.Unlock()
	suspects := map[string][]*part{}
	for name := range f.suspects {
		for _, p := range f.parts[name] {
			if p.follows() {
				suspects[name] = append(suspects[name], p)
			}
		}
	}
	clear(f.suspects)
	return suspects
}

func (p *part) follows() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.want.Goal == follow
}

func (f *feed) run(ctx context.Context) {
	defer close(f.done)
	var unsettled []string
	failures, refreshed := 0, time.Now()
	for {
		pause := time.Duration(f.refresh.Load()) - time.Since(refreshed)
		if len(unsettled) > 0 {
			pause = min(pause, backoff(failures))
		}
		if !wait(ctx, pause, f.wake) {
			return
		}
		if time.Since(refreshed) >= time.Duration(f.refresh.Load()) {
			refreshed = time.Now()
			f.suspect()
		} else if len(unsettled) > 0 {
			f.suspect(unsettled...)
		}
		select {
		case <-f.wake: // What has come so far is in this look.
		default:
		}
		began := time.Now()
		if unsettled, failures = f.look(ctx, f.takeSuspects()), failures+1; len(unsettled) == 0 {
			failures = 0
		}
		f.closeIdleLinks()
		sleep.For(ctx, max(lookPause, min(time.Since(began), 100*time.Millisecond)))
	}
}

// look reads the metadata of some topics and acts on it. It returns those that need another look.
func (f *feed) look(ctx context.Context, suspects map[string][]*part) (unsettled []string) {
	if len(suspects) == 0 {
		return nil
	}
	names := slices.Collect(maps.Keys(suspects))
	listing, err := f.client.List(ctx, names)
	f.countRefusal(err)
	gone := f.judge(ctx, listing, err, suspects)
	for name, parts := range suspects {
		t, settled := listing.Topics[name], true
		if err != nil {
			t.Err = err
		}
		for _, p := range parts {
			settled = f.place(p, t, gone[name]) && settled
		}
		if _, missing := f.missingSince[name]; !settled || gone[name].Kind == "" && (missing || !f.foreignSince.IsZero()) {
			unsettled = append(unsettled, name)
		}
	}
	return unsettled
}

func (f *feed) countRefusal(err error) {
	if isAuthentication(err) {
		f.engine.metrics.authentications.WithLabelValues(f.mirror, "failure").Inc()
	}
}

// judge returns the topics that a second look confirms to be gone, and why.
func (f *feed) judge(ctx context.Context, listing source.Listing, err error, suspects map[string][]*part) map[string]cause {
	gone, now := map[string]cause{}, time.Now()
	switch {
	case !errors.Is(err, source.ErrOtherCluster):
		f.foreignSince = time.Time{}
	case f.foreignSince.IsZero():
		f.foreignSince = now
	case now.Sub(f.foreignSince) >= secondLookAfter:
		for name := range suspects {
			gone[name] = failure(mirrormsg.CauseOtherCluster, "%v; the copy is intact: --alter bootstrap.servers, or --remove to fail over", err).because
		}
	}
	if err != nil {
		return gone
	}
	doubted := map[string]protocol.UUID{}
	for name, parts := range suspects {
		t, id := listing.Topics[name], parts[0].sourceID
		since, wasMissing := f.missingSince[name]
		switch {
		case !t.Missing():
			delete(f.missingSince, name)
		case !wasMissing:
			f.missingSince[name] = now
		}
		if t.Err == nil && !t.Is(id) || t.Missing() && wasMissing && now.Sub(since) >= secondLookAfter {
			doubted[name] = id
		}
	}
	if len(doubted) == 0 {
		return gone
	}
	known, err := f.client.AnyBrokerKnows(ctx, listing.Brokers, doubted)
	for name, id := range doubted {
		switch t := listing.Topics[name]; {
		case err != nil || known[name]:
		case t.Missing():
			gone[name] = failure(mirrormsg.CauseDeleted, "the topic was deleted on the source; the copy is intact: --remove makes it writable").because
		default:
			gone[name] = failure(mirrormsg.CauseRecreated, "the topic was recreated on the source, where its id is now %s and not %s; "+
				"the copy is intact: to mirror the new topic, --remove this one, delete it and --add it", t.ID, id).because
		}
	}
	return gone
}

// place acts on what the source says of p's topic. It reports false if p is left without a link that it needs.
func (f *feed) place(p *part, t source.Topic, gone cause) bool {
	defer f.engine.kick(p)
	p.placing.Lock()
	defer p.placing.Unlock()
	leader, err := t.Partition(p.index)
	other := t.Err == nil && !t.Is(p.sourceID)
	if other {
		err = errNotThere
	}
	p.mu.Lock()
	if gone.Kind != "" || t.Is(p.sourceID) {
		p.look = look{taken: true, gone: gone}
	}
	fetching, listed := p.fetching && p.fetches(), p.rules.listed(p.index)
	p.mu.Unlock()
	if !fetching || p.link != nil && (leader == p.leader && listed == p.link.listed || err != nil && !other) { // A fetch that works outweighs metadata that does not.
		return true
	}
	if detach(p); err == nil {
		f.linkTo(leader.Address, listed).add(p, leader)
		return true
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.setTrouble(sourceError{err})
	return false
}

// linkTo returns the least busy of the links to a source broker.
func (f *feed) linkTo(address string, listed bool) *link {
	if f.spares[address] == nil && f.connection.spares > 0 {
		f.spares[address] = semaphore.NewWeighted(int64(f.connection.spares))
	}
	var best *link
	for slot := range f.connection.fetchers {
		key := linkKey{address, listed, slot}
		if f.links[key] == nil {
			f.links[key] = newLink(f, key, f.spares[address])
		}
		if l := f.links[key]; best == nil || l.parts.Load() < best.parts.Load() {
			best = l
		}
		if best.parts.Load() == 0 {
			break
		}
	}
	return best
}

func (f *feed) closeIdleLinks() {
	for key, l := range f.links {
		if l.parts.Load() == 0 {
			l.close()
			delete(f.links, key)
		}
	}
}
