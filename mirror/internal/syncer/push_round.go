package syncer

// This file has the periodic rounds of a mirror that pushes. Group offsets and ACLs are written only by its promotion.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/push"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/mirror/internal/text"
)

// kinds returns those that the loop's mirror syncs.
func (l *loop) kinds() []kind {
	if l.pushes {
		return []kind{{name: "topics"}, {name: "settings"}}
	}
	return kinds()
}

// runPushRound is runRound for a mirror that pushes.
func (l *loop) runPushRound(ctx context.Context) (failed, unreachable bool) {
	s := l.syncer
	v := s.intents.View()
	m := v.Mirrors[l.mirror]
	if m == nil || !m.Pushes() {
		return false, false
	}
	client := s.pushes.OpenTarget(m)
	defer client.Close()
	note := func(kind kind, err error) {
		if ctx.Err() != nil {
			return
		}
		l.health.noteError(kind, err, "retrying; if it lasts, mend what is named")
		if err == nil {
			l.health.noteSuccess(kind, time.Now())
		}
		failed = failed || err != nil
	}
	bounded, cancel := context.WithTimeout(ctx, kindTimeout)
	defer cancel()
	running := slices.DeleteFunc(v.PushesOf(m), func(p *intent.Push) bool { return p.Entry.Goal != lifecycle.Follow })
	topics, settings := l.kinds()[0], l.kinds()[1]
	note(settings, push.EachPush(running, func(p *intent.Push) error { return s.pushes.KeepSettings(bounded, m, client, p) }))
	err := push.EachPush(running, func(p *intent.Push) error {
		if err := push.AddPartitions(bounded, client, p); err != nil {
			return err
		}
		return s.pushes.CheckPartitions(bounded, client, p)
	})
	note(topics, errors.Join(m.FilterErr, err, s.DiscoverPushes(bounded, v, m, client, UnpushedTopics(v, m))))
	return failed, false
}

// UnpushedTopics returns, in order, the topics here that m's filter selects and that it has never pushed. There are none once all of
// its pushes have stopped.
func UnpushedTopics(v *intent.View, m *intent.Mirror) []string {
	if len(m.Settings.Push.Topics.Include) == 0 || !v.Discovers(m) {
		return nil
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(v.Image.Topics)), func(name string) bool {
		if v.Image.Topics[name].Internal || strings.HasPrefix(name, target.ScratchPrefix) {
			return true
		}
		return !m.Settings.Push.Topics.Match(name) || v.PushTo(m, name) != nil || v.IsPulledFrom(m, name)
	})
}

// DiscoverPushes adds some of the topics that UnpushedTopics gives, and fails with those that it may not add.
func (s *Syncer) DiscoverPushes(ctx context.Context, v *intent.View, m *intent.Mirror, client *target.Client, names []string) error {
	if len(names) == 0 {
		return nil
	}
	if err := s.CheckTargetExposure(ctx, m, client); err != nil {
		return fmt.Errorf("%d new topic(s) are not added: %w", len(names), err)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	results, _ := s.pushes.Add(ctx, v, m, client, names, push.AddOptions{Discovered: true})
	failures := map[string]error{}
	for _, r := range results {
		if err := r.Err(); err != nil {
			failures[r.Topic] = fmt.Errorf("mirror.topics.include selects it, and it is not pushed: %w", err)
		}
	}
	return text.Failures(names, failures)
}
