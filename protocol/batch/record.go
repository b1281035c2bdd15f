package batch

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"iter"
)

// A Record is one record of a batch. A nil Value is a tombstone.
type Record struct {
	Offset, Timestamp int64
	Key, Value        []byte
	Headers           []Header
}

// A Header is one of a record's headers.
type Header struct {
	Key   string
	Value []byte
}

// Records yields the batch's records and, if they are malformed or expand past
// maxBytes, a final error. Keys and values may point into b, and are never reused.
func (b Batch) Records(maxBytes int) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		plain, err := b.plain(maxBytes)
		if err == nil {
			err = b.walk(plain, true, func(r Record) bool { return yield(r, nil) })
		}
		if err != nil {
			yield(Record{}, err)
		}
	}
}

// walk parses b's uncompressed records until visit returns false. Headers are
// always checked, but allocated only on request.
func (b Batch) walk(plain []byte, withHeaders bool, visit func(Record) bool) error {
	all := cursor{rest: plain}
	for i := range b.Count() {
		r, ok := b.parseRecord(all.bytes(), withHeaders)
		if !ok {
			return b.malformed(i)
		}
		if !visit(r) {
			return nil
		}
	}
	return b.checkEnd(len(all.rest))
}

// parseRecord reads what follows a record's length, and reports whether that is well formed.
func (b Batch) parseRecord(body []byte, withHeaders bool) (r Record, ok bool) {
	c := cursor{rest: body}
	c.take(1) // Attributes, unused.
	r.Timestamp = b.timestampAt(c.varint())
	r.Offset = b.BaseOffset() + c.varint()
	r.Key = c.bytes()
	r.Value = c.bytes()
	headers := c.varint()
	for ; headers > 0 && !c.bad; headers-- {
		key, value := c.bytes(), c.bytes()
		c.bad = c.bad || key == nil
		if withHeaders {
			r.Headers = append(r.Headers, Header{string(key), value})
		}
	}
	return r, !c.bad && headers >= 0 && len(c.rest) == 0
}

// timestampAt is the timestamp of a record that has the given delta.
func (b Batch) timestampAt(delta int64) int64 {
	if b.LogAppendTime() {
		return b.MaxTimestamp()
	}
	return b.firstTimestamp() + delta
}

func (b Batch) malformed(record int32) error {
	return fmt.Errorf("%w: record %d of %d is malformed", ErrCorrupt, record, b.Count())
}

// checkEnd judges the bytes that are left after the last record.
func (b Batch) checkEnd(extraBytes int) error {
	if extraBytes > 0 || b.Count() < 0 {
		return fmt.Errorf("%w: %d bytes follow the %d records that the header counts", ErrCorrupt, extraBytes, b.Count())
	}
	return nil
}

// A cursor reads a record's fields, and remembers whether any was out of bounds.
type cursor struct {
	rest []byte
	bad  bool
}

func (c *cursor) varint() int64 {
	v, n := binary.Varint(c.rest)
	if n <= 0 {
		c.bad = true
		return 0
	}
	c.rest = c.rest[n:]
	return v
}

func (c *cursor) take(n int64) []byte {
	if n > int64(len(c.rest)) {
		c.bad = true
		return nil
	}
	out := c.rest[:n:n]
	c.rest = c.rest[n:]
	return out
}

func (c *cursor) bytes() []byte {
	n := c.varint()
	if n < 0 {
		return nil
	}
	return c.take(n)
}

// An encoder gathers uncompressed records for the batch that header describes.
type encoder struct {
	header  Batch // Its count and maximum timestamp are kept up to date.
	records []byte
	body    []byte // Scratch space for one record, whose length must come before it.
}

func (e *encoder) add(r Record) {
	e.body = binary.AppendVarint(append(e.body[:0], 0), r.Timestamp-e.header.firstTimestamp())
	e.body = binary.AppendVarint(e.body, r.Offset-e.header.BaseOffset())
	e.body = appendBytes(appendBytes(e.body, r.Key), r.Value)
	e.body = binary.AppendVarint(e.body, int64(len(r.Headers)))
	for _, h := range r.Headers {
		e.body = append(binary.AppendVarint(e.body, int64(len(h.Key))), h.Key...)
		e.body = appendBytes(e.body, h.Value)
	}
	e.records = appendBytes(e.records, e.body)
	if e.header.Count() == 0 || r.Timestamp > e.header.MaxTimestamp() {
		e.header.put64(atMaxTime, r.Timestamp)
	}
	e.header.put32(atCount, e.header.Count()+1)
}

