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
	if certificates, err := pkcs12.DecodeTrustStore(data, password); err == nil {
		return store{certificates: certificates}, nil
	}
	key, leaf, others, err := pkcs12.DecodeChain(data, password)
	if errors.Is(err, pkcs12.ErrIncorrectPassword) {
		return store{}, errStorePassword
	} else if err != nil {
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
	if err := ks.Load(bytes.NewReader(data), []byte(password)); err != nil && !strings.Contains(err.Error(), "invalid digest") {
		return s, fmt.Errorf("it is a damaged JKS store: %w", err)
	} else if err != nil && password != "" {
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
		} else if s.key != nil {
			return s, errors.New("it holds several private keys; keep only the one to use")
		}
		entry, keyErr := ks.GetPrivateKeyEntry(alias, []byte(keyPassword))
		if keyErr != nil {
			return s, errKeyPassword
		} else if s.key, keyErr = parseKey(entry.PrivateKey); keyErr != nil {
			return s, keyErr
		}
	}
	return s, err
}

// A loader reads the stores that settings give inline or name.
type loader struct {
	props.Values
	read func(path string) ([]byte, error)
}

// open reads the first of an inline setting and some paths that is set. With none, the store is empty and has no source.
func (l loader) open(password, keyPassword string, wantKey bool, inline string, paths ...string) (s store, source string, err error) {
	if text := l.String(inline); text != "" {
		s, err = readPEM([]byte(text), keyPassword, wantKey)
		source = inline
	}
	for _, name := range paths {
		path := l.String(name)
		if path == "" {
			continue
		} else if source != "" {
			return s, source, fmt.Errorf("%s and %s are both set; remove one", source, name)
		}
		source = name + "=" + path
		var data []byte
		if data, err = l.read(path); err == nil {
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
	s, source, err := l.open(l.String("ssl.truststore.password"), "", false, "ssl.truststore.certificates", "ssl.truststore.location")
	if err == nil && source != "" && len(s.certificates) == 0 {
		err = fmt.Errorf("%s holds no certificate", source)
	}
	return s.certificates, err
}

// identity returns the private key, with its certificate and then those that issued it. It is empty if the settings give none.
func (l loader) identity() (store, error) {
	password := l.String("ssl.keystore.password")
	s, source, err := l.open(password, cmp.Or(l.String("ssl.key.password"), password), true, "ssl.keystore.key", "ssl.keystore.location", "ssl.key.location")
	chain, chainSource, chainErr := l.open("", "", false, "ssl.keystore.certificate.chain", "ssl.certificate.location")
	if err = cmp.Or(err, chainErr); err != nil || source+chainSource == "" {
		return store{}, err
	} else if s.key == nil {
		return store{}, fmt.Errorf("%s comes with no private key", cmp.Or(source, chainSource))
	}
	all := slices.Concat(chain.certificates, s.certificates)
	s.certificates = nil
	for next := func(c *x509.Certificate) bool {
		return s.key.Public().(interface{ Equal(crypto.PublicKey) bool }).Equal(c.PublicKey)
	}; ; {
		i := slices.IndexFunc(all, next)
		if i < 0 {
			break
		}
		last := all[i]
		s.certificates, all = append(s.certificates, last), slices.DeleteFunc(all, last.Equal)
		next = func(c *x509.Certificate) bool { return bytes.Equal(c.RawSubject, last.RawIssuer) }
	}
	if len(s.certificates) == 0 {
		return store{}, fmt.Errorf("no certificate was given for the private key in %s", source)
	}
	return s, nil
}
