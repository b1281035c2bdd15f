package pull

// This file keeps copies safe: it syncs them when their source stops answering, and mends damaged ones from their source.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// mendInterval spaces the attempts to mend damaged copies. After a long one the pause is mendRest times as long as it took.
	mendInterval = time.Second
	mendRest     = 10
	// mendBytes is about how much one read from the source asks for.
	mendBytes = 1 << 20
)

// syncCopies has the logs of a fetcher's partitions made durable. While the source answers they need not be, since
// what a power cut takes can be copied again.
func (w *sourceWatcher) syncCopies(f *brokerFetcher) {
	for _, p := range w.partitionsWith(f) {
		p.lead.SyncSoon()
	}
}

func (w *sourceWatcher) partitionsWith(f *brokerFetcher) []*partition {
	var all []*partition
	w.mu.Lock()
	for _, partitions := range w.partitions {
		all = slices.AppendSeq(all, maps.Values(partitions))
	}
	w.mu.Unlock()
	return slices.DeleteFunc(all, func(p *partition) bool { return !p.isWith(f) })
}

func (p *partition) isWith(f *brokerFetcher) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.fetch.fetcher == f
}

// mendCopies runs until ctx ends. A damaged replica leads only while no sound one can, so the source is the last resort.
func (e *Engine) mendCopies(ctx context.Context) {
	for pause := mendInterval; sleep.For(ctx, pause); {
		began := time.Now()
		for _, lead := range e.host.DamagedLeads() {
			driven := e.partitionsOf(lead.ID().Topic)
			if i := int(lead.ID().Index); i < len(driven) && driven[i] != nil && driven[i].lead == lead {
				driven[i].mend(ctx)
			}
		}
		pause = min(max(mendInterval, mendRest*time.Since(began)), time.Minute)
	}
}

// mend replaces the damaged ranges from the source. Storage takes only batches that match what was lost. If the source's do not,
// the whole partition is to be copied again.
func (p *partition) mend(ctx context.Context) {
	client := p.watcher.client
	leader, offsets, err := client.Locate(ctx, p.added.topic, p.added.sourceID, p.index)
	if err != nil {
		return // The partition's cause names the damage meanwhile.
	}
	source := client.Log(leader, offsets)
	unmendable := false
	for _, d := range p.lead.Damage() {
		var readErr error
		err := p.lead.Mend(d, "the source of mirror "+p.watcher.mirror, func(offset int64) (batches []byte, _ error) {
			batches, readErr = source.Read(ctx, offset, mendBytes)
			return batches, readErr
		})
		if err != nil && readErr == nil && !errors.Is(err, broker.ErrNoRoom) {
			unmendable = true
		}
	}
	p.mu.Lock()
	p.unmendable = p.unmendable || unmendable
	p.mu.Unlock()
	p.engine.scheduler.wake(p)
}

// readLastBatch returns the log's last batch, or none if the log is empty.
func readLastBatch(lead *broker.Lead) (lifecycle.LastBatch, error) {
	log := spanOf(lead)
	if log.Empty() {
		return lifecycle.LastBatch{}, nil
	}
	last, err := lead.ReadBatches(log.End-1, 1)
	return lifecycle.LastBatchOf(last), err
}

// logCause says why this broker's replica of a partition is offline, if it is.
func (e *Engine) logCause(topic string, index int32) lifecycle.Cause {
	failure := e.host.LogFailure(topic, index)
	switch {
	case failure == nil:
		return lifecycle.Cause{}
	case errors.Is(failure, broker.ErrDamaged):
		const format = "the log on broker %d is damaged: %v; it is mended once another replica or the source has those records, " +
			"and docs/storage.md says how to give them up"
		return lifecycle.Cause{Kind: mirrormsg.CauseDamaged, Message: fmt.Sprintf(format, e.host.ID(), failure)}
	}
	const format = "the log on broker %d cannot be written: %v; copying resumes once its disk is freed or mended"
	return lifecycle.Cause{Kind: mirrormsg.CauseDisk, Message: fmt.Sprintf(format, e.host.ID(), failure)}
}
