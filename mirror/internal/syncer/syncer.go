// Package syncer copies what is not records: new topics and partitions, topic settings, group offsets and ACLs.
//
// It works in rounds. Each kind reads the source, finds what differs with a pure Diff function, and applies that. Verify uses the
// same Diff functions, and applies nothing.
//
// Invariants:
//
//   - One broker runs a mirror's periodic rounds: the coordinator of the mirror's name.
//   - Each kind fails alone.
//   - Nothing is applied to a topic that has been paused or removed, even if that happened during the round.
package syncer

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// kindTimeout bounds one kind of sync in one periodic round.
const kindTimeout = 5 * time.Minute

// A Syncer runs the periodic rounds of the mirrors that this broker syncs, and makes other rounds on demand.
type Syncer struct {
	host    *broker.Host
	intents *intent.Store
	cluster *cluster.Client
	sources *remote.Sources

	mu    sync.Mutex
	loops map[string]*loop // By mirror. The map is replaced, and never changed.
}

// New returns a syncer that runs no periodic round until Run.
func New(host *broker.Host, intents *intent.Store, cluster *cluster.Client, sources *remote.Sources) *Syncer {
	return &Syncer{host: host, intents: intents, cluster: cluster, sources: sources}
}

// Run keeps a loop running for each mirror that this broker syncs, until ctx ends.
func (s *Syncer) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	for ctx.Err() == nil {
		v, newer := s.intents.Watch()
		old := s.currentLoops()
		loops := map[string]*loop{}
		for name, m := range v.Mirrors {
			if v.SyncBroker(name) != s.host.ID() {
				continue
			}
			l := old[name]
			if l == nil || l.connection != m.Settings.Connection {
				loopCtx, cancel := context.WithCancel(ctx)
				l = newLoop(s, m, cancel)
				wg.Go(func() { l.run(loopCtx) })
			}
			loops[name] = l
		}
		s.setLoops(loops)
		for name, l := range old {
			if loops[name] != l {
				l.cancel()
			}
		}
		select {
		case <-newer:
		case <-ctx.Done():
		}
	}
}

func (s *Syncer) currentLoops() map[string]*loop {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.loops
}

func (s *Syncer) setLoops(loops map[string]*loop) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loops = loops
}

// Health is how a mirror's periodic rounds have gone.
type Health struct {
	Syncs        []mirrormsg.Sync // For each kind that has run.
	MovedOffsets []mirrormsg.MovedOffset
}

// Health returns that of each mirror that this broker syncs.
func (s *Syncer) Health() map[string]Health {
	health := map[string]Health{}
	for name, l := range s.currentLoops() {
		health[name] = l.health()
	}
	return health
}

// A loop runs one mirror's periodic rounds, until the mirror's connection settings change or another broker takes over.
type loop struct {
	syncer     *Syncer
	mirror     string
	connection intent.Connection
	cancel     context.CancelFunc
	// logged has the skipped topic settings that the log has named. Only run uses it.
	logged map[string]bool
	// failedRounds counts those in a row in which a kind failed. Unreachable says that the last could not list the source. Only run uses them.
	failedRounds int
	unreachable  bool

	mu    sync.Mutex
	syncs []mirrormsg.Sync        // In the order of kinds. Kind is empty until that kind has run.
	moved []mirrormsg.MovedOffset // As of the last round that could list the source.
}

func newLoop(s *Syncer, m *intent.Mirror, cancel context.CancelFunc) *loop {
	return &loop{
		syncer:     s,
		mirror:     m.Name,
		connection: m.Settings.Connection,
		cancel:     cancel,
		logged:     map[string]bool{},
		syncs:      make([]mirrormsg.Sync, len(kinds())),
	}
}

