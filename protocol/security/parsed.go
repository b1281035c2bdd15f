package security

import "time"

// These structs are filled by props.Decode, once, when a Client or a Listener is made. settings.go defines the names.

// clientSettings say how a client connects.
type clientSettings struct {
	Protocol  string `setting:"security.protocol"`
	Mechanism string `setting:"sasl.mechanism"`
}

// listenerSettings say what a listener asks of those who connect.
type listenerSettings struct {
	ClientAuth              string        `setting:"ssl.client.auth"`
	MappingRules            string        `setting:"ssl.principal.mapping.rules"`
	Mechanisms              []string      `setting:"sasl.enabled.mechanisms"`
	MaxUnauthenticatedBytes int           `setting:"sasl.server.max.receive.size"`
	FailureDelay            time.Duration `setting:"connection.failed.authentication.delay.ms"`
	MaxSession              time.Duration `setting:"connections.max.reauth.ms"`
}

type tlsSettings struct {
	Protocol     string   `setting:"ssl.protocol"`
	Versions     []string `setting:"ssl.enabled.protocols"`
	CipherSuites []string `setting:"ssl.cipher.suites"`
	HostCheck    string   `setting:"ssl.endpoint.identification.algorithm"`
}

// storeSettings are the keys and certificates that are given inline, and the passwords of all stores.
type storeSettings struct {
	KeyPEM             string `setting:"ssl.keystore.key"`
	ChainPEM           string `setting:"ssl.keystore.certificate.chain"`
	TrustedPEM         string `setting:"ssl.truststore.certificates"`
	KeyPassword        string `setting:"ssl.key.password"`
	KeyStorePassword   string `setting:"ssl.keystore.password"`
	TrustStorePassword string `setting:"ssl.truststore.password"`
}

// storePaths name files with keys and certificates. NewClient has none.
type storePaths struct {
	KeyStore    string `setting:"ssl.keystore.location"`
	TrustStore  string `setting:"ssl.truststore.location"`
	Key         string `setting:"ssl.key.location"`
	Certificate string `setting:"ssl.certificate.location"`
}

type loginSettings struct {
	JAAS            string `setting:"sasl.jaas.config"`
	Username        string `setting:"sasl.username"`
	Password        string `setting:"sasl.password"`
	AWSSessionToken string `setting:"sasl.aws.session.token"`
}

type kerberosSettings struct {
	Service       string `setting:"sasl.kerberos.service.name"`
	Principal     string `setting:"sasl.kerberos.principal"`
	KeytabBase64  string `setting:"sasl.kerberos.keytab.base64"`
	Krb5Conf      string `setting:"sasl.kerberos.krb5.conf"`
	ReloginMillis int64  `setting:"sasl.kerberos.min.time.before.relogin"`
}

// tokenSourceSettings say how a client gets OAuth tokens.
type tokenSourceSettings struct {
	URL          string        `setting:"sasl.oauthbearer.token.endpoint.url"`
	TrustedPEM   string        `setting:"sasl.oauthbearer.token.endpoint.certificates"`
	ClientID     string        `setting:"sasl.oauthbearer.client.credentials.client.id"`
	ClientSecret string        `setting:"sasl.oauthbearer.client.credentials.client.secret"`
	Scope        string        `setting:"sasl.oauthbearer.scope"`
	URLEncode    bool          `setting:"sasl.oauthbearer.header.urlencode"`
	Extensions   []string      `setting:"sasl.oauthbearer.extensions"`
	ReadTimeout  time.Duration `setting:"sasl.login.read.timeout.ms"`
	WindowFactor float64       `setting:"sasl.login.refresh.window.factor"`
	WindowJitter float64       `setting:"sasl.login.refresh.window.jitter"`
	MinPeriod    time.Duration `setting:"sasl.login.refresh.min.period.seconds"`
	Buffer       time.Duration `setting:"sasl.login.refresh.buffer.seconds"`
}

// tokenCheckerSettings say how a listener checks OAuth tokens.
type tokenCheckerSettings struct {
	URL          string        `setting:"sasl.oauthbearer.jwks.endpoint.url"`
	TrustedPEM   string        `setting:"sasl.oauthbearer.token.endpoint.certificates"`
	Refresh      time.Duration `setting:"sasl.oauthbearer.jwks.endpoint.refresh.ms"`
	ReadTimeout  time.Duration `setting:"sasl.login.read.timeout.ms"`
	Issuer       string        `setting:"sasl.oauthbearer.expected.issuer"`
	Audiences    []string      `setting:"sasl.oauthbearer.expected.audience"`
	SubjectClaim string        `setting:"sasl.oauthbearer.sub.claim.name"`
	ClockSkew    time.Duration `setting:"sasl.oauthbearer.clock.skew.seconds"`
}
