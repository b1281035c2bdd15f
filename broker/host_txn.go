package broker

import (
	"context"

	"github.com/kmirror/kmirror/broker/internal/txn"
	"github.com/kmirror/kmirror/broker/metadata"
)

// AbortTransactions aborts every ongoing local transaction that includes any of the partitions, and lists their
// transactional ids. Make the partitions read-only first: then no transaction can join them, and their own markers are dropped.
// It works from any broker, follows coordinators that move until ctx ends or for a minute, and can be repeated.
func (h *Host) AbortTransactions(ctx context.Context, partitions []metadata.PartitionID) ([]string, error) {
	return h.txns.AbortTouching(ctx, partitions)
}

// DescribeTransaction renders a record of __transaction_state, which is in Kafka's binary format, and reports
// false for any other. It exists for kmirror dump-log, and may change.
func DescribeTransaction(topic string, key, value []byte) (string, bool) {
	if topic != txn.Topic {
		return "", false
	}
	return txn.Describe(key, value)
}
