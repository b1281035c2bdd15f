package server

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime/debug"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/budget"
	"github.com/kmirror/kmirror/protocol/security"
)

const (
	// transferTimeout bounds the time that a client may take to send a request it has begun, or to read a response.
	transferTimeout = 2 * time.Minute
	// smallBytes is the size up to which a request or an answer is exempt from the budget, so that fetches
	// and heartbeats never wait behind the writes that wait for them. It also bounds the buffer a connection keeps.
	smallBytes = 64 << 10
)

type connection struct {
	server *Server
	conn   net.Conn
	reader *bufio.Reader
	table  protocol.Table
	caller protocol.Caller
	out    []byte
	guard  *security.Listener
	sasl   sasl
	// While the pipeline has responses pending, only it writes to conn and out, and sasl does not change.
	pipeline pipeline
	// idleSince is when the connection began to wait for a request, in Unix nanoseconds, or 0 while it serves one.
	idleSince atomic.Int64
	// mutedUntil is when a client that is over its quota is listened to again, or zero.
	mutedUntil time.Time
}

// errDone ends a connection that has nothing to complain of.
var errDone = errors.New("done")

func (c *connection) serve(conn net.Conn) {
	s := c.server
	err := c.open(conn)
	for err == nil {
		err = c.serveRequest()
	}
	err = cmp.Or(c.pipeline.close(), err)
	for _, routine := range []error{errDone, io.EOF, io.ErrClosedPipe, net.ErrClosed, syscall.ECONNRESET, syscall.EPIPE} {
		if errors.Is(err, routine) || s.ctx.Err() != nil {
			return
		}
	}
	s.opts.Logger.Warn("closing a connection",
		"listener", c.caller.Listener, "client", conn.RemoteAddr().String(), "clientId", c.caller.ClientID, "error", err)
}

// open does the TLS handshake, if any. That and SASL must be over within HandshakeTimeout.
func (c *connection) open(conn net.Conn) (err error) {
	s := c.server
	due := time.Now().Add(c.server.opts.HandshakeTimeout)
	if err := errors.Join(protocol.SetBuffers(conn, s.opts.SendBufferBytes, s.opts.ReceiveBufferBytes), conn.SetDeadline(due)); err != nil {
		return err
	}
	c.conn, c.caller.Principal, err = c.guard.Accept(s.ctx, conn)
	if err != nil {
		return err
	}
	c.reader = bufio.NewReader(c.conn)
	c.caller.Conn = c
	if len(c.guard.Mechanisms()) > 0 {
		c.sasl.due = due
	}
	return nil
}

// HungUp is for a handler that waits. The next request sets a deadline of its own.
func (c *connection) HungUp() bool {
	err := c.conn.SetReadDeadline(time.Now().Add(time.Millisecond))
	if err == nil {
		_, err = c.reader.Peek(1)
	}
	return err != nil && !errors.Is(err, os.ErrDeadlineExceeded)
}

// Mute is for a handler whose client is over its quota.
func (c *connection) Mute(until time.Time) { c.mutedUntil = until }

func (c *connection) serveRequest() error {
	s := c.server
	c.idleSince.Store(time.Now().UnixNano())
	if !c.mutedUntil.IsZero() {
		sleep.For(s.listening, time.Until(c.mutedUntil))
		c.mutedUntil = time.Time{}
	}
	size, err := c.nextSize()
	if err != nil {
		return err
	}
	c.idleSince.Store(0)
	served := Served{Bytes: size, Began: s.now()}
	// Only produce requests share buffers: other handlers may keep the bytes of theirs.
	buf := new([]byte)
	if key, _ := c.reader.Peek(min(size, 2)); len(key) == 2 && binary.BigEndian.Uint16(key) == uint16(kmsg.Produce) {
		buf = s.buffers.Get().(*[]byte)
		defer s.buffers.Put(buf)
	} else if err := c.pipeline.drain(); err != nil {
		return err
	}
	release := budget.Release(budget.Nothing)
	defer func() { release() }()
	if size > smallBytes && c.sasl.due.IsZero() {
		if release, err = s.opts.Memory.Request(s.ctx, size); err != nil {
			return err
		}
	}
	if *buf, err = protocol.ReadFrameBody(c.reader, size, *buf); err != nil {
		return err
	}
	header, rest, err := protocol.ParseHeader(*buf)
	if err != nil {
		return err
	}
	c.caller.ClientID = header.ClientID
	if err := c.admit(header.Key); err != nil {
		return err
	}
	if size > smallBytes && describes(header.Key) {
		release()
		if release, err = s.opts.Memory.Request(s.ctx, size*expansion); err != nil {
			return err
		}
	}
	req, err := c.table.Decode(header, rest)
	if header.Key == kmsg.ApiVersions.Int16() && errors.Is(err, kerr.UnsupportedVersion) {
		// The one request that is answered at any version: in version 0, with the versions to try instead.
		return c.respond(header, &kmsg.ApiVersionsResponse{ErrorCode: kerr.UnsupportedVersion.Code, ApiKeys: c.table.Versions()})
	}
	if err != nil {
		return err
	}
	switch req := req.(type) {
	case *kmsg.SASLHandshakeRequest:
		return c.handshake(header, req)
	case *kmsg.SASLAuthenticateRequest:
		return c.authenticate(header, req)
	}
	if !describes(header.Key) && header.Key != kmsg.Produce.Int16() {
		release() // The others may wait for a long time, and for each other.
		release = budget.Nothing
	}
	dropRepeats(req)
	served.Received = s.now()
	resp, err := c.call(req)
	deferred, waits := resp.(Deferred)
	if !waits {
		if err = cmp.Or(c.pipeline.drain(), err); err != nil {
			return c.finish(header, served, resp, err)
		}
		return c.answer(header, served, req, resp)
	}
	releaseLater := release
	release = budget.Nothing
	c.pipeline.push(&s.wg, c.conn, func() error {
		defer releaseLater()
		deferred.Await()
		return c.answer(header, served, nil, deferred.Response)
	})
	return nil
}

