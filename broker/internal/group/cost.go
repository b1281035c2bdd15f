package group

// This file bounds what a request makes the coordinator build and store. The key of each of a group's offsets, share
// states and members repeats the group's id, which a request sends once.

import (
	"cmp"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/protocol"
)

const (
	// ordinaryIDBytes is how much of a group id may be repeated freely. It is about the longest name of a topic.
	ordinaryIDBytes = 256
	// maxRepeatedIDBytes bounds the repeats of the rest: in one request, in all of a group's partitions, and in all of its members.
	// So deleting or expiring a group is bounded too.
	maxRepeatedIDBytes = 1 << 20
	// maxTickBytes ends a tick early, to be continued at the next.
	maxTickBytes = 4 << 20
)

// checkRepeats fails with code if a group's id is too long to be in so many keys.
func checkRepeats(code *kerr.Error, id string, keys int) error {
	excess := len(id) - ordinaryIDBytes
	if excess <= 0 || keys <= maxRepeatedIDBytes/excess {
		return nil
	}
	return protocol.Errorf(code, "a group whose id has %d bytes can have %d partitions and as many members; use a shorter id",
		len(id), maxRepeatedIDBytes/excess)
}

// offsetRecordBytes is at least the size of a client's record of one offset.
func offsetRecordBytes(group, topic, metadata string) int64 {
	const fixedBytes = 80
	return int64(fixedBytes + len(group) + len(topic) + len(metadata))
}

// checkCost refuses, before any record is built, a list that is too large for one write or for the room on the disk.
func (in *commitList) checkCost(id string) error {
	if len(in.commits) == 0 {
		return nil
	}
	if err := checkRepeats(kerr.InvalidCommitOffsetSize, id, len(in.commits)); err != nil {
		return err
	}
	var bytes int64
	for _, c := range in.commits {
		if len(c.metadata) <= in.c.env.config.Offsets.MaxMetadataBytes { // The others are refused one by one.
			bytes += offsetRecordBytes(id, c.topic, c.metadata)
		}
	}
	if bytes > coord.MaxWriteBytes {
		return protocol.Errorf(kerr.InvalidCommitOffsetSize, "the offsets take %d bytes, above the limit of %d", bytes, coord.MaxWriteBytes)
	}
	return in.c.runtime.RoomForClient(in.c.runtime.Partition(id), bytes)
}

// checkNewKeys refuses to give a group more partitions than the length of its id allows. The caller then writes them.
func (s *shard) checkNewKeys(id string, commits []commit) error {
	if len(id) <= ordinaryIDBytes {
		return nil
	}
	g := cmp.Or(s.groups[id], &group{})
	added := map[partition]bool{}
	for _, c := range commits {
		if !g.has(c.partition) {
			added[c.partition] = true
		}
	}
	if len(added) == 0 {
		return nil
	}
	keys := len(g.offsets) + len(g.shares) + s.added[id] + len(added)
	for _, offsets := range g.pending {
		keys += len(offsets)
	}
	if err := checkRepeats(kerr.InvalidCommitOffsetSize, id, keys); err != nil {
		return err
	}
	put(&s.added, id, s.added[id]+len(added))
	return nil
}

// has reports whether the group has an offset, a pending offset or a share state for a partition.
func (g *group) has(p partition) bool {
	_, committed := g.offsets[p]
	return committed || g.shares[p] != nil || g.unsettled(p)
}
