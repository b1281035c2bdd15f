package broker_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/protocol/batch"
)

func fetchRequest(version int16, topic string, offsets map[int32]int64) *kmsg.FetchRequest {
	req := kmsg.NewPtrFetchRequest()
	req.Version = version
	req.MinBytes = 1
	req.MaxBytes = 1 << 20
	t := kmsg.FetchRequestTopic{Topic: topic}
	for index := range int32(16) {
		if offset, ok := offsets[index]; ok {
			p := kmsg.NewFetchRequestTopicPartition()
			p.Partition = index
			p.FetchOffset = offset
			p.PartitionMaxBytes = 1 << 20
			t.Partitions = append(t.Partitions, p)
		}
	}
	if len(offsets) > 0 {
		req.Topics = append(req.Topics, t)
	}
	return req
}

func (f *fixture) fetch(req *kmsg.FetchRequest) *kmsg.FetchResponse {
	f.t.Helper()
	resp, err := f.dial(1).Exchange(f.ctx, req)
	f.must(err)
	return resp.(*kmsg.FetchResponse)
}

// served lists the partitions in a response, and whether each came with records.
func served(resp *kmsg.FetchResponse) map[int32]bool {
	got := map[int32]bool{}
	for _, t := range resp.Topics {
		for _, p := range t.Partitions {
			got[p.Partition] = len(p.RecordBatches) > 0
		}
	}
	return got
}

func (f *fixture) produceTo(topic string, partition int32) {
	f.t.Helper()
	req := &kmsg.ProduceRequest{Version: 11, Acks: -1, TimeoutMillis: 30_000, Topics: []kmsg.ProduceRequestTopic{
		{Topic: topic, Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: partition, Records: plainBatch("v")}}},
	}}
	resp, err := f.dial(1).Exchange(f.ctx, req)
	f.must(err)
	f.must(kerr.ErrorForCode(resp.(*kmsg.ProduceResponse).Topics[0].Partitions[0].ErrorCode))
}

func TestEveryFetchVersionReturnsTheStoredBytes(t *testing.T) {
	f := start(t, brokertest.Options{Dir: t.TempDir()})
	f.create("t", [][]int32{{1}, {1}})
	large := make([]byte, 200_000) // Enough to go out by sendfile.
	_, _ = rand.NewChaCha8([32]byte{}).Read(large)
	f.produce("t", string(large))
	f.produceTo("t", 1)
	want, err := f.logBytes(1, "t")
	f.must(err)
	topics, err := f.admin.ListTopics(f.ctx)
	f.must(err)
	for version := int16(4); version <= 18; version++ {
		req := fetchRequest(version, "t", map[int32]int64{0: 0, 1: 0, 2: 0})
		req.Topics[0].TopicID = topics["t"].ID
		req.IsolationLevel = int8(version % 2)
		got := f.fetch(req).Topics[0].Partitions
		if len(got) != 3 || !bytes.Equal(got[0].RecordBatches, want) || got[0].HighWatermark != 1 || len(got[1].RecordBatches) == 0 {
			t.Fatalf("version %d: the partitions do not hold what was stored", version)
		}
		wantCode(t, "a partition that does not exist", got[2].ErrorCode, kerr.UnknownTopicOrPartition)
	}
}

func TestFetchSessionCarriesOnlyNews(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}, {1}, {1}})
	first := fetchRequest(12, "t", map[int32]int64{0: 0, 1: 0, 2: 0})
	first.SessionEpoch = 0
	opened := f.fetch(first)
	if opened.SessionID == 0 || len(served(opened)) != 3 {
		t.Fatalf("the first answer has session %d and partitions %v", opened.SessionID, served(opened))
	}
	epoch := int32(0)
	next := func(what string, offsets map[int32]int64, edit func(*kmsg.FetchRequest), want map[int32]bool) {
		t.Helper()
		req := fetchRequest(12, "t", offsets)
		epoch++
		req.SessionID, req.SessionEpoch = opened.SessionID, epoch
		if edit != nil {
			edit(req)
		}
		if diff := cmp.Diff(want, served(f.fetch(req))); diff != "" {
			t.Errorf("%s (-want +got):\n%s", what, diff)
		}
	}
	next("nothing has changed", nil, nil, map[int32]bool{})
	f.produceTo("t", 1)
	next("one partition has grown", nil, nil, map[int32]bool{1: true})
	next("it has been read", map[int32]int64{1: 1}, nil, map[int32]bool{})

	f.produceTo("t", 0)
	f.produceTo("t", 2)
	oneBatch := func(req *kmsg.FetchRequest) { req.MaxBytes = 1 }
	next("there is room for one", nil, oneBatch, map[int32]bool{0: true, 2: false})
	next("the other has its turn, though the first is unread", nil, oneBatch, map[int32]bool{2: true})
	next("a forgotten partition is left out", nil, func(req *kmsg.FetchRequest) {
		req.ForgottenTopics = []kmsg.FetchRequestForgottenTopic{{Topic: "t", Partitions: []int32{0}}}
	}, map[int32]bool{2: true})

	stale := fetchRequest(12, "t", nil)
	stale.SessionID = opened.SessionID
	stale.SessionEpoch = epoch
	wantCode(t, "a repeated epoch", f.fetch(stale).ErrorCode, kerr.InvalidFetchSessionEpoch)
	stale.SessionID++
	wantCode(t, "an unknown session", f.fetch(stale).ErrorCode, kerr.FetchSessionIDNotFound)
}

