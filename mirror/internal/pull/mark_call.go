package pull

// This file answers the calls for marks, for all of a mirror's partitions on this broker.

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
)

const (
	// markWait bounds one call's wait beyond a poll of the source. A partition that is further behind than that is not waited for.
	markWait = 2 * time.Second
	// Two looks at the partitions that have not reached a mark are at most maxMarkPause apart, plus pausePerPartition for each.
	maxMarkPause      = 40 * time.Millisecond
	pausePerPartition = 5 * time.Microsecond
)

var errOtherLayout = errors.New("the brokers do not yet agree on the mirror's partitions and their leaders")

// A markClock turns the numbers of one mirror's marks into this broker's time.
type markClock struct {
	mu  sync.Mutex
	run uint64
	// called has when each mark above the floor was first called for. That was after it began, and before it ended.
	called map[int64]time.Time
	times  markTimes

	// led has the partitions that this broker leads in the image of that index, or is nil if it must be made again.
	// Fetchers are those of the last mark.
	index    uint64
	led      []ledPartition
	fetchers []*brokerFetcher
}

// markTimes only grow. Each is zero until it is known.
type markTimes struct {
	// floor is the moment by which what was here is settled, and kept the one by which the stored plan keeps every COMMIT.
	floor, kept time.Time
	// keptByClock is kept as the sync broker's clock has it.
	keptByClock time.Time
}

type ledPartition struct {
	topic  *intent.Topic
	index  int32
	driven *partition // Nil if the engine has not taken it up.
}

// A markRound is one call for a mark, as partitions see it.
type markRound struct {
	call   consistency.Call
	called time.Time
	floor  time.Time
}

func (e *Engine) clockOf(mirror string) *markClock {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.clocks[mirror] == nil {
		e.clocks[mirror] = &markClock{called: map[int64]time.Time{}}
	}
	return e.clocks[mirror]
}

func (e *Engine) forgetClocks(v *intent.View) {
	e.mu.Lock()
	defer e.mu.Unlock()
	maps.DeleteFunc(e.clocks, func(mirror string, _ *markClock) bool { return v.Mirrors[mirror] == nil })
}

func (c *markClock) note(call consistency.Call) markRound {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.run != call.Run {
		c.run = call.Run
		clear(c.called)
	}
	if c.called[call.Mark].IsZero() {
		c.called[call.Mark] = time.Now()
	}
	for mark, at := range c.called {
		if mark <= call.Kept {
			c.times.kept = later(c.times.kept, at)
		}
		if mark <= call.Floor {
			c.times.floor = later(c.times.floor, at)
			delete(c.called, mark)
		}
	}
	if call.KeptMillis > 0 {
		c.times.keptByClock = later(c.times.keptByClock, time.UnixMilli(call.KeptMillis))
	}
	return markRound{call: call, called: c.called[call.Mark], floor: c.times.floor}
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func (c *markClock) now() markTimes {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.times
}

func (c *markClock) recall(v *intent.View) ([]ledPartition, []*brokerFetcher) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.index != v.Image.Index {
		return nil, c.fetchers
	}
	return c.led, c.fetchers
}

func (c *markClock) remember(v *intent.View, led []ledPartition, fetchers []*brokerFetcher) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.index = v.Image.Index
	c.led = led
	c.fetchers = fetchers
}

// Settled returns the moment by which what a mirrored topic's logs held is sure to survive a failover. It reports false if all is.
func (e *Engine) Settled(topic string) (moment time.Time, applies bool) {
	v := e.intents.View()
	t := v.Topics[topic]
	switch {
	case t == nil || !v.TakesMarks():
		return time.Time{}, false
	case t.Removed(): // Later floors are of later plans than its own.
		return time.Time{}, true
	}
	return e.clockOf(t.Entry.Mirror).now().floor, true
}

