package mirror

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// An addition is one topic on its way into a mirror.
type addition struct {
	source   source.Topic
	settings map[string]source.Setting
	local    *metadata.Topic // Nil if the topic is to be created.
	result   *mirrormsg.TopicResult
}

func (a *addition) open() bool { return a.result.ErrorCode == 0 && !a.result.Unchanged }

func (a *addition) refuse(code *kerr.Error, format string, args ...any) {
	a.result.Fail(protocol.Errorf(code, format, args...))
}

// An adder adds topics to one mirror, for a request or for discovery.
type adder struct {
	*Extension
	m      *mirror
	client *source.Client
	req    *mirrormsg.AddTopicsToMirrorRequest
	// discovering leaves alone every topic that exists here.
	discovering bool
}

// addTopics serves AddTopicsToMirror.
func (e *Extension) addTopics(ctx context.Context, req *mirrormsg.AddTopicsToMirrorRequest, resp *mirrormsg.AddTopicsToMirrorResponse) error {
	ctx, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	v, m, err := e.currentMirror(ctx, req.Mirror)
	if err != nil {
		return err
	}
	client, err := e.sourceOf(m)
	if err != nil {
		return err
	}
	defer client.Close()
	a := adder{Extension: e, m: m, client: client, req: req}
	if req.LeadersOnly {
		resp.Topics = a.previewHere(ctx, v)
		return nil
	}
	listing, names, err := a.find(ctx)
	if err == nil {
		resp.Outcome, err = a.add(ctx, v, listing, names)
	}
	return err
}

// find expands the request's patterns on the source. It looks a few times, since a topic that was created a
// moment ago has not yet reached every broker there.
func (a adder) find(ctx context.Context) (listing source.Listing, names []string, err error) {
	const maxLooks = 4
	excluded := patternsOf(a.m.settings, "mirror.topics.exclude")
	for look := 1; ; look++ {
		if listing, err = a.client.List(ctx, nil); err != nil {
			return listing, nil, protocol.Errorf(kerr.BrokerNotAvailable, "%w", err)
		}
		names, err = pick(a.req.Topics, slices.Collect(maps.Keys(listing.Topics)),
			func(name string) bool { return listing.Topics[name].Internal || excluded.Match(name) }, "that the source shows")
		if !errors.Is(err, kerr.UnknownTopicOrPartition) || look == maxLooks || !sleep.For(ctx, 200*time.Millisecond) {
			return listing, names, err
		}
	}
}

func (a adder) add(ctx context.Context, v *view, listing source.Listing, names []string) (out mirrormsg.Outcome, err error) {
	settings, err := a.client.Settings(ctx, names)
	if err != nil {
		return out, err
	}
	out.Topics = make([]mirrormsg.TopicResult, len(names))
	all := map[string]*addition{}
	for i, name := range names {
		t := listing.Topics[name]
		out.Topics[i] = mirrormsg.TopicResult{Topic: name, Partitions: int32(len(t.Partitions))}
		all[name] = &addition{source: t, settings: settings[name].Settings, local: v.Topics[name], result: &out.Topics[i]}
		a.check(v, all[name], settings[name].Err)
	}
	existing := func() []string {
		return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !all[name].open() || all[name].local == nil })
	}
	a.checkExisting(ctx, v, all, existing())
	skipped := map[string]bool{}
	failures := a.change(ctx, slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !all[name].open() }),
		func(v *view, name string) (*metadata.Change, error) { return a.decide(v, all[name], skipped) })
	for name, err := range failures {
		all[name].result.Fail(err)
	}
	out.Warnings = skippedWarning(skipped)
	if !a.req.ValidateOnly {
		a.awaitAnswers(ctx, out.Topics, existing()) // A topic with data is not added until its cut is made.
	}
	return out, nil
}

// check refuses what it can without asking other brokers.
func (a adder) check(v *view, t *addition, settingsErr error) {
	switch old := v.topics[t.source.Name]; {
	case old != nil && !old.stopped() && old.Mirror != a.m.name:
		t.refuse(kerr.PolicyViolation, "it belongs to mirror %q, and a topic has only one", old.Mirror)
	case old != nil && !old.stopped() && old.Goal == stop:
		t.refuse(kerr.PolicyViolation, "its failover is still under way; add it once it has stopped")
	case old != nil && !old.stopped():
		t.result.Unchanged = true
	case t.source.Internal || t.local != nil && t.local.Internal || slices.Contains(coordinatorTopics(), t.source.Name):
		t.refuse(kerr.InvalidTopicException, "it is internal to a cluster, and cannot be mirrored")
	case t.source.Err != nil || settingsErr != nil:
		t.result.Fail(cmp.Or(t.source.Err, settingsErr))
	case t.local != nil && len(t.local.Partitions) > len(t.source.Partitions):
		t.refuse(kerr.InvalidPartitions, "it has %d partitions here and only %d on the source; add partitions there, or delete it here",
			len(t.local.Partitions), len(t.source.Partitions))
	}
}

