package rig

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/kmirror/kmirror/protocol"
)

// CutLink breaks the cluster's connections to addresses, and refuses new ones until HealLinks.
func (c *Cluster) CutLink(addresses ...string) { c.links.set(addresses, cut) }

// BlackholeLink makes the cluster's connections to addresses fall silent, the new ones too, until HealLinks.
func (c *Cluster) BlackholeLink(addresses ...string) { c.links.set(addresses, blackhole) }

// SlowLink delays each of the cluster's writes to addresses and, if bytesPerSecond is positive, paces its reads
// from all of them together, until HealLinks.
func (c *Cluster) SlowLink(delay time.Duration, bytesPerSecond int, addresses ...string) {
	slow := &slowness{delay: delay}
	if bytesPerSecond > 0 {
		slow.reads = rate.NewLimiter(rate.Limit(bytesPerSecond), max(1, bytesPerSecond/readsPerSecond))
	}
	c.links.mu.Lock()
	defer c.links.mu.Unlock()
	for _, address := range addresses {
		c.links.slow[address] = slow
	}
}

// HealLinks undoes CutLink, BlackholeLink and SlowLink.
func (c *Cluster) HealLinks() {
	c.links.mu.Lock()
	defer c.links.mu.Unlock()
	clear(c.links.faults)
	clear(c.links.slow)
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

const (
	// readsPerSecond is into how many pieces a slow link cuts a second's bytes.
	readsPerSecond = 20
	// pauseStep is how soon a pause notices that it has no more reason.
	pauseStep = 5 * time.Millisecond
)

type slowness struct {
	delay time.Duration
	reads *rate.Limiter // Nil for no limit.
}

// links are the connections that a cluster's brokers open.
type links struct {
	mu     sync.Mutex
	faults map[string]fault
	slow   map[string]*slowness
	conns  map[*conn]bool
	read   map[string]*atomic.Int64
}

func newLinks() *links {
	return &links{faults: map[string]fault{}, slow: map[string]*slowness{}, conns: map[*conn]bool{}, read: map[string]*atomic.Int64{}}
}

func (l *links) set(addresses []string, f fault) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, address := range addresses {
		l.faults[address] = f
	}
	for conn := range l.conns {
		if slices.Contains(addresses, conn.address) {
			conn.silent.Store(true)
			if f == cut {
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

func (c *conn) slowness() *slowness {
	c.links.mu.Lock()
	defer c.links.mu.Unlock()
	return c.links.slow[c.address]
}

// pause waits for d, or until the link changes speed. An empty write tells whether the connection
// has been closed or has passed its deadline, which end the pause too.
func (c *conn) pause(slow *slowness, d time.Duration) {
	for end := time.Now().Add(d); time.Now().Before(end) && c.slowness() == slow; time.Sleep(min(pauseStep, time.Until(end))) {
		if _, err := c.Conn.Write(nil); err != nil {
			return
		}
	}
}

func (c *conn) pacedRead(p []byte) (int, error) {
	if slow := c.slowness(); slow != nil && slow.reads != nil {
		p = p[:min(len(p), slow.reads.Burst())]
	}
	n, err := c.Conn.Read(p)
	if slow := c.slowness(); slow != nil && slow.reads != nil { // It may have slowed during the read.
		c.pause(slow, slow.reads.ReserveN(time.Now(), min(n, slow.reads.Burst())).Delay())
	}
	return n, err
}

func (c *conn) Read(p []byte) (int, error) {
	for {
		n, err := c.pacedRead(p)
		if !c.silent.Load() {
			c.read.Add(int64(n))
			return n, err
		} else if err != nil {
			return 0, err
		}
	}
}

func (c *conn) Write(p []byte) (int, error) {
	if slow := c.slowness(); slow != nil {
		c.pause(slow, slow.delay)
	}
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
