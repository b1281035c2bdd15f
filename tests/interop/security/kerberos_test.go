//go:build interop

package security

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/securitytest"
)

func TestKerberosOnEveryListener(t *testing.T) {
	k := startKDC(t)
	// Java and kmirror get Red Hat's default. MIT's own programs would ask DNS.
	text, err := os.ReadFile(k.conf)
	must(t, err)
	conf := securitytest.WriteFile(t, "krb5.conf", bytes.Replace(text, []byte("hostname = false"), []byte("hostname = fallback"), 1))
	broker := k.login("kafka/localhost")
	ours := process.StartT(t, process.Options{
		Nodes: 3,
		Settings: settings{
			"listener.security.protocol.map": "PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT,INTERNAL:SASL_PLAINTEXT",
			"java.security.krb5.conf":        conf, "sasl.kerberos.service.name": "kafka",
			"sasl.kerberos.principal.to.local.rules":           `RULE:[2:$1-$2@$0](Ops-.*@KMIRROR\.TEST)s/-.*//L,DEFAULT`,
			"listener.name.plaintext.gssapi.sasl.jaas.config":  broker,
			"listener.name.controller.gssapi.sasl.jaas.config": broker,
			"listener.name.internal.gssapi.sasl.jaas.config":   broker,
			"authorizer.class.name":                            authorizer, "super.users": "User:kafka;User:ops",
		},
		Configure: func(n *process.Node, s settings) {
			s["advertised.listeners"] += ",PLAINTEXT://" + n.Addr
			for _, name := range []string{"advertised.listeners", "controller.quorum.voters"} {
				s[name] = strings.ReplaceAll(s[name], "127.0.0.1", "localhost")
			}
		},
	})
	addr := strings.Replace(ours.Nodes[0].Addr, "127.0.0.1", "localhost", 1)
	file := func(principal string) string {
		return writeFile(t, settings{
			"security.protocol": "SASL_PLAINTEXT", "sasl.kerberos.service.name": "kafka", "java.security.krb5.conf": conf,
			"sasl.jaas.config": k.login(principal),
		})
	}
	ops, app := file("Ops/desk"), file("app")
	java := func(file, stdin, command, want string) {
		t.Helper()
		words := strings.Fields(command)
		cmd, err := apache.Java{Options: append(apache.QuickJVM(), "-Djava.security.krb5.conf="+conf)}.
			Command(t.Context(), words[0], append(words[1:], "--bootstrap-server", addr, "--command-config", file)...)
		must(t, err)
		cmd.Stdin = strings.NewReader(stdin)
		if out, err := cmd.CombinedOutput(); !strings.Contains(string(out), want) {
			t.Fatalf("%s: %v\n%s\nwant %q", command, err, out, want)
		}
	}
	java(ops, "", "topics --create --topic t --replication-factor 3 --config min.insync.replicas=3", "Created topic t")
	java(app, "", "topics --create --topic u", "User:app lacks")
	java(ops, "", "acls --add --allow-principal User:app --operation Read --operation Write --topic t", "Adding ACLs")
	java(app, "hello\n", "console-producer --topic t", "")

	// librdkafka, unlike Java, has the broker prove who it is.
	kcat := k.command("kcat", "-C", "-e", "-q", "-t", "t", "-b", addr, "-X", "security.protocol=sasl_plaintext",
		"-X", "broker.address.family=v4", "-X", "sasl.kerberos.min.time.before.relogin=0")
	kcat.Env = append(kcat.Env, "KRB5_CLIENT_KTNAME="+k.keytab("app"), "KRB5CCNAME=MEMORY:kcat")
	kcat.Stderr = t.Output()
	if out, err := kcat.Output(); err != nil || string(out) != "hello\n" {
		t.Errorf("kcat printed %q, %v", out, err)
	}
	_, err = process.Run(t.Context(), "kafka-mirrors.sh", "--bootstrap-server", addr, "--command-config", ops, "--list")
	must(t, err)
}
