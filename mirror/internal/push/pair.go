package push

import (
	"context"
	"fmt"
	"math"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/pushplan"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/protocol"
)

// chunkBytes is about how much of a log here is read at once.
const chunkBytes = 1 << 20

// A logPair is a partition that we lead, and its counterpart on the target.
type logPair struct {
	lead    *broker.Lead
	leader  remote.Partition
	offsets remote.Offsets
	// ours and theirs end at their last stable offsets. Uncommitted is all of theirs.
	ours, theirs, uncommitted pushplan.Log
	compacted                 bool
}

func localLog(lead *broker.Lead) pushplan.Log {
	offsets := lead.Offsets()
	read := func(_ context.Context, offset int64) (pushplan.Chunk, error) {
		batches, aborted, err := lead.ReadCommitted(offset, chunkBytes)
		chunk := pushplan.Chunk{Batches: batches}
		for _, txn := range aborted {
			chunk.Aborted = append(chunk.Aborted, pushplan.Aborted{ProducerID: txn.ProducerID, FirstOffset: txn.FirstOffset})
		}
		return chunk, err
	}
	return pushplan.Log{Start: offsets.Start, End: max(offsets.Start, offsets.LastStable), Read: read}
}

func openPair(
	ctx context.Context, lead *broker.Lead, client *target.Client, leader remote.Partition, offsets remote.Offsets, compacted bool,
) (logPair, error) {
	theirs, err := client.Log(ctx, leader, offsets)
	return logPair{
		lead:        lead,
		leader:      leader,
		offsets:     offsets,
		ours:        localLog(lead),
		theirs:      theirs,
		uncommitted: client.UncommittedLog(leader, offsets),
		compacted:   compacted,
	}, err
}

// findPrefix decides whether a new push can go on from the target's end.
func (l logPair) findPrefix(ctx context.Context, trusted int64) (pushplan.Prefix, error) {
	if here := l.lead.Offsets(); l.offsets.End > here.HighWatermark && here.HighWatermark < here.End {
		return pushplan.Prefix{}, fmt.Errorf("the log here is replicated only up to offset %d of %d", here.HighWatermark, here.End)
	}
	prefix, err := pushplan.FindPrefix(ctx, l.ours, l.theirs, l.compacted, trusted)
	if err != nil || prefix.Conflict != "" {
		return prefix, err
	}
	if l.theirs.End < l.offsets.End {
		conflict := fmt.Sprintf("the target has a transaction open at offset %d", l.theirs.End)
		return pushplan.Prefix{Conflict: conflict, From: l.theirs.End, Lacking: l.offsets.End - l.theirs.End}, nil
	}
	if !l.compacted || l.theirs.Start == l.theirs.End {
		return prefix, nil
	}
	if ahead, err := l.isCleanedAhead(ctx); !ahead {
		return prefix, err
	}
	if deleted, err := pushplan.FindDeletedKeys(ctx, l.ours, l.theirs); err != nil || deleted.Conflict != "" {
		return deleted, err
	}
	return prefix, nil
}

// isCleanedAhead reports whether compaction has left gaps in what the target has yet to get. Tombstones may have been among them.
func (l logPair) isCleanedAhead(ctx context.Context) (bool, error) {
	forecast, err := pushplan.Predict(ctx, l.ours, l.theirs.End, false, math.MaxInt64)
	return forecast.Cleaned, err
}

// trustedEnd returns the offset below which an earlier mirror has left a partition the same here and in a topic of m's target.
func (e *Engine) trustedEnd(ctx context.Context, m *intent.Mirror, t *metadata.Topic, index int32, theirID protocol.UUID) (int64, error) {
	clusterID := m.Entry.SourceClusterID
	pushed, err := e.states.ReadOne(ctx, intent.PushStateKey(clusterID, t.ID), index)
	if err != nil {
		return 0, err
	}
	v := e.intents.View()
	trusted := v.HandedOver(t.Name, index, clusterID, theirID)
	if pushed.Push.TopicID == theirID {
		trusted = max(trusted, pushed.Push.Confirmed)
	}
	if metadata.HasID(theirID) && theirID != t.ID { // A copy has the id of its source, if that has one.
		return trusted, nil
	}
	pulled, err := e.states.ReadOne(ctx, state.Key{SourceClusterID: clusterID, TopicID: t.ID}, index)
	if pulled.StoppedMillis > 0 {
		trusted = max(trusted, pulled.Receipt.LastMirroredOffset+1)
	}
	return trusted, err
}
