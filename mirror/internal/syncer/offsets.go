package syncer

// This file keeps group offsets in step while mirroring. One goroutine polls them. Another commits what the floor has passed: a poll,
// and on top of it what is known from the source's __consumer_offsets.

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/marks"
	"github.com/kmirror/kmirror/mirror/internal/remote"
)

const (
	// maxWaitingPolls bounds those that wait for the floor. A further one takes the place of the newest.
	maxWaitingPolls = 4
	// Polls are at least pollCostFactor times as far apart as they take, up to kindTimeout.
	pollCostFactor = 10
	// askHiddenEvery spaces the questions whether the source hides groups.
	askHiddenEvery = 10 * time.Minute
)

// A poll is the source's offsets at one time.
type poll struct {
	at    time.Time
	began marks.Moment
	// needsFloor is the floor from which it can be applied, or 0 if it can be at once.
	needsFloor int64
	addEpochs  map[string]int64 // Of the topics that it has offsets in.
	readings   []reading        // For each kind that is polled.
}

func (p *poll) sameOffsets(other *poll) bool {
	return slices.EqualFunc(p.readings, other.readings, func(a, b reading) bool {
		return slices.Equal(a.theirs, b.theirs) && slices.Equal(a.deleted, b.deleted)
	})
}

func (p *poll) isEmpty() bool {
	return !slices.ContainsFunc(p.readings, func(r reading) bool { return len(r.theirs)+len(r.deleted) > 0 })
}

// An offsetsLoop is the part of a loop that syncs groups.
type offsetsLoop struct {
	loop *loop
	// Each holds a token when there is news for the other goroutine.
	polled, committed chan struct{}

	mu      sync.Mutex
	waiting []*poll // Oldest first.
	// By kind, as of the last poll that was read and the last that was applied.
	readErrs, commitErrs map[string]error
	groupsWaiting        bool // Some group's offset lay beyond the copy.
	commitCost           time.Duration
}

func newOffsetsLoop(l *loop) *offsetsLoop {
	return &offsetsLoop{
		loop:       l,
		polled:     make(chan struct{}, 1),
		committed:  make(chan struct{}, 1),
		readErrs:   map[string]error{},
		commitErrs: map[string]error{},
	}
}

func signal(news chan struct{}) {
	select {
	case news <- struct{}{}:
	default:
	}
}

// runPolls reads the source's offsets every interval.
func (o *offsetsLoop) runPolls(ctx context.Context) {
	var (
		pace          pace
		last          = new(poll)
		costs         [2]time.Duration // Of the last two polls. One that is slow by accident must not put off the next.
		revisedAt     time.Time
		askedHiddenAt time.Time
	)
	for ctx.Err() == nil {
		v, newer := o.loop.watch()
		progress := o.loop.taker.Progress()
		m := v.Mirrors[o.loop.mirror]
		pause := time.Second // The loop is about to be cancelled.
		var revision intent.Revision
		if m != nil {
			revision = v.Revision(m)
			interval := o.interval(m.Settings, min(costs[0], costs[1]), pace.ended.Sub(revisedAt))
			if o.loop.taker.WantsPoll(last.began) && pace.failures == 0 {
				interval = 0
			}
			pause = pace.untilDue(interval, revision)
		}
		if pause > 0 {
			select {
			case <-time.After(pause):
			case <-newer:
			case <-progress.Changed:
			case <-o.committed:
			case <-ctx.Done():
			}
			continue
		}
		began := time.Now()
		if revision != pace.revision {
			revisedAt = began
		}
		p, listErr := o.read(ctx, v, m)
		if ctx.Err() != nil {
			return
		}
		costs = [2]time.Duration{costs[1], time.Since(began)}
		failed := o.noteRead(p, listErr)
		if p != nil {
			o.enqueue(p, v.TakesMarks() && !p.isEmpty() && !p.sameOffsets(last))
			last = p
			if len(v.Following(m.Name)) > 0 && (askedHiddenAt.Before(revisedAt) || time.Since(askedHiddenAt) > askHiddenEvery) {
				o.loop.health.setNote(HiddenGroupsWarning(ctx, m, o.loop.client, len(GroupsOf(p.readings[0].theirs))))
				askedHiddenAt = time.Now()
			}
		} else {
			last.began = o.loop.taker.Now()
		}
		pace.noteRound(revision, failed, listErr != nil)
	}
}

