package node

// This file reminds a node of its cluster when its controller listener is closed. The node may have been started on an empty
// disk with its settings from before the cluster grew. Those name no other node, so without a call it would form a second cluster.

import (
	"context"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/protocol"
)

// A reminder says that the caller's cluster has a node with the id To at the address that is called.
type reminder struct {
	quorum.Lineage
	To int32
}

// reminders spaces the reminders to each node.
type reminders struct {
	mu   sync.Mutex
	sent map[int32]time.Time
}

func (r *reminders) due(id int32, pause time.Duration) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.sent[id]) < pause {
		return false
	}
	if r.sent == nil {
		r.sent = map[int32]time.Time{}
	}
	r.sent[id] = time.Now()
	return true
}

// remind calls the inter-broker listener of the node whose controller listener could not be reached.
func (n *Node) remind(ctx context.Context, controllerAddress string) {
	select {
	case <-n.opened:
	default:
		return
	}
	timeout := n.config.Controller.ElectionTimeout
	b := n.quorum.RegisteredAt(controllerAddress)
	if b == nil || b.ID == n.ID() || ctx.Err() != nil || !n.reminders.due(b.ID, timeout/4) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, timeout/2)
	defer cancel()
	conn, err := n.dial(ctx, peer{address: b.PeerAddress})
	if err != nil {
		return // As a rule, the node is just down.
	}
	_, _ = conn.Exchange(ctx, standingCall.request(standingRequest{Reminder: &reminder{Lineage: n.quorum.Lineage(), To: b.ID}}))
	_ = conn.Close()
}

// StandingAPI answers a node that asks how this one stands. The inter-broker listener serves it too, for reminders.
func (n *Node) StandingAPI() protocol.API {
	return standingCall.API(n, func(_ context.Context, req standingRequest) (quorum.Standing, error) {
		if r := req.Reminder; r != nil && r.To == n.ID() {
			n.takeReminder(r.Lineage)
		}
		return n.quorum.Standing(), nil
	})
}

func (n *Node) takeReminder(caller quorum.Lineage) {
	if n.admitCaller(caller) != nil || caller.ClusterID == "" {
		return
	}
	n.quorum.Called(caller, nil)
	if n.opts.ControllerAddress == "" && n.quorum.Recovering() && n.reminded.CompareAndSwap(false, true) {
		n.opts.Logger.Error("a running cluster has this node as a member, so it forms none of its own; give it the controller listener "+
			"that it had there, and controller.quorum.bootstrap.servers; if it is meant to be new, give it another address and empty log.dirs",
			"cluster", caller.ClusterID)
	}
}
