package pull

// This file is one partition's part in marks.

import (
	"context"
	"time"
	"unique"

	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// fewPartitions is the most of one mirror on one broker for which each mark confirms every leader on the source. With more, it
	// confirms those of the partitions that have new transactions, and the others rely on the watcher's own looks.
	fewPartitions = 500
	// A partition keeps its share of maxEndedPieces between two marks, and at least minEndedPieces. With more, its next report is fresh.
	maxEndedPieces = 1 << 20
	minEndedPieces = 1 << 10
)

// A markState is what a partition knows for its next report. It is guarded by partition.mu.
type markState struct {
	pieces        consistency.Pieces
	end           int64 // Of the last batch that pieces has been shown.
	transactional bool
	fresh         bool // See consistency.Report.
	// missed says that the sync broker may have gone on without the partition since its last mark, and so needs the next.
	missed   bool
	vouching bool // The request that sets vouched is due.

	// The log ended at snapshotEnd at the mark with that run and number. News is its report then, or nil if the sync broker needs none.
	run         uint64
	number      int64
	snapshotEnd int64
	news        *consistency.Report

	// confirmed is when the metadata was last asked for that showed confirmedLeader to lead, by the word of another broker.
	confirmed       time.Time
	confirmedLeader sourceLeader
	// vouched is the source's leader whose high watermark was last known to be true, and sourceEnd is what it then was. A new leader's
	// may be too low, which fetches do not show and ListOffsets does.
	vouched   sourceLeader
	sourceEnd int64

	// commitEnd is at or above the end of the last COMMIT, and commitAt is no earlier than its append.
	commitEnd int64
	commitAt  sparse[time.Time]
	// unkeptSince is when the copy was last caught up before the oldest COMMIT that no plan has kept, or zero if that is not known.
	unkeptSince sparse[time.Time]
}

// A sourceLeader is one broker's leadership of a partition of the source.
type sourceLeader struct {
	id, epoch int32
	address   unique.Handle[string]
}

func leaderOf(p remote.Partition) sourceLeader {
	return sourceLeader{id: p.Leader, epoch: p.Epoch, address: unique.Make(p.Address)}
}

// A rest is a partition's having nothing to tell the marks of a run, until it is next told of news by its fetcher or taken from it.
type rest struct {
	run     uint64
	fetcher *brokerFetcher
}

// A markStanding is how a partition stands to one mark.
type markStanding struct {
	reached bool
	report  *consistency.Report // Set if it has reached the mark, and has news.
	// isAboutTo says that it is worth waiting for, and unconfirmed that it waits for the source's metadata.
	isAboutTo, unconfirmed bool
	startWaits             bool
}

// resetMarksLocked starts from what the log remembers, after it has changed by other means than a fetch.
func (p *partition) resetMarksLocked() {
	m := &p.marks
	m.pieces = consistency.Pieces{}
	m.end = spanOf(p.lead).End
	m.fresh = true
	m.commitEnd = m.end
	for _, producer := range p.lead.TransactionalProducers() {
		if producer.TxnFirstOffset >= 0 {
			m.pieces.Reopen(producer.ID, producer.Epoch, producer.TxnFirstOffset)
			m.transactional = true
		}
		if producer.CoordinatorEpoch >= 0 {
			m.transactional = true
			m.commitAt.set(time.Now())
		}
	}
	p.rest.Store(nil)
}

// noteBatchesLocked takes in batches that have just been appended.
func (p *partition) noteBatchesLocked(appended []byte) {
	m := &p.marks
	commitEnd := m.commitEnd
	gap := false
	for b := range batch.All(appended) {
		gap = gap || m.end+int64(b.Count()) != b.EndOffset()
		m.end = b.EndOffset()
		if !b.Transactional() {
			continue
		}
		m.transactional = true
		if piece := m.pieces.Note(b); piece != nil && piece.Commits() {
			m.commitEnd = m.end
		}
	}
	// In a gap, the source's cleaner may have dropped pieces, or values for the sake of transactions that a plan would drop.
	if gap || m.fresh || m.pieces.Ended() > max(minEndedPieces, maxEndedPieces/int(1+p.watcher.size.Load())) {
		m.fresh = true
		m.pieces.Forget()
	}
	if m.commitEnd != commitEnd {
		if !m.commitAt.get().After(p.watcher.clock.now().kept) {
			m.unkeptSince.set(p.progress.caughtUp)
		}
		m.commitAt.set(time.Now())
	}
}

// reachMark returns how the partition stands to a mark. Patience is how far behind it may be to be worth waiting for.
func (p *partition) reachMark(round markRound, patience time.Duration) markStanding {
	p.mu.Lock()
	standing := p.standingLocked(round, patience)
	hasChores := p.start.get().due > 0 || p.marks.vouching
	p.mu.Unlock()
	if hasChores {
		p.engine.scheduler.wake(p)
	}
	return standing
}

