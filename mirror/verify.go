package mirror

// The broker that takes a VerifyMirror reads both clusters itself, and keeps nothing between requests.

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/prefix"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A slice ends after sliceBytes, unless the request asks for less, or soon after sliceTime.
const (
	sliceBytes = 64 << 20
	sliceTime  = 2 * time.Second
	// stepBytes is how much is compared between looks at the clock.
	stepBytes = 4 << 20
	// lookahead is how many partitions' bounds are asked of the source at once.
	lookahead = 256
	// maxDifferences bounds the differences of each kind, other than records, that are reported.
	maxDifferences = 100
)

// A verifyCursor is the JSON that a client hands back to go on.
type verifyCursor struct {
	Topic     string `json:"topic"`
	Partition int32  `json:"partition"`
	// Offset and End are what is left of the partition, and are zero before it is begun. End is fixed then,
	// so that a busy partition is finished.
	Offset int64 `json:"offset"`
	End    int64 `json:"end"`
	Done   int64 `json:"done"`
	Total  int64 `json:"total"`
}

type verification struct {
	*round
	resp  *mirrormsg.VerifyMirrorResponse
	at    verifyCursor
	bytes int // Left in this slice.
	until time.Time
}

// verifyMirror serves VerifyMirror. The first slice also compares settings, group offsets and ACLs.
func (e *Extension) verifyMirror(ctx context.Context, req *mirrormsg.VerifyMirrorRequest, resp *mirrormsg.VerifyMirrorResponse) error {
	ctx, cancel := within(ctx, 0)
	defer cancel()
	_, names, err := e.selectTopics(ctx, req.Selection, false)
	if err != nil {
		return err
	}
	v, _ := e.view()
	m, err := v.mirror(req.Mirror)
	if err != nil {
		return err
	}
	client, err := e.sourceOf(m)
	if err != nil {
		return err
	}
	defer client.Close()
	topics := slices.DeleteFunc(v.topicsOf(m.name), func(t *topic) bool { _, named := slices.BinarySearch(names, t.Name); return !named })
	x := verification{round: &round{Extension: e, m: m, client: client, skipped: map[string]bool{}}, resp: resp, bytes: sliceBytes}
	if req.MaxBytes > 0 {
		x.bytes = min(x.bytes, int(req.MaxBytes))
	}
	if len(req.Cursor) == 0 {
		err = x.begin(ctx, topics)
	} else if json.Unmarshal(req.Cursor, &x.at) != nil || x.at.Partition < 0 {
		err = protocol.Errorf(kerr.InvalidRequest, "the cursor is not one that VerifyMirror returned")
	}
	x.until = time.Now().Add(sliceTime)
	for _, t := range topics {
		if err != nil || t.Name < x.at.Topic {
			continue
		} else if t.Name > x.at.Topic {
			x.at = verifyCursor{Topic: t.Name, Done: x.at.Done, Total: x.at.Total}
		}
		if err = x.compareTopic(ctx, t); int(x.at.Partition) < len(t.Partitions) {
			resp.Cursor = encode(x.at)
			break
		}
	}
	resp.OffsetsDone, resp.OffsetsTotal = x.at.Done, max(x.at.Done, x.at.Total)
	return err
}

func (x *verification) differ(kind, topic string, partition int32, offset int64, format string, args ...any) {
	x.resp.Differences = append(x.resp.Differences,
		mirrormsg.Difference{Kind: kind, Topic: topic, Partition: partition, Offset: offset, Message: fmt.Sprintf(format, args...)})
}

func (x *verification) spent() bool { return x.bytes <= 0 || time.Now().After(x.until) }

