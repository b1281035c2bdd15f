package api

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// reserved reports whether a name is that of a coordinator's topic, which may not exist yet.
func (h *handlers) reserved(name string) bool {
	for _, c := range h.Coordinators {
		if c.Topic == name && name != "" {
			return true
		}
	}
	return false
}

func (h *handlers) authorizeCreate(who *protocol.Caller, name string) error {
	if h.AuthorizeCluster(who, kmsg.ACLOperationCreate) == nil {
		return nil
	}
	return h.AuthorizeTopic(who, kmsg.ACLOperationCreate, name)
}

func namedTwice(times int, name string) error {
	if times > 1 {
		return protocol.Errorf(kerr.InvalidRequest, "the request names %q more than once", name)
	}
	return nil
}

// createTopics serves CreateTopics v2-7. From version 5 the answer describes the topic.
func (h *handlers) createTopics(ctx context.Context, who *protocol.Caller, req *kmsg.CreateTopicsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.CreateTopicsResponse)
	resp.Topics = make([]kmsg.CreateTopicsResponseTopic, 0, len(req.Topics))
	times := counts(req.Topics, func(t kmsg.CreateTopicsRequestTopic) string { return t.Topic })
	var list changeList
	described := createdSettings{}
	for _, topic := range req.Topics {
		if times[topic.Topic] == 0 {
			continue // A name that is given twice is answered once.
		}
		resp.Topics = append(resp.Topics, kmsg.NewCreateTopicsResponseTopic())
		out := &resp.Topics[len(resp.Topics)-1]
		create, err := h.newTopic(topic)
		err = cmp.Or(namedTwice(times[topic.Topic], topic.Topic), h.authorizeCreate(who, topic.Topic), err)
		times[topic.Topic] = 0
		list.add(metadata.Change{CreateTopic: create, ValidateOnly: req.ValidateOnly}, err, func(err error) {
			out.Topic = topic.Topic
			out.ErrorCode = protocol.Code(err)
			out.ErrorMessage = protocol.Message(err)
			if err == nil {
				h.describeCreated(who, create, described, out)
			}
		})
	}
	h.send(ctx, req.TimeoutMillis, list)
	return resp
}

func (h *handlers) newTopic(topic kmsg.CreateTopicsRequestTopic) (*metadata.CreateTopic, error) {
	c := &metadata.CreateTopic{
		Name: topic.Topic, ID: protocol.NewUUID(), Partitions: int(topic.NumPartitions), ReplicationFactor: int(topic.ReplicationFactor),
		Configs: map[string]string{},
	}
	if h.reserved(c.Name) && h.Image().Topics[c.Name] == nil {
		return nil, protocol.Errorf(kerr.InvalidRequest, "topic %q is a coordinator's, and the broker creates it at first use", c.Name)
	}
	for _, config := range topic.Configs {
		if config.Value == nil {
			return nil, protocol.Errorf(kerr.InvalidConfig, "setting %s has no value", config.Name)
		}
		c.Configs[config.Name] = *config.Value
	}
	if err := h.checkTopicSettings(nil, metadata.Edit{Set: c.Configs}); err != nil {
		return nil, err
	}
	if len(topic.ReplicaAssignment) == 0 {
		if c.Partitions == -1 {
			c.Partitions = h.Config().Topics.Partitions
		}
		if c.ReplicationFactor == -1 {
			c.ReplicationFactor = h.Config().Topics.ReplicationFactor
		}
		return c, nil
	}
	if c.Partitions != -1 || c.ReplicationFactor != -1 {
		return nil, protocol.Errorf(kerr.InvalidRequest, "with an assignment, the partition count and replication factor must both be -1")
	}
	byIndex := map[int32][]int32{}
	for _, a := range topic.ReplicaAssignment {
		byIndex[a.Partition] = a.Replicas
	}
	for i, index := range slices.Sorted(maps.Keys(byIndex)) {
		if int(index) != i || len(byIndex) != len(topic.ReplicaAssignment) {
			return nil, protocol.Errorf(kerr.InvalidReplicaAssignment, "the assignment must name each partition from 0 up exactly once")
		}
		c.Assignment = append(c.Assignment, byIndex[index])
	}
	c.Partitions = len(c.Assignment)
	c.ReplicationFactor = len(c.Assignment[0])
	return c, nil
}

// createdSettings holds a request's descriptions of new topics, which those with the same settings share.
type createdSettings map[ownSettings][]kmsg.CreateTopicsResponseTopicConfig

