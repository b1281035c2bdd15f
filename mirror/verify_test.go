package mirror_test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/batch"
)

// differences verifies every topic, and returns what differs as "kind topic partition offset: message".
func (n *node) differences() (found []string) {
	n.t.Helper()
	for _, d := range must(n.Admin.Verify(n.t.Context(), "dr", []string{".*"}, admin.VerifyOptions{}))(n.t).Differences {
		found = append(found, fmt.Sprintf("%s %s %d %d: %s", d.Kind, d.Topic, d.Partition, d.Offset, d.Message))
	}
	return found
}

func TestVerifyGoesThroughEveryPartitionInSlicesAndLagIsNoAlarm(t *testing.T) {
	t.Parallel()
	source, n := startFake(t, kfake.NumBrokers(2), kfake.SeedTopics(3, "t", "u")), startNode(t, 3)
	for range 5 {
		ok(t, source.send(batchOf(batch.NoProducer(), slices.Repeat([]string{"a"}, 10)...))) // One batch, and so one slice.
		source.fill("t", 2, "b", 1)
		source.fill("u", 1, "c", 4)
	}
	source.commitAt("g", "t", 10, -1)
	n.Mirror(t, "dr", source.addrs, "t", "u")
	n.AwaitCaughtUp(t)
	n.awaitOffset("g", 10)
	n.pause()
	source.fill("t", 0, "later", 10)
	source.commitAt("g", "t", 55, -1)

	var progress [][2]int64
	v := must(n.Admin.Verify(t.Context(), "dr", []string{"t", "u"}, admin.VerifyOptions{
		SliceBytes: 1, Progress: func(done, total int64) { progress = append(progress, [2]int64{done, total}) },
	}))(t)
	equal(t, "verification", v, admin.Verification{Differences: []admin.Difference{}, Ranges: []admin.ComparedRange{
		{Topic: "t", EndOffset: 50}, {Topic: "t", Partition: 1}, {Topic: "t", Partition: 2, EndOffset: 5},
		{Topic: "u"}, {Topic: "u", Partition: 1, EndOffset: 20}, {Topic: "u", Partition: 2},
	}})
	if len(progress) < 15 || progress[0] != [2]int64{10, 75} || progress[len(progress)-1] != [2]int64{75, 75} {
		t.Errorf("progress = %v", progress)
	}
}

// TestVerifyFindsAChangedRecordAndAMissingBatch has the source lie while it is being copied, so that the copy is really wrong.
func TestVerifyFindsAChangedRecordAndAMissingBatch(t *testing.T) {
	t.Parallel()
	var honest atomic.Bool
	lie := func(p *kmsg.FetchResponseTopicPartition) {
		var told []byte
		for b := range batch.All(p.RecordBatches) {
			if b.BaseOffset() == 3 && p.Partition == 0 {
				b = batchOf(batch.NoProducer(), "v0", "changed", "v2")
				b.SetBaseOffset(3)
			}
			if b.BaseOffset() != 6 || p.Partition != 1 {
				told = append(told, b...)
			}
		}
		p.RecordBatches = told
	}
	c := rig.Start(t, rig.Options{Configure: func(_ int32, cfg *broker.Config) {
		cfg.Intercept = func(_ context.Context, _ kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error) {
			resp := serve()
			if fetched, isFetch := resp.(*kmsg.FetchResponse); isFetch && !honest.Load() {
				for _, topic := range fetched.Topics {
					for i := range topic.Partitions {
						lie(&topic.Partitions[i])
					}
				}
			}
			return resp, nil
		}
	}})
	source, n := connect(t, c.Addrs()), startNode(t, 1)
	source.create("t", 3)
	for partition := range int32(3) {
		for range 4 {
			ok(t, source.sendTo(partition, batchOf(batch.NoProducer(), "v0", "v1", "v2")))
		}
	}
	n.follow(source)
	honest.Store(true)
	equal(t, "differences", n.differences(), []string{
		"records t 0 4: the record here is not the source's", "records t 1 6: the source has a batch that is missing here",
	})
}

func TestVerifyFindsAChangedSettingAMissingACLAndGroupsThatWouldSkip(t *testing.T) {
	source, n := syncingPair(t)
	source.commitAt("rewound", "t", 50, -1)
	n.awaitSync()
	equal(t, "differences at first", n.differences(), nil)
	n.pause()
	n.awaitNoSync()
	ok(t, source.set("t", "retention.ms", "1234567890"))
	source.grant("User:a", "other")
	source.commitAt("rewound", "t", 5, -1)
	source.commitAt("unknown", "t", 7, -1)
	equal(t, "differences", n.differences(), []string{
		`setting t -1 -1: retention.ms is "1234567890" on the source and "604800000" here`,
		`acl  -1 -1: ALLOW User:a from * to READ LITERAL TOPIC "other" is missing here`,
		`group t 0 5: group "rewound" is at 50 here, ahead of the source`,
		`group t 0 7: group "unknown" has no offset here`,
	})
}

func TestVerifyIsQuietWhenOnlyOneSideHasCompacted(t *testing.T) {
	for _, side := range []string{"source", "copy"} {
		t.Run(side, func(t *testing.T) {
			t.Parallel()
			cleaner := func(on bool) []string {
				return []string{"log.cleaner.backoff.ms=10", fmt.Sprint("log.cleaner.enable=", on)}
			}
			source, n := startNode(t, 1, cleaner(side == "source")...), startNode(t, 1, cleaner(side == "copy")...)
			source.create("t", 1, "cleanup.policy=compact", "segment.bytes=100", "min.cleanable.dirty.ratio=0", "min.compaction.lag.ms=86400000")
			source.write("a=1", "b=1", "a=2", "c=1", "b=2", "d=1")
			n.follow(source.endpoint)
			n.alter("mirror.metadata.refresh.interval.ms=20")
			ok(t, source.set("t", "min.compaction.lag.ms", "0"))
			n.awaitSync()
			awaitEqual(t, func() int {
				return len(recordsOf(t, source.read("t", 0).batches)) + len(recordsOf(t, n.read("t", 0).batches))
			}, 6+4)
			equal(t, "differences", n.differences(), nil)
		})
	}
}
