package mirror

// Sync copies what is not records. One broker does it for each mirror: the coordinator of the mirror's name.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// roundTimeout bounds one kind of sync in one round.
const roundTimeout = 5 * time.Minute

// A syncKind is one thing that is kept as on the source. Each fails alone.
type syncKind struct {
	name string
	run  func(*round, context.Context) error
}

func syncKinds() []syncKind {
	return []syncKind{
		{"topics", (*round).syncTopics},
		{"settings", (*round).syncSettings},
		{"groups", (*round).syncGroups},
		{"share groups", (*round).syncShareGroups},
		{"ACLs", (*round).syncACLs},
	}
}

// A round is one pass over a mirror's topics.
type round struct {
	*Extension
	m      *mirror
	client *source.Client
	// listing has been checked to come from the pinned cluster.
	listing source.Listing
	// topics follow the source, which still has them. Paused and stopped ones are left out.
	topics []*topic
	// discovers is set in the periodic rounds, whose listing then has every topic of the source.
	discovers bool
	// skipped gathers the topic settings that cannot be copied.
	skipped map[string]bool
	// moved gathers the offsets that clients have committed here.
	moved []mirrormsg.MovedOffset
	// behind is set if some group's offset lies beyond what has been copied so far.
	behind bool
}

// newRound starts a round over the named topics of a mirror or, with nil, over all of them.
func (e *Extension) newRound(ctx context.Context, mirror string, client *source.Client, only []string) (*round, error) {
	v, _ := e.view()
	m, err := v.mirror(mirror)
	if err != nil {
		return nil, err
	}
	r := &round{Extension: e, m: m, client: client, skipped: map[string]bool{}}
	r.discovers = only == nil && len(patternsOf(m.settings, "mirror.topics.include")) > 0
	r.topics = slices.DeleteFunc(v.topicsOf(mirror), func(t *topic) bool {
		_, named := slices.BinarySearch(only, t.Name)
		return t.Goal != follow || only != nil && !named
	})
	if r.discovers {
		r.listing, err = client.List(ctx, nil)
	} else if len(r.topics) > 0 {
		r.listing, err = client.List(ctx, namesOf(r.topics))
	}
	r.topics = slices.DeleteFunc(r.topics, func(t *topic) bool {
		theirs, listed := r.listing.Topics[t.Name]
		return !listed || !theirs.Is(t.SourceTopicID)
	})
	return r, err
}

// syncOnce does every kind of sync for some topics, which are sorted, on this broker and now.
func (e *Extension) syncOnce(ctx context.Context, mirror string, client *source.Client, topics []string) error {
	r, err := e.newRound(ctx, mirror, client, append([]string{}, topics...))
	for _, kind := range syncKinds() {
		if err != nil {
			break
		} else if err = kind.run(r, ctx); err != nil {
			err = fmt.Errorf("%s: %w", kind.name, err)
		}
	}
	return err
}

// alter makes the change that decide returns for each of the round's topics, unless it has been paused or stopped meanwhile.
func (r *round) alter(ctx context.Context, decide func(*topic) (*metadata.AlterTopic, error)) error {
	runs := map[string]int64{}
	for _, t := range r.topics {
		runs[t.Name] = t.Run
	}
	names := namesOf(r.topics)
	failures := r.change(ctx, names, func(v *view, name string) (*metadata.Change, error) {
		t := v.topics[name]
		if t == nil || t.Goal != follow || t.Run != runs[name] {
			return nil, nil
		}
		alter, err := decide(t)
		if alter == nil {
			return nil, err
		}
		alter.Name, alter.LocalID, alter.Owner = name, t.LocalID, r.m.owner()
		return &metadata.Change{Require: []metadata.Entry{v.entry(topicSpace, name)}, AlterTopic: alter}, err
	})
	return summary(names, func(i int) error { return failures[names[i]] })
}

// summary is one error for those of some topics.
func summary(names []string, errorOf func(i int) error) error {
	var failures []string
	for i, name := range names {
		if err := errorOf(i); err != nil {
			failures = append(failures, fmt.Sprintf("%s: %v", name, err))
		}
	}
	if len(failures) == 0 {
		return nil
	}
	return errors.New(some(failures))
}

// syncer returns the broker that syncs a mirror, or -1.
func (v *view) syncer(mirror string) int32 {
	t := v.Topics[stateTopic]
	if t == nil {
		return metadata.NoLeader
	}
	return t.Partitions[coord.PartitionFor(mirror, len(t.Partitions))].Leader
}

// syncers are the mirrors that this broker syncs.
type syncers struct {
	mu      sync.Mutex
	running map[string]*syncer
}

// A syncer runs one mirror's rounds, until the mirror's connection settings change or another broker takes over.
type syncer struct {
	connection connection
	cancel     context.CancelFunc
	health     []mirrormsg.Sync        // By kind. Guarded by syncers.mu.
	moved      []mirrormsg.MovedOffset // Likewise.
	named      map[string]bool         // The skipped settings that the log has named.
}

