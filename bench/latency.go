package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	recordsPerSecond = 2000
	caughtUp         = 500 * time.Millisecond
)

func (b *bench) latency() error {
	if err := b.latencyOf("latency", "kmirror"); err != nil || b.kfake {
		return err
	}
	return b.latencyOf("latency", "mm2-prompt")
}

func (b *bench) latencyOf(name, contender string, consumerOpts ...kgo.Opt) error {
	if err := b.needSource(); err != nil {
		return err
	}
	topic := fmt.Sprint("live-", time.Now().UnixMilli())
	j := job{backlog: &backlog{shape: shape{topic: topic, codec: "uncompressed", partitions: 16}, records: 1}}
	var remove func()
	j.dir, remove = b.scratch(contender)
	defer remove()
	if err := b.createTopic(b.source.client, j.topic, j.partitions, nil); err != nil {
		return err
	}
	c, err := b.start(contender, j)
	defer c.stop()
	if err != nil {
		return err
	}
	// The source's own JVM needs the warm-up too, so every contender gets the same.
	sentBefore := sentOverLink()
	f, err := b.timeRecords(b.source.addr, c.addr, j.topic, b.window, consumerOpts...)
	if err == nil && b.inside != "" {
		f["times sent"] = (sentOverLink() - sentBefore) / float64(c.copied())
	}
	if err == nil {
		b.record(name, contender, f)
	}
	return err
}

// timeRecords produces 1 KB records at a steady rate, and measures from the source's acknowledgement of each to its
// arrival at a consumer of the copy. It measures for period, after as long again from when the copy has caught up.
func (b *bench) timeRecords(from, to, topic string, period time.Duration, consumerOpts ...kgo.Opt) (figures, error) {
	producer := newClient(from, kgo.ProducerBatchCompression(kgo.NoCompression()))
	defer producer.Close()
	consumer := newClient(to, append(consumerOpts,
		kgo.ConsumeTopics(topic), kgo.MetadataMaxAge(time.Second), kgo.ConsumeResetOffset(kgo.NewOffset().AtEnd()))...)
	defer consumer.Close()
	ctx, cancel := context.WithTimeout(b.ctx, 2*period+3*time.Minute)
	var wg sync.WaitGroup
	defer func() {
		cancel()
		wg.Wait()
	}()

	var mu sync.Mutex
	acknowledged, arrived := map[uint64]time.Time{}, map[uint64]time.Time{}
	wg.Go(func() {
		value := event(rand.New(rand.NewPCG(1, 1)), 1000)
		start := time.Now()
		for n := uint64(0); ctx.Err() == nil; n++ {
			time.Sleep(time.Until(start.Add(time.Duration(n) * time.Second / recordsPerSecond)))
			record := &kgo.Record{Topic: topic, Key: binary.BigEndian.AppendUint64(nil, n), Value: value}
			producer.Produce(ctx, record, func(_ *kgo.Record, err error) {
				if err == nil {
					now := time.Now()
					mu.Lock()
					acknowledged[n] = now
					mu.Unlock()
				}
			})
		}
	})
	for first := (time.Time{}); ctx.Err() == nil && (first.IsZero() || time.Since(first) < 2*period); {
		fetches := consumer.PollFetches(ctx)
		now := time.Now()
		if first.IsZero() {
			if slices.ContainsFunc(fetches.Records(), func(r *kgo.Record) bool { return now.Sub(r.Timestamp) < caughtUp }) {
				first = now
			}
		} else if now.Sub(first) > period {
			fetches.EachRecord(func(r *kgo.Record) { arrived[binary.BigEndian.Uint64(r.Key)] = now })
		}
	}
	mu.Lock()
	defer mu.Unlock()
	var millis []float64
	for n, at := range arrived {
		if sent, ok := acknowledged[n]; ok {
			millis = append(millis, max(0, at.Sub(sent).Seconds()*1000))
		}
	}
	if want := period.Seconds() * recordsPerSecond; float64(len(millis)) < want/2 {
		return nil, errors.Join(fmt.Errorf("only %d of about %.0f records arrived", len(millis), want), ctx.Err())
	}
	return figures{"ms p50": quantile(millis, 0.5), "ms p99": quantile(millis, 0.99)}, nil
}
