package syncer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
)

// A kind is one thing that is kept as on the source.
type kind struct {
	name   string
	sync   func(*Round, context.Context) error
	advice string // For when it fails although the source answers.
	// polled says that a loop polls it on an interval of its own, and not in its rounds. Share tells the two such kinds apart.
	polled, share bool
}

func kinds() []kind {
	const groupAdvice = "check the groups' coordinators and that the mirror has DESCRIBE on them, or narrow mirror.groups.include"
	return []kind{
		{name: "topics", sync: (*Round).syncTopics, advice: "mend what is named, or list those topics in mirror.topics.exclude"},
		{name: "settings", sync: (*Round).syncSettings, advice: "check that the mirror has DESCRIBE_CONFIGS on the source's topics"},
		{name: "groups", sync: (*Round).syncGroups, advice: groupAdvice, polled: true},
		{name: "share groups", sync: (*Round).syncShareGroups, advice: groupAdvice, polled: true, share: true},
		{name: "ACLs", sync: (*Round).syncACLs, advice: "mend what is named, or empty mirror.acl.include"},
		{name: "quotas", sync: (*Round).syncQuotas, advice: "set mirror.quotas.enable=false"},
	}
}

// adviceFor returns the next step after a failure. ListErr is that of listing the source, if that has failed.
func (k kind) adviceFor(listErr error) string {
	if listErr == nil {
		return "retrying; if it lasts, " + k.advice
	}
	_, advice := remote.Diagnose(remote.Blame(listErr))
	return advice
}

// A Round is one pass over some of a mirror's topics. It is for one goroutine.
type Round struct {
	Mirror *intent.Mirror
	// Listing is the source's metadata when the round began. It has been checked to come from the pinned cluster.
	Listing remote.Listing
	// Topics are the round's, by name. The source still has each of them.
	Topics []*intent.Topic
	// Patterns may be set to those by which a command has selected Topics.
	Patterns []string

	syncer *Syncer
	client *remote.Client
	// asked counts the topics that the round was started over, less those that had been removed. It is at least len(Topics).
	asked int
	// final is set in the round of SyncOnce, which no other follows.
	final bool
	// discovers is set in a periodic round of a mirror with mirror.topics.include, unless it is disarmed. Listing then has every
	// topic of the source.
	discovers bool

	// The kinds leave their findings here.
	skipped    map[string]bool // Topic settings that cannot be copied.
	copies     map[string]bool // The topics that the source is itself mirroring. Nil unless their settings were read.
	groups     int             // Those of the source that have an offset in the round's topics.
	passedOver bool            // Offsets were left for a later round, since their partition was not MIRRORING.
}

// NewRound starts a round over those of the named topics that follow the source. Names must be sorted.
func (s *Syncer) NewRound(ctx context.Context, mirror string, client *remote.Client, names []string) (*Round, error) {
	v := s.intents.View()
	m, err := v.Mirror(mirror)
	if err != nil {
		return nil, err
	}
	topics := slices.DeleteFunc(v.TopicsOf(mirror), func(t *intent.Topic) bool {
		_, named := slices.BinarySearch(names, t.Name)
		return !t.Follows() || !named
	})
	r := s.roundOver(m, client, topics)
	return r, r.list(ctx)
}

// NewComparison starts a round that is only to find differences, over those of topics that have not been removed from the mirror.
// Unlike a round that syncs, it includes the paused ones.
func (s *Syncer) NewComparison(ctx context.Context, m *intent.Mirror, client *remote.Client, topics []*intent.Topic) (*Round, error) {
	r := s.roundOver(m, client, slices.Clone(topics))
	err := r.list(ctx)
	r.Topics = slices.DeleteFunc(r.Topics, (*intent.Topic).Removed)
	return r, err
}

func (s *Syncer) newPeriodicRound(ctx context.Context, mirror string, client *remote.Client) (*Round, error) {
	v := s.intents.View()
	m, err := v.Mirror(mirror)
	if err != nil {
		return nil, err
	}
	topics := slices.DeleteFunc(v.TopicsOf(mirror), func(t *intent.Topic) bool { return !t.Follows() })
	r := s.roundOver(m, client, topics)
	r.discovers = len(m.Settings.Topics.Include) > 0 && !v.Disarmed(mirror)
	return r, r.list(ctx)
}

func (s *Syncer) roundOver(m *intent.Mirror, client *remote.Client, topics []*intent.Topic) *Round {
	r := &Round{Mirror: m, Topics: topics, syncer: s, client: client, skipped: map[string]bool{}}
	for _, t := range topics {
		if !t.Removed() {
			r.asked++
		}
	}
	return r
}

// list reads the source's metadata, and drops the topics that the source no longer has.
func (r *Round) list(ctx context.Context) error {
	var err error
	if r.discovers {
		r.Listing, err = r.client.List(ctx, nil)
	} else if len(r.Topics) > 0 {
		r.Listing, err = r.client.List(ctx, intent.Names(r.Topics))
	}
	r.Topics = slices.DeleteFunc(r.Topics, func(t *intent.Topic) bool {
		theirs, listed := r.Listing.Topics[t.Name]
		return !listed || !theirs.Is(t.Entry.SourceTopicID)
	})
	return err
}

// SyncOnce does every kind of sync for some topics, whose names are sorted, on this broker and now. No round follows it, so it fails
// where a periodic one would leave something for the next.
// It returns the number of groups that it found.
func (s *Syncer) SyncOnce(ctx context.Context, mirror string, client *remote.Client, names []string) (groups int, err error) {
	r, err := s.NewRound(ctx, mirror, client, names)
	if err != nil {
		return 0, err
	}
	if len(r.Topics) < len(names) {
		return 0, errors.New("the source did not list every topic")
	}
	r.final = true
	for _, kind := range kinds() {
		if err := kind.sync(r, ctx); err != nil {
			return 0, fmt.Errorf("%s: %w", kind.name, err)
		}
	}
	uncopied, err := r.Uncopied(ctx)
	if err == nil {
		err = text.Failures(slices.Sorted(maps.Keys(uncopied)), uncopied)
	}
	if err != nil {
		return 0, fmt.Errorf("topics: %w", err)
	}
	if r.passedOver {
		return 0, errors.New("groups have offsets in a partition that was not mirroring just then")
	}
	return r.groups, nil
}

// alterTopics applies what diff returns for each of the round's topics as it is now, unless that is nil, or the topic has been
// paused or removed meanwhile.
func (r *Round) alterTopics(ctx context.Context, diff func(*intent.Topic) (*metadata.AlterTopic, error)) error {
	addEpochs := map[string]int64{}
	for _, t := range r.Topics {
		addEpochs[t.Name] = t.Entry.AddEpoch
	}
	names := intent.Names(r.Topics)
	failures := r.syncer.intents.Change(ctx, names, func(v *intent.View, name string) (*metadata.Change, error) {
		t := v.Topics[name]
		if t == nil || !t.Follows() || t.Entry.AddEpoch != addEpochs[name] {
			return nil, nil
		}
		alter, err := diff(t)
		if alter == nil {
			return nil, err
		}
		alter.Name = name
		alter.LocalID = t.LocalID
		alter.Owner = intent.Owner(r.Mirror.Name)
		return &metadata.Change{Require: []metadata.Entry{v.TopicEntryAsIs(name)}, AlterTopic: alter}, nil
	})
	return text.Failures(names, failures)
}
