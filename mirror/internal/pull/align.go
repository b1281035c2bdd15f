package pull

// This file has the two actions that compare a log with the source's, and carries out what package lifecycle decides on that.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// align makes the log a prefix of the source's, by a cut if one is needed and allowed. After an error the log is either whole or
// cut as the stored record says, and it is safe to call align again.
func (p *partition) align(ctx context.Context, f *lifecycle.Facts) (instead *lifecycle.Step, err error) {
	if !f.Record.Aligned && !spanOf(p.lead).Empty() {
		if err := p.engine.shared.abortLocalTransactions(ctx, p.lead.ID()); err != nil {
			return nil, fmt.Errorf("abort the transactions that write here: %w", err)
		}
	}
	if f.MustChooseStart(p.index) {
		if err := p.chooseStart(ctx, f); err != nil {
			return failOrRetry(err)
		}
	}
	c, leader, err := p.compare(ctx, f.Record)
	if err != nil {
		return failOrRetry(err)
	}
	decision := lifecycle.DecideCut(*f, c, p.index, p.watcher.followForks.Load())
	if decision.Verdict == lifecycle.Refuse {
		return fail(lifecycle.Forked(decision.Cut, time.Now())), nil
	}
	if err := p.adoptOffsets(ctx, c.SharedGroups, f.Intent); err != nil {
		return nil, err
	}
	switch decision.Verdict {
	case lifecycle.Truncate:
		return nil, p.truncate(ctx, &f.Record, decision, c.CommonEnd)
	case lifecycle.Replace:
		return nil, p.replace(ctx, &f.Record, decision, c.CommonEnd)
	}
	if f.Recopy() { // The log is empty by now.
		p.forgetOldCopy(&f.Record)
	}
	return nil, p.prepareToFetch(ctx, &f.Record, c, leader)
}

// checkDivergence finds out whether the source has forked, after a fetch that did not fit the log.
func (p *partition) checkDivergence(ctx context.Context, f *lifecycle.Facts) (instead *lifecycle.Step, err error) {
	p.mu.Lock()
	misfits := int(p.fetch.misfits)
	p.mu.Unlock()
	if misfits > 1 && !sleep.For(ctx, retry.Backoff(misfits)) { // The last comparison settled nothing.
		return nil, ctx.Err()
	}
	c, leader, err := p.compare(ctx, f.Record)
	if err != nil {
		return failOrRetry(err)
	}
	if instead := p.stepAfterDivergence(c); instead != nil {
		return instead, nil
	}
	return nil, p.prepareToFetch(ctx, &f.Record, c, leader)
}

// stepAfterDivergence returns the step for a mirroring partition whose log is no prefix of the source's, or nil if it is one.
func (p *partition) stepAfterDivergence(c lifecycle.Comparison) *lifecycle.Step {
	decision := lifecycle.DecideDivergence(c, p.index, p.watcher.followForks.Load())
	switch decision.Verdict {
	case lifecycle.Refuse:
		return fail(lifecycle.Forked(decision.Cut, time.Now()))
	case lifecycle.Truncate:
		return &lifecycle.Step{Then: mirrormsg.Preparing}
	}
	return nil
}

func fail(because lifecycle.Cause) *lifecycle.Step {
	step := lifecycle.Fail(because)
	return &step
}

// failOrRetry fails the partition for an error of compare that no retry can mend, and returns any other.
func failOrRetry(err error) (*lifecycle.Step, error) {
	if errors.Is(err, batch.ErrOldFormat) {
		return fail(lifecycle.OldFormat(err, time.Now())), nil
	}
	return nil, err
}

