package mirrortest

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/kmirror/kmirror/protocol"
)

// CutLink breaks the cluster's connections to addresses, and refuses new ones until HealLinks.
func (c *Cluster) CutLink(addresses ...string) { c.links.set(addresses, cut) }

// BlackholeLink makes the cluster's connections to addresses fall silent, the new ones too, until HealLinks.
func (c *Cluster) BlackholeLink(addresses ...string) { c.links.set(addresses, blackhole) }

// HealLinks undoes CutLink and BlackholeLink.
func (c *Cluster) HealLinks() {
	c.links.mu.Lock()
	defer c.links.mu.Unlock()
	clear(c.links.faults)
	for conn := range c.links.conns {
		if conn.silent.Load() {
			_ = conn.Conn.Close() // It has lost bytes.
		}
	}
}

// BytesFrom is how much the cluster has read from addresses, over connections that it opened.
func (c *Cluster) BytesFrom(addresses ...string) (total int64) {
	c.links.mu.Lock()
	defer c.links.mu.Unlock()
	for _, address := range addresses {
		if n := c.links.read[address]; n != nil {
			total += n.Load()
		}
	}
	return total
}

type fault int

const (
	cut fault = iota + 1
	blackhole
)

// links are the connections that a cluster's brokers open.
type links struct {
	mu     sync.Mutex
	faults map[string]fault
	conns  map[*conn]bool
	read   map[string]*atomic.Int64
}

func newLinks() *links {
	return &links{faults: map[string]fault{}, conns: map[*conn]bool{}, read: map[string]*atomic.Int64{}}
}

func (l *links) set(addresses []string, f fault) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, address := range addresses {
		l.faults[address] = f
	}
	for conn := range l.conns {
		if slices.Contains(addresses, conn.address) {
			if conn.silent.Store(true); f == cut {
				_ = conn.Conn.Close()
			}
		}
	}
}

func (l *links) over(dial protocol.Dialer) protocol.Dialer {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		raw, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.faults[address] == cut {
			_ = raw.Close()
			return nil, fmt.Errorf("the link to %s is cut", address)
		} else if l.read[address] == nil {
			l.read[address] = new(atomic.Int64)
		}
		c := &conn{Conn: raw, links: l, address: address, read: l.read[address]}
		c.silent.Store(l.faults[address] == blackhole)
		l.conns[c] = true
		return c, nil
	}
}

type conn struct {
	net.Conn
	links   *links
	address string
	read    *atomic.Int64
	silent  atomic.Bool
}

func (c *conn) Read(p []byte) (int, error) {
	for {
		n, err := c.Conn.Read(p)
		if !c.silent.Load() {
			c.read.Add(int64(n))
			return n, err
		} else if err != nil {
			return 0, err
		}
	}
}

func (c *conn) Write(p []byte) (int, error) {
	if c.silent.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func (c *conn) Close() error {
	c.links.mu.Lock()
	delete(c.links.conns, c)
	c.links.mu.Unlock()
	return c.Conn.Close()
}
