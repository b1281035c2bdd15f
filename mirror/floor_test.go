package mirror_test

// These tests are about what waits for the floor, and what does not hold it.

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// lagOutput mirrors "t" and "out", and then keeps "out" from being fetched until the fault is removed.
func lagOutput(source *fake, dr *node) *kfake.FaultHandle {
	t := dr.t
	dr.Mirror(t, "dr", source.addrs, "t", "out")
	dr.AwaitCovered(t, dr.AwaitCaughtUp(t))
	fault := source.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Topic: "out", Err: kerr.KafkaStorageError, Count: -1})
	source.fill("out", 0, "v", 1)
	dr.Await(t, func(p admin.Partition) bool { return len(p.Causes) > 0 }, "out")
	return fault
}

// awaitRounds waits for some rounds of sync, in which what does not wait for the floor has its chance.
func (n *node) awaitRounds(rounds int) {
	for range rounds {
		since := time.Now().UnixMilli()
		eventually(n.t, "a round of sync", func() bool {
			return slices.ContainsFunc(must(n.Admin.Describe(n.t.Context(), "dr"))(n.t).Syncs, func(s admin.Sync) bool {
				return s.Kind == "topics" && s.LastSuccessMillis > since
			})
		})
	}
}

func (n *node) planIsHeld(words string) bool {
	return slices.ContainsFunc(must(n.Admin.Describe(n.t.Context(), "dr"))(n.t).Syncs, func(s admin.Sync) bool {
		return slices.ContainsFunc(s.Causes, func(c admin.Cause) bool {
			return c.Kind == mirrormsg.CausePlanHeld && strings.Contains(c.Message, words)
		})
	})
}

func TestOffsetsAndTheLogsStartWaitForOutputThatLagsUntilItsTimeIsUp(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t", "out"))
	dr := startNode(t, 1, "mirror.metadata.refresh.interval.ms=50")
	source.write("a")
	source.write("b")
	source.write("c")
	source.commitAt("g", "t", 1, -1)
	dr.follow(source.endpoint)
	dr.awaitOffset("g", 1)
	fault := lagOutput(source, dr)

	source.commitAt("g", "t", 3, -1)
	ok(t, must(source.adm.DeleteRecords(t.Context(), kadm.Offsets{"t": {0: {Topic: "t", At: 2}}}))(t).Error())
	source.write("d")
	dr.Await(t, func(p admin.Partition) bool { return p.StartHeld }, "t")
	dr.awaitRounds(10)
	equal(t, "offsets", dr.offsetsOf("g"), map[string]int64{"t": 1})
	dr.holds("a", "b", "c", "d")

	dr.alter("mirror.failover.max.lag.ms=1")
	dr.awaitOffset("g", 3)
	dr.AwaitCaughtUp(t, "t")
	dr.holds("c", "d")
	equal(t, "a cause names the topic", dr.planIsHeld("no longer wait for out-0"), true)
	equal(t, "topics that are not covered", dr.plan().Joining, []string{"out"})

	fault.Remove()
	dr.AwaitCovered(t, dr.AwaitCaughtUp(t))
	equal(t, "the cause stays", dr.planIsHeld(""), false)
}

// watchFetchesAt fetches "t" from an offset again and again. What it returns ends that, and counts the answers of OFFSET_OUT_OF_RANGE.
func (n *node) watchFetchesAt(offset int64) (refusals func() int) {
	ctx, cancel := context.WithCancel(n.t.Context())
	req := kmsg.NewPtrFetchRequest()
	partition := kmsg.NewFetchRequestTopicPartition()
	partition.FetchOffset = offset
	id := must(n.adm.ListTopics(ctx, "t"))(n.t)["t"].ID
	req.Topics = []kmsg.FetchRequestTopic{{Topic: "t", TopicID: id, Partitions: []kmsg.FetchRequestTopicPartition{partition}}}
	count := 0
	var fetching sync.WaitGroup
	fetching.Go(func() {
		for ctx.Err() == nil {
			resp, err := req.RequestWith(ctx, n.kafka.Broker(1))
			if err == nil && len(resp.Topics) > 0 && resp.Topics[0].Partitions[0].ErrorCode == kerr.OffsetOutOfRange.Code {
				count++
			}
		}
	})
	return func() int {
		cancel()
		fetching.Wait()
		return count
	}
}

func TestATopicWithTransactionsIsNeverGivenUpAndTheRPOShowsTheRollback(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t", "out"))
	dr := startNode(t, 1, "mirror.metadata.refresh.interval.ms=50")
	producer := source.client(kgo.TransactionalID("id"))
	transfer := func(value string) {
		ok(t, producer.BeginTransaction())
		ok(t, producer.ProduceSync(t.Context(), recordOf(value), &kgo.Record{Topic: "out"}).FirstErr())
		ok(t, producer.EndTransaction(t.Context(), kgo.TryCommit))
	}
	transfer("kept")
	lagOutput(source, dr)
	dr.alter("mirror.failover.max.lag.ms=1")
	transfer("dropped")
	committed := time.Now()
	source.write("behind it")
	dr.awaitRounds(25)
	asked := time.Now()
	p := dr.Await(t, func(p admin.Partition) bool { return p.DestinationOffset == 5 }, "t")[0]
	if p.RPO < asked.Sub(committed)-time.Millisecond {
		t.Errorf("the RPO is %v, and a commit of %v ago would be rolled back", p.RPO, asked.Sub(committed))
	}
	further := startNode(t, 1)
	further.follow(dr.endpoint)
	refusals := dr.watchFetchesAt(5)
	equal(t, "receipts", dr.FailOver(t, "dr", "t").Topics[0].Receipts, []admin.Receipt{
		{LastMirroredOffset: 2, LostRecords: 2, AbortedTransactions: 1, RolledBackRecords: 2, Guarantee: admin.GuaranteeWholeTransactions},
	})
	equal(t, "times that a consumer at the old end was sent to reset its offset", refusals(), 0)
	refused(t, further.awaitCause(admin.Failed, mirrormsg.CauseFork), "offset 3")
	dr.write("new")
	equal(t, "committed values", dr.committed(2), []string{"kept", "new"})
	saved := dr.saved()
	equal(t, "both are saved", slices.Contains(saved, "dropped") && slices.Contains(saved, "behind it"), true)
}

