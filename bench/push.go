package main

// This file measures pushes into Apache Kafka.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/internal/process"
)

const (
	pushedTransactions = 2000
	pushRoundTrip      = 30 * time.Millisecond
)

// withKafka skips a case if there is no Java.
func withKafka(name string, run func(*bench) error) benchCase {
	return benchCase{name, func(b *bench) error {
		if b.kfake {
			b.say("skipping %s, which needs Apache Kafka", name)
			return nil
		}
		return run(b)
	}}
}

// pushBacklog has both contenders write to one Kafka, which a first push has warmed up.
func (b *bench) pushBacklog() (err error) {
	var j job
	if j.backlog, err = b.load(lz4Backlog()); err != nil {
		return err
	}
	dir, remove := b.scratch("target")
	defer remove()
	settings := map[string]string{"log.segment.delete.delay.ms": "0"}
	if j.target, err = apache.Start(b.ctx, apache.Options{Java: serverJVM(), Dir: dir, Settings: settings}); err != nil {
		return err
	}
	defer j.target.Close()
	client := newClient(j.target.Addr)
	defer client.Close()
	type turn struct{ name, contender string }
	turns := []turn{{"lz4 into a new Apache Kafka", "kmirror-push"}}
	for round := range b.rounds {
		if round == b.rounds/2 {
			turns = append(turns, turn{"lz4 into Apache Kafka", "mm2-tuned"})
		}
		turns = append(turns, turn{"lz4 into Apache Kafka", "kmirror-push"})
	}
	for _, turn := range turns {
		if err := b.timeCopy(turn.name, turn.contender, j, nil); err != nil {
			return fmt.Errorf("%s: %w", turn.contender, err)
		}
		if _, err := kadm.NewClient(client).DeleteTopic(b.ctx, j.topic); err != nil {
			return err
		}
	}
	return nil
}

