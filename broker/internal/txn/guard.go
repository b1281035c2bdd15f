package txn

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// verifyWait bounds a leader's wait for the coordinator. The producer then tries again.
const verifyWait = 10 * time.Second

// errUnverified means that the write was not made, and may be tried again.
var errUnverified = errors.New("the write could not be verified with the transaction coordinator")

// A Write is a transactional batch that is appended once its coordinator has verified it.
type Write struct {
	Lead  *replica.Lead
	Batch batch.Batch
	Do    func() error // Appends the batch.
	Err   *error       // Takes the outcome, with a code for the request's version.
}

// GuardProduce makes those writes of a produce request that belong to the producer's open transaction.
// From version 12 on it first adds their partitions to it.
func (c *Coordinator) GuardProduce(ctx context.Context, who *protocol.Caller, req *kmsg.ProduceRequest, writes []Write) {
	if len(writes) == 0 {
		return
	}
	var refusal error
	if req.TransactionID == nil {
		refusal = protocol.Errorf(kerr.TransactionalIDAuthorizationFailed, "the batch is transactional, but the request has no transactional id")
	} else {
		refusal = c.authorize(who, kmsg.ACLOperationWrite, *req.TransactionID)
	}
	adds := req.Version >= 12
	from := producer{writes[0].Batch.ProducerID(), writes[0].Batch.ProducerEpoch()}
	var attempts []*attempt
	for _, w := range writes {
		_, known := w.Lead.Log().Producer(from.id)
		switch {
		case refusal != nil:
			*w.Err = refusal
		case from != producer{w.Batch.ProducerID(), w.Batch.ProducerEpoch()}:
			*w.Err = protocol.Errorf(kerr.InvalidProducerIDMapping, "the transactional batches of one request must have one producer id and epoch")
		case adds && !known && w.Batch.BaseSequence() != 0:
			// Each transaction starts from zero, so an earlier batch is missing.
			*w.Err = protocol.Errorf(kerr.OutOfOrderSequenceNumber,
				"producer %d begins a transaction with sequence number %d", from.id, w.Batch.BaseSequence())
		default:
			attempts = append(attempts, &attempt{lead: w.Lead, do: w.Do, err: w.Err})
		}
	}
	if len(attempts) > 0 {
		c.guard(ctx, *req.TransactionID, from, adds, attempts)
	}
	for _, a := range attempts {
		// Producers retry this code, and do not take it for a reason to look for another leader.
		*a.err = forClient(*a.err, kerr.NotEnoughReplicas, req.Version >= 11)
	}
}

// guardOffsets is the group coordinator's group.TxnGuard.
func (c *Coordinator) guardOffsets(ctx context.Context, req *kmsg.TxnOffsetCommitRequest, index int32, write func() error) error {
	lead, err := c.node.Replicas().Lead(group.Topic, index, replica.AnyEpoch)
	if err != nil {
		return kerr.NotCoordinator
	}
	c.guard(ctx, req.TransactionalID, producer{req.ProducerID, req.ProducerEpoch},
		req.Version >= 5, []*attempt{{lead: lead, do: write, err: &err}})
	if errors.Is(err, kerr.NotLeaderForPartition) {
		return kerr.NotCoordinator
	}
	return forClient(err, kerr.CoordinatorLoadInProgress, req.Version >= 4)
}

func forClient(err error, retry *kerr.Error, knowsAbortable bool) error {
	switch {
	case errors.Is(err, errUnverified):
		return protocol.Errorf(retry, "%w", err)
	case errors.Is(err, kerr.TransactionAbortable) && !knowsAbortable:
		return protocol.Errorf(kerr.InvalidTxnState, "%w", err)
	}
	return err
}

// An attempt is one guarded write. Its gate orders it against the markers of the same producer and partition.
type attempt struct {
	lead *replica.Lead
	do   func() error // Appends the batch.
	err  *error       // Takes the outcome.

	gate    *gate
	markers int // The gate's count before the coordinator was asked.
}

func (a *attempt) partition() partition { return partition{a.lead.ID().Topic, a.lead.ID().Index} }

