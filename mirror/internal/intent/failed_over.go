package intent

// A cluster remembers that a topic has failed over to it, even once the mirror or the topic is deleted. The source's version of that
// topic is out of date from then on, and must neither bring back its ACLs nor the topic itself.

import (
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
)

// failedOverSpace has, by topic, the last TopicEntry of one that failed over, from when that entry is dropped until the next add.
const failedOverSpace = "mirror.failedover"

// rememberFailover is to be put together with the removal of a topic's entry. With nil it forgets.
func rememberFailover(topic string, encoded []byte) metadata.Entry {
	return metadata.Entry{Space: failedOverSpace, Key: topic, Value: encoded}
}

// lastFailover returns the last entry of a topic that is in no mirror now, if that records a failover from the given cluster.
func (v *View) lastFailover(topic, clusterID string) (entry TopicEntry, found bool) {
	encoded := v.Image.Entries(topicSpace)[topic]
	if encoded == nil {
		encoded = v.Image.Entries(failedOverSpace)[topic]
	}
	found = v.Topics[topic] == nil && encoded != nil && stored.Decode(encoded, &entry) == nil
	return entry, found && entry.Goal == lifecycle.Stop && entry.SourceClusterID == clusterID
}

// FailedOverWithoutMirror returns, in no order, the topics that have failed over from a cluster under a mirror that is deleted.
func (v *View) FailedOverWithoutMirror(clusterID string) (names []string) {
	for name := range v.Image.Entries(failedOverSpace) {
		entry, found := v.lastFailover(name, clusterID)
		if local := v.Image.Topics[name]; found && local != nil && local.LocalID == entry.LocalID {
			names = append(names, name)
		}
	}
	return names
}

// CheckNotDeleted refuses a topic of m's source that was deleted here while this cluster was its primary. It is for a topic that
// no operator has named.
func (v *View) CheckNotDeleted(m *Mirror, theirs remote.Topic) error {
	entry, found := v.lastFailover(theirs.Name, m.Entry.SourceClusterID)
	local := v.Image.Topics[theirs.Name]
	if !found || entry.SourceTopicID != theirs.ID || local != nil && local.LocalID == entry.LocalID {
		return nil
	}
	const message = "it was deleted here after its failover; delete it on the source too, or --add it by its name to copy it again"
	return protocol.Errorf(kerr.PolicyViolation, message)
}
