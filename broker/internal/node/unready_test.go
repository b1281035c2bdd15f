package node

import (
	"context"
	"errors"
	"log/slog"
	"syscall"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/internal/server"
	"github.com/kmirror/kmirror/protocol"
)

func TestANodeThatCannotStartAnswersAtOnce(t *testing.T) {
	voters := map[int32]string{1: ""}
	q, err := quorum.Open(quorum.Options{NodeID: 1, Voters: voters, Store: quorum.NewMemoryStore(), Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	defer q.Close()
	n := &Node{quorum: q, opts: Options{Endpoints: map[string]string{"CLIENT": "localhost:9092"}}}
	who := &protocol.Caller{Listener: "CLIENT"}
	named := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: new("t")}}}

	resp, ok := n.cannotStart(who, named, syscall.ENOSPC).(*kmsg.MetadataResponse)
	if !ok || resp.Topics[0].ErrorCode != kerr.KafkaStorageError.Code || resp.Brokers[0].Port != 9092 {
		t.Errorf("a lone broker's metadata: %+v", resp)
	}
	wantHangup := func(what string, req kmsg.Request) {
		t.Helper()
		if hangup, _ := n.cannotStart(who, req, syscall.ENOSPC).(server.Hangup); !errors.Is(hangup.Cause, syscall.ENOSPC) {
			t.Errorf("%s: the connection is not closed with the cause", what)
		}
	}
	wantHangup("all topics", &kmsg.MetadataRequest{})
	wantHangup("a fetch", &kmsg.FetchRequest{})
	n.quorum, err = quorum.Open(quorum.Options{
		NodeID: 1, Bootstrap: []string{"other"}, Store: quorum.NewMemoryStore(), Logger: slog.New(slog.DiscardHandler),
		Ask: func(context.Context, string) (quorum.Standing, error) { return quorum.Standing{}, syscall.ECONNREFUSED },
	})
	if err != nil {
		t.Fatal(err)
	}
	defer n.quorum.Close()
	wantHangup("metadata in a cluster", named)
}
