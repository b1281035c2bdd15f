package controller

// This file decides what a cluster becomes when it goes on from one surviving node.

import (
	"maps"
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// The lost voters may have committed entries that the survivor never got. These margins keep what those gave out from
// being given out again.
const (
	unseenLeaderEpochs = 1000
	unseenProducerIDs  = 1 << 32
)

// A Fate is what becomes of one partition in a recovery.
type Fate int

const (
	// InSync is a partition of which the survivor had every committed record, as far as its metadata knows. It leads.
	InSync Fate = iota
	// Behind is one whose replica on the survivor was out of sync. It leads, and what it lacks is lost.
	Behind
	// Emptied is one that the survivor does not hold, and that the cluster cannot do without or can copy again. It starts empty.
	Emptied
	// Offline is any other that the survivor does not hold. It has no leader, so that its offsets are not used again unasked.
	Offline
)

// FateOf decides one partition's fate.
func FateOf(t *metadata.Topic, p metadata.Partition, survivor int32) Fate {
	switch {
	case slices.Contains(p.ISR, survivor) || slices.Contains(p.ELR, survivor):
		return InSync
	case slices.Contains(p.Replicas, survivor):
		return Behind
	case t.Internal || p.ReadOnly:
		return Emptied
	}
	return Offline
}

// Survive returns the image of a cluster that has only one node, with these data directories, left.
func Survive(image *metadata.Image, survivor int32, dirs []string) (metadata.Image, error) {
	cluster := image.Cluster
	cluster.Controller = survivor
	cluster.Format = metadata.NewestFormat
	cluster.NextProducerID += unseenProducerIDs
	cluster.Recovery = metadata.Recovery{Count: cluster.Recovery.Count + 1, ID: protocol.NewUUID(), Node: survivor}
	self := metadata.Broker{ID: survivor}
	if b := image.Brokers[survivor]; b != nil {
		self = *b
	}
	self.State = metadata.Fenced
	self.Dirs = dirs
	records := []metadata.Record{{Cluster: &cluster}, {Broker: &self}}
	for _, id := range metadata.Without(slices.Collect(maps.Keys(image.Brokers)), survivor) {
		records = append(records, metadata.Record{RemoveBroker: &id})
		records = append(records, metadata.Record{Entry: &metadata.Entry{Space: receiptSpace, Key: receiptKey(id)}})
	}
	for _, t := range image.Topics {
		for i, p := range t.Partitions {
			records = append(records, metadata.Record{
				Partition: &metadata.PartitionRecord{Topic: t.Name, Index: int32(i), Partition: alone(t, p, survivor)},
			})
		}
	}
	draft := image.Draft()
	for _, r := range records {
		if err := draft.Apply(r); err != nil {
			return metadata.Image{}, err
		}
	}
	return draft.Image, nil
}

// alone makes the survivor a partition's only replica. It is elected as usual when it has started.
func alone(t *metadata.Topic, p metadata.Partition, survivor int32) metadata.Partition {
	next := metadata.Partition{
		Replicas: []int32{survivor}, Leader: metadata.NoLeader, ReadOnly: p.ReadOnly, Grace: p.Grace,
		LeaderEpoch: p.LeaderEpoch + unseenLeaderEpochs, Epoch: p.Epoch + 1, RiskEpoch: p.LeaderEpoch + unseenLeaderEpochs,
	}
	if FateOf(t, p, survivor) != Offline {
		next.ISR = next.Replicas
	}
	return next
}
