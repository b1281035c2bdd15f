package broker_test

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	smallDisk    = 10 << 20
	smallReserve = smallDisk / 5
)

// startFull starts brokers whose disks are full of topic t, up to the reserve.
func startFull(t *testing.T, brokers int, settings map[string]string) (*fixture, *hostTap, *logBuffer) {
	t.Helper()
	tap := &hostTap{}
	logs := &logBuffer{}
	f := start(t, brokertest.Options{
		Brokers: brokers, Settings: settings, Logger: slog.New(slog.NewTextHandler(logs, nil)),
		Extensions: func() []broker.Extension { return []broker.Extension{tap} },
	})
	f.create("t", [][]int32{{1}}, "segment.bytes=500000")
	for _, id := range f.IDs()[1:] {
		f.create(fmt.Sprint("t", id), [][]int32{{id}})
	}
	f.must(f.admin.CommitAllOffsets(f.ctx, "g", offsetOfT(0)))
	for _, id := range f.IDs() {
		f.memory(id).SetCapacity(smallDisk)
		f.fill(id, strings.TrimSuffix(fmt.Sprint("t", id), "1"))
	}
	return f, tap, logs
}

// commitLarge commits an offset of t with 4 KB of metadata, with no retry.
func (f *fixture) commitLarge(conn *protocol.Conn, group string, offset int64) int16 {
	f.t.Helper()
	partitions := []kmsg.OffsetCommitRequestTopicPartition{{Offset: offset, Metadata: new(strings.Repeat("m", 4000))}}
	resp, err := conn.Exchange(f.ctx, &kmsg.OffsetCommitRequest{
		Version: 8, Group: group, Generation: -1, RetentionTimeMillis: -1,
		Topics: []kmsg.OffsetCommitRequestTopic{{Topic: "t", Partitions: partitions}},
	})
	f.must(err)
	return resp.(*kmsg.OffsetCommitResponse).Topics[0].Partitions[0].ErrorCode
}

func (f *fixture) wantFree(id int32, atLeast int64) {
	f.t.Helper()
	reserveFile, _ := vfs.ReadFile(f.Disk(id), f.DataDir(id)+"/reserve") // There may be none.
	if free := smallDisk - f.memory(id).Used() + int64(len(reserveFile)); free < atLeast {
		f.t.Fatalf("broker %d has %d bytes free, want at least %d", id, free, atLeast)
	}
}

// hog makes a disk small and, once the reserve file is there, takes all its free space, as another program might.
func (f *fixture) hog(id int32) {
	f.t.Helper()
	f.memory(id).SetCapacity(smallDisk)
	f.t.Cleanup(func() { f.memory(id).SetCapacity(0) })
	brokertest.Eventually(f.t, func() error {
		if _, err := vfs.ReadFile(f.Disk(id), f.DataDir(id)+"/reserve"); err != nil {
			return err
		}
		used := f.memory(id).Used()
		return vfs.WriteFile(f.memory(id), fmt.Sprint("/hog", used), make([]byte, smallDisk-used))
	})
}

func (b *logBuffer) count(text string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Count(b.text.String(), text)
}

func TestCommitsGoOnForEverOnFullDisks(t *testing.T) {
	for _, brokers := range []int{1, 3} {
		t.Run(fmt.Sprint(brokers, " brokers"), func(t *testing.T) {
			f, _, _ := startFull(t, brokers, nil)
			conn := f.dial(f.coordinator("g"))
			const commits = 3 * smallReserve / 2 / 4000
			for offset := range int64(commits) {
				brokertest.Eventually(t, func() error { return kerr.ErrorForCode(f.commitLarge(conn, "g", offset)) })
			}
			for _, id := range f.IDs() {
				f.wantFree(id, smallReserve/4)
			}
			fetched, err := f.admin.FetchOffsets(f.ctx, "g")
			f.must(err)
			if got := fetched["t"][0].At; got != commits-1 {
				t.Errorf("the offset is %d, want %d", got, commits-1)
			}
		})
	}
}

