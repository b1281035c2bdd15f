package server

import (
	"context"
	"log/slog"
	"net"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

func TestANewConnectionReplacesTheIdlestWhenDescriptorsRunOut(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	s := New(Options{
		MaxRequestBytes: 1 << 20, MaxConnections: 100, MaxPerHost: func(string) int { return 100 }, MaxDescriptors: 3,
		HandshakeTimeout: time.Minute, Logger: slog.New(slog.DiscardHandler),
	})
	defer s.Wait()
	defer s.Close()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	guard, err := security.NewListener(security.Endpoint{Name: "PLAINTEXT", Protocol: "PLAINTEXT"}, nil)
	must(err)
	table := protocol.Table{}
	must(table.Add(protocol.Serve(0, 4, func(_ context.Context, _ *protocol.Caller, req *kmsg.ApiVersionsRequest) kmsg.Response {
		return req.ResponseKind()
	})))
	s.Serve("PLAINTEXT", listener, guard, table)

	var conns []*protocol.Conn
	for range 4 {
		conn, err := protocol.Dial(t.Context(), listener.Addr().String(), protocol.ConnOptions{})
		must(err) // It has had an answer to ApiVersions.
		defer conn.Close()
		conns = append(conns, conn)
	}
	open := 0
	for i, conn := range conns {
		if _, err := conn.Exchange(t.Context(), &kmsg.ApiVersionsRequest{}); err == nil {
			open++
		} else if i == len(conns)-1 {
			t.Errorf("the newest connection has been closed: %v", err)
		}
	}
	if open != 3 {
		t.Errorf("%d connections are open, want 3", open)
	}
}
