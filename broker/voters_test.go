package broker_test

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/protocol"
)

func (f *fixture) quorum(via int32) kmsg.DescribeQuorumResponseTopicPartition {
	f.t.Helper()
	resp := ask[*kmsg.DescribeQuorumResponse](f, via, &kmsg.DescribeQuorumRequest{Topics: []kmsg.DescribeQuorumRequestTopic{
		{Topic: "__cluster_metadata", Partitions: []kmsg.DescribeQuorumRequestTopicPartition{{}}},
	}})
	f.must(protocol.ErrorFor(resp.ErrorCode, resp.ErrorMessage))
	return resp.Topics[0].Partitions[0]
}

func (f *fixture) directory(via, id int32) [16]byte {
	q := f.quorum(via)
	for _, r := range slices.Concat(q.CurrentVoters, q.Observers) {
		if r.ReplicaID == id {
			return r.ReplicaDirectoryID
		}
	}
	return [16]byte{}
}

func (f *fixture) addVoter(via, id int32) error {
	resp := ask[*kmsg.AddRaftVoterResponse](f, via, &kmsg.AddRaftVoterRequest{
		VoterID: id, VoterDirectoryID: f.directory(via, id), Listeners: []kmsg.AddRaftVoterRequestListener{{Name: "CONTROLLER"}},
	})
	return protocol.ErrorFor(resp.ErrorCode, resp.ErrorMessage)
}

func (f *fixture) removeVoter(via, id int32) error {
	resp := ask[*kmsg.RemoveRaftVoterResponse](f, via, &kmsg.RemoveRaftVoterRequest{VoterID: id, VoterDirectoryID: f.directory(via, id)})
	return protocol.ErrorFor(resp.ErrorCode, resp.ErrorMessage)
}

func (f *fixture) wantVoters(via int32, want ...int32) {
	f.t.Helper()
	var got []int32
	for _, r := range f.quorum(via).CurrentVoters {
		got = append(got, r.ReplicaID)
	}
	if !slices.Equal(got, want) {
		f.t.Fatalf("the voters are %v, want %v", got, want)
	}
}

// newVoter starts a node, and makes it a voter.
func (f *fixture) newVoter() int32 {
	f.t.Helper()
	id, err := f.AddCandidate()
	f.must(err)
	f.must(f.addVoter(id, id))
	f.connect() // A client that knows only the nodes that are then stopped would find no other.
	return id
}

// move reassigns partition 0, and waits until that is done.
func (f *fixture) move(topic string, replicas ...int32) {
	f.t.Helper()
	var moves kadm.AlterPartitionAssignmentsReq
	moves.Assign(topic, 0, replicas)
	moved, err := f.admin.AlterPartitionAssignments(f.ctx, moves)
	f.must(errors.Join(err, moved.Error()))
	brokertest.Eventually(f.t, func() error {
		req := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}
		p := ask[*kmsg.MetadataResponse](f, replicas[0], req).Topics[0].Partitions[0]
		if !slices.Equal(p.Replicas, replicas) || len(p.ISR) != len(replicas) {
			return fmt.Errorf("replicas %v, ISR %v", p.Replicas, p.ISR)
		}
		return nil
	})
}

func (f *fixture) clusterID(via int32) string {
	return ask[*kmsg.DescribeClusterResponse](f, via, kmsg.NewPtrDescribeClusterRequest()).ClusterID
}

func (f *fixture) wantError(err error, want string) {
	f.t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		f.t.Fatalf("got %v, want an error with %q", err, want)
	}
}

func TestOneNodeGrowsIsReplacedAndShrinks(t *testing.T) {
	f := start(t, brokertest.Options{Growable: true})
	f.create("t", [][]int32{{1}})
	f.produce("t", numbers(0, 10)...)
	f.newVoter()
	f.newVoter()
	f.wantVoters(1, 1, 2, 3)
	f.move("t", 1, 2, 3)

	f.newVoter()
	f.move("t", 2, 3, 4)
	f.must(f.removeVoter(1, 1)) // It leads the quorum.
	f.must(f.Stop(1))
	f.produce("t", numbers(10, 20)...)

	// The bootstrap servers of node 2 name only node 1, which is gone.
	f.must(errors.Join(f.Kill(2), f.Kill(3), f.Kill(4), f.Restart(2, 3, 4)))
	f.wantVoters(2, 2, 3, 4)
	f.move("t", 4)
	f.must(errors.Join(f.removeVoter(4, 2), f.Stop(2), f.removeVoter(4, 3), f.Stop(3)))
	f.must(errors.Join(f.Stop(4), f.Restart(4)))
	f.wantVoters(4, 4)
	f.produce("t", numbers(20, 30)...)
	f.wantValues("t", numbers(0, 30))
}

