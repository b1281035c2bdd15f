// Package security protects Kafka connections with TLS and SASL, on both ends, under Apache Kafka's settings.
//
// Invariants:
//
//   - [NewClient] opens no file and reads no variable, so it is safe for settings that came over the
//     wire. [Inline] does that reading first, in the program that has the settings file. A client uses its machine's
//     AWS identity only as [AWSIdentities] says, which the caller must allow before it connects.
//   - A setting that would change what a Java client or broker does is obeyed or refused by name, never ignored.
//   - No error quotes a password, key or token.
//
// The package exists for kmirror's promised Go API and may change.
package security

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/protocol/props"
)

// The SASL mechanisms.
const (
	plainName    = "PLAIN"
	scram256Name = "SCRAM-SHA-256"
	scram512Name = "SCRAM-SHA-512"
	kerberosName = "GSSAPI"
	bearerName   = "OAUTHBEARER"
	awsName      = "AWS_MSK_IAM"
)

// The settings into which Inline puts what Kafka has no inline form for.
const (
	keytabSetting     = "sasl.kerberos.keytab.base64"
	krb5Setting       = "sasl.kerberos.krb5.conf"
	tokenRootsSetting = "sasl.oauthbearer.token.endpoint.certificates"
)

const nameRulesSetting = "sasl.kerberos.principal.to.local.rules"

// TokenURLSetting names the one URL that a client's settings can make it call.
const TokenURLSetting = "sasl.oauthbearer.token.endpoint.url"

// Protocols lists the values of security.protocol.
func Protocols() []string { return []string{"PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"} }

func usesTLS(protocol string) bool  { return strings.HasSuffix(protocol, "SSL") }
func usesSASL(protocol string) bool { return strings.HasPrefix(protocol, "SASL_") }

// Covers reports whether a setting's name is in this package's part of the name space, defined or not.
func Covers(name string) bool {
	return strings.HasPrefix(name, "ssl.") || strings.HasPrefix(name, "sasl.") || strings.HasPrefix(name, "security.")
}

func secret(name, doc string) props.Def { return props.Def{Name: name, Type: props.Password, Doc: doc} }

func count(name, value, doc string) props.Def {
	return props.Def{Name: name, Type: props.Int, Default: value, Max: math.MaxInt32, Doc: doc}
}

func fraction(name, value, doc string) props.Def {
	return props.Def{Name: name, Type: props.Double, Default: value, Max: 1, Doc: doc}
}

// isClass reports whether a Java class name is one of Kafka's own, perhaps shaded under a prefix.
func isClass(name string, stock ...string) bool {
	return slices.ContainsFunc(stock, func(class string) bool { return name == class || strings.HasSuffix(name, "."+class) })
}

// class defines a setting that may name only Java classes whose behaviour is built in.
func class(name string, stock ...string) props.Def {
	return props.Def{Name: name, Doc: "Only Kafka's own classes are understood.", Check: func(value string) error {
		if value != "" && !isClass(value, stock...) {
			return errors.New("kmirror cannot load Java classes, and this is not one whose behaviour it has built in")
		}
		return nil
	}}
}

// jvmOnly defines settings that tune a JVM's way of doing what happens here anyway.
func jvmOnly(names ...string) (defs []props.Def) {
	for _, name := range names {
		defs = append(defs, props.Def{Name: name, Doc: "Accepted, and makes no difference outside a JVM."})
	}
	return defs
}

const kafkaSecurity = "org.apache.kafka.common.security."

