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
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// maxMoved bounds the moved offsets that a description lists, counted by group and topic.
const maxMoved = 1000

func (r *Round) syncGroups(ctx context.Context) error { return r.syncCommits(ctx, kind{}) }
func (r *Round) syncShareGroups(ctx context.Context) error {
	return r.syncCommits(ctx, kind{share: true})
}

// syncCommits applies the source's offsets without waiting for the floor.
func (r *Round) syncCommits(ctx context.Context, k kind) error {
	read := r.readCommits(ctx, k)
	done := r.writeCommits(ctx, read, time.Now())
	r.groups += len(GroupsOf(read.theirs))
	r.passedOver = r.passedOver || read.passedOver || len(done.passedOver) > 0
	return errors.Join(read.err, done.err)
}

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

func partitionOf(c remote.Commit) consistency.Partition {
	return consistency.Partition{Topic: c.Topic, Index: c.Partition}
}

// A reading is the offsets of one kind of group. With an error it still has those that could be read.
type reading struct {
	kind kind
	// Theirs are in order, and none is Drained. Deleted are as DeletedCommits gives them.
	theirs, deleted []remote.Commit
	passedOver      bool // Some that were Drained are left out, since their partition's end is not known.
	err             error
}

// only returns r without the offsets in other topics than those that are wanted.
func (r reading) only(wanted func(topic string) bool) reading {
	unwanted := func(c remote.Commit) bool { return !wanted(c.Topic) }
	r.theirs = slices.DeleteFunc(slices.Clone(r.theirs), unwanted)
	r.deleted = slices.DeleteFunc(slices.Clone(r.deleted), unwanted)
	return r
}

func (r *Round) readCommits(ctx context.Context, k kind) reading {
	read := reading{kind: k}
	read.theirs, read.err = r.SourceCommits(ctx, k.share)
	if read.err == nil {
		read.deleted, read.err = r.DeletedCommits(ctx, read.theirs, k.share)
	}
	if !slices.ContainsFunc(read.theirs, func(c remote.Commit) bool { return c.Drained }) {
		return read
	}
	// A group that is found drained after the spans were read has acknowledged all that they hold.
	spans, spansErr := r.copiedSpans(ctx, r.topicsOf(read.theirs))
	theirs, err := r.SourceCommits(ctx, k.share)
	read.err = cmp.Or(read.err, err, spansErr)
	read.theirs = nil
	for _, c := range theirs {
		span, copied := spans[cluster.PartitionName(partitionOf(c))]
		if c.Drained && !copied {
			read.passedOver = true
			continue
		}
		if c.Drained {
			c.Offset = span.End
			c.Drained = false
		}
		read.theirs = append(read.theirs, c)
	}
	return read
}

// topicsOf returns those of the round's topics in which there are commits.
func (r *Round) topicsOf(commits []remote.Commit) []*intent.Topic {
	named := map[string]bool{}
	for _, c := range commits {
		named[c.Topic] = true
	}
	return slices.DeleteFunc(slices.Clone(r.Topics), func(t *intent.Topic) bool { return !named[t.Name] })
}

// written is what became of a reading.
type written struct {
	// passedOver has the partitions in which some offset could not be committed.
	passedOver map[consistency.Partition]bool
	// short has those in which some offset lies beyond what is known to have been copied.
	short      map[consistency.Partition]bool
	usedHere   map[string]bool // The groups that clients use here.
	belowStart []string        // See groupsBelowStart.
	moved      movedOffsets
	err        error
}

// writeCommits fits offsets that were true at a time to the spans that have been copied, and commits them. Which of them differ from
// what a group has here is left to the group's coordinator, which alone can tell without a race.
func (r *Round) writeCommits(ctx context.Context, read reading, asOf time.Time) written {
	done := written{passedOver: map[consistency.Partition]bool{}, short: map[consistency.Partition]bool{}, usedHere: map[string]bool{}}
	if len(read.theirs)+len(read.deleted) == 0 {
		return done
	}
	began := time.Now()
	spans, spansErr := r.copiedSpans(ctx, r.topicsOf(read.theirs))
	done.belowStart = r.groupsBelowStart(read.theirs, spans)
	var fitted []remote.Commit
	for _, c := range read.theirs {
		span, copied := spans[cluster.PartitionName(partitionOf(c))]
		if !copied || c.Offset > span.End {
			done.short[partitionOf(c)] = true
		}
		if !copied {
			done.passedOver[partitionOf(c)] = true
			continue
		}
		c.Offset = min(max(c.Offset, span.Start), span.End)
		fitted = append(fitted, c)
	}
	template := broker.OwnedOffset{Share: read.kind.share, Final: r.final}
	if !r.final { // It must not undo the last offsets of a promotion or a failover, which any broker may have written meanwhile.
		template.Age = time.Since(began)
		template.Delay = began.Sub(asOf)
	}
	done.err = errors.Join(spansErr, r.applyCommits(ctx, slices.Concat(fitted, read.deleted), template, &done))
	if read.kind.share {
		groups := slices.DeleteFunc(GroupsOf(fitted), func(group string) bool { return done.usedHere[group] })
		done.err = errors.Join(done.err, r.syncGroupSettings(ctx, groups))
	}
	return done
}

// applyCommits commits offsets under the mirror's name, and notes the outcomes in done.
func (r *Round) applyCommits(ctx context.Context, commits []remote.Commit, template broker.OwnedOffset, done *written) error {
	topics := map[string]*intent.Topic{}
	for _, t := range r.topicsOf(commits) {
		topics[t.Name] = t
	}
	offsets := make([]broker.OwnedOffset, len(commits))
	for i, c := range commits {
		t := topics[c.Topic]
		o := template
		o.Group = c.Group
		o.Partition = metadata.PartitionID{Topic: t.Name, LocalID: t.LocalID, Index: c.Partition}
		o.Offset = c.Offset
		o.Metadata = c.Metadata
		o.Since = time.UnixMilli(t.Entry.SinceMillis)
		offsets[i] = o
	}
	results := r.syncer.host.CommitOffsets(ctx, intent.Owner(r.Mirror.Name), offsets)
	var failures []string
	lastFailed := ""
	for i, result := range results {
		o := offsets[i]
		err := result.Err
		switch result.Outcome {
		case broker.OffsetMoved:
			done.usedHere[o.Group] = true
			done.moved.add(o)
		case broker.OffsetGroupActive:
			done.usedHere[o.Group] = true
			if r.final {
				const format = "its members here read %s, and have not committed; stop them, so that it can take the source's offset"
				err = fmt.Errorf(format, o.Partition.Topic)
			}
		}
		if err == nil {
			continue
		}
		done.passedOver[partitionOf(commits[i])] = true
		if len(failures) == 0 || lastFailed != o.Group {
			lastFailed = o.Group
			failures = append(failures, fmt.Sprintf("group %q: %v", o.Group, err))
		}
	}
	if len(failures) > 0 {
		return errors.New(text.Some(failures))
	}
	return nil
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

// movedOffsets are those that clients have committed here.
type movedOffsets []mirrormsg.MovedOffset

// add is given offsets in order of group and topic.
func (m *movedOffsets) add(o broker.OwnedOffset) {
	if n := len(*m); n > 0 && (*m)[n-1].Group == o.Group && (*m)[n-1].Topic == o.Partition.Topic {
		(*m)[n-1].Partitions = append((*m)[n-1].Partitions, o.Partition.Index)
	} else if n < maxMoved {
		*m = append(*m, mirrormsg.MovedOffset{Group: o.Group, Topic: o.Partition.Topic, Partitions: []int32{o.Partition.Index}})
	}
}
