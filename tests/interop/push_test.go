//go:build interop

package interop

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/rawlog"
)

// createPush creates the mirror "home", which pushes to a cluster.
func createPush(t *testing.T, ours *process.Cluster, target string) {
	t.Helper()
	_, err := ours.CreateMirror(t.Context(), "home", map[string]string{"bootstrap.servers": target, "mirror.direction": "push"})
	must(t, err)
}

// actOnPush runs one action of kafka-mirrors.sh on all topics of the mirror "home".
func actOnPush(t *testing.T, ours *process.Cluster, action string, more ...string) string {
	t.Helper()
	out, err := ours.Mirrors(t.Context(), append([]string{action, "--mirror", "home", "--topic", ".*"}, more...)...)
	must(t, err)
	t.Log(out)
	return out
}

// franzRead returns a line for each record of a topic that franz-go reads up to the last stable offsets, by partition and offset.
func franzRead(t *testing.T, addr, topic string, level kgo.IsolationLevel) (lines []string) {
	t.Helper()
	reader := newClient(t, addr, kgo.ConsumeTopics(topic), kgo.FetchIsolationLevel(level), kgo.KeepControlRecords())
	defer reader.Close()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	left := map[int32]int64{}
	brokertest.Eventually(t, func() error {
		starts, errStarts := kadm.NewClient(reader).ListStartOffsets(ctx, topic)
		ends, errEnds := kadm.NewClient(reader).ListCommittedOffsets(ctx, topic)
		for partition, end := range ends[topic] {
			if end.Offset > starts[topic][partition].Offset {
				left[partition] = end.Offset
			}
		}
		return errors.Join(errStarts, errEnds, starts.Error(), ends.Error())
	})
	for len(left) > 0 {
		reader.PollFetches(ctx).EachRecord(func(r *kgo.Record) {
			if !r.Attrs.IsControl() {
				const format = "%d %012d %d %q %q %x"
				lines = append(lines, fmt.Sprintf(format, r.Partition, r.Offset, r.Timestamp.UnixMilli(), r.Key, r.Headers, sha256.Sum256(r.Value)))
			}
			if r.Offset+1 >= left[r.Partition] {
				delete(left, r.Partition)
			}
		})
		must(t, ctx.Err())
	}
	slices.Sort(lines)
	return lines
}

// sameCommitted checks that the target shows, at either level, just what the source shows at read_committed.
func sameCommitted(t *testing.T, source, target, topic string) (records int) {
	t.Helper()
	want := franzRead(t, source, topic, kgo.ReadCommitted())
	showsOnly(t, target, topic, want)
	return len(want)
}

func showsOnly(t *testing.T, target, topic string, want []string) {
	t.Helper()
	for _, level := range []kgo.IsolationLevel{kgo.ReadCommitted(), kgo.ReadUncommitted()} {
		if diff := cmp.Diff(want, franzRead(t, target, topic, level)); diff != "" {
			t.Errorf("%s (-source +target):\n%.3000s", topic, diff)
		}
	}
}

// fillForPush is fillSource with no transaction left open, a topic of LogAppendTime, and one whose gaps are worth tombstones.
// It returns the topics.
func (p *mirrorPair) fillForPush(t *testing.T) []string {
	topics := slices.Collect(maps.Keys(p.fillSource(t)))
	_, _, err := newClient(t, p.kafka.Addr, kgo.TransactionalID("open")).ProducerID(t.Context()) // This aborts it.
	must(t, err)
	p.awaitSourceEnd(t, "transactions", 10)

	p.createTopic(t, "stamped", 1, "message.timestamp.type=LogAppendTime")
	for _, value := range []string{"s1", "s2"} {
		must(t, p.source.ProduceSync(t.Context(), &kgo.Record{Topic: "stamped", Value: []byte(value), Timestamp: time.UnixMilli(5)}).FirstErr())
	}

	p.sparseTopic(t)
	return append(topics, "stamped", "sparse")
}

