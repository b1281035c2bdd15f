package share

import (
	"slices"
	"sort"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/protocol"
)

// The acknowledgement types, numbered as on the wire.
const (
	ackGap int8 = iota // The offset has no record.
	ackAccept
	ackRelease
	ackReject
	ackRenew
)

// A fate is what has become of a record. It is available if it is neither held nor done.
type fate struct {
	deliveries int16
	done       bool
	holder     string // The member that has it locked.
	expires    int64  // When the lock ends, in nanoseconds since 1970.
}

func (f fate) available() bool { return !f.done && f.holder == "" }

// A span is the offsets from first up to but not including end.
type span struct {
	first, end int64
	fate
}

// A window is the records in flight for one group in one partition. It does no I/O.
//
// All offsets below start are done. The spans run from start without a hole, neighbours differ in their
// fate, and the first is not done. Offsets after the last span have never been delivered.
type window struct {
	start int64
	spans []span
	// revision grows with every change that is worth saving, which a lock is not.
	revision int64
	// abandoned counts the records that were given up on for being delivered too often.
	abandoned int64
}

// rules are a group's settings at one moment.
type rules struct {
	lock          time.Duration
	maxDeliveries int16
	maxInFlight   int64
	readCommitted bool
	mayRenew      bool
}

func restore(state group.ShareState) window {
	w := window{start: state.Start}
	for _, s := range state.Spans {
		w.change(s.First, s.End, func(at *span) { at.fate = fate{deliveries: s.Deliveries, done: s.Done} })
	}
	return w
}

// saved lists what a new leader must know. A delivery that is still open does not count, as in Kafka.
func (w *window) saved() (spans []group.ShareSpan) {
	for _, s := range w.spans {
		if s.holder != "" {
			s.deliveries--
		}
		if s.done || s.deliveries > 0 {
			spans = append(spans, group.ShareSpan{First: s.first, End: s.end, Deliveries: s.deliveries, Done: s.done})
		}
	}
	return spans
}

func (w *window) end() int64 {
	if len(w.spans) == 0 {
		return w.start
	}
	return w.spans[len(w.spans)-1].end
}

// find returns the index of the first span that ends after offset.
func (w *window) find(offset int64) int {
	return sort.Search(len(w.spans), func(i int) bool { return w.spans[i].end > offset })
}

// cutAt makes offset a boundary, and returns the index of the span that begins there.
func (w *window) cutAt(offset int64) int {
	i := w.find(offset)
	if i < len(w.spans) && w.spans[i].first < offset {
		w.spans = slices.Insert(w.spans, i, w.spans[i])
		w.spans[i].end, w.spans[i+1].first = offset, offset
		i++
	}
	return i
}

// change lets f set the fate of each span that makes up the offsets from first to end, leaving out those below start.
func (w *window) change(first, end int64, f func(*span)) {
	if first = max(first, w.start); first >= end {
		return
	}
	if end > w.end() {
		w.spans = append(w.spans, span{first: w.end(), end: end})
	}
	from := w.cutAt(first)
	to := w.cutAt(end)
	for i := from; i < to; i++ {
		f(&w.spans[i])
	}
	for i := min(to, len(w.spans)-1); i >= max(from, 1); i-- {
		if w.spans[i-1].fate == w.spans[i].fate {
			w.spans[i-1].end = w.spans[i].end
			w.spans = slices.Delete(w.spans, i, i+1)
		}
	}
	if w.spans[0].done {
		w.start, w.spans = w.spans[0].end, w.spans[1:]
	}
}

// next returns the lowest offset from on that may be acquired. There is none if it would be a new one and the window is full.
func (w *window) next(from int64, r rules) (offset int64, ok bool) {
	for _, s := range w.spans[w.find(from):] {
		if s.available() {
			return max(s.first, from), true
		}
	}
	return max(w.end(), from), w.end()-w.start < r.maxInFlight
}

// skip finishes with offsets that hold nothing to deliver, unless a member has them.
func (w *window) skip(first, end int64) {
	w.change(first, end, func(s *span) {
		if s.available() {
			s.fate = fate{done: true}
			w.revision++
		}
	})
}

