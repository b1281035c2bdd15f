package process

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/kmirror/kmirror/protocol"
)

// links proxies the connections between nodes. It tells who is calling by the client id of the first request.
type links struct {
	ctx    context.Context
	cancel context.CancelFunc
	wg     sync.WaitGroup

	mu     sync.Mutex        // Guards the fields below.
	cuts   map[[2]int32]bool // By the node ids of the caller and the callee.
	healed chan struct{}     // Closed, and replaced, by heal.
}

func newLinks() *links {
	l := &links{cuts: map[[2]int32]bool{}, healed: make(chan struct{})}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	return l
}

// proxy returns an address that leads to one of a node's.
func (l *links) proxy(to int32, target string) (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	context.AfterFunc(l.ctx, func() { _ = listener.Close() })
	l.wg.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			l.wg.Go(func() { l.carry(conn, to, target) })
		}
	})
	return listener.Addr().String(), nil
}

func (l *links) carry(caller net.Conn, to int32, target string) {
	ctx, hangUp := context.WithCancel(l.ctx)
	defer hangUp()
	context.AfterFunc(ctx, func() { _ = caller.Close() })
	var first bytes.Buffer
	size, err := protocol.ReadFrameSize(io.TeeReader(caller, &first), 1<<16)
	if err != nil {
		return
	}
	frame, _ := protocol.ReadFrameBody(io.TeeReader(caller, &first), size, nil)
	header, _, _ := protocol.ParseHeader(frame)
	var from int32
	_, _ = fmt.Sscanf(header.ClientID, protocol.PeerClientID+"%d", &from) // Anyone else is node 0, which is never cut.
	callee, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { _ = callee.Close() })
	l.wg.Go(func() {
		defer hangUp()
		_, _ = io.Copy(gate{l, ctx, [2]int32{from, to}, caller}, callee)
	})
	_, _ = io.Copy(gate{l, ctx, [2]int32{from, to}, callee}, io.MultiReader(&first, caller))
}

// A gate holds bytes back while its link is cut, and delivers them late, as TCP does.
type gate struct {
	links *links
	ctx   context.Context
	link  [2]int32
	to    io.Writer
}

func (g gate) Write(p []byte) (int, error) {
	g.links.mu.Lock()
	cut, healed := g.links.cuts[g.link], g.links.healed
	g.links.mu.Unlock()
	if cut {
		select {
		case <-healed:
		case <-g.ctx.Done():
		}
	}
	return g.to.Write(p)
}

func (l *links) cut(from, to int32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cuts[[2]int32{from, to}] = true
}

func (l *links) heal() {
	l.mu.Lock()
	defer l.mu.Unlock()
	clear(l.cuts)
	close(l.healed)
	l.healed = make(chan struct{})
}

func (l *links) close() {
	l.cancel()
	l.wg.Wait()
}
