package syncer

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/props"
)

// DiffSettings returns the alteration that gives t the source's settings, or nil if it has them. It also names the settings that it
// skips, because schema does not know them or their values.
func DiffSettings(
	m *intent.Mirror, schema *props.Schema, t *intent.Topic, theirs map[string]remote.Setting,
) (alter *metadata.AlterTopic, skipped []string) {
	edit, skipped := m.DiffTopicSettings(schema, t.Configs, theirs)
	if readOnly := m.ReadOnly(); !slices.Equal(t.ReadOnly.Alterable, readOnly.Alterable) { // mirror.topic.properties.exclude has changed.
		return &metadata.AlterTopic{Edit: edit, ReadOnly: readOnly}, skipped
	}
	if len(edit.Set)+len(edit.Delete) > 0 {
		return &metadata.AlterTopic{Edit: edit}, skipped
	}
	return nil, skipped
}

// DiffInForce tells each of a topic's settings whose value in force here is not the source's, whether it is copied or not.
func DiffInForce(schema *props.Schema, ours props.Values, theirs map[string]remote.Setting) (differences []string) {
	for name, setting := range theirs {
		_, known := schema.Lookup(name)
		switch {
		case strings.HasPrefix(name, "mirror.") || strings.HasSuffix(name, ".throttled.replicas"): // These are about one cluster's brokers.
		case !known && setting.Override:
			differences = append(differences, fmt.Sprintf("%s is %q on the source and unknown here", name, setting.Value))
		case known && !strings.EqualFold(ours.String(name), setting.Value):
			differences = append(differences, fmt.Sprintf("%s is %q on the source and %q here", name, setting.Value, ours.String(name)))
		}
	}
	return differences
}

func (r *Round) syncSettings(ctx context.Context) error {
	theirs, err := r.Mirror.SourceSettings(ctx, r.client, intent.Names(r.Topics))
	if err != nil {
		return err
	}
	r.copies = map[string]bool{}
	for name, settings := range theirs {
		if intent.IsCopy(settings) {
			r.copies[name] = true
		}
	}
	return r.alterTopics(ctx, func(t *intent.Topic) (*metadata.AlterTopic, error) {
		if err := theirs[t.Name].Err; err != nil {
			return nil, err
		}
		alter, skipped := DiffSettings(r.Mirror, r.syncer.host.TopicSchema(), t, theirs[t.Name].Settings)
		for _, name := range skipped {
			r.skipped[name] = true
		}
		return alter, nil
	})
}
