package push

// This file keeps the settings and the partitions of the target's topics.

import (
	"cmp"
	"context"
	"maps"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
)

// EachTopic calls do for every item, with few enough at a time for the target's controller.
func EachTopic[T any](items []T, do func(T)) {
	const maxAtOnce = 32
	var group errgroup.Group
	group.SetLimit(maxAtOnce)
	for _, item := range items {
		group.Go(func() error {
			do(item)
			return nil
		})
	}
	_ = group.Wait() // No call fails.
}

// AddPartitions gives the target's topic as many partitions as push has.
func AddPartitions(ctx context.Context, client *target.Client, push *intent.Push) error {
	theirs, err := client.TopicWithID(ctx, push.Name, push.Entry.TargetTopicID)
	if err != nil {
		return err
	}
	return client.AddPartitions(ctx, theirs, len(push.Partitions))
}

// CheckPartitions fails if the target's topic is gone, or has partitions that are not here, and that nothing compares.
func (e *Engine) CheckPartitions(ctx context.Context, client *target.Client, push *intent.Push) error {
	theirs, err := client.TopicWithID(ctx, push.Name, push.Entry.TargetTopicID)
	if err != nil {
		return err
	}
	// Ours are read last, since the push itself may just have added some there.
	return refuseMorePartitions(theirs, cmp.Or(e.host.Image().Topics[push.Name], push.Topic))
}

func refuseMorePartitions(theirs remote.Topic, ours *metadata.Topic) error {
	if len(theirs.Partitions) <= len(ours.Partitions) {
		return nil
	}
	const format = "it has %d partitions on the target and only %d here; add partitions here, or delete it there"
	return protocol.Errorf(kerr.InvalidPartitions, format, len(theirs.Partitions), len(ours.Partitions))
}

// TargetSettings reads the settings of the target's topic, and works out what they should be.
func (e *Engine) TargetSettings(
	ctx context.Context, m *intent.Mirror, client *target.Client, push *intent.Push,
) (intent.TargetSettings, error) {
	if _, err := client.TopicWithID(ctx, push.Name, push.Entry.TargetTopicID); err != nil {
		return intent.TargetSettings{}, err
	}
	theirs, err := client.Settings(ctx, push.Name)
	return m.TargetSettings(e.host.TopicSchema(), push.Topic, push.Entry, e.host.TopicSettings(push.Topic), theirs), err
}

// KeepSettings gives the target's topic the settings that a running push needs, unless a promotion or a removal has overtaken it.
func (e *Engine) KeepSettings(ctx context.Context, m *intent.Mirror, client *target.Client, push *intent.Push) error {
	settings, err := e.TargetSettings(ctx, m, client, push)
	if err != nil || maps.Equal(settings.Current, settings.Pushing) {
		return err
	}
	v, err := e.intents.Current(ctx)
	if err != nil {
		return err
	}
	if now := v.Pushes[push.Name]; now == nil || now.Entry.Request != push.Entry.Request || now.Entry.Closed {
		return nil
	}
	return client.ReplaceSettings(ctx, push.Name, settings.Pushing, false)
}

// RestoreSettings gives the target's topic the settings that it is to have after its push, and returns once every broker there has them.
func (e *Engine) RestoreSettings(ctx context.Context, m *intent.Mirror, client *target.Client, push *intent.Push) error {
	settings, err := e.TargetSettings(ctx, m, client, push)
	if err != nil || push.Stopped() && !settings.AsPushed { // It has been done, and the target's operator may have changed them since.
		return err
	}
	if err := client.ReplaceSettings(ctx, push.Name, settings.Final, false); err != nil {
		return err
	}
	return client.AwaitOverrides(ctx, push.Name, settings.Final)
}

// EachPush is EachTopic for pushes, and makes one error of those that do returns.
func EachPush(pushes []*intent.Push, do func(*intent.Push) error) error {
	var mu sync.Mutex
	failures := map[string]error{}
	EachTopic(pushes, func(p *intent.Push) {
		err := do(p)
		mu.Lock()
		defer mu.Unlock()
		failures[p.Name] = err
	})
	return text.Failures(intent.PushNames(pushes), failures)
}
