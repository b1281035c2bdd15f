package brokertest

import (
	"context"
	"fmt"
	"net"
	"sync"

	"github.com/kmirror/kmirror/protocol"
)

// network is the cluster's ports, and the connections between its brokers.
type network struct {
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
	p, err := reserve()
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.owners == nil {
		n.owners = map[string]int32{}
		n.isolated = map[int32]bool{}
		n.links = map[*link]bool{}
	}
	n.ports = append(n.ports, p)
	n.owners[p.addr] = owner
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
		}
		if n.isolated[from] || n.isolated[to] {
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
	defer n.mu.Unlock()
	for _, p := range n.ports {
		_ = p.holder.Close()
	}
}
