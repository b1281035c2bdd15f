package mirror_test

import (
	"errors"
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/storage/vfs"
)

// startTwo starts two kmirror clusters, of which the first has "t".
func startTwo(t *testing.T, topicSettings ...string) (home, dr *node) {
	t.Parallel()
	home, dr = startNode(t, 1, "log.cleaner.backoff.ms=10"), startNode(t, 1)
	home.create("t", 1, topicSettings...)
	return home, dr
}

// add adds "t" to a mirror of source.
func (n *node) add(source *endpoint, o admin.AddOptions) (admin.Result, error) {
	n.Mirror(n.t, "dr", source.addrs)
	return n.Admin.Add(n.t.Context(), "dr", topicT, o)
}

// failBack mirrors "t" from source over what n holds, and returns the cut's offset and records.
func (n *node) failBack(source *endpoint) (cut [2]int64) {
	n.t.Helper()
	for _, c := range must(n.add(source, admin.AddOptions{Truncate: true}))(n.t).Topics[0].Cuts {
		cut = [2]int64{c.Offset, c.Records}
	}
	n.AwaitCaughtUp(n.t, "t")
	return cut
}

func (n *node) lastMirrored(from *node) []mirrormsg.LastMirrored {
	req := &mirrormsg.LastMirroredOffsetsRequest{ClusterID: must(from.adm.BrokerMetadata(n.t.Context()))(n.t).Cluster, Topics: topicT}
	return must(n.Request(n.t.Context(), 1, req))(n.t).(*mirrormsg.LastMirroredOffsetsResponse).Topics[0].Partitions
}

func TestFailbackAfterACleanElectionEndsWithABDAndCSaved(t *testing.T) {
	home, dr := startTwo(t)
	home.write("A")
	home.restart()
	home.write("B")
	dr.follow(home.endpoint)
	dr.CutLink(home.addrs...)
	home.restart()
	home.write("C")
	dr.FailOver(t, "dr", "t")
	must(dr.Admin.Delete(t.Context(), "dr"))(t)
	equal(t, "last mirrored offset", dr.lastMirrored(home)[0].Offset, 1)
	dr.write("D")
	equal(t, "cut", home.failBack(dr.endpoint), [2]int64{2, 1})
	home.holds("A", "B", "D")
	home.sameAs(dr.endpoint, "t", 1)
	equal(t, "saved", home.saved(), []string{"C"})
}

func TestFailbackAfterAnUncleanElectionEndsWithABDAndCSaved(t *testing.T) {
	t.Parallel()
	home, dr := startNode(t, 4, "unclean.leader.election.enable=true"), startNode(t, 1)
	created := must((&kmsg.CreateTopicsRequest{TimeoutMillis: 30_000, Topics: []kmsg.CreateTopicsRequestTopic{{
		Topic: "t", NumPartitions: -1, ReplicationFactor: -1,
		ReplicaAssignment: []kmsg.CreateTopicsRequestTopicReplicaAssignment{{Replicas: []int32{3, 4}}},
	}}}).RequestWith(t.Context(), home.kafka))(t)
	equal(t, "error code", created.Topics[0].ErrorCode, 0)
	brokertest.AwaitListed(t, home.addrs, "t")
	dr.follow(home.endpoint)
	ok(t, home.Stop(4))
	home.write("A", "B")
	dr.AwaitCaughtUp(t)
	dr.CutLink(home.addrs...)
	ok(t, errors.Join(home.Stop(3), home.Restart(4)))
	home.write("C")
	ok(t, home.Restart(3))
	home.awaitFullISR()
	home.holds("C")
	dr.FailOver(t, "dr", "t")
	dr.write("D")
	equal(t, "cut", home.failBack(dr.endpoint), [2]int64{0, 1})
	equal(t, "saved", home.saved(), []string{"A", "B", "C", "C"}) // Broker 3 saved what the election cost it, and each replica its C.
	for _, id := range []int32{home.leaderOf("t"), 0} {           // Each replica in turn.
		home.holds("A", "B", "D")
		if id != 0 {
			ok(t, home.Stop(id))
		}
	}
}

func TestRepeatedAddDoesNotTakeAPromotedTopicsWrites(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.follow(source.endpoint)
	dr.FailOver(t, "dr", "t")
	dr.fill("t", 0, "new", 50)
	refused(t, errOf(dr.add(source.endpoint, admin.AddOptions{})), "50 record(s)", "--truncate")
	preview := must(dr.add(source.endpoint, admin.AddOptions{Truncate: true, DryRun: true}))(t)
	equal(t, "records in the dry run", preview.Topics[0].Cuts[0].Records, 50)
	dr.write("still writable")
	equal(t, "end", dr.read("t", 0).end, 52)
}

