package syncer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// maxMoved bounds the moved offsets that a description lists, counted by group and topic.
const maxMoved = 1000

// A CommitsDiff is what can be committed here of the source's group offsets.
type CommitsDiff struct {
	// Commits are the source's, in their order, each clamped to the span of its partition here.
	Commits []remote.Commit
	// PassedOver is set if some offset is left out, because its partition has no span.
	PassedOver bool
	// Waiting is set if some offset is left out, or lies beyond what has been copied so far.
	Waiting bool
}

// DiffCommits fits the source's offsets to the spans that have been copied, which must have been read before any that is Drained.
// Which of them differ from what a group has here is left
// to the group's coordinator, which alone can tell without a race.
func DiffCommits(theirs []remote.Commit, spans map[cluster.PartitionName]lifecycle.Span) CommitsDiff {
	var diff CommitsDiff
	for _, c := range theirs {
		span, copied := spans[cluster.PartitionName{Topic: c.Topic, Index: c.Partition}]
		if !copied {
			diff.PassedOver = true
			diff.Waiting = true
			continue
		}
		if c.Offset > span.End {
			diff.Waiting = true
		}
		if c.Drained {
			c.Offset = span.End
		}
		c.Offset = min(max(c.Offset, span.Start), span.End)
		diff.Commits = append(diff.Commits, c)
	}
	return diff
}

func (r *Round) syncGroups(ctx context.Context) error      { return r.syncCommits(ctx, false) }
func (r *Round) syncShareGroups(ctx context.Context) error { return r.syncCommits(ctx, true) }

// SourceCommits returns the source's offsets in the round's topics, for the groups that the mirror's filter selects, sorted by group,
// topic and partition. With an error it still returns those that it could read.
func (r *Round) SourceCommits(ctx context.Context, share bool) ([]remote.Commit, error) {
	filter := r.Mirror.Settings.Groups
	if len(r.Topics) == 0 || len(filter.Include) == 0 {
		return nil, nil
	}
	partitions := map[string]int{}
	for _, t := range r.Topics {
		partitions[t.Name] = len(t.Partitions)
	}
	commits, err := r.client.Commits(ctx, remote.CommitsQuery{Share: share, Stable: r.final}, filter.Match)
	commits = slices.DeleteFunc(commits, func(c remote.Commit) bool { return c.Partition < 0 || int(c.Partition) >= partitions[c.Topic] })
	slices.SortFunc(commits, compareCommits)
	return commits, err
}

func compareCommits(a, b remote.Commit) int {
	return cmp.Or(cmp.Compare(a.Group, b.Group), cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition))
}

// GroupsOf returns the groups of commits that are in order.
func GroupsOf(commits []remote.Commit) (groups []string) {
	for _, c := range commits {
		if len(groups) == 0 || groups[len(groups)-1] != c.Group {
			groups = append(groups, c.Group)
		}
	}
	return groups
}

func (r *Round) syncCommits(ctx context.Context, share bool) error {
	began := time.Now()
	theirs, readErr := r.SourceCommits(ctx, share)
	var deleted []remote.Commit
	if readErr == nil {
		deleted, readErr = r.DeletedCommits(ctx, theirs, share)
	}
	if len(theirs)+len(deleted) == 0 {
		return readErr
	}
	consumed := map[string]bool{}
	for _, c := range theirs {
		consumed[c.Topic] = true
	}
	topics := slices.DeleteFunc(slices.Clone(r.Topics), func(t *intent.Topic) bool { return !consumed[t.Name] })
	spans, spansErr := r.copiedSpans(ctx, topics)
	if slices.ContainsFunc(theirs, func(c remote.Commit) bool { return c.Drained }) { // Only now is that known of all the spans.
		var err error
		theirs, err = r.SourceCommits(ctx, share)
		readErr = cmp.Or(readErr, err)
	}
	diff := DiffCommits(theirs, spans)
	r.groups += len(GroupsOf(theirs))
	r.passedOver = r.passedOver || diff.PassedOver
	r.groupsWaiting = r.groupsWaiting || diff.Waiting
	var age time.Duration
	if r.periodic { // It must not undo a promotion's last sync, which may have run meanwhile on any broker.
		age = time.Since(began)
	}
	usedHere, err := r.applyCommits(ctx, slices.Concat(diff.Commits, deleted), share, age)
	err = errors.Join(readErr, spansErr, err)
	if share {
		groups := slices.DeleteFunc(GroupsOf(diff.Commits), func(group string) bool { return usedHere[group] })
		err = errors.Join(err, r.syncGroupSettings(ctx, groups))
	}
	return err
}

