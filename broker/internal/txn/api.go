package txn

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/protocol"
)

// code is err's code for a client that may be too old to know PRODUCER_FENCED.
func code(err error, knowsFenced bool) int16 {
	if errors.Is(err, kerr.ProducerFenced) && !knowsFenced {
		return kerr.InvalidProducerEpoch.Code
	}
	return protocol.Code(err)
}

// initProducerID serves InitProducerId v0-5. From v3 a producer can ask for a new epoch of its own id.
// One without a transactional id gets a new id each time.
func (c *Coordinator) initProducerID(ctx context.Context, who *protocol.Caller, req *kmsg.InitProducerIDRequest) kmsg.Response {
	p, err := c.initialize(ctx, who, req)
	if err != nil {
		p = nobody()
	}
	return &kmsg.InitProducerIDResponse{ErrorCode: code(err, req.Version >= 4), ProducerID: p.id, ProducerEpoch: p.epoch}
}

func (c *Coordinator) initialize(ctx context.Context, who *protocol.Caller, req *kmsg.InitProducerIDRequest) (p producer, err error) {
	if req.TransactionalID == nil {
		if err = c.node.Access().AuthorizeIdempotence(who); err == nil {
			p.id, err = c.freshID(ctx)
		}
		return p, err
	}
	claim := nobody()
	if req.Version >= 3 {
		claim = producer{req.ProducerID, req.ProducerEpoch}
	}
	switch err := c.authorize(who, kmsg.ACLOperationWrite, *req.TransactionalID); {
	case err != nil:
		return p, err
	case *req.TransactionalID == "" || len(*req.TransactionalID) > maxIDBytes || (claim.id == -1) != (claim.epoch == -1):
		return p, kerr.InvalidRequest
	case req.TransactionTimeoutMillis <= 0 || int(req.TransactionTimeoutMillis) > c.maxTimeoutMs:
		return p, kerr.InvalidTransactionTimeout
	}
	t, err := c.transition(ctx, *req.TransactionalID, func(t transaction, freshID int64, now time.Time) (transaction, error) {
		return t.initialize(claim, req.TransactionTimeoutMillis, freshID, now)
	})
	return t.producer, err
}

// maxIDBytes is the most that a record's key can hold.
const maxIDBytes = 1<<15 - 1

func (c *Coordinator) add(ctx context.Context, id string, p producer, partitions []partition) (transaction, error) {
	return c.transition(ctx, id, func(t transaction, _ int64, now time.Time) (transaction, error) { return t.add(p, partitions, now) })
}

// addPartitions serves AddPartitionsToTxn v0-5. Up to v3 it comes from clients, and from v4 from partitions' leaders.
func (c *Coordinator) addPartitions(ctx context.Context, who *protocol.Caller, req *kmsg.AddPartitionsToTxnRequest) kmsg.Response {
	if req.Version >= 4 {
		return c.addForLeaders(ctx, who, req)
	}
	denied := c.authorize(who, kmsg.ACLOperationWrite, req.TransactionalID)
	var partitions []partition
	for _, t := range req.Topics {
		partitions = appendPartitions(partitions, t.Topic, t.Partitions)
	}
	refusals := map[partition]error{}
	for _, p := range partitions {
		if err := c.checkWritable(who, p); err != nil {
			refusals[p] = err
		}
	}
	var outcome error = kerr.OperationNotAttempted // All are added, or none.
	if denied == nil && len(refusals) == 0 {
		_, outcome = c.add(ctx, req.TransactionalID, producer{req.ProducerID, req.ProducerEpoch}, partitions)
	}
	resp := &kmsg.AddPartitionsToTxnResponse{}
	for _, t := range req.Topics {
		out := kmsg.AddPartitionsToTxnResponseTopic{Topic: t.Topic}
		for _, index := range t.Partitions {
			err := cmp.Or(denied, refusals[partition{t.Topic, index}], outcome)
			out.Partitions = append(out.Partitions, kmsg.AddPartitionsToTxnResponseTopicPartition{
				Partition: index, ErrorCode: code(err, req.Version >= 2),
			})
		}
		resp.Topics = append(resp.Topics, out)
	}
	return resp
}

