package security

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

// ErrTLS and ErrSASL are wrapped by the errors of those steps of connecting.
var (
	ErrTLS  = errors.New("TLS handshake failed")
	ErrSASL = errors.New("SASL authentication failed")
)

// maxSASLSteps bounds one authentication. No mechanism needs more than three.
const maxSASLSteps = 8

// A Client protects outgoing connections. A nil one leaves them in plain text. It is safe for
// concurrent use, starts no goroutine, and renews its tokens and tickets when it next needs them.
type Client struct {
	tls       *tls.Config    // Nil without TLS.
	keyring   *keyring       // Nil without TLS.
	checkHost bool           // Whether the broker's certificate must name the host that was dialed.
	mechanism sasl.Mechanism // Nil without SASL.
}

var clientSchema = sync.OnceValue(func() *props.Schema { return props.NewSchema(ClientDefs()) })

// NewClient checks the security settings among those of a Kafka client, which must name no file.
// It calls a token URL or AWS, later, through dialer.
func NewClient(settings map[string]string, dialer protocol.Dialer) (*Client, error) {
	schema := clientSchema()
	v := schema.Values(settings)
	if err := cmp.Or(checkCovered(schema, settings), checkIntent(v, settings)); err != nil {
		return nil, err
	}
	parsed := props.Decode[clientSettings](v)
	c := &Client{}
	var err error
	if usesTLS(parsed.Protocol) {
		stores := loader{inline: props.Decode[storeSettings](v)}
		if c.keyring, err = newKeyring(stores, nil); err == nil { // With no files it has nothing to log.
			err = c.useTLS(props.Decode[tlsSettings](v))
		}
	}
	if err == nil && usesSASL(parsed.Protocol) {
		c.mechanism, err = newMechanism(parsed.Mechanism, v, dialer)
	}
	return c, err
}

func (c *Client) useTLS(settings tlsSettings) (err error) {
	c.checkHost = settings.HostCheck == "https"
	c.tls, err = baseTLS(settings, false)
	return err
}

func newMechanism(name string, v props.Values, dialer protocol.Dialer) (sasl.Mechanism, error) {
	if !v.IsSet("sasl.mechanism") && name == kerberosName && !v.IsSet(keytabSetting) {
		return nil, errors.New("sasl.mechanism is not set, and so is GSSAPI, but there is no keytab; " +
			"set it, for example to PLAIN or SCRAM-SHA-512")
	}
	settings := props.Decode[loginSettings](v)
	l, err := loginFor(name, settings.JAAS)
	switch {
	case err != nil:
		return nil, err
	case name == kerberosName:
		return newKerberos(v, l)
	case name == bearerName:
		return newTokenSource(v, l, dialer)
	case l.options["password"] != "" && v.IsSet("sasl.password"):
		return nil, errors.New("sasl.jaas.config and sasl.password both give a password; remove one")
	}
	if name == awsName {
		return newAWS(awsLoginOf(settings, l), dialer)
	}
	if err := l.refuse("delegation tokens cannot be used", "tokenauth"); err != nil {
		return nil, err
	}
	user := cmp.Or(settings.Username, l.options["username"])
	password := cmp.Or(settings.Password, l.options["password"])
	switch {
	case user == "" || password == "":
		return nil, fmt.Errorf("%s needs a username and a password, in sasl.jaas.config or as sasl.username and sasl.password", name)
	case name == scram256Name:
		return scram.Auth{User: user, Pass: password}.AsSha256Mechanism(), nil
	case name == scram512Name:
		return scram.Auth{User: user, Pass: password}.AsSha512Mechanism(), nil
	}
	return plain.Auth{User: user, Pass: password}.AsMechanism(), nil
}

// Mechanisms returns the client's SASL mechanism, if it has one, for kgo.
func (c *Client) Mechanisms() []sasl.Mechanism {
	if c == nil || c.mechanism == nil {
		return nil
	}
	return []sasl.Mechanism{c.mechanism}
}

// Dialer adds the client's TLS, if it has any, to a dialer, which may be nil.
func (c *Client) Dialer(dial protocol.Dialer) protocol.Dialer {
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	if c == nil || c.tls == nil {
		return dial
	}
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		host, _, _ := net.SplitHostPort(address)
		secured := tls.Client(conn, clientTLS(c.tls, c.keyring.current(), host, c.checkHost))
		if err := secured.HandshakeContext(ctx); err != nil {
			_ = conn.Close()
			if errors.Is(err, io.EOF) || errors.As(err, new(tls.RecordHeaderError)) {
				return nil, fmt.Errorf("%w: %w (does the listener at %s use TLS?)", ErrTLS, err, address)
			}
			return nil, fmt.Errorf("%w: %w", ErrTLS, err)
		}
		return secured, nil
	}
}

// Protect adds the client's TLS and SASL to the options of a connection.
func (c *Client) Protect(o protocol.ConnOptions) protocol.ConnOptions {
	o.Dialer = c.Dialer(o.Dialer)
	if c != nil && c.mechanism != nil {
		o.Handshake = func(ctx context.Context, conn *protocol.Conn) error {
			if err := c.authenticate(ctx, conn); err != nil {
				return fmt.Errorf("%w: %w", ErrSASL, err)
			}
			return nil
		}
	}
	return o
}

func (c *Client) authenticate(ctx context.Context, conn *protocol.Conn) error {
	name := c.mechanism.Name()
	session, message, err := c.mechanism.Authenticate(ctx, conn.Address())
	if err != nil {
		return err
	}
	began := time.Now()
	answer, err := conn.Request(ctx, &kmsg.SASLHandshakeRequest{Mechanism: name})
	if err != nil {
		return err
	}
	handshake := answer.(*kmsg.SASLHandshakeResponse)
	if handshake.ErrorCode == kerr.UnsupportedSaslMechanism.Code {
		return protocol.Errorf(kerr.UnsupportedSaslMechanism, "the listener takes %v, not %s", handshake.SupportedMechanisms, name)
	}
	if handshake.ErrorCode != 0 {
		return fmt.Errorf("the listener does not seem to use SASL: %w", kerr.ErrorForCode(handshake.ErrorCode))
	}
	done := false
	for range maxSASLSteps {
		if answer, err = conn.Request(ctx, &kmsg.SASLAuthenticateRequest{SASLAuthBytes: message}); err != nil {
			return err
		}
		resp := answer.(*kmsg.SASLAuthenticateResponse)
		if err = protocol.ErrorFor(resp.ErrorCode, resp.ErrorMessage); err != nil {
			return err
		}
		message = nil
		if !done { // Kerberos is done before it has sent its last message.
			if done, message, err = session.Challenge(resp.SASLAuthBytes); err != nil {
				return err
			}
		}
		if done && len(message) == 0 {
			if life := resp.SessionLifetimeMillis; life > 0 {
				conn.HandshakeAgainAt(began.Add(time.Duration(min(life, 1<<40)) * time.Millisecond / 4 * 3))
			}
			return nil
		}
	}
	return fmt.Errorf("%s did not finish in %d steps", name, maxSASLSteps)
}