// compareTopic goes on from the cursor until the topic is done or the slice is spent.
func (x *verification) compareTopic(ctx context.Context, t *topic) error {
	if x.spent() {
		return nil
	}
	theirs, err := x.client.Topic(ctx, t.Name)
	if err != nil || theirs.Err != nil && !theirs.Missing() {
		return fmt.Errorf("look up %s on the source: %w", t.Name, cmp.Or(err, theirs.Err))
	} else if !theirs.Is(t.SourceTopicID) {
		x.differ("topic", t.Name, -1, -1, "the source has deleted or recreated the topic")
		x.at.Partition = int32(len(t.Partitions))
		return nil
	}
	settings, err := x.client.Settings(ctx, []string{t.Name})
	if err = cmp.Or(err, settings[t.Name].Err); err != nil {
		return fmt.Errorf("read the source's settings of %s: %w", t.Name, err)
	}
	there := x.host.TopicSchema().Values(map[string]string{"cleanup.policy": settings[t.Name].Settings["cleanup.policy"].Value})
	compacted := slices.Contains(slices.Concat(x.host.TopicSettings(t.Topic).List("cleanup.policy"), there.List("cleanup.policy")), "compact")
	shared := int32(min(len(t.Partitions), len(theirs.Partitions)))
	for trimmed := 0; x.at.Partition < shared && !x.spent(); {
		err := x.comparePartitions(ctx, t, theirs, min(shared, x.at.Partition+lookahead), compacted)
		// Retention may have moved a log's start since we asked for it.
		if trimmed++; err != nil && (!errors.Is(err, kerr.OffsetOutOfRange) || trimmed > 3) {
			return fmt.Errorf("compare %s-%d: %w", t.Name, x.at.Partition, err)
		} else if err == nil {
			trimmed = 0
		}
	}
	if x.at.Partition >= shared {
		x.at.Partition = int32(len(t.Partitions))
	}
	return nil
}

// comparePartitions goes on from the cursor's partition up to end.
func (x *verification) comparePartitions(ctx context.Context, t *topic, theirs source.Topic, end int32, compacted bool) error {
	type counterpart struct {
		index int32
		log   prefix.Log
		err   error
	}
	var window []*counterpart
	for index := x.at.Partition; index < end; index++ {
		window = append(window, &counterpart{index: index})
	}
	spans := x.localSpans(ctx, []*topic{t})
	eachAtOnce(window, func(c *counterpart) {
		var leader source.Partition
		var offsets source.Offsets
		if leader, c.err = theirs.Partition(c.index); c.err == nil {
			offsets, c.err = x.client.Offsets(ctx, leader)
			c.log = x.client.Log(leader, offsets)
		}
	})
	for _, c := range window {
		s, led := spans[partitionName{t.Name, c.index}]
		if !led || c.err != nil {
			return cmp.Or(c.err, protocol.Errorf(kerr.LeaderNotAvailable, "it has no leader here that answers"))
		}
		local := prefix.Log{Start: s.start, End: s.end, Read: func(ctx context.Context, offset int64, maxBytes int) ([]byte, error) {
			return x.readLocal(ctx, t, c.index, offset, maxBytes)
		}}
		pacer := x.pacerOf(x.m.name, listedPartitions(x.host.TopicSettings(t.Topic), t.Partitions[c.index].Leader)(c.index))
		rate, _ := pacer.rate()
		done, err := x.compareLogs(ctx, local, pacer.over(c.log), compacted, int(min(stepBytes, rate)))
		if pacer.close(); !done {
			return err
		}
		x.at.Partition, x.at.Offset, x.at.End = c.index+1, 0, 0
		if x.spent() {
			break
		}
	}
	return nil
}

func (x *verification) compareLogs(ctx context.Context, local, remote prefix.Log, compacted bool, maxStepBytes int) (done bool, err error) {
	at := &x.at
	at.End, at.Offset = min(cmp.Or(at.End, local.End), local.End, remote.End), max(at.Offset, local.Start, remote.Start)
	compared := mirrormsg.ComparedRange{Topic: at.Topic, Partition: at.Partition, StartOffset: at.Offset}
	for done = at.Offset >= at.End; !done && err == nil; {
		var step prefix.Audited
		if step, err = prefix.Audit(ctx, local, remote, at.Offset, at.End, min(x.bytes, maxStepBytes), compacted); err == nil {
			at.Done, at.Offset, x.bytes = at.Done+step.Next-at.Offset, step.Next, x.bytes-step.Bytes
		}
		if done = at.Offset >= at.End || step.Problem != ""; step.Problem != "" {
			x.differ("records", at.Topic, at.Partition, step.Next, "%s", step.Problem)
		} else if x.spent() {
			break
		}
	}
	compared.EndOffset = at.Offset
	x.resp.Ranges = append(x.resp.Ranges, compared)
	return done, err
}

