package syncer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/pattern"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// DiffPartitions returns how many partitions the source has that t lacks.
func DiffPartitions(t *intent.Topic, listing remote.Listing) int {
	return max(0, len(listing.Topics[t.Name].Partitions)-len(t.Partitions))
}

// DiffTopics returns, in order, the source's topics that m's filter selects, and that no mirror of that source holds or has failed over.
func DiffTopics(v *intent.View, m *intent.Mirror, listing remote.Listing) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(listing.Topics)), func(name string) bool {
		if ours := v.Topics[name]; ours != nil && ours.Entry.SourceClusterID == m.Entry.SourceClusterID {
			return true
		}
		if strings.HasPrefix(name, target.ScratchPrefix) { // It lasts only a moment.
			return true
		}
		t := listing.Topics[name]
		return t.Err != nil || t.Internal || intent.IsCoordinatorTopic(name) || !m.Settings.Topics.Match(name)
	})
}

func (r *Round) syncTopics(ctx context.Context) error {
	err := errors.Join(r.AddPartitions(ctx), r.discover(ctx), r.checkStopped(ctx), r.checkStranded(ctx))
	if r.discovers || len(r.Topics) > 0 {
		err = errors.Join(r.Mirror.FilterErr, err)
	}
	return err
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

// discover adds the source's topics that the mirror's filter selects, and fails with those that it may not add.
func (r *Round) discover(ctx context.Context) error {
	if !r.discovers {
		return nil
	}
	additions, failures, err := r.findAdditions(ctx, r.Listing)
	if err != nil {
		return err
	}
	if len(additions) > 0 {
		if err := r.syncer.CheckExposure(ctx, r.Mirror, r.client, r.Listing); err != nil {
			return fmt.Errorf("%d new topic(s) are not added: %w", len(additions), err)
		}
		outcomes, _ := r.syncer.intents.AddTopics(ctx, r.Mirror, additions, intent.AddOptions{Discovered: true})
		maps.Copy(failures, outcomes)
		names := slices.Sorted(maps.Keys(outcomes))
		r.syncer.host.Logger().Info("discovered topics on the source", "mirror", r.Mirror.Name, "count", len(names), "topics", text.Some(names))
		added := mirrormsg.Event{Mirror: r.Mirror.Name, Action: mirrormsg.ActionAdd}
		for _, name := range names {
			if t := r.syncer.intents.View().Topics[name]; outcomes[name] == nil && t != nil && !t.Removed() {
				added.Topics = append(added.Topics, mirrormsg.TopicResult{Topic: name, Partitions: int32(len(t.Partitions))})
			}
		}
		if len(added.Topics) > 0 {
			r.syncer.intents.Record(ctx, added)
		}
	}
	return errors.Join(r.syncer.intents.NoteSurvey(ctx, r.Mirror), text.Failures(slices.Sorted(maps.Keys(failures)), failures))
}

// Discover is discover in a round that is not periodic.
func (r *Round) Discover(ctx context.Context) error {
	whole, err := r.syncer.newPeriodicRound(ctx, r.Mirror.Name, r.client)
	if err != nil {
		return err
	}
	return whole.discover(ctx)
}

// Uncopied returns the source's topics that the mirror's filter selects and that are not being copied, each with the reason.
// Only a round over all that the mirror still holds answers for all of those; any other for those that its Patterns match.
func (r *Round) Uncopied(ctx context.Context) (map[string]error, error) {
	held := slices.DeleteFunc(r.syncer.intents.View().TopicsOf(r.Mirror.Name), (*intent.Topic).Removed)
	partial := r.asked < len(held)
	if len(r.Mirror.Settings.Topics.Include) == 0 || len(held) == 0 || partial && len(r.Patterns) == 0 {
		return nil, nil
	}
	patterns, err := pattern.Parse(r.Patterns...)
	if err != nil {
		return nil, err
	}
	listing, err := r.client.List(ctx, nil)
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(listing.Topics, func(name string, _ remote.Topic) bool { return partial && !patterns.Match(name) })
	additions, uncopied, err := r.findAdditions(ctx, listing)
	for _, a := range additions {
		uncopied[a.Source.Name] = errors.New("mirror.topics.include selects it, and it has not been added yet")
	}
	return uncopied, err
}

// findAdditions sorts what DiffTopics finds into the topics that may be added unasked, and those that may not, with the reason.
// A topic that the source is copying from us is in neither.
func (r *Round) findAdditions(ctx context.Context, listing remote.Listing) ([]intent.Addition, map[string]error, error) {
	v := r.syncer.intents.View()
	names := DiffTopics(v, r.Mirror, listing)
	settings, err := r.Mirror.SourceSettings(ctx, r.client, names)
	if err != nil {
		return nil, nil, err
	}
	candidates := make([]*candidate, len(names))
	for i, name := range names {
		candidates[i] = &candidate{addition: intent.Addition{Source: listing.Topics[name], Settings: settings[name], Local: v.Image.Topics[name]}}
	}
	gather.Each(candidates, func(c *candidate) {
		c.theirs, c.askErr = c.addition.LastMirrored(ctx, r.client, v.Image.ClusterID)
	})
	candidates = slices.DeleteFunc(candidates, func(c *candidate) bool { return c.theirs.Mirror != "" })

	var existing []*intent.Topic
	for _, c := range candidates {
		if c.addition.Local != nil {
			existing = append(existing, &intent.Topic{Topic: c.addition.Local})
		}
	}
	spans := r.syncer.cluster.Spans(ctx, existing)
	var additions []intent.Addition
	refusals := map[string]error{}
	for _, c := range candidates {
		_, err := v.CheckAddition(r.Mirror, c.addition)
		if err = cmp.Or(err, c.check(spans), v.CheckNotDeleted(r.Mirror, c.addition.Source)); err != nil {
			refusals[c.addition.Source.Name] = fmt.Errorf("mirror.topics.include selects it, and it is not copied: %w", err)
		} else {
			additions = append(additions, c.addition)
		}
	}
	return additions, refusals, nil
}

// A candidate is a topic that discovery has found.
type candidate struct {
	addition intent.Addition
	// theirs is what the source has copied of our topic of that name, unless askErr is set.
	theirs mirrormsg.LastMirroredTopic
	askErr error
}

// check refuses a topic that only an operator may add. One that exists here is taken over only if it has never been written to.
// If a write slips in before it is read-only, its partition fails with the record intact, since nobody has allowed a cut.
func (c *candidate) check(spans map[cluster.PartitionName]lifecycle.Span) error {
	source := c.addition.Source
	local := c.addition.Local
	switch {
	case c.askErr != nil:
		return fmt.Errorf("it may be a copy of this cluster's topic: %w", c.askErr)
	case len(c.theirs.Partitions) > 0:
		return errors.New("the source has mirrored it from this cluster, and has failed it over; --add mirrors it back")
	case local == nil:
		return nil
	case local.ID == source.ID:
		return errors.New("the same topic takes writes here; --add mirrors it again")
	}
	for i := range local.Partitions {
		span, answered := spans[cluster.PartitionName{Topic: local.Name, Index: int32(i)}]
		if !answered {
			return fmt.Errorf("a topic of that name exists here, and the leader of its partition %d does not answer", i)
		}
		if span.End > 0 {
			return errors.New("a topic of that name has been written to here; delete it here to mirror the source's")
		}
	}
	return nil
}
