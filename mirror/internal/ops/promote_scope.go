package ops

// This file has the checks of a promotion that go beyond its partitions: new topics, groups in use here, and topics that had stopped.

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// findWiderObstacles is for a promotion whose partitions are ready. Synced says that the last sync has just been made.
func (p *promotion) findWiderObstacles(ctx context.Context, synced bool) obstacles {
	if len(p.names) == 0 {
		return nil
	}
	round, err := p.server.syncer.NewRound(ctx, p.mirror, p.client, p.names)
	var uncopied map[string]error
	if err == nil {
		round.Patterns = p.patterns
		uncopied, err = round.Uncopied(ctx)
	}
	if len(uncopied) > 0 && !p.dryRun {
		err = round.Discover(ctx)
	}
	if err = cmp.Or(err, text.Failures(slices.Sorted(maps.Keys(uncopied)), uncopied)); err != nil {
		return obstacles{allTopics: {err.Error()}}
	}
	found := p.takeInNewTopics()                // Only now, or one that sync added just before Uncopied would be missed by both.
	if len(found) > 0 || !synced && !p.dryRun { // Before the last sync, an offset from before the add looks like one that has moved.
		return found
	}
	for _, share := range []bool{false, true} {
		theirs, readErr := round.SourceCommits(ctx, share)
		conflicts, err := round.Conflicts(ctx, theirs, share)
		if err = cmp.Or(readErr, err); err != nil {
			return obstacles{allTopics: {"compare the groups' offsets: " + err.Error()}}
		}
		for _, c := range conflicts {
			if !p.swaps || !c.Behind {
				found[c.Commit.Topic] = append(found[c.Commit.Topic], c.Why)
			}
		}
	}
	return found
}

// takeInNewTopics adds to the promotion the topics that its patterns select and that have joined the mirror since it began.
func (p *promotion) takeInNewTopics() obstacles {
	topics, _ := p.server.intents.View().Select(p.mirror, p.patterns, false) // A topic that has gone is an obstacle already.
	known := map[string]bool{}
	for _, r := range p.out.Topics {
		known[r.Topic] = true
	}
	found := obstacles{}
	for _, t := range topics {
		if !known[t.Name] && !t.Removed() {
			found[t.Name] = []string{"it has just been added"}
			p.names = append(p.names, t.Name)
			p.out.Topics = append(p.out.Topics, mirrormsg.TopicResult{Topic: t.Name, Partitions: int32(len(t.Partitions))})
		}
	}
	slices.Sort(p.names)
	slices.SortFunc(p.out.Topics, func(a, b mirrormsg.TopicResult) int { return cmp.Compare(a.Topic, b.Topic) })
	return found
}

// checkStoppedEarlier fails each topic that had failed over before the request, and lacks records that the source has. V is the view
// when the request came.
func (p *promotion) checkStoppedEarlier(ctx context.Context, v *intent.View, results topicResults) {
	var topics []*intent.Topic
	for _, name := range results.unfailed() {
		if t := v.Topics[name]; t != nil {
			topics = append(topics, t)
		}
	}
	for name, err := range p.server.syncer.Behind(ctx, p.client, topics) {
		results.of(name).Fail(err)
	}
}