// sparseTopic makes a compacted topic with a gap after each of 300 records.
func (p *mirrorPair) sparseTopic(t *testing.T) {
	p.createTopic(t, "sparse", 1, "cleanup.policy=compact", "segment.ms=100", "min.cleanable.dirty.ratio=0")
	var keys []string
	for _, key := range series("k", 300) {
		keys = append(keys, key, "hot")
	}
	writeValues(t, p.source, "sparse", keys...)
	rolls := 0
	brokertest.Eventually(t, func() error {
		rolls++
		time.Sleep(200 * time.Millisecond)
		writeValues(t, p.source, "sparse", fmt.Sprint("roll-", rolls))
		if got := len(kcatRead(t, p.kafka.Addr, "sparse", "read_uncommitted", "%o")); got != 301+rolls {
			return fmt.Errorf("the cleaner has left %d records", got)
		}
		return nil
	})
}

// asSource lets the helpers that fill Apache Kafka fill kmirror.
func asSource(t *testing.T, ours *process.Cluster) *mirrorPair {
	return &mirrorPair{kafka: &apache.Broker{Addr: ours.Nodes[0].Addr}, ours: ours, source: newClient(t, ours.Nodes[0].Addr)}
}

// javaRead returns what the Java consumer prints of some topics, sorted.
func javaRead(t *testing.T, addr string, topics []string, isolation string, records int) []string {
	t.Helper()
	args := []string{
		"--bootstrap-server", addr, "--include", strings.Join(topics, "|"), "--from-beginning", "--isolation-level", isolation,
		"--max-messages", fmt.Sprint(records), "--timeout-ms", "60000",
	}
	for _, field := range []string{"offset", "timestamp", "key", "headers"} {
		args = append(args, "--formatter-property", "print."+field+"=true")
	}
	out, err := apache.Run(t.Context(), "", "console-consumer", args...)
	must(t, err)
	out = strings.ReplaceAll(out, "LogAppendTime:", "CreateTime:") // A pushed record keeps the time, and not its type.
	return slices.Sorted(strings.Lines(out))
}

func commitOffsets(t *testing.T, client *kgo.Client, group string, at map[string]int64) {
	t.Helper()
	var offsets kadm.Offsets
	for topic, offset := range at {
		offsets.AddOffset(topic, 0, offset, -1)
	}
	must(t, kadm.NewClient(client).CommitAllOffsets(t.Context(), group, offsets))
}

func topicSetting(t *testing.T, client *kgo.Client, topic, name string) string {
	t.Helper()
	described, err := kadm.NewClient(client).DescribeTopicConfigs(t.Context(), topic)
	must(t, err)
	return described[0].Configs[slices.IndexFunc(described[0].Configs, func(c kadm.Config) bool { return c.Key == name })].MaybeValue()
}

