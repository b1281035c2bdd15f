package push

// This file is for a mirror that pulls a topic back from the cluster that it was pushed to.

import (
	"context"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/pushplan"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/protocol"
)

// StillHolds reports whether a partition of another cluster still holds our records up to end, where a promotion has handed it over.
// It compares the last ones that both logs have kept.
func StillHolds(
	ctx context.Context, lead *broker.Lead, client *remote.Client, leader remote.Partition, offsets remote.Offsets, end int64, compacted bool,
) (bool, error) {
	ours := localLog(lead)
	if min(lead.Offsets().End, offsets.End) < end {
		return false, nil
	}
	theirs, err := target.CommittedLog(ctx, client, leader, offsets)
	if err != nil {
		return false, err
	}
	if min(ours.End, theirs.End) < end { // A new leader's high watermark may lag.
		return false, protocol.Errorf(kerr.OffsetNotAvailable, "the records below offset %d are not yet stable in both clusters", end)
	}
	theirs.End = end
	return pushplan.EndsAgree(ctx, ours, theirs, compacted)
}
