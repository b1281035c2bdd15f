package server

import (
	"net"
	"sync"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// maxPipelined bounds the responses that one connection has waiting. Clients send five requests ahead by default.
const maxPipelined = 64

// A Deferred response to a produce request is complete once Await has returned. Meanwhile the connection's next
// produce requests are served, so that they all share the wait for the disk or the followers. It must not refer to
// the bytes of its request.
type Deferred struct {
	kmsg.Response
	Await func()
}

// A pipeline sends a connection's deferred responses in order. Only the connection's goroutine calls its methods.
type pipeline struct {
	queue   chan func() error // Nil until the first deferred response, which starts the sending goroutine.
	pending sync.WaitGroup    // Counts the responses not yet sent.
	err     error             // The first failure to send. It may be read when nothing is pending.
}

// push queues send. If that fails, conn is closed.
func (p *pipeline) push(wg *sync.WaitGroup, conn net.Conn, send func() error) {
	if p.queue == nil {
		p.queue = make(chan func() error, maxPipelined)
		wg.Go(func() { p.run(conn) })
	}
	p.pending.Add(1)
	p.queue <- send
}

func (p *pipeline) run(conn net.Conn) {
	for send := range p.queue {
		if err := send(); err != nil && p.err == nil {
			p.err = err
			_ = conn.Close()
		}
		p.pending.Done()
	}
}

// drain returns once every queued response has been sent.
func (p *pipeline) drain() error {
	p.pending.Wait()
	return p.err
}

// close drains the pipeline and ends its goroutine.
func (p *pipeline) close() error {
	err := p.drain()
	if p.queue != nil {
		close(p.queue)
	}
	return err
}
