package push

// This file finds out where the target's log ends, and that it is ours up to there.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/pushplan"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// maxLostOffsets bounds the markers for records that were deleted here before they were pushed.
const maxLostOffsets = 10_000_000

// connect starts a session. It changes the target only by deleting the filler below the log's start.
func (p *pusher) connect(ctx context.Context) error {
	leader, offsets, err := p.awaitStill(ctx)
	if errors.Is(err, target.ErrGone) && p.want.link.client.HasRecreated(ctx, p.topic, p.want.push.Entry.TargetTopicID) {
		return differs("the topic has been deleted on the target, and created again")
	}
	if err != nil {
		return err
	}
	if err := p.want.link.busy.Acquire(ctx, 1); err != nil {
		return err
	}
	defer p.want.link.busy.Release(1)
	pair, err := openPair(ctx, p.lead, p.want.link.client, leader, offsets, p.want.settings.Compacted)
	if err != nil {
		return err
	}
	r := p.record
	if r.Request != p.want.push.Entry.Request {
		r.LostRanges = acknowledged(r.LostRanges)
	}
	if r.Aligned {
		err = p.confirm(ctx, pair, &r)
	} else {
		err = p.align(ctx, pair, &r)
	}
	if err != nil {
		return err
	}
	r.Push.Confirmed = offsets.End
	if err := p.planHead(ctx, &pair, &r); err != nil {
		return err
	}
	at, err := p.position(ctx, pair, &r)
	if err != nil {
		return err
	}
	r.Aligned = true
	r.State = mirrormsg.Mirroring
	r.Request = p.want.push.Entry.Request
	r.Causes = nil
	if err := p.save(ctx, r); err != nil {
		return err
	}
	p.producerSaved = p.saved
	p.producerRefused = false
	p.inherited = false
	p.session = &session{leader: leader, at: at, lastRecord: r.Push.LastRecord}
	return nil
}

func acknowledged(ranges []lifecycle.LostRange) []lifecycle.LostRange {
	ranges = slices.Clone(ranges)
	for i := range ranges {
		ranges[i].Acknowledged = true
	}
	return ranges
}

// awaitStill returns the target's leader and its offsets, once those can be relied on.
func (p *pusher) awaitStill(ctx context.Context) (remote.Partition, remote.Offsets, error) {
	client := p.want.link.client
	leader, err := p.findLeader(ctx)
	if err != nil {
		return leader, remote.Offsets{}, err
	}
	offsets, err := client.Offsets(ctx, leader)
	if err != nil {
		return leader, offsets, err
	}
	if p.mustSettle {
		before := offsets.End
		sleep.For(ctx, settleTime)
		if offsets, err = client.Offsets(ctx, leader); err != nil {
			return leader, offsets, err
		}
		if offsets.End != before {
			return leader, offsets, p.explainGrowth(ctx, leader, offsets)
		}
	}
	p.mustSettle = offsets.HighWatermark < offsets.End
	if p.mustSettle {
		const format = "the target has replicated its log only up to offset %d of %d"
		return leader, offsets, target.Blame(protocol.Errorf(kerr.NotEnoughReplicas, format, offsets.HighWatermark, offsets.End))
	}
	return leader, offsets, nil
}

// findLeader first makes the partition on the target, if it is new here.
func (p *pusher) findLeader(ctx context.Context) (remote.Partition, error) {
	client := p.want.link.client
	if !p.record.Aligned {
		ctx, cancel := context.WithTimeout(ctx, stateTimeout)
		defer cancel()
		if err := AddPartitions(ctx, client, p.want.push); err != nil {
			return remote.Partition{}, err
		}
	}
	return client.Leader(ctx, p.topic, p.want.push.Entry.TargetTopicID, p.index)
}

