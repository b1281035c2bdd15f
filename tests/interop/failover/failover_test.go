//go:build interop

// Package failover kills Apache Kafka under transactional applications while some topics are throttled, fails over, and audits the copy.
package failover

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/internal/workload"
	"github.com/kmirror/kmirror/mirror/admin"
)

var runs = flag.Int("runs", 1, "how often each release of Apache Kafka is killed")

// lastWord follows all the others, so that its count shows that they have been counted.
const lastWord = "end"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A site is a standby for one release of Apache Kafka, and a JVM for Kafka Streams.
type site struct {
	source  apache.Options
	ours    *process.Cluster
	mirrors *admin.Client
	streams io.Writer // Nil if the release is too old for exactly_once_v2.
	runs    int
}

func startSite(t *testing.T, version string) *site {
	s := &site{source: apache.Options{Version: version}}
	if version != apache.Oldest {
		cmd, err := apache.Java{}.Command(t.Context(), filepath.Join("testdata", "Tally.java"))
		must(t, err)
		s.streams, err = cmd.StdinPipe()
		must(t, errors.Join(err, cmd.Start()))
		t.Cleanup(func() { _ = cmd.Wait() }) // The test's context kills it.
	}
	s.ours = process.StartT(t, process.Options{Settings: map[string]string{
		"mirror.metadata.refresh.interval.ms": "1000", "mirror.replication.throttled.rate": "200",
		"group.initial.rebalance.delay.ms": "0", "log.cleaner.backoff.ms": "100",
	}})
	var err error
	s.mirrors, err = admin.New(admin.Config{Bootstrap: s.ours.Bootstrap()})
	must(t, err)
	return s
}

// A run is one disaster, with a source, topics and a mirror of its own.
type run struct {
	*site
	t              *testing.T
	kafka          *apache.Broker
	estate         workload.Estate
	mirror         string
	words, counts  string
	source, copied *kgo.Client
}

func (s *site) newRun(t *testing.T) *run {
	kafka := apache.StartT(t, s.source)
	s.runs++
	prefix := fmt.Sprint("run", s.runs, "-")
	return &run{
		site:   s,
		t:      t,
		kafka:  kafka,
		estate: workload.Estate{Prefix: prefix, Pause: 20 * time.Millisecond},
		mirror: prefix + "dr",
		words:  prefix + "words",
		counts: prefix + "counts",
		source: brokertest.NewClient(t, []string{kafka.Addr}),
		copied: brokertest.NewClient(t, s.ours.Addrs()),
	}
}

func (r *run) endOf(client *kgo.Client, topic string) (sum int64) {
	ends, _ := kadm.NewClient(client).ListEndOffsets(r.t.Context(), topic)
	for _, end := range ends[topic] {
		sum += max(0, end.Offset)
	}
	return sum
}

func (r *run) await(what string, done func() bool) {
	r.t.Helper()
	brokertest.Eventually(r.t, func() error {
		if !done() {
			d, _ := r.mirrors.Describe(r.t.Context(), r.mirror)
			return fmt.Errorf("waiting until %s: %+v %v", what, d.Plans, d.Troubles())
		}
		return nil
	})
}

// startStreams has the JVM count on a cluster, and returns the topics that it then uses.
func (r *run) startStreams(addr string) []string {
	if r.streams == nil {
		return nil
	}
	_, err := fmt.Fprintf(r.streams, "%s\t%s\t%s\n", r.estate.Prefix, addr, r.t.TempDir())
	must(r.t, err)
	return []string{r.estate.Prefix + "tally-totals-changelog", r.estate.Prefix + "tally-totals-repartition", r.counts, r.words}
}

// feedWords writes until stop is called.
func (r *run) feedWords() (stop func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	var feeding sync.WaitGroup
	feeding.Go(func() {
		for i := 0; sleep.For(ctx, 5*time.Millisecond); i++ {
			r.source.TryProduce(ctx, &kgo.Record{Topic: r.words, Value: fmt.Append(nil, "w", i%7)}, nil)
		}
	})
	return func() {
		cancel()
		feeding.Wait()
		r.source.Close()
	}
}

