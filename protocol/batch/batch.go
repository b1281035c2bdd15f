// Package batch is a zero-copy view of Kafka's record batches, format v2. It
// exists for the broker and its extensions, and may change.
//
// A batch is a 61-byte header and then its records, compressed as one:
//
//	 0 base offset    8 length           12 leader epoch    16 magic
//	17 CRC           21 attributes       23 last offset delta
//	27 first time    35 max time         43 producer id     51 producer epoch
//	53 base sequence 57 record count     61 records
//
// The CRC covers everything from the attributes on, so the base offset and the
// leader epoch can be stamped without touching it. Bad bytes give an error,
// never a panic, provided that the Batch came from this package.
package batch

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"iter"
	"math"
)

// HeaderSize is the size of a batch without records.
const HeaderSize = 61

const (
	atLength        = 8
	atLeaderEpoch   = 12 // The length field counts from here.
	atMagic         = 16
	atCRC           = 17
	atAttributes    = 21
	atLastDelta     = 23
	atFirstTime     = 27
	atMaxTime       = 35
	atProducerID    = 43
	atProducerEpoch = 51
	atBaseSequence  = 53
	atCount         = 57

	magic = 2

	// Bits in the low byte of the attributes.
	codecBits        = 0x07
	logAppendTimeBit = 0x08
	transactionalBit = 0x10
	controlBit       = 0x20
	deleteHorizonBit = 0x40
)

var (
	// ErrPartial means that the buffer ends inside a batch, as a fetch response may.
	ErrPartial = errors.New("incomplete record batch")
	// ErrOldFormat means a message set of format v0 or v1.
	ErrOldFormat = errors.New("records are older than format v2 (Kafka 0.11)")
	// ErrCorrupt means bytes that no Kafka writer produces.
	ErrCorrupt = errors.New("corrupt record batch")
)

// A Batch is the bytes of one record batch. Methods that only read the header
// also work on its first HeaderSize bytes.
type Batch []byte

// Peek checks the header at the front of buf and returns the size of the whole
// batch, of which buf need hold no more than the header.
func Peek(buf []byte) (size int, err error) {
	if len(buf) <= atMagic {
		return 0, ErrPartial
	}
	const smallestV0Message = 14
	length := int32At(buf, atLength)
	switch m := buf[atMagic]; {
	case m < magic && length >= smallestV0Message:
		return 0, fmt.Errorf("%w: found v%d", ErrOldFormat, m)
	case m > magic:
		return 0, fmt.Errorf("%w: unknown format v%d", ErrCorrupt, m)
	case length < HeaderSize-atLeaderEpoch || length > math.MaxInt32-atLeaderEpoch:
		return 0, fmt.Errorf("%w: impossible length %d", ErrCorrupt, length)
	case len(buf) < HeaderSize:
		return 0, ErrPartial
	}
	return atLeaderEpoch + int(length), nil
}

// Next splits the first batch from buf, without checking its CRC. On an error,
// rest is buf.
func Next(buf []byte) (b Batch, rest []byte, err error) {
	size, err := Peek(buf)
	if err != nil {
		return nil, buf, err
	}
	if size > len(buf) {
		return nil, buf, ErrPartial
	}
	return Batch(buf[:size:size]), buf[size:], nil
}

// All yields the whole batches of a buffer that is known to be well framed, and
// stops at a partial one.
func All(buf []byte) iter.Seq[Batch] {
	return func(yield func(Batch) bool) {
		for rest := buf; len(rest) >= HeaderSize; { // This is Next without its errors, since a mirror walks each batch several times.
			size := Batch(rest).Size()
			if rest[atMagic] != magic || size < HeaderSize || size > len(rest) || !yield(Batch(rest[:size:size])) {
				return
			}
			rest = rest[size:]
		}
	}
}

func int16At(b []byte, at int) int16 { return int16(binary.BigEndian.Uint16(b[at:])) }
func int32At(b []byte, at int) int32 { return int32(binary.BigEndian.Uint32(b[at:])) }
func int64At(b []byte, at int) int64 { return int64(binary.BigEndian.Uint64(b[at:])) }

func (b Batch) put32(at int, v int32) { binary.BigEndian.PutUint32(b[at:], uint32(v)) }
func (b Batch) put64(at int, v int64) { binary.BigEndian.PutUint64(b[at:], uint64(v)) }
func (b Batch) has(bit byte) bool     { return b[atAttributes+1]&bit != 0 }

