package syncer

// This file runs one mirror's periodic rounds.

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/internal/watch"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/marks"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/retry"
)

// kindTimeout bounds one kind of sync in one periodic round.
const kindTimeout = 5 * time.Minute

// A loop runs one mirror's marks, its polls of group offsets and its other rounds, until the mirror's connection settings change or
// another broker takes over.
type loop struct {
	syncer     *Syncer
	mirror     string
	connection intent.Connection
	pushes     bool
	cancel     context.CancelFunc
	client     *remote.Client
	taker      *marks.Taker
	health     *health
	// asked is the mirror as Syncer.Run last saw it. The loop's goroutines wait on this, since a thousand loops that each woke for
	// every change of the metadata would make each change slow.
	asked watch.Value[asked]
	// logged has the skipped topic settings that the log has named. Only runRounds uses it.
	logged map[string]bool
}

// asked changes when a mirror's settings do, or something is asked of it.
type asked struct {
	mirror   *intent.Mirror
	revision intent.Revision
}

// notice wakes the loop if v has news for it.
func (l *loop) notice(v *intent.View, m *intent.Mirror) {
	now := asked{mirror: m, revision: v.Revision(m)}
	if l.asked.Load() != now {
		l.asked.Store(now)
	}
}

// watch returns the current view, and a channel that is closed when a newer one has news for the loop.
func (l *loop) watch() (*intent.View, <-chan struct{}) {
	_, newer := l.asked.Watch()
	return l.syncer.intents.View(), newer
}

func newLoop(s *Syncer, m *intent.Mirror, cancel context.CancelFunc) *loop {
	client := s.sources.Open(m.Name, m.Settings.Connection.Source)
	return &loop{
		syncer:     s,
		mirror:     m.Name,
		connection: m.Settings.Connection,
		pushes:     m.Pushes(),
		cancel:     cancel,
		client:     client,
		taker:      s.plans.NewTaker(m.Name, client),
		health:     newHealth(s.host.Logger().With("mirror", m.Name)),
		logged:     map[string]bool{},
	}
}

func (l *loop) run(ctx context.Context) {
	defer l.client.Close()
	if l.pushes {
		l.runRounds(ctx, l.runPushRound)
		return
	}
	offsets := newOffsetsLoop(l)
	var wg sync.WaitGroup
	wg.Go(func() { l.taker.Run(ctx) })
	wg.Go(func() { offsets.runPolls(ctx) })
	wg.Go(func() { offsets.runCommits(ctx) })
	wg.Go(func() { l.lookForTopics(ctx) })
	l.runRounds(ctx, l.runRound)
	wg.Wait()
}

// A pace spaces one kind of round.
type pace struct {
	ended    time.Time       // When the last round did.
	revision intent.Revision // The mirror's when the last round began.
	// failures counts the rounds in a row in which something failed. Unreachable says that the last could not list the source.
	failures    int
	unreachable bool
}

// untilDue returns how long to wait for the next round: an interval, or less after a failure, or after the mirror's settings or topics
// have changed.
func (p *pace) untilDue(interval time.Duration, revision intent.Revision) time.Duration {
	switch {
	case revision != p.revision:
		interval = min(interval, 100*time.Millisecond)
	case p.failures > 0 && p.unreachable: // To try costs nothing.
		interval = min(interval, retry.Backoff(p.failures))
	case p.failures > 0: // What failed may have been only a connection that the source had closed.
		interval = min(interval, 100*time.Millisecond<<min(p.failures, 12))
	}
	return interval - time.Since(p.ended)
}

func (p *pace) noteRound(revision intent.Revision, failed, unreachable bool) {
	p.ended = time.Now()
	p.revision = revision
	p.unreachable = unreachable
	p.failures++
	if !failed {
		p.failures = 0
	}
}

// runRounds does a round of all but the groups every refresh interval.
func (l *loop) runRounds(ctx context.Context, round func(context.Context) (failed, unreachable bool)) {
	var pace pace
	for ctx.Err() == nil {
		v, newer := l.watch()
		m := v.Mirrors[l.mirror]
		if m == nil { // The loop is about to be cancelled.
			retry.Wait(ctx, time.Second, newer)
			continue
		}
		revision := v.Revision(m)
		if pause := pace.untilDue(m.Settings.RefreshInterval, revision); pause > 0 {
			retry.Wait(ctx, pause, newer)
			continue
		}
		failed, unreachable := round(ctx)
		pace.noteRound(revision, failed, unreachable)
	}
}

func (l *loop) runRound(ctx context.Context) (failed, unreachable bool) {
	r, listErr := l.syncer.newPeriodicRound(ctx, l.mirror, l.client)
	idle := listErr == nil && len(r.Topics) == 0 && !r.discovers && l.hasPausedTopics() // Nothing is synced, so the ages must grow.
	for _, kind := range kinds() {
		if kind.polled {
			continue
		}
		if idle {
			l.health.noteError(kind, nil, "")
			continue
		}
		err := listErr
		if listErr == nil {
			bounded, cancel := context.WithTimeout(ctx, kindTimeout)
			err = kind.sync(r, bounded)
			cancel()
		}
		if ctx.Err() != nil {
			return false, false
		}
		l.health.noteError(kind, err, kind.adviceFor(listErr))
		if err == nil {
			l.health.noteSuccess(kind, time.Now())
		}
		failed = failed || err != nil
	}
	if listErr != nil {
		return true, true
	}
	if r.copies != nil {
		l.taker.SetCopies(r.copies)
	}
	for name := range r.skipped {
		if !l.logged[name] {
			l.logged[name] = true
			const message = "a topic setting of the source, or its value, is unknown here and is not copied"
			l.syncer.host.Logger().Warn(message, "mirror", l.mirror, "setting", name)
		}
	}
	return failed, false
}

func (l *loop) hasPausedTopics() bool {
	return slices.ContainsFunc(l.syncer.intents.View().TopicsOf(l.mirror), func(t *intent.Topic) bool {
		return t.Entry.Goal == lifecycle.Pause
	})
}