// strike throttles the n-th topic, counting round, and then kills the source and fails over.
func (r *run) strike(guarantee string, n int) {
	t := r.t
	ctx := t.Context()
	must(t, r.estate.Create(ctx, []string{r.kafka.Addr}, 1))
	created, err := kadm.NewClient(r.source).CreateTopics(ctx, 1, 1, nil, r.words, r.counts)
	must(t, errors.Join(err, created.Error()))
	stopApplications := r.estate.Start(ctx, []string{r.kafka.Addr})
	defer func() { _ = stopApplications() }() // They fail once their cluster is gone.
	defer r.feedWords()()
	ofStreams := r.startStreams(r.kafka.Addr)
	r.await("the applications work", func() bool {
		return r.endOf(r.source, r.estate.Prefix+workload.CopyB) > 20 && (r.streams == nil || r.endOf(r.source, r.counts) > 20)
	})

	settings := map[string]string{"bootstrap.servers": r.kafka.Addr, "mirror.acl.include": ""}
	_, err = r.mirrors.Create(ctx, r.mirror, settings, admin.CreateOptions{})
	must(t, err)
	_, err = r.mirrors.Add(ctx, r.mirror, slices.Concat(r.estate.Topics(), ofStreams), admin.AddOptions{})
	must(t, err)
	r.await("the mirror guarantees "+guarantee, func() bool {
		d, _ := r.mirrors.Describe(ctx, r.mirror)
		return len(d.Plans) == 1 && d.Plans[0].Guarantee == guarantee && len(d.Plans[0].Joining) == 0
	})

	all := slices.Concat(ofStreams, r.estate.Topics())
	throttled := all[n%len(all)]
	listed := []kadm.AlterConfig{{Name: "mirror.replication.throttled.replicas", Value: new("*")}}
	altered, err := kadm.NewClient(r.copied).AlterTopicConfigs(ctx, listed, throttled)
	must(t, errors.Join(err, altered[0].Err))
	r.await(throttled+" lags", func() bool {
		d, _ := r.mirrors.Describe(ctx, r.mirror, throttled)
		return len(d.Partitions) > 0 && d.Partitions[0].RPO > 3*time.Second && r.endOf(r.source, throttled) > r.endOf(r.copied, throttled)+50
	})
	r.kafka.Kill()
	result, err := r.mirrors.Remove(ctx, r.mirror, []string{".*"}, admin.RemoveOptions{})
	must(t, err)
	var rolledBack int64
	for _, topic := range result.Topics {
		for _, receipt := range topic.Receipts {
			rolledBack += receipt.RolledBackRecords
			if receipt.Guarantee != guarantee {
				t.Errorf("%s: %+v, with the warnings %q", topic.Topic, receipt, result.Warnings)
			}
		}
	}
	if rolledBack == 0 {
		t.Error("nothing was rolled back")
	}
	t.Logf("with %s throttled, %d records were rolled back", throttled, rolledBack)
}

// audit runs the applications to their end on the standby. It also returns by how much the counts of Kafka Streams are off.
func (r *run) audit() (a workload.Audit, tooLow, tooHigh int) {
	t := r.t
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	r.startStreams(r.ours.Bootstrap())
	a, err := r.estate.Audit(ctx, r.ours.Addrs())
	must(t, err)
	if r.streams == nil {
		return a, 0, 0
	}
	must(t, r.copied.ProduceSync(ctx, &kgo.Record{Topic: r.words, Value: []byte(lastWord)}).FirstErr())
	words, err := workload.ReadCommitted(ctx, r.ours.Addrs(), r.words)
	must(t, err)
	want := map[string]int{}
	for _, word := range words[r.words] {
		want[string(word.Value)]++
	}
	got := map[string]int{}
	counts := brokertest.NewClient(t, r.ours.Addrs(), kgo.ConsumeTopics(r.counts), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	for got[lastWord] == 0 {
		must(t, ctx.Err())
		counts.PollFetches(ctx).EachRecord(func(count *kgo.Record) { got[string(count.Key)], _ = strconv.Atoi(string(count.Value)) })
	}
	for word := range maps.Keys(want) {
		tooLow += max(0, want[word]-got[word])
		tooHigh += max(0, got[word]-want[word])
	}
	t.Logf("%d transfers and %d words are left", a.Transfers, len(words[r.words]))
	return a, tooLow, tooHigh
}

func TestApplicationsSkipAndRepeatNothingWhenApacheKafkaIsKilled(t *testing.T) {
	for _, version := range []string{apache.Latest, apache.LastOfOlderFlow, apache.Oldest} {
		t.Run(version, func(t *testing.T) {
			s := startSite(t, version)
			for i := range *runs {
				t.Run(strconv.Itoa(i), func(t *testing.T) {
					r := s.newRun(t)
					r.strike(admin.GuaranteeExactlyOnce, i)
					if a, tooLow, tooHigh := r.audit(); a.Transfers == 0 || a.Torn+a.Skipped+a.Repeated+tooLow+tooHigh > 0 {
						t.Errorf("%+v, and the counts are %d too low and %d too high", a, tooLow, tooHigh)
					}
				})
			}
			if version == apache.Latest {
				t.Run("with no grant on the internal topics", func(t *testing.T) { runWithoutGrants(t, s) })
			}
		})
	}
}

func runWithoutGrants(t *testing.T, s *site) {
	s.source.Settings = map[string]string{
		"authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer", "allow.everyone.if.no.acl.found": "true",
	}
	r := s.newRun(t)
	denial := kadm.NewACLs().Topics("__consumer_offsets", "__transaction_state").Deny("User:ANONYMOUS").Operations(kadm.OpRead)
	_, err := kadm.NewClient(r.source).CreateACLs(t.Context(), denial.ResourcePatternType(kadm.ACLPatternLiteral))
	must(t, err)
	r.strike(admin.GuaranteeWholeTransactions, 0)
	if a, tooLow, _ := r.audit(); a.Transfers == 0 || a.Torn+a.Skipped+tooLow > 0 {
		t.Errorf("%+v, and the counts are %d too low", a, tooLow)
	}
}
