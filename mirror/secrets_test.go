package mirror_test

import (
	"encoding/json"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/securitytest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/rig"
)

// encoderSecret is the broker setting that a mirror with credentials needs.
const encoderSecret = "password.encoder.secret=for-tests"

// storeUnchecked gives the mirror "dr" settings as an earlier release could: with no check, and in the clear.
func storeUnchecked(t *testing.T, host *broker.Host, more map[string]string) {
	t.Helper()
	ok(t, host.CatchUp(t.Context()))
	var entry intent.MirrorEntry
	ok(t, json.Unmarshal(host.Image().Entries("mirror")["dr"], &entry))
	maps.Copy(entry.Settings, more)
	put := metadata.Entry{Space: "mirror", Key: "dr", Value: must(json.Marshal(entry))(t)}
	ok(t, host.Change(t.Context(), metadata.Change{Put: []metadata.Entry{put}})[0])
}

func TestSecretsMustBeGivenAgainWhenTheyWouldGoElsewhere(t *testing.T) {
	t.Parallel()
	source := startGuarded(t, "SASL_PLAINTEXT", "super.users=User:ANONYMOUS;User:dr")
	other := startFake(t)
	issuer := securitytest.NewIssuer(t, 0)
	dr := startNode(t, 1, encoderSecret, "mirror.allowed.urls="+issuer.TokenURL)
	must(dr.Admin.Create(t.Context(), "dr", source.login(), admin.CreateOptions{}))(t)
	dr.CutLink(source.addr, other.addrs[0]) // They would reject these logins.
	for _, pair := range []string{
		"bootstrap.servers=" + other.addrs[0],
		"bootstrap.servers=" + source.addr + "," + other.addrs[0],
		"security.protocol=SASL_SSL",
		"sasl.mechanism=SCRAM-SHA-256",
		"sasl.oauthbearer.token.endpoint.url=" + issuer.TokenURL,
		"ssl.endpoint.identification.algorithm=",
		"ssl.truststore.certificates=" + securitytest.NewAuthority(t).CertificatePEM(),
	} {
		name, _, _ := strings.Cut(pair, "=")
		refused(t, dr.Admin.Alter(t.Context(), "dr", settings(pair)), name, "give sasl.password again")
		dr.alter(pair, "sasl.password=s3cret")
		ok(t, dr.Admin.Replace(t.Context(), "dr", source.login()))
	}
	dr.HealLinks()
	refused(t, dr.Admin.Alter(t.Context(), "dr", nil, "security.protocol"), "security.protocol")
	dr.alter("client.id=other", "bootstrap.servers="+source.addr, "security.protocol=sasl_plaintext")
	must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	dr.AwaitCaughtUp(t)
}

func TestCredentialsNeedTheEncoderSecretAndATrustStoreDoesNot(t *testing.T) {
	t.Parallel()
	ca := securitytest.NewAuthority(t)
	id := ca.Issue("broker")
	trust := "ssl.truststore.certificates=" + ca.CertificatePEM()
	source := startGuarded(t, "SSL", "ssl.keystore.key="+id.KeyPEM(), "ssl.keystore.certificate.chain="+id.CertificatePEM(), trust)
	dr := startNode(t, 1)
	refused(t, errOf(dr.Admin.Create(t.Context(), "dr", source.login(), admin.CreateOptions{})), "sasl.password", "password.encoder.secret=")
	trustOnly := settings("bootstrap.servers="+source.addr, "security.protocol=SSL", trust)
	must(dr.Admin.Create(t.Context(), "dr", trustOnly, admin.CreateOptions{}))(t)
	key := settings("ssl.keystore.key="+id.KeyPEM(), "ssl.keystore.certificate.chain="+id.CertificatePEM())
	refused(t, dr.Admin.Alter(t.Context(), "dr", key), "store ssl.keystore.key unencrypted", "password.encoder.secret=")
}

