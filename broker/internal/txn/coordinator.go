package txn

import (
	"context"
	"errors"
	"reflect"
	"strconv"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// Topic is the coordinator's log.
const Topic = "__transaction_state"

const (
	// txnKeyType is how FindCoordinator asks for a transactional id.
	txnKeyType = 1
	// markerWait is how long a request waits for the last transaction's markers before it is told
	// CONCURRENT_TRANSACTIONS. They usually take far less than a client's backoff would.
	markerWait = time.Second

	minBackoff, maxBackoff = 10 * time.Millisecond, time.Second
)

// A Coordinator serves the transactional ids whose partitions of [Topic] this broker leads, and guards
// the transactional writes to all partitions that it leads.
type Coordinator struct {
	node      *node.Node
	groups    *group.Coordinator
	runtime   *coord.Runtime[*shard]
	finishers sync.WaitGroup // The goroutines that write markers: one for each transaction that is ending.
	gates     gates

	maxTimeoutMs     int
	idExpiry         time.Duration
	verifyPartitions bool // transaction.partition.verification.enable.
}

// Attach gives a node its transaction coordinator.
func Attach(n *node.Node, groups *group.Coordinator) *Coordinator {
	v := n.Config()
	c := &Coordinator{
		node: n, groups: groups, maxTimeoutMs: v.Transactions.MaxTimeoutMs,
		idExpiry: v.Transactions.IDExpiry, verifyPartitions: v.Transactions.Verify,
	}
	c.runtime = coord.New(n.ForCoordinators(), coord.Options{
		Topic: Topic, Partitions: v.Transactions.Partitions,
		ReplicationFactor: n.InternalReplicas(Topic, "transaction.state.log.replication.factor"),
		Configs: map[string]string{
			"segment.bytes": strconv.Itoa(v.Transactions.SegmentBytes), "min.insync.replicas": strconv.Itoa(v.Transactions.MinISR),
			"unclean.leader.election.enable": "false",
		},
		Tick: min(v.Transactions.AbortInterval,
			v.Transactions.ExpiryInterval),
	}, c.newShard)
	n.Coordinators[txnKeyType] = node.Coordinator{Topic: Topic, Locate: c.findCoordinator}
	n.Features["transaction.version"] = raisingVersion
	n.Handle(
		protocol.Serve(0, 5, c.initProducerID),
		protocol.Serve(0, 5, c.addPartitions),
		protocol.Serve(0, 4, c.addOffsets),
		protocol.Serve(0, 5, c.endTxn),
		protocol.Serve(1, 2, c.writeMarkers),
		groups.TxnOffsetCommit(c.guardOffsets),
		protocol.Serve(0, 0, c.describeProducers),
		protocol.Serve(0, 0, c.describeTransactions),
		protocol.Serve(0, 2, c.listTransactions),
		abortCall.API(n, c.abortHere),
	)
	n.Go(func(ctx context.Context) {
		c.runtime.Run(ctx)
		c.finishers.Wait()
	})
	return c
}

func (c *Coordinator) newShard(index int32) *shard {
	s := &shard{c: c, index: index, transactions: map[string]transaction{}, completed: map[string]chan struct{}{}}
	// An error means that we have just lost the leadership. The shard is then dropped before it sends a marker.
	if lead, err := c.node.Replicas().Lead(Topic, index, replica.AnyEpoch); err == nil {
		s.epoch = lead.Epoch()
	}
	return s
}

func (c *Coordinator) findCoordinator(ctx context.Context, who *protocol.Caller, id string) (int32, error) {
	if err := c.authorize(who, kmsg.ACLOperationDescribe, id); err != nil {
		return metadata.NoLeader, err
	}
	_, broker, err := c.runtime.Locate(ctx, id)
	return broker, err
}

func (c *Coordinator) authorize(who *protocol.Caller, op kmsg.ACLOperation, id string) error {
	return c.node.Access().Authorize(who, op, kmsg.ACLResourceTypeTransactionalId, id)
}

// A step computes a transaction's next state. freshID is an unused producer id, or -1 until the step returns errNeedID.
type step func(t transaction, freshID int64, now time.Time) (transaction, error)

// transition runs a step, and returns the new state once that is committed. It repeats the step if that asks for a
// producer id, or has to wait for the previous transaction's markers.
func (c *Coordinator) transition(ctx context.Context, id string, decide step) (next transaction, err error) {
	if id == "" {
		return next, kerr.InvalidRequest
	}
	markerTimer := time.NewTimer(markerWait)
	defer markerTimer.Stop()
	for freshID := int64(-1); ; {
		var completed chan struct{}
		err := c.runtime.Write(ctx, c.runtime.Partition(id), func(s *shard) (_ []coord.Record, err error) {
			before := s.get(id)
			completed = s.completed[id]
			if next, err = decide(before, freshID, time.Now()); reflect.DeepEqual(next, before) {
				return nil, err
			}
			record := next.record(id)
			if refusal := c.roomFor(s, next, record); refusal != nil {
				return nil, refusal
			}
			return []coord.Record{record}, err
		})
		switch {
		case errors.Is(err, errNeedID):
			if freshID, err = c.freshID(ctx); err != nil {
				return next, err
			}
		case !errors.Is(err, kerr.ConcurrentTransactions):
			return next, err
		case completed != nil: // Otherwise this very step began the markers, and the next round finds them.
			select {
			case <-completed:
			case <-markerTimer.C:
				return next, err
			case <-ctx.Done():
				return next, err
			}
		}
	}
}

// roomFor fails if the disk has no room for a transaction's next state. One can still end when none can begin or grow.
func (c *Coordinator) roomFor(s *shard, next transaction, record coord.Record) error {
	if next.ending() {
		return c.runtime.Room(s.index)
	}
	return c.runtime.RoomForClient(s.index, int64(record.Size()))
}

func (c *Coordinator) freshID(ctx context.Context) (int64, error) {
	id, err := c.node.Controller().NextProducerID(ctx)
	if err != nil {
		return -1, protocol.Errorf(kerr.CoordinatorLoadInProgress, "claim producer ids: %w", err)
	}
	return id, nil
}

// retryWithBackoff calls try, with growing pauses, until it succeeds or ctx ends. It returns the last error.
func retryWithBackoff(ctx context.Context, try func() error) error {
	for pause := minBackoff; ; pause = min(2*pause, maxBackoff) {
		err := try()
		if err == nil {
			return nil
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return err
		}
	}
}
