package push

// This file lets retention and compaction follow a push. Until a replica is told otherwise, it holds its whole log.

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/pushplan"
)

func holdHasEnded(r lifecycle.Record, m *intent.Mirror) bool {
	return time.Since(time.UnixMilli(r.CaughtUpMillis)) > m.Settings.Push.MaxHold
}

// holdOffset is the lowest offset that a push with this record still needs.
func holdOffset(r lifecycle.Record, m *intent.Mirror) int64 {
	switch {
	case holdHasEnded(r, m):
		return math.MaxInt64
	case !r.Aligned:
		return 0
	}
	return r.Push.Confirmed
}

func (p *pusher) holdHasEnded() bool { return holdHasEnded(p.record, p.want.link.mirror) }

func (p *pusher) moveHold() {
	p.engine.host.MoveHold(p.topic, p.index, p.addEpoch, holdOffset(p.record, p.want.link.mirror))
}

// holdFollowers moves the holds of the compacted replicas that follow, by their leaders' records. Retention is up to the leader.
func (e *Engine) holdFollowers(ctx context.Context) {
	for sleep.For(ctx, e.intents.View().Broker.RefreshInterval) {
		v := e.intents.View()
		for _, push := range v.Pushes {
			if m := v.Mirrors[push.Entry.Mirror]; m != nil && m.Pushes() && !push.Stopped() {
				e.holdFollowersOf(ctx, m, push)
			}
		}
	}
}

func (e *Engine) holdFollowersOf(ctx context.Context, m *intent.Mirror, push *intent.Push) {
	var followed []int32
	for i, meta := range push.Partitions {
		if meta.Leader != e.host.ID() && slices.Contains(meta.Replicas, e.host.ID()) {
			followed = append(followed, int32(i))
		}
	}
	if len(followed) == 0 || !intent.ParseTopicSettings(e.host.TopicSettings(push.Topic)).Compacted {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, stateTimeout)
	defer cancel()
	records, _ := e.states.Read(ctx, push.StateKey(), followed...) // After an error the holds stay where they are.
	for _, r := range records {
		e.host.MoveHold(push.Name, r.Partition, push.Entry.AddEpoch, holdOffset(newRecord(r, push), m))
	}
}

// checkKeys finds out, once the push has caught up, whether the target has missed a tombstone.
func (p *pusher) checkKeys(ctx context.Context) error {
	client := p.want.link.client
	offsets, err := client.Offsets(ctx, p.session.leader)
	if err != nil {
		return err
	}
	deleted, err := pushplan.FindDeletedKeys(ctx, localLog(p.lead), client.UncommittedLog(p.session.leader, offsets))
	if err != nil {
		return err
	}
	if deleted.Conflict != "" {
		return differs("%s", deleted.Conflict)
	}
	r := p.record
	r.Push.KeysInDoubt = false
	r.CaughtUpMillis = time.Now().UnixMilli()
	return p.save(ctx, r)
}
