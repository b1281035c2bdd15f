package main

// This file measures what a failover that keeps transactions whole costs.

import (
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/workload"
	"github.com/kmirror/kmirror/mirror/admin"
)

// A standby is one kmirror at its defaults, with a mirror called "bench".
type standby struct {
	*bench
	cluster *process.Cluster
	mirrors *admin.Client
}

func (b *bench) rollback() error {
	for _, measure := range []func(*standby) error{(*standby).healthyRollback, (*standby).wideCut} {
		if err := b.withStandby(measure); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) withStandby(measure func(*standby) error) (err error) {
	if err := b.needSource(); err != nil {
		return err
	}
	dir, remove := b.scratch("rollback")
	defer remove()
	s := &standby{bench: b}
	if s.cluster, err = process.Start(b.ctx, process.Options{Dir: dir, Settings: b.settings}); err != nil {
		return err
	}
	defer s.cluster.Close()
	if s.mirrors, err = admin.New(admin.Config{Bootstrap: s.cluster.Bootstrap()}); err != nil {
		return err
	}
	if _, err := s.cluster.CreateMirror(b.ctx, "bench", map[string]string{"bootstrap.servers": b.source.addr}); err != nil {
		return err
	}
	return measure(s)
}

// cover adds topics, and waits until the plan covers them.
func (s *standby) cover(topics ...string) error {
	if _, err := s.mirrors.Add(s.ctx, "bench", topics, admin.AddOptions{}); err != nil {
		return err
	}
	return s.await(100*time.Millisecond, func() error {
		d, err := s.mirrors.Describe(s.ctx, "bench")
		if len(d.Plans) == 0 || len(d.Plans[0].Joining) > 0 {
			return errors.Join(err, errors.New("the plan does not cover every topic"))
		}
		return nil
	})
}

// healthyRollback samples the worst RPO under busy transactional applications. That is at least the age of the oldest commit that a
// failover would drop.
func (s *standby) healthyRollback() error {
	estate := workload.Estate{Prefix: "ledger-", Pause: 10 * time.Millisecond}
	if err := estate.Create(s.ctx, []string{s.source.addr}, 1); err != nil {
		return err
	}
	stop := estate.Start(s.ctx, []string{s.source.addr})
	defer func() { _ = stop() }() // They are interrupted in mid-transaction.
	if err := s.cover(estate.Topics()...); err != nil {
		return err
	}
	var seconds []float64
	for began := time.Now(); time.Since(began) < 3*s.window; time.Sleep(50 * time.Millisecond) {
		d, err := s.mirrors.Describe(s.ctx, "bench")
		if err != nil {
			return err
		}
		var worst time.Duration
		for _, p := range d.Partitions {
			worst = max(worst, p.RPO)
		}
		seconds = append(seconds, worst.Seconds())
	}
	s.record("rollback on a healthy link", "kmirror", figures{"s p50": quantile(seconds, 0.5), "s p99": quantile(seconds, 0.99)})
	return nil
}

// wideCut times a failover that drops transactions from each of 1,000 partitions, because a further one lacks its part.
func (s *standby) wideCut() error {
	const wide, lagging, partitions = "wide", "lagging", 1000
	if err := errors.Join(s.createTopic(s.source.client, wide, partitions, nil), s.createTopic(s.source.client, lagging, 1, nil)); err != nil {
		return err
	}
	producer := newClient(s.source.addr, kgo.TransactionalID(wide), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	defer producer.Close()
	copied := newClient(s.cluster.Bootstrap())
	defer copied.Close()
	transactions := int64(0)
	transact := func() error {
		batch := []*kgo.Record{{Topic: lagging, Value: make([]byte, 100_000)}}
		for p := range int32(partitions) {
			batch = append(batch, &kgo.Record{Topic: wide, Partition: p, Value: make([]byte, 1000)})
		}
		transactions++
		err := errors.Join(producer.BeginTransaction(), producer.ProduceSync(s.ctx, batch...).FirstErr())
		return errors.Join(err, producer.EndTransaction(s.ctx, kgo.TryCommit))
	}
	awaitCopy := func() error {
		return s.await(100*time.Millisecond, func() error {
			if n, err := records(s.ctx, copied, wide); n < 2*transactions*partitions {
				return errors.Join(err, errors.New("the transactions have not all arrived"))
			}
			return nil
		})
	}
	holdBack := func() error {
		rate := []kadm.AlterConfig{{Name: "mirror.replication.throttled.rate", Value: new("1")}}
		listed := []kadm.AlterConfig{{Name: "mirror.replication.throttled.replicas", Value: new("*")}}
		_, rateErr := kadm.NewClient(copied).AlterBrokerConfigs(s.ctx, rate)
		_, listedErr := kadm.NewClient(copied).AlterTopicConfigs(s.ctx, listed, lagging)
		return errors.Join(rateErr, listedErr)
	}
	cover := func() error { return s.cover(wide, lagging) }
	for _, step := range []func() error{transact, cover, holdBack, transact, awaitCopy, transact, transact, awaitCopy} {
		if err := step(); err != nil {
			return err
		}
	}
	s.closeSource()
	began := time.Now()
	result, err := s.mirrors.Remove(s.ctx, "bench", []string{wide}, admin.RemoveOptions{})
	took := time.Since(began)
	if err != nil {
		return err
	}
	for _, receipt := range result.Topics[0].Receipts {
		if receipt.RolledBackRecords == 0 {
			return fmt.Errorf("partition %d was not cut", receipt.Partition)
		}
	}
	s.record("a failover that cuts 1,000 partitions", "kmirror", figures{"s --remove": took.Seconds()})
	return nil
}
