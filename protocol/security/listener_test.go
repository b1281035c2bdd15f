package security

import (
	"context"
	"crypto/x509"
	"errors"
	"log/slog"
	"maps"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/internal/securitytest"
	"github.com/kmirror/kmirror/protocol"
)

type settings = map[string]string

// connect connects a client to a listener on loopback, which it takes to be host. It returns who the listener took it for.
func connect(t *testing.T, c *Client, l *Listener, host string) (principal string, err error) {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	served := make(chan string, 1)
	go func() {
		conn, err := socket.Accept()
		if err == nil {
			defer conn.Close()
			served <- serve(t.Context(), l, conn)
		}
	}()
	conn, err := protocol.Dial(t.Context(), net.JoinHostPort(host, "1"), c.Protect(protocol.ConnOptions{
		Dialer: func(context.Context, string, string) (net.Conn, error) {
			return net.Dial("tcp", socket.Addr().String())
		},
	}))
	if err != nil {
		return "", err
	}
	conn.Close()
	return <-served, nil
}

// serve is as little of a broker as authentication needs.
func serve(ctx context.Context, l *Listener, conn net.Conn) string {
	conn, principal, err := l.Accept(ctx, conn)
	var attempt *Attempt
	table := protocol.Table{}
	_ = table.Add(
		protocol.Serve(0, 0, func(context.Context, *protocol.Caller, *kmsg.ApiVersionsRequest) kmsg.Response {
			return &kmsg.ApiVersionsResponse{ApiKeys: table.Versions()}
		}),
		protocol.Serve(1, 1, func(_ context.Context, _ *protocol.Caller, req *kmsg.SASLHandshakeRequest) kmsg.Response {
			var err error
			attempt, err = l.Begin(req.Mechanism)
			return &kmsg.SASLHandshakeResponse{ErrorCode: protocol.Code(err), SupportedMechanisms: l.Mechanisms()}
		}),
		protocol.Serve(0, 0, func(_ context.Context, _ *protocol.Caller, req *kmsg.SASLAuthenticateRequest) kmsg.Response {
			reply, session, err := attempt.Step(ctx, req.SASLAuthBytes)
			if err != nil {
				return &kmsg.SASLAuthenticateResponse{ErrorCode: kerr.SaslAuthenticationFailed.Code, ErrorMessage: new(err.Error())}
			}
			if session != nil {
				principal = session.Principal
			}
			return &kmsg.SASLAuthenticateResponse{SASLAuthBytes: reply}
		}))
	for err == nil {
		size, _ := protocol.ReadFrameSize(conn, 1<<20)
		frame, _ := protocol.ReadFrameBody(conn, size, nil)
		header, rest, headerErr := protocol.ParseHeader(frame)
		req, bodyErr := table.Decode(header, rest)
		if err = errors.Join(headerErr, bodyErr); err == nil {
			resp := table[header.Key].Serve(ctx, nil, req)
			out := resp.AppendTo(protocol.AppendResponseHeader(nil, header.CorrelationID, resp))
			protocol.SetFrameSize(out, 0)
			_, err = conn.Write(out)
		}
	}
	return principal
}

