package syncer

// This file finds the groups' offsets that no sync can bring over, because clients use them here. It writes nothing.

import (
	"context"
	"fmt"
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
)

// A Conflict is an offset of the source that the group does not have here, and cannot be given.
type Conflict struct {
	Commit remote.Commit
	Why    string
	// Behind says that the group has come further on the source than here, and has no members here.
	Behind bool
}

// placeOf returns c without its offset.
func placeOf(c remote.Commit) remote.Commit {
	return remote.Commit{Group: c.Group, Topic: c.Topic, Partition: c.Partition}
}

// Conflicts returns them, in order, among theirs, which SourceCommits gave.
func (r *Round) Conflicts(ctx context.Context, theirs []remote.Commit, share bool) ([]Conflict, error) {
	if len(theirs) == 0 {
		return nil, nil
	}
	local, err := r.syncer.cluster.Commits(ctx, share, GroupsOf(theirs))
	if err != nil {
		return nil, fmt.Errorf("read the groups' offsets here: %w", err)
	}
	ours := map[remote.Commit]int64{}
	for _, c := range local {
		ours[placeOf(c)] = c.Offset
	}
	differing := slices.DeleteFunc(slices.Clone(theirs), func(c remote.Commit) bool {
		offset, committed := ours[placeOf(c)]
		return committed && (offset == c.Offset || c.Drained && offset > c.Offset)
	})
	if len(differing) == 0 {
		return nil, nil
	}
	copied, err := r.copiedPlaces(ctx, share)
	if err != nil {
		return nil, err
	}
	readers, err := r.readersOf(ctx, differing)
	if err != nil {
		return nil, fmt.Errorf("list the groups that consume here: %w", err)
	}
	var conflicts []Conflict
	for _, c := range differing {
		offset, committed := ours[placeOf(c)]
		reading := slices.Contains(readers[c.Topic], c.Group)
		switch {
		case committed && !copied[placeOf(c)]:
			const format = "group %q has moved here, and in %s-%d is at %d here and at %d on the source; " +
				"to take the source's, stop it and delete its offsets here, or to keep ours, list it in mirror.groups.exclude"
			why := fmt.Sprintf(format, c.Group, c.Topic, c.Partition, offset, c.Offset)
			conflicts = append(conflicts, Conflict{Commit: c, Why: why, Behind: offset < c.Offset && !reading})
		case reading:
			const format = "group %q: its members here read %s, and have not committed; stop them, so that it can take the source's offset"
			conflicts = append(conflicts, Conflict{Commit: c, Why: fmt.Sprintf(format, c.Group, c.Topic)})
		}
	}
	return conflicts, nil
}

// copiedPlaces returns where the offset here is the mirror's copy, and no client's.
func (r *Round) copiedPlaces(ctx context.Context, share bool) (map[remote.Commit]bool, error) {
	owned, err := r.syncer.host.OwnedOffsets(ctx, intent.Owner(r.Mirror.Name), intent.Names(r.Topics), share)
	if err != nil {
		return nil, fmt.Errorf("list the offsets that were copied: %w", err)
	}
	copied := map[remote.Commit]bool{}
	for _, o := range owned {
		for _, index := range o.Partitions {
			copied[remote.Commit{Group: o.Group, Topic: o.Topic, Partition: index}] = true
		}
	}
	return copied, nil
}

// readersOf returns, by topic, the groups whose members here read the partitions of commits.
func (r *Round) readersOf(ctx context.Context, commits []remote.Commit) (map[string][]string, error) {
	image := r.syncer.host.Image()
	ask := func(commits []remote.Commit) ([]string, error) {
		var partitions []metadata.PartitionID
		for _, c := range commits {
			if t := image.Topics[c.Topic]; t != nil {
				partitions = append(partitions, metadata.PartitionID{Topic: t.Name, LocalID: t.LocalID, Index: c.Partition})
			}
		}
		return r.syncer.host.ConsumingGroups(ctx, partitions)
	}
	active, err := ask(commits) // Mostly there is none, and one question is enough.
	if err != nil {
		return nil, err
	}
	byTopic := map[string][]remote.Commit{}
	for _, c := range commits {
		if _, found := slices.BinarySearch(active, c.Group); found {
			byTopic[c.Topic] = append(byTopic[c.Topic], c)
		}
	}
	readers := map[string][]string{}
	for topic, commits := range byTopic {
		if readers[topic], err = ask(commits); err != nil {
			return nil, err
		}
	}
	return readers, nil
}
