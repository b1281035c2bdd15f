package mirror_test

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/mirrormsg/report"
)

// A watched node is one broker and its metrics.
type watched struct {
	*node
	registry *prometheus.Registry
}

func startWatched(t *testing.T, pairs ...string) watched {
	registry := prometheus.NewPedanticRegistry()
	c := rig.Start(t, rig.Options{
		Settings:  settings(append(pairs, encoderSecret)...),
		Configure: func(_ int32, cfg *broker.Config) { cfg.Registry = registry },
	})
	return watched{&node{c, connect(t, c.Addrs())}, registry}
}

// metrics gives each counter, gauge and sum of a histogram by its name and label values, separated by spaces.
func (w watched) metrics() map[string]float64 {
	all := map[string]float64{}
	for _, family := range must(w.registry.Gather())(w.t) {
		for _, m := range family.Metric {
			name := strings.TrimPrefix(family.GetName(), "kmirror_")
			for _, label := range m.Label {
				name += " " + label.GetValue()
			}
			all[name] = m.GetGauge().GetValue() + m.GetCounter().GetValue() + m.GetHistogram().GetSampleSum()
		}
	}
	return all
}

func (w watched) troubles() []report.Trouble {
	return must(w.Admin.Describe(w.t.Context(), ""))(w.t).Troubles()
}

func TestEachTroubleIsNamedAndMovesAMetric(t *testing.T) {
	deny := func(key kmsg.Key, err *kerr.Error) func(*fake, watched) {
		return func(source *fake, _ watched) { source.Fault(kfake.Fault{Keys: []kmsg.Key{key}, Err: err, Count: -1}) }
	}
	for name, tc := range map[string]struct {
		cause         func(*fake, watched)
		words, metric string
	}{
		"source down": {func(source *fake, _ watched) { source.Close() }, "--remove to fail over",
			"mirror_unhealthy_partitions source-unreachable dr"},
		"topic denied": {deny(kmsg.Fetch, kerr.TopicAuthorizationFailed), "grant the mirror READ",
			"mirror_unhealthy_partitions source-denied dr"},
		"topic recreated": {func(source *fake, _ watched) { source.recreate("x") }, "recreated on the source",
			"mirror_partitions dr FAILED"},
		"group sync failing alone": {deny(kmsg.ListGroups, kerr.ClusterAuthorizationFailed), "sync of groups",
			"mirror_sync_errors_total groups dr"},
		"throttle below the inflow": {func(source *fake, dr watched) {
			dr.alter("mirror.throttled.rate=2000")
			eventually(source.t, "the lag to grow", func() bool {
				source.backlog("t", 1, 1, 1000)
				time.Sleep(50 * time.Millisecond)
				return len(dr.troubles()) > 0
			})
		}, "raise mirror.throttled.rate", "mirror_throttled_seconds_total throttle dr"},
		"source's quota": {func(source *fake, _ watched) {
			source.script(func(_ int64, resp *kmsg.FetchResponse, _ *kmsg.FetchResponseTopicPartition) bool {
				resp.ThrottleMillis = 50
				return true
			})
		}, "consumer_byte_rate", "mirror_throttled_seconds_total quota dr"},
		"retention overtook us": {func(source *fake, dr watched) {
			dr.pause()
			source.write("b", "c")
			ok(dr.t, source.DeleteRecords("t", 0, 3))
			dr.resume(admin.ResumeOptions{})
		}, "deleted offsets 1 to 2", "mirror_lost_records_total dr"},
		"disk full": {func(source *fake, dr watched) {
			dr.Disk(1).Fail(syscall.ENOSPC)
			dr.t.Cleanup(func() { dr.Disk(1).Fail(nil) }) // A broker that cannot write its checkpoint says so as it stops.
			source.write("b")
		}, "no space left on device", "failed_logs /data/node-1"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source, dr := startFake(t, kfake.SeedTopics(1, "t")), startWatched(t, "mirror.metadata.refresh.interval.ms=100")
			source.write("a")
			dr.follow(source.endpoint)
			equal(t, "troubles of an idle topic", dr.troubles(), nil)
			equal(t, tc.metric, dr.metrics()[tc.metric], 0)
			tc.cause(source, dr)
			brokertest.Eventually(t, func() error {
				if told := fmt.Sprint(dr.troubles()); !strings.Contains(told, tc.words) || dr.metrics()[tc.metric] == 0 {
					return fmt.Errorf("%s is %v, and describe says %s", tc.metric, dr.metrics()[tc.metric], told)
				}
				return nil
			})
		})
	}
}

