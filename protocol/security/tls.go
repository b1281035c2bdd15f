package security

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/protocol/props"
)

// reloadInterval is the least time between two looks at a store's file.
const reloadInterval = time.Second

// keys are what one end of a TLS connection shows and trusts.
type keys struct {
	identity *tls.Certificate // Nil if it shows nothing.
	roots    *x509.CertPool   // Nil for the system's.
}

func (l loader) keys() (k keys, err error) {
	identity, err := l.identity()
	if err != nil {
		return k, err
	}
	if identity.key != nil {
		k.identity = &tls.Certificate{PrivateKey: identity.key, Leaf: identity.certificates[0]}
	}
	for _, c := range identity.certificates {
		k.identity.Certificate = append(k.identity.Certificate, c.Raw)
	}
	roots, err := l.roots()
	k.roots = poolOf(roots)
	return k, err
}

func poolOf(certificates []*x509.Certificate) (pool *x509.CertPool) {
	if len(certificates) > 0 {
		pool = x509.NewCertPool()
	}
	for _, c := range certificates {
		pool.AddCert(c)
	}
	return pool
}

// A keyring holds keys, and reads them again when one of their files has changed.
type keyring struct {
	loader loader
	logger *slog.Logger

	mu      sync.Mutex // Guards the fields below.
	keys    keys
	files   map[string][]byte // As last read, with nil for one that could not be.
	checked time.Time         // When the files were last compared.
}

func newKeyring(l loader, logger *slog.Logger) (*keyring, error) {
	r := &keyring{loader: l, logger: logger, files: map[string][]byte{}}
	r.loader.read = r.readFile
	return r, r.load()
}

// readFile keeps what it reads, so that current can tell when it changes.
func (r *keyring) readFile(path string) (data []byte, err error) {
	r.files[path], err = props.ReadFile(path)
	return r.files[path], err
}

func (r *keyring) load() error {
	k, err := r.loader.keys()
	if err == nil {
		r.keys = k
	}
	return err
}

// current returns the last keys that could be read: a store that is half replaced must not take a listener down.
func (r *keyring) current() keys {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.checked) < reloadInterval {
		return r.keys
	}
	r.checked = time.Now()
	changed := false
	for path, old := range r.files {
		r.files[path], _ = props.ReadFile(path) // If it fails, load says why.
		changed = changed || !bytes.Equal(old, r.files[path])
	}
	if !changed {
		return r.keys
	}
	if err := r.load(); err != nil {
		r.logger.Warn("keeping the old certificates, since the new ones cannot be read", "error", err)
	} else {
		r.logger.Info("certificates reloaded", "files", slices.Sorted(maps.Keys(r.files)))
	}
	return r.keys
}

// baseTLS returns a configuration with the versions and cipher suites that settings allow.
func baseTLS(settings tlsSettings, server bool) (*tls.Config, error) {
	v12 := slices.Contains(settings.Versions, "TLSv1.2")
	v13 := slices.Contains(settings.Versions, "TLSv1.3") && (server || settings.Protocol != "TLSv1.2")
	if !v12 && !v13 {
		return nil, errors.New("ssl.enabled.protocols and ssl.protocol allow neither TLSv1.2 nor TLSv1.3")
	}
	cfg := &tls.Config{MinVersion: tls.VersionTLS12, MaxVersion: tls.VersionTLS13}
	if names := settings.CipherSuites; len(names) > 0 {
		var for12, for13 bool
		for _, suite := range slices.Concat(tls.CipherSuites(), tls.InsecureCipherSuites()) {
			if slices.Contains(names, suite.Name) {
				cfg.CipherSuites = append(cfg.CipherSuites, suite.ID)
				for12 = for12 || suite.SupportedVersions[0] != tls.VersionTLS13
				for13 = for13 || suite.SupportedVersions[0] == tls.VersionTLS13
			}
		}
		// Go offers and prefers the suites of TLS 1.3 as it sees fit, so those can only be checked afterwards.
		cfg.VerifyConnection = func(state tls.ConnectionState) error {
			if !slices.Contains(cfg.CipherSuites, state.CipherSuite) {
				return fmt.Errorf("%s was agreed, which ssl.cipher.suites does not list", tls.CipherSuiteName(state.CipherSuite))
			}
			return nil
		}
		v12 = v12 && for12
		v13 = v13 && for13
		if !v12 && !v13 {
			return nil, errors.New("ssl.cipher.suites lists no suite that kmirror has for the TLS versions allowed")
		}
		if server && v13 && !slices.Contains(names, "TLS_AES_128_GCM_SHA256") {
			return nil, errors.New("ssl.cipher.suites of a listener must list TLS_AES_128_GCM_SHA256 if it lists any suite of TLSv1.3")
		}
	}
	if !v12 {
		cfg.MinVersion = tls.VersionTLS13
	} else if !v13 {
		cfg.MaxVersion = tls.VersionTLS12
	}
	return cfg, nil
}

// clientTLS returns the configuration for one connection to host.
func clientTLS(base *tls.Config, k keys, host string, checkHost bool) *tls.Config {
	cfg := base.Clone()
	cfg.ServerName = host
	cfg.InsecureSkipVerify = true // VerifyConnection does it, with Java's rules for host names.
	cfg.VerifyConnection = func(state tls.ConnectionState) error {
		if base.VerifyConnection != nil {
			if err := base.VerifyConnection(state); err != nil {
				return err
			}
		}
		leaf := *state.PeerCertificates[0]
		if _, err := leaf.Verify(x509.VerifyOptions{Roots: k.roots, Intermediates: poolOf(state.PeerCertificates[1:])}); err != nil {
			return fmt.Errorf("the broker's certificate (%s) is not trusted: %w", leaf.Subject, err)
		}
		if !checkHost {
			return nil
		}
		if len(leaf.DNSNames) == 0 && net.ParseIP(host) == nil {
			leaf.DNSNames = []string{leaf.Subject.CommonName} // Java still takes it, so many brokers have nothing else.
		}
		return leaf.VerifyHostname(host)
	}
	cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		if k.identity == nil {
			return &tls.Certificate{}, nil
		}
		if leaf := k.identity.Leaf; time.Now().After(leaf.NotAfter) { // A broker would only say that it is unknown.
			return nil, fmt.Errorf("our certificate (%s) expired on %s", leaf.Subject, leaf.NotAfter.Format(time.RFC3339))
		}
		return k.identity, nil
	}
	return cfg
}
