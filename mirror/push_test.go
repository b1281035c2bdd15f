package mirror_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/batch"
)

func TestAPushKeepsOffsetsAndItsPromotionMovesTheTopic(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1), startNode(t, 1)
	n.create("t", 2, "retention.ms=123456789", "message.timestamp.type=LogAppendTime")
	n.fill("t", 0, "trimmed", 5)
	n.trimTo(4)
	n.transact(kgo.TryAbort, "aborted")
	n.transact(kgo.TryCommit, "committed")
	n.commitAt("app", "t", 7, -1)
	n.createPush(home.endpoint)

	forecast := must(n.addPush(admin.AddOptions{DryRun: true}))(t)
	equal(t, "filler", [2]int64{forecast.Topics[0].Forecast.FillerOffsets, forecast.Topics[0].Forecast.MarkerOffsets}, [2]int64{7, 3})
	refused(t, errors.New(strings.Join(forecast.Warnings, "")), "lookup by time", ": t")
	equal(t, "topics on the target after a dry run", len(must(home.adm.ListTopics(t.Context()))(t)), 0)

	must(n.addPush(admin.AddOptions{}))(t)
	n.write("live")
	must(n.adm.UpdatePartitions(t.Context(), 3, "t"))(t)
	n.verifies("home")
	receipts := n.promotePush().Topics[0].Receipts
	equal(t, "receipts", []int64{receipts[0].LastMirroredOffset, receipts[2].LastMirroredOffset}, []int64{9, -1})
	home.holdsAt("4:trimmed4", "7:committed", "9:live")
	ours := recordsOf(t, n.read("t", 0).batches)
	equal(t, "the timestamp", recordsOf(t, home.read("t", 0).batches)[2].Timestamp, ours[len(ours)-1].Timestamp)
	equal(t, "the group's offset", home.offsetsOf("app")["t"], 7)
	equal(t, "retention", home.setting("t", "retention.ms"), "123456789")
	equal(t, "the type of timestamps", home.setting("t", "message.timestamp.type"), "LogAppendTime")
	refused(t, n.send(batchOf(batch.NoProducer(), "stray")), "has moved it")
	equal(t, "a second promotion is unchanged", n.promotePush().Topics[0].Unchanged, true)

	must(n.Admin.Delete(t.Context(), "home"))(t)
	equal(t, "a promotion in the deleted mirror is unchanged", n.promotePush().Topics[0].Unchanged, true)
	must(n.Admin.Remove(t.Context(), "home", topicT, admin.RemoveOptions{}))(t)
	n.write("reopened")
}

func TestGoingHomeAndStandingByAgain(t *testing.T) {
	for name, tc := range map[string]struct {
		opts []kfake.Opt
		tail []string
	}{
		"from the prefix that the source has":      {},
		"after an uncopied tail":                   {tail: []string{"never copied", "nor this"}},
		"after an uncopied tail, with no topic id": {opts: []kfake.Opt{kafka21()}, tail: []string{"never copied", "nor this"}},
	} {
		t.Run(name, func(t *testing.T) {
			source, n := startPair(t, tc.opts...)
			source.write("a", "b")
			n.follow(source.endpoint)
			n.createPush(source.endpoint)
			refused(t, errOf(n.addPush(admin.AddOptions{})), "pulls it from the target")
			n.FailOver(t, "dr", "t")
			source.write(tc.tail...)
			n.transact(kgo.TryCommit, "c")
			n.write("d")

			if len(tc.tail) > 0 {
				refused(t, errOf(n.addPush(admin.AddOptions{})), "2 record(s) that are not here", "--recreate")
				must(n.addPush(admin.AddOptions{Recreate: true, DryRun: true}))(t)
				source.holds("a", "b", "never copied", "nor this")
			}
			must(n.addPush(admin.AddOptions{Recreate: true}))(t)
			equal(t, "saved", n.saved(), tc.tail)
			refused(t, errOf(n.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{})), "is pushing it to the source")
			n.promotePush()
			home := connect(t, source.addrs)
			home.holdsAt("0:a", "1:b", "2:c", "4:d")
			must(n.Admin.Delete(t.Context(), "home"))(t)

			n.follow(home)
			n.restart() // The last batch here is not the source's, which must not pass for a fork.
			n.AwaitCaughtUp(t, "t")
			home.write("e")
			n.AwaitCaughtUp(t, "t")
			n.holdsAt("0:a", "1:b", "2:c", "4:d", "5:e")
			n.verifies("dr")
			equal(t, "saved in the end", n.saved(), tc.tail)
		})
	}
}

