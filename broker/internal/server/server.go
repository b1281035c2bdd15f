// Package server takes connections and turns their frames into calls of a table's handlers.
//
// A connection's requests take effect one at a time, and are answered in order. Only the wait of a [Deferred] response
// overlaps later requests. Bytes that are no request, or a request that is not served, close that connection with a
// logged cause and harm no other. On a SASL listener nothing but ApiVersions and SASL itself is decoded until the
// client has authenticated.
package server

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"math"
	"net"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/budget"
	"github.com/kmirror/kmirror/protocol/security"
)

// An Interceptor sees each request from the network before its handler, which it may call as serve.
// An error closes the connection, and a nil response sends nothing.
type Interceptor = func(ctx context.Context, req kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error)

// A Streamed response writes its own frame, which begins with head, so that it can send records from their files.
// Release is called once it has been sent or dropped.
type Streamed interface {
	Stream(w io.Writer, head []byte) error
	Release()
}

// A Takeover response is given the connection after it has been sent. The connection is closed when TakeOver returns.
type Takeover interface{ TakeOver(net.Conn) }

// Hangup is a response that closes the connection, which is how a producer with acks=0 hears of an error.
type Hangup struct {
	kmsg.Response
	Cause error
}

// Options bound what clients can ask of a server.
type Options struct {
	MaxRequestBytes int
	// Memory bounds the large requests and answers held at once. Others wait their turn.
	Memory         *budget.Budget
	MaxConnections int
	// MaxDescriptors bounds the connections that the process can afford. Beyond it a new one replaces an idle one.
	MaxDescriptors int
	// MaxPerHost gives the most connections from one IP address.
	MaxPerHost func(host string) int
	// HandshakeTimeout bounds TLS and SASL together.
	HandshakeTimeout time.Duration
	// IdleTimeout bounds the wait for a request, if positive.
	IdleTimeout                         time.Duration
	SendBufferBytes, ReceiveBufferBytes int
	Intercept                           Interceptor
	Logger                              *slog.Logger
	// Observe, if set, is told of each request once it has been answered.
	Observe func(Served)
}

// A Server serves any number of listeners.
type Server struct {
	listening     context.Context // Ends with ctx, or sooner by Drain.
	stopListening context.CancelFunc

	opts    Options
	ctx     context.Context
	cancel  context.CancelFunc
	wg      sync.WaitGroup
	buffers sync.Pool // Of *[]byte, for produce requests.

	mu    sync.Mutex
	conns map[net.Conn]*connection
	hosts map[string]int // The connections from each.

	warnedOfDescriptors time.Time
}

// New returns a server with no listeners.
func New(opts Options) *Server {
	s := &Server{opts: opts, conns: map[net.Conn]*connection{}, hosts: map[string]int{}}
	s.buffers.New = func() any { return new([]byte) }
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.listening, s.stopListening = context.WithCancel(s.ctx)
	return s
}

// acceptPause spaces attempts to accept while the process is out of file descriptors.
const acceptPause = 100 * time.Millisecond

// Serve takes connections from l until Close, which closes l.
func (s *Server) Serve(name string, l net.Listener, guard *security.Listener, table protocol.Table) {
	s.wg.Go(func() {
		<-s.listening.Done()
		_ = l.Close()
	})
	s.wg.Go(func() {
		for {
			conn, err := l.Accept()
			if errors.Is(err, net.ErrClosed) || err != nil && s.listening.Err() != nil {
				return
			}
			if err != nil {
				s.opts.Logger.Error("cannot accept a connection", "listener", name, "error", err)
				time.Sleep(acceptPause)
				continue
			}
			c := &connection{server: s, table: table, guard: guard, caller: protocol.Caller{Host: hostOf(conn), Listener: name}}
			c.idleSince.Store(time.Now().UnixNano())
			if s.track(conn, c) {
				s.wg.Go(func() {
					defer s.untrack(conn)
					c.serve(conn)
				})
			}
		}
	})
}

func (s *Server) track(conn net.Conn, c *connection) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	host := hostOf(conn)
	setting := "max.connections"
	limit := s.opts.MaxConnections
	open := len(s.conns)
	if open < limit {
		setting = "max.connections.per.ip"
		limit = s.opts.MaxPerHost(host)
		open = s.hosts[host]
	}
	full := open >= limit
	if full {
		s.opts.Logger.Warn("refusing a connection above "+setting, "client", conn.RemoteAddr().String(), "limit", limit)
	}
	if full || s.ctx.Err() != nil || !s.makeRoom() {
		_ = conn.Close()
		return false
	}
	s.conns[conn] = c
	s.hosts[host]++
	return true
}

// makeRoom reports whether there is a descriptor for one more connection. If need be it closes the one that has been
// idle longest, so that leaked connections cannot keep out an operator or another broker. It needs mu.
func (s *Server) makeRoom() bool {
	if len(s.conns) < s.opts.MaxDescriptors {
		return true
	}
	var oldest net.Conn
	oldestSince := int64(math.MaxInt64)
	for conn, c := range s.conns {
		if since := c.idleSince.Load(); since != 0 && since < oldestSince {
			oldest, oldestSince = conn, since
		}
	}
	if time.Since(s.warnedOfDescriptors) > time.Minute {
		s.warnedOfDescriptors = time.Now()
		s.opts.Logger.Warn("connections take half of the limit on open files, so idle ones are closed to make room; raise the limit",
			"connections", len(s.conns))
	}
	if oldest == nil {
		return false
	}
	_ = oldest.Close()
	s.forget(oldest)
	return true
}

func (s *Server) untrack(conn net.Conn) {
	_ = conn.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forget(conn)
}

// forget needs mu.
func (s *Server) forget(conn net.Conn) {
	if s.conns[conn] == nil {
		return
	}
	delete(s.conns, conn)
	s.hosts[hostOf(conn)]--
	if s.hosts[hostOf(conn)] == 0 {
		delete(s.hosts, hostOf(conn))
	}
}

func hostOf(conn net.Conn) string {
	host, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
	return host
}

// drainFor is the time that the last connections have to be answered once.
const drainFor = 100 * time.Millisecond

// Drain closes the listeners, and goes on serving for a moment. Clients retry a refused connection, but some take
// one that ends before its first answer for a wrong TLS setting, and fail their writes.
func (s *Server) Drain() {
	s.stopListening()
	time.Sleep(drainFor)
}

// Close closes the connections, and only then ends the handlers' context, so that no client is answered
// with an error that stopping caused. The listeners close with that context. It does not wait.
func (s *Server) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for conn := range s.conns {
		_ = conn.Close()
	}
	s.cancel()
}

// Wait returns once the handlers have, after Close.
func (s *Server) Wait() { s.wg.Wait() }

// Served is one request, and when each part of serving it ended.
type Served struct {
	API                            string
	Version                        int16
	Bytes                          int
	Response                       kmsg.Response // Nil if there was none.
	Began, Received, Handled, Sent time.Time
}

// now reads the clock only if someone observes.
func (s *Server) now() (t time.Time) {
	if s.opts.Observe != nil {
		t = time.Now()
	}
	return t
}
