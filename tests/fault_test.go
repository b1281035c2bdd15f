package tests

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/rawlog"
)

var (
	faultDuration = flag.Duration("fault.duration", 20*time.Second, "how long TestFaults goes on breaking things")
	faultSeed     = flag.Uint64("fault.seed", 1, "picks TestFaults's sequence of faults")
)

const partitions = 6

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newClient(t testing.TB, addrs []string, opts ...kgo.Opt) *kgo.Client {
	t.Helper()
	client, err := kgo.NewClient(append(opts, kgo.SeedBrokers(addrs...), kgo.MetadataMinAge(100*time.Millisecond))...)
	must(t, err)
	t.Cleanup(client.Close)
	return client
}

// A writer produces the numbers from 0 up, spread over a topic's partitions, with acks=all.
type writer struct {
	client *kgo.Client
	stop   func()

	mu           sync.Mutex
	acknowledged int
	failures     []error
}

func startWriter(t testing.TB, addrs []string, topic string) *writer {
	w := &writer{client: newClient(t, addrs, kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.UnknownTopicRetries(-1),
		kgo.ProduceRequestTimeout(3*time.Second), kgo.RequestTimeoutOverhead(2*time.Second),
		kgo.AlwaysRetryEOF())} // Or kgo takes a kill during a connection's first request for missing SASL, and gives up.
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	w.stop = func() {
		cancel()
		<-done
	}
	t.Cleanup(w.stop)
	go func() {
		defer close(done)
		for n := 0; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			for end := n + 10; n < end && w.client.BufferedProduceRecords() < 5000; n++ {
				w.client.Produce(context.Background(), &kgo.Record{Topic: topic, Partition: int32(n % partitions), Value: fmt.Append(nil, n)}, w.note)
			}
		}
	}()
	return w
}

func (w *writer) note(_ *kgo.Record, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil {
		w.failures = append(w.failures, err)
	} else {
		w.acknowledged++
	}
}

// finish returns how many records were written. All must have been acknowledged.
func (w *writer) finish(t testing.TB) int {
	t.Helper()
	w.stop()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	must(t, w.client.Flush(ctx))
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.failures) > 0 || w.acknowledged == 0 {
		t.Fatalf("%d writes were acknowledged and %d failed: %v", w.acknowledged, len(w.failures), w.failures[:min(3, len(w.failures))])
	}
	return w.acknowledged
}

// busyCluster is three processes that mirror a live source while they take writes of their own.
type busyCluster struct {
	*process.Cluster
	source, client *kgo.Client
	remote, local  *writer
}

func startBusyCluster(t testing.TB, settings map[string]string) *busyCluster {
	source, err := kfake.NewCluster(kfake.SeedTopics(partitions, "mirrored"))
	must(t, err)
	t.Cleanup(source.Close)
	c := &busyCluster{Cluster: process.StartT(t, process.Options{Nodes: 3, Cuttable: true, Settings: settings})}
	c.source, c.client = newClient(t, source.ListenAddrs()), newClient(t, c.Addrs())
	_, err = kadm.NewClient(c.client).CreateTopic(t.Context(), partitions, 3, map[string]*string{"min.insync.replicas": new("2")}, "local")
	must(t, err)
	_, err = c.CreateMirror(t.Context(), "dr", map[string]string{"bootstrap.servers": strings.Join(source.ListenAddrs(), ",")})
	must(t, err)
	_, err = c.Mirrors(t.Context(), "--add", "--mirror", "dr", "--topic", "mirrored", "--replication-factor", "3")
	must(t, err)
	c.remote = startWriter(t, source.ListenAddrs(), "mirrored")
	c.local = startWriter(t, c.Addrs(), "local")
	return c
}

func quickFailures() map[string]string {
	return map[string]string{"broker.session.timeout.ms": "2000", "broker.heartbeat.interval.ms": "250", "replica.lag.time.max.ms": "3000"}
}

// describe asks any node that answers.
func (c *busyCluster) describe(t testing.TB) (resp *kmsg.MetadataResponse) {
	brokertest.Eventually(t, func() (err error) {
		resp, err = kmsg.NewPtrMetadataRequest().RequestWith(t.Context(), c.client)
		return err
	})
	return resp
}

func (c *busyCluster) awaitInSync(t testing.TB) {
	t.Helper()
	brokertest.Eventually(t, func() error {
		for _, topic := range c.describe(t).Topics {
			for _, p := range topic.Partitions {
				if len(p.ISR) < 3 {
					return fmt.Errorf("%s-%d has the ISR %v", *topic.Topic, p.Partition, p.ISR)
				}
			}
		}
		return nil
	})
}

