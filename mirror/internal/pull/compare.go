package pull

// This file reads the evidence on which lifecycle.Compare decides. It changes nothing.

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A logPair is a partition that we lead, and its counterpart on the source.
type logPair struct {
	lead              *broker.Lead
	client            *remote.Client
	clusterID         string // Ours.
	topicID, sourceID protocol.UUID
	// record is the partition's, for its account of an earlier failover.
	record lifecycle.Record
	// aligned is lifecycle.Evidence.Aligned. It is false for a topic that is yet to be added, whatever record says.
	aligned bool
	// handedOver is the offset up to which the partition was pushed to the source and promoted there, or 0.
	handedOver int64
	compacted  bool
}

// compare returns how the local log stands to that of the source's leader, and that leader.
func (l logPair) compare(ctx context.Context) (lifecycle.Comparison, remote.Partition, error) {
	evidence, leader, err := l.readEvidence(ctx)
	if err != nil {
		return lifecycle.Comparison{}, leader, remote.Blame(err)
	}
	c, err := lifecycle.Compare(evidence)
	if err != nil {
		return c, leader, remote.Blame(err)
	}
	return c, leader, l.lead.Err() // What was read counts only if we led throughout.
}

func (l logPair) readEvidence(ctx context.Context) (lifecycle.Evidence, remote.Partition, error) {
	e := lifecycle.Evidence{Local: spanOf(l.lead), Aligned: l.aligned, Bound: logmatch.NoBound}
	id := l.lead.ID()
	leader, offsets, err := l.client.Locate(ctx, id.Topic, l.sourceID, id.Index)
	if err != nil {
		return e, leader, err
	}
	offsets.Start = l.wantedStart(offsets)
	e.Source = lifecycle.Span{Start: offsets.Start, End: offsets.End}
	e.SourceHighWatermark = offsets.HighWatermark
	if !l.aligned && !e.Local.Empty() {
		theirs, err := l.sourcesLastMirrored(ctx)
		if err != nil {
			return e, leader, err
		}
		e.Bound = lifecycle.UpperBound(l.record, theirs)
		if theirs.StoppedMillis > l.record.StoppedMillis {
			e.SharedGroups = theirs.Groups
		}
	}
	local := logmatch.Log{Start: e.Local.Start, End: e.Local.End, Read: l.readLocal}
	if e.Match, err = l.findMatch(ctx, local, leader, offsets, e.Bound); err != nil {
		return e, leader, err
	}
	if e.MayStraddle() {
		next, err := l.client.Log(leader, offsets).Read(ctx, e.Local.End, 1)
		if err != nil {
			return e, leader, err
		}
		e.Straddled = len(next) > 0 && batch.Batch(next).BaseOffset() < e.Local.End
	}
	e.CleanedEnd = l.lead.MinTruncationOffset()
	return e, leader, nil
}

// wantedStart leaves out of the source's log what lies below the start that was chosen for the copy.
func (l logPair) wantedStart(source remote.Offsets) int64 {
	if !l.aligned && !spanOf(l.lead).Empty() { // The record may be that of an earlier add.
		return source.Start
	}
	return l.record.WantedStart(lifecycle.Span{Start: source.Start, End: source.HighWatermark})
}

// readLocal passes over damage as over a gap, so that the rest of a damaged log can be compared and copying goes on.
func (l logPair) readLocal(_ context.Context, offset int64, maxBytes int) ([]byte, error) {
	for {
		batches, err := l.lead.ReadBatches(offset, maxBytes)
		if !errors.Is(err, broker.ErrDamaged) {
			return batches, err
		}
		from := offset
		for _, d := range l.lead.Damage() {
			if d.EndOffset > from && offset == from {
				offset = d.EndOffset
			}
		}
		if offset == from {
			return nil, err
		}
		if offset >= spanOf(l.lead).End {
			return nil, nil
		}
	}
}

// sourcesLastMirrored returns how far the source had copied this partition from us when it last failed over, or zero if it never has.
func (l logPair) sourcesLastMirrored(ctx context.Context) (mirrormsg.LastMirrored, error) {
	id := l.lead.ID()
	theirs, err := l.client.LastMirrored(ctx, l.clusterID, id.Topic)
	if err != nil {
		return mirrormsg.LastMirrored{}, err
	}
	i, found := slices.BinarySearchFunc(theirs.Partitions, id.Index, func(p mirrormsg.LastMirrored, index int32) int {
		return cmp.Compare(p.Partition, index)
	})
	if !found || theirs.TopicID != l.topicID {
		return mirrormsg.LastMirrored{}, nil
	}
	return theirs.Partitions[i], nil
}
