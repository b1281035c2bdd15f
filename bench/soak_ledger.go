package main

// This file is the soak's transactions. They are written on the primary, mirrored to the standby, and pushed from there to the target.

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/internal/workload"
)

const (
	// ledgerTopic has no retention, so that all of it can be checked at the end.
	ledgerTopic      = "ledger"
	ledgerPartitions = 2
	ledgerPause      = 100 * time.Millisecond
	// Every abortEvery-th transaction is aborted.
	abortEvery = 7
)

// ledgerCounts are what the writer was told. Each transaction has its number in every partition.
type ledgerCounts struct {
	committed int
	// outcomes has true for a commit and false for an abort, by number. One that a stop of the primary left open has neither.
	outcomes map[int]bool
}

func (r *soakRun) prepareLedger() error {
	err := r.createTopic(r.primary.client, ledgerTopic, ledgerPartitions, nil)
	push := map[string]string{"bootstrap.servers": r.target.Bootstrap(), "mirror.direction": "push"}
	_, pushErr := r.standby.CreateMirror(r.ctx, "push", push)
	return errors.Join(err, pushErr, r.act(r.standby, "--add", "out", ledgerTopic), r.act(r.standby, "--add", "push", ledgerTopic))
}

// transact writes transactions until ctx ends. After an error a new producer takes over, as in an application that restarts.
func (r *soakRun) transact(ctx context.Context) (ledgerCounts, error) {
	counts := ledgerCounts{outcomes: map[int]bool{}}
	newProducer := func() *kgo.Client {
		return newClient(r.primary.Bootstrap(), kgo.TransactionalID(ledgerTopic), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	}
	producer := newProducer()
	defer func() { producer.Close() }()
	worked := time.Now()
	for number := 1; sleep.For(ctx, ledgerPause); number++ {
		commit := number%abortEvery != 0
		if err := r.writeTransaction(producer, number, commit); err != nil {
			if time.Since(worked) > time.Minute {
				return counts, fmt.Errorf("no transaction has ended for a minute: %w", err)
			}
			producer.Close()
			producer = newProducer()
			continue
		}
		worked = time.Now()
		counts.outcomes[number] = commit
		if commit {
			counts.committed++
		}
	}
	return counts, r.writeTransaction(producer, 0, false) // So that none is left open.
}

func (r *soakRun) writeTransaction(producer *kgo.Client, number int, commit bool) error {
	var written []*kgo.Record
	for partition := range int32(ledgerPartitions) {
		written = append(written, &kgo.Record{Topic: ledgerTopic, Partition: partition, Value: []byte(strconv.Itoa(number))})
	}
	if err := producer.BeginTransaction(); err != nil {
		return err
	}
	if err := producer.ProduceSync(r.ctx, written...).FirstErr(); err != nil {
		return err
	}
	return producer.EndTransaction(r.ctx, kgo.TransactionEndTry(commit))
}

// checkLedger fails the ledger over and promotes its push. The target must then have each committed transaction whole, and no other.
func (r *soakRun) checkLedger(counts ledgerCounts) error {
	if err := r.awaitEqual(ledgerTopic); err != nil {
		return err
	}
	if err := errors.Join(r.act(r.standby, "--promote", "out", ledgerTopic), r.act(r.standby, "--promote", "push", ledgerTopic)); err != nil {
		return err
	}
	read, err := workload.ReadCommitted(r.ctx, r.target.Addrs(), ledgerTopic)
	if err != nil {
		return err
	}
	return counts.check(read[ledgerTopic])
}

func (c ledgerCounts) check(read []*kgo.Record) error {
	found := map[string]int{}
	for _, record := range read {
		found[string(record.Value)]++
	}
	for number, n := range found {
		if n != ledgerPartitions {
			return fmt.Errorf("transaction %s has %d records on the target", number, n)
		}
	}
	for number, committed := range c.outcomes {
		if present := found[strconv.Itoa(number)] > 0; present != committed {
			return fmt.Errorf("transaction %d: committed is %v, but its being on the target is %v", number, committed, present)
		}
	}
	return nil
}
