package security

import (
	"cmp"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/protocol/props"
)

const (
	// keytabPathSetting is librdkafka's way to name a keytab.
	keytabPathSetting = "sasl.kerberos.keytab"
	// krb5PathSetting is Java's system property.
	krb5PathSetting = "java.security.krb5.conf"
)

// aliases maps librdkafka's names to Kafka's.
func aliases() map[string]string {
	return map[string]string{
		"sasl.mechanisms":                "sasl.mechanism",
		"ssl.ca.location":                "ssl.truststore.location",
		"ssl.ca.pem":                     "ssl.truststore.certificates",
		"ssl.key.pem":                    "ssl.keystore.key",
		"ssl.certificate.pem":            "ssl.keystore.certificate.chain",
		"sasl.oauthbearer.client.id":     "sasl.oauthbearer.client.credentials.client.id",
		"sasl.oauthbearer.client.secret": "sasl.oauthbearer.client.credentials.client.secret",
	}
}

// Inline returns a client's settings in a form that means the same on any machine: config providers' references are
// resolved, stores, keytabs and AWS keys are read in, and librdkafka's names become Kafka's. The result holds secrets.
func Inline(given map[string]string) (map[string]string, error) {
	settings, err := props.Expand(given)
	if err != nil {
		return nil, err
	}
	for alias, name := range aliases() {
		if value, set := settings[alias]; set {
			if other, both := settings[name]; both && !strings.EqualFold(strings.TrimSpace(other), strings.TrimSpace(value)) {
				return nil, fmt.Errorf("%s and %s are two names for one setting, and differ; remove one", alias, name)
			}
			settings[name] = value
			delete(settings, alias)
		}
	}
	if list, set := settings["metadata.broker.list"]; set { // Where both are set, Java goes by its own.
		settings["bootstrap.servers"] = cmp.Or(settings["bootstrap.servers"], list)
		delete(settings, "metadata.broker.list")
	}
	schema := props.NewSchema(ClientDefs(), storeDefs(), []props.Def{{Name: keytabPathSetting}})
	if err := checkCovered(schema, settings); err != nil {
		return nil, err
	}
	v := schema.Values(settings)
	options, err := parseJAAS(props.Decode[loginSettings](v).JAAS)
	if err == nil {
		err = errors.Join(inlineStores(newLoader(v), settings), inlineKerberos(v, options, settings), inlineTokenRoots(schema, options, settings))
	}
	if err != nil {
		return nil, err
	}
	if slices.Equal(AWSIdentities(settings), []string{"default"}) && os.Getenv("AWS_ACCESS_KEY_ID") != "" {
		settings["sasl.username"] = os.Getenv("AWS_ACCESS_KEY_ID")
		settings["sasl.password"] = os.Getenv("AWS_SECRET_ACCESS_KEY")
		settings["sasl.aws.session.token"] = os.Getenv("AWS_SESSION_TOKEN")
	}
	return settings, nil
}

func inlineStores(l loader, settings map[string]string) error {
	roots, err := l.roots()
	if err != nil {
		return err
	}
	if l.paths.TrustStore != "" {
		settings["ssl.truststore.certificates"] = encodeCertificates(roots)
		delete(settings, "ssl.truststore.password")
	}
	if l.paths.KeyStore != "" || l.paths.Key != "" || l.paths.Certificate != "" {
		identity, err := l.identity()
		if err != nil {
			return err
		}
		der, err := x509.MarshalPKCS8PrivateKey(identity.key)
		if err != nil {
			return err
		}
		settings["ssl.keystore.key"] = string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
		settings["ssl.keystore.certificate.chain"] = encodeCertificates(identity.certificates)
		delete(settings, "ssl.keystore.password")
		delete(settings, "ssl.key.password")
	}
	for _, d := range storeDefs() {
		delete(settings, d.Name)
	}
	return nil
}

// inlineKerberos reads the keytab, and the krb5.conf that Java's own property, or else MIT's variable, names.
func inlineKerberos(v props.Values, jaas login, settings map[string]string) error {
	path := cmp.Or(v.String(keytabPathSetting), jaas.options["keyTab"])
	confPath := cmp.Or(v.String(krb5PathSetting), os.Getenv("KRB5_CONFIG"), "/etc/krb5.conf")
	delete(settings, keytabPathSetting)
	delete(settings, krb5PathSetting)
	if path == "" || v.IsSet(keytabSetting) {
		return nil
	}
	keytab, err := props.ReadFile(strings.TrimPrefix(path, "file:"))
	if err != nil {
		return fmt.Errorf("read the keytab: %w", err)
	}
	settings[keytabSetting] = base64.StdEncoding.EncodeToString(keytab)
	if v.IsSet(krb5Setting) {
		return nil
	}
	conf, err := props.ReadFile(confPath)
	if err != nil {
		return fmt.Errorf("read krb5.conf (%s or KRB5_CONFIG can name another): %w", krb5PathSetting, err)
	}
	settings[krb5Setting] = string(conf)
	return nil
}

// inlineTokenRoots reads the trust store for the token URL, which Kafka takes from the JAAS options.
func inlineTokenRoots(schema *props.Schema, jaas login, settings map[string]string) error {
	roots, err := newLoader(schema.Values(jaas.options)).roots()
	if err != nil {
		return fmt.Errorf("sasl.jaas.config: %w", err)
	}
	if roots != nil {
		settings[tokenRootsSetting] = encodeCertificates(roots)
	}
	return nil
}

// Of returns those of some settings that Covers picks.
func Of(settings map[string]string) map[string]string {
	picked := maps.Clone(settings)
	maps.DeleteFunc(picked, func(name, _ string) bool { return !Covers(name) })
	return picked
}

// checkIntent refuses settings that plainly ask for protection which security.protocol does not give.
func checkIntent(v props.Values, settings map[string]string) error {
	protocol := props.Decode[clientSettings](v).Protocol
	for entry := range strings.SplitSeq(strings.ToUpper(settings["bootstrap.servers"]), ",") {
		named, _, ok := strings.Cut(strings.TrimSpace(entry), "://")
		if ok && slices.Contains(Protocols()[1:], named) && protocol == "PLAINTEXT" {
			return fmt.Errorf("bootstrap.servers names a %s listener; add security.protocol=%[1]s", named)
		}
	}
	for _, name := range []string{"sasl.jaas.config", "sasl.password", "ssl.truststore.certificates", "ssl.keystore.key"} {
		if v.String(name) != "" && !v.IsSet("security.protocol") {
			return fmt.Errorf("%s (or its file) is given, but security.protocol is not; set it to SSL, SASL_SSL or SASL_PLAINTEXT", name)
		}
	}
	return nil
}
