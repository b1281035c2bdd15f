package mirror

// This file reads our own cluster as a client would, from whichever broker leads or coordinates.

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/source"
)

// A span is the offsets that consumers can read.
type span struct{ start, end int64 }

// localSpans returns the span of each partition of topics whose leader gives one.
func (e *Extension) localSpans(ctx context.Context, topics []*topic) map[partitionName]span {
	const earliest, latest = -2, -1
	starts, spans := e.listLocal(ctx, topics, earliest), map[partitionName]span{}
	for name, end := range e.listLocal(ctx, topics, latest) {
		if start, ok := starts[name]; ok {
			spans[name] = span{start, max(start, end)}
		}
	}
	return spans
}

func (e *Extension) listLocal(ctx context.Context, topics []*topic, timestamp int64) map[partitionName]int64 {
	offsets := map[partitionName]int64{}
	for leader := range leadersOf(topics) {
		req := &kmsg.ListOffsetsRequest{ReplicaID: -1}
		for _, t := range topics {
			asked := kmsg.ListOffsetsRequestTopic{Topic: t.Name}
			for i, p := range t.Partitions {
				if p.Leader == leader {
					asked.Partitions = append(asked.Partitions, kmsg.ListOffsetsRequestTopicPartition{Partition: int32(i), CurrentLeaderEpoch: -1, Timestamp: timestamp})
				}
			}
			req.Topics = append(req.Topics, asked)
		}
		resp, err := e.host.Send(ctx, leader, req)
		if err != nil {
			continue // Its partitions are missing from the result, which the caller reports.
		}
		for _, t := range resp.(*kmsg.ListOffsetsResponse).Topics {
			for _, p := range t.Partitions {
				if p.ErrorCode == 0 {
					offsets[partitionName{t.Topic, p.Partition}] = p.Offset
				}
			}
		}
	}
	return offsets
}

// readLocal returns about maxBytes of a partition's batches, and at least one if there is any.
func (e *Extension) readLocal(ctx context.Context, t *topic, index int32, offset int64, maxBytes int) ([]byte, error) {
	p, req := kmsg.NewFetchRequestTopicPartition(), kmsg.NewPtrFetchRequest()
	p.Partition, p.FetchOffset, p.PartitionMaxBytes = index, offset, int32(maxBytes)
	req.Topics = []kmsg.FetchRequestTopic{{Topic: t.Name, TopicID: t.ID, Partitions: []kmsg.FetchRequestTopicPartition{p}}}
	answer, err := e.host.Send(ctx, t.Partitions[index].Leader, req)
	if err != nil {
		return nil, err
	}
	resp := answer.(*kmsg.FetchResponse)
	if len(resp.Topics) == 0 {
		return nil, errors.Join(kerr.ErrorForCode(resp.ErrorCode), errors.New("the leader's answer leaves the partition out"))
	}
	return resp.Topics[0].Partitions[0].RecordBatches, kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode)
}

// localCommits returns all the offsets that some groups have here.
func (e *Extension) localCommits(ctx context.Context, share bool, groups []string) (commits []source.Commit, err error) {
	found, err := e.host.Send(ctx, e.host.ID(), &kmsg.FindCoordinatorRequest{CoordinatorKeys: groups})
	if err != nil {
		return nil, err
	}
	byCoordinator := map[int32][]string{}
	for _, c := range found.(*kmsg.FindCoordinatorResponse).Coordinators {
		if err := kerr.ErrorForCode(c.ErrorCode); err != nil {
			return nil, fmt.Errorf("find the coordinator of group %q: %w", c.Key, err)
		}
		byCoordinator[c.NodeID] = append(byCoordinator[c.NodeID], c.Key)
	}
	image := e.host.Image()
	for coordinator, groups := range byCoordinator {
		resp, sendErr := e.host.Send(ctx, coordinator, source.CommitsRequest(share, groups))
		commits, err = source.AppendCommits(commits, resp, func(id [16]byte) string {
			if t := image.TopicByID(id); t != nil {
				return t.Name
			}
			return ""
		})
		if err = cmp.Or(sendErr, err); err != nil {
			return nil, err
		}
	}
	return commits, nil
}
