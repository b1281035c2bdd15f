package share

import (
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// An ack gives one type to the offsets from first up to but not including end.
type ack struct {
	first, end int64
	kind       int8
}

// acknowledge applies all of a member's acks, which are in order, or none. Those below start are ignored.
func (records *inFlight) acknowledge(acks []ack, member string, r groupConfig, now time.Time) error {
	for _, a := range acks {
		if a.kind == ackRenew && !r.mayRenew {
			return protocol.Errorf(kerr.InvalidRecordState, "the group has share.renew.acknowledge.enable=false")
		}
		if a.end > records.end() {
			code := kerr.InvalidRequest
			if len(records.spans) == 0 {
				code = kerr.InvalidRecordState
			}
			return protocol.Errorf(code, "offset %d is not in flight; this broker may have begun to lead the partition since", a.end-1)
		}
		for i := records.find(a.first); i < len(records.spans) && records.spans[i].first < a.end; i++ {
			if s := records.spans[i]; s.holder != member && (a.kind != ackGap || !s.done) {
				return protocol.Errorf(kerr.InvalidRecordState,
					"the member does not hold offset %d; its lock may have run out", max(a.first, s.first))
			}
		}
	}
	for _, a := range acks {
		records.change(a.first, a.end, func(s *span) {
			switch a.kind {
			case ackRenew:
				s.expires = now.Add(r.lock).UnixNano()
			case ackRelease:
				records.releaseSpan(s, r)
			default:
				s.recordState = recordState{done: true}
				records.revision++
			}
		})
	}
	return nil
}

type ackBatch = kmsg.ShareFetchRequestTopicPartitionAcknowledgementBatch

// parseAcks checks the acknowledgements of one partition, and returns them as runs of one type.
func parseAcks(batches []ackBatch, renewing bool) (acks []ack, err error) {
	var floor int64
	for _, b := range batches {
		if b.FirstOffset < floor || b.LastOffset < b.FirstOffset || b.LastOffset+1 < 0 {
			return nil, protocol.Errorf(kerr.InvalidRequest,
				"acknowledgements must ascend without overlap, and %d to %d does not", b.FirstOffset, b.LastOffset)
		}
		floor = b.LastOffset + 1
		each := int64(1)
		if n := int64(len(b.AcknowledgeTypes)); n == 1 {
			each = floor - b.FirstOffset
		} else if n != floor-b.FirstOffset {
			return nil, protocol.Errorf(kerr.InvalidRequest,
				"offsets %d to %d need one acknowledgement type, or one each, not %d", b.FirstOffset, b.LastOffset, n)
		}
		for i, kind := range b.AcknowledgeTypes {
			if kind < ackGap || kind > ackRenew || kind == ackRenew && !renewing {
				return nil, protocol.Errorf(kerr.InvalidRequest, "acknowledgement type %d is unknown, or renews without IsRenewAck", kind)
			}
			first := b.FirstOffset + int64(i)
			if n := len(acks) - 1; n >= 0 && acks[n].end == first && acks[n].kind == kind {
				acks[n].end += each
			} else {
				acks = append(acks, ack{first, first + each, kind})
			}
		}
	}
	return acks, nil
}
