package golden

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror"
	"github.com/kmirror/kmirror/mirror/admin"
)

// A node is a cluster of one on disk.
type node struct {
	*brokertest.Cluster
	t        *testing.T
	kafka    *kgo.Client
	adm      *kadm.Client
	mirrors  *admin.Client
	saslAddr string
	// source is the one address that it may dial. The port that a stored mirror names is someone else's by now.
	source atomic.Value
}

func startNode(t *testing.T, dir, name string) *node {
	const never = "2147483647" // So that what was stored does not expire, however old the release is.
	sasl, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	n := &node{t: t, saslAddr: sasl.Addr().String()}
	n.Cluster = brokertest.Start(t, brokertest.Options{
		Dir: filepath.Join(dir, name), Extensions: func() []broker.Extension { return []broker.Extension{mirror.New()} },
		Settings: map[string]string{
			"log.retention.ms":          "-1",
			"offsets.retention.minutes": "52560000",
			"transaction.abort.timed.out.transaction.cleanup.interval.ms": never,
			"transaction.remove.expired.transaction.cleanup.interval.ms":  never,
			"offsets.topic.num.partitions":                                "1",
			"transaction.state.log.num.partitions":                        "1",
			"mirror.topic.num.partitions":                                 "1",
			"replica.fetch.wait.max.ms":                                   "50",
			"mirror.metadata.refresh.interval.ms":                         "200",
			"log.cleaner.backoff.ms":                                      "50",
			"authorizer.class.name":                                       "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
			"super.users":                                                 "User:ANONYMOUS",
			"sasl.enabled.mechanisms":                                     "SCRAM-SHA-256",
			"password.encoder.secret":                                     "golden",
		},
		Configure: func(_ int32, cfg *broker.Config) {
			self := cfg.Listeners["PLAINTEXT"].Addr().String()
			cfg.Settings["listeners"] += ",SASL_PLAINTEXT://" + n.saslAddr
			cfg.Listeners["SASL_PLAINTEXT"] = sasl
			dial := cfg.Dialer
			cfg.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
				if address != self && address != n.source.Load() {
					return nil, errors.New("the test allows no such connection")
				}
				return dial(ctx, network, address)
			}
		},
	})
	n.kafka = n.Client(t, kgo.ProducerLinger(0))
	n.adm = kadm.NewClient(n.kafka)
	n.mirrors, err = admin.New(admin.Config{Bootstrap: n.Addr(1)})
	must(t, err)
	return n
}

// write puts each value in a batch of its own, with its first letter as the key.
func write(t *testing.T, client *kgo.Client, topic string, values ...string) {
	t.Helper()
	for _, v := range values {
		must(t, client.ProduceSync(t.Context(), &kgo.Record{Topic: topic, Key: []byte(v[:1]), Value: []byte(v)}).FirstErr())
	}
}

// awaitRecords waits until a consumer of committed records gets those wanted, each as "offset value".
func (n *node) awaitRecords(topic string, want ...string) {
	n.t.Helper()
	brokertest.Eventually(n.t, func() error {
		client := n.Client(n.t, kgo.ConsumeTopics(topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
		defer client.Close()
		ctx, cancel := context.WithTimeout(n.t.Context(), 10*time.Second)
		defer cancel()
		var got []string
		for ctx.Err() == nil && !slices.Contains(got, want[len(want)-1]) {
			client.PollFetches(ctx).EachRecord(func(r *kgo.Record) { got = append(got, fmt.Sprintf("%d %s", r.Offset, r.Value)) })
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("%s holds %q, want %q", topic, got, want)
		}
		return nil
	})
}

func (n *node) awaitState(topic string, want admin.State) (p admin.Partition) {
	n.t.Helper()
	brokertest.Eventually(n.t, func() error {
		d, err := n.mirrors.Describe(n.t.Context(), "dr", topic)
		if err != nil {
			return err
		}
		if p = d.Partitions[0]; p.State != want {
			return fmt.Errorf("waiting for %s: %+v", want, p)
		}
		return nil
	})
	return p
}

func (n *node) awaitOffset(group, topic string, want int64) {
	n.t.Helper()
	brokertest.Eventually(n.t, func() error {
		offsets, err := n.adm.FetchOffsets(n.t.Context(), group)
		if got := offsets[topic][0].At; err == nil && got != want {
			return fmt.Errorf("group %s is at %d in %s, want %d", group, got, topic, want)
		}
		return err
	})
}

func (n *node) commit(group, topic string, offset int64) {
	n.t.Helper()
	must(n.t, n.adm.CommitAllOffsets(n.t.Context(), group, kadm.Offsets{topic: {0: {Topic: topic, At: offset, LeaderEpoch: -1}}}))
}
