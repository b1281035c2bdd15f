//go:build interop

package interop

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/process"
)

// runApplications starts Kafka Streams, which counts the words of "lines" into "counts", and a franz-go application that copies
// "lines" to "copies". Both are exactly-once, and begin with no state of their own.
func runApplications(t *testing.T, addr string) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	streams, err := apache.Java{}.Command(ctx, filepath.Join("apps", "testdata", "WordCount.java"), addr, t.TempDir(),
		"1", "consumer.session.timeout.ms=6000", "consumer.heartbeat.interval.ms=500")
	must(t, err)
	streams.Stdout, streams.Stderr = t.Output(), t.Output()
	must(t, streams.Start())
	session, err := kgo.NewGroupTransactSession(kgo.SeedBrokers(addr), kgo.TransactionalID("copier"), kgo.ConsumerGroup("copier"),
		kgo.ConsumeTopics("lines"), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	must(t, err)
	var running sync.WaitGroup
	running.Go(func() {
		defer session.Close()
		for {
			lines := session.PollRecords(ctx, 10).Records()
			if ctx.Err() != nil {
				return
			}
			var copies []*kgo.Record
			for _, line := range lines {
				copies = append(copies, &kgo.Record{Topic: "copies", Value: line.Value})
			}
			err := session.Begin()
			if err == nil {
				_, err = session.End(t.Context(), session.ProduceSync(t.Context(), copies...).FirstErr() == nil)
			}
			if err != nil {
				t.Errorf("the copier: %v", err)
				return
			}
		}
	})
	running.Go(func() { _ = streams.Wait() }) // It is killed.
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// awaitOutputs waits until both applications have dealt with each of lines just once.
func awaitOutputs(t *testing.T, addr string, lines []string) {
	t.Helper()
	var counts []string
	totals := map[string]int{}
	for word := range strings.FieldsSeq(strings.Join(lines, " ")) {
		totals[word]++
		counts = append(counts, fmt.Sprint(word, "=", totals[word]))
	}
	brokertest.Eventually(t, func() error {
		gotCopies := kcatRead(t, addr, "copies", "read_committed", "%s")
		gotCounts := kcatRead(t, addr, "counts", "read_committed", "%k=%s")
		if !slices.Equal(gotCopies, lines) || !slices.Equal(gotCounts, counts) {
			return fmt.Errorf("(-want +got):\n%.2000s\n%.2000s", cmp.Diff(lines, gotCopies), cmp.Diff(counts, gotCounts))
		}
		return nil
	})
}

func TestPushTakesExactlyOnceApplicationsHome(t *testing.T) {
	p := startMirrorPair(t, apache.Options{})
	for _, topic := range []string{"lines", "counts", "copies"} {
		p.createTopic(t, topic, 1)
	}
	write := func(addr, era string) (lines []string) {
		for i := range 50 {
			lines = append(lines, fmt.Sprintf("the %s w%d", era, i%7))
		}
		writeValues(t, newClient(t, addr), "lines", lines...)
		return lines
	}
	stop := runApplications(t, p.kafka.Addr)
	lines := write(p.kafka.Addr, "first")
	awaitOutputs(t, p.kafka.Addr, lines)
	p.act(t, "--add", ".*")
	awaitOutputs(t, p.ours.Bootstrap(), lines)
	brokertest.Eventually(t, func() error {
		_, err := p.ours.Mirrors(t.Context(), "--promote", "--dry-run", "--quiet-period", "2s", "--mirror", "dr", "--topic", ".*")
		return errors.Join(err, wantOffset(t, p.copied, "copier", "lines", 50), wantOffset(t, p.copied, "word-count", "lines", 50))
	})

	t.Log("Kafka dies with a tail that was never copied")
	p.ours.Nodes[0].Kill()
	awaitOutputs(t, p.kafka.Addr, slices.Concat(lines, write(p.kafka.Addr, "lost")))
	stop()
	p.kafka.Kill()
	must(t, p.ours.Nodes[0].Start(t.Context()))
	p.act(t, "--remove", ".*")
	stop = runApplications(t, p.ours.Bootstrap())
	lines = append(lines, write(p.ours.Bootstrap(), "second")...)
	awaitOutputs(t, p.ours.Bootstrap(), lines)

	t.Log("Kafka returns, and is pushed to while the applications run")
	must(t, p.kafka.Restart(t.Context()))
	createPush(t, p.ours, p.kafka.Addr)
	_, err := p.ours.Mirrors(t.Context(), "--add", "--mirror", "home", "--topic", "lines")
	if err == nil || !strings.Contains(err.Error(), "50 record(s) that are not here") {
		t.Fatalf("without --recreate: %v", err)
	}
	actOnPush(t, p.ours, "--add", "--recreate")
	saved, err := process.Run(t.Context(), "kmirror", "dump-log", "--records", filepath.Join(p.ours.Nodes[0].DataDir, "truncated"))
	if err != nil || !strings.Contains(saved, "the lost w6") {
		t.Fatalf("truncated/ lacks the tail: %v\n%.2000s", err, saved)
	}
	lines = append(lines, write(p.ours.Bootstrap(), "third")...)
	stop() // Wherever they are.
	lines = append(lines, write(p.ours.Bootstrap(), "unread")...)
	actOnPush(t, p.ours, "--promote")

	t.Log("The applications go home, and kmirror stands by again")
	p.act(t, "--add", ".*")
	stop = runApplications(t, p.kafka.Addr)
	lines = append(lines, write(p.kafka.Addr, "fourth")...)
	awaitOutputs(t, p.kafka.Addr, lines)
	awaitOutputs(t, p.ours.Bootstrap(), lines)
	stop()
	brokertest.Eventually(t, func() error {
		_, err := p.ours.Mirrors(t.Context(), "--verify", "--mirror", "dr", "--topic", ".*")
		return err
	})
	_, err = p.ours.Mirrors(t.Context(), "--describe", "--unhealthy")
	must(t, err)
}
