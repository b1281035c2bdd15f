package pushplan

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/kmirror/kmirror/protocol/batch"
)

// A memoryLog is a partition in memory.
type memoryLog struct {
	start, end int64
	batches    []batch.Batch
	// aborted has the last offset of each aborted transaction.
	aborted map[Aborted]int64
	// visible is what a consumer sees at read_committed, by offset.
	visible map[int64]batch.Record
}

func newLog(start int64) *memoryLog {
	return &memoryLog{start: start, end: start, aborted: map[Aborted]int64{}, visible: map[int64]batch.Record{}}
}

func (l *memoryLog) put(b batch.Batch) batch.Batch {
	b = slices.Clone(b)
	b.SetBaseOffset(l.end)
	l.batches = append(l.batches, b)
	l.end = b.EndOffset()
	return b
}

// write appends "key=value" records, or tombstones for a bare key, in one batch.
func (l *memoryLog) write(p batch.Producer, texts ...string) {
	var records []batch.Record
	for _, text := range texts {
		r := batch.Record{Timestamp: 1000, Key: []byte(text[:1])}
		if len(text) > 1 {
			r.Value = []byte(text[2:])
		}
		records = append(records, r)
	}
	l.put(batch.Build(p, records))
}

func (l *memoryLog) mark(producer int64, commit bool) {
	l.put(batch.BuildMarker(batch.Marker{ProducerID: producer, Commit: commit}, 1000))
}

// reader gives at most some batches at a time.
func (l *memoryLog) reader(most func() int) Log {
	return Log{Start: l.start, End: l.end, Read: func(_ context.Context, offset int64) (c Chunk, _ error) {
		rest := l.batches
		for len(rest) > 0 && rest[0].EndOffset() <= offset {
			rest = rest[1:]
		}
		for _, b := range rest[:min(len(rest), most())] {
			c.Batches = append(c.Batches, b...)
		}
		for txn, last := range l.aborted {
			if last >= offset {
				c.Aborted = append(c.Aborted, txn)
			}
		}
		return c, nil
	}}
}

func (l *memoryLog) log() Log { return l.reader(func() int { return 3 }) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// randomLog has holes, sparse and empty batches, interleaved transactions, and a start that may lie inside a batch.
func randomLog(t *testing.T, random *rand.Rand) *memoryLog {
	l := newLog(int64(random.IntN(2) * random.IntN(40)))
	open := map[int64][]batch.Record{}
	first := map[int64]int64{}
	finish := func(producer int64) {
		commit := random.IntN(2) == 0
		l.mark(producer, commit)
		if !commit {
			l.aborted[Aborted{producer, first[producer]}] = l.end - 1
			for _, r := range open[producer] {
				delete(l.visible, r.Offset)
			}
		}
		delete(open, producer)
		delete(first, producer)
	}
	for range 1 + random.IntN(25) {
		producer := batch.Producer{ID: random.Int64N(4)}
		producer.Transactional = producer.ID > 1
		if _, isOpen := first[producer.ID]; isOpen && random.IntN(2) == 0 {
			finish(producer.ID)
			continue
		}
		if random.IntN(6) == 0 {
			l.end += random.Int64N(6)
		}
		b := l.put(randomBatch(t, random, producer))
		records, err := decode(b)
		check(t, err)
		for _, r := range records {
			l.visible[r.Offset] = r
		}
		if _, isOpen := first[producer.ID]; producer.Transactional && !isOpen {
			first[producer.ID] = b.BaseOffset()
		}
		open[producer.ID] = append(open[producer.ID], records...)
	}
	for producer := range int64(4) {
		if _, isOpen := first[producer]; isOpen {
			finish(producer)
		}
	}
	l.start = min(l.start+random.Int64N(3), l.end-1)
	for offset := range l.start {
		delete(l.visible, offset)
	}
	return l
}

func randomBatch(t *testing.T, random *rand.Rand, p batch.Producer) batch.Batch {
	records := make([]batch.Record, 1+random.IntN(5))
	for i := range records {
		records[i] = batch.Record{Timestamp: random.Int64N(1e6), Key: fmt.Append(nil, random.Uint32()), Value: []byte("v")}
		if random.IntN(4) == 0 {
			records[i].Value = nil
			records[i].Headers = []batch.Header{{Key: "h"}}
		}
	}
	if random.IntN(40) == 0 {
		records[0].Value = make([]byte, rawBytes)
	}
	b := batch.Build(p, records)
	var err error
	switch random.IntN(6) {
	case 0:
		b, err = b.Filter(func(batch.Record) bool { return random.IntN(2) == 0 }, random.Int64N(3)-1)
	case 1:
		b, err = b.Compress(batch.Snappy)
	case 2:
		b, err = batch.Admit(b, batch.Rules{MaxBytes: 1 << 20, LogAppendTime: true}, time.UnixMilli(random.Int64N(1e6)))
	}
	check(t, err)
	return b
}
