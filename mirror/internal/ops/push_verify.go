package ops

// This file serves VerifyMirror for a mirror that pushes. The partitions' leaders compare, since they know what was aborted.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/mirror/internal/pattern"
	"github.com/kmirror/kmirror/mirror/internal/push"
	"github.com/kmirror/kmirror/mirror/internal/pushplan"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// maxAuditing bounds the partitions of one slice.
const maxAuditing = 16

// A pushCursor is the JSON that a client hands back to go on.
type pushCursor struct {
	// Topic and Partition name the first partition that has not been begun. Open are those that have, and are not done.
	Topic     string          `json:"topic"`
	Partition int32           `json:"partition"`
	Open      []push.Question `json:"open"`
	// Gone are, in order, the topics that the target no longer has, and that are passed over.
	Gone []string `json:"gone,omitempty"`
	// Done and Total count offsets over all topics, for a progress bar.
	Done  int64 `json:"done"`
	Total int64 `json:"total"`
}

// fill begins partitions of pushes until the slice has enough, and reports whether any are left.
func (c *pushCursor) fill(pushes []*intent.Push) (more bool) {
	for _, p := range pushes {
		if _, gone := slices.BinarySearch(c.Gone, p.Name); gone {
			continue
		}
		if p.Name > c.Topic {
			c.Topic = p.Name
			c.Partition = 0
		}
		for ; p.Name == c.Topic && int(c.Partition) < len(p.Partitions); c.Partition++ {
			if len(c.Open) >= maxAuditing {
				return true
			}
			c.Open = append(c.Open, push.Question{Topic: p.Name, Partition: c.Partition, TargetID: p.Entry.TargetTopicID})
		}
	}
	return false
}

func (s *Server) verifyPushes(ctx context.Context, req *mirrormsg.VerifyMirrorRequest, resp *mirrormsg.VerifyMirrorResponse) error {
	ctx, cancel := context.WithTimeout(ctx, defaultTimeout)
	defer cancel()
	selected, err := s.selectPushes(ctx, req.Selection, false)
	if err != nil {
		return err
	}
	pushes := pushesNamed(selected.view, selected.results.unfailed())
	x := &verification{server: s, mirror: selected.mirror, resp: resp}
	var cursor pushCursor
	if len(req.Cursor) == 0 {
		if cursor.Gone, err = x.comparePushTopics(ctx, selected.view, req.Topics, pushes); err != nil {
			return err
		}
		pushes = slices.DeleteFunc(pushes, func(p *intent.Push) bool { return slices.Contains(cursor.Gone, p.Name) })
		if cursor.Total, err = x.comparePushMetadata(ctx, pushes); err != nil {
			return err
		}
	} else if json.Unmarshal(req.Cursor, &cursor) != nil || cursor.Partition < 0 || len(cursor.Open) > maxAuditing {
		return protocol.Errorf(kerr.InvalidRequest, "the cursor is not one that VerifyMirror returned")
	}
	more := cursor.fill(pushes)
	bytes := sliceBytes
	if req.MaxBytes > 0 {
		bytes = min(bytes, int(req.MaxBytes))
	}
	if err := x.auditPushes(ctx, &cursor, bytes); err != nil {
		return err
	}
	if more || len(cursor.Open) > 0 {
		resp.Cursor = stored.Encode(cursor)
	}
	resp.OffsetsDone = cursor.Done
	resp.OffsetsTotal = max(cursor.Done, cursor.Total)
	return nil
}

// auditPushes compares about maxBytes of the cursor's open partitions.
func (x *verification) auditPushes(ctx context.Context, cursor *pushCursor, maxBytes int) error {
	questions := cursor.Open
	cursor.Open = nil
	var shortened []push.Finding
	for i := range questions {
		questions[i].MaxBytes = maxBytes / len(questions)
	}
	for i, f := range x.server.pushes.InspectPatiently(ctx, x.mirror.Name, push.Audit, questions) {
		if err := f.Status.Err(); err != nil {
			return fmt.Errorf("compare %s-%d: %w", f.Topic, f.Partition, err)
		}
		q := questions[i]
		if q.Offset == 0 && f.TargetStart > f.Start {
			shortened = append(shortened, f)
		}
		q.Offset = f.Audited.Next
		q.End = f.AuditEnd
		switch {
		case f.Audited.Differs != pushplan.None:
			q.Offset = f.Audited.Differs
			x.differ("records", f.Topic, f.Partition, f.Audited.Differs, "%s", f.Audited.Problem)
		case q.Offset < q.End:
			cursor.Open = append(cursor.Open, q)
		}
		cursor.Done += q.Offset - f.AuditedFrom
		x.resp.Ranges = append(x.resp.Ranges, mirrormsg.ComparedRange{
			Topic: f.Topic, Partition: f.Partition, StartOffset: f.AuditedFrom, EndOffset: q.Offset,
		})
	}
	if len(shortened) > 0 {
		x.resp.Notes = append(x.resp.Notes, shortenedWarning(shortened))
	}
	return nil
}

