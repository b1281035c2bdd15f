package broker_test

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
)

func TestAnIdleConnectionIsClosed(t *testing.T) {
	const idle = time.Second
	f := start(t, brokertest.Options{Settings: map[string]string{"connections.max.idle.ms": "1000"}})
	began := time.Now()
	conn, err := net.Dial("tcp", f.Addr(1))
	f.must(err)
	defer conn.Close()
	f.must(conn.SetDeadline(began.Add(20 * idle))) // Before the handshake's limit could close it.
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) || time.Since(began) < idle {
		t.Errorf("after %v the read gave %v", time.Since(began), err)
	}
}

func TestLargeRequestsWaitForMemoryAndSmallOnesPassThem(t *testing.T) {
	entered := make(chan struct{}, 2)
	proceed := make(chan struct{})
	f := start(t, brokertest.Options{
		Settings: map[string]string{"socket.request.max.bytes": "150000", "queued.max.request.bytes": "150000"},
		Configure: func(_ int32, cfg *broker.Config) {
			cfg.Intercept = func(ctx context.Context, req kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error) {
				if req.Key() == kmsg.Produce.Int16() {
					entered <- struct{}{}
					select {
					case <-proceed:
					case <-ctx.Done():
					}
				}
				return serve(), nil
			}
		},
	})
	answered := make(chan error, 2)
	for range 2 {
		conn := f.dial(1)
		go func() {
			_, err := conn.Request(f.ctx, &kmsg.ProduceRequest{Acks: 1, Topics: []kmsg.ProduceRequestTopic{
				{Partitions: []kmsg.ProduceRequestTopicPartition{{Records: make([]byte, 100_000)}}},
			}})
			answered <- err
		}()
	}
	select {
	case <-entered:
	case err := <-answered:
		t.Fatalf("a request ended before it was served: %v", err)
	}
	for range 50 { // These also give the second request time to get in, if it can.
		ask[*kmsg.DescribeClusterResponse](f, 1, kmsg.NewPtrDescribeClusterRequest())
	}
	if len(entered) > 0 {
		t.Error("200,000 bytes of requests are held at once")
	}
	close(proceed)
	f.must(errors.Join(<-answered, <-answered))
}