// interval is the time between polls, given what the last cost to read and how long the mirror had been unchanged by then.
func (o *offsetsLoop) interval(s intent.Settings, cost, unchangedFor time.Duration) time.Duration {
	o.mu.Lock()
	defer o.mu.Unlock()
	interval := s.GroupsInterval
	if o.groupsWaiting { // Groups follow a new copy closely at first, with pauses that double.
		interval = min(interval, max(time.Second, unchangedFor))
	}
	return max(interval, min(pollCostFactor*(cost+o.commitCost), kindTimeout))
}

// read polls the source. It returns no poll if the source cannot be listed, or if all the mirror's topics are paused.
func (o *offsetsLoop) read(ctx context.Context, v *intent.View, m *intent.Mirror) (_ *poll, listErr error) {
	l := o.loop
	ctx, cancel := context.WithTimeout(ctx, kindTimeout)
	defer cancel()
	p := &poll{at: time.Now(), began: l.taker.Now(), addEpochs: map[string]int64{}}
	r := l.syncer.roundOver(m, l.client, slices.Clone(v.Following(m.Name)))
	if len(r.Topics) == 0 && l.hasPausedTopics() {
		return nil, nil
	}
	if len(r.Topics) > 0 {
		if _, err := l.client.List(ctx, []string{}); err != nil {
			return nil, err
		}
	}
	named := map[string]bool{}
	for _, k := range kinds() {
		if k.polled {
			read := r.readCommits(ctx, k)
			p.readings = append(p.readings, read)
			for _, c := range slices.Concat(read.theirs, read.deleted) {
				named[c.Topic] = true
			}
		}
	}
	p.needsFloor = max(1, l.taker.Now().Begun)
	// The listing comes last, and leaves out a topic that was deleted or recreated before its offsets were read.
	r.Topics = slices.DeleteFunc(r.Topics, func(t *intent.Topic) bool { return !named[t.Name] })
	if err := r.list(ctx); err != nil {
		return nil, err
	}
	for _, t := range r.Topics {
		p.addEpochs[t.Name] = t.Entry.AddEpoch
	}
	for i := range p.readings {
		p.readings[i] = p.readings[i].only(func(topic string) bool { return p.addEpochs[topic] != 0 })
	}
	return p, nil
}

// noteRead tells how reading a poll ended, and reports whether that or the last commit has failed.
func (o *offsetsLoop) noteRead(p *poll, listErr error) (failed bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if p == nil {
		clear(o.commitErrs)
	}
	for i, k := range slices.DeleteFunc(kinds(), func(k kind) bool { return !k.polled }) {
		o.readErrs[k.name] = listErr
		if p != nil {
			o.readErrs[k.name] = p.readings[i].err
		}
		err := cmp.Or(o.readErrs[k.name], o.commitErrs[k.name])
		o.loop.health.noteError(k, err, k.adviceFor(listErr))
		failed = failed || err != nil
	}
	return failed
}

// enqueue hands a poll over. One that has no news waits only for those before it.
func (o *offsetsLoop) enqueue(p *poll, hasNews bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !hasNews {
		p.needsFloor = 0
		if n := len(o.waiting); n > 0 {
			p.needsFloor = o.waiting[n-1].needsFloor
			if p.sameOffsets(o.waiting[n-1]) {
				o.waiting = o.waiting[:n-1]
			}
		}
	}
	o.waiting = append(o.waiting[:min(len(o.waiting), maxWaitingPolls-1)], p)
	if p.needsFloor > 0 {
		o.loop.taker.WantFloor(p.needsFloor)
	}
	signal(o.polled)
}

// due returns the newest poll that a floor allows, or nil.
func (o *offsetsLoop) due(floor int64) (newest *poll) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, p := range o.waiting {
		if p.needsFloor <= floor {
			newest = p
		}
	}
	return newest
}

