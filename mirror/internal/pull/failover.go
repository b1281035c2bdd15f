package pull

// This file has those actions of a failover that are more than one call. None of them uses the source.

import (
	"context"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// minOutageMillis is above the RPO of a healthy copy.
const minOutageMillis = 2000

// makeReceipt notes in the record where copying has ended, how the plan changes the log, and the leader epoch that the failover must reach.
func (p *partition) makeReceipt(ctx context.Context, f *lifecycle.Facts) error {
	now := time.Now()
	r := &f.Record
	p.mu.Lock()
	receipt := p.receiptLocked(now)
	sourceEpoch := p.progress.sourceEpoch
	sourceStart := p.start.get().source
	p.mu.Unlock()
	if plan := f.Intent.Plan; plan != nil && plan.Promoted && sourceStart > 0 {
		if err := p.advanceStart(sourceStart); err != nil {
			return err
		}
	}
	planned, err := p.applyPlan(ctx, f.Intent.Plan, receipt)
	if err != nil {
		return err
	}
	r.Receipt = planned.receipt
	r.Rollback = planned.rollback
	r.StoppedMillis = now.UnixMilli()
	r.StopEpoch = lifecycle.StopEpoch(p.lead.Epoch(), max(r.SourceEpoch, sourceEpoch))
	return p.saveUndone(ctx, r, planned.undone)
}

// receiptLocked is the account of the partition's failover or, before one, of a failover now.
func (p *partition) receiptLocked(now time.Time) lifecycle.Receipt {
	if r := p.record.Unpack(); r.State == mirrormsg.Stopping || r.State == mirrormsg.Stopped {
		return r.Receipt
	}
	offsets := p.lead.Offsets()
	receipt := lifecycle.Receipt{
		Partition:          p.index,
		LastMirroredOffset: offsets.End - 1,
		LostRecords:        notKnown,
	}
	if r := p.record.Unpack(); !r.Aligned && offsets.Start < offsets.End {
		receipt.Unaligned = true
		receipt.MirroredEnd = r.MirroredEnd()
	}
	if rpo := p.rpoMillisLocked(now); rpo > minOutageMillis {
		receipt.OutageMillis = rpo
	}
	retainedFrom := p.lead.RetainedFrom(now.Add(-time.Duration(receipt.OutageMillis) * time.Millisecond))
	receipt.ExpiringRecords = max(0, retainedFrom-offsets.Start)
	if p.progress.sourceEnd != notKnown {
		receipt.LostRecords = max(0, p.progress.sourceEnd-offsets.End)
	}
	for _, producer := range p.lead.TransactionalProducers() {
		if producer.TxnFirstOffset >= 0 {
			receipt.AbortedTransactions++
		}
	}
	return receipt
}

// lowerReceipt corrects r's receipt if this log lacks records that the leader which made it had. It saves the correction at once,
// since the markers that come next would hide the difference from a later attempt.
func (p *partition) lowerReceipt(ctx context.Context, f *lifecycle.Facts) error {
	r := &f.Record
	end := p.lead.Offsets().End
	receipt, lowered := r.Receipt.LoweredTo(end)
	if !lowered {
		return nil
	}
	if part, _, mayCut := f.Intent.Plan.For(p.index); mayCut && end < part.Cut() {
		receipt = receipt.FallenShort(lifecycle.WhyVoid(part, *r, end))
		r.Rollback.Commits = nil // Their data may be among what is missing.
	}
	if r.Rollback.Cuts() {
		r.Rollback.Offset = end
	}
	r.Receipt = receipt
	return p.save(ctx, *r)
}

// raiseEpoch succeeds only if the leader epoch was high enough already. To raise it ends p, and p's successor takes the step again.
func (p *partition) raiseEpoch(atLeast int32) error {
	if change, due := p.lead.EpochRaise(atLeast); due {
		return p.change(change)
	}
	return p.lead.Err()
}

func (p *partition) makeWritable(receipt lifecycle.Receipt) error {
	grace := metadata.RetentionGrace{EndOffset: receipt.LastMirroredOffset + 1, Millis: receipt.OutageMillis}
	return p.change(p.lead.WritableChange(grace))
}
