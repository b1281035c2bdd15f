package pull

import (
	"fmt"
	"slices"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// Describe reports on those partitions of t that this broker leads, and on those that have no leader because their log here is offline.
func (e *Engine) Describe(t *intent.Topic, now time.Time, receipts bool) []mirrormsg.DescribedPartition {
	var described []mirrormsg.DescribedPartition
	driven := e.partitionsOf(t.Name)
	for i, meta := range t.Partitions {
		index := int32(i)
		switch {
		case meta.Leader < 0 && slices.Contains(meta.Offline, e.host.ID()):
			described = append(described, e.describeOffline(t, index))
		case meta.Leader != e.host.ID():
		case meta.Fenced && i < len(driven) && driven[i] != nil && driven[i].isCurrent(t):
			described = append(described, driven[i].describe(now, receipts))
		default:
			if lead, err := e.host.Lead(t.Name, index); err == nil {
				described = append(described, describeUndriven(t, index, lead.Offsets().HighWatermark))
			}
		}
	}
	return described
}

func (e *Engine) describeOffline(t *intent.Topic, index int32) mirrormsg.DescribedPartition {
	const format = "the log on broker %d is offline: %v; mend or free its disk, and restart it"
	message := fmt.Sprintf(format, e.host.ID(), e.host.LogFailure(t.Name, index))
	return mirrormsg.DescribedPartition{
		Partition: index,
		Leader:    t.Partitions[index].Leader,
		Causes:    []mirrormsg.Cause{{Kind: mirrormsg.CauseDisk, Message: message}},
	}
}

// describeUndriven is for a partition that has stopped, or that the engine is just about to take up.
func describeUndriven(t *intent.Topic, index int32, highWatermark int64) mirrormsg.DescribedPartition {
	d := lifecycle.Record{Partition: index}.Describe(time.Time{})
	d.Leader = t.Partitions[index].Leader
	d.DestinationOffset = highWatermark
	d.State = t.ShownState(index, mirrormsg.Preparing)
	return d
}

// describe reports on the partition as of now.
func (p *partition) describe(now time.Time, receipts bool) mirrormsg.DescribedPartition {
	p.mu.Lock()
	defer p.mu.Unlock()
	d := p.facts.Record.Describe(now)
	d.Partition = p.index
	d.Leader = p.engine.host.ID()
	d.DestinationOffset = p.lead.Offsets().HighWatermark
	d.RPOMillis = p.rpoMillisLocked(now)
	if d.State == mirrormsg.Stopped || p.facts.Intent.Goal == lifecycle.Stop {
		d.State = mirrormsg.Stopping // Until it is writable, and the engine has retired it.
	} else if !p.loaded {
		d.State = mirrormsg.Preparing
	}
	retriable := p.retriable
	if p.fetch.fetcher != nil {
		if silence := p.fetch.fetcher.whySilent(now); silence.IsSet() {
			retriable = silence
		}
	}
	if retriable.IsSet() && d.State != mirrormsg.Paused && d.State != mirrormsg.Failed {
		d.Causes = append(d.Causes, retriable.Wire())
	} else if p.fetch.flowing {
		d.SourceOffset = p.progress.sourceEnd
		if p.fetch.lag > 0 {
			if limit := p.fetch.fetcher.whyFallingBehind(now); limit.IsSet() {
				d.Causes = append(d.Causes, limit.Wire())
			}
		}
	}
	if receipts {
		d.Receipts = []mirrormsg.Receipt{p.receiptLocked(now).Wire()}
	}
	return d
}
