package share

import (
	"slices"
	"sort"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/group"
)

// The acknowledgement types, numbered as on the wire.
const (
	ackGap int8 = iota // The offset has no record.
	ackAccept
	ackRelease
	ackReject
	ackRenew
)

// A recordState is a record's delivery state. It is available if it is neither held nor done.
type recordState struct {
	deliveries int16  // The delivery count, including a delivery that is still open.
	done       bool   // Acknowledged or archived, in Kafka's terms: it is never delivered again.
	holder     string // The member that has it locked.
	expires    int64  // When the lock ends, in nanoseconds since 1970.
}

func (f recordState) available() bool { return !f.done && f.holder == "" }

// A span is the offsets from first up to but not including end.
type span struct {
	first, end int64
	recordState
}

// inFlight is one group's in-flight records in one partition, from Kafka's share-partition start offset on. It does no I/O.
//
// All offsets below start are done. The spans run from start without a hole, neighbours differ in their
// recordState, and the first is not done. Offsets after the last span have never been delivered.
type inFlight struct {
	start int64
	spans []span
	// revision grows with every change that is worth saving, which a lock is not.
	revision int64
	// abandoned counts the records that were given up on for being delivered too often.
	abandoned int64
}

// groupConfig is a group's settings at one moment.
type groupConfig struct {
	lock          time.Duration // How long an acquired record stays locked.
	maxDeliveries int16         // A record that is released after so many deliveries is archived.
	maxInFlight   int64         // No new offset is acquired while the spans cover so many.
	readCommitted bool
	mayRenew      bool // Whether an acknowledgement may renew a lock.
}

func restore(state group.ShareState) inFlight {
	records := inFlight{start: state.Start}
	for _, s := range state.Spans {
		records.change(s.First, s.End, func(at *span) { at.recordState = recordState{deliveries: s.Deliveries, done: s.Done} })
	}
	return records
}

// saved lists what a new leader must know. A delivery that is still open does not count, as in Kafka.
func (records *inFlight) saved() (spans []group.ShareSpan) {
	for _, s := range records.spans {
		if s.holder != "" {
			s.deliveries--
		}
		if s.done || s.deliveries > 0 {
			spans = append(spans, group.ShareSpan{First: s.first, End: s.end, Deliveries: s.deliveries, Done: s.done})
		}
	}
	return spans
}

func (records *inFlight) end() int64 {
	if len(records.spans) == 0 {
		return records.start
	}
	return records.spans[len(records.spans)-1].end
}

// find returns the index of the first span that ends after offset.
func (records *inFlight) find(offset int64) int {
	return sort.Search(len(records.spans), func(i int) bool { return records.spans[i].end > offset })
}

// cutAt makes offset a boundary, and returns the index of the span that begins there.
func (records *inFlight) cutAt(offset int64) int {
	i := records.find(offset)
	if i < len(records.spans) && records.spans[i].first < offset {
		records.spans = slices.Insert(records.spans, i, records.spans[i])
		records.spans[i].end = offset
		records.spans[i+1].first = offset
		i++
	}
	return i
}

// change lets f set the recordState of each span that makes up the offsets from first to end, leaving out those below start.
func (records *inFlight) change(first, end int64, f func(*span)) {
	if first = max(first, records.start); first >= end {
		return
	}
	if end > records.end() {
		records.spans = append(records.spans, span{first: records.end(), end: end})
	}
	from := records.cutAt(first)
	to := records.cutAt(end)
	for i := from; i < to; i++ {
		f(&records.spans[i])
	}
	for i := min(to, len(records.spans)-1); i >= max(from, 1); i-- {
		if records.spans[i-1].recordState == records.spans[i].recordState {
			records.spans[i-1].end = records.spans[i].end
			records.spans = slices.Delete(records.spans, i, i+1)
		}
	}
	if records.spans[0].done {
		records.start = records.spans[0].end
		records.spans = records.spans[1:]
	}
}

// next returns the lowest offset from on that may be acquired. There is none if it would be a new one and maxInFlight is reached.
func (records *inFlight) next(from int64, r groupConfig) (offset int64, ok bool) {
	for _, s := range records.spans[records.find(from):] {
		if s.available() {
			return max(s.first, from), true
		}
	}
	return max(records.end(), from), records.end()-records.start < r.maxInFlight
}

// skip finishes with offsets that hold nothing to deliver, unless a member has them.
func (records *inFlight) skip(first, end int64) {
	records.change(first, end, func(s *span) {
		if s.available() {
			s.recordState = recordState{done: true}
			records.revision++
		}
	})
}

// trim finishes with all below the log's start, locked or not.
func (records *inFlight) trim(logStart int64) {
	records.change(records.start, logStart, func(s *span) {
		s.recordState = recordState{done: true}
		records.revision++
	})
}

type acquired = kmsg.ShareFetchResponseTopicPartitionAcquiredRecord

// acquire locks for a member at most limit of the available offsets from first to end. It appends them to got, and counts them.
func (records *inFlight) acquire(
	got []acquired, first, end, limit int64, member string, r groupConfig, now time.Time,
) (_ []acquired, count int64) {
	for count < limit {
		first, _ = records.next(first, r)
		stop := min(end, first+min(limit-count, end-first))
		if i := records.find(first); i < len(records.spans) {
			stop = min(stop, records.spans[i].end)
		}
		if first >= stop {
			break
		}
		records.change(first, stop, func(s *span) {
			s.recordState = recordState{deliveries: s.deliveries + 1, holder: member, expires: now.Add(r.lock).UnixNano()}
			if n := len(got) - 1; n >= 0 && got[n].LastOffset+1 == s.first && got[n].DeliveryCount == s.deliveries {
				got[n].LastOffset = s.end - 1
			} else {
				got = append(got, acquired{FirstOffset: s.first, LastOffset: s.end - 1, DeliveryCount: s.deliveries})
			}
		})
		count += stop - first
		first = stop
	}
	return got, count
}

// releaseSpan makes a locked span available again, unless it has had its last delivery.
func (records *inFlight) releaseSpan(s *span, r groupConfig) {
	s.recordState = recordState{deliveries: s.deliveries}
	if s.deliveries >= r.maxDeliveries {
		s.recordState = recordState{done: true}
		records.abandoned += s.end - s.first
	}
	records.revision++
}

// release gives back the locks that due picks.
func (records *inFlight) release(r groupConfig, due func(recordState) bool) {
	picked := func(s span) bool { return s.holder != "" && due(s.recordState) }
	if slices.ContainsFunc(records.spans, picked) {
		records.change(records.start, records.end(), func(s *span) {
			if picked(*s) {
				records.releaseSpan(s, r)
			}
		})
	}
}

// expire gives back the locks that have run out.
func (records *inFlight) expire(r groupConfig, now time.Time) {
	records.release(r, func(f recordState) bool { return f.expires <= now.UnixNano() })
}
