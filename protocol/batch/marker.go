package batch

import (
	"encoding/binary"
)

// A Marker ends a producer's transaction in one partition.
type Marker struct {
	ProducerID       int64
	ProducerEpoch    int16
	CoordinatorEpoch int32
	Commit           bool
}

// A marker's key is a version and one of these types. Its value is a version
// and the coordinator epoch.
const (
	abortType  = 0
	commitType = 1

	maxMarkerBytes = 1 << 16
)

// BuildMarker returns the control batch for m, at offset 0.
func BuildMarker(m Marker, timestampMs int64) Batch {
	key := []byte{0, 0, 0, abortType}
	if m.Commit {
		key[3] = commitType
	}
	value := binary.BigEndian.AppendUint32([]byte{0, 0}, uint32(m.CoordinatorEpoch))
	b := Build(Producer{ID: m.ProducerID, Epoch: m.ProducerEpoch, Sequence: -1, Transactional: true},
		[]Record{{Timestamp: timestampMs, Key: key, Value: value}})
	b[atAttributes+1] |= controlBit
	return b.seal()
}

// Marker returns the transaction marker in b. There is none in a data batch, in
// a control batch of another kind, or in one that compaction has emptied.
func (b Batch) Marker() (m Marker, ok bool) {
	if !b.Control() {
		return Marker{}, false
	}
	plain := []byte(b[HeaderSize:])
	if b.Codec() != Uncompressed {
		var err error
		if plain, err = b.plain(maxMarkerBytes); err != nil {
			return Marker{}, false
		}
	}
	var r Record
	err := b.walk(plain, false, func(first Record) bool {
		r = first
		return false
	})
	if err != nil || len(r.Key) < 4 || len(r.Value) < 6 {
		return Marker{}, false
	}
	kind := int16At(r.Key, 2)
	if kind != abortType && kind != commitType {
		return Marker{}, false
	}
	return Marker{b.ProducerID(), b.ProducerEpoch(), int32At(r.Value, 2), kind == commitType}, true
}
