package broker_test

import (
	"errors"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

var neverCheckpointing = map[string]string{"replica.high.watermark.checkpoint.interval.ms": "3600000"}

func (f *fixture) partitionDir(id int32) string { return filepath.Join(f.DataDir(id), "t-0") }

func TestADirectoryDeletedUnderARunningBrokerLosesNothing(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}})
	f.produceInTens(1, "t", 0, 100)
	f.must(f.Disk(1).RemoveAll(f.partitionDir(1)))
	f.produceInTens(1, "t", 100, 110)
	f.must(errors.Join(f.CutPower(1, 0), f.Restart(1)))
	f.wantValues("t", numbers(0, 110))
}

func TestAFlippedBitInAcknowledgedRecordsBeyondTheCheckpointCutsNothing(t *testing.T) {
	f := start(t, brokertest.Options{Settings: neverCheckpointing})
	f.create("t", [][]int32{{1}})
	f.produceInTens(1, "t", 0, 100)
	sound, err := f.logBytes(1, "t")
	f.must(errors.Join(err, f.Kill(1)))
	f.must(f.memory(1).FlipBit(f.files(1, ".log")[0], 8*int64(len(sound)-5)))
	f.must(f.Restart(1))
	if got := f.highWatermark(1, "t"); got != 100 {
		t.Errorf("the high watermark is %d", got)
	}
	f.awaitOffline(1)
}

func (f *fixture) awaitOffline(id int32) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		if len(f.describe(id, "t").OfflineReplicas) == 0 {
			return errors.New("no replica is offline")
		}
		return nil
	})
}

func (f *fixture) electUncleanly() {
	f.t.Helper()
	results, err := f.admin.ElectLeaders(f.ctx, kadm.ElectLiveReplica, kadm.TopicsSet{"t": {0: {}}})
	f.must(errors.Join(err, results["t"][0].Err))
}

func oneRecord() []byte {
	return batch.Build(batch.NoProducer(), []batch.Record{{Value: []byte("new")}})
}

// awaitWriteAt waits until a write is taken, and demands that it gets an offset.
func (f *fixture) awaitWriteAt(id int32, offset int64) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		p := f.rawProduce(id, "t", -1, oneRecord())
		if p.ErrorCode == 0 && p.BaseOffset != offset {
			f.t.Fatalf("a write got offset %d, want %d", p.BaseOffset, offset)
		}
		return kerr.ErrorForCode(p.ErrorCode)
	})
}

func TestALoneReplicaWhoseDirectoryHasGoneStaysOffline(t *testing.T) {
	for name, tc := range map[string]struct {
		remedy func(f *fixture)
		next   int64
	}{
		"until it is put back": {func(f *fixture) {
			f.must(errors.Join(f.Stop(1), f.Disk(1).Rename("/elsewhere", f.partitionDir(1)), f.Restart(1)))
		}, 100},
		"until it is salvaged": {func(f *fixture) {
			f.must(errors.Join(f.Stop(1), f.Disk(1).Mkdir(f.partitionDir(1))))
			f.must(errors.Join(vfs.WriteFile(f.Disk(1), filepath.Join(f.partitionDir(1), "salvage"), nil), f.Restart(1)))
		}, 100},
		"until an unclean election": {(*fixture).electUncleanly, 0},
		"until the topic is deleted": {func(f *fixture) {
			_, err := f.admin.DeleteTopic(f.ctx, "t")
			f.must(err)
			f.create("t", [][]int32{{1}})
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			var logged logBuffer
			f := start(t, brokertest.Options{Logger: logged.logger()})
			f.create("t", [][]int32{{1}})
			f.create("other", [][]int32{{1}})
			f.produceInTens(1, "t", 0, 100)
			f.produce("other", "0")
			f.must(errors.Join(f.Stop(1), f.Disk(1).Rename(f.partitionDir(1), "/elsewhere"), f.Restart(1)))
			logged.await(t, "has lost its data")
			f.must(errors.Join(f.Stop(1), f.Restart(1)))
			logged.wantNone(t, "did not stop cleanly")
			for _, stop := range []func(int32) error{f.Stop, f.Kill} {
				f.must(errors.Join(stop(1), f.Restart(1)))
				f.awaitOffline(1)
				p := f.rawProduce(1, "t", -1, oneRecord())
				wantCode(t, "a write", p.ErrorCode, kerr.KafkaStorageError)
				if p.ErrorMessage == nil || !strings.Contains(*p.ErrorMessage, f.partitionDir(1)) {
					t.Fatal("the error does not name the directory")
				}
			}
			f.wantValues("other", []string{"0"})
			tc.remedy(f)
			f.awaitWriteAt(1, tc.next)
		})
	}
}

func TestALoneReplicaWhoseDiskWasReplacedStaysOfflineUntilAnUncleanElection(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{3}})
	f.produceInTens(3, "t", 0, 100)
	f.must(errors.Join(f.Stop(3), f.ReplaceDisk(3), f.Restart(3)))
	f.must(errors.Join(f.Stop(3), f.Restart(3)))
	f.awaitPartition(3, "t", -1)
	f.electUncleanly()
	f.awaitWriteAt(3, 0)
}

func (b *logBuffer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(b, nil)) }

func (b *logBuffer) wantNone(t *testing.T, words string) {
	t.Helper()
	b.mu.Lock()
	defer b.mu.Unlock()
	if strings.Contains(b.text.String(), words) {
		t.Errorf("the log has %q:\n%s", words, b.text.String())
	}
}

func TestADiskThatIsPutBackLeadsAllThatItLed(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3, Dir: t.TempDir()})
	f.create("t", [][]int32{{3}}) // It stays empty, as most partitions of the internal topics do.
	f.create("last", [][]int32{{3, 2}})
	f.must(f.Stop(2))
	f.awaitPartition(3, "last", 3, 3)
	f.produce("last", numbers(0, 10)...)
	unmounted := f.DataDir(3) + ".unmounted"
	f.must(errors.Join(f.Stop(3), f.Disk(3).Rename(f.DataDir(3), unmounted), f.Restart(2, 3)))
	f.awaitPartition(3, "t", -1)
	f.awaitPartition(3, "last", -1)

	// A partition that was written in the meantime is not on the disk that comes back.
	f.create("meantime", [][]int32{{3}})
	f.produce("meantime", "0")
	f.must(errors.Join(f.Stop(3), f.ReplaceDisk(3), f.Disk(3).Rename(unmounted, f.DataDir(3)), f.Restart(3)))
	f.awaitWriteAt(3, 0)
	f.wantValues("last", numbers(0, 10))
	f.awaitPartition(3, "meantime", -1)
}