// Size is the size of the whole batch according to its header.
func (b Batch) Size() int { return atLeaderEpoch + int(int32At(b, atLength)) }

// BaseOffset is the first offset that the batch covers.
func (b Batch) BaseOffset() int64 { return int64At(b, 0) }

// LastOffset is the last offset that the batch covers, even if compaction took that record.
func (b Batch) LastOffset() int64 { return b.BaseOffset() + int64(int32At(b, atLastDelta)) }

// EndOffset is LastOffset plus one.
func (b Batch) EndOffset() int64 { return b.LastOffset() + 1 }

// LeaderEpoch is the epoch of the leader that appended the batch.
func (b Batch) LeaderEpoch() int32 { return int32At(b, atLeaderEpoch) }

// CRC is the checksum in the header.
func (b Batch) CRC() uint32 { return uint32(int32At(b, atCRC)) }

// Count is the number of records. Compaction can make it zero.
func (b Batch) Count() int32 { return int32At(b, atCount) }

// Thinned reports whether the batch has fewer records than offsets, as after compaction.
func (b Batch) Thinned() bool { return int64(b.Count()) < b.EndOffset()-b.BaseOffset() }

// firstTimestamp is the time that records' timestamps are relative to.
func (b Batch) firstTimestamp() int64 { return int64At(b, atFirstTime) }

// MaxTimestamp is the largest timestamp of any record.
func (b Batch) MaxTimestamp() int64 { return int64At(b, atMaxTime) }

// ProducerID is negative unless the producer was idempotent.
func (b Batch) ProducerID() int64 { return int64At(b, atProducerID) }

// ProducerEpoch is the epoch of ProducerID.
func (b Batch) ProducerEpoch() int16 { return int16At(b, atProducerEpoch) }

// BaseSequence is the sequence number of BaseOffset, or -1.
func (b Batch) BaseSequence() int32 { return int32At(b, atBaseSequence) }

// LastSequence is the sequence number of LastOffset, or -1. Sequences wrap to zero.
func (b Batch) LastSequence() int32 {
	if b.BaseSequence() < 0 {
		return -1
	}
	return (b.BaseSequence() + int32At(b, atLastDelta)) & math.MaxInt32
}

// Codec is how the records are compressed.
func (b Batch) Codec() Codec { return Codec(b[atAttributes+1] & codecBits) }

// Transactional reports whether the batch belongs to a transaction.
func (b Batch) Transactional() bool { return b.has(transactionalBit) }

// Control reports whether the batch holds a marker rather than a user's records.
func (b Batch) Control() bool { return b.has(controlBit) }

// LogAppendTime reports whether MaxTimestamp stands for every record's timestamp.
func (b Batch) LogAppendTime() bool { return b.has(logAppendTimeBit) }

// DeleteHorizon is the time from which a cleaner may drop the batch's tombstones
// or marker, if a cleaner has set one.
func (b Batch) DeleteHorizon() (ms int64, ok bool) {
	return b.firstTimestamp(), b.has(deleteHorizonBit)
}

// SetBaseOffset moves the batch, in place.
func (b Batch) SetBaseOffset(offset int64) { b.put64(0, offset) }

// SetLeaderEpoch stamps the batch, in place.
func (b Batch) SetLeaderEpoch(epoch int32) { b.put32(atLeaderEpoch, epoch) }

// setLogAppendTime gives every record the timestamp ms and recomputes the CRC.
func (b Batch) setLogAppendTime(ms int64) {
	b[atAttributes+1] |= logAppendTimeBit
	b.put64(atMaxTime, ms)
	b.seal()
}

// Check compares the CRC with the contents. A mismatch wraps ErrCorrupt.
func (b Batch) Check() error {
	if got := b.checksum(); got != b.CRC() {
		return fmt.Errorf("%w: checksum %08x, header says %08x", ErrCorrupt, got, b.CRC())
	}
	return nil
}

// checksum computes the CRC. MakeTable costs nothing: it returns one shared table, which selects the CPU's instruction.
func (b Batch) checksum() uint32 {
	return crc32.Checksum(b[atAttributes:], crc32.MakeTable(crc32.Castagnoli))
}

// seal makes the length and the CRC match the contents.
func (b Batch) seal() Batch {
	b.put32(atLength, int32(len(b)-atLeaderEpoch))
	b.put32(atCRC, int32(b.checksum()))
	return b
}
