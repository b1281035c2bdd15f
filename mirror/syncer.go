package mirror

// One broker runs a mirror's rounds of sync: the coordinator of the mirror's name.

import (
	"context"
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
			}
			if s != nil && s.connection == m.connection {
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
		err, advice := listErr, "retrying; if it lasts, "+kind.advice
		if err != nil {
			_, advice = diagnose(sourceError{err})
		} else {
			bounded, cancel := context.WithTimeout(ctx, roundTimeout)
			err = kind.run(r, bounded)
			cancel()
		}
		if ctx.Err() != nil {
			return false
		}
		if e.syncers.note(&s.health[i], kind.name, err, advice) {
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

// note records how a round of one kind ended, and reports whether that began a run of failures.
func (s *syncers) note(h *mirrormsg.Sync, kind string, err error, advice string) (began bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h.Kind = kind; err == nil {
		h.LastSuccessMillis, h.Causes = time.Now().UnixMilli(), nil
		return false
	}
	var old cause
	if len(h.Causes) > 0 {
		old = h.Causes[0]
	}
	h.Errors, h.Causes = h.Errors+1, []cause{causeAfter(old, mirrormsg.CauseSync, err, advice)}
	return old.Kind == ""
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