// trim finishes with all below the log's start, locked or not.
func (w *window) trim(logStart int64) {
	w.change(w.start, logStart, func(s *span) {
		s.fate = fate{done: true}
		w.revision++
	})
}

type acquired = kmsg.ShareFetchResponseTopicPartitionAcquiredRecord

// acquire locks for a member at most limit of the available offsets from first to end. It appends them to got, and counts them.
func (w *window) acquire(got []acquired, first, end, limit int64, member string, r rules, now time.Time) (_ []acquired, count int64) {
	for count < limit {
		first, _ = w.next(first, r)
		stop := min(end, first+min(limit-count, end-first))
		if i := w.find(first); i < len(w.spans) {
			stop = min(stop, w.spans[i].end)
		}
		if first >= stop {
			break
		}
		w.change(first, stop, func(s *span) {
			s.fate = fate{deliveries: s.deliveries + 1, holder: member, expires: now.Add(r.lock).UnixNano()}
			if n := len(got) - 1; n >= 0 && got[n].LastOffset+1 == s.first && got[n].DeliveryCount == s.deliveries {
				got[n].LastOffset = s.end - 1
			} else {
				got = append(got, acquired{FirstOffset: s.first, LastOffset: s.end - 1, DeliveryCount: s.deliveries})
			}
		})
		count, first = count+stop-first, stop
	}
	return got, count
}

// giveBack makes a locked span available again, unless it has had its last delivery.
func (w *window) giveBack(s *span, r rules) {
	if s.fate = (fate{deliveries: s.deliveries}); s.deliveries >= r.maxDeliveries {
		s.fate = fate{done: true}
		w.abandoned += s.end - s.first
	}
	w.revision++
}

// release gives back the locks that due picks.
func (w *window) release(r rules, due func(fate) bool) {
	if picked := func(s span) bool { return s.holder != "" && due(s.fate) }; slices.ContainsFunc(w.spans, picked) {
		w.change(w.start, w.end(), func(s *span) {
			if picked(*s) {
				w.giveBack(s, r)
			}
		})
	}
}

// expire gives back the locks that have run out.
func (w *window) expire(r rules, now time.Time) {
	w.release(r, func(f fate) bool { return f.expires <= now.UnixNano() })
}

// An ack gives one type to the offsets from first up to but not including end.
type ack struct {
	first, end int64
	kind       int8
}

// acknowledge applies all of a member's acks, which are in order, or none. Those below start are past mattering.
func (w *window) acknowledge(acks []ack, member string, r rules, now time.Time) error {
	for _, a := range acks {
		if a.kind == ackRenew && !r.mayRenew {
			return protocol.Errorf(kerr.InvalidRecordState, "the group has share.renew.acknowledge.enable=false")
		} else if a.end > w.end() {
			code := kerr.InvalidRequest
			if len(w.spans) == 0 {
				code = kerr.InvalidRecordState
			}
			return protocol.Errorf(code, "offset %d is not in flight; this broker may have begun to lead the partition since", a.end-1)
		}
		for i := w.find(a.first); i < len(w.spans) && w.spans[i].first < a.end; i++ {
			if s := w.spans[i]; s.holder != member && (a.kind != ackGap || !s.done) {
				return protocol.Errorf(kerr.InvalidRecordState, "the member does not hold offset %d; its lock may have run out", max(a.first, s.first))
			}
		}
	}
	for _, a := range acks {
		w.change(a.first, a.end, func(s *span) {
			switch a.kind {
			case ackRenew:
				s.expires = now.Add(r.lock).UnixNano()
			case ackRelease:
				w.giveBack(s, r)
			default:
				s.fate = fate{done: true}
				w.revision++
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
			return nil, protocol.Errorf(kerr.InvalidRequest, "acknowledgements must ascend without overlap, and %d to %d does not", b.FirstOffset, b.LastOffset)
		}
		floor = b.LastOffset + 1
		each := int64(1)
		if n := int64(len(b.AcknowledgeTypes)); n == 1 {
			each = floor - b.FirstOffset
		} else if n != floor-b.FirstOffset {
			return nil, protocol.Errorf(kerr.InvalidRequest, "offsets %d to %d need one acknowledgement type, or one each, not %d", b.FirstOffset, b.LastOffset, n)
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
