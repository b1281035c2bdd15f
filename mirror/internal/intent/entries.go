// Package intent holds what operators have asked for: mirrors, their settings and secrets, and the goal of each topic.
//
// Intent lives in the cluster's metadata, as entries whose JSON is the stored format. A View is all of it in one image.
//
// Invariants:
//
//   - An entry is replaced only by a change that requires its old value, so of two requests that race, one decides again.
//   - A topic becomes read-only, and gets the source's settings, in the same change that records its entry.
//   - A rewritten entry keeps the fields that this release does not know.
package intent

import (
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
)

// The spaces of metadata entries.
const (
	mirrorSpace = "mirror"        // By mirror: a MirrorEntry.
	topicSpace  = "mirror.topic"  // By topic: a TopicEntry.
	addSpace    = "mirror.add"    // By mirror: the number of its last add, so that a delete cannot overtake one.
	stopSpace   = "mirror.stop"   // By source cluster id: the number of the last failover, so that no sync can overtake one.
	keySpace    = "mirror.key"    // By broker: a keyProof, while some mirror's credentials are stored unencrypted.
	surveySpace = "mirror.survey" // By mirror: the settings under which it has taken all the topics that there were. See start.go.
	// sharedSpace, followed by a source's cluster id, has a key for each ACL that both clusters have held. See shared_acls.go.
	sharedSpace = "mirror.acl "
)

// A MirrorEntry is a mirror as it is stored.
type MirrorEntry struct {
	// SourceClusterID is what the source called itself when the mirror was created. It never changes.
	SourceClusterID string            `json:"sourceClusterId"`
	Settings        map[string]string `json:"settings"`
	// Sealed holds the secret settings, encrypted, if the stored Settings have only their names.
	Sealed []byte `json:"sealed,omitempty"`
	// Target is set if the mirror pushes. SourceClusterID is then the target's.
	Target  TargetAbilities `json:"target,omitzero"`
	Unknown stored.Unknown  `json:"-"`
}

// A TopicEntry is what was last asked of a topic. It outlives the topic's failover, and is void once the topic is deleted.
type TopicEntry struct {
	Mirror          string        `json:"mirror"`
	SourceClusterID string        `json:"sourceClusterId"`
	SourceTopicID   protocol.UUID `json:"sourceTopicId"` // Zero if the source has none.
	// LocalID is that of the local topic. A later topic of the same name has another.
	LocalID uint64         `json:"localId"`
	Goal    lifecycle.Goal `json:"goal"`
	// AddEpoch numbers the request that added the topic, and Request the last one. AddEpoch <= Request, and both only grow.
	AddEpoch int64 `json:"run"`
	Request  int64 `json:"request"`
	// SinceMillis is when the topic was added. An offset that a client has committed here since then is left alone.
	SinceMillis int64 `json:"sinceMillis"`
	// Truncate and Recopy hold for each partition only until it has answered Request.
	Truncate bool `json:"truncate,omitempty"`
	Recopy   bool `json:"recopy,omitempty"`
	// Start is nil if the topic is copied from the source's start.
	Start *lifecycle.Start `json:"start,omitempty"`
	// Swapped is set with the Goal Stop if the source has handed the topic over.
	Swapped bool `json:"swapped,omitempty"`
	// Yielded is set if the topic was added since this cluster had handed it over in a swap.
	Yielded bool `json:"yielded,omitempty"`
	// Plan is set with the Goal Stop, unless the failover is to keep all that is here.
	Plan    *lifecycle.Plan `json:"plan,omitempty"`
	Unknown stored.Unknown  `json:"-"`
}

// Intent returns what the life cycle of the topic's partitions needs of the entry.
func (e TopicEntry) Intent() lifecycle.Intent {
	return lifecycle.Intent{
		Goal:        e.Goal,
		Request:     e.Request,
		Truncate:    e.Truncate,
		Recopy:      e.Recopy,
		AddedMillis: e.SinceMillis,
		Start:       e.Start,
		Plan:        e.Plan,
		SourceHasID: e.SourceTopicID != protocol.UUID{},
	}
}