// createGuardedPush starts a target with an authorizer, and creates the mirror "home" as a user who has just the manual's grants.
func createGuardedPush(t *testing.T, ours *process.Cluster) *apache.Broker {
	const login = `org.apache.kafka.common.security.plain.PlainLoginModule required username="pusher" password="s3cret"`
	addrs, err := loopback.FreeAddrs(1)
	must(t, err)
	target := apache.StartT(t, apache.Options{Listeners: []string{"SASL_PLAINTEXT://" + addrs[0]}, Settings: map[string]string{
		"authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer", "super.users": "User:ANONYMOUS",
		"sasl.enabled.mechanisms": "PLAIN", "listener.name.sasl_plaintext.plain.sasl.jaas.config": login + ` user_pusher="s3cret";`,
		"log.cleaner.backoff.ms": "200",
	}})
	create := func() error {
		_, err := ours.CreateMirror(t.Context(), "home", map[string]string{
			"bootstrap.servers": addrs[0], "mirror.direction": "push",
			"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.jaas.config": login + ";",
		})
		return err
	}
	admin := kadm.NewClient(newClient(t, target.Addr))
	grant := func(acls *kadm.ACLBuilder, operations ...kadm.ACLOperation) {
		acls.Allow("User:pusher").AllowHosts("*").ResourcePatternType(kadm.ACLPatternLiteral).Operations(operations...)
		created, err := admin.CreateACLs(t.Context(), acls)
		must(t, errors.Join(err, created[0].Err))
	}
	refusal := func(grants ...string) {
		brokertest.Eventually(t, func() error {
			err := create()
			if err == nil || slices.ContainsFunc(grants, func(grant string) bool { return !strings.Contains(err.Error(), grant) }) {
				return fmt.Errorf("want a refusal that names %q: %w", grants, err)
			}
			return nil
		})
	}
	refusal("CREATE on")
	grant(kadm.NewACLs().Topics("*"), kadm.OpCreate, kadm.OpDelete)
	refusal("DESCRIBE_CONFIGS on", "ALTER_CONFIGS on", "ALTER on the topics", "WRITE on", "ALTER on the cluster", "READ on")
	grant(kadm.NewACLs().Topics("*"), kadm.OpWrite, kadm.OpRead, kadm.OpAlter, kadm.OpDescribeConfigs, kadm.OpAlterConfigs)
	grant(kadm.NewACLs().Groups("*"), kadm.OpRead)
	grant(kadm.NewACLs().Clusters(), kadm.OpAlter)
	brokertest.Eventually(t, create)
	return target
}

func TestPushFromApacheKafkaToApacheKafka(t *testing.T) {
	p := startMirrorPair(t, apache.Options{Settings: map[string]string{"log.cleaner.backoff.ms": "200"}})
	topics := p.fillForPush(t)
	for _, group := range []string{"java", "kcat", "franz"} {
		commitOffsets(t, p.source, group, map[string]int64{"transactions": 2, "sparse": 101})
	}
	placeShareGroup(t, p.source, "stamped", 1)
	grant := kadm.NewACLs().Allow("User:alice").AllowHosts("*").
		Topics("codecs").ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpRead)
	_, err := kadm.NewClient(p.copied).CreateACLs(t.Context(), grant)
	must(t, err)
	p.act(t, "--add", ".*")
	p.awaitEqual(t, topics...)
	target := createGuardedPush(t, p.ours)
	onTarget := newClient(t, target.Addr)
	if out := actOnPush(t, p.ours, "--add", "--dry-run"); strings.Count(out, "early") != 2 {
		t.Errorf("a lookup by time is to be early in compacted and transactions only:\n%s", out)
	}
	actOnPush(t, p.ours, "--add")
	writeValues(t, p.source, "trimmed", "while it is pushed")
	actOnPush(t, p.ours, "--verify")
	actOnPush(t, p.ours, "--promote", "--quiet-period", "500ms")
	actOnPush(t, p.ours, "--verify")

	records := 0
	t.Run("franz-go reads the same", func(t *testing.T) {
		for _, topic := range topics {
			records += sameCommitted(t, p.kafka.Addr, target.Addr, topic)
		}
	})
	t.Run("kcat reads the same", func(t *testing.T) {
		const format = "%o %T %k %h %s"
		for _, topic := range topics {
			want := kcatRead(t, p.kafka.Addr, topic, "read_committed", format)
			for _, isolation := range []string{"read_committed", "read_uncommitted"} {
				if got := kcatRead(t, target.Addr, topic, isolation, format); !slices.Equal(got, want) {
					t.Errorf("%s, %s: %d records on the source, and %d others on the target", topic, isolation, len(want), len(got))
				}
			}
		}
	})
	t.Run("the Java consumer reads the same", func(t *testing.T) {
		want := javaRead(t, p.kafka.Addr, topics, "read_committed", records)
		for _, isolation := range []string{"read_committed", "read_uncommitted"} {
			if got := javaRead(t, target.Addr, topics, isolation, records); len(want) != records || !slices.Equal(got, want) {
				t.Errorf("%s: %d records on the source, and %d others on the target", isolation, len(want), len(got))
			}
		}
	})
	t.Run("each client's group resumes at its offset", func(t *testing.T) { checkGroupsResume(t, target.Addr) })
	t.Run("our grants are there", func(t *testing.T) {
		if acls, err := kadm.NewClient(onTarget).DescribeACLs(t.Context(), grant); err != nil || len(acls[0].Described) != 1 {
			t.Errorf("ACLs: %+v, %v", acls, err)
		}
	})
	t.Run("a share group resumes at its start offset", func(t *testing.T) {
		worker := newClient(t, target.Addr, kgo.ShareGroup("workers"), kgo.ConsumeTopics("stamped"))
		if got := pollValues(t, worker, 1); !slices.Equal(got, []string{"s2"}) {
			t.Errorf("the share group got %q", got)
		}
	})
	t.Run("batches keep their codec, and topics their settings", func(t *testing.T) {
		codecs := map[int]bool{}
		for b, err := range rawlog.Fetch(t.Context(), onTarget, "codecs", 0) {
			must(t, err)
			codecs[int(b.Codec())] = true
		}
		if len(codecs) != 5 {
			t.Errorf("the target's batches have only the codecs %v", codecs)
		}
		for _, topic := range topics {
			for _, name := range []string{"cleanup.policy", "retention.ms", "max.message.bytes", "segment.ms", "message.timestamp.type"} {
				if got, want := topicSetting(t, onTarget, topic, name), topicSetting(t, p.source, topic, name); got != want {
					t.Errorf("%s of %s is %s, and was %s", name, topic, got, want)
				}
			}
		}
	})
}

