//go:build interop

package monitoring

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/mirrortest"
)

var (
	screenshot = flag.String("screenshot", "", "save the status page as this PNG file")
	watchFor   = flag.Duration("watch-for", 0, "let the mirror run for this long before the status page is loaded")
)

const shipped = "../../../monitoring/"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, stdin, program string, args ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	var stderr strings.Builder
	cmd.Stdin = strings.NewReader(stdin)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s %v: %v\n%s%s", program, args, err, out, &stderr)
	}
	return string(out)
}

// startBusy starts a throttled mirror with live traffic in bursts, and one topic that the source denies.
func startBusy(t *testing.T, more ...string) (source *kfake.Cluster, dr *mirrortest.Cluster, metricsAddr string) {
	addrs, err := loopback.FreeAddrs(1)
	must(t, err)
	source = mirrortest.StartSource(t, kfake.ClusterID("prod-east"),
		kfake.SeedTopics(6, "orders", "payments", "clicks"), kfake.SeedTopics(1, append(more, "audit")...))
	dr = mirrortest.Start(t, mirrortest.Options{Dir: t.TempDir(), Settings: map[string]string{
		"metrics.listener": addrs[0], "mirror.metadata.refresh.interval.ms": "2000",
	}})
	dr.Mirror(t, "dr", source, ".*")
	dr.Await(t, func(p admin.Partition) bool { return p.Lag() == 0 })
	must(t, dr.Admin().Alter(t.Context(), "dr", map[string]string{"mirror.throttled.rate": "1000000"}))
	source.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Topic: "audit", Err: kerr.TopicAuthorizationFailed, Count: -1})
	dr.Await(t, func(p admin.Partition) bool { return len(p.Causes) > 0 }, "audit")
	producer, err := kgo.NewClient(kgo.SeedBrokers(source.ListenAddrs()...),
		kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.RecordPartitioner(kgo.RoundRobinPartitioner()))
	must(t, err)
	var producing sync.WaitGroup
	producing.Go(func() {
		for tick := 0; t.Context().Err() == nil; tick++ {
			for i := range []int{260, 40, 30, 20, 45, 25, 35}[tick/100%7] {
				topic := []string{"orders", "payments", "clicks", "clicks"}[i%4]
				producer.Produce(t.Context(), &kgo.Record{Topic: topic, Value: make([]byte, 1000)}, nil)
			}
			time.Sleep(100 * time.Millisecond)
		}
	})
	t.Cleanup(func() {
		producing.Wait()
		producer.Close()
	})
	return source, dr, addrs[0]
}

func TestAlertRulesAreValidAndFireWhenTheyShould(t *testing.T) {
	run(t, "", "promtool", "check", "rules", shipped+"alerts.yml")
	run(t, "", "promtool", "test", "rules", "alerts_test.yml")
}

// startPrometheus scrapes target, and returns a function that fails unless a query gives some series.
func startPrometheus(t *testing.T, target string) func(query string) error {
	dir := t.TempDir()
	config := fmt.Sprintf("scrape_configs: [{job_name: kmirror, scrape_interval: 1s, static_configs: [{targets: [%q]}]}]", target)
	must(t, os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(config), 0o600))
	addrs, err := loopback.FreeAddrs(1)
	must(t, err)
	cmd := exec.CommandContext(t.Context(), "prometheus",
		"--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address="+addrs[0], "--log.level=warn")
	cmd.Dir = dir
	cmd.Stderr = os.Stderr
	loopback.DieWithParent(cmd)
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return func(query string) error {
		resp, err := http.PostForm("http://"+addrs[0]+"/api/v1/query", url.Values{"query": {query}})
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		var answer struct {
			Error string
			Data  struct{ Result []any }
		}
		if err := json.NewDecoder(resp.Body).Decode(&answer); err != nil || len(answer.Data.Result) == 0 {
			return fmt.Errorf("%s gives no series: %s %w", query, answer.Error, err)
		}
		return nil
	}
}

