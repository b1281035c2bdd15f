package node

import (
	"context"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// editing lets a node's requests edit one resource's settings in turn. Otherwise all but one of them would
// conflict at the controller, round after round.
type editing struct {
	mu sync.Mutex
	// last holds, for each resource that is being edited, the channel that the last in line closes when it is done.
	last map[metadata.Resource]chan struct{}
}

// EditInTurn calls edit once every earlier call for the same resource on this node has returned.
func (c *ControllerClient) EditInTurn(ctx context.Context, id metadata.Resource, edit func() error) error {
	e := &c.proposer.editing
	done := make(chan struct{})
	e.mu.Lock()
	if e.last == nil {
		e.last = map[metadata.Resource]chan struct{}{}
	}
	ahead := e.last[id]
	e.last[id] = done
	e.mu.Unlock()
	defer func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.last[id] == done {
			delete(e.last, id)
		}
		close(done)
	}()
	if ahead != nil {
		select {
		case <-ahead:
		case <-ctx.Done(): // The next in line then goes early, which costs it a conflict at worst.
			return protocol.Errorf(kerr.RequestTimedOut, "earlier changes to the settings of %q did not finish in time", id.Name)
		}
	}
	return edit()
}