// applyCommits commits offsets under the mirror's name. Age is how long ago they were read from the source. It returns the groups that
// clients use here.
func (r *Round) applyCommits(ctx context.Context, commits []remote.Commit, share bool, age time.Duration) (map[string]bool, error) {
	topics := map[string]*intent.Topic{}
	for _, t := range r.Topics {
		topics[t.Name] = t
	}
	offsets := make([]broker.OwnedOffset, len(commits))
	for i, c := range commits {
		t := topics[c.Topic]
		offsets[i] = broker.OwnedOffset{
			Group:     c.Group,
			Share:     share,
			Partition: metadata.PartitionID{Topic: t.Name, LocalID: t.LocalID, Index: c.Partition},
			Offset:    c.Offset,
			Metadata:  c.Metadata,
			Since:     time.UnixMilli(t.Entry.SinceMillis),
			Age:       age,
			Final:     r.final,
		}
	}
	results := r.syncer.host.CommitOffsets(ctx, intent.Owner(r.Mirror.Name), offsets)
	usedHere := map[string]bool{}
	var failures []string
	lastFailed := ""
	for i, result := range results {
		o := offsets[i]
		err := result.Err
		switch result.Outcome {
		case broker.OffsetMoved:
			usedHere[o.Group] = true
			r.noteMoved(o)
		case broker.OffsetGroupActive:
			usedHere[o.Group] = true
			if r.final {
				const format = "its members here read %s, and have not committed; stop them, so that it can take the source's offset"
				err = fmt.Errorf(format, o.Partition.Topic)
			}
		}
		if err != nil && (len(failures) == 0 || lastFailed != o.Group) {
			lastFailed = o.Group
			failures = append(failures, fmt.Sprintf("group %q: %v", o.Group, err))
		}
	}
	if len(failures) > 0 {
		return usedHere, errors.New(text.Some(failures))
	}
	return usedHere, nil
}

// HiddenGroupsWarning says that the source may have more groups than the given number, which were found, or is empty if it has none.
func HiddenGroupsWarning(ctx context.Context, m *intent.Mirror, client *remote.Client, groups int) string {
	if len(m.Settings.Groups.Include) == 0 || !client.MayHideGroups(ctx) {
		return ""
	}
	const format = "the source's list of groups may be partial, since the mirror may not DESCRIBE its cluster; %d group(s) were " +
		"found to copy, and any on which the mirror lacks DESCRIBE were not"
	return fmt.Sprintf(format, groups)
}

// copiedSpans returns the spans of those partitions of topics in which an offset means what it does on the source. That leaves out
// one that is yet to be cut or has forked, and one that has failed over, whose span holds our own writes.
func (r *Round) copiedSpans(ctx context.Context, topics []*intent.Topic) (map[cluster.PartitionName]lifecycle.Span, error) {
	described := r.syncer.cluster.Describe(ctx, r.syncer.intents.View(), topics, cluster.DescribeOptions{})
	spans := r.syncer.cluster.Spans(ctx, topics)
	v, err := r.syncer.intents.Current(ctx) // After the spans, so that a topic that still follows did so when they were read.
	if err != nil {
		return nil, err
	}
	var silent []string
	for _, t := range topics {
		now := v.Topics[t.Name]
		stillFollows := now != nil && now.Follows() && now.Entry.AddEpoch == t.Entry.AddEpoch
		for i, p := range described.Partitions[t.Name] {
			name := cluster.PartitionName{Topic: t.Name, Index: int32(i)}
			_, answered := spans[name]
			if p.State != mirrormsg.Mirroring || !stillFollows {
				delete(spans, name)
			} else if !answered {
				silent = append(silent, fmt.Sprint(t.Name, "-", i))
			}
		}
	}
	if len(silent) > 0 {
		return spans, fmt.Errorf("no leader here gave the offsets of %s", text.Some(silent))
	}
	return spans, nil
}

// noteMoved is given offsets in order of group and topic.
func (r *Round) noteMoved(o broker.OwnedOffset) {
	if n := len(r.moved); n > 0 && r.moved[n-1].Group == o.Group && r.moved[n-1].Topic == o.Partition.Topic {
		r.moved[n-1].Partitions = append(r.moved[n-1].Partitions, o.Partition.Index)
	} else if n < maxMoved {
		r.moved = append(r.moved, mirrormsg.MovedOffset{Group: o.Group, Topic: o.Partition.Topic, Partitions: []int32{o.Partition.Index}})
	}
}
