package broker_test

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
)

func frame(body ...byte) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...)
}

func TestBadFramesCloseOnlyTheirConnection(t *testing.T) {
	var log logBuffer
	f := start(t, brokertest.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	f.create("t", [][]int32{{1}})
	for cause, sent := range map[string][]byte{
		"unknown API key 999":                  frame(3, 231, 0, 0, 0, 0, 0, 1, 255, 255),
		"Fetch version 1 is not served":        frame(0, 1, 0, 1, 0, 0, 0, 1, 255, 255),
		"outside the limit of 104857600 bytes": {0x7f, 0, 0, 0},
		"size -1 is outside":                   {255, 255, 255, 255},
		"truncated after 3 of 100 bytes":       {0, 0, 0, 100, 1, 2, 3},
		"truncated after 2 of the 4 bytes":     {0, 0},
		"0 bytes do not hold a request header": frame(),
		"Metadata version 1 does not parse":    frame(0, 3, 0, 1, 0, 0, 0, 1, 255, 255, 0, 0, 9, 9),
		"seems to speak HTTP":                  []byte("GET / HTTP/1.1\r\n\r\n"),
		"seems to speak TLS":                   {0x16, 3, 1, 2, 0},
		"unknown API key 12789":                frame(0x31, 0xf5, 0, 0, 0, 0, 0, 1, 255, 255, '{', '}'),
	} {
		conn, err := net.Dial("tcp", f.Addr(1))
		f.must(err)
		_, err = conn.Write(sent)
		f.must(errors.Join(err, conn.(*net.TCPConn).CloseWrite(), conn.SetDeadline(time.Now().Add(time.Minute))))
		if answer, _ := io.ReadAll(conn); len(answer) > 0 {
			t.Errorf("%s: answered with %x", cause, answer)
		}
		f.must(conn.Close())
		log.await(t, cause)
	}
	f.produce("t", "still here")
	f.wantValues("t", []string{"still here"})
}

func TestNewerApiVersionsIsToldWhatToUse(t *testing.T) {
	f := start(t, brokertest.Options{})
	conn := f.dial(1)
	f.must(conn.Send(&kmsg.ApiVersionsRequest{Version: 99}))
	old := kmsg.NewPtrApiVersionsRequest()
	body, _, err := conn.Receive(old, nil)
	resp := old.ResponseKind().(*kmsg.ApiVersionsResponse)
	f.must(errors.Join(err, resp.ReadFrom(body)))
	wantCode(t, "version 99", resp.ErrorCode, kerr.UnsupportedVersion)
	if len(resp.ApiKeys) == 0 {
		t.Error("no versions are listed")
	}
}

func TestAMisroutedClientIsToldToBootstrapAgain(t *testing.T) {
	f := start(t, brokertest.Options{})
	conn := f.dial(1)
	described, err := conn.Request(t.Context(), kmsg.NewPtrMetadataRequest())
	f.must(err)
	ours := described.(*kmsg.MetadataResponse).ClusterID
	for name, tc := range map[string]struct {
		cluster *string
		node    int32
		want    error
	}{
		"a bootstrap connection":   {nil, -1, nil},
		"this node":                {ours, 1, nil},
		"another node":             {ours, 2, kerr.RebootstrapRequired},
		"another cluster":          {new("other"), 1, kerr.RebootstrapRequired},
		"a cluster without a node": {ours, -1, kerr.InvalidRequest},
		"a node without a cluster": {nil, 1, kerr.InvalidRequest},
	} {
		resp, err := conn.Exchange(t.Context(), &kmsg.ApiVersionsRequest{Version: 5, ClusterID: tc.cluster, NodeID: tc.node})
		f.must(err)
		if got := kerr.ErrorForCode(resp.(*kmsg.ApiVersionsResponse).ErrorCode); !errors.Is(got, tc.want) {
			t.Errorf("%s: got %v, want %v", name, got, tc.want)
		}
	}
}

func TestInterceptorAnswersOrPassesOn(t *testing.T) {
	f := start(t, brokertest.Options{Configure: func(_ int32, cfg *broker.Config) {
		cfg.Intercept = func(_ context.Context, req kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error) {
			switch req.(type) {
			case *kmsg.DescribeClusterRequest:
				return &kmsg.DescribeClusterResponse{ClusterID: "made up"}, nil
			case *kmsg.DescribeLogDirsRequest:
				panic("in a handler")
			}
			return serve(), nil
		}
	}})
	if got := ask[*kmsg.DescribeClusterResponse](f, 1, kmsg.NewPtrDescribeClusterRequest()).ClusterID; got != "made up" {
		t.Errorf("cluster id = %q", got)
	}
	if _, err := f.Request(f.ctx, 1, kmsg.NewPtrDescribeLogDirsRequest()); !errors.Is(err, io.EOF) {
		t.Errorf("a panic gave %v, want a closed connection", err)
	}
	f.create("t", [][]int32{{1}})
}

func TestStartNamesWhatIsWrong(t *testing.T) {
	f := start(t, brokertest.Options{Dir: t.TempDir()})
	for want, settings := range map[string]map[string]string{
		"address already in use":  {"listeners": "PLAINTEXT://" + f.Addr(1), "log.dirs": t.TempDir()},
		"another broker is using": {"listeners": "PLAINTEXT://127.0.0.1:0", "log.dirs": f.DataDir(1)},
		"num.partitions":          {"num.partition": "3"},
	} {
		b, err := broker.Start(broker.Config{Settings: settings})
		if err == nil {
			f.must(b.Close())
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

// An error would be final for many callers, whereas a closed connection sends them to another broker.
func TestStoppingHangsUpOnWaitingRequests(t *testing.T) {
	const waiting = 200
	var arrived, returned sync.WaitGroup
	arrived.Add(waiting)
	f := start(t, brokertest.Options{Brokers: 3, Configure: func(_ int32, cfg *broker.Config) {
		cfg.Intercept = func(_ context.Context, req kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error) {
			if req.Key() == kmsg.CreateTopics.Int16() {
				arrived.Done()
			}
			return serve(), nil
		}
	}})
	f.must(errors.Join(f.Kill(2), f.Kill(3))) // With no quorum, every change waits.
	var answered atomic.Int32
	for range waiting {
		returned.Go(func() {
			if _, err := f.Request(f.ctx, 1, &kmsg.CreateTopicsRequest{
				TimeoutMillis: 120_000, Topics: []kmsg.CreateTopicsRequestTopic{{Topic: "t", NumPartitions: 1, ReplicationFactor: 1}},
			}); err == nil {
				answered.Add(1)
			}
		})
	}
	arrived.Wait()
	f.must(f.Kill(1))
	returned.Wait()
	if answered.Load() > 0 {
		t.Errorf("%d requests were answered", answered.Load())
	}
}