func listen(t testing.TB, protocol string, given ...settings) *Listener {
	t.Helper()
	ready := make(chan struct{})
	close(ready)
	noUsers := &Users{Ready: ready, Lookup: func(string, string) (Credential, bool) { return Credential{}, false }}
	l, err := NewListener(Endpoint{Name: "L", Protocol: protocol, Settings: merge(given...), Logger: slog.New(slog.DiscardHandler)}, noUsers)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func merge(all ...settings) settings {
	merged := settings{}
	for _, s := range all {
		maps.Copy(merged, s)
	}
	return merged
}

// wantOutcome connects, and checks the principal or a part of the error.
func wantOutcome(t *testing.T, l *Listener, host, want string, given ...settings) {
	t.Helper()
	c, err := NewClient(merge(given...), nil)
	if err != nil {
		t.Fatal(err)
	}
	got, err := connect(t, c, l, host)
	if !strings.HasPrefix(want, "User:") {
		wantError(t, err, want)
	} else if got != want {
		t.Errorf("connected as %q, %v; want %s", got, err, want)
	}
}

func shows(id *securitytest.Identity) settings {
	return settings{"ssl.keystore.key": id.KeyPEM(), "ssl.keystore.certificate.chain": id.CertificatePEM()}
}

func trusts(ca *securitytest.Identity) settings {
	return settings{"security.protocol": "SSL", "ssl.truststore.certificates": ca.CertificatePEM()}
}

func TestTLSChecksBothEnds(t *testing.T) {
	ca, stranger := securitytest.NewAuthority(t), securitytest.NewAuthority(t)
	const here = "127.0.0.1"
	anyHost := settings{"ssl.endpoint.identification.algorithm": ""}
	open := listen(t, "SSL", shows(ca.Issue("broker.test")))
	wantOutcome(t, open, here, anonymous, trusts(ca))
	wantOutcome(t, open, "broker.test", anonymous, trusts(ca)) // By its common name.
	wantOutcome(t, open, "other.test", "not other.test", trusts(ca))
	wantOutcome(t, open, "other.test", anonymous, trusts(ca), anyHost)
	wantOutcome(t, open, here, "is not trusted", trusts(stranger), anyHost)
	wantOutcome(t, open, here, "is not trusted", settings{"security.protocol": "SSL"})
	wantOutcome(t, open, here, anonymous, trusts(ca),
		settings{"ssl.cipher.suites": "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,TLS_OF_THE_FUTURE"})
	wantOutcome(t, listen(t, "SSL", shows(ca.Issue("broker.test", func(c *x509.Certificate) { c.DNSNames = []string{"real.test"} }))),
		"broker.test", "not broker.test", trusts(ca))
	wantOutcome(t, listen(t, "SSL", shows(ca.Issue("b", securitytest.Expired))), here, "expired", trusts(ca))
	wantOutcome(t, listen(t, "SSL", shows(ca.Issue("b")), settings{"ssl.enabled.protocols": "TLSv1.3"}),
		here, "protocol version", trusts(ca), settings{"ssl.protocol": "TLSv1.2"})

	mutual := listen(t, "SSL", shows(ca.Issue("b")), trusts(ca), settings{"listener.name.l.ssl.client.auth": "required"})
	wantOutcome(t, mutual, here, "User:CN=dr,O=test", trusts(ca), shows(ca.Issue("dr")))
	wantOutcome(t, mutual, here, "our certificate (CN=dr,O=test) expired", trusts(ca), shows(ca.Issue("dr", securitytest.Expired)))
	for _, id := range []settings{nil, shows(stranger.Issue("dr"))} {
		wantOutcome(t, mutual, here, "connect to", trusts(ca), id) // An alert, or a reset if the listener is quicker.
	}
}

func TestCertificatesAreReadAgainWhenTheirFileChanges(t *testing.T) {
	old, next := securitytest.NewAuthority(t), securitytest.NewAuthority(t)
	path := old.Issue("b").Store("PKCS12", "s3cret")
	l := listen(t, "SSL", settings{"ssl.keystore.location": path, "ssl.keystore.password": "s3cret"})
	whole, _ := os.ReadFile(next.Issue("b").Store("PKCS12", "s3cret"))
	for _, step := range []struct {
		data []byte
		ca   *securitytest.Identity
	}{{whole[:100], old}, {whole, next}} {
		if err := os.WriteFile(path, step.data, 0o600); err != nil {
			t.Fatal(err)
		}
		l.keyring.checked = time.Time{}
		wantOutcome(t, l, "127.0.0.1", anonymous, trusts(step.ca))
	}
}

func passwordListener(t testing.TB) *Listener {
	return listen(t, "SASL_PLAINTEXT", settings{"sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,scram-sha-512",
		"sasl.jaas.config": securitytest.Login("Plain", `"user_d,r"=s3cret`)})
}

func TestPasswords(t *testing.T) {
	l := passwordListener(t)
	for _, mechanism := range l.Mechanisms() {
		as := func(user, password string) settings {
			return settings{"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": mechanism, "sasl.username": user, "sasl.password": password}
		}
		wantOutcome(t, l, "", "User:d,r", as("d,r", "s3cret"))
		wantOutcome(t, l, "", "SASL authentication failed: invalid username or password", as("d,r", "s3cret2"))
		wantOutcome(t, l, "", "SASL authentication failed: invalid username or password", as("nobody", "s3cret"))
	}
}

func TestTokens(t *testing.T) {
	issuer := securitytest.NewIssuer(t, time.Hour)
	l := listen(t, "SASL_PLAINTEXT", settings{"sasl.enabled.mechanisms": "OAUTHBEARER", jwksSetting: issuer.JWKSURL,
		"sasl.oauthbearer.expected.audience": "kafka"})
	as := func(secret string) settings {
		return settings{"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "OAUTHBEARER", TokenURLSetting: issuer.TokenURL,
			"sasl.jaas.config": securitytest.Login("OAuthBearer", `clientId=dr extension_pool=p clientSecret="`+secret+`"`)}
	}
	wantOutcome(t, l, "", "User:dr", as(securitytest.ClientSecret))
	wantOutcome(t, l, "", "HTTP 401 invalid_client", as("s3cret"))
	wantOutcome(t, passwordListener(t), "", "takes [PLAIN SCRAM-SHA-256 SCRAM-SHA-512], not OAUTHBEARER", as(securitytest.ClientSecret))

	c, _ := NewClient(as(securitytest.ClientSecret), nil)
	before := issuer.Issued.Load()
	for range 2 {
		_, message, err := c.mechanism.Authenticate(t.Context(), "")
		if err != nil || !strings.Contains(string(message), "\x01pool=p\x01") || issuer.Issued.Load() != before+1 {
			t.Errorf("sent %q, %v, having got %d tokens", message, err, issuer.Issued.Load()-before)
		}
	}

	soon := time.Now().Add(time.Hour).Unix()
	claims := jwt.MapClaims{"sub": "dr", "aud": "kafka", "exp": soon}
	unsigned, _ := jwt.NewWithClaims(jwt.SigningMethodNone, claims).SignedString(jwt.UnsafeAllowNoneSignatureType)
	for want, token := range map[string]string{
		"expired":          issuer.Sign(jwt.MapClaims{"sub": "dr", "aud": "kafka", "exp": soon - 7200}),
		"exp claim":        issuer.Sign(jwt.MapClaims{"sub": "dr", "aud": "kafka"}),
		"invalid audience": issuer.Sign(jwt.MapClaims{"sub": "dr", "aud": "mail", "exp": soon}),
		"no sub claim":     issuer.Sign(jwt.MapClaims{"aud": "kafka", "exp": soon}),
		"no key for it":    securitytest.NewIssuer(t, 0).Sign(jwt.MapClaims{"sub": "dr", "aud": "kafka", "exp": soon}),
		"method none":      unsigned,
	} {
		attempt, _ := l.Begin(bearerName)
		_, _, err := attempt.Step(t.Context(), []byte("n,,\x01auth=Bearer "+token+"\x01\x01"))
		wantError(t, err, want)
	}
}

func TestListenersThatWouldNotProtectDoNotStart(t *testing.T) {
	id := shows(securitytest.NewAuthority(t).Issue("b"))
	for want, given := range map[string]settings{
		"set ssl.keystore.location":              nil,
		"set sasl.enabled.mechanisms":            id,
		"any public certificate":                 merge(id, settings{"listener.name.l.ssl.client.auth": "requested"}),
		"listener.name.l.plain.sasl.jaas.config": merge(id, settings{"sasl.enabled.mechanisms": "PLAIN"}),
		"unsigned tokens are never taken":        merge(id, settings{"sasl.enabled.mechanisms": "OAUTHBEARER"}),
	} {
		_, err := NewListener(Endpoint{Name: "L", Protocol: "SASL_SSL", Settings: given}, nil)
		wantError(t, err, want)
	}
}

func FuzzNoMessagesGetInWithoutThePassword(f *testing.F) {
	f.Add([]byte("n,,n=d=2Cr,r=x"), []byte("c=biws,r=x,p=AAAA"))
	f.Add([]byte("\x00nobody\x00"), []byte{})
	l := passwordListener(f)
	f.Fuzz(func(t *testing.T, first, final []byte) {
		for _, mechanism := range l.Mechanisms() {
			attempt, _ := l.Begin(mechanism)
			_, session, err := attempt.Step(t.Context(), first)
			if session == nil && err == nil {
				_, session, _ = attempt.Step(t.Context(), final)
			}
			if session != nil && !strings.HasSuffix(string(first), "\x00d,r\x00s3cret") {
				t.Errorf("%q and %q got in as %s", first, final, session.Principal)
			}
		}
	})
}