func TestMirroringAgainAfterADrillCutsOnlyTheDrillsWrites(t *testing.T) {
	source, dr := startPair(t, kafka21())
	source.write("a", "b")
	dr.follow(source.endpoint)
	dr.FailOver(t, "dr", "t")
	source.write("c")
	must(dr.add(source.endpoint, admin.AddOptions{}))(t) // Nothing was written, so nothing needs allowing.
	dr.AwaitCaughtUp(t)
	dr.FailOver(t, "dr", "t")
	dr.write("drill")
	source.write("d", "e")
	equal(t, "cut", dr.failBack(source.endpoint), [2]int64{3, 1})
	dr.sameAs(source.endpoint, "t", 1)
	equal(t, "saved", dr.saved(), []string{"drill"})
}

func TestKeyThatOurCleanerDroppedForACutRecordComesBack(t *testing.T) {
	home, dr := startTwo(t)
	home.write("a=1", "k=old", "b=1")
	dr.follow(home.endpoint)
	dr.FailOver(t, "dr", "t")
	for _, s := range [][2]string{{"segment.bytes", "14"}, {"min.cleanable.dirty.ratio", "0"}, {"cleanup.policy", "compact"}} {
		ok(t, home.set("t", s[0], s[1]))
	}
	home.write("k=lost", "c=lost", "d=lost")
	eventually(t, "compaction", func() bool { return !slices.Contains(valuesOf(recordsOf(t, home.read("t", 0).batches)), "k=old") })
	cut := must(home.add(dr.endpoint, admin.AddOptions{Truncate: true}))(t).Topics[0].Cuts[0]
	if cut.Offset != 0 || !strings.Contains(cut.Reason, "compaction here") {
		t.Errorf("got %+v, want a cut at the start that blames compaction", cut)
	}
	home.AwaitCaughtUp(t)
	home.holds("a=1", "k=old", "b=1")
}

func TestFailbackWaitsForConsumersAndLowersTheirOffsetsToTheCut(t *testing.T) {
	home, dr := startTwo(t)
	home.fill("t", 0, "shared", 100)
	dr.follow(home.endpoint)
	dr.FailOver(t, "dr", "t")
	home.fill("t", 0, "lost", 20)
	consumer := home.client(kgo.ConsumerGroup("g"), kgo.ConsumeTopics("t"), kgo.DisableAutoCommit())
	consume(t, consumer, 120)
	ok(t, consumer.CommitUncommittedOffsets(t.Context()))
	refused(t, errOf(home.add(dr.endpoint, admin.AddOptions{Truncate: true})), "must stop first: g")
	consumer.LeaveGroup()
	equal(t, "cut", home.failBack(dr.endpoint), [2]int64{100, 20})
	equal(t, "the group's offset", must(home.adm.FetchOffsets(t.Context(), "g"))(t)["t"][0].At, 100)
}

func TestFailbackAbortsALocalTransactionAndReopensOneThatTheSourceCommitted(t *testing.T) {
	source, dr := startPair(t)
	begin := func(e *endpoint, value string) *kgo.Client {
		client := e.client(kgo.TransactionalID("id"))
		ok(t, errors.Join(client.BeginTransaction(), client.ProduceSync(t.Context(), recordOf(value)).FirstErr()))
		return client
	}
	theirs := begin(source.endpoint, "theirs")
	dr.follow(source.endpoint)
	dr.FailOver(t, "dr", "t")
	ours := begin(dr.endpoint, "ours")
	ok(t, theirs.EndTransaction(t.Context(), kgo.TryCommit))
	equal(t, "cut", dr.failBack(source.endpoint), [2]int64{1, 2})
	refused(t, ours.EndTransaction(t.Context(), kgo.TryCommit))
	dr.sameAs(source.endpoint, "t", 1)
	equal(t, "committed values", dr.committed(1), []string{"theirs"})
}

func TestTwoClustersCannotMirrorATopicFromEachOther(t *testing.T) {
	home, dr := startTwo(t)
	dr.follow(home.endpoint)
	refused(t, errOf(home.add(dr.endpoint, admin.AddOptions{Truncate: true})), "still mirroring it from this cluster")
	home.write("still writable")
}

func TestTopicWithDataUnderAnotherIDIsRefusedAndAnEmptyOneTakesTheSourcesID(t *testing.T) {
	source, dr := startPair(t)
	source.create("empty", 2)
	source.write("a")
	dr.create("t", 1)
	dr.create("empty", 1)
	dr.write("a")
	refused(t, errOf(dr.add(source.endpoint, admin.AddOptions{Truncate: true})), "another topic than the source's")
	dr.Mirror(t, "dr", source.addrs, "empty")
	source.fill("empty", 0, "e", 1)
	dr.AwaitCaughtUp(t)
	dr.sameAs(source.endpoint, "empty", 2)
}

