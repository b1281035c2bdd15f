package replica

import "time"

const settledHolder = "unsettled"

// SettledFunc returns the moment by which all that a read-only topic's logs then held is sure to stay, or false if all of it always is.
type SettledFunc func(topic string) (time.Time, bool)

// A stableSample is a log's last stable offset at one moment.
type stableSample struct {
	at     time.Time
	offset int64
}

// holdUnsettled keeps compaction from records that the owner of a read-only partition may still cut or abort. It would drop older
// values for their sake. Call it before compacting.
func (p *Partition) holdUnsettled() {
	p.mu.Lock()
	mayHold := p.readOnly != nil && p.config.log.Compact && p.set.opts.Settled != nil
	p.mu.Unlock()
	var settled time.Time
	if mayHold {
		settled, mayHold = p.set.opts.Settled(p.id.Topic)
	}
	sample := p.unsettled
	switch {
	case !mayHold:
		p.unsettled = nil
		p.log.ReleaseCompaction(settledHolder)
		return
	case sample == nil:
		p.log.HoldCompaction(settledHolder, 0)
	case sample.at.Before(settled):
		p.log.HoldCompaction(settledHolder, sample.offset)
	default:
		return
	}
	stable := p.log.Offsets().LastStable
	p.unsettled = &stableSample{at: time.Now(), offset: stable}
}
