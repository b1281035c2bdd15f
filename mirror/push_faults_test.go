package mirror_test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/batch"
)

var pushFaults = flag.Int("push-faults", 4, "how many faults TestAPushIsExactlyOnceThroughFaults makes")

// committedAt returns "offset:value" for what a consumer sees of a partition of "t" at read_committed, up to the record "last".
func (e *endpoint) committedAt(partition int32) (records []string) {
	e.t.Helper()
	start := map[string]map[int32]kgo.Offset{"t": {partition: kgo.NewOffset().AtStart()}}
	reader := e.client(kgo.ConsumePartitions(start), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	defer reader.Close()
	ctx, cancel := context.WithTimeout(e.t.Context(), time.Minute)
	defer cancel()
	for len(records) == 0 || !strings.HasSuffix(records[len(records)-1], ":last") {
		reader.PollFetches(ctx).EachRecord(func(r *kgo.Record) { records = append(records, fmt.Sprintf("%d:%s", r.Offset, r.Value)) })
		ok(e.t, ctx.Err())
	}
	return records
}

// writeTransactions commits and aborts transactions in two partitions of "t", through any fault, until the returned function is called.
func (e *endpoint) writeTransactions() (stop func()) {
	ctx, cancel := context.WithCancel(e.t.Context())
	var writing sync.WaitGroup
	connect := func() *kgo.Client {
		return e.client(kgo.TransactionalID("app"), kgo.TransactionTimeout(3*time.Second))
	}
	writing.Go(func() {
		producer := connect()
		for i := 0; ctx.Err() == nil; i++ {
			err := producer.BeginTransaction()
			if err == nil {
				value := fmt.Append(nil, i)
				records := []*kgo.Record{{Topic: "t", Value: value}, {Topic: "t", Partition: 1, Value: value}}
				err = producer.ProduceSync(e.t.Context(), records...).FirstErr()
			}
			if err != nil || producer.EndTransaction(e.t.Context(), i%3 != 0) != nil {
				producer.Close()
				producer = connect()
			}
			time.Sleep(10 * time.Millisecond)
		}
	})
	stop = func() {
		cancel()
		writing.Wait()
	}
	e.t.Cleanup(stop)
	return stop
}

// writeAtAnother writes to partition 0 of "t" once a broker other than the given one leads it, and returns the offset.
func (n *node) writeAtAnother(than int32) (offset int64) {
	n.t.Helper()
	id := must(n.adm.ListTopics(n.t.Context(), "t"))(n.t)["t"].ID
	partitions := []kmsg.ProduceRequestTopicPartition{{Records: batchOf(batch.NoProducer(), "under a new leader")}}
	eventually(n.t, "a new leader", func() bool {
		return slices.ContainsFunc(n.IDs(), func(broker int32) bool {
			if broker == than {
				return false
			}
			req := &kmsg.ProduceRequest{Acks: -1, TimeoutMillis: 30_000}
			req.Topics = []kmsg.ProduceRequestTopic{{Topic: "t", TopicID: id, Partitions: partitions}}
			answer := must(n.Request(n.t.Context(), broker, req))(n.t).(*kmsg.ProduceResponse).Topics[0].Partitions[0]
			offset = answer.BaseOffset
			return answer.ErrorCode == 0
		})
	})
	return offset
}

func TestAPushIsExactlyOnceThroughFaults(t *testing.T) {
	t.Parallel()
	seed := rand.Uint64()
	t.Log("seed", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	n := startNode(t, 3, "default.replication.factor=3", "min.insync.replicas=2")
	// The target loses some answers to writes that it has made.
	var losing sync.Mutex
	lossesLeft := 0
	lossy := rig.Start(t, rig.Options{Configure: func(_ int32, cfg *broker.Config) {
		cfg.Intercept = func(_ context.Context, req kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error) {
			resp := serve()
			losing.Lock()
			defer losing.Unlock()
			if key := kmsg.Key(req.Key()); lossesLeft > 0 && (key == kmsg.Produce && lossesLeft%2 == 0 || key == kmsg.WriteTxnMarkers) {
				lossesLeft--
				return nil, context.Canceled
			}
			return resp, nil
		}
	}})
	home := &node{lossy, connect(t, lossy.Addrs())}
	n.create("t", 2)
	n.push(home.endpoint)
	stop := n.writeTransactions()
	awaitProgress := func() (leader int32) {
		before := home.read("t", 0).end
		return n.awaitPush(func(p admin.Partition) bool {
			return p.Partition != 0 || p.Leader > 0 && p.DestinationOffset > before+4
		})[0].Leader
	}
	faults := []func(leader int32){
		func(leader int32) {
			ok(t, n.Kill(leader))
			ok(t, n.Restart(leader))
		},
		func(leader int32) { // It still reaches the target, and takes itself for the leader.
			n.Isolate(leader)
			offset := n.writeAtAnother(leader)
			eventually(t, "a new leader to push", func() bool { return home.read("t", 0).end > offset })
			n.Rejoin(leader)
		},
		func(int32) { home.restart() },
		func(int32) {
			losing.Lock()
			defer losing.Unlock()
			lossesLeft = 2
		},
	}
	order := random.Perm(len(faults))
	for i := range *pushFaults {
		faults[order[i%len(faults)]](awaitProgress())
	}
	awaitProgress()
	stop()
	for partition := range int32(2) {
		ok(t, n.kafka.ProduceSync(t.Context(), &kgo.Record{Topic: "t", Partition: partition, Value: []byte("last")}).FirstErr())
	}
	n.promotePush()
	for partition := range int32(2) {
		equal(t, "the target's records", home.placed(partition), n.committedAt(partition))
	}

	must(n.Admin.Delete(t.Context(), "home"))(t)
	home.write("at home")
	n.follow(home.endpoint) // Every replica takes the target's topic id.
	n.verifies("dr")
}

func TestTopicsReopenIfTheirPromotionDiesWithItsBroker(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1), startFake(t)
	n.create("t", 1)
	n.write("a")
	n.commitAt("app", "t", 1, -1)
	n.push(home.endpoint)
	closed := make(chan struct{})
	noteClosed := sync.OnceFunc(func() { close(closed) })
	home.ControlKey(kmsg.OffsetCommit.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		home.KeepControl()
		noteClosed()
		return nil, nil, true
	})
	ctx, cancel := context.WithCancel(t.Context())
	var promoting sync.WaitGroup
	promoting.Go(func() {
		for ctx.Err() == nil { // On a slow machine the first attempts may not get as far.
			_, _ = n.Admin.Promote(ctx, "home", topicT, admin.PromoteOptions{Timeout: time.Second})
		}
	})
	<-closed
	ok(t, n.Kill(1))
	cancel()
	promoting.Wait()
	ok(t, n.Restart(1))
	eventually(t, "writes to resume", func() bool { return n.kafka.ProduceSync(t.Context(), recordOf("b")).FirstErr() == nil })
	n.awaitPushed()
	home.holds("a", "b")
}