// run does a round every refresh interval, and one soon after the mirror's settings or topics have changed.
func (l *loop) run(ctx context.Context) {
	client := l.syncer.sources.Open(l.mirror, l.connection.Source)
	defer client.Close()
	var (
		ended          time.Time // When the last round did.
		syncedRevision string    // The mirror's revision when the last round began.
		revisedAt      time.Time // When the first round for that revision began.
		groupsWaiting  bool      // Some group's offset lay beyond the copy in the last round.
	)
	for ctx.Err() == nil {
		v, newer := l.syncer.intents.Watch()
		m := v.Mirrors[l.mirror]
		if m == nil { // The loop is about to be cancelled.
			retry.Wait(ctx, time.Second, newer)
			continue
		}
		revision := v.Revision(m)
		interval := m.Settings.RefreshInterval
		if revision != syncedRevision {
			interval = min(interval, 100*time.Millisecond)
		} else if groupsWaiting { // Groups follow a new copy closely at first, with pauses that double.
			interval = min(interval, max(time.Second, ended.Sub(revisedAt)))
		}
		if failures := l.failedRounds; failures > 0 { // What failed may have been only a connection that the source had closed.
			interval = min(interval, retryPause(failures, l.unreachable))
		}
		if pause := interval - time.Since(ended); pause > 0 {
			retry.Wait(ctx, pause, newer)
			continue
		}
		if revision != syncedRevision {
			revisedAt = time.Now()
		}
		groupsWaiting = l.runRound(ctx, client)
		ended = time.Now()
		syncedRevision = revision
	}
}

// retryPause doubles with each failed round, except that a source which cannot be reached, and so costs nothing, is tried every second.
func retryPause(failedRounds int, unreachable bool) time.Duration {
	if unreachable {
		return retry.Backoff(failedRounds)
	}
	return 100 * time.Millisecond << min(failedRounds, 12)
}

// runRound reports whether a group is waiting for the copy to reach its offset.
func (l *loop) runRound(ctx context.Context, client *remote.Client) (groupsWaiting bool) {
	log := l.syncer.host.Logger()
	r, listErr := l.syncer.newPeriodicRound(ctx, l.mirror, client)
	l.unreachable = listErr != nil
	failedBefore := l.failedRounds
	l.failedRounds = 0
	if listErr == nil && len(r.Topics) == 0 && !r.discovers && l.hasPausedTopics() { // Nothing is synced, so the ages must grow.
		l.clearCauses()
		return false
	}
	for i, kind := range kinds() {
		err := listErr
		advice := "retrying; if it lasts, " + kind.advice
		if listErr != nil {
			_, advice = remote.Diagnose(remote.Blame(listErr))
		} else {
			bounded, cancel := context.WithTimeout(ctx, kindTimeout)
			err = kind.sync(r, bounded)
			cancel()
		}
		if ctx.Err() != nil {
			return false
		}
		if err != nil {
			l.failedRounds = failedBefore + 1
		}
		if firstFailure := l.noteOutcome(i, kind.name, err, advice); firstFailure {
			log.Warn("sync fails, and is retried", "mirror", l.mirror, "kind", kind.name, "error", err)
		}
	}
	if listErr != nil {
		return false
	}
	l.mu.Lock()
	l.moved = r.moved
	l.mu.Unlock()
	for name := range r.skipped {
		if !l.logged[name] {
			l.logged[name] = true
			log.Warn("a topic setting of the source, or its value, is unknown here and is not copied", "mirror", l.mirror, "setting", name)
		}
	}
	return r.groupsWaiting
}

func (l *loop) hasPausedTopics() bool {
	return slices.ContainsFunc(l.syncer.intents.View().TopicsOf(l.mirror), func(t *intent.Topic) bool {
		return t.Entry.Goal == lifecycle.Pause
	})
}

func (l *loop) clearCauses() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.syncs {
		l.syncs[i].Causes = nil
	}
}

// noteOutcome records how the i-th kind of sync ended, and reports whether that began a run of failures.
func (l *loop) noteOutcome(i int, kind string, err error, advice string) (firstFailure bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	health := &l.syncs[i]
	health.Kind = kind
	if err == nil {
		health.LastSuccessMillis = time.Now().UnixMilli()
		health.Causes = nil
		return false
	}
	var old lifecycle.Cause
	if len(health.Causes) > 0 {
		old = lifecycle.Cause{Kind: health.Causes[0].Kind, SinceMillis: health.Causes[0].SinceMillis}
	}
	health.Errors++
	health.Causes = []mirrormsg.Cause{old.Renew(mirrormsg.CauseSync, err, advice, time.Now()).Wire()}
	return !old.IsSet()
}

func (l *loop) health() Health {
	l.mu.Lock()
	defer l.mu.Unlock()
	syncs := slices.DeleteFunc(slices.Clone(l.syncs), func(s mirrormsg.Sync) bool { return s.Kind == "" })
	return Health{Syncs: syncs, MovedOffsets: l.moved}
}
