package security

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/kmirror/kmirror/internal/securitytest"
	"github.com/kmirror/kmirror/protocol/props"
)

const plainModule = "org.apache.kafka.common.security.plain.PlainLoginModule"

// resolve takes a file as the tool does.
func resolve(file string) (map[string]string, *Client, error) {
	settings, err := props.Parse([]byte(file))
	if err == nil {
		settings, err = Inline(settings)
	}
	if err != nil {
		return nil, nil, err
	}
	c, err := NewClient(settings, nil)
	return settings, c, err
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) || strings.Contains(err.Error(), "s3cret") {
		t.Errorf("error = %v, want one with %q and no secret", err, part)
	}
}

func TestCredentialsAsPeopleWriteThem(t *testing.T) {
	t.Setenv("KMIRROR_TEST_PASSWORD", "from env")
	dir := filepath.Dir(securitytest.WriteFile(t, "secrets", []byte("password=from file\n")))
	const jaas = "sasl.mechanism=PLAIN\nsasl.jaas.config=" + plainModule
	const provider = "org.apache.kafka.common.config.provider."
	const connectionString = "Endpoint=sb://x/;Key=a/b="
	for file, want := range map[string]string{
		jaas + ` required username="dr" password="x";`:                              "dr x",
		jaas + ` REQUIRED \` + "\r\n  username = dr \\\r\n  password = 'a;b=c' ;  ": "dr a;b=c",
		jaas + ` required /* who */ username=dr password=ab/c+d==;`:                 "dr ab/c+d==",
		jaas + ` required username="dr" password="a\\"b\\\\c";`:                     `dr a"b\c`,

		jaas + ` required username="$ConnectionString" password="` + connectionString + `";`: "$ConnectionString " + connectionString,

		jaas + ` required username="dr" password="x${HOME}${env:HOME}";`:                                     "dr x${HOME}${env:HOME}",
		"sasl.mechanism plain\nsasl.jaas.config:shaded." + plainModule + " required username=dr password=x;": "dr x",
		"sasl.mechanisms=PLAIN\nsasl.username=dr\nsasl.password=x\nacks=all":                                 "dr x",
		jaas + ` required username=dr password="${env:KMIRROR_TEST_PASSWORD}";` +
			"\nconfig.providers=env\nconfig.providers.env.class=" + provider + "EnvVarConfigProvider": "dr from env",
		jaas + ` required username="${d:` + dir + `:secrets}" password="${f:` + dir + `/secrets:password}";` + "\nconfig.providers=f, d" +
			"\nconfig.providers.f.class=" + provider + "FileConfigProvider" +
			"\nconfig.providers.d.class=" + provider + "DirectoryConfigProvider": "password=from file from file",
	} {
		_, c, err := resolve("security.protocol=sasl_plaintext \n" + file)
		if err != nil {
			t.Errorf("%s: %v", file, err)
			continue
		}
		_, message, _ := c.mechanism.Authenticate(t.Context(), "")
		if got := strings.TrimSpace(strings.ReplaceAll(string(message), "\x00", " ")); got != want {
			t.Errorf("%s: logs in as %q, want %q", file, got, want)
		}
	}
}

func TestWhatCannotBeObeyedIsRefusedByName(t *testing.T) {
	const sasl = "security.protocol=SASL_SSL\n"
	const jaas = sasl + "sasl.mechanism=PLAIN\nsasl.jaas.config="
	const kerberosModule = "com.sun.security.auth.module.Krb5LoginModule"
	const env = "config.providers=env\nconfig.providers.env.class=org.apache.kafka.common.config.provider.EnvVarConfigProvider\n"
	for file, want := range map[string]string{
		jaas + plainModule + ` required username="dr" password="s3cret"`:  "at character 97: expected an option, or the final ;",
		jaas + plainModule + ` required username=“dr” password=“s3cret”;`: "at character 75: a curly quote",
		jaas + plainModule + ` required username=dr password=my s3cret;`:  "needs quotes",
		jaas + plainModule + ` required username=dr password="s3cret;`:    "never closed",
		jaas + plainModule + ` username=dr password=s3cret;`:              "a flag such as required",
		jaas + plainModule + ` required username=dr;`:                     "needs a username and a password",
		jaas + plainModule + ` required tokenauth=true password=s3cret;`:  "tokenauth",
		jaas + "com.example.VaultLoginModule required token=s3cret;":      "com.example.VaultLoginModule is not supported",
		jaas + "s3cret": "a flag such as required",
		sasl + "sasl.login.callback.handler.class=com.example.Handler":       "sasl.login.callback.handler.class",
		sasl + "ssl.engine.factory.class=com.example.Factory":                "ssl.engine.factory.class",
		sasl + "ssl.provider=BCJSSE":                                         "ssl.provider",
		sasl + "ssl.trustore.password=s3cret":                                `did you mean "ssl.truststore.password"`,
		sasl + "sasl.oauthbearer.assertion.file=a":                           "sasl.oauthbearer.assertion.file",
		sasl + "ssl.enabled.protocols=TLSv1.1":                               "neither TLSv1.2 nor TLSv1.3",
		sasl + "ssl.cipher.suites=TLS_DHE_RSA_WITH_AES_128_GCM_SHA256":       "ssl.cipher.suites",
		sasl + "ssl.truststore.certificates=s3cret":                          "holds no certificate",
		sasl + "sasl.username=dr":                                            "sasl.mechanism is not set",
		sasl + "sasl.mechanism=OAUTHBEARER\n" + TokenURLSetting + "=file:/t": "https or http URL",

		sasl + "sasl.mechanism=GSSAPI\nsasl.jaas.config=" + kerberosModule + " required useTicketCache=true;": "useTicketCache",

		"sasl.password=s3cret":                                                              "security.protocol is not",
		"bootstrap.servers=SASL_SSL://127.0.0.1:1":                                          "add security.protocol=SASL_SSL",
		env + "sasl.password=${env:KMIRROR_NOT_SET}":                                        "the variable is not set",
		env + "config.providers.env.param.allowlist.pattern=K.*\nsasl.password=${env:HOME}": "allowlist.pattern",
		"config.providers=v\nconfig.providers.v.class=com.example.Vault":                    "config.providers.v.class",
	} {
		_, _, err := resolve(file)
		wantError(t, err, want)
	}
}

