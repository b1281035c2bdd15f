// Package workload runs two transactional applications for tests and benchmarks, and says what a failover has left of their work.
//
// The ledger's writers put each numbered transfer into Debits and Credits, and its number into the compacted Totals, in one
// transaction. The copier reads Debits, and writes each transfer to CopyA and CopyB exactly once.
package workload

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kmirror/kmirror/internal/sleep"
)

// The topics, each of which has an Estate's prefix before its name.
const (
	Debits  = "debits"
	Credits = "credits"
	Totals  = "totals"
	CopyA   = "copy-a"
	CopyB   = "copy-b"
)

const (
	partitions = 2
	writers    = 2
	// Every abortEvery-th transaction of a writer is aborted.
	abortEvery = 7
	aborted    = "aborted"
)

// An Estate is the applications' topics, group and settings.
type Estate struct {
	Prefix    string
	OlderFlow bool          // The producers keep to the flow before KIP-890.
	Pause     time.Duration // Between two transactions of one producer.
}

// Topics returns the names of all.
func (e Estate) Topics() []string {
	return []string{e.Prefix + CopyA, e.Prefix + CopyB, e.Prefix + Credits, e.Prefix + Debits, e.Prefix + Totals}
}

// Group is the copier's.
func (e Estate) Group() string { return e.Prefix + "copier" }

func (e Estate) options(addrs []string, more ...kgo.Opt) []kgo.Opt {
	opts := []kgo.Opt{
		kgo.SeedBrokers(addrs...),
		kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerLinger(0),
		kgo.DisableClientMetrics(),
		kgo.MetadataMinAge(10 * time.Millisecond),
		kgo.FetchMaxWait(50 * time.Millisecond),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.RetryBackoffFn(func(int) time.Duration { return 20 * time.Millisecond }),
		kgo.RequestRetries(500),
	}
	if e.OlderFlow {
		opts = append(opts, kgo.MaxVersions(kversion.V3_5_0()))
	}
	return append(opts, more...)
}

// Create makes the topics.
func (e Estate) Create(ctx context.Context, addrs []string, replicas int16) error {
	client, err := kgo.NewClient(e.options(addrs)...)
	if err != nil {
		return err
	}
	defer client.Close()
	for _, topic := range e.Topics() {
		var settings map[string]*string
		if topic == e.Prefix+Totals {
			settings = map[string]*string{"cleanup.policy": new("compact"), "segment.ms": new("100"), "min.cleanable.dirty.ratio": new("0")}
		}
		if _, err := kadm.NewClient(client).CreateTopic(ctx, partitions, replicas, settings, topic); err != nil {
			return fmt.Errorf("create %s: %w", topic, err)
		}
	}
	return nil
}

// Start runs the applications until stop is called, or the cluster is gone. Stop returns the first error of each.
func (e Estate) Start(ctx context.Context, addrs []string) (stop func() error) {
	ctx, cancel := context.WithCancel(ctx)
	failures := make([]error, writers+1)
	var running sync.WaitGroup
	for writer := range writers {
		running.Go(func() { failures[writer] = e.writeLedger(ctx, addrs, writer) })
	}
	running.Go(func() { failures[writers] = e.copyUntil(ctx, addrs, func(*kgo.Client) bool { return false }) })
	return sync.OnceValue(func() error {
		cancel()
		running.Wait()
		return errors.Join(failures...)
	})
}

// closeWith closes a client when ctx ends, or at the latest when the result is called. Nothing else ends a write that is under way.
func closeWith(ctx context.Context, closeClient func()) func() {
	once := sync.OnceFunc(closeClient)
	stop := context.AfterFunc(ctx, once)
	return func() {
		stop()
		once()
	}
}

func (e Estate) writeLedger(ctx context.Context, addrs []string, writer int) error {
	client, err := kgo.NewClient(e.options(addrs, kgo.WithContext(ctx), kgo.TransactionalID(fmt.Sprint(e.Prefix, "writer-", writer)))...)
	if err != nil {
		return err
	}
	defer closeWith(ctx, client.Close)()
	key := []byte(strconv.Itoa(writer))
	for attempt, transfer := 1, 0; sleep.For(ctx, e.Pause); attempt++ {
		commit := attempt%abortEvery != 0
		value := []byte(aborted)
		if commit {
			value = []byte(strconv.Itoa(transfer))
			transfer++
		}
		if err := client.BeginTransaction(); err != nil {
			return err
		}
		written := client.ProduceSync(ctx,
			&kgo.Record{Topic: e.Prefix + Debits, Partition: int32(attempt % partitions), Key: key, Value: value},
			&kgo.Record{Topic: e.Prefix + Credits, Partition: int32(attempt / partitions % partitions), Key: key, Value: value},
			&kgo.Record{Topic: e.Prefix + Totals, Partition: int32(writer % partitions), Key: key, Value: value})
		if err := written.FirstErr(); err != nil {
			return err
		}
		if err := client.EndTransaction(ctx, kgo.TransactionEndTry(commit)); err != nil {
			return err
		}
	}
	return nil
}

// copyUntil runs the copier until done, which is asked between transactions, reports true.
func (e Estate) copyUntil(ctx context.Context, addrs []string, done func(*kgo.Client) bool) error {
	session, err := kgo.NewGroupTransactSession(e.options(addrs, kgo.WithContext(ctx),
		kgo.TransactionalID(e.Group()), kgo.ConsumerGroup(e.Group()), kgo.ConsumeTopics(e.Prefix+Debits))...)
	if err != nil {
		return err
	}
	defer closeWith(ctx, session.Close)()
	for !done(session.Client()) {
		if !sleep.For(ctx, e.Pause) {
			return ctx.Err()
		}
		polling, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
		inputs := session.PollFetches(polling).Records()
		cancel()
		if len(inputs) == 0 {
			continue
		}
		if err := session.Begin(); err != nil {
			return err
		}
		var outputs []*kgo.Record
		for _, in := range inputs {
			for _, topic := range []string{CopyA, CopyB} {
				outputs = append(outputs, &kgo.Record{Topic: e.Prefix + topic, Partition: in.Partition, Key: in.Key, Value: in.Value})
			}
		}
		if err := session.ProduceSync(ctx, outputs...).FirstErr(); err != nil {
			return err
		}
		if _, err := session.End(ctx, kgo.TryCommit); err != nil {
			return err
		}
	}
	return nil
}
