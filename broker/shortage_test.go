package broker_test

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/storage/vfs"
)

var seed = flag.Uint64("seed", 1, "seeds the tests of shortages and damage")

// awaitHealthy waits until every replica of partition 0 is in sync and online.
func (f *fixture) awaitHealthy(topic string) {
	f.t.Helper()
	for _, id := range f.IDs() {
		brokertest.Eventually(f.t, func() error {
			if p := f.describe(id, topic); p.LeaderID < 0 || len(p.ISR) < len(p.Replicas) || len(p.OfflineReplicas) > 0 {
				return fmt.Errorf("%s has leader %d, ISR %v and offline replicas %v", topic, p.LeaderID, p.ISR, p.OfflineReplicas)
			}
			return nil
		})
	}
}

// A shortage fails one kind of call on one broker.
type shortage struct {
	op    vfs.Op
	cause syscall.Errno
}

func TestEachKindOfCallFailsForAWhileAndTheBrokerRecoversUnaided(t *testing.T) {
	shortages := []shortage{
		{vfs.OpCreate, syscall.ENOSPC}, {vfs.OpWrite, syscall.ENOSPC}, {vfs.OpSync, syscall.ENOSPC}, {vfs.OpRename, syscall.ENOSPC},
		{vfs.OpRemove, syscall.ENOSPC}, {vfs.OpCreate, syscall.EMFILE}, {vfs.OpRead, syscall.EMFILE}, {vfs.OpSync, syscall.EMFILE},
	}
	for i, s := range shortages {
		for _, replicas := range [][]int32{{1}, {1, 2, 3}} {
			t.Run(fmt.Sprintf("%s: %v: %d replicas", s.op, s.cause, len(replicas)), func(t *testing.T) {
				t.Logf("-seed %d", *seed)
				outlastShortage(t, s, replicas, rand.New(rand.NewPCG(*seed, uint64(i))))
			})
		}
	}
}

func outlastShortage(t *testing.T, s shortage, replicas []int32, random *rand.Rand) {
	f := start(t, brokertest.Options{Brokers: len(replicas), Settings: map[string]string{
		"log.max.open.files": "1", "replica.high.watermark.checkpoint.interval.ms": "20", "replica.fetch.wait.max.ms": "20",
	}})
	f.create("t", [][]int32{replicas}, "segment.bytes=200", "flush.messages=3")
	f.create("again", [][]int32{replicas})
	f.produce("again", "old")
	victim := replicas[random.IntN(len(replicas))]
	if s.op == vfs.OpRead {
		victim = 1 // A follower reads nothing.
	}
	var spared, failures atomic.Int32
	spared.Store(random.Int32N(3))
	// The workload blocks for as long as the broker cannot do what it asks, so the shortage ends by the clock.
	lasts := time.Duration(500+random.IntN(1000)) * time.Millisecond
	ends := sync.OnceValue(func() time.Time { return time.Now().Add(lasts) })
	f.Disk(victim).Inject(func(op vfs.Op, _ string) error {
		if op != s.op || spared.Add(-1) >= 0 || time.Now().After(ends()) {
			return nil
		}
		failures.Add(1)
		return s.cause
	})

	const records = 60
	for next := 0; next < records; next += 4 {
		f.produce("t", numbers(next, next+4)...)
		if next == 20 {
			_, err := f.admin.DeleteTopic(f.ctx, "again")
			f.must(err)
			f.create("again", [][]int32{replicas})
		}
		if next%12 == 8 {
			f.deleteRecords("t", int64(next/2))
			f.wantValues("t", numbers(next/2, next+4))
		}
	}
	f.must(f.Client(t, kgo.UnknownTopicRetries(-1)).ProduceSync(f.ctx, &kgo.Record{Topic: "again", Value: []byte("new")}).FirstErr())
	time.Sleep(time.Until(ends()))
	f.produce("t", fmt.Sprint(records))
	f.awaitHealthy("t")
	f.awaitHealthy("again")
	f.wantValues("t", numbers(28, records+1))
	f.wantValues("again", []string{"new"})
	f.awaitSameBytes("again", replicas...)
	if failures.Load() == 0 {
		t.Error("no call failed")
	}
	f.Disk(victim).Inject(nil)
}

// fill writes to partition 0 until a broker refuses for lack of room, and returns how many records it took.
func (f *fixture) fill(leader int32, topic string) (records int) {
	f.t.Helper()
	for ; ; records++ {
		answer := f.rawProduce(leader, topic, -1, plainBatch(strings.Repeat("v", 50_000)))
		if answer.ErrorCode != 0 {
			wantCode(f.t, "a write to a full disk", answer.ErrorCode, kerr.KafkaStorageError)
			if !strings.Contains(*answer.ErrorMessage, "no room") {
				f.t.Errorf("the error does not name the cause: %s", *answer.ErrorMessage)
			}
			return records
		}
	}
}

func (f *fixture) memory(id int32) *vfs.Mem { return f.Disk(id).Unwrap().(*vfs.Mem) }

func (f *fixture) deleteRecords(topic string, offset int64) {
	f.t.Helper()
	var offsets kadm.Offsets
	offsets.AddOffset(topic, 0, offset, -1)
	brokertest.Eventually(f.t, func() error {
		deleted, err := f.admin.DeleteRecords(f.ctx, offsets)
		return errors.Join(err, deleted.Error())
	})
}

func TestAFullDiskServesReadsAndCommitsAndRestartsAndResumes(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.memory(1).SetCapacity(8 << 20)
	f.create("t", [][]int32{{1}}, "segment.bytes=500000")
	records := f.fill(1, "t")
	f.must(errors.Join(f.Kill(1), f.Restart(1)))
	f.wantValues("t", slices.Repeat([]string{strings.Repeat("v", 50_000)}, records))
	var offsets kadm.Offsets
	offsets.AddOffset("t", 0, 1, -1)
	f.must(f.admin.CommitAllOffsets(f.ctx, "g", offsets))
	f.deleteRecords("t", int64(records))
	f.produce("t", "more")
	f.awaitHealthy("t")
	f.wantValues("t", []string{"more"})
}

func TestAFollowerWithNoRoomFreesWhatItsLeaderDeletes(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.memory(2).SetCapacity(8 << 20)
	f.create("t", [][]int32{{1, 2}}, "segment.bytes=500000")
	for len(f.describe(1, "t").OfflineReplicas) == 0 {
		f.rawProduce(1, "t", -1, plainBatch(strings.Repeat("v", 50_000))) // A client would compress it to a twentieth.
	}
	f.deleteRecords("t", f.highWatermark(1, "t"))
	f.produce("t", "more")
	f.awaitHealthy("t")
	f.awaitSameBytes("t", 1, 2)
}