func TestSettingsFromTheWireNameNoFile(t *testing.T) {
	for _, name := range []string{
		"ssl.truststore.location", "ssl.keystore.location", "ssl.ca.location", "ssl.key.location", "sasl.kerberos.keytab", "config.providers",
	} {
		_, err := NewClient(map[string]string{"security.protocol": "SSL", name: "testdata/certificate.pem"}, nil)
		wantError(t, err, name+" names a file")
	}
}

func TestEveryFormOfAStoreGivesTheSameKeys(t *testing.T) {
	ca := securitytest.NewAuthority(t)
	id := ca.Issue("dr")
	inline := func(lineEnd string) string {
		return strings.NewReplacer("\n", lineEnd, "\t", "\n").Replace(
			"ssl.keystore.key=" + id.KeyPEM() + " \tssl.keystore.certificate.chain=" + id.CertificatePEM() +
				" \tssl.truststore.certificates=" + ca.CertificatePEM())
	}
	files := map[string]string{
		"escapes": inline(`\n`), "doubled escapes": inline(`\\n`), "continuations": inline(" \\\n  "), "one line": inline(" "),
		"librdkafka": fmt.Sprintf("ssl.ca.location=%s\nssl.key.location=%s\nssl.certificate.location=%s", ca.Store("PEM", ""),
			securitytest.WriteFile(t, "key", []byte(id.KeyPEM())),
			securitytest.WriteFile(t, "chain", []byte(ca.CertificatePEM()+id.CertificatePEM()))),
		"JKS trust store without its password": fmt.Sprintf("ssl.truststore.location=%s\nssl.keystore.location=%s",
			ca.Store("JKS", "s3cret"), id.Store("PEM", "")),
	}
	for _, storeType := range []string{"JKS", "PKCS12", "PEM"} {
		files[storeType] = fmt.Sprintf("ssl.keystore.type=jks\nssl.keystore.location=%s\nssl.keystore.password=s3cret\n"+
			"ssl.truststore.location=%s\nssl.truststore.password=s3cret",
			id.Store(storeType, "s3cret"), ca.Store(storeType, "s3cret"))
	}
	for name, file := range files {
		settings, c, err := resolve("security.protocol=ssl\n" + file)
		if err != nil {
			t.Errorf("%s: %v", name, err)
			continue
		}
		k := c.keyring.keys
		if !id.Key.Equal(k.identity.PrivateKey) || !k.identity.Leaf.Equal(id.Certificate) ||
			!k.roots.Equal(poolOf([]*x509.Certificate{ca.Certificate})) {
			t.Errorf("%s gives other keys", name)
		}
		if again, err := Inline(settings); err != nil || !cmp.Equal(again, settings) {
			t.Errorf("%s changes when it is resolved again: %v", name, err)
		}
	}
	for file, want := range map[string]string{
		"ssl.keystore.password=wrong\nssl.keystore.location=" + id.Store("PKCS12", "s3cret"):                       "password is wrong",
		"ssl.keystore.password=wrong\nssl.keystore.location=" + id.Store("JKS", "s3cret"):                          "password is wrong",
		"ssl.keystore.password=s3cret\nssl.key.password=wrong\nssl.keystore.location=" + id.Store("JKS", "s3cret"): "ssl.key.password",
		"ssl.keystore.location=" + ca.Store("PEM", ""):                                                             "no private key",

		"ssl.certificate.location=" + ca.Store("PEM", "") +
			"\nssl.key.pem=" + strings.ReplaceAll(id.KeyPEM(), "\n", " "): "no certificate was given",
		"ssl.truststore.location=" + securitytest.WriteFile(t, "empty", nil): "not a JKS, PKCS12 or PEM store",
	} {
		_, _, err := resolve(file)
		wantError(t, err, want)
	}
}

