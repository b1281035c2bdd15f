package intent

// A mirror's secrets are in its metadata entry, and so in the Raft log and its snapshots. They are encrypted there with
// password.encoder.secret. Only an earlier release has stored credentials without it.

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

// A vault encrypts and decrypts mirrors' secrets, and guards where they may be sent.
type vault struct {
	host              *broker.Host
	schema            *props.Schema
	allowedURLs       []string
	allowedIdentities []string
	// sealer and oldSealer derive their key at first use, when the cluster has an id. They give nil if the broker has no such secret.
	sealer, oldSealer func() (*security.Sealer, error)
	warnUnencrypted   sync.Once
}

func newVault(host *broker.Host, schema *props.Schema) *vault {
	settings := host.Settings()
	sealerFor := func(secret string) func() (*security.Sealer, error) {
		return sync.OnceValues(func() (*security.Sealer, error) {
			if secret == "" {
				return nil, nil
			}
			return security.NewSealer(secret, host.Image().ClusterID)
		})
	}
	return &vault{
		host:              host,
		schema:            schema,
		allowedURLs:       settings.List(urlsSetting),
		allowedIdentities: settings.List(identitiesSetting),
		sealer:            sealerFor(settings.String(secretSetting)),
		oldSealer:         sealerFor(settings.String(oldSecretSetting)),
	}
}

// secretsIn returns those of a mirror's settings that are secret.
func (v *vault) secretsIn(settings map[string]string) map[string]string {
	secrets := maps.Clone(settings)
	maps.DeleteFunc(secrets, func(name, _ string) bool {
		def, _ := v.schema.Lookup(name)
		return def.Type != props.Password
	})
	return secrets
}

// isCredential reports whether a setting proves who the mirror is. The other secret ones are hidden only because Kafka hides them.
func (v *vault) isCredential(name string) bool {
	switch name {
	case "ssl.truststore.certificates", "ssl.truststore.password", "ssl.keystore.certificate.chain", tokenRootsSetting, krb5Setting:
		return false
	}
	def, _ := v.schema.Lookup(name)
	return def.Type == props.Password
}

// credentialsIn names, in order, the credentials that settings give.
func (v *vault) credentialsIn(settings map[string]string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(settings)), func(name string) bool {
		return !v.isCredential(name) || strings.TrimSpace(settings[name]) == ""
	})
}

// requireSealer refuses settings with credentials that this broker could not encrypt.
func (v *vault) requireSealer(settings map[string]string) error {
	credentials := v.credentialsIn(settings)
	if len(credentials) == 0 {
		return nil
	}
	if sealer, err := v.sealer(); sealer != nil || err != nil {
		return err
	}
	const format = "broker %d would store %s unencrypted; put this line in every broker's server.properties, with the same long " +
		"random text in each, and restart it: %s=<random text>"
	return protocol.Errorf(kerr.PolicyViolation, format, v.host.ID(), strings.Join(credentials, ", "), secretSetting)
}

// requireGivenAgain refuses an edit that would send a stored credential to another place, or send it less safely. Whoever may alter
// a mirror could otherwise learn its password. Next are the settings after the edit.
func (v *vault) requireGivenAgain(m *Mirror, edit metadata.Edit, next map[string]string) error {
	kept := slices.DeleteFunc(v.credentialsIn(next), func(name string) bool {
		_, given := edit.Set[name]
		return given
	})
	changed := routeChanges(v.schema.Values(m.Entry.Settings), v.schema.Values(next))
	if len(kept) == 0 || len(changed) == 0 {
		return nil
	}
	const format = "a change of %s could give the mirror's secrets to someone else; give %s again with it, or --alter with --mirror-config"
	return protocol.Errorf(kerr.PolicyViolation, format, strings.Join(changed, ", "), strings.Join(kept, ", "))
}

// routeChanges names the settings that differ, among those that decide who gets to see a credential.
func routeChanges(old, next props.Values) (changed []string) {
	if old.String("security.protocol") == "PLAINTEXT" && next.String("security.protocol") == "PLAINTEXT" {
		return nil // No credential is used, and turning one on is a change of protocol.
	}
	oldAddresses, _ := props.HostPorts(old.String("bootstrap.servers"))
	nextAddresses, _ := props.HostPorts(next.String("bootstrap.servers"))
	if slices.ContainsFunc(nextAddresses, func(address string) bool { return !slices.Contains(oldAddresses, address) }) {
		changed = append(changed, "bootstrap.servers")
	}
	for _, name := range []string{
		"security.protocol", "sasl.mechanism", security.TokenURLSetting,
		"ssl.endpoint.identification.algorithm", "ssl.truststore.certificates", tokenRootsSetting, krb5Setting,
	} {
		if old.String(name) != next.String(name) {
			changed = append(changed, name)
		}
	}
	return changed
}

