package ops

// This file promotes pushes: it moves topics to the target once that loses nothing, or leaves them all as they were.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/pattern"
	"github.com/kmirror/kmirror/mirror/internal/push"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// reopenTime bounds the undoing of a promotion that has failed. After it, any broker may reopen the topics.
const reopenTime = 10 * time.Second

// A handover is one promotion of pushes.
type handover struct {
	server  *Server
	req     *mirrormsg.RemoveTopicsFromMirrorRequest
	mirror  *intent.Mirror
	client  *target.Client
	results topicResults
	// patterns are those of req.
	patterns pattern.List
	// names are the selected topics that were still being pushed when the request came, or have been added since, in order.
	names []string
	// reopenMillis is in the entries that this promotion has closed, and tells them from those that a later one has taken over.
	reopenMillis int64
	// ends has the end of each partition, by topic, as of the last check.
	ends map[string][]int64
	// shortened are the partitions whose log starts later on the target than here.
	shortened []push.Finding
	warnings  []string
}

// promotePushes has the timeout once for the push to catch up while the topics take writes, and once more for the rest.
func (s *Server) promotePushes(
	ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, resp *mirrormsg.RemoveTopicsFromMirrorResponse,
) error {
	catchingUp, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	selected, err := s.selectPushes(catchingUp, req.Selection, false)
	if err != nil {
		return err
	}
	resp.Topics = selected.results
	h := &handover{server: s, req: req, mirror: selected.mirror, client: s.pushes.OpenTarget(selected.mirror), results: selected.results}
	defer h.client.Close()
	if h.patterns, err = pattern.Parse(req.Topics...); err != nil {
		return err
	}
	for _, p := range pushesNamed(selected.view, h.results.unfailed()) {
		r := h.results.of(p.Name)
		switch {
		case !p.Stopped():
			h.names = append(h.names, p.Name)
		case p.Entry.Promoted && (p.Entry.Closed || selected.view.IsPulledFrom(h.mirror, p.Name)):
			r.Unchanged = true
		default:
			r.Fail(protocol.Errorf(kerr.PolicyViolation, "it has been removed from the mirror, and takes writes here; --add pushes it again"))
		}
	}
	if len(h.names) == 0 {
		return nil
	}
	found := h.awaitReady(catchingUp, false)
	if len(found) == 0 && req.ValidateOnly {
		found = h.promotePulls(ctx)
		h.findLost(ctx)
	} else if len(found) == 0 {
		closing, cancel := within(ctx, req.TimeoutMillis)
		defer cancel()
		found = h.cutOver(closing)
	}
	if len(h.shortened) > 0 {
		h.warnings = append(h.warnings, shortenedWarning(h.shortened))
	}
	resp.Topics = h.results // It may have grown.
	resp.Warnings = h.warnings
	for _, name := range h.names {
		if len(found) > 0 {
			why := cmp.Or(text.Some(found[name]), text.Some(found[allTopics]), "it is ready, but other topics are not")
			h.results.of(name).Fail(protocol.Errorf(kerr.RequestTimedOut, "not promoted, and still being pushed: %s", why))
		}
	}
	return nil
}

func obstacleOf(err error) obstacles {
	if err == nil {
		return nil
	}
	return obstacles{allTopics: {err.Error()}}
}

func (h *handover) pushes() []*intent.Push { return pushesNamed(h.server.intents.View(), h.names) }

// cutOver closes the topics, and either finishes the promotion or opens them again.
func (h *handover) cutOver(ctx context.Context) (found obstacles) {
	deadline, _ := ctx.Deadline()
	h.reopenMillis = deadline.Add(reopenTime).UnixMilli()
	for _, step := range []func(context.Context) obstacles{
		h.closeTopics,
		h.promotePulls,
		func(ctx context.Context) obstacles { return h.awaitReady(ctx, true) },
		h.writeMetadata,
	} {
		if found = step(ctx); len(found) > 0 {
			h.reopen()
			return found
		}
	}
	h.finish()
	return nil
}

func (h *handover) closeTopics(ctx context.Context) obstacles {
	failures := h.server.intents.AmendPushes(ctx, h.mirror.Name, h.names, false, func(p *intent.Push, entry *intent.PushEntry) (bool, error) {
		if p.Entry.Goal != lifecycle.Follow {
			return false, errors.New("another request has paused or removed it")
		}
		if h.server.intents.View().YieldOf(p.Name) != nil {
			return false, errors.New("a swap is moving it to another cluster")
		}
		entry.Closed = true
		entry.ReopenMillis = h.reopenMillis
		return true, nil
	})
	return obstacleOf(text.Failures(h.names, failures))
}

func (h *handover) holds(p *intent.Push) bool {
	return p.Entry.Closed && !p.Stopped() && p.Entry.ReopenMillis == h.reopenMillis
}

