package intent

// This file holds what has been asked of the topics that are pushed. A topic has at most one push, besides any mirror that pulls it.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
)

// pushSpace has a PushEntry by topic.
const pushSpace = "mirror.push"

// TargetAbilities are what a mirror that pushes found its target to allow when it was created.
type TargetAbilities struct {
	// Markers says that the target serves WriteTxnMarkers, and Tombstones that its cleaner goes by a batch's delete horizon.
	Markers    bool           `json:"markers"`
	Tombstones bool           `json:"tombstones"`
	Unknown    stored.Unknown `json:"-"`
}

// A PushEntry is what was last asked of a topic's push. It is void once the topic is deleted.
type PushEntry struct {
	Mirror          string         `json:"mirror"`
	TargetClusterID string         `json:"targetClusterId"`
	TargetTopicID   protocol.UUID  `json:"targetTopicId"` // Zero if the target has none.
	LocalID         uint64         `json:"localId"`
	Goal            lifecycle.Goal `json:"goal"`
	// AddEpoch numbers the request that added the topic, and Request the last one. AddEpoch <= Request, and both only grow.
	AddEpoch    int64 `json:"run"`
	Request     int64 `json:"request"`
	SinceMillis int64 `json:"sinceMillis"`
	// Overrides and Defaults are the target's own values of the settings that a push changes there for as long as it runs.
	Overrides map[string]string `json:"overrides,omitempty"`
	Defaults  map[string]string `json:"defaults,omitempty"`
	// Closed refuses writes here. Unless Goal is Stop, a promotion is under way, and anyone may end it from ReopenMillis on.
	Closed       bool  `json:"closed,omitempty"`
	ReopenMillis int64 `json:"reopenMillis,omitempty"`
	// Promoted says that the push has stopped by a promotion.
	Promoted bool `json:"promoted,omitempty"`
	// Handover is that of the topic's last promotion. It outlives the push and its mirror.
	Handover Handover       `json:"handover,omitzero"`
	Unknown  stored.Unknown `json:"-"`
}

// A Handover says that a topic of another cluster holds our records up to Ends, by partition, although in other batches.
type Handover struct {
	ClusterID string         `json:"clusterId"`
	TopicID   protocol.UUID  `json:"topicId"`
	Ends      []int64        `json:"ends"`
	Unknown   stored.Unknown `json:"-"`
}

// A Push is a local topic with its push's entry. It keeps its pointer from view to view while neither changes.
type Push struct {
	*metadata.Topic
	Entry PushEntry

	encoded []byte
}

// Stopped reports whether the push has been removed or promoted.
func (p *Push) Stopped() bool { return p.Entry.Goal == lifecycle.Stop }

// StateKey names the push's records in __mirror_state.
func (p *Push) StateKey() state.Key { return PushStateKey(p.Entry.TargetClusterID, p.ID) }

// PushStateKey names the records of pushing a topic to a cluster. They are apart from those of pulling it from there.
func PushStateKey(targetClusterID string, topicID protocol.UUID) state.Key {
	return state.Key{SourceClusterID: "push to " + targetClusterID, TopicID: topicID}
}

func (s *Store) parsePushes(image *metadata.Image, old map[string]*Push) map[string]*Push {
	pushes := make(map[string]*Push, len(old))
	for name, encoded := range image.Entries(pushSpace) {
		p := old[name]
		if local := image.Topics[name]; p == nil || p.Topic != local || !bytes.Equal(p.encoded, encoded) {
			p = &Push{Topic: local, encoded: encoded}
			if !s.decode(name, encoded, &p.Entry) {
				continue
			}
		}
		if p.Topic != nil && p.LocalID == p.Entry.LocalID {
			pushes[name] = p
		}
	}
	return pushes
}

// PushesOf lists the topics of a mirror that pushes, the stopped ones too, by name. The caller owns the slice.
func (v *View) PushesOf(m *Mirror) []*Push {
	var pushes []*Push
	for _, name := range slices.Sorted(maps.Keys(v.Pushes)) {
		if p := v.Pushes[name]; p.Entry.Mirror == m.Name && p.Entry.TargetClusterID == m.Entry.SourceClusterID {
			pushes = append(pushes, p)
		}
	}
	return pushes
}

// PushNames returns the names of the topics of pushes, in their order.
func PushNames(pushes []*Push) []string {
	names := make([]string, len(pushes))
	for i, p := range pushes {
		names[i] = p.Name
	}
	return names
}

// WasHandedOver reports whether a topic was pushed into a topic of another cluster, and promoted there.
func (v *View) WasHandedOver(topic, clusterID string, topicID protocol.UUID) bool {
	p := v.Pushes[topic]
	return p != nil && p.Entry.Handover.ClusterID == clusterID && p.Entry.Handover.TopicID == topicID
}

// HandedOver returns the offset up to which that was done for one partition, or 0.
func (v *View) HandedOver(topic string, partition int32, clusterID string, topicID protocol.UUID) int64 {
	if v.WasHandedOver(topic, clusterID, topicID) && int(partition) < len(v.Pushes[topic].Entry.Handover.Ends) {
		return v.Pushes[topic].Entry.Handover.Ends[partition]
	}
	return 0
}

