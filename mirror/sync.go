package mirror

// Sync copies what is not records, in rounds.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A syncKind is one thing that is kept as on the source. Each fails alone.
type syncKind struct {
	name   string
	run    func(*round, context.Context) error
	advice string // For when it fails alone.
}

func syncKinds() []syncKind {
	const groupAdvice = "check the groups' coordinators and that the mirror has DESCRIBE on them, or narrow mirror.groups.include"
	return []syncKind{
		{"topics", (*round).syncTopics, "mend the topics named, or narrow mirror.topics.include"},
		{"settings", (*round).syncSettings, "check that the mirror has DESCRIBE_CONFIGS on the source's topics"},
		{"groups", (*round).syncGroups, groupAdvice},
		{"share groups", (*round).syncShareGroups, groupAdvice},
		{"ACLs", (*round).syncACLs, "check that the mirror has DESCRIBE on the source's cluster, or empty mirror.acl.include"},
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
	// periodic is set in the rounds over all of a mirror's topics.
	periodic bool
	// discovers is set in the periodic rounds, whose listing then has every topic of the source.
	discovers bool
	// skipped gathers the topic settings that cannot be copied.
	skipped map[string]bool
	// moved gathers the offsets that clients have committed here.
	moved []mirrormsg.MovedOffset
	// behind is set if some group's offset lies beyond what has been copied so far.
	behind bool
	// passedOver is set if offsets were left for a later round, since their partition was not MIRRORING.
	passedOver bool
}

// newRound starts a round over the named topics of a mirror or, with nil, over all of them.
func (e *Extension) newRound(ctx context.Context, mirror string, client *source.Client, only []string) (*round, error) {
	v, _ := e.view()
	m, err := v.mirror(mirror)
	if err != nil {
		return nil, err
	}
	r := &round{Extension: e, m: m, client: client, skipped: map[string]bool{}, periodic: only == nil}
	r.discovers = r.periodic && len(patternsOf(m.settings, "mirror.topics.include")) > 0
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
// No round follows it, so it fails where a periodic one would leave something for the next.
func (e *Extension) syncOnce(ctx context.Context, mirror string, client *source.Client, topics []string) error {
	r, err := e.newRound(ctx, mirror, client, append([]string{}, topics...))
	if err == nil && len(r.topics) < len(topics) {
		err = errors.New("the source did not list every topic")
	}
	for _, kind := range syncKinds() {
		if err != nil {
			break
		} else if err = kind.run(r, ctx); err != nil {
			err = fmt.Errorf("%s: %w", kind.name, err)
		}
	}
	if err == nil && r.passedOver {
		err = errors.New("groups have offsets in a partition that was not mirroring just then")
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