// The keys in testdata are one key as openssl encrypts it.
func TestEncryptedKeys(t *testing.T) {
	for _, name := range []string{"pbes2", "pbe-sha1-3des", "traditional"} {
		file := "ssl.certificate.location=testdata/certificate.pem\nssl.key.location=testdata/key-" + name + ".pem\n" +
			"security.protocol=SSL\nssl.key.password="
		if _, c, err := resolve(file + "s3cret"); err != nil || c.keyring.keys.identity == nil {
			t.Errorf("%s: %v", name, err)
		}
		_, _, err := resolve(file + "wrong")
		wantError(t, err, "check ssl.key.password")
	}
}

func TestSubjectsBecomeUsersAsInJava(t *testing.T) {
	data, _ := os.ReadFile("testdata/certificate.pem")
	s, err := readPEM(data, "", false)
	if err != nil {
		t.Fatal(err)
	}
	const java = `1.2.840.113549.1.9.1=#160f6472406578616d706c652e74657374,CN=dr,O=Acme\, Inc.,DC=corp,DC=example` // X500Principal.getName
	for text, want := range map[string]string{
		"DEFAULT":                         java,
		"RULE:^CN=(.*)$/$1/, DEFAULT":     java,
		`RULE:.*CN=(.*?),.*/$1x\/a/U`:     "DRX/A",
		"RULE:x/y/,RULE:.*DC=(.*)$/$1@/L": "example@",
		"RULE:CN=dr/dr/":                  "",
	} {
		rules, err := parseRules(text)
		if got, _ := userOf(rules, subjectOf(s.certificates[0])); err != nil || got != want {
			t.Errorf("%s gives %q, %v; want %q", text, got, err, want)
		}
	}
}

func TestTokensAreReplacedWithinTheirWindow(t *testing.T) {
	defaults := props.Decode[tokenSourceSettings](props.NewSchema(ClientDefs()).Values())
	for life, want := range map[time.Duration]time.Duration{
		time.Hour: 51 * time.Minute, 10 * time.Minute: 5 * time.Minute, 100 * time.Second: 85 * time.Second,
	} {
		if got := renewAfter(defaults, life, 1).Round(time.Second); got != want {
			t.Errorf("a token of %v is replaced after %v, want %v", life, got, want)
		}
	}
}

func TestAWSKeysSignTheRequestForABroker(t *testing.T) {
	securitytest.StartSTS(t, time.Hour)
	t.Setenv("AWS_ACCESS_KEY_ID", "AKID")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "s3cret")
	_, c, err := resolve("security.protocol=SASL_PLAINTEXT\nsasl.mechanism=AWS_MSK_IAM\n" +
		"sasl.jaas.config=software.amazon.msk.auth.iam.IAMLoginModule required;\n" +
		"sasl.client.callback.handler.class=software.amazon.msk.auth.iam.IAMClientCallbackHandler")
	if err != nil {
		t.Fatal(err)
	}
	var signed map[string]string
	l := &Listener{mechanisms: map[string]step{awsName: func(_ context.Context, _ *Attempt, message []byte) ([]byte, error) {
		return []byte(`{"version":"2020_10_22","request-id":"1"}`), json.Unmarshal(message, &signed)
	}}}
	if _, err := connect(t, c, l, "127.0.0.1"); err != nil {
		t.Fatal(err)
	}
	if !strings.HasPrefix(signed["x-amz-credential"], "AKID/") ||
		!strings.HasSuffix(signed["x-amz-credential"], "/eu-west-1/kafka-cluster/aws4_request") ||
		len(signed["x-amz-signature"]) != 64 || net.ParseIP(signed["host"]) == nil {
		t.Errorf("the server got %v", signed)
	}
}

func FuzzJAAS(f *testing.F) {
	f.Add(plainModule+` required a=b /* c */ d='e\n' "f g"="h";`, `a"b\;`)
	f.Fuzz(func(t *testing.T, text, password string) {
		_, err := parseJAAS(text)
		if err != nil && (!strings.HasPrefix(err.Error(), "sasl.jaas.config, at character ") || len(err.Error()) > 150) {
			t.Errorf("%q gives %v", text, err)
		}
		quoted := strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(password)
		if l, err := parseJAAS(`M required password="` + quoted + `";`); err != nil || l.options["password"] != password {
			t.Errorf("%q comes back as %q, %v", password, l.options["password"], err)
		}
	})
}

func FuzzPEMAndRules(f *testing.F) {
	data, _ := os.ReadFile("testdata/certificate.pem")
	f.Add(data, "RULE:(.*)/$1/L,DEFAULT")
	f.Fuzz(func(t *testing.T, data []byte, text string) {
		s, _ := readPEM(data, "", false)
		again, err := readPEM([]byte(encodeCertificates(s.certificates)), "", false)
		if err != nil || len(again.certificates) != len(s.certificates) {
			t.Errorf("%d certificates come back as %d, %v", len(s.certificates), len(again.certificates), err)
		}
		rules, _ := parseRules(text)
		for _, c := range s.certificates {
			_, _ = userOf(rules, subjectOf(c))
		}
	})
}