// check ends the writing. Every acknowledged record must then be there once and in order, and every replica
// must hold its leader's batches, or for the mirror the source's.
func (c *busyCluster) check(t *testing.T) {
	local, remote := c.local.finish(t), c.remote.finish(t)
	c.awaitInSync(t)
	for partition := range int32(partitions) {
		brokertest.Eventually(t, func() (err error) {
			for _, n := range c.Nodes {
				_, mirrored := rawlog.Compare(rawlog.Fetch(t.Context(), c.source, "mirrored", partition),
					rawlog.Files(n.DataDir, "mirrored", partition))
				_, own := rawlog.Compare(rawlog.Fetch(t.Context(), c.client, "local", partition), rawlog.Files(n.DataDir, "local", partition))
				if mirrored != nil || own != nil {
					err = errors.Join(err, fmt.Errorf("partition %d on node %d: mirrored: %w; local: %w", partition, n.ID, mirrored, own))
				}
			}
			return err
		})
		want := int(partition)
		for b, err := range rawlog.Files(c.Nodes[0].DataDir, "local", partition) {
			must(t, err)
			for r, err := range b.Records(1 << 30) {
				must(t, err)
				if string(r.Value) != fmt.Sprint(want) {
					t.Fatalf("local-%d has %s at offset %d, want %d", partition, r.Value, r.Offset, want)
				}
				want += partitions
			}
		}
		if want < local {
			t.Errorf("local-%d ends before record %d of %d", partition, want, local)
		}
	}
	t.Logf("%d local records are there once each; all three replicas hold the source's %d", local, remote)
}

func TestFaults(t *testing.T) {
	t.Parallel()
	t.Logf("-fault.seed %d", *faultSeed)
	c := startBusyCluster(t, quickFailures())
	random := rand.New(rand.NewPCG(*faultSeed, 0))
	counts := map[string]int{}
	kinds := []string{"kill -9", "SIGSTOP", "isolate", "cut one way"}
	for round, start := 0, time.Now(); round < len(kinds) || time.Since(start) < *faultDuration; round++ {
		kind := kinds[round%len(kinds)]
		victim := c.Nodes[random.IntN(3)]
		controller := c.describe(t).ControllerID
		if random.IntN(2) == 0 || round == 0 {
			victim = c.Nodes[controller-1]
		}
		counts[kind]++
		if victim.ID == controller {
			counts["of which on the controller"]++
		}
		others := []int32{victim.ID%3 + 1, (victim.ID+1)%3 + 1}
		lasts := time.Duration(200+random.IntN(4000)) * time.Millisecond // Shorter than a session, or longer.
		switch kind {
		case "kill -9":
			victim.Kill()
			time.Sleep(lasts)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			must(t, victim.Start(ctx))
			cancel()
		case "SIGSTOP":
			must(t, victim.Signal(syscall.SIGSTOP))
			time.Sleep(lasts)
			must(t, victim.Signal(syscall.SIGCONT))
		case "isolate":
			for _, other := range others {
				c.Cut(victim.ID, other)
				c.Cut(other, victim.ID)
			}
			time.Sleep(lasts)
		default:
			c.Cut(others[random.IntN(2)], victim.ID)
			time.Sleep(lasts)
		}
		c.Heal()
		time.Sleep(time.Duration(random.IntN(2000)) * time.Millisecond) // Often too short to recover in.
	}
	t.Logf("faults: %v", counts)
	c.check(t)
}

func TestRollingRestartFailsNoWrite(t *testing.T) {
	t.Parallel()
	c := startBusyCluster(t, nil)
	for _, n := range c.Nodes {
		c.awaitInSync(t)
		must(t, n.Stop())
		if output := n.Output(); strings.Contains(output, "without handing over") {
			t.Errorf("node %d did not hand over its partitions:\n%s", n.ID, output)
		}
		must(t, n.Start(t.Context()))
	}
	c.check(t)
}

// BenchmarkResumeAfterKill measures, at the default session timeout of 9 s, the time from kill -9 of the
// controller, which leads partitions, until every partition of the mirror has grown past what the source then had.
func BenchmarkResumeAfterKill(b *testing.B) {
	c := startBusyCluster(b, nil)
	var worst time.Duration
	for b.Loop() {
		c.awaitInSync(b)
		_, err := kadm.NewClient(c.client).ElectLeaders(b.Context(), kadm.ElectPreferredReplica, nil)
		must(b, err)
		victim := c.Nodes[c.describe(b).ControllerID-1]
		victim.Kill()
		killed := time.Now()
		had, err := kadm.NewClient(c.source).ListEndOffsets(b.Context(), "mirrored")
		must(b, err)
		survivor := c.Nodes[victim.ID%3]
		for partition, end := range had["mirrored"] {
			brokertest.Eventually(b, func() error {
				for batch, err := range rawlog.Files(survivor.DataDir, "mirrored", partition) {
					if err == nil && batch.EndOffset() > end.Offset {
						return nil
					}
				}
				return errors.New("mirroring has not resumed")
			})
		}
		worst = max(worst, time.Since(killed))
		must(b, victim.Start(b.Context()))
	}
	b.ReportMetric(worst.Seconds(), "worst-s")
}
