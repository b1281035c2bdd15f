package protocol

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// A Dialer opens a network connection, as net.Dialer.DialContext does.
type Dialer = func(ctx context.Context, network, address string) (net.Conn, error)

// maxHandshakeBytes bounds the first response, which may come from something that is no broker.
const maxHandshakeBytes = 1 << 20

// maxResponseBytes bounds every later one, above Kafka's largest practical fetch response.
const maxResponseBytes = 1 << 30

// renewTimeout bounds a repeated handshake.
const renewTimeout = 30 * time.Second

// ConnOptions says how to connect. The zero value works.
type ConnOptions struct {
	Dialer   Dialer
	ClientID string // Default "kmirror".
	// ReceiveBufferBytes is left to the kernel unless positive.
	ReceiveBufferBytes int
	// Handshake runs once versions are known, before Dial returns, and again when [Conn.HandshakeAgainAt] says.
	Handshake func(context.Context, *Conn) error
}

// A Conn is a client's connection to one broker. One goroutine may Send while another Receives what was sent;
// Request and Exchange do both. Close may be called at any time. After an I/O error it is closed.
type Conn struct {
	conn        net.Conn
	reader      *bufio.Reader
	firstByteAt time.Time // Set by Receive.
	formatter   *kmsg.RequestFormatter
	versions    map[int16]kmsg.ApiVersionsResponseApiKey // By API key. Fixed once Dial has returned.
	maxBytes    int                                      // The largest response that is accepted.
	out         []byte                                   // Send's buffer.
	// The correlation ids of the last request and the last response. Equal when none is unanswered.
	sent, received atomic.Int32

	address   string
	handshake func(context.Context, *Conn) error
	renewAt   time.Time // When Send is to repeat the handshake, or zero for never.
	// patience is how long a begun answer may be silent, or 0 if only the deadline counts. Extended is when that was last moved.
	patience time.Duration
	extended time.Time
	observer Observer // May be nil.
}

// An Observer is told what a Conn does, on the goroutine that sends.
type Observer interface {
	// Sent gets the size of each request's frame.
	Sent(bytes int)
	// Receiving is called now and then while a slow answer arrives, on the goroutine that receives.
	Receiving()
	// Renewed gets the outcome of each repeated handshake.
	Renewed(took time.Duration, err error)
}

// Observe sets the connection's observer. Call it before the next Send.
func (c *Conn) Observe(o Observer) { c.observer = o }

// Dial connects to address and learns which versions it serves.
func Dial(ctx context.Context, address string, o ConnOptions) (*Conn, error) {
	dial := o.Dialer
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	conn, err := dial(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c := &Conn{
		conn:      conn,
		maxBytes:  maxHandshakeBytes,
		address:   address,
		handshake: o.Handshake,
		formatter: kmsg.NewRequestFormatter(kmsg.FormatterClientID(cmp.Or(o.ClientID, "kmirror"))),
	}
	c.reader = bufio.NewReader(patientReader{c})
	err = SetBuffers(conn, 0, o.ReceiveBufferBytes)
	if err == nil {
		err = c.learnVersions(ctx)
	}
	if err == nil && o.Handshake != nil {
		err = o.Handshake(ctx, c)
	}
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("connect to %s: %w", address, err)
	}
	c.maxBytes = maxResponseBytes
	return c, nil
}

// SetBuffers sizes a TCP socket's buffers, leaving to the kernel any whose size is not positive.
func SetBuffers(conn net.Conn, sendBytes, receiveBytes int) (err error) {
	if secured, ok := conn.(*tls.Conn); ok {
		conn = secured.NetConn()
	}
	tcp, ok := conn.(interface {
		SetWriteBuffer(int) error
		SetReadBuffer(int) error
	})
	if ok && sendBytes > 0 {
		err = tcp.SetWriteBuffer(sendBytes)
	}
	if ok && receiveBytes > 0 {
		err = errors.Join(err, tcp.SetReadBuffer(receiveBytes))
	}
	return err
}

// learnVersions uses version 0, which every broker serves and which lists all that we need.
func (c *Conn) learnVersions(ctx context.Context) error {
	answer, err := c.Exchange(ctx, kmsg.NewPtrApiVersionsRequest())
	if err != nil {
		return err
	}
	resp := answer.(*kmsg.ApiVersionsResponse)
	c.versions = make(map[int16]kmsg.ApiVersionsResponseApiKey, len(resp.ApiKeys))
	for _, k := range resp.ApiKeys {
		c.versions[k.ApiKey] = k
	}
	return kerr.ErrorForCode(resp.ErrorCode)
}

// Version is the newest version of an API that the broker serves and that is at most limit.
func (c *Conn) Version(key, limit int16) (int16, error) {
	served, ok := c.versions[key]
	if !ok || served.MinVersion > limit {
		return 0, Errorf(kerr.UnsupportedVersion, "the broker at %s does not serve API key %d at version %d or below",
			c.conn.RemoteAddr(), key, limit)
	}
	return min(limit, served.MaxVersion), nil
}

// A versionChecker is a request that must not be sent in a version that lacks a field which it sets.
type versionChecker interface {
	CheckVersion(req kmsg.Request, version int16) error
}