// Mark serves a call. It waits for a while for the partitions that are about to reach the mark.
func (e *Engine) Mark(ctx context.Context, call consistency.Call) (answer consistency.Answer, _ error) {
	v := e.intents.View()
	m, err := v.Mirror(call.Mirror)
	if err != nil {
		return answer, err
	}
	if v.Layout(call.Mirror) != call.Layout {
		return answer, errOtherLayout
	}
	clock := e.clockOf(call.Mirror)
	round := clock.note(call)
	led, fetchers := clock.recall(v)
	if led == nil {
		led = e.ledPartitions(v, call.Mirror)
	}
	patience := m.Settings.Connection.Limits.MaxWait + markWait
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	pause := 2 * time.Millisecond
	wait := func() bool {
		pause = min(2*pause, maxMarkPause)
		return sleep.For(ctx, pause)
	}
	// Most partitions of a large mirror rest, and reach the mark with their fetchers. Those go first, so that each is looked at once.
	isAboutTo := func(f *brokerFetcher) bool {
		last := f.lastFullRound()
		return last.Before(round.called) && time.Since(last) < patience && f.partitions.Load() > 0
	}
	for slices.ContainsFunc(fetchers, isAboutTo) {
		if !wait() {
			break
		}
	}
	pass := markPass{round: round, patience: patience, answer: &answer, rounds: map[*brokerFetcher]time.Time{}}
	pending := pass.visit(led, nil)
	for len(pending) > 0 && sleep.For(ctx, time.Duration(len(pending))*pausePerPartition) && wait() {
		pending = pass.visit(pending, pending[:0])
	}
	for _, p := range pending {
		pass.leaveBehind(p)
	}
	answer.Reports = make([]consistency.Report, len(pass.reports))
	for i, r := range pass.reports {
		answer.Reports[i] = *r
	}
	if len(answer.Behind) > 0 { // The engine may have replaced some.
		led = nil
	}
	clock.remember(v, led, slices.Collect(maps.Keys(pass.rounds)))
	return answer, nil
}

func (e *Engine) ledPartitions(v *intent.View, mirror string) []ledPartition {
	size := 0
	for _, t := range v.Following(mirror) {
		size += len(e.partitionsOf(t.Name))
	}
	led := make([]ledPartition, 0, size)
	for _, t := range v.Following(mirror) {
		driven := e.partitionsOf(t.Name)
		for i, meta := range t.Partitions {
			if meta.Leader != e.host.ID() {
				continue
			}
			p := ledPartition{topic: t, index: int32(i)}
			if i < len(driven) && driven[i] != nil && driven[i].isCurrent(t) {
				p.driven = driven[i]
			}
			led = append(led, p)
		}
	}
	return led
}

// A markPass gathers the answer to one call.
type markPass struct {
	round    markRound
	patience time.Duration
	answer   *consistency.Answer
	reports  []*consistency.Report        // For the answer, once it is known how many there are.
	rounds   map[*brokerFetcher]time.Time // The last full round of each fetcher that has resting partitions.
}

// visit looks at some partitions once, and appends to pending those that are worth another look.
func (m *markPass) visit(partitions, pending []ledPartition) []ledPartition {
	for f := range m.rounds {
		m.rounds[f] = f.lastFullRound()
	}
	toConfirm := map[string]*sourceWatcher{}
	for _, p := range partitions {
		if p.driven == nil {
			m.leaveBehind(p)
			continue
		}
		if m.hasRested(p.driven) {
			continue
		}
		standing := p.driven.reachMark(m.round, m.patience)
		m.answer.Waiting = m.answer.Waiting || standing.startWaits
		switch {
		case standing.report != nil:
			m.reports = append(m.reports, standing.report)
		case standing.reached:
		case standing.isAboutTo:
			pending = append(pending, p)
		default:
			m.leaveBehind(p)
		}
		if standing.unconfirmed {
			toConfirm[p.topic.Name] = p.driven.watcher
		}
	}
	for topic, w := range toConfirm {
		w.refreshMetadata(topic)
	}
	return pending
}

// hasRested reports whether a partition has had no news since its last mark, in a round of its fetcher that came after the call.
func (m *markPass) hasRested(p *partition) bool {
	rest := p.rest.Load()
	if rest == nil || rest.run != m.round.call.Run {
		return false
	}
	last, known := m.rounds[rest.fetcher]
	if !known { // The round must be read first, since its news ends the rest before it counts.
		m.rounds[rest.fetcher] = rest.fetcher.lastFullRound()
		return m.hasRested(p)
	}
	return last.After(m.round.called)
}

func (m *markPass) leaveBehind(p ledPartition) {
	if m.answer.Behind == nil {
		m.answer.Behind = map[string][]int32{}
		m.answer.Gone = map[string]bool{}
	}
	m.answer.Behind[p.topic.Name] = append(m.answer.Behind[p.topic.Name], p.index)
	if p.driven != nil && p.driven.missMark() {
		m.answer.Gone[p.topic.Name] = true
	}
}
