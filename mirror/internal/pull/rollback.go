package pull

// This file carries out a partition's part of a failover's plan. A failover must end, so a plan that cannot be carried out is given up,
// and the receipt says why.

import (
	"context"
	"errors"
	"io"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	scanBytes = 1 << 20
	// maxCountedBytes bounds what is read only to count the records that are rolled back.
	maxCountedBytes = 256 << 20
	// offsetsPatience is how long a failover waits for the coordinators of the groups that its plan has offsets for.
	offsetsPatience = 30 * time.Second

	noRoomToSave = "its disk has no room to save the records that were to be rolled back"
	damagedTail  = "its last records are damaged"
)

// A plannedFailover is what a plan does to one log.
type plannedFailover struct {
	receipt  lifecycle.Receipt
	rollback consistency.Rollback
	undone   map[int64]int64 // See consistency.Scan.
}

// applyPlan finds what a plan, which may be nil, does to the log, given the receipt of a failover without one. It changes nothing.
func (p *partition) applyPlan(ctx context.Context, plan *lifecycle.Plan, receipt lifecycle.Receipt) (plannedFailover, error) {
	p.mu.Lock()
	record := p.record.Unpack()
	commitEnd := p.marks.commitEnd
	p.mu.Unlock()
	part, guarantee, mayCut := plan.For(p.index)
	receipt.Guarantee = guarantee
	end := receipt.LastMirroredOffset + 1
	if !mayCut {
		return plannedFailover{receipt: receipt}, nil
	}
	if why := lifecycle.WhyVoid(part, record, end); why != "" {
		return plannedFailover{receipt: receipt.FallenShort(why)}, nil
	}
	if commitEnd <= part.Cut() {
		return plannedFailover{receipt: receipt}, nil
	}
	scan := consistency.NewScan(part)
	counted := 0
	err := p.eachBatch(ctx, part.From(), end, func(b batch.Batch) bool {
		scan.Note(b)
		if scan.Decided() {
			counted += len(b)
		}
		return counted < maxCountedBytes
	})
	if errors.Is(err, broker.ErrDamaged) {
		return plannedFailover{receipt: receipt.FallenShort(damagedTail)}, nil
	}
	rollback := scan.Finish(end)
	switch {
	case err != nil || !rollback.Cuts():
		return plannedFailover{receipt: receipt}, err
	case lifecycle.CompactionPassed(rollback.Offset, p.lead.MinTruncationOffset()):
		return plannedFailover{receipt: receipt.FallenShort("compaction has acted on records that were to be rolled back")}, nil
	}
	receipt = receipt.RolledBack(rollback, scan.Records, len(scan.Undone))
	return plannedFailover{receipt: receipt, rollback: rollback, undone: scan.Undone}, nil
}

// eachBatch shows visit the batches from one offset up to another, until it returns false.
func (p *partition) eachBatch(ctx context.Context, from, to int64, visit func(batch.Batch) bool) error {
	for from = max(from, spanOf(p.lead).Start); from < to && ctx.Err() == nil; {
		batches, err := p.lead.ReadBatches(from, scanBytes)
		if err != nil || len(batches) == 0 {
			return err
		}
		for b := range batch.All(batches) {
			if b.BaseOffset() >= to || !visit(b) {
				return nil
			}
			from = b.EndOffset()
		}
	}
	return ctx.Err()
}

// saveUndone saves the batches below the cut that are about to be aborted, since compaction will drop them.
func (p *partition) saveUndone(ctx context.Context, r *lifecycle.Record, undone map[int64]int64) error {
	if len(undone) == 0 {
		return nil
	}
	from := slices.Min(slices.Collect(maps.Values(undone)))
	_, err := p.lead.SaveForeign(from, func(w io.Writer) (writeErr error) {
		readErr := p.eachBatch(ctx, from, r.Rollback.Offset, func(b batch.Batch) bool {
			if first, isUndone := undone[b.ProducerID()]; isUndone && b.BaseOffset() >= first {
				_, writeErr = w.Write(b)
			}
			return writeErr == nil
		})
		return errors.Join(readErr, writeErr)
	})
	if errors.Is(err, broker.ErrNoRoom) {
		*r = r.WithoutRollback(r.Rollback.End, noRoomToSave)
		return nil
	}
	return err
}

// rollBack makes the cut, unless this log has had it. A cut ends the leader epoch, and with it p, whose successor takes the step again.
func (p *partition) rollBack(ctx context.Context, r *lifecycle.Record) error {
	log := spanOf(p.lead)
	offset := r.Rollback.Offset
	if !r.Rollback.Cuts() || log.End <= offset {
		return nil
	}
	first, err := p.lead.ReadBatches(max(offset, log.Start), 1)
	if err != nil && !errors.Is(err, broker.ErrDamaged) {
		return err
	}
	if len(first) > 0 && batch.Batch(first).Void() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	saved, err := p.lead.Cut(ctx, offset)
	if saved == "" && errors.Is(err, broker.ErrNoRoom) {
		*r = r.WithoutRollback(log.End, noRoomToSave)
		return p.save(ctx, *r)
	}
	if saved != "" {
		p.engine.counters.CutRecords.WithLabelValues(p.watcher.mirror).Add(float64(log.End - offset))
		p.engine.log.Warn("rolled back records, so that each transaction is whole", "mirror", p.watcher.mirror, "topic", p.added.topic,
			"partition", p.index, "offset", offset, "records", r.Receipt.RolledBackRecords, "saved", saved)
	}
	return errors.Join(err, p.lead.Err())
}

