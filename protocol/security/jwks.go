package security

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"time"

	"github.com/MicahParks/keyfunc/v3"
	"github.com/golang-jwt/jwt/v5"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

const (
	jwksSetting = "sasl.oauthbearer.jwks.endpoint.url"
	// maxJWKSBytes is room for several hundred keys.
	maxJWKSBytes = 1 << 20
)

// A tokenChecker checks OAuth tokens against the keys of a JWKS.
type tokenChecker struct {
	settings tokenCheckerSettings
	url      *url.URL
	http     *http.Client
	parser   *jwt.Parser

	mu      contextMutex    // Guards the fields below, and is held while the JWKS is read.
	keys    keyfunc.Keyfunc // The last that could be read, or nil.
	fetched time.Time       // When keys were read.
	tried   time.Time       // When the last attempt to read them ended.
	failure error           // Of that attempt.
}

func newTokenChecker(settings tokenCheckerSettings, dialer protocol.Dialer) (c *tokenChecker, err error) {
	c = &tokenChecker{settings: settings, mu: newContextMutex()}
	c.url, err = url.Parse(settings.URL)
	if err != nil || c.url.Scheme != "https" && c.url.Scheme != "http" && c.url.Scheme != "file" {
		return nil, fmt.Errorf("OAUTHBEARER needs %s, as an https, http or file URL: unsigned tokens are never taken", jwksSetting)
	}
	options := []jwt.ParserOption{
		// Only public-key algorithms: a JWKS is no secret, so anyone could compute an HMAC from it.
		jwt.WithValidMethods([]string{"RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"}),
		jwt.WithExpirationRequired(),
		jwt.WithLeeway(settings.ClockSkew),
		jwt.WithIssuer(settings.Issuer),
	}
	if len(settings.Audiences) > 0 {
		options = append(options, jwt.WithAudience(settings.Audiences...))
	}
	c.parser = jwt.NewParser(options...)
	c.http, err = httpClient(settings.TrustedPEM, dialer)
	return c, err
}

var bearerMessage = regexp.MustCompile(`^[ny],(?:a=([^,]*))?,\x01(?:[^\x01]*\x01)*?auth=(?i:bearer) +([^\x01]+)\x01`)

func (c *tokenChecker) step(ctx context.Context, a *Attempt, message []byte) ([]byte, error) {
	m := bearerMessage.FindStringSubmatch(string(message))
	if m == nil {
		return nil, errors.New("the OAUTHBEARER message is malformed")
	}
	claims := jwt.MapClaims{}
	_, err := c.parser.ParseWithClaims(m[2], claims, func(token *jwt.Token) (any, error) { return c.key(ctx, token) })
	if err != nil {
		return nil, err
	}
	claim := c.settings.SubjectClaim
	a.user, _ = claims[claim].(string)
	switch {
	case a.user == "":
		return nil, fmt.Errorf("the token has no %s claim", claim)
	case m[1] != "" && m[1] != a.user:
		return nil, errImpersonation
	case claims["aud"] != nil && len(c.settings.Audiences) == 0:
		return nil, errors.New("the token is for an audience, and sasl.oauthbearer.expected.audience is not set")
	}
	expires, _ := claims.GetExpirationTime() // The parser has required it.
	if a.expires = expires.Time; time.Until(a.expires) < time.Second {
		a.expires = a.expires.Add(c.settings.ClockSkew)
	}
	return nil, nil
}

// key finds a token's key. It reads the JWKS again when that is old or lacks the key, but not more often than retryPause.
func (c *tokenChecker) key(ctx context.Context, token *jwt.Token) (key any, err error) {
	if c.mu.lock(ctx) != nil {
		return nil, ErrUndecided
	}
	defer c.mu.unlock()
	if c.keys != nil && time.Since(c.fetched) < c.settings.Refresh {
		if key, err = c.keys.Keyfunc(token); err == nil {
			return key, nil
		}
	}
	if time.Since(c.tried) >= retryPause {
		c.failure = c.fetch(ctx)
		c.tried = time.Now()
	}
	if c.keys != nil {
		if key, err = c.keys.Keyfunc(token); err == nil {
			return key, nil
		}
	}
	if c.failure != nil {
		return nil, fmt.Errorf("%w: read %s: %w", ErrUndecided, jwksSetting, c.failure)
	}
	return nil, errors.New("the JWKS has no key for it")
}

func (c *tokenChecker) fetch(ctx context.Context) error {
	data, err := c.read(ctx)
	if err != nil {
		return err
	}
	keys, err := keyfunc.NewJWKSetJSON(data)
	if err == nil {
		c.keys = keys
		c.fetched = time.Now()
	}
	return err
}

func (c *tokenChecker) read(ctx context.Context) ([]byte, error) {
	if c.url.Scheme == "file" {
		return props.ReadFile(c.url.Path + c.url.Opaque)
	}
	ctx, cancel := context.WithTimeout(ctx, c.settings.ReadTimeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, c.url.String(), nil)
	if err != nil {
		return nil, err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("HTTP %d", resp.StatusCode)
	}
	return io.ReadAll(io.LimitReader(resp.Body, maxJWKSBytes))
}