func TestChainFailsOverInTheMiddleAndAThirdClustersOffsetIsNotUsed(t *testing.T) {
	a, b := startTwo(t)
	c := startNode(t, 1)
	a.write("1")
	b.follow(a.endpoint)
	c.Mirror(t, "from-b", b.addrs, "t")
	b.CutLink(a.addrs...)
	a.write("lost")
	b.FailOver(t, "dr", "t")
	b.write("2", "3")
	c.AwaitCaughtUp(t)
	c.sameAs(b.endpoint, "t", 1)
	equal(t, "the chain's mirror.name", c.setting("t", "mirror.name"), "from-b")
	c.FailOver(t, "from-b", "t")
	c.write("4")
	// B's record against A says 0, and C has none against A. Neither may bound the other's cut.
	equal(t, "C's offsets for A", len(c.lastMirrored(a)), 0)
	must(b.Admin.Delete(t.Context(), "dr"))(t)
	equal(t, "B's cut", b.failBack(c.endpoint), [2]int64{})
	equal(t, "A's cut", a.failBack(c.endpoint), [2]int64{1, 1})
	a.holds("1", "2", "3", "4")
	b.holds("1", "2", "3", "4")
}

// forkSource gives a source without topic ids another log, unseen, as an unclean election would.
func forkSource(source *fake, dr *node, values ...string) {
	dr.CutLink(source.addrs...)
	source.recreate(values...)
	dr.HealLinks()
}

func TestSourceThatElectsAnEmptyReplicaFailsWithTheOffset(t *testing.T) {
	source, dr := startPair(t, kafka21())
	source.write("a", "b")
	dr.follow(source.endpoint)
	forkSource(source, dr)
	refused(t, dr.awaitCause(admin.Failed, mirrormsg.CauseFork), "ends at offset 0, below ours at 2")
	dr.restart()
	refused(t, dr.awaitCause(admin.Failed, mirrormsg.CauseFork), "--resume --truncate")
	dr.holds("a", "b")
}

func TestForkHaltsUntilTruncateIsGivenAndThePermissionDoesNotLast(t *testing.T) {
	source, dr := startPair(t, kafka21())
	source.write("a", "b", "c")
	dr.follow(source.endpoint)
	forkSource(source, dr, "a", "x", "y", "z")
	refused(t, dr.awaitCause(admin.Failed, mirrormsg.CauseFork), "differ at offset 1")
	refused(t, errOf(dr.Admin.Resume(t.Context(), "dr", topicT, admin.ResumeOptions{})), "differ at offset 1")
	dr.holds("a", "b", "c")
	equal(t, "records cut", dr.resume(admin.ResumeOptions{Truncate: true}).Topics[0].Cuts[0].Records, 2)
	dr.AwaitCaughtUp(t)
	dr.holds("a", "x", "y", "z")
	equal(t, "saved", dr.saved(), []string{"b", "c"})
	forkSource(source, dr, "a", "x", "y", "other")
	refused(t, dr.awaitCause(admin.Failed, mirrormsg.CauseFork), "differ at offset 3")
}

func TestPolicyFollowCutsAForkUnasked(t *testing.T) {
	source, dr := startPair(t, kafka21())
	source.write("a", "b")
	dr.follow(source.endpoint)
	dr.alter("mirror.divergence.policy=follow")
	forkSource(source, dr, "a", "x", "y")
	dr.AwaitCaughtUp(t)
	dr.holds("a", "x", "y")
	equal(t, "saved", dr.saved(), []string{"b"})
}

func TestNewLeadersLowHighWatermarkIsNoFork(t *testing.T) {
	source, dr := startPair(t)
	source.write("a", "b")
	dr.follow(source.endpoint)
	dr.alter("mirror.divergence.policy=follow")
	var low atomic.Bool
	low.Store(true)
	source.ControlKey(kmsg.ListOffsets.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		req := r.(*kmsg.ListOffsetsRequest)
		return &kmsg.ListOffsetsResponse{Version: req.Version, Topics: []kmsg.ListOffsetsResponseTopic{
			{Topic: "t", Partitions: []kmsg.ListOffsetsResponseTopicPartition{{Offset: 1}}},
		}}, nil, low.Load() && req.ReplicaID == -1 && req.Topics[0].Partitions[0].Timestamp == -1
	})
	var once atomic.Bool
	source.script(func(_ int64, _ *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool {
		p.HighWatermark = 1
		return !once.Swap(true)
	})
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseSourceError), "high watermark, 1")
	low.Store(false)
	source.write("c")
	dr.AwaitCaughtUp(t)
	dr.holds("a", "b", "c")
	equal(t, "saved", dr.saved(), nil)
}

