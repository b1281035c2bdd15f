package api

// This file serves the requests by which an operator moves partitions and looks after brokers.

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

func everyPartition(t *metadata.Topic) []int32 {
	indexes := make([]int32, len(t.Partitions))
	for i := range indexes {
		indexes[i] = int32(i)
	}
	return indexes
}

// electLeaders serves ElectLeaders v0-2. With no list it takes every partition, and leaves out those that need nothing.
func (h *handlers) electLeaders(ctx context.Context, who *protocol.Caller, req *kmsg.ElectLeadersRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.ElectLeadersResponse)
	topics := req.Topics
	refusal := h.AuthorizeCluster(who, kmsg.ACLOperationAlter)
	if req.ElectionType != 0 && req.ElectionType != 1 {
		refusal = cmp.Or(refusal, protocol.Errorf(kerr.InvalidRequest, "there is no election type %d", req.ElectionType))
	}
	ctx, cancel := h.adminContext(ctx, req.TimeoutMillis)
	defer cancel()
	if topics == nil && refusal == nil {
		refusal = h.Controller().CatchUp(ctx)
	}
	if topics == nil && refusal == nil {
		image := h.Image()
		for _, name := range image.TopicNames() {
			topics = append(topics, kmsg.ElectLeadersRequestTopic{Topic: name, Partitions: everyPartition(image.Topics[name])})
		}
	}
	resp.ErrorCode = protocol.Code(refusal)
	resp.Topics = make([]kmsg.ElectLeadersResponseTopic, len(topics))
	var list changeList
	var unclean []*metadata.Elect
	for i, topic := range topics {
		out := &resp.Topics[i]
		out.Topic = topic.Topic
		for _, index := range topic.Partitions {
			elect := &metadata.Elect{PartitionID: metadata.PartitionID{Topic: topic.Topic, Index: index}, Unclean: req.ElectionType == 1}
			if elect.Unclean && refusal == nil {
				unclean = append(unclean, elect)
			}
			list.add(metadata.Change{Elect: elect}, refusal, func(err error) {
				if req.Topics != nil || !errors.Is(err, kerr.ElectionNotNeeded) {
					out.Partitions = append(out.Partitions,
						kmsg.ElectLeadersResponseTopicPartition{Partition: index, ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)})
				}
			})
		}
	}
	h.AttachLogs(ctx, unclean)
	h.send(ctx, req.TimeoutMillis, list)
	return resp
}

// alterReassignments serves AlterPartitionReassignments v0-1. A null list of replicas cancels a move.
func (h *handlers) alterReassignments(ctx context.Context, who *protocol.Caller, req *kmsg.AlterPartitionAssignmentsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.AlterPartitionAssignmentsResponse)
	resp.AllowReplicationFactorChange = req.AllowReplicationFactorChange
	if err := h.AuthorizeCluster(who, kmsg.ACLOperationAlter); err != nil {
		resp.ErrorCode = protocol.Code(err)
		resp.ErrorMessage = protocol.Message(err)
		return resp
	}
	resp.Topics = make([]kmsg.AlterPartitionAssignmentsResponseTopic, len(req.Topics))
	var list changeList
	for i, topic := range req.Topics {
		out := &resp.Topics[i]
		out.Topic = topic.Topic
		for _, p := range topic.Partitions {
			move := &metadata.Reassign{
				PartitionID: metadata.PartitionID{Topic: topic.Topic, Index: p.Partition}, Replicas: p.Replicas,
				KeepCount: !req.AllowReplicationFactorChange,
			}
			list.add(metadata.Change{Reassign: move}, nil, func(err error) {
				out.Partitions = append(out.Partitions,
					kmsg.AlterPartitionAssignmentsResponseTopicPartition{
						Partition: p.Partition, ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err),
					})
			})
		}
	}
	h.send(ctx, req.TimeoutMillis, list)
	return resp
}

