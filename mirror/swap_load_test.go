package mirror_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/internal/workload"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

var (
	swapCount   = flag.Int("swaps", 4, "how many times TestSwapsUnderWriters swaps")
	swapBrokers = flag.Int("swap-brokers", 1, "how many brokers each of its clusters has")
	swapSeed    = flag.Uint64("swap-seed", 1, "the seed of its kills")
)

const swapPartitions = 3

// receipts are the writes that either cluster has acknowledged.
type receipts struct {
	mu      sync.Mutex
	records []*kgo.Record
	last    *side // Which took the newest.
	lastAt  time.Time
	// pauses are the times between the last write on one side and the first on the other.
	pauses []time.Duration
}

func (r *receipts) add(s *side, records []*kgo.Record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.records = append(r.records, records...)
	if r.last != s && r.last != nil {
		r.pauses = append(r.pauses, time.Since(r.lastAt))
	}
	r.last = s
	r.lastAt = time.Now()
}

func (r *receipts) awaitMore(t *testing.T) {
	count := func() int {
		r.mu.Lock()
		defer r.mu.Unlock()
		return len(r.records)
	}
	want := count() + 10*swapPartitions
	eventually(t, "the writers to go on", func() bool { return count() >= want })
}

// keepWriting sends new values with acks=all until ctx ends, whether or not the side takes them. Like an application, it starts afresh
// after a failure.
func (r *receipts) keepWriting(ctx context.Context, s *side, name string, opts ...kgo.Opt) {
	opts = append(opts, kgo.SeedBrokers(s.addrs...), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0),
		kgo.WithContext(ctx), kgo.DisableClientMetrics(), kgo.MetadataMinAge(10*time.Millisecond),
		kgo.RetryBackoffFn(func(int) time.Duration { return 10 * time.Millisecond }))
	for serial := 0; sleep.For(ctx, 10*time.Millisecond); {
		client, err := kgo.NewClient(opts...)
		if err != nil {
			s.t.Error(err)
			return
		}
		closeClient := sync.OnceFunc(client.Close)
		stop := context.AfterFunc(ctx, closeClient)
		for err == nil && sleep.For(ctx, 2*time.Millisecond) {
			var records []*kgo.Record
			for partition := range int32(swapPartitions) {
				serial++
				records = append(records, &kgo.Record{Topic: "t", Partition: partition, Value: fmt.Append(nil, name, " ", serial)})
			}
			records, err = writeOnce(ctx, client, records)
			if len(records) > 0 {
				r.add(s, records)
			}
		}
		stop()
		closeClient()
	}
}

// writeOnce returns the records that were acknowledged, and if the client is transactional committed.
func writeOnce(ctx context.Context, client *kgo.Client, records []*kgo.Record) (acknowledged []*kgo.Record, _ error) {
	transactional := client.OptValues(kgo.TransactionalID)[1].(bool)
	if transactional {
		if err := client.BeginTransaction(); err != nil {
			return nil, err
		}
	}
	results := client.ProduceSync(ctx, records...)
	for _, result := range results {
		if result.Err == nil {
			acknowledged = append(acknowledged, result.Record)
		}
	}
	err := results.FirstErr()
	if transactional {
		if err = errors.Join(err, client.EndTransaction(ctx, err == nil)); err != nil {
			return nil, err
		}
	}
	return acknowledged, err
}

// audit checks that a side holds each acknowledged record at its offset, and no value twice.
func (r *receipts) audit(t *testing.T, s *side) {
	held := map[string]*kgo.Record{}
	for _, record := range must(workload.ReadCommitted(t.Context(), s.addrs, "t"))(t)["t"] {
		if held[string(record.Value)] != nil {
			t.Fatalf("%s is there twice", record.Value)
		}
		held[string(record.Value)] = record
	}
	for _, want := range r.records {
		if got := held[string(want.Value)]; got == nil || got.Partition != want.Partition || got.Offset != want.Offset {
			t.Fatalf("%s was acknowledged at offset %d of partition %d, and is at %+v", want.Value, want.Offset, want.Partition, got)
		}
	}
}

