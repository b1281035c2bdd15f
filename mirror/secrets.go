package mirror

// A mirror's secrets are in its metadata entry, and so in the Raft log and its snapshots. They are encrypted
// there if the brokers have password.encoder.secret.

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

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

const (
	secretSetting    = "password.encoder.secret"
	oldSecretSetting = "password.encoder.old.secret"
	urlsSetting      = "mirror.allowed.urls"
)

// secretDefs are not dynamic: what they guard against includes those who can alter settings over the wire.
func secretDefs() []props.Def {
	return []props.Def{
		{Name: secretSetting, Type: props.Password, Doc: "Encrypts mirrors' secrets in the metadata. All brokers need the same."},
		{Name: oldSecretSetting, Type: props.Password, Doc: "Decrypts the secrets of mirrors that have not been altered since the secret changed."},
		{Name: urlsSetting, Type: props.List, Doc: "The token URLs that mirrors may call."},
	}
}

// A vault holds the keys that a broker's secrets give, each derived at its first use.
type vault struct {
	mu      sync.Mutex
	sealers map[string]*security.Sealer // By setting.
	warned  sync.Once
}

// sealer returns nil if the setting is empty.
func (e *Extension) sealer(setting string) (s *security.Sealer, err error) {
	e.vault.mu.Lock()
	defer e.vault.mu.Unlock()
	secret := e.host.Settings().String(setting)
	if s = e.vault.sealers[setting]; s == nil && secret != "" {
		s, err = security.NewSealer(secret, e.host.Image().ClusterID)
		e.vault.sealers[setting] = s
	}
	return s, err
}

// secretsIn returns those of a mirror's settings that are secret.
func (e *Extension) secretsIn(settings map[string]string) map[string]string {
	secrets := maps.Clone(settings)
	maps.DeleteFunc(secrets, func(name, _ string) bool { d, _ := e.schema.Lookup(name); return d.Type != props.Password })
	return secrets
}

// seal returns an entry as it is stored. The names of its secrets stay readable.
func (e *Extension) seal(name string, entry mirrorEntry) ([]byte, error) {
	entry.Sealed = nil
	secrets := e.secretsIn(entry.Settings)
	if len(secrets) == 0 {
		return encode(entry), nil
	}
	s, err := e.sealer(secretSetting)
	if s != nil {
		entry.Settings, entry.Sealed = maps.Clone(entry.Settings), s.Seal(encode(secrets), name)
		for setting := range secrets {
			entry.Settings[setting] = ""
		}
	}
	return encode(entry), err
}

// unseal puts the secrets into the settings of an entry that has just been decoded.
func (e *Extension) unseal(name string, entry *mirrorEntry) error {
	if entry.Sealed == nil {
		if len(e.secretsIn(entry.Settings)) > 0 {
			e.vault.warned.Do(func() {
				e.log.Warn("a mirror's secrets are stored unencrypted; set "+secretSetting+" on every broker, and then alter the mirror", "mirror", name)
			})
		}
		return nil
	}
	var failure error
	for _, setting := range []string{secretSetting, oldSecretSetting} {
		s, err := e.sealer(setting)
		if s != nil {
			var data []byte
			if data, err = s.Open(entry.Sealed, name); err == nil {
				return json.Unmarshal(data, &entry.Settings)
			}
		}
		failure = cmp.Or(failure, err)
	}
	return fmt.Errorf("broker %d cannot decrypt the secrets of mirror %q (%w); give it the cluster's %s, or --alter the mirror with its --mirror-config",
		e.host.ID(), name, cmp.Or(failure, errors.New("it has no secret")), secretSetting)
}

// requireSecrets refuses an alteration that would keep a secret which this broker cannot read, and so lose it.
func (e *Extension) requireSecrets(m *mirror, replaced func(setting string) bool) error {
	for setting := range e.secretsIn(m.Settings) {
		if m.sealed != nil && !replaced(setting) {
			return protocol.Errorf(kerr.InvalidConfig, "%w", m.sealed)
		}
	}
	return nil
}

// checkURL refuses a token URL that this broker's own file does not list.
func (e *Extension) checkURL(settings map[string]string) error {
	url, allowed := settings[security.TokenURLSetting], e.host.Settings().List(urlsSetting)
	if url == "" || slices.Contains(allowed, url) {
		return nil
	}
	return protocol.Errorf(kerr.PolicyViolation, "broker %d may not call this %s; put this line in every broker's server.properties and restart it: %s=%s",
		e.host.ID(), security.TokenURLSetting, urlsSetting, strings.Join(append(allowed, url), ","))
}

// accept is checkSettings for settings that have come over the wire, which may not make the broker call what it likes.
func (e *Extension) accept(given map[string]string) (kept map[string]string, warnings []string, err error) {
	if kept, warnings, err = checkSettings(e.schema, given); err == nil {
		err = e.checkURL(kept)
	}
	return kept, warnings, err
}
