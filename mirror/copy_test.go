package mirror_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func TestCopyHasTheSourcesIDOffsetsAndBytes(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.NumBrokers(3), kfake.SeedTopics(6, "t")), startNode(t, 1, "mirror.num.replica.fetchers=2")
	produce := func() {
		for i, codec := range []kgo.CompressionCodec{kgo.NoCompression(), kgo.GzipCompression(), kgo.SnappyCompression(), kgo.Lz4Compression(),
			kgo.ZstdCompression()} {
			r := recordOf(strings.Repeat("compressible ", 100))
			r.Partition = int32(i)
			ok(t, source.client(kgo.ProducerBatchCompression(codec)).ProduceSync(t.Context(), r).FirstErr())
		}
	}
	produce()
	dr.follow(source.endpoint)
	produce()
	partitions := dr.AwaitCaughtUp(t)
	dr.sameAs(source.endpoint, "t", 6)
	equal(t, "topic id", [16]byte(must(dr.adm.ListTopics(t.Context(), "t"))(t)["t"].ID), source.TopicInfo("t").TopicID)
	equal(t, "offsets", []int64{partitions[0].SourceOffset, partitions[0].DestinationOffset, partitions[5].SourceOffset}, []int64{2, 2, 0})
}

func TestMirroredTopicIsReadOnly(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.follow(source.endpoint)
	refused(t, dr.send(batchOf(batch.NoProducer(), "x")), "POLICY_VIOLATION", `mirror "dr"`)
	var offsets kadm.Offsets
	offsets.AddOffset("t", 0, 1, -1)
	for what, err := range map[string]error{
		"DeleteRecords":    must(dr.adm.DeleteRecords(t.Context(), offsets))(t).Error(),
		"DeleteTopics":     errOf(dr.adm.DeleteTopic(t.Context(), "t")),
		"CreatePartitions": must(dr.adm.UpdatePartitions(t.Context(), 2, "t"))(t).Error(),
		"a synced setting": dr.set("t", "retention.ms", "5"),
	} {
		if !errors.Is(err, kerr.PolicyViolation) {
			t.Errorf("%s: got %v, want POLICY_VIOLATION", what, err)
		}
	}
	if dr.set("t", "mirror.name", "") == nil || dr.set("t", "mirror.name", "other") == nil {
		t.Error("a client changed mirror.name")
	}
	ok(t, dr.set("t", "min.insync.replicas", "1"))
	equal(t, "mirror.name", dr.setting("t", "mirror.name"), "dr")
	dr.holds("a")
}

func TestFiveMegabyteRecordIsCopiedAndRead(t *testing.T) {
	source, dr := startPair(t)
	ok(t, source.set("t", "max.message.bytes", "8000000"))
	source.write("small", strings.Repeat("x", 5<<20), "after")
	dr.follow(source.endpoint)
	if got := consume(t, dr.client(kgo.ConsumeTopics("t")), 3); len(got[1]) != 5<<20 || got[2] != "after" {
		t.Errorf("read %d bytes, then %q", len(got[1]), got[2])
	}
}

func TestOldRecordsOfACompactedTopicOutliveOurDefaults(t *testing.T) {
	t.Parallel()
	source := startFake(t)
	dr := startNode(t, 1, "log.retention.ms=1", "log.roll.ms=1", "log.retention.check.interval.ms=5")
	source.create("t", 1, "cleanup.policy=compact")
	old := recordOf("k=old")
	old.Timestamp = epoch.AddDate(0, -1, 0)
	ok(t, source.kafka.ProduceSync(t.Context(), old).FirstErr())
	dr.follow(source.endpoint)
	equal(t, "what retention would delete", dr.FailOver(t, "dr", "t").Topics[0].Receipts[0].ExpiringRecords, 0)
	dr.awaitRetentionRun()
	dr.holds("k=old")
}

// awaitRetentionRun returns once retention has emptied a topic of its own, on a broker that checks often.
func (n *node) awaitRetentionRun() {
	n.create("canary", 1, "retention.ms=1", "segment.ms=1")
	for round := range int64(2) { // The first pass may have begun before the call.
		n.fill("canary", 0, "c", 1)
		eventually(n.t, "retention", func() bool { return n.read("canary", 0).start > round })
	}
}