// seal returns an entry as it is stored. The names of its secrets stay readable.
func (v *vault) seal(mirror string, entry MirrorEntry) ([]byte, error) {
	entry.Sealed = nil
	secrets := v.secretsIn(entry.Settings)
	if len(secrets) == 0 {
		return stored.Encode(entry), nil
	}
	sealer, err := v.sealer()
	if err != nil {
		return nil, err
	}
	if sealer != nil {
		entry.Sealed = sealer.Seal(stored.Encode(secrets), mirror)
		entry.Settings = maps.Clone(entry.Settings)
		for setting := range secrets {
			entry.Settings[setting] = ""
		}
	}
	return stored.Encode(entry), nil
}

// unseal puts the secrets into the settings of an entry that has just been decoded.
func (v *vault) unseal(mirror string, entry *MirrorEntry) error {
	if entry.Sealed == nil {
		if len(v.credentialsIn(entry.Settings)) > 0 {
			const warning = "a mirror's secrets are stored unencrypted until every broker has the same " + secretSetting
			v.warnUnencrypted.Do(func() { v.host.Logger().Warn(warning, "mirror", mirror) })
		}
		return nil
	}
	var failure error
	for _, derive := range []func() (*security.Sealer, error){v.sealer, v.oldSealer} {
		sealer, err := derive()
		if sealer != nil {
			var secrets []byte
			if secrets, err = sealer.Open(entry.Sealed, mirror); err == nil {
				return json.Unmarshal(secrets, &entry.Settings)
			}
		}
		failure = cmp.Or(failure, err)
	}
	const format = "broker %d cannot decrypt the secrets of mirror %q (%w); " +
		"give it the cluster's %s, or --alter the mirror with its --mirror-config"
	return fmt.Errorf(format, v.host.ID(), mirror, cmp.Or(failure, errors.New("it has no secret")), secretSetting)
}

// requireSecrets refuses an edit that would keep a secret which this broker cannot read, and so lose it.
func (v *vault) requireSecrets(m *Mirror, edit metadata.Edit) error {
	if m.secretsErr == nil || edit.Replace {
		return nil
	}
	for setting := range v.secretsIn(m.Entry.Settings) {
		if _, set := edit.Set[setting]; !set && !slices.Contains(edit.Delete, setting) {
			return protocol.Errorf(kerr.InvalidConfig, "%w", m.secretsErr)
		}
	}
	return nil
}

// checkAllowed refuses settings that would use more of this broker than its own file allows.
func (v *vault) checkAllowed(settings map[string]string) error {
	return cmp.Or(v.checkURL(settings), v.checkIdentities(settings))
}

// checkIdentities keeps whoever may alter a mirror from acting as this machine in AWS.
func (v *vault) checkIdentities(settings map[string]string) error {
	allowed := func(name string) bool { return slices.Contains(v.allowedIdentities, name) }
	missing := slices.DeleteFunc(security.AWSIdentities(settings), allowed)
	if len(missing) == 0 {
		return nil
	}
	const format = "broker %d may not lend a mirror its AWS identity; give the mirror keys of its own, " +
		"or put this line in every broker's server.properties and restart it: %s=%s"
	wanted := strings.Join(slices.Concat(v.allowedIdentities, missing), ",")
	return protocol.Errorf(kerr.PolicyViolation, format, v.host.ID(), identitiesSetting, wanted)
}

// checkURL refuses a token URL that this broker's own file does not list, so that no request can make the broker call what it likes.
func (v *vault) checkURL(settings map[string]string) error {
	url := settings[security.TokenURLSetting]
	if url == "" || slices.Contains(v.allowedURLs, url) {
		return nil
	}
	const format = "broker %d may not call this %s; put this line in every broker's server.properties and restart it: %s=%s"
	withURL := strings.Join(slices.Concat(v.allowedURLs, []string{url}), ",")
	return protocol.Errorf(kerr.PolicyViolation, format, v.host.ID(), security.TokenURLSetting, urlsSetting, withURL)
}
