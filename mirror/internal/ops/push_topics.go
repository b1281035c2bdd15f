package ops

// This file serves the RPCs that add, pause, resume and remove topics, for a mirror that pushes.

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/push"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// byDirection makes one handler of that for a mirror that pulls, and that for one that pushes.
func byDirection[Req interface{ MirrorName() string }, Resp any](
	s *Server, pulling, pushing func(context.Context, Req, Resp) error,
) func(context.Context, Req, Resp) error {
	return func(ctx context.Context, req Req, resp Resp) error {
		v := s.intents.View()
		if v.Mirrors[req.MirrorName()] == nil {
			v = s.intents.Recent(ctx)
		}
		if _, err := v.PushingMirror(req.MirrorName()); err == nil {
			return pushing(ctx, req, resp)
		}
		return pulling(ctx, req, resp)
	}
}

// A pushSelection is the pushes that a request names, each with its result.
type pushSelection struct {
	view    *intent.View
	mirror  *intent.Mirror
	results topicResults
}

// selectPushes is selectTopics for a mirror that pushes.
func (s *Server) selectPushes(ctx context.Context, selection mirrormsg.Selection, skipRemoved bool) (pushSelection, error) {
	v, err := s.intents.Current(ctx)
	if err != nil {
		return pushSelection{}, err
	}
	m, err := v.PushingMirror(selection.Mirror)
	if err != nil {
		return pushSelection{}, err
	}
	byNameOnly := func(name string) bool { return skipRemoved && v.Pushes[name].Stopped() }
	names, err := intent.Pick(selection.Topics, intent.PushNames(v.PushesOf(m)), byNameOnly, fmt.Sprintf("in mirror %q", m.Name))
	selected := pushSelection{view: v, mirror: m}
	for _, name := range names {
		selected.results = append(selected.results, mirrormsg.TopicResult{Topic: name, Partitions: int32(len(v.Pushes[name].Partitions))})
	}
	return selected, err
}

// pushesNamed returns those of the named topics that have a push's entry in v.
func pushesNamed(v *intent.View, names []string) (pushes []*intent.Push) {
	for _, name := range names {
		if p := v.Pushes[name]; p != nil {
			pushes = append(pushes, p)
		}
	}
	return pushes
}

// requestOfPushes makes a new request of some topics, and fails the results of those for which it cannot.
func (s *Server) requestOfPushes(ctx context.Context, mirror string, results topicResults, names []string, amend intent.PushAmender) {
	for name, err := range s.intents.AmendPushes(ctx, mirror, names, true, amend) {
		results.of(name).Fail(err)
	}
}

// awaitPushes waits until every partition of the named topics has acted on the last request, and fails the results of the topics in
// which some have not, or have failed. Unmet is as in a condition.
func (s *Server) awaitPushes(ctx context.Context, results topicResults, names []string, unmet string) {
	for began := time.Now(); len(names) > 0; {
		timedOut := ctx.Err() != nil
		pushes := pushesNamed(s.intents.View(), names)
		described := s.cluster.DescribePushes(s.life, pushes) // Not under ctx: after the timeout it must tell what is in the way.
		names = nil
		for _, p := range pushes {
			late := slices.DeleteFunc(slices.Clone(described[p.Name]), func(d mirrormsg.DescribedPartition) bool {
				return d.State == mirrormsg.Stopped || d.Request == p.Entry.Request
			})
			failed := failedPartitions(described[p.Name])
			switch {
			case len(late) > 0 && timedOut:
				results.of(p.Name).Fail(lateError(late, unmet))
			case len(late) > 0:
				names = append(names, p.Name)
			case len(failed) > 0 && p.Entry.Goal == lifecycle.Follow:
				results.of(p.Name).Fail(protocol.Errorf(kerr.PolicyViolation, "%d partition(s) have failed: %s", len(failed), text.Some(failed)))
			}
		}
		if len(names) > 0 {
			sleep.For(ctx, min(5*time.Millisecond+time.Since(began)/16, 500*time.Millisecond))
		}
	}
}

func failedPartitions(partitions []mirrormsg.DescribedPartition) (explained []string) {
	for _, p := range partitions {
		if p.State == mirrormsg.Failed {
			explained = append(explained, explain(p))
		}
	}
	return explained
}

