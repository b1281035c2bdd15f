package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// fillEach makes topics, and writes one batch of count 1 KB records to each of their partitions.
func (b *bench) fillEach(addr string, topics []string, partitions, count int) error {
	client := newClient(addr)
	defer client.Close()
	conn, err := protocol.Dial(b.ctx, addr, protocol.ConnOptions{})
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	one, err := buildBatch(rand.New(rand.NewPCG(1, 1)), "uncompressed", 1000, count)
	for _, topic := range topics {
		if err == nil {
			err = b.createTopic(client, topic, partitions, nil)
		}
		if err == nil {
			err = produceEach(b.ctx, conn, topic, slices.Repeat([]batch.Batch{one}, partitions))
		}
	}
	return err
}

// recovery times a failover of 1,000 partitions, with the source dead, as the applications feel it.
func (b *bench) recovery() error {
	const topic, partitions = "recovery", 1000
	if err := b.needSource(); err != nil {
		return err
	}
	if err := b.fillEach(b.source.addr, []string{topic}, partitions, 2); err != nil {
		return err
	}
	var halfway kadm.Offsets
	for p := range int32(partitions) {
		halfway.AddOffset(topic, p, 1, -1)
	}
	commit := func() error { return kadm.NewClient(b.source.client).CommitAllOffsets(b.ctx, "app", halfway) }
	if err := b.await(time.Second, commit); err != nil {
		return err
	}
	dir, remove := b.scratch("recovery")
	defer remove()
	c, err := process.Start(b.ctx, process.Options{Dir: dir, Settings: map[string]string{"group.initial.rebalance.delay.ms": "0"}})
	if err != nil {
		return err
	}
	defer c.Close()
	if _, err = c.CreateMirror(b.ctx, "bench", map[string]string{"bootstrap.servers": b.source.addr}); err == nil {
		_, err = c.Mirrors(b.ctx, "--add", "--mirror", "bench", "--topic", topic)
	}
	client := newClient(c.Bootstrap())
	defer client.Close()
	if err != nil {
		return err
	}
	err = b.await(200*time.Millisecond, func() error {
		synced, err := kadm.NewClient(client).FetchOffsets(b.ctx, "app")
		synced.KeepFunc(func(o kadm.OffsetResponse) bool { return o.At == 1 })
		if n, _ := records(b.ctx, client, topic); n < 2*partitions || len(synced[topic]) < partitions {
			return errors.Join(err, errors.New("the records and the group's offsets have not all arrived"))
		}
		return nil
	})
	if err != nil {
		return err
	}
	b.closeSource()
	f, err := b.timeRecovery(c, topic)
	if err == nil {
		b.record("recovery of 1,000 partitions", "kmirror", f)
	}
	return err
}

func (b *bench) timeRecovery(c *process.Cluster, topic string) (figures, error) {
	start := time.Now()
	if _, err := c.Mirrors(b.ctx, "--remove", "--mirror", "bench", "--topic", topic); err != nil {
		return nil, err
	}
	removed := time.Since(start)
	var consumed, produced time.Duration
	var apps errgroup.Group
	apps.Go(func() error {
		consumer := newClient(c.Bootstrap(), kgo.ConsumerGroup("app"), kgo.ConsumeTopics(topic))
		defer consumer.Close()
		for b.ctx.Err() == nil {
			got := consumer.PollRecords(b.ctx, 1).Records()
			if len(got) > 0 && got[0].Offset == 0 {
				return fmt.Errorf("the group began partition %d at its start", got[0].Partition)
			}
			if len(got) > 0 {
				break
			}
		}
		consumed = time.Since(start)
		return b.ctx.Err()
	})
	apps.Go(func() error {
		producer := newClient(c.Bootstrap())
		defer producer.Close()
		err := producer.ProduceSync(b.ctx, &kgo.Record{Topic: topic}).FirstErr()
		produced = time.Since(start)
		return err
	})
	err := apps.Wait()
	return figures{
		"s --remove":                 removed.Seconds(),
		"s to first record":          consumed.Seconds(),
		"s to first acknowledgement": produced.Seconds(),
	}, err
}
