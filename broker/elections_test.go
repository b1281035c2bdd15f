package broker_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

// describe returns a broker's view of partition 0.
func (f *fixture) describe(via int32, topic string) kmsg.DescribeTopicPartitionsResponseTopicPartition {
	f.t.Helper()
	req := kmsg.NewPtrDescribeTopicPartitionsRequest()
	req.Topics = []kmsg.DescribeTopicPartitionsRequestTopic{{Topic: topic}}
	return ask[*kmsg.DescribeTopicPartitionsResponse](f, via, req).Topics[0].Partitions[0]
}

func (f *fixture) awaitEligible(via int32, topic string, elr, lastKnown []int32) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		p := f.describe(via, topic)
		slices.Sort(p.EligibleLeaderReplicas)
		slices.Sort(p.LastKnownELR)
		if !slices.Equal(p.EligibleLeaderReplicas, elr) || !slices.Equal(p.LastKnownELR, lastKnown) {
			return fmt.Errorf("ELR %v and last known ELR %v, want %v and %v", p.EligibleLeaderReplicas, p.LastKnownELR, elr, lastKnown)
		}
		return nil
	})
}

// highWatermark asks the leader of partition 0.
func (f *fixture) highWatermark(leader int32, topic string) int64 {
	f.t.Helper()
	req := kmsg.NewPtrListOffsetsRequest()
	req.Topics = []kmsg.ListOffsetsRequestTopic{
		{Topic: topic, Partitions: []kmsg.ListOffsetsRequestTopicPartition{{CurrentLeaderEpoch: -1, Timestamp: -1}}},
	}
	var offset int64
	brokertest.Eventually(f.t, func() error {
		p := ask[*kmsg.ListOffsetsResponse](f, leader, req).Topics[0].Partitions[0]
		offset = p.Offset
		return kerr.ErrorForCode(p.ErrorCode)
	})
	return offset
}

// produceInTens writes "from" up to "to" in batches of ten.
func (f *fixture) produceInTens(leader int32, topic string, from, to int) {
	f.t.Helper()
	for values := range slices.Chunk(numbers(from, to), 10) {
		f.must(kerr.ErrorForCode(f.rawProduce(leader, topic, -1, plainBatch(values...)).ErrorCode))
	}
}

// crash kills brokers in one instant, leaving nothing synced that was not.
func (f *fixture) crash(ids ...int32) {
	f.t.Helper()
	for _, id := range ids {
		f.Isolate(id)
	}
	for _, id := range ids {
		f.Disk(id).CrashAt(0)
	}
	for _, id := range ids {
		_ = f.Kill(id) // It reports that its disk has gone.
		f.Disk(id).Inject(nil)
		f.Rejoin(id)
	}
}

// loseTail leaves a crashed broker only the first records of partition 0, as a power cut could.
func (f *fixture) loseTail(id int32, topic string, keep int64) {
	f.t.Helper()
	data, err := f.logBytes(id, topic)
	f.must(err)
	size := 0
	for b := range batch.All(data) {
		if b.EndOffset() <= keep {
			size += b.Size()
		}
	}
	file, err := f.Disk(id).OpenFile(filepath.Join(f.DataDir(id), topic+"-0", "00000000000000000000.log"), os.O_RDWR)
	f.must(err)
	f.must(errors.Join(file.Truncate(int64(size)), file.Close()))
}

// savedValues returns the values of the sound batches that a broker keeps under truncated/.
func (f *fixture) savedValues(id int32) (values []string) {
	f.t.Helper()
	var walk func(dir string)
	walk = func(dir string) {
		entries, _ := f.Disk(id).ReadDir(dir) // There may be none yet.
		for _, e := range entries {
			path := filepath.Join(dir, e.Name)
			if e.IsDir {
				walk(path)
			} else if strings.HasSuffix(e.Name, ".log") {
				data, err := vfs.ReadFile(f.Disk(id), path)
				f.must(err)
				for b := range batch.All(data) {
					for r, err := range b.Records(batch.MaxDecompressed) {
						f.must(err)
						values = append(values, string(r.Value))
					}
				}
			}
		}
	}
	walk(filepath.Join(f.DataDir(id), "truncated"))
	return values
}

func TestAfterACrashOfAllTheLongestLogLeadsInAnyOrderOfReturn(t *testing.T) {
	for _, short := range []int32{1, 2, 3} {
		t.Run(fmt.Sprint("short log on ", short), func(t *testing.T) {
			f := start(t, brokertest.Options{Brokers: 3})
			f.create("t", [][]int32{{1, 2, 3}})
			f.produceInTens(1, "t", 0, 1000)
			f.crash(1, 2, 3)
			f.loseTail(short, "t", 100)
			f.must(errors.Join(f.Restart(2, 3), f.Restart(1)))
			f.wantValues("t", numbers(0, 1000))
			f.awaitSameBytes("t", 1, 2, 3)
		})
	}
}

