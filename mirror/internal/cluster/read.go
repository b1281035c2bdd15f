package cluster

// This file reads our own cluster as a client would, from whichever broker leads or coordinates.

import (
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
)

// Spans returns the offsets that consumers can read, up to the high watermark, of each partition of topics whose leader answers.
func (c *Client) Spans(ctx context.Context, topics []*intent.Topic) map[PartitionName]lifecycle.Span {
	const earliest, latest = -2, -1
	starts := c.listOffsets(ctx, topics, earliest)
	spans := map[PartitionName]lifecycle.Span{}
	for name, end := range c.listOffsets(ctx, topics, latest) {
		if start, ok := starts[name]; ok {
			spans[name] = lifecycle.Span{Start: start, End: max(start, end)}
		}
	}
	return spans
}

func (c *Client) listOffsets(ctx context.Context, topics []*intent.Topic, timestamp int64) map[PartitionName]int64 {
	offsets := map[PartitionName]int64{}
	for leader := range leadersOf(topics) {
		resp, err := c.host.Send(ctx, leader, listOffsetsRequest(topics, leader, timestamp))
		if err != nil {
			continue // Its partitions are missing from the result, which the caller reports.
		}
		for _, t := range resp.(*kmsg.ListOffsetsResponse).Topics {
			for _, p := range t.Partitions {
				if p.ErrorCode == 0 {
					offsets[PartitionName{t.Topic, p.Partition}] = p.Offset
				}
			}
		}
	}
	return offsets
}

func listOffsetsRequest(topics []*intent.Topic, leader int32, timestamp int64) *kmsg.ListOffsetsRequest {
	req := &kmsg.ListOffsetsRequest{ReplicaID: -1}
	for _, t := range topics {
		asked := kmsg.ListOffsetsRequestTopic{Topic: t.Name}
		for i, p := range t.Partitions {
			if p.Leader == leader {
				partition := kmsg.ListOffsetsRequestTopicPartition{Partition: int32(i), CurrentLeaderEpoch: -1, Timestamp: timestamp}
				asked.Partitions = append(asked.Partitions, partition)
			}
		}
		req.Topics = append(req.Topics, asked)
	}
	return req
}

// ReadBatches returns about maxBytes of a partition's batches, and at least one if there is any.
func (c *Client) ReadBatches(ctx context.Context, t *intent.Topic, index int32, offset int64, maxBytes int) ([]byte, error) {
	partition := kmsg.NewFetchRequestTopicPartition()
	partition.Partition = index
	partition.FetchOffset = offset
	partition.PartitionMaxBytes = int32(maxBytes)
	req := kmsg.NewPtrFetchRequest()
	req.Topics = []kmsg.FetchRequestTopic{{Topic: t.Name, TopicID: t.ID, Partitions: []kmsg.FetchRequestTopicPartition{partition}}}
	answer, err := c.host.Send(ctx, t.Partitions[index].Leader, req)
	if err != nil {
		return nil, err
	}
	resp := answer.(*kmsg.FetchResponse)
	if len(resp.Topics) == 0 {
		return nil, errors.Join(kerr.ErrorForCode(resp.ErrorCode), errors.New("the leader's answer leaves the partition out"))
	}
	fetched := resp.Topics[0].Partitions[0]
	return fetched.RecordBatches, kerr.ErrorForCode(fetched.ErrorCode)
}

// Commits returns all the offsets that some consumer groups, or share groups, have here.
func (c *Client) Commits(ctx context.Context, share bool, groups []string) ([]remote.Commit, error) {
	found, err := c.host.Send(ctx, c.host.ID(), &kmsg.FindCoordinatorRequest{CoordinatorKeys: groups})
	if err != nil {
		return nil, err
	}
	byCoordinator := map[int32][]string{}
	for _, coordinator := range found.(*kmsg.FindCoordinatorResponse).Coordinators {
		if err := kerr.ErrorForCode(coordinator.ErrorCode); err != nil {
			return nil, fmt.Errorf("find the coordinator of group %q: %w", coordinator.Key, err)
		}
		byCoordinator[coordinator.NodeID] = append(byCoordinator[coordinator.NodeID], coordinator.Key)
	}
	image := c.host.Image()
	nameOf := func(id [16]byte) string {
		if t := image.TopicByID(id); t != nil {
			return t.Name
		}
		return ""
	}
	var commits []remote.Commit
	for coordinator, groups := range byCoordinator {
		resp, err := c.host.Send(ctx, coordinator, remote.CommitsRequest(share, groups))
		if err != nil {
			return nil, err
		}
		if commits, err = remote.AppendCommits(commits, resp, nameOf); err != nil {
			return nil, err
		}
	}
	return commits, nil
}
