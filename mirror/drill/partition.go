package drill

// This file copies one partition up to the end of its outline.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	readBytes = 4 << 20
	// patience is how long a partition is tried again without getting further, as while a broker of the standby restarts.
	patience = time.Minute
)

// A partition is for one goroutine at a time.
type partition struct {
	copier    *copier
	name      partitionName
	topicID   protocol.UUID
	compacted bool

	outline mirrormsg.Outline
	// rewritten is set while the log holds batches of another generation than the outline's.
	rewritten bool
	// since is the offset that Config.Since has led to, once sinceKnown is set.
	since      int64
	sinceKnown bool
	// counted is the offset up to which progress has been given this partition's share.
	counted int64
	// inexact says why the last round may not have copied just what the outline stood for, if so.
	inexact string
}

func (p *partition) lead() (*broker.Lead, error) {
	return p.copier.host.Lead(p.name.topic, p.name.index)
}

func (p *partition) aimAt(outline mirrormsg.Outline) {
	p.rewritten = p.rewritten || outline.Generation != p.outline.Generation
	p.outline = outline
	p.inexact = ""
	p.copier.offsetsTotal.Add(max(0, outline.EndOffset-max(p.counted, outline.StartOffset)))
	p.counted = max(p.counted, outline.StartOffset)
}

// count gives progress the offsets up to end.
func (p *partition) count(end int64) {
	p.copier.offsetsDone.Add(max(0, end-p.counted))
	p.counted = max(p.counted, end)
}

// copyToOutline makes the log end where the outline does.
func (p *partition) copyToOutline(ctx context.Context) error {
	movedAt := time.Now()
	for failures := 0; ; failures++ {
		before := p.counted
		err := p.tryCopy(ctx)
		if p.counted > before {
			movedAt = time.Now()
			failures = 0
		}
		switch {
		case err == nil || errors.Is(err, broker.ErrNoRoom):
			return adviseOnRoom(err)
		case errors.Is(err, kerr.TopicAuthorizationFailed):
			return fmt.Errorf("%w; the drill needs READ on the standby's topics", err)
		case time.Since(movedAt) > patience:
			return fmt.Errorf("it cannot be copied from the standby: %w", err)
		case !sleep.For(ctx, retry.Backoff(failures)):
			return ctx.Err()
		}
	}
}

func adviseOnRoom(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w; give a larger --dir, or copy less with --since or --topic", err)
}

func (p *partition) tryCopy(ctx context.Context) error {
	lead, err := p.cutBack(ctx)
	if err != nil {
		return err
	}
	end := p.outline.EndOffset
	if err := p.advanceStart(lead, p.outline.StartOffset); err != nil || lead.Offsets().End >= end {
		return err
	}
	client := p.copier.from.client
	leader, offsets, err := client.Locate(ctx, p.name.topic, p.topicID, p.name.index)
	if err != nil {
		return err
	}
	if since := p.copier.cfg.Since; !since.IsZero() && !p.compacted && !p.sinceKnown {
		unpaced := func(l logmatch.Log) logmatch.Log { return l }
		if p.since, err = client.StartOffset(ctx, leader, max(0, since.UnixMilli()), unpaced); err != nil {
			return err
		}
		if p.since > end { // A transaction may lie across the cut.
			if p.since, err = logmatch.BetweenTransactions(ctx, client.Log(leader, offsets), end); err != nil {
				return err
			}
		}
		p.sinceKnown = true
	}
	if offsets.Start > max(p.since, lead.Offsets().End) {
		p.inexact = "the standby deletes its records faster than they are copied"
	}
	if offsets.Start > lead.Offsets().End || p.since > lead.Offsets().End {
		if err := p.advanceStart(lead, max(offsets.Start, p.since)); err != nil {
			return err
		}
	}
	source := client.Log(leader, offsets)
	for lead.Offsets().End < min(end, source.End) {
		if err := p.appendNext(ctx, lead, source); err != nil {
			return err
		}
	}
	if source.End < end {
		const format = "its high watermark there stays at %d, below %d, as when too few replicas are in sync; a failover would keep the rest"
		return fmt.Errorf(format, source.End, end)
	}
	return nil
}

// cutBack removes what the outline does not have, and returns the leadership that follows.
func (p *partition) cutBack(ctx context.Context) (*broker.Lead, error) {
	lead, err := p.lead()
	if err != nil || !p.rewritten && lead.Offsets().End <= p.outline.EndOffset {
		return lead, err
	}
	offset := p.outline.EndOffset
	if p.rewritten || offset < lead.Offsets().Start || lifecycle.CompactionPassed(offset, lead.MinTruncationOffset()) {
		offset = 0
		p.sinceKnown = false
	}
	if _, err := lead.Cut(ctx, offset); err != nil {
		return nil, err
	}
	p.rewritten = false
	return p.lead()
}

func (p *partition) advanceStart(lead *broker.Lead, start int64) error {
	start = min(start, p.outline.EndOffset)
	p.count(start)
	if start <= lead.Offsets().Start {
		return nil
	}
	return lead.AdvanceStart(start)
}

// appendNext appends the standby's next batches, as far as they lie below the outline's end.
func (p *partition) appendNext(ctx context.Context, lead *broker.Lead, source logmatch.Log) error {
	from := lead.Offsets().End
	batches, err := source.Read(ctx, from, readBytes)
	if err != nil {
		return err
	}
	size := 0
	for b := range batch.All(batches) {
		if b.EndOffset() > p.outline.EndOffset {
			break
		}
		size += len(b)
	}
	batches = batches[:size]
	if size == 0 { // No record is left below the end.
		batches = batch.BuildEmpty(from, int32(min(p.outline.EndOffset-from, math.MaxInt32)))
	}
	if p.compacted && lifecycle.HasGaps(batches, from) { // Records may have been dropped for ones beyond the cut.
		p.inexact = "the standby compacts it up to the cut while it is copied"
	}
	if err := lead.AppendAt(batches); err != nil {
		return err
	}
	p.copier.bytes.Add(int64(size))
	p.count(lead.Offsets().End)
	return nil
}