func TestStoredCredentialsStillOpenAndAreSealedOnceEveryBrokerHasTheSecret(t *testing.T) {
	t.Parallel()
	source := startGuarded(t, "SASL_PLAINTEXT", "super.users=User:ANONYMOUS;User:dr")
	logPath := filepath.Join(t.TempDir(), "log")
	log := must(os.Create(logPath))(t)
	t.Cleanup(func() { _ = log.Close() })
	hosts := new(hosts)
	secrets := map[int32]string{}
	c := rig.Start(t, rig.Options{
		Brokers: 3,
		Beside:  []broker.Extension{hosts},
		Logger:  slog.New(slog.NewTextHandler(log, nil)),
		Configure: func(id int32, cfg *broker.Config) {
			cfg.Settings["password.encoder.secret"] = secrets[id]
		},
	})
	dr := &node{c, connect(t, c.Addrs())}
	dr.follow(source.endpoint)
	storeUnchecked(t, hosts.of(1), source.login())
	dr.alter("client.id=other") // What does not touch them needs no secret.
	source.writeOne("t")
	dr.AwaitCaughtUp(t)
	equal(t, "warnings", strings.Count(string(must(os.ReadFile(logPath))(t)), "stored unencrypted"), 3)

	inTheClear := func() bool { return hasSecret(hosts.of(1).Image().Entries("mirror")["dr"]) }
	restartWith := func(id int32, secret string) {
		secrets[id] = secret
		ok(t, dr.Stop(id))
		ok(t, dr.Restart(id))
	}
	restartWith(1, "same")
	restartWith(2, "same")
	restartWith(3, "mistyped")
	eventually(t, "every broker's proof", func() bool { return len(hosts.of(1).Image().Entries("mirror.key")) == 3 })
	source.writeOne("t")
	dr.AwaitCaughtUp(t)
	equal(t, "in the clear while one broker could not decrypt", inTheClear(), true)
	restartWith(3, "same")
	eventually(t, "the password to be sealed", func() bool { return !inTheClear() })
	source.writeOne("t")
	dr.AwaitCaughtUp(t)
}

func TestSettingsThatCannotWorkAreRefusedAtCreateAndAlter(t *testing.T) {
	source, dr := startPair(t)
	dr.follow(source.endpoint)
	for pair, words := range map[string]string{
		"client.id=" + strings.Repeat("x", 257):       "client.id",
		`mirror.groups.include="app"`:                 "quotes",
		`mirror.groups.include='app-.*,billing'`:      "quotes",
		`mirror.groups.exclude=["a","b"]`:             "quotes",
		"mirror.groups.include=app.* # the shop":      "comment",
		"mirror.topics.include=orders.*\t// new ones": "comment",
		"mirror.topics.include=orders payments":       "matches no topic",
		"mirror.topics.exclude=/tmp.*/":               "matches no topic",
		"mirror.acl.include=TOPIC;orders # only":      "comment",
		`mirror.acl.include=TOPIC;"orders"`:           "quotes",
		"mirror.acl.include=*;*;*;*;alice":            "write User:alice",
		`mirror.topic.properties.exclude="segment.*"`: "matches no setting",
		"mirror.topic.properties.exclude=.*":          "* alone",
	} {
		name, _, _ := strings.Cut(pair, "=")
		refused(t, dr.Admin.Alter(t.Context(), "dr", settings(pair)), name, words)
		given := settings("bootstrap.servers="+source.addrs[0], pair)
		refused(t, errOf(dr.Admin.Create(t.Context(), "new", given, admin.CreateOptions{})), name, words)
	}
	dr.alter(`mirror.groups.include=bob's app,app#1,\x22odd\x22,a [#]b`, `mirror.topics.include=[^ ]+\.v\d( )?`, "mirror.acl.include=")
}

func TestAStoredFilterThatMatchesNothingIsACause(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	dr, hosts := startNodeWithHosts(t, 1, quickSync)
	dr.follow(source.endpoint)
	storeUnchecked(t, hosts.of(1), settings(`mirror.groups.include="app"`))
	dr.awaitSyncCause("topics", "mirror.groups.include", "quotes")
	dr.alter("mirror.groups.include=app")
	dr.awaitSync()
}
