package security

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jcmturner/gokrb5/v8/config"
)

// parseKrb5Conf passes over the defaults that make no difference to a login with a keytab. The library would refuse values
// of theirs that MIT Kerberos and Java take, such as dns_canonicalize_hostname = fallback.
func parseKrb5Conf(text string) (*config.Config, error) {
	used := []string{
		"default_realm", "dns_lookup_kdc", "udp_preference_limit", "clockskew", "canonicalize",
		"allow_weak_crypto", "default_tgs_enctypes", "default_tkt_enctypes", "permitted_enctypes",
	}
	var kept strings.Builder
	section := ""
	for line := range strings.Lines(strings.TrimPrefix(text, "\uFEFF")) {
		trimmed := strings.TrimSpace(line)
		name, _, _ := strings.Cut(trimmed, "=")
		if strings.HasPrefix(trimmed, "[") {
			section = trimmed
		} else if strings.HasPrefix(section, "[libdefaults]") && !slices.Contains(used, strings.ToLower(strings.TrimSpace(name))) {
			continue
		}
		kept.WriteString(line)
	}
	conf, err := config.NewFromString(kept.String())
	if err != nil && !errors.As(err, new(config.UnsupportedDirective)) {
		return nil, fmt.Errorf("krb5.conf: %w", err)
	}
	return conf, nil
}