// compare returns how the log stands to that of the source's leader, and that leader.
func (p *partition) compare(ctx context.Context, r lifecycle.Record) (lifecycle.Comparison, remote.Partition, error) {
	pair := logPair{
		lead:      p.lead,
		client:    p.watcher.client,
		clusterID: p.engine.host.Image().ClusterID,
		topicID:   p.added.key.TopicID,
		sourceID:  p.added.sourceID,
		record:    r,
		aligned:   r.Aligned,
	}
	c, leader, err := pair.withHandover(p.engine.host, p.engine.intents.View(), p.added.key.SourceClusterID).compare(ctx)
	if errors.Is(err, remote.ErrNotListed) { // The watcher decides what that means.
		p.watcher.refreshMetadata(p.added.topic)
	}
	if err != nil || !c.SourceIsShort {
		p.shortSince.set(time.Time{})
		return c, leader, err
	}
	if p.shortSince.get().IsZero() {
		p.shortSince.set(time.Now())
	}
	return c, leader, remote.Blame(c.Unsettled(time.Since(p.shortSince.get())))
}

// truncate makes a cut. It never returns nil: a cut ends the leader epoch, and with it p, whose successor aligns again.
func (p *partition) truncate(ctx context.Context, r *lifecycle.Record, d lifecycle.Decision, commonEnd int64) error {
	// The cut goes on record first, since the successor will find nothing left to cut.
	r.Cuts = nil
	if d.Cut.Records > 0 {
		r.Cuts = []lifecycle.Cut{d.Cut}
	}
	r.Emptied = d.CutOffset == 0
	r.Rewrites++
	if err := p.save(ctx, *r); err != nil {
		return err
	}
	if err := p.engine.shared.lowerOffsets(ctx, anyOwner, p.lead.ID(), commonEnd); err != nil {
		return fmt.Errorf("lower the offsets of groups: %w", err)
	}
	if lifecycle.CompactionPassed(d.CutOffset, p.lead.MinTruncationOffset()) {
		return errors.New("compaction has passed the cut meanwhile")
	}
	saved, err := p.lead.Cut(ctx, d.CutOffset)
	if saved != "" {
		p.engine.counters.CutRecords.WithLabelValues(p.watcher.mirror).Add(float64(d.Cut.Records))
		p.engine.log.Warn("cut records that the source does not have", "mirror", p.watcher.mirror, "topic", p.added.topic, "partition", p.index,
			"offset", d.Cut.Offset, "records", d.Cut.Records, "reason", d.Cut.Reason, "saved", saved)
		p.recordUnaskedCut(ctx, d.Cut)
	}
	return errors.Join(err, p.lead.Err())
}

// recordUnaskedCut puts a cut into the history, unless it answers a request, which does that itself.
func (p *partition) recordUnaskedCut(ctx context.Context, cut lifecycle.Cut) {
	p.mu.Lock()
	asked := p.factsLocked().PendingRequest()
	p.mu.Unlock()
	if !asked {
		cuts := []mirrormsg.Cut{{Partition: p.index, Offset: cut.Offset, Records: cut.Records, Reason: cut.Reason}}
		topics := []mirrormsg.TopicResult{{Topic: p.added.topic, Cuts: cuts}}
		p.engine.intents.Record(ctx, mirrormsg.Event{Mirror: p.watcher.mirror, Action: mirrormsg.ActionCut, Topics: topics})
	}
}

// forgetOldCopy drops what was known of a log that a recopy has emptied.
func (p *partition) forgetOldCopy(r *lifecycle.Record) {
	r.Causes = nil
	r.LostRanges = nil
	r.Emptied = true
	p.mu.Lock()
	defer p.mu.Unlock()
	p.progress = progress{sourceEnd: notKnown, sourceEpoch: p.progress.sourceEpoch}
	p.unmendable = false
}