// finish sends a handler's response, unless it has none or has failed, and reports the request to the observer.
func (c *connection) finish(header protocol.Header, served Served, resp kmsg.Response, err error) error {
	if observe := c.server.opts.Observe; observe != nil {
		served.API = c.table[header.Key].Name
		served.Version = header.Version
		served.Response = resp
		served.Handled = time.Now()
		defer func() {
			served.Sent = time.Now()
			observe(served)
		}()
	}
	if err != nil || resp == nil {
		return err
	}
	resp.SetVersion(header.Version)
	return c.respond(header, resp)
}

// nextSize waits for a request to begin, and starts the clock for the rest of it.
func (c *connection) nextSize() (int, error) {
	if !c.sasl.due.IsZero() {
		return c.nextSizeOfStranger()
	}
	var idleUntil time.Time
	if timeout := c.server.opts.IdleTimeout; timeout > 0 {
		idleUntil = time.Now().Add(timeout)
	}
	if err := c.conn.SetReadDeadline(idleUntil); err != nil {
		return 0, err
	}
	size, err := protocol.ReadFrameSize(c.reader, c.server.opts.MaxRequestBytes)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return 0, errDone
	}
	if err == nil && size > c.reader.Buffered() {
		err = c.conn.SetReadDeadline(time.Now().Add(transferTimeout))
	}
	return size, err
}

// nextSizeOfStranger is nextSize until SASL has succeeded.
func (c *connection) nextSizeOfStranger() (int, error) {
	if err := c.conn.SetReadDeadline(c.sasl.due); err != nil {
		return 0, err
	}
	size, err := protocol.ReadFrameSize(c.reader, c.guard.MaxUnauthenticatedBytes)
	if errors.Is(err, os.ErrDeadlineExceeded) || err == nil && time.Now().After(c.sasl.due) {
		return 0, errors.New("the client did not authenticate within connections.max.handshake.ms")
	}
	return size, err
}

// call runs the handler. A panic costs one connection, since the broker may be running inside someone's tests.
func (c *connection) call(req kmsg.Request) (resp kmsg.Response, err error) {
	api := c.table[req.Key()]
	s := c.server
	caller := c.caller
	defer func() {
		if cause := recover(); cause != nil {
			s.opts.Logger.Error("a handler panicked", "api", api.Name, "panic", cause, "stack", string(debug.Stack()))
			err = fmt.Errorf("%s failed", api.Name)
		}
	}()
	if s.opts.Intercept == nil || api.Unlisted {
		return api.Serve(s.ctx, &caller, req), nil
	}
	return s.opts.Intercept(protocol.WithCaller(s.ctx, caller), req, func() kmsg.Response {
		return plain(req, api.Serve(s.ctx, &caller, req))
	})
}

// plain turns a streamed or deferred response into kmsg's own type, which an interceptor can read and change.
func plain(req kmsg.Request, resp kmsg.Response) kmsg.Response {
	if deferred, ok := resp.(Deferred); ok {
		deferred.Await()
		return deferred.Response
	}
	streamed, ok := resp.(Streamed)
	if !ok {
		return resp
	}
	defer streamed.Release()
	decoded := req.ResponseKind()
	if err := decoded.ReadFrom(resp.AppendTo(nil)); err != nil {
		return Hangup{resp, err}
	}
	return decoded
}

func (c *connection) respond(header protocol.Header, resp kmsg.Response) error {
	if hangup, ok := resp.(Hangup); ok {
		return hangup.Cause
	}
	streamed, streams := resp.(Streamed)
	if streams {
		defer streamed.Release()
	}
	if err := c.conn.SetWriteDeadline(cmp.Or(c.sasl.due, time.Now().Add(transferTimeout))); err != nil {
		return err
	}
	frame := protocol.AppendResponseHeader(c.out[:0], header.CorrelationID, resp)
	if streams {
		return streamed.Stream(c.conn, frame)
	}
	frame = resp.AppendTo(frame)
	protocol.SetFrameSize(frame, 0)
	if cap(frame) <= smallBytes {
		c.out = frame
	}
	if _, err := c.conn.Write(frame); err != nil {
		return err
	}
	if takeover, ok := resp.(Takeover); ok {
		if err := c.conn.SetDeadline(time.Time{}); err != nil {
			return err
		}
		takeover.TakeOver(c.conn)
		return errDone
	}
	return nil
}
