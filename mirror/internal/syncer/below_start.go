package syncer

// This file names the groups that would skip input because the copy was told to start above their offsets.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
)

// maxGroupsNamed bounds the names in one message.
const maxGroupsNamed = 1000

// groupsBelowStart returns them in order, given the source's offsets in order, and the spans here.
func (r *Round) groupsBelowStart(theirs []remote.Commit, spans map[cluster.PartitionName]lifecycle.Span) []string {
	partial := map[string]bool{}
	for _, t := range r.Topics {
		partial[t.Name] = t.Entry.Start != nil
	}
	var below []remote.Commit
	for _, c := range theirs {
		if partial[c.Topic] && !c.Drained && c.Offset < spans[cluster.PartitionName(partitionOf(c))].Start {
			below = append(below, c)
		}
	}
	return GroupsOf(below)
}

// BelowStartWarning names the source's groups whose offsets lie below the start of the round's topics, or is empty if none do.
func (r *Round) BelowStartWarning(ctx context.Context) (string, error) {
	if !slices.ContainsFunc(r.Topics, func(t *intent.Topic) bool { return t.Entry.Start != nil }) {
		return "", nil
	}
	spans := r.syncer.cluster.Spans(ctx, r.Topics)
	consumers, err := r.SourceCommits(ctx, false)
	shares, shareErr := r.SourceCommits(ctx, true)
	return belowStartNote(slices.Concat(r.groupsBelowStart(consumers, spans), r.groupsBelowStart(shares, spans))), errors.Join(err, shareErr)
}

func belowStartNote(groups []string) string {
	if len(groups) == 0 {
		return ""
	}
	const format = "%d group(s) are below the start that %s gave the copy, and after a failover would skip the records between: %s"
	return fmt.Sprintf(format, len(groups), intent.StartSetting, text.First(maxGroupsNamed, groups))
}