// refuseUnlessRunning refuses a push that has stopped, or that is being promoted.
func refuseUnlessRunning(p *intent.Push) error {
	switch {
	case p.Stopped():
		return protocol.Errorf(kerr.PolicyViolation, "it has been removed from the mirror; --add pushes it again")
	case p.Entry.Closed:
		return protocol.Errorf(kerr.PolicyViolation, "its promotion is under way")
	}
	return nil
}

func (s *Server) addPushes(ctx context.Context, req *mirrormsg.AddTopicsToMirrorRequest, resp *mirrormsg.AddTopicsToMirrorResponse) error {
	if req.Truncate {
		const format = "mirror %q pushes, and Kafka cannot cut a log; --recreate takes the place of --truncate"
		return protocol.Errorf(kerr.InvalidRequest, format, req.Mirror)
	}
	ctx, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	v, m, err := s.intents.CurrentMirror(ctx, req.Mirror)
	if err != nil {
		return err
	}
	if _, err := v.PushingMirror(req.Mirror); err != nil {
		return err
	}
	byNameOnly := func(name string) bool {
		return v.Image.Topics[name].Internal || m.Settings.Push.Topics.Exclude.Match(name)
	}
	names, err := intent.Pick(req.Topics, slices.Collect(maps.Keys(v.Image.Topics)), byNameOnly, "here")
	if err != nil {
		return err
	}
	client := s.pushes.OpenTarget(m)
	defer client.Close()
	if err := s.syncer.CheckTargetExposure(ctx, m, client); err != nil {
		return err
	}
	options := push.AddOptions{ReplicationFactor: req.ReplicationFactor, Recreate: req.Recreate, ValidateOnly: req.ValidateOnly}
	if req.Recreate {
		if options.Failed, err = s.haltFailedPushes(ctx, v, m, names, req.ValidateOnly); err != nil {
			return err
		}
	}
	resp.Topics, resp.Warnings = s.pushes.Add(ctx, v, m, client, names, options)
	if !req.ValidateOnly {
		results := topicResults(resp.Topics)
		added := slices.DeleteFunc(results.unfailed(), func(name string) bool { return results.of(name).Unchanged })
		s.awaitPushes(ctx, results, added, "are not yet being pushed")
	}
	return nil
}

// haltFailedPushes returns those of the named topics that m pushes and in which a partition has failed. Unless this is a dry run, it
// pauses them, so that the target's topics stand still while they are saved.
func (s *Server) haltFailedPushes(
	ctx context.Context, v *intent.View, m *intent.Mirror, names []string, dryRun bool,
) (map[string]bool, error) {
	running := slices.DeleteFunc(pushesNamed(v, names), func(p *intent.Push) bool { return p.Stopped() || p.Entry.Mirror != m.Name })
	described := s.cluster.DescribePushes(ctx, running)
	failed := map[string]bool{}
	var results topicResults
	for _, p := range running {
		if len(failedPartitions(described[p.Name])) > 0 {
			failed[p.Name] = true
			results = append(results, mirrormsg.TopicResult{Topic: p.Name})
		}
	}
	if !dryRun {
		s.pause(ctx, m.Name, results)
	}
	for _, r := range results {
		if err := r.Err(); err != nil {
			return nil, fmt.Errorf("pause %s: %w", r.Topic, err)
		}
	}
	return failed, nil
}

func (s *Server) pausePushes(
	ctx context.Context, req *mirrormsg.PauseMirrorTopicsRequest, resp *mirrormsg.PauseMirrorTopicsResponse,
) error {
	ctx, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	selected, err := s.selectPushes(ctx, req.Selection, true)
	if err != nil {
		return err
	}
	resp.Topics = selected.results
	s.pause(ctx, req.Mirror, selected.results)
	return nil
}

func (s *Server) pause(ctx context.Context, mirror string, results topicResults) {
	s.requestOfPushes(ctx, mirror, results, results.unfailed(), func(p *intent.Push, entry *intent.PushEntry) (bool, error) {
		alreadyPaused := p.Entry.Goal == lifecycle.Pause
		results.of(p.Name).Unchanged = alreadyPaused
		entry.Goal = lifecycle.Pause
		return !alreadyPaused, refuseUnlessRunning(p)
	})
	s.awaitPushes(ctx, results, results.unfailed(), "have not yet paused")
}

