package mirror_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// join has a member of a group read a topic here, and never commit.
func (e *endpoint) join(group, topic string) *kgo.Client {
	client := e.client(kgo.ConsumerGroup(group), kgo.ConsumeTopics(topic), kgo.DisableAutoCommit())
	consume(e.t, client, 1)
	return client
}

func TestAGroupThatIsActiveHereOnAnotherTopicStillGetsItsOffset(t *testing.T) {
	source, dr := startPair(t)
	source.fill("t", 0, "v", 100)
	dr.create("moved", 1)
	dr.fill("moved", 0, "v", 1)
	dr.follow(source.endpoint)
	dr.join("g", "moved")
	source.commitAt("g", "t", 90, -1)
	dr.mustPromote()
	equal(t, "offset", dr.offsetsOf("g")["t"], 90)
}

func TestPromoteRefusesAnOffsetThatItCannotWrite(t *testing.T) {
	source, dr := startPair(t)
	source.fill("t", 0, "v", 100)
	dr.follow(source.endpoint)
	member := dr.join("g", "t")
	source.commitAt("g", "t", 90, -1)
	dr.refusesPromote(`group "g": its members here read t`)
	member.Close()
	dr.mustPromote()
	equal(t, "offset", dr.offsetsOf("g")["t"], 90)
}

func TestAGroupThatIsDeletedOnTheSourceGoesButNotOneThatIsOnlyHidden(t *testing.T) {
	source, dr := syncingPair(t)
	source.commitAt("deleted", "t", 1, -1)
	source.commitAt("hidden", "t", 2, -1)
	dr.awaitOffset("deleted", 1)
	dr.awaitOffset("hidden", 2)
	dr.commitAt("ours", "t", 3, -1)
	ok(t, must(source.adm.DeleteGroup(t.Context(), "deleted"))(t).Err)
	eventually(t, "the group goes", func() bool { return len(dr.offsetsOf("deleted")) == 0 })

	source.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.OffsetFetch}, Err: kerr.GroupAuthorizationFailed, Count: -1})
	source.ControlKey(kmsg.ListGroups.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		return r.ResponseKind(), nil, true
	})
	eventually(t, "sync says that it cannot tell", func() bool {
		return strings.Contains(fmt.Sprint(must(dr.Admin.Describe(t.Context(), "dr"))(t).Syncs), "confirm that groups were deleted")
	})
	equal(t, "offsets", []int64{dr.offsetsOf("hidden")["t"], dr.offsetsOf("ours")["t"]}, []int64{2, 3})
}

func TestPromoteAndVerifySayThatGroupsMayBeHidden(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	source.commitAt("seen", "t", 1, -1)
	dr.follow(source.endpoint)
	equal(t, "warnings", must(dr.Admin.Verify(t.Context(), "dr", topicT, admin.VerifyOptions{}))(t).Notes, nil)
	source.ControlKey(kmsg.DescribeCluster.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		return &kmsg.DescribeClusterResponse{Version: r.GetVersion(), EndpointType: 1}, nil, true
	})
	verified := must(dr.Admin.Verify(t.Context(), "dr", topicT, admin.VerifyOptions{}))(t)
	for _, warnings := range [][]string{verified.Notes, dr.mustPromote().Warnings} {
		refused(t, errors.New(fmt.Sprint(warnings)), "may be partial", "1 group(s)")
	}
}

func TestPromoteWaitsForAnOffsetThatATransactionHolds(t *testing.T) {
	home, dr := startTwo(t)
	home.fill("t", 0, "v", 10)
	home.commitAt("g", "t", 1, -1)
	dr.follow(home.endpoint)
	id := must((&kmsg.InitProducerIDRequest{
		TransactionalID: new("id"), TransactionTimeoutMillis: 600_000, ProducerID: -1, ProducerEpoch: -1,
	}).RequestWith(t.Context(), home.kafka))(t)
	pending := must((&kmsg.TxnOffsetCommitRequest{
		TransactionalID: "id", Group: "g", ProducerID: id.ProducerID, ProducerEpoch: id.ProducerEpoch, Generation: -1,
		Topics: []kmsg.TxnOffsetCommitRequestTopic{{Topic: "t", Partitions: []kmsg.TxnOffsetCommitRequestTopicPartition{{Offset: 9}}}},
	}).RequestWith(t.Context(), home.kafka))(t)
	ok(t, kerr.ErrorForCode(pending.Topics[0].Partitions[0].ErrorCode))
	dr.refusesPromote("UNSTABLE_OFFSET_COMMIT")
	end := &kmsg.EndTxnRequest{TransactionalID: "id", ProducerID: id.ProducerID, ProducerEpoch: id.ProducerEpoch, Commit: true}
	ok(t, kerr.ErrorForCode(must(end.RequestWith(t.Context(), home.kafka))(t).ErrorCode))
	dr.mustPromote()
	equal(t, "offset", dr.offsetsOf("g")["t"], 9)
}

