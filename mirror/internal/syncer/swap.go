package syncer

import (
	"context"
	"errors"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
)

// AdoptBehind gives the mirror the offsets whose Conflict is Behind, so that the next sync overwrites them. A swap leaves such offsets
// on the old primary, where consumers go on committing until they have come over.
func (r *Round) AdoptBehind(ctx context.Context) error {
	now := time.Now()
	var offsets []broker.OwnedOffset
	for _, share := range []bool{false, true} {
		theirs, err := r.SourceCommits(ctx, share)
		if err != nil {
			return err
		}
		conflicts, err := r.Conflicts(ctx, theirs, share)
		if err != nil {
			return err
		}
		for _, c := range conflicts {
			if c.Behind {
				partition := metadata.PartitionID{Topic: c.Commit.Topic, Index: c.Commit.Partition}
				offsets = append(offsets, broker.OwnedOffset{Group: c.Commit.Group, Partition: partition, Offset: broker.AdoptOffset, Since: now})
			}
		}
	}
	if len(offsets) == 0 {
		return nil
	}
	var failures []error
	for _, result := range r.syncer.host.CommitOffsets(ctx, intent.Owner(r.Mirror.Name), offsets) {
		failures = append(failures, result.Err)
	}
	return errors.Join(failures...)
}