func appendBytes(dst, field []byte) []byte {
	if field == nil {
		return binary.AppendVarint(dst, -1)
	}
	return append(binary.AppendVarint(dst, int64(len(field))), field...)
}

// A Producer is who writes a batch, and the sequence number of its first record.
type Producer struct {
	ID            int64
	Epoch         int16
	Sequence      int32
	Transactional bool
}

// NoProducer is a writer that is not idempotent.
func NoProducer() Producer { return Producer{ID: -1, Epoch: -1, Sequence: -1} }

// Build returns an uncompressed batch of the records at offsets 0 to n-1.
func Build(p Producer, records []Record) Batch {
	h := make(Batch, HeaderSize)
	h[atMagic] = magic
	if p.Transactional {
		h[atAttributes+1] = transactionalBit
	}
	h.SetLeaderEpoch(-1)
	h.put32(atLastDelta, int32(len(records)-1))
	h.put64(atProducerID, p.ID)
	binary.BigEndian.PutUint16(h[atProducerEpoch:], uint16(p.Epoch))
	h.put32(atBaseSequence, p.Sequence)
	if len(records) > 0 {
		h.put64(atFirstTime, records[0].Timestamp)
	}
	const framingBytes = 16 // Of a record, roughly.
	size := 0
	for _, r := range records {
		size += framingBytes + len(r.Key) + len(r.Value)
	}
	e := encoder{header: h, records: make([]byte, HeaderSize, HeaderSize+size)}
	for i, r := range records {
		r.Offset = int64(i)
		e.add(r)
	}
	copy(e.records, h)
	return Batch(e.records).seal()
}

// Filter returns a new batch with the records that keep accepts, as a cleaner
// leaves it: the offset range, producer and codec stay, even with no record left.
// A deleteHorizon of zero or more is set on the batch unless it has one.
func (b Batch) Filter(keep func(Record) bool, deleteHorizon int64) (Batch, error) {
	e := encoder{header: bytes.Clone(b[:HeaderSize])}
	e.header.put32(atCount, 0)
	if deleteHorizon >= 0 && !b.has(deleteHorizonBit) {
		e.header[atAttributes+1] |= deleteHorizonBit
		e.header.put64(atFirstTime, deleteHorizon)
	}
	for r, err := range b.Records(MaxDecompressed) {
		if err != nil {
			return nil, err
		}
		if keep(r) {
			e.add(r)
		}
	}
	if e.header.Count() == 0 {
		e.header[atAttributes+1] &^= deleteHorizonBit
		e.header.put64(atFirstTime, -1)
		return e.header.withRecords(nil, Uncompressed)
	}
	return e.header.withRecords(e.records, b.Codec())
}

// BuildEmpty returns a batch that spans some offsets and has no record, as a cleaner leaves one.
func BuildEmpty(baseOffset int64, offsets int32) Batch {
	b := Build(NoProducer(), nil)
	b.SetBaseOffset(baseOffset)
	b.put32(atLastDelta, offsets-1)
	b.put64(atFirstTime, -1)
	b.put64(atMaxTime, -1)
	return b.seal()
}

// voidSequence marks a void. Clients pay no heed to the sequence of a batch that has no producer.
const voidSequence = -2

// BuildVoid returns an empty batch that also says that the records which its offsets once had were taken back.
func BuildVoid(baseOffset int64, offsets int32) Batch {
	b := BuildEmpty(baseOffset, offsets)
	b.put32(atBaseSequence, voidSequence)
	return b.seal()
}

// Void reports whether b is from BuildVoid.
func (b Batch) Void() bool {
	return b.Count() == 0 && b.ProducerID() < 0 && b.BaseSequence() == voidSequence
}