// reopen leaves the target's settings to the next round of sync, for which the pushers wait.
func (h *handover) reopen() {
	ctx, cancel := context.WithTimeout(h.server.life, reopenTime)
	defer cancel()
	if err := h.server.intents.ReopenPushes(ctx, h.mirror.Name, h.names, h.holds); err != nil {
		h.warnings = append(h.warnings, fmt.Sprintf("writes here resume once the controller can be reached: %v", err))
	}
}

// pulled returns, by mirror, the topics that one still pulls from a third cluster.
func (h *handover) pulled() map[string][]string {
	v := h.server.intents.View()
	byMirror := map[string][]string{}
	for _, name := range h.names {
		if t := v.Topics[name]; t != nil && !t.Stopped() {
			byMirror[t.Entry.Mirror] = append(byMirror[t.Entry.Mirror], name)
		}
	}
	return byMirror
}

// promotePulls promotes the topics that are pulled.
func (h *handover) promotePulls(ctx context.Context) obstacles {
	byMirror := h.pulled()
	found := obstacles{}
	for _, mirror := range slices.Sorted(maps.Keys(byMirror)) {
		req := *h.req
		req.Selection = mirrormsg.Selection{Mirror: mirror, Topics: byMirror[mirror]}
		var resp mirrormsg.RemoveTopicsFromMirrorResponse
		if err := h.server.removeTopics(ctx, &req, &resp); err != nil {
			return obstacleOf(fmt.Errorf("promote mirror %q: %w", mirror, err))
		}
		h.warnings = append(h.warnings, resp.Warnings...)
		for _, r := range resp.Topics {
			if err := r.Err(); err != nil {
				found[r.Topic] = []string{fmt.Sprintf("in mirror %q, which pulls it: %v", mirror, err)}
			}
		}
		if len(found) > 0 {
			return found
		}
		if !req.ValidateOnly {
			const format = "mirror %q has been promoted first, and takes nothing more from its source for: %s"
			h.warnings = append(h.warnings, fmt.Sprintf(format, mirror, text.Some(byMirror[mirror])))
		}
	}
	return nil
}

// awaitReady returns nothing once no obstacle is left, or else what was last in the way. Closed says that the topics must be.
func (h *handover) awaitReady(ctx context.Context, closed bool) (last obstacles) {
	for began := time.Now(); ; {
		found, hopeless := h.findObstacles(ctx, closed)
		if deadline, _ := ctx.Deadline(); last != nil && !time.Now().Before(deadline) {
			return last // A check that the timeout cut short says less.
		}
		if hungUp(ctx) {
			return obstacles{allTopics: {"the client has gone"}}
		}
		last = found
		if len(found) == 0 || hopeless || !sleep.For(ctx, min(20*time.Millisecond+time.Since(began)/8, time.Second)) {
			return found
		}
	}
}

// findObstacles checks both clusters once. It also reports whether waiting cannot help.
func (h *handover) findObstacles(ctx context.Context, closed bool) (found obstacles, hopeless bool) {
	if err := h.checkScope(ctx, closed); err != nil {
		return obstacleOf(err), closed || h.req.ValidateOnly // Neither adds a topic.
	}
	v := h.server.intents.View()
	var questions []push.Question
	var partitions []metadata.PartitionID
	for _, name := range h.names {
		p := v.Pushes[name]
		if p == nil || p.Entry.Goal != lifecycle.Follow || closed && !h.holds(p) {
			return obstacles{name: {"it is paused, or another request has removed or promoted it"}}, true
		}
		for i := range int32(len(p.Partitions)) {
			questions = append(questions, push.Question{Topic: name, Partition: i, TargetID: p.Entry.TargetTopicID})
			partitions = append(partitions, metadata.PartitionID{Topic: name, LocalID: p.LocalID, Index: i})
		}
	}
	found = obstacles{}
	h.ends = map[string][]int64{}
	h.shortened = nil
	for _, f := range h.server.pushes.Inspect(ctx, h.mirror.Name, push.Drain, questions) {
		why := cmp.Or(f.Status.ErrorMessage, f.Obstacle)
		if why == "" && closed && !f.Closed {
			why = "it still takes writes"
		}
		if why != "" {
			found[f.Topic] = append(found[f.Topic], fmt.Sprintf("partition %d (%s)", f.Partition, why))
		}
		hopeless = hopeless || f.Hopeless
		h.ends[f.Topic] = append(h.ends[f.Topic], f.TargetEnd)
		if f.TargetStart > f.Start {
			h.shortened = append(h.shortened, f)
		}
	}
	if err := h.checkConsumers(ctx, partitions); err != nil {
		found[allTopics] = []string{err.Error()}
	}
	if len(found) > 0 {
		return found, hopeless
	}
	if err := h.checkPartitions(ctx); err != nil || closed { // Once the settings are restored, the target's retention may delete records.
		return obstacleOf(err), false
	}
	skipped, err := h.findSkipped(ctx)
	if err != nil {
		return obstacleOf(err), false
	}
	return skipped, len(skipped) > 0
}

