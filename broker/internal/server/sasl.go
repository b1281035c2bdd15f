package server

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

// SASLAPIs lists SaslHandshake and SaslAuthenticate for a table. Each connection answers them itself.
func SASLAPIs() []protocol.API {
	return []protocol.API{
		protocol.Serve(0, 1, func(context.Context, *protocol.Caller, *kmsg.SASLHandshakeRequest) kmsg.Response { return nil }),
		protocol.Serve(0, 2, func(context.Context, *protocol.Caller, *kmsg.SASLAuthenticateRequest) kmsg.Response { return nil }),
	}
}

// sasl is how far a connection has got with proving who it is.
type sasl struct {
	// due is when the connection ends unless it has authenticated. It is zero while requests may be served.
	due       time.Time
	mechanism string
	attempt   *security.Attempt
	known     bool      // Whether it has ever succeeded.
	expires   time.Time // Zero if the session does not.
}

// admit refuses a request that may not be served yet, or any longer. It comes before the request is decoded.
func (c *connection) admit(key int16) error {
	switch kmsg.Key(key) {
	case kmsg.ApiVersions, kmsg.SASLHandshake, kmsg.SASLAuthenticate:
		return nil
	}
	if !c.sasl.due.IsZero() {
		return fmt.Errorf("API key %d was sent before SASL authentication; is the client's security.protocol right?", key)
	}
	if !c.sasl.expires.IsZero() && time.Now().After(c.sasl.expires) {
		return fmt.Errorf("the session of %s has expired, and it has not authenticated again", c.caller.Principal)
	}
	return nil
}

// handshake serves SaslHandshake v0-1. After v0 the exchange is in bare frames.
func (c *connection) handshake(header protocol.Header, req *kmsg.SASLHandshakeRequest) error {
	resp := &kmsg.SASLHandshakeResponse{Version: req.Version, SupportedMechanisms: c.guard.Mechanisms()}
	attempt, err := c.guard.Begin(req.Mechanism)
	if len(resp.SupportedMechanisms) == 0 || c.sasl.attempt != nil || c.sasl.known && (req.Mechanism != c.sasl.mechanism || req.Version == 0) {
		err = protocol.Errorf(kerr.IllegalSaslState, "a SASL handshake is not in order here")
	}
	resp.ErrorCode = protocol.Code(err)
	if err := errors.Join(err, c.respond(header, resp)); err != nil {
		return err
	}
	c.sasl.attempt = attempt
	c.sasl.mechanism = req.Mechanism
	if c.sasl.due.IsZero() {
		c.sasl.due = time.Now().Add(c.server.opts.HandshakeTimeout)
	}
	for req.Version == 0 && c.sasl.attempt != nil {
		if err := c.bareStep(); err != nil {
			return err
		}
	}
	return nil
}

func (c *connection) bareStep() error {
	size, err := c.nextSize()
	if err != nil {
		return err
	}
	message, err := protocol.ReadFrameBody(c.reader, size, nil)
	if err != nil {
		return err
	}
	reply, _, err := c.step(message)
	if err == nil {
		_, err = c.conn.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(reply))), reply...))
	}
	return err
}

// authenticate serves SaslAuthenticate v0-2. From v1 the answer says how long the session lasts.
func (c *connection) authenticate(header protocol.Header, req *kmsg.SASLAuthenticateRequest) error {
	resp := &kmsg.SASLAuthenticateResponse{Version: req.Version}
	var lifetime time.Duration
	var err error
	if c.sasl.attempt == nil {
		err = protocol.Errorf(kerr.IllegalSaslState, "SaslAuthenticate must follow SaslHandshake")
	} else {
		resp.SASLAuthBytes, lifetime, err = c.step(req.SASLAuthBytes)
	}
	if errors.Is(err, security.ErrUndecided) {
		return err // With no answer, the client tries again.
	}
	resp.ErrorCode = protocol.Code(err)
	resp.ErrorMessage = protocol.Message(err)
	resp.SessionLifetimeMillis = lifetime.Milliseconds()
	return errors.Join(err, c.respond(header, resp))
}

// step takes one message of the exchange. An error ends the connection.
func (c *connection) step(message []byte) (reply []byte, lifetime time.Duration, err error) {
	ctx, cancel := context.WithDeadline(c.server.ctx, c.sasl.due)
	defer cancel()
	reply, session, err := c.sasl.attempt.Step(ctx, message)
	if session != nil && c.sasl.known && session.Principal != c.caller.Principal {
		err = errors.New("a connection cannot change its principal")
	}
	if err != nil {
		select { // This slows down guessing.
		case <-time.After(c.guard.FailureDelay):
		case <-ctx.Done():
		}
		return nil, 0, protocol.Errorf(kerr.SaslAuthenticationFailed, "%s authentication failed: %w", c.sasl.mechanism, err)
	}
	if session == nil {
		return reply, 0, nil
	}
	c.caller.Principal = session.Principal
	c.sasl = sasl{mechanism: c.sasl.mechanism, known: true}
	if session.Life > 0 {
		c.sasl.expires = time.Now().Add(session.Life)
	}
	return reply, session.Life, nil
}