func TestStandingByAgainCutsNothingUnasked(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1), startFake(t)
	n.create("t", 1)
	n.write("a")
	n.push(home.endpoint)
	n.promotePush()
	must(n.Admin.Remove(t.Context(), "home", topicT, admin.RemoveOptions{}))(t)
	must(n.Admin.Delete(t.Context(), "home"))(t)
	n.write("written here")
	home.write("written there")
	n.Mirror(t, "dr", home.addrs)
	refused(t, errOf(n.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{})), "1 record(s) here would be cut")
	must(n.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{Truncate: true}))(t)
	n.AwaitCaughtUp(t, "t")
	n.holds("a", "written there")
}

func TestAPushThroughThisClusterPromotesThePullFirst(t *testing.T) {
	source, n := startPair(t)
	target := startFake(t, kfake.ClusterID("target"))
	source.write("a")
	n.follow(source.endpoint)
	n.push(target.endpoint)
	source.write("b")
	source.commitAt("app", "t", 1, -1)
	refused(t, errors.New(strings.Join(n.promotePush().Warnings, "")), `mirror "dr" has been promoted first`)
	target.holds("a", "b")
	equal(t, "the group's offset", target.offsetsOf("app")["t"], 1)
	refused(t, n.send(batchOf(batch.NoProducer(), "stray")), "has moved it")
}

func TestAForeignWriteStopsAPushUntilItIsRecreated(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1), startFake(t)
	n.create("t", 1)
	n.write("a")
	n.push(home.endpoint)
	home.write("foreign")
	refused(t, n.awaitPushCause("target-differs"), "another producer", "offset 1")
	n.write("b", "c")
	refused(t, errOf(n.Admin.Resume(t.Context(), "home", topicT, admin.ResumeOptions{})), "have failed")
	refused(t, errOf(n.Admin.Promote(t.Context(), "home", topicT, admin.PromoteOptions{})), "not promoted", "another producer")
	v := must(n.Admin.Verify(t.Context(), "home", topicT, admin.VerifyOptions{}))(t)
	if !slices.ContainsFunc(v.Differences, func(d admin.Difference) bool { return d.Offset == 1 }) {
		t.Fatalf("verify found %+v", v.Differences)
	}
	home.holds("a", "foreign")

	must(n.addPush(admin.AddOptions{Recreate: true}))(t)
	n.promotePush()
	connect(t, home.addrs).holds("a", "b", "c")
	equal(t, "saved", n.saved(), []string{"foreign"})
	if got := home.setting("t", "retention.ms"); got == "-1" {
		t.Error("the target has kept the retention of a push")
	}
}

func TestAnAnswerWithTheWrongOffsetStopsAPush(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1), startFake(t)
	n.create("t", 1)
	n.push(home.endpoint)
	home.ControlKey(kmsg.Produce.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		resp := req.ResponseKind().(*kmsg.ProduceResponse)
		asked := req.(*kmsg.ProduceRequest).Topics[0]
		partitions := []kmsg.ProduceResponseTopicPartition{{BaseOffset: 3}}
		resp.Topics = []kmsg.ProduceResponseTopic{{Topic: asked.Topic, TopicID: asked.TopicID, Partitions: partitions}}
		return resp, nil, true
	})
	n.write("a")
	refused(t, n.awaitPushCause("target-differs"), "offset 0 at 3")
}

func TestWritesResumeIfAPushCannotBePromoted(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1), startFake(t)
	n.create("t", 1, "message.timestamp.type=LogAppendTime")
	n.write("a")
	n.push(home.endpoint)
	reader := n.client(kgo.ConsumerGroup("app"), kgo.ConsumeTopics("t"))
	consume(t, reader, 1)
	eventually(t, "the group to be named", func() bool {
		_, err := n.Admin.Promote(t.Context(), "home", topicT, admin.PromoteOptions{Timeout: 200 * time.Millisecond})
		refused(t, err)
		return strings.Contains(err.Error(), "still consume here")
	})
	ok(t, reader.CommitUncommittedOffsets(t.Context()))
	reader.Close()

	squatter := home.client(kgo.ConsumerGroup("app"), kgo.ConsumeTopics("t"), kgo.DisableAutoCommit())
	consume(t, squatter, 1)
	refused(t, errOf(n.Admin.Promote(t.Context(), "home", topicT, admin.PromoteOptions{})), "not promoted", "has members there")
	squatter.Close()
	n.write("b")
	n.promotePush()
	home.holds("a", "b")
	equal(t, "the group's offset", home.offsetsOf("app")["t"], 1)
}

