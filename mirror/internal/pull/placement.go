package pull

// This file puts a partition with the fetcher for its source leader, and takes it away again.

import (
	"time"

	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
)

// startFetching has the watcher put p with a fetcher, once it has read who leads on the source.
func (p *partition) startFetching() {
	p.placing.Lock()
	defer p.placing.Unlock()
	p.mu.Lock()
	p.wantsFetcher = !p.retired
	p.mu.Unlock()
	p.watcher.refreshMetadata(p.added.topic)
}

// stopFetching takes p from its fetcher. When it returns, nothing more is appended.
func (p *partition) stopFetching() {
	p.placing.Lock()
	defer p.placing.Unlock()
	p.mu.Lock()
	p.wantsFetcher = false
	p.mu.Unlock()
	p.leaveFetcher()
}

// onSourceMetadata takes in what the source says of p's topic, and why the topic is gone if that is confirmed. It reports false if p
// is left without a fetcher that it needs. Confirms reports whether the answer is proof of who leads. Only the watcher's goroutine
// calls it.
func (p *partition) onSourceMetadata(t remote.Topic, asked time.Time, gone lifecycle.Cause, confirms func(leader int32) bool) bool {
	defer p.engine.scheduler.wake(p)
	p.placing.Lock()
	defer p.placing.Unlock()
	leader, err := t.Partition(p.index)
	otherTopic := t.Err == nil && !t.Is(p.added.sourceID)
	if otherTopic {
		err = remote.ErrNotListed
	}
	p.mu.Lock()
	if gone.IsSet() || t.Is(p.added.sourceID) {
		p.sourceKnown = true
		p.gone.set(gone)
	}
	needsFetcher := p.wantsFetcher && p.factsLocked().ShouldFetch()
	throttled := p.throttledLocked()
	outdated := p.fetch.flowing && leader.Epoch < p.fetch.leader.Epoch // From a broker that has not heard of the election.
	if err == nil && !outdated && confirms(leader.Leader) {
		p.progress.confirmed = time.Now()
		p.marks.confirmed = asked
		p.marks.confirmedLeader = leaderOf(leader)
	}
	if leader.Leader != p.fetch.leader.Leader && !outdated {
		p.fetch.preferred = nil
	}
	if err == nil && p.fetch.preferred != nil {
		leader = p.watcher.client.Preferred(leader, *p.fetch.preferred)
	}
	p.mu.Unlock()
	if !needsFetcher {
		return true
	}
	if current := p.fetch.fetcher; current != nil {
		unchanged := leader == p.fetch.leader && throttled == current.key.throttled
		if unchanged || outdated && err == nil || err != nil && !otherTopic { // A fetch that works outweighs metadata that does not.
			return true
		}
	}
	p.leaveFetcher()
	if err == nil {
		p.joinFetcher(p.watcher.fetcherFor(leader.Address, throttled), leader)
		return true
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.retriable.set(causeAfter(p.retriable.get(), remote.Blame(err)))
	return false
}

// throttledLocked reports whether p comes under the broker's throttle.
func (p *partition) throttledLocked() bool { return p.settings.Throttled(p.index, p.engine.host.ID()) }

// joinFetcher needs placing, and p must be with no fetcher.
func (p *partition) joinFetcher(fetcher *brokerFetcher, leader remote.Partition) {
	p.mu.Lock()
	justCompared := p.fetch.comparedWith != nil && *p.fetch.comparedWith == leader
	p.fetch.fetcher = fetcher
	p.fetch.leader = leader
	p.progress.confirmed = time.Now()
	p.fetch.outagesSeen = fetcher.outages.Load()
	p.fetch.mustRefetchLast = p.fetch.last.Present && !justCompared
	p.fetch.comparedWith = nil
	p.progress.sourceEpoch = max(p.progress.sourceEpoch, leader.Epoch)
	p.retriable.set(lifecycle.Cause{})
	position := p.positionLocked()
	backlog := p.marks.sourceEnd - position.Offset
	p.mu.Unlock()
	fetcher.add(p, position)
	if justCompared && backlog > 0 {
		fetcher.fetcher.Expect(backlog)
	}
}

// leaveFetcher needs placing.
func (p *partition) leaveFetcher() {
	fetcher := p.fetch.fetcher
	if fetcher == nil {
		return
	}
	fetcher.remove(p)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopFlowingLocked()
	p.setLagLocked(0)
	p.fetch.fetcher = nil
}