func tlsDefs() []props.Def {
	storeTypes := []string{"JKS", "PKCS12", "PEM"}
	return append(jvmOnly("ssl.secure.random.implementation"), []props.Def{
		{Name: "ssl.protocol", Default: "TLSv1.3", OneOf: []string{"SSL", "SSLv3", "TLS", "TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"},
			Doc: "With TLSv1.2, a client does not offer 1.3."},
		{Name: "ssl.enabled.protocols", Type: props.List, Default: "TLSv1.2,TLSv1.3",
			OneOf: []string{"SSLv2Hello", "SSLv3", "TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"},
			Doc:   "The versions of TLS allowed. Those before 1.2 are never used."},
		{Name: "ssl.cipher.suites", Type: props.List, Doc: "The cipher suites allowed, by their IANA names."},
		{Name: "ssl.endpoint.identification.algorithm", Default: "https", OneOf: []string{"https", "none", ""},
			Doc: "Empty or none turns off the host name check. The chain is verified all the same."},
		{Name: "ssl.keystore.type", Default: "JKS", OneOf: storeTypes, Doc: "A store is read as what it is, whatever this says."},
		{Name: "ssl.truststore.type", Default: "JKS", OneOf: storeTypes, Doc: "A store is read as what it is, whatever this says."},
		secret("ssl.keystore.key", "The private key, in PEM."),
		secret("ssl.keystore.certificate.chain", "The certificates of ssl.keystore.key, in PEM."),
		secret("ssl.key.password", "The password of the private key. The default is ssl.keystore.password."),
		secret("ssl.keystore.password", "The password of the key store."),
		secret("ssl.truststore.certificates", "The trusted certificates, in PEM. With none, a client trusts the system's roots."),
		secret("ssl.truststore.password", "The password of the trust store."),
		{Name: "ssl.keymanager.algorithm", Default: "SunX509", OneOf: []string{"SunX509", "NewSunX509", "PKIX"}, Doc: "All are alike here."},
		{Name: "ssl.trustmanager.algorithm", Default: "PKIX", OneOf: []string{"PKIX", "SunX509", "SunPKIX", "X509"}, Doc: "All mean PKIX here."},
		class("ssl.provider", "SunJSSE"),
		class("ssl.engine.factory.class", kafkaSecurity+"ssl.DefaultSslEngineFactory"),
		class("security.providers"),
	}...)
}

func loginDefs() []props.Def {
	const oauth = kafkaSecurity + "oauthbearer."
	return append(jvmOnly("sasl.kerberos.ticket.renew.jitter", "sasl.kerberos.ticket.renew.window.factor", "sasl.kerberos.kinit.cmd",
		"sasl.login.connect.timeout.ms", "sasl.login.retry.backoff.ms", "sasl.login.retry.backoff.max.ms", "sasl.oauthbearer.scope.claim.name",
	), []props.Def{
		secret("sasl.jaas.config", "The login module and its options."),
		class("sasl.client.callback.handler.class", kafkaSecurity+"authenticator.SaslClientCallbackHandler",
			kafkaSecurity+"kerberos.KerberosClientCallbackHandler", oauth+"internals.OAuthBearerSaslClientCallbackHandler",
			"software.amazon.msk.auth.iam.IAMClientCallbackHandler"),
		class("sasl.login.callback.handler.class", oauth+"OAuthBearerLoginCallbackHandler", oauth+"secured.OAuthBearerLoginCallbackHandler"),
		class("sasl.login.class", kafkaSecurity+"authenticator.DefaultLogin", kafkaSecurity+"kerberos.KerberosLogin",
			oauth+"internals.OAuthBearerRefreshingLogin"),
		class("sasl.oauthbearer.jwt.retriever.class", oauth+"DefaultJwtRetriever", oauth+"ClientCredentialsJwtRetriever"),
		class("sasl.oauthbearer.jwt.validator.class", oauth+"DefaultJwtValidator", oauth+"ClientJwtValidator", oauth+"BrokerJwtValidator"),
		{Name: TokenURLSetting, Doc: "Where OAUTHBEARER gets its tokens, by the client credentials grant."},
		secret(tokenRootsSetting, "The certificates trusted for the token URL, in PEM. With none, the system's roots."),
		{Name: "sasl.oauthbearer.client.credentials.client.id", Doc: "In place of the JAAS option clientId."},
		secret("sasl.oauthbearer.client.credentials.client.secret", "In place of the JAAS option clientSecret."),
		{Name: "sasl.oauthbearer.scope", Doc: "In place of the JAAS option scope."},
		{Name: "sasl.oauthbearer.header.urlencode", Type: props.Bool, Default: "false", Doc: "Whether the client id and secret are URL-encoded."},
		{Name: "sasl.oauthbearer.sub.claim.name", Default: "sub", Doc: "The claim in which a broker finds the user's name."},
		count("sasl.login.read.timeout.ms", "10000", "How long the token URL has to answer."),
		fraction("sasl.login.refresh.window.factor", "0.8", "The share of its life after which a token is replaced."),
		fraction("sasl.login.refresh.window.jitter", "0.05", "The most that is added to the window factor at random."),
		count("sasl.login.refresh.min.period.seconds", "60", "The least time for which a token is used, if its life allows."),
		count("sasl.login.refresh.buffer.seconds", "300", "The life that a token has left when it is replaced, if its life allows."),
		{Name: "sasl.kerberos.service.name", Doc: "The first part of the brokers' Kerberos principal."},
		count("sasl.kerberos.min.time.before.relogin", "60000", "How long a service ticket is reused before the keytab gets another."),
	}...)
}

