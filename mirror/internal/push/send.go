package push

// This file sends the steps that package pushplan decides on, and checks every answer.

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/pushplan"
	"github.com/kmirror/kmirror/mirror/internal/retry"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	// checkpointInterval bounds what a new session reads back from the target, and how far the hold on the log trails the push.
	checkpointInterval = 5 * time.Second
	// maxMergeBytes bounds a batch that is built of smaller ones, before compression.
	maxMergeBytes = 512 << 10
	// turnTime is how long a partition goes on with one chunk before it lets others use its memory.
	turnTime = time.Second
)

// errStartAgain ends a session although nothing has gone wrong.
var errStartAgain = errors.New("the session must start again")

// advance pushes one chunk of the log, or waits for there to be one.
func (p *pusher) advance(ctx context.Context) error {
	// The target's log is asked for by name, and that of a recreated topic may end where the old one did.
	if err := p.want.link.client.StillHas(ctx, p.topic, p.want.push.Entry.TargetTopicID, p.engine.watchInterval()); err != nil {
		return err
	}
	if err := p.checkpoint(ctx); err != nil {
		return err
	}
	asOf := time.Now()
	offsets := p.lead.Offsets()
	p.setLag(max(0, offsets.HighWatermark-p.session.at.Offset))
	sent := false
	var err error
	if p.session.at.Offset < max(offsets.Start, offsets.LastStable) {
		sent, err = p.sendChunk(ctx)
	}
	if err != nil {
		return err
	}
	if p.session.at.Offset >= offsets.LastStable {
		p.noteCaughtUp(asOf)
	}
	if sent {
		return nil
	}
	return p.rest(ctx)
}

// checkpoint stores the position now and then. An idle partition stores only that it is still caught up, for its followers' holds.
func (p *pusher) checkpoint(ctx context.Context) error {
	r := p.record
	r.Push.Confirmed = p.session.at.Offset
	r.Push.LastRecord = p.session.lastRecord
	r.Push.KeysInDoubt = r.Push.KeysInDoubt || p.want.settings.Compacted && p.holdHasEnded()
	r.CaughtUpMillis = max(r.CaughtUpMillis, p.caughtUp().UnixMilli())
	aged := r.CaughtUpMillis-p.record.CaughtUpMillis > p.want.link.mirror.Settings.Push.MaxHold.Milliseconds()/8
	if r.Push != p.record.Push && time.Since(p.saved) > checkpointInterval || aged || r.Push.KeysInDoubt != p.record.Push.KeysInDoubt {
		return p.save(ctx, r)
	}
	return nil
}

// rest waits for records, and meanwhile watches the target for other writers.
func (p *pusher) rest(ctx context.Context) error {
	if p.record.Push.KeysInDoubt {
		return p.checkKeys(ctx)
	}
	if p.skipAsked.Swap(false) {
		return p.skipForCleaner(ctx)
	}
	interval := p.engine.watchInterval()
	if time.Since(p.session.checked) >= interval {
		if err := p.checkEnd(); err != nil {
			return err
		}
	}
	p.show(nil)
	retry.Wait(ctx, interval-time.Since(p.session.checked), p.wake)
	p.session.rested = true
	return nil
}

// checkEnd ends the session unless the target's log ends where it should. The next one finds out why.
func (p *pusher) checkEnd() error {
	end, err := p.want.link.client.End(p.session.leader)
	if err != nil {
		return err
	}
	if end != p.session.at.Offset {
		return errStartAgain
	}
	p.session.checked = time.Now()
	p.session.rested = false
	return nil
}

func (p *pusher) rules() pushplan.Rules {
	rules := pushplan.Rules{
		HeadEnd:     p.record.Push.HeadEnd,
		FillerEnd:   p.record.Push.FillerEnd,
		FillerCodec: batch.Zstd,
		MergeBytes:  min(maxMergeBytes, p.want.values.Int("max.message.bytes")),
	}
	if p.want.push.Entry.TargetTopicID == (protocol.UUID{}) { // Old brokers read zstd slowly, if at all.
		rules.FillerCodec = batch.LZ4
	}
	return rules
}

// sendChunk reports whether there was anything to send.
func (p *pusher) sendChunk(ctx context.Context) (sent bool, err error) {
	if !p.session.fit || p.want.push.Entry.Closed { // A promotion restores the settings, and may yet fail.
		if err := p.checkSettings(ctx); err != nil {
			return false, err
		}
	}
	if err := p.want.link.busy.Acquire(ctx, 1); err != nil {
		return false, err
	}
	defer p.want.link.busy.Release(1)
	var planner pushplan.Planner
	rules := p.rules()
	loaded := false
	for began := time.Now(); !sent || time.Since(began) < turnTime && p.assigned.Load() == p.want; {
		at := p.session.at
		step, err := planner.Next(at, rules)
		switch {
		case err != nil:
			return sent, err
		case step.Kind == pushplan.NewProducer:
			p.producerRefused = true
			return sent, errStartAgain
		case step.Kind != pushplan.Read:
			if err := p.sendStep(ctx, step); err != nil {
				return sent, err
			}
			sent = true
			if step.End == rules.HeadEnd {
				return sent, errStartAgain
			}
		case loaded:
			return sent, nil
		default:
			chunk, err := p.read(ctx, at.Offset)
			if err != nil || !planner.Load(at.Offset, chunk) {
				return sent, err
			}
			loaded = true
		}
	}
	return sent, nil
}

