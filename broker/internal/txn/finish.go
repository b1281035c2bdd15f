package txn

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/coord"
)

// slowMarkers is how long markers may fail before that is logged, once. It is longer than an election.
const slowMarkers = 30 * time.Second

// finish has a decided transaction's markers written, and then completes it. It gives up only when the shard
// is dropped, whereupon the next coordinator does the same.
func (c *Coordinator) finish(s *shard, id string, t transaction) {
	ctx := s.ctx
	// onShard returns nil once all that this very shard has applied is committed.
	onShard := func(decide func() ([]coord.Record, error)) error {
		return retryWithBackoff(ctx, func() error {
			return c.runtime.Write(ctx, s.index, func(current *shard) ([]coord.Record, error) {
				if current != s {
					return nil, kerr.NotCoordinator
				}
				return decide()
			})
		})
	}
	if onShard(func() ([]coord.Record, error) { return nil, nil }) != nil {
		return
	}
	marker := kmsg.WriteTxnMarkersRequestMarker{
		ProducerID: t.producer.id, ProducerEpoch: t.producer.epoch, Committed: t.state == prepareCommit,
		CoordinatorEpoch: s.epoch, TransactionVersion: t.version(),
	}
	owed := t.partitions
	began := time.Now()
	warned := false
	sendOwed := func() (err error) {
		owed, err = c.sendMarkers(ctx, marker, owed)
		if err != nil && !warned && time.Since(began) > slowMarkers {
			c.node.Logger().Warn("a transaction cannot end until its markers are written; still trying", "transactional_id", id, "error", err)
			warned = true
		}
		return err
	}
	if retryWithBackoff(ctx, sendOwed) != nil {
		return
	}
	written := false // A write whose commit failed has still been applied, and the next transaction may have begun.
	_ = onShard(func() ([]coord.Record, error) {
		if written {
			return nil, nil
		}
		if err := c.runtime.Room(s.index); err != nil {
			return nil, err
		}
		written = true
		return []coord.Record{t.complete(time.Now()).record(id)}, nil
	})
}

// sendMarkers asks each partition's leader once, and returns the partitions that still lack the marker, with a cause.
func (c *Coordinator) sendMarkers(
	ctx context.Context, m kmsg.WriteTxnMarkersRequestMarker, owed []partition,
) (left []partition, cause error) {
	byLeader, err := c.route(ctx, owed)
	if err != nil {
		return owed, err
	}
	var mu sync.Mutex
	var wg sync.WaitGroup
	for broker, partitions := range byLeader {
		wg.Go(func() {
			outcome := c.sendTo(ctx, broker, m, partitions)
			mu.Lock()
			defer mu.Unlock()
			for _, p := range partitions {
				if err := outcome(p); errors.Is(err, kerr.InvalidProducerEpoch) {
					// The log has seen a later epoch, so this transaction is over there, and no retry could change that.
					c.node.Logger().Warn("a partition is past a transaction's marker", "partition", p.String(), "producer_id", m.ProducerID)
				} else if err != nil {
					left = append(left, p)
					cause = fmt.Errorf("%s: %w", p, err)
				}
			}
		})
	}
	wg.Wait()
	return left, cause
}

// route groups partitions by leader, and leaves out those that have been deleted.
func (c *Coordinator) route(ctx context.Context, partitions []partition) (map[int32][]partition, error) {
	byLeader := map[int32][]partition{}
	caughtUp := false
	for _, p := range partitions {
		_, meta, err := c.node.Image().Partition(p.Topic, p.Index)
		if err != nil && !caughtUp { // The topic may be newer than our image, and not deleted.
			if err := c.node.Controller().CatchUp(ctx); err != nil {
				return nil, err
			}
			caughtUp = true
			_, meta, err = c.node.Image().Partition(p.Topic, p.Index)
		}
		if err == nil {
			byLeader[meta.Leader] = append(byLeader[meta.Leader], p)
		}
	}
	return byLeader, nil
}

func (c *Coordinator) sendTo(
	ctx context.Context, broker int32, m kmsg.WriteTxnMarkersRequestMarker, partitions []partition,
) func(partition) error {
	for topic, indexes := range byTopic(partitions) {
		m.Topics = append(m.Topics, kmsg.WriteTxnMarkersRequestMarkerTopic{Topic: topic, Partitions: indexes})
	}
	resp, err := c.node.Send(ctx, broker, &kmsg.WriteTxnMarkersRequest{Markers: []kmsg.WriteTxnMarkersRequestMarker{m}})
	if err != nil {
		return func(partition) error { return err }
	}
	codes := partitionCodes{}
	for _, marker := range resp.(*kmsg.WriteTxnMarkersResponse).Markers {
		for _, t := range marker.Topics {
			for _, p := range t.Partitions {
				codes[partition{t.Topic, p.Partition}] = p.ErrorCode
			}
		}
	}
	return codes.of
}

// partitionCodes are another broker's error codes.
type partitionCodes map[partition]int16

// of returns a partition's error. A partition that the response left out counts as failed.
func (v partitionCodes) of(p partition) error {
	if code, ok := v[p]; ok {
		return kerr.ErrorForCode(code)
	}
	return kerr.BrokerNotAvailable
}
