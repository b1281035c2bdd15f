package group

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// A commitList gathers the partitions of a request that name something real, and that the caller may read.
type commitList struct {
	c       *Coordinator
	who     *protocol.Caller
	image   *metadata.Image
	refusal error // Of the whole request.
	commits []commit
}

func (c *Coordinator) commitList(who *protocol.Caller, op kmsg.ACLOperation, id string) *commitList {
	return &commitList{c: c, who: who, image: c.env.image(), refusal: cmp.Or(c.authorize(who, op, id), checkLength(id))}
}

// topic returns the function that takes each partition of a topic, or else sets its code.
func (in *commitList) topic(name string, byID *protocol.UUID) func(index int32, o offset, code *int16) {
	t, err := in.c.findTopic(in.image, in.who, kmsg.ACLOperationRead, name, byID)
	return func(index int32, o offset, code *int16) {
		if err := cmp.Or(in.refusal, err); err != nil {
			*code = protocol.Code(err)
		} else if t == nil || index < 0 || int(index) >= len(t.Partitions) {
			*code = kerr.UnknownTopicOrPartition.Code
		} else {
			o.localID = t.LocalID
			in.commits = append(in.commits, commit{partition{t.Name, index}, o, t.ID, code})
		}
	}
}

// fail gives every partition that was taken the code of an error, if there is one.
func (in *commitList) fail(err error) {
	for _, c := range in.commits {
		if err != nil {
			*c.code = protocol.Code(err)
		}
	}
}

// findTopic authorizes the use of a topic that a request names, or gives by id. An unknown name is nil and no error.
func (c *Coordinator) findTopic(
	image *metadata.Image, who *protocol.Caller, op kmsg.ACLOperation, name string, byID *protocol.UUID,
) (*metadata.Topic, error) {
	if byID != nil {
		t := image.TopicByID(*byID)
		if t == nil {
			return nil, kerr.UnknownTopicID
		}
		name = t.Name
	}
	return image.Topics[name], c.node.Access().AuthorizeTopic(who, op, name)
}

// idFrom10 is a topic's id in the versions of OffsetCommit and OffsetFetch that go by id, and nil before.
func idFrom10(version int16, id protocol.UUID) *protocol.UUID {
	if version < 10 {
		return nil
	}
	return &id
}

// offsetCommit serves OffsetCommit v2-10. Up to v4 a client may choose the retention, and v10 goes by topic id.
func (c *Coordinator) offsetCommit(ctx context.Context, who *protocol.Caller, req *kmsg.OffsetCommitRequest) kmsg.Response {
	resp := &kmsg.OffsetCommitResponse{}
	in := c.commitList(who, kmsg.ACLOperationRead, req.Group)
	var expires int64
	if req.RetentionTimeMillis >= 0 {
		expires = time.Now().UnixMilli() + min(req.RetentionTimeMillis, 1<<62)
	}
	for _, t := range req.Topics {
		answers := make([]kmsg.OffsetCommitResponseTopicPartition, len(t.Partitions))
		take := in.topic(t.Topic, idFrom10(req.Version, t.TopicID))
		for i, p := range t.Partitions {
			answers[i].Partition = p.Partition
			take(p.Partition, offset{
				offset: p.Offset, leaderEpoch: p.LeaderEpoch, metadata: orEmpty(p.Metadata), expires: expires,
			}, &answers[i].ErrorCode)
		}
		resp.Topics = append(resp.Topics, kmsg.OffsetCommitResponseTopic{Topic: t.Topic, TopicID: t.TopicID, Partitions: answers})
	}
	if err := in.checkCost(req.Group); err != nil {
		in.fail(err)
	} else if len(in.commits) > 0 {
		ctx, cancel := context.WithTimeout(ctx, c.env.config.Offsets.CommitTimeout)
		defer cancel()
		from := committer{
			group: req.Group, member: req.MemberID, instance: orEmpty(req.InstanceID), epoch: req.Generation, knowsEpochs: req.Version >= 9,
		}
		in.fail(c.run(ctx, req.Group, func(s *shard) error { return s.commit(from, in.commits) }))
	}
	return resp
}

// A TxnGuard calls write if a partition of __consumer_offsets belongs to the request's open transaction, which
// from v5 on it first makes so. It must not let that transaction's marker overtake the write.
type TxnGuard func(ctx context.Context, req *kmsg.TxnOffsetCommitRequest, partition int32, write func() error) error

