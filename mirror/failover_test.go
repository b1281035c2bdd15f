package mirror_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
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
	"github.com/kmirror/kmirror/storage/vfs"
)

// transactions writes the proposal's example through offset 3: A and B are committed, and X is left open.
func (f *fake) transactions() {
	begin := func(id string, values ...string) *kgo.Client {
		client := f.client(kgo.TransactionalID(id), kgo.TransactionTimeout(10*time.Minute))
		ok(f.t, client.BeginTransaction())
		for _, v := range values {
			ok(f.t, client.ProduceSync(f.t.Context(), recordOf(v)).FirstErr())
		}
		return client
	}
	first := begin("4001", "A", "B")
	begin("4002", "X")
	ok(f.t, first.EndTransaction(f.t.Context(), kgo.TryCommit))
}

func (e *endpoint) committed(n int) []string {
	return consume(e.t, e.client(kgo.ConsumeTopics("t"), kgo.FetchIsolationLevel(kgo.ReadCommitted())), n)
}

func TestFailoverKeepsTheCommittedTransactionAndAbortsTheOpenOne(t *testing.T) {
	for name, opts := range map[string][]kfake.Opt{"from the newest source": nil, "from a source of 2.1": {kafka21()}} {
		t.Run(name, func(t *testing.T) {
			source, dr := startPair(t, opts...)
			source.transactions()
			dr.follow(source.endpoint)
			dr.sameAs(source.endpoint, "t", 1)
			dr.AwaitCovered(t, dr.AwaitCaughtUp(t))
			source.Close()
			want := []admin.Receipt{{LastMirroredOffset: 3, AbortedTransactions: 1, Guarantee: admin.GuaranteeWholeTransactions}}
			equal(t, "dry run", must(dr.Admin.Remove(t.Context(), "dr", topicT, admin.RemoveOptions{DryRun: true}))(t).Topics[0].Receipts, want)
			refused(t, dr.send(batchOf(batch.NoProducer(), "early")), "read-only")
			equal(t, "receipts", dr.FailOver(t, "dr", "t").Topics[0].Receipts, want)
			ok(t, dr.send(batchOf(batch.NoProducer(), "new")))
			equal(t, "committed values", dr.committed(3), []string{"A", "B", "new"})
			equal(t, "mirror.name", dr.setting("t", "mirror.name"), "")
			equal(t, "second run", dr.FailOver(t, "dr", "t").Topics,
				[]admin.TopicResult{{Topic: "t", Unchanged: true, Partitions: 1, Receipts: want}})
		})
	}
}

func TestNewProducerIsNeverTakenForAMirroredOne(t *testing.T) {
	source, dr := startPair(t)
	for id := range int64(3) {
		b := batchOf(batch.Producer{ID: id}, "0", "1", "2", "3", "4")
		ok(t, source.send(b))
	}
	dr.follow(source.endpoint)
	dr.FailOver(t, "dr", "t")
	equal(t, "offset", must(dr.client().ProduceSync(t.Context(), recordOf("new")).First())(t).Offset, 15)
}

