package pull

// This file copies a partition again. The old copy serves, and can fail over, until the new one is whole and takes its place.

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// maxNewCopies bounds those of one mirror on one broker, each of which takes disk beside its old copy.
	maxNewCopies = 4
	// repairSlice is how long a repair copies before the partition's other steps get their turn.
	repairSlice = time.Second
	// After a new copy is spoiled, the next waits spoiledPause times as long as that one took.
	spoiledPause = 4
)

// A repairState is a partition's dealings with its new copy. It is guarded by partition.mu.
type repairState struct {
	// copy is nil unless one is under way. It holds one of the watcher's newCopies.
	copy *newCopy
	// cause says how far the repair has got, or what holds it up. It is not stored.
	cause lifecycle.Cause
	// The next copy begins no sooner than notBefore, and only if expectedBytes fit on the disk.
	notBefore     time.Time
	expectedBytes int64
}

// repair is the action Repair: one slice of the work for a partition that goes on mirroring meanwhile.
func (p *partition) repair(ctx context.Context, f *lifecycle.Facts) (instead *lifecycle.Step, err error) {
	defer func() { p.noteRepairError(ctx, err) }()
	if c, err := p.fillNewCopy(ctx); c == nil {
		return nil, err
	}
	// A source that has forked meanwhile must not replace the copy unasked.
	p.stopFetching()
	comparison, _, err := p.compare(ctx, f.Record)
	if err != nil {
		return failOrRetry(err)
	}
	if instead := p.stepAfterDivergence(comparison); instead != nil {
		return instead, nil
	}
	c, err := p.fillNewCopy(ctx)
	if c == nil || c.span().End < spanOf(p.lead).End {
		return nil, err
	}
	if c.span().Empty() { // The source has deleted all that it had, so the old copy may go too.
		p.forgetOldCopy(&f.Record)
		return &lifecycle.Step{Then: mirrormsg.Preparing}, p.lead.AdvanceStart(c.span().Start)
	}
	return nil, p.install(ctx, &f.Record, c)
}

// replace carries out the verdict Replace. Like truncate, it never returns nil.
func (p *partition) replace(ctx context.Context, r *lifecycle.Record, d lifecycle.Decision, commonEnd int64) (err error) {
	var c *newCopy
	for c == nil {
		if c, err = p.fillNewCopy(ctx); err != nil {
			p.noteRepairError(ctx, err)
			return err
		}
	}
	if c.span().Empty() {
		return p.truncate(ctx, r, d, commonEnd)
	}
	if err := p.engine.shared.lowerOffsets(ctx, anyOwner, p.lead.ID(), commonEnd); err != nil {
		return fmt.Errorf("lower the offsets of groups: %w", err)
	}
	r.Cuts = []lifecycle.Cut{d.Cut}
	r.LostRanges = nil
	p.engine.log.Warn("cutting all records, since the partition has been copied again", "mirror", p.watcher.mirror,
		"topic", p.added.topic, "partition", p.index, "records", d.Cut.Records, "reason", d.Cut.Reason)
	p.engine.counters.CutRecords.WithLabelValues(p.watcher.mirror).Add(float64(d.Cut.Records))
	return p.install(ctx, r, c)
}

// install never returns nil: it ends the leader epoch, and with it p. The successor learns from the log whether it has been replaced.
func (p *partition) install(ctx context.Context, r *lifecycle.Record, c *newCopy) error {
	r.Rewrites++
	r.Replacement = lifecycle.Replacement{Epoch: c.log.Epoch(), WholeMillis: c.wholeAt.UnixMilli()}
	if err := p.save(ctx, *r); err != nil {
		return err
	}
	defer p.discardNewCopy()
	return errors.Join(c.log.Install(ctx), p.lead.Err())
}