// ClientDefs defines the settings that [NewClient] takes.
func ClientDefs() []props.Def {
	return slices.Concat(tlsDefs(), loginDefs(), []props.Def{
		{Name: "security.protocol", Default: "PLAINTEXT", OneOf: Protocols(), Doc: "How connections are protected."},
		{Name: "sasl.mechanism", Default: kerberosName, OneOf: []string{plainName, scram256Name, scram512Name, kerberosName, bearerName, awsName},
			Doc: "How the client proves who it is."},
		{Name: "sasl.username", Doc: "In place of sasl.jaas.config. For AWS_MSK_IAM, the access key id."},
		secret("sasl.password", "The password of sasl.username. For AWS_MSK_IAM, the secret access key."),
		secret("sasl.aws.session.token", "For AWS_MSK_IAM with temporary keys, which a mirror refuses."),
		{Name: "sasl.oauthbearer.method", Default: "oidc", OneOf: []string{"oidc"}, Doc: "As in librdkafka."},
		{Name: "sasl.oauthbearer.extensions", Type: props.List, Doc: "As key=value, in place of the JAAS options extension_key."},
		{Name: "sasl.kerberos.principal", Doc: "In place of the JAAS option principal."},
		secret(keytabSetting, "The keytab that the JAAS option keyTab names."),
		secret(krb5Setting, "The text of krb5.conf."),
	})
}

// storeDefs defines the settings that name files with keys and certificates.
func storeDefs() []props.Def {
	return []props.Def{
		{Name: "ssl.keystore.location", Doc: "A JKS, PKCS12 or PEM file with a private key and its certificates."},
		{Name: "ssl.truststore.location", Doc: "A JKS, PKCS12 or PEM file with trusted certificates."},
		{Name: "ssl.key.location", Doc: "A PEM file with the private key."},
		{Name: "ssl.certificate.location", Doc: "A PEM file with the certificates of the private key."},
	}
}

