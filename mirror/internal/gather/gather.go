// Package gather turns many concurrent calls into few requests, and adds no delay: calls that arrive while
// their key has a request in flight go together in its next one. One key never waits for another.
package gather

import (
	"context"
	"fmt"
	"runtime"
	"sync"
)

// maxCalls bounds one request.
const maxCalls = 2048

// A Group gathers calls by key.
type Group[K comparable, In, Out any] struct {
	ctx     context.Context
	cancel  context.CancelFunc
	send    func(context.Context, K, []In) ([]Out, error)
	senders sync.WaitGroup

	mu      sync.Mutex
	pending map[K][]*call[In, Out] // A key is present while it has a sender.
}

type call[In, Out any] struct {
	ctx  context.Context
	in   In
	out  Out
	err  error
	done chan struct{}
}

// New returns a Group. Unless it fails, send returns one Out for each In, in order.
func New[K comparable, In, Out any](send func(context.Context, K, []In) ([]Out, error)) *Group[K, In, Out] {
	ctx, cancel := context.WithCancel(context.Background())
	return &Group[K, In, Out]{ctx: ctx, cancel: cancel, send: send, pending: map[K][]*call[In, Out]{}}
}

// Do returns the answer from a request that began after it was called. If ctx ends first, in may still be sent.
func (g *Group[K, In, Out]) Do(ctx context.Context, key K, in In) (none Out, err error) {
	c := &call[In, Out]{ctx: ctx, in: in, done: make(chan struct{})}
	g.mu.Lock()
	if err := g.ctx.Err(); err != nil {
		g.mu.Unlock()
		return none, err
	}
	queue, sending := g.pending[key]
	g.pending[key] = append(queue, c)
	if !sending {
		g.senders.Go(func() { g.drain(key) })
	}
	g.mu.Unlock()
	select {
	case <-c.done:
		return c.out, c.err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

func (g *Group[K, In, Out]) drain(key K) {
	runtime.Gosched() // Callers that are about to arrive share the first request.
	for calls := g.take(key); len(calls) > 0; calls = g.take(key) {
		ins := make([]In, len(calls))
		for i, c := range calls {
			ins[i] = c.in
		}
		outs, err := g.send(g.ctx, key, ins)
		if err == nil && len(outs) != len(ins) {
			err = fmt.Errorf("got %d answers to %d questions", len(outs), len(ins))
		}
		for i, c := range calls {
			c.err = err
			if err == nil {
				c.out = outs[i]
			}
			close(c.done)
		}
	}
}

// take returns the next calls that are still waited for. If there are none, the key's sender must end.
func (g *Group[K, In, Out]) take(key K) (calls []*call[In, Out]) {
	g.mu.Lock()
	defer g.mu.Unlock()
	queue := g.pending[key]
	for ; len(queue) > 0 && len(calls) < maxCalls; queue = queue[1:] {
		if queue[0].ctx.Err() == nil {
			calls = append(calls, queue[0])
		}
	}
	g.pending[key] = queue
	if len(calls) == 0 {
		delete(g.pending, key)
	}
	return calls
}

// Close ends the requests in flight and waits for them. Later calls fail.
func (g *Group[K, In, Out]) Close() {
	g.mu.Lock()
	g.cancel()
	g.mu.Unlock()
	g.senders.Wait()
}
