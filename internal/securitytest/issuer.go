package securitytest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
)

// ClientSecret is the secret of every client of an Issuer. URL-encoding would change it.
const ClientSecret = "s3cret+/="

// An Issuer is an OAuth server on loopback, whose tokens are for the audience "kafka" and name the client as their subject.
type Issuer struct {
	TokenURL, JWKSURL string
	// Issued counts the tokens that TokenURL has given out.
	Issued atomic.Int64
	key    *ecdsa.PrivateKey
	id     string
}

// NewIssuer starts an issuer of tokens with some life.
func NewIssuer(t testing.TB, life time.Duration) *Issuer {
	i := &Issuer{key: must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), id: rand.Text()}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /jwks", func(w http.ResponseWriter, _ *http.Request) {
		point := must(i.key.PublicKey.Bytes())
		encode := base64.RawURLEncoding.EncodeToString
		fmt.Fprintf(w, `{"keys":[{"kty":"EC","crv":"P-256","use":"sig","alg":"ES256","kid":%q,"x":%q,"y":%q}]}`,
			i.id, encode(point[1:33]), encode(point[33:]))
	})
	mux.HandleFunc("POST /token", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		client, secret, _ := r.BasicAuth()
		if secret != ClientSecret || r.FormValue("grant_type") != "client_credentials" {
			w.WriteHeader(http.StatusUnauthorized)
			_ = json.NewEncoder(w).Encode(map[string]string{"error": "invalid_client", "error_description": "wrong secret " + secret})
			return
		}
		i.Issued.Add(1)
		token := i.Sign(jwt.MapClaims{"sub": client, "aud": "kafka", "iat": time.Now().Unix(), "exp": time.Now().Add(life).Unix()})
		_ = json.NewEncoder(w).Encode(map[string]any{"access_token": token, "token_type": "Bearer", "expires_in": int(life.Seconds())})
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	i.TokenURL, i.JWKSURL = server.URL+"/token", server.URL+"/jwks"
	return i
}

// Sign returns a token with any claims.
func (i *Issuer) Sign(claims jwt.MapClaims) string {
	token := jwt.NewWithClaims(jwt.SigningMethodES256, claims)
	token.Header["kid"] = i.id
	return must(token.SignedString(i.key))
}
