package mirror_test

// These tests give the mirror answers that cannot be true, say nothing, come slowly or do not come.

import (
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func TestAnEmptyAnswerBelowTheEndIsNoEvidence(t *testing.T) {
	source, dr := startPair(t)
	source.write(numbered(20)...)
	dr.follow(source.endpoint)
	dr.FailOver(t, "dr", "t")
	dr.write("drill")
	var emptyAnswers atomic.Int32
	source.script(func(offset int64, _ *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool {
		p.HighWatermark = 20
		return offset >= 0 && offset < 20 && emptyAnswers.Add(-1) >= 0
	})
	emptyAnswers.Store(1 << 30)
	refused(t, errOf(dr.add(source.endpoint, admin.AddOptions{Truncate: true, DryRun: true})), "neither records nor an error")
	emptyAnswers.Store(2)
	equal(t, "cut", dr.failBack(source.endpoint), [2]int64{20, 1})
	emptyAnswers.Store(2)
	equal(t, "differences", len(dr.verifyDifferences()), 0)
}

func TestOffsetsThatContradictEachOtherAreNeverBelieved(t *testing.T) {
	shift := func(batches []byte, index int, by int64) {
		b := slices.Collect(batch.All(batches))[index]
		b.SetBaseOffset(b.BaseOffset() + by)
	}
	for name, spoil := range map[string]func(*kmsg.FetchResponseTopicPartition){
		"a batch beyond the high watermark": func(p *kmsg.FetchResponseTopicPartition) { shift(p.RecordBatches, 3, 64) },
		"batches out of order":              func(p *kmsg.FetchResponseTopicPartition) { shift(p.RecordBatches, 1, 2) },
		"a start beyond the high watermark": func(p *kmsg.FetchResponseTopicPartition) { p.LogStartOffset = 64 },
		"a gap in a topic that is not compacted": func(p *kmsg.FetchResponseTopicPartition) {
			p.RecordBatches = slices.Collect(batch.All(p.RecordBatches))[0]
			shift(p.RecordBatches, 0, 2)
		},
	} {
		t.Run(name, func(t *testing.T) {
			source, dr := startPair(t)
			source.write("a", "b", "c", "d")
			log := source.read("t", 0)
			var served atomic.Bool
			source.script(func(offset int64, _ *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool {
				p.HighWatermark = log.end
				p.RecordBatches = slices.Clone(log.batches)
				spoil(p)
				return offset == 0 && !served.Swap(true)
			})
			dr.follow(source.endpoint)
			equal(t, "the answer was served", served.Load(), true)
			dr.sameAs(source.endpoint, "t", 1)
		})
	}
}

func TestAGapThatTheSourceInsistsOnIsACauseUntilItIsAcknowledged(t *testing.T) {
	source, dr := startPair(t)
	source.write("a", "b", "c")
	all := slices.Collect(batch.All(source.read("t", 0).batches))
	source.script(func(offset int64, _ *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool {
		p.HighWatermark = 3
		p.RecordBatches = slices.Concat(all[0], all[2])
		return offset == 0
	})
	dr.follow(source.endpoint)
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseLost), "lacks offsets 1 to 1")
	dr.resume(admin.ResumeOptions{})
	p := dr.AwaitCaughtUp(t)[0]
	equal(t, "causes and lost ranges", [2]int{len(p.Causes), len(p.LostRanges)}, [2]int{0, 1})
}

func TestALogThatEndsInOffsetsWithoutRecordsIsCaughtUpWithAndPromoted(t *testing.T) {
	source, dr := startPair(t)
	source.write("a", "b", "c", "hidden", "hidden")
	visible := slices.Collect(batch.All(source.read("t", 0).batches))[:3]
	source.script(func(offset int64, _ *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool {
		time.Sleep(5 * time.Millisecond) // In place of a poll.
		p.HighWatermark = 5
		for _, b := range visible {
			if offset >= 0 && b.EndOffset() > offset {
				p.RecordBatches = append(p.RecordBatches, b...)
			}
		}
		return true
	})
	dr.follow(source.endpoint)
	dr.restart()
	dr.awaitHealthy()
	equal(t, "differences", len(dr.verifyDifferences()), 0)
	equal(t, "last mirrored offset", dr.mustPromote().Topics[0].Receipts[0].LastMirroredOffset, 4)
	dr.holds("a", "b", "c")
}

func TestASourceBeforeMetadata9IsSentNoLeaderEpoch(t *testing.T) {
	source, dr := startPair(t, kafka21())
	source.write("a")
	var sentEpoch atomic.Bool
	source.ControlKey(kmsg.Fetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		for _, topic := range r.(*kmsg.FetchRequest).Topics {
			sentEpoch.CompareAndSwap(false, topic.Partitions[0].CurrentLeaderEpoch >= 0)
		}
		return nil, nil, false
	})
	dr.follow(source.endpoint)
	equal(t, "an epoch was sent", sentEpoch.Load(), false)
}

func TestAPreferredReadReplicaIsFollowed(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.NumBrokers(2), kfake.SeedTopics(1, "t"))
	dr := startNode(t, 1)
	source.write("a")
	log := source.read("t", 0)
	leader := source.LeaderFor("t", 0)
	source.script(func(offset int64, _ *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool {
		time.Sleep(5 * time.Millisecond) // In place of a poll.
		p.HighWatermark = 1
		if source.CurrentNode() == leader {
			p.PreferredReadReplica = 1 - leader
		} else if offset == 0 {
			p.RecordBatches = log.batches
		}
		return true
	})
	dr.follow(source.endpoint)
	dr.holds("a")
	equal(t, "differences", len(dr.verifyDifferences()), 0)
}

func TestASlowAnswerIsNoSilence(t *testing.T) {
	source, dr := startPair(t)
	source.write(strings.Repeat("v", 300_000))
	dr.Mirror(t, "dr", source.addrs)
	dr.alter("request.timeout.ms=1000", "replica.socket.timeout.ms=1000")
	dr.SlowLink(0, 150_000, source.addrs...)
	must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	dr.AwaitCaughtUp(t)
	equal(t, "differences", len(dr.verifyDifferences()), 0)
}

func TestANewSourceLeaderIsFoundWhileTheOldOneIsSilent(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.NumBrokers(3), kfake.SeedTopics(1, "t"))
	dr := startNode(t, 1)
	dr.Mirror(t, "dr", source.addrs)
	// So that no timeout and no periodic sync stands in for looking.
	dr.alter("request.timeout.ms=600000", "replica.socket.timeout.ms=600000", "mirror.metadata.refresh.interval.ms=600000")
	must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	dr.AwaitCaughtUp(t)
	old := source.LeaderFor("t", 0)
	dr.BlackholeLink(source.addrs[old])
	ok(t, source.MoveTopicPartition("t", 0, (old+1)%3))
	source.write("a")
	dr.AwaitCaughtUp(t)
	dr.holds("a")
}

func TestALeaderThatNoOtherBrokerConfirmsProtectsNothing(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.NumBrokers(2), kfake.SeedTopics(1, "t"))
	dr := startNode(t, 1, "mirror.metadata.refresh.interval.ms=100")
	dr.follow(source.endpoint)
	dr.CutLink(source.addrs[1-source.LeaderFor("t", 0)])
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseUnreachable), "no other broker")
	dr.Await(t, func(p admin.Partition) bool { return p.RPO > time.Second })
	dr.HealLinks()
	dr.awaitHealthy()
}

func TestNewPartitionsAndAReturningSourceWaitForNoPeriodicSync(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	dr := startNode(t, 1, "mirror.metadata.refresh.interval.ms=600000")
	dr.follow(source.endpoint)
	syncs := func(failing bool) func() bool {
		return func() bool {
			all := must(dr.Admin.Describe(t.Context(), "dr"))(t).Syncs
			return len(all) > 0 && !slices.ContainsFunc(all, func(s admin.Sync) bool { return len(s.Causes) > 0 != failing })
		}
	}
	dr.CutLink(source.addrs...)
	dr.alter("mirror.groups.exclude=x") // That starts a round.
	eventually(t, "sync fails", syncs(true))
	dr.HealLinks()
	eventually(t, "sync works", syncs(false))
	ok(t, must(source.adm.UpdatePartitions(t.Context(), 3, "t"))(t).Error())
	eventually(t, "the partitions are here", func() bool { return len(dr.AwaitCaughtUp(t)) == 3 })
}
