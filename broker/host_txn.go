package broker

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker/internal/txn"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
)

const (
	// holderGrace lets a running application end a transaction that holds an offset, and holderWait bounds the wait for all of them.
	holderGrace = 2 * time.Second
	holderWait  = time.Minute
	holderPoll  = 50 * time.Millisecond
)

// AbortTransactions aborts every ongoing local transaction that includes any of the partitions, and lists their
// transactional ids. Make the partitions read-only first: then no transaction can join them, and their own markers are dropped.
// It works from any broker, follows coordinators that move until ctx ends or for a minute, and can be repeated.
func (h *Host) AbortTransactions(ctx context.Context, partitions []metadata.PartitionID) ([]string, error) {
	return h.txns.AbortTouching(ctx, partitions)
}

// AbortOffsetHolders returns once the transactions that now hold a group's offset in any of the partitions have ended. It aborts those
// that are still open after holderGrace, and lists their transactional ids. Until then nobody can read or replace such an offset.
func (h *Host) AbortOffsetHolders(ctx context.Context, partitions []metadata.PartitionID) ([]string, error) {
	var left []int64
	return h.endHolders(ctx, holderGrace, func(ctx context.Context) ([]int64, error) {
		holders, err := h.groups.Holders(ctx, partitions)
		if left != nil { // Running applications begin new ones without end.
			holders = slices.DeleteFunc(holders, func(producer int64) bool {
				_, heldBefore := slices.BinarySearch(left, producer)
				return !heldBefore
			})
		}
		left = holders
		return holders, err
	})
}

// endHolders calls find until it lists no producer. Once grace has passed, it aborts the transactions of those that are listed.
func (h *Host) endHolders(
	ctx context.Context, grace time.Duration, find func(context.Context) ([]int64, error),
) (aborted []string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, holderWait)
	defer cancel()
	for began := time.Now(); ; {
		producers, err := find(ctx)
		if err != nil || len(producers) == 0 {
			return aborted, err
		}
		if time.Since(began) >= grace {
			var ids []string
			ids, err = h.txns.AbortProducers(ctx, producers)
			aborted = append(aborted, ids...)
		}
		if err == nil && !sleep.For(ctx, holderPoll) {
			err = ctx.Err()
		}
		if err != nil {
			const format = "%d transaction(s) that hold a group's offset have not ended, such as that of producer %d: %w"
			return aborted, fmt.Errorf(format, len(producers), producers[0], err)
		}
	}
}

// DescribeTransaction renders a record of __transaction_state, which is in Kafka's binary format, and reports
// false for any other. It exists for kmirror dump-log, and may change.
func DescribeTransaction(topic string, key, value []byte) (string, bool) {
	if topic != txn.Topic {
		return "", false
	}
	return txn.Describe(key, value)
}