// comparePushTopics reports the topics and partitions that only one cluster has, and returns the pushed topics that the target lacks.
func (x *verification) comparePushTopics(
	ctx context.Context, v *intent.View, patterns []string, pushes []*intent.Push,
) (gone []string, _ error) {
	list, err := pattern.Parse(patterns...)
	if err != nil {
		return nil, err
	}
	left := leftBehind(v, x.mirror, list, intent.PushNames(pushes))
	for _, name := range slices.Sorted(maps.Keys(left)) {
		x.differ("topic", name, -1, -1, "%v", left[name])
	}
	client := x.server.pushes.OpenTarget(x.mirror)
	defer client.Close()
	failures := make([]error, len(pushes))
	push.EachTopic(pushes, func(p *intent.Push) {
		failures[slices.Index(pushes, p)] = x.server.pushes.CheckPartitions(ctx, client, p)
	})
	for i, p := range pushes {
		switch err := failures[i]; {
		case errors.Is(err, target.ErrGone):
			gone = append(gone, p.Name)
			x.differ("topic", p.Name, -1, -1, "%v", err)
		case errors.Is(err, kerr.InvalidPartitions):
			if !p.Stopped() { // Afterwards the target may grow as it likes.
				x.differ("topic", p.Name, -1, -1, "%v", err)
			}
		case err != nil:
			return nil, fmt.Errorf("look up %s: %w", p.Name, err)
		}
	}
	return gone, nil
}

// rollPatience is how long a setting that a push changes for a moment must stay so to be a difference.
const rollPatience = 15 * time.Second

// comparePushMetadata reports what differs besides records, and returns about how many offsets there are to compare.
func (x *verification) comparePushMetadata(ctx context.Context, pushes []*intent.Push) (offsets int64, _ error) {
	s := x.server
	client := s.pushes.OpenTarget(x.mirror)
	defer client.Close()
	running := slices.DeleteFunc(slices.Clone(pushes), (*intent.Push).Stopped)
	described := s.cluster.DescribePushes(ctx, running)
	for _, p := range running {
		for _, d := range described[p.Name] {
			if d.State == mirrormsg.Failed {
				x.differ("records", p.Name, d.Partition, -1, "%s", d.Causes[0].Message)
			}
			for _, lost := range d.LostRanges {
				const format = "offsets up to %d were deleted here before they were pushed"
				x.differ("records", p.Name, d.Partition, lost.StartOffset, format, lost.EndOffset-1)
			}
		}
		settings, err := s.pushes.TargetSettings(ctx, x.mirror, client, p)
		// A push sets segment.ms to 1 for a moment whenever it has the target close a segment.
		for began := time.Now(); err == nil && settings.Current["segment.ms"] == "1" && time.Since(began) < rollPatience; {
			sleep.For(ctx, 20*time.Millisecond)
			settings, err = s.pushes.TargetSettings(ctx, x.mirror, client, p)
		}
		if err != nil {
			return 0, fmt.Errorf("compare the settings of %s: %w", p.Name, err)
		}
		for _, name := range slices.Sorted(maps.Keys(settings.Pushing)) {
			if has, needs := settings.Current[name], settings.Pushing[name]; has != needs {
				x.differ("setting", p.Name, -1, -1, "%s is %q on the target, and should be %q", name, has, needs)
			}
		}
	}
	if len(running) > 0 {
		x.resp.Notes = append(x.resp.Notes, "group offsets and ACLs are not compared, since --promote writes them")
	}
	var topics []*intent.Topic
	for _, p := range pushes {
		topics = append(topics, &intent.Topic{Topic: p.Topic})
	}
	for _, span := range s.cluster.Spans(ctx, topics) {
		offsets += span.End - span.Start
	}
	return offsets, nil
}

// auditStep is one step of a pull's verification. Offsets that were once pushed to its source are there in other batches, and so are
// compared as a push's are.
func (x *verification) auditStep(ctx context.Context, local, source logmatch.Log, compacted bool, maxBytes int) (logmatch.Audited, error) {
	at := x.cursor
	v := x.server.intents.View()
	q := push.Question{Topic: at.Topic, Partition: at.Partition, Offset: at.Offset, MaxBytes: maxBytes}
	if t := v.Topics[at.Topic]; t != nil {
		q.TargetID = t.Entry.SourceTopicID
		q.End = min(at.End, v.HandedOver(at.Topic, at.Partition, t.Entry.SourceClusterID, q.TargetID))
	}
	if at.Offset >= q.End {
		return logmatch.Audit(ctx, local, source, at.Offset, at.End, maxBytes, compacted)
	}
	f := x.server.pushes.InspectPatiently(ctx, x.mirror.Name, push.Audit, []push.Question{q})[0]
	step := logmatch.Audited{Next: f.Audited.Next, Bytes: f.Audited.Bytes}
	if f.Audited.Differs != pushplan.None {
		step.Next = f.Audited.Differs
		step.Problem = "in what was pushed to the source, as its target: " + f.Audited.Problem
	} else if step.Next <= at.Offset {
		step.Problem = "the source has a transaction open in what was pushed to it"
	}
	return step, f.Status.Err()
}
