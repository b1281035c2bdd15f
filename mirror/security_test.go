package mirror_test

import (
	"bytes"

	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/securitytest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A guarded cluster enforces ACLs on its listener SECURE, which has the PLAIN user dr. Its other listener is for a super user.
type guarded struct {
	*node
	addr string
}

func startGuarded(t *testing.T, protocol string, pairs ...string) *guarded {
	g := &guarded{}
	c := rig.Start(t, rig.Options{
		Settings: settings(append([]string{
			"listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SECURE:" + protocol, "inter.broker.listener.name=SECURE",
			"sasl.enabled.mechanisms=PLAIN",
			"sasl.jaas.config=" + securitytest.Login("Plain", "user_dr=s3cret"), "super.users=User:ANONYMOUS",
			"authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
		}, pairs...)...),
		Configure: func(_ int32, cfg *broker.Config) {
			socket := must(net.Listen("tcp", "127.0.0.1:0"))(t)
			g.addr, cfg.Listeners["SECURE"] = socket.Addr().String(), socket
			cfg.Settings["listeners"] += ",SECURE://" + g.addr
		},
	})
	g.node = &node{c, connect(t, c.Addrs())}
	for _, topic := range []string{"t", "u"} {
		must(g.adm.CreateTopic(t.Context(), 1, 1, nil, topic))(t)
	}
	return g
}

func (g *guarded) login(pairs ...string) map[string]string {
	return settings(append([]string{"bootstrap.servers=" + g.addr, "security.protocol=SASL_PLAINTEXT", "sasl.mechanism=PLAIN",
		"sasl.username=dr", "sasl.password=s3cret"}, pairs...)...)
}

func (g *guarded) grant(b *kadm.ACLBuilder, ops ...kadm.ACLOperation) {
	for _, result := range must(g.adm.CreateACLs(g.t.Context(),
		b.ResourcePatternType(kadm.ACLPatternLiteral).Allow("User:dr").AllowHosts().Operations(ops...)))(g.t) {
		ok(g.t, result.Err)
	}
}

func (n *node) awaitWords(topic, words string) {
	n.t.Helper()
	n.Await(n.t, func(p admin.Partition) bool { return strings.Contains(fmt.Sprintf("%+v", p), words) }, topic)
}

func TestAMirrorSaysWhyItIsRefusedAndRecovers(t *testing.T) {
	t.Parallel()
	ca := securitytest.NewAuthority(t)
	shows := func(id *securitytest.Identity) []string {
		return []string{"ssl.keystore.key=" + id.KeyPEM(), "ssl.keystore.certificate.chain=" + id.CertificatePEM(),
			"ssl.truststore.certificates=" + ca.CertificatePEM()}
	}
	source := startGuarded(t, "SASL_SSL", append(shows(ca.Issue("broker")), "listener.name.secure.ssl.client.auth=required")...)
	dr, ctx := startNode(t, 1, encoderSecret), t.Context()
	good := source.login(append(shows(ca.Issue("dr")), "security.protocol=SASL_SSL")...)
	for words, pair := range map[string]string{
		"SASL authentication failed": "sasl.password=wrong", "TLS handshake failed": "ssl.truststore.certificates=",
		"is security.protocol right": "security.protocol=SASL_PLAINTEXT",
	} {
		bad := maps.Clone(good)
		maps.Copy(bad, settings(pair))
		refused(t, errOf(dr.Admin.Create(ctx, "dr", bad, admin.CreateOptions{})), words)
	}
	source.grant(kadm.NewACLs().Topics("t", "u"), kadm.OpDescribeConfigs, kadm.OpDescribe)
	source.grant(kadm.NewACLs().Topics("u"), kadm.OpRead)
	source.writeOne("t")
	source.writeOne("u")
	must(dr.Admin.Create(ctx, "dr", good, admin.CreateOptions{}))(t)
	must(dr.Admin.Add(ctx, "dr", []string{"u"}, admin.AddOptions{}))(t)
	must(dr.Admin.Add(ctx, "dr", topicT, admin.AddOptions{}))(t)
	dr.awaitWords("t", "grant the mirror READ")
	source.writeOne("u")
	dr.AwaitCaughtUp(t, "u")
	source.grant(kadm.NewACLs().Topics("t"), kadm.OpRead)
	dr.AwaitCaughtUp(t, "t")
	for words, edit := range map[string][]string{"invalid username or password": {"sasl.password=wrong"},
		"expired on": shows(ca.Issue("dr", securitytest.Expired))} {
		refused(t, dr.Admin.Alter(ctx, "dr", settings(edit...)), "nothing is changed")
		dr.CutLink(source.addr) // With the source down, nothing is refused.
		ok(t, dr.Admin.Alter(ctx, "dr", settings(edit...)))
		dr.HealLinks()
		dr.awaitWords("t", words)
		source.writeOne("t")
		ok(t, dr.Admin.Replace(ctx, "dr", good))
		dr.AwaitCaughtUp(t, "t", "u")
	}
}

func (e *endpoint) writeOne(topic string) {
	e.t.Helper()
	ok(e.t, e.kafka.ProduceSync(e.t.Context(), &kgo.Record{Topic: topic, Value: []byte("hidden")}).FirstErr())
}

func TestAMirrorOutlivesItsTokensAndCallsOnlyListedURLs(t *testing.T) {
	t.Parallel()
	issuer := securitytest.NewIssuer(t, 3*time.Second)
	source := startGuarded(t, "SASL_PLAINTEXT", "sasl.enabled.mechanisms=OAUTHBEARER", "sasl.jaas.config=",
		"super.users=User:ANONYMOUS;User:dr",
		"sasl.oauthbearer.jwks.endpoint.url="+issuer.JWKSURL, "sasl.oauthbearer.expected.audience=kafka", "connections.max.reauth.ms=1000")
	file := settings("bootstrap.servers="+source.addr, "security.protocol=SASL_PLAINTEXT", "sasl.mechanism=OAUTHBEARER",
		"sasl.oauthbearer.token.endpoint.url="+issuer.TokenURL,
		"sasl.login.refresh.window.factor=0.3", "sasl.jaas.config="+securitytest.Login("OAuthBearer",
			`clientId=dr clientSecret="`+securitytest.ClientSecret+`"`))
	ctx := t.Context()
	refused(t, errOf(startNode(t, 1).Admin.Create(ctx, "dr", file, admin.CreateOptions{})), "mirror.allowed.urls="+issuer.TokenURL)
	equal(t, "tokens asked for", issuer.Issued.Load(), 0)
	dr := startNode(t, 1, "mirror.allowed.urls="+issuer.TokenURL, encoderSecret)
	must(dr.Admin.Create(ctx, "dr", file, admin.CreateOptions{}))(t)
	must(dr.Admin.Add(ctx, "dr", topicT, admin.AddOptions{}))(t)
	refused(t, dr.Admin.Alter(ctx, "dr", settings("sasl.oauthbearer.token.endpoint.url="+issuer.JWKSURL)), "may not call")
	refused(t, dr.Admin.Alter(ctx, "dr", settings("ssl.truststore.location=ca.pem")), "never reads")
	refused(t, dr.Admin.Alter(ctx, "dr", settings("config.providers=env")), "never reads")
	before := issuer.Issued.Load()
	brokertest.Eventually(t, func() error {
		if n := issuer.Issued.Load() - before; n < 2 {
			return fmt.Errorf("%d tokens have been replaced", n)
		}
		return nil
	})
	source.writeOne("t")
	dr.AwaitCaughtUp(t, "t")
}

func TestSecretsStayOutOfLogsAnswersAndTheDataDirectory(t *testing.T) {
	t.Parallel()
	source, dir, ctx := startGuarded(t, "SASL_PLAINTEXT", "super.users=User:ANONYMOUS;User:dr"), t.TempDir(), t.Context()
	log := must(os.OpenFile(filepath.Join(dir, "log"), os.O_CREATE|os.O_WRONLY, 0o600))(t)
	t.Cleanup(func() { _ = log.Close() })
	keys := settings("password.encoder.secret=first-s3cret")
	c := rig.Start(t, rig.Options{Dir: dir, Logger: slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug})),
		Configure: func(_ int32, cfg *broker.Config) { maps.Copy(cfg.Settings, keys) }})
	dr := &node{c, connect(t, c.Addrs())}
	restart := func(pairs ...string) {
		keys = settings(pairs...)
		ok(t, dr.Stop(1))
		ok(t, dr.Restart(1))
		source.writeOne("t")
	}
	must(dr.Admin.Create(ctx, "dr", source.login(), admin.CreateOptions{}))(t)
	equal(t, "created again", must(dr.Admin.Create(ctx, "dr", source.login(), admin.CreateOptions{}))(t).Unchanged, true)
	must(dr.Admin.Add(ctx, "dr", []string{"t", "u"}, admin.AddOptions{}))(t)
	dr.AwaitCaughtUp(t)
	restart("password.encoder.secret=second-s3cret")
	if cause := dr.awaitCause(admin.Mirroring, mirrormsg.CauseLocalError).Error(); !strings.HasPrefix(cause, "broker 1 cannot decrypt") {
		t.Errorf("the cause is %q", cause)
	}
	dr.awaitSyncCause("topics", "cannot decrypt", "mended here")
	refused(t, dr.Admin.Alter(ctx, "dr", settings("client.id=x")), "cannot decrypt")
	dr.FailOver(t, "dr", "u")
	restart("password.encoder.secret=second-s3cret", "password.encoder.old.secret=first-s3cret")
	dr.AwaitCaughtUp(t, "t")

	described := must(dr.Request(ctx, 1, &kmsg.DescribeConfigsRequest{IncludeSynonyms: true, Resources: []kmsg.DescribeConfigsRequestResource{
		{ResourceType: mirrormsg.ConfigResourceType, ResourceName: "dr"}, {ResourceType: kmsg.ConfigResourceTypeBroker, ResourceName: "1"},
	}}))(t).AppendTo(nil)
	if !bytes.Contains(described, []byte("sasl.password")) || hasSecret(described) {
		t.Errorf("the settings are described as %q", described)
	}
	ok(t, dr.Stop(1))
	ok(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && hasSecret(must(os.ReadFile(path))(t)) {
			t.Errorf("%s holds a secret", path)
		}
		return err
	}))
	equal(t, "the data directory's mode", must(os.Stat(dr.DataDir(1)))(t).Mode().Perm(), 0o700)
}

// hasSecret looks for "s3cret" as it is and in base64, at each of its three alignments.
func hasSecret(data []byte) bool {
	return slices.ContainsFunc([]string{"s3cret", "czNjcmV0", "MzY3Jld", "zM2NyZX"}, func(form string) bool {
		return bytes.Contains(data, []byte(form))
	})
}
