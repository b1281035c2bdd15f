package push

// This file has the tasks that a partition's leader does for an operator's command. None writes to the target.

import (
	"context"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/pushplan"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// sampleBytes is how much of a partition a forecast reads. It takes the rest to be alike.
const sampleBytes = 256 << 20

func (x inspector) settingsOf(topic string) *intent.TopicSettings {
	return intent.ParseTopicSettings(x.engine.host.TopicSettings(x.view.Image.Topics[topic]))
}

func (x inspector) open(ctx context.Context, lead *broker.Lead, q Question, f *Finding) (logPair, error) {
	compacted := x.settingsOf(q.Topic).Compacted
	if q.Absent {
		return logPair{lead: lead, ours: localLog(lead), compacted: compacted}, nil
	}
	leader, err := x.client.Leader(ctx, q.Topic, q.TargetID, q.Partition)
	if err != nil {
		return logPair{}, err
	}
	offsets, err := x.client.Offsets(ctx, leader)
	if err != nil {
		return logPair{}, err
	}
	f.TargetStart = offsets.Start
	f.TargetEnd = offsets.End
	return openPair(ctx, lead, x.client, leader, offsets, compacted)
}

func (x inspector) compare(ctx context.Context, lead *broker.Lead, q Question, f *Finding) (logPair, error) {
	pair, err := x.open(ctx, lead, q, f)
	if err != nil || pair.offsets.End == 0 {
		return pair, err
	}
	if pair.offsets.HighWatermark < pair.offsets.End {
		return pair, protocol.Errorf(kerr.OffsetNotAvailable, "the target's log has records that are not yet replicated; is it being written to?")
	}
	trusted, err := x.engine.trustedEnd(ctx, x.mirror, x.view.Image.Topics[q.Topic], q.Partition, q.TargetID)
	if err == nil {
		f.Prefix, err = pair.findPrefix(ctx, trusted)
	}
	return pair, err
}

func (x inspector) survey(ctx context.Context, lead *broker.Lead, q Question, f *Finding) error {
	pair, err := x.compare(ctx, lead, q, f)
	if err != nil {
		return err
	}
	from := pair.theirs.End
	if q.Afresh {
		from = 0
	}
	if q.Predict {
		f.Forecast, err = pushplan.Predict(ctx, pair.ours, from, pair.compacted && x.mirror.Settings.Push.Tombstones, sampleBytes)
	} else if pair.ours.Start < pair.ours.End { // The type of its timestamps is wanted all the same.
		f.Forecast, err = pushplan.Predict(ctx, pair.ours, max(pair.ours.Start, pair.ours.End-2), false, sampleBytes)
	}
	return err
}

// save keeps all of a compacted partition, since the target may have values that compaction has dropped here.
func (x inspector) save(ctx context.Context, lead *broker.Lead, q Question, f *Finding) error {
	pair, err := x.compare(ctx, lead, q, f)
	if err != nil {
		return err
	}
	theirs := pair.uncommitted
	// The offsets from sharedStart up to sharedEnd are here too.
	sharedStart := max(theirs.Start, pair.ours.Start)
	sharedEnd := theirs.End
	if f.Prefix.Conflict != "" {
		sharedEnd = f.Prefix.From
		if sharedEnd, err = firstUndecided(ctx, theirs, sharedStart, sharedEnd); err != nil {
			return err
		}
	}
	if pair.compacted || sharedEnd < sharedStart {
		sharedEnd = sharedStart
	}
	from := theirs.Start
	if from == sharedStart {
		from = sharedEnd
	}
	if from >= theirs.End {
		return nil
	}
	f.Saved, err = lead.SaveForeign(from, func(w io.Writer) error {
		write := func(b batch.Batch) (bool, error) {
			_, err := w.Write(b)
			from = b.EndOffset()
			return true, err
		}
		head := theirs
		head.End = min(sharedStart, theirs.End)
		if err := head.Batches(ctx, from, write); err != nil {
			return err
		}
		return theirs.Batches(ctx, max(from, sharedEnd), write)
	})
	if err == nil {
		f.Saved = fmt.Sprintf("%s on broker %d", f.Saved, x.engine.host.ID())
	}
	return err
}

// firstUndecided returns where the earliest transaction that is open at end begins, or else end. The target may have committed what
// was aborted here.
func firstUndecided(ctx context.Context, theirs pushplan.Log, start, end int64) (int64, error) {
	// lookBack bounds the search, at more offsets than a transaction spans in practice.
	const lookBack = 1_000_000
	open := map[int64]int64{}
	theirs.End = end
	err := theirs.Batches(ctx, max(start, end-lookBack), func(b batch.Batch) (bool, error) {
		_, isOpen := open[b.ProducerID()]
		if b.Control() {
			delete(open, b.ProducerID())
		} else if b.Transactional() && !isOpen {
			open[b.ProducerID()] = b.BaseOffset()
		}
		return true, nil
	})
	for _, first := range open {
		end = min(end, first)
	}
	return end, err
}

func (x inspector) drain(ctx context.Context, lead *broker.Lead, q Question, f *Finding) error {
	p := x.engine.pusherOf(q.Topic, q.Partition)
	push := x.view.Pushes[q.Topic]
	if p == nil || push == nil || p.lead != lead || !p.serves(push) {
		f.Obstacle = "its leader has not taken it up"
		return nil
	}
	offsets, err := lead.ClosedOffsets()
	f.Closed = err == nil
	if !f.Closed {
		offsets = lead.Offsets()
	}
	s := p.snapshot()
	switch {
	case s.record.State == mirrormsg.Failed && s.record.Request == push.Entry.Request:
		f.Hopeless = true
		f.Obstacle = s.record.Causes[0].Message
	case s.retriable.IsSet():
		f.Obstacle = s.retriable.Message
	case !s.connected || s.record.Request != push.Entry.Request || s.record.Push.KeysInDoubt:
		f.Obstacle = "it is being compared with the target's"
	case s.record.Push.HeadEnd > 0:
		f.Obstacle = fmt.Sprintf("the target is filled up to offset %d of the %d below the log's start", s.position, s.record.Push.HeadEnd)
	case f.Closed && offsets.LastStable < offsets.HighWatermark:
		f.Obstacle = fmt.Sprintf("a transaction is open at offset %d", offsets.LastStable)
	case f.Closed && s.position < offsets.End, s.position < offsets.LastStable && time.Since(s.caughtUp) > nearlyCaughtUp:
		f.Obstacle = fmt.Sprintf("it is pushed up to offset %d of %d", s.position, offsets.End)
	default:
		return x.checkDrained(ctx, p, s, q, f)
	}
	return nil
}

// nearlyCaughtUp is how far behind a partition that takes writes may be when a promotion closes it.
const nearlyCaughtUp = 3 * time.Second

// checkDrained asks the target about a partition that its pusher takes to be ready.
func (x inspector) checkDrained(ctx context.Context, p *pusher, s shown, q Question, f *Finding) error {
	pair, err := x.open(ctx, p.lead, q, f)
	if err != nil {
		return err
	}
	if f.Closed && (pair.offsets.End != s.position || pair.offsets.HighWatermark != s.position) {
		f.Obstacle = fmt.Sprintf("it ends at offset %d here and at %d on the target", s.position, pair.offsets.End)
		return nil
	}
	filler, err := p.findFiller(ctx, x.client, pair.leader, pair.offsets, s.record.Push)
	switch {
	case err != nil || filler == pushplan.None:
		return err
	case isOutOfReach(s.record.Push) && !f.Closed: // Only closing it can help.
		return nil
	case isOutOfReach(s.record.Push):
		p.skipAsked.Store(true)
		p.Changed()
	}
	f.Obstacle = fmt.Sprintf("the target's cleaner has yet to remove the filler at offset %d", filler)
	return nil
}

func (x inspector) audit(ctx context.Context, lead *broker.Lead, q Question, f *Finding) error {
	pair, err := x.open(ctx, lead, q, f)
	if err != nil {
		return err
	}
	if q.End > 0 {
		pair.theirs.End = min(pair.theirs.End, q.End)
	}
	if push := x.view.Pushes[q.Topic]; push != nil && push.Entry.Promoted { // The rest is the applications'.
		end := x.view.HandedOver(q.Topic, q.Partition, x.mirror.Entry.SourceClusterID, push.Entry.TargetTopicID)
		pair.theirs.End = min(pair.theirs.End, end)
	}
	pacer := x.engine.meters.NewPacer(x.mirror.Name, x.settingsOf(q.Topic).Throttled(q.Partition, x.engine.host.ID()))
	defer pacer.Close()
	rate, _ := pacer.Rate()
	grant := pacer.Wait(ctx, int32(min(int64(q.MaxBytes), rate)), 1)
	f.AuditedFrom = max(q.Offset, pair.ours.Start, pair.theirs.Start)
	f.AuditEnd = pair.theirs.End
	options := pushplan.CompareOptions{Compacted: pair.compacted, Trusted: math.MaxInt64, MaxBytes: max(1, int(grant.MaxBytes))}
	f.Audited, err = pushplan.Compare(ctx, pair.ours, pair.theirs, f.AuditedFrom, options)
	grant.Spend(f.Audited.Bytes)
	return err
}
