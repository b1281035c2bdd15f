package api

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/internal/server"
	"github.com/kmirror/kmirror/broker/internal/txn"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// A write is one partition's share of a produce request.
type write struct {
	out   *kmsg.ProduceResponseTopicPartition
	lead  *replica.Lead
	batch batch.Batch
	end   int64 // The offset after the appended batch. With acks=all the high watermark must reach it.
	err   error
}

// produce serves Produce v3-13. Version 7 adds zstd, 12 joins partitions to a transaction, and 13 names topics
// by id. All partitions are appended to before any is waited for, so that they replicate together.
func (h *handlers) produce(ctx context.Context, who *protocol.Caller, req *kmsg.ProduceRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.ProduceResponse)
	resp.Topics = make([]kmsg.ProduceResponseTopic, len(req.Topics))
	var writes []*write
	var inTxn []txn.Write
	bytes := 0
	for i, topic := range req.Topics {
		t, refusal := h.producedTopic(who, req, topic)
		resp.Topics[i] = kmsg.ProduceResponseTopic{
			Topic: topic.Topic, TopicID: topic.TopicID, Partitions: make([]kmsg.ProduceResponseTopicPartition, len(topic.Partitions)),
		}
		for j, partition := range topic.Partitions {
			w := &write{out: &resp.Topics[i].Partitions[j], err: refusal}
			bytes += len(partition.Records)
			w.out.Default()
			w.out.Partition = partition.Partition
			if refusal == nil {
				w.err = h.admit(req, t, partition, w)
			}
			if w.err == nil && w.batch.Transactional() {
				inTxn = append(inTxn, txn.Write{Lead: w.lead, Batch: w.batch, Do: func() error { return w.append(req) }, Err: &w.err})
			} else if w.err == nil {
				w.err = w.append(req)
			}
			if refusal == nil && w.err != nil {
				w.err = h.withCause(t, partition.Partition, w.err)
			}
			writes = append(writes, w)
		}
	}
	h.txns.GuardProduce(ctx, who, req, inTxn)
	resp.ThrottleMillis = h.Quotas().Charge(h.Image(), metadata.ProducerByteRate, who, bytes, time.Now())
	for _, w := range writes {
		w.batch = nil // The connection reuses its bytes once we return.
		if w.err != nil && req.Acks == 0 {
			return server.Hangup{Response: resp, Cause: fmt.Errorf("a write with acks=0 failed: %w", w.err)}
		}
		w.report()
	}
	switch req.Acks {
	case 0:
		return nil
	case -1:
		deadline := time.Now().Add(millis(req.TimeoutMillis))
		return server.Deferred{Response: resp, Await: func() { awaitWrites(ctx, deadline, writes) }}
	}
	return resp
}

// withCause adds, to a refusal that may only be the effect of a full or failed disk, what this broker knows of that.
func (h *handlers) withCause(t *metadata.Topic, index int32, err error) error {
	if !errors.Is(err, kerr.NotLeaderForPartition) && !errors.Is(err, kerr.NotEnoughReplicas) {
		return err
	}
	if p, _ := h.Replicas().Partition(t.Name, index); p != nil && p.Failure() != nil {
		return fmt.Errorf("%w; its replica is offline: %s", err, p.Failure().Error())
	}
	if index >= 0 && int(index) < len(t.Partitions) && len(t.Partitions[index].Offline) > 0 {
		return fmt.Errorf("%w; the disks of brokers %v are full or have failed, as their logs say", err, t.Partitions[index].Offline)
	}
	return err
}

// awaitWrites waits until each write that was appended may be acknowledged, and reports those that may not.
func awaitWrites(ctx context.Context, deadline time.Time, writes []*write) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	for _, w := range writes {
		if w.err == nil {
			w.err = w.lead.AwaitReplicated(ctx, w.end)
			w.report()
		}
	}
}

// report puts the write's error, if any, in the response.
func (w *write) report() {
	if w.err != nil {
		w.out.BaseOffset = -1
		w.out.ErrorCode = protocol.Code(w.err)
		w.out.ErrorMessage = protocol.Message(w.err)
	}
}

func (h *handlers) producedTopic(
	who *protocol.Caller, req *kmsg.ProduceRequest, topic kmsg.ProduceRequestTopic,
) (t *metadata.Topic, err error) {
	if req.Version < 3 {
		return nil, protocol.Errorf(kerr.UnsupportedVersion, "Produce needs version 3 or later")
	}
	if req.Version >= 13 {
		t, err = h.TopicWithID(h.Image(), who, kmsg.ACLOperationWrite, topic.TopicID)
	} else {
		t, err = h.topicNamed(h.Image(), who, kmsg.ACLOperationWrite, topic.Topic)
	}
	switch {
	case err != nil:
		return nil, err
	case req.Acks < -1 || req.Acks > 1:
		return nil, protocol.Errorf(kerr.InvalidRequiredAcks, "acks is %d, and must be 0, 1 or -1", req.Acks)
	case t.Internal:
		return nil, protocol.Errorf(kerr.InvalidTopicException, "topic %q holds a coordinator's state, and only the broker writes to it", t.Name)
	}
	return t, nil
}

// lead returns our leadership of a partition of t, and never of another topic that had or has t's name.
func (h *handlers) lead(t *metadata.Topic, index, epoch int32) (*replica.Lead, error) {
	lead, err := h.Replicas().Lead(t.Name, index, epoch)
	if err == nil && lead.ID().LocalID != t.LocalID {
		return nil, metadata.UnknownTopic(t.Name)
	}
	return lead, err
}

func (h *handlers) admit(req *kmsg.ProduceRequest, t *metadata.Topic, partition kmsg.ProduceRequestTopicPartition, w *write) (err error) {
	w.lead, err = h.lead(t, partition.Partition, replica.AnyEpoch)
	if err != nil {
		return err
	}
	w.batch, err = w.lead.Admit(partition.Records, h.Memory())
	if err == nil && w.batch.Codec() == batch.Zstd && req.Version < 7 {
		return protocol.Errorf(kerr.UnsupportedCompressionType, "zstd needs Produce version 7 or later")
	}
	return err
}

func (w *write) append(req *kmsg.ProduceRequest) error {
	done, err := w.lead.Produce(w.batch, req.Acks == -1)
	w.end = done.EndOffset
	w.out.BaseOffset = done.BaseOffset
	w.out.LogStartOffset = w.lead.Offsets().Start
	if err == nil && w.batch.LogAppendTime() {
		w.out.LogAppendTime = w.batch.MaxTimestamp()
	}
	return err
}
