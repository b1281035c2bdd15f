package txn

import (
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// writeMarkers serves WriteTxnMarkers v1-2, for coordinators and for an operator who aborts a hanging
// transaction. Version 2 says whether the marker raises the epoch. All are appended before any is waited for.
func (c *Coordinator) writeMarkers(ctx context.Context, who *protocol.Caller, req *kmsg.WriteTxnMarkersRequest) kmsg.Response {
	ctx, cancel := c.node.RequestContext(ctx)
	defer cancel()
	denied := c.node.Access().AuthorizeCluster(who, kmsg.ACLOperationClusterAction)
	if denied != nil {
		denied = c.node.Access().AuthorizeCluster(who, kmsg.ACLOperationAlter)
	}
	resp := &kmsg.WriteTxnMarkersResponse{}
	waits := map[*int16]func() error{}
	for _, m := range req.Markers {
		out := kmsg.WriteTxnMarkersResponseMarker{ProducerID: m.ProducerID}
		marker := batch.Marker{
			ProducerID: m.ProducerID, ProducerEpoch: m.ProducerEpoch, CoordinatorEpoch: m.CoordinatorEpoch, Commit: m.Committed,
		}
		for _, t := range m.Topics {
			answers := make([]kmsg.WriteTxnMarkersResponseMarkerTopicPartition, len(t.Partitions))
			for i, index := range t.Partitions {
				var wait func() error
				err := denied
				if err == nil {
					wait, err = c.writeMarker(ctx, partition{t.Topic, index}, marker, m.TransactionVersion >= raisingVersion)
				}
				answers[i].Partition = index
				answers[i].ErrorCode = protocol.Code(err)
				if wait != nil {
					waits[&answers[i].ErrorCode] = wait
				}
			}
			out.Topics = append(out.Topics, kmsg.WriteTxnMarkersResponseMarkerTopic{Topic: t.Topic, Partitions: answers})
		}
		resp.Markers = append(resp.Markers, out)
	}
	for code, wait := range waits {
		*code = protocol.Code(wait())
	}
	return resp
}

// writeMarker appends a marker, and returns what is left to wait for, if anything.
func (c *Coordinator) writeMarker(ctx context.Context, p partition, m batch.Marker, raises bool) (wait func() error, err error) {
	lead, err := c.node.Replicas().Lead(p.Topic, p.Index, replica.AnyEpoch)
	if err != nil {
		return nil, err
	}
	if t := c.node.Image().Topics[p.Topic]; m.ProducerID < 0 || t != nil && t.Internal && p.Topic != group.Topic {
		return nil, kerr.InvalidRequest
	}
	gate, done := c.gates.use(gateKey{p, m.ProducerID})
	defer done()
	gate.Lock()
	defer gate.Unlock()
	state, known := lead.Log().Producer(m.ProducerID)
	open := known && state.TxnFirstOffset >= 0
	if raises && open && state.Epoch == m.ProducerEpoch {
		return nil, kerr.InvalidProducerEpoch // A late copy, which must not end the producer's next transaction.
	}
	// A marker may use all of the disk's reserve, and a client can ask for any number of those that end nothing.
	if !open && !lead.ReadOnly() {
		if err := lead.RoomForEmptyMarker(); err != nil {
			return nil, err
		}
	}
	gate.markers++
	if p.Topic == group.Topic {
		return nil, c.groups.EndTxn(ctx, p.Index, m)
	}
	offset, err := lead.AppendOwn(batch.BuildMarker(m, time.Now().UnixMilli()))
	if err == nil {
		return func() error { return lead.AwaitReplicated(ctx, offset+1) }, nil
	}
	if !lead.ReadOnly() && errors.Is(err, kerr.PolicyViolation) {
		// A closed log takes no marker that ends nothing. But an earlier copy of this one may have yet to be replicated, and a deposed
		// leader may not have heard that the log has been opened again.
		end := lead.Offsets().End
		return func() error {
			if err := c.node.Controller().CatchUp(ctx); err != nil {
				return err
			}
			return lead.AwaitReplicated(ctx, end)
		}, nil
	}
	if !lead.ReadOnly() {
		return nil, err
	}
	// A read-only log belongs to its owner, who settles its transactions, so the marker is dropped. But only
	// if it is still read-only: a deposed leader may not have heard that it has become writable.
	return func() error {
		if err := c.node.Controller().CatchUp(ctx); err != nil {
			return err
		}
		if !lead.ReadOnly() {
			return kerr.NotLeaderForPartition
		}
		return lead.Err()
	}, nil
}