// Recommit passes over the offsets that were cut, and ends the pieces that are kept. It can be repeated.
func Recommit(lead *broker.Lead, r consistency.Rollback) error {
	if !r.Cuts() {
		return nil
	}
	for end := spanOf(lead).End; end < r.End; end = spanOf(lead).End {
		if err := lead.AppendAt(batch.BuildVoid(end, int32(min(r.End-end, math.MaxInt32)))); err != nil {
			return err
		}
	}
	open := map[int64]bool{}
	for _, producer := range lead.TransactionalProducers() {
		open[producer.ID] = producer.TxnFirstOffset >= 0
	}
	for _, c := range r.Commits {
		if !open[c.Producer] {
			continue
		}
		marker := batch.Marker{ProducerID: c.Producer, ProducerEpoch: c.Epoch, CoordinatorEpoch: c.CoordinatorEpoch, Commit: true}
		b := batch.BuildMarker(marker, time.Now().UnixMilli())
		b.SetBaseOffset(spanOf(lead).End)
		if err := lead.AppendAt(b); err != nil {
			return err
		}
	}
	return nil
}

// commitKeptOffsets gives groups the offsets of the transactions that are kept. Without them they would only repeat some input.
func (p *partition) commitKeptOffsets(ctx context.Context, f *lifecycle.Facts) error {
	part, _, _ := f.Intent.Plan.For(p.index)
	receipt := &f.Record.Receipt
	var offsets []broker.OwnedOffset
	for _, o := range part.Offsets {
		offsets = append(offsets, broker.OwnedOffset{
			Group:     o.Group,
			Partition: p.lead.ID(),
			Offset:    max(spanOf(p.lead).Start, min(o.Offset, receipt.LastMirroredOffset+1)),
			Metadata:  o.Metadata,
			Since:     time.UnixMilli(f.Intent.AddedMillis),
			Final:     true,
		})
	}
	err := p.engine.shared.commitOffsets(ctx, intent.Owner(p.watcher.mirror), offsets)
	if err == nil || time.Since(time.UnixMilli(f.Record.StoppedMillis)) < offsetsPatience {
		return err
	}
	if receipt.Guarantee == mirrormsg.GuaranteeExactlyOnce {
		receipt.Guarantee = mirrormsg.GuaranteeWholeTransactions
		receipt.Shortfall = "its groups could not be given their last offsets: " + err.Error()
	}
	return nil
}

// previewFailover gives the receipt and the outline of a failover now, by a plan.
func (p *partition) previewFailover(ctx context.Context, plan *lifecycle.Plan) (lifecycle.Receipt, mirrormsg.Outline, error) {
	now := time.Now()
	p.mu.Lock()
	receipt := p.receiptLocked(now)
	outline := mirrormsg.Outline{
		Partition:    p.index,
		StartOffset:  spanOf(p.lead).Start,
		NextOffset:   receipt.LastMirroredOffset + 1,
		Generation:   p.record.Unpack().AddEpoch<<16 + int64(p.record.Unpack().Rewrites),
		OutageMillis: receipt.OutageMillis,
	}
	p.mu.Unlock()
	planned, err := p.applyPlan(ctx, plan, receipt)
	outline.EndOffset = planned.receipt.LastMirroredOffset + 1
	for _, c := range planned.rollback.Commits {
		commit := mirrormsg.Commit{ProducerID: c.Producer, ProducerEpoch: c.Epoch, CoordinatorEpoch: c.CoordinatorEpoch}
		outline.Commits = append(outline.Commits, commit)
	}
	return planned.receipt, outline, err
}

// PreviewPlan replaces the receipts in what Describe gave for a topic with those of a failover now by a plan. A partition whose log
// cannot be read is left with none. With outlines, it adds those too.
func (e *Engine) PreviewPlan(
	ctx context.Context, topic string, plan *lifecycle.Plan, described []mirrormsg.DescribedPartition, outlines bool,
) {
	driven := e.partitionsOf(topic)
	for i := range described {
		d := &described[i]
		if len(d.Receipts) == 0 || d.State == mirrormsg.Stopping || int(d.Partition) >= len(driven) || driven[d.Partition] == nil {
			continue
		}
		d.Receipts = nil
		receipt, outline, err := driven[d.Partition].previewFailover(ctx, plan)
		if err != nil {
			continue
		}
		d.Receipts = []mirrormsg.Receipt{receipt.Wire()}
		if outlines {
			outline.RPOMillis = d.RPOMillis
			d.Outlines = []mirrormsg.Outline{outline}
		}
	}
}