// putPush adds to a change what gives a topic a new entry, unless someone else has changed the old one since v. The restriction on the
// topic's replicas follows from the entry, and changes with it.
func (v *View) putPush(change *metadata.Change, topic string, entry PushEntry) {
	change.Require = append(change.Require, v.entry(pushSpace, topic))
	change.Put = append(change.Put, metadata.Entry{Space: pushSpace, Key: topic, Value: stored.Encode(entry)})
	v.restrict(change, topic, entry.restriction(), v.YieldOf(topic))
}

func (entry PushEntry) restriction() broker.Restriction {
	restriction := broker.Restriction{LocalID: entry.LocalID}
	if entry.Goal != lifecycle.Stop {
		restriction.Hold = entry.AddEpoch
	}
	switch {
	case entry.Closed && entry.Goal == lifecycle.Stop:
		const format = "since mirror %q has moved it to the cluster %s; write there, or --remove it from that mirror to write here"
		restriction.Closed = fmt.Sprintf(format, entry.Mirror, entry.TargetClusterID)
	case entry.Closed:
		restriction.Closed = fmt.Sprintf("while mirror %q moves it to the cluster %s", entry.Mirror, entry.TargetClusterID)
	}
	return restriction
}

// A PushAmender edits the entry of p, and reports whether the change is to be made.
type PushAmender func(p *Push, entry *PushEntry) (bool, error)

// AmendPushes changes the entries of the named topics of a mirror, and returns each one's error. With request, their partitions must
// answer the change, and compare the logs before they send again.
func (s *Store) AmendPushes(ctx context.Context, mirror string, names []string, request bool, amend PushAmender) map[string]error {
	return s.Change(ctx, names, func(v *View, name string) (*metadata.Change, error) {
		p := v.Pushes[name]
		if p == nil || p.Entry.Mirror != mirror {
			return nil, protocol.Errorf(kerr.UnknownTopicOrPartition, "it is no longer in mirror %q", mirror)
		}
		entry := p.Entry
		if request {
			entry.Request = v.nextRequest()
		}
		if wanted, err := amend(p, &entry); !wanted || err != nil {
			return nil, err
		}
		change := new(metadata.Change)
		v.putPush(change, name, entry)
		return change, nil
	})
}

// ReopenPushes lets those of the named topics take writes again for which closed reports true.
func (s *Store) ReopenPushes(ctx context.Context, mirror string, names []string, closed func(*Push) bool) error {
	return text.Failures(names, s.AmendPushes(ctx, mirror, names, true, func(p *Push, entry *PushEntry) (bool, error) {
		entry.Closed = false
		entry.ReopenMillis = 0
		return closed(p), nil
	}))
}

// PushingMirror returns a mirror that pushes. For one that has been deleted and has left topics closed, it returns a stand-in without
// settings, through which they can be removed.
func (v *View) PushingMirror(name string) (*Mirror, error) {
	m, err := v.Mirror(name)
	if err == nil && !m.Pushes() {
		return nil, protocol.Errorf(kerr.PolicyViolation, "mirror %q does not push", name)
	}
	if err == nil {
		return m, nil
	}
	for _, p := range v.Pushes {
		if p.Entry.Mirror == name && p.Entry.Closed {
			entry := MirrorEntry{SourceClusterID: p.Entry.TargetClusterID}
			return &Mirror{Name: name, Entry: entry, Settings: Settings{Push: new(PushSettings)}}, nil
		}
	}
	return nil, err
}

// PushTo returns a topic's last push if that was to m's target, or else nil.
func (v *View) PushTo(m *Mirror, topic string) *Push {
	if p := v.Pushes[topic]; p != nil && p.Entry.TargetClusterID == m.Entry.SourceClusterID {
		return p
	}
	return nil
}

// IsPulledFrom reports whether some mirror pulls a topic from m's target.
func (v *View) IsPulledFrom(m *Mirror, topic string) bool {
	t := v.Topics[topic]
	return t != nil && !t.Stopped() && t.Entry.SourceClusterID == m.Entry.SourceClusterID
}

// Discovers reports whether a mirror that pushes takes on new topics by itself. That ends when all of its pushes have stopped.
func (v *View) Discovers(m *Mirror) bool {
	return v.Image.Entries(addSpace)[m.Name] == nil || slices.ContainsFunc(v.PushesOf(m), func(p *Push) bool { return !p.Stopped() })
}