func TestRetentionWaitsForAPushUpToItsLimit(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1, "log.retention.check.interval.ms=20"), startFake(t)
	n.create("t", 1)
	n.create("unheld", 1, "retention.ms=1")
	n.write("a")
	n.push(home.endpoint)
	must(n.Admin.Pause(t.Context(), "home", topicT, admin.PauseOptions{}))(t)
	n.write("b")
	ok(t, n.set("t", "retention.ms", "1"))
	for round := range int64(2) { // Retention has then passed over every log.
		n.fill("unheld", 0, "x", 1)
		eventually(t, "retention", func() bool { return n.read("unheld", 0).start > round })
	}
	if start := n.read("t", 0).start; start > 1 {
		t.Fatalf("the log starts at %d, although offset 1 has not been pushed", start)
	}
	home.holds("a")

	ok(t, n.Admin.Alter(t.Context(), "home", settings("mirror.push.max.hold.ms=1")))
	refused(t, n.awaitPushCause("hold-ended"), "mirror.push.max.hold.ms")
	eventually(t, "retention", func() bool { return n.read("t", 0).start == 2 })
	ok(t, errors.Join(n.set("t", "retention.ms", ""), n.Admin.Alter(t.Context(), "home", nil, "mirror.push.max.hold.ms")))
	must(n.Admin.Resume(t.Context(), "home", topicT, admin.ResumeOptions{}))(t)
	refused(t, n.awaitPushCause("records-lost"), "deleted here before they were pushed")
	n.write("c")
	dryRun := must(n.Admin.Promote(t.Context(), "home", topicT, admin.PromoteOptions{DryRun: true}))(t)
	refused(t, errors.New(strings.Join(dryRun.Warnings, "")), "the target lacks records of t")
	promoted := n.promotePush()
	refused(t, errors.New(strings.Join(promoted.Warnings, "")), "the target lacks records of t")
	equal(t, "the receipt's lost records", promoted.Topics[0].Receipts[0].LostRecords, 1)
	equal(t, "its guarantee", promoted.Topics[0].Receipts[0].Guarantee, admin.GuaranteeNone)
	home.holdsAt("0:a", "2:c")
}

func TestAPushDiscoversOnlyTopicsThatTheTargetLacks(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1, "mirror.metadata.refresh.interval.ms=50"), startFake(t, kfake.SeedTopics(1, "theirs"))
	n.create("theirs", 1)
	n.createPush(home.endpoint, "mirror.topics.include=t.*")
	n.create("t", 1)
	n.write("a")
	n.awaitPushed()
	home.holds("a")
	eventually(t, "the refusal", func() bool {
		return strings.Contains(fmt.Sprint(must(n.Admin.Describe(t.Context(), "home"))(t).Syncs), "theirs: mirror.topics.include selects it")
	})
	refused(t, errOf(n.Admin.Delete(t.Context(), "home")), "still pushes")
	refused(t, n.Admin.Alter(t.Context(), "home", settings("mirror.direction=pull")), "cannot be altered")

	equal(t, "retention during the push", home.setting("t", "retention.ms"), "-1")
	must(n.Admin.Remove(t.Context(), "home", topicT, admin.RemoveOptions{}))(t)
	equal(t, "retention after it", home.setting("t", "retention.ms"), n.setting("t", "retention.ms"))
	n.write("b")
	must(n.addPush(admin.AddOptions{}))(t)
	n.awaitPushed()
	home.holds("a", "b")
}