func TestCopyOfALostSourceDoesNotDrainAway(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t), startNode(t, 1, "log.retention.check.interval.ms=5")
	source.create("t", 1, "segment.ms=1")
	source.write("a", "b")
	dr.follow(source.endpoint)
	// So that kfake deletes nothing itself.
	source.ControlKey(kmsg.DescribeConfigs.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		return &kmsg.DescribeConfigsResponse{Version: req.GetVersion(), Resources: []kmsg.DescribeConfigsResponseResource{{
			ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: "t", Configs: []kmsg.DescribeConfigsResponseResourceConfig{
				{Name: "retention.ms", Value: new("1")}, {Name: "segment.ms", Value: new("1"), Source: kmsg.ConfigSourceDynamicTopicConfig},
			},
		}}}, nil, true
	})
	dr.alter("mirror.metadata.refresh.interval.ms=20")
	dr.awaitSetting("t", "retention.ms", "1")
	source.Close()
	dr.awaitRetentionRun()
	dr.holds("a", "b")
	equal(t, "what retention will delete", dr.FailOver(t, "dr", "t").Topics[0].Receipts[0].ExpiringRecords, 2)
}

func TestLogStartFollowsTheSourcesExactlyAfterARestart(t *testing.T) {
	source, dr := startPair(t)
	source.fill("t", 0, "r", 3000)
	dr.follow(source.endpoint)
	dr.restart()
	ok(t, source.DeleteRecords("t", 0, 1000))
	dr.AwaitCaughtUp(t)
	equal(t, "log start", dr.read("t", 0).start, 1000)
	dr.sameAs(source.endpoint, "t", 1)
}

func TestRecordsThatExpiredBeforeMirroringBeganAreNoLoss(t *testing.T) {
	source, dr := startPair(t)
	source.fill("t", 0, "r", 100)
	ok(t, source.DeleteRecords("t", 0, 100))
	dr.follow(source.endpoint)
	dr.sameAs(source.endpoint, "t", 1)
	equal(t, "causes", dr.AwaitCaughtUp(t)[0].Causes, nil)
}

func TestRangeLostToTheSourcesRetentionIsReportedAndCopyingGoesOn(t *testing.T) {
	source, dr := startPair(t)
	source.write("a", "b")
	dr.follow(source.endpoint)
	dr.pause()
	source.write("c")
	ok(t, source.send(batchOf(batch.NoProducer(), "d", "e", "f")))
	ok(t, source.DeleteRecords("t", 0, 5)) // In the middle of that batch.
	dr.resume(admin.ResumeOptions{})
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseLost), "offsets 2 to 4")
	source.write("g")
	dr.restart()
	lost := dr.AwaitCaughtUp(t)[0].LostRanges
	equal(t, "lost ranges", lost, []admin.LostRange{{StartOffset: 2, EndOffset: 5, FoundMillis: lost[0].FoundMillis}})
	equal(t, "values", consume(t, dr.client(kgo.ConsumeTopics("t")), 2), []string{"f", "g"})
}

func TestRecreatedSourceTopicFailsNamingBothIDs(t *testing.T) {
	source, dr := startPair(t)
	source.write("a", "b")
	dr.follow(source.endpoint)
	dr.pause()
	id := func() string { return protocol.UUID(source.TopicInfo("t").TopicID).String() }
	before := id()
	source.recreate("x", "y", "z")
	_, _ = dr.Admin.Resume(t.Context(), "dr", topicT, admin.ResumeOptions{}) // It may or may not return before the failure.
	refused(t, dr.awaitCause(admin.Failed, mirrormsg.CauseRecreated), before, id())
	refused(t, errOf(dr.Admin.Resume(t.Context(), "dr", topicT, admin.ResumeOptions{Truncate: true, Recopy: true})), "recreated")
	dr.holds("a", "b")
}

// recreate replaces "t" with a new topic of that name.
func (f *fake) recreate(values ...string) {
	ok(f.t, errors.Join(f.DeleteTopic("t"), f.CreateTopic("t", 1, nil)))
	f.endpoint = connect(f.t, f.addrs)
	f.write(values...)
}

// script answers the source's fetches with what answer returns for each fetch offset, while it reports true.
func (f *fake) script(answer func(offset int64, resp *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool) {
	id := f.TopicInfo("t").TopicID
	f.ControlKey(kmsg.Fetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		f.KeepControl()
		req, p := r.(*kmsg.FetchRequest), kmsg.NewFetchResponseTopicPartition()
		resp, offset := req.ResponseKind().(*kmsg.FetchResponse), int64(-1)
		if len(req.Topics) > 0 {
			offset = req.Topics[0].Partitions[0].FetchOffset
		}
		if !answer(offset, resp, &p) {
			return nil, nil, false
		}
		resp.Topics = []kmsg.FetchResponseTopic{{Topic: "t", TopicID: id, Partitions: []kmsg.FetchResponseTopicPartition{p}}}
		return resp, nil, true
	})
}