func TestAnOpenTransactionDoesNotHoldOtherGroupsOffsets(t *testing.T) {
	t.Parallel()
	source := startNode(t, 1)
	dr := startNode(t, 1, "mirror.metadata.refresh.interval.ms=50")
	source.create("t", 1)
	source.write("a")
	dr.follow(source.endpoint)
	producer := source.client(kgo.TransactionalID("id"), kgo.TransactionTimeout(10*time.Minute))
	ok(t, producer.BeginTransaction())
	ok(t, producer.ProduceSync(t.Context(), recordOf("open")).FirstErr())
	dr.AwaitCaughtUp(t)
	for _, offset := range []int64{0, 1} {
		source.commitAt("g", "t", offset, -1)
		dr.awaitOffset("g", offset)
	}
}

func TestOffsetsComeFromTheSourcesLogBetweenPolls(t *testing.T) {
	t.Parallel()
	source := startNode(t, 1)
	dr := startNode(t, 1, "mirror.metadata.refresh.interval.ms=3600000", "mirror.groups.sync.interval.ms=3600000")
	source.create("t", 1)
	source.write("a", "b", "c")
	source.commitAt("g", "t", 1, -1)
	dr.mirrorWith(source.endpoint, topicT, "mirror.groups.exclude=other")
	dr.awaitGuarantee(admin.GuaranteeExactlyOnce)
	source.commitAt("other", "t", 2, -1)
	source.commitAt("g", "t", 2, -1)
	dr.awaitOffset("g", 2)
	equal(t, "a group that is excluded", len(dr.offsetsOf("other")), 0)

	source.restart()
	source.commitAt("g", "t", 3, -1)
	dr.awaitOffset("g", 3)
}

func TestACopyOfACopyAndAPausedTopicAreNotCovered(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	middle, dr := startNode(t, 1), startNode(t, 1)
	middle.follow(source.endpoint)
	middle.create("own", 1)
	middle.create("paused", 1)
	dr.Mirror(t, "dr", middle.addrs, "t", "own", "paused")
	must(dr.Admin.Pause(t.Context(), "dr", []string{"paused"}, admin.PauseOptions{}))(t)
	eventually(t, "the plan covers one topic", func() bool {
		plan := dr.plan()
		return slices.Equal(plan.Uncovered, []string{"paused", "t"}) && len(plan.Joining) == 0
	})
	wantLine(t, dr.plan().Notes, "the source is itself mirroring t")
	eventually(t, "a failover would claim nothing for the others", func() bool {
		var covered []string
		for _, topic := range must(dr.Admin.Remove(t.Context(), "dr", allTopics, admin.RemoveOptions{DryRun: true}))(t).Topics {
			if topic.Receipts[0].Guarantee != admin.GuaranteeNone {
				covered = append(covered, topic.Topic)
			}
		}
		return slices.Equal(covered, []string{"own"})
	})
}

func TestACommitBehindTheCutIsWrittenAgain(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	source, dr := startNode(t, 1), startNode(t, 1)
	source.create("t", 1)
	source.create("out", 1)
	dr.Mirror(t, "dr", source.addrs, "t", "out")
	dr.AwaitCovered(t, dr.AwaitCaughtUp(t))
	begin := func(id string, records ...*kgo.Record) *kgo.Client {
		producer := source.client(kgo.TransactionalID(id), kgo.TransactionTimeout(10*time.Minute))
		ok(t, producer.BeginTransaction())
		ok(t, producer.ProduceSync(ctx, records...).FirstErr())
		return producer
	}
	whole := begin("whole", recordOf("kept"))
	id, epoch, err := begin("half", recordOf("dropped"), &kgo.Record{Topic: "out"}).ProducerID(ctx)
	ok(t, err)
	// Its coordinator gets one marker out, and never the other.
	marker := kmsg.WriteTxnMarkersRequestMarker{
		ProducerID: id, ProducerEpoch: epoch + 1, Committed: true,
		Topics: []kmsg.WriteTxnMarkersRequestMarkerTopic{{Topic: "t", Partitions: []int32{0}}},
	}
	must(source.Request(ctx, 1, &kmsg.WriteTxnMarkersRequest{Markers: []kmsg.WriteTxnMarkersRequestMarker{marker}}))(t)
	ok(t, whole.EndTransaction(ctx, kgo.TryCommit))
	eventually(t, "the plan keeps one of the two", func() bool {
		dryRun := must(dr.Admin.Remove(ctx, "dr", topicT, admin.RemoveOptions{DryRun: true}))(t)
		return dr.endOf("t") == 4 && dryRun.Topics[0].Receipts[0].LostRecords == 2 && dryRun.Topics[0].Receipts[0].RolledBackRecords == 1
	})
	ok(t, source.Kill(1))
	dr.FailOver(t, "dr", allTopics...)
	dr.write("new")
	equal(t, "committed values", dr.committed(2), []string{"kept", "new"})
	equal(t, "offsets after the cut, of a COMMIT, an ABORT and the new record", recordsAfter(dr.endpoint, "t", 0, 1), []int64{4, 5, 6})
}
