package state

import (
	"reflect"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func (k Key) wire() mirrormsg.StateKey {
	return mirrormsg.StateKey{SourceClusterID: k.SourceClusterID, TopicID: k.TopicID}
}

func keyOf(k mirrormsg.StateKey) Key {
	return Key{SourceClusterID: k.SourceClusterID, TopicID: k.TopicID}
}

// toWire also sends the record's JSON if the fixed fields of the wire cannot hold it all. So a record can gain a field, and that
// reaches the coordinator and later leaders whether or not they know it.
func toWire(r lifecycle.Record) mirrormsg.PartitionState {
	state := r.Wire()
	if !reflect.DeepEqual(lifecycle.RecordOf(state), r) {
		state.Stored = stored.Encode(r)
	}
	return state
}

func fromWire(state mirrormsg.PartitionState) (lifecycle.Record, error) {
	if len(state.Stored) == 0 {
		return lifecycle.RecordOf(state), nil
	}
	var r lifecycle.Record
	if err := stored.Decode(state.Stored, &r); err != nil {
		return r, protocol.Errorf(kerr.InvalidRequest, "the record of partition %d does not parse: %w", state.Partition, err)
	}
	r.Partition = state.Partition
	return r, nil
}
