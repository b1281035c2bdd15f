package broker_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

func eagerUpkeep() map[string]string {
	return map[string]string{"log.retention.check.interval.ms": "20", "log.cleaner.backoff.ms": "20"}
}

// awaitStored waits until a broker's files of partition 0 hold exactly these values, with "-" for a tombstone.
func (f *fixture) awaitStored(id int32, topic string, want ...string) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		data, err := f.logBytes(id, topic)
		var got []string
		for b := range batch.All(data) {
			for r, recordErr := range b.Records(batch.MaxDecompressed) {
				err = errors.Join(err, recordErr)
				if r.Value == nil {
					got = append(got, "-")
				} else if !b.Control() {
					got = append(got, string(r.Value))
				}
			}
		}
		if err != nil || !slices.Equal(got, want) {
			return errors.Join(err, fmt.Errorf("broker %d stores %v of %s, want %v", id, got, topic, want))
		}
		return nil
	})
}

func (f *fixture) wantStart(topic string, want int64) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		listed, err := f.admin.ListStartOffsets(f.ctx, topic)
		if got := listed[topic][0]; err != nil || got.Err != nil || got.Offset != want {
			return errors.Join(err, fmt.Errorf("%s starts at %+v, want %d", topic, got, want))
		}
		return nil
	})
}

func stamped(value string, at time.Time) batch.Batch {
	return batch.Build(batch.NoProducer(), []batch.Record{{Timestamp: at.UnixMilli(), Value: []byte(value)}})
}

func TestRetentionTrimsEveryReplicaButIsSuspendedWhileReadOnly(t *testing.T) {
	f, host := startGroups(t, 3, eagerUpkeep())
	size := len(stamped("0", time.Now()))
	f.create("sized", [][]int32{{1, 2}}, "segment.bytes=14", fmt.Sprint("retention.bytes=", 2*size))
	f.create("aged", [][]int32{{1, 2}}, "segment.bytes=14", "retention.ms=3600000")
	f.create("read-only", [][]int32{{1}})
	for _, topic := range []string{"read-only", "sized", "aged"} {
		if topic == "sized" {
			f.must(host.Change(f.ctx, metadata.Change{AlterTopic: &metadata.AlterTopic{
				Name: "read-only", Owner: "test", ReadOnly: &metadata.ReadOnly{Owner: "test"},
				Edit: metadata.Edit{Set: map[string]string{"retention.ms": "1"}},
			}})[0])
		}
		for i, age := range []time.Duration{3 * time.Hour, 0, 2 * time.Hour, time.Second} {
			wantCode(t, "produce", f.rawProduce(1, topic, -1, stamped(fmt.Sprint(i), time.Now().Add(-age))).ErrorCode, nil)
		}
	}
	f.wantStart("sized", 2)
	f.wantStart("aged", 1)
	f.awaitStored(1, "sized", "2", "3")
	f.awaitStored(2, "sized", "2", "3")
	f.awaitStored(2, "aged", "1", "2", "3")
	f.wantValues("read-only", numbers(0, 4))
}

func TestCompactionRunsOnEveryReplica(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3, Settings: eagerUpkeep()})
	f.create("t", [][]int32{{1, 2}}, "cleanup.policy=compact", "segment.ms=50", "min.cleanable.dirty.ratio=0", "delete.retention.ms=1")
	keyed := func(key string, value []byte) *kgo.Record {
		return &kgo.Record{Topic: "t", Key: []byte(key), Value: value}
	}
	f.must(
		f.client.ProduceSync(f.ctx, keyed("a", []byte("a1")), keyed("b", []byte("b1")), keyed("c", []byte("c1")), keyed("b", nil)).FirstErr())
	client := f.Client(t, kgo.TransactionalID("x"), kgo.ProducerBatchCompression(kgo.ZstdCompression()))
	f.begin(client, keyed("a", []byte("a2")))
	f.must(client.EndTransaction(f.ctx, kgo.TryCommit))
	f.begin(client, keyed("c", []byte("aborted")))
	f.must(client.EndTransaction(f.ctx, kgo.TryAbort))
	f.awaitStored(1, "t", "c1", "a2")
	f.awaitStored(2, "t", "c1", "a2")

	f.must(f.Stop(1))
	f.must(f.client.ProduceSync(f.ctx, keyed("d", []byte("d1"))).FirstErr())
	f.wantValues("t", []string{"c1", "a2", "d1"})
	wantCode(t, "a record without a key", f.rawProduce(2, "t", 1, stamped("v", time.Now())).ErrorCode, kerr.InvalidRecord)
}

func TestDeleteRecordsIsExactAndOutlivesTheLeader(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2}})
	wantCode(t, "produce", f.rawProduce(1, "t", -1, plainBatch(numbers(0, 5)...)).ErrorCode, nil)
	for offset, want := range map[int64]error{3: nil, 6: kerr.OffsetOutOfRange} {
		deleted, err := f.admin.DeleteRecords(f.ctx, offsetOfT(offset))
		if got := deleted["t"][0]; err != nil || !errors.Is(got.Err, want) || want == nil && got.LowWatermark != offset {
			t.Errorf("deleting below %d: %+v, %v", offset, got, err)
		}
	}
	f.must(f.Stop(1))
	f.wantStart("t", 3)
	f.wantValues("t", []string{"3", "4"})
}

