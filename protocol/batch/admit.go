package batch

import (
	"cmp"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/budget"
)

// Rules are the topic settings that a produced batch must obey. Zero means
// zero, as it does in Kafka; math.MaxInt64 is no limit on timestamps.
type Rules struct {
	MaxBytes            int    // max.message.bytes
	MaxDecompressed     int    // max.decompressed.message.bytes; it can only lower the constant, for which 0 stands
	RequireKeys         bool   // The topic is compacted.
	LogAppendTime       bool   // message.timestamp.type
	MaxBefore, MaxAfter int64  // message.timestamp.{before,after}.max.ms
	Codec               string // compression.type; "producer" keeps the batch's own
	// Memory is what decompression draws on, or nil for no limit.
	Memory *budget.Budget
}

// Admit checks the records of one partition in a produce request as Kafka does,
// and returns the batch to append: produced itself, perhaps changed in place,
// unless it had to be recompressed. Errors carry Kafka's codes.
func Admit(produced []byte, r Rules, now time.Time) (Batch, error) {
	b, err := onlyBatch(produced)
	if err != nil {
		return nil, err
	}
	if err := r.checkHeader(b); err != nil {
		return nil, err
	}
	maxTimestamp, err := r.checkRecords(b, now.UnixMilli())
	if err != nil {
		return nil, err
	}
	if b, err = r.recompress(b); err != nil {
		return nil, err
	}
	if err := r.checkSize(b); err != nil {
		return nil, err
	}
	if r.LogAppendTime {
		b.setLogAppendTime(now.UnixMilli())
	} else if b.MaxTimestamp() != maxTimestamp || b.LogAppendTime() {
		// Retention and lookup by time trust the header, and some clients leave it unset.
		b[atAttributes+1] &^= logAppendTimeBit
		b.put64(atMaxTime, maxTimestamp)
		b.seal()
	}
	return b, nil
}

func (r Rules) maxDecompressed() int {
	return min(cmp.Or(r.MaxDecompressed, MaxDecompressed), MaxDecompressed)
}

// recompress returns b in the topic's codec.
func (r Rules) recompress(b Batch) (out Batch, err error) {
	for c := Uncompressed; c <= Zstd; c++ {
		if c == b.Codec() || c.String() != r.Codec {
			continue
		}
		err = b.withPlain(r.Memory, r.maxDecompressed(), func(plain []byte) (err error) {
			if c == Uncompressed && len(plain) > r.MaxBytes {
				return protocol.Errorf(kerr.MessageTooLarge, "the records have %d bytes, but max.message.bytes is %d", len(plain), r.MaxBytes)
			}
			out, err = b.withRecords(plain, c)
			return err
		})
		return out, err
	}
	return b, nil
}

func onlyBatch(produced []byte) (Batch, error) {
	b, rest, err := Next(produced)
	if errors.Is(err, ErrCorrupt) {
		return nil, protocol.Errorf(kerr.CorruptMessage, "%w", err)
	}
	if err != nil {
		return nil, protocol.Errorf(kerr.InvalidRecord, "a produce request needs one record batch per partition: %w", err)
	}
	if len(rest) > 0 {
		return nil, protocol.Errorf(kerr.InvalidRecord,
			"a produce request needs exactly one record batch per partition, but %d bytes follow the first", len(rest))
	}
	return b, nil
}

func (r Rules) checkSize(b Batch) error {
	if len(b) > r.MaxBytes {
		return protocol.Errorf(kerr.MessageTooLarge, "the batch has %d bytes, but max.message.bytes is %d", len(b), r.MaxBytes)
	}
	return nil
}

func (r Rules) checkHeader(b Batch) error {
	if b.BaseOffset() != 0 {
		return protocol.Errorf(kerr.InvalidRecord, "a produced batch must have base offset 0, not %d", b.BaseOffset())
	}
	if err := r.checkSize(b); err != nil {
		return err
	}
	if err := b.Check(); err != nil {
		return protocol.Errorf(kerr.CorruptMessage, "%w", err)
	}
	switch {
	case b.Count() <= 0 || int64(b.Count()) != b.EndOffset():
		return protocol.Errorf(kerr.InvalidRecord, "the batch counts %d records, but its last offset delta is %d", b.Count(), b.LastOffset())
	case b.Control():
		return protocol.Errorf(kerr.InvalidRecord, "clients may not write control batches")
	case b.has(deleteHorizonBit):
		return protocol.Errorf(kerr.InvalidRecord, "clients may not set a delete horizon")
	case b.ProducerID() >= 0 && b.BaseSequence() < 0:
		return protocol.Errorf(kerr.InvalidRecord, "producer %d sent the negative sequence number %d", b.ProducerID(), b.BaseSequence())
	case b.ProducerID() < 0 && b.Transactional():
		return protocol.Errorf(kerr.InvalidRecord, "the batch is transactional, but has no producer id")
	case b.LogAppendTime() && r.LogAppendTime:
		return protocol.Errorf(kerr.InvalidTimestamp, "only the broker may set the timestamp type LogAppendTime")
	}
	return nil
}

func (r Rules) checkRecords(b Batch, nowMs int64) (maxTimestamp int64, refusal error) {
	var i int64
	maxTimestamp = -1
	err := b.Skim(r.Memory, r.maxDecompressed(), func(rec Record) bool {
		switch {
		case rec.Offset != i:
			refusal = protocol.Errorf(kerr.InvalidRecord, "record %d has offset delta %d", i, rec.Offset)
		case r.RequireKeys && rec.Key == nil:
			refusal = protocol.Errorf(kerr.InvalidRecord, "record %d has no key, which a compacted topic requires", i)
		case r.LogAppendTime || rec.Timestamp == -1:
		case nowMs-rec.Timestamp > r.MaxBefore:
			refusal = protocol.Errorf(kerr.InvalidTimestamp,
				"record %d has timestamp %d, more than message.timestamp.before.max.ms (%d) before %d", i, rec.Timestamp, r.MaxBefore, nowMs)
		case rec.Timestamp-nowMs > r.MaxAfter:
			refusal = protocol.Errorf(kerr.InvalidTimestamp,
				"record %d has timestamp %d, more than message.timestamp.after.max.ms (%d) after %d", i, rec.Timestamp, r.MaxAfter, nowMs)
		}
		maxTimestamp = max(maxTimestamp, rec.Timestamp)
		i++
		return refusal == nil
	})
	if errors.Is(err, errTooLarge) {
		return 0, protocol.Errorf(kerr.MessageTooLarge, "%w", err)
	}
	if err != nil {
		return 0, protocol.Errorf(kerr.InvalidRecord, "%w", err)
	}
	return maxTimestamp, refusal
}
