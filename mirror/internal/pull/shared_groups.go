package pull

// This file has the shared calls that concern groups' offsets.

import (
	"cmp"
	"context"
	"slices"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/remote"
)

// maxNotedGroups bounds those of one partition that its record names.
const maxNotedGroups = 10_000

// commitOffsets commits offsets under an owner's name. One that the group's own members have overtaken is no error.
func (s *sharedCalls) commitOffsets(ctx context.Context, owner string, offsets []broker.OwnedOffset) error {
	if len(offsets) == 0 {
		return nil
	}
	failure, err := s.commits.Do(ctx, owner, offsets)
	return cmp.Or(err, failure)
}

func (s *sharedCalls) commitMany(ctx context.Context, owner string, lists [][]broker.OwnedOffset) ([]error, error) {
	ctx, cancel := context.WithTimeout(ctx, localTimeout/2)
	defer cancel()
	results := s.host.CommitOffsets(ctx, owner, slices.Concat(lists...))
	failures := make([]error, len(lists))
	for i, list := range lists {
		for _, r := range results[:len(list)] {
			failures[i] = cmp.Or(failures[i], r.Err)
		}
		results = results[len(list):]
	}
	return failures, nil
}

// ownedGroups returns the groups in which an owner has written a partition's offset, as far as their coordinators answer.
func (s *sharedCalls) ownedGroups(ctx context.Context, owner string, partition metadata.PartitionID) []string {
	groups, _ := s.owned.Do(ctx, owner, partition) // A group that is missing only keeps its offset on the old source.
	slices.Sort(groups)
	return groups[:min(len(groups), maxNotedGroups)]
}

func (s *sharedCalls) listOwned(ctx context.Context, owner string, partitions []metadata.PartitionID) ([][]string, error) {
	ctx, cancel := s.forCoordinators(ctx)
	defer cancel()
	var topics []string
	positions := map[consistency.Partition]int{}
	for i, p := range partitions {
		topics = append(topics, p.Topic)
		positions[consistency.Partition{Topic: p.Topic, Index: p.Index}] = i
	}
	slices.Sort(topics)
	topics = slices.Compact(topics)
	groups := make([][]string, len(partitions))
	for _, share := range []bool{false, true} {
		owned, _ := s.host.OwnedOffsets(ctx, owner, topics, share)
		for _, o := range owned {
			for _, index := range o.Partitions {
				if i, asked := positions[consistency.Partition{Topic: o.Topic, Index: index}]; asked {
					groups[i] = append(groups[i], o.Group)
				}
			}
		}
	}
	return groups, nil
}

// allGroupsPassed reports whether a partition has groups on the source, and each has committed at least offset.
func (s *sharedCalls) allGroupsPassed(ctx context.Context, w *sourceWatcher, topic string, index int32, offset int64) bool {
	slowest, err := s.slowest.Do(ctx, w, consistency.Partition{Topic: topic, Index: index})
	return err == nil && slowest >= offset
}

// findSlowest returns the lowest offset of any group on the source in each partition, or 0 where there is none.
func findSlowest(ctx context.Context, w *sourceWatcher, partitions []consistency.Partition) ([]int64, error) {
	lowest := map[consistency.Partition]int64{}
	for _, share := range []bool{false, true} {
		commits, err := w.client.Commits(ctx, remote.CommitsQuery{Share: share}, func(string) bool { return true })
		if err != nil {
			return nil, err
		}
		for _, c := range commits {
			name := consistency.Partition{Topic: c.Topic, Index: c.Partition}
			if old, seen := lowest[name]; !seen || c.Offset < old {
				lowest[name] = c.Offset
			}
		}
	}
	offsets := make([]int64, len(partitions))
	for i, name := range partitions {
		offsets[i] = lowest[name]
	}
	return offsets, nil
}