func TestFailoverWorksFromEveryState(t *testing.T) {
	for name, reach := range map[string]func(*fake, *node){
		"with the source black-holed": func(source *fake, dr *node) { dr.BlackholeLink(source.addrs...) },
		"with the source black-holed since before a restart": func(source *fake, dr *node) {
			dr.BlackholeLink(source.addrs...)
			dr.restart()
		},
		"with the source topic deleted": func(source *fake, dr *node) {
			ok(dr.t, source.DeleteTopic("t"))
			refused(dr.t, dr.awaitCause(admin.Failed, mirrormsg.CauseDeleted), "deleted on the source")
		},
		"while paused": func(_ *fake, dr *node) { dr.pause() },
		"while preparing": func(source *fake, dr *node) {
			dr.BlackholeLink(source.addrs...)
			_, err := dr.Admin.Resume(dr.t.Context(), "dr", topicT, admin.ResumeOptions{Truncate: true, Timeout: runsOut})
			refused(dr.t, err, "not yet mirroring")
			dr.Await(dr.t, func(p admin.Partition) bool { return p.State == admin.Preparing })
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// No wait for the source can end before the test would.
			source := startFake(t, kfake.SeedTopics(2, "t"))
			dr := startNode(t, 1, "request.timeout.ms=900000", "socket.connection.setup.timeout.ms=900000")
			source.write("a")
			dr.follow(source.endpoint)
			reach(source, dr)
			receipts := dr.FailOver(t, "dr", "t").Topics[0].Receipts
			equal(t, "last mirrored offsets", []int64{receipts[0].LastMirroredOffset, receipts[1].LastMirroredOffset}, []int64{0, -1})
			ok(t, dr.send(batchOf(batch.NoProducer(), "b")))
			dr.holds("a", "b")
		})
	}
}

func TestReceiptCountsTheRecordsKnownLost(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.follow(source.endpoint)
	source.script(func(_ int64, _ *kmsg.FetchResponse, p *kmsg.FetchResponseTopicPartition) bool {
		time.Sleep(5 * time.Millisecond)
		p.HighWatermark = 8
		return true
	})
	dr.Await(t, func(p admin.Partition) bool { return p.Lag() == 7 })
	source.Close()
	equal(t, "known lost", dr.FailOver(t, "dr", "t").Topics[0].Receipts[0].LostRecords, 7)
}

func TestFailoverSurvivesAPowerCutAtAnyWriteToDisk(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	source.transactions()
	for ops := 0; ; ops++ {
		dr := startNode(t, 1)
		dr.follow(source.endpoint)
		ok(t, errors.Join(dr.Stop(1), dr.Restart(1))) // The copy is on disk.
		dr.AwaitCaughtUp(t)
		var seen atomic.Int32
		ctx, cancel := context.WithCancel(t.Context())
		dr.Disk(1).Inject(func(op vfs.Op, _ string) error {
			if op != vfs.OpRead && int(seen.Add(1)) > ops {
				cancel()
				return vfs.ErrCrashed
			}
			return nil
		})
		_, err := dr.Admin.Remove(ctx, "dr", topicT, admin.RemoveOptions{})
		cancel()
		dr.CutLink(source.addrs...)
		_ = dr.CutPower(1, uint64(ops)) // The broker may have noticed its disk.
		ok(t, dr.Restart(1))
		equal(t, "last mirrored offset", dr.FailOver(t, "dr", "t").Topics[0].Receipts[0].LastMirroredOffset, 3)
		dr.write("new")
		equal(t, "committed values", dr.committed(3), []string{"A", "B", "new"})
		equal(t, "end, with one ABORT marker", dr.read("t", 0).end, 6)
		if err == nil {
			t.Logf("a failover takes %d writes to disk", ops)
			return
		}
	}
}

// leaderOf returns the leader of partition 0 of a topic.
func (e *endpoint) leaderOf(topic string) int32 {
	meta := must((&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}).RequestWith(e.t.Context(), e.kafka))(e.t)
	return meta.Topics[0].Partitions[0].Leader
}