func TestBadPasswordIsNamedAndMovesAMetric(t *testing.T) {
	t.Parallel()
	source := rig.StartSource(t, kfake.SeedTopics(1, "t"), kfake.EnableSASL(), kfake.Superuser("PLAIN", "dr", "right"))
	dr := startWatched(t)
	must(dr.Admin.Create(t.Context(), "dr", settings("bootstrap.servers="+source.ListenAddrs()[0],
		"security.protocol=SASL_PLAINTEXT", "sasl.mechanism=PLAIN", "sasl.username=dr", "sasl.password=right"), admin.CreateOptions{}))(t)
	must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	dr.AwaitCaughtUp(t)
	equal(t, "a success is counted", dr.metrics()["mirror_authentications_total dr success"] > 0, true)
	dr.CutLink(source.ListenAddrs()...) // Or else it would be refused.
	dr.alter("sasl.password=wrong")
	dr.HealLinks()
	refused(t, dr.awaitCause(admin.Mirroring, "source-authentication"), "--alter the mirror's credentials")
	equal(t, "a failure is counted", dr.metrics()["mirror_authentications_total dr failure"] > 0, true)
}

func TestRepeatedLoginsAndRequestSizesAreMeasured(t *testing.T) {
	t.Parallel()
	source, dr := startGuarded(t, "SASL_PLAINTEXT", "super.users=User:ANONYMOUS;User:dr", "connections.max.reauth.ms=1000"), startWatched(t)
	must(dr.Admin.Create(t.Context(), "dr", source.login(), admin.CreateOptions{}))(t)
	must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	eventually(t, "a repeated login", func() bool { return dr.metrics()["mirror_reauthentication_duration_seconds dr success"] > 0 })
	sizes := dr.metrics()["mirror_request_size_bytes dr"]
	if sent := dr.metrics()["mirror_sent_bytes_total dr "+source.addr]; sizes == 0 || sizes > sent {
		t.Errorf("the requests add up to %v bytes, of %v sent", sizes, sent)
	}
}

func TestPartitionSeriesAreCappedToTheWorstAndGoWithTheirMirror(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(9, "t")), startWatched(t, "mirror.metrics.max.partitions=2")
	dr.follow(source.endpoint)
	source.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Partitions: []int32{4, 7}, Err: kerr.TopicAuthorizationFailed, Count: -1})
	named := func(prefix string) []string {
		return slices.DeleteFunc(slices.Sorted(maps.Keys(dr.metrics())), func(name string) bool { return !strings.HasPrefix(name, prefix) })
	}
	eventually(t, "the worst two", func() bool {
		return slices.Equal(named("mirror_partition_"), []string{"mirror_partition_rpo_seconds dr 4 t", "mirror_partition_rpo_seconds dr 7 t"})
	})
	dr.FailOver(t, "dr", "t")
	equal(t, "stopped partitions", dr.metrics()["mirror_partitions dr STOPPED"], 9)
	must(dr.Admin.Delete(t.Context(), "dr"))(t)
	eventually(t, "the mirror's series to go", func() bool { return len(named("mirror_")) == 0 })
}

func TestEveryMetricIsDocumentedAndEveryDocumentedOneExists(t *testing.T) {
	t.Parallel()
	name := regexp.MustCompile(`kmirror_\w+`)
	descs, have := make(chan *prometheus.Desc, 1000), map[string]bool{}
	startWatched(t).registry.Describe(descs)
	close(descs)
	for d := range descs {
		have[name.FindString(d.String())] = true
	}
	documented := slices.Compact(slices.Sorted(slices.Values(name.FindAllString(string(must(os.ReadFile("../docs/metrics.md"))(t)), -1))))
	equal(t, "documented metrics", documented, slices.Sorted(maps.Keys(have)))
}

func TestDescribeDoesNotWaitForABlackHoledSource(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(1, "t")), startNode(t, 1, "request.timeout.ms=900000", "replica.socket.timeout.ms=100")
	dr.follow(source.endpoint)
	dr.BlackholeLink(source.addrs...)
	refused(t, dr.awaitCause(admin.Mirroring, "source-unreachable"), source.addrs[0])
	var took []time.Duration
	for range 5 {
		began := time.Now()
		must(dr.Admin.Describe(t.Context(), "dr"))(t)
		took = append(took, time.Since(began))
	}
	t.Logf("describe took %v", took)
	slices.Sort(took)
	if took[2] > 2*time.Second { // The median, so that one stall of the machine does not count.
		t.Error("that is outside the promise of 2 s")
	}
}