func TestChangesOfVotersThatWouldDoHarmAreRefused(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 4})
	f.wantError(f.addVoter(4, 4), "node 4 has no controller listener")
	f.wantError(f.addVoter(4, 9), "node 9 is not running")
	wantCode(t, "adding a voter again", protocol.Code(f.addVoter(4, 1)), kerr.DuplicateVoter)
	wantCode(t, "removing an observer", protocol.Code(f.removeVoter(4, 4)), kerr.VoterNotFound)
	wrong := ask[*kmsg.RemoveRaftVoterResponse](f, 4, &kmsg.RemoveRaftVoterRequest{VoterID: 1, VoterDirectoryID: protocol.NewUUID()})
	wantCode(t, "another directory", wrong.ErrorCode, kerr.VoterNotFound)
	wrong = ask[*kmsg.RemoveRaftVoterResponse](f, 4, &kmsg.RemoveRaftVoterRequest{VoterID: 1, ClusterID: new("other")})
	wantCode(t, "another cluster", wrong.ErrorCode, kerr.InconsistentClusterID)

	f.must(f.Stop(3))
	f.wantError(f.removeVoter(4, 2), "no majority while nodes [3] do not answer")
	f.must(errors.Join(f.removeVoter(4, 3), f.removeVoter(4, 2)))
	f.wantError(f.removeVoter(4, 1), "the only voter")

	// It was down when it lost its vote, and its settings still name three voters.
	f.must(f.Restart(3))
	f.wantVoters(3, 1)
}

func TestEmptyDiskWithTheFileOfAClusterOfOneJoins(t *testing.T) {
	starts := 0
	f := start(t, brokertest.Options{Growable: true, Configure: func(id int32, cfg *broker.Config) {
		starts++
		if id == 1 && starts > 1 { // It listens for two of these, so the others' call is in time on any machine.
			cfg.Settings["controller.quorum.election.timeout.ms"] = "10000"
		}
	}})
	cluster := f.clusterID(1)
	f.newVoter()
	f.newVoter()
	f.must(errors.Join(f.Kill(1), f.ReplaceDisk(1), f.Restart(1)))
	if got := f.clusterID(1); got != cluster {
		t.Fatalf("node 1 is in cluster %s, not %s", got, cluster)
	}
	f.must(f.Stop(2))
	f.create("t", [][]int32{{1}}) // This takes its vote.
}

func TestTwoEmptyVotersDoNotFormASecondCluster(t *testing.T) {
	var log logBuffer
	f := start(t, brokertest.Options{Brokers: 3, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	cluster := f.clusterID(3)
	f.must(errors.Join(f.Kill(1), f.Kill(2), f.ReplaceDisk(1), f.ReplaceDisk(2), f.Launch(1, 2)))
	log.await(t, `joins the cluster that exists" node=1`)
	log.await(t, `joins the cluster that exists" node=2`)

	// They remember that when they start again, and the survivor is down.
	f.must(errors.Join(f.Kill(3), f.Kill(1), f.Kill(2), f.Launch(1, 2)))
	_, err := f.Recover(f.ctx, 3, true)
	f.must(errors.Join(err, f.Launch(3), f.AwaitReady(1, 2, 3)))
	if f.clusterID(1) != cluster || f.clusterID(2) != cluster {
		t.Errorf("the clusters are %s and %s, not %s", f.clusterID(1), f.clusterID(2), cluster)
	}
	f.wantVoters(1, 3)
}

func TestBootstrapServersAloneFormACluster(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 4, Configure: func(_ int32, cfg *broker.Config) {
		servers := strings.NewReplacer("1@", "", "2@", "", "3@", "").Replace(cfg.Settings["controller.quorum.voters"])
		cfg.Settings["controller.quorum.bootstrap.servers"] = servers
		delete(cfg.Settings, "controller.quorum.voters")
	}})
	f.wantVoters(4, 1, 2, 3)
	brokertest.Eventually(t, func() error {
		q := f.quorum(4)
		if len(q.Observers) != 1 || q.Observers[0].LogEndOffset != q.HighWatermark || q.Observers[0].LastCaughtUpTimestamp <= 0 {
			return fmt.Errorf("the high watermark is %d, and the observers are %+v", q.HighWatermark, q.Observers)
		}
		return nil
	})
}

