//go:build interop

// Package security tests TLS, SASL and ACLs against Apache Kafka and its tools.
package security

import (
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/rawlog"
	"github.com/kmirror/kmirror/internal/securitytest"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/security"
)

type settings = map[string]string

const (
	authorizer  = "org.apache.kafka.metadata.authorizer.StandardAuthorizer"
	sessionLife = 6 * time.Second
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func merge(all ...settings) settings {
	merged := settings{}
	for _, s := range all {
		maps.Copy(merged, s)
	}
	return merged
}

func client(t *testing.T, addr string) *kgo.Client {
	c, err := kgo.NewClient(kgo.SeedBrokers(addr), kgo.UnknownTopicRetries(-1), kgo.MetadataMinAge(50*time.Millisecond))
	must(t, err)
	t.Cleanup(c.Close)
	return c
}

func keyStore(id *securitytest.Identity, storeType string) settings {
	if storeType == "PEM" { // Java refuses a password with it.
		return settings{"ssl.keystore.type": storeType, "ssl.keystore.location": id.Store(storeType, "")}
	}
	return settings{"ssl.keystore.type": storeType, "ssl.keystore.location": id.Store(storeType, "s3cret"), "ssl.keystore.password": "s3cret"}
}

func trustStore(ca *securitytest.Identity, storeType string) settings {
	trust := settings{}
	for name, value := range keyStore(ca, storeType) {
		trust[strings.Replace(name, "keystore", "truststore", 1)] = value
	}
	return trust
}

// keytoolStore is a store as Kafka's guides make it: PKCS12 under the name .jks, with the key and the authority's certificate.
func keytoolStore(t *testing.T, ca, id *securitytest.Identity) string {
	path := filepath.Join(t.TempDir(), "client.jks")
	for _, args := range []string{
		"-importcert -noprompt -alias ca -keystore " + path + " -storepass s3cret -file " + ca.Store("PEM", ""),
		"-importkeystore -destkeystore " + path + " -deststorepass s3cret -srcstorepass s3cret -srckeystore " + id.Store("JKS", "s3cret"),
	} {
		if out, err := exec.CommandContext(t.Context(), "keytool", strings.Fields(args)...).CombinedOutput(); err != nil {
			t.Fatalf("keytool: %v\n%s", err, out)
		}
	}
	return path
}

// A securedSource is Apache Kafka with every mechanism on one listener and mutual TLS on another, which all know the user dr.
type securedSource struct {
	kafka       *apache.Broker
	*kgo.Client // Of a super user.
	ca          *securitytest.Identity
	issuer      *securitytest.Issuer
	kdc         *kdc
	sasl, mtls  string
}

func startSource(t *testing.T) *securedSource {
	addrs, err := loopback.FreeAddrs(2)
	must(t, err)
	s := &securedSource{ca: securitytest.NewAuthority(t), issuer: securitytest.NewIssuer(t, time.Hour), kdc: startKDC(t),
		sasl: strings.Replace(addrs[0], "127.0.0.1", "localhost", 1), mtls: addrs[1]}
	const prefix = "listener.name.sasl_ssl."
	s.kafka = apache.StartT(t, apache.Options{
		Java: apache.Java{Options: append(apache.QuickJVM(), "-Djava.security.krb5.conf="+s.kdc.conf, "-Djava.net.preferIPv4Stack=true",
			"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls="+s.issuer.JWKSURL)},
		Listeners: []string{"SASL_SSL://" + s.sasl, "SSL://" + s.mtls},
		Settings: merge(keyStore(s.ca.Issue("localhost"), "PKCS12"), trustStore(s.ca, "JKS"), settings{
			"ssl.client.auth":             "required",
			"ssl.principal.mapping.rules": "RULE:CN=(.*),O=test/$1/",
			"connections.max.reauth.ms":   fmt.Sprint(sessionLife.Milliseconds()),
			"authorizer.class.name":       authorizer, "super.users": "User:ANONYMOUS",
			"sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER,GSSAPI", "sasl.kerberos.service.name": "kafka",
			prefix + "plain.sasl.jaas.config":         securitytest.Login("Plain", `user_dr="s3cret"`),
			prefix + "scram-sha-256.sasl.jaas.config": securitytest.Login("Scram", ""),
			prefix + "scram-sha-512.sasl.jaas.config": securitytest.Login("Scram", ""),
			prefix + "gssapi.sasl.jaas.config":        s.kdc.login("kafka/localhost"),
			prefix + "oauthbearer.sasl.jaas.config":   securitytest.Login("OAuthBearer", `unsecuredLoginStringClaim_sub="unused"`),
			prefix + "oauthbearer.sasl.server.callback.handler.class": "org.apache.kafka.common.security.oauthbearer." +
				"OAuthBearerValidatorCallbackHandler",
			"sasl.oauthbearer.jwks.endpoint.url": s.issuer.JWKSURL, "sasl.oauthbearer.expected.audience": "kafka",
		}),
	})
	s.Client = client(t, s.kafka.Addr)
	admin := kadm.NewClient(s.Client)
	for _, mechanism := range []kadm.ScramMechanism{kadm.ScramSha256, kadm.ScramSha512} {
		altered, err := admin.AlterUserSCRAMs(t.Context(), nil, []kadm.UpsertSCRAM{
			{User: "dr", Mechanism: mechanism, Iterations: 4096, Password: "s3cret"},
		})
		must(t, errors.Join(err, altered.Error()))
	}
	// These are the least grants that the manual lists.
	for _, b := range []*kadm.ACLBuilder{
		kadm.NewACLs().Topics("*").Operations(kadm.OpRead, kadm.OpDescribeConfigs),
		kadm.NewACLs().Groups("*").Operations(kadm.OpDescribe), kadm.NewACLs().Clusters().Operations(kadm.OpDescribe),
	} {
		results, err := admin.CreateACLs(t.Context(), b.ResourcePatternType(kadm.ACLPatternLiteral).Allow("User:dr").AllowHosts())
		must(t, errors.Join(err, results[0].Err))
	}
	return s
}

// files returns a --mirror-config for each way in.
func (s *securedSource) files(t *testing.T) map[string]settings {
	sasl := func(mechanism, jaas string) settings {
		return merge(trustStore(s.ca, "JKS"), settings{
			"bootstrap.servers": s.sasl,
			"security.protocol": "SASL_SSL",
			"sasl.mechanism":    mechanism,
			"sasl.jaas.config":  jaas,
		})
	}
	const password = `username="dr" password="s3cret"`
	dr := s.ca.Issue("dr")
	mtls := settings{"bootstrap.servers": s.mtls, "security.protocol": "SSL"}
	both := keytoolStore(t, s.ca, dr)
	files := map[string]settings{
		"plain":     sasl("PLAIN", securitytest.Login("Plain", password)),
		"scram-256": sasl("SCRAM-SHA-256", securitytest.Login("Scram", password)),
		"scram-512": sasl("SCRAM-SHA-512", securitytest.Login("Scram", password)),
		"gssapi": merge(sasl("GSSAPI", s.kdc.login("dr")), settings{
			"sasl.kerberos.service.name":            "kafka",
			"java.security.krb5.conf":               s.kdc.conf,
			"sasl.kerberos.min.time.before.relogin": "1000",
		}),
		"oauth": merge(sasl("OAUTHBEARER", ""), oauthLogin(s.issuer, "dr")),
		"keytool": merge(mtls, settings{"ssl.keystore.location": both, "ssl.keystore.password": "s3cret",
			"ssl.truststore.location": both, "ssl.truststore.password": "s3cret", "ssl.protocol": "TLSv1.2"}),
	}
	for _, storeType := range []string{"JKS", "PKCS12", "PEM"} {
		files[storeType] = merge(mtls, keyStore(dr, storeType), trustStore(s.ca, storeType))
	}
	return files
}

func oauthLogin(issuer *securitytest.Issuer, user string) settings {
	return settings{
		"sasl.mechanism": "OAUTHBEARER", "sasl.oauthbearer.token.endpoint.url": issuer.TokenURL,
		"sasl.jaas.config": securitytest.Login("OAuthBearer",
			fmt.Sprintf(`clientId=%q clientSecret=%q`, user, securitytest.ClientSecret)),
		"sasl.login.callback.handler.class": "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler",
	}
}

// outliveSessions uses a connection of each kind after the end of its first session, when Kafka closes it unless it authenticates again.
func outliveSessions(t *testing.T, files map[string]settings) {
	conns := map[string]*protocol.Conn{}
	for name, file := range files {
		inline, err := security.Inline(file)
		must(t, err)
		c, err := security.NewClient(inline, nil)
		must(t, err)
		conns[name], err = protocol.Dial(t.Context(), file["bootstrap.servers"], c.Protect(protocol.ConnOptions{}))
		must(t, err)
		defer conns[name].Close()
	}
	time.Sleep(sessionLife) // Any longer does no harm.
	for name, conn := range conns {
		if _, err := conn.Request(t.Context(), kmsg.NewPtrDescribeClusterRequest()); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestMirrorsReachASecuredKafkaWithTheLeastGrants(t *testing.T) {
	source := startSource(t)
	ctx := t.Context()
	ours := process.StartT(t, process.Options{
		Settings: settings{
			"mirror.allowed.urls":                 source.issuer.TokenURL,
			"password.encoder.secret":             "s3cret",
			"mirror.metadata.refresh.interval.ms": "500",
		},
	})
	copied := client(t, ours.Bootstrap())
	files := source.files(t)
	tool := func(args ...string) string {
		t.Helper()
		out, err := ours.Mirrors(ctx, args...)
		must(t, err)
		return out
	}
	copyMore := func() {
		t.Helper()
		for name := range files {
			must(t, source.ProduceSync(ctx, &kgo.Record{Topic: name, Value: []byte(name)}).FirstErr())
			brokertest.Eventually(t, func() error {
				_, err := rawlog.CompareTopic(ctx, source.Client, copied, name)
				return err
			})
		}
	}
	for name, file := range files {
		_, err := kadm.NewClient(source.Client).CreateTopic(ctx, 1, 1, nil, name)
		must(t, errors.Join(err, source.ProduceSync(ctx, &kgo.Record{Topic: name}).FirstErr()))
		_, err = ours.CreateMirror(ctx, name, file)
		must(t, err)
		tool("--add", "--mirror", name, "--topic", name)
	}
	copyMore()
	outliveSessions(t, files)
	copyMore()

	wrong := []string{
		"--alter", "--mirror", "plain", "--add-config", "sasl.jaas.config=" + securitytest.Login("Plain", `username="dr" password="wrong"`),
	}
	if _, err := ours.Mirrors(t.Context(), wrong...); err == nil || !strings.Contains(err.Error(), "Invalid username or password") {
		t.Errorf("a wrong password gives %v", err)
	}
	must(t, syscall.Kill(source.kafka.PID(), syscall.SIGSTOP)) // A source that does not answer can refuse nothing.
	tool(wrong...)
	must(t, syscall.Kill(source.kafka.PID(), syscall.SIGCONT))
	brokertest.Eventually(t, func() error {
		if out := tool("--describe", "--mirror", "plain"); !strings.Contains(out, "Invalid username or password") {
			return errors.New(out)
		}
		return nil
	})
	tool("--alter", "--mirror", "plain", "--mirror-config", writeFile(t, files["plain"]))
	copyMore()

	var offsets kadm.Offsets
	offsets.AddOffset("plain", 0, 2, -1)
	must(t, kadm.NewClient(source.Client).CommitAllOffsets(ctx, "readers", offsets))
	tool("--promote", "--mirror", "plain", "--topic", "plain", "--quiet-period", "1s")
	synced, err := kadm.NewClient(copied).FetchOffsets(ctx, "readers")
	if at, _ := synced.Lookup("plain", 0); err != nil || at.At != 2 {
		t.Errorf("the group is at %d, %v; want 2", at.At, err)
	}
	tool("--verify", "--mirror", "gssapi", "--topic", "gssapi")
	wantNoSecret(t, ours.Nodes[0])
}
