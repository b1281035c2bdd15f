package logmatch

import (
	"context"
	"errors"

	"github.com/kmirror/kmirror/protocol/batch"
)

// otherBatch is the problem of two batches that agree in the records which both hold.
const otherBatch = "the batch here is not the source's"

// An Audited says how far Audit got.
type Audited struct {
	// Next is where to go on or, if Problem is set, the offset at which the logs differ.
	Next    int64
	Problem string
	Bytes   int
	// OneSided is set if a log lacks records that the other holds, whether or not that is the Problem.
	OneSided bool
}

// Audit compares every batch that reaches into the offsets from up to to, which both logs must span, until it
// has read about maxBytes. Unlike compare it wants the very same batches in both logs. If compacted is set, either
// may lack records, and those that both hold must be equal.
func Audit(ctx context.Context, local, source Log, from, to int64, maxBytes int, compacted bool) (Audited, error) {
	ours := cursor{log: local, offset: from}
	theirs := cursor{log: source, offset: from}
	bytes := 0
	oneSided := false
	for {
		if next := min(ours.offset, theirs.offset); bytes >= maxBytes && next > from {
			return Audited{Next: min(next, to), Bytes: bytes, OneSided: oneSided}, nil
		}
		a, errOurs := ours.peek(ctx)
		b, errTheirs := theirs.peek(ctx)
		if err := errors.Join(errOurs, errTheirs); err != nil {
			return Audited{}, err
		}
		haveOurs := a != nil && a.BaseOffset() < to
		haveTheirs := b != nil && b.BaseOffset() < to
		var at int64
		var problem string
		switch {
		case !haveOurs && !haveTheirs:
			return Audited{Next: to, Bytes: bytes, OneSided: oneSided}, nil
		case !haveOurs || haveTheirs && b.EndOffset() <= a.BaseOffset():
			at, problem = alone(b, compacted, "the source has a batch that is missing here")
			oneSided = oneSided || b.Count() > 0 && b.Check() == nil
			theirs.offset = b.EndOffset()
			ours.offset = max(ours.offset, b.EndOffset())
			bytes += len(b)
		case !haveTheirs || a.EndOffset() <= b.BaseOffset():
			at, problem = alone(a, compacted, "there is a batch here that the source does not have")
			oneSided = oneSided || a.Count() > 0 && a.Check() == nil
			ours.offset = a.EndOffset()
			theirs.offset = max(theirs.offset, a.EndOffset())
			bytes += len(a)
		default:
			at, problem = overlapping(a, b, compacted)
			oneSided = oneSided || a.CRC() != b.CRC() && (problem == "" || problem == otherBatch)
			end := min(a.EndOffset(), b.EndOffset())
			ours.offset = end
			theirs.offset = end
			bytes += len(b)
		}
		if problem != "" {
			return Audited{Next: max(at, from), Problem: problem, Bytes: bytes, OneSided: oneSided}, nil
		}
	}
}

func alone(b batch.Batch, compacted bool, problem string) (int64, string) {
	if err := b.Check(); err != nil {
		return b.BaseOffset(), err.Error()
	} else if compacted || b.Count() == 0 {
		return None, ""
	}
	return b.BaseOffset(), problem
}

func overlapping(ours, theirs batch.Batch, compacted bool) (int64, string) {
	at := min(ours.BaseOffset(), theirs.BaseOffset())
	switch _, differs, err := compareBatches(ours, theirs); {
	case err != nil && ours.Check() != nil:
		return ours.BaseOffset(), "the batch here is damaged: " + err.Error()
	case err != nil:
		return at, "a batch cannot be read: " + err.Error()
	case differs != None:
		return differs, "the record here is not the source's"
	case !compacted && (ours.BaseOffset() != theirs.BaseOffset() || ours.CRC() != theirs.CRC()):
		return at, otherBatch
	}
	return None, ""
}
