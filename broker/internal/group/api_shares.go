package group

import (
	"cmp"
	"context"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// lagWait bounds asking leaders for their partitions' ends. Without an answer the lag is unknown.
const lagWait = 5 * time.Second

// describeShareOffsets serves DescribeShareGroupOffsets v0-1. Null topics mean all, and v1 adds the lag.
func (c *Coordinator) describeShareOffsets(
	ctx context.Context, who *protocol.Caller, req *kmsg.DescribeShareGroupOffsetsRequest,
) kmsg.Response {
	resp := &kmsg.DescribeShareGroupOffsetsResponse{}
	for _, asked := range req.Groups {
		d := kmsg.DescribeShareGroupOffsetsResponseGroup{GroupID: asked.GroupID}
		states := map[partition]ShareState{}
		err := c.runAs(ctx, who, kmsg.ACLOperationDescribe, asked.GroupID, func(s *shard) error {
			g := cmp.Or(s.groups[asked.GroupID], &group{})
			for p := range g.shares {
				if state := s.shareState(g, p); state != nil {
					states[p] = state.ShareState
				}
			}
			if asked.Topics == nil {
				for name, indexes := range s.visible(who, sortedPartitions(states)) {
					asked.Topics = append(asked.Topics, kmsg.DescribeShareGroupOffsetsRequestGroupTopic{Topic: name, Partitions: indexes})
				}
			}
			return nil
		})
		d.ErrorCode = protocol.Code(err)
		d.ErrorMessage = protocol.Message(err)
		if err == nil {
			var ends map[partition]int64
			if req.Version >= 1 {
				ends = c.endOffsets(ctx, sortedPartitions(states))
			}
			for _, t := range asked.Topics {
				d.Topics = append(d.Topics, c.describeShareTopic(who, t, states, ends))
			}
		}
		resp.Groups = append(resp.Groups, d)
	}
	return resp
}

func (c *Coordinator) describeShareTopic(who *protocol.Caller, asked kmsg.DescribeShareGroupOffsetsRequestGroupTopic,
	states map[partition]ShareState, ends map[partition]int64) kmsg.DescribeShareGroupOffsetsResponseGroupTopic {
	d := kmsg.DescribeShareGroupOffsetsResponseGroupTopic{Topic: asked.Topic}
	t, err := c.findTopic(c.env.image(), who, kmsg.ACLOperationDescribe, asked.Topic, nil)
	if err == nil && t != nil {
		d.TopicID = t.ID
	}
	for _, index := range asked.Partitions {
		p := partition{asked.Topic, index}
		answer := kmsg.DescribeShareGroupOffsetsResponseGroupTopicPartition{Partition: index, StartOffset: -1, Lag: -1,
			ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
		if state, ok := states[p]; ok && err == nil {
			answer.StartOffset = state.Start
			answer.LeaderEpoch = state.LeaderEpoch
			if end, known := ends[p]; known && state.Start >= 0 {
				answer.Lag = state.lag(end)
			}
		}
		d.Partitions = append(d.Partitions, answer)
	}
	return d
}

// endOffsets asks the leaders of sorted partitions for their high watermarks, and leaves out those that it cannot get.
func (c *Coordinator) endOffsets(ctx context.Context, partitions []partition) map[partition]int64 {
	ctx, cancel := context.WithTimeout(ctx, lagWait)
	defer cancel()
	image := c.env.image()
	asks := map[int32]*kmsg.ListOffsetsRequest{}
	for _, p := range partitions {
		_, meta, err := image.Partition(p.topic, p.index)
		if err != nil || meta.Leader == metadata.NoLeader {
			continue
		}
		req := cmp.Or(asks[meta.Leader], kmsg.NewPtrListOffsetsRequest())
		if n := len(req.Topics); n == 0 || req.Topics[n-1].Topic != p.topic {
			req.Topics = append(req.Topics, kmsg.ListOffsetsRequestTopic{Topic: p.topic})
		}
		last := &req.Topics[len(req.Topics)-1]
		last.Partitions = append(last.Partitions, kmsg.ListOffsetsRequestTopicPartition{
			Partition: p.index, CurrentLeaderEpoch: -1, Timestamp: -1,
		})
		asks[meta.Leader] = req
	}
	ends := map[partition]int64{}
	for leader, req := range asks {
		resp, err := c.node.Send(ctx, leader, req)
		if err != nil {
			continue
		}
		for _, t := range resp.(*kmsg.ListOffsetsResponse).Topics {
			for _, p := range t.Partitions {
				if p.ErrorCode == 0 {
					ends[partition{t.Topic, p.Partition}] = p.Offset
				}
			}
		}
	}
	return ends
}

// alterShareOffsets serves AlterShareGroupOffsets v0. The group must have no members, and is made if it does not exist.
func (c *Coordinator) alterShareOffsets(ctx context.Context, who *protocol.Caller, req *kmsg.AlterShareGroupOffsetsRequest) kmsg.Response {
	resp := &kmsg.AlterShareGroupOffsetsResponse{}
	in := c.commitList(who, kmsg.ACLOperationRead, req.GroupID)
	for _, t := range req.Topics {
		answer := kmsg.AlterShareGroupOffsetsResponseTopic{
			Topic: t.Topic, Partitions: make([]kmsg.AlterShareGroupOffsetsResponseTopicPartition, len(t.Partitions)),
		}
		take := in.topic(t.Topic, nil)
		before := len(in.commits)
		for i, p := range t.Partitions {
			answer.Partitions[i].Partition = p.Partition
			take(p.Partition, offset{offset: max(p.StartOffset, -1)}, &answer.Partitions[i].ErrorCode)
		}
		if len(in.commits) > before {
			answer.TopicID = in.commits[before].topicID
		}
		resp.Topics = append(resp.Topics, answer)
	}
	err := cmp.Or(in.refusal, checkGroupID(req.GroupID))
	if err == nil {
		err = in.checkCost(req.GroupID)
	}
	if err == nil {
		err = c.run(ctx, req.GroupID, func(s *shard) error { return s.alterShare(req.GroupID, in.commits) })
	}
	if err != nil {
		return &kmsg.AlterShareGroupOffsetsResponse{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
	}
	return resp
}

// deleteShareOffsets serves DeleteShareGroupOffsets v0. The group must have no members.
func (c *Coordinator) deleteShareOffsets(
	ctx context.Context, who *protocol.Caller, req *kmsg.DeleteShareGroupOffsetsRequest,
) kmsg.Response {
	resp := &kmsg.DeleteShareGroupOffsetsResponse{}
	topics := map[string]bool{}
	image := c.env.image()
	for _, asked := range req.Topics {
		t, err := c.findTopic(image, who, kmsg.ACLOperationRead, asked.Topic, nil)
		if err == nil && t == nil {
			err = metadata.UnknownTopic(asked.Topic)
		}
		answer := kmsg.DeleteShareGroupOffsetsResponseTopic{
			Topic: asked.Topic, ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err),
		}
		if err == nil {
			answer.TopicID = t.ID
			topics[t.Name] = true
		}
		resp.Topics = append(resp.Topics, answer)
	}
	var had map[string]bool
	err := c.changeAs(ctx, who, kmsg.ACLOperationDelete, req.GroupID, func(s *shard) (err error) {
		had, err = s.deleteShare(req.GroupID, topics)
		return cmp.Or(checkGroupID(req.GroupID), err)
	})
	if err != nil {
		return &kmsg.DeleteShareGroupOffsetsResponse{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
	}
	for i, t := range resp.Topics {
		if t.ErrorCode == 0 && !had[t.Topic] {
			resp.Topics[i].ErrorCode, resp.Topics[i].ErrorMessage = kerr.UnknownTopicOrPartition.Code, new("the group has no offsets for this topic")
		}
	}
	return resp
}