func (e *endpoint) placeShareGroup(group string, offset int64) {
	placed := must((&kmsg.AlterShareGroupOffsetsRequest{GroupID: group, Topics: []kmsg.AlterShareGroupOffsetsRequestTopic{
		{Topic: "t", Partitions: []kmsg.AlterShareGroupOffsetsRequestTopicPartition{{StartOffset: offset}}},
	}}).RequestWith(e.t.Context(), e.kafka))(e.t)
	ok(e.t, errors.Join(kerr.ErrorForCode(placed.ErrorCode), kerr.ErrorForCode(placed.Topics[0].Partitions[0].ErrorCode)))
}

func TestAShareGroupThatReadsCommittedRecordsDoesSoHere(t *testing.T) {
	home, dr := startTwo(t)
	producer := home.client(kgo.TransactionalID("id"))
	ok(t, errors.Join(producer.BeginTransaction(), producer.ProduceSync(t.Context(), recordOf("aborted")).FirstErr()))
	ok(t, producer.EndTransaction(t.Context(), kgo.TryAbort))
	home.write("committed")
	home.placeShareGroup("workers", 0)
	setting := kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: "share.isolation.level", Value: new("read_committed")}
	must(home.Request(t.Context(), 1, &kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{
		{ResourceType: 32, ResourceName: "workers", Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{setting}},
	}}))(t)
	dr.follow(home.endpoint)
	dr.mustPromote()
	equal(t, "values", consume(t, dr.client(kgo.ShareGroup("workers"), kgo.ConsumeTopics("t")), 1), []string{"committed"})
}

func TestAShareGroupWithNoLagIsAtTheEnd(t *testing.T) {
	source, dr := startPair(t)
	ok(t, source.send(batchOf(batch.NoProducer(), "a", "b", "c")))
	source.ControlKey(kmsg.ListGroups.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		groups := []kmsg.ListGroupsResponseGroup{{Group: "workers", GroupType: "share"}}
		return &kmsg.ListGroupsResponse{Version: r.GetVersion(), Groups: groups}, nil, true
	})
	source.ControlKey(kmsg.DescribeShareGroupOffsets.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		drained := []kmsg.DescribeShareGroupOffsetsResponseGroupTopicPartition{{StartOffset: 0, Lag: 0}}
		return &kmsg.DescribeShareGroupOffsetsResponse{Version: r.GetVersion(), Groups: []kmsg.DescribeShareGroupOffsetsResponseGroup{
			{GroupID: "workers", Topics: []kmsg.DescribeShareGroupOffsetsResponseGroupTopic{{Topic: "t", Partitions: drained}}},
		}}, nil, true
	})
	dr.follow(source.endpoint)
	dr.mustPromote()
	dr.write("d")
	equal(t, "values", consume(t, dr.client(kgo.ShareGroup("workers"), kgo.ConsumeTopics("t")), 1), []string{"d"})
}

func TestPromoteNamesATopicThatWasStoppedEarlierAndIsBehind(t *testing.T) {
	source, dr := startPair(t)
	dr.follow(source.endpoint)
	dr.FailOver(t, "dr", "t")
	dr.mustPromote()
	source.fill("t", 0, "v", 1000)
	refused(t, errOf(dr.promote(time.Millisecond, 0)), "t: it was removed", "1000 record(s)")
}

func TestPromoteEndsWithItsClient(t *testing.T) {
	source, dr := startPair(t)
	dr.follow(source.endpoint)
	var looks atomic.Int32
	source.ControlKey(kmsg.ListOffsets.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		looks.Add(1)
		return nil, nil, false
	})
	const quiet = time.Second
	ctx, interrupt := context.WithCancel(t.Context())
	go func() {
		for looks.Load() == 0 && t.Context().Err() == nil {
			time.Sleep(time.Millisecond)
		}
		interrupt()
	}()
	refused(t, errOf(dr.Admin.Promote(ctx, "dr", topicT, admin.PromoteOptions{QuietPeriod: quiet})))
	// This one outlasts the first's quiet period, and would be refused if the first went on to fail over.
	must(dr.Admin.Promote(t.Context(), "dr", topicT, admin.PromoteOptions{QuietPeriod: 2 * quiet, DryRun: true}))(t)
	dr.AwaitCaughtUp(t)
}

