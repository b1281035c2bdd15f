//go:build interop

// Package upgrade changes a cluster while it serves: its release, the previous one of which it builds from the git history, and its voters.
package upgrade

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/rawlog"
)

const (
	previousRelease = "c5851fc"
	partitions      = 3
	// raised is in a node's log once the new format version is in force there.
	raised = "version=2 newest=2"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A writer produces the numbers from 0 up, spread over a topic's partitions, with acks=all.
type writer struct {
	acknowledged atomic.Int64
	// finish ends the writing, and returns the error that ended it before, if any.
	finish func() error
}

func startWriter(t *testing.T, addrs []string, topic string) *writer {
	client := brokertest.NewClient(t, addrs, kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0),
		kgo.UnknownTopicRetries(-1), kgo.AlwaysRetryEOF())
	w := &writer{}
	var stopped atomic.Bool
	done := make(chan error, 1)
	w.finish = sync.OnceValue(func() error {
		stopped.Store(true)
		return <-done
	})
	go func() {
		var err error
		for n := 0; err == nil && !stopped.Load(); n++ {
			record := &kgo.Record{Topic: topic, Partition: int32(n % partitions), Value: fmt.Append(nil, n)}
			if err = client.ProduceSync(t.Context(), record).FirstErr(); err == nil {
				w.acknowledged.Add(1)
			}
			time.Sleep(2 * time.Millisecond)
		}
		done <- err
	}()
	return w
}

// cluster is three processes that mirror a live source while they take writes of their own.
type cluster struct {
	*process.Cluster
	t              *testing.T
	source, client *kgo.Client
	remote, local  *writer
	// topics counts those made by settle.
	topics int
}

func startCluster(t *testing.T, bin string) *cluster {
	source, err := kfake.NewCluster(kfake.SeedTopics(partitions, "mirrored"))
	must(t, err)
	t.Cleanup(source.Close)
	c := &cluster{t: t, Cluster: process.StartT(t, process.Options{
		Nodes:     3,
		Settings:  map[string]string{"broker.session.timeout.ms": "3000", "broker.heartbeat.interval.ms": "250"},
		Configure: func(n *process.Node, _ map[string]string) { n.Bin = bin },
	})}
	c.source = brokertest.NewClient(t, source.ListenAddrs())
	c.client = brokertest.NewClient(t, c.Addrs())
	_, err = kadm.NewClient(c.client).CreateTopic(t.Context(), partitions, 3, map[string]*string{"min.insync.replicas": new("2")}, "local")
	must(t, err)
	_, err = c.CreateMirror(t.Context(), "dr", map[string]string{"bootstrap.servers": strings.Join(source.ListenAddrs(), ",")})
	must(t, err)
	_, err = c.Mirrors(t.Context(), "--add", "--mirror", "dr", "--topic", "mirrored", "--replication-factor", "3")
	must(t, err)
	c.remote = startWriter(t, source.ListenAddrs(), "mirrored")
	c.local = startWriter(t, c.Addrs(), "local")
	c.settle()
	return c
}

// settle waits until every replica is in sync and both kinds of write have gone on. It also writes so much
// metadata that a node of the new release takes a snapshot, which the previous one may then have to read.
func (c *cluster) settle() {
	c.t.Helper()
	admin := kadm.NewClient(brokertest.NewClient(c.t, c.Addrs()))
	c.topics++
	padding := map[string]*string{"leader.replication.throttled.replicas": new(strings.Repeat("0:1,", 150_000) + "0:1")}
	_, err := admin.CreateTopic(c.t.Context(), 1, 3, padding, fmt.Sprint("padding-", c.topics))
	must(c.t, err)
	written := c.local.acknowledged.Load()
	copied := c.copied(admin)
	brokertest.Eventually(c.t, func() error {
		metadata, err := admin.Metadata(c.t.Context())
		metadata.Topics.EachPartition(func(p kadm.PartitionDetail) {
			if len(p.ISR) < 3 {
				err = fmt.Errorf("%s-%d has the ISR %v", p.Topic, p.Partition, p.ISR)
			}
		})
		if err == nil && (c.local.acknowledged.Load() < written+30 || c.copied(admin) < copied+30) {
			err = errors.New("writing or mirroring has stopped")
		}
		return err
	})
}