func (e *Extension) runSyncs(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	for ctx.Err() == nil {
		v, newer := e.view()
		e.syncers.mu.Lock()
		old := e.syncers.running
		e.syncers.running = map[string]*syncer{}
		for name, m := range v.mirrors {
			s := old[name]
			if v.syncer(name) != e.host.ID() {
				continue
			} else if s != nil && s.connection == m.connection {
				delete(old, name)
			} else {
				ctx, cancel := context.WithCancel(ctx)
				s = &syncer{connection: m.connection, cancel: cancel, health: make([]mirrormsg.Sync, len(syncKinds())), named: map[string]bool{}}
				wg.Go(func() { e.keepSyncing(ctx, s, m) })
			}
			e.syncers.running[name] = s
		}
		e.syncers.mu.Unlock()
		for _, s := range old {
			s.cancel()
		}
		select {
		case <-newer:
		case <-ctx.Done():
		}
	}
}

// keepSyncing runs a round every refresh interval, and one soon after the mirror's settings or topics have changed.
func (e *Extension) keepSyncing(ctx context.Context, s *syncer, m *mirror) {
	client, err := e.sourceOf(m)
	if err != nil {
		e.log.Error("cannot make a client for the source", "mirror", m.name, "error", err)
		return
	}
	defer client.Close()
	var ended, requested time.Time
	var synced string
	var behind bool
	for ctx.Err() == nil {
		v, newer := e.view()
		now := v.mirrors[m.name]
		if now == nil {
			wait(ctx, time.Second, newer)
			continue
		}
		interval, asked := now.settings.Millis("mirror.metadata.refresh.interval.ms"), v.requests(now)
		if asked != synced {
			interval = min(interval, 100*time.Millisecond)
		} else if behind { // Groups follow a new copy closely at first, with pauses that double.
			interval = min(interval, max(time.Second, ended.Sub(requested)))
		}
		if pause := interval - time.Since(ended); pause > 0 {
			wait(ctx, pause, newer)
			continue
		}
		if asked != synced {
			requested = time.Now()
		}
		behind = e.syncRound(ctx, s, m.name, client)
		ended, synced = time.Now(), asked
	}
}

// requests changes whenever an operator asks something of a mirror.
func (v *view) requests(m *mirror) string {
	var last int64
	for _, t := range v.topics {
		if t.Mirror == m.name {
			last = max(last, t.Request)
		}
	}
	return fmt.Sprintf("%d %s", last, m.stored)
}

// syncRound reports whether a group is waiting for the copy to reach its offset.
func (e *Extension) syncRound(ctx context.Context, s *syncer, mirror string, client *source.Client) (behind bool) {
	r, listErr := e.newRound(ctx, mirror, client, nil)
	for i, kind := range syncKinds() {
		err := listErr
		if err == nil {
			bounded, cancel := context.WithTimeout(ctx, roundTimeout)
			err = kind.run(r, bounded)
			cancel()
		}
		if ctx.Err() != nil {
			return false
		}
		e.syncers.mu.Lock()
		h, now := &s.health[i], time.Now().UnixMilli()
		if h.Kind = kind.name; err == nil {
			h.LastSuccessMillis, h.Causes = now, nil
		} else {
			since := append(h.Causes[:len(h.Causes):len(h.Causes)], cause{SinceMillis: now})[0].SinceMillis
			h.Errors, h.Causes = h.Errors+1, []cause{{Kind: mirrormsg.CauseSync, Message: err.Error(), SinceMillis: since}}
		}
		first := err != nil && h.Causes[0].SinceMillis == now
		e.syncers.mu.Unlock()
		if first {
			e.log.Warn("sync fails, and is retried", "mirror", mirror, "kind", kind.name, "error", err)
		}
	}
	if listErr != nil {
		return false
	}
	e.syncers.mu.Lock()
	s.moved = r.moved
	e.syncers.mu.Unlock()
	for name := range r.skipped {
		if !s.named[name] {
			s.named[name] = true
			e.log.Warn("a topic setting of the source, or its value, is unknown here and is not copied", "mirror", mirror, "setting", name)
		}
	}
	return r.behind
}

// describe returns the health of each mirror that this broker syncs.
func (s *syncers) describe() map[string]mirrormsg.DescribedMirror {
	s.mu.Lock()
	defer s.mu.Unlock()
	mirrors := map[string]mirrormsg.DescribedMirror{}
	for name, running := range s.running {
		health := slices.DeleteFunc(slices.Clone(running.health), func(h mirrormsg.Sync) bool { return h.Kind == "" })
		mirrors[name] = mirrormsg.DescribedMirror{Mirror: name, Syncs: health, MovedOffsets: running.moved}
	}
	return mirrors
}