// swapWithAKill kills a broker of either side at a random step, and runs the command until it succeeds. One of three
// brokers may stay down until then.
func swapWithAKill(t *testing.T, random *rand.Rand, primary, standby *side) {
	steps := []string{mirrormsg.SwapClose, mirrormsg.SwapDrain, mirrormsg.SwapHandOver, mirrormsg.SwapFollow}
	tr := primary.setTrap(steps[random.IntN(len(steps))], random.IntN(2) == 0)
	victim := []*side{primary, standby}[random.IntN(2)]
	id := victim.IDs()[random.IntN(len(victim.IDs()))]
	cutsPower := random.IntN(2) == 0
	delay := time.Duration(random.IntN(3)*random.IntN(10)) * time.Millisecond
	t.Logf("kill: step %s, taken %v, after %v; primary %v, broker %d, power %v", tr.step, tr.taken, delay, victim == primary, id, cutsPower)

	outcome := standby.swapUntil(t.Context(), tr, admin.ReverseOptions{})
	if delay > 0 { // So that kills also fall between two steps.
		tr.release()
		time.Sleep(delay)
	}
	if cutsPower {
		ok(t, victim.CutPower(id, random.Uint64()))
	} else {
		ok(t, victim.Kill(id))
	}
	tr.release()
	if staysDown := len(victim.IDs()) > 2 && random.IntN(2) == 0; staysDown {
		defer func() { ok(t, victim.Restart(id)) }()
	} else {
		ok(t, victim.Restart(id))
	}
	if err := <-outcome; err != nil {
		t.Logf("the first run: %v", err)
		brokertest.Eventually(t, func() error { return errOf(standby.swap(admin.ReverseOptions{})) })
	}
}

// Writers try both clusters all the time, so any moment at which both took writes would fork the logs.
func TestSwapsUnderWriters(t *testing.T) {
	t.Parallel()
	t.Logf("seed %d", *swapSeed)
	random := rand.New(rand.NewPCG(*swapSeed, 0))
	primary, standby := startSides(t, *swapBrokers, swapPartitions)
	var acknowledged receipts
	var writers sync.WaitGroup
	ctx, stopWriting := context.WithCancel(t.Context())
	defer writers.Wait()
	defer stopWriting()
	for name, s := range map[string]*side{"a": primary, "b": standby} {
		writers.Go(func() { acknowledged.keepWriting(ctx, s, name+" idempotent") })
		writers.Go(func() { acknowledged.keepWriting(ctx, s, name+" in transactions", kgo.TransactionalID(name)) })
		writers.Go(func() {
			acknowledged.keepWriting(ctx, s, name+" in older transactions", kgo.TransactionalID(name+"2"), kgo.MaxVersions(kversion.V3_5_0()))
		})
	}
	for i := range *swapCount {
		acknowledged.awaitMore(t)
		if i%2 == 1 {
			swapWithAKill(t, random, primary, standby)
		} else {
			must(standby.swap(admin.ReverseOptions{}))(t)
		}
		primary, standby = standby, primary
	}
	acknowledged.awaitMore(t)
	stopWriting()
	writers.Wait()

	must(standby.swap(admin.ReverseOptions{}))(t) // It ends the transactions that the writers have left open.
	wantRoles(t, standby, primary)
	primary.sameAs(standby.endpoint, "t", swapPartitions)
	for _, s := range []*side{primary, standby} {
		acknowledged.audit(t, s)
		equal(t, "records that were cut", s.saved(), nil)
	}
	slices.Sort(acknowledged.pauses)
	pauses := acknowledged.pauses
	t.Logf("%d swaps, %d acknowledged records; writes paused for %v in the median, and at most %v",
		*swapCount, len(acknowledged.records), pauses[len(pauses)/2], pauses[len(pauses)-1])
}