func TestNodesJoinTheQuorumByThemselvesIfToldTo(t *testing.T) {
	f := start(t, brokertest.Options{Growable: true, Settings: map[string]string{"controller.quorum.auto.join.enable": "true"}})
	_, err := f.AddCandidate()
	f.must(err)
	brokertest.Eventually(t, func() error {
		if voters := f.quorum(1).CurrentVoters; len(voters) != 2 {
			return fmt.Errorf("the voters are %v", voters)
		}
		return nil
	})
	// An internal topic goes by the voters of the day on which it is made.
	brokertest.Eventually(t, func() error { return f.admin.FindGroupCoordinators(f.ctx, "g").Error() })
	f.awaitReplicaCount("__consumer_offsets", 2)
}

func (f *fixture) awaitReplicaCount(topic string, want int) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		m, err := f.admin.Metadata(f.ctx, topic)
		if got := m.Topics[topic].Partitions.NumReplicas(); err == nil && got != want {
			err = fmt.Errorf("%s has %d replicas", topic, got)
		}
		return err
	})
}

func TestInternalTopicsGrowWithTheVoters(t *testing.T) {
	f := start(t, brokertest.Options{Growable: true})
	f.create("t", [][]int32{{1}})
	var offsets kadm.Offsets
	offsets.AddOffset("t", 0, 7, -1)
	f.must(f.admin.CommitAllOffsets(f.ctx, "g", offsets))
	brokertest.Eventually(t, func() error { return f.admin.FindTxnCoordinators(f.ctx, "x").Error() })
	for range 3 {
		f.newVoter()
	}
	for _, topic := range []string{"__consumer_offsets", "__transaction_state"} {
		brokertest.Eventually(t, func() error {
			m, err := f.admin.Metadata(f.ctx, topic)
			for _, p := range m.Topics[topic].Partitions {
				if !slices.Equal(p.Replicas, []int32{1, 2, 3}) || len(p.ISR) != 3 {
					return fmt.Errorf("%s-%d has the replicas %v and the ISR %v", topic, p.Partition, p.Replicas, p.ISR)
				}
			}
			return err
		})
	}
	f.awaitReplicaCount("t", 1)
	f.must(f.Stop(1))
	brokertest.Eventually(t, func() error {
		fetched, err := f.admin.FetchOffsets(f.ctx, "g")
		if o, _ := fetched.Lookup("t", 0); err == nil && o.At != 7 {
			err = fmt.Errorf("the group's offset is %d", o.At)
		}
		return err
	})
}

func TestInternalTopicsThatAreKeptOnOneNodeAreReported(t *testing.T) {
	var log logBuffer
	registry := prometheus.NewRegistry()
	f := start(t, brokertest.Options{
		Growable: true, Logger: log.logger(), Settings: map[string]string{"offsets.topic.replication.factor": "1"},
		Configure: func(id int32, cfg *broker.Config) {
			if id == 1 {
				cfg.Registry = registry
			}
		},
	})
	wantUnreplicated := func(want float64) {
		t.Helper()
		families, err := registry.Gather()
		f.must(err)
		got := -1.0
		for _, family := range families {
			if family.GetName() == "kmirror_unreplicated_internal_partitions" {
				got = family.GetMetric()[0].GetGauge().GetValue()
			}
		}
		if got != want {
			t.Errorf("%v internal partitions are unreplicated, want %v", got, want)
		}
	}
	f.create("t", [][]int32{{1}})
	brokertest.Eventually(t, func() error { return f.admin.FindGroupCoordinators(f.ctx, "g").Error() })
	wantUnreplicated(0)
	f.newVoter()
	wantUnreplicated(4)
	log.await(t, `topics="[__consumer_offsets t]"`)
}