func TestAPromotionMakesOurGrantsAndRevocationsOnTheTarget(t *testing.T) {
	t.Parallel()
	n, home, unguarded := startAuthorizingNode(t, 1), startAuthorizingNode(t, 1), startNode(t, 1)
	grant := func(user string) *kadm.ACLBuilder {
		return kadm.NewACLs().Allow(user).AllowHosts("*").Topics("t").ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpRead)
	}
	granted := func(on *node, user string) bool {
		return len(must(on.adm.DescribeACLs(t.Context(), grant(user)))(t)[0].Described) > 0
	}
	home.create("t", 1)
	for _, user := range []string{"User:kept", "User:revoked-here", "User:revoked-there"} {
		must(home.adm.CreateACLs(t.Context(), grant(user)))(t)
	}
	n.follow(home.endpoint)
	must(n.Admin.Promote(t.Context(), "dr", topicT, admin.PromoteOptions{QuietPeriod: time.Millisecond}))(t)
	must(n.adm.DeleteACLs(t.Context(), grant("User:revoked-here")))(t)
	must(n.adm.CreateACLs(t.Context(), grant("User:new-here")))(t)
	must(home.adm.DeleteACLs(t.Context(), grant("User:revoked-there")))(t)
	must(home.adm.CreateACLs(t.Context(), grant("User:new-there")))(t)

	n.createPush(unguarded.endpoint)
	refused(t, errOf(n.addPush(admin.AddOptions{})), "the target has no authorizer")
	must(n.Admin.Delete(t.Context(), "home"))(t)
	n.push(home.endpoint)
	n.promotePush()
	for user, want := range map[string]bool{"kept": true, "new-here": true, "new-there": true, "revoked-here": false, "revoked-there": false} {
		equal(t, "the grant of "+user, granted(home, "User:"+user), want)
	}
}

func TestCreatingAPushNamesTheMissingGrant(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1), startFake(t)
	home.ControlKey(kmsg.WriteTxnMarkers.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		resp := req.ResponseKind().(*kmsg.WriteTxnMarkersResponse)
		resp.Markers = []kmsg.WriteTxnMarkersResponseMarker{{Topics: []kmsg.WriteTxnMarkersResponseMarkerTopic{{
			Topic:      req.(*kmsg.WriteTxnMarkersRequest).Markers[0].Topics[0].Topic,
			Partitions: []kmsg.WriteTxnMarkersResponseMarkerTopicPartition{{ErrorCode: kerr.ClusterAuthorizationFailed.Code}},
		}}}}
		return resp, nil, true
	})
	_, err := n.Admin.Create(t.Context(), "home", settings("mirror.direction=push", "bootstrap.servers="+home.addrs[0]), admin.CreateOptions{})
	refused(t, err, "ALTER on the cluster")
	equal(t, "topics left on the target", len(must(home.adm.ListTopics(t.Context()))(t)), 0)
	equal(t, "mirrors", len(must(n.Admin.List(t.Context()))(t)), 0)
}

func TestAPromotionWarnsOfRecordsThatOnlyTheTargetHasDeleted(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1), startFake(t)
	n.create("t", 1)
	n.write("a", "b")
	n.push(home.endpoint)
	home.trimTo(1)
	refused(t, errors.New(strings.Join(n.promotePush().Warnings, "")), "t-0 (1, and 0 here)")
}

func TestAPushIsThrottledAndShowsInTheMetricsAndOnThePage(t *testing.T) {
	t.Parallel()
	n, home := startWatched(t, "metrics.listener=127.0.0.1:0"), startFake(t)
	n.create("t", 1)
	n.push(home.endpoint, "mirror.throttled.rate=1")
	n.write(strings.Repeat("a", 100_000))
	eventually(t, "the first batch, which leaves the throttle in debt", func() bool { return home.read("t", 0).end == 1 })
	n.write("b")
	eventually(t, "a lag that has lasted", func() bool {
		metrics := n.metrics()
		return metrics["mirror_lag_records home"] == 1 && metrics["mirror_rpo_seconds home"] > 1 &&
			metrics["mirror_partitions home MIRRORING"] == 1
	})
	equal(t, "the target's end", home.read("t", 0).end, 1)
	ok(t, n.Admin.Alter(t.Context(), "home", nil, "mirror.throttled.rate"))
	n.awaitPushed()

	home.Close()
	eventually(t, "the cause", func() bool { return n.metrics()["mirror_unhealthy_partitions target-unreachable home"] == 1 })
	eventually(t, "the page", func() bool {
		resp := must(http.Get("http://" + n.MetricsAddr(1)))(t)
		defer func() { _ = resp.Body.Close() }()
		page := string(must(io.ReadAll(resp.Body))(t))
		return strings.Contains(page, "pushes to "+home.addrs[0]) && strings.Contains(page, "check the target and the network")
	})
}
