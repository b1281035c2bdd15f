//go:build interop

package interop

import (
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
)

var idleFor = flag.Duration("idle-for", 0, "watch a mirror of an idle Kafka Streams application for this long")

// startWordCount runs Kafka Streams on the source until the test ends, and waits until it has counted some words.
func (p *mirrorPair) startWordCount(t *testing.T) {
	p.createTopic(t, "lines", 2)
	p.createTopic(t, "counts", 2)
	streams, err := apache.Java{}.Command(t.Context(), filepath.Join("apps", "testdata", "WordCount.java"), p.kafka.Addr, t.TempDir(), "1")
	must(t, err)
	streams.Stderr = t.Output()
	must(t, streams.Start())
	t.Cleanup(func() {
		_ = streams.Process.Kill() // The test's context may have ended it already.
		_ = streams.Wait()
	})
	p.countWords(t, 1)
}

// countWords gives Kafka Streams two words, and waits until it has counted them for the n-th time.
func (p *mirrorPair) countWords(t *testing.T, n int) {
	writeValues(t, p.source, "lines", "two words")
	counts := newClient(t, p.kafka.Addr, kgo.ConsumeTopics("counts"), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	defer counts.Close()
	if got := pollValues(t, counts, 2*n); len(got) != 2*n {
		t.Fatalf("Kafka Streams has counted %q", got)
	}
}

func TestAnIdleSourceWithKafkaStreamsRaisesNothing(t *testing.T) {
	if *idleFor == 0 {
		t.Skip("needs -idle-for")
	}
	p := startMirrorPair(t, apache.Options{})
	p.startWordCount(t)
	_, err := p.ours.Mirrors(t.Context(), "--alter", "--mirror", "dr", "--add-config", "mirror.topics.include=.*")
	must(t, err)
	unhealthy := func() error {
		_, err := p.ours.Mirrors(t.Context(), "--describe", "--unhealthy")
		return err
	}
	p.act(t, "--add", ".*")
	p.countWords(t, 2)
	p.awaitEqual(t, "lines", "counts", "word-count-totals-changelog")
	brokertest.Eventually(t, unhealthy)

	logBefore, err := os.ReadFile(p.ours.Nodes[0].OutputFile())
	must(t, err)
	looks := 0
	for began := time.Now(); time.Since(began) < *idleFor; looks++ {
		must(t, unhealthy())
		time.Sleep(time.Second)
	}
	p.act(t, "--verify", ".*")
	log, err := os.ReadFile(p.ours.Nodes[0].OutputFile())
	must(t, err)
	for _, line := range regexp.MustCompile(`.*\b(WARN|ERROR)\b.*`).FindAll(log[len(logBefore):], -1) {
		t.Errorf("the broker logged: %s", line)
	}
	p.countWords(t, 3) // So it was running throughout.
	t.Logf("healthy at each of %d looks", looks)
}
