package broker_test

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/protocol/batch"
)

func plainBatch(values ...string) batch.Batch {
	var records []batch.Record
	for _, v := range values {
		records = append(records, batch.Record{Timestamp: time.Now().UnixMilli(), Key: []byte(v), Value: []byte(v)})
	}
	return batch.Build(batch.NoProducer(), records)
}

func TestLeaderDiesAndComesBack(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2, 3}}, "min.insync.replicas=2")
	f.produce("t", numbers(0, 50)...)
	f.must(f.CutPower(1, 7))
	f.produce("t", numbers(50, 100)...)
	f.awaitPartition(2, "t", 2, 2, 3)
	f.must(f.Restart(1))
	f.awaitPartition(2, "t", 2, 1, 2, 3)
	f.wantValues("t", numbers(0, 100))
	f.awaitSameBytes("t", 1, 2, 3)

	elected, err := f.admin.ElectLeaders(f.ctx, kadm.ElectPreferredReplica, nil)
	f.must(errors.Join(err, elected["t"][0].Err))
	f.awaitPartition(1, "t", 1, 1, 2, 3)
}

func TestDeposedLeaderDropsWhatItNeverReplicated(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2, 3}})
	f.produce("t", "shared")
	f.Isolate(1)
	wantCode(t, "acks=1 on the isolated leader", f.rawProduce(1, "t", 1, plainBatch("alone", "too")).ErrorCode, nil)
	f.awaitPartition(2, "t", 2, 2, 3)
	wantCode(t, "acks=all on the new leader", f.rawProduce(2, "t", -1, plainBatch("kept")).ErrorCode, nil)
	f.Rejoin(1)
	f.awaitPartition(1, "t", 2, 1, 2, 3)
	f.awaitSameBytes("t", 2, 1, 3)
	f.wantValues("t", []string{"shared", "kept"})
}

func TestTooFewInSyncReplicasRefuseAcksAll(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2}}, "min.insync.replicas=2")
	f.must(f.Stop(2))
	f.awaitPartition(1, "t", 1, 1)
	wantCode(t, "acks=all", f.rawProduce(1, "t", -1, plainBatch("refused")).ErrorCode, kerr.NotEnoughReplicas)
	wantCode(t, "acks=1", f.rawProduce(1, "t", 1, plainBatch("taken")).ErrorCode, nil)
	f.must(f.Restart(2))
	f.produce("t", "again")
	f.wantValues("t", []string{"taken", "again"})
}

func TestLaggingFollowerLeavesTheISR(t *testing.T) {
	// The session is long, so only the leader's own judgement can drop the follower.
	f := start(t, brokertest.Options{
		Brokers: 3, Settings: map[string]string{"broker.session.timeout.ms": "600000", "replica.lag.time.max.ms": "1000"},
	})
	f.create("t", [][]int32{{1, 2}})
	f.produce("t", "both")
	f.must(f.Kill(2))
	f.produce("t", "one")
	f.awaitPartition(1, "t", 1, 1)
}

func TestEmptyDiskIsRebuilt(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2, 3}})
	f.produce("t", numbers(0, 100)...)
	f.must(errors.Join(f.Kill(1), f.ReplaceDisk(1), f.Restart(1)))
	f.awaitPartition(1, "t", 2, 1, 2, 3)
	f.awaitSameBytes("t", 2, 1)
}

func TestLastReplicaOnAnEmptyDiskWaitsForAnUncleanElection(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2}})
	f.produce("t", "on both")
	f.must(f.Stop(2))
	f.produce("t", "only on 1")
	f.must(errors.Join(f.Kill(1), f.Restart(2), f.ReplaceDisk(1), f.Restart(1)))
	f.awaitPartition(1, "t", -1)

	// The empty replica is the preferred one, but the other has the better log.
	elected := ask[*kmsg.ElectLeadersResponse](f, 1, &kmsg.ElectLeadersRequest{ElectionType: 1}).Topics[0].Partitions[0]
	wantCode(t, "unclean election", elected.ErrorCode, nil)
	f.awaitPartition(1, "t", 2, 1, 2)
	f.wantValues("t", []string{"on both"})
}

