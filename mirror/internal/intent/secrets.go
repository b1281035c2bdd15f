package intent

// A mirror's secrets are in its metadata entry, and so in the Raft log and its snapshots. They are encrypted there if the brokers
// have password.encoder.secret.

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
	host        *broker.Host
	schema      *props.Schema
	allowedURLs []string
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
		host:        host,
		schema:      schema,
		allowedURLs: settings.List(urlsSetting),
		sealer:      sealerFor(settings.String(secretSetting)),
		oldSealer:   sealerFor(settings.String(oldSecretSetting)),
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
		if len(v.secretsIn(entry.Settings)) > 0 {
			const warning = "a mirror's secrets are stored unencrypted; set " + secretSetting + " on every broker, and then alter the mirror"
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