func (h *handlers) describeCreated(
	who *protocol.Caller, c *metadata.CreateTopic, seen createdSettings, out *kmsg.CreateTopicsResponseTopic,
) {
	out.TopicID = c.ID
	if err := h.AuthorizeTopic(who, kmsg.ACLOperationDescribeConfigs, c.Name); err != nil {
		out.ConfigErrorCode = protocol.Code(err)
		return
	}
	out.NumPartitions = int32(c.Partitions)
	out.ReplicationFactor = int16(c.ReplicationFactor)
	key := ownSettingsOf(kmsg.ConfigResourceTypeTopic, c.Configs)
	if seen[key] == nil {
		for _, s := range h.describeSettings(h.ConfigResources[kmsg.ConfigResourceTypeTopic], c.Configs) {
			seen[key] = append(seen[key], kmsg.CreateTopicsResponseTopicConfig{
				Name: s.Name, Value: s.Value, ReadOnly: s.ReadOnly, Source: int8(s.Source), IsSensitive: s.IsSensitive,
			})
		}
	}
	out.Configs = seen[key]
}

// deleteTopics serves DeleteTopics v1-6. Version 6 names a topic by name or by id.
func (h *handlers) deleteTopics(ctx context.Context, who *protocol.Caller, req *kmsg.DeleteTopicsRequest) kmsg.Response {
	ctx, cancel := h.adminContext(ctx, req.TimeoutMillis)
	defer cancel()
	catchUp := h.catchUpOnce(ctx)
	resp := req.ResponseKind().(*kmsg.DeleteTopicsResponse)
	topics := req.Topics
	for _, name := range req.TopicNames {
		topics = append(topics, kmsg.DeleteTopicsRequestTopic{Topic: &name})
	}
	label := func(t kmsg.DeleteTopicsRequestTopic) string {
		if t.Topic != nil {
			return *t.Topic
		}
		return "id " + protocol.UUID(t.TopicID).String()
	}
	times := counts(topics, label)
	resp.Topics = make([]kmsg.DeleteTopicsResponseTopic, 0, len(topics))
	var list changeList
	for _, topic := range topics {
		if times[label(topic)] == 0 {
			continue
		}
		resp.Topics = append(resp.Topics, kmsg.DeleteTopicsResponseTopic{Topic: topic.Topic, TopicID: topic.TopicID})
		out := &resp.Topics[len(resp.Topics)-1]
		t, err := h.doomedTopic(who, req.Version, topic)
		if err == nil || errors.Is(err, kerr.UnknownTopicOrPartition) || errors.Is(err, kerr.UnknownTopicID) {
			// The topic may just have been created, or created anew, through another broker.
			if err = catchUp(); err == nil {
				t, err = h.doomedTopic(who, req.Version, topic)
			}
		}
		var change metadata.Change
		if err = cmp.Or(namedTwice(times[label(topic)], label(topic)), err); err == nil {
			out.Topic = new(t.Name)
			out.TopicID = t.ID
			change.DeleteTopic = &metadata.DeleteTopic{Name: t.Name, LocalID: t.LocalID}
		}
		times[label(topic)] = 0
		list.add(change, err, func(err error) {
			out.ErrorCode = protocol.Code(err)
			out.ErrorMessage = protocol.Message(err)
		})
	}
	h.send(ctx, req.TimeoutMillis, list)
	return resp
}

func (h *handlers) doomedTopic(who *protocol.Caller, version int16, topic kmsg.DeleteTopicsRequestTopic) (*metadata.Topic, error) {
	switch disabled := !h.Config().Topics.Delete; {
	case disabled && version < 3:
		return nil, kerr.InvalidRequest
	case disabled:
		return nil, protocol.Errorf(kerr.TopicDeletionDisabled, "delete.topic.enable is false")
	case (topic.Topic != nil) == metadata.HasID(topic.TopicID):
		return nil, protocol.Errorf(kerr.InvalidRequest, "give either a topic's name or its id")
	case topic.Topic != nil:
		return h.topicNamed(h.Image(), who, kmsg.ACLOperationDelete, *topic.Topic)
	}
	return h.TopicWithID(h.Image(), who, kmsg.ACLOperationDelete, topic.TopicID)
}

// createPartitions serves CreatePartitions v0-3.
func (h *handlers) createPartitions(ctx context.Context, who *protocol.Caller, req *kmsg.CreatePartitionsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.CreatePartitionsResponse)
	resp.Topics = make([]kmsg.CreatePartitionsResponseTopic, len(req.Topics))
	times := counts(req.Topics, func(t kmsg.CreatePartitionsRequestTopic) string { return t.Topic })
	var list changeList
	for i, topic := range req.Topics {
		alter := &metadata.AlterTopic{Name: topic.Topic, Partitions: cmp.Or(int(topic.Count), -1)}
		for _, a := range topic.Assignment {
			alter.Assignment = append(alter.Assignment, a.Replicas)
		}
		err := cmp.Or(namedTwice(times[topic.Topic], topic.Topic), h.AuthorizeTopic(who, kmsg.ACLOperationAlter, topic.Topic))
		list.add(metadata.Change{AlterTopic: alter, ValidateOnly: req.ValidateOnly}, err, func(err error) {
			resp.Topics[i] = kmsg.CreatePartitionsResponseTopic{
				Topic: topic.Topic, ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err),
			}
		})
	}
	h.send(ctx, req.TimeoutMillis, list)
	return resp
}
