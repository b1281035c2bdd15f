package quorum

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
)

func TestOnlyVotersConfirmALeader(t *testing.T) {
	t.Parallel()
	var running sync.Map
	dial := func(_ context.Context, id int32, _, _ string) (net.Conn, error) {
		q, ok := running.Load(id)
		if !ok {
			return nil, errors.New("down")
		}
		ours, theirs := net.Pipe()
		go q.(*Quorum).Accept(theirs)
		return ours, nil
	}
	var nodes []*Quorum
	for id := range int32(3) {
		q, err := Open(Options{
			NodeID: id, Voters: map[int32]string{0: "", 1: ""}, Store: NewMemoryStore(),
			ElectionTimeout: time.Second, Dial: dial, Logger: slog.New(slog.DiscardHandler),
		})
		must(t, err)
		running.Store(id, q)
		nodes = append(nodes, q)
	}
	var leader int
	(&trio{t: t}).await("a leader that feeds the non-voter", func() bool {
		leader = 1 - leader
		q := nodes[leader]
		if q.Barrier() != nil {
			return false
		}
		_, err := q.Commit(q.Image(), []metadata.Record{{Broker: &metadata.Broker{ID: 2}}})
		return err == nil && q.Admit(q.Image().Brokers) == nil && nodes[2].Image().Index > 0
	})
	q := nodes[leader]
	_, err := q.Commit(q.Image(), nil)
	must(t, err)
	must(t, nodes[1-leader].Close())
	running.Delete(int32(1 - leader))
	if _, err := q.Commit(q.Image(), nil); err == nil {
		t.Error("the non-voter's reply confirmed the leader")
	}
	must(t, errors.Join(q.Close(), nodes[2].Close()))
}