func TestLongPollEndsWhenRecordsArrive(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}})
	req := fetchRequest(12, "t", map[int32]int64{0: 0})
	req.MaxWaitMillis = int32(time.Hour.Milliseconds())
	req.MinBytes = int32(len(plainBatch("v")) + 1)
	conn := f.dial(1)
	f.must(errors.Join(conn.SetDeadline(time.Now().Add(time.Minute)), conn.Send(req)))
	f.produceTo("t", 0)
	f.produceTo("t", 0)
	body, _, err := conn.Receive(req, nil)
	resp := req.ResponseKind().(*kmsg.FetchResponse)
	f.must(errors.Join(err, resp.ReadFrom(body)))
	if got := len(resp.Topics[0].Partitions[0].RecordBatches); got != 2*len(plainBatch("v")) {
		t.Errorf("got %d bytes, want both batches", got)
	}
}

func TestRetryIsNotDuplicatedAfterACrash(t *testing.T) {
	f := start(t, brokertest.Options{Dir: t.TempDir()})
	f.create("t", [][]int32{{1}})
	id := ask[*kmsg.InitProducerIDResponse](f, 1, kmsg.NewPtrInitProducerIDRequest()).ProducerID
	if id < 1<<40 {
		t.Errorf("producer id %d could be a mirrored producer's", id)
	}
	send := func(sequence int32, value string) kmsg.ProduceResponseTopicPartition {
		return f.rawProduce(1, "t", -1, batch.Build(batch.Producer{ID: id, Sequence: sequence}, []batch.Record{
			{Timestamp: time.Now().UnixMilli(), Value: []byte(value)},
		}))
	}
	send(0, "a")
	send(1, "b")
	f.must(errors.Join(f.Kill(1), f.Restart(1)))
	if retry := send(1, "b"); retry.ErrorCode != 0 || retry.BaseOffset != 1 {
		t.Errorf("the retry got code %d and offset %d", retry.ErrorCode, retry.BaseOffset)
	}
	wantCode(t, "a gap in the sequence", send(3, "d").ErrorCode, kerr.OutOfOrderSequenceNumber)
	f.wantValues("t", []string{"a", "b"})
	if again := ask[*kmsg.InitProducerIDResponse](f, 1, kmsg.NewPtrInitProducerIDRequest()).ProducerID; again <= id {
		t.Errorf("after the restart the producer id is %d, having been %d", again, id)
	}
}

func TestCorruptBatchIsRefusedWithItsCause(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}})
	damaged := plainBatch("value")
	damaged[len(damaged)-2] ^= 1
	out := f.rawProduce(1, "t", -1, damaged)
	wantCode(t, "a flipped bit", out.ErrorCode, kerr.CorruptMessage)
	if !strings.Contains(*out.ErrorMessage, "checksum") {
		t.Errorf("message = %s", *out.ErrorMessage)
	}
	f.produce("t", "sound")
	f.wantValues("t", []string{"sound"})
}

func TestOffsetsByTimeAndEpoch(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}}, "retention.ms=-1")
	for _, at := range []int64{1000, 3000, 2000} {
		wantCode(t, "produce", f.rawProduce(1, "t", -1, batch.Build(batch.NoProducer(), []batch.Record{{Timestamp: at}})).ErrorCode, nil)
	}
	firstEpoch := f.awaitPartition(1, "t", 1, 1).LeaderEpoch
	f.must(errors.Join(f.Stop(1), f.Restart(1)))
	f.rawProduce(1, "t", -1, batch.Build(batch.NoProducer(), []batch.Record{{Timestamp: 2500}}))
	for timestamp, want := range map[int64]int64{-2: 0, -1: 4, -3: 1, 1001: 1, 3001: -1} {
		p := kmsg.ListOffsetsRequestTopicPartition{CurrentLeaderEpoch: -1, Timestamp: timestamp}
		req := &kmsg.ListOffsetsRequest{
			ReplicaID: -1, Topics: []kmsg.ListOffsetsRequestTopic{{Topic: "t", Partitions: []kmsg.ListOffsetsRequestTopicPartition{p}}},
		}
		if got := ask[*kmsg.ListOffsetsResponse](f, 1, req).Topics[0].Partitions[0]; got.Offset != want || got.ErrorCode != 0 {
			t.Errorf("timestamp %d: offset %d and code %d, want offset %d", timestamp, got.Offset, got.ErrorCode, want)
		}
	}
	ends, err := f.admin.OffsetForLeaderEpoch(f.ctx, kadm.OffsetForLeaderEpochRequest{"t": {0: firstEpoch}})
	f.must(err)
	if ends["t"][0].EndOffset != 3 {
		t.Errorf("the first epoch ends at %+v", ends["t"][0])
	}
	stale := fetchRequest(12, "t", map[int32]int64{0: 0})
	stale.Topics[0].Partitions[0].CurrentLeaderEpoch = firstEpoch
	wantCode(t, "a fetch in the old epoch", f.fetch(stale).Topics[0].Partitions[0].ErrorCode, kerr.FencedLeaderEpoch)
	wantCode(t, "a fetch beyond the end",
		f.fetch(fetchRequest(12, "t", map[int32]int64{0: 5})).Topics[0].Partitions[0].ErrorCode, kerr.OffsetOutOfRange)
}
