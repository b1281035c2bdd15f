package pull

// This file notices when a copy comes into doubt. Audit.go settles that.

import (
	"context"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/batch"
)

// A doubtState is guarded by partition.mu. What the record has of it is stored by the next save.
type doubtState struct {
	sinceMillis int64 // As Record.DoubtMillis.
	// raised counts the reasons for doubt. An audit ends only those from before it began.
	raised int64
	// interrupted is when the log last held records and did not follow the source, or zero.
	interrupted time.Time
	// newEpoch is the source's first leader epoch under which the log has not been confirmed. The source's copy of a batch that we
	// hold has an earlier one, unless the source is a mirror and has replaced its log.
	newEpoch int32
	// compacted is the topic's policy as last seen.
	compacted bool
	// recopy is set if the operator has asked for the audit, and so allows a repair whatever it finds.
	recopy bool
}

// restoreDoubtLocked takes in the stored record.
func (p *partition) restoreDoubtLocked(r lifecycle.Record) {
	p.doubt = doubtState{sinceMillis: r.DoubtMillis, newEpoch: r.NewSourceEpoch(), compacted: r.Compacted}
	p.noteInterruptionLocked()
	p.noticePolicyLocked()
	if r.DoubtMillis > 0 {
		p.engine.audits.add(p)
	}
}

func (d *doubtState) storeIn(r *lifecycle.Record) {
	r.DoubtMillis = d.sinceMillis
	r.Compacted = d.compacted
	r.ConfirmedBelow = 0
	if d.newEpoch != r.NewSourceEpoch() {
		r.ConfirmedBelow = d.newEpoch
	}
}

func (p *partition) raiseDoubtLocked() {
	if p.doubt.sinceMillis == 0 {
		p.doubt.sinceMillis = time.Now().UnixMilli()
	}
	p.doubt.raised++
	p.engine.audits.add(p)
}

// doubtAtRequest is --recopy for a partition that has no cause.
func (p *partition) doubtAtRequest() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.doubt.recopy = true
	p.raiseDoubtLocked()
}

func (p *partition) noteInterruptionLocked() {
	if p.fetch.last.Present {
		p.doubt.interrupted = time.Now()
	}
}

func (p *partition) doubtsGapsLocked() bool {
	return lifecycle.DoubtsGaps(p.caughtUpLocked(), p.doubt.interrupted, time.Now())
}

// noticeGapLocked is given the batches that are to follow p.fetch.last. It reports whether they must wait until a doubt is stored.
func (p *partition) noticeGapLocked(next []byte) (mustSave bool) {
	if !p.fetch.last.Present || !lifecycle.HasGaps(next, p.fetch.last.EndOffset) || !p.doubtsGapsLocked() {
		return false
	}
	p.raiseDoubtLocked()
	return p.record.Unpack().DoubtMillis == 0
}

// noticePolicyLocked has a log copied again whose topic has stopped being compacted. Each replica's cleaner has got to another point
// than the source's, and none will go on.
func (p *partition) noticePolicyLocked() {
	if p.doubt.compacted && !p.settings.Compacted && !spanOf(p.lead).Empty() && !p.progress.stale.get().IsSet() {
		p.progress.stale.set(lifecycle.Differs(false, "the topic is no longer compacted, and the two clusters have cleaned it apart", time.Now()))
	}
	p.doubt.compacted = p.settings.Compacted
}

// confirmLocked takes in a response that fits the log.
func (p *partition) confirmLocked(batches []byte) {
	epoch := p.fetch.leader.Epoch
	if epoch < 0 {
		return
	}
	if p.fetch.mustRefetchLast && batch.Batch(batches).LeaderEpoch() >= p.doubt.newEpoch {
		p.raiseDoubtLocked()
	}
	p.doubt.newEpoch = epoch + 1
}

// confirmCompared is confirmLocked for a log that has been compared with that of the source's leader.
func (p *partition) confirmCompared(ctx context.Context, r lifecycle.Record, c lifecycle.Comparison, leader remote.Partition) error {
	p.mu.Lock()
	newEpoch := p.doubt.newEpoch
	compacted := p.settings.Compacted
	p.mu.Unlock()
	log := spanOf(p.lead)
	doubt := !r.Aligned && !compacted && !log.Empty() && p.lead.MinTruncationOffset() > log.Start // It was compacted here.
	// After a failback the source's epochs are new to us anyway, which is worth an audit only where a key could come back.
	if !log.Empty() && (r.Aligned || compacted && r.StoppedMillis > 0) {
		replaced, err := p.sourceReplaced(ctx, leader, c.Source, log, newEpoch)
		if err != nil {
			return err
		}
		doubt = doubt || replaced
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if doubt {
		p.raiseDoubtLocked()
	}
	if leader.Epoch >= 0 {
		p.doubt.newEpoch = leader.Epoch + 1
	}
	return nil
}

// sourceReplaced reports whether the source has written its first batch within ours in newEpoch or later.
func (p *partition) sourceReplaced(
	ctx context.Context, leader remote.Partition, theirs, ours lifecycle.Span, newEpoch int32,
) (bool, error) {
	from := max(theirs.Start, ours.Start)
	if leader.Epoch < newEpoch || from >= min(theirs.End, ours.End) {
		return false, nil
	}
	first, err := p.watcher.client.Log(leader, remote.Offsets{Start: theirs.Start, HighWatermark: theirs.End}).Read(ctx, from, 1)
	if err != nil {
		return false, remote.Blame(err)
	}
	return len(first) > 0 && batch.Batch(first).LeaderEpoch() >= newEpoch, nil
}
