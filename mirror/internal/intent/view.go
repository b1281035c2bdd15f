package intent

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A View is the intent in one image. It is immutable, and so is all that it points to.
type View struct {
	Image   *metadata.Image
	Broker  BrokerSettings
	Mirrors map[string]*Mirror
	// Topics are those that have an entry, stopped ones too. Each exists in Image, and its mirror is in Mirrors.
	Topics map[string]*Topic
	// Pushes are the topics that have a push's entry. The mirror of one that has stopped may have been deleted.
	Pushes map[string]*Push
	// Swaps and Yields are the unfinished swaps in which this cluster is the standby and the primary, by mirror.
	Swaps  map[string]*Swap
	Yields map[string]*Yield

	// inUse has the mirrors with a topic that has not been removed.
	inUse map[string]bool
	// lastRequests has the last request for any topic or push of each mirror.
	lastRequests map[string]int64
	// byMirror is made when it is first needed.
	byMirror map[string]mirrorIndex
	indexing sync.Once
}

// A Mirror is a mirror as one broker sees it.
type Mirror struct {
	Name     string
	Entry    MirrorEntry // With its secrets decrypted, unless secretsErr is set.
	Settings Settings
	// FilterErr is set if a stored filter cannot match what it was meant to.
	FilterErr error

	encoded    string
	secretsErr error
}

// A Topic is a local topic with its entry. It keeps its pointer from view to view while neither changes.
type Topic struct {
	*metadata.Topic
	Entry TopicEntry

	encoded []byte
}

// Mirror returns a mirror, or RESOURCE_NOT_FOUND.
func (v *View) Mirror(name string) (*Mirror, error) {
	if m := v.Mirrors[name]; m != nil {
		return m, nil
	}
	return nil, protocol.Errorf(kerr.ResourceNotFound, "mirror %q does not exist", name)
}

// TopicsOf lists a mirror's topics, the stopped ones too, by name. The caller owns the slice.
func (v *View) TopicsOf(mirror string) []*Topic { return slices.Clone(v.indexed()[mirror].topics) }

// Disarmed reports whether every topic that was ever added to a mirror has been removed from it. Such a mirror takes nothing from
// its source until a topic is added again. That follows from the stored entries, and still holds once the topics are deleted.
func (v *View) Disarmed(mirror string) bool {
	if m := v.Mirrors[mirror]; m != nil && m.Pushes() { // It never takes anything.
		return true
	}
	return !v.inUse[mirror] && v.Image.Entries(addSpace)[mirror] != nil
}

// NoFailoverSince returns the entry that a Change requires so that it fails if a topic of m's source has been removed since v.
func (v *View) NoFailoverSince(m *Mirror) metadata.Entry {
	return v.entry(stopSpace, m.Entry.SourceClusterID)
}

// SyncBroker returns the broker that syncs a mirror, which is the coordinator of its name, or -1.
func (v *View) SyncBroker(mirror string) int32 { return state.Coordinator(v.Image, mirror) }

// A Revision changes whenever an operator asks something of a mirror or of one of its topics. The zero Revision is no mirror's.
type Revision struct {
	lastRequest int64
	entry       string
}

// Revision returns that of m.
func (v *View) Revision(m *Mirror) Revision {
	return Revision{lastRequest: v.lastRequests[m.Name], entry: m.encoded}
}

// noteRequest is for building v.
func (v *View) noteRequest(mirror string, request int64) {
	if request > v.lastRequests[mirror] {
		v.lastRequests[mirror] = request
	}
}

// TopicEntryAsIs returns a topic's entry as it stands, for a Change to require.
func (v *View) TopicEntryAsIs(topic string) metadata.Entry { return v.entry(topicSpace, topic) }

func (v *View) entry(space, key string) metadata.Entry {
	return metadata.Entry{Space: space, Key: key, Value: v.Image.Entries(space)[key]}
}

// replace is the change that gives an entry a new value, or with nil deletes it, unless someone else has changed it since v.
func (v *View) replace(space, key string, value []byte) *metadata.Change {
	return &metadata.Change{
		Require: []metadata.Entry{v.entry(space, key)},
		Put:     []metadata.Entry{{Space: space, Key: key, Value: value}},
	}
}

// nextRequest numbers a request above all earlier ones, even those for a deleted topic of the same name.
func (v *View) nextRequest() int64 { return int64(v.Image.Index) + 1 }

// Stopped reports whether every partition of t takes writes.
func (t *Topic) Stopped() bool { return t.ReadOnly == nil }

// Follows reports whether t is meant to follow the source: it is neither paused nor removed.
func (t *Topic) Follows() bool { return t.Entry.Goal == lifecycle.Follow }

// Removed reports whether t has been removed from its mirror, so that it is failing over or has.
func (t *Topic) Removed() bool { return t.Entry.Goal == lifecycle.Stop }

// ShownState returns the state to show for a partition of t whose leader has not said: the recorded one, unless the metadata
// knows of a failover.
func (t *Topic) ShownState(partition int32, recorded mirrormsg.State) mirrormsg.State {
	switch {
	case !t.Partitions[partition].ReadOnly:
		return mirrormsg.Stopped
	case t.Removed():
		return mirrormsg.Stopping
	}
	return recorded
}

// StateKey names t's records in __mirror_state.
func (t *Topic) StateKey() state.Key {
	return state.Key{SourceClusterID: t.Entry.SourceClusterID, TopicID: t.ID}
}

// Names returns the names of topics, in their order.
func Names(topics []*Topic) []string {
	names := make([]string, len(topics))
	for i, t := range topics {
		names[i] = t.Name
	}
	return names
}

// Owner is the name under which a mirror holds topics read-only and commits offsets.
func Owner(mirror string) string { return "mirror " + mirror }

// ACLOwner is the name under which m creates ACLs. It names the source too, so that a later mirror of this name, from another
// cluster, leaves them alone.
func (m *Mirror) ACLOwner() string { return Owner(m.Name) + " of " + m.Entry.SourceClusterID }

// CopiedACL reports whether an ACL's owner is a mirror of m's source: m itself, or one that m may have replaced.
func (m *Mirror) CopiedACL(owner string) bool {
	source, copied := sourceOfACL(owner)
	return copied && source == m.Entry.SourceClusterID
}

// sourceOfACL reads the cluster id in what ACLOwner has returned, and reports false for any other owner.
func sourceOfACL(owner string) (clusterID string, copied bool) {
	const separator = " of "
	owner, copied = strings.CutPrefix(owner, Owner(""))
	_, clusterID, found := strings.Cut(owner, separator) // A mirror's name has no spaces.
	return clusterID, copied && found
}

// ReadOnly returns what makes a topic of m read-only.
func (m *Mirror) ReadOnly() *metadata.ReadOnly {
	return &metadata.ReadOnly{
		Owner:     Owner(m.Name),
		Reason:    fmt.Sprintf("while mirror %q copies it; remove it from the mirror to write", m.Name),
		Sets:      map[string]string{nameSetting: m.Name},
		Alterable: slices.Concat(m.Settings.TopicSettingsExclude, []string{"mirror.*"}),
	}
}
