package broker_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol/batch"
)

// inBothFlows runs a test with a client from before KIP-890, and with a current one.
func inBothFlows(t *testing.T, test func(t *testing.T, flow kgo.Opt)) {
	t.Parallel()
	t.Run("older flow", func(t *testing.T) { test(t, kgo.MaxVersions(kversion.V3_7_0())) })
	t.Run("KIP-890", func(t *testing.T) { test(t, kgo.ClientID("current")) })
}

// begin opens a transaction, and writes the records in it.
func (f *fixture) begin(client *kgo.Client, records ...*kgo.Record) {
	f.t.Helper()
	f.must(client.BeginTransaction())
	f.must(client.ProduceSync(f.ctx, records...).FirstErr())
}

func to(topic, value string) *kgo.Record { return &kgo.Record{Topic: topic, Value: []byte(value)} }

// readCommitted returns what a read_committed consumer sees of partition 0, up to a record that it writes itself.
// So it also waits for every open transaction to end.
func (f *fixture) readCommitted(topic string) (values []string) {
	f.t.Helper()
	last := to(topic, "")
	f.must(f.client.ProduceSync(f.ctx, last).FirstErr())
	consumer := f.Client(f.t, kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: {0: kgo.NewOffset().AtStart()}}))
	defer consumer.Close()
	for f.ctx.Err() == nil {
		for _, r := range consumer.PollFetches(f.ctx).Records() {
			if r.Offset == last.Offset {
				return values
			}
			if len(r.Value) > 0 {
				values = append(values, string(r.Value))
			}
		}
	}
	f.t.Fatalf("a transaction holds up %s after %v", topic, values)
	return nil
}

func (f *fixture) wantCommitted(topic string, want ...string) {
	f.t.Helper()
	if got := f.readCommitted(topic); !slices.Equal(got, want) {
		f.t.Fatalf("committed in %s: %v, want %v", topic, got, want)
	}
}

func (f *fixture) awaitTxnState(id, want string) (described kadm.DescribedTransaction) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		client := f.Client(f.t) // For this request, kgo never forgets a coordinator that has died.
		defer client.Close()
		all, err := kadm.NewClient(client).DescribeTransactions(f.ctx, id)
		if described = all[id]; errors.Is(described.Err, kerr.TransactionalIDNotFound) {
			described.State = "gone"
		}
		if err != nil || described.State != want {
			return errors.Join(err, fmt.Errorf("transaction %s is %+v, want %s", id, described, want))
		}
		return nil
	})
	return described
}

func TestTransactionsAreAtomicAcrossBrokers(t *testing.T) {
	inBothFlows(t, func(t *testing.T, flow kgo.Opt) {
		f := start(t, brokertest.Options{Brokers: 3})
		f.create("a", [][]int32{{1, 2, 3}})
		f.create("b", [][]int32{{2, 3, 1}})
		client := f.Client(t, flow, kgo.TransactionalID("x"))
		for i, commit := range []kgo.TransactionEndTry{kgo.TryCommit, kgo.TryAbort, kgo.TryCommit} {
			f.begin(client, to("a", fmt.Sprint(i)), to("b", fmt.Sprint(i)))
			f.must(client.EndTransaction(f.ctx, commit))
		}
		f.wantCommitted("a", "0", "2")
		f.wantCommitted("b", "0", "2")
	})
}

func TestANewProducerFencesTheOldOne(t *testing.T) {
	inBothFlows(t, func(t *testing.T, flow kgo.Opt) {
		f := start(t, brokertest.Options{})
		f.create("a", [][]int32{{1}})
		zombie := f.Client(t, flow, kgo.TransactionalID("x"))
		heir := f.Client(t, flow, kgo.TransactionalID("x"))
		f.begin(zombie, to("a", "zombie"))
		f.begin(heir, to("a", "heir"))
		if err := zombie.EndTransaction(f.ctx, kgo.TryCommit); !errors.Is(err, kerr.ProducerFenced) {
			t.Errorf("the old producer's commit: %v", err)
		}
		f.must(heir.EndTransaction(f.ctx, kgo.TryCommit))
		f.wantCommitted("a", "heir")
	})
}

func TestAnAbandonedTransactionTimesOutAndItsIDExpires(t *testing.T) {
	f := start(t, brokertest.Options{Settings: map[string]string{
		"transaction.abort.timed.out.transaction.cleanup.interval.ms": "20", "transactional.id.expiration.ms": "500",
	}})
	f.create("a", [][]int32{{1}})
	brokertest.Eventually(t, func() error { // On a slow machine the timeout can beat the write.
		client := f.Client(t, kgo.TransactionalID("x"), kgo.TransactionTimeout(200*time.Millisecond))
		return errors.Join(client.BeginTransaction(), client.ProduceSync(f.ctx, to("a", "abandoned")).FirstErr())
	})
	f.wantCommitted("a")
	f.awaitTxnState("x", "gone")
}