// checkGroupsResume is for groups that are at offset 2 of "transactions" and 101 of "sparse", where neither has a committed record.
func checkGroupsResume(t *testing.T, addr string) {
	for topic, want := range map[string]string{"transactions": "plain", "sparse": series("k", 300)[51]} {
		franz := newClient(t, addr, kgo.ConsumerGroup("franz"), kgo.ConsumeTopics(topic), kgo.DisableAutoCommit())
		got := map[string]string{"franz-go": pollValues(t, franz, 1)[0]}
		franz.Close()
		out, err := apache.Run(t.Context(), "", "console-consumer", "--bootstrap-server", addr, "--topic", topic, "--group", "java",
			"--max-messages", "1", "--timeout-ms", "60000")
		must(t, err)
		got["Java"] = strings.TrimSpace(out)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		printed, err := exec.CommandContext(ctx, "kcat", "-b", addr, "-G", "kcat", "-q", "-c", "1", topic).Output()
		cancel()
		must(t, err)
		got["kcat"] = strings.TrimSpace(string(printed))
		for client, value := range got {
			if value != want {
				t.Errorf("in %s, %s resumes at %q, want %q", topic, client, value, want)
			}
		}
	}
}

func TestPushToTheOldestKafkaAndStandBy(t *testing.T) {
	target := apache.StartT(t, apache.Options{Version: apache.Oldest})
	ours := process.StartT(t, process.Options{Settings: map[string]string{"log.cleaner.backoff.ms": "200"}})
	p := asSource(t, ours)
	topics := p.fillForPush(t)
	commitOffsets(t, p.source, "app", map[string]int64{"transactions": 2})
	createPush(t, ours, target.Addr)
	actOnPush(t, ours, "--add")
	ours.Nodes[0].Kill()
	must(t, ours.Nodes[0].Start(t.Context()))
	actOnPush(t, ours, "--promote")
	for _, topic := range topics {
		sameCommitted(t, ours.Bootstrap(), target.Addr, topic)
	}
	onTarget := newClient(t, target.Addr)
	must(t, wantOffset(t, onTarget, "app", "transactions", 2))

	_, err := ours.CreateMirror(t.Context(), "dr", map[string]string{"bootstrap.servers": target.Addr})
	must(t, err)
	p.act(t, "--add", ".*")
	writeValues(t, onTarget, "transactions", "at home")
	p.awaitSourceEnd(t, "transactions", 11)
	p.act(t, "--verify", ".*")
	sameCommitted(t, ours.Bootstrap(), target.Addr, "transactions")
}
