//go:build interop

package security

import (
	"bytes"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/securitytest"
)

func writeFile(t *testing.T, s settings) string {
	path := filepath.Join(t.TempDir(), "client.properties")
	must(t, process.WriteProperties(path, s))
	return path
}

// wantNoSecret stops a node, and searches its log and its data for passwords and private keys.
func wantNoSecret(t *testing.T, n *process.Node) {
	must(t, n.Stop())
	for _, root := range []string{n.DataDir, n.OutputFile()} {
		must(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			data, err := os.ReadFile(path)
			// The metadata has its entries in base64, where "s3cret" takes three forms.
			for _, secret := range []string{"s3cret", "czNjcmV0", "MzY3Jld", "zM2NyZX", "PRIVATE KEY"} {
				if bytes.Contains(data, []byte(secret)) {
					t.Errorf("%s holds %q", path, secret)
				}
			}
			return err
		}))
	}
}

func TestOutsideClientsUseOurSecuredListeners(t *testing.T) {
	ca := securitytest.NewAuthority(t)
	issuer := securitytest.NewIssuer(t, time.Hour)
	ctx := t.Context()
	addrs, err := loopback.FreeAddrs(2)
	must(t, err)
	ours := process.StartT(t, process.Options{
		Settings: merge(keyStore(ca.Issue("broker"), "JKS"), trustStore(ca, "PKCS12"), settings{
			"ssl.client.auth": "required", "authorizer.class.name": authorizer, "super.users": "User:admin", "group.initial.rebalance.delay.ms": "0",
			"sasl.enabled.mechanisms":                       "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
			"sasl.oauthbearer.jwks.endpoint.url":            issuer.JWKSURL,
			"sasl.oauthbearer.expected.audience":            "kafka",
			"listener.name.sasl_ssl.plain.sasl.jaas.config": securitytest.Login("Plain", `user_admin="s3cret"`),
		}),
		Configure: func(_ *process.Node, s settings) { s["listeners"] += ",SASL_SSL://" + addrs[0] + ",SSL://" + addrs[1] },
	})
	sasl := merge(trustStore(ca, "JKS"), settings{"security.protocol": "SASL_SSL"})
	admin := writeFile(t, merge(sasl, settings{
		"sasl.mechanism":   "PLAIN",
		"sasl.jaas.config": securitytest.Login("Plain", `username="admin" password="s3cret"`),
	}))
	scram := writeFile(t, merge(sasl, settings{
		"sasl.mechanism":   "SCRAM-SHA-512",
		"sasl.jaas.config": securitytest.Login("Scram", `username="app" password="s3cret"`),
	}))
	mtls := writeFile(t, merge(sasl, keyStore(ca.Issue("tls"), "PKCS12"), settings{"security.protocol": "SSL"}))
	java := func(addr, file, stdin, command, want string) {
		t.Helper()
		words := strings.Fields(command)
		cmd, err := apache.Java{Options: append(apache.QuickJVM(), "-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls="+issuer.TokenURL)}.
			Command(ctx, words[0], append(words[1:], "--bootstrap-server", addr, "--command-config", file)...)
		must(t, err)
		cmd.Stdin = strings.NewReader(stdin)
		if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), want) {
			t.Fatalf("%s: %v\n%s\nwant %q", command, err, out, want)
		}
	}
	java(addrs[0], admin, "", "configs --alter --user app --add-config SCRAM-SHA-512=[password=s3cret]", "Completed")
	java(addrs[0], admin, "",
		"acls --add --allow-principal User:app --allow-principal User:CN=tls,O=test --producer --consumer --topic t --group g", "Adding ACLs")
	java(addrs[1], mtls, "", "topics --create --topic t", "Created topic t")
	java(addrs[0], scram, "hello\n", "console-producer --topic t", "")
	java(addrs[0], writeFile(t, merge(sasl, oauthLogin(issuer, "app"))), "",
		"console-consumer --topic t --group g --from-beginning --max-messages 1 --timeout-ms 60000", "hello")

	kcat := exec.CommandContext(ctx, "kcat", "-C", "-e", "-q", "-t", "t", "-b", addrs[0],
		"-X", "security.protocol=sasl_ssl", "-X", "ssl.ca.location="+ca.Store("PEM", ""), "-X", "ssl.endpoint.identification.algorithm=none",
		"-X", "sasl.mechanisms=SCRAM-SHA-512", "-X", "sasl.username=app", "-X", "sasl.password=s3cret")
	out, err := kcat.CombinedOutput()
	if err != nil || string(out) != "hello\n" {
		t.Errorf("kcat printed %q, %v", out, err)
	}
	_, err = process.Run(ctx, "kafka-mirrors.sh", "--bootstrap-server", "SASL_SSL://"+addrs[0], "--command-config", admin, "--list")
	must(t, err)
	_, err = process.Run(ctx, "kafka-mirrors.sh", "--bootstrap-server", addrs[0], "--command-config", scram, "--list")
	if err == nil || !strings.Contains(err.Error(), "User:app lacks DESCRIBE") {
		t.Errorf("listing mirrors without a grant: %v", err)
	}
	wantNoSecret(t, ours.Nodes[0])
}