func TestAfterACrashOfAllAnyTwoServe(t *testing.T) {
	for _, back := range [][]int32{{1, 2}, {1, 3}, {2, 3}} {
		t.Run(fmt.Sprint(back), func(t *testing.T) {
			f := start(t, brokertest.Options{Brokers: 3})
			f.create("t", [][]int32{{1, 2, 3}}, "min.insync.replicas=2")
			f.create("pair", [][]int32{{1, 2}})
			f.produceInTens(1, "t", 0, 100)
			f.produceInTens(1, "pair", 0, 100)
			f.crash(1, 2, 3)
			f.loseTail(back[0], "t", 10)
			f.must(f.Restart(back...))
			f.produce("t", numbers(100, 110)...)
			f.wantValues("t", numbers(0, 110))
			f.wantValues("pair", numbers(0, 100))
		})
	}
}

func TestWhatOnlyTheAbsentReplicaHadIsSavedWhenItReturns(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2, 3}})
	f.produceInTens(1, "t", 0, 100)
	f.crash(1, 2, 3)
	f.loseTail(1, "t", 30)
	f.loseTail(2, "t", 60)
	f.must(f.Restart(1, 2))
	f.produce("t", "later")
	f.must(f.Restart(3))
	f.awaitSameBytes("t", 1, 2, 3)
	f.wantValues("t", append(numbers(0, 60), "later"))
	if got := f.savedValues(3); !slices.Equal(got, numbers(60, 100)) {
		t.Errorf("truncated/ holds %v, want 60 to 99", got)
	}
}

func TestHighWatermarkWaitsBelowMinInSyncReplicas(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2}}, "min.insync.replicas=2")
	f.produce("t", "both")
	f.must(f.Stop(2))
	f.awaitEligible(1, "t", []int32{2}, nil)
	wantCode(t, "acks=1", f.rawProduce(1, "t", 1, plainBatch("one")).ErrorCode, nil)
	if got := f.highWatermark(1, "t"); got != 1 {
		t.Errorf("the high watermark is %d, want 1", got)
	}
	f.must(f.Restart(2))
	f.wantValues("t", []string{"both", "one"})
	f.awaitEligible(1, "t", nil, nil)
}

func TestAnEligibleReplicaLeadsWhenTheLastInSyncIsGone(t *testing.T) {
	for name, stop := range map[string]func(*fixture){
		"stopped": func(f *fixture) { f.must(f.Stop(5)) },
		"crashed": func(f *fixture) { f.crash(5) },
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, brokertest.Options{Brokers: 5})
			f.create("t", [][]int32{{4, 5}}, "min.insync.replicas=2")
			f.produceInTens(4, "t", 0, 50)
			stop(f)
			f.awaitEligible(4, "t", []int32{5}, nil)
			f.must(errors.Join(f.Stop(4), f.Restart(5)))
			f.awaitPartition(5, "t", 5, 5)
			if got := f.highWatermark(5, "t"); got != 50 {
				t.Errorf("the high watermark is %d, want 50", got)
			}
			f.wantValues("t", numbers(0, 50))
		})
	}
}

func TestAReplicaThatLostCommittedRecordsWaitsForOneThatHasThem(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 5})
	f.create("t", [][]int32{{4, 5}}, "min.insync.replicas=2")
	f.create("whole", [][]int32{{4, 5}}, "min.insync.replicas=2")
	f.produceInTens(4, "t", 0, 50)
	f.crash(5)
	f.loseTail(5, "t", 20)
	f.awaitEligible(4, "t", []int32{5}, nil)
	f.must(errors.Join(f.Stop(4), f.Restart(5)))
	f.awaitPartition(5, "whole", 5, 5) // Both were decided in one round.
	f.awaitPartition(5, "t", -1, 4)
	f.must(f.Restart(4))
	f.awaitPartition(5, "t", 4, 4, 5)
	f.wantValues("t", numbers(0, 50))
}

func TestAnUncleanElectionPrefersTheLongerLog(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2}})
	f.produce("t", "on both")
	f.must(f.Stop(2))
	f.produce("t", "only on 1")
	f.must(errors.Join(f.Kill(1), f.Restart(2), f.ReplaceDisk(1), f.Restart(1)))
	f.awaitPartition(1, "t", -1)
	f.setTopicConfig("t", "unclean.leader.election.enable", "true")
	f.awaitPartition(1, "t", 2, 1, 2)
	f.wantValues("t", []string{"on both"})
}

func (f *fixture) setTopicConfig(topic, name, value string) {
	f.t.Helper()
	altered, err := f.admin.AlterTopicConfigs(f.ctx, []kadm.AlterConfig{{Name: name, Value: &value}}, topic)
	f.must(err)
	f.must(altered[0].Err)
}