// checkSettings fails unless the target's leader would keep a batch as it is.
func (p *pusher) checkSettings(ctx context.Context) error {
	settings, err := p.want.link.client.SettingsAt(ctx, p.session.leader.Leader, p.topic)
	if err != nil {
		return err
	}
	if name := intent.UnfitSetting(p.want.values, settings); name != "" {
		const format = "the target's topic has %s=%s, until the next round of sync changes that"
		return target.Blame(protocol.Errorf(kerr.InvalidConfig, format, name, settings[name].Value))
	}
	p.session.fit = true
	return nil
}

// explainGrowth tells a foreign writer, which may never stop, from a request of ours that has come late.
func (p *pusher) explainGrowth(ctx context.Context, leader remote.Partition, offsets remote.Offsets) error {
	if p.record.Aligned {
		if err := checkWriter(ctx, p.want.link.client.UncommittedLog(leader, offsets), p.record.Push); err != nil {
			return err
		}
	}
	return target.Blame(protocol.Errorf(kerr.OffsetNotAvailable, "the target's log still grows"))
}

// checkWriter finds a batch that the push has not written, among those that are not yet confirmed.
func checkWriter(ctx context.Context, theirs pushplan.Log, progress lifecycle.PushProgress) error {
	return theirs.Batches(ctx, progress.Confirmed, func(b batch.Batch) (bool, error) {
		if b.ProducerID() != progress.ProducerID {
			return false, differs("another producer has written to the target at offset %d", b.BaseOffset())
		}
		return true, nil
	})
}

// align is the first comparison of a push.
func (p *pusher) align(ctx context.Context, pair logPair, r *lifecycle.Record) error {
	m := p.want.link.mirror
	topicID := p.want.push.Entry.TargetTopicID
	trusted, err := p.engine.trustedEnd(ctx, m, p.want.push.Topic, p.index, topicID)
	if err != nil {
		return err
	}
	prefix, err := pair.findPrefix(ctx, trusted)
	if err != nil {
		return err
	}
	if prefix.Conflict != "" {
		return differs("%s", prefix.Conflict)
	}
	earlier := r.Push
	r.Push = lifecycle.PushProgress{TopicID: topicID, LastRecord: prefix.LastCommon, ProducerID: lifecycle.NotKnown}
	r.Push.FillerStart = pair.theirs.End
	if earlier.TopicID == topicID && earlier.FillerEnd > 0 && earlier.FillerStart < pair.theirs.End { // Its filler may still be there.
		r.Push.FillerStart = earlier.FillerStart
		r.Push.FillerEnd = earlier.FillerEnd
		r.Push.FillerMillis = earlier.FillerMillis
		r.Push.RolledMillis = earlier.RolledMillis
	}
	if !pair.compacted || !m.Settings.Push.Tombstones {
		return nil
	}
	forecast, err := pushplan.Predict(ctx, pair.ours, pair.theirs.End, true, math.MaxInt64)
	if forecast.FillerEnd > max(r.Push.FillerEnd, pair.theirs.End) {
		r.Push.FillerEnd = forecast.FillerEnd
		r.Push.FillerMillis = forecast.FillerMillis
		r.Push.RolledMillis = 0
	}
	return err
}