// read gives a gap for the offsets that are on record as lost.
func (p *pusher) read(ctx context.Context, offset int64) (pushplan.Chunk, error) {
	ours := localLog(p.lead)
	if offset >= ours.Start {
		return ours.Read(ctx, offset)
	}
	if lost := p.record.LostRanges; len(lost) > 0 && lost[len(lost)-1].EndOffset > offset {
		return pushplan.Chunk{Batches: batch.BuildEmpty(offset, int32(min(lost[len(lost)-1].EndOffset-offset, math.MaxInt32)))}, nil
	}
	return pushplan.Chunk{}, errStartAgain
}

// sendStep sends a step under the throttle. If it is the first after the tombstones, it also closes their segment.
func (p *pusher) sendStep(ctx context.Context, step pushplan.Step) error {
	const markerBytes = 78
	size := len(step.Batch)
	if step.Kind == pushplan.Mark {
		size = markerBytes * int(step.End-step.Offset)
	}
	link := p.want.link
	pacer := p.engine.meters.NewPacer(link.mirror.Name, p.want.settings.Throttled(p.index, p.engine.host.ID()))
	defer pacer.Close()
	grant := pacer.Wait(ctx, int32(size), 1)
	grant.Spend(size)
	p.session.rested = p.session.rested || grant.Waited > 0
	link.meter.Bytes.Add(int64(size))
	rolls, err := p.rolls(ctx, step)
	if err != nil {
		return err
	}
	if !rolls {
		return p.send(ctx, step)
	}
	p.session.rested = true
	usual := intent.PushingSetting(p.want.values, "segment.ms")
	rolled, err := link.client.Rolling(ctx, p.session.leader, usual, func() error { return p.send(ctx, step) })
	if !rolled {
		return err
	}
	r := p.record
	r.Push.RolledMillis = time.Now().UnixMilli()
	return p.save(ctx, r)
}

// send moves the position only if the target says that the step took exactly its offsets.
func (p *pusher) send(ctx context.Context, step pushplan.Step) error {
	s := p.session
	if s.rested || s.checked.IsZero() { // A foreign record that is found now costs no misplaced batch.
		if err := p.checkEnd(); err != nil {
			return err
		}
	}
	lease, err := p.engine.lease.until(ctx, p.lead, p.producerSaved)
	if err = errors.Join(err, ctx.Err()); err != nil {
		return err
	}
	p.spent = s.at.Sending(step).SpentEpoch
	if step.Kind == pushplan.Append {
		err = p.appendBatch(step, lease)
	} else {
		err = p.writeMarkers(step, lease)
	}
	if err != nil {
		p.mustSettle = !errors.Is(err, target.ErrNotSent)
		return err
	}
	s.at = s.at.After(step)
	s.lastRecord = max(s.lastRecord, step.LastRecord)
	s.checked = time.Now()
	return nil
}

func (p *pusher) appendBatch(step pushplan.Step, lease time.Time) error {
	offset, err := p.want.link.client.Append(p.session.leader, p.want.push.Entry.TargetTopicID, step.Batch, lease)
	switch {
	case errors.Is(err, target.ErrRestamped):
		return differs("at offset %d: %w", step.Offset, target.ErrRestamped)
	case errors.Is(err, kerr.UnknownProducerID):
		p.producerRefused = true
	case err == nil && offset != step.Offset:
		return differs("the target has put the records for offset %d at %d", step.Offset, offset)
	}
	return err
}

func (p *pusher) writeMarkers(step pushplan.Step, lease time.Time) error {
	if !p.want.link.mirror.Entry.Target.Markers {
		const format = "offset %d holds no committed record, and the target does not serve WriteTxnMarkers, which would fill it; %w"
		return target.Blame(protocol.Errorf(kerr.UnsupportedVersion, format, step.Offset, target.ErrNotSent))
	}
	marker := batch.Marker{ProducerID: step.Producer.ID, ProducerEpoch: step.Producer.Epoch, CoordinatorEpoch: p.lead.Epoch()}
	end, err := p.want.link.client.Mark(p.session.leader, marker, int(step.End-step.Offset), lease)
	if err == nil && end < step.End { // A broker may answer for the end while it is still at the markers.
		end, err = p.want.link.client.End(p.session.leader)
		if err != nil {
			return errStartAgain
		}
	}
	if err == nil && end != step.End {
		return errStartAgain
	}
	return err
}
