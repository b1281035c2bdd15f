package txn

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// abortWait bounds how long an abortOrder follows coordinators that move.
const abortWait = time.Minute

// An abortOrder names shards, and the partitions and producers whose transactions they are to abort.
type abortOrder struct {
	Shards     []int32
	Partitions []partition
	Producers  []int64 `json:",omitempty"` // In order.
}

var abortCall = node.Call[abortOrder, []string]{Key: protocol.CallAbortTransactions, Name: "AbortTransactions"}

// AbortTouching aborts every ongoing transaction that includes any of the partitions, on whichever broker, and
// lists their ids. It returns once the decisions are committed; the markers follow.
func (c *Coordinator) AbortTouching(ctx context.Context, ids []metadata.PartitionID) ([]string, error) {
	var partitions []partition
	for _, id := range ids {
		partitions = append(partitions, partition{id.Topic, id.Index})
	}
	return c.abortEverywhere(ctx, partitions, nil)
}

// AbortProducers is AbortTouching for the ongoing transactions of some producer ids, which must be in order.
func (c *Coordinator) AbortProducers(ctx context.Context, producers []int64) ([]string, error) {
	return c.abortEverywhere(ctx, nil, producers)
}

func (c *Coordinator) abortEverywhere(ctx context.Context, partitions []partition, producers []int64) (aborted []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, abortWait)
	defer cancel()
	if err := c.node.Controller().CatchUp(ctx); err != nil || c.node.Image().Topics[Topic] == nil {
		return nil, err
	}
	var mu sync.Mutex // Guards aborted. An attempt that fails may still have aborted some.
	failures := coord.Route(ctx, c.node.ForCoordinators(), coord.Request[error]{
		Topic:  Topic,
		Shards: coord.AllShards(c.node.ForCoordinators(), Topic),
		Send: func(ctx context.Context, leader int32, shards []int32) []error {
			found, err := abortCall.Send(ctx, c.node, leader, abortOrder{shards, partitions, producers})
			if err != nil {
				err = fmt.Errorf("abort the transactions of %s%v: %w", Topic, shards, err)
			}
			mu.Lock()
			defer mu.Unlock()
			aborted = append(aborted, found...)
			return slices.Repeat([]error{err}, len(shards))
		},
		Again: func(err error) bool { return err != nil },
	})
	for _, failure := range failures {
		err = cmp.Or(err, failure)
	}
	slices.Sort(aborted)
	return slices.Compact(aborted), err
}

func (c *Coordinator) abortHere(ctx context.Context, order abortOrder) (aborted []string, err error) {
	named := transaction{partitions: slices.SortedFunc(slices.Values(order.Partitions), comparePartitions)}
	for _, index := range order.Shards {
		err = cmp.Or(err, c.runtime.Write(ctx, index, func(s *shard) (records []coord.Record, _ error) {
			for id, t := range s.transactions {
				if t.state != ongoing {
					continue
				}
				_, ofProducer := slices.BinarySearch(order.Producers, t.producer.id)
				switch {
				case slices.ContainsFunc(t.partitions, named.has):
					c.node.Logger().Warn("aborting a transaction that wrote to a partition that is now read-only", "transactional_id", id)
				case ofProducer:
					c.node.Logger().Warn("aborting a transaction that holds an offset in a partition that is cut or closed", "transactional_id", id)
				default:
					continue
				}
				aborted = append(aborted, id)
				records = append(records, t.abandon(time.Now()).record(id))
			}
			return records, nil
		}))
	}
	return aborted, err
}