func TestLastReplicaWhoseDirectoryWasDeletedDoesNotEraseTheOthers(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2}})
	f.create("kept", [][]int32{{1, 2}})
	f.produce("t", "on both")
	f.produce("kept", "on both")
	f.must(errors.Join(f.Stop(2), f.Stop(1), f.Disk(1).RemoveAll(filepath.Join(f.DataDir(1), "t-0")), f.Restart(2, 1)))
	f.awaitPartition(1, "kept", 1, 1, 2)
	if p := ask[*kmsg.MetadataResponse](f, 1, &kmsg.MetadataRequest{
		Topics: []kmsg.MetadataRequestTopic{{Topic: new("t")}},
	}).Topics[0].Partitions[0]; p.Leader != -1 {
		t.Fatalf("broker %d leads, with the ISR %v", p.Leader, p.ISR)
	}
	f.must(f.Stop(1))
	elect := &kmsg.ElectLeadersRequest{ElectionType: 1, Topics: []kmsg.ElectLeadersRequestTopic{{Topic: "t", Partitions: []int32{0}}}}
	wantCode(t, "unclean election", ask[*kmsg.ElectLeadersResponse](f, 2, elect).Topics[0].Partitions[0].ErrorCode, nil)
	f.must(f.Restart(1))
	f.awaitSameBytes("t", 2, 1)
	f.wantValues("t", []string{"on both"})
}

func TestUncleanElectionFollowsItsSetting(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2}})
	f.must(f.Stop(2))
	f.awaitPartition(3, "t", 1, 1)
	f.must(errors.Join(f.Stop(1), f.Restart(2)))
	f.awaitPartition(2, "t", -1, 1)
	altered, err := f.admin.AlterTopicConfigs(f.ctx, []kadm.AlterConfig{{Name: "unclean.leader.election.enable", Value: new("true")}}, "t")
	f.must(errors.Join(err, altered[0].Err))
	f.awaitPartition(2, "t", 2, 2)
}

func TestNewBrokerJoinsAndTakesOverAPartition(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2}})
	f.produce("t", numbers(0, 100)...)
	id, err := f.Add()
	f.must(err)
	var moves kadm.AlterPartitionAssignmentsReq
	moves.Assign("t", 0, []int32{id, 3})
	moved, err := f.admin.AlterPartitionAssignments(f.ctx, moves)
	f.must(errors.Join(err, moved.Error()))
	if p := f.awaitPartition(id, "t", id, 3, id); !slices.Equal(p.Replicas, []int32{id, 3}) {
		t.Errorf("replicas = %v", p.Replicas)
	}
	f.wantValues("t", numbers(0, 100))
	brokertest.Eventually(t, func() error {
		if left, _ := f.logBytes(1, "t"); len(left) > 0 {
			return errors.New("the old replica still has its log")
		}
		return nil
	})

	unregister := func() int16 {
		return ask[*kmsg.UnregisterBrokerResponse](f, 2, &kmsg.UnregisterBrokerRequest{BrokerID: id}).ErrorCode
	}
	wantCode(t, "unregister a running broker", unregister(), kerr.InvalidRequest)
	f.must(f.Stop(id))
	wantCode(t, "unregister a broker that has replicas", unregister(), kerr.InvalidRequest)
	deleted, err := f.admin.DeleteTopic(f.ctx, "t")
	f.must(errors.Join(err, deleted.Err))
	wantCode(t, "unregister an empty, stopped broker", unregister(), nil)
}

func TestFullDiskMovesLeadershipUntilThereIsRoom(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2, 3}})
	f.create("alone", [][]int32{{1}})
	f.produce("t", numbers(0, 10)...)
	f.produce("alone", "before")
	f.Disk(1).Fail(syscall.ENOSPC)
	f.produce("t", numbers(10, 20)...)
	if p := f.awaitPartition(2, "t", 2, 2, 3); !slices.Equal(p.OfflineReplicas, []int32{1}) {
		t.Errorf("offline replicas = %v", p.OfflineReplicas)
	}
	refused := f.rawProduce(1, "alone", -1, plainBatch("during"))
	wantCode(t, "a write to the full disk", refused.ErrorCode, kerr.KafkaStorageError)
	if !strings.Contains(*refused.ErrorMessage, "no space left") {
		t.Errorf("the error does not name the cause: %s", *refused.ErrorMessage)
	}

	f.Disk(1).Fail(nil)
	f.awaitPartition(2, "t", 2, 1, 2, 3)
	f.wantValues("t", numbers(0, 20))
	f.produce("alone", "after")
	f.wantValues("alone", []string{"before", "after"})
}

func TestWholeClusterRestartsFromDisk(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3, Dir: t.TempDir()})
	f.create("t", [][]int32{{1, 2, 3}})
	f.produce("t", numbers(0, 10)...)
	f.must(errors.Join(f.Stop(1), f.Stop(2), f.Stop(3), f.Restart(1, 2, 3)))
	f.produce("t", numbers(10, 20)...)
	f.must(errors.Join(f.Kill(1), f.Kill(2), f.Kill(3), f.Restart(1, 2, 3)))
	f.produce("t", numbers(20, 30)...)
	f.wantValues("t", numbers(0, 30))
	f.awaitSameBytes("t", 1, 2, 3)
}

