package api

import (
	"io"
	"sync"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

// copyBytes is the size below which records are copied into a buffer, since a system call of their own would cost more.
const copyBytes = 16 << 10

// flushBytes is how much of a response is gathered before it is sent, so that many small partitions take little memory.
const flushBytes = 256 << 10

// A fetchResponse leaves its records in their files until it is sent.
type fetchResponse struct {
	*kmsg.FetchResponse
	records []storage.Slice // One for each partition, in order.
}

func (r *fetchResponse) add(a fetchResult) {
	if n := len(r.Topics); n == 0 || r.Topics[n-1].Topic != a.key.topic || r.Topics[n-1].TopicID != a.key.id {
		r.Topics = append(r.Topics, kmsg.FetchResponseTopic{Topic: a.key.topic, TopicID: a.key.id})
	}
	t := &r.Topics[len(r.Topics)-1]
	t.Partitions = append(t.Partitions, a.out)
	r.records = append(r.records, a.records)
}

// Release implements server.Streamed.
func (r *fetchResponse) Release() {
	for _, records := range r.records {
		records.Release()
	}
}

// AppendTo encodes the response with its records in it, for a caller that is not a connection.
func (r *fetchResponse) AppendTo(dst []byte) []byte {
	next := 0
	for _, t := range r.Topics {
		for i := range t.Partitions {
			var err error
			t.Partitions[i].RecordBatches, err = r.records[next].AppendTo([]byte{})
			if err != nil {
				t.Partitions[i].RecordBatches = []byte{}
				t.Partitions[i].ErrorCode = kerr.KafkaStorageError.Code
			}
			next++
		}
	}
	return r.FetchResponse.AppendTo(dst)
}

// A splice is records that go out after the frame's first at bytes.
type splice struct {
	at      int
	records storage.Slice
}

type frameWriter struct {
	flexible bool
	version  int16
	buf      []byte
	splices  []splice
	spliced  int    // The bytes of records in splices, which count toward the frame's size but are not in buf.
	gathered []byte // What is ready to be sent.
}

var frameWriters = sync.Pool{New: func() any { return new(frameWriter) }}

// Stream implements server.Streamed. It writes the same bytes as AppendTo.
func (r *fetchResponse) Stream(w io.Writer, head []byte) error {
	f := frameWriters.Get().(*frameWriter)
	defer frameWriters.Put(f)
	*f = frameWriter{flexible: r.IsFlexible(), version: r.Version, buf: append(f.buf[:0], head...), gathered: f.gathered[:0]}
	f.buf = kbin.AppendInt32(f.buf, r.ThrottleMillis)
	if r.Version >= 7 {
		f.buf = kbin.AppendInt32(kbin.AppendInt16(f.buf, r.ErrorCode), r.SessionID)
	}
	f.length(len(r.Topics))
	records := r.records
	for _, t := range r.Topics {
		switch {
		case r.Version >= 13:
			f.buf = append(f.buf, t.TopicID[:]...)
		case f.flexible:
			f.buf = kbin.AppendCompactString(f.buf, t.Topic)
		default:
			f.buf = kbin.AppendString(f.buf, t.Topic)
		}
		f.length(len(t.Partitions))
		for i := range t.Partitions {
			f.partition(&t.Partitions[i], records[i])
		}
		records = records[len(t.Partitions):]
		f.noTags()
	}
	f.noTags()
	protocol.SetFrameSize(f.buf, f.spliced)
	return f.send(w)
}

func (f *frameWriter) send(w io.Writer) (err error) {
	sent := 0
	for _, s := range f.splices {
		f.gathered = append(f.gathered, f.buf[sent:s.at]...)
		sent = s.at
		small := s.records.Len() < copyBytes
		if small {
			f.gathered, err = s.records.AppendTo(f.gathered)
		}
		if err == nil && (!small || len(f.gathered) >= flushBytes) {
			_, err = w.Write(f.gathered)
			f.gathered = f.gathered[:0]
		}
		if err == nil && !small {
			_, err = s.records.WriteTo(w)
		}
		if err != nil {
			return err
		}
	}
	f.gathered = append(f.gathered, f.buf[sent:]...)
	_, err = w.Write(f.gathered)
	return err
}

func (f *frameWriter) partition(p *kmsg.FetchResponseTopicPartition, records storage.Slice) {
	f.buf = kbin.AppendInt16(kbin.AppendInt32(f.buf, p.Partition), p.ErrorCode)
	f.buf = kbin.AppendInt64(kbin.AppendInt64(f.buf, p.HighWatermark), p.LastStableOffset)
	if f.version >= 5 {
		f.buf = kbin.AppendInt64(f.buf, p.LogStartOffset)
	}
	if p.AbortedTransactions == nil {
		f.length(-1)
	} else {
		f.length(len(p.AbortedTransactions))
	}
	for _, txn := range p.AbortedTransactions {
		f.buf = kbin.AppendInt64(kbin.AppendInt64(f.buf, txn.ProducerID), txn.FirstOffset)
		f.noTags()
	}
	if f.version >= 11 {
		f.buf = kbin.AppendInt32(f.buf, p.PreferredReadReplica)
	}
	f.length(records.Len())
	if records.Len() > 0 {
		f.splices = append(f.splices, splice{len(f.buf), records})
		f.spliced += records.Len()
	}
	if d := p.DivergingEpoch; f.flexible && d.EndOffset >= 0 {
		f.buf = append(f.buf, 1, 0, 13) // One tagged field: number 0, of 13 bytes.
		f.buf = kbin.AppendInt64(kbin.AppendInt32(f.buf, d.Epoch), d.EndOffset)
		f.noTags()
	} else {
		f.noTags()
	}
}

// length writes the length of an array or of bytes, where -1 stands for null.
func (f *frameWriter) length(n int) {
	if f.flexible {
		f.buf = kbin.AppendUvarint(f.buf, uint32(n+1))
	} else {
		f.buf = kbin.AppendInt32(f.buf, int32(n))
	}
}

func (f *frameWriter) noTags() {
	if f.flexible {
		f.buf = append(f.buf, 0)
	}
}