// TxnOffsetCommit returns the API TxnOffsetCommit v0-5, whose offsets are pending until [Coordinator.EndTxn]. From v3 it fences members.
func (c *Coordinator) TxnOffsetCommit(guard TxnGuard) protocol.API {
	return protocol.Serve(0, 5, func(ctx context.Context, who *protocol.Caller, req *kmsg.TxnOffsetCommitRequest) kmsg.Response {
		resp := &kmsg.TxnOffsetCommitResponse{}
		in := c.commitList(who, kmsg.ACLOperationRead, req.Group)
		in.refusal = cmp.Or(c.node.Access().Authorize(who, kmsg.ACLOperationWrite, kmsg.ACLResourceTypeTransactionalId,
			req.TransactionalID), in.refusal)
		for _, t := range req.Topics {
			answers := make([]kmsg.TxnOffsetCommitResponseTopicPartition, len(t.Partitions))
			take := in.topic(t.Topic, nil)
			for i, p := range t.Partitions {
				answers[i].Partition = p.Partition
				take(p.Partition, offset{offset: p.Offset, leaderEpoch: p.LeaderEpoch, metadata: orEmpty(p.Metadata)}, &answers[i].ErrorCode)
			}
			resp.Topics = append(resp.Topics, kmsg.TxnOffsetCommitResponseTopic{Topic: t.Topic, Partitions: answers})
		}
		if err := in.checkCost(req.Group); err != nil {
			in.fail(err)
		} else if len(in.commits) > 0 {
			in.fail(c.commitInTxn(ctx, req, in.commits, guard))
		}
		return resp
	})
}

func (c *Coordinator) commitInTxn(ctx context.Context, req *kmsg.TxnOffsetCommitRequest, commits []commit, guard TxnGuard) error {
	index := c.runtime.Partition(req.Group)
	if !slices.Contains(c.runtime.Led(), index) {
		return kerr.NotCoordinator
	}
	if req.ProducerID < 0 {
		return kerr.InvalidProducerIDMapping
	}
	from := committer{group: req.Group, member: req.MemberID, instance: orEmpty(req.InstanceID), epoch: req.Generation, transactional: true}
	producer := batch.Producer{ID: req.ProducerID, Epoch: req.ProducerEpoch, Transactional: true}
	err := guard(ctx, req, index, func() error {
		return c.runtime.WriteAs(ctx, index, producer, func(s *shard) ([]coord.Record, error) {
			return s.step(time.Now(), func(s *shard) error { return s.commit(from, commits) })
		})
	})
	if req.Version < 2 && errors.Is(err, kerr.CoordinatorLoadInProgress) {
		return kerr.CoordinatorNotAvailable // Those producers do not retry the other.
	}
	return err
}

// EndTxn writes a transaction's marker to a partition of __consumer_offsets, which settles the offsets that it committed there.
func (c *Coordinator) EndTxn(ctx context.Context, partition int32, m batch.Marker) error {
	return c.runtime.EndTxn(ctx, partition, m)
}

// offsetFetch serves OffsetFetch v1-10. From v2 null topics mean all, v8 takes several groups, and v10 goes by topic id.
func (c *Coordinator) offsetFetch(ctx context.Context, who *protocol.Caller, req *kmsg.OffsetFetchRequest) kmsg.Response {
	resp := &kmsg.OffsetFetchResponse{}
	if req.Version >= 8 {
		for _, g := range req.Groups {
			resp.Groups = append(resp.Groups, c.fetchGroup(ctx, who, req, g))
		}
		return resp
	}
	asked := kmsg.OffsetFetchRequestGroup{Group: req.Group, MemberEpoch: -1}
	if req.Topics != nil || req.Version < 2 {
		asked.Topics = []kmsg.OffsetFetchRequestGroupTopic{}
	}
	for _, t := range req.Topics {
		asked.Topics = append(asked.Topics, kmsg.OffsetFetchRequestGroupTopic{Topic: t.Topic, Partitions: t.Partitions})
	}
	answer := c.fetchGroup(ctx, who, req, asked)
	resp.ErrorCode = answer.ErrorCode
	if resp.ErrorCode != 0 && req.Version < 2 { // It has no field for the group's error.
		for _, t := range asked.Topics {
			answer.Topics = append(answer.Topics, refusedTopic(t, kerr.ErrorForCode(resp.ErrorCode)))
		}
	}
	for _, t := range answer.Topics {
		old := kmsg.OffsetFetchResponseTopic{Topic: t.Topic}
		for _, p := range t.Partitions {
			old.Partitions = append(old.Partitions, kmsg.OffsetFetchResponseTopicPartition(p))
		}
		resp.Topics = append(resp.Topics, old)
	}
	return resp
}

