package broker_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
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
