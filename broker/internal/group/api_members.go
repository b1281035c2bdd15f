package group

import (
	"cmp"
	"context"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// asMember runs a step for a client that reads as a member of a group.
func (c *Coordinator) asMember(ctx context.Context, who *protocol.Caller, id string, decide func(*shard) error) error {
	if err := cmp.Or(c.authorize(who, kmsg.ACLOperationRead, id), checkGroupID(id)); err != nil {
		return err
	}
	return c.run(ctx, id, decide)
}

// await is asMember for a request whose reply another member's request, or a tick, may decide.
func await[R any](ctx context.Context, c *Coordinator, who *protocol.Caller, id string, decide func(*shard, chan<- *R) error) (*R, error) {
	reply := make(chan *R, 1)
	var asked *shard
	step := func(s *shard) error {
		asked = s
		return decide(s, reply)
	}
	if err := c.asMember(ctx, who, id, c.ifRoom(id, step)); err != nil {
		return nil, err
	}
	select {
	case resp := <-reply:
		// What decided the reply must have been committed, and by the shard that decided it.
		return resp, c.run(ctx, id, func(s *shard) error {
			if s != asked {
				return kerr.NotCoordinator
			}
			return nil
		})
	case <-asked.dropped:
	case <-ctx.Done():
	}
	return nil, kerr.NotCoordinator
}

// joinGroup serves JoinGroup v0-9. From v4 a new member is first given its id, and v5 adds static members.
func (c *Coordinator) joinGroup(ctx context.Context, who *protocol.Caller, req *kmsg.JoinGroupRequest) kmsg.Response {
	resp, err := await(ctx, c, who, req.Group, func(s *shard, reply chan<- *kmsg.JoinGroupResponse) error { return s.join(who, req, reply) })
	if err != nil {
		resp = joinRefusal(req.MemberID, err)
	}
	if resp.Protocol == nil && req.Version < 7 { // Not nullable until then.
		resp.Protocol = new("")
	}
	return resp
}

// syncGroup serves SyncGroup v0-5. In v5 the member must name the protocol.
func (c *Coordinator) syncGroup(ctx context.Context, who *protocol.Caller, req *kmsg.SyncGroupRequest) kmsg.Response {
	if req.Version >= 5 && (req.ProtocolType == nil || req.Protocol == nil) {
		return &kmsg.SyncGroupResponse{ErrorCode: kerr.InconsistentGroupProtocol.Code}
	}
	resp, err := await(ctx, c, who, req.Group, func(s *shard, reply chan<- *kmsg.SyncGroupResponse) error { return s.sync(req, reply) })
	if err != nil {
		return &kmsg.SyncGroupResponse{ErrorCode: protocol.Code(err)}
	}
	return resp
}

// heartbeat serves Heartbeat v0-4.
func (c *Coordinator) heartbeat(ctx context.Context, who *protocol.Caller, req *kmsg.HeartbeatRequest) kmsg.Response {
	code := protocol.Code(c.asMember(ctx, who, req.Group, func(s *shard) error { return s.classicHeartbeat(req) }))
	if code == kerr.CoordinatorLoadInProgress.Code {
		code = 0 // Older clients take that for fatal, and sessions start afresh once the shard has loaded.
	}
	return &kmsg.HeartbeatResponse{ErrorCode: code}
}

// leaveGroup serves LeaveGroup v0-5. From v3 it takes several members, each of which succeeds or fails alone.
func (c *Coordinator) leaveGroup(ctx context.Context, who *protocol.Caller, req *kmsg.LeaveGroupRequest) kmsg.Response {
	leavers := req.Members
	if req.Version < 3 {
		leavers = []kmsg.LeaveGroupRequestMember{{MemberID: req.MemberID}}
	}
	resp := &kmsg.LeaveGroupResponse{}
	err := c.asMember(ctx, who, req.Group, c.ifRoom(req.Group, func(s *shard) error {
		for _, m := range leavers {
			err := s.leave(s.group(req.Group), m.MemberID, orEmpty(m.InstanceID))
			resp.Members = append(resp.Members, kmsg.LeaveGroupResponseMember{
				MemberID: m.MemberID, InstanceID: m.InstanceID, ErrorCode: protocol.Code(err),
			})
		}
		return nil
	}))
	if err != nil {
		return &kmsg.LeaveGroupResponse{ErrorCode: protocol.Code(err)}
	}
	if req.Version < 3 {
		resp.ErrorCode = resp.Members[0].ErrorCode
	}
	return resp
}

func (c *Coordinator) sendHeartbeat(ctx context.Context, p *heartbeat) (v heartbeatResult, err error) {
	if err := c.authorize(p.who, kmsg.ACLOperationRead, p.group); err != nil {
		return v, err
	}
	for _, topic := range p.topics {
		if err := c.node.Access().AuthorizeTopic(p.who, kmsg.ACLOperationDescribe, topic); err != nil {
			return v, err
		}
	}
	if err := p.check(c.env.config.Groups.Assignors); err != nil {
		return v, err
	}
	heartbeat := func(s *shard) error {
		v, err = s.consumerHeartbeat(p)
		return err
	}
	if err := c.change(ctx, p.group, heartbeat); err != nil {
		return heartbeatResult{}, err
	}
	return v, nil
}

// consumerGroupHeartbeat serves ConsumerGroupHeartbeat v0-1. In v1 the client chooses its member id, and may subscribe by pattern.
func (c *Coordinator) consumerGroupHeartbeat(
	ctx context.Context, who *protocol.Caller, req *kmsg.ConsumerGroupHeartbeatRequest,
) kmsg.Response {
	p := &heartbeat{who: who, groupType: consumerType, group: req.Group, member: req.MemberID, epoch: req.MemberEpoch,
		instance: req.InstanceID, rack: req.RackID, pattern: req.SubscribedTopicRegex, assignor: req.ServerAssignor,
		rebalanceTimeoutMillis: req.RebalanceTimeoutMillis, topics: req.SubscribedTopicNames}
	if req.Version == 0 && p.member == "" && p.epoch == joinEpoch {
		p.member = protocol.NewUUID().String()
	}
	if req.Topics != nil {
		p.owned = partitionSet{}
	}
	for _, t := range req.Topics {
		for _, index := range t.Partitions {
			p.owned[topicPartition{t.TopicID, index}] = 0
		}
	}
	v, err := c.sendHeartbeat(ctx, p)
	resp := &kmsg.ConsumerGroupHeartbeatResponse{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err),
		MemberID: orNil(v.member), MemberEpoch: v.epoch, HeartbeatIntervalMillis: int32(v.interval.Milliseconds())}
	if v.assigned != nil {
		resp.Assignment = &kmsg.ConsumerGroupHeartbeatResponseAssignment{}
	}
	v.assigned.byTopic(func(topic protocol.UUID, indexes []int32) {
		resp.Assignment.Topics = append(resp.Assignment.Topics,
			kmsg.ConsumerGroupHeartbeatResponseAssignmentTopic{TopicID: topic, Partitions: indexes})
	})
	return resp
}

// shareGroupHeartbeat serves ShareGroupHeartbeat v1. Kafka withdrew v0.
func (c *Coordinator) shareGroupHeartbeat(ctx context.Context, who *protocol.Caller, req *kmsg.ShareGroupHeartbeatRequest) kmsg.Response {
	v, err := c.sendHeartbeat(ctx, &heartbeat{who: who, groupType: shareType, group: req.GroupID, member: req.MemberID, epoch: req.MemberEpoch,
		rack: req.RackID, rebalanceTimeoutMillis: -1, topics: req.SubscribedTopicNames})
	resp := &kmsg.ShareGroupHeartbeatResponse{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err),
		MemberID: orNil(v.member), MemberEpoch: v.epoch, HeartbeatIntervalMillis: int32(v.interval.Milliseconds())}
	if v.assigned != nil {
		resp.Assignment = &kmsg.ShareGroupHeartbeatResponseAssignment{}
	}
	v.assigned.byTopic(func(topic protocol.UUID, indexes []int32) {
		resp.Assignment.TopicPartitions = append(resp.Assignment.TopicPartitions,
			kmsg.ShareGroupHeartbeatResponseAssignmentTopicPartition{TopicID: topic, Partitions: indexes})
	})
	return resp
}
