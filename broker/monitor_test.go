package broker_test

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/crypto/bcrypt"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/securitytest"
)

func TestMetricsListenerShowsHealthAndFollowsTheQuorum(t *testing.T) {
	t.Parallel()
	c := brokertest.Start(t, brokertest.Options{Brokers: 3, Dir: t.TempDir(), Settings: map[string]string{"metrics.listener": "127.0.0.1:0"}})
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	await := func(path string, code int, words ...string) {
		t.Helper()
		brokertest.Eventually(t, func() error {
			resp, err := client.Get("http://" + c.MetricsAddr(1) + path)
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			body, err := io.ReadAll(resp.Body)
			for _, word := range words {
				if !strings.Contains(string(body), word) {
					return fmt.Errorf("%s lacks %q", path, word)
				}
			}
			if resp.StatusCode != code {
				return fmt.Errorf("%s: status %d, want %d", path, resp.StatusCode, code)
			}
			return err
		})
	}
	await("/readyz", 200)
	await("/debug/pprof/", 404)
	await("/metrics", 200, "go_goroutines", `kmirror_brokers{state="active"} 3`,
		`kmirror_requests_total{request="DescribeCluster"`, "kmirror_disk_free_bytes{")
	c.Isolate(1)
	await("/readyz", 503, "controller")
	await("/metrics", 200, "kmirror_controller_reachable 0")
	await("/healthz", 200)
}

func TestAGivenRegistryOutlivesARestart(t *testing.T) {
	t.Parallel()
	registry := prometheus.NewPedanticRegistry()
	c := brokertest.Start(t, brokertest.Options{Configure: func(_ int32, cfg *broker.Config) { cfg.Registry = registry }})
	if err := c.Stop(1); err != nil {
		t.Fatal(err)
	} else if left, _ := registry.Gather(); len(left) > 0 {
		t.Errorf("%s stayed registered", left[0].GetName())
	} else if err := c.Restart(1); err != nil {
		t.Fatal(err)
	} else if again, err := registry.Gather(); len(again) == 0 || err != nil {
		t.Errorf("got %d metrics, %v", len(again), err)
	}
}

func TestMetricsListenerTakesPrometheussWebConfiguration(t *testing.T) {
	t.Parallel()
	ca := securitytest.NewAuthority(t)
	store := ca.Issue("metrics").Store("PEM", "")
	hash, _ := bcrypt.GenerateFromPassword([]byte("s3cret"), bcrypt.MinCost)
	file := securitytest.WriteFile(t, "web.yml",
		fmt.Appendf(nil, "tls_server_config:\n  cert_file: %s\n  key_file: %[1]s\nbasic_auth_users:\n  prometheus: %s\n", store, hash))
	c := brokertest.Start(t, brokertest.Options{Settings: map[string]string{"metrics.listener": "127.0.0.1:0", "web.config.file": file}})
	roots := x509.NewCertPool()
	roots.AddCert(ca.Certificate)
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots}}}
	for prefix, want := range map[string]int{
		"https://prometheus:s3cret@": 200, "https://prometheus:wrong@": 401, "https://": 401, "http://prometheus:s3cret@": 400,
	} {
		resp, err := client.Get(prefix + c.MetricsAddr(1) + "/metrics")
		if err != nil && want == 400 { // The server may hang up before its refusal is read.
			continue
		} else if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		if resp.StatusCode != want {
			t.Errorf("%s: status %d, want %d", prefix, resp.StatusCode, want)
		}
	}

	for _, text := range []string{
		"basic_auth_users:\n  a: s3cret", "basic_auth_users: s3cret", "basic_auth_user: {}", "tls_server_config:\n  cert_file: a",
	} {
		err := errors.Join(c.Stop(1), os.WriteFile(file, []byte(text), 0o600), c.Restart(1))
		if err == nil || !strings.Contains(err.Error(), "web.config.file") || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%q: %v", text, err)
		}
	}
}