func refusedTopic(t kmsg.OffsetFetchRequestGroupTopic, err error) kmsg.OffsetFetchResponseGroupTopic {
	answer := kmsg.OffsetFetchResponseGroupTopic{Topic: t.Topic, TopicID: t.TopicID}
	for _, index := range t.Partitions {
		answer.Partitions = append(answer.Partitions, noOffset(index, err))
	}
	return answer
}

func (c *Coordinator) fetchGroup(
	ctx context.Context, who *protocol.Caller, req *kmsg.OffsetFetchRequest, asked kmsg.OffsetFetchRequestGroup,
) kmsg.OffsetFetchResponseGroup {
	resp := kmsg.OffsetFetchResponseGroup{Group: asked.Group}
	err := c.runAs(ctx, who, kmsg.ACLOperationDescribe, asked.Group, func(s *shard) error {
		g, err := s.fetchable(asked)
		if err != nil {
			return err
		}
		topics := asked.Topics
		version := req.Version // Decides whether topics are looked up by id.
		if topics == nil {
			for name, indexes := range s.visible(who, s.committedPartitions(g)) {
				topics = append(topics, kmsg.OffsetFetchRequestGroupTopic{Topic: name, TopicID: s.image.Topics[name].ID, Partitions: indexes})
			}
			version = 0 // The list that we made has names.
		}
		for _, t := range topics {
			found, err := c.findTopic(s.image, who, kmsg.ACLOperationDescribe, t.Topic, idFrom10(version, t.TopicID))
			answer := refusedTopic(t, err)
			for i := 0; err == nil && found != nil && i < len(t.Partitions); i++ {
				answer.Partitions[i] = s.fetch(g, partition{found.Name, t.Partitions[i]}, req.RequireStable)
			}
			resp.Topics = append(resp.Topics, answer)
		}
		return nil
	})
	if err != nil {
		resp.ErrorCode = protocol.Code(err)
		resp.Topics = nil
	}
	return resp
}

// visible groups sorted partitions by topic, leaving out the topics that the caller may not describe.
func (s *shard) visible(who *protocol.Caller, sorted []partition) func(yield func(string, []int32) bool) {
	return func(yield func(string, []int32) bool) {
		for rest := sorted; len(rest) > 0; {
			topic := rest[0].topic
			var indexes []int32
			for ; len(rest) > 0 && rest[0].topic == topic; rest = rest[1:] {
				indexes = append(indexes, rest[0].index)
			}
			if s.env.mayDescribe(who, topic) && !yield(topic, indexes) {
				return
			}
		}
	}
}

// offsetDelete serves OffsetDelete v0.
func (c *Coordinator) offsetDelete(ctx context.Context, who *protocol.Caller, req *kmsg.OffsetDeleteRequest) kmsg.Response {
	resp := &kmsg.OffsetDeleteResponse{}
	in := c.commitList(who, kmsg.ACLOperationDelete, req.Group)
	for _, t := range req.Topics {
		answers := make([]kmsg.OffsetDeleteResponseTopicPartition, len(t.Partitions))
		take := in.topic(t.Topic, nil)
		for i, p := range t.Partitions {
			answers[i].Partition = p.Partition
			take(p.Partition, offset{}, &answers[i].ErrorCode)
		}
		resp.Topics = append(resp.Topics, kmsg.OffsetDeleteResponseTopic{Topic: t.Topic, Partitions: answers})
	}
	err := cmp.Or(in.refusal, checkGroupID(req.Group))
	if err == nil {
		err = c.change(ctx, req.Group, func(s *shard) error { return s.deleteOffsets(req.Group, in.commits) })
	}
	if err != nil {
		return &kmsg.OffsetDeleteResponse{ErrorCode: protocol.Code(err)}
	}
	return resp
}
