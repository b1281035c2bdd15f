package ops

// This file is the part of VerifyMirror that compares all but records. It goes by what sync would change.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/syncer"
)

// maxDifferences bounds the differences of each kind, other than records, that are reported.
const maxDifferences = 100

// compareMetadata asks of a topic that has failed over only that the source has not left it behind.
func (x *verification) compareMetadata(ctx context.Context, topics []*intent.Topic, patterns []string) error {
	round, err := x.server.syncer.NewComparison(ctx, x.mirror, x.client, topics)
	if err != nil {
		return err
	}
	round.Patterns = patterns
	for _, compare := range []func() error{
		func() error { return x.compareTopics(ctx, round, topics) },
		func() error { return x.compareSettings(ctx, round) },
		func() error { return x.compareACLs(ctx, round) },
		func() error { return x.compareQuotas(ctx, round) },
		func() error { return x.compareCommits(ctx, round, false) },
		func() error { return x.compareCommits(ctx, round, true) },
	} {
		before := len(x.resp.Differences)
		if err := compare(); err != nil {
			return err
		}
		if more := len(x.resp.Differences) - before - maxDifferences; more > 0 {
			x.resp.Differences = x.resp.Differences[:before+maxDifferences]
			x.differ(x.resp.Differences[before].Kind, "", -1, -1, "and %d more of this kind", more)
		}
	}
	return nil
}

func (x *verification) compareTopics(ctx context.Context, round *syncer.Round, topics []*intent.Topic) error {
	uncopied, err := round.Uncopied(ctx)
	unprotected := x.server.syncer.Behind(ctx, x.client, topics)
	maps.Copy(unprotected, uncopied)
	for _, name := range slices.Sorted(maps.Keys(unprotected)) {
		x.differ("topic", name, -1, -1, "%v", unprotected[name])
	}
	return err
}

func (x *verification) compareSettings(ctx context.Context, round *syncer.Round) error {
	host := x.server.host
	theirs, readErr := x.mirror.SourceSettings(ctx, x.client, intent.Names(round.Topics))
	for _, t := range round.Topics {
		if err := cmp.Or(readErr, theirs[t.Name].Err); err != nil {
			return fmt.Errorf("read the source's settings of %s: %w", t.Name, err)
		}
		if lacking := syncer.DiffPartitions(t, round.Listing); lacking > 0 {
			x.differ("topic", t.Name, -1, -1, "it has %d partitions on the source and %d here", len(t.Partitions)+lacking, len(t.Partitions))
		}
		alter, _ := syncer.DiffSettings(x.mirror, host.TopicSchema(), t, theirs[t.Name].Settings)
		if alter == nil {
			continue
		}
		ours := host.TopicSettings(t.Topic)
		for _, name := range slices.Sorted(maps.Keys(alter.Set)) {
			x.differ("setting", t.Name, -1, -1, "%s is %q on the source and %q here", name, alter.Set[name], ours.String(name))
		}
		for _, name := range slices.Sorted(slices.Values(alter.Delete)) {
			x.differ("setting", t.Name, -1, -1, "%s is not set on the source, and is %q here", name, ours.String(name))
		}
	}
	return nil
}

func (x *verification) compareACLs(ctx context.Context, round *syncer.Round) error {
	diff, err := round.CompareACLs(ctx)
	if errors.Is(err, syncer.ErrExposed) {
		x.differ("acl", "", -1, -1, "%v", err)
		return nil
	}
	for _, acl := range diff.Unenforceable {
		x.differ("acl", "", -1, -1, "%s can never match here", acl)
	}
	x.note(diff.LeftOut, "%s is not copied: it would rule this cluster, and no rule of mirror.acl.include names CLUSTER")
	x.note(diff.Held, "%s differs, and is left as it is for the sake of a topic that does not follow the source")
	for _, acl := range diff.Missing {
		x.differ("acl", "", -1, -1, "%s is missing here", acl)
	}
	for _, acl := range diff.Stale {
		if x.mirror.Settings.ACLs.LeavesOut(acl) {
			x.differ("acl", "", -1, -1, "%s was copied, and no rule of mirror.acl.include names CLUSTER", acl)
		} else {
			x.differ("acl", "", -1, -1, "%s was removed on the source", acl)
		}
	}
	return err
}