func TestAdminsSeeTransactionsAndAbortAHangingOne(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("a", [][]int32{{1}})
	client := f.Client(t, kgo.TransactionalID("x"), kgo.TransactionTimeout(10*time.Minute))
	f.begin(client, to("a", "open"))
	txn := f.awaitTxnState("x", "Ongoing")
	producers, err := f.admin.DescribeProducers(f.ctx, txn.Topics)
	f.must(err)
	if all := producers.SortedProducers(); len(all) != 1 || all[0].ProducerID != txn.ProducerID || all[0].CurrentTxnStartOffset != 0 {
		t.Errorf("producers = %+v, of %+v", all, txn)
	}
	for name, tc := range map[string]struct {
		req  kmsg.ListTransactionsRequest
		want int
	}{
		"by state":          {kmsg.ListTransactionsRequest{StateFilters: []string{"Ongoing"}, DurationFilterMillis: -1}, 1},
		"by another state":  {kmsg.ListTransactionsRequest{StateFilters: []string{"Empty"}, DurationFilterMillis: -1}, 0},
		"by another id":     {kmsg.ListTransactionsRequest{ProducerIDFilters: []int64{1}, DurationFilterMillis: -1}, 0},
		"by age":            {kmsg.ListTransactionsRequest{DurationFilterMillis: 3_600_000}, 0},
		"by a whole name":   {kmsg.ListTransactionsRequest{TransactionalIDPattern: new("x|y"), DurationFilterMillis: -1}, 1},
		"by a partial name": {kmsg.ListTransactionsRequest{TransactionalIDPattern: new("y?"), DurationFilterMillis: -1}, 0},
	} {
		if got := ask[*kmsg.ListTransactionsResponse](f, 1, &tc.req); got.ErrorCode != 0 || len(got.TransactionStates) != tc.want {
			t.Errorf("listed %s: %+v", name, got)
		}
	}
	_, err = f.admin.WriteTxnMarkers(f.ctx, kadm.TxnMarkers{ProducerID: txn.ProducerID, ProducerEpoch: txn.ProducerEpoch, Topics: txn.Topics})
	f.must(err)
	f.wantCommitted("a")
}

// A rawProducer speaks the older flow one request at a time.
type rawProducer struct {
	*fixture
	batch.Producer
	coordinator int32
}

func (f *fixture) rawProducer() *rawProducer {
	req := kmsg.NewPtrInitProducerIDRequest()
	req.TransactionalID = new("x")
	req.TransactionTimeoutMillis = 600_000
	resp, err := req.RequestWith(f.ctx, f.client)
	f.must(errors.Join(err, kerr.ErrorForCode(resp.ErrorCode)))
	p := batch.Producer{ID: resp.ProducerID, Epoch: resp.ProducerEpoch, Transactional: true}
	return &rawProducer{f, p, f.admin.FindTxnCoordinators(f.ctx, "x")["x"].NodeID}
}

func (p *rawProducer) exchange(broker int32, req kmsg.Request) kmsg.Response {
	p.t.Helper()
	conn := p.dial(broker)
	defer conn.Close()
	resp, err := conn.Exchange(p.ctx, req)
	p.must(err)
	return resp
}

func (p *rawProducer) add(topic string) int16 {
	return p.exchange(p.coordinator, &kmsg.AddPartitionsToTxnRequest{
		Version: 3, TransactionalID: "x", ProducerID: p.ID, ProducerEpoch: p.Epoch,
		Topics: []kmsg.AddPartitionsToTxnRequestTopic{{Topic: topic, Partitions: []int32{0}}},
	}).(*kmsg.AddPartitionsToTxnResponse).Topics[0].Partitions[0].ErrorCode
}

func (p *rawProducer) write(leader int32, version int16, topic string) int16 {
	records := batch.Build(p.Producer, []batch.Record{{Timestamp: time.Now().UnixMilli(), Value: []byte("raw")}})
	return p.exchange(leader, &kmsg.ProduceRequest{
		Version: version, TransactionID: new("x"), Acks: -1, TimeoutMillis: 30_000,
		Topics: []kmsg.ProduceRequestTopic{{Topic: topic, Partitions: []kmsg.ProduceRequestTopicPartition{{Records: records}}}},
	}).(*kmsg.ProduceResponse).Topics[0].Partitions[0].ErrorCode
}

func (p *rawProducer) end(commit bool) int16 {
	req := &kmsg.EndTxnRequest{Version: 3, TransactionalID: "x", ProducerID: p.ID, ProducerEpoch: p.Epoch, Commit: commit}
	return p.exchange(p.coordinator, req).(*kmsg.EndTxnResponse).ErrorCode
}