// coordinatorTopics are never mirrored, even from a source that does not call them internal.
func coordinatorTopics() []string {
	return []string{stateTopic, "__consumer_offsets", "__transaction_state", "__share_group_state"}
}

// checkExisting finds what adding would cut from topics that exist here, and refuses those that may not be cut.
func (a adder) checkExisting(ctx context.Context, v *view, all map[string]*addition, names []string) {
	eachAtOnce(names, func(name string) {
		theirs, err := a.client.LastMirrored(ctx, v.ClusterID, name)
		if all[name].result.Fail(err); theirs.Mirror != "" {
			all[name].refuse(kerr.PolicyViolation, "the source is still mirroring it from this cluster, in its mirror %q; --remove it there first", theirs.Mirror)
		}
	})
	names = slices.DeleteFunc(names, func(name string) bool { return !all[name].open() })
	a.preview(ctx, all, names)
	eachAtOnce(names, func(name string) { a.checkCuts(ctx, all[name]) })
}

func (a adder) checkCuts(ctx context.Context, t *addition) {
	t.result.Cuts = slices.DeleteFunc(t.result.Cuts, func(c mirrormsg.Cut) bool { return c.Records == 0 })
	var records int64
	var partitions []metadata.PartitionID
	for _, cut := range t.result.Cuts {
		records += cut.Records
		partitions = append(partitions, metadata.PartitionID{Topic: t.local.Name, LocalID: t.local.LocalID, Index: cut.Partition})
	}
	if !t.open() || records == 0 {
		return
	} else if !a.req.Truncate {
		t.refuse(kerr.PolicyViolation, "%d record(s) here would be cut, in %d partition(s); --truncate allows that, and saves them under truncated/",
			records, len(partitions))
		return
	}
	groups, err := a.host.ConsumingGroups(ctx, partitions)
	if t.result.Fail(err); len(groups) > 0 {
		t.refuse(kerr.PolicyViolation, "records would be cut from under the consumers of these groups, which must stop first: %s", some(groups))
	}
}

// eachAtOnce calls do for every item, with so many calls at a time that those to the source share requests.
func eachAtOnce[T any](items []T, do func(T)) {
	var group errgroup.Group
	group.SetLimit(maxWorkers)
	for _, item := range items {
		group.Go(func() error { do(item); return nil })
	}
	_ = group.Wait() // No call fails.
}

// preview gets each partition's cut from its leader, and tries again while leaders move.
func (a adder) preview(ctx context.Context, all map[string]*addition, names []string) {
	const maxAttempts = 8
	for attempt := 1; len(names) > 0; attempt++ {
		var topics []*topic
		for _, name := range names {
			all[name].result.Cuts, all[name].result.Status = nil, mirrormsg.Status{}
			topics = append(topics, &topic{Topic: cmp.Or(a.host.Image().Topics[name], all[name].local)})
		}
		var failures []error
		askAll(ctx, a.host, leadersOf(topics), func() kmsg.Request {
			return &mirrormsg.AddTopicsToMirrorRequest{
				Selection: mirrormsg.Selection{Mirror: a.m.name, Topics: names}, ValidateOnly: true, LeadersOnly: true, TimeoutMillis: a.req.TimeoutMillis,
			}
		}, func(_ int32, resp *mirrormsg.AddTopicsToMirrorResponse, err error) {
			if failures = append(failures, err); err != nil {
				return
			}
			for _, t := range resp.Topics {
				if r := all[t.Topic].result; t.ErrorCode != 0 {
					r.Status = t.Status
				} else {
					r.Cuts = append(r.Cuts, t.Cuts...)
				}
			}
		})
		names = slices.DeleteFunc(slices.Clone(names), func(name string) bool {
			t := all[name]
			slices.SortFunc(t.result.Cuts, func(a, b mirrormsg.Cut) int { return cmp.Compare(a.Partition, b.Partition) })
			if missing := len(t.local.Partitions) - len(t.result.Cuts); t.open() && missing != 0 {
				t.refuse(kerr.LeaderNotAvailable, "%w", errors.Join(append(failures, errors.New("not every partition here has a leader that answers"))...))
			}
			return t.open() || errors.Is(t.result.Err(), kerr.InconsistentTopicID)
		})
		if attempt == maxAttempts || len(names) > 0 && !sleep.For(ctx, backoff(attempt)) {
			return
		}
	}
}

