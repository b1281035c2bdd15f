//go:build interop

package interop

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/rawlog"
)

// A mirrorPair is Apache Kafka, and a kmirror process with a mirror of it called "dr".
type mirrorPair struct {
	kafka          *apache.Broker
	ours           *process.Cluster
	source, copied *kgo.Client
}

func startMirrorPair(t *testing.T, o apache.Options) *mirrorPair {
	p := &mirrorPair{kafka: apache.StartT(t, o)}
	p.ours = process.StartT(t, process.Options{Settings: map[string]string{
		"mirror.metadata.refresh.interval.ms": "1000", "group.initial.rebalance.delay.ms": "0", "password.encoder.secret": "interop",
		"authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer", "super.users": "User:ANONYMOUS",
	}})
	p.source, p.copied = newClient(t, p.kafka.Addr), newClient(t, p.ours.Bootstrap())
	_, err := p.ours.CreateMirror(t.Context(), "dr", map[string]string{"bootstrap.servers": p.kafka.Addr})
	must(t, err)
	return p
}

// act runs one action of kafka-mirrors.sh on topics of the mirror.
func (p *mirrorPair) act(t *testing.T, action, topic string, more ...string) string {
	t.Helper()
	out, err := p.ours.Mirrors(t.Context(), append([]string{action, "--mirror", "dr", "--topic", topic}, more...)...)
	must(t, err)
	return out
}

// createTopic makes a source topic. Settings are given as key=value.
func (p *mirrorPair) createTopic(t *testing.T, topic string, partitions int32, settings ...string) {
	t.Helper()
	configs := map[string]*string{}
	for _, s := range settings {
		name, value, _ := strings.Cut(s, "=")
		configs[name] = &value
	}
	admin := kadm.NewClient(p.source)
	_, err := admin.CreateTopic(t.Context(), partitions, 1, configs, topic)
	must(t, err)
	brokertest.Eventually(t, func() error {
		ends, err := admin.ListEndOffsets(t.Context(), topic)
		return errors.Join(err, ends.Error())
	})
}

func (p *mirrorPair) awaitEqual(t *testing.T, topics ...string) {
	t.Helper()
	for _, topic := range topics {
		brokertest.Eventually(t, func() error {
			_, err := rawlog.CompareTopic(t.Context(), p.source, p.copied, topic)
			return err
		})
	}
}

// writeValues produces values, which are their own keys, and waits for them.
func writeValues(t *testing.T, client *kgo.Client, topic string, values ...string) {
	t.Helper()
	var records []*kgo.Record
	for _, v := range values {
		records = append(records, &kgo.Record{
			Topic:   topic,
			Key:     []byte(v),
			Value:   []byte(v),
			Headers: []kgo.RecordHeader{{Key: "h", Value: []byte(v)}},
		})
	}
	must(t, client.ProduceSync(t.Context(), records...).FirstErr())
}

func series(prefix string, n int) (values []string) {
	for i := range n {
		values = append(values, fmt.Sprint(prefix, strings.Repeat("-", 50), i))
	}
	return values
}

// beginTxn writes values in a transaction that stays open.
func (p *mirrorPair) beginTxn(t *testing.T, id, topic string, values ...string) *kgo.Client {
	t.Helper()
	client := newClient(t, p.kafka.Addr, kgo.TransactionalID(id), kgo.TransactionTimeout(14*time.Minute))
	must(t, client.BeginTransaction())
	writeValues(t, client, topic, values...)
	return client
}

func (p *mirrorPair) awaitSourceEnd(t *testing.T, topic string, end int64) {
	t.Helper()
	brokertest.Eventually(t, func() error {
		ends, err := kadm.NewClient(p.source).ListEndOffsets(t.Context(), topic)
		if got := ends[topic][0].Offset; err == nil && got != end {
			return fmt.Errorf("%s ends at %d, not %d", topic, got, end)
		}
		return err
	})
}

// kcatRead returns a line for each record of partition 0.
func kcatRead(t *testing.T, addr, topic, isolation, format string) []string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	out, err := exec.CommandContext(ctx, "kcat", "-C", "-b", addr, "-t", topic, "-p", "0", "-e", "-q", "-f", format+`\n`,
		"-X", "isolation.level="+isolation, "-X", "check.crcs=true", "-X", "fetch.wait.max.ms=10").Output()
	must(t, err)
	return strings.FieldsFunc(string(out), func(r rune) bool { return r == '\n' })
}