func (c *cluster) copied(admin *kadm.Client) (records int64) {
	ends, _ := admin.ListEndOffsets(c.t.Context(), "mirrored") // What is missing counts as nothing.
	ends.Each(func(end kadm.ListedOffset) { records += max(end.Offset, 0) })
	return records
}

func (c *cluster) start(n *process.Node, bin string) error {
	ctx, cancel := context.WithTimeout(c.t.Context(), time.Minute)
	defer cancel()
	n.Bin = bin
	return n.Start(ctx)
}

func (c *cluster) restart(n *process.Node, bin string) {
	c.t.Helper()
	must(c.t, n.Stop())
	must(c.t, c.start(n, bin))
	c.settle()
}

// logging counts the nodes that have logged a text.
func (c *cluster) logging(text string) (nodes int) {
	for _, n := range c.Nodes {
		output, err := os.ReadFile(n.OutputFile())
		must(c.t, err)
		if strings.Contains(string(output), text) {
			nodes++
		}
	}
	return nodes
}

func (c *cluster) awaitLogging(text string, nodes int) {
	c.t.Helper()
	brokertest.Eventually(c.t, func() error {
		if got := c.logging(text); got < nodes {
			return fmt.Errorf("%d of %d nodes have logged %q", got, nodes, text)
		}
		return nil
	})
}

// check ends the writing. Every replica must then hold each acknowledged record once and in order, or the source's batches.
func (c *cluster) check() {
	t := c.t
	must(t, errors.Join(c.local.finish(), c.remote.finish()))
	for _, n := range c.Nodes {
		for partition := range int32(partitions) {
			brokertest.Eventually(t, func() error {
				_, err := rawlog.Compare(rawlog.Fetch(t.Context(), c.source, "mirrored", partition), rawlog.Files(n.DataDir, "mirrored", partition))
				return errors.Join(err, c.checkLocal(n, partition))
			})
		}
	}
	t.Logf("every replica has %d local records and %d mirrored ones", c.local.acknowledged.Load(), c.remote.acknowledged.Load())
}

func (c *cluster) checkLocal(n *process.Node, partition int32) error {
	want := int64(partition)
	for batch, err := range rawlog.Files(n.DataDir, "local", partition) {
		if err != nil {
			return err
		}
		for record, err := range batch.Records(1 << 20) {
			if err != nil {
				return err
			}
			if string(record.Value) != fmt.Sprint(want) {
				return fmt.Errorf("local-%d on node %d has %s where %d belongs", partition, n.ID, record.Value, want)
			}
			want += partitions
		}
	}
	if want < c.local.acknowledged.Load() {
		return fmt.Errorf("local-%d on node %d lacks record %d", partition, n.ID, want)
	}
	return nil
}

func TestRollingUpgrade(t *testing.T) {
	previous, err := process.ReleaseBin(previousRelease)
	if errors.Is(err, process.ErrNoHistory) {
		t.Skip(err)
	}
	must(t, err)
	current, err := process.Bin()
	must(t, err)
	c := startCluster(t, previous)
	first, second, last := c.Nodes[0], c.Nodes[1], c.Nodes[2]

	c.restart(first, current)
	c.restart(second, current)
	c.restart(first, previous)
	c.restart(first, current)

	// With the old node down a new one is the controller, and the version still waits.
	must(t, last.Stop())
	c.awaitLogging("nodes=[3]", 1)
	must(t, c.start(last, previous))
	c.settle()
	if c.logging(raised) > 0 {
		t.Fatal("the format version rose before the last node was upgraded")
	}

	c.restart(last, current)
	c.awaitLogging(raised, 3)

	must(t, second.Stop())
	if err := c.start(second, previous); err == nil || !strings.Contains(err.Error(), "it has format version 2") {
		t.Fatalf("a rollback after the version rose: %v", err)
	}
	must(t, c.start(second, current))
	c.settle()
	c.check()
	if c.logging("damaged") > 0 {
		t.Error("a node took what the other release wrote for damage")
	}
}