// startPush has kmirror copy the backlog, which is not timed, and then push it. The Kafka that it writes to counts as its cost.
func (b *bench) startPush(c *runningCopy, j job) error {
	if err := b.startKmirror(c, j); err != nil {
		return err
	}
	err := b.await(pollInterval, func() error {
		if copied := c.copied(); copied < j.bytes {
			return fmt.Errorf("copied only %d of %d bytes", copied, j.bytes)
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := b.createPush(c, j.target, j.target.Addr); err != nil {
		return err
	}
	client := newClient(j.target.Addr)
	c.cleanups = append(c.cleanups, client.Close)
	c.copied = func() int64 {
		n, _ := records(b.ctx, client, j.topic) // The topic is not there at first.
		return int64(float64(n) / float64(j.records) * float64(j.bytes))
	}
	c.check = func() error { return b.actOnPush(c, "--verify", j.topic) }
	return b.actOnPush(c, "--add", j.topic)
}

// startTarget starts Apache Kafka behind a delay, which may be zero, and gives c's kmirror a mirror that pushes to it.
func (b *bench) startTarget(c *runningCopy, dir string, roundTrip time.Duration) (*apache.Broker, error) {
	addrs, err := loopback.FreeAddrs(1)
	if err != nil {
		return nil, err
	}
	advertised := addrs[0]
	if roundTrip > 0 {
		proxy, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		c.cleanups = append(c.cleanups, serveDelayed(proxy, addrs[0], roundTrip/2))
		advertised = proxy.Addr().String()
	}
	target, err := apache.Start(b.ctx, apache.Options{
		Java: serverJVM(), Dir: filepath.Join(dir, "target"), Addr: addrs[0],
		Settings: map[string]string{"advertised.listeners": "PLAINTEXT://" + advertised},
	})
	if err != nil {
		return nil, err
	}
	c.cleanups = append(c.cleanups, target.Close)
	return target, b.createPush(c, target, advertised)
}

func (b *bench) createPush(c *runningCopy, target *apache.Broker, address string) error {
	c.pids = append(c.pids, target.PID())
	_, err := c.cluster.CreateMirror(b.ctx, "push", map[string]string{"bootstrap.servers": address, "mirror.direction": "push"})
	return err
}

func (b *bench) actOnPush(c *runningCopy, action, topic string) error {
	_, err := c.cluster.Mirrors(b.ctx, action, "--mirror", "push", "--topic", topic)
	return err
}

// pushTransactions times backlogs of transactions that each have one record in every partition.
func (b *bench) pushTransactions() error {
	for _, roundTrip := range []time.Duration{0, pushRoundTrip} {
		if err := b.pushTransactionsAcross(roundTrip); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) pushTransactionsAcross(roundTrip time.Duration) (err error) {
	dir, remove := b.scratch("push")
	defer remove()
	c := new(runningCopy)
	defer c.stop()
	settings := map[string]string{"durable.acks.enable": "false"} // Only so that the backlog is written sooner.
	maps.Copy(settings, b.settings)
	if c.cluster, err = process.Start(b.ctx, process.Options{Dir: dir, Settings: settings}); err != nil {
		return err
	}
	c.cleanups = append(c.cleanups, c.cluster.Close)
	target, err := b.startTarget(c, dir, roundTrip)
	if err != nil {
		return err
	}
	onTarget := newClient(target.Addr)
	defer onTarget.Close()
	for _, partitions := range []int{16, 1} {
		topic := fmt.Sprint("transactions", partitions)
		if err := errors.Join(b.fillTransactions(c.cluster.Bootstrap(), topic, partitions), b.actOnPush(c, "--add", topic)); err != nil {
			return err
		}
		began := time.Now()
		before, _ := records(b.ctx, onTarget, topic)
		var pushed int64
		err := b.await(pollInterval, func() (err error) {
			pushed, err = records(b.ctx, onTarget, topic)
			if err == nil && pushed < int64(2*pushedTransactions*partitions) && time.Since(began) < b.window {
				return errors.New("the push goes on")
			}
			return err
		})
		perSecond := float64(pushed-before) / 2 / float64(partitions) / time.Since(began).Seconds()
		if err := errors.Join(err, b.actOnPush(c, "--pause", topic), b.actOnPush(c, "--verify", topic)); err != nil {
			return err
		}
		name := fmt.Sprintf("transactions in %d partition(s), %v round trip", partitions, roundTrip)
		b.record(name, "kmirror-push", figures{"transactions/s": perSecond})
	}
	return nil
}

func (b *bench) fillTransactions(addr, topic string, partitions int) error {
	producer := newClient(addr, kgo.TransactionalID(topic), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	defer producer.Close()
	defer context.AfterFunc(b.ctx, producer.Close)() // A record in flight ignores its context.
	err := b.createTopic(producer, topic, partitions, nil)
	for i := 0; i < pushedTransactions && err == nil; i++ {
		var all []*kgo.Record
		for p := range int32(partitions) {
			all = append(all, &kgo.Record{Topic: topic, Partition: p, Value: make([]byte, 100)})
		}
		err = errors.Join(producer.BeginTransaction(), producer.ProduceSync(b.ctx, all...).FirstErr())
		err = errors.Join(err, producer.EndTransaction(b.ctx, kgo.TryCommit))
	}
	return err
}

// pushFromHighOffset times the filling of the offsets below a log's start.
func (b *bench) pushFromHighOffset() error {
	const topic = "high"
	if err := b.startSourceTopicAt(topic, b.startOffset); err != nil {
		return err
	}
	dir, remove := b.scratch("push")
	defer remove()
	c := new(runningCopy)
	defer c.stop()
	if err := b.startKmirror(c, job{backlog: &backlog{shape: shape{topic: topic}}, dir: dir}); err != nil {
		return err
	}
	awaitRecord := func(addr string) error {
		client := newClient(addr)
		defer client.Close()
		return b.await(100*time.Millisecond, func() error {
			if end, err := records(b.ctx, client, topic); end <= b.startOffset {
				return errors.Join(err, fmt.Errorf("the log ends at offset %d", end))
			}
			return nil
		})
	}
	target, err := b.startTarget(c, dir, 0)
	if err = errors.Join(err, awaitRecord(c.addr)); err != nil {
		return err
	}
	began := time.Now()
	before := usageOf(c.pids...)
	if err := errors.Join(b.actOnPush(c, "--add", topic), awaitRecord(target.Addr)); err != nil {
		return err
	}
	f := figures{"s": time.Since(began).Seconds(), "CPU s": usageOf(c.pids...).cpuSeconds - before.cpuSeconds}
	b.record(fmt.Sprint("starting at offset ", b.startOffset), "kmirror-push", f)
	return b.actOnPush(c, "--verify", topic)
}

// startSourceTopicAt makes a topic whose one record has the given offset, by way of an empty segment of that name.
func (b *bench) startSourceTopicAt(topic string, offset int64) error {
	if err := b.needSource(); err != nil {
		return err
	}
	if err := b.createTopic(b.source.client, topic, 1, nil); err != nil {
		return err
	}
	b.source.kafka.Stop()
	dir := filepath.Join(b.source.kafka.DataDir, topic+"-0")
	old, err := filepath.Glob(filepath.Join(dir, "0*"))
	for _, name := range old {
		err = errors.Join(err, os.Remove(name))
	}
	err = errors.Join(err, os.WriteFile(filepath.Join(dir, fmt.Sprintf("%020d.log", offset)), nil, 0o600), b.source.kafka.Restart(b.ctx))
	if err != nil {
		return err
	}
	return b.source.client.ProduceSync(b.ctx, &kgo.Record{Topic: topic}).FirstErr()
}
