package txn

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/protocol"
)

// describeProducers serves DescribeProducers v0, at each partition's leader.
func (c *Coordinator) describeProducers(_ context.Context, who *protocol.Caller, req *kmsg.DescribeProducersRequest) kmsg.Response {
	resp := &kmsg.DescribeProducersResponse{}
	for _, t := range req.Topics {
		out := kmsg.DescribeProducersResponseTopic{Topic: t.Topic}
		denied := c.node.Access().AuthorizeTopic(who, kmsg.ACLOperationRead, t.Topic)
		for _, index := range t.Partitions {
			lead, err := c.node.Replicas().Lead(t.Topic, index, replica.AnyEpoch)
			err = cmp.Or(denied, err)
			answer := kmsg.DescribeProducersResponseTopicPartition{
				Partition: index, ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err),
			}
			if err == nil {
				answer.ActiveProducers = activeProducers(lead)
			}
			out.Partitions = append(out.Partitions, answer)
		}
		resp.Topics = append(resp.Topics, out)
	}
	return resp
}

func activeProducers(lead *replica.Lead) (all []kmsg.DescribeProducersResponseTopicPartitionActiveProducer) {
	for _, p := range lead.Log().Producers() {
		all = append(all, kmsg.DescribeProducersResponseTopicPartitionActiveProducer{
			ProducerID: p.ID, ProducerEpoch: int32(p.Epoch), LastSequence: p.LastSequence, LastTimestamp: p.LastTimestamp,
			CoordinatorEpoch: p.CoordinatorEpoch, CurrentTxnStartOffset: p.TxnFirstOffset,
		})
	}
	return all
}

// describeTransactions serves DescribeTransactions v0. It leaves out the topics that the caller may not describe.
func (c *Coordinator) describeTransactions(ctx context.Context, who *protocol.Caller, req *kmsg.DescribeTransactionsRequest) kmsg.Response {
	resp := &kmsg.DescribeTransactionsResponse{}
	for _, id := range req.TransactionalIDs {
		var t transaction
		err := c.authorize(who, kmsg.ACLOperationDescribe, id)
		if err == nil {
			t, err = c.transition(ctx, id, func(t transaction, _ int64, _ time.Time) (transaction, error) { return t, nil })
		}
		if err == nil && !t.exists() {
			err = kerr.TransactionalIDNotFound
		}
		out := kmsg.DescribeTransactionsResponseTransactionState{TransactionalID: id, ErrorCode: protocol.Code(err)}
		if err == nil {
			out.State = t.state.String()
			out.TimeoutMillis = t.timeoutMs
			out.StartTimestamp = t.startedMs
			out.ProducerID, out.ProducerEpoch = t.producer.id, t.producer.epoch
			for topic, indexes := range byTopic(t.partitions) {
				if c.node.Access().AuthorizeTopic(who, kmsg.ACLOperationDescribe, topic) == nil {
					out.Topics = append(out.Topics, kmsg.DescribeTransactionsResponseTransactionStateTopic{Topic: topic, Partitions: indexes})
				}
			}
		}
		resp.TransactionStates = append(resp.TransactionStates, out)
	}
	return resp
}

// listTransactions serves ListTransactions v0-2, for this broker's shards. Version 1 filters by duration, and 2 by a pattern.
func (c *Coordinator) listTransactions(ctx context.Context, who *protocol.Caller, req *kmsg.ListTransactionsRequest) kmsg.Response {
	resp := &kmsg.ListTransactionsResponse{}
	for _, name := range req.StateFilters {
		if !slices.Contains(kmsg.TransactionStateStrings(), name) {
			resp.UnknownStateFilters = append(resp.UnknownStateFilters, name)
		}
	}
	matches, err := listFilter(req, time.Now())
	for _, index := range c.runtime.Led() {
		err = cmp.Or(err, c.runtime.Read(ctx, index, func(s *shard) error {
			for id, t := range s.transactions {
				if err == nil && matches(id, t) && c.authorize(who, kmsg.ACLOperationDescribe, id) == nil {
					resp.TransactionStates = append(resp.TransactionStates,
						kmsg.ListTransactionsResponseTransactionState{TransactionalID: id, ProducerID: t.producer.id, TransactionState: t.state.String()})
				}
			}
			return nil
		}))
	}
	resp.ErrorCode = protocol.Code(err)
	if resp.ErrorCode == kerr.NotCoordinator.Code {
		resp.ErrorCode = kerr.CoordinatorLoadInProgress.Code // There is no other broker to send the client to.
	}
	if err != nil {
		resp.TransactionStates = nil
	}
	return resp
}

func listFilter(req *kmsg.ListTransactionsRequest, now time.Time) (func(string, transaction) bool, error) {
	var pattern *regexp.Regexp
	if text := req.TransactionalIDPattern; text != nil && *text != "" {
		var err error
		if pattern, err = regexp.Compile("^(?:" + *text + ")$"); err != nil {
			return nil, kerr.InvalidRegularExpression
		}
	}
	return func(id string, t transaction) bool {
		return (len(req.StateFilters) == 0 || slices.Contains(req.StateFilters, t.state.String())) &&
			(len(req.ProducerIDFilters) == 0 || slices.Contains(req.ProducerIDFilters, t.producer.id)) &&
			(req.Version < 1 || req.DurationFilterMillis < 0 || now.UnixMilli()-t.startedMs > req.DurationFilterMillis) &&
			(pattern == nil || pattern.MatchString(id))
	}, nil
}