// listReassignments serves ListPartitionReassignments v0.
func (h *handlers) listReassignments(_ context.Context, who *protocol.Caller, req *kmsg.ListPartitionReassignmentsRequest) kmsg.Response {
	image := h.Image()
	resp := req.ResponseKind().(*kmsg.ListPartitionReassignmentsResponse)
	topics := req.Topics
	if err := h.AuthorizeCluster(who, kmsg.ACLOperationDescribe); err != nil {
		resp.ErrorCode = protocol.Code(err)
		resp.ErrorMessage = protocol.Message(err)
		return resp
	}
	if topics == nil {
		for _, name := range image.TopicNames() {
			topics = append(topics, kmsg.ListPartitionReassignmentsRequestTopic{Topic: name, Partitions: everyPartition(image.Topics[name])})
		}
	}
	for _, topic := range topics {
		out := kmsg.ListPartitionReassignmentsResponseTopic{Topic: topic.Topic}
		for _, index := range topic.Partitions {
			if _, p, err := image.Partition(topic.Topic, index); err == nil && p.Reassignment != nil {
				out.Partitions = append(out.Partitions, kmsg.ListPartitionReassignmentsResponseTopicPartition{
					Partition: index, Replicas: p.Replicas, AddingReplicas: p.Reassignment.Adding(), RemovingReplicas: p.Reassignment.Removing(),
				})
			}
		}
		if len(out.Partitions) > 0 {
			resp.Topics = append(resp.Topics, out)
		}
	}
	return resp
}

// unregisterBroker serves UnregisterBroker v0.
func (h *handlers) unregisterBroker(ctx context.Context, who *protocol.Caller, req *kmsg.UnregisterBrokerRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.UnregisterBrokerResponse)
	var list changeList
	list.add(metadata.Change{Unregister: &req.BrokerID}, h.AuthorizeCluster(who, kmsg.ACLOperationAlter), func(err error) {
		resp.ErrorCode = protocol.Code(err)
		resp.ErrorMessage = protocol.Message(err)
	})
	h.send(ctx, 0, list)
	return resp
}

// describeLogDirs serves DescribeLogDirs v1-4. With no list it describes every replica on this broker.
func (h *handlers) describeLogDirs(_ context.Context, who *protocol.Caller, req *kmsg.DescribeLogDirsRequest) kmsg.Response {
	image := h.Image()
	resp := req.ResponseKind().(*kmsg.DescribeLogDirsResponse)
	topics := req.Topics
	resp.ErrorCode = protocol.Code(h.AuthorizeCluster(who, kmsg.ACLOperationDescribe))
	if resp.ErrorCode != 0 {
		return resp
	}
	for _, dir := range h.Dirs() {
		out := kmsg.NewDescribeLogDirsResponseDir()
		out.Dir = dir.Path()
		if total, usable, err := dir.Space(); err == nil {
			out.TotalBytes, out.UsableBytes = total, usable
		}
		resp.Dirs = append(resp.Dirs, out)
	}
	if topics == nil {
		for _, name := range image.TopicNames() {
			topics = append(topics, kmsg.DescribeLogDirsRequestTopic{Topic: name, Partitions: everyPartition(image.Topics[name])})
		}
	}
	for _, topic := range topics {
		for _, index := range topic.Partitions {
			p, err := h.Replicas().Partition(topic.Topic, index)
			if err != nil {
				continue
			}
			log, err := p.Log()
			if err != nil {
				continue
			}
			dir := &resp.Dirs[slices.Index(h.Dirs(), p.Dir())]
			if n := len(dir.Topics); n == 0 || dir.Topics[n-1].Topic != topic.Topic {
				dir.Topics = append(dir.Topics, kmsg.DescribeLogDirsResponseDirTopic{Topic: topic.Topic})
			}
			t := &dir.Topics[len(dir.Topics)-1]
			t.Partitions = append(t.Partitions, kmsg.DescribeLogDirsResponseDirTopicPartition{Partition: index, Size: log.Size()})
		}
	}
	return resp
}
