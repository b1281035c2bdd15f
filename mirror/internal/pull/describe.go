package pull

import (
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// Describe reports on those partitions of t that this broker leads, and on those that have no leader because their log here is offline.
func (e *Engine) Describe(t *intent.Topic, now time.Time, receipts bool) []mirrormsg.DescribedPartition {
	driven := e.partitionsOf(t.Name)
	described := make([]mirrormsg.DescribedPartition, 0, len(driven))
	var failoverCauses []mirrormsg.Cause
	if len(driven) > 0 {
		failoverCauses = e.failoverCauses(t)
	}
	minISR := sync.OnceValue(func() int { return intent.ParseTopicSettings(e.host.TopicSettings(t.Topic)).MinISR })
	for i, meta := range t.Partitions {
		index := int32(i)
		var offline lifecycle.Cause
		if slices.Contains(meta.Offline, e.host.ID()) {
			offline = e.logCause(t.Name, index)
		}
		ours := meta.Leader == e.host.ID()
		var ofReplicas []mirrormsg.Cause
		if ours && len(meta.ISR) < len(meta.Replicas) && (meta.ReadOnly || receipts) {
			ofReplicas = replicaCauses(meta, minISR())
		}
		if ours && meta.ReadOnly && i < len(driven) && driven[i] != nil && driven[i].isCurrent(t) {
			d := driven[i].describe(now, offline, receipts)
			d.Causes = slices.Concat(d.Causes, failoverCauses, ofReplicas)
			described = append(described, d)
			continue
		}
		if !ours && meta.Leader >= 0 {
			continue
		}
		if lead, err := e.host.Lead(t.Name, index); err == nil {
			d := describeUndriven(t, index, lead.Offsets().HighWatermark)
			if offline.IsSet() {
				d.Causes = append(d.Causes, offline.Wire())
			}
			d.Causes = append(d.Causes, ofReplicas...)
			described = append(described, d)
		} else if offline.IsSet() {
			causes := []mirrormsg.Cause{offline.Wire()}
			described = append(described, mirrormsg.DescribedPartition{Partition: index, Leader: meta.Leader, Causes: causes})
		}
	}
	return described
}

// describeUndriven is for a partition that has stopped, or that the engine is just about to take up.
func describeUndriven(t *intent.Topic, index int32, highWatermark int64) mirrormsg.DescribedPartition {
	d := lifecycle.Record{Partition: index}.Describe(time.Time{})
	d.Leader = t.Partitions[index].Leader
	d.DestinationOffset = highWatermark
	d.State = t.ShownState(index, mirrormsg.Preparing)
	return d
}

// describe reports on the partition as of now. Offline is set if its log is at fault.
func (p *partition) describe(now time.Time, offline lifecycle.Cause, receipts bool) mirrormsg.DescribedPartition {
	p.mu.Lock()
	defer p.mu.Unlock()
	record := p.record.Unpack()
	if p.progress.stale.get().IsSet() { // It may not have been saved yet.
		record = record.WithCause(p.progress.stale.get())
	}
	record.DoubtMillis = p.doubt.sinceMillis
	d := record.Describe(now)
	i := slices.IndexFunc(d.Causes, func(c mirrormsg.Cause) bool { return c.Kind == mirrormsg.CauseInDoubt })
	if i >= 0 && p.audit.get().err != nil {
		d.Causes[i].Message += "; the last attempt failed: " + p.audit.get().err.Error()
	}
	d.Partition = p.index
	d.Leader = p.engine.host.ID()
	d.DestinationOffset = p.lead.Offsets().HighWatermark
	d.RPOMillis = p.rpoMillisLocked(now)
	if d.RPOMillis != notKnown {
		d.RPOMillis = max(d.RPOMillis, p.rollbackMillisLocked(now))
	}
	d.StartHeld = p.startIsHeldLocked()
	if d.State == mirrormsg.Stopped || p.intent.Goal == lifecycle.Stop {
		d.State = mirrormsg.Stopping // Until it is writable, and the engine has retired it.
	} else if !p.loaded {
		d.State = mirrormsg.Preparing
	}
	retriable := p.retriable.get()
	if p.fetch.fetcher != nil {
		if silence := p.fetch.fetcher.whySilent(now); silence.IsSet() {
			retriable = silence
		}
	}
	if !retriable.IsSet() && p.isUnconfirmedLocked(now) {
		const format = "no other broker of the source confirms that broker %d still leads, and that the topic has no new partitions; " +
			"check the route to all of them"
		retriable = lifecycle.NewCause(mirrormsg.CauseUnreachable, p.progress.confirmed, format, p.fetch.leader.Leader)
	}
	if retriable.Kind == mirrormsg.CauseUnreachable && p.progress.sourceEnd == spanOf(p.lead).End && record.CaughtUpMillis > 0 {
		retriable.SinceMillis = min(retriable.SinceMillis, record.CaughtUpMillis) // The outage began before a restart, or as silence.
	}
	if offline.IsSet() {
		d.Causes = append(d.Causes, offline.Wire())
	}
	if repair := p.repairing.get().cause; repair.IsSet() {
		d.Causes = append(d.Causes, repair.Wire())
		if d.State == mirrormsg.Preparing {
			retriable = lifecycle.Cause{} // The step that failed was the repair.
		}
	}
	if offline.IsSet() && retriable.Kind == mirrormsg.CauseLocalError {
		retriable = lifecycle.Cause{} // It says the same, less well.
	}
	if retriable.IsSet() && d.State != mirrormsg.Paused && d.State != mirrormsg.Failed {
		d.Causes = append(d.Causes, retriable.Wire())
	} else if p.fetch.flowing && !offline.IsSet() {
		d.SourceOffset = p.progress.sourceEnd
		if p.fetch.lag > 0 {
			if limit := p.fetch.fetcher.whyFallingBehind(now); limit.IsSet() {
				d.Causes = append(d.Causes, limit.Wire())
			}
		}
	}
	if receipts {
		receipt := p.receiptLocked(now)
		d.Receipts = []mirrormsg.Receipt{receipt.Wire()}
		d.Causes = append(d.Causes, receipt.Causes()...)
	}
	return d
}
