package demo

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/internal/sleep"
)

// A source is a kfake cluster and a producer. It can be killed and started again, with its address and its data.
type source struct {
	dir     string
	address string // Chosen at the first start, and kept.

	cluster   *kfake.Cluster     // Nil while it is down.
	stop      context.CancelFunc // Ends the producer.
	producing sync.WaitGroup
}

func newClient(address string, opts ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(append(opts, kgo.SeedBrokers(address), kgo.RecordPartitioner(kgo.ManualPartitioner()))...)
}

// order is the record that belongs at an offset.
func order(partition int32, offset int64) *kgo.Record {
	return &kgo.Record{Topic: topic, Partition: partition, Value: fmt.Appendf(nil, `{"store":%d,"order":%d}`, partition, offset)}
}

// start returns once the source holds n more records. Its producer then adds 600 a second.
func (s *source) start(ctx context.Context, n int) (err error) {
	if s.address == "" {
		s.address = "127.0.0.1:0"
	}
	s.cluster, err = kfake.NewCluster(kfake.NumBrokers(1), kfake.ClusterID("demo-source"),
		kfake.DataDir(s.dir), kfake.SeedTopics(partitions, topic),
		kfake.ListenFn(func(network, _ string) (net.Listener, error) { return net.Listen(network, s.address) }))
	if err != nil {
		return fmt.Errorf("start the source: %w", err)
	}
	s.address = s.cluster.ListenAddrs()[0]
	client, err := newClient(s.address, kgo.AllowIdempotentProduceCancellation())
	if err != nil {
		return err
	}
	var next [partitions]int64
	for _, p := range s.cluster.PartitionInfos(topic) {
		next[p.Partition] = p.HighWatermark
	}
	produce := func(ctx context.Context, n int) error {
		records := make([]*kgo.Record, n)
		for i := range records {
			records[i] = order(int32(i%partitions), next[i%partitions])
			next[i%partitions]++
		}
		return client.ProduceSync(ctx, records...).FirstErr()
	}
	if err := produce(ctx, n); err != nil {
		client.Close()
		return err
	}
	ctx, s.stop = context.WithCancel(context.Background())
	s.producing.Go(func() {
		defer client.Close()
		for produce(ctx, 30) == nil && sleep.For(ctx, 50*time.Millisecond) {
		}
	})
	return nil
}

// kill stops the cluster while its producer is still writing, and then the producer.
func (s *source) kill() {
	if s.cluster != nil {
		s.cluster.Close()
	}
	s.cluster = nil
	if s.stop != nil {
		s.stop()
	}
	s.producing.Wait()
}
