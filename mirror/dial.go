package mirror

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol"
)

// sourceOf returns a new client for a mirror's source, which the caller must close.
func (e *Extension) sourceOf(m *mirror) (*source.Client, error) {
	return source.New(m.connection.source, e.dialerOf(m))
}

// dialerOf sizes a mirror's sockets, and counts them and what passes over them, beneath any TLS.
func (e *Extension) dialerOf(m *mirror) protocol.Dialer {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := e.host.Dialer()(ctx, network, address)
		counter := func(c *prometheus.CounterVec) prometheus.Counter { return c.WithLabelValues(m.name, address) }
		if err == nil {
			if err = protocol.SetBuffers(conn, m.connection.sendBufferBytes, m.connection.receiveBufferBytes); err != nil {
				_ = conn.Close()
			}
		}
		if err != nil {
			counter(e.metrics.unreached).Inc()
			return nil, err
		}
		counter(e.metrics.opened).Inc()
		return &countedConn{conn, counter(e.metrics.sent), counter(e.metrics.received), sync.OnceFunc(counter(e.metrics.closed).Inc)}, nil
	}
}

// A connObserver measures a fetch connection above TLS, where requests can be told apart.
type connObserver struct {
	sizes    prometheus.Observer
	renewals prometheus.ObserverVec
}

func (o connObserver) Sent(bytes int) { o.sizes.Observe(float64(bytes)) }

func (o connObserver) Renewed(took time.Duration, err error) {
	result := "success"
	if err != nil {
		result = "failure"
	}
	o.renewals.WithLabelValues(result).Observe(took.Seconds())
}

type countedConn struct {
	net.Conn
	sent, received prometheus.Counter
	countClose     func()
}

func (c *countedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.received.Add(float64(n))
	return n, err
}

func (c *countedConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	c.sent.Add(float64(n))
	return n, err
}

func (c *countedConn) Close() error {
	c.countClose()
	return c.Conn.Close()
}
