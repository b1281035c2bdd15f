package intent

// This file adds topics to a mirror, and changes the goal of those that are in one.

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
)

// An Addition is one topic on its way into a mirror.
type Addition struct {
	Source   remote.Topic
	Settings remote.TopicSettings // The source's.
	// Local is the topic here as it was when the addition was checked, or nil if it is to be created.
	Local *metadata.Topic
}

// AddOptions say how topics are added.
type AddOptions struct {
	ReplicationFactor int16 // For topics that are created; 0 or -1 for the broker's default.
	Truncate          bool
	ValidateOnly      bool
	Paused            bool // The topics are read-only, and copy nothing until they are resumed.
	Yielded           bool // A swap has handed them over. They are copied from the source's start, whatever mirror.start.offset.spec says.
	// Discovered is set if no operator has asked. Nothing is then added to a disarmed mirror, or if the topic here is no longer
	// the addition's Local.
	Discovered bool
}

// IsCoordinatorTopic reports whether a topic is one that is never mirrored, even from a source that does not call it internal.
func IsCoordinatorTopic(name string) bool {
	return slices.Contains([]string{state.Topic, "__consumer_offsets", "__transaction_state", "__share_group_state"}, name)
}

// CheckAddition refuses what can be refused without asking other brokers. It also reports whether the topic is in m already.
func (v *View) CheckAddition(m *Mirror, a Addition) (alreadyIn bool, err error) {
	if err := v.checkPull(m, a.Source.Name); err != nil {
		return false, err
	}
	if old := v.Topics[a.Source.Name]; old != nil && !old.Stopped() {
		switch {
		case old.Entry.Mirror != m.Name:
			return false, protocol.Errorf(kerr.PolicyViolation, "it belongs to mirror %q, and a topic has only one", old.Entry.Mirror)
		case old.Removed():
			return false, protocol.Errorf(kerr.PolicyViolation, "its failover is still under way; add it once it has stopped")
		}
		return true, nil
	}
	switch {
	case a.Source.Internal || a.Local != nil && a.Local.Internal || IsCoordinatorTopic(a.Source.Name):
		return false, protocol.Errorf(kerr.InvalidTopicException, "it is internal to a cluster, and cannot be mirrored")
	case a.Source.Err != nil || a.Settings.Err != nil:
		return false, cmp.Or(a.Source.Err, a.Settings.Err)
	case a.Local != nil && len(a.Local.Partitions) > len(a.Source.Partitions):
		const format = "it has %d partitions here and only %d on the source; add partitions there, or delete it here"
		return false, protocol.Errorf(kerr.InvalidPartitions, format, len(a.Local.Partitions), len(a.Source.Partitions))
	}
	return false, nil
}

// AddTopics adds topics that have passed CheckAddition to m. It returns each one's error, and in order the names of the source's
// topic settings that could not be copied. A cut, if one is needed, is left to each partition's leader.
func (s *Store) AddTopics(ctx context.Context, m *Mirror, additions []Addition, opts AddOptions) (map[string]error, []string) {
	byName := map[string]Addition{}
	var names []string
	for _, a := range additions {
		byName[a.Source.Name] = a
		names = append(names, a.Source.Name)
	}
	skipped := map[string]bool{}
	failures := s.Change(ctx, names, func(v *View, name string) (*metadata.Change, error) {
		old := v.Topics[name]
		inMirror := old != nil && !old.Stopped()
		if inMirror && old.Entry.Mirror == m.Name && !old.Removed() {
			return nil, nil
		}
		if opts.Discovered && (v.Disarmed(m.Name) || v.Image.Topics[name] != byName[name].Local) {
			return nil, nil
		}
		current, err := v.Mirror(m.Name)
		if err != nil {
			return nil, err
		}
		if inMirror || current.Entry.SourceClusterID != m.Entry.SourceClusterID {
			return nil, protocol.Errorf(kerr.PolicyViolation, "another request has changed it meanwhile")
		}
		if err := v.checkPull(current, name); err != nil {
			return nil, err
		}
		return s.addChange(v, current, byName[name], opts, skipped), nil
	})
	return failures, slices.Sorted(maps.Keys(skipped))
}