// prepareToFetch readies a log that agrees with that of the source's leader. If the source's retention has overtaken it, the loss
// goes on record before the log moves on.
func (p *partition) prepareToFetch(ctx context.Context, r *lifecycle.Record, c lifecycle.Comparison, leader remote.Partition) error {
	if c.Source.End < r.StartOffset { // The source has forked below the start, and its new records there are wanted.
		r.StartOffset = c.Source.Start
		if err := p.save(ctx, *r); err != nil {
			return err
		}
	}
	if lost, ok := c.Lost(*r, time.Now()); ok {
		lost.Acknowledged = p.engine.shared.allGroupsPassed(ctx, p.watcher, p.added.topic, p.index, lost.EndOffset)
		r.LostRanges = lifecycle.WithLost(r.LostRanges, lost)
		r.Rewrites++
		if err := p.save(ctx, *r); err != nil {
			return err
		}
		p.engine.counters.LostRecords.WithLabelValues(p.watcher.mirror).Add(float64(lost.EndOffset - lost.StartOffset))
		p.engine.log.Warn("the source deleted records before they were copied",
			"mirror", p.watcher.mirror, "topic", p.added.topic, "partition", p.index, "from", lost.StartOffset, "to", lost.EndOffset-1)
	}
	if err := p.followStart(c.Source.Start); err != nil {
		return err
	}
	if err := p.checkHead(ctx, r, c, leader); err != nil {
		return err
	}
	if err := p.confirmCompared(ctx, *r, c, leader); err != nil {
		return err
	}
	if err := p.crossEmptyEnd(ctx, *r, leader); err != nil {
		return err
	}
	last, err := readLastBatch(p.lead)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.settings.Compacted && (!r.Aligned || r.Emptied) {
		r.WholeMillis = lifecycle.WholeAtAlignment(*r, last, time.Now())
	}
	r.Emptied = false
	p.maybeDiverged = false
	p.fetch.comparedWith = &leader
	p.fetch.last = last
	p.marks.vouched = leaderOf(leader)
	p.marks.sourceEnd = c.SourceHighWatermark
	if p.marks.end != spanOf(p.lead).End {
		p.resetMarksLocked()
	}
	p.progress.sourceEpoch = max(p.progress.sourceEpoch, leader.Epoch)
	return nil
}

// crossEmptyEnd looks into a stall. If the source's log ends in offsets that hold no record, ours gets an empty batch for them.
func (p *partition) crossEmptyEnd(ctx context.Context, r lifecycle.Record, leader remote.Partition) error {
	p.mu.Lock()
	stalled := p.fetch.stalled
	p.mu.Unlock()
	if !stalled {
		return nil
	}
	offsets, err := p.watcher.client.Offsets(ctx, leader)
	if err != nil {
		return remote.Blame(err)
	}
	end := spanOf(p.lead).End
	next, err := p.watcher.client.Log(leader, offsets).Read(ctx, end, 1)
	if err != nil {
		return remote.Blame(err)
	}
	if len(next) == 0 && end < offsets.HighWatermark {
		empty := emptyBatch(end, offsets.HighWatermark)
		p.mu.Lock()
		mustSave := p.noticeStaleLocked(empty)
		p.mu.Unlock()
		if mustSave {
			if err := p.save(ctx, r); err != nil {
				return err
			}
		}
		if err := p.lead.AppendAt(empty); err != nil {
			return err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fetch.stalled = false
	return nil
}

// emptyBatch covers the offsets from start up to end, or as many of them as a batch can.
func emptyBatch(start, end int64) []byte {
	return batch.BuildEmpty(start, int32(min(end-start, math.MaxInt32)))
}

// adoptOffsets makes the offsets here of groups that the source once copied from us count as copies of the source's. They then go
// if the source has deleted them since it failed over.
func (p *partition) adoptOffsets(ctx context.Context, groups []string, asked lifecycle.Intent) error {
	var offsets []broker.OwnedOffset
	for _, group := range groups {
		offsets = append(offsets, broker.OwnedOffset{
			Group: group, Partition: p.lead.ID(), Offset: broker.AdoptOffset, Since: time.UnixMilli(asked.AddedMillis),
		})
	}
	if err := p.engine.shared.commitOffsets(ctx, intent.Owner(p.watcher.mirror), offsets); err != nil {
		return fmt.Errorf("hand the groups' offsets over to the mirror: %w", err)
	}
	return nil
}