func TestLastBatchThatTheSourceHasCompactedAwayIsNoFork(t *testing.T) {
	source, dr := startPair(t)
	ok(t, source.set("t", "cleanup.policy", "compact"))
	source.write("kept=1", "k=1")
	dr.follow(source.endpoint)
	dr.pause()
	source.write("k=2", "z=1")
	source.Compact()
	source.holds("kept=1", "k=2", "z=1")
	dr.resume(admin.ResumeOptions{})
	equal(t, "causes", dr.AwaitCaughtUp(t)[0].Causes, nil)
	dr.holds("kept=1", "k=1", "k=2", "z=1")
}

var failbackMB = flag.Int("failback-mb", 24, "the size of the partition in TestFailbackMovesLittleOfALargePartition")

func TestFailbackMovesLittleOfALargePartition(t *testing.T) {
	t.Parallel()
	start := func() *node {
		c := rig.Start(t, rig.Options{Dir: t.TempDir()})
		return &node{c, connect(t, c.Addrs())}
	}
	home, dr := start(), start()
	home.create("t", 1)
	value := strings.Repeat("x", 1000)
	b := batchOf(batch.NoProducer(), slices.Repeat([]string{value}, 250)...)
	for range *failbackMB * 4 {
		ok(t, home.send(b))
	}
	dr.follow(home.endpoint)
	dr.FailOver(t, "dr", "t")
	home.fill("t", 0, "home"+value, 100)
	dr.fill("t", 0, "dr"+value, 100)
	began := time.Now()
	equal(t, "cut", home.failBack(dr.endpoint), [2]int64{int64(*failbackMB) * 1000, 100})
	moved := home.BytesFrom(dr.addrs...)
	t.Logf("failback of %d MB moved %d bytes (%.2f%%) in %v", *failbackMB, moved, float64(moved)/float64(*failbackMB)/1e4, time.Since(began))
	if moved > 6<<20 { // Under 2% from 315 MB on.
		t.Errorf("moved %d bytes, want a few windows of 1 MiB whatever the size", moved)
	}
}

func TestKeyThatOurCleanerDroppedForACutCommitComesBack(t *testing.T) {
	home, dr := startTwo(t, "segment.bytes=14")
	home.write("k=old")
	producer := home.client(kgo.TransactionalID("id"))
	ok(t, errors.Join(producer.BeginTransaction(), producer.ProduceSync(t.Context(), recordOf("k=aborted there")).FirstErr()))
	dr.follow(home.endpoint)
	dr.FailOver(t, "dr", "t")
	ok(t, errors.Join(producer.EndTransaction(t.Context(), kgo.TryCommit), home.set("t", "cleanup.policy", "compact")))
	eventually(t, "compaction", func() bool { return !slices.Contains(valuesOf(recordsOf(t, home.read("t", 0).batches)), "k=old") })
	home.failBack(dr.endpoint)
	home.sameAs(dr.endpoint, "t", 1)
}

func TestFollowerWhoseCleanerActedOnACutMarkerFetchesItsLogAfresh(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	c := rig.Start(t, rig.Options{Brokers: 3, Configure: func(id int32, cfg *broker.Config) {
		cfg.Settings["log.segment.bytes"], cfg.Settings["log.cleaner.backoff.ms"] = "14", "10"
		cfg.Settings["log.cleaner.enable"] = fmt.Sprint(id == 2)
	}})
	dr := &node{c, connect(t, c.Addrs())}
	created := must((&kmsg.CreateTopicsRequest{TimeoutMillis: 30_000, Topics: []kmsg.CreateTopicsRequestTopic{{
		Topic: "t", NumPartitions: -1, ReplicationFactor: -1,
		ReplicaAssignment: []kmsg.CreateTopicsRequestTopicReplicaAssignment{{Replicas: []int32{1, 2}}},
	}}}).RequestWith(t.Context(), dr.kafka))(t)
	equal(t, "error code", created.Topics[0].ErrorCode, 0)
	ok(t, errors.Join(source.set("t", "cleanup.policy", "compact"), source.set("t", "segment.bytes", "14")))
	producer := source.client(kgo.TransactionalID("id"), kgo.TransactionTimeout(10*time.Minute))
	ok(t, errors.Join(producer.BeginTransaction(), producer.ProduceSync(t.Context(), recordOf("k=committed there")).FirstErr()))
	dr.follow(source.endpoint)
	dr.FailOver(t, "dr", "t")
	eventually(t, "the follower to drop the aborted record", func() bool {
		segment, err := vfs.ReadFile(dr.Disk(2), filepath.Join(dr.DataDir(2), "t-0", "00000000000000000000.log"))
		return err == nil && len(segment) == batch.HeaderSize
	})
	ok(t, producer.EndTransaction(t.Context(), kgo.TryCommit))
	equal(t, "cut", dr.failBack(source.endpoint), [2]int64{1, 1})
	dr.awaitFullISR()
	ok(t, dr.Stop(1))
	dr.holds("k=committed there")
}
