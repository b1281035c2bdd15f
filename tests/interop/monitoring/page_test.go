//go:build interop

package monitoring

// These tests use the status page in a browser, as an operator on call would.

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/internal/securitytest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/mirrortest"
)

var screenshots = flag.String("screenshots", "", "save the pages of the worst night in this directory")

// A tab is one of a headless browser.
type tab struct {
	t   *testing.T
	ctx context.Context
}

func openTab(t *testing.T) *tab {
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath("chromium"),
		chromedp.WSURLReadTimeout(3*time.Minute),
		chromedp.Flag("disable-component-update", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))
	ctx, closeBrowser := chromedp.NewExecAllocator(t.Context(), options...)
	t.Cleanup(closeBrowser)
	ctx, closeTab := chromedp.NewContext(ctx)
	t.Cleanup(closeTab)
	must(t, chromedp.Run(ctx)) // The browser lasts as long as the context of its first use.
	return &tab{t: t, ctx: ctx}
}

func (b *tab) do(actions ...chromedp.Action) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	must(b.t, chromedp.Run(ctx, actions...))
}

func (b *tab) evaluate(expression string) (result string, _ error) {
	awaited := func(p *runtime.EvaluateParams) *runtime.EvaluateParams { return p.WithAwaitPromise(true) }
	err := chromedp.Run(b.ctx, chromedp.Evaluate("(async () => String("+expression+"))()", &result, awaited))
	return strings.Join(strings.Fields(result), " "), err
}

// shows refreshes the page, as its timer would, until its text matches a pattern.
func (b *tab) shows(pattern string) {
	b.t.Helper()
	brokertest.Eventually(b.t, func() error {
		text, err := b.evaluate("(await refresh(), document.body.innerText)")
		if err == nil && !regexp.MustCompile(pattern).MatchString(text) {
			return fmt.Errorf("the page does not match %q: %s", pattern, text)
		}
		return err
	})
}

func (b *tab) has(expression, want string) {
	b.t.Helper()
	if got, err := b.evaluate(expression); got != want || err != nil {
		b.t.Errorf("%s is %q, %v; want %q", expression, got, err, want)
	}
}

// look checks that the page fits a phone and a desk.
func (b *tab) look(name string) {
	b.t.Helper()
	for _, width := range []int64{390, 1200} {
		var picture []byte
		b.do(chromedp.EmulateViewport(width, 800), chromedp.FullScreenshot(&picture, 100))
		b.has(`[...document.querySelectorAll("td, dd, .message")].filter(e => e.getBoundingClientRect().right > innerWidth).length`, "0")
		b.has(`[...document.querySelectorAll(".message")].filter(e => e.offsetWidth < 300).length`, "0")
		if *screenshots != "" {
			must(b.t, os.WriteFile(filepath.Join(*screenshots, fmt.Sprint(name, "-", width, ".png")), picture, 0o600))
		}
	}
}

func fill(t *testing.T, source *kfake.Cluster, topic string, batches, records int) {
	client := brokertest.NewClient(t, source.ListenAddrs(), kgo.ProducerBatchCompression(kgo.NoCompression()))
	for range batches {
		var batch []*kgo.Record
		for range records {
			batch = append(batch, &kgo.Record{Topic: topic, Value: make([]byte, 1000)})
		}
		must(t, client.ProduceSync(t.Context(), batch...).FirstErr())
	}
}