// resumePushes has a partition that has failed compare the logs again.
func (s *Server) resumePushes(
	ctx context.Context, req *mirrormsg.ResumeMirrorTopicsRequest, resp *mirrormsg.ResumeMirrorTopicsResponse,
) error {
	if req.Truncate || req.Recopy {
		return protocol.Errorf(kerr.InvalidRequest, "mirror %q pushes; --add --recreate takes the place of --truncate and --recopy", req.Mirror)
	}
	ctx, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	selected, err := s.selectPushes(ctx, req.Selection, true)
	if err != nil {
		return err
	}
	results := selected.results
	resp.Topics = results
	s.requestOfPushes(ctx, req.Mirror, results, results.unfailed(), func(p *intent.Push, entry *intent.PushEntry) (bool, error) {
		entry.Goal = lifecycle.Follow
		return true, refuseUnlessRunning(p)
	})
	s.awaitPushes(ctx, results, results.unfailed(), "are not yet being pushed")
	return nil
}

// removePushes ends pushes where they are, with or without the target, and lets the topics take writes here. It also ends the closure
// that a promotion has left.
func (s *Server) removePushes(
	ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, resp *mirrormsg.RemoveTopicsFromMirrorResponse,
) error {
	if req.Promote {
		return s.promotePushes(ctx, req, resp)
	}
	ctx, cancel := within(ctx, req.TimeoutMillis)
	defer cancel()
	selected, err := s.selectPushes(ctx, req.Selection, false)
	if err != nil {
		return err
	}
	results := selected.results
	resp.Topics = results
	for _, p := range pushesNamed(selected.view, results.unfailed()) {
		results.of(p.Name).Unchanged = p.Stopped() && !p.Entry.Closed
	}
	if req.ValidateOnly {
		return nil
	}
	s.requestOfPushes(ctx, req.Mirror, results, results.unfailed(), func(p *intent.Push, entry *intent.PushEntry) (bool, error) {
		entry.Goal = lifecycle.Stop
		entry.Closed = false
		return !p.Stopped() || p.Entry.Closed, nil
	})
	s.awaitPushes(ctx, results, results.unfailed(), "are still being pushed")
	resp.Warnings = s.tidyTarget(ctx, selected.mirror, pushesNamed(s.intents.View(), results.unfailed()))
	return nil
}

// tidyTarget restores the settings of the topics whose push has been abandoned, and returns warnings of what is left there.
func (s *Server) tidyTarget(ctx context.Context, m *intent.Mirror, pushes []*intent.Push) (warnings []string) {
	// tidyTime bounds the wait for a target that may be gone.
	const tidyTime = 20 * time.Second
	pushes = slices.DeleteFunc(pushes, func(p *intent.Push) bool { return p.Entry.Promoted })
	if len(pushes) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, tidyTime)
	defer cancel()
	client := s.pushes.OpenTarget(m)
	defer client.Close()
	warnings = []string{"without a promotion the target's topics may lack records or show filler, and have no offsets of our groups"}
	if err := push.EachPush(pushes, func(p *intent.Push) error { return s.pushes.RestoreSettings(ctx, m, client, p) }); err != nil {
		warnings = append(warnings, fmt.Sprintf("the target's settings are not restored, which another --remove would do: %v", err))
	}
	return warnings
}

// probeTarget finds out what the target of a new mirror allows, and notes that in its entry.
func (s *Server) probeTarget(ctx context.Context, name string, entry *intent.MirrorEntry, dryRun bool) (warnings []string, _ error) {
	if s.host.Image().FormatVersion() < metadata.FormatEligibleReplicas {
		return nil, protocol.Errorf(kerr.UnsupportedVersion, "a push needs format version 2; finish the upgrade of every broker first")
	}
	if dryRun {
		return []string{"a dry run makes no scratch topic, so it has not tried the mirror's grants on the target"}, nil
	}
	client := s.pushes.OpenTarget(&intent.Mirror{Name: name, Settings: s.intents.SettingsOf(*entry)})
	defer client.Close()
	found, err := client.Probe(ctx)
	entry.Target = intent.TargetAbilities{Markers: found.Markers, Tombstones: found.Tombstones}
	if err == nil && !found.Markers {
		warnings = []string{"the target does not serve WriteTxnMarkers, so a push stops at the first gap that a transaction has left"}
	}
	return warnings, err
}
