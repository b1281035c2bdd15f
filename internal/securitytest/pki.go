// Package securitytest makes certificates, stores and tokens for tests.
//
// It exists for kmirror's own tests.
package securitytest

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"math/big"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	keystore "github.com/pavlo-v-chernykh/keystore-go/v4"
	"software.sslmate.com/src/go-pkcs12"
)

// An Identity is a key and its certificate.
type Identity struct {
	Key         *ecdsa.PrivateKey
	Certificate *x509.Certificate
	t           testing.TB
	issuer      *Identity // Nil for an authority.
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// NewAuthority returns a root.
func NewAuthority(t testing.TB) *Identity {
	return issue(t, nil, &x509.Certificate{Subject: pkix.Name{CommonName: "Root " + rand.Text()}, NotAfter: time.Now().AddDate(1, 0, 0),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign})
}

// Issue returns an identity with the subject CN=name,O=test, for 127.0.0.1, whose template edits may change.
func (ca *Identity) Issue(name string, edits ...func(*x509.Certificate)) *Identity {
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name, Organization: []string{"test"}},
		NotAfter: time.Now().AddDate(0, 1, 0), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	for _, edit := range edits {
		edit(template)
	}
	return issue(ca.t, ca, template)
}

// Expired is an edit for Issue.
func Expired(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) }

func issue(t testing.TB, issuer *Identity, template *x509.Certificate) *Identity {
	id := &Identity{Key: must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), Certificate: template, t: t, issuer: issuer}
	template.NotBefore = time.Now().AddDate(0, 0, -1)
	if issuer == nil {
		issuer = id
	}
	der := must(x509.CreateCertificate(rand.Reader, template, issuer.Certificate, id.Key.Public(), issuer.Key))
	id.Certificate = must(x509.ParseCertificate(der))
	return id
}

// NegativeSerial returns the DER of a root whose serial number is below zero, as some old authorities have.
func NegativeSerial(t testing.TB) []byte {
	serial := bytes.Repeat([]byte{0x42}, 8)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "Old"}, NotAfter: time.Now(), SerialNumber: new(big.Int).SetBytes(serial)}
	der := issue(t, nil, template).Certificate.Raw
	der[bytes.Index(der, serial)] |= 0x80 // Nobody checks a root's own signature.
	return der
}

// CertificatePEM is the certificate alone.
func (id *Identity) CertificatePEM() string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: id.Certificate.Raw}))
}

// KeyPEM is the key in PKCS #8.
func (id *Identity) KeyPEM() string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(id.Key))}))
}

// Store writes a store of type JKS, PKCS12 or PEM, and returns its path: a trust store
// for an authority, and a key store for anyone else. PEM has no password.
func (id *Identity) Store(storeType, password string) string {
	data := []byte(id.CertificatePEM())
	switch {
	case storeType == "JKS":
		data = id.jks([]byte(password))
	case storeType == "PKCS12" && id.issuer == nil:
		data = must(pkcs12.Modern2023.EncodeTrustStore([]*x509.Certificate{id.Certificate}, password))
	case storeType == "PKCS12":
		data = must(pkcs12.Modern2023.Encode(id.Key, id.Certificate, []*x509.Certificate{id.issuer.Certificate}, password))
	case id.issuer != nil:
		data = append(data, id.KeyPEM()...)
	}
	return WriteFile(id.t, "store.jks", data)
}

func (id *Identity) jks(password []byte) []byte {
	ks := keystore.New()
	c := keystore.Certificate{Type: "X.509", Content: id.Certificate.Raw}
	err := ks.SetTrustedCertificateEntry("entry", keystore.TrustedCertificateEntry{Certificate: c})
	if id.issuer != nil {
		err = ks.SetPrivateKeyEntry("entry", keystore.PrivateKeyEntry{
			PrivateKey: must(x509.MarshalPKCS8PrivateKey(id.Key)), CertificateChain: []keystore.Certificate{c}}, password)
	}
	var out bytes.Buffer
	if err == nil {
		err = ks.Store(&out, password)
	}
	return must(out.Bytes(), err)
}

// WriteFile writes a file that lasts until the test ends, and returns its path.
func WriteFile(t testing.TB, name string, data []byte) string {
	path := filepath.Join(t.TempDir(), name)
	return must(path, os.WriteFile(path, data, 0o600))
}

// Login is a value for sasl.jaas.config. The module is Plain, Scram or OAuthBearer.
func Login(module, options string) string {
	packages := map[string]string{"Plain": "plain", "Scram": "scram", "OAuthBearer": "oauthbearer"}
	return "org.apache.kafka.common.security." + packages[module] + "." + module + "LoginModule required " + options + ";"
}
