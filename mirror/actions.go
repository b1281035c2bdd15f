package mirror

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// epochLeap puts our leader epoch beyond any that a client can have seen on the source. A client that
	// comes over without a restart would otherwise take our metadata for stale, and hang.
	epochLeap = 10_000
	// shortFor is how long the source's log must end below ours to have forked. A new leader may only be slow to say.
	shortFor = 3 * time.Second
	// maxLostRanges bounds a record. Beyond it, the oldest ranges are merged.
	maxLostRanges = 16
)

// perform does one action. It may amend f.have, for the step to record.
func (p *part) perform(ctx context.Context, a action, f *facts) (err error) {
	switch a {
	case align:
		return p.align(ctx, f)
	case examine:
		return p.examine(ctx, f)
	}
	ctx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	switch a {
	case stopFetching:
		p.feed.setFetching(p, false)
	case makeReceipt:
		now := time.Now()
		p.mu.Lock()
		f.have.Receipt, f.have.StoppedMillis = p.receipt(now), now.UnixMilli()
		f.have.StopEpoch = int32(min(math.MaxInt32, int64(max(p.lead.Epoch(), f.have.SourceEpoch, p.progress.sourceEpoch))+epochLeap))
		p.mu.Unlock()
	case lowerReceipt:
		err = p.lowerReceipt(ctx, f)
	case raiseEpoch:
		if err = p.lead.RaiseEpoch(ctx, f.have.StopEpoch); err == nil {
			err = p.lead.Err() // The part of the new epoch takes the step again.
		}
	case abortTransactions:
		_, err = p.lead.AbortOpenTxns()
	case awaitReplicas:
		err = p.lead.AwaitISR(ctx)
	case syncToDisk:
		if _, err = p.engine.syncs.Do(ctx, struct{}{}, p.lead); err == nil {
			err = p.lead.Sync()
		}
	case clampOffsets:
		err = p.lowerOffsets(ctx, ownerOf(f.want.Mirror), f.have.Receipt.LastMirroredOffset+1)
	case releaseFence:
		err = p.lead.ReleaseFence(ctx)
		p.mu.Lock()
		p.released = err == nil
		p.mu.Unlock()
	}
	return err
}

// syncMany syncs the broker's disks at once if that is cheaper than syncing so many logs one by one.
// Each log's own Sync follows, and reports its failure.
func (e *engine) syncMany(_ context.Context, _ struct{}, leads []*broker.Lead) ([]struct{}, error) {
	if len(leads) >= 32 && time.Since(e.syncedAll) > localTimeout { // Soon after one, most logs have nothing to sync.
		_ = e.host.SyncAll()
		e.syncedAll = time.Now()
	}
	return make([]struct{}, len(leads)), nil
}

// receipt is the account of the partition's failover or, before one, of one now. It needs mu.
func (p *part) receipt(now time.Time) mirrormsg.Receipt {
	if p.have.State == stopping || p.have.State == stopped {
		return p.have.Receipt
	}
	o, log := p.lead.Offsets(), p.lead.Log()
	r := mirrormsg.Receipt{Partition: p.index, LastMirroredOffset: o.End - 1, LostRecords: unknown, ExpiringRecords: max(0, log.RetainedFrom(now)-o.Start)}
	if p.progress.sourceEnd != unknown {
		r.LostRecords = max(0, p.progress.sourceEnd-o.End)
	}
	for _, producer := range log.Producers() {
		if producer.TxnFirstOffset >= 0 {
			r.AbortedTransactions++
		}
	}
	return r
}

// lowerReceipt corrects the last mirrored offset if the leader that noted it died before its followers had all.
// It comes before the markers, which would hide the difference.
func (p *part) lowerReceipt(ctx context.Context, f *facts) error {
	r := &f.have.Receipt
	missing := r.LastMirroredOffset + 1 - p.lead.Offsets().End
	if missing <= 0 {
		return nil
	}
	r.LastMirroredOffset, r.LostRecords = r.LastMirroredOffset-missing, max(0, r.LostRecords)+missing
	return p.save(ctx, f.have)
}

// align makes the log a prefix of the source's, by a cut if one is needed and allowed.
func (p *part) align(ctx context.Context, f *facts) error {
	if start, end := p.lead.Bounds(); start < end && !f.have.Aligned {
		if _, err := p.engine.aborts.Do(ctx, struct{}{}, p.lead.ID()); err != nil {
			return fmt.Errorf("abort the transactions that write here: %w", err)
		}
	}
	s, err := p.survey(ctx, f)
	if err != nil {
		return err
	}
	if f.recopy() {
		s.cut, s.reason = 0, "--recopy starts the partition afresh"
	}
	// After a cut to the start, an earlier try may have moved the empty log up to the source's start. To cut
	// again would lower offsets further, and a new epoch would give a stuck follower its full time again.
	if f.have.Afresh && s.local.Start == s.local.End && s.local.End <= s.source.Start {
		s.cut = s.local.End
	}
	if s.cut == s.local.End {
		if f.recopy() {
			f.have.Causes, f.have.LostRanges, f.have.Afresh = nil, nil, true
			p.mu.Lock()
			p.progress = progress{sourceEnd: unknown, sourceEpoch: p.progress.sourceEpoch}
			p.mu.Unlock()
		}
		return p.proceed(ctx, f, s)
	}
	cut := s.asCut(p.index)
	allowed := f.asked() && f.want.Truncate || f.recopy() || f.have.Aligned && p.feed.followsForks.Load()
	if cut.Records > 0 && !allowed {
		return forked(cut)
	}
	// On record first: the cut ends this leader epoch, and the next part will find nothing left to cut.
	if f.have.Cuts = []mirrormsg.Cut{cut}; cut.Records == 0 {
		f.have.Cuts = nil
	}
	f.have.Afresh = s.cut == 0
	if err := p.save(ctx, f.have); err != nil {
		return err
	}
	if err := p.lowerOffsets(ctx, everyone, s.common); err != nil {
		return fmt.Errorf("lower the offsets of groups: %w", err)
	}
	if s.cut > 0 && s.cut < p.lead.Log().FinalBelow() {
		return errors.New("compaction has passed the cut meanwhile")
	}
	saved, err := p.lead.Cut(ctx, s.cut)
	if saved != "" {
		p.engine.metrics.cut.WithLabelValues(f.want.Mirror).Add(float64(cut.Records))
		p.engine.log.Warn("cut records that the source does not have", "mirror", f.want.Mirror, "topic", p.topic, "partition", p.index,
			"offset", cut.Offset, "records", cut.Records, "reason", cut.Reason, "saved", saved)
	}
	return errors.Join(err, p.lead.Err())
}