// fillNewCopy does one slice of copying, and returns the new copy if that is then whole.
func (p *partition) fillNewCopy(ctx context.Context) (*newCopy, error) {
	c, err := p.beginNewCopy(ctx)
	if c == nil {
		return nil, err
	}
	whole, err := p.fillFromLeader(ctx, c)
	noRoom := errors.Is(err, broker.ErrNoRoom)
	if noRoom || errors.Is(err, errSourceChanged) || errors.Is(err, errSourceCleaned) {
		p.mu.Lock()
		p.repairing.edit().notBefore = time.Now().Add(spoiledPause * time.Since(c.began))
		if noRoom {
			p.repairing.edit().expectedBytes = c.log.Size() + c.log.Size()/4
		}
		p.mu.Unlock()
		p.discardNewCopy()
	}
	if !whole {
		return nil, err
	}
	return c, nil
}

func (p *partition) fillFromLeader(ctx context.Context, c *newCopy) (whole bool, err error) {
	client := p.watcher.client
	asOf := time.Now()
	leader, offsets, err := client.Locate(ctx, p.added.topic, p.added.sourceID, p.index)
	if err != nil {
		return false, remote.Blame(err)
	}
	p.mu.Lock()
	offsets.Start = p.record.Unpack().WantedStart(lifecycle.Span{Start: offsets.Start, End: offsets.HighWatermark})
	p.mu.Unlock()
	match, err := client.Find(ctx, c.asLog(), leader, offsets, logmatch.NoBound)
	if err != nil {
		return false, remote.Blame(err)
	}
	replaced, err := p.sourceReplaced(ctx, leader, lifecycle.Span{Start: offsets.Start, End: offsets.HighWatermark}, c.span(), c.newEpoch)
	if err != nil {
		return false, err
	}
	if replaced || match.Differs != logmatch.None || offsets.End < c.span().End {
		return false, errSourceChanged
	}
	c.newEpoch = leader.Epoch + 1
	p.mu.Lock()
	settings := p.settings
	pacer := p.engine.meters.NewPacer(p.watcher.mirror, p.throttledLocked())
	const format = "it is being copied again, up to offset %d of %d so far; the old copy serves meanwhile"
	reached := max(c.span().End, offsets.Start)
	p.repairing.edit().cause = lifecycle.NewCause(mirrormsg.CauseRepairing, c.began, format, reached, offsets.HighWatermark)
	p.mu.Unlock()
	defer pacer.Close()
	return c.fill(ctx, pacer.Paced(client.Log(leader, offsets)), asOf, time.Now().Add(repairSlice), settings)
}

// errRepairWaits is no news: the cause of the last error stands.
var errRepairWaits = errors.New("waiting to copy the partition again")

// beginNewCopy returns the new copy that is under way, or else begins one. It returns nil if its turn has not come within a slice.
func (p *partition) beginNewCopy(ctx context.Context) (*newCopy, error) {
	p.mu.Lock()
	state := p.repairing.get()
	if !state.cause.IsSet() {
		const message = "it waits for its turn to be copied again; the old copy serves meanwhile"
		p.repairing.edit().cause = lifecycle.NewCause(mirrormsg.CauseRepairing, time.Now(), message)
	}
	p.mu.Unlock()
	if state.copy != nil {
		return state.copy, nil
	}
	if time.Now().Before(state.notBefore) {
		return nil, errRepairWaits
	}
	waiting, cancel := context.WithTimeout(ctx, repairSlice)
	defer cancel()
	if p.watcher.newCopies.Acquire(waiting, 1) != nil {
		return nil, errRepairWaits
	}
	log, err := p.lead.NewReplacement(state.expectedBytes)
	if err != nil {
		p.watcher.newCopies.Release(1)
		return nil, err
	}
	c := &newCopy{log: log, began: time.Now()}
	p.mu.Lock()
	p.repairing.edit().copy = c
	retired := p.retired
	p.mu.Unlock()
	if retired {
		p.discardNewCopy()
		return nil, context.Canceled
	}
	return c, nil
}

// discardNewCopy deletes the new copy, if there is one that has not been installed.
func (p *partition) discardNewCopy() {
	p.mu.Lock()
	c := p.repairing.get().copy
	if c != nil {
		p.repairing.edit().copy = nil
	}
	p.mu.Unlock()
	if c != nil {
		c.log.Discard()
		p.watcher.newCopies.Release(1)
	}
}