// checkConsumers fails while a group could still move its offsets here.
func (h *handover) checkConsumers(ctx context.Context, partitions []metadata.PartitionID) error {
	groups, err := h.server.host.ConsumingGroups(ctx, partitions)
	groups = slices.DeleteFunc(groups, func(group string) bool { return !h.mirror.Settings.Groups.Match(group) })
	if len(groups) > 0 {
		const format = "these groups still consume here or have offsets in an open transaction, " +
			"and must stop or be listed in mirror.groups.exclude: %s"
		return fmt.Errorf(format, text.Some(groups))
	}
	return err
}

// writeMetadata gives the target all but records, between two checks that find the same ends.
func (h *handover) writeMetadata(ctx context.Context) obstacles {
	s := h.server
	ends := h.ends
	if err := target.Until(ctx, func() error { return s.syncer.PushCommits(ctx, h.mirror, h.client, ends) }); err != nil {
		return obstacleOf(err)
	}
	err := push.EachPush(h.pushes(), func(p *intent.Push) error {
		return target.Until(ctx, func() error { return s.pushes.RestoreSettings(ctx, h.mirror, h.client, p) })
	})
	if err != nil {
		return obstacleOf(err)
	}
	if found := h.awaitReady(ctx, true); len(found) > 0 {
		return found
	}
	if !maps.EqualFunc(ends, h.ends, slices.Equal) {
		return obstacles{allTopics: {"partitions or offsets have been added meanwhile"}}
	}
	warning, err := s.syncer.PushACLs(ctx, h.mirror, h.client) // Last, since they may take away the mirror's own grants.
	if warning != "" {
		h.warnings = append(h.warnings, warning)
	}
	return obstacleOf(err)
}

// findLost warns of the offsets that were deleted here before they were pushed, and returns their number by partition.
func (h *handover) findLost(ctx context.Context) map[cluster.PartitionName]int64 {
	lost := map[cluster.PartitionName]int64{}
	described := h.server.cluster.DescribePushes(ctx, h.pushes())
	for _, name := range h.names {
		before := len(lost)
		for _, d := range described[name] {
			for _, r := range d.LostRanges {
				lost[cluster.PartitionName{Topic: name, Index: d.Partition}] += r.EndOffset - r.StartOffset
			}
		}
		if len(lost) > before {
			h.warnings = append(h.warnings, fmt.Sprintf("the target lacks records of %s that were deleted here before they were pushed", name))
		}
	}
	return lost
}

// finish ends the pushes, and leaves the topics closed.
func (h *handover) finish() {
	ctx, cancel := context.WithTimeout(h.server.life, reopenTime)
	defer cancel()
	lost := h.findLost(ctx)
	h.server.requestOfPushes(ctx, h.mirror.Name, h.results, h.names, func(p *intent.Push, entry *intent.PushEntry) (bool, error) {
		if !h.holds(p) || len(p.Partitions) != len(h.ends[p.Name]) {
			return false, protocol.Errorf(kerr.PolicyViolation, "not promoted, since another request has changed it meanwhile")
		}
		entry.Goal = lifecycle.Stop
		entry.Promoted = true
		entry.Handover = intent.Handover{ClusterID: entry.TargetClusterID, TopicID: entry.TargetTopicID, Ends: h.ends[p.Name]}
		return true, nil
	})
	for _, name := range h.names {
		r := h.results.of(name)
		if r.ErrorCode != 0 {
			continue
		}
		for i, end := range h.ends[name] {
			receipt := mirrormsg.Receipt{Partition: int32(i), LastMirroredOffset: end - 1}
			receipt.LostRecords = lost[cluster.PartitionName{Topic: name, Index: int32(i)}]
			if receipt.LostRecords == 0 {
				receipt.Guarantee = mirrormsg.GuaranteeExactlyOnce
			}
			r.Receipts = append(r.Receipts, receipt)
		}
		h.server.host.Logger().Info("topic has moved to the target", "mirror", h.mirror.Name, "topic", name, "partitions", r.Partitions)
	}
	h.reopen() // For any that has failed.
}

// ReopenAbandoned opens the topics whose promotion has died with its broker, for the mirrors that this broker syncs, until ctx ends.
func (s *Server) ReopenAbandoned(ctx context.Context) {
	abandoned := func(p *intent.Push) bool {
		return p.Entry.Closed && !p.Stopped() && time.Now().UnixMilli() > p.Entry.ReopenMillis
	}
	for sleep.For(ctx, time.Second) {
		v := s.intents.View()
		byMirror := map[string][]string{}
		for name, p := range v.Pushes {
			if abandoned(p) && v.SyncBroker(p.Entry.Mirror) == s.host.ID() {
				byMirror[p.Entry.Mirror] = append(byMirror[p.Entry.Mirror], name)
			}
		}
		for mirror, names := range byMirror {
			bounded, cancel := context.WithTimeout(ctx, reopenTime)
			err := s.intents.ReopenPushes(bounded, mirror, names, abandoned)
			cancel()
			s.host.Logger().Warn("reopening topics whose promotion has not finished", "mirror", mirror, "topics", text.Some(names), "error", err)
		}
	}
}