func TestLeadershipReturnsToThePreferredReplica(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3, Settings: map[string]string{"leader.imbalance.check.interval.seconds": "1"}})
	f.create("t", [][]int32{{3, 1}})
	f.must(f.Stop(3))
	f.awaitPartition(1, "t", 1, 1)
	f.must(f.Restart(3))
	f.awaitPartition(1, "t", 3, 1, 3)
}

func TestStrangersAreRefused(t *testing.T) {
	var member map[string]string
	f := start(t, brokertest.Options{Brokers: 4, Configure: func(id int32, cfg *broker.Config) {
		if id == 4 {
			member = cfg.Settings
		}
	}})
	join := func(id int, dir string) error {
		settings := maps.Clone(member)
		settings["node.id"] = fmt.Sprint(id)
		settings["log.dirs"] = dir
		settings["listeners"] = "PLAINTEXT://127.0.0.1:0"
		b, err := broker.Start(broker.Config{Settings: settings})
		if err != nil {
			return err
		}
		return errors.Join(b.Ready(f.ctx), b.Close())
	}
	wantError := func(err error, want string) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	wantError(join(4, t.TempDir()), "node.id 4 is in use")

	other := brokertest.Start(t, brokertest.Options{Brokers: 4, Dir: t.TempDir()})
	f.must(errors.Join(other.Stop(4), f.Stop(4)))
	wantError(join(4, other.DataDir(4)), "belongs to cluster")
	wantError(join(5, other.DataDir(4)), "belongs to node 4")

	alone := brokertest.Start(t, brokertest.Options{Dir: t.TempDir()})
	f.must(alone.Stop(1))
	member = maps.Clone(member)
	member["controller.quorum.voters"] = strings.Replace(member["controller.quorum.voters"], "1@", "9@", 1)
	wantError(join(1, alone.DataDir(1)), "belongs to cluster")
}

func TestLogsOutliveTheLossOfTheMetadataLog(t *testing.T) {
	f := start(t, brokertest.Options{Dir: t.TempDir()})
	f.create("t", [][]int32{{1}})
	f.produce("t", "the only copy")
	metadata := filepath.Join(f.DataDir(1), "metadata")
	aside := filepath.Join(t.TempDir(), "metadata")
	f.must(errors.Join(f.Stop(1), os.Rename(metadata, aside)))
	for range 5 { // The node registers while its own controller becomes active, and must be refused whichever is first.
		if err := f.Restart(1); err == nil || !strings.Contains(err.Error(), "belongs to cluster") {
			left, _ := f.logBytes(1, "t")
			t.Fatalf("got %v, want a refusal that names the clusters; %d bytes of the log are left", err, len(left))
		}
	}
	f.must(errors.Join(os.RemoveAll(metadata), os.Rename(aside, metadata), f.Restart(1)))
	f.wantValues("t", []string{"the only copy"})
}

func TestLogsOutliveTheReturnOfOlderMetadata(t *testing.T) {
	f := start(t, brokertest.Options{Dir: t.TempDir()})
	dir := f.DataDir(1)
	metadata := filepath.Join(dir, "metadata")
	older := filepath.Join(t.TempDir(), "older")
	newer := filepath.Join(t.TempDir(), "newer")
	f.must(errors.Join(f.Stop(1), os.CopyFS(older, os.DirFS(metadata)), f.Restart(1)))
	f.create("t", [][]int32{{1}})
	f.produce("t", "the only copy")
	f.must(errors.Join(f.Stop(1), os.Rename(metadata, newer), os.Rename(older, metadata), f.Restart(1), f.Stop(1)))
	aside, err := filepath.Glob(filepath.Join(dir, "truncated", "t-0", "*", "t-0"))
	f.must(err)
	if len(aside) != 1 {
		t.Fatalf("the log is kept in %q, want one directory", aside)
	}
	f.must(errors.Join(os.RemoveAll(metadata), os.Rename(newer, metadata), os.Rename(aside[0], filepath.Join(dir, "t-0")), f.Restart(1)))
	f.wantValues("t", []string{"the only copy"})
}

// Otherwise the leader could credit a replica that comes back, empty, with what it had fetched before.
func TestRemovingAReplicaRaisesTheLeaderEpoch(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2}})
	before := f.awaitPartition(1, "t", 1, 1, 2).LeaderEpoch
	var moves kadm.AlterPartitionAssignmentsReq
	moves.Assign("t", 0, []int32{1, 3})
	moved, err := f.admin.AlterPartitionAssignments(f.ctx, moves)
	f.must(errors.Join(err, moved.Error()))
	if after := f.awaitPartition(1, "t", 1, 1, 3).LeaderEpoch; after <= before {
		t.Errorf("the leader epoch went from %d to %d", before, after)
	}
}