func TestNoClientUsesUpTheReserve(t *testing.T) {
	f, tap, logs := startFull(t, 1, map[string]string{"log.cleaner.enable": "false"})
	open := f.rawProducer()
	wantCode(t, "beginning a transaction", open.add("t"), nil)
	conn := f.dial(1)
	var code int16
	for code == 0 {
		code = f.commitLarge(conn, "g", 1)
	}
	wantCode(t, "a commit", code, kerr.CoordinatorNotAvailable)
	f.wantFree(1, smallReserve*2/3)

	long := strings.Repeat("x", 30_000)
	init := &kmsg.InitProducerIDRequest{TransactionalID: &long, TransactionTimeoutMillis: 1000, ProducerID: -1, ProducerEpoch: -1}
	wantCode(t, "a new transactional id", ask[*kmsg.InitProducerIDResponse](f, 1, init).ErrorCode, kerr.CoordinatorNotAvailable)
	wantCode(t, "ending a transaction", open.end(false), nil)
	logs.await(t, "markers of transactions that wrote nothing")
	owned := broker.OwnedOffset{Group: long, Partition: metadata.PartitionID{Topic: "t"}}
	if err := tap.CommitOffsets(f.ctx, "owner", []broker.OwnedOffset{owned})[0].Err; !strings.Contains(fmt.Sprint(err), "no room") {
		t.Errorf("an owner's commit: %v", err)
	}
	if _, err := f.admin.CreateTopic(f.ctx, 1, 1, nil, "new"); !errors.Is(err, kerr.KafkaStorageError) {
		t.Errorf("creating a topic: %v", err)
	}
	if err := f.alterTopic("t", "max.message.bytes", "2000000"); !errors.Is(err, kerr.KafkaStorageError) {
		t.Errorf("adding a setting: %v", err)
	}

	f.wantOffset("g", 1)
	member := f.Client(t, kgo.ConsumerGroup("joins"), kgo.ConsumeTopics("t"), kgo.DisableAutoCommit())
	if fetches := member.PollRecords(f.ctx, 1); fetches.NumRecords() == 0 {
		t.Fatalf("a new member read nothing: %v", fetches.Err())
	}
	member.Close()

	for i := 0; ; i++ { // Members stop too, in the end.
		resp := ask[*kmsg.ShareGroupHeartbeatResponse](f, 1, &kmsg.ShareGroupHeartbeatRequest{
			GroupID: fmt.Sprint("share", i), MemberID: long[:2000], SubscribedTopicNames: []string{"t"},
		})
		if resp.ErrorCode != 0 {
			if !strings.Contains(*resp.ErrorMessage, "no room") {
				t.Errorf("a join's error does not name the cause: %s", *resp.ErrorMessage)
			}
			break
		}
	}
	f.wantFree(1, smallReserve*2/5)
	f.wantOffset("g", 1)
	if refusals, drops := logs.count("offset commits"), logs.count("out of service"); refusals != 1 || drops != 0 {
		t.Errorf("refused commits were logged %d times, and a shard was dropped %d times", refusals, drops)
	}

	f.must(f.alterTopic("t", "retention.ms", "86400000"))
	f.deleteRecords("t", f.highWatermark(1, "t"))
	brokertest.Eventually(t, func() error { return kerr.ErrorForCode(f.commitLarge(conn, "g", 2)) })
	f.create("new", [][]int32{{1}})
	f.awaitTxnState("x", "CompleteAbort")
}

func (f *fixture) alterTopic(topic, name, value string) error {
	altered, err := f.admin.AlterTopicConfigs(f.ctx, []kadm.AlterConfig{{Name: name, Value: &value}}, topic)
	f.must(err)
	return altered[0].Err
}

// wantOffset checks a group's offset of t on broker 1, with no retry.
func (f *fixture) wantOffset(group string, want int64) {
	f.t.Helper()
	resp, err := f.dial(1).Exchange(f.ctx, &kmsg.OffsetFetchRequest{Version: 7, Group: group})
	f.must(err)
	fetched := resp.(*kmsg.OffsetFetchResponse)
	f.must(kerr.ErrorForCode(fetched.ErrorCode))
	if got := fetched.Topics[0].Partitions[0].Offset; got != want {
		f.t.Errorf("the offset is %d, want %d", got, want)
	}
}