func TestAWriteThatItsMarkerOvertakesIsRefused(t *testing.T) {
	verified := make(chan struct{})
	resume := make(chan struct{})
	hold := sync.OnceFunc(func() {
		close(verified)
		<-resume
	})
	f := start(t, brokertest.Options{Brokers: 3, Configure: func(_ int32, cfg *broker.Config) {
		cfg.Intercept = func(_ context.Context, req kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error) {
			resp := serve()
			if req.Key() == kmsg.AddPartitionsToTxn.Int16() && req.GetVersion() >= 4 {
				hold()
			}
			return resp, nil
		}
	}})
	p := f.rawProducer()
	leader := p.coordinator%3 + 1
	f.create("a", [][]int32{{leader}})
	f.awaitPartition(p.coordinator, "a", leader, leader)
	wantCode(t, "add", p.add("a"), nil)
	written := make(chan int16, 1)
	go func() { written <- p.write(leader, 11, "a") }()
	<-verified
	wantCode(t, "abort", p.end(false), nil)
	f.awaitTxnState("x", "CompleteAbort")
	close(resume)
	wantCode(t, "the late write", <-written, kerr.TransactionAbortable)
	wantCode(t, "the same from an older client", p.write(leader, 9, "a"), kerr.InvalidTxnState)
	f.wantCommitted("a")
}

func TestALateCopyOfAMarkerLeavesTheNextTransactionAlone(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("a", [][]int32{{1}})
	client := f.Client(t, kgo.TransactionalID("x"))
	f.begin(client, to("a", "first"))
	f.must(client.EndTransaction(f.ctx, kgo.TryAbort))
	f.begin(client, to("a", "second"))
	txn := f.awaitTxnState("x", "Ongoing")
	resp := ask[*kmsg.WriteTxnMarkersResponse](f, 1, &kmsg.WriteTxnMarkersRequest{Markers: []kmsg.WriteTxnMarkersRequestMarker{{
		ProducerID: txn.ProducerID, ProducerEpoch: txn.ProducerEpoch, TransactionVersion: 2,
		Topics: []kmsg.WriteTxnMarkersRequestMarkerTopic{{Topic: "a", Partitions: []int32{0}}},
	}}})
	wantCode(t, "the copy", resp.Markers[0].Topics[0].Partitions[0].ErrorCode, kerr.InvalidProducerEpoch)
	f.must(client.EndTransaction(f.ctx, kgo.TryCommit))
	f.wantCommitted("a", "second")
}

func TestTheNextCoordinatorWritesTheMarkersThatTheLastOneOwed(t *testing.T) {
	var dropping atomic.Bool
	f := start(t, brokertest.Options{Brokers: 3, Configure: func(_ int32, cfg *broker.Config) {
		cfg.Intercept = func(_ context.Context, req kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error) {
			if req.Key() == kmsg.WriteTxnMarkers.Int16() && dropping.Load() {
				return nil, errors.New("dropped")
			}
			return serve(), nil
		}
	}})
	p := f.rawProducer()
	leader := p.coordinator%3 + 1
	for _, topic := range []string{"a", "deleted"} {
		f.create(topic, [][]int32{{leader}})
		f.awaitPartition(p.coordinator, topic, leader, leader)
		wantCode(t, "add", p.add(topic), nil)
		wantCode(t, "write", p.write(leader, 11, topic), nil)
	}
	dropping.Store(true)
	wantCode(t, "commit", p.end(true), nil)
	wantCode(t, "add during the commit", p.add("a"), kerr.ConcurrentTransactions)
	_, err := f.admin.DeleteTopic(f.ctx, "deleted")
	f.must(errors.Join(err, f.Kill(p.coordinator)))
	dropping.Store(false)
	f.awaitTxnState("x", "CompleteCommit")
	f.wantCommitted("a", "raw")
}

