package syncer

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
)

// DiffPartitions returns how many partitions the source has that t lacks.
func DiffPartitions(t *intent.Topic, listing remote.Listing) int {
	return max(0, len(listing.Topics[t.Name].Partitions)-len(t.Partitions))
}

// DiffTopics returns, in order, the source's topics that a filter selects and that do not exist in image.
func DiffTopics(image *metadata.Image, listing remote.Listing, filter intent.Filter) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(listing.Topics)), func(name string) bool {
		t := listing.Topics[name]
		return image.Topics[name] != nil || t.Err != nil || t.Internal || intent.IsCoordinatorTopic(name) || !filter.Match(name)
	})
}

func (r *Round) syncTopics(ctx context.Context) error {
	return errors.Join(r.AddPartitions(ctx), r.discover(ctx))
}

// AddPartitions gives each of the round's topics as many partitions as it has on the source.
func (r *Round) AddPartitions(ctx context.Context) error {
	return r.alterTopics(ctx, func(t *intent.Topic) (*metadata.AlterTopic, error) {
		if lacking := DiffPartitions(t, r.Listing); lacking > 0 {
			return &metadata.AlterTopic{Partitions: len(t.Partitions) + lacking}, nil
		}
		return nil, nil
	})
}

// discover adds the source's new topics that the mirror's filter selects.
func (r *Round) discover(ctx context.Context) error {
	if !r.discovers {
		return nil
	}
	v := r.syncer.intents.View()
	names := DiffTopics(v.Image, r.Listing, r.Mirror.Settings.Topics)
	if len(names) == 0 {
		return nil
	}
	settings, err := r.client.Settings(ctx, names)
	if err != nil {
		return err
	}
	var additions []intent.Addition
	refusals := map[string]error{}
	for _, name := range names {
		a := intent.Addition{Source: r.Listing.Topics[name], Settings: settings[name]}
		if _, err := v.CheckAddition(r.Mirror, a); err != nil {
			refusals[name] = err
		} else {
			additions = append(additions, a)
		}
	}
	failures, _ := r.syncer.intents.AddTopics(ctx, r.Mirror, additions, intent.AddOptions{OnlyNew: true})
	maps.Copy(failures, refusals)
	r.syncer.host.Logger().Info("discovered topics on the source", "mirror", r.Mirror.Name, "count", len(names), "topics", text.Some(names))
	return text.Failures(names, failures)
}
