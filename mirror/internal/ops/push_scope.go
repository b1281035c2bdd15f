package ops

// This file has the checks of a push's promotion that go beyond its partitions: topics that it would leave behind, and groups that
// would miss records.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/pattern"
	"github.com/kmirror/kmirror/mirror/internal/push"
	"github.com/kmirror/kmirror/mirror/internal/syncer"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

var errUnpushed = errors.New("mirror.topics.include selects it, and it is not pushed")

// leftBehind returns the topics here that m does not push, and that a command for the named ones should not pass over, each with the
// reason. Those are the ones that patterns match and that m's filter selects, or that are pulled together with a named one. A command
// for all that m pushes answers for all that its filter selects, since m discovers nothing after their promotion.
func leftBehind(v *intent.View, m *intent.Mirror, patterns pattern.List, names []string) map[string]error {
	left := map[string]error{}
	pullers := map[string]bool{}
	for _, name := range names {
		if t := v.Topics[name]; t != nil {
			pullers[t.Entry.Mirror] = true
		}
	}
	for name, t := range v.Topics {
		comesAlong := pullers[t.Entry.Mirror] && !t.Stopped() && !v.IsPulledFrom(m, name)
		p := v.Pushes[name]
		unpushed := p == nil || p.Stopped() && v.PushTo(m, name) == nil
		if comesAlong && unpushed && patterns.Match(name) && !m.Settings.Push.Topics.Exclude.Match(name) {
			const format = "mirror %q pulls it, and it is not pushed; --add it, or leave it out of --topic"
			left[name] = fmt.Errorf(format, t.Entry.Mirror)
		}
	}
	partial := slices.ContainsFunc(v.PushesOf(m), func(p *intent.Push) bool {
		_, named := slices.BinarySearch(names, p.Name)
		return !named && !p.Stopped()
	})
	for _, name := range syncer.UnpushedTopics(v, m) {
		if !partial || patterns.Match(name) {
			left[name] = errUnpushed
		}
	}
	return left
}

// checkScope fails while the promotion would leave a topic behind. Until the topics are closed it adds those that it may, and takes
// in the ones that its patterns match.
func (h *handover) checkScope(ctx context.Context, closed bool) error {
	s := h.server
	if !closed && !h.req.ValidateOnly {
		if err := h.discover(ctx); err != nil {
			return err
		}
	}
	v := s.intents.View() // One view for both, or a topic that sync adds in between would be missed.
	left := leftBehind(v, h.mirror, h.patterns, h.names)
	for _, p := range v.PushesOf(h.mirror) {
		at, named := slices.BinarySearch(h.names, p.Name)
		switch {
		case named || p.Stopped() || !h.patterns.Match(p.Name):
		case closed:
			left[p.Name] = errors.New("it has just been added; run the command again")
		default:
			h.names = slices.Insert(h.names, at, p.Name)
			h.expect(p)
		}
	}
	return text.Failures(slices.Sorted(maps.Keys(left)), left)
}

// expect gives a push that has joined the promotion a fresh result.
func (h *handover) expect(p *intent.Push) {
	h.results = slices.DeleteFunc(h.results, func(r mirrormsg.TopicResult) bool { return r.Topic == p.Name })
	h.results = append(h.results, mirrormsg.TopicResult{Topic: p.Name, Partitions: int32(len(p.Partitions))})
	slices.SortFunc(h.results, func(a, b mirrormsg.TopicResult) int { return cmp.Compare(a.Topic, b.Topic) })
}

// discover does now what the next rounds of sync would: first in the mirrors that pull the topics, and then in the push.
func (h *handover) discover(ctx context.Context) error {
	s := h.server
	for mirror, names := range h.pulled() {
		if err := h.discoverPulls(ctx, mirror, names); err != nil {
			return fmt.Errorf("look for new topics in mirror %q: %w", mirror, err)
		}
	}
	v := s.intents.View()
	left := leftBehind(v, h.mirror, h.patterns, h.names)
	wanted := slices.DeleteFunc(syncer.UnpushedTopics(v, h.mirror), func(name string) bool { return left[name] == nil })
	return s.syncer.DiscoverPushes(ctx, v, h.mirror, h.client, wanted)
}

func (h *handover) discoverPulls(ctx context.Context, mirror string, names []string) error {
	s := h.server
	m, err := s.intents.View().Mirror(mirror)
	if err != nil || len(m.Settings.Topics.Include) == 0 {
		return err
	}
	client := s.openSource(m)
	defer client.Close()
	round, err := s.syncer.NewRound(ctx, mirror, client, names)
	if err != nil {
		return err
	}
	round.Patterns = h.req.Topics
	uncopied, err := round.Uncopied(ctx)
	if err != nil || len(uncopied) == 0 {
		return err
	}
	return round.Discover(ctx)
}

// checkPartitions fails if the target has more partitions than the promotion knows of.
func (h *handover) checkPartitions(ctx context.Context) error {
	return push.EachPush(h.pushes(), func(p *intent.Push) error { return h.server.pushes.CheckPartitions(ctx, h.client, p) })
}

// findSkipped returns the groups that have yet to read records which are here, and which the target has deleted.
func (h *handover) findSkipped(ctx context.Context) (obstacles, error) {
	found := obstacles{}
	if len(h.shortened) == 0 {
		return found, nil
	}
	type partition struct {
		topic string
		index int32
	}
	shortened := map[partition]push.Finding{}
	for _, f := range h.shortened {
		shortened[partition{f.Topic, f.Partition}] = f
	}
	for _, share := range []bool{false, true} {
		commits, err := h.server.cluster.AllCommits(ctx, share, h.mirror.Settings.Groups.Match)
		if err != nil {
			return nil, err
		}
		for _, c := range commits {
			if f, isShort := shortened[partition{c.Topic, c.Partition}]; isShort && c.Offset >= 0 && c.Offset < f.TargetStart {
				const format = "group %q has yet to read offsets %d to %d of partition %d, which the target has deleted; let it read them " +
					"here, or list it in mirror.groups.exclude"
				found[c.Topic] = append(found[c.Topic], fmt.Sprintf(format, c.Group, max(c.Offset, f.Start), f.TargetStart-1, c.Partition))
			}
		}
	}
	return found, nil
}

// shortenedWarning names partitions whose log starts later on the target than here.
func shortenedWarning(findings []push.Finding) string {
	var starts []string
	for _, f := range findings {
		starts = append(starts, fmt.Sprintf("%s-%d (%d, and %d here)", f.Topic, f.Partition, f.TargetStart, f.Start))
	}
	return "the target has deleted old records, which standing by for it would delete here too; its logs start at: " + text.Some(starts)
}
