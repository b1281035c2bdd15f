package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// largeBatches is the size of most backlogs' batches, before compression.
const largeBatches = 128 << 10

// A shape describes a backlog.
type shape struct {
	topic, codec string
	recordBytes  int
	batchBytes   int
	partitions   int
	share        float64 // Of --backlog-mb.
}

func lz4Backlog() shape { return shape{"lz4", "lz4", 1000, largeBatches, 16, 1} }

// A backlog is a topic of the source that has been filled.
type backlog struct {
	shape
	records, bytes int64
}

// event returns JSON of about size bytes, which compresses about as business events do.
func event(random *rand.Rand, size int) []byte {
	states := []string{"created", "paid", "packed", "shipped", "delivered", "returned"}
	text := fmt.Appendf(nil, `{"order":"%016x","customer":%d,"state":%q,"at":%d,"lines":[`,
		random.Uint64(), random.IntN(1e6), states[random.IntN(len(states))], 17e11+random.Int64N(1e9))
	for len(text) < size-70 {
		text = fmt.Appendf(text, `{"sku":"SKU-%07d","quantity":%d,"cents":%d,"trace":"%012x"},`,
			random.IntN(1e7), 1+random.IntN(9), random.IntN(1e5), random.Int64N(1<<48))
	}
	return append(text, "{}]}"...)
}

func buildBatch(random *rand.Rand, codec string, recordBytes, count int) (batch.Batch, error) {
	events := make([]batch.Record, count)
	for i := range events {
		events[i] = batch.Record{Timestamp: time.Now().UnixMilli(), Key: fmt.Append(nil, random.IntN(1e6)), Value: event(random, recordBytes)}
	}
	return batch.Admit(batch.Build(batch.NoProducer(), events),
		batch.Rules{MaxBytes: math.MaxInt32, MaxBefore: math.MaxInt64, MaxAfter: math.MaxInt64, Codec: codec}, time.Now())
}

// produceEach writes one batch to each partition of a topic, all of which the broker leads.
func produceEach(ctx context.Context, conn *protocol.Conn, topic string, batches []batch.Batch) error {
	req := &kmsg.ProduceRequest{Version: 9, Acks: 1, TimeoutMillis: 60_000, Topics: []kmsg.ProduceRequestTopic{{Topic: topic}}}
	for i, b := range batches {
		req.Topics[0].Partitions = append(req.Topics[0].Partitions, kmsg.ProduceRequestTopicPartition{Partition: int32(i), Records: b})
	}
	resp, err := conn.Exchange(ctx, req)
	if err != nil {
		return err
	}
	for _, p := range resp.(*kmsg.ProduceResponse).Topics[0].Partitions {
		err = errors.Join(err, protocol.ErrorFor(p.ErrorCode, p.ErrorMessage))
	}
	return err
}

// load fills a topic of the source, once. It sends a few hundred distinct batches over and over, since no
// contender gains from a repeat and compressing gigabytes would take longer than copying them.
func (b *bench) load(s shape) (*backlog, error) {
	if err := b.needSource(); err != nil {
		return nil, err
	}
	if filled := b.source.loaded[s.topic]; filled != nil {
		return filled, nil
	}
	want := int64(s.share * float64(b.backlogMB) * 1e6)
	b.say("filling %s with %d MB", s.topic, want/1e6)
	random := rand.New(rand.NewPCG(1, 1))
	distinct := make([]batch.Batch, 251)
	for i := range distinct {
		var err error
		if distinct[i], err = buildBatch(random, s.codec, s.recordBytes, max(1, s.batchBytes/(s.recordBytes+20))); err != nil {
			return nil, err
		}
	}
	if err := b.createTopic(b.source.client, s.topic, s.partitions, nil); err != nil {
		return nil, err
	}
	conn, err := protocol.Dial(b.ctx, b.source.addr, protocol.ConnOptions{})
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	filled := &backlog{shape: s}
	next := make([]batch.Batch, s.partitions)
	for turn := 0; filled.bytes < want; {
		for i := range next {
			next[i] = distinct[turn%len(distinct)]
			turn++
			filled.records += int64(next[i].Count())
			filled.bytes += int64(len(next[i]))
		}
		if err := produceEach(b.ctx, conn, s.topic, next); err != nil {
			return nil, err
		}
	}
	syscall.Sync()
	b.source.loaded[s.topic] = filled
	return filled, nil
}
