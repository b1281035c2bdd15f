package security

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"

	keystore "github.com/pavlo-v-chernykh/keystore-go/v4"
	"software.sslmate.com/src/go-pkcs12"

	"github.com/kmirror/kmirror/protocol/props"
)

// A store is what a key store or a trust store holds.
type store struct {
	key          crypto.Signer
	certificates []*x509.Certificate
}

func (s *store) add(der []byte) error {
	c, err := x509.ParseCertificate(der)
	if err == nil {
		s.certificates = append(s.certificates, c)
	}
	return err
}

// readStore goes by a store's first bytes rather than its declared type, as Java does: keytool writes PKCS12 into files named .jks.
func readStore(data []byte, password, keyPassword string, wantKey bool) (store, error) {
	switch {
	case bytes.HasPrefix(data, []byte{0xFE, 0xED, 0xFE, 0xED}):
		return readJKS(data, password, keyPassword, wantKey)
	case bytes.Contains(data, []byte("-----BEGIN ")):
		return readPEM(data, keyPassword, wantKey)
	case len(data) == 0 || data[0] != 0x30: // An ASN.1 sequence.
		return store{}, errors.New("it is not a JKS, PKCS12 or PEM store")
	}
	// A store that has no password, as Java's own cacerts, opens in Java with any.
	for _, tried := range []string{password, ""} {
		if certificates, err := pkcs12.DecodeTrustStore(data, tried); err == nil {
			return store{certificates: certificates}, nil
		}
	}
	key, leaf, others, err := pkcs12.DecodeChain(data, password)
	if errors.Is(err, pkcs12.ErrIncorrectPassword) {
		return store{}, errStorePassword
	}
	if err != nil {
		return store{}, fmt.Errorf("it is no PKCS12 store with one key, or with certificates that keytool marked as trusted: %w", err)
	}
	s := store{certificates: append(others, leaf)}
	s.key, err = signer(key)
	return s, err
}

var errStorePassword = errors.New("the store's password is wrong or missing")

func readJKS(data []byte, password, keyPassword string, wantKey bool) (s store, err error) {
	ks := keystore.New(keystore.WithOrderedAliases(), keystore.WithCaseExactAliases())
	// The password only guards against tampering, and Java opens a store without it.
	loadErr := ks.Load(bytes.NewReader(data), []byte(password))
	if loadErr != nil && !strings.Contains(loadErr.Error(), "invalid digest") {
		return s, fmt.Errorf("it is a damaged JKS store: %w", loadErr)
	}
	if loadErr != nil && password != "" {
		return s, errStorePassword
	}
	for _, alias := range ks.Aliases() {
		chain, notKey := ks.GetPrivateKeyEntryCertificateChain(alias)
		if trusted, notTrusted := ks.GetTrustedCertificateEntry(alias); notTrusted == nil {
			chain = append(chain, trusted.Certificate)
		}
		for _, c := range chain {
			err = errors.Join(err, s.add(c.Content))
		}
		if notKey != nil || !wantKey {
			continue
		}
		if s.key != nil {
			return s, errors.New("it holds several private keys; keep only the one to use")
		}
		entry, keyErr := ks.GetPrivateKeyEntry(alias, []byte(keyPassword))
		if keyErr != nil {
			return s, errKeyPassword
		}
		if s.key, keyErr = parseKey(entry.PrivateKey); keyErr != nil {
			return s, keyErr
		}
	}
	return s, err
}

// A loader reads the stores that settings give inline or name.
type loader struct {
	inline storeSettings
	paths  storePaths
	read   func(path string) ([]byte, error)
}

func newLoader(v props.Values) loader {
	return loader{inline: props.Decode[storeSettings](v), paths: props.Decode[storePaths](v), read: props.ReadFile}
}

// A setting is a value, with the name by which errors refer to it.
type setting struct{ name, value string }

// open reads the one of an inline setting and some paths that is set. With none, the store is empty and has no source.
func (l loader) open(password, keyPassword string, wantKey bool, inline setting, paths ...setting) (s store, source string, err error) {
	if inline.value != "" {
		s, err = readPEM([]byte(inline.value), keyPassword, wantKey)
		source = inline.name
	}
	for _, path := range paths {
		if path.value == "" {
			continue
		}
		if source != "" {
			return s, source, fmt.Errorf("%s and %s are both set; remove one", source, path.name)
		}
		source = path.name + "=" + path.value
		var data []byte
		if data, err = l.read(path.value); err == nil {
			s, err = readStore(data, password, keyPassword, wantKey)
		}
	}
	if err != nil {
		err = fmt.Errorf("%s: %w", source, err)
	}
	return s, source, err
}

// roots returns the trusted certificates, or nil if the settings give none.
func (l loader) roots() ([]*x509.Certificate, error) {
	s, source, err := l.open(l.inline.TrustStorePassword, "", false,
		setting{"ssl.truststore.certificates", l.inline.TrustedPEM},
		setting{"ssl.truststore.location", l.paths.TrustStore})
	if err == nil && source != "" && len(s.certificates) == 0 {
		err = fmt.Errorf("%s holds no certificate", source)
	}
	return s.certificates, err
}

// identity returns the private key, with its certificate and then those that issued it. It is empty if the settings give none.
func (l loader) identity() (store, error) {
	password := l.inline.KeyStorePassword
	s, source, err := l.open(password, cmp.Or(l.inline.KeyPassword, password), true,
		setting{"ssl.keystore.key", l.inline.KeyPEM},
		setting{"ssl.keystore.location", l.paths.KeyStore},
		setting{"ssl.key.location", l.paths.Key})
	chain, chainSource, chainErr := l.open("", "", false,
		setting{"ssl.keystore.certificate.chain", l.inline.ChainPEM},
		setting{"ssl.certificate.location", l.paths.Certificate})
	if err = cmp.Or(err, chainErr); err != nil || source+chainSource == "" {
		return store{}, err
	}
	if s.key == nil {
		return store{}, fmt.Errorf("%s comes with no private key", cmp.Or(source, chainSource))
	}
	all := slices.Concat(chain.certificates, s.certificates)
	s.certificates = nil
	// next picks the key's own certificate at first, and then the issuer of the last one picked.
	next := func(c *x509.Certificate) bool {
		return s.key.Public().(interface{ Equal(crypto.PublicKey) bool }).Equal(c.PublicKey)
	}
	for {
		i := slices.IndexFunc(all, next)
		if i < 0 {
			break
		}
		last := all[i]
		s.certificates = append(s.certificates, last)
		all = slices.DeleteFunc(all, last.Equal)
		next = func(c *x509.Certificate) bool { return bytes.Equal(c.RawSubject, last.RawIssuer) }
	}
	if len(s.certificates) == 0 {
		return store{}, fmt.Errorf("no certificate was given for the private key in %s", source)
	}
	return s, nil
}