// previewHere returns the cut of each partition of the request's topics that this broker leads.
func (a adder) previewHere(ctx context.Context, v *view) []mirrormsg.TopicResult {
	var results []mirrormsg.TopicResult
	var led []*mirrormsg.TopicResult
	for _, name := range a.req.Topics {
		for i, p := range cmp.Or(v.Topics[name], new(metadata.Topic)).Partitions {
			if p.Leader == a.host.ID() {
				results = append(results, mirrormsg.TopicResult{Topic: name, Cuts: []mirrormsg.Cut{{Partition: int32(i)}}})
			}
		}
	}
	for i := range results {
		led = append(led, &results[i])
	}
	eachAtOnce(led, func(r *mirrormsg.TopicResult) { r.Fail(a.previewCut(ctx, v, v.Topics[r.Topic], &r.Cuts[0])) })
	return results
}

func (a adder) previewCut(ctx context.Context, v *view, local *metadata.Topic, cut *mirrormsg.Cut) error {
	lead, err := a.host.Lead(local.Name, cut.Partition)
	if err != nil {
		return err
	} else if start, end := lead.Bounds(); start == end {
		return nil
	}
	theirs, err := a.client.Topic(ctx, local.Name)
	if err != nil {
		return err
	}
	// A copy of a source without topic ids has an id of its own making, which says nothing.
	if old := v.topics[local.Name]; theirs.Err == nil && !theirs.Is(local.ID) && (old == nil || metadata.HasID(old.SourceTopicID)) {
		return protocol.Errorf(kerr.InconsistentTopicID, "it has data here under the topic id %s, and is another topic than the source's, %s; "+
			"delete it here to mirror the source's", local.ID, theirs.ID)
	}
	records, err := a.store.read(ctx, mirrormsg.StateKey{SourceClusterID: a.m.SourceClusterID, TopicID: local.ID}, cut.Partition)
	if err != nil {
		return err
	}
	s, err := takeSurvey(ctx, surveyed{client: a.client, lead: lead, ourID: v.ClusterID, topicID: local.ID, sourceID: theirs.ID, stored: append(records, record{})[0]})
	*cut = s.asCut(cut.Partition)
	return err
}

// decide returns the one change that creates or fences a topic, gives it the source's settings and records the intent.
func (a adder) decide(v *view, t *addition, skipped map[string]bool) (*metadata.Change, error) {
	name := t.source.Name
	if old := v.topics[name]; old != nil && !old.stopped() && old.Mirror == a.m.name && old.Goal != stop || a.discovering && v.Topics[name] != nil {
		return nil, nil
	}
	m, err := v.mirror(a.m.name)
	if err != nil {
		return nil, err
	} else if old := v.topics[name]; old != nil && !old.stopped() || m.SourceClusterID != a.m.SourceClusterID {
		return nil, protocol.Errorf(kerr.PolicyViolation, "another request has changed it meanwhile")
	}
	entry := topicEntry{
		Mirror: m.name, SourceClusterID: m.SourceClusterID, SourceTopicID: t.source.ID, Creation: 1 + rand.Uint64N(1<<63-1),
		Goal: follow, Run: v.nextRequest(), Request: v.nextRequest(), Truncate: a.req.Truncate, SinceMillis: time.Now().UnixMilli(),
	}
	if t.local != nil {
		entry.Creation = t.local.LocalID
	}
	c := v.rewrite(name, entry)
	c.ValidateOnly = a.req.ValidateOnly
	c.Require = append(c.Require, v.entry(mirrorSpace, m.name))
	c.Put = append(c.Put, metadata.Entry{Space: addSpace, Key: m.name, Value: encode(entry.Run)})
	if t.local == nil {
		c.CreateTopic = &metadata.CreateTopic{
			Name: name, ID: t.source.ID, LocalID: entry.Creation, Fence: m.fence(), Configs: a.settingsEdit(m, nil, t.settings, skipped).Set,
			Partitions: len(t.source.Partitions), ReplicationFactor: int(cmp.Or(a.req.ReplicationFactor, -1)),
		}
	} else {
		c.AlterTopic = &metadata.AlterTopic{
			Name: name, ID: t.source.ID, LocalID: entry.Creation, Fence: m.fence(), Owner: m.owner(),
			Edit: a.settingsEdit(m, t.local.Configs, t.settings, skipped), Partitions: len(t.source.Partitions),
		}
	}
	return c, nil
}

func skippedWarning(skipped map[string]bool) []string {
	if len(skipped) == 0 {
		return nil
	}
	return []string{"these topic settings of the source are unknown here, or their values are, and are not copied: " +
		strings.Join(slices.Sorted(maps.Keys(skipped)), ", ")}
}