// addChange returns the one change that creates a topic or makes it read-only, gives it the source's settings and records its entry.
func (s *Store) addChange(v *View, m *Mirror, a Addition, opts AddOptions, skipped map[string]bool) *metadata.Change {
	name := a.Source.Name
	entry := TopicEntry{
		Mirror:          m.Name,
		SourceClusterID: m.Entry.SourceClusterID,
		SourceTopicID:   a.Source.ID,
		LocalID:         1 + rand.Uint64N(1<<63-1),
		Goal:            lifecycle.Follow,
		AddEpoch:        v.nextRequest(),
		Request:         v.nextRequest(),
		SinceMillis:     time.Now().UnixMilli(),
		Truncate:        opts.Truncate,
		Start:           v.startOf(m, a, opts),
		Yielded:         opts.Yielded,
	}
	if opts.Paused {
		entry.Goal = lifecycle.Pause
	}
	if old := v.Topics[name]; old != nil {
		entry.Unknown = old.Entry.Unknown
	}
	var ownSettings map[string]string
	if a.Local != nil {
		entry.LocalID = a.Local.LocalID
		ownSettings = a.Local.Configs
	}
	edit, unusable := m.DiffTopicSettings(s.host.TopicSchema(), ownSettings, a.Settings.Settings)
	for _, setting := range unusable {
		skipped[setting] = true
	}
	change := v.replace(topicSpace, name, stored.Encode(entry))
	change.ValidateOnly = opts.ValidateOnly
	change.Require = append(change.Require, v.entry(mirrorSpace, m.Name))
	if opts.Discovered {
		change.Require = append(change.Require, v.NoFailoverSince(m))
	}
	change.Put = append(change.Put, metadata.Entry{Space: addSpace, Key: m.Name, Value: stored.Encode(entry.AddEpoch)})
	change.Put = append(change.Put, rememberFailover(name, nil))
	if a.Local == nil {
		change.CreateTopic = &metadata.CreateTopic{
			Name:              name,
			ID:                a.Source.ID,
			LocalID:           entry.LocalID,
			ReadOnly:          m.ReadOnly(),
			Configs:           edit.Set,
			Partitions:        len(a.Source.Partitions),
			ReplicationFactor: int(cmp.Or(opts.ReplicationFactor, -1)),
		}
		return change
	}
	v.takeOverFromPush(change, name)
	change.AlterTopic = &metadata.AlterTopic{
		Name:       name,
		ID:         a.Source.ID,
		LocalID:    entry.LocalID,
		ReadOnly:   m.ReadOnly(),
		Owner:      Owner(m.Name),
		Edit:       edit,
		Partitions: len(a.Source.Partitions),
	}
	return change
}

// An Amender edits the entry for a new request of t, and reports whether the request is to be made.
type Amender func(t *Topic, entry *TopicEntry) (bool, error)

// Request makes a new request of the named topics of a mirror, and returns each one's error. The entry that amend is given has a new
// request number, and none of the last request's permissions.
func (s *Store) Request(ctx context.Context, mirror string, names []string, amend Amender) map[string]error {
	return s.Change(ctx, names, func(v *View, name string) (*metadata.Change, error) {
		t := v.Topics[name]
		if t == nil || t.Entry.Mirror != mirror {
			return nil, protocol.Errorf(kerr.UnknownTopicOrPartition, "it is no longer in mirror %q", mirror)
		}
		entry := t.Entry
		entry.Request = v.nextRequest()
		entry.Truncate = false
		entry.Recopy = false
		if wanted, err := amend(t, &entry); !wanted || err != nil {
			return nil, err
		}
		change := v.replace(topicSpace, name, stored.Encode(entry))
		if entry.Goal == lifecycle.Stop { // Each partition's leader may now make it writable.
			readOnly := *t.ReadOnly
			readOnly.Ending = true
			change.AlterTopic = &metadata.AlterTopic{Name: name, LocalID: t.LocalID, Owner: readOnly.Owner, ReadOnly: &readOnly}
			change.AlterTopic.Delete = []string{throttledReplicasSetting} // Tools that copy settings would take it to clusters that refuse it.
			change.Put = append(change.Put, metadata.Entry{Space: stopSpace, Key: entry.SourceClusterID, Value: stored.Encode(entry.Request)})
		}
		return change, nil
	})
}
