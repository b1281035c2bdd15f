//go:build interop

package interop

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
)

func wantOffset(t *testing.T, client *kgo.Client, group, topic string, want int64) error {
	offsets, err := kadm.NewClient(client).FetchOffsets(t.Context(), group)
	if got, ok := offsets.Lookup(topic, 0); !ok || got.At != want {
		return errors.Join(err, fmt.Errorf("group %s is at %d, not %d", group, got.At, want))
	}
	return nil
}

func pollValues(t *testing.T, client *kgo.Client, n int) (values []string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	for len(values) < n && ctx.Err() == nil {
		client.PollFetches(ctx).EachRecord(func(r *kgo.Record) { values = append(values, string(r.Value)) })
	}
	return values
}

// javaGroupReads has a Java consumer in the group "app" read n records of "orders", commit and leave.
func javaGroupReads(t *testing.T, addr string, n int) []string {
	t.Helper()
	out, err := apache.Run(t.Context(), "", "console-consumer", "--bootstrap-server", addr, "--topic", "orders", "--group", "app",
		"--from-beginning", "--max-messages", fmt.Sprint(n), "--timeout-ms", "90000")
	must(t, err)
	return strings.Fields(out)
}

// placeShareGroup gives the share group "workers" a start offset in partition 0.
func placeShareGroup(t *testing.T, client *kgo.Client, topic string, offset int64) {
	brokertest.Eventually(t, func() error { // The share coordinator is only now starting.
		resp, err := (&kmsg.AlterShareGroupOffsetsRequest{GroupID: "workers", Topics: []kmsg.AlterShareGroupOffsetsRequestTopic{
			{Topic: topic, Partitions: []kmsg.AlterShareGroupOffsetsRequestTopicPartition{{StartOffset: offset}}},
		}}).RequestWith(t.Context(), client)
		if err != nil || resp.ErrorCode != 0 {
			return fmt.Errorf("place the share group: %+v: %w", resp, err)
		}
		return kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode)
	})
}

func TestCutoverFromApacheKafka(t *testing.T) {
	p := startMirrorPair(t, apache.Options{Settings: map[string]string{
		"authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer", "super.users": "User:ANONYMOUS",
	}})
	p.createTopic(t, "orders", 3, "retention.ms=123456789")
	p.createTopic(t, "jobs", 1)
	written := series("order", 300)
	writeValues(t, p.source, "orders", written[:200]...)
	writeValues(t, p.source, "jobs", "j0", "j1", "j2", "j3")
	p.act(t, "--add", "orders,jobs")

	t.Run("a drill's writes are cut, and only the difference is copied", func(t *testing.T) {
		p.awaitEqual(t, "jobs")
		segment := filepath.Join(p.ours.Nodes[0].DataDir, "jobs-0", "00000000000000000000.log")
		before, err := os.ReadFile(segment)
		must(t, err)
		p.act(t, "--remove", "jobs")
		writeValues(t, p.copied, "jobs", "drill")
		writeValues(t, p.source, "jobs", "j4")
		_, err = p.ours.Mirrors(t.Context(), "--add", "--mirror", "dr", "--topic", "jobs")
		if err == nil || !strings.Contains(err.Error(), "--truncate") {
			t.Errorf("without --truncate: %v", err)
		}
		p.act(t, "--add", "jobs", "--truncate")
		p.awaitEqual(t, "jobs")
		// A batch that was copied again would carry the new leader epoch.
		if after, err := os.ReadFile(segment); err != nil || !strings.HasPrefix(string(after), string(before)) {
			t.Errorf("the records from before the drill were copied again: %v", err)
		}
	})

	read := javaGroupReads(t, p.kafka.Addr, 120)
	writeValues(t, p.source, "orders", written[200:]...)
	admin := kadm.NewClient(p.source)
	grant := kadm.NewACLs().Allow("User:alice").AllowHosts("*").
		Topics("ord").ResourcePatternType(kadm.ACLPatternPrefixed).Operations(kadm.OpRead)
	created, err := admin.CreateACLs(t.Context(), grant)
	must(t, errors.Join(err, created[0].Err))
	_, err = admin.AlterTopicConfigs(t.Context(), []kadm.AlterConfig{{Name: "segment.ms", Value: new("7654321")}}, "orders")
	must(t, err)
	placeShareGroup(t, p.source, "jobs", 3)
	p.act(t, "--promote", ".*", "--quiet-period", "1s")
	p.kafka.Kill()

	t.Run("a Java group reads every record once", func(t *testing.T) {
		read = append(read, javaGroupReads(t, p.ours.Bootstrap(), len(written)-len(read))...)
		if !slices.Equal(slices.Sorted(slices.Values(read)), slices.Sorted(slices.Values(written))) {
			t.Errorf("it read %d records, %d of them distinct", len(read), len(slices.Compact(slices.Sorted(slices.Values(read)))))
		}
	})
	t.Run("settings, ACLs and a share group's position are here", func(t *testing.T) {
		described, err := kadm.NewClient(p.copied).DescribeTopicConfigs(t.Context(), "orders")
		must(t, err)
		for name, want := range map[string]string{"retention.ms": "123456789", "segment.ms": "7654321"} {
			if !slices.ContainsFunc(described[0].Configs, func(c kadm.Config) bool { return c.Key == name && c.MaybeValue() == want }) {
				t.Errorf("%s is not %s", name, want)
			}
		}
		if acls, err := kadm.NewClient(p.copied).DescribeACLs(t.Context(), grant); err != nil || len(acls[0].Described) != 1 {
			t.Errorf("ACLs: %+v, %v", acls, err)
		}
		worker := newClient(t, p.ours.Bootstrap(), kgo.ShareGroup("workers"), kgo.ConsumeTopics("jobs"))
		if got := pollValues(t, worker, 2); !slices.Equal(got, []string{"j3", "j4"}) {
			t.Errorf("the share group got %q", got)
		}
	})
}

func TestMirrorFromTheOldestKafkaAndFailOver(t *testing.T) {
	p := startMirrorPair(t, apache.Options{Version: apache.Oldest})
	p.createTopic(t, "orders", 1, "retention.ms=123456789")
	writeValues(t, newClient(t, p.kafka.Addr, kgo.ProducerBatchCompression(kgo.ZstdCompression())), "orders", series("z", 50)...)
	must(t, p.beginTxn(t, "aborted", "orders", "aborted").EndTransaction(t.Context(), kgo.TryAbort))
	p.awaitSourceEnd(t, "orders", 52)
	p.beginTxn(t, "open", "orders", "open")
	must(t, kadm.NewClient(p.source).CommitAllOffsets(t.Context(), "app", kadm.Offsets{
		"orders": {0: {Topic: "orders", At: 49, LeaderEpoch: -1}},
	}))
	p.act(t, "--add", "orders")
	p.awaitEqual(t, "orders")
	brokertest.Eventually(t, func() error { return wantOffset(t, p.copied, "app", "orders", 49) })
	p.act(t, "--verify", "orders")
	_, err := p.ours.Mirrors(t.Context(), "--describe", "--unhealthy")
	must(t, err)

	p.kafka.Kill()
	p.act(t, "--remove", "orders")
	writeValues(t, p.copied, "orders", "new")
	consumer := newClient(t, p.ours.Bootstrap(),
		kgo.ConsumerGroup("app"), kgo.ConsumeTopics("orders"), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	if got, want := pollValues(t, consumer, 2), []string{series("z", 50)[49], "new"}; !slices.Equal(got, want) {
		t.Errorf("the group read %q, want %q", got, want)
	}
}
