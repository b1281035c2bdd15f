//go:build interop

// Package groups tests kmirror's groups with outside clients, and against Apache Kafka's answers.
package groups

import (
	"context"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
)

// A stage is a broker whose topic t holds a, b and c.
type stage struct {
	t    *testing.T
	ctx  context.Context
	addr string
}

func newStage(t *testing.T) *stage {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	t.Cleanup(cancel)
	cluster := brokertest.Start(t, brokertest.Options{})
	client := cluster.Client(t, kgo.DefaultProduceTopic("t"))
	if _, err := kadm.NewClient(client).CreateTopic(ctx, 1, 1, nil, "t"); err != nil {
		t.Fatal(err)
	}
	if err := client.ProduceSync(ctx, kgo.StringRecord("a"), kgo.StringRecord("b"), kgo.StringRecord("c")).FirstErr(); err != nil {
		t.Fatal(err)
	}
	return &stage{t, ctx, cluster.Addr(1)}
}

// tool runs one of Kafka's tools, whose output must match a pattern once its white space is single spaces.
func (s *stage) tool(command, want string) {
	s.t.Helper()
	words := strings.Fields(command)
	out, err := apache.Run(s.ctx, "", words[0], slices.Concat([]string{"--bootstrap-server", s.addr}, words[1:])...)
	if err != nil || !regexp.MustCompile(want).MatchString(strings.Join(strings.Fields(out), " ")) {
		s.t.Fatalf("%s: %v\n%s\nwant %s", command, err, out, want)
	}
}

func TestJavaConsumersAndTheirTool(t *testing.T) {
	s := newStage(t)
	s.tool("console-consumer --topic t --group g --from-beginning --max-messages 3 --command-property group.protocol=classic", "^a b c$")
	s.tool("consumer-groups --describe --group g", "g t 0 3 3 0")
	s.tool("consumer-groups --group g --topic t --reset-offsets --shift-by -2 --execute", "g t 0 1")
	s.tool("console-consumer --topic t --group g --max-messages 2 --command-property group.protocol=consumer", "^b c$")
	s.tool("consumer-groups --describe --group g --state --verbose", "g .* Empty")
	s.tool("groups --list", "g Consumer consumer")
	s.tool("console-consumer --topic __consumer_offsets --from-beginning --timeout-ms 5000 "+
		"--formatter org.apache.kafka.tools.consumer.OffsetsMessageFormatter",
		`"group":"g","topic":"t","partition":0.*"offset":3`)
	s.tool("consumer-groups --delete --group g", "successful")
}

func TestJavaShareConsumerAndItsTool(t *testing.T) {
	s := newStage(t)
	s.tool("configs --alter --group s --add-config share.auto.offset.reset=earliest", "Completed")
	s.tool("console-share-consumer --topic t --group s --max-messages 3", "^a b c$")
	s.tool("share-groups --describe --group s", "s t 0 3 0")
	s.tool("share-groups --group s --topic t --reset-offsets --to-earliest --execute", "s t 0 0")
	s.tool("console-share-consumer --topic t --group s --max-messages 3", "^a b c$")
	s.tool("share-groups --delete --group s", "successful")
}

func TestKcatResumesFromItsCommit(t *testing.T) {
	s := newStage(t)
	for _, want := range []string{"a\nb\nc\n", ""} {
		out, err := exec.CommandContext(s.ctx, "kcat", "-b", s.addr, "-G", "g", "-X", "auto.offset.reset=earliest", "-e", "-q", "t").Output()
		if err != nil || string(out) != want {
			t.Fatalf("kcat printed %q, %v; want %q", out, err, want)
		}
	}
}
