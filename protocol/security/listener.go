package security

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

// anonymous is the principal of a caller who has not authenticated.
const anonymous = "User:ANONYMOUS"

// ErrUndecided is wrapped when credentials could not be checked. It must not be reported as a refusal, which clients take for final.
var ErrUndecided = errors.New("credentials cannot be checked at present")

var (
	errCredentials   = errors.New("invalid username or password")
	errImpersonation = errors.New("the client asked to act as another user")
)

// A step takes one message of a SASL exchange. If there is to be another, it sets the attempt's next.
type step func(ctx context.Context, a *Attempt, message []byte) (reply []byte, err error)

// A Listener authenticates the connections that a broker accepts at one endpoint. It is safe for concurrent use.
type Listener struct {
	// MaxUnauthenticatedBytes bounds a request before SASL has succeeded.
	MaxUnauthenticatedBytes int
	// FailureDelay is to pass before a client hears that it has failed.
	FailureDelay time.Duration

	tls        *tls.Config     // Nil without TLS.
	keyring    *keyring        // Nil without TLS.
	rules      []rule          // From ssl.principal.mapping.rules.
	mapsNames  bool            // Some rule is not DEFAULT.
	mechanisms map[string]step // The first step of each. Empty without SASL.
	// knows has, for each mechanism, whether a user can log in by it, as far as this broker can tell.
	knows      []func(user string) bool
	maxSession time.Duration // How soon a client must authenticate again, or 0 for never.
}

// NewListener reads an endpoint's stores and checks its settings. users may be nil.
func NewListener(e Endpoint, users *Users) (l *Listener, err error) {
	v := e.values("")
	settings := props.Decode[listenerSettings](v)
	l = &Listener{
		MaxUnauthenticatedBytes: settings.MaxUnauthenticatedBytes,
		FailureDelay:            settings.FailureDelay,
		mechanisms:              map[string]step{},
		maxSession:              settings.MaxSession,
	}
	if usesTLS(e.Protocol) {
		err = l.useTLS(e, v, settings)
	}
	if err == nil && usesSASL(e.Protocol) {
		err = l.useSASL(e, settings.Mechanisms, users)
	}
	if err != nil {
		return nil, fmt.Errorf("listener %s: %w", e.Name, err)
	}
	return l, nil
}

func (l *Listener) useTLS(e Endpoint, v props.Values, settings listenerSettings) (err error) {
	if l.keyring, err = newKeyring(newLoader(v), e.Logger); err != nil {
		return err
	}
	if l.tls, err = baseTLS(props.Decode[tlsSettings](v), true); err != nil {
		return err
	}
	// As in Kafka, a SASL listener asks for certificates only if that is set for it by name.
	if _, own := e.under(e.Name)["ssl.client.auth"]; own || !usesSASL(e.Protocol) {
		switch settings.ClientAuth {
		case "required":
			l.tls.ClientAuth = tls.RequireAndVerifyClientCert
		case "requested":
			l.tls.ClientAuth = tls.VerifyClientCertIfGiven
		}
	}
	l.tls.SessionTicketsDisabled = true // Each connection is checked against the trust store as it is now.
	k := l.keyring.keys
	if k.identity == nil {
		return errors.New("TLS needs a key and certificate: set ssl.keystore.location, or ssl.keystore.key and ssl.keystore.certificate.chain")
	}
	if l.tls.ClientAuth != tls.NoClientCert && k.roots == nil {
		return errors.New("ssl.client.auth needs ssl.truststore.location or ssl.truststore.certificates, or any public certificate would get in")
	}
	l.mapsNames = strings.Contains(settings.MappingRules, "RULE:")
	l.rules, err = parseRules(settings.MappingRules)
	return err
}

