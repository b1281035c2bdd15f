package cli

import (
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kmirror/kmirror/mirror/mirrortest"
)

func TestSettingsGoOutAsAFileAndComeBackWithTheirSecrets(t *testing.T) {
	source := mirrortest.StartSource(t, kfake.SeedTopics(1, "t"), kfake.EnableSASL(), kfake.Superuser("PLAIN", "dr", "hunter2"))
	dr := mirrortest.Start(t, mirrortest.Options{Settings: map[string]string{"password.encoder.secret": strings.Repeat("s", 32)}})
	in := "--bootstrap-server " + dr.ListenAddrs()[0] + " --mirror dr"
	login := "bootstrap.servers=" + source.ListenAddrs()[0] + "\nsecurity.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.username=dr\n"
	expect(t, in+" --create --mirror-config "+file(t, login+"sasl.password=hunter2\ngroups.include=app\\\\..*"), 0, "Created .*", "")
	var exported strings.Builder
	Run(t.Context(), strings.Fields(in+" --describe --settings"), &exported, t.Output())
	if text := exported.String(); strings.Contains(text, "hunter2") || !strings.Contains(text, `mirror.groups.include=app\\..*`) {
		t.Fatalf("the settings are shown as:\n%s", text)
	}

	expect(t, in+" --alter --add-config mirror.throttled.rate=1000000", 0,
		`Altered mirror dr .* mirror.throttled.rate \(default\) 1000000`, "")
	again := in + " --alter --mirror-config " + file(t, exported.String())
	const dropped = `mirror dr SETTING BEFORE AFTER mirror.throttled.rate 1000000 \(default\)`
	expect(t, again+" --dry-run", 0, "Would alter "+dropped, "")
	expect(t, again, 0, "Altered "+dropped, "")
	expect(t, in+" --add --topic t", 0, "Added .*", "") // So the password is still there.
	expect(t, in+" --recover --topic t", 0, "Resumed .*", "")
	expect(t, in+" --describe --failed", 0, "MIRROR .* RPO", "")
	expect(t, strings.Replace(in, "dr", "new", 1)+" --create --mirror-config m.properties", 1, "",
		"Error: sasl.password stands for a secret .*")
	expect(t, in+" --alter --delete-config groups.include", 0, `Altered .* mirror.groups.include \S+ \(default\)`, "")

	var history strings.Builder
	Run(t.Context(), strings.Fields(in+" --history --json"), &history, t.Output())
	if text := history.String(); strings.Contains(text, "hunter2") || !strings.Contains(text, `"set sasl.password"`) {
		t.Errorf("the history is:\n%s", text)
	}
}

func TestFilesThatWouldCopyMoreThanTheyAskAreRefused(t *testing.T) {
	dr := mirrortest.Start(t, mirrortest.Options{})
	create := "--bootstrap-server " + dr.ListenAddrs()[0] + " --mirror dr --create --mirror-config "
	const address = "bootstrap.servers=127.0.0.1:1\n"
	expect(t, create+file(t, address+"acls.exclude=TOPIC;x"), 1, "", "Error: acls.exclude is not supported; .*")
	expect(t, create+file(t, address+"topics.include=a\nmirror.topics.include=b"), 1, "", "Error: topics.include and mirror.topics.include .*")
	mirrorMaker := "clusters = a, b\na.bootstrap.servers=old:9092\nb.bootstrap.servers=new:9092\na->b.enabled=true\nb->a.enabled=false\n" +
		"a->b.topics=orders.*\nsync.topic.acls.enabled=false\na.security.protocol=SASL_SSL\na.sasl.jaas.config=hunter2\n"
	expect(t, create+file(t, mirrorMaker), 1, "", `Error: these are settings of MirrorMaker 2\. [^#]* # a->b bootstrap.servers=old:9092 `+
		`mirror.acl.include= mirror.groups.exclude=\S+ mirror.groups.include=\.\* mirror.topics.exclude=\S+ mirror.topics.include=orders\.\* `+
		`security.protocol=SASL_SSL sasl.jaas.config=<the value of a.sasl.jaas.config>`)
}
