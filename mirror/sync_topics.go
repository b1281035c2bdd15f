package mirror

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func (r *round) syncTopics(ctx context.Context) error {
	return errors.Join(r.addPartitions(ctx), r.discover(ctx))
}

func (r *round) addPartitions(ctx context.Context) error {
	return r.alter(ctx, func(t *topic) (*metadata.AlterTopic, error) {
		if n := len(r.listing.Topics[t.Name].Partitions); n > len(t.Partitions) {
			return &metadata.AlterTopic{Partitions: n}, nil
		}
		return nil, nil
	})
}

// discover adds the source's new topics that the mirror's filters select.
func (r *round) discover(ctx context.Context) error {
	if !r.discovers {
		return nil
	}
	v, _ := r.view()
	include, exclude := patternsOf(r.m.settings, "mirror.topics.include"), patternsOf(r.m.settings, "mirror.topics.exclude")
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(r.listing.Topics)), func(name string) bool {
		t := r.listing.Topics[name]
		return v.Topics[name] != nil || t.Err != nil || t.Internal || slices.Contains(coordinatorTopics(), name) || !include.Match(name) || exclude.Match(name)
	})
	if len(names) == 0 {
		return nil
	}
	a := adder{Extension: r.Extension, m: r.m, client: r.client, req: new(mirrormsg.AddTopicsToMirrorRequest), discovering: true}
	out, err := a.add(ctx, v, r.listing, names)
	if err != nil {
		return err
	}
	r.log.Info("discovered topics on the source", "mirror", r.m.name, "count", len(names), "topics", some(names))
	return summary(names, func(i int) error { return out.Topics[i].Err() })
}

func (r *round) syncSettings(ctx context.Context) error {
	theirs, err := r.client.Settings(ctx, namesOf(r.topics))
	if err != nil {
		return err
	}
	fence := r.m.fence()
	return r.alter(ctx, func(t *topic) (*metadata.AlterTopic, error) {
		if err := theirs[t.Name].Err; err != nil {
			return nil, err
		}
		alter := &metadata.AlterTopic{Edit: r.settingsEdit(r.m, t.Configs, theirs[t.Name].Settings, r.skipped)}
		if !slices.Equal(t.Fence.Alterable, fence.Alterable) {
			alter.Fence = fence
		} else if len(alter.Set)+len(alter.Delete) == 0 {
			return nil, nil
		}
		return alter, nil
	})
}

// keepsRecords reports whether a setting decides which records a topic holds. Such a one takes the source's
// value even where that is only a default, so that our defaults never delete what the source keeps.
func keepsRecords(setting string) bool {
	return slices.Contains([]string{
		"retention.ms", "retention.bytes", "cleanup.policy", "delete.retention.ms",
		"min.compaction.lag.ms", "max.compaction.lag.ms", "min.cleanable.dirty.ratio", "max.message.bytes",
	}, setting)
}

// settingsEdit turns a topic's own settings into the source's, and adds to skipped those that we cannot take.
func (e *Extension) settingsEdit(m *mirror, ours map[string]string, theirs map[string]source.Setting, skipped map[string]bool) metadata.Edit {
	edit, fence := metadata.Edit{Set: map[string]string{}}, m.fence()
	synced := func(name string) bool { return !strings.HasPrefix(name, "mirror.") && !fence.Allows(name) }
	wanted := func(name string) bool { s, ok := theirs[name]; return ok && (s.Override || keepsRecords(name)) }
	for name, s := range theirs {
		if have, set := ours[name]; !synced(name) || !wanted(name) || set && have == s.Value {
			continue
		}
		if e.host.TopicSchema().Check(name, s.Value) != nil {
			skipped[name] = true
		} else {
			edit.Set[name] = s.Value
		}
	}
	for name := range ours {
		if synced(name) && !wanted(name) {
			edit.Delete = append(edit.Delete, name)
		}
	}
	return edit
}