func (l *Listener) useSASL(e Endpoint, mechanisms []string, users *Users) error {
	if len(mechanisms) == 0 {
		return errors.New("set sasl.enabled.mechanisms to some of PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER and GSSAPI")
	}
	for _, name := range mechanisms {
		v, jaas, err := e.loginValues(name)
		knows := func(string) bool { return true } // The users of a token server or a KDC are not known here.
		switch {
		case err != nil:
		case name == bearerName:
			var checker *tokenChecker
			checker, err = newTokenChecker(props.Decode[tokenCheckerSettings](v), e.Dialer)
			l.mechanisms[name] = checker.step
		case name == kerberosName:
			var server *kerberosServer
			server, err = newKerberosServer(v, jaas)
			l.mechanisms[name] = server.step
		case name != plainName:
			var server *scramServer
			server, err = newSCRAMServer(name, jaas, users)
			l.mechanisms[name] = server.step
			knows = server.knows
		case len(jaas.passwords()) == 0:
			err = fmt.Errorf(`there are no users; add user_NAME="password" options to listener.name.%s.plain.sasl.jaas.config`,
				strings.ToLower(e.Name))
		default:
			passwords := jaas.passwords()
			l.mechanisms[name] = plainStep(passwords)
			knows = func(user string) bool { return passwords[user] != "" }
		}
		l.knows = append(l.knows, knows)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

// passwords returns the users that a broker's login lists as user_NAME.
func (l login) passwords() map[string]string {
	passwords := map[string]string{}
	for option, password := range l.options {
		if user, ok := strings.CutPrefix(option, "user_"); ok && user != "" && password != "" {
			passwords[user] = password
		}
	}
	return passwords
}

func plainStep(passwords map[string]string) step {
	return func(_ context.Context, a *Attempt, message []byte) ([]byte, error) {
		fields := strings.Split(string(message), "\x00")
		if len(fields) != 3 {
			return nil, errors.New("the PLAIN message is malformed")
		}
		if fields[0] != "" && fields[0] != fields[1] {
			return nil, errImpersonation
		}
		a.user = fields[1]
		password, known := passwords[a.user]
		want, got := sha256.Sum256([]byte(password)), sha256.Sum256([]byte(fields[2])) // Equal in length, so the time shows nothing.
		if subtle.ConstantTimeCompare(want[:], got[:]) != 1 || !known {
			return nil, errCredentials
		}
		return nil, nil
	}
}

// Accept does the TLS handshake, if the listener has TLS. It returns the connection to use,
// and who the client is unless SASL says otherwise.
func (l *Listener) Accept(ctx context.Context, conn net.Conn) (_ net.Conn, principal string, err error) {
	if l.tls == nil {
		return conn, anonymous, nil
	}
	k := l.keyring.current()
	cfg := l.tls.Clone()
	cfg.Certificates = []tls.Certificate{*k.identity}
	cfg.ClientCAs = k.roots
	secured := tls.Server(conn, cfg)
	if err := secured.HandshakeContext(ctx); err != nil {
		return nil, "", fmt.Errorf("%w: %w", ErrTLS, err)
	}
	shown := secured.ConnectionState().PeerCertificates
	if len(shown) == 0 || len(l.mechanisms) > 0 {
		return secured, anonymous, nil
	}
	user, err := userOf(l.rules, subjectOf(shown[0]))
	return secured, "User:" + user, err
}

// Admits reports whether a client may be able to log in as a principal. It is false only if none can.
func (l *Listener) Admits(principal string) bool {
	user, isUser := strings.CutPrefix(principal, "User:")
	switch {
	case !isUser:
		return false
	case len(l.mechanisms) > 0:
		return slices.ContainsFunc(l.knows, func(knows func(string) bool) bool { return knows(user) })
	case principal == anonymous:
		return l.tls == nil || l.tls.ClientAuth != tls.RequireAndVerifyClientCert
	case l.tls == nil || l.tls.ClientAuth == tls.NoClientCert:
		return false
	}
	return l.mapsNames || strings.Contains(user, "=") // Without rules a certificate gives its distinguished name.
}

// Mechanisms lists, in order, the SASL mechanisms of which a client must use one. Without SASL there are none.
func (l *Listener) Mechanisms() []string { return slices.Sorted(maps.Keys(l.mechanisms)) }

// An Attempt is one SASL exchange.
type Attempt struct {
	next       step      // Takes the next message. Nil once the exchange is over.
	user       string    // Only claimed until the last step has succeeded.
	expires    time.Time // Of the credential, if it does.
	maxSession time.Duration
}

// A Session is the result of an attempt.
type Session struct {
	Principal string
	// Life is how long the client may go on before it must authenticate again, or 0 for ever.
	Life time.Duration
}

// Begin starts an exchange.
func (l *Listener) Begin(mechanism string) (*Attempt, error) {
	if l.mechanisms[mechanism] == nil {
		return nil, protocol.Errorf(kerr.UnsupportedSaslMechanism, "SASL mechanism %.40q is not one of %v", mechanism, l.Mechanisms())
	}
	return &Attempt{next: l.mechanisms[mechanism], maxSession: l.maxSession}, nil
}

// Step answers a message, and returns a session if it was the last. After that, or an error, it must not be called again.
func (a *Attempt) Step(ctx context.Context, message []byte) (reply []byte, _ *Session, err error) {
	current := a.next
	a.next = nil
	if reply, err = current(ctx, a, message); err != nil || a.next != nil {
		return reply, nil, err
	}
	s := &Session{Principal: "User:" + a.user, Life: a.maxSession}
	if left := max(time.Until(a.expires), time.Millisecond); !a.expires.IsZero() && (s.Life == 0 || left < s.Life) {
		s.Life = left
	}
	return reply, s, nil
}
