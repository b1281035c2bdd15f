package brokertest

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// pollInterval is how often a wait looks at its condition.
const pollInterval = 10 * time.Millisecond

// Start starts a cluster and waits until every broker is ready. The cluster logs through t, and is closed when t ends.
func Start(t testing.TB, opts Options) *Cluster {
	t.Helper()
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.NewTextHandler(t.Output(), nil))
	}
	c, err := start(opts)
	if err != nil {
		t.Fatalf("start a cluster: %v", err)
	}
	t.Cleanup(func() {
		if err := c.Close(); err != nil {
			t.Errorf("close the cluster: %v", err)
		}
	})
	return c
}

// Client is NewClient for the cluster.
func (c *Cluster) Client(t testing.TB, opts ...kgo.Opt) *kgo.Client {
	t.Helper()
	return NewClient(t, c.Addrs(), opts...)
}

// NewClient returns a client that is quick to notice changes, and is closed when t ends.
func NewClient(t testing.TB, addrs []string, opts ...kgo.Opt) *kgo.Client {
	t.Helper()
	client, err := kgo.NewClient(append([]kgo.Opt{
		kgo.SeedBrokers(addrs...), kgo.MetadataMinAge(20 * time.Millisecond), kgo.FetchMaxWait(200 * time.Millisecond),
		kgo.RetryBackoffFn(func(tries int) time.Duration {
			return min(time.Duration(tries)*20*time.Millisecond, 500*time.Millisecond)
		}),
	}, opts...)...)
	if err != nil {
		t.Fatalf("make a client: %v", err)
	}
	t.Cleanup(client.Close)
	return client
}

// Request sends one request to one broker on a connection of its own, with no retry.
func (c *Cluster) Request(ctx context.Context, id int32, req kmsg.Request) (kmsg.Response, error) {
	conn, err := protocol.Dial(ctx, c.Addr(id), protocol.ConnOptions{})
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	return conn.Request(ctx, req)
}

// awaitKnown waits until the brokers that have just started all list each other, so that any can be a client's first.
func (c *Cluster) awaitKnown(ctx context.Context, ids []int32) error {
	for i := 0; i < len(ids) && len(ids) > 1; {
		resp, err := c.Request(ctx, ids[i], kmsg.NewPtrDescribeClusterRequest())
		if err != nil {
			return fmt.Errorf("ask broker %d for its cluster: %w", ids[i], err)
		}
		missing := slices.Clone(ids)
		for _, b := range resp.(*kmsg.DescribeClusterResponse).Brokers {
			missing = slices.DeleteFunc(missing, func(id int32) bool { return id == b.NodeID })
		}
		if len(missing) == 0 {
			i++
		} else {
			time.Sleep(pollInterval)
		}
	}
	return nil
}

// AwaitListed waits until each broker that answers lists a new topic. As in Kafka, only the one that was asked to
// create it is sure to, and a client may ask any.
func AwaitListed(t testing.TB, addrs []string, topic string) {
	t.Helper()
	for _, addr := range addrs {
		Eventually(t, func() error {
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
			defer cancel()
			conn, err := protocol.Dial(ctx, addr, protocol.ConnOptions{})
			if err != nil {
				return nil
			}
			defer func() { _ = conn.Close() }()
			resp, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}).RequestWith(ctx, conn)
			if err == nil && resp.Topics[0].ErrorCode == kerr.UnknownTopicOrPartition.Code {
				return fmt.Errorf("%s does not list %s", addr, topic)
			}
			return nil
		})
	}
}

// Eventually calls check until it returns nil, and fails the test with its last error after a minute.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(pollInterval) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("still after a minute: %v", err)
		}
	}
}
