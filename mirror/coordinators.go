package mirror

// A failover or a cut concerns the groups and transactions here. Each call visits every one of their
// coordinators, so the partitions that make one at the same time share it.

import (
	"context"
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
)

// everyone stands for the owner of all offsets, whoever committed them.
const everyone = ""

// lowerOffsets brings down to offset what owner has committed in the part's partition.
func (p *part) lowerOffsets(ctx context.Context, owner string, offset int64) error {
	_, err := p.engine.lowerings.Do(ctx, owner, broker.OffsetBound{Partition: p.lead.ID(), Offset: offset})
	return err
}

// lowerMany fails only for a cut. A failover goes on without the groups whose coordinator is down: sync
// commits nothing beyond the high watermark, so there is something to clamp only if replicas have lost records.
func (e *engine) lowerMany(ctx context.Context, owner string, bounds []broker.OffsetBound) ([]struct{}, error) {
	patience := localTimeout / 2
	if t := e.host.Image().Topics["__consumer_offsets"]; t != nil &&
		slices.ContainsFunc(t.Partitions, func(p metadata.Partition) bool { return p.Leader == metadata.NoLeader }) {
		patience = 200 * time.Millisecond
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	_, err := e.host.LowerOffsets(ctx, owner, bounds)
	if err != nil && owner != everyone {
		e.log.Warn("failing over without clamping some groups' synced offsets", "partitions", len(bounds), "error", err)
		err = nil
	}
	return make([]struct{}, len(bounds)), err
}

// abortMany aborts the local transactions that touch partitions which have just been fenced. Their records
// there are about to be cut, so they must not commit elsewhere.
func (e *engine) abortMany(ctx context.Context, _ struct{}, partitions []metadata.PartitionID) ([]struct{}, error) {
	ctx, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	aborted, err := e.host.AbortTransactions(ctx, partitions)
	if len(aborted) > 0 {
		e.log.Warn("aborted transactions that wrote to a topic which is now mirrored", "transactional ids", some(aborted))
	}
	return make([]struct{}, len(partitions)), err
}
