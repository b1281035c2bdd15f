package node

import (
	"context"
	"fmt"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/server"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

// maxIdleConns is how many connections to one address are kept for reuse.
const maxIdleConns = 16

// A peer is a listener of another node: a controller listener, or else the inter-broker one.
type peer struct {
	address    string
	controller bool
}

// peers keeps connections to other nodes.
type peers struct {
	toBrokers, toVoters *security.Client
	// unsecured says why there are no such clients, on a node whose settings name no other.
	unsecured error

	mu     sync.Mutex
	idle   map[string][]*protocol.Conn
	closed bool
}

func (p *peers) take(address string) *protocol.Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	conns := p.idle[address]
	if len(conns) == 0 {
		return nil
	}
	p.idle[address] = conns[:len(conns)-1]
	return conns[len(conns)-1]
}

func (p *peers) keep(address string, conn *protocol.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || len(p.idle[address]) >= maxIdleConns {
		_ = conn.Close()
		return
	}
	if p.idle == nil {
		p.idle = map[string][]*protocol.Conn{}
	}
	p.idle[address] = append(p.idle[address], conn)
}

// forget closes the idle connections to an address, once one of them has turned out to be dead.
func (p *peers) forget(address string) {
	for conn := p.take(address); conn != nil; conn = p.take(address) {
		_ = conn.Close()
	}
}

func (p *peers) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, conns := range p.idle {
		for _, conn := range conns {
			_ = conn.Close()
		}
	}
	p.idle = nil
	p.closed = true
}

// exchange sends one request to an address. If a kept connection turns out to be dead, it sends it again on a
// new one, so the request must be one that can be repeated.
func (n *Node) exchange(ctx context.Context, to peer, req kmsg.Request) (kmsg.Response, error) {
	address := to.address
	for conn := n.peers.take(address); ; conn = nil {
		kept := conn != nil
		var err error
		if !kept {
			if conn, err = n.dial(ctx, to); err != nil {
				return nil, err
			}
		}
		send := conn.Request
		if api, ok := n.APIs[req.Key()]; ok && api.Unlisted || req.Key() == changeCall.Key || req.Key() == votersCall.Key {
			send = conn.Exchange
		}
		resp, err := send(ctx, req)
		if err == nil {
			n.peers.keep(address, conn)
			return resp, nil
		}
		_ = conn.Close()
		n.peers.forget(address)
		if !kept || ctx.Err() != nil {
			return nil, err
		}
	}
}

func (n *Node) peerAddress(broker int32) (string, error) {
	b := n.Image().Brokers[broker]
	if !b.Serving() {
		return "", protocol.Errorf(kerr.BrokerNotAvailable, "broker %d is not running", broker)
	}
	return b.PeerAddress, nil
}

func (n *Node) dialLeader(ctx context.Context, broker int32) (*protocol.Conn, error) {
	// The replicas learn of a leader before the image that names it is published.
	b := n.quorum.Image().Brokers[broker]
	if b == nil {
		return nil, fmt.Errorf("broker %d is not registered", broker)
	}
	opts, err := n.connOptions(false)
	if err != nil {
		return nil, err
	}
	opts.ReceiveBufferBytes = n.config.Replica.ReceiveBufferBytes
	return protocol.Dial(ctx, b.PeerAddress, opts)
}

// Send sends a request to a broker, at the newest version that both know, with this broker's authority.
// For this broker it calls the handler directly. The request must be one that can be repeated. Without a
// deadline in ctx it has request.timeout.ms, and it ends early if the broker is fenced.
func (n *Node) Send(ctx context.Context, broker int32, req kmsg.Request) (kmsg.Response, error) {
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = n.RequestContext(ctx)
		defer cancel()
	}
	if broker == n.ID() {
		return n.serveSelf(ctx, req)
	}
	address, err := n.peerAddress(broker)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	watched := make(chan struct{})
	defer func() {
		cancel()
		<-watched
	}()
	go func() {
		defer close(watched)
		defer cancel()
		for image, newer := n.Watch(); image.Brokers[broker].Serving(); image, newer = n.Watch() {
			select {
			case <-newer:
			case <-ctx.Done():
				return
			}
		}
	}()
	resp, err := n.exchange(ctx, peer{address: address}, req)
	if err != nil {
		return nil, protocol.Errorf(kerr.BrokerNotAvailable, "broker %d: %w", broker, err)
	}
	return resp, nil
}

// serveSelf goes through bytes both ways, so that a local call shares no memory and behaves like any other.
func (n *Node) serveSelf(ctx context.Context, req kmsg.Request) (kmsg.Response, error) {
	api, ok := n.APIs[req.Key()]
	if !ok {
		return nil, protocol.Errorf(kerr.UnsupportedVersion, "this broker does not serve API key %d", req.Key())
	}
	self := &protocol.Caller{Self: true, Listener: n.opts.InterBroker}
	if call, ok := req.(interface{ isShared() bool }); ok && call.isShared() {
		return api.Serve(ctx, self, req), nil
	}
	req.SetVersion(min(req.MaxVersion(), api.MaxVersion))
	copied := api.New()
	copied.SetVersion(req.GetVersion())
	if err := copied.ReadFrom(req.AppendTo(nil)); err != nil {
		return nil, err
	}
	answer := api.Serve(ctx, self, copied)
	if answer == nil {
		return nil, protocol.Errorf(kerr.BrokerNotAvailable, "broker %d gave no answer to %s", n.ID(), api.Name)
	}
	if deferred, ok := answer.(server.Deferred); ok {
		deferred.Await()
	}
	if held, ok := answer.(interface{ Release() }); ok {
		defer held.Release()
	}
	answer.SetVersion(req.GetVersion())
	resp := req.ResponseKind()
	return resp, resp.ReadFrom(answer.AppendTo(nil))
}
