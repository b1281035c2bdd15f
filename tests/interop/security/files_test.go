//go:build interop

package security

import (
	"crypto/x509"
	"encoding/pem"
	"os/exec"
	"strings"
	"testing"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/securitytest"
	"github.com/kmirror/kmirror/protocol/props"
)

// defaults asks Apache Kafka for those of a "broker" or a "client".
func defaults(t *testing.T, of string) settings {
	out, err := apache.Run(t.Context(), "", "testdata/Defaults.java", of)
	must(t, err)
	all, err := props.Parse([]byte(out))
	if err != nil || len(all) < 50 {
		t.Fatalf("%d defaults, %v", len(all), err)
	}
	return all
}

// Each file goes first to Kafka's own program, and then to ours.
func TestFilesThatKafkaTakesAreTaken(t *testing.T) {
	ca := securitytest.NewAuthority(t)
	addrs, err := loopback.FreeAddrs(1)
	must(t, err)
	broker := merge(defaults(t, "broker"), keyStore(ca.Issue("broker"), "JKS"), settings{
		"logs.dir": t.TempDir(), "security.protocol": "PLAINTEXT", "offsets.topic.replication.factor": "1",
	})
	for _, own := range []string{"listeners", "listener.security.protocol.map", "node.id", "broker.id", "controller.quorum.voters"} {
		delete(broker, own)
	}
	kafka := apache.StartT(t, apache.Options{Listeners: []string{"SSL://" + addrs[0]}, Settings: broker})
	ours := process.StartT(t, process.Options{Settings: broker})

	old := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: securitytest.NegativeSerial(t)})
	withOld := ca.Store("PKCS12", "s3cret")
	keytool := exec.CommandContext(t.Context(), "keytool", "-importcert", "-noprompt", "-alias", "old", "-keystore", withOld,
		"-storepass", "s3cret", "-file", securitytest.WriteFile(t, "old.pem", old))
	if out, err := keytool.CombinedOutput(); err != nil {
		t.Fatalf("keytool: %v\n%s", err, out)
	}
	withoutMAC, err := pkcs12.Passwordless.EncodeTrustStore([]*x509.Certificate{ca.Certificate}, "")
	must(t, err)
	tls := merge(trustStore(ca, "PKCS12"), settings{"bootstrap.servers": addrs[0], "security.protocol": "SSL"})
	for name, file := range map[string]settings{
		"defaults": merge(defaults(t, "client"), tls),
		"other-programs-lines": merge(tls, settings{
			"ssl.client.auth": "required", "sasl.enabled.mechanisms": "PLAIN", "ssl.protocol": "SSL", "metadata.broker.list": kafka.Addr,
		}),
		"negative-serial": merge(tls, settings{"ssl.truststore.location": withOld}),
		"no-mac":          merge(tls, settings{"ssl.truststore.location": securitytest.WriteFile(t, "cacerts", withoutMAC)}),
	} {
		t.Run(name, func(t *testing.T) {
			path := writeFile(t, file)
			_, err := apache.Run(t.Context(), "", "topics", "--bootstrap-server", addrs[0], "--command-config", path, "--list")
			must(t, err)
			out, err := ours.Mirrors(t.Context(), "--create", "--mirror", name, "--mirror-config", path)
			if err != nil || !strings.Contains(out, name) {
				t.Errorf("%v\n%s", err, out)
			}
		})
	}
}
