package mirror

import (
	"context"
	"errors"
	"maps"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// maxTombstones bounds a shard's write in one round. The rest wait for the next.
const maxTombstones = 4096

// forgetDeleted drops the intent and the progress of deleted topics at each refresh interval, until ctx ends.
func (e *Extension) forgetDeleted(ctx context.Context) {
	for sleep.For(ctx, e.host.Settings().Millis("mirror.metadata.refresh.interval.ms")) {
		round, cancel := context.WithTimeout(ctx, localTimeout)
		err := e.forgetEntries(round)
		for _, index := range e.store.shards.Led() {
			err = errors.Join(err, e.store.forget(round, index))
		}
		if cancel(); err != nil {
			e.log.Debug("the state of deleted topics is kept until the next round", "error", err)
		}
	}
}

func (e *Extension) forgetEntries(ctx context.Context) error {
	v, _ := e.view()
	var changes []metadata.Change
	for name, stored := range v.Entries(topicSpace) {
		var entry topicEntry
		if v.topics[name] == nil && e.decode(name, stored, &entry) && v.syncer(entry.Mirror) == e.host.ID() &&
			(v.Topics[name] == nil || v.Topics[name].LocalID != entry.Creation) {
			changes = append(changes, metadata.Change{Require: []metadata.Entry{v.entry(topicSpace, name)}, Put: []metadata.Entry{{Space: topicSpace, Key: name}}})
		}
	}
	return errors.Join(e.host.Change(ctx, changes...)...)
}

// forget drops a shard's records of topics that no longer exist. A topic that is added again has the same key,
// so a record goes only if it was there before its topic was found missing, and has not been written since.
func (s *store) forget(ctx context.Context, index int32) error {
	missing := func(key mirrormsg.StateKey) bool { return s.host.Image().TopicByID(key.TopicID) == nil }
	orphans := shard{}
	err := s.shards.Read(ctx, index, func(sh shard) error {
		for key, records := range sh {
			if missing(key) {
				orphans[key] = maps.Clone(records)
			}
		}
		return nil
	})
	if err != nil || len(orphans) == 0 {
		return err
	}
	if err := s.host.CatchUp(ctx); err != nil {
		return err
	}
	return s.shards.Write(ctx, index, func(sh shard) (tombstones []coord.Record, _ error) {
		for key, records := range orphans {
			for partition, was := range records {
				if len(tombstones) < maxTombstones && missing(key) && !newer(sh[key][partition], was) {
					tombstones = append(tombstones, coord.Record{Key: encode(recordKey{key.SourceClusterID, key.TopicID, partition})})
				}
			}
		}
		return tombstones, nil
	})
}
