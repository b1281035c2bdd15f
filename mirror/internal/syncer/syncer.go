// Package syncer copies what is not records: new topics and partitions, topic settings, group offsets and ACLs.
//
// It works in rounds. Each kind reads the source, finds what differs with a pure Diff function, and applies that. Verify uses the
// same Diff functions, and applies nothing.
//
// Invariants:
//
//   - One broker runs a mirror's periodic rounds: the coordinator of the mirror's name.
//   - Each kind fails alone.
//   - A periodic poll of group offsets is applied only once the floor has passed it.
//   - Nothing is applied to a topic that has been paused or removed, even if that happened during the round.
package syncer

import (
	"context"
	"sync"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/marks"
	"github.com/kmirror/kmirror/mirror/internal/push"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A Syncer runs the periodic rounds of the mirrors that this broker syncs, and makes other rounds on demand.
type Syncer struct {
	host    *broker.Host
	intents *intent.Store
	cluster *cluster.Client
	sources *remote.Sources
	plans   *marks.Keeper
	pushes  *push.Engine

	mu    sync.Mutex
	loops map[string]*loop // By mirror. The map is replaced, and never changed.
}

// New returns a syncer that runs no periodic round until Run.
func New(
	host *broker.Host, intents *intent.Store, cluster *cluster.Client, sources *remote.Sources, plans *marks.Keeper, pushes *push.Engine,
) *Syncer {
	return &Syncer{host: host, intents: intents, cluster: cluster, sources: sources, plans: plans, pushes: pushes}
}

// Run keeps a loop running for each mirror that this broker syncs, until ctx ends.
func (s *Syncer) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	for ctx.Err() == nil {
		v, newer := s.intents.Watch()
		old := s.currentLoops()
		loops := make(map[string]*loop, len(old))
		for name, m := range v.Mirrors {
			if v.SyncBroker(name) != s.host.ID() {
				continue
			}
			l := old[name]
			if l == nil || l.connection != m.Settings.Connection || l.pushes != m.Pushes() {
				loopCtx, cancel := context.WithCancel(ctx)
				l = newLoop(s, m, cancel)
				wg.Go(func() { l.run(loopCtx) })
			}
			l.notice(v, m)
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

// Describe returns, by name, what this broker knows of the mirrors that it syncs: how their rounds have gone, and their plans.
func (s *Syncer) Describe(v *intent.View) map[string]mirrormsg.DescribedMirror {
	described := map[string]mirrormsg.DescribedMirror{}
	for name, l := range s.currentLoops() {
		d := l.health.describe(l.kinds(), l.taker.Causes(v))
		d.Mirror = name
		l.taker.Describe(v, &d)
		described[name] = d
	}
	return described
}
