package broker_test

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage/vfs"
)

// countSyncs counts a broker's syncs of single segments. Each waits for gate, unless that is nil.
func (f *fixture) countSyncs(id int32, gate <-chan struct{}) *atomic.Int32 {
	var syncs atomic.Int32
	f.Disk(id).Inject(func(op vfs.Op, path string) error {
		if op == vfs.OpSync && strings.HasSuffix(path, ".log") {
			syncs.Add(1)
			if gate != nil {
				<-gate
			}
		}
		return nil
	})
	return &syncs
}

func TestWhatOneReplicaAcknowledgesOutlivesAPowerCut(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}})
	for round := range 5 {
		f.produceInTens(1, "t", round*30, round*30+30)
		var offsets kadm.Offsets
		offsets.AddOffset("t", 0, int64(round+1), -1)
		f.must(f.admin.CommitAllOffsets(f.ctx, "g", offsets))
		f.must(f.CutPower(1, uint64(round)))
		f.must(f.Restart(1))
		if got := f.highWatermark(1, "t"); got != int64(round*30+30) {
			t.Fatalf("round %d: the log ends at %d", round, got)
		}
		committed, err := f.admin.FetchOffsets(f.ctx, "g")
		f.must(err)
		if got := committed["t"][0].At; got != int64(round+1) {
			t.Fatalf("round %d: the group is at %d", round, got)
		}
	}
}

func TestOnlyARecordThatOneReplicaHoldsIsSynced(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2}})
	syncs := f.countSyncs(1, nil)
	f.produceInTens(1, "t", 0, 30)
	if n := syncs.Load(); n != 0 {
		t.Errorf("%d syncs with two replicas in sync", n)
	}
	f.must(f.Stop(2))
	brokertest.Eventually(t, func() error {
		if syncs.Load() == 0 {
			return fmt.Errorf("the last replica has not synced what both acknowledged")
		}
		return nil
	})
	f.produceInTens(1, "t", 30, 60)
	if n := syncs.Load(); n < 4 {
		t.Errorf("%d syncs, want one more for each of three writes", n)
	}
}

func TestKafkasLooserAcknowledgementIsOneSetting(t *testing.T) {
	f := start(t, brokertest.Options{Settings: map[string]string{"durable.acks.enable": "false"}})
	f.create("t", [][]int32{{1}})
	syncs := f.countSyncs(1, nil)
	f.produceInTens(1, "t", 0, 30)
	if n := syncs.Load(); n != 0 {
		t.Errorf("%d syncs", n)
	}
}

func TestAWriteWhoseSyncFailsIsNotAcknowledged(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}})
	f.Disk(1).Inject(func(op vfs.Op, path string) error {
		if op == vfs.OpSync && strings.HasSuffix(path, ".log") {
			return syscall.EIO
		}
		return nil
	})
	wantCode(t, "acks=all", f.rawProduce(1, "t", -1, plainBatch("unsynced")).ErrorCode, kerr.KafkaStorageError)
	f.Disk(1).Inject(nil)
}

func produceRequest(topic string, acks int16, partitions int, value string) *kmsg.ProduceRequest {
	req := &kmsg.ProduceRequest{Version: 7, Acks: acks, TimeoutMillis: 30_000, Topics: []kmsg.ProduceRequestTopic{{Topic: topic}}}
	for i := range int32(partitions) {
		req.Topics[0].Partitions = append(req.Topics[0].Partitions, kmsg.ProduceRequestTopicPartition{Partition: i, Records: plainBatch(value)})
	}
	return req
}

func TestPipelinedWritesShareASyncAndAreAnsweredInOrder(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}})
	gate := make(chan struct{})
	open := sync.OnceFunc(func() { close(gate) })
	defer open()
	syncs := f.countSyncs(1, gate)
	conn, err := net.Dial("tcp", f.Addr(1))
	f.must(err)
	defer conn.Close()

	const writes = 20
	var requests []kmsg.Request
	for _, value := range numbers(0, writes) {
		requests = append(requests, produceRequest("t", -1, 1, value))
	}
	requests = append(requests, produceRequest("t", 1, 1, "last"), &kmsg.MetadataRequest{Version: 4})
	for i, req := range requests {
		_, err := conn.Write(kmsg.NewRequestFormatter().AppendRequest(nil, req, int32(i)))
		f.must(err)
	}
	f.wantValues("t", append(numbers(0, writes), "last")) // All are appended while the first sync is held up.
	open()
	for i, req := range requests {
		size, err := protocol.ReadFrameSize(conn, 1<<20)
		f.must(err)
		frame, err := protocol.ReadFrameBody(conn, size, nil)
		f.must(err)
		resp := req.ResponseKind()
		f.must(resp.ReadFrom(frame[4:]))
		if int(frame[3]) != i {
			t.Fatalf("answer %d is to request %d", i, frame[3])
		}
		if resp, ok := resp.(*kmsg.ProduceResponse); ok {
			if p := resp.Topics[0].Partitions[0]; p.ErrorCode != 0 || p.BaseOffset != int64(i) {
				t.Errorf("write %d got offset %d and code %d", i, p.BaseOffset, p.ErrorCode)
			}
		}
	}
	if n := syncs.Load(); n > 2 {
		t.Errorf("%d syncs for %d writes, want at most 2", n, writes)
	}
}

func TestOneRequestsPartitionsShareASync(t *testing.T) {
	f := start(t, brokertest.Options{})
	const partitions = 50
	f.create("t", slices.Repeat([][]int32{{1}}, partitions))
	syncs := f.countSyncs(1, nil)
	resp, err := f.dial(1).Exchange(f.ctx, produceRequest("t", -1, partitions, "v"))
	f.must(err)
	for _, p := range resp.(*kmsg.ProduceResponse).Topics[0].Partitions {
		wantCode(t, "acks=all", p.ErrorCode, nil)
	}
	if n := syncs.Load(); n > 0 {
		t.Errorf("%d segments were synced one by one", n)
	}
	f.must(f.CutPower(1, 1))
	f.must(f.Restart(1))
	ends, err := f.admin.ListEndOffsets(f.ctx, "t")
	f.must(err)
	for i := range int32(partitions) {
		if end := ends["t"][i]; end.Offset != 1 {
			t.Errorf("partition %d ends at %d (%v)", i, end.Offset, end.Err)
		}
	}
}
