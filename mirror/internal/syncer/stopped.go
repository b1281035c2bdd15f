package syncer

// This file finds the topics that have failed over and that their source has left behind since. Sync, verify and promote all ask it.

import (
	"context"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// Behind returns those of topics that have been removed from their mirror and lack records which the source has, each with the reason.
// For a partition that the source does not show, it goes by the receipt.
func (s *Syncer) Behind(ctx context.Context, client *remote.Client, topics []*intent.Topic) map[string]error {
	topics = slices.DeleteFunc(slices.Clone(topics), func(t *intent.Topic) bool { return !t.Removed() })
	behind := map[string]error{}
	if len(topics) == 0 {
		return behind
	}
	v := s.intents.View()
	described := s.cluster.Describe(ctx, v, topics, cluster.DescribeOptions{Receipts: true})
	lacking := map[*intent.Topic]*int64{}
	for _, t := range topics {
		lacking[t] = new(int64)
	}
	gather.Each(topics, func(t *intent.Topic) {
		records := countLacking(ctx, client, t, described.Partitions[t.Name])
		if records > 0 && !hasCopiedBack(ctx, client, v, t) {
			*lacking[t] = records
		}
	})
	for t, records := range lacking {
		if *records > 0 {
			const format = "it was removed from the mirror earlier, and lacks %d record(s) that the source has; --add mirrors it again"
			behind[t.Name] = protocol.Errorf(kerr.PolicyViolation, format, *records)
		}
	}
	return behind
}

// countLacking counts the source's offsets beyond the receipts of t, in partitions that it has added since too.
func countLacking(ctx context.Context, client *remote.Client, t *intent.Topic, ours []mirrormsg.DescribedPartition) (records int64) {
	type count struct {
		index   int32
		lacking int64
	}
	theirs, _ := client.Topic(ctx, t.Name) // Without it, no partition is located below.
	counts := make([]*count, max(len(ours), len(theirs.Partitions)))
	for i := range counts {
		counts[i] = &count{index: int32(i)}
	}
	gather.Each(counts, func(c *count) {
		receipt := mirrormsg.Receipt{LastMirroredOffset: -1}
		if int(c.index) < len(ours) {
			if len(ours[c.index].Receipts) == 0 {
				return // The partition has a cause of its own.
			}
			receipt = ours[c.index].Receipts[0]
		}
		c.lacking = max(0, receipt.LostRecords)
		if _, offsets, err := client.Locate(ctx, t.Name, t.Entry.SourceTopicID, c.index); err == nil {
			c.lacking = max(c.lacking, offsets.End-receipt.LastMirroredOffset-1)
		}
	})
	for _, c := range counts {
		records += c.lacking
	}
	return records
}

// hasCopiedBack reports whether the source mirrors t from us, so that its further records are ours.
func hasCopiedBack(ctx context.Context, client *remote.Client, v *intent.View, t *intent.Topic) bool {
	theirs, _ := client.LastMirrored(ctx, v.Image.ClusterID, t.Name) // A source that cannot say is taken not to.
	return theirs.Mirror != ""
}

// checkStopped fails with the topics that the mirror's filter selects and that are behind.
func (r *Round) checkStopped(ctx context.Context) error {
	if !r.discovers {
		return nil
	}
	selected := slices.DeleteFunc(r.syncer.intents.View().TopicsOf(r.Mirror.Name), func(t *intent.Topic) bool {
		return !t.Stopped() || !r.Mirror.Settings.Topics.Match(t.Name)
	})
	behind := r.syncer.Behind(ctx, r.client, selected)
	return text.Failures(slices.Sorted(maps.Keys(behind)), behind)
}
