package pull

// This file fills a new copy of a partition from the source, beside the old one. Repair.go decides when, and installs it.

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/batch"
)

// newCopyReadBytes is how much one read from the source asks for.
const newCopyReadBytes = 4 << 20

// These errors spoil a new copy, which must then be begun again.
var (
	errSourceChanged = errors.New("the source's log changed under the new copy")
	errSourceCleaned = errors.New("the source compacted records that the new copy had read, and copying took longer than " +
		"delete.retention.ms; raise that setting on the source, or stop its producers")
)

// A newCopy is a replacement for a partition's log while it is filled. Only the partition's worker uses it.
type newCopy struct {
	log   *broker.Replacement
	began time.Time
	// newEpoch is as in doubtState.
	newEpoch int32
	// wholeAt is the last moment at which it is known to have held all that the source had, or zero.
	wholeAt time.Time
	// The source may have dropped a tombstone for a record in toConfirm before the new copy got to that tombstone. If the source
	// still has every one of those records, it has not.
	toConfirm lifecycle.Span
}

func (c *newCopy) span() lifecycle.Span {
	start, end := c.log.Bounds()
	return lifecycle.Span{Start: start, End: end}
}

// asLog gives the new copy to be compared.
func (c *newCopy) asLog() logmatch.Log {
	span := c.span()
	read := func(_ context.Context, offset int64, maxBytes int) ([]byte, error) {
		return c.log.ReadBatches(offset, maxBytes)
	}
	return logmatch.Log{Start: span.Start, End: span.End, Read: read}
}

// fill goes on copying from the source's log as it was at asOf, until the deadline. It reports whether the new copy then has all of
// that log, and nothing that the source has deleted.
func (c *newCopy) fill(ctx context.Context, source logmatch.Log, asOf, deadline time.Time, topic *intent.TopicSettings) (bool, error) {
	if source.Start > c.span().Start {
		if err := c.log.AdvanceStart(source.Start); err != nil {
			return false, err
		}
	}
	for c.span().End < source.End {
		if err := c.appendNext(ctx, source, topic); err != nil {
			return false, err
		}
		if time.Now().After(deadline) {
			return false, nil
		}
	}
	for c.toConfirm.Start = max(c.toConfirm.Start, source.Start); !c.toConfirm.Empty(); {
		if err := c.confirmNext(ctx, source); err != nil {
			return false, err
		}
		if time.Now().After(deadline) {
			return false, nil
		}
	}
	c.wholeAt = asOf
	return true, nil
}

func (c *newCopy) appendNext(ctx context.Context, source logmatch.Log, topic *intent.TopicSettings) error {
	before := c.span()
	batches, err := readBelievable(ctx, source, before.End, topic.Compacted)
	if err != nil {
		return err
	}
	if !before.Empty() && batch.Batch(batches).BaseOffset() < before.End {
		return errSourceChanged
	}
	err = c.log.AppendAt(batches)
	if errors.Is(err, batch.ErrCorrupt) {
		return remote.Blame(fmt.Errorf("the source sent damaged bytes: %w", err))
	}
	since := c.wholeAt
	if since.IsZero() {
		since = c.began
	}
	if topic.Compacted && time.Since(since) > topic.DeleteRetention && lifecycle.HasGaps(batches, before.End) {
		c.toConfirm = before
	}
	return err
}

// confirmNext checks that the source still has the next records of toConfirm.
func (c *newCopy) confirmNext(ctx context.Context, source logmatch.Log) error {
	from := c.toConfirm.Start
	theirs, err := readWhole(ctx, source, from)
	if err != nil {
		return err
	}
	end := min(lifecycle.LastBatchOf(theirs).EndOffset, c.toConfirm.End)
	dropped := -countRecords(theirs, end)
	for offset := from; offset < end; {
		ours, err := c.log.ReadBatches(offset, newCopyReadBytes)
		if err != nil {
			return err
		}
		dropped += countRecords(ours, end)
		offset = lifecycle.LastBatchOf(ours).EndOffset
	}
	if dropped > 0 {
		return errSourceCleaned
	}
	c.toConfirm.Start = end
	return nil
}

// countRecords counts the records in those batches that begin below end.
func countRecords(batches []byte, end int64) (records int64) {
	for b := range batch.All(batches) {
		if b.BaseOffset() < end {
			records += int64(b.Count())
		}
	}
	return records
}

// readBelievable is readWhole, but believes a gap in a topic that is not compacted only if the source shows it twice, since a batch's
// offset has no checksum.
func readBelievable(ctx context.Context, source logmatch.Log, offset int64, compacted bool) ([]byte, error) {
	batches, err := readWhole(ctx, source, offset)
	gap := lifecycle.UnexplainedGap(batches, offset)
	if err != nil || compacted || gap.Empty() {
		return batches, err
	}
	batches, err = readWhole(ctx, source, offset)
	if err == nil && lifecycle.UnexplainedGap(batches, offset) != gap {
		const format = "%w: the source's answer lacked offsets %d to %d, although its topic is not compacted"
		return nil, remote.Blame(fmt.Errorf(format, batch.ErrCorrupt, gap.Start, gap.End-1))
	}
	return batches, err
}

// readWhole returns at least one of the source's batches from offset on, and no part of one.
func readWhole(ctx context.Context, source logmatch.Log, offset int64) ([]byte, error) {
	batches, err := source.Read(ctx, offset, newCopyReadBytes)
	if err != nil {
		return nil, remote.Blame(err)
	}
	size := 0
	for b := range batch.All(batches) {
		size += len(b)
	}
	if size == 0 { // The log ends in offsets that hold no record.
		return emptyBatch(offset, source.End), nil
	}
	return batches[:size], nil
}
