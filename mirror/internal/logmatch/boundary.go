package logmatch

// This file finds where a copy can start without holding only the tail of a transaction.

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	// A transaction's data is looked for until the timestamps have passed maxTransactionTime, which is Kafka's default for
	// transaction.max.timeout.ms, and in at least minLookAheadBytes, since producers choose their timestamps.
	maxTransactionTime = 15 * time.Minute
	minLookAheadBytes  = 64 << 20
	boundaryReadBytes  = 1 << 20
	// The log is read backwards in steps that grow from firstStepBack offsets to maxStepBack.
	firstStepBack = 256
	maxStepBack   = 1 << 16
)

// A header is what the search needs of a transactional batch.
type header struct {
	offset, producer int64
	marker           bool
	// mayContinue is set for data that is not the first of its producer epoch, and so may not be the first of its transaction.
	mayContinue bool
}

func headerOf(b batch.Batch) header {
	return header{offset: b.BaseOffset(), producer: b.ProducerID(), marker: b.Control(), mayContinue: !b.Control() && b.BaseSequence() != 0}
}

// BetweenTransactions returns the highest offset, up to the given one, that no transaction has data on both sides of. That may be
// the log's start. No transaction may be open below the given offset.
func BetweenTransactions(ctx context.Context, log Log, offset int64) (int64, error) {
	// A producer stays in first while it is not known whether its first batch from offset on begins a transaction.
	first, offset, err := firstBatches(ctx, log, offset)
	if err != nil {
		return 0, err
	}
	maps.DeleteFunc(first, func(_ int64, h header) bool { return !h.mayContinue })
	passed := map[int64]header{} // Each producer's first batch between end and offset.
	for end, step := offset, int64(firstStepBack); len(first) > 0 && end > log.Start; step = min(2*step, maxStepBack) {
		from := max(log.Start, end-step)
		headers, err := headersIn(ctx, log, from, end)
		if err != nil {
			return 0, err
		}
		for _, h := range slices.Backward(headers) {
			passed[h.producer] = h
			if _, unsettled := first[h.producer]; !unsettled {
				continue
			}
			delete(first, h.producer)
			if h.marker {
				continue
			}
			// The copy must hold this batch, and so gains all that was passed.
			offset = h.offset
			for producer, gained := range passed {
				if gained.mayContinue {
					first[producer] = gained
				}
			}
			clear(passed)
		}
		end = from
	}
	return max(offset, log.Start), nil
}

// firstBatches returns each producer's first transactional batch from offset on. It lowers an offset that lies inside one.
func firstBatches(ctx context.Context, log Log, offset int64) (first map[int64]header, lowered int64, err error) {
	first = map[int64]header{}
	var bytesRead int
	var firstMillis, lastMillis int64
	for next := offset; next < log.End; {
		if bytesRead >= minLookAheadBytes && lastMillis-firstMillis > maxTransactionTime.Milliseconds() {
			break
		}
		batches, err := log.Read(ctx, next, boundaryReadBytes)
		if err != nil || len(batches) == 0 {
			return first, offset, err
		}
		for b := range batch.All(batches) {
			lastMillis = b.MaxTimestamp()
			if bytesRead == 0 {
				firstMillis = lastMillis
			}
			bytesRead += len(b)
			next = b.EndOffset()
			if _, seen := first[b.ProducerID()]; b.Transactional() && !seen {
				first[b.ProducerID()] = headerOf(b)
				offset = min(offset, b.BaseOffset())
			}
		}
	}
	return first, offset, nil
}

// headersIn returns, in order, those of the transactional batches whose last offsets lie from one offset up to another.
func headersIn(ctx context.Context, log Log, from, end int64) (headers []header, err error) {
	for from < end {
		batches, err := log.Read(ctx, from, boundaryReadBytes)
		if err != nil || len(batches) == 0 {
			return headers, err
		}
		for b := range batch.All(batches) {
			from = b.EndOffset()
			if from <= end && b.Transactional() {
				headers = append(headers, headerOf(b))
			}
		}
	}
	return headers, nil
}
