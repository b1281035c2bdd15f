package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// maxMoved bounds the moved offsets that a description lists, counted by group and topic.
const maxMoved = 1000

func (r *round) syncGroups(ctx context.Context) error      { return r.syncCommits(ctx, false) }
func (r *round) syncShareGroups(ctx context.Context) error { return r.syncCommits(ctx, true) }

// sourceCommits returns the source's offsets in the round's topics, for the groups that the mirror's filters
// pick, with the topics that have any. With an error it still returns those that it could read.
func (r *round) sourceCommits(ctx context.Context, share bool) ([]source.Commit, map[string]*topic, error) {
	include, exclude := patternsOf(r.m.settings, "mirror.groups.include"), patternsOf(r.m.settings, "mirror.groups.exclude")
	if len(r.topics) == 0 || len(include) == 0 {
		return nil, nil, nil
	}
	all, used := map[string]*topic{}, map[string]*topic{}
	for _, t := range r.topics {
		all[t.Name] = t
	}
	commits, err := r.client.Commits(ctx, share, func(group string) bool { return include.Match(group) && !exclude.Match(group) })
	commits = slices.DeleteFunc(commits, func(c source.Commit) bool {
		t := all[c.Topic]
		if t == nil || c.Partition < 0 || int(c.Partition) >= len(t.Partitions) {
			return true
		}
		used[t.Name] = t
		return false
	})
	slices.SortFunc(commits, func(a, b source.Commit) int {
		return cmp.Or(cmp.Compare(a.Group, b.Group), cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition))
	})
	return commits, used, err
}

func (r *round) syncCommits(ctx context.Context, share bool) error {
	began := time.Now()
	commits, used, readErr := r.sourceCommits(ctx, share)
	if len(commits) == 0 {
		return readErr
	}
	spans, err := r.copiedSpans(ctx, slices.DeleteFunc(slices.Clone(r.topics), func(t *topic) bool { return used[t.Name] == nil }))
	var age time.Duration
	if r.periodic { // It must not undo a promotion's last sync, which may have run meanwhile on any broker.
		age = time.Since(began)
	}
	var offsets []broker.OwnedOffset
	for _, c := range commits {
		s, copied := spans[partitionName{c.Topic, c.Partition}]
		r.passedOver = r.passedOver || !copied
		if r.behind = r.behind || !copied || c.Offset > s.end; copied {
			t := used[c.Topic]
			offsets = append(offsets, broker.OwnedOffset{
				Group: c.Group, Share: share, Partition: metadata.PartitionID{Topic: t.Name, LocalID: t.LocalID, Index: c.Partition},
				Offset: min(max(c.Offset, s.start), s.end), Metadata: c.Metadata, Since: time.UnixMilli(t.SinceMillis), Age: age,
			})
		}
	}
	results := r.host.CommitOffsets(ctx, r.m.owner(), offsets)
	var failures []string
	for i, result := range results {
		if o := offsets[i]; result.Outcome == broker.OffsetMoved {
			r.noteMoved(o)
		} else if result.Err != nil && (i == 0 || results[i-1].Err == nil || offsets[i-1].Group != o.Group) {
			failures = append(failures, fmt.Sprintf("group %q: %v", o.Group, result.Err))
		}
	}
	if len(failures) > 0 {
		err = errors.Join(err, errors.New(some(failures)))
	}
	return errors.Join(readErr, err)
}

// copiedSpans returns the spans of those partitions of topics in which an offset means what it does on the source.
// That leaves out one that is yet to be cut or has forked, and one that has failed over: its span holds our own writes.
func (r *round) copiedSpans(ctx context.Context, topics []*topic) (map[partitionName]span, error) {
	v, _ := r.view()
	states := r.describeTopics(ctx, v, topics, false).partitions
	spans := r.localSpans(ctx, topics)
	v, err := r.currentView(ctx) // After the spans, so that a topic that still follows did so when they were read.
	if err != nil {
		return nil, err
	}
	var silent []string
	for _, t := range topics {
		now := v.topics[t.Name]
		for i, p := range states[t.Name] {
			name := partitionName{t.Name, int32(i)}
			_, answered := spans[name]
			if p.State != mirroring || now == nil || now.Goal != follow || now.Run != t.Run {
				delete(spans, name)
			} else if !answered {
				silent = append(silent, fmt.Sprint(t.Name, "-", i))
			}
		}
	}
	if len(silent) > 0 {
		err = fmt.Errorf("no leader here gave the offsets of %s", some(silent))
	}
	return spans, err
}

// noteMoved is given offsets in order of group and topic.
func (r *round) noteMoved(o broker.OwnedOffset) {
	if n := len(r.moved); n > 0 && r.moved[n-1].Group == o.Group && r.moved[n-1].Topic == o.Partition.Topic {
		r.moved[n-1].Partitions = append(r.moved[n-1].Partitions, o.Partition.Index)
	} else if n < maxMoved {
		r.moved = append(r.moved, mirrormsg.MovedOffset{Group: o.Group, Topic: o.Partition.Topic, Partitions: []int32{o.Partition.Index}})
	}
}
