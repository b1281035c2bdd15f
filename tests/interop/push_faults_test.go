//go:build interop

package interop

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/protocol"
)

var pushRounds = flag.Int("push-rounds", 2, "how often TestPushToThreeBrokers kills a broker on each side")

// startThreeBrokers starts a cluster of Apache Kafka whose topics have three replicas.
func startThreeBrokers(t *testing.T) (brokers []*apache.Broker, bootstrap string) {
	brokers, err := apache.StartCluster(t.Context(), 3, apache.Options{Dir: t.TempDir(), Settings: map[string]string{
		"default.replication.factor": "3", "min.insync.replicas": "2", "offsets.topic.replication.factor": "3",
		"broker.session.timeout.ms": "4000", "broker.heartbeat.interval.ms": "500", "log.cleaner.backoff.ms": "200",
	}})
	must(t, err)
	var addrs []string
	for _, b := range brokers {
		t.Cleanup(b.Close)
		addrs = append(addrs, b.Addr)
	}
	return brokers, strings.Join(addrs, ",")
}

// keepWriting writes to "plain", and commits and aborts transactions in "transactional", until the returned function is called.
func keepWriting(t *testing.T, addrs []string) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var writing sync.WaitGroup
	plain := brokertest.NewClient(t, addrs)
	writing.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			plain.ProduceSync(ctx, &kgo.Record{Topic: "plain", Key: fmt.Append(nil, i), Value: make([]byte, 500)})
			time.Sleep(5 * time.Millisecond)
		}
	})
	connect := func() *kgo.Client {
		return brokertest.NewClient(t, addrs, kgo.TransactionalID("app"), kgo.TransactionTimeout(3*time.Second))
	}
	writing.Go(func() {
		producer := connect()
		for i := 0; ctx.Err() == nil; i++ {
			err := producer.BeginTransaction()
			if err == nil {
				err = producer.ProduceSync(t.Context(), &kgo.Record{Topic: "transactional", Key: fmt.Append(nil, i)}).FirstErr()
			}
			if err != nil || producer.EndTransaction(t.Context(), i%3 != 0) != nil {
				producer.Close()
				producer = connect()
			}
			time.Sleep(20 * time.Millisecond)
		}
	})
	stop = func() {
		cancel()
		writing.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// patiently is brokertest.Eventually for a machine on which three JVMs start and elect leaders.
func patiently(t *testing.T, check func() error) {
	t.Helper()
	deadline := time.Now().Add(4 * time.Minute)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatal(err)
		}
		time.Sleep(200 * time.Millisecond)
	}
}

// awaitGrowth waits until every partition of some topics has grown.
func awaitGrowth(t *testing.T, client *kgo.Client, topics ...string) {
	t.Helper()
	var before kadm.ListedOffsets
	patiently(t, func() error {
		ends, err := kadm.NewClient(client).ListEndOffsets(t.Context(), topics...)
		if err = errors.Join(err, ends.Error()); err != nil {
			return err
		}
		if before == nil {
			before = ends
		}
		ends.Each(func(end kadm.ListedOffset) {
			if end.Offset < before[end.Topic][end.Partition].Offset+5 {
				err = fmt.Errorf("%s-%d stays at offset %d", end.Topic, end.Partition, end.Offset)
			}
		})
		return err
	})
}

// awaitDeposed waits until a witness says that a broker leads no partition of some topics.
func awaitDeposed(t *testing.T, witness *process.Node, broker int32, topics []string) {
	t.Helper()
	conn, err := protocol.Dial(t.Context(), witness.Addr, protocol.ConnOptions{})
	must(t, err)
	defer func() { _ = conn.Close() }()
	patiently(t, func() error {
		resp, err := conn.Request(t.Context(), kmsg.NewPtrMetadataRequest())
		must(t, err)
		for _, topic := range resp.(*kmsg.MetadataResponse).Topics {
			led := slices.ContainsFunc(topic.Partitions, func(p kmsg.MetadataResponseTopicPartition) bool { return p.Leader == broker })
			if led && slices.Contains(topics, *topic.Topic) {
				return fmt.Errorf("broker %d still leads %s", broker, *topic.Topic)
			}
		}
		return nil
	})
}

func TestPushToThreeBrokersThroughKillsOnBothSides(t *testing.T) {
	brokers, bootstrap := startThreeBrokers(t)
	ours := process.StartT(t, process.Options{Nodes: 3, Settings: map[string]string{
		"log.cleaner.backoff.ms": "200", "broker.session.timeout.ms": "4000", "broker.heartbeat.interval.ms": "500",
	}})
	asSource(t, ours).sparseTopic(t)
	sparse := franzRead(t, ours.Nodes[0].Addr, "sparse", kgo.ReadCommitted())
	topics := []string{"plain", "transactional"}
	created, err := kadm.NewClient(brokertest.NewClient(t, ours.Addrs())).CreateTopics(t.Context(), 3, 3, nil, topics...)
	must(t, errors.Join(err, created.Error()))
	stop := keepWriting(t, ours.Addrs())
	createPush(t, ours, bootstrap)
	actOnPush(t, ours, "--add")
	onTarget := brokertest.NewClient(t, strings.Split(bootstrap, ","))
	for round := range *pushRounds {
		theirs, node := brokers[round%3], ours.Nodes[round%3]
		awaitGrowth(t, onTarget, topics...)
		theirs.Kill()
		if round%2 == 0 {
			node.Kill()
			awaitGrowth(t, onTarget, topics...)
			must(t, node.Start(t.Context()))
		} else { // It wakes up as a stale leader, perhaps in the middle of a write.
			must(t, node.Signal(syscall.SIGSTOP))
			awaitDeposed(t, ours.Nodes[(round+1)%3], node.ID, topics)
			time.Sleep(time.Duration(4-round%4) * time.Second) // In some rounds its successors are sending by then, and in others not.
			must(t, node.Signal(syscall.SIGCONT))
		}
		must(t, theirs.Restart(t.Context()))
		patiently(t, func() error {
			listed, err := kadm.NewClient(onTarget).ListTopics(t.Context(), topics...)
			listed.EachPartition(func(p kadm.PartitionDetail) {
				if len(p.ISR) != 3 {
					err = fmt.Errorf("%s-%d has the in-sync replicas %v", p.Topic, p.Partition, p.ISR)
				}
			})
			return err
		})
	}
	awaitGrowth(t, onTarget, topics...)
	stop()
	actOnPush(t, ours, "--promote", "--timeout", "3m")
	showsOnly(t, brokers[0].Addr, "sparse", sparse)
	for _, topic := range topics {
		t.Log(topic, "has", sameCommitted(t, ours.Nodes[0].Addr, brokers[0].Addr, topic), "records")
	}
}