func TestTopicSettingsGovernProducedBatches(t *testing.T) {
	f := start(t, brokertest.Options{})
	long := strings.Repeat("v", 1000)
	past := time.Now().Add(-time.Hour)
	for i, tc := range []struct {
		setting string
		batch   batch.Batch
		want    *kerr.Error
	}{
		{"max.message.bytes=1000", stamped(long, past), kerr.MessageTooLarge},
		{"max.message.bytes=1100", stamped(long, past), nil},
		{"message.timestamp.before.max.ms=60000", stamped("v", past), kerr.InvalidTimestamp},
		{"message.timestamp.after.max.ms=60000", stamped("v", time.Now().Add(time.Hour)), kerr.InvalidTimestamp},
	} {
		f.create(fmt.Sprint("t", i), [][]int32{{1}}, tc.setting)
		wantCode(t, tc.setting, f.rawProduce(1, fmt.Sprint("t", i), 1, tc.batch).ErrorCode, tc.want)
	}

	f.create("t", [][]int32{{1}}, "message.timestamp.type=LogAppendTime", "compression.type=zstd")
	before := time.Now().UnixMilli()
	appendTime := f.rawProduce(1, "t", 1, stamped(long, past)).LogAppendTime
	data, err := f.logBytes(1, "t")
	f.must(err)
	if b := batch.Batch(data); appendTime < before || b.MaxTimestamp() != appendTime || !b.LogAppendTime() || b.Codec() != batch.Zstd {
		t.Errorf("appended at %d, after %d; stored with time %d and %s", appendTime, before, b.MaxTimestamp(), b.Codec())
	}
	f.wantValues("t", []string{long})
}

func TestFlushSettingsDecideWhatAPowerCutLeaves(t *testing.T) {
	f, host := startGroups(t, 1, nil)
	f.create("each", [][]int32{{1}}, "flush.messages=1")
	f.create("timed", [][]int32{{1}}, "flush.ms=10")
	f.create("never", [][]int32{{1}})
	wantCode(t, "acks=1", f.rawProduce(1, "never", 1, plainBatch("v")).ErrorCode, nil)
	wantCode(t, "acks=1", f.rawProduce(1, "timed", 1, plainBatch("v")).ErrorCode, nil)
	brokertest.Eventually(t, func() error {
		_, err := vfs.ReadFile(f.Disk(1).Unwrap().(*vfs.Mem).CrashClone(0), filepath.Join(f.DataDir(1), "timed-0", fmt.Sprintf("%020d.log", 0)))
		return err
	})
	wantCode(t, "acks=1", f.rawProduce(1, "each", 1, plainBatch("v")).ErrorCode, nil)
	f.must(errors.Join(f.CutPower(1, 0), f.Restart(1)))
	for topic, want := range map[string]int64{"each": 1, "timed": 1, "never": 0} {
		lead, err := host.Lead(topic, 0)
		f.must(err)
		if end := lead.Offsets().End; end != want {
			t.Errorf("%s ends at %d, want %d", topic, end, want)
		}
	}
}

func TestInternalTopicsStayBounded(t *testing.T) {
	const segmentBytes, rounds = 2000, 300
	settings := eagerUpkeep()
	for _, prefix := range []string{"offsets.topic", "transaction.state.log"} {
		settings[prefix+".segment.bytes"] = fmt.Sprint(segmentBytes)
		settings[prefix+".num.partitions"] = "1"
	}
	settings["log.cleaner.delete.retention.ms"] = "1"
	settings["log.cleaner.min.cleanable.ratio"] = "0"
	f, host := startGroups(t, 1, settings)
	f.create("t", [][]int32{{1}})
	f.coordinator("g")
	p := f.rawProducer()
	for i := range int64(rounds) {
		p.commitOffset(i)
	}
	for _, topic := range []string{"__consumer_offsets", "__transaction_state"} {
		brokertest.Eventually(t, func() error {
			p.commitOffset(rounds) // A marker's time starts with the next pass, so there must be one.
			lead, err := host.Lead(topic, 0)
			if err == nil && lead.Replica().Log().Size() > 5*segmentBytes {
				err = fmt.Errorf("%s has %d bytes", topic, lead.Replica().Log().Size())
			}
			return err
		})
	}
	f.must(errors.Join(f.Stop(1), f.Restart(1)))
	f.awaitCommitted("g", rounds)
	if txn := f.awaitTxnState("x", "CompleteCommit"); txn.ProducerID != p.ID {
		t.Errorf("the producer id went from %d to %d", p.ID, txn.ProducerID)
	}
}

// commitOffset commits group g's offset in topic t, in a transaction of its own.
func (p *rawProducer) commitOffset(offset int64) {
	p.t.Helper()
	brokertest.Eventually(p.t, func() error {
		added, err := (&kmsg.AddOffsetsToTxnRequest{
			TransactionalID: "x", ProducerID: p.ID, ProducerEpoch: p.Epoch, Group: "g",
		}).RequestWith(p.ctx, p.client)
		p.must(err)
		return kerr.ErrorForCode(added.ErrorCode)
	})
	resp := p.exchange(1, &kmsg.TxnOffsetCommitRequest{
		Version: 3, TransactionalID: "x", Group: "g", ProducerID: p.ID, ProducerEpoch: p.Epoch, Generation: -1,
		Topics: []kmsg.TxnOffsetCommitRequestTopic{{Topic: "t", Partitions: []kmsg.TxnOffsetCommitRequestTopicPartition{{Offset: offset}}}},
	})
	wantCode(p.t, "commit the offset", resp.(*kmsg.TxnOffsetCommitResponse).Topics[0].Partitions[0].ErrorCode, nil)
	wantCode(p.t, "commit the transaction", p.end(true), nil)
}
