package quorum

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"

	"github.com/kmirror/kmirror/broker/metadata"
)

func TestOnlyVotersConfirmALeader(t *testing.T) {
	t.Parallel()
	var running sync.Map
	get := func(id int32) *Quorum {
		found, _ := running.Load(id)
		q, _ := found.(*Quorum)
		return q
	}
	dial := func(_ context.Context, to Target) (net.Conn, error) { return pipeTo(get(to.Node)) }
	ask := func(_ context.Context, address string) (Standing, error) {
		return standingOf(get(nodeID(raft.ServerID(address))))
	}
	var nodes []*Quorum
	for id := range int32(3) {
		q, err := Open(Options{
			NodeID: id, Voters: map[int32]string{0: "0", 1: "1"}, Store: NewMemoryStore(),
			ElectionTimeout: 500 * time.Millisecond, Dial: dial, Ask: ask, Logger: slog.New(slog.DiscardHandler),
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
		return err == nil && q.Admit(q.Image()) == nil && nodes[2].Image().Index > 0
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