func forked(cut mirrormsg.Cut) detour {
	return failure(mirrormsg.CauseFork, "the source's log has forked from the copy, which is intact: %s; --remove keeps the copy, and "+
		"--resume --truncate moves its %d record(s) from offset %d on to truncated/ and goes on", cut.Reason, cut.Records, cut.Offset)
}

// examine settles a doubt that a fetch has raised.
func (p *part) examine(ctx context.Context, f *facts) error {
	p.mu.Lock()
	doubts := p.doubts
	p.mu.Unlock()
	if doubts > 1 && !sleep.For(ctx, backoff(doubts)) { // The last look settled nothing.
		return ctx.Err()
	}
	s, err := p.survey(ctx, f)
	switch {
	case err != nil:
		return err
	case s.cut == s.local.End:
		return p.proceed(ctx, f, s)
	case s.asCut(p.index).Records == 0 || p.feed.followsForks.Load():
		return detour{step{then: preparing}}
	}
	return forked(s.asCut(p.index))
}

// proceed readies a log that agrees with the source's for fetching. If the source's retention has overtaken
// it, the loss is on record before the log moves on.
func (p *part) proceed(ctx context.Context, f *facts, s survey) error {
	if s.source.Start > s.local.End && f.have.Aligned && !f.have.Afresh {
		f.have.LostRanges = withLost(f.have.LostRanges, mirrormsg.LostRange{StartOffset: s.local.End, EndOffset: s.source.Start, FoundMillis: time.Now().UnixMilli()})
		if err := p.save(ctx, f.have); err != nil {
			return err
		}
		p.engine.metrics.lost.WithLabelValues(f.want.Mirror).Add(float64(s.source.Start - s.local.End))
		p.engine.log.Warn("the source deleted records before they were copied", "mirror", f.want.Mirror, "topic", p.topic, "partition", p.index,
			"from", s.local.End, "to", s.source.Start-1)
	}
	if s.source.Start > s.local.Start {
		if err := p.lead.AdvanceStart(s.source.Start); err != nil {
			return err
		}
	}
	f.have.Afresh = false
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.doubt, p.compared = false, &s.leader; s.source.Start >= s.local.End {
		p.last = lastBatch{}
	}
	p.progress.sourceEpoch = max(p.progress.sourceEpoch, s.leader.Epoch)
	return nil
}

func withLost(ranges []mirrormsg.LostRange, lost mirrormsg.LostRange) []mirrormsg.LostRange {
	ranges = slices.Clone(ranges)
	if n := len(ranges); n > 0 && ranges[n-1].EndOffset >= lost.StartOffset { // Lost in a row, or found again after a crash.
		lost.StartOffset, ranges = min(lost.StartOffset, ranges[n-1].StartOffset), ranges[:n-1]
	} else if n == maxLostRanges {
		ranges[1].StartOffset, ranges = ranges[0].StartOffset, ranges[1:]
	}
	return append(ranges, lost)
}

// survey compares the part's log with the source's. Once a run has been aligned, only evidence makes a fork.
func (p *part) survey(ctx context.Context, f *facts) (survey, error) {
	s, err := takeSurvey(ctx, surveyed{
		client: p.feed.client, lead: p.lead, ourID: p.engine.host.Image().ClusterID, topicID: p.key.TopicID, sourceID: p.sourceID,
		stored: f.have, running: f.have.Aligned,
	})
	if errors.Is(err, batch.ErrOldFormat) {
		return s, oldFormat(err)
	} else if errors.Is(err, errNotThere) {
		p.feed.suspect(p.topic)
	}
	if err != nil || !s.short {
		p.shortSince = time.Time{}
		return s, err
	}
	if p.shortSince.IsZero() {
		p.shortSince = time.Now()
	}
	if time.Since(p.shortSince) < shortFor {
		return s, sourceError{protocol.Errorf(kerr.OffsetNotAvailable, "the source's log ends at offset %d, below ours at %d", s.source.End, s.local.End)}
	}
	return s, nil
}

func oldFormat(err error) detour {
	return failure(mirrormsg.CauseOldFormat, "the source's log cannot be copied byte for byte: %v; delete those records there, then --resume", err)
}
