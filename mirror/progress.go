package mirror

import (
	"slices"
	"time"
)

// progress is how the copy stands to the source.
type progress struct {
	sourceEnd   int64 // The source's high watermark, as last seen.
	sourceEpoch int32 // The highest seen.
	// caughtUp is the last moment at which we are known to have held all that the source had. While atEnd
	// is set, every round of the link moves that on, although it does not mention the partition.
	caughtUp time.Time
	atEnd    bool
	// At markTime the source ended at markEnd. A copy that never quite reaches the end keeps passing marks.
	markEnd  int64
	markTime time.Time
	stale    cause
}

func (g *progress) restore(r record) {
	if r.SourceOffset > 0 || r.CaughtUpMillis > 0 {
		g.sourceEnd = r.SourceOffset
	}
	if stored := time.UnixMilli(r.CaughtUpMillis); r.CaughtUpMillis > 0 && stored.After(g.caughtUp) {
		g.caughtUp = stored
	}
}

// succeed keeps what a retired part knew of the source, when only the mirror's connection settings have changed.
func (p *part) succeed(old *part) {
	if p == nil || old == nil || old.run != p.run || old.lead.Err() != nil {
		return
	}
	old.mu.Lock()
	known := old.progress
	old.mu.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.progress.caughtUp, p.progress.sourceEnd = known.caughtUp, known.sourceEnd
}

// observe takes in that at the moment asOf the source ended at sourceEnd, and that we now end at end.
func (g *progress) observe(end, sourceEnd int64, asOf time.Time) {
	if g.sourceEnd, g.atEnd = sourceEnd, end >= sourceEnd; g.atEnd {
		g.markEnd, g.markTime = sourceEnd, asOf
	}
	if end >= g.markEnd {
		if g.markTime.After(g.caughtUp) {
			g.caughtUp = g.markTime
		}
		g.markEnd, g.markTime = sourceEnd, asOf
	}
}

func (c *copier) caughtUp() time.Time {
	if c.progress.atEnd && c.link != nil {
		if heard := c.link.heard(); heard.After(c.progress.caughtUp) {
			return heard
		}
	}
	return c.progress.caughtUp
}

// standStill notes that the link's rounds no longer speak for the part.
func (c *copier) standStill() {
	c.progress.caughtUp, c.progress.atEnd, c.flowing = c.caughtUp(), false, false
}

// withProgress returns r with what copying has learned. Where the source stood is stored only while copying
// stands still: that is when a new leader cannot ask, and when it costs one write. It needs mu.
func (p *part) withProgress(r record) record {
	r.SourceEpoch, r.SourceOffset, r.CaughtUpMillis = max(r.SourceEpoch, p.progress.sourceEpoch), 0, 0
	if !p.flowing || p.link.isDown() {
		r.SourceOffset = max(0, p.progress.sourceEnd)
		if caughtUp := p.caughtUp(); !caughtUp.IsZero() {
			r.CaughtUpMillis = caughtUp.UnixMilli()
		}
	}
	if stale := p.progress.stale; stale.Kind != "" && !slices.ContainsFunc(r.Causes, func(c cause) bool { return c.Kind == stale.Kind }) {
		r.Causes = append(slices.Clip(r.Causes), stale)
	}
	return r
}

// needsSave needs mu.
func (p *part) needsSave() bool {
	r := p.withProgress(p.have)
	return p.unsaved || r.SourceEpoch != p.have.SourceEpoch || r.SourceOffset != p.have.SourceOffset ||
		r.CaughtUpMillis != p.have.CaughtUpMillis || len(r.Causes) != len(p.have.Causes)
}