// fillSource writes every kind of topic, and returns how many records a read_committed and a read_uncommitted consumer see in each.
func (p *mirrorPair) fillSource(t *testing.T) map[string][2]int {
	counts := map[string][2]int{"empty": {0, 0}, "large": {1, 1}, "trimmed": {63, 63}, "transactions": {3, 7}}
	p.createTopic(t, "codecs", 1)
	for name, codec := range map[string]kgo.CompressionCodec{
		"none":   kgo.NoCompression(),
		"gzip":   kgo.GzipCompression(),
		"snappy": kgo.SnappyCompression(),
		"lz4":    kgo.Lz4Compression(),
		"zstd":   kgo.ZstdCompression(),
	} {
		writeValues(t, newClient(t, p.kafka.Addr, kgo.ProducerBatchCompression(codec)), "codecs", series(name, 100)...)
	}
	counts["codecs"] = [2]int{500, 500}
	codecs := map[int]bool{}
	for b, err := range rawlog.Fetch(t.Context(), p.source, "codecs", 0) {
		must(t, err)
		codecs[int(b.Codec())] = true
	}
	if len(codecs) != 5 {
		t.Fatalf("the source's batches have only the codecs %v", codecs)
	}

	p.createTopic(t, "empty", 3)
	p.createTopic(t, "large", 1, "max.message.bytes=6000000")
	large := make([]byte, 5_000_000)
	for i := range large {
		large[i] = 'a' + byte(rand.IntN(26))
	}
	producer := newClient(t, p.kafka.Addr, kgo.ProducerBatchMaxBytes(6_000_000), kgo.ProducerBatchCompression(kgo.NoCompression()))
	must(t, producer.ProduceSync(t.Context(), &kgo.Record{Topic: "large", Value: large}).FirstErr())

	p.createTopic(t, "trimmed", 1)
	writeValues(t, p.source, "trimmed", series("t", 100)...)
	_, err := kadm.NewClient(p.source).DeleteRecords(t.Context(), kadm.Offsets{"trimmed": {0: {Topic: "trimmed", At: 37}}}) // Inside a batch.
	must(t, err)

	p.createTopic(t, "transactions", 1)
	committed := p.beginTxn(t, "committed", "transactions", "c1", "c2")
	aborted := p.beginTxn(t, "aborted", "transactions", "a1", "a2")
	must(t, errors.Join(aborted.EndTransaction(t.Context(), kgo.TryAbort), committed.EndTransaction(t.Context(), kgo.TryCommit)))
	p.awaitSourceEnd(t, "transactions", 6)
	writeValues(t, p.source, "transactions", "plain")
	p.beginTxn(t, "open", "transactions", "o1")
	writeValues(t, p.source, "transactions", "behind the open one")

	counts["compacted"] = p.compactedTopic(t)
	return counts
}

// compactedTopic waits for Kafka's cleaner to leave gaps within and between batches, and then stops it.
func (p *mirrorPair) compactedTopic(t *testing.T) [2]int {
	p.createTopic(t, "compacted", 1, "cleanup.policy=compact", "segment.ms=100", "min.cleanable.dirty.ratio=0")
	for _, n := range []int{40, 10, 10, 20} {
		writeValues(t, p.source, "compacted", series("k", n)...)
	}
	records := func() int { return len(kcatRead(t, p.kafka.Addr, "compacted", "read_uncommitted", "%o")) }
	rolls := 0
	brokertest.Eventually(t, func() error {
		rolls++
		writeValues(t, p.source, "compacted", fmt.Sprint("roll-", rolls))
		if got := records(); got != 40+rolls {
			time.Sleep(200 * time.Millisecond)
			return fmt.Errorf("the cleaner has left %d records", got)
		}
		return nil
	})
	// Every key is now there once. With this lag neither side's cleaner writes the batches again.
	_, err := kadm.NewClient(p.source).AlterTopicConfigs(t.Context(), []kadm.AlterConfig{
		{Name: "min.compaction.lag.ms", Value: new("86400000")},
	}, "compacted")
	must(t, err)
	return [2]int{40 + rolls, 40 + rolls}
}

func TestMirrorFromApacheKafka(t *testing.T) {
	p := startMirrorPair(t, apache.Options{Settings: map[string]string{"log.cleaner.backoff.ms": "200"}})
	counts := p.fillSource(t)
	out := p.act(t, "--add", ".*")
	want := "Added 6 topic(s) to mirror dr: [codecs, compacted, empty, large, transactions, trimmed]"
	if !strings.Contains(out, want) {
		t.Fatalf("--add printed %q", out)
	}
	t.Run("ids, offsets and bytes are equal", func(t *testing.T) {
		for topic := range counts {
			p.awaitEqual(t, topic)
		}
	})
	t.Run("kcat reads the same", func(t *testing.T) {
		for topic, count := range counts {
			for i, isolation := range []string{"read_committed", "read_uncommitted"} {
				const format = "%o %T %k %h %s"
				want, got := kcatRead(t, p.kafka.Addr, topic, isolation, format), kcatRead(t, p.ours.Bootstrap(), topic, isolation, format)
				if len(want) != count[i] || !cmp.Equal(want, got) {
					t.Errorf("%s, %s: %d records at the source and %d here, want the same %d", topic, isolation, len(want), len(got), count[i])
				}
			}
		}
	})
	t.Run("the Java console consumer reads the same", func(t *testing.T) { p.compareConsoleConsumers(t, counts) })
	t.Run("DumpLogSegments reads our segments", func(t *testing.T) {
		files, err := filepath.Glob(filepath.Join(p.ours.Nodes[0].DataDir, "[a-z]*", "*.log"))
		must(t, err)
		out, err := apache.Run(t.Context(), "", "dump-log", "--deep-iteration", "--files", strings.Join(files, ","))
		must(t, err)
		for _, want := range []string{
			"gzip",
			"snappy",
			"lz4",
			"zstd",
			"endTxnMarker: COMMIT",
			"endTxnMarker: ABORT",
			"valueSize: 5000000",
			"isvalid: true",
		} {
			if !strings.Contains(out, want) || strings.Contains(out, "isvalid: false") || strings.Contains(out, "invalid bytes") {
				t.Fatalf("the dump lacks %q, or finds damage:\n%.2000s", want, out)
			}
		}
	})
	t.Run("a write is refused", func(t *testing.T) {
		err := p.copied.ProduceSync(t.Context(), &kgo.Record{Topic: "codecs"}).FirstErr()
		if !errors.Is(err, kerr.PolicyViolation) {
			t.Errorf("got %v", err)
		}
	})
	t.Run("copying survives kill -9 and a restart of the source", p.surviveRestarts)
	t.Run("failover aborts only what is open", p.failOverMidTransaction)
}