func TestFailoverCompletesWhenABrokerDiesInTheMiddle(t *testing.T) {
	leader := func(dr *node) int32 { return dr.leaderOf("t") }
	controller := func(dr *node) int32 { return must(dr.adm.BrokerMetadata(dr.t.Context()))(dr.t).Controller }
	for name, tc := range map[string]struct {
		victim func(*node) int32
		// The victim dies during the first write to disk, on any broker, whose path has this in it.
		at string
	}{
		"the leader, as the stop is recorded":          {leader, "__mirror_state-0"},
		"the leader, having appended the ABORT marker": {leader, "/t-0/"},
		"the coordinator":                              {func(dr *node) int32 { return dr.leaderOf("__mirror_state") }, "__mirror_state-0"},
		"the controller":                               {controller, "__mirror_state-0"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source, dr := startFake(t, kfake.SeedTopics(1, "t")), startNode(t, 3, "mirror.topic.num.partitions=1")
			source.transactions()
			dr.follow(source.endpoint)
			dr.AwaitCovered(t, dr.AwaitCaughtUp(t))
			dr.pause() // So that the next write is the failover's.
			victim, reached, release := tc.victim(dr), make(chan struct{}), make(chan struct{})
			var once sync.Once
			for _, id := range dr.IDs() {
				dr.Disk(id).Inject(func(op vfs.Op, path string) error {
					if op == vfs.OpWrite && strings.Contains(path, tc.at) {
						once.Do(func() {
							close(reached)
							<-release
						})
					}
					return nil
				})
			}
			var dying sync.WaitGroup
			dying.Go(func() {
				<-reached
				dr.Isolate(victim)
				close(release)
				_ = dr.Kill(victim)
			})
			receipts := dr.FailOver(t, "dr", "t").Topics[0].Receipts
			dying.Wait()
			want := admin.Receipt{LastMirroredOffset: 3, AbortedTransactions: 1, Guarantee: admin.GuaranteeWholeTransactions}
			equal(t, "receipts", receipts, []admin.Receipt{want})
			dr.write("new")
			equal(t, "committed values", dr.committed(3), []string{"A", "B", "new"})
			equal(t, "end, with one ABORT marker", dr.read("t", 0).end, 6)
		})
	}
}

func TestMirroringFollowsLeadershipAndEveryReplicaHoldsTheSourcesBytes(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(3, "t")), startNode(t, 3)
	dr.follow(source.endpoint)
	for _, id := range dr.IDs() {
		for p := range int32(3) {
			source.fill("t", p, fmt.Sprint(id), 10)
		}
		ok(t, dr.Stop(id))
		dr.AwaitCaughtUp(t)
		dr.sameAs(source.endpoint, "t", 3)
		ok(t, dr.Restart(id))
		dr.awaitFullISR()
	}
}

func (n *node) awaitFullISR() {
	eventually(n.t, "all replicas to be in sync", func() bool {
		req := kmsg.NewPtrMetadataRequest()
		for _, t := range must(req.RequestWith(n.t.Context(), n.kafka))(n.t).Topics {
			if slices.ContainsFunc(t.Partitions, func(p kmsg.MetadataResponseTopicPartition) bool { return len(p.ISR) < len(p.Replicas) }) {
				return false
			}
		}
		return true
	})
}

func TestFailoverWithTooFewReplicasStopsTheOthersAndNamesTheOfflinePartition(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(1, "t"), kfake.SeedTopics(3, "single")), startNode(t, 3, "min.insync.replicas=3")
	source.write("a")
	dr.Mirror(t, "dr", source.addrs, "t")
	must(dr.Admin.Add(t.Context(), "dr", []string{"single"}, admin.AddOptions{ReplicationFactor: 1}))(t)
	victim := dr.AwaitCaughtUp(t)[0].Leader // Of single-0.
	ok(t, dr.Stop(victim))
	var result admin.Result
	eventually(t, "the others to stop", func() bool {
		result, _ = dr.Admin.Remove(t.Context(), "dr", []string{".*"}, admin.RemoveOptions{Timeout: time.Second})
		return len(result.Topics) == 2 && len(result.Topics[0].Receipts) == 2 && result.Topics[1].Err == nil
	})
	refused(t, result.Topics[0].Err, "1 partition(s) do not yet take writes", "partition 0 (STOPPING: the partition has no leader")
	ok(t, dr.Restart(victim))
	dr.Await(t, func(p admin.Partition) bool { return p.State == admin.Stopped })
}