// ListenerDefs defines the settings that [NewListener] takes. Each may also be given for one listener, under listener.name.NAME.
func ListenerDefs() []props.Def {
	const oauth = kafkaSecurity + "oauthbearer."
	mechanisms := []string{plainName, scram256Name, scram512Name, bearerName, kerberosName}
	return slices.Concat(tlsDefs(), storeDefs(), loginDefs(), jvmOnly("ssl.allow.dn.changes", "ssl.allow.san.changes",
		"sasl.oauthbearer.jwks.endpoint.retry.backoff.ms", "sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms",
	), []props.Def{
		{Name: "ssl.client.auth", Default: "none", OneOf: []string{"required", "requested", "none"},
			Doc: "Whether clients must show a certificate."},
		{Name: "ssl.principal.mapping.rules", Default: "DEFAULT", Doc: "How a certificate's subject becomes a user's name.",
			Check: checkRules},
		class("principal.builder.class", kafkaSecurity+"authenticator.DefaultKafkaPrincipalBuilder"),
		{Name: "sasl.enabled.mechanisms", Type: props.List, Default: kerberosName, OneOf: mechanisms,
			Doc: "The mechanisms that a SASL listener takes."},
		{Name: nameRulesSetting, Type: props.List, Default: "DEFAULT", Doc: "How a Kerberos principal becomes a user's name.",
			Check: func(text string) error {
				_, err := parseNameRules(text)
				return err
			}},
		{Name: krb5PathSetting, Doc: "The krb5.conf to use, in place of KRB5_CONFIG's or /etc/krb5.conf."},
		{Name: "sasl.mechanism.inter.broker.protocol", OneOf: mechanisms,
			Doc: "The mechanism between brokers. The default is the first enabled."},
		{Name: "sasl.mechanism.controller.protocol", OneOf: mechanisms,
			Doc: "The mechanism towards controllers. The default is the first enabled."},
		class("sasl.server.callback.handler.class", kafkaSecurity+"plain.internals.PlainServerCallbackHandler",
			oauth+"OAuthBearerValidatorCallbackHandler", oauth+"secured.OAuthBearerValidatorCallbackHandler"),
		{Name: "sasl.oauthbearer.jwks.endpoint.url", Doc: "The https, http or file URL of the keys that sign tokens."},
		count("sasl.oauthbearer.jwks.endpoint.refresh.ms", "3600000", "How long the keys that sign tokens are kept before they are read again."),
		{Name: "sasl.oauthbearer.expected.audience", Type: props.List,
			Doc: "A token must be for one of these. With none, it must name no audience."},
		{Name: "sasl.oauthbearer.expected.issuer", Doc: "If set, a token must come from this issuer."},
		count("sasl.oauthbearer.clock.skew.seconds", "30", "How far the issuer's clock may be from ours."),
		{Name: "connections.max.reauth.ms", Type: props.Long, Default: "0", Max: math.MaxInt64,
			Doc: "If not 0, SASL clients must authenticate again this often."},
		count("connection.failed.authentication.delay.ms", "100", "The pause before a failed authentication is answered."),
		count("sasl.server.max.receive.size", "524288", "The largest request before a client has authenticated."),
	})
}

func checkRules(text string) error {
	_, err := parseRules(text)
	return err
}

// Inert lists names that Covers picks, and that change nothing in Kafka either: those of Confluent's container image, which
// turns them into others, and those that only tune a grant whose key file is refused.
func Inert() []string {
	return []string{
		"ssl.keystore.filename", "ssl.keystore.credentials", "ssl.key.credentials", "ssl.truststore.filename", "ssl.truststore.credentials",
		"sasl.oauthbearer.assertion.algorithm", "sasl.oauthbearer.assertion.claim.exp.seconds",
		"sasl.oauthbearer.assertion.claim.jti.include", "sasl.oauthbearer.assertion.claim.nbf.seconds",
		"sasl.oauthbearer.assertion.claim.aud", "sasl.oauthbearer.assertion.claim.iss", "sasl.oauthbearer.assertion.claim.sub",
	}
}

// ignoredByClients reports whether a name that clients lack is inert, or is a broker's. One file often serves both.
func ignoredByClients(name string) bool {
	return slices.Contains(Inert(), name) || name == "security.inter.broker.protocol" ||
		slices.ContainsFunc(ListenerDefs(), func(d props.Def) bool { return d.Name == name })
}

// checkCovered checks a client's settings that Covers picks, and refuses any that is not known.
func checkCovered(schema *props.Schema, settings map[string]string) error {
	var problems []error
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		if _, defined := schema.Lookup(name); !defined && namesFile(name) {
			problems = append(problems, fmt.Errorf("%s names a file or variable, which a broker never reads for a client; "+
				"kafka-mirrors.sh and admin.ReadSettings send the contents instead", name))
		} else if Covers(name) && (defined || !ignoredByClients(name)) {
			problems = append(problems, schema.Check(name, settings[name]))
		}
	}
	return errors.Join(problems...)
}

func namesFile(name string) bool {
	return strings.HasPrefix(name, "config.providers") || name == keytabPathSetting ||
		strings.HasPrefix(name, "ssl.") && strings.HasSuffix(name, ".location")
}