func TestAReadOnlyTopicRefusesTransactionsAndDropsTheirMarkers(t *testing.T) {
	f, host := startGroups(t, 3, nil)
	f.create("read-only", [][]int32{{1, 2}})
	f.create("free", [][]int32{{2, 3}})
	touching := f.Client(t, kgo.TransactionalID("touching"))
	other := f.Client(t, kgo.TransactionalID("other"))
	f.begin(touching, to("read-only", "lost"), to("free", "lost"))
	f.begin(other, to("free", "kept"))
	readOnly := &metadata.ReadOnly{Owner: "test", Reason: "for a test"}
	f.must(host.Change(f.ctx, metadata.Change{AlterTopic: &metadata.AlterTopic{Name: "read-only", Owner: "test", ReadOnly: readOnly}})[0])
	for _, want := range [][]string{{"touching"}, nil} {
		if got, err := host.AbortTransactions(f.ctx, []metadata.PartitionID{{Topic: "read-only"}}); err != nil || !slices.Equal(got, want) {
			t.Fatalf("aborted %v: %v; want %v", got, err, want)
		}
	}
	f.awaitTxnState("touching", "CompleteAbort")
	if err := touching.EndTransaction(f.ctx, kgo.TryCommit); err == nil {
		t.Error("the aborted transaction was committed")
	}
	f.must(other.EndTransaction(f.ctx, kgo.TryCommit))
	f.wantCommitted("free", "kept")
	lead, err := host.Lead("read-only", 0)
	f.must(err)
	if end := lead.Offsets().End; end != 1 {
		t.Errorf("the read-only log ends at %d, so it has taken a marker", end)
	}
	for _, h := range host.byID.Range { // The coordinator may be any of them.
		f.must(h.(*broker.Host).CatchUp(f.ctx))
	}
	p := f.rawProducer()
	wantCode(t, "add", p.add("read-only"), kerr.PolicyViolation)
	wantCode(t, "a write that would add", p.write(1, 12, "read-only"), kerr.PolicyViolation)
}

// transform copies topic t to topic out in transactions, and starts afresh after any error, as a supervisor would make it.
func (f *fixture) transform(ctx context.Context, flow kgo.Opt, id string, commits *atomic.Int32) {
	for ctx.Err() == nil {
		session, err := kgo.NewGroupTransactSession(flow, kgo.SeedBrokers(f.Addrs()...), kgo.TransactionalID(id), kgo.InstanceID(id),
			kgo.ConsumerGroup("g"), kgo.ConsumeTopics("t"), kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.FetchMaxWait(100*time.Millisecond),
			kgo.MetadataMinAge(20*time.Millisecond), kgo.RetryBackoffFn(func(int) time.Duration { return 50 * time.Millisecond }),
			kgo.HeartbeatInterval(200*time.Millisecond))
		if err != nil {
			f.t.Error(err)
			return
		}
		for round := 0; err == nil && ctx.Err() == nil; round++ {
			records := session.PollRecords(ctx, 5).Records()
			if err = session.Begin(); err != nil {
				break
			}
			var outputs []*kgo.Record
			for _, r := range records {
				outputs = append(outputs, to("out", string(r.Value)))
			}
			wanted := session.ProduceSync(ctx, outputs...).FirstErr() == nil && round%7 != 6
			var committed bool
			if committed, err = session.End(ctx, kgo.TransactionEndTry(wanted)); committed {
				commits.Add(1)
			}
		}
		session.Close()
	}
}

func TestEachInputGivesOneOutputWhileCoordinatorsDie(t *testing.T) {
	inBothFlows(t, func(t *testing.T, flow kgo.Opt) {
		f, _ := startGroups(t, 3, nil)
		f.create("t", [][]int32{{1, 2, 3}})
		f.create("out", [][]int32{{2, 3, 1}})
		ctx, stop := context.WithCancel(f.ctx)
		var commits atomic.Int32
		var worker sync.WaitGroup
		defer worker.Wait()
		defer stop()
		worker.Go(func() { f.transform(ctx, flow, "x", &commits) })
		const chunk = 100
		for i, coordinator := range []func() int32{
			func() int32 { return f.admin.FindTxnCoordinators(f.ctx, "x")["x"].NodeID }, func() int32 { return f.coordinator("g") },
		} {
			f.coordinator("g")
			f.admin.FindTxnCoordinators(f.ctx, "x")
			f.awaitFullISRs()
			victim := coordinator()
			before := commits.Load()
			f.produce("t", numbers(i*chunk, (i+1)*chunk)...)
			for commits.Load() == before && ctx.Err() == nil { // Strike in the middle of the backlog.
				time.Sleep(time.Millisecond)
			}
			f.must(f.Kill(victim))
			f.awaitCommitted("g", int64((i+1)*chunk))
			f.must(f.Restart(victim))
		}
		stop()
		worker.Wait()
		f.rawProducer() // Aborts whatever the worker left open.
		f.wantCommitted("out", numbers(0, 2*chunk)...)
	})
}

func (f *fixture) awaitFullISRs() {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		for _, id := range f.IDs() {
			for _, t := range ask[*kmsg.MetadataResponse](f, id, &kmsg.MetadataRequest{}).Topics {
				if slices.ContainsFunc(t.Partitions, func(p kmsg.MetadataResponseTopicPartition) bool { return len(p.ISR) < len(p.Replicas) }) {
					return fmt.Errorf("%s lacks an in-sync replica", *t.Topic)
				}
			}
		}
		return nil
	})
}
