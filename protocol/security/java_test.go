package security

import (
	"crypto/x509"
	"encoding/pem"
	"os"
	"testing"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/kmirror/kmirror/internal/securitytest"
)

// The interop tests show that Java takes the same.
func TestClientFilesThatJavaTakes(t *testing.T) {
	ca := securitytest.NewAuthority(t)
	broker := ca.Issue("broker")
	l := listen(t, "SSL", settings{"ssl.keystore.key": broker.KeyPEM(), "ssl.keystore.certificate.chain": broker.CertificatePEM()})
	trust := "ssl.truststore.location=" + ca.Store("PEM", "") + "\n"
	withoutMAC, err := pkcs12.Passwordless.EncodeTrustStore([]*x509.Certificate{ca.Certificate}, "")
	defaults, readErr := os.ReadFile("testdata/client-defaults.properties")
	if err != nil || readErr != nil {
		t.Fatal(err, readErr)
	}
	negative := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: securitytest.NegativeSerial(t)})
	for name, file := range map[string]string{
		"every default":     string(defaults) + trust,
		"a broker's lines":  trust + "ssl.client.auth=required\nsasl.enabled.mechanisms=PLAIN\nsecurity.inter.broker.protocol=SSL",
		"ssl.protocol=SSL":  trust + "ssl.protocol=SSL",
		"a negative serial": "ssl.truststore.location=" + securitytest.WriteFile(t, "ca", append(negative, ca.CertificatePEM()...)),
		"no MAC":            "ssl.truststore.password=changeit\nssl.truststore.location=" + securitytest.WriteFile(t, "ca", withoutMAC),
	} {
		_, c, err := resolve(file + "\nsecurity.protocol=SSL")
		if err == nil {
			_, err = connect(t, c, l, "127.0.0.1")
		}
		if err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestLibrdkafkasNameForTheBootstrapServers(t *testing.T) {
	for file, want := range map[string]string{"metadata.broker.list=a:1": "a:1", "metadata.broker.list=a:1\nbootstrap.servers=b:1": "b:1"} {
		if got, _, err := resolve(file); err != nil || len(got) != 1 || got["bootstrap.servers"] != want {
			t.Errorf("%q gives %v, %v", file, got, err)
		}
	}
}

func TestACertificateSignedWithSHA1IsRefusedByName(t *testing.T) {
	ca := securitytest.NewAuthority(t)
	broker := ca.Issue("broker", func(c *x509.Certificate) { c.SignatureAlgorithm = x509.ECDSAWithSHA1 })
	l := listen(t, "SSL", settings{"ssl.keystore.key": broker.KeyPEM(), "ssl.keystore.certificate.chain": broker.CertificatePEM()})
	wantOutcome(t, l, "127.0.0.1", "SHA1", settings{"security.protocol": "SSL", "ssl.truststore.certificates": ca.CertificatePEM()})
}