// CheckPush refuses a topic that m may not begin to push. It also reports whether m pushes it already.
func (v *View) CheckPush(m *Mirror, t *metadata.Topic) (alreadyIn bool, err error) {
	old := v.Pushes[t.Name]
	pulled := v.Topics[t.Name]
	switch {
	case old != nil && !old.Stopped() && old.Entry.Mirror == m.Name:
		return true, nil
	case old != nil && !old.Stopped():
		return false, protocol.Errorf(kerr.PolicyViolation, "mirror %q pushes it, and a topic has only one push", old.Entry.Mirror)
	case old != nil && old.Entry.Closed:
		const format = "it has been promoted to the cluster %s, whose copy is now the one in use; to push ours, --remove it from mirror %q"
		return false, protocol.Errorf(kerr.PolicyViolation, format, old.Entry.TargetClusterID, old.Entry.Mirror)
	case t.Internal || IsCoordinatorTopic(t.Name):
		return false, protocol.Errorf(kerr.InvalidTopicException, "it is internal to a cluster, and cannot be pushed")
	case v.IsPulledFrom(m, t.Name):
		return false, protocol.Errorf(kerr.PolicyViolation, "mirror %q pulls it from the target; --remove it there first", pulled.Entry.Mirror)
	}
	return false, nil
}

// AddPush returns the change that begins a push. Entry has what was found at the target. With afresh, it replaces one that m has.
func (v *View) AddPush(m *Mirror, t *metadata.Topic, entry PushEntry, afresh bool) (*metadata.Change, error) {
	current := v.Mirrors[m.Name]
	local := v.Image.Topics[t.Name]
	if current == nil || !current.Pushes() || current.Entry.SourceClusterID != m.Entry.SourceClusterID ||
		local == nil || local.LocalID != t.LocalID {
		return nil, protocol.Errorf(kerr.PolicyViolation, "another request has changed it meanwhile")
	}
	if alreadyIn, err := v.CheckPush(m, local); alreadyIn && !afresh || err != nil {
		return nil, err
	}
	entry.Mirror = m.Name
	entry.TargetClusterID = m.Entry.SourceClusterID
	entry.LocalID = t.LocalID
	entry.Goal = lifecycle.Follow
	entry.AddEpoch = v.nextRequest()
	entry.Request = entry.AddEpoch
	if old := v.Pushes[t.Name]; old != nil {
		entry.Handover = old.Entry.Handover
		entry.Unknown = old.Entry.Unknown
	}
	change := &metadata.Change{
		Require: []metadata.Entry{v.entry(mirrorSpace, m.Name), v.entry(topicSpace, t.Name)},
		Put:     []metadata.Entry{{Space: addSpace, Key: m.Name, Value: stored.Encode(entry.AddEpoch)}},
	}
	v.putPush(change, t.Name, entry)
	return change, nil
}

// checkPull refuses to pull a topic with a mirror that pushes, or from the cluster that it is pushed to.
func (v *View) checkPull(m *Mirror, topic string) error {
	if m.Pushes() {
		return protocol.Errorf(kerr.PolicyViolation, "mirror %q pushes, and pulls nothing", m.Name)
	}
	if p := v.Pushes[topic]; p != nil && !p.Stopped() && p.Entry.TargetClusterID == m.Entry.SourceClusterID {
		const format = "mirror %q is pushing it to the source; --promote or --remove it there first"
		return protocol.Errorf(kerr.PolicyViolation, format, p.Entry.Mirror)
	}
	return nil
}

// takeOverFromPush adds to the change that begins to pull a topic the end of the closure that a promotion has left.
func (v *View) takeOverFromPush(change *metadata.Change, topic string) {
	p := v.Pushes[topic]
	if p == nil || !p.Stopped() || !p.Entry.Closed {
		change.Require = append(change.Require, v.entry(pushSpace, topic))
		return
	}
	entry := p.Entry
	entry.Closed = false
	v.putPush(change, topic, entry)
}

// deletePushes adds the entries of m's topics to the change that deletes it. Those with a handover stay, for a mirror that pulls.
func (v *View) deletePushes(change *metadata.Change, m *Mirror) error {
	pushes := v.PushesOf(m)
	if active := slices.DeleteFunc(slices.Clone(pushes), (*Push).Stopped); len(active) > 0 {
		const format = "mirror %q still pushes %d topic(s): %s; --promote or --remove them first"
		return protocol.Errorf(kerr.PolicyViolation, format, m.Name, len(active), text.Some(PushNames(active)))
	}
	for _, p := range pushes {
		if p.Entry.Handover.ClusterID == "" {
			v.dropPush(change, p.Name)
		}
	}
	return nil
}

func (v *View) dropPush(change *metadata.Change, topic string) {
	change.Require = append(change.Require, v.entry(pushSpace, topic))
	change.Put = append(change.Put, metadata.Entry{Space: pushSpace, Key: topic})
	v.restrict(change, topic, broker.Restriction{}, v.YieldOf(topic))
}

// ForgetDeletedPushes drops the entries of deleted topics, for the mirrors that this broker syncs.
func (s *Store) ForgetDeletedPushes(ctx context.Context) error {
	v := s.View()
	var changes []metadata.Change
	for name, encoded := range v.Image.Entries(pushSpace) {
		var entry PushEntry
		if v.Pushes[name] == nil && s.decode(name, encoded, &entry) && v.SyncBroker(entry.Mirror) == s.host.ID() {
			var change metadata.Change
			v.dropPush(&change, name)
			changes = append(changes, change)
		}
	}
	return errors.Join(s.host.Change(ctx, changes...)...)
}