// begin sizes the work, and compares all but records. A topic that has failed over is no longer meant to have the source's.
func (x *verification) begin(ctx context.Context, topics []*topic) (err error) {
	for _, s := range x.localSpans(ctx, topics) {
		x.at.Total += s.end - s.start
	}
	if x.listing, err = x.client.List(ctx, namesOf(topics)); err != nil {
		return err
	}
	x.topics = slices.DeleteFunc(slices.Clone(topics), func(t *topic) bool { return t.Goal == stop || !x.listing.Topics[t.Name].Is(t.SourceTopicID) })
	for _, compare := range []func(context.Context) error{
		x.compareSettings, x.compareACLLists,
		func(ctx context.Context) error { return x.compareCommits(ctx, false) },
		func(ctx context.Context) error { return x.compareCommits(ctx, true) },
	} {
		before := len(x.resp.Differences)
		if err := compare(ctx); err != nil {
			return err
		}
		if more := len(x.resp.Differences) - before - maxDifferences; more > 0 {
			x.resp.Differences = x.resp.Differences[:before+maxDifferences]
			x.differ(x.resp.Differences[before].Kind, "", -1, -1, "and %d more of this kind", more)
		}
	}
	return nil
}

func (x *verification) compareSettings(ctx context.Context) error {
	theirs, err := x.client.Settings(ctx, namesOf(x.topics))
	for _, t := range x.topics {
		if err = cmp.Or(err, theirs[t.Name].Err); err != nil {
			return fmt.Errorf("read the source's settings of %s: %w", t.Name, err)
		}
		if n := len(x.listing.Topics[t.Name].Partitions); n > len(t.Partitions) {
			x.differ("topic", t.Name, -1, -1, "it has %d partitions on the source and %d here", n, len(t.Partitions))
		}
		edit, ours := x.settingsEdit(x.m, t.Configs, theirs[t.Name].Settings, x.skipped), x.host.TopicSettings(t.Topic)
		for _, name := range slices.Sorted(maps.Keys(edit.Set)) {
			x.differ("setting", t.Name, -1, -1, "%s is %q on the source and %q here", name, edit.Set[name], ours.String(name))
		}
		for _, name := range slices.Sorted(slices.Values(edit.Delete)) {
			x.differ("setting", t.Name, -1, -1, "%s is not set on the source, and is %q here", name, ours.String(name))
		}
	}
	return nil
}

func (x *verification) compareACLLists(ctx context.Context) error {
	missing, stale, err := x.compareACLs(ctx)
	for _, found := range []struct {
		acls    []metadata.ACL
		problem string
	}{{missing, "is missing here"}, {stale, "was removed on the source"}} {
		for _, acl := range found.acls {
			x.differ("acl", "", -1, -1, "%s %s", acl, found.problem)
		}
	}
	return err
}

// compareCommits takes a group that is behind here for lag. One that is ahead would skip records after a failover.
func (x *verification) compareCommits(ctx context.Context, share bool) error {
	theirs, _, err := x.sourceCommits(ctx, share)
	if err != nil || len(theirs) == 0 {
		return err
	}
	var groups []string
	for _, c := range theirs {
		groups = append(groups, c.Group)
	}
	local, err := x.localCommits(ctx, share, slices.Compact(groups))
	if err != nil {
		return fmt.Errorf("read the groups' offsets here: %w", err)
	}
	place := func(c source.Commit) source.Commit {
		return source.Commit{Group: c.Group, Topic: c.Topic, Partition: c.Partition}
	}
	ours, spans := map[source.Commit]int64{}, x.localSpans(ctx, x.topics)
	for _, c := range local {
		ours[place(c)] = c.Offset
	}
	// The source once more, so that a group that has just advanced there, and been synced, is not taken to be ahead.
	later, _, err := x.sourceCommits(ctx, share)
	highest := map[source.Commit]int64{}
	for _, c := range slices.Concat(theirs, later) {
		highest[place(c)] = max(highest[place(c)], c.Offset, spans[partitionName{c.Topic, c.Partition}].start)
	}
	for _, c := range theirs {
		if have, ok := ours[place(c)]; !ok {
			x.differ("group", c.Topic, c.Partition, c.Offset, "group %q has no offset here", c.Group)
		} else if have > highest[place(c)] {
			x.differ("group", c.Topic, c.Partition, c.Offset, "group %q is at %d here, ahead of the source", c.Group, have)
		}
	}
	return err
}
