package storage

import (
	"fmt"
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
	blind     *blindSpot   // Nil unless some of the batches were unknown.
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
	if h.blind != nil {
		limit = min(limit, h.blind.stable)
	}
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
	later := l.abortedIn(from, l.end)
	closed := l.closed
	unknown := l.blind != nil && to > max(from, l.blind.stable, l.start)
	l.mu.Unlock()
	if closed {
		return nil, l.closedError()
	}
	if unknown {
		return nil, l.storageError(fmt.Errorf("%w: the fate of transactions below offset %d is unknown", ErrDamaged, to))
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
