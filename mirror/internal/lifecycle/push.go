package lifecycle

import (
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
)

// PushProgress is how far a partition has been pushed. It is set in the records of a push, once they are Aligned.
type PushProgress struct {
	// TopicID is that of the target's topic, or zero if it has none.
	TopicID protocol.UUID `json:"topicId"`
	// Confirmed is the offset below which the target's log is known to be ours. LastRecord < Confirmed is the offset of the last record
	// there that is not filler, or NotKnown.
	Confirmed  int64 `json:"confirmed"`
	LastRecord int64 `json:"lastRecord"`
	// ProducerID is NotKnown, or is what the push has written under since the target's log ended at ProducerFrom. It is stored before
	// it is used.
	ProducerID   int64 `json:"producerId"`
	ProducerFrom int64 `json:"producerFrom"`
	// HeadEnd, unless zero, says that the target's log holds only filler below it, which is to be deleted.
	HeadEnd int64 `json:"headEnd,omitzero"`
	// The gaps from FillerStart up to FillerEnd get tombstones, and FillerMillis is the largest timestamp among those offsets.
	FillerStart  int64 `json:"fillerStart,omitzero"`
	FillerEnd    int64 `json:"fillerEnd,omitzero"`
	FillerMillis int64 `json:"fillerMillis,omitzero"`
	// RolledMillis is when the target was made to close the segment that holds the last of them, so that its cleaner can remove them.
	RolledMillis int64 `json:"rolledMillis,omitzero"`
	// Skips counts the times that a promotion has added offsets to the log, to have that done again.
	Skips int `json:"skips,omitzero"`
	// KeysInDoubt is set from when compaction here may have dropped a tombstone that was not pushed, until that has been looked into.
	KeysInDoubt bool           `json:"keysInDoubt,omitzero"`
	Unknown     stored.Unknown `json:"-"`
}
