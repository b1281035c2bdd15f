package share

import (
	"errors"
	"math"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage"
)

// A fetchBudget is what a fetch may still take.
type fetchBudget struct {
	records int64
	bytes   int
	strict  bool // Whether to stop at the number of records even inside a batch.
	taken   bool // Whether it has anything yet. Its first batch may be of any size.
}

func (q *fetchBudget) spent() bool { return q.records <= 0 || q.taken && q.bytes <= 0 }

// A delivery is what one fetch got from one partition: whole batches, and the records in them that are the member's.
type delivery struct {
	batches  []byte
	acquired []acquired
}

// fetch locks records for a member. What it returns beside an error has been locked too.
func (p *partition) fetch(member string, q *fetchBudget, r groupConfig, now time.Time) (d delivery, err error) {
	if !p.ready() {
		return d, nil
	}
	err = p.update(func(records *inFlight) error {
		o := p.lead.Offsets()
		records.trim(o.Start)
		records.expire(r, now)
		for at := records.start; !q.spent(); {
			from, ok := records.next(at, r)
			if !ok || from >= r.limit(o) {
				break
			}
			batches, aborted, err := p.read(from, r.limit(o), r.readCommitted)
			if err != nil || len(batches) == 0 {
				return err
			}
			at = from
			for b := range batch.All(batches) {
				records.skip(at, b.BaseOffset()) // Compacted away.
				at = b.EndOffset()
				if b.Control() || b.Count() == 0 || isAborted(b, aborted) {
					records.skip(b.BaseOffset(), at)
				} else if !d.take(records, b, member, q, r, now) {
					return nil
				}
			}
		}
		return nil
	})
	return d, err
}

// take acquires what is available of a batch, and reports whether the fetch can go on.
func (d *delivery) take(records *inFlight, b batch.Batch, member string, q *fetchBudget, r groupConfig, now time.Time) bool {
	first, ok := records.next(b.BaseOffset(), r)
	switch {
	case !ok || q.spent():
		return false
	case first >= b.EndOffset():
		return true
	case q.taken && len(b) > q.bytes:
		return false
	}
	limit := int64(math.MaxInt64)
	if q.strict {
		limit = q.records
	}
	var count int64
	d.acquired, count = records.acquire(d.acquired, first, b.EndOffset(), limit, member, r, now)
	d.batches = append(d.batches, b...)
	q.records -= count
	q.bytes -= len(b)
	q.taken = true
	return true
}

func (p *partition) read(from, limit int64, readCommitted bool) (batches []byte, aborted []storage.AbortedTxn, err error) {
	slice, err := p.lead.Log().Read(from, limit, readBytes, true)
	if errors.Is(err, kerr.OffsetOutOfRange) {
		return nil, nil, nil // The log's start has just moved, which wakes the fetch.
	}
	if err != nil {
		return nil, nil, err
	}
	defer slice.Release()
	if batches, err = slice.AppendTo(nil); err == nil && readCommitted {
		end := from
		for b := range batch.All(batches) {
			end = b.EndOffset()
		}
		aborted, err = p.lead.Log().Aborted(from, end)
	}
	return batches, aborted, errors.Join(p.lead.Err(), err)
}

func isAborted(b batch.Batch, aborted []storage.AbortedTxn) bool {
	return b.Transactional() && slices.ContainsFunc(aborted, func(txn storage.AbortedTxn) bool {
		return txn.ProducerID == b.ProducerID() && txn.FirstOffset <= b.LastOffset() && b.BaseOffset() <= txn.LastOffset
	})
}