func (p *mirrorPair) compareConsoleConsumers(t *testing.T, counts map[string][2]int) {
	for topic, count := range counts {
		for i, isolation := range []string{"read_committed", "read_uncommitted"} {
			if topic == "empty" || i == 1 && count[0] == count[1] { // Only transactions make the levels differ.
				continue
			}
			var outs [2]string
			for side, addr := range []string{p.kafka.Addr, p.ours.Bootstrap()} {
				var err error
				outs[side], err = apache.Run(t.Context(), "", "console-consumer", "--bootstrap-server", addr, "--topic", topic, "--partition", "0",
					"--offset", "earliest", "--isolation-level", isolation, "--max-messages", fmt.Sprint(count[i]), "--timeout-ms", "60000",
					"--formatter-property", "print.offset=true", "--formatter-property", "print.timestamp=true", "--formatter-property", "print.key=true")
				must(t, err)
			}
			if outs[0] != outs[1] || strings.Count(outs[1], "Offset:") != count[i] {
				t.Errorf("%s, %s:\n%.500s\nat the source, and here\n%.500s", topic, isolation, outs[0], outs[1])
			}
		}
	}
}

func (p *mirrorPair) surviveRestarts(t *testing.T) {
	p.createTopic(t, "live", 4)
	p.act(t, "--add", "live")
	producer := newClient(t, p.kafka.Addr, kgo.ProducerBatchCompression(kgo.NoCompression()))
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for n := 0; ctx.Err() == nil; n++ {
			producer.ProduceSync(ctx, &kgo.Record{Topic: "live", Key: fmt.Append(nil, n), Value: make([]byte, 4000)})
		}
	}()
	defer func() {
		stop()
		<-done
	}()
	var copied int64
	awaitProgress := func() {
		brokertest.Eventually(t, func() error {
			ends, err := kadm.NewClient(p.copied).ListEndOffsets(t.Context(), "live")
			var sum int64
			ends.Each(func(o kadm.ListedOffset) { sum += o.Offset })
			if err != nil || sum < copied+200 {
				return fmt.Errorf("copied %d records, having had %d: %w", sum, copied, err)
			}
			copied = sum
			return nil
		})
	}
	for range 3 {
		awaitProgress()
		p.ours.Nodes[0].Kill()
		must(t, p.ours.Nodes[0].Start(t.Context()))
	}
	awaitProgress()
	must(t, p.kafka.Restart(t.Context()))
	awaitProgress()
	awaitProgress()
	stop()
	<-done
	p.awaitEqual(t, "live")
}

// failOverMidTransaction is KIP-1279's example, copied through offset 3: A and B by one producer, X by another, and the first one's COMMIT.
func (p *mirrorPair) failOverMidTransaction(t *testing.T) {
	p.createTopic(t, "example", 1)
	first := p.beginTxn(t, "first", "example", "A")
	writeValues(t, first, "example", "B")
	p.beginTxn(t, "second", "example", "X")
	must(t, first.EndTransaction(t.Context(), kgo.TryCommit))
	p.awaitSourceEnd(t, "example", 4)
	p.act(t, "--add", "example")
	p.awaitEqual(t, "example")
	p.kafka.Kill()

	t.Log(p.act(t, "--remove", "example"))
	writeValues(t, p.copied, "example", "new")
	if diff := cmp.Diff([]string{"0 A", "1 B", "5 new"}, kcatRead(t, p.ours.Bootstrap(), "example", "read_committed", "%o %s")); diff != "" {
		t.Errorf("read_committed (-want +got):\n%s", diff)
	}
	must(t, p.ours.Nodes[0].Stop())
	out, err := process.Run(t.Context(), "kmirror", "dump-log", "--records", p.ours.Nodes[0].DataDir)
	must(t, err)
	if !strings.Contains(out, "STOPPED") {
		t.Error("dump-log shows no STOPPED record in __mirror_state")
	}
}
