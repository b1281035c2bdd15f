package ops

// This file has what the standby makes sure of before a swap, while the source still takes writes.

import (
	"context"
	"fmt"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// maxDelayToClose is how far behind a partition may be when the source is closed, and so bounds the time in which nobody can write.
const maxDelayToClose = 3 * time.Second

// prepare returns nothing once the source can be closed, or else what is in the way. A dry run waits only for the copy.
func (w *swapper) prepare(ctx context.Context) obstacles {
	p := w.promotion
	if found := w.checkSource(ctx); len(found) > 0 {
		return found
	}
	checked := len(p.names)
	w.warn(p.server.readiness(ctx, p.mirror, p.names))
	p.watchAndCheck(ctx, p.server.intents.View())
	if !p.checkedAll {
		w.warn([]string{"there was no time to check every stored byte for damage; --verify does that"})
	}
	var last obstacles
	for began := time.Now(); ; {
		found, hopeless := w.findLaggards(ctx)
		if len(found) == 0 {
			found = p.findWiderObstacles(ctx, true)
			hopeless = p.dryRun
		}
		if deadline, _ := ctx.Deadline(); last != nil && !time.Now().Before(deadline) {
			return last // A check that the timeout cut short says less.
		}
		if hungUp(ctx) {
			return obstacles{allTopics: {"the client has gone"}}
		}
		if len(found) == 0 {
			break
		}
		last = found
		if hopeless || !sleep.For(ctx, min(20*time.Millisecond+time.Since(began)/8, time.Second)) {
			return found
		}
	}
	if len(p.names) > checked {
		return w.checkSource(ctx)
	}
	return nil
}

func (w *swapper) checkSource(ctx context.Context) obstacles {
	resp, err := w.link.ask(ctx, w.step(mirrormsg.SwapCheck, nil))
	if err == nil {
		w.warn(resp.Warnings)
	}
	return obstacleOf(err)
}

func (w *swapper) topics(v *intent.View) (topics []*intent.Topic, gone obstacles) {
	for _, name := range w.promotion.names {
		t := v.Topics[name]
		if t == nil || !t.Follows() {
			return nil, obstacles{name: {"it is paused, or another request has removed it"}}
		}
		topics = append(topics, t)
	}
	return topics, nil
}

// findLaggards returns the partitions that are unsound or far behind. It also reports whether waiting cannot help.
func (w *swapper) findLaggards(ctx context.Context) (found obstacles, hopeless bool) {
	s := w.link.server
	v := s.intents.View()
	topics, gone := w.topics(v)
	if len(gone) > 0 {
		return gone, true
	}
	if time.Since(w.targetsAt) > maxDelayToClose {
		w.promotion.readSourceEnds(ctx, topics)
		w.targetsAt = time.Now()
	}
	described := s.cluster.Describe(ctx, v, topics, cluster.DescribeOptions{})
	found = obstacles{}
	for name, partitions := range described.Partitions {
		for _, d := range partitions {
			cause, unsound := findCause(d, stopsPromotion)
			target := w.promotion.sourceEnds[cluster.PartitionName{Topic: name, Index: d.Partition}]
			switch {
			case unsound:
				found[name] = append(found[name], fmt.Sprintf("partition %d (%s)", d.Partition, cause.Message))
			case d.State != mirrormsg.Mirroring || d.SourceOffset == lifecycle.NotKnown:
				found[name] = append(found[name], explain(d))
			case target == nil || target.err != nil:
				found[name] = append(found[name], fmt.Sprintf("the source has not said where partition %d ends", d.Partition))
				w.targetsAt = time.Time{}
			case d.DestinationOffset < target.offset:
				lag := target.offset - d.DestinationOffset
				found[name] = append(found[name], fmt.Sprintf("partition %d is still %d offsets behind", d.Partition, lag))
			}
			hopeless = hopeless || d.State == mirrormsg.Failed
		}
	}
	if len(found) > 0 {
		return found, hopeless
	}
	return w.findMissingHeads(ctx, topics)
}

// findMissingHeads returns the partitions that start later here than on the source, which would delete the difference when it follows.
func (w *swapper) findMissingHeads(ctx context.Context, topics []*intent.Topic) (found obstacles, hopeless bool) {
	type head struct {
		partition    cluster.PartitionName
		ours, theirs int64
		err          error
	}
	var heads []*head
	for name, span := range w.link.server.cluster.Spans(ctx, topics) { // Ours first, since both only rise.
		if span.Start > 0 {
			heads = append(heads, &head{partition: name, ours: span.Start})
		}
	}
	gather.Each(heads, func(h *head) {
		_, offsets, err := w.link.client.Locate(ctx, h.partition.Topic, protocol.UUID{}, h.partition.Index)
		h.theirs = offsets.Start
		h.err = err
	})
	found = obstacles{}
	for _, h := range heads {
		name := h.partition.Topic
		if h.err != nil {
			found[name] = append(found[name], fmt.Sprintf("partition %d (%v)", h.partition.Index, h.err))
		} else if h.theirs < h.ours {
			const format = "partition %d starts at offset %d here and at %d on the source, which would lose the difference by following"
			found[name] = append(found[name], fmt.Sprintf(format, h.partition.Index, h.ours, h.theirs))
			hopeless = true
		}
	}
	return found, hopeless
}
