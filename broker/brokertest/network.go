package brokertest

import (
	"context"
	"fmt"
	"net"
	"sync"

	"github.com/kmirror/kmirror/protocol"
)

// A port stays bound for the cluster's life, so that nothing else takes it while its broker is down.
// Meanwhile it closes the connections that it gets.
type port struct {
	net.Listener
	mu      sync.Mutex
	current *listener
	taken   []net.Conn
}

// A listener is a port for one run of a broker.
type listener struct {
	port   *port
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func (p *port) listen() net.Listener {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.current, p.taken = &listener{port: p, conns: make(chan net.Conn), closed: make(chan struct{})}, nil
	return p.current
}

// refuse closes the connections that the broker has, and gives it no more.
func (p *port) refuse() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, conn := range p.taken {
		_ = conn.Close()
	}
	p.current, p.taken = nil, nil
}

func (p *port) run() {
	for {
		conn, err := p.Accept()
		if err != nil {
			return
		}
		p.mu.Lock()
		l := p.current
		p.taken = append(p.taken, conn)
		p.mu.Unlock()
		if l != nil {
			select {
			case l.conns <- conn:
				continue
			case <-l.closed:
			}
		}
		_ = conn.Close()
	}
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *listener) Addr() net.Addr { return l.port.Addr() }

// network is the cluster's ports, and the connections between its brokers.
type network struct {
	wg sync.WaitGroup

	mu       sync.Mutex
	ports    []*port
	owners   map[string]int32 // By address.
	isolated map[int32]bool
	links    map[*link]bool
}

// A link is a connection from one broker to another.
type link struct {
	net.Conn
	network  *network
	from, to int32
}

func (l *link) Close() error {
	l.network.mu.Lock()
	delete(l.network.links, l)
	l.network.mu.Unlock()
	return l.Conn.Close()
}

func (n *network) open(owner int32) (*port, error) {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &port{Listener: socket}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.owners == nil {
		n.owners, n.isolated, n.links = map[string]int32{}, map[int32]bool{}, map[*link]bool{}
	}
	n.ports, n.owners[socket.Addr().String()] = append(n.ports, p), owner
	n.wg.Go(p.run)
	return p, nil
}

func (n *network) dialer(from int32) protocol.Dialer {
	return func(ctx context.Context, kind, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, kind, address)
		n.mu.Lock()
		defer n.mu.Unlock()
		to, ours := n.owners[address]
		if err != nil || !ours || to == from {
			return conn, err
		} else if n.isolated[from] || n.isolated[to] {
			_ = conn.Close()
			return nil, fmt.Errorf("the link from broker %d to broker %d is cut", from, to)
		}
		l := &link{conn, n, from, to}
		n.links[l] = true
		return l, nil
	}
}

func (n *network) isolate(id int32, isolated bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.isolated[id] = isolated
	for l := range n.links {
		if isolated && (l.from == id || l.to == id) {
			_ = l.Conn.Close()
		}
	}
}

func (n *network) close() {
	n.mu.Lock()
	for _, p := range n.ports {
		_ = p.Close()
	}
	n.mu.Unlock()
	n.wg.Wait()
}