// Request sends req at the newest version that both sides know, and never an API that the broker did not advertise.
func (c *Conn) Request(ctx context.Context, req kmsg.Request) (kmsg.Response, error) {
	version, err := c.Version(req.Key(), req.MaxVersion())
	if err != nil {
		return nil, err
	}
	if checked, ok := req.(versionChecker); ok {
		if err := checked.CheckVersion(req, version); err != nil {
			return nil, err
		}
	}
	req.SetVersion(version)
	return c.Exchange(ctx, req)
}

// Exchange sends req at the version it has, and reads the response. If ctx ends first, the connection is closed.
func (c *Conn) Exchange(ctx context.Context, req kmsg.Request) (kmsg.Response, error) {
	stop := context.AfterFunc(ctx, func() { _ = c.Close() })
	var body []byte
	err := c.Send(req)
	if err == nil {
		body, _, err = c.Receive(req, nil)
	}
	if !stop() {
		return nil, fmt.Errorf("no answer from %s: %w", c.conn.RemoteAddr(), ctx.Err())
	}
	if err != nil {
		return nil, err
	}
	resp := req.ResponseKind()
	if err := resp.ReadFrom(body); err != nil {
		return nil, c.fail(fmt.Errorf("%w: the response to API key %d does not parse: %w", ErrFrame, req.Key(), err))
	}
	return resp, nil
}

// Send writes req at the version it has. Bound it with SetDeadline.
func (c *Conn) Send(req kmsg.Request) error {
	if !c.renewAt.IsZero() && time.Now().After(c.renewAt) && c.sent.Load() == c.received.Load() {
		c.renewAt = time.Time{}
		ctx, cancel := context.WithTimeout(context.Background(), renewTimeout)
		defer cancel()
		began := time.Now()
		err := c.handshake(ctx, c)
		if c.observer != nil {
			c.observer.Renewed(time.Since(began), err)
		}
		if err != nil {
			return c.fail(err)
		}
	}
	c.out = c.formatter.AppendRequest(c.out[:0], req, c.sent.Add(1))
	_, err := c.conn.Write(c.out)
	if err == nil && c.observer != nil {
		c.observer.Sent(len(c.out))
	}
	return c.fail(err)
}

// Receive reads the response to the oldest unanswered request, which is of req's kind and version.
// It returns the undecoded body, and the buffer that holds it for a later call to reuse.
func (c *Conn) Receive(req kmsg.Request, buf []byte) (body, reuse []byte, err error) {
	size, err := ReadFrameSize(c.reader, c.maxBytes)
	if errors.Is(err, io.EOF) {
		err = fmt.Errorf("the broker at %s closed the connection: %w", c.conn.RemoteAddr(), err)
	}
	if err == nil {
		c.firstByteAt = time.Now()
		buf, err = ReadFrameBody(c.reader, size, buf)
	}
	if err != nil {
		return nil, buf, c.fail(err)
	}
	if id := c.received.Add(1); len(buf) < 4 || int32(binary.BigEndian.Uint32(buf)) != id {
		return nil, buf, c.fail(fmt.Errorf("%w: not the answer to request %d", ErrFrame, id))
	}
	body = buf[4:]
	if hasResponseTags(req.Key(), req.IsFlexible()) {
		body, err = skipTags(body)
	}
	return body, buf, c.fail(err)
}

// FirstByteAt is when the answer that Receive last returned began to arrive.
func (c *Conn) FirstByteAt() time.Time { return c.firstByteAt }

func (c *Conn) fail(err error) error {
	if err != nil {
		_ = c.conn.Close()
	}
	return err
}

// Address is what was dialed.
func (c *Conn) Address() string { return c.address }

// HandshakeAgainAt is for the Handshake of a session that expires. The first Send after t with no request unanswered repeats it.
func (c *Conn) HandshakeAgainAt(t time.Time) { c.renewAt = t }

// SetDeadline bounds Send and Receive, as on a net.Conn.
func (c *Conn) SetDeadline(t time.Time) error { return c.conn.SetDeadline(t) }

// SetPatience bounds the next Send and Receive, which one goroutine must do, by silence and not by duration: the broker may hold
// the request for wait, and from then on may be silent for about as long as silence.
func (c *Conn) SetPatience(wait, silence time.Duration) error {
	c.patience = silence
	c.extended = time.Now().Add(wait)
	return c.conn.SetDeadline(c.extended.Add(silence))
}

// A patientReader moves the read deadline on while bytes arrive.
type patientReader struct{ *Conn }

func (r patientReader) Read(p []byte) (int, error) {
	n, err := r.conn.Read(p)
	if err != nil || r.patience == 0 || time.Since(r.extended) < min(r.patience/8, time.Second) {
		return n, err
	}
	r.extended = time.Now()
	if r.observer != nil {
		r.observer.Receiving()
	}
	return n, r.conn.SetReadDeadline(r.extended.Add(r.patience))
}

// Stream gives up the Kafka protocol and returns the connection beneath. No request may be unanswered.
func (c *Conn) Stream() net.Conn { return c.conn }

// Close ends the connection, and with it any Send or Receive in progress.
func (c *Conn) Close() error { return c.conn.Close() }
