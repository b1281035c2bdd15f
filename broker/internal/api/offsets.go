package api

import (
	"cmp"
	"context"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

// The timestamps in ListOffsets that ask for something other than a time.
const (
	latest                = -1
	earliest              = -2
	maxTimestamp          = -3
	earliestLocal         = -4
	latestTiered          = -5
	earliestPendingUpload = -6
)

// leadFor authorizes op on a topic, and returns our leadership of one of its partitions.
func (h *handlers) leadFor(who *protocol.Caller, op kmsg.ACLOperation, topic string, index, epoch int32) (*replica.Lead, error) {
	if err := h.AuthorizeTopic(who, op, topic); err != nil {
		return nil, err
	}
	return h.Replicas().Lead(topic, index, epoch)
}

// listOffsets serves ListOffsets v1-11. A replica, or a tool that says it is one, sees up to the log's end.
func (h *handlers) listOffsets(_ context.Context, who *protocol.Caller, req *kmsg.ListOffsetsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.ListOffsetsResponse)
	for _, topic := range req.Topics {
		t := kmsg.ListOffsetsResponseTopic{Topic: topic.Topic}
		asked := counts(topic.Partitions, func(p kmsg.ListOffsetsRequestTopicPartition) int32 { return p.Partition })
		for _, p := range topic.Partitions {
			times := asked[p.Partition]
			asked[p.Partition] = 0
			if times == 0 {
				continue // A partition that is named twice is answered once.
			}
			out := kmsg.NewListOffsetsResponseTopicPartition()
			lead, err := h.leadFor(who, kmsg.ACLOperationDescribe, topic.Topic, p.Partition, p.CurrentLeaderEpoch)
			if err == nil && times > 1 {
				err = kerr.InvalidRequest
			} else if err == nil {
				var found storage.Found
				var ok bool
				found, ok, err = findOffset(lead, req, p.Timestamp)
				if err = cmp.Or(lead.Err(), err); ok && err == nil {
					out.Offset = found.Offset
					out.Timestamp = found.Timestamp
					out.LeaderEpoch = found.Epoch
				}
			}
			out.Partition = p.Partition
			out.ErrorCode = protocol.Code(err)
			t.Partitions = append(t.Partitions, out)
		}
		resp.Topics = append(resp.Topics, t)
	}
	return resp
}

func findOffset(lead *replica.Lead, req *kmsg.ListOffsetsRequest, timestamp int64) (found storage.Found, ok bool, err error) {
	consumer := req.ReplicaID == -1
	settled := !consumer || lead.Settled()
	log := lead.Log()
	o := lead.Offsets()
	limit := o.End
	if consumer && req.IsolationLevel == readCommitted {
		limit = o.LastStable
	} else if consumer {
		limit = o.HighWatermark
	}
	since := map[int64]int16{latest: 1, earliest: 1, maxTimestamp: 7, earliestLocal: 8, latestTiered: 9, earliestPendingUpload: 11}
	if version, known := since[timestamp]; timestamp < 0 && (!known || req.Version < version) {
		return found, false, kerr.UnsupportedVersion
	}
	switch timestamp {
	case earliest, earliestLocal:
		epoch := log.EpochAt(o.Start)
		if o.Start == o.End {
			epoch = lead.Epoch()
		}
		return storage.Found{Offset: o.Start, Timestamp: -1, Epoch: epoch}, true, nil
	case latestTiered, earliestPendingUpload:
		return found, false, nil
	case latest:
		found = storage.Found{Offset: limit, Timestamp: -1, Epoch: lead.Epoch()}
		ok = settled
	case maxTimestamp:
		found, ok, err = log.MaxTimestamp(limit)
	default:
		found, ok, err = log.OffsetForTime(timestamp, limit)
	}
	// Until a new leader's high watermark has caught up, an answer could be lower than the old leader's was (KIP-207).
	if !ok && err == nil && !settled {
		err = kerr.OffsetNotAvailable
		if req.Version < 5 {
			err = kerr.LeaderNotAvailable
		}
	}
	return found, ok, err
}

// offsetForLeaderEpoch serves OffsetForLeaderEpoch v2-4, by which a consumer finds out whether the log was cut under it.
func (h *handlers) offsetForLeaderEpoch(_ context.Context, who *protocol.Caller, req *kmsg.OffsetForLeaderEpochRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.OffsetForLeaderEpochResponse)
	if h.AuthorizeCluster(who, kmsg.ACLOperationClusterAction) == nil {
		who = &protocol.Caller{Self: true}
	}
	for _, topic := range req.Topics {
		t := kmsg.OffsetForLeaderEpochResponseTopic{Topic: topic.Topic}
		for _, p := range topic.Partitions {
			lead, err := h.leadFor(who, kmsg.ACLOperationDescribe, topic.Topic, p.Partition, p.CurrentLeaderEpoch)
			out := kmsg.OffsetForLeaderEpochResponseTopicPartition{
				Partition: p.Partition, ErrorCode: protocol.Code(err), LeaderEpoch: -1, EndOffset: -1,
			}
			switch {
			case err != nil || p.LeaderEpoch < 0 || p.LeaderEpoch > lead.Epoch():
			case p.LeaderEpoch == lead.Epoch():
				out.LeaderEpoch = lead.Epoch()
				out.EndOffset = lead.Offsets().End
			default:
				out.LeaderEpoch, out.EndOffset = lead.Log().EpochEnd(p.LeaderEpoch)
			}
			t.Partitions = append(t.Partitions, out)
		}
		resp.Topics = append(resp.Topics, t)
	}
	return resp
}

// deleteRecords serves DeleteRecords v0-2. It answers once the in-sync replicas have all moved their start.
func (h *handlers) deleteRecords(ctx context.Context, who *protocol.Caller, req *kmsg.DeleteRecordsRequest) kmsg.Response {
	ctx, cancel := h.adminContext(ctx, req.TimeoutMillis)
	defer cancel()
	resp := req.ResponseKind().(*kmsg.DeleteRecordsResponse)
	var waits []func()
	for _, topic := range req.Topics {
		t := kmsg.DeleteRecordsResponseTopic{
			Topic: topic.Topic, Partitions: make([]kmsg.DeleteRecordsResponseTopicPartition, len(topic.Partitions)),
		}
		for i, p := range topic.Partitions {
			out := &t.Partitions[i]
			lead, err := h.leadFor(who, kmsg.ACLOperationDelete, topic.Topic, p.Partition, replica.AnyEpoch)
			if err == nil && h.reserved(topic.Topic) {
				err = kerr.InvalidTopicException
			} else if err == nil {
				out.LowWatermark, err = lead.DeleteRecords(p.Offset)
			}
			waits = append(waits, func() {
				if err == nil {
					err = lead.AwaitStart(ctx, out.LowWatermark)
				}
				out.Partition = p.Partition
				out.ErrorCode = protocol.Code(err)
				if err != nil {
					out.LowWatermark = -1
				}
			})
		}
		resp.Topics = append(resp.Topics, t)
	}
	for _, wait := range waits {
		wait()
	}
	return resp
}