func TestEveryDashboardQueryAndAlertFindsSeriesInRealPrometheus(t *testing.T) {
	_, _, metricsAddr := startBusy(t)
	query := startPrometheus(t, metricsAddr)
	text, err := os.ReadFile(shipped + "dashboard.json")
	must(t, err)
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	must(t, json.Unmarshal(text, &dashboard))
	rules, err := os.ReadFile(shipped + "alerts.yml")
	must(t, err)
	queries := regexp.MustCompile(`kmirror_\w+`).FindAllString(string(text), -1)
	for _, rule := range regexp.MustCompile(`expr: (.*?) (?:>|<|==) [\d.]+`).FindAllStringSubmatch(string(rules), -1) {
		queries = append(queries, rule[1]) // Without its threshold.
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.NewReplacer("$job", ".*", "$mirror", ".*", "$__rate_interval", "1m").Replace(target.Expr))
		}
	}
	for _, q := range queries {
		brokertest.Eventually(t, func() error { return query(q) })
	}
	t.Logf("ran %d queries", len(queries))
	resp, err := http.Get("http://" + metricsAddr + "/metrics")
	must(t, err)
	defer resp.Body.Close()
	var exposition strings.Builder
	_, err = io.Copy(&exposition, resp.Body)
	must(t, err)
	ours := slices.DeleteFunc(strings.SplitAfter(exposition.String(), "\n"), func(line string) bool {
		return !strings.Contains(line, "kmirror_")
	})
	run(t, strings.Join(ours, ""), "promtool", "check", "metrics")
}

func browse(t *testing.T, address string, args ...string) string {
	args = append(args, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
		"--user-data-dir="+t.TempDir())
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // Chromium does not start as root without it.
	}
	return run(t, "", "chromium", append(args, address)...)
}

func TestStatusPageInABrowserWithAThousandTopicsAndHostileText(t *testing.T) {
	var topics []string
	for i := range 996 {
		topics = append(topics, fmt.Sprintf("tenant-%03d", i))
	}
	source, dr, metricsAddr := startBusy(t, topics...)
	page := "http://" + metricsAddr + "/"
	time.Sleep(*watchFor)
	if *screenshot != "" {
		browse(t, page, "--screenshot="+*screenshot, "--window-size=1200,880", "--hide-scrollbars")
	}
	const hostile = `<img src=x onerror="document.title='owned'"><b>bold</b>`
	source.ControlKey(kmsg.DescribeConfigs.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		resp := req.ResponseKind().(*kmsg.DescribeConfigsResponse)
		for _, r := range req.(*kmsg.DescribeConfigsRequest).Resources {
			resp.Resources = append(resp.Resources, kmsg.DescribeConfigsResponseResource{
				ResourceName: r.ResourceName,
				ErrorCode:    -1,
				ErrorMessage: new(hostile),
			})
		}
		return resp, nil, true
	})
	brokertest.Eventually(t, func() error {
		if d, err := dr.Admin().Describe(t.Context(), "dr"); err != nil || len(d.SyncTroubles()) == 0 {
			return fmt.Errorf("sync has not failed: %w", err)
		}
		return nil
	})
	dom := browse(t, page, "--dump-dom")
	for _, want := range []string{
		"needs attention",
		"grant the mirror",
		"1,000, worst first",
		"&lt;b&gt;bold&lt;/b&gt;",
		"<polyline points=",
		"page=2",
	} {
		if !strings.Contains(dom, want) {
			t.Errorf("the page lacks %q", want)
		}
	}
	rows := strings.Count(dom, `<tr class="topic">`)
	if rows != 50 || strings.Contains(dom, "<img") || !strings.Contains(dom, "<title>(!) kmirror") {
		t.Errorf("the page has %d topics, or has taken text for markup:\n%s", rows, dom)
	}
	if rows := strings.Count(browse(t, page+"?q=TENANT-12", "--dump-dom"), `<tr class="topic">`); rows != 10 {
		t.Errorf("the filter leaves %d topics, want 10", rows)
	}
}

func TestKafkaConfigsSetsTheThrottles(t *testing.T) {
	_, dr, _ := startBusy(t)
	must(t, dr.Admin().Alter(t.Context(), "dr", nil, "mirror.throttled.rate"))
	for _, args := range []string{
		"--entity-type brokers --entity-name 0 --add-config mirror.replication.throttled.rate=20000",
		"--entity-type topics --entity-name clicks --add-config mirror.replication.throttled.replicas=[0:0,1:0,2:0,3:0,4:0,5:0]",
	} {
		common := []string{"--bootstrap-server", dr.ListenAddrs()[0], "--alter"}
		_, err := apache.Run(t.Context(), "", "configs", append(common, strings.Fields(args)...)...)
		must(t, err)
	}
	dr.Await(t, func(p admin.Partition) bool {
		return len(p.Causes) > 0 && strings.Contains(p.Causes[0].Message, "20000 bytes/s")
	}, "clicks")
	dr.AwaitCaughtUp(t, "orders")
}
