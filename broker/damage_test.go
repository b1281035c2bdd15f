package broker_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

// damageRecords is how many records startDamageable's topic has had. The first ten have been deleted.
const damageRecords = 600

// startDamageable starts a cluster whose topic "t" has every kind of file on each broker, and is led by broker 1.
func startDamageable(t *testing.T, brokers int, settings map[string]string) *fixture {
	all := map[string]string{"replica.high.watermark.checkpoint.interval.ms": "20", "replica.fetch.wait.max.ms": "20"}
	maps.Copy(all, settings)
	f := start(t, brokertest.Options{Brokers: brokers, Settings: all})
	f.create("t", [][]int32{f.IDs()}, "segment.bytes=3000", "flush.messages=1")
	f.produceInTens(1, "t", 0, damageRecords)
	f.deleteRecords("t", 10)
	for _, id := range f.IDs() {
		brokertest.Eventually(t, func() error {
			if len(f.files(id, ".summary")) < 2 || len(f.files(id, "checkpoint")) == 0 {
				return fmt.Errorf("broker %d has yet to write its summaries and checkpoint", id)
			}
			return nil
		})
	}
	return f
}

// files lists the paths that end in suffix, among a broker's own files and those of partition 0 of "t".
func (f *fixture) files(id int32, suffix string) (paths []string) {
	for _, dir := range []string{f.DataDir(id), filepath.Join(f.DataDir(id), "t-0")} {
		entries, err := f.Disk(id).ReadDir(dir)
		f.must(err)
		for _, e := range entries {
			if strings.HasSuffix(e.Name, suffix) {
				paths = append(paths, filepath.Join(dir, e.Name))
			}
		}
	}
	return paths
}

// flip changes one bit of a file, and returns what the file held before.
func (f *fixture) flip(id int32, path string, random *rand.Rand) []byte {
	f.t.Helper()
	before, err := vfs.ReadFile(f.Disk(id), path)
	f.must(err)
	bit := random.Int64N(8 * int64(len(before)))
	if strings.HasSuffix(path, ".log") && random.IntN(2) == 0 {
		bit %= 8 * 21 // The fields that a batch's CRC leaves out.
	}
	f.t.Logf("-seed %d flips bit %d of %s", *seed, bit, path)
	f.must(f.memory(id).FlipBit(path, bit))
	return before
}

// eachFlip runs test for each kind of file, with its broker running and stopped. test calls flip when it is ready.
func eachFlip(t *testing.T, test func(t *testing.T, flip func(f *fixture, id int32) (startErr error))) {
	for i, kind := range []string{".log", ".summary", "state", "checkpoint", "kmirror.json"} {
		for _, stopped := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, stopped %v", kind, stopped), func(t *testing.T) {
				test(t, func(f *fixture, id int32) error {
					random := rand.New(rand.NewPCG(*seed, uint64(10*i)+uint64(id)))
					if stopped {
						f.must(f.Stop(id))
					}
					paths := f.files(id, kind)
					f.flip(id, paths[random.IntN(len(paths))], random)
					if stopped {
						return f.Restart(id)
					}
					return nil
				})
			})
		}
	}
}

var scrubbing = map[string]string{"log.scrub.interval.ms": "100"}

// awaitScrub returns once a broker has made a whole pass since the call.
func (f *fixture) awaitScrub(id int32) {
	f.t.Helper()
	var last []byte
	for range 3 {
		brokertest.Eventually(f.t, func() error {
			now, err := vfs.ReadFile(f.Disk(id), filepath.Join(f.DataDir(id), "scrub"))
			if err != nil || bytes.Equal(now, last) {
				return fmt.Errorf("the scrub has not moved: %w", err)
			}
			last = now
			return nil
		})
	}
}

func TestWithThreeReplicasAFlippedBitLosesNothingAndIsMended(t *testing.T) {
	for victim, role := range map[int32]string{1: "leader", 2: "follower"} {
		t.Run(role, func(t *testing.T) {
			eachFlip(t, func(t *testing.T, flip func(*fixture, int32) error) {
				f := startDamageable(t, 3, scrubbing)
				f.must(flip(f, victim))
				f.wantValues("t", numbers(10, damageRecords))
				f.awaitScrub(victim)
				f.awaitSameRecords("t", 3, 1, 2)
				f.awaitHealthy("t")

				// What is left on its disk opens and serves alone.
				f.must(errors.Join(f.Stop(victim), f.Restart(victim)))
				f.awaitHealthy("t")
				f.reassign("t", victim)
				f.awaitPartition(victim, "t", victim, victim)
				f.wantValues("t", numbers(10, damageRecords))
			})
		})
	}
}

