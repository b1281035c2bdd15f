package batch

import (
	"bytes"
	"encoding/binary"
)

// Reissue returns a copy of a data batch as p would produce it outside a transaction. The records keep their bytes.
func (b Batch) Reissue(p Producer) Batch {
	out := Batch(bytes.Clone(b))
	out.SetBaseOffset(0)
	out.SetLeaderEpoch(-1)
	out[atAttributes+1] &^= transactionalBit
	out.put64(atProducerID, p.ID)
	binary.BigEndian.PutUint16(out[atProducerEpoch:], uint16(p.Epoch))
	out.put32(atBaseSequence, p.Sequence)
	return out.seal()
}

// Compress returns an uncompressed batch in a codec.
func (b Batch) Compress(c Codec) (Batch, error) {
	if c == Uncompressed {
		return b, nil
	}
	return b.withRecords(b[HeaderSize:], c)
}

// SameRecords reports whether two data batches hold the same records in the same bytes, whoever produced them.
func (b Batch) SameRecords(other Batch) bool {
	return b.BaseOffset() == other.BaseOffset() && b.Codec() == other.Codec() && b.LogAppendTime() == other.LogAppendTime() &&
		bytes.Equal(b[atLastDelta:atProducerID], other[atLastDelta:atProducerID]) && bytes.Equal(b[atCount:], other[atCount:])
}