// serveOnce has the source's first answer for offset 0 be what change makes of its whole log.
func (f *fake) serveOnce(change func([]byte) []byte) *atomic.Bool {
	log, served := f.read("t", 0), new(atomic.Bool)
	f.script(func(offset int64, _ *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool {
		p.HighWatermark, p.RecordBatches = log.end, change(slices.Clone(log.batches))
		return offset == 0 && !served.Swap(true)
	})
	return served
}

func TestResponseThatEndsInsideABatchLosesNothing(t *testing.T) {
	source, dr := startPair(t)
	source.write("a", "b", "c")
	served := source.serveOnce(func(b []byte) []byte { return b[:len(b)/2] })
	dr.follow(source.endpoint)
	equal(t, "the partial answer was served", served.Load(), true)
	dr.sameAs(source.endpoint, "t", 1)
}

func TestCorruptBatchIsNamedAndNeverAppended(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	damaged, mended := source.read("t", 0).batches, new(atomic.Bool)
	damaged[len(damaged)-2] ^= 1
	source.script(func(offset int64, _ *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool {
		p.HighWatermark, p.RecordBatches = 1, damaged
		return offset == 0 && !mended.Load()
	})
	dr.Mirror(t, "dr", source.addrs, "t")
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseCorrupt), "checksum")
	dr.holds()
	mended.Store(true)
	dr.AwaitCaughtUp(t)
	dr.holds("a")
}

func TestOldFormatFailsThePartitionAndSaysSo(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	source.serveOnce(func(b []byte) []byte {
		b[16] = 1
		return b
	})
	dr.Mirror(t, "dr", source.addrs, "t")
	refused(t, dr.awaitCause(admin.Failed, mirrormsg.CauseOldFormat), "older than format v2")
	dr.resume(admin.ResumeOptions{})
	dr.AwaitCaughtUp(t)
	dr.holds("a")
}

func TestFailedOrStaleListingTakesNothingForDeleted(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.NumBrokers(2), kfake.SeedTopics(1, "t")), startNode(t, 1, "mirror.metadata.refresh.interval.ms=20")
	dr.follow(source.endpoint)
	honest := must(kmsg.NewPtrMetadataRequest().RequestWith(t.Context(), source.kafka))(t)
	var began time.Time
	var long atomic.Bool
	lies := 0
	source.ControlKey(kmsg.Metadata.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		if long.Load() || len(r.(*kmsg.MetadataRequest).Topics) == 0 {
			return nil, nil, false
		} else if began.IsZero() {
			began = time.Now()
		}
		long.Store(time.Since(began) > 3*time.Second) // Longer than a second look takes.
		if source.CurrentNode() == 0 {
			return nil, nil, false
		}
		lies++
		if lies%8 == 0 && time.Since(began) < time.Second {
			return nil, errors.New("hang up"), true
		}
		stale := *honest
		stale.Version = r.GetVersion()
		stale.Topics = []kmsg.MetadataResponseTopic{{Topic: new("t"), ErrorCode: kerr.UnknownTopicOrPartition.Code}}
		return &stale, nil, true
	})
	eventually(t, "the lies to end", func() bool {
		equal(t, "state", must(dr.Admin.Describe(t.Context(), "dr"))(t).Partitions[0].State, admin.Mirroring)
		return long.Load()
	})
	source.write("a")
	dr.AwaitCaughtUp(t)
	dr.holds("a")
}

func TestCopyingGoesOnPastADeadBootstrapAddressAndMovingLeaders(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.NumBrokers(3), kfake.SeedTopics(4, "t")), startNode(t, 1)
	dead := source.addrs[0]
	dr.Mirror(t, "dr", source.addrs, "t")
	ok(t, source.RemoveNode(0))
	dr.CutLink(dead)
	dr.restart()
	for round := range 4 {
		for p := range int32(4) {
			source.fill("t", p, fmt.Sprint(round), 5)
		}
		source.ShufflePartitionLeaders()
	}
	dr.AwaitCaughtUp(t)
	dr.sameAs(source.endpoint, "t", 4)
}