func TestTheWorstNight(t *testing.T) {
	ctx := t.Context()
	var denied []string
	for i := range 25 {
		denied = append(denied, fmt.Sprintf("denied-%02d", i))
	}
	source := mirrortest.StartSource(t, kfake.SeedTopics(2, "audit", "orders", "resting", "vanishing"), kfake.SeedTopics(1, denied...))
	addrs, err := loopback.FreeAddrs(1)
	must(t, err)
	dr := mirrortest.Start(t, mirrortest.Options{Dir: t.TempDir(), Settings: map[string]string{"metrics.listener": addrs[0]}})
	page := "http://" + addrs[0] + "/"
	b := openTab(t)
	b.do(chromedp.Navigate(page))
	b.shows(`kafka-mirrors.sh --bootstrap-server ` + dr.ListenAddrs()[0] + ` --create --mirror dr --mirror-config ` +
		`.* RPO, the recovery point, is`)
	b.look("empty")

	b.do(chromedp.SendKeys("input", "half a wo", chromedp.ByQuery))
	dr.Mirror(t, "dr", source, ".*")
	b.shows("is healthy")
	b.has(`document.querySelector("input").value + ", " + document.activeElement.name`, "half a wo, q")

	must(t, dr.Admin().Alter(ctx, "dr", map[string]string{"mirror.throttled.rate": "100000"}))
	fill(t, source, "orders", 400, 50)
	b.shows(`Time left \d`)

	for _, topic := range denied {
		source.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Topic: topic, Err: kerr.TopicAuthorizationFailed, Count: -1})
	}
	_, err = kadm.NewClient(mirrortest.NewClient(t, source)).DeleteTopic(ctx, "vanishing")
	must(t, err)
	_, err = dr.Admin().Pause(ctx, "dr", []string{"resting"}, admin.PauseOptions{})
	must(t, err)
	b.shows(`Causes worst first vanishing-0, vanishing-1 dr · source-topic-deleted .*source-denied .*--resume` +
		`.* Failed topics 1 Paused topics 1`)
	b.look("causes")
	b.do(chromedp.Navigate(page + "?state=paused"))
	b.shows(`Topics 1, worst first .* resting dr PAUSED`)
	b.do(chromedp.Click(`tr.topic a`, chromedp.ByQuery), chromedp.WaitVisible("tr.partition", chromedp.ByQuery))
	b.shows(`Partitions of resting 2, .* 0 PAUSED .* 1 PAUSED`)
	b.look("partitions")

	source.Close()
	b.do(chromedp.Navigate(page))
	b.shows(`now: unknown .* RPO vanishing dr FAILED (\S+ ){5}orders dr`)
	result := dr.FailOver(t, "dr", ".*")
	var lost int64
	for _, topic := range result.Topics {
		for _, receipt := range topic.Receipts {
			lost += max(0, receipt.LostRecords)
		}
	}
	b.shows(fmt.Sprintf(`has failed over 29 topic.* Known lost (≥ )?%d,%03d .* orders dr \S+Z, \S+ ago .* Stopped topics 29`,
		lost/1000, lost%1000))
	b.look("failover")

	dr.Kill(t, 0)
	b.shows("This is out of date")
	dr.Restart(t, 0)
	b.shows("^kmirror has failed over")
}

func TestThePageTellsOfASecuredKafkaAndShowsNoSecret(t *testing.T) {
	const password = "never-on-the-page"
	addrs, err := loopback.FreeAddrs(2)
	must(t, err)
	kafka := apache.StartT(t, apache.Options{Listeners: []string{"SASL_PLAINTEXT://" + addrs[0]}, Settings: map[string]string{
		"authorizer.class.name":   "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
		"super.users":             "User:ANONYMOUS",
		"sasl.enabled.mechanisms": "PLAIN",
		"listener.name.sasl_plaintext.plain.sasl.jaas.config": securitytest.Login("Plain", `user_dr="`+password+`"`),
	}})
	source := kadm.NewClient(brokertest.NewClient(t, []string{kafka.Addr}))
	_, err = source.CreateTopic(t.Context(), 2, 1, nil, "orders")
	must(t, err)
	grant := func(ops ...kadm.ACLOperation) {
		acls := kadm.NewACLs().Topics("orders").ResourcePatternType(kadm.ACLPatternLiteral).Allow("User:dr").Operations(ops...)
		_, err := source.CreateACLs(t.Context(), acls)
		must(t, err)
	}
	grant(kadm.OpDescribe, kadm.OpDescribeConfigs)
	dr := mirrortest.Start(t, mirrortest.Options{Settings: map[string]string{"metrics.listener": addrs[1], "password.encoder.secret": "key"}})
	_, err = dr.Admin().Create(t.Context(), "dr", map[string]string{
		"bootstrap.servers": addrs[0], "security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN",
		"sasl.username": "dr", "sasl.password": password, "mirror.acl.include": "",
	}, admin.CreateOptions{})
	must(t, err)
	brokertest.Eventually(t, func() error {
		_, err := dr.Admin().Add(t.Context(), "dr", []string{"orders"}, admin.AddOptions{})
		return err
	})

	b := openTab(t)
	b.do(chromedp.Navigate("http://" + addrs[1] + "/"))
	b.shows(`orders-0, orders-1 dr · source-denied .*grant the mirror READ.* now: unknown .*now: \S+ \S*B/s`)
	b.look("secured")
	b.has(`document.documentElement.outerHTML.includes("`+password+`")`, "false")
	grant(kadm.OpRead)
	b.shows("is healthy")
	kafka.Kill()
	b.shows(`source-unreachable .*now: unknown`)
	b.has(`document.documentElement.outerHTML.includes("`+password+`")`, "false")
}
