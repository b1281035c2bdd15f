package pull

// This file compares a log with that of a source to which it was once pushed. Up to the handover the source has the same records in
// other batches, under another producer, and with filler for our markers.

import (
	"context"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/mirror/internal/push"
	"github.com/kmirror/kmirror/mirror/internal/remote"
)

// findMatch returns how far the logs agree, up to bound. A bound from before the handover does not count.
func (l logPair) findMatch(
	ctx context.Context, local logmatch.Log, leader remote.Partition, offsets remote.Offsets, bound int64,
) (logmatch.Match, error) {
	if l.handedOver == 0 || l.handedOver < local.Start || l.handedOver > local.End {
		return l.client.Find(ctx, local, leader, offsets, bound)
	}
	since := local
	since.Start = l.handedOver
	match, err := l.client.Find(ctx, since, leader, offsets, bound)
	if err != nil || match.End != logmatch.None {
		return match, err
	}
	holds, err := push.StillHolds(ctx, l.lead, l.client, leader, offsets, l.handedOver, l.compacted)
	if err != nil {
		return match, err
	}
	if !holds {
		return l.client.Find(ctx, local, leader, offsets, bound)
	}
	match.End = l.handedOver
	return match, nil
}

// withHandover returns l with what v knows of a handover to the cluster that has the given id.
func (l logPair) withHandover(host *broker.Host, v *intent.View, clusterID string) logPair {
	id := l.lead.ID()
	l.handedOver = v.HandedOver(id.Topic, id.Index, clusterID, l.sourceID)
	if l.handedOver > 0 {
		l.compacted = intent.ParseTopicSettings(host.TopicSettings(v.Image.Topics[id.Topic])).Compacted
	}
	return l
}
