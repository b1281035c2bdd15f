package pull

// This file follows how far a copy is behind its source, for lag and RPO.

import (
	"reflect"
	"slices"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
)

// progress is how the copy stands to the source. It is guarded by partition.mu.
type progress struct {
	sourceEnd   int64 // The source's high watermark as last seen, or notKnown.
	sourceEpoch int32 // The highest leader epoch seen on the source.
	// atEnd says that we held all that the source had at the last response. A fetch session leaves out the partitions that have no
	// news, so while atEnd is set, each of the fetcher's rounds shows that we are still caught up.
	atEnd bool
	// caughtUp is the last moment at which we are known to have held all that the source had, or zero. Read it through caughtUpLocked.
	caughtUp time.Time
	// At targetTime the source ended at targetEnd. Once we reach targetEnd, we were caught up as of targetTime, and take a new target.
	// That gives an RPO to a busy copy that never quite reaches the source's end.
	targetEnd  int64
	targetTime time.Time
	// stale is set once the copy may have missed tombstones. The next save stores it.
	stale sparse[lifecycle.Cause]
	// gap is the first that the topic's policy does not explain. The next save stores it.
	gap sparse[lifecycle.LostRange]
	// confirmed is when the source's metadata last showed that we fetch all the topic's partitions, and from the right broker.
	confirmed time.Time
}

// restore takes in what the stored record knows.
func (g *progress) restore(r lifecycle.Record) {
	if r.SourceOffset > 0 || r.CaughtUpMillis > 0 {
		g.sourceEnd = r.SourceOffset
	}
	if stored := time.UnixMilli(r.CaughtUpMillis); r.CaughtUpMillis > 0 && stored.After(g.caughtUp) {
		g.caughtUp = stored
	}
}

// observe takes in that at the moment asOf the source ended at sourceEnd, and that we now end at end.
func (g *progress) observe(end, sourceEnd int64, asOf time.Time) {
	g.sourceEnd = sourceEnd
	g.atEnd = end >= sourceEnd
	if g.atEnd {
		g.targetEnd = sourceEnd
		g.targetTime = asOf
	}
	if end < g.targetEnd {
		return
	}
	if g.targetTime.After(g.caughtUp) {
		g.caughtUp = g.targetTime
	}
	g.targetEnd = sourceEnd
	g.targetTime = asOf
}

// inherit keeps what a retired partition knew of the source, when only the mirror's connection settings have changed. Old may be nil.
func (p *partition) inherit(old *partition) {
	if old == nil || old.added.addEpoch != p.added.addEpoch || old.lead.Err() != nil {
		return
	}
	known := old.lastProgress()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.progress.caughtUp = known.caughtUp
	p.progress.sourceEnd = known.sourceEnd
}

func (p *partition) lastProgress() progress {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.progress
}

// caughtUpLocked returns the last moment at which we are known to have held all that the source had, or zero.
func (p *partition) caughtUpLocked() time.Time {
	if p.progress.atEnd && p.fetch.fetcher != nil {
		if lastRound := p.fetch.fetcher.lastFullRound(); lastRound.After(p.progress.caughtUp) {
			return lastRound
		}
	}
	return p.progress.caughtUp
}

// freezeCaughtUpLocked keeps the fetcher's later rounds from counting as proof that the partition is caught up. Its RPO then rises
// until its next good response.
func (p *partition) freezeCaughtUpLocked() {
	p.progress.caughtUp = p.caughtUpLocked()
	p.progress.atEnd = false
	p.rest.Store(nil)
}

// stopFlowingLocked notes that copying is interrupted, so that the partition's RPO rises and its lag is not known. What has
// been copied may be impossible to copy again, so it goes to disk.
func (p *partition) stopFlowingLocked() {
	p.lead.SyncSoon()
	p.freezeCaughtUpLocked()
	p.noteInterruptionLocked()
	p.setFlowingLocked(false)
}

// withProgressLocked returns r with what copying has learned. Where the source stood is stored only while copying is interrupted:
// that is when a new leader cannot ask the source, and when storing it costs just one write.
func (p *partition) withProgressLocked(r lifecycle.Record) lifecycle.Record {
	r.SourceEpoch = max(r.SourceEpoch, p.progress.sourceEpoch)
	p.doubt.storeIn(&r)
	r.SourceOffset = 0
	r.CaughtUpMillis = 0
	if !p.fetch.flowing || p.fetch.fetcher.isDown() {
		r.SourceOffset = max(0, p.progress.sourceEnd)
		if caughtUp := p.caughtUpLocked(); !caughtUp.IsZero() {
			r.CaughtUpMillis = caughtUp.UnixMilli()
		}
	}
	if p.progress.stale.get().IsSet() {
		r = r.WithCause(p.progress.stale.get())
	}
	gap := p.progress.gap.get()
	if gap.Gap && !slices.ContainsFunc(r.LostRanges, func(lost lifecycle.LostRange) bool { return lost.EndOffset >= gap.EndOffset }) {
		r.LostRanges = lifecycle.WithLost(r.LostRanges, gap)
	}
	return r
}

// needsSaveLocked reports whether the stored record lacks something that copying has learned.
func (p *partition) needsSaveLocked(saved *lifecycle.Record) bool {
	r := p.withProgressLocked(*saved)
	return p.unsaved || r.SourceEpoch != saved.SourceEpoch || r.SourceOffset != saved.SourceOffset ||
		r.CaughtUpMillis != saved.CaughtUpMillis || len(r.Causes) != len(saved.Causes) ||
		r.DoubtMillis != saved.DoubtMillis || r.ConfirmedBelow != saved.ConfirmedBelow || r.Compacted != saved.Compacted ||
		len(r.LostRanges) > 0 && !reflect.DeepEqual(r.LostRanges, saved.LostRanges)
}

// isUnconfirmedLocked reports whether the source's metadata is so overdue that fetching proves nothing: the broker that answers may
// have been deposed, and the topic may have more partitions.
func (p *partition) isUnconfirmedLocked(now time.Time) bool {
	return p.fetch.fetcher != nil && now.Sub(p.progress.confirmed) > 3*max(p.watcher.lookInterval(), minLookInterval)+time.Second
}

// rpoMillisLocked falls back on estimates if the partition has never caught up, since a crash leaves no record of when its
// predecessor last did.
func (p *partition) rpoMillisLocked(now time.Time) int64 {
	caughtUp := p.caughtUpLocked()
	if p.isUnconfirmedLocked(now) && p.progress.confirmed.Before(caughtUp) {
		caughtUp = p.progress.confirmed
	}
	newest := p.fetch.last.MaxTimestamp
	switch {
	case !caughtUp.IsZero():
		return max(0, now.Sub(caughtUp).Milliseconds())
	case p.record.Unpack().Aligned && newest > 0 && newest <= now.UnixMilli():
		return now.UnixMilli() - newest // We hold all that came before our newest record, if its producer's clock was right.
	case p.mirroringSinceMillis > 0:
		return max(0, now.UnixMilli()-p.mirroringSinceMillis)
	}
	return notKnown
}