func (x *verification) compareQuotas(ctx context.Context, round *syncer.Round) error {
	diff, err := round.CompareQuotas(ctx)
	for _, q := range slices.SortedFunc(maps.Keys(diff.Due), func(a, b metadata.Quota) int { return cmp.Compare(a.String(), b.String()) }) {
		x.differ("quota", "", -1, -1, "%s is not as on the source", q)
	}
	x.addNotes(diff.Notes)
	return err
}

// note lists ACLs that differ on purpose.
func (x *verification) note(acls []metadata.ACL, format string) {
	notes := make([]string, len(acls))
	for i, acl := range acls {
		notes[i] = fmt.Sprintf(format, acl)
	}
	slices.Sort(notes)
	x.addNotes(notes)
}

func (x *verification) addNotes(notes []string) {
	if more := len(notes) - maxDifferences; more > 0 {
		notes = append(notes[:maxDifferences], fmt.Sprintf("and %d more of this kind", more))
	}
	x.resp.Notes = append(x.resp.Notes, notes...)
}

// A commitKey is a group's place in one partition.
type commitKey struct {
	group     string
	partition cluster.PartitionName
}

func keyOf(c remote.Commit) commitKey {
	return commitKey{group: c.Group, partition: cluster.PartitionName{Topic: c.Topic, Index: c.Partition}}
}

// compareCommits takes a group that is behind here for lag. One that is ahead would skip records after a failover.
func (x *verification) compareCommits(ctx context.Context, round *syncer.Round, share bool) error {
	theirs, err := round.SourceCommits(ctx, share)
	if err != nil {
		return err
	}
	deleted, err := round.DeletedCommits(ctx, theirs, share)
	for _, c := range deleted {
		x.differ("group", c.Topic, c.Partition, -1, "the offset of group %q was deleted on the source", c.Group)
	}
	if err != nil || len(theirs) == 0 {
		return err
	}
	groups := syncer.GroupsOf(theirs)
	x.groups += len(groups)
	if share {
		differing, err := round.CompareGroupSettings(ctx, groups)
		if err != nil {
			return err
		}
		for _, group := range differing {
			x.differ("group", "", -1, -1, "group %q has other settings on the source", group.Name)
		}
	}
	local, err := x.server.cluster.Commits(ctx, share, groups)
	if err != nil {
		return fmt.Errorf("read the groups' offsets here: %w", err)
	}
	ours := map[commitKey]int64{}
	for _, c := range local {
		ours[keyOf(c)] = c.Offset
	}
	spans := x.server.cluster.Spans(ctx, round.Topics)
	// The source once more, so that a group that has just advanced there, and been synced, is not taken to be ahead.
	later, err := round.SourceCommits(ctx, share)
	highest := map[commitKey]int64{}
	for _, c := range slices.Concat(theirs, later) {
		key := keyOf(c)
		if c.Drained {
			c.Offset = spans[key.partition].End
		}
		highest[key] = max(highest[key], c.Offset, spans[key.partition].Start)
	}
	if err != nil {
		return err
	}
	conflicts, err := round.Conflicts(ctx, later, share)
	reported := map[commitKey]bool{}
	for _, c := range conflicts {
		x.differ("group", c.Commit.Topic, c.Commit.Partition, c.Commit.Offset, "%s", c.Why)
		reported[keyOf(c.Commit)] = true
	}
	for _, c := range slices.DeleteFunc(theirs, func(c remote.Commit) bool { return reported[keyOf(c)] }) {
		offset, committed := ours[keyOf(c)]
		if !committed {
			x.differ("group", c.Topic, c.Partition, c.Offset, "group %q has no offset here", c.Group)
		} else if offset > highest[keyOf(c)] {
			x.differ("group", c.Topic, c.Partition, c.Offset, "group %q is at %d here, ahead of the source", c.Group, offset)
		}
	}
	return err
}