func TestConsumerThatSawAHighSourceEpochNeitherHangsNorSkips(t *testing.T) {
	source, dr := startPair(t)
	for range 50 {
		source.ShufflePartitionLeaders()
	}
	source.write("a", "b")
	var moved atomic.Bool
	consumer := source.client(kgo.ConsumeTopics("t"), kgo.Dialer(func(ctx context.Context, network, address string) (net.Conn, error) {
		if moved.Load() { // As when a DNS name is pointed here.
			address = dr.addrs[0]
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}))
	equal(t, "values from the source", consume(t, consumer, 2), []string{"a", "b"})
	consumer.PauseFetchTopics("t")
	source.write("c")
	dr.follow(source.endpoint)
	sourceEpoch := source.PartitionInfo("t", 0).Epoch
	source.Close()
	dr.FailOver(t, "dr", "t")
	if ours := must(dr.adm.ListTopics(t.Context(), "t"))(t)["t"].Partitions[0].LeaderEpoch; sourceEpoch < 50 || ours < sourceEpoch+10_000 {
		t.Errorf("our epoch is %d, and the source's was %d", ours, sourceEpoch)
	}
	dr.write("d")
	moved.Store(true)
	consumer.ResumeFetchTopics("t")
	var got []string
	for !slices.Contains(got, "d") {
		got = append(got, consume(t, consumer, 1)...)
	}
	equal(t, "last values, after any replay", got[max(0, len(got)-2):], []string{"c", "d"})
}

func TestEveryWriteIsAcceptedTheMomentFiveHundredTopicsHaveFailedOver(t *testing.T) {
	t.Parallel()
	var topics []string
	for i := range 500 {
		topics = append(topics, fmt.Sprint("t", i))
	}
	source, dr := startFake(t, kfake.SeedTopics(1, topics...)), startNode(t, 1)
	dr.Mirror(t, "dr", source.addrs, "t.*")
	dr.AwaitCaughtUp(t)
	req := &kmsg.ProduceRequest{Acks: -1, TimeoutMillis: 30_000}
	for _, topic := range topics {
		req.Topics = append(req.Topics, kmsg.ProduceRequestTopic{
			Topic: topic, TopicID: source.TopicInfo(topic).TopicID,
			Partitions: []kmsg.ProduceRequestTopicPartition{{Records: batchOf(batch.NoProducer(), "v")}},
		})
	}
	dr.FailOver(t, "dr", "t.*")
	answers := must(dr.Request(t.Context(), 1, req))(t).(*kmsg.ProduceResponse).Topics
	equal(t, "answers", len(answers), 500)
	for _, topic := range answers {
		ok(t, kerr.ErrorForCode(topic.Partitions[0].ErrorCode))
	}
}

func TestNothingStartsByItselfWhenTheCoordinatorMovesOrTheSourceReturns(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t", "paused", "running"))
	dr := startNode(t, 3, "mirror.topic.num.partitions=1", "mirror.metadata.refresh.interval.ms=20")
	dr.Mirror(t, "dr", source.addrs, ".*")
	dr.alter("mirror.topics.include=.*")
	dr.AwaitCaughtUp(t)
	must(dr.Admin.Pause(t.Context(), "dr", []string{"paused"}, admin.PauseOptions{}))(t)
	dr.FailOver(t, "dr", "t")
	before := dr.setting("t", "segment.bytes")
	ok(t, dr.Stop(dr.leaderOf("__mirror_state")))
	for _, topic := range []string{"t", "paused", "running"} {
		source.fill(topic, 0, "late", 1)
		ok(t, source.set(topic, "segment.bytes", "2000000"))
	}
	dr.awaitSetting("running", "segment.bytes", "2000000")
	dr.AwaitCaughtUp(t, "running")
	for topic, state := range map[string]admin.State{"t": admin.Stopped, "paused": admin.Paused} {
		equal(t, topic+"'s end", dr.Await(t, func(p admin.Partition) bool { return p.State == state }, topic)[0].DestinationOffset, 0)
		equal(t, topic+"'s setting", dr.setting(topic, "segment.bytes"), before)
	}
}
