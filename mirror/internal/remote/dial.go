package remote

import (
	"context"
	"net"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kmirror/kmirror/mirror/internal/meter"
	"github.com/kmirror/kmirror/protocol"
)

// Sources makes the clients of one broker's mirrors.
type Sources struct {
	dialer   protocol.Dialer
	counters *meter.Counters
}

// NewSources returns Sources whose clients connect through dialer.
func NewSources(dialer protocol.Dialer, counters *meter.Counters) *Sources {
	return &Sources{dialer: dialer, counters: counters}
}

// Open returns a new client for a mirror's source, which the caller must close. It sizes the client's sockets, and counts them and
// the bytes that pass over them, beneath any TLS.
func (s *Sources) Open(mirror string, cfg Config) *Client {
	return New(cfg, func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := s.dial(ctx, network, address, cfg)
		if err != nil {
			s.counters.ConnectionFailures.WithLabelValues(mirror, address).Inc()
			return nil, err
		}
		s.counters.ConnectionsOpened.WithLabelValues(mirror, address).Inc()
		return &countedConn{
			Conn:       conn,
			sent:       s.counters.SentBytes.WithLabelValues(mirror, address),
			received:   s.counters.ReceivedBytes.WithLabelValues(mirror, address),
			countClose: sync.OnceFunc(s.counters.ConnectionsClosed.WithLabelValues(mirror, address).Inc),
		}, nil
	})
}

func (s *Sources) dial(ctx context.Context, network, address string, cfg Config) (net.Conn, error) {
	conn, err := s.dialer(ctx, network, address)
	if err != nil {
		return nil, err
	}
	if err := protocol.SetBuffers(conn, cfg.SendBufferBytes, cfg.ReceiveBufferBytes); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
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
