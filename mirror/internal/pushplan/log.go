// Package pushplan decides what a push sends next, and compares a log here with its target's. It does no I/O but through the Read
// functions that it is given.
//
// Kafka has no request that appends at a given offset, so a push fills every offset in turn: with the committed record that has it
// here, or else with filler that no consumer is left to see. These rules keep two writers, or one that has lost an answer, from
// filling an offset twice:
//
//   - A partition has one request in flight. After any doubt the writer reads the target's end, and goes on from there.
//   - The producer id, epoch and sequence of an append follow from the target's last batch. So two appends for one offset are the same
//     to the target, which takes only one.
//   - Only markers raise the producer epoch, and every request for markers does. That fences whatever was sent before it.
//   - A marker's coordinator epoch is its writer's leader epoch. That fences the markers of earlier leaders.
//
// Nothing fences a marker until a later one has been appended. For that moment the driver relies on a lease, and on a log that is still.
package pushplan

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/kmirror/kmirror/protocol/batch"
)

// None stands for no offset.
const None = -1

// fillerKey is the key of the tombstones that fill a compacted topic's gaps.
const fillerKey = "\x00kmirror-filler\x00"

// IsFiller reports whether a record only stands in for a gap.
func IsFiller(r batch.Record) bool { return r.Value == nil && string(r.Key) == fillerKey }

// A Log is one copy of a partition, from Start up to End. No transaction is open below End.
type Log struct {
	Start, End int64
	// Read returns batches from the first that ends after offset, and at least one if there is any.
	Read func(ctx context.Context, offset int64) (Chunk, error)
}

// A Chunk is what one read at read_committed gives.
type Chunk struct {
	Batches []byte
	Aborted []Aborted
}

// Aborted is a transaction that runs from FirstOffset to its producer's next ABORT marker.
type Aborted struct{ ProducerID, FirstOffset int64 }

// Committed returns the chunk's batches less those of aborted transactions, and the offset at which the chunk ends, or None.
func (c Chunk) Committed() (batches []batch.Batch, end int64) {
	waiting := slices.SortedFunc(slices.Values(c.Aborted), func(a, b Aborted) int { return cmp.Compare(a.FirstOffset, b.FirstOffset) })
	aborting := map[int64]bool{}
	end = None
	for b := range batch.All(c.Batches) {
		end = b.EndOffset()
		for len(waiting) > 0 && waiting[0].FirstOffset < end {
			aborting[waiting[0].ProducerID] = true
			waiting = waiting[1:]
		}
		if marker, ok := b.Marker(); ok && !marker.Commit {
			delete(aborting, marker.ProducerID)
		}
		if b.Control() || !b.Transactional() || !aborting[b.ProducerID()] {
			batches = append(batches, b)
		}
	}
	return batches, end
}

func holdsRecords(b batch.Batch) bool { return !b.Control() && b.Count() > 0 }

func decode(b batch.Batch) ([]batch.Record, error) {
	var records []batch.Record
	for r, err := range b.Records(batch.MaxDecompressed) {
		if err != nil {
			return nil, fmt.Errorf("read the batch at offset %d: %w", b.BaseOffset(), err)
		}
		records = append(records, r)
	}
	return records, nil
}

func sameRecord(x, y batch.Record) bool {
	return x.Timestamp == y.Timestamp && sameBytes(x.Key, y.Key) && sameBytes(x.Value, y.Value) &&
		slices.EqualFunc(x.Headers, y.Headers, func(a, b batch.Header) bool { return a.Key == b.Key && sameBytes(a.Value, b.Value) })
}

func sameBytes(a, b []byte) bool { return bytes.Equal(a, b) && (a == nil) == (b == nil) }

// Batches calls visit with each batch that reaches into the offsets from offset up to End, but for those of aborted transactions,
// until it returns false.
func (l Log) Batches(ctx context.Context, offset int64, visit func(batch.Batch) (bool, error)) error {
	c := cursor{log: l, offset: max(offset, l.Start)}
	for {
		b, err := c.peekBatch(ctx)
		if b == nil {
			return err
		}
		if more, err := visit(b); !more || err != nil {
			return err
		}
		c.offset = b.EndOffset()
	}
}

// Records is Batches for the records that a consumer sees at read_committed.
func (l Log) Records(ctx context.Context, offset int64, visit func(batch.Record) bool) error {
	return l.Batches(ctx, offset, func(b batch.Batch) (bool, error) {
		if !holdsRecords(b) {
			return true, nil
		}
		records, err := decode(b)
		for _, r := range records {
			if r.Offset >= max(offset, l.Start) && r.Offset < l.End && !visit(r) {
				return false, nil
			}
		}
		return true, err
	})
}

// A cursor walks a log's committed batches.
type cursor struct {
	log Log
	// offset is the lowest that has not been passed.
	offset int64
	// batches are the rest of the last chunk.
	batches []batch.Batch
	// withAborted has the batches of aborted transactions walked too. Aborted then has the base offsets of those in the last chunk.
	withAborted bool
	aborted     map[int64]bool
	// readTo is where the last chunk ends.
	readTo int64
	// bytes counts what has been read.
	bytes int
}

// peekBatch returns the first batch that ends after c.offset, or nil.
func (c *cursor) peekBatch(ctx context.Context) (batch.Batch, error) {
	for c.offset < c.log.End {
		for len(c.batches) > 0 && c.batches[0].EndOffset() <= c.offset {
			c.batches = c.batches[1:]
		}
		if len(c.batches) > 0 {
			if c.batches[0].BaseOffset() >= c.log.End {
				break
			}
			return c.batches[0], nil
		}
		from := max(c.offset, c.readTo)
		if from >= c.log.End {
			break
		}
		chunk, err := c.log.Read(ctx, from)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return nil, err
		}
		c.bytes += len(chunk.Batches)
		c.batches, c.readTo = chunk.Committed()
		c.aborted = nil
		if c.withAborted && len(chunk.Aborted) > 0 {
			c.addAborted(chunk)
		}
		if c.readTo <= from {
			c.batches = nil
			c.readTo = c.log.End
		}
	}
	return nil, nil
}

// addAborted adds the other batches of a chunk to its committed ones.
func (c *cursor) addAborted(chunk Chunk) {
	committed := c.batches
	c.batches = slices.Collect(batch.All(chunk.Batches))
	c.aborted = map[int64]bool{}
	for _, b := range c.batches {
		if len(committed) > 0 && committed[0].BaseOffset() == b.BaseOffset() {
			committed = committed[1:]
		} else {
			c.aborted[b.BaseOffset()] = true
		}
	}
}

// Rewind returns where the earliest aborted transaction that spans an offset begins, or else that offset. A failover can roll back a
// transaction that had been committed, and so pushed.
func (l Log) Rewind(ctx context.Context, offset int64) (int64, error) {
	if offset < l.Start || offset >= l.End {
		return offset, nil
	}
	chunk, err := l.Read(ctx, offset)
	for _, txn := range chunk.Aborted {
		offset = min(offset, txn.FirstOffset)
	}
	return offset, err
}