// guard makes each write that continues a transaction open in its log, and asks the coordinator about the
// others. The coordinator's answer is discarded if a marker was appended meanwhile, since the write would then open
// a transaction that nobody ends.
func (c *Coordinator) guard(ctx context.Context, id string, from producer, add bool, attempts []*attempt) {
	var opening []*attempt
	for _, a := range attempts {
		var done func()
		a.gate, done = c.gates.use(gateKey{a.partition(), from.id})
		defer done()
		a.gate.Lock()
		state, known := a.lead.Log().Producer(from.id)
		continues := known && state.TxnFirstOffset >= 0 && state.Epoch == from.epoch
		unchecked := !add && !c.verifyPartitions
		if continues || unchecked {
			*a.err = a.do()
		} else {
			a.markers = a.gate.markers
			opening = append(opening, a)
		}
		a.gate.Unlock()
	}
	if len(opening) == 0 {
		return
	}
	errorOf := c.verify(ctx, id, from, add, opening)
	var again []*attempt
	for _, a := range opening {
		a.gate.Lock()
		*a.err = errors.Join(a.lead.Err(), errorOf(a.partition()))
		switch {
		case *a.err != nil:
		case a.gate.markers == a.markers:
			*a.err = a.do()
		default:
			again = append(again, a)
		}
		a.gate.Unlock()
	}
	// Usually the marker was the previous transaction's, and the coordinator says yes again.
	if len(again) > 0 {
		c.guard(ctx, id, from, add, again)
	}
}

// verify asks the coordinator whether partitions are in the open transaction, or to add them.
func (c *Coordinator) verify(ctx context.Context, id string, from producer, add bool, attempts []*attempt) func(partition) error {
	asked := kmsg.AddPartitionsToTxnRequestTransaction{TransactionalID: id, ProducerID: from.id, ProducerEpoch: from.epoch, VerifyOnly: !add}
	var partitions []partition
	for _, a := range attempts {
		partitions = append(partitions, a.partition())
	}
	for topic, indexes := range byTopic(partitions) {
		asked.Topics = append(asked.Topics, kmsg.AddPartitionsToTxnRequestTransactionTopic{Topic: topic, Partitions: indexes})
	}
	codes, failure := c.askCoordinator(ctx, asked)
	return func(p partition) error {
		err := failure
		if err == nil {
			err = codes.of(p)
		}
		switch {
		case err == nil:
			return nil
		case errors.Is(err, kerr.ProducerFenced):
			return protocol.Errorf(kerr.InvalidProducerEpoch,
				"epoch %d of %.300q is over: its transaction ended or timed out, or another producer has the id", from.epoch, id)
		case errors.Is(err, kerr.TransactionAbortable):
			return protocol.Errorf(kerr.TransactionAbortable, "%s is not part of an open transaction of %.300q", p, id)
		case errors.Is(err, kerr.InvalidProducerIDMapping) || errors.Is(err, kerr.InvalidRequest):
			return protocol.Errorf(kerr.InvalidProducerIDMapping, "producer %d does not have the transactional id %.300q", from.id, id)
		}
		return fmt.Errorf("%w: %w", errUnverified, err)
	}
}

func (c *Coordinator) askCoordinator(ctx context.Context, asked kmsg.AddPartitionsToTxnRequestTransaction) (partitionCodes, error) {
	ctx, cancel := context.WithTimeout(ctx, verifyWait)
	defer cancel()
	_, broker, err := c.runtime.Locate(ctx, asked.TransactionalID)
	if err != nil {
		return nil, err
	}
	answer, err := c.node.Send(ctx, broker, &kmsg.AddPartitionsToTxnRequest{Transactions: []kmsg.AddPartitionsToTxnRequestTransaction{asked}})
	if err != nil {
		return nil, err
	}
	resp := answer.(*kmsg.AddPartitionsToTxnResponse)
	codes := partitionCodes{}
	for _, txn := range resp.Transactions {
		for _, t := range txn.Topics {
			for _, p := range t.Partitions {
				codes[partition{t.Topic, p.Partition}] = p.ErrorCode
			}
		}
	}
	return codes, kerr.ErrorForCode(resp.ErrorCode)
}
