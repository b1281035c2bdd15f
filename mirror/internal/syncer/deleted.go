package syncer

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
)

// DeletedCommits returns the offsets that the mirror has copied into the round's topics and that the source no longer has, each with
// the offset broker.NoOffset. Theirs are what SourceCommits gave.
//
// A listing leaves out a group that the mirror may not see, without saying so. So each group that has lost an offset is asked
// for by name, which fails in that case.
func (r *Round) DeletedCommits(ctx context.Context, theirs []remote.Commit, share bool) ([]remote.Commit, error) {
	if len(r.Topics) == 0 {
		return nil, nil
	}
	owned, err := r.syncer.host.OwnedOffsets(ctx, intent.Owner(r.Mirror.Name), intent.Names(r.Topics), share)
	if err != nil {
		return nil, fmt.Errorf("list the offsets that were copied: %w", err)
	}
	lacking := map[remote.Commit]bool{}
	keyOf := func(c remote.Commit) remote.Commit {
		return remote.Commit{Group: c.Group, Topic: c.Topic, Partition: c.Partition, Offset: broker.NoOffset}
	}
	for _, o := range owned {
		if r.Mirror.Settings.Groups.Match(o.Group) {
			for _, index := range o.Partitions {
				lacking[keyOf(remote.Commit{Group: o.Group, Topic: o.Topic, Partition: index})] = true
			}
		}
	}
	for _, c := range theirs {
		delete(lacking, keyOf(c))
	}
	groups := map[string]bool{}
	for c := range lacking {
		groups[c.Group] = true
	}
	byName, err := r.client.CommitsOf(ctx, remote.CommitsQuery{Share: share}, slices.Sorted(maps.Keys(groups)))
	if err != nil {
		return nil, fmt.Errorf("confirm that groups were deleted: %w", err)
	}
	for _, c := range byName {
		delete(lacking, keyOf(c))
	}
	return slices.SortedFunc(maps.Keys(lacking), compareCommits), nil
}
