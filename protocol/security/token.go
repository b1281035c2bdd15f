package security

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

const (
	// retryPause is how long a failure to get a token, ticket or signing key stands for those who ask next.
	retryPause = time.Second
	// defaultTokenLife is assumed of a token that does not say when it expires.
	defaultTokenLife = 5 * time.Minute
)

// A tokenSource gets OAuth tokens by the client credentials grant.
type tokenSource struct {
	settings   tokenSourceSettings
	grant      clientcredentials.Config
	http       *http.Client
	extensions map[string]string

	mu      contextMutex // Guards the fields below, and is held while the URL is asked.
	token   string       // The last that was got.
	expires time.Time    // Of token.
	failure error        // Of the last attempt to get one.
	renewAt time.Time    // When the next attempt is due.
}

// httpClient follows no redirect, since only the URL itself was allowed, and keeps no connection.
func httpClient(rootsPEM string, dialer protocol.Dialer) (*http.Client, error) {
	roots, err := readPEM([]byte(rootsPEM), "", false)
	if err != nil || rootsPEM != "" && len(roots.certificates) == 0 {
		return nil, fmt.Errorf("%s holds no valid certificate", tokenRootsSetting)
	}
	tlsConfig := &tls.Config{RootCAs: poolOf(roots.certificates)}
	return &http.Client{
		Transport:     &http.Transport{DialContext: dialer, DisableKeepAlives: true, TLSClientConfig: tlsConfig},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}, nil
}

func newTokenSource(v props.Values, l login, dialer protocol.Dialer) (sasl.Mechanism, error) {
	settings := props.Decode[tokenSourceSettings](v)
	s := &tokenSource{settings: settings, mu: newContextMutex(), extensions: map[string]string{}}
	s.grant = clientcredentials.Config{
		TokenURL:     settings.URL,
		AuthStyle:    oauth2.AuthStyleInHeader,
		ClientID:     cmp.Or(settings.ClientID, l.options["clientId"]),
		ClientSecret: cmp.Or(settings.ClientSecret, l.options["clientSecret"]),
		Scopes:       strings.Fields(cmp.Or(settings.Scope, l.options["scope"])),
	}
	err := l.refuse("use the client credentials grant", "unsecuredLogin*", "oauth.*", "ssl.keystore.*", "ssl.key.*")
	if err != nil {
		return nil, err
	}
	u, err := url.Parse(s.grant.TokenURL)
	switch {
	case err != nil || u.Scheme != "https" && u.Scheme != "http" || u.User != nil:
		err = fmt.Errorf("OAUTHBEARER needs %s, as an https or http URL with no password in it", TokenURLSetting)
	case s.grant.ClientID == "" || s.grant.ClientSecret == "":
		err = errors.New("OAUTHBEARER needs the options clientId and clientSecret in sasl.jaas.config")
	case !v.IsSet(tokenRootsSetting):
		err = l.refuse("give the certificates in "+tokenRootsSetting, "ssl.truststore.location", "ssl.truststore.certificates")
	}
	if err != nil {
		return nil, err
	}
	if s.http, err = httpClient(settings.TrustedPEM, dialer); err != nil {
		return nil, err
	}
	if !settings.URLEncode {
		s.http.Transport = verbatimAuth{s.http.Transport, s.grant.ClientID, s.grant.ClientSecret}
	}
	for _, pair := range settings.Extensions {
		key, value, _ := strings.Cut(pair, "=")
		s.extensions[key] = value
	}
	for option, value := range l.options {
		if key, ok := strings.CutPrefix(option, "extension_"); ok {
			s.extensions[key] = value
		}
	}
	return oauth.Oauth(s.auth), nil
}

// verbatimAuth undoes the library's URL-encoding of the client's id and secret, which Kafka does only on request.
type verbatimAuth struct {
	next       http.RoundTripper
	id, secret string
}

func (a verbatimAuth) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.SetBasicAuth(a.id, a.secret)
	return a.next.RoundTrip(req)
}

// auth returns a token, and a new one if it is time. The old one serves until it expires, should the URL be down.
func (s *tokenSource) auth(ctx context.Context) (oauth.Auth, error) {
	if err := s.mu.lock(ctx); err != nil {
		return oauth.Auth{}, err
	}
	defer s.mu.unlock()
	if !time.Now().Before(s.renewAt) {
		if s.failure = s.renew(ctx); s.failure != nil && ctx.Err() == nil {
			s.renewAt = time.Now().Add(retryPause)
		}
	}
	if s.failure != nil && !time.Now().Before(s.expires) {
		return oauth.Auth{}, s.failure
	}
	return oauth.Auth{Token: s.token, Extensions: s.extensions}, nil
}

func (s *tokenSource) renew(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, oauth2.HTTPClient, s.http), s.settings.ReadTimeout)
	defer cancel()
	now := time.Now()
	token, err := s.grant.Token(ctx)
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok { // Its text has the body, which may repeat the secret.
		return fmt.Errorf("%s answered HTTP %d %.40s", s.grant.TokenURL, refusal.Response.StatusCode,
			strings.ReplaceAll(refusal.ErrorCode, s.grant.ClientSecret, ""))
	}
	if err != nil {
		return fmt.Errorf("get a token: %w", err)
	}
	s.token = token.AccessToken
	s.expires = cmp.Or(token.Expiry, now.Add(defaultTokenLife))
	var claims jwt.RegisteredClaims
	if _, _, err := jwt.NewParser().ParseUnverified(s.token, &claims); err == nil && claims.ExpiresAt != nil {
		s.expires = claims.ExpiresAt.Time // It is what the broker goes by.
	}
	s.renewAt = now.Add(renewAfter(s.settings, s.expires.Sub(now), rand.Float64()))
	return nil
}

// renewAfter is how long a token with some life is used, given a random number from 0 to 1.
func renewAfter(settings tokenSourceSettings, life time.Duration, random float64) time.Duration {
	share := min(1, settings.WindowFactor+random*settings.WindowJitter)
	after := time.Duration(share * float64(life))
	if settings.MinPeriod+settings.Buffer <= life {
		return min(max(after, settings.MinPeriod), life-settings.Buffer)
	}
	return after
}