func TestTheMetadataDoesNotGrowWhileMostVotersLackRoom(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	for _, id := range []int32{2, 3} {
		f.hog(id)
	}
	create := func() error {
		topics := []kmsg.CreateTopicsRequestTopic{{Topic: protocol.NewUUID().String(), NumPartitions: 1, ReplicationFactor: 1}}
		out := ask[*kmsg.CreateTopicsResponse](f, 1, &kmsg.CreateTopicsRequest{Topics: topics}).Topics[0]
		return protocol.ErrorFor(out.ErrorCode, out.ErrorMessage)
	}
	brokertest.Eventually(t, func() error {
		if err := create(); !errors.Is(err, kerr.KafkaStorageError) {
			return fmt.Errorf("creating a topic: %w", err)
		}
		return nil
	})
	f.memory(2).SetCapacity(0)
	f.memory(3).SetCapacity(0)
	brokertest.Eventually(t, create)
}

func TestACoordinatorWhoseDiskAnotherProgramFillsMakesWay(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3, Settings: map[string]string{"log.cleaner.enable": "false"}})
	f.create("t", [][]int32{{1}})
	f.must(f.admin.CommitAllOffsets(f.ctx, "g", offsetOfT(0)))
	first := f.coordinator("g")
	f.hog(first)
	conn := f.dial(first)
	for f.commitLarge(conn, "g", 0) == 0 { // It borrows what it may.
	}
	brokertest.Eventually(t, func() error {
		if f.coordinator("g") == first {
			return fmt.Errorf("broker %d is still the coordinator", first)
		}
		return nil
	})
	f.must(f.admin.CommitAllOffsets(f.ctx, "g", offsetOfT(1)))

	reserveFile, err := vfs.ReadFile(f.Disk(first), f.DataDir(first)+"/reserve")
	f.must(err)
	f.memory(first).SetCapacity(f.memory(first).Used() + 5<<19 - int64(len(reserveFile))) // Too little for ordinary appends.
	brokertest.Eventually(t, func() error {
		topics := []kmsg.MetadataRequestTopic{{Topic: new("__consumer_offsets")}}
		for _, p := range ask[*kmsg.MetadataResponse](f, first, &kmsg.MetadataRequest{Topics: topics}).Topics[0].Partitions {
			if len(p.ISR) < 3 {
				return fmt.Errorf("partition %d has the ISR %v", p.Partition, p.ISR)
			}
		}
		return nil
	})
}

func TestARefusedWriteNamesTheDiskThatTookItsLeaderAway(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 2})
	f.create("t", [][]int32{{1, 2}})
	f.memory(1).SetCapacity(smallDisk)
	f.fill(1, "t")
	f.awaitPartition(1, "t", 2, 2)
	answer := f.rawProduce(1, "t", -1, plainBatch("v"))
	wantCode(t, "a write to the old leader", answer.ErrorCode, kerr.NotLeaderForPartition)
	if !strings.Contains(*answer.ErrorMessage, "no room") {
		t.Errorf("the error does not name the cause: %s", *answer.ErrorMessage)
	}
}

func TestCheckpointsThatKeepFailingAreLoggedOnce(t *testing.T) {
	logs := &logBuffer{}
	f := start(t, brokertest.Options{
		Settings: map[string]string{"replica.high.watermark.checkpoint.interval.ms": "10"}, Logger: slog.New(slog.NewTextHandler(logs, nil)),
	})
	f.create("t", [][]int32{{1}})
	attempts := make(chan struct{}, 100)
	f.Disk(1).Inject(func(op vfs.Op, path string) error {
		if op != vfs.OpCreate || !strings.Contains(path, "checkpoint") {
			return nil
		}
		select {
		case attempts <- struct{}{}:
		default:
		}
		return errors.New("injected")
	})
	f.produce("t", "v")
	for range 5 {
		select {
		case <-attempts:
		case <-time.After(time.Minute):
			t.Fatal("no checkpoint was tried")
		}
	}
	f.Disk(1).Inject(nil)
	if n := logs.count("cannot save high watermarks"); n != 1 {
		t.Errorf("the failure was logged %d times", n)
	}
}