func TestAPausedMirrorIsNotHealthyAndItsSyncsAge(t *testing.T) {
	_, dr := syncingPair(t)
	dr.awaitSync()
	dr.pause()
	refused(t, dr.awaitCause(admin.Paused, mirrormsg.CausePaused), "--resume")
	dr.awaitNoSync()
}

// awaitNoSync waits until no kind of sync has succeeded for many refresh intervals of syncingPair.
func (n *node) awaitNoSync() {
	eventually(n.t, "the syncs age", func() bool {
		return !slices.ContainsFunc(must(n.Admin.Describe(n.t.Context(), "dr"))(n.t).Syncs, func(s admin.Sync) bool {
			return time.Since(time.UnixMilli(s.LastSuccessMillis)) < 500*time.Millisecond
		})
	})
}

func TestATopicThatTheSourceDeletedIsItsOwnCauseAndNotTheMirrorsRPO(t *testing.T) {
	source, dr := startPair(t)
	source.create("other", 1)
	dr.Mirror(t, "dr", source.addrs, "t", "other")
	dr.AwaitCaughtUp(t)
	ok(t, source.DeleteTopic("t"))
	_ = dr.awaitCause(admin.Failed, mirrormsg.CauseDeleted)
	equal(t, "t's RPO", must(dr.Admin.Describe(t.Context(), "dr", "t"))(t).Topics()[0].RPO, 0)
	_, err := dr.promote(time.Minute, 0)
	refused(t, err, "deleted on the source")
	equal(t, "the quiet period is blamed", strings.Contains(err.Error(), "quiet period"), false)
}

func TestAnOutageKeepsItsAgeThroughARestart(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.follow(source.endpoint)
	dr.CutLink(source.addrs...)
	_ = dr.awaitCause(admin.Mirroring, mirrormsg.CauseUnreachable)
	dr.Await(t, func(p admin.Partition) bool { return p.RPO > 500*time.Millisecond })
	restarted := time.Now().UnixMilli()
	dr.restart()
	_ = dr.awaitCause(admin.Mirroring, mirrormsg.CauseUnreachable)
	if since := must(dr.Admin.Describe(t.Context(), "dr"))(t).Partitions[0].Causes[0].SinceMillis; since >= restarted {
		t.Errorf("the outage is said to have begun %d ms after the restart", since-restarted)
	}
}

func TestAGroupThatWasDeletedDuringAFailoverDoesNotReturnWithTheFailback(t *testing.T) {
	t.Parallel()
	home := startNode(t, 1, "mirror.metadata.refresh.interval.ms=50")
	dr := startNode(t, 1, "mirror.metadata.refresh.interval.ms=50")
	home.create("t", 1)
	home.write("a", "b")
	home.commitAt("deleted", "t", 1, -1)
	dr.follow(home.endpoint)
	dr.awaitOffset("deleted", 1)
	dr.FailOver(t, "dr", "t")
	home.commitAt("never copied", "t", 2, -1)
	ok(t, must(dr.adm.DeleteGroup(t.Context(), "deleted"))(t).Err)

	home.failBack(dr.endpoint)
	eventually(t, "the group goes", func() bool { return len(home.offsetsOf("deleted")) == 0 })
	equal(t, "a group that the other cluster never had", home.offsetsOf("never copied"), map[string]int64{"t": 2})
}

func TestRecordsThatEveryGroupHadPassedAreReportedWithoutAnAlarm(t *testing.T) {
	for slowest, alarms := range map[int64]int{2: 1, 3: 0} {
		t.Run(fmt.Sprint("the slowest group is at ", slowest), func(t *testing.T) {
			source, dr := startPair(t)
			source.write("a")
			dr.follow(source.endpoint)
			dr.pause()
			source.write("b", "c")
			source.write("d")
			source.commitAt("fast", "t", 4, -1)
			source.commitAt("slow", "t", slowest, -1)
			ok(t, source.DeleteRecords("t", 0, 3))
			dr.resume(admin.ResumeOptions{})
			p := dr.AwaitCaughtUp(t)[0]
			equal(t, "lost ranges", len(p.LostRanges), 1)
			equal(t, "causes", len(p.Causes), alarms)
		})
	}
}
