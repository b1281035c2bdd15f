package syncer

// This file looks for new topics between two periodic rounds, since a topic is unprotected, and has no cause, until it is found.

import (
	"context"
	"slices"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
)

// The source's topics are listed every lookInterval for each partitionsPerLook partitions that it has.
const (
	lookInterval      = 1500 * time.Millisecond
	partitionsPerLook = 5000
)

// lookForTopics runs until ctx ends. It leaves a source that does not answer to the rounds and the partitions, which report that.
func (l *loop) lookForTopics(ctx context.Context) {
	var seen []string // The selected topics that were not in the mirror at the last look, in order.
	for pause := lookInterval; sleep.For(ctx, pause); {
		v := l.syncer.intents.View()
		m := v.Mirrors[l.mirror]
		if m == nil || len(m.Settings.Topics.Include) == 0 || v.Disarmed(l.mirror) || m.Settings.RefreshInterval <= pause {
			continue
		}
		r, err := l.syncer.newPeriodicRound(ctx, l.mirror, l.client)
		if err != nil {
			continue
		}
		partitions := 0
		for _, t := range r.Listing.Topics {
			partitions += len(t.Partitions)
		}
		pause = lookInterval * time.Duration(1+partitions/partitionsPerLook)
		names := DiffTopics(v, m, r.Listing)
		isNew := func(name string) bool {
			_, found := slices.BinarySearch(seen, name)
			return !found
		}
		if slices.ContainsFunc(names, isNew) {
			l.discoverNow(ctx, r)
		}
		seen = names
	}
}

// discoverNow notes only a failure. The next round says when that has ended.
func (l *loop) discoverNow(ctx context.Context, r *Round) {
	bounded, cancel := context.WithTimeout(ctx, kindTimeout)
	defer cancel()
	if err := r.discover(bounded); err != nil && ctx.Err() == nil {
		topics := kinds()[0]
		l.health.noteError(topics, err, topics.adviceFor(nil))
	}
}