// endRepair drops all that is known of a repair that is no longer due.
func (p *partition) endRepair() {
	p.discardNewCopy()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.repairing.set(repairState{})
}

func (p *partition) noteRepairError(ctx context.Context, err error) {
	if err == nil || ctx.Err() != nil || errors.Is(err, errRepairWaits) {
		return
	}
	kind := mirrormsg.CauseRepairing
	advice := "retrying, and the old copy serves meanwhile"
	if errors.Is(err, broker.ErrNoRoom) {
		kind = mirrormsg.CauseDisk
		advice = "it goes on once the disk has room for both copies"
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.repairing.edit().cause = p.repairing.get().cause.Renew(kind, fmt.Errorf("it cannot be copied again yet: %w", err), advice, time.Now())
}

// checkHead gives r a cause if the source holds records below the log's start that are worth having.
func (p *partition) checkHead(ctx context.Context, r *lifecycle.Record, c lifecycle.Comparison, leader remote.Partition) error {
	if max(c.Source.Start, r.StartOffset) < c.Local.Start && !r.NeedsRepair() {
		source := p.watcher.client.Log(leader, remote.Offsets{Start: c.Source.Start, HighWatermark: c.Source.End})
		newest, err := source.Read(ctx, c.Local.Start-1, 1)
		if err != nil {
			return remote.Blame(err)
		}
		p.mu.Lock()
		keep := p.settings.Retention
		p.mu.Unlock()
		if lifecycle.WorthFetchingHead(p.lead.Size(), lifecycle.LastBatchOf(newest).MaxTimestamp, keep, time.Now()) {
			*r = r.WithCause(lifecycle.HeadMissing(c, time.Now()))
			if err := p.save(ctx, *r); err != nil {
				return err
			}
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.headCheckedAt = c.Local.Start
	return nil
}

// noticeHeadLocked has the logs compared if a fetch shows that the source starts below us, unless that has been looked into.
func (p *partition) noticeHeadLocked(sourceStart int64) {
	start, _ := p.lead.Bounds()
	if sourceStart >= 0 && max(sourceStart, p.record.Unpack().StartOffset) < start && start != p.headCheckedAt {
		p.maybeDiverged = true
	}
}

// noticeStaleLocked notes when a compacted partition meets a gap after it has been behind for so long that the source may have
// dropped a tombstone or a marker there. Next are the batches that are to follow p.fetch.last. It reports whether they must wait
// until that cause is stored: once they are in the log, a new leader would meet no gap.
func (p *partition) noticeStaleLocked(next []byte) (mustSave bool) {
	now := time.Now()
	last := p.fetch.last
	undecided := p.settings.Compacted && last.Present && !p.progress.stale.get().IsSet()
	if undecided && lifecycle.HasGaps(next, last.EndOffset) && now.Sub(p.wholeAtLocked(now)) > p.settings.DeleteRetention {
		p.progress.stale.set(lifecycle.Stale(now))
	}
	return p.noticeGapLocked(next) || p.progress.stale.get().IsSet() && !p.record.Unpack().HasCause(p.progress.stale.get().Kind)
}

// wholeAtLocked returns the last moment at which the log is taken to have had every tombstone and marker of the source's.
func (p *partition) wholeAtLocked(now time.Time) time.Time {
	last := p.fetch.last
	wholeMillis := p.record.Unpack().WholeMillis
	if caughtUp := p.caughtUpLocked(); !caughtUp.IsZero() {
		wholeMillis = max(wholeMillis, caughtUp.UnixMilli())
	} else if p.mirroringSinceMillis > 0 && last.MaxTimestamp <= now.UnixMilli() { // A new leader goes by the age of what it holds.
		wholeMillis = max(wholeMillis, last.MaxTimestamp)
	}
	return time.UnixMilli(wholeMillis)
}