func TestOutageShowsItsCauseWithLagUnknownAndRPORising(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.follow(source.endpoint)
	dr.CutLink(source.addrs...)
	source.write("b")
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseUnreachable), source.addrs[0])
	dr.Await(t, func(p admin.Partition) bool { return p.Lag() == -1 && p.RPO > 500*time.Millisecond })
	dr.pause() // A durable step, after which the RPO is on record too.
	dr.restart()
	dr.Await(t, func(p admin.Partition) bool { return p.State == admin.Paused && p.RPO > 500*time.Millisecond })
	dr.resume(admin.ResumeOptions{})
	dr.HealLinks()
	equal(t, "causes", dr.AwaitCaughtUp(t)[0].Causes, nil)
	dr.holds("a", "b")
}

func TestRPOIsKnownAfterACrashWithTheSourceDead(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(2, "t")), startNode(t, 1)
	source.write("a") // The other partition stays empty.
	dr.follow(source.endpoint)
	ok(t, dr.Kill(1))
	source.Close()
	ok(t, dr.Restart(1))
	first := dr.Await(t, func(p admin.Partition) bool {
		return p.RPO > 0 && p.RPO <= time.Since(epoch)+time.Millisecond && len(p.Causes) > 0
	})
	dr.Await(t, func(p admin.Partition) bool { return p.RPO > first[p.Partition].RPO })
}

func TestDeadSourceIsToldOnceAndTheRPOOutlivesNewFetchers(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	began := time.Now()
	dr.follow(source.endpoint)
	source.Close()
	dr.alter("client.id=other", "mirror.metadata.refresh.interval.ms=50") // New fetchers, which have only the bootstrap address.
	eventually(t, "one cause for all", func() bool {
		troubles := must(dr.Admin.Describe(t.Context(), "dr"))(t).Troubles()
		return len(troubles) == 1 && troubles[0].What == "t-0, and sync of topics, settings, groups, share groups, ACLs, quotas"
	})
	p := dr.Await(t, func(p admin.Partition) bool {
		return len(p.Causes) == 1 && strings.HasPrefix(p.Causes[0].Message, "the source at")
	})[0]
	if p.RPO < 0 || p.RPO > time.Since(began) {
		t.Errorf("the new fetchers give an RPO of %v, and the old ones caught up within the last %v", p.RPO, time.Since(began))
	}
}

func TestEmptyAnswersUnderTheSourcesQuotaMakeRPORise(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.follow(source.endpoint)
	source.script(func(_ int64, resp *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool {
		resp.ThrottleMillis, p.HighWatermark = 10, 1
		return true
	})
	dr.Await(t, func(p admin.Partition) bool { return p.RPO > time.Second })
}

func TestDeniedTopicIsNamedAndDelaysNoOther(t *testing.T) {
	source, dr := startPair(t)
	source.create("other", 1)
	dr.Mirror(t, "dr", source.addrs, "t", "other")
	dr.AwaitCaughtUp(t)
	denial := source.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Topic: "t", Err: kerr.TopicAuthorizationFailed, Count: -1})
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseDenied), "grant")
	source.write("a")
	source.fill("other", 0, "o", 1)
	dr.AwaitCaughtUp(t, "other")
	denial.Remove()
	dr.AwaitCaughtUp(t)
	dr.holds("a")
}

func TestAlteredAddressRebuildsTheFetchersAndAnotherClusterIsNeverCopied(t *testing.T) {
	source, dr := startPair(t, kafka21())
	other := startFake(t, kafka21(), kfake.ClusterID("other"), kfake.SeedTopics(1, "t"))
	source.write("a")
	other.write("a", "x")
	dr.follow(source.endpoint)
	elsewhere := "bootstrap.servers=" + other.addrs[0]
	refused(t, dr.Admin.Alter(t.Context(), "dr", settings(elsewhere)), "nothing is changed", "leads to another cluster", "its id is other")
	dr.CutLink(other.addrs...) // An address that does not answer is taken on trust.
	dr.alter(elsewhere)
	dr.HealLinks()
	refused(t, dr.awaitCause(admin.Failed, mirrormsg.CauseOtherCluster), "its id is other")
	dr.alter("bootstrap.servers="+source.addrs[0], "mirror.metadata.refresh.interval.ms=50")
	source.write("b")
	dr.AwaitCaughtUp(t)
	dr.holds("a", "b")
}
