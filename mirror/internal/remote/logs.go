package remote

import (
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/protocol"
)

// ListOffsets takes these in place of a timestamp and of a replica id.
const (
	latest, earliest = -1, -2
	consumer         = -1
	debugger         = -2 // Is told the log's end rather than the high watermark.
)

// Offsets are the bounds of a partition on its leader.
type Offsets struct {
	Start, HighWatermark, End int64
	err                       error
}

// Offsets asks a partition's leader for its bounds. Concurrent calls share requests.
func (c *Client) Offsets(ctx context.Context, p Partition) (Offsets, error) {
	o, err := c.offsets.Do(ctx, p.Leader, p)
	if err == nil {
		err = o.err
	}
	if err != nil {
		return o, fmt.Errorf("ask source broker %d for offsets: %w", p.Leader, err)
	}
	return o, nil
}

// ErrNotListed means that one answer of the source did not show a topic. That alone does not make the topic deleted.
var ErrNotListed = protocol.Errorf(kerr.UnknownTopicOrPartition, "the source does not list the topic")

// Locate finds the leader of a partition of the topic that has the given id, and asks it for the partition's bounds.
func (c *Client) Locate(ctx context.Context, topic string, id protocol.UUID, index int32) (Partition, Offsets, error) {
	t, err := c.Topic(ctx, topic)
	if err != nil {
		return Partition{}, Offsets{}, err
	}
	if t.Missing() || t.Err == nil && !t.Is(id) {
		return Partition{}, Offsets{}, ErrNotListed
	}
	leader, err := t.Partition(index)
	if err != nil {
		return Partition{}, Offsets{}, err
	}
	offsets, err := c.Offsets(ctx, leader)
	return leader, offsets, err
}

func (c *Client) listOffsets(ctx context.Context, leader int32, parts []Partition) ([]Offsets, error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	var answers [3]map[partitionKey]kmsg.ListOffsetsResponseTopicPartition
	var asking errgroup.Group // At once, since each takes a round trip.
	for i, q := range []struct {
		replica int32
		time    int64
	}{{consumer, earliest}, {consumer, latest}, {debugger, latest}} {
		asking.Go(func() error {
			resp, err := request[*kmsg.ListOffsetsResponse](ctx, c.kafka.Broker(int(leader)), offsetsRequest(parts, q.replica, q.time))
			if err != nil {
				return err
			}
			answers[i] = map[partitionKey]kmsg.ListOffsetsResponseTopicPartition{}
			for _, t := range resp.Topics {
				for _, p := range t.Partitions {
					answers[i][partitionKey{t.Topic, p.Partition}] = p
				}
			}
			return nil
		})
	}
	if err := asking.Wait(); err != nil {
		return nil, err
	}
	all := make([]Offsets, len(parts))
	for i, p := range parts {
		o := &all[i]
		for j, field := range []*int64{&o.Start, &o.HighWatermark, &o.End} {
			answer, ok := answers[j][partitionKey{p.Topic, p.Index}]
			*field = answer.Offset
			if answer.ErrorCode != 0 {
				o.err = kerr.ErrorForCode(answer.ErrorCode)
			} else if !ok || answer.Offset < 0 {
				o.err = errors.New("its answer has no offset for the partition")
			}
		}
		o.End = max(o.End, o.HighWatermark)
		if o.err == nil && o.Start > o.HighWatermark {
			o.err = protocol.Errorf(kerr.OffsetNotAvailable, "it says that its log starts at %d, above its end at %d", o.Start, o.HighWatermark)
		}
	}
	return all, nil
}

type partitionKey struct {
	topic string
	index int32
}

func offsetsRequest(parts []Partition, replica int32, timestamp int64) *kmsg.ListOffsetsRequest {
	req := kmsg.NewPtrListOffsetsRequest()
	req.ReplicaID = replica
	topics := map[string]int{}
	asked := map[partitionKey]bool{}
	for _, p := range parts {
		if asked[partitionKey{p.Topic, p.Index}] { // Kafka refuses a partition that is named twice.
			continue
		}
		asked[partitionKey{p.Topic, p.Index}] = true
		i, ok := topics[p.Topic]
		if !ok {
			i = len(req.Topics)
			topics[p.Topic] = len(req.Topics)
			req.Topics = append(req.Topics, kmsg.ListOffsetsRequestTopic{Topic: p.Topic})
		}
		req.Topics[i].Partitions = append(req.Topics[i].Partitions,
			kmsg.ListOffsetsRequestTopicPartition{Partition: p.Index, CurrentLeaderEpoch: p.Epoch, Timestamp: timestamp, MaxNumOffsets: 1})
	}
	return req
}

// Find returns how far a local log agrees with a partition of the source, up to bound.
func (c *Client) Find(ctx context.Context, local logmatch.Log, p Partition, o Offsets, bound int64) (logmatch.Match, error) {
	if local.Start < local.End { // An empty log needs no reads, so it does not queue behind those that do.
		select {
		case c.searches <- struct{}{}:
			defer func() { <-c.searches }()
		case <-ctx.Done():
			return logmatch.Match{}, ctx.Err()
		}
	}
	return logmatch.Find(ctx, local, c.Log(p, o), bound)
}