// awaitSameRecords waits until some brokers' segments are equal from offset 10 on.
func (f *fixture) awaitSameRecords(topic string, ids ...int32) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		sound, err := f.logBytes(ids[0], topic)
		if err != nil {
			return err
		}
		kept := sound[batch.Batch(sound).Size():]
		for _, id := range ids[1:] {
			if got, err := f.logBytes(id, topic); err != nil || !bytes.HasSuffix(got, kept) {
				return fmt.Errorf("broker %d's bytes differ from broker %d's: %w", id, ids[0], err)
			}
		}
		return nil
	})
}

func (f *fixture) reassign(topic string, replicas ...int32) {
	f.t.Helper()
	var moves kadm.AlterPartitionAssignmentsReq
	moves.Assign(topic, 0, replicas)
	moved, err := f.admin.AlterPartitionAssignments(f.ctx, moves)
	f.must(errors.Join(err, moved.Error()))
}

func TestWithOneReplicaAFlippedBitServesNothingWrongAndDeletesNothing(t *testing.T) {
	eachFlip(t, func(t *testing.T, flip func(*fixture, int32) error) {
		f := startDamageable(t, 1, scrubbing)
		sound, err := f.logBytes(1, "t")
		f.must(err)
		f.must(flip(f, 1))
		f.awaitScrub(1)
		refused := 0
		for want := range batch.All(sound[batch.Batch(sound).Size():]) {
			req := kmsg.NewPtrFetchRequest()
			req.Version = 11
			req.Topics = []kmsg.FetchRequestTopic{{Topic: "t", Partitions: []kmsg.FetchRequestTopicPartition{
				{FetchOffset: want.BaseOffset(), CurrentLeaderEpoch: -1, PartitionMaxBytes: 1},
			}}}
			resp, err := f.dial(1).Exchange(f.ctx, req)
			f.must(err)
			got := resp.(*kmsg.FetchResponse).Topics[0].Partitions[0]
			if got.ErrorCode == kerr.KafkaStorageError.Code {
				refused++
			} else if !bytes.Equal(got.RecordBatches, want) {
				t.Fatalf("offset %d is answered with code %d and other bytes than were written", want.BaseOffset(), got.ErrorCode)
			}
		}
		if offline := f.describe(1, "t").OfflineReplicas; refused > 0 && len(offline) == 0 {
			t.Errorf("%d batches cannot be read, and the replica is not named", refused)
		}
		if left, err := f.logBytes(1, "t"); err != nil || len(left) != len(sound) {
			t.Errorf("%d of %d bytes are left (%v)", len(left), len(sound), err)
		}
	})
}

func TestDamageOnAFollowerIsFoundWhenItLeads(t *testing.T) {
	f := startDamageable(t, 3, nil)
	f.flip(2, f.files(2, ".log")[1], rand.New(rand.NewPCG(*seed, 0)))
	f.must(f.Stop(1))
	f.wantValues("t", numbers(10, damageRecords))
	f.awaitSameRecords("t", 3, 2)
	f.must(f.Restart(1))
	f.awaitHealthy("t")
}

func TestReplicasThatAreAllDamagedInDifferentPlacesMendEachOther(t *testing.T) {
	f := startDamageable(t, 3, scrubbing)
	sound, err := f.logBytes(1, "t")
	f.must(err)
	for _, id := range f.IDs() {
		f.flip(id, f.files(id, ".log")[id], rand.New(rand.NewPCG(*seed, 0)))
	}
	f.wantValues("t", numbers(10, damageRecords))
	f.awaitSameBytes("t", 1, 2, 3)
	if got, _ := f.logBytes(1, "t"); !bytes.Equal(got, sound) {
		t.Error("the replicas agree on other bytes than were written")
	}
	f.awaitHealthy("t")
}

func TestADamagedCoordinatorLogMakesWayForASoundOne(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3, Settings: map[string]string{"offsets.topic.num.partitions": "1"}})
	f.create("t", [][]int32{{1}})
	for at := range int64(20) {
		var offsets kadm.Offsets
		offsets.AddOffset("t", 0, at, -1)
		f.must(f.admin.CommitAllOffsets(f.ctx, "g", offsets))
	}
	replicas := f.describe(1, "__consumer_offsets").Replicas
	path := filepath.Join(f.DataDir(replicas[1]), "__consumer_offsets-0", "00000000000000000000.log")
	f.flip(replicas[1], path, rand.New(rand.NewPCG(*seed, 0)))
	f.must(f.Stop(replicas[0]))
	admin := kadm.NewClient(brokertest.NewClient(t, []string{f.Addr(replicas[2])}))
	brokertest.Eventually(t, func() error {
		committed, err := admin.FetchOffsets(f.ctx, "g")
		if err == nil && committed["t"][0].At != 19 {
			t.Fatalf("the group is at %d", committed["t"][0].At)
		}
		return err
	})
	f.awaitSameBytes("__consumer_offsets", replicas[1:]...)
}