func (p *partition) standingLocked(round markRound, patience time.Duration) (s markStanding) {
	m := &p.marks
	overtaken := m.run == round.call.Run && m.number > round.call.Mark // The call is one that its sender has given up.
	if overtaken || p.retired || !p.loaded || p.intent.Goal != lifecycle.Follow {
		return s
	}
	p.releaseStartLocked(round.floor)
	s.startWaits = p.startIsHeldLocked()
	few := p.watcher.size.Load() <= fewPartitions
	if m.run != round.call.Run || m.number != round.call.Mark {
		now := time.Now()
		if p.fetch.fetcher == nil || p.record.State() != mirrormsg.Mirroring || p.isUnconfirmedLocked(now) {
			return s
		}
		caughtUp := p.caughtUpLocked()
		s.isAboutTo = now.Sub(caughtUp) < patience && !p.fetch.fetcher.isDown()
		if few || m.transactional && m.end != m.snapshotEnd {
			s.unconfirmed = !p.leaderConfirmedLocked(round.called) && (s.isAboutTo || caughtUp.After(round.called))
			m.vouching = m.vouched != leaderOf(p.fetch.leader) && p.fetch.preferred == nil && caughtUp.After(round.called)
		}
		if s.unconfirmed || m.vouching || m.end < m.sourceEnd || !caughtUp.After(round.called) {
			return s
		}
		p.takeSnapshotLocked(round)
	}
	s.isAboutTo = time.Since(round.called) < 2*patience
	s.reached = p.lead.Offsets().HighWatermark >= m.snapshotEnd && p.lead.Err() == nil
	if s.reached {
		s.report = m.news
	}
	if s.reached && m.news == nil && !m.missed && !s.startWaits && !few && p.progress.atEnd && m.end == m.snapshotEnd {
		p.rest.Store(&rest{run: round.call.Run, fetcher: p.fetch.fetcher})
	}
	return s
}

// leaderConfirmedLocked reports whether metadata that was asked for after a moment shows that we fetch from the right broker.
func (p *partition) leaderConfirmedLocked(after time.Time) bool {
	leader := p.marks.confirmedLeader
	same := leader.epoch == p.fetch.leader.Epoch && (leader.id == p.fetch.leader.Leader || p.fetch.preferred != nil)
	return same && p.marks.confirmed.After(after)
}

func (p *partition) takeSnapshotLocked(round markRound) {
	m := &p.marks
	if m.run != round.call.Run {
		m.fresh = true
		m.pieces.Forget()
	}
	pieces := m.pieces.Take()
	m.news = nil
	if m.fresh || m.missed || m.end != m.snapshotEnd {
		m.news = &consistency.Report{
			Partition:     consistency.Partition{Topic: p.added.topic, Index: p.index},
			End:           m.end,
			Fresh:         m.fresh,
			Transactional: m.transactional,
			Rewrites:      p.record.Unpack().Rewrites,
			Pieces:        pieces,
		}
	}
	m.snapshotEnd = m.end
	m.run = round.call.Run
	m.number = round.call.Mark
	m.fresh = false
	m.missed = false
}

// missMark notes that the partition is left behind. It reports whether the source no longer has the topic.
func (p *partition) missMark() (gone bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.rest.Store(nil)
	p.marks.missed = true
	return mirrormsg.SourceIsGone(p.gone.get().Kind)
}

// vouch asks the source's leader for its high watermark, which it refuses to give until that is true.
func (p *partition) vouch(ctx context.Context) error {
	p.mu.Lock()
	leader := p.fetch.leader
	p.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	offsets, err := p.watcher.client.Offsets(ctx, leader)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.marks.vouching = false // After an error, the next call for the mark makes it due again.
	if err == nil {
		p.marks.vouched = leaderOf(leader)
		p.marks.sourceEnd = offsets.HighWatermark
	}
	return err
}

// rollbackMillisLocked returns how far back a failover now would drop COMMITs, or 0 if it would drop none.
func (p *partition) rollbackMillisLocked(now time.Time) int64 {
	if p.marks.commitAt.get().IsZero() || !p.watcher.rollsBack.Load() || p.record.State() != mirrormsg.Mirroring {
		return 0
	}
	times := p.watcher.clock.now()
	if !p.marks.commitAt.get().After(times.kept) {
		return 0
	}
	since := later(p.marks.unkeptSince.get(), times.kept)
	if since.IsZero() {
		since = times.keptByClock
	}
	if since.IsZero() {
		since = time.UnixMilli(p.record.Unpack().SinceMillis)
	}
	return now.Sub(since).Milliseconds()
}
