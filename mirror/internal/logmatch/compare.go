// Package logmatch finds, by content alone, how far two copies of a partition agree.
//
// Two clusters share no leader epochs, so nothing else can say where their logs part. The search rests on this:
//
//   - Logs that hold the same record at one offset have the same history below it.
//   - Either log may have been trimmed or compacted, so an offset that only one holds proves nothing.
//
// The package does no I/O but through the Read functions that it is given.
package logmatch

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"

	"github.com/kmirror/kmirror/protocol/batch"
)

// None stands for no offset.
const None = -1

// Reads start small, since most need one batch, and grow while they follow each other.
const (
	minReadBytes = 16 << 10
	maxReadBytes = 1 << 20
)

// A Log is one copy of a partition, from Start up to End.
type Log struct {
	Start, End int64
	// Read returns about maxBytes of batches, and at least one whole one, from the first that ends after offset.
	// It returns nothing only if there is none.
	Read func(ctx context.Context, offset int64, maxBytes int) ([]byte, error)
}

// A cursor walks a log's batches.
type cursor struct {
	log      Log
	offset   int64 // Batches that end at or before it have been passed.
	buf      []byte
	bufEnd   int64
	maxBytes int
}

// peek returns the first batch that ends after c.offset, or nil.
func (c *cursor) peek(ctx context.Context) (batch.Batch, error) {
	for fresh := false; c.offset < c.log.End; fresh = true {
		for b := range batch.All(c.buf) {
			if c.bufEnd = b.EndOffset(); c.bufEnd > c.offset {
				return b, nil
			}
			c.buf = c.buf[len(b):]
		}
		if fresh {
			break
		}
		c.maxBytes = min(max(2*c.maxBytes, minReadBytes), maxReadBytes)
		if c.offset != c.bufEnd {
			c.maxBytes = minReadBytes
		}
		var err error
		if c.buf, err = c.log.Read(ctx, c.offset, c.maxBytes); err != nil {
			return nil, err
		}
	}
	return nil, nil
}

// scanned is the outcome of compare.
type scanned struct {
	// agreed is the last batch boundary of both logs with a record in common just below it, or None.
	agreed int64
	// differs is the first offset at which the logs hold different records, or None.
	differs int64
	// bytes is how much of the local log was compared.
	bytes int
}

// compare walks the batches that reach into the offsets from up to to, which both logs must span. It stops at the
// first difference, or at the first agreement once it has compared maxBytes. No boundary above limit is an agreement.
func compare(ctx context.Context, local, source Log, from, to, limit int64, maxBytes int) (scanned, error) {
	scan := scanned{agreed: None, differs: None}
	ours := cursor{log: local, offset: from}
	theirs := cursor{log: source, offset: from}
	for ours.offset < to {
		a, err := ours.peek(ctx)
		if err != nil || a == nil || a.BaseOffset() >= to {
			return scan, err
		}
		theirs.offset = max(theirs.offset, a.BaseOffset())
		agrees, differs, next, err := against(ctx, a, &theirs)
		scan.differs = differs
		if err != nil || differs != None {
			return scan, err
		}
		scan.bytes += len(a)
		if agrees && a.EndOffset() <= limit {
			scan.agreed = a.EndOffset()
			if scan.bytes >= maxBytes {
				break
			}
		}
		ours.offset = next
	}
	return scan, nil
}

// against compares a with the batches under the cursor that overlap it. It agrees if they have a record in
// common and none of them reaches past its end. Next is the first offset beyond a that the other log may hold.
func against(ctx context.Context, a batch.Batch, theirs *cursor) (agrees bool, differs, next int64, err error) {
	for theirs.offset < a.EndOffset() {
		b, err := theirs.peek(ctx)
		switch {
		case err != nil || b == nil:
			return agrees, None, max(a.EndOffset(), theirs.log.End), err
		case b.BaseOffset() >= a.EndOffset():
			return agrees, None, b.BaseOffset(), nil
		}
		common, differs, err := compareBatches(a, b)
		if err != nil || differs != None || b.EndOffset() > a.EndOffset() {
			return false, differs, a.EndOffset(), err
		}
		agrees = agrees || common
		theirs.offset = b.EndOffset()
	}
	return agrees, None, a.EndOffset(), nil
}

// compareBatches decompresses only when the checksums do not settle it, as after compaction.
func compareBatches(a, b batch.Batch) (common bool, differs int64, err error) {
	if err := cmp.Or(a.Check(), b.Check()); err != nil {
		return false, None, err // Damage must not pass for a fork.
	}
	if a.BaseOffset() == b.BaseOffset() && a.CRC() == b.CRC() && len(a) == len(b) {
		return true, None, nil
	}
	if a.Void() && b.Count() > 0 || b.Void() && a.Count() > 0 { // A failover has rolled back what the other log still holds.
		return false, max(a.BaseOffset(), b.BaseOffset()), nil
	}
	sameWriter := a.ProducerID() == b.ProducerID() && a.ProducerEpoch() == b.ProducerEpoch() &&
		a.Control() == b.Control() && a.Transactional() == b.Transactional()
	nextTheirs, stop := iter.Pull2(b.Records(batch.MaxDecompressed))
	defer stop()
	y, errTheirs, more := nextTheirs()
	for x, errOurs := range a.Records(batch.MaxDecompressed) {
		for more && errTheirs == nil && y.Offset < x.Offset {
			y, errTheirs, more = nextTheirs()
		}
		if err := cmp.Or(errOurs, errTheirs); err != nil {
			return false, None, fmt.Errorf("compare the batches at offset %d: %w", a.BaseOffset(), err)
		}
		if !more {
			break
		}
		if y.Offset != x.Offset {
			continue
		}
		if a.Thinned() || b.Thinned() { // Redpanda's cleaner shifts the timestamps of the records that it leaves.
			y.Timestamp = x.Timestamp
		}
		if !sameWriter || !sameRecord(x, y) {
			return false, x.Offset, nil
		}
		common = true
	}
	return common, None, nil
}

func sameRecord(x, y batch.Record) bool {
	same := func(a, b []byte) bool { return bytes.Equal(a, b) && (a == nil) == (b == nil) }
	return x.Timestamp == y.Timestamp && same(x.Key, y.Key) && same(x.Value, y.Value) &&
		slices.EqualFunc(x.Headers, y.Headers, func(a, b batch.Header) bool { return a.Key == b.Key && same(a.Value, b.Value) })
}