func (c *Coordinator) checkWritable(who *protocol.Caller, p partition) error {
	if err := c.node.Access().AuthorizeTopic(who, kmsg.ACLOperationWrite, p.Topic); err != nil {
		return err
	}
	t, meta, err := c.node.Image().Partition(p.Topic, p.Index)
	switch {
	case err != nil:
		return err
	case t.Internal:
		return kerr.InvalidTopicException
	case meta.ReadOnly && !t.ReadOnly.Ending: // While that ends, the leader makes the write wait.
		return t.ReadOnly.Refusal(t.Name)
	}
	return nil
}

func (c *Coordinator) addForLeaders(ctx context.Context, who *protocol.Caller, req *kmsg.AddPartitionsToTxnRequest) kmsg.Response {
	resp := &kmsg.AddPartitionsToTxnResponse{ErrorCode: protocol.Code(c.node.Access().AuthorizeCluster(who, kmsg.ACLOperationClusterAction))}
	if resp.ErrorCode != 0 {
		return resp
	}
	for _, asked := range req.Transactions {
		var partitions []partition
		for _, topic := range asked.Topics {
			if !asked.VerifyOnly { // Adding none runs every check, and changes nothing.
				partitions = appendPartitions(partitions, topic.Topic, topic.Partitions)
			}
		}
		t, err := c.add(ctx, asked.TransactionalID, producer{asked.ProducerID, asked.ProducerEpoch}, partitions)
		answer := kmsg.AddPartitionsToTxnResponseTransaction{TransactionalID: asked.TransactionalID}
		for _, topic := range asked.Topics {
			out := kmsg.AddPartitionsToTxnResponseTransactionTopic{Topic: topic.Topic}
			for _, index := range topic.Partitions {
				p := kmsg.AddPartitionsToTxnResponseTransactionTopicPartition{Partition: index, ErrorCode: protocol.Code(err)}
				if err == nil && !t.has(partition{topic.Topic, index}) {
					p.ErrorCode = kerr.TransactionAbortable.Code
				}
				out.Partitions = append(out.Partitions, p)
			}
			answer.Topics = append(answer.Topics, out)
		}
		resp.Transactions = append(resp.Transactions, answer)
	}
	return resp
}

// addOffsets serves AddOffsetsToTxn v0-4, which adds the group's partition of __consumer_offsets.
func (c *Coordinator) addOffsets(ctx context.Context, who *protocol.Caller, req *kmsg.AddOffsetsToTxnRequest) kmsg.Response {
	err := cmp.Or(c.authorize(who, kmsg.ACLOperationWrite, req.TransactionalID),
		c.node.Access().Authorize(who, kmsg.ACLOperationRead, kmsg.ACLResourceTypeGroup, req.Group))
	var index int32
	if err == nil {
		index, err = c.groups.Partition(ctx, req.Group)
	}
	if err == nil {
		_, err = c.add(ctx, req.TransactionalID, producer{req.ProducerID, req.ProducerEpoch}, []partition{{group.Topic, index}})
	}
	return &kmsg.AddOffsetsToTxnResponse{ErrorCode: code(err, req.Version >= 2)}
}

// endTxn serves EndTxn v0-5. It answers once the decision is committed, and the markers follow. Version 5 raises the epoch.
func (c *Coordinator) endTxn(ctx context.Context, who *protocol.Caller, req *kmsg.EndTxnRequest) kmsg.Response {
	var t transaction
	err := c.authorize(who, kmsg.ACLOperationWrite, req.TransactionalID)
	if err == nil {
		t, err = c.transition(ctx, req.TransactionalID, func(t transaction, freshID int64, now time.Time) (transaction, error) {
			return t.end(producer{req.ProducerID, req.ProducerEpoch}, req.Commit, req.Version >= 5, freshID, now)
		})
	}
	if err != nil {
		t = unknown()
	}
	return &kmsg.EndTxnResponse{ErrorCode: code(err, req.Version >= 2), ProducerID: t.producer.id, ProducerEpoch: t.producer.epoch}
}
