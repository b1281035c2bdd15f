package broker

import (
	"context"

	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol/props"
)

type (
	// An OwnedOffset is a commit that an extension makes on a group's behalf.
	OwnedOffset = group.OwnedOffset
	// An OwnedResult answers an OwnedOffset.
	OwnedResult = group.OwnedResult
	// An OffsetBound is the highest offset that groups may have in a partition.
	OffsetBound = group.Bound
)

// What can become of an OwnedOffset.
const (
	OffsetFailed      = group.Failed    // See the result's error.
	OffsetApplied     = group.Applied   // The group is at the offset.
	OffsetGroupActive = group.Active    // Members read the topic from another offset, or a transaction is committing it.
	OffsetMoved       = group.Moved     // A client has written the offset since the given time.
	OffsetOvertaken   = group.Overtaken // The owner has written the offset since it read this one.
)

// NoOffset makes an OwnedOffset delete what its owner has written.
const NoOffset = group.NoOffset

// AdoptOffset makes an OwnedOffset claim, for its owner, what a client has written before its Since.
const AdoptOffset = group.Adopt

// GroupSchema defines the settings of groups.
func (h *Host) GroupSchema() *props.Schema { return settings.Group() }

// The calls below work from any broker. They follow coordinators that move, until ctx ends or for a minute, and can be repeated.

// CommitOffsets commits offsets and share start offsets under an owner's name, and returns a result for each.
// The coordinator decides, so no client's commit can be overwritten by a race. They do not expire while their topic is read-only.
func (h *Host) CommitOffsets(ctx context.Context, owner string, offsets []OwnedOffset) []OwnedResult {
	return h.groups.CommitAsOwner(ctx, owner, offsets)
}

// OwnedOffsets lists the offsets, or share start offsets, that an owner has written in some topics, which must be in order.
func (h *Host) OwnedOffsets(ctx context.Context, owner string, topics []string, share bool) ([]group.Owned, error) {
	return h.groups.Owned(ctx, owner, topics, share)
}

// LowerOffsets brings every group's offsets and share start offsets down to the bounds.
// Unless owner is empty, it touches only what that owner wrote. Each call visits every coordinator.
//
// Without an owner it also aborts the transactions that hold an offset above a bound, and waits until they have ended. One that has
// already been committed ends with its offset in force, and the next round lowers that.
func (h *Host) LowerOffsets(ctx context.Context, owner string, bounds []OffsetBound) error {
	_, err := h.endHolders(ctx, 0, func(ctx context.Context) ([]int64, error) {
		return h.groups.Lower(ctx, owner, bounds)
	})
	return err
}

// SubscribedGroups lists, in order, the groups whose members read any of the partitions.
func (h *Host) SubscribedGroups(ctx context.Context, partitions []metadata.PartitionID) ([]string, error) {
	return h.groups.Consumers(ctx, partitions, true)
}

// ConsumingGroups lists, in order, the groups whose members read any of the partitions, or that are committing one in a transaction.
func (h *Host) ConsumingGroups(ctx context.Context, partitions []metadata.PartitionID) ([]string, error) {
	return h.groups.Consumers(ctx, partitions, false)
}
