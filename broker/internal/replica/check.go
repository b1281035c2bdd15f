package replica

// This file has replicas check their own bytes.

import (
	"context"
	"errors"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
)

// Scrub reads every file of the log, and calls pace for the bytes as it goes. A damaged log goes offline.
func (p *Partition) Scrub(ctx context.Context, pace func(bytes int) error) {
	if p.log == nil {
		return
	}
	err := p.log.Scrub(ctx, pace)
	p.checkLog()
	if ctx.Err() == nil {
		p.set.report(p, "scrubbing", err)
	}
}

// A Range is the offsets of a partition from Start up to End, which is exclusive.
type Range struct {
	Partition  metadata.PartitionID
	Start, End int64
}

// Check reads our replica's batches in a range, as far as it holds them. It returns why the replica is offline, or
// cannot read them, if so.
func (s *Set) Check(ctx context.Context, r Range) error {
	p, err := s.opened(r.Partition)
	if err != nil {
		return err
	}
	if err := p.log.CheckFiles(); err != nil { // Reads go through descriptors, which outlive their files.
		return p.checked(err)
	}
	for offset := r.Start; ctx.Err() == nil; {
		o := p.log.Offsets()
		offset = max(offset, o.Start)
		if offset >= min(r.End, o.End) {
			p.checkLog()
			return p.Failure()
		}
		slice, err := p.log.Read(offset, o.End, copyBytes, true) // It gives out nothing unchecked.
		slice.Release()
		if err == nil {
			offset = slice.EndOffset()
		} else if !errors.Is(err, kerr.OffsetOutOfRange) { // Otherwise the log has just been trimmed or cut.
			return p.checked(err)
		}
	}
	return ctx.Err()
}
