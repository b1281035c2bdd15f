package broker

import (
	"context"
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/storage"
)

type (
	// A LogRange is some offsets of a partition.
	LogRange = replica.Range
	// A ReplicaFault says why one replica of a partition is not known to be sound.
	ReplicaFault = node.ReplicaFault
)

// CheckReplicas has each running replica read its own batches in some ranges. It returns those that are damaged or
// offline or did not answer. One that finds damage leaves the ISR and mends itself.
func (h *Host) CheckReplicas(ctx context.Context, ranges []LogRange) []ReplicaFault {
	return h.node.CheckReplicas(ctx, ranges)
}

// DamagedLeads lists this broker's leaderships whose logs are damaged. A damaged replica leads only while no sound one can.
func (h *Host) DamagedLeads() (leads []*Lead) {
	for _, lead := range h.node.Replicas().DamagedLeads() {
		leads = append(leads, (*Lead)(lead))
	}
	return leads
}

// ErrDamaged is wrapped by the error of reading stored bytes that are not what was written.
var ErrDamaged = storage.ErrDamaged

// ErrNoRoom is wrapped by the error of a write that would eat into the disk's reserve.
var ErrNoRoom = storage.ErrNoRoom

// CommitLogs has the leaders of some read-only partitions move their high watermarks to their logs' ends, even below
// min.insync.replicas, as a failover would. It does not wait for that.
func (h *Host) CommitLogs(ctx context.Context, partitions []metadata.PartitionID) {
	h.node.CommitLogs(ctx, partitions)
}

// AwaitOffline returns once Image shows a faulty replica as offline, or when ctx ends.
func (h *Host) AwaitOffline(ctx context.Context, fault ReplicaFault) {
	for {
		image, newer := h.Watch()
		_, p, err := image.Partition(fault.Partition.Topic, fault.Partition.Index)
		if err != nil || slices.Contains(p.Offline, fault.Broker) {
			return
		}
		select {
		case <-newer:
		case <-ctx.Done():
			return
		}
	}
}

// CompactOnlySettled keeps compaction of a read-only topic from all but what its logs held, below their last stable offsets, at
// the moment that settled gives. It is for Attach only.
func (h *Host) CompactOnlySettled(settled func(topic string) (moment time.Time, applies bool)) {
	h.node.Settled = settled
}
