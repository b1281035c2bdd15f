package state

import (
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func (k Key) wire() mirrormsg.StateKey {
	return mirrormsg.StateKey{SourceClusterID: k.SourceClusterID, TopicID: k.TopicID}
}

func keyOf(k mirrormsg.StateKey) Key {
	return Key{SourceClusterID: k.SourceClusterID, TopicID: k.TopicID}
}

func toWire(r lifecycle.Record) mirrormsg.PartitionState { return r.Wire() }

func fromWire(state mirrormsg.PartitionState) (lifecycle.Record, error) {
	return lifecycle.RecordOf(state), nil
}
