package group

import (
	"context"
	"errors"
	"math"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// listGroups serves ListGroups v0-5, with the groups that this broker coordinates. v4 filters by state and v5 by type.
func (c *Coordinator) listGroups(ctx context.Context, who *protocol.Caller, req *kmsg.ListGroupsRequest) kmsg.Response {
	passes := func(filter []string, value string) bool {
		return len(filter) == 0 || slices.ContainsFunc(filter, func(f string) bool { return strings.EqualFold(strings.TrimSpace(f), value) })
	}
	seesAll := c.node.Access().AuthorizeCluster(who, kmsg.ACLOperationDescribe) == nil
	resp := &kmsg.ListGroupsResponse{}
	for _, index := range c.runtime.Led() {
		var found []kmsg.ListGroupsResponseGroup
		err := c.runtime.Read(ctx, index, func(s *shard) error {
			for _, g := range s.groups {
				if state := g.state(); passes(req.StatesFilter, state) && passes(req.TypesFilter, g.Type) {
					found = append(found, kmsg.ListGroupsResponseGroup{Group: g.id, ProtocolType: g.ProtocolType, GroupState: state, GroupType: g.Type})
				}
			}
			return nil
		})
		if errors.Is(err, kerr.NotCoordinator) {
			continue // They are another broker's to list now.
		}
		if err != nil {
			return &kmsg.ListGroupsResponse{ErrorCode: protocol.Code(err)}
		}
		resp.Groups = append(resp.Groups, found...)
	}
	resp.Groups = slices.DeleteFunc(resp.Groups, func(g kmsg.ListGroupsResponseGroup) bool {
		return !seesAll && c.authorize(who, kmsg.ACLOperationDescribe, g.Group) != nil
	})
	slices.SortFunc(resp.Groups, func(a, b kmsg.ListGroupsResponseGroup) int { return strings.Compare(a.Group, b.Group) })
	return resp
}

// deleteGroups serves DeleteGroups v0-2. Each group succeeds or fails alone.
func (c *Coordinator) deleteGroups(ctx context.Context, who *protocol.Caller, req *kmsg.DeleteGroupsRequest) kmsg.Response {
	resp := &kmsg.DeleteGroupsResponse{}
	for _, id := range slices.Compact(slices.Sorted(slices.Values(req.Groups))) {
		err := c.changeAs(ctx, who, kmsg.ACLOperationDelete, id, func(s *shard) error { return s.deleteGroup(id) })
		resp.Groups = append(resp.Groups, kmsg.DeleteGroupsResponseGroup{Group: id, ErrorCode: protocol.Code(err)})
	}
	return resp
}

// describe shows one group of a type to look, and returns the field AuthorizedOperations.
func (c *Coordinator) describe(
	ctx context.Context, who *protocol.Caller, id, groupType string, withOperations bool, look func(*shard, *group) error,
) (int32, error) {
	err := c.runAs(ctx, who, kmsg.ACLOperationDescribe, id, func(s *shard) error {
		g, err := s.typed(id, groupType)
		if err != nil {
			return err
		}
		return look(s, g)
	})
	if err != nil || !withOperations {
		return math.MinInt32, err
	}
	return c.node.Access().Operations(who, kmsg.ACLResourceTypeGroup, id, kmsg.ACLOperationRead, kmsg.ACLOperationDelete,
		kmsg.ACLOperationDescribe,
		kmsg.ACLOperationDescribeConfigs, kmsg.ACLOperationAlterConfigs), nil
}

// describeGroups serves DescribeGroups v0-6, for classic groups. Any other is "Dead", and from v6 also an error.
func (c *Coordinator) describeGroups(ctx context.Context, who *protocol.Caller, req *kmsg.DescribeGroupsRequest) kmsg.Response {
	resp := &kmsg.DescribeGroupsResponse{}
	for _, id := range req.Groups {
		var d kmsg.DescribeGroupsResponseGroup
		operations, err := c.describe(ctx, who, id, classicType, req.IncludeAuthorizedOperations, func(_ *shard, g *group) error {
			d = g.describeClassic()
			return nil
		})
		if err != nil {
			d = kmsg.DescribeGroupsResponseGroup{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
		}
		if errors.Is(err, kerr.GroupIDNotFound) {
			d.State = "Dead"
			if req.Version < 6 {
				d.ErrorCode = 0
			}
		}
		d.Group = id
		d.AuthorizedOperations = operations
		resp.Groups = append(resp.Groups, d)
	}
	return resp
}

func (g *group) describeClassic() kmsg.DescribeGroupsResponseGroup {
	d := kmsg.DescribeGroupsResponseGroup{State: g.state(), ProtocolType: g.ProtocolType}
	for _, m := range g.classic.inOrder() {
		shown := kmsg.DescribeGroupsResponseGroupMember{
			MemberID: m.ID, InstanceID: orNil(m.Instance), ClientID: m.ClientID, ClientHost: "/" + m.Host,
		}
		if g.classic.state == stable {
			o, _ := m.protocolNamed(g.Protocol)
			d.Protocol = g.Protocol
			shown.ProtocolMetadata = o.Metadata
			shown.MemberAssignment = m.Assignment
		}
		d.Members = append(d.Members, shown)
	}
	return d
}

// named lists partitions under the names of their topics, and sets *hidden if the caller may not describe one of those.
func (s *shard) named(who *protocol.Caller, partitions partitionSet, hidden *error) (topics []kmsg.AssignmentTopicPartition) {
	partitions.byTopic(func(id protocol.UUID, indexes []int32) {
		if t := s.image.TopicByID(id); t != nil {
			topics = append(topics, kmsg.AssignmentTopicPartition{TopicID: id, Topic: t.Name, Partitions: indexes})
			if !s.env.mayDescribe(who, t.Name) {
				*hidden = protocol.Errorf(kerr.TopicAuthorizationFailed, "the group reads topics that %s may not describe", who.Principal)
			}
		}
	})
	return topics
}

// consumerGroupDescribe serves ConsumerGroupDescribe v0-1. v1 tells classic members (0) from the others (1).
func (c *Coordinator) consumerGroupDescribe(
	ctx context.Context, who *protocol.Caller, req *kmsg.ConsumerGroupDescribeRequest,
) kmsg.Response {
	resp := &kmsg.ConsumerGroupDescribeResponse{}
	for _, id := range req.Groups {
		var d kmsg.ConsumerGroupDescribeResponseGroup
		operations, err := c.describe(ctx, who, id, consumerType, req.IncludeAuthorizedOperations, func(s *shard, g *group) (hidden error) {
			d.State = g.state()
			d.Epoch = g.Epoch
			d.AssignmentEpoch = g.Epoch
			d.AssignorName = g.Protocol
			for _, m := range g.consumerGroup.inOrder() {
				memberType := int8(1)
				if m.Classic != nil {
					memberType = 0
				}
				d.Members = append(d.Members, kmsg.ConsumerGroupDescribeResponseGroupMember{
					MemberID: m.id, InstanceID: orNil(m.Instance), RackID: orNil(m.Rack), MemberEpoch: m.Epoch, MemberType: memberType,
					ClientID: m.ClientID, ClientHost: "/" + m.Host, SubscribedTopics: m.Topics, SubscribedTopicRegex: new(m.Pattern),
					Assignment:       kmsg.Assignment{TopicPartitions: s.named(who, m.Assigned, &hidden)},
					TargetAssignment: kmsg.Assignment{TopicPartitions: s.named(who, m.Target, &hidden)},
				})
			}
			return hidden
		})
		if err != nil {
			d = kmsg.ConsumerGroupDescribeResponseGroup{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
		}
		d.Group = id
		d.AuthorizedOperations = operations
		resp.Groups = append(resp.Groups, d)
	}
	return resp
}

// shareGroupDescribe serves ShareGroupDescribe v1.
func (c *Coordinator) shareGroupDescribe(ctx context.Context, who *protocol.Caller, req *kmsg.ShareGroupDescribeRequest) kmsg.Response {
	resp := &kmsg.ShareGroupDescribeResponse{}
	for _, id := range req.GroupIDs {
		var d kmsg.ShareGroupDescribeResponseGroup
		operations, err := c.describe(ctx, who, id, shareType, req.IncludeAuthorizedOperations, func(s *shard, g *group) (hidden error) {
			d.GroupState = g.state()
			d.GroupEpoch = g.Epoch
			d.AssignmentEpoch = g.Epoch
			d.Assignor = "simple"
			for _, m := range g.consumerGroup.inOrder() {
				shown := kmsg.ShareGroupDescribeResponseGroupMember{MemberID: m.id, RackID: orNil(m.Rack), MemberEpoch: m.Epoch,
					ClientID: m.ClientID, ClientHost: "/" + m.Host, SubscribedTopicNames: m.Topics}
				for _, t := range s.named(who, m.Assigned, &hidden) {
					shown.Assignment.TopicPartitions = append(shown.Assignment.TopicPartitions,
						kmsg.ShareGroupDescribeResponseGroupMemberAssignmentTopicPartition(t))
				}
				d.Members = append(d.Members, shown)
			}
			return hidden
		})
		if err != nil {
			d = kmsg.ShareGroupDescribeResponseGroup{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
		}
		d.GroupID = id
		d.AuthorizedOperations = operations
		resp.Groups = append(resp.Groups, d)
	}
	return resp
}
