package security

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

// An Endpoint is one listener name in a broker's settings.
type Endpoint struct {
	Name, Protocol string
	// Settings are all of the broker's, which have passed [ListenerDefs].
	Settings map[string]string
	Dialer   protocol.Dialer // For the JWKS and token URLs.
	Logger   *slog.Logger
}

// BaseName returns the setting that a name such as listener.name.inside.plain.sasl.jaas.config overrides, with the listener's name.
func BaseName(name string) (listener, base string, ok bool) {
	rest, ok := strings.CutPrefix(name, "listener.name.")
	listener, base, _ = strings.Cut(rest, ".")
	mechanism, after, _ := strings.Cut(base, ".")
	if slices.Contains([]string{plainName, scram256Name, scram512Name, bearerName, kerberosName}, strings.ToUpper(mechanism)) {
		base = after
	}
	return strings.ToUpper(listener), base, ok
}

// under returns the settings with a prefix, in any case, without it.
func (e Endpoint) under(parts ...string) map[string]string {
	prefix := strings.ToLower("listener.name." + strings.Join(parts, ".") + ".")
	found := map[string]string{}
	for name, value := range e.Settings {
		if base, ok := strings.CutPrefix(strings.ToLower(name), prefix); ok {
			found[base] = value
		}
	}
	return found
}

// endpointSchema has a client's settings too, since a broker is also a client of the same listener on other brokers.
func endpointSchema() *props.Schema { return props.NewSchema(ClientDefs(), ListenerDefs()) }

// values layers the settings of one mechanism, if it is not empty, over the listener's, and those over the broker's.
func (e Endpoint) values(mechanism string) props.Values {
	return endpointSchema().Values(e.under(e.Name, mechanism), e.under(e.Name), e.Settings)
}

// loginValues is values with the files that the JAAS options name read in, and the login.
func (e Endpoint) loginValues(mechanism string) (props.Values, login, error) {
	schema := endpointSchema()
	own := e.under(e.Name, mechanism)
	v := schema.Values(own, e.under(e.Name), e.Settings)
	l, err := loginFor(mechanism, props.Decode[loginSettings](v).JAAS)
	if err == nil {
		err = errors.Join(inlineTokenRoots(schema, l, own), inlineKerberos(v, l, own))
	}
	return v, l, err
}

// Client returns how this broker connects to the endpoint on others: with the listener's own stores,
// and with its JAAS options for the mechanism that a setting names.
func (e Endpoint) Client(mechanismSetting string) (c *Client, err error) {
	c = &Client{}
	v := e.values("")
	if usesTLS(e.Protocol) {
		if c.keyring, err = newKeyring(newLoader(v), e.Logger); err == nil {
			err = c.useTLS(props.Decode[tlsSettings](v))
		}
	}
	if err == nil && usesSASL(e.Protocol) {
		enabled := props.Decode[listenerSettings](v).Mechanisms
		name := cmp.Or(append([]string{v.String(mechanismSetting)}, enabled...)...)
		if name == "" {
			err = fmt.Errorf("%s is not set", mechanismSetting)
		} else if v, _, err = e.loginValues(name); err == nil {
			c.mechanism, err = newMechanism(name, v, e.Dialer)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("connect to other nodes' %s listeners: %w", e.Name, err)
	}
	return c, nil
}
