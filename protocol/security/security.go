// Package security decides how a client protects its connections. Only PLAINTEXT is supported, and a
// setting that asks for more is refused rather than ignored. No error quotes a secret.
//
// The package exists for kmirror's promised Go API and may change.
package security

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// CheckClient refuses the first of a client's settings that asks for TLS, SASL or a secret from elsewhere.
func CheckClient(settings map[string]string) error {
	if p, set := settings["security.protocol"]; set && !strings.EqualFold(strings.TrimSpace(p), "PLAINTEXT") {
		return fmt.Errorf("security.protocol=%.20s is not supported: kmirror connects only in PLAINTEXT", strings.TrimSpace(p))
	}
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		if strings.HasPrefix(name, "ssl.") || strings.HasPrefix(name, "sasl.") || strings.HasPrefix(name, "config.providers") {
			return fmt.Errorf("%s is not supported: kmirror connects only in PLAINTEXT, without credentials", name)
		}
	}
	if servers := strings.ToUpper(settings["bootstrap.servers"]); strings.Contains(servers, "SSL://") || strings.Contains(servers, "SASL_PLAINTEXT://") {
		return fmt.Errorf("bootstrap.servers names a listener with TLS or SASL: kmirror connects only in PLAINTEXT")
	}
	return nil
}