// runCommits applies offsets as the floor rises.
func (o *offsetsLoop) runCommits(ctx context.Context) {
	var appliedFloor int64
	for ctx.Err() == nil {
		began := time.Now()
		progress := o.loop.taker.Progress()
		p := o.due(progress.Floor)
		if p != nil || progress.Floor > appliedFloor {
			if settled, ready := o.loop.taker.Settled(p != nil); ready {
				o.commit(ctx, p, settled, progress.FloorAt)
				appliedFloor = progress.Floor
				sleep.For(ctx, min(time.Since(began), time.Second))
			}
		}
		select {
		case <-progress.Changed:
		case <-o.polled:
		case <-ctx.Done():
		}
	}
}

// commit applies a poll, which may be nil, and offsets that were settled by a time.
func (o *offsetsLoop) commit(ctx context.Context, p *poll, settled []consistency.Offset, settledAt time.Time) {
	l := o.loop
	v := l.syncer.intents.View()
	m := v.Mirrors[l.mirror]
	if m == nil || p == nil && len(settled) == 0 {
		return
	}
	bounded, cancel := context.WithTimeout(ctx, kindTimeout)
	defer cancel()
	began := time.Now()
	r := l.syncer.roundOver(m, l.client, v.Following(m.Name))
	follows := func(topic string) bool {
		t := v.Topics[topic]
		return t != nil && t.Entry.Mirror == m.Name && t.Follows()
	}
	if p == nil {
		done := r.writeCommits(bounded, reading{}.overlaid(settled).only(follows), settledAt)
		l.taker.Applied(settled, done.passedOver)
		return
	}
	var outcomes []written
	for _, read := range p.readings {
		read = read.only(func(topic string) bool { return follows(topic) && v.Topics[topic].Entry.AddEpoch == p.addEpochs[topic] })
		asOf := p.at
		if !read.kind.share && len(settled) > 0 {
			read = read.overlaid(settled).only(follows)
			if settledAt.Before(asOf) {
				asOf = settledAt
			}
		}
		done := r.writeCommits(bounded, read, asOf)
		if !read.kind.share {
			l.taker.Applied(settled, done.passedOver)
			if read.err == nil {
				l.taker.PollApplied(p.began, done.passedOver, done.short)
			}
		}
		outcomes = append(outcomes, done)
	}
	if ctx.Err() == nil {
		o.noteCommitted(p, outcomes, time.Since(began))
	}
}

func (o *offsetsLoop) noteCommitted(p *poll, outcomes []written, cost time.Duration) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.waiting = o.waiting[slices.Index(o.waiting, p)+1:]
	o.groupsWaiting = false
	o.commitCost = min(cost, 2*o.commitCost+time.Millisecond) // One that is slow by accident counts for little.
	health := o.loop.health
	var moved movedOffsets
	var belowStart []string
	for i, done := range outcomes {
		k := p.readings[i].kind
		o.groupsWaiting = o.groupsWaiting || len(done.short) > 0 || p.readings[i].passedOver
		moved = append(moved, done.moved...)
		belowStart = append(belowStart, done.belowStart...)
		o.commitErrs[k.name] = done.err
		if o.readErrs[k.name] == nil {
			health.noteError(k, done.err, k.adviceFor(nil))
		}
		if done.err == nil && p.readings[i].err == nil {
			health.noteSuccess(k, p.at)
		}
	}
	health.setGroups(moved[:min(len(moved), maxMoved)], belowStart)
	signal(o.committed)
}

// overlaid returns r with offsets from __consumer_offsets in the place of its own.
func (r reading) overlaid(settled []consistency.Offset) reading {
	replaced := map[consistency.OffsetKey]bool{}
	for _, o := range settled {
		replaced[o.Key] = true
	}
	isReplaced := func(c remote.Commit) bool {
		return replaced[consistency.OffsetKey{Group: c.Group, Partition: partitionOf(c)}]
	}
	r.theirs = slices.DeleteFunc(slices.Clone(r.theirs), isReplaced)
	r.deleted = slices.DeleteFunc(slices.Clone(r.deleted), isReplaced)
	for _, o := range settled {
		p := o.Key.Partition
		commit := remote.Commit{Group: o.Key.Group, Topic: p.Topic, Partition: p.Index, Offset: o.Offset, Metadata: o.Metadata}
		r.theirs = append(r.theirs, commit)
	}
	slices.SortFunc(r.theirs, compareCommits)
	return r
}
