package storage

import (
	"slices"
	"sort"

	"github.com/kmirror/kmirror/protocol/batch"
)

// An AbortedTxn runs from its first data batch to its marker, at LastOffset.
type AbortedTxn struct {
	ProducerID, FirstOffset, LastOffset int64
}

type abortedTxn struct {
	AbortedTxn
	stable int64 // No transaction that ends later begins below this.
}

// An endedTxn holds back the last stable offset until its marker is replicated.
type endedTxn struct{ firstOffset, endOffset int64 }

// A history is all that follows from a log's batches besides their positions.
type history struct {
	epochs    epochs
	producers producers
	aborted   []abortedTxn // By LastOffset. Never changed in place.
	ended     []endedTxn   // Rising in both fields: one that another encloses is left out.
}

// apply takes the batch that follows offset end. It needs only the header,
// unless that is of a control batch.
func (h *history) apply(b batch.Batch, end, nowMs int64) {
	h.epochs.observe(b.LeaderEpoch(), end)
	if b.ProducerID() < 0 {
		return
	}
	if !b.Control() {
		h.producers.applyData(b, nowMs)
		return
	}
	m, ok := b.Marker()
	if !ok {
		return
	}
	first := h.producers.applyMarker(b, m, nowMs)
	if first < 0 {
		return
	}
	for len(h.ended) > 0 && h.ended[len(h.ended)-1].firstOffset > first {
		h.ended = h.ended[:len(h.ended)-1]
	}
	h.ended = append(h.ended, endedTxn{first, b.EndOffset()})
	if !m.Commit {
		txn := AbortedTxn{m.ProducerID, first, b.LastOffset()}
		h.aborted = append(h.aborted, abortedTxn{txn, h.producers.firstOpen(b.EndOffset())})
	}
}

// settle forgets the transactions whose markers are below the high watermark.
func (h *history) settle(highWatermark int64) {
	for len(h.ended) > 0 && h.ended[0].endOffset <= highWatermark {
		h.ended = h.ended[1:]
	}
	if len(h.ended) == 0 {
		h.ended = nil
	}
}

// firstUnstable is where the oldest unsettled transaction begins, if that is below limit.
func (h *history) firstUnstable(limit int64) int64 {
	if len(h.ended) > 0 {
		limit = min(limit, h.ended[0].firstOffset)
	}
	return h.producers.firstOpen(limit)
}

// abortedIn returns the transactions whose markers lie in [from, to).
func (h *history) abortedIn(from, to int64) []abortedTxn {
	search := func(offset int64) int {
		return sort.Search(len(h.aborted), func(i int) bool { return h.aborted[i].LastOffset >= offset })
	}
	return slices.Clip(h.aborted[search(from):search(max(from, to))])
}

// Aborted returns the aborted transactions that overlap [from, to), in the order
// of their markers.
func (l *Log) Aborted(from, to int64) ([]AbortedTxn, error) {
	l.mu.Lock()
	later, closed := l.abortedIn(from, l.end), l.closed
	l.mu.Unlock()
	if closed {
		return nil, l.closedError()
	}
	var found []AbortedTxn
	for _, a := range later {
		if a.FirstOffset < to {
			found = append(found, a.AbortedTxn)
		}
		if a.stable >= to {
			break
		}
	}
	return found, nil
}

// producersAt returns the producers as of the end of segments, which are sealed
// and begin the log. It replays from the latest snapshot that can be trusted: one
// from below cleanedTo may hold a transaction whose marker has since been removed.
func (l *Log) producersAt(segments []*segment) (producers, error) {
	var h history
	from := len(segments)
	for ; ; from-- {
		boundary := l.firstBase
		if from > 0 {
			boundary = segments[from-1].tip.end
		}
		if boundary == l.snapshotAt {
			var err error
			if h.producers, err = decodeProducers(l.snapshot); err != nil {
				return producers{}, err
			}
			break
		}
		if from == 0 {
			break
		} else if boundary >= l.cleanedTo {
			saved, kept, err := segments[from-1].savedProducers(l.dir.fs)
			if err != nil {
				return producers{}, err
			}
			if kept {
				h.producers = saved
				break
			}
		}
	}
	for _, s := range segments[from:] {
		if err := newSegment(s.file, s.base).replay(s.tip.pos, &h, false); err != nil {
			return producers{}, err
		}
	}
	return h.producers, nil
}