// confirm compares what the target has taken since the last checkpoint, and the last record before that.
func (p *pusher) confirm(ctx context.Context, pair logPair, r *lifecycle.Record) error {
	end := pair.offsets.End
	if err := checkWriter(ctx, pair.uncommitted, r.Push); err != nil {
		return err
	}
	if pair.theirs.End < end {
		return differs("another producer has a transaction open on the target at offset %d", pair.theirs.End)
	}
	if end > pair.ours.End {
		if end <= p.lead.Offsets().End {
			return fmt.Errorf("offsets up to %d have been pushed, and are not yet stable on this leader", end)
		}
		return differs("the target's log goes on to offset %d, beyond our end at %d", end, pair.ours.End)
	}
	from := min(r.Push.Confirmed, end-1)
	if r.Push.LastRecord != lifecycle.NotKnown {
		from = min(from, r.Push.LastRecord)
	}
	from, err := pair.ours.Rewind(ctx, max(from, pair.ours.Start))
	if err != nil {
		return err
	}
	options := pushplan.CompareOptions{Compacted: pair.compacted, Trusted: math.MaxInt64}
	c, err := pushplan.Compare(ctx, pair.ours, pair.theirs, max(from, pair.ours.Start, pair.theirs.Start), options)
	if err != nil {
		return err
	}
	if c.Differs != pushplan.None {
		return differs("the target's log differs from ours at offset %d: %s", c.Differs, c.Problem)
	}
	if c.LastCommon != pushplan.None || r.Push.LastRecord >= end {
		r.Push.LastRecord = c.LastCommon
	}
	if !pair.compacted || r.Push.KeysInDoubt {
		return nil
	}
	if r.Push.KeysInDoubt = p.holdHasEnded(); !r.Push.KeysInDoubt && p.inherited {
		// This replica may have been compacted further than the last leader's, or may be a new copy.
		r.Push.KeysInDoubt, err = pair.isCleanedAhead(ctx)
		r.Push.KeysInDoubt = r.Push.KeysInDoubt || p.lead.FirstEpoch() > p.record.LeaderEpoch
	}
	return err
}

// planHead deletes the filler below the log's start once it is all there, and decides what to do if our log starts beyond the
// target's end.
func (p *pusher) planHead(ctx context.Context, pair *logPair, r *lifecycle.Record) error {
	end := pair.offsets.End
	if end < r.Push.HeadEnd {
		return nil
	}
	if pair.theirs.Start < r.Push.HeadEnd {
		if err := p.want.link.client.DeleteBelow(ctx, pair.leader, r.Push.HeadEnd); err != nil {
			return err
		}
		pair.theirs.Start = r.Push.HeadEnd
	}
	r.Push.HeadEnd = 0
	start := pair.ours.Start
	switch {
	case end >= start:
	case pair.theirs.Start == end:
		r.Push.HeadEnd = start
	case start-end > maxLostOffsets:
		return differs("offsets %d to %d were deleted here before they were pushed, which is too many to fill", end, start-1)
	case len(r.LostRanges) == 0 || r.LostRanges[len(r.LostRanges)-1].EndOffset < start:
		lost := lifecycle.LostRange{StartOffset: end, EndOffset: start, FoundMillis: time.Now().UnixMilli()}
		r.LostRanges = lifecycle.WithLost(r.LostRanges, lost)
		p.engine.counters.LostRecords.WithLabelValues(p.want.link.mirror.Name).Add(float64(start - end))
	}
	return nil
}

// position takes the producer from the target's last batch, or else gets a new one, which counts once r is stored.
func (p *pusher) position(ctx context.Context, pair logPair, r *lifecycle.Record) (pushplan.Position, error) {
	end := pair.offsets.End
	var last batch.Batch
	if pair.theirs.Start < end {
		var err error
		if last, err = batchAt(ctx, pair.uncommitted, end-1); err != nil {
			return pushplan.Position{}, err
		}
	}
	at, ok := pushplan.Resume(end, last, r.Push.ProducerID, r.Push.ProducerFrom)
	if ok && !p.producerRefused {
		at.SpentEpoch = p.spent
		return at, nil
	}
	id, err := p.want.link.client.NewProducerID(ctx)
	r.Push.ProducerID = id
	r.Push.ProducerFrom = end
	if err == nil {
		p.spent = 0
	}
	at, _ = pushplan.Resume(end, nil, id, end)
	return at, err
}

// batchAt returns the first batch that ends after offset.
func batchAt(ctx context.Context, log pushplan.Log, offset int64) (found batch.Batch, err error) {
	err = log.Batches(ctx, offset, func(b batch.Batch) (bool, error) {
		found = b
		return false, nil
	})
	if err == nil && found == nil {
		err = target.Blame(errors.New("the target gives no batch at its log's end"))
	}
	return found, err
}
