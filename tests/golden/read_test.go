package golden

import (
	"archive/zip"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
)

// checkData opens a copy of what writeData stored, and carries on from there. Every release must pass, so a
// check of something new has to skip the releases before it.
func checkData(t *testing.T, release string) {
	archive, err := zip.OpenReader(filepath.Join(release, dataFile))
	must(t, err)
	dir := t.TempDir()
	must(t, errors.Join(os.CopyFS(dir, archive), archive.Close()))
	source := startNode(t, dir, "source")
	source.checkGroups() // First, while the members' sessions last.
	source.checkLogs()
	source.checkTransactions()
	source.checkAccess()
	dr := startNode(t, dir, "destination")
	dr.checkMirrorAlone()
	dr.checkMirrorGoesOn(source)
	if filepath.Base(release) != "v1.0.0" {
		checkFormat2(t, dir)
	}
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func (n *node) checkGroups() {
	ctx := n.t.Context()
	n.awaitOffset("classic", "trimmed", 2)
	n.awaitOffset("consumer", "trimmed", 2)
	classic, err := n.adm.DescribeGroups(ctx, "classic")
	must(n.t, err)
	equal(n.t, "members of the classic group", len(classic["classic"].Members), 1)
	consumer, err := n.adm.DescribeConsumerGroups(ctx, "consumer")
	must(n.t, err)
	equal(n.t, "members of the consumer group", len(consumer["consumer"].Members), 1)
	describe := &kmsg.DescribeShareGroupOffsetsRequest{Groups: []kmsg.DescribeShareGroupOffsetsRequestGroup{{GroupID: "share"}}}
	share, err := describe.RequestWith(ctx, n.kafka)
	must(n.t, err)
	equal(n.t, "the share group's start", share.Groups[0].Topics[0].Partitions[0].StartOffset, 3)
}

func (n *node) checkLogs() {
	write(n.t, n.kafka, "trimmed", "d")
	n.awaitRecords("trimmed", "1 b", "2 c", "3 d")
	n.awaitRecords("compacted", "1 b1", "2 a2", "3 c1")
	settings, err := n.adm.DescribeTopicConfigs(n.t.Context(), "trimmed")
	must(n.t, err)
	equal(n.t, "the topic has its setting", slices.ContainsFunc(settings[0].Configs, func(c kadm.Config) bool {
		return c.Key == "max.message.bytes" && c.MaybeValue() == "12345"
	}), true)
}

func (n *node) checkTransactions() {
	described, err := n.adm.DescribeTransactions(n.t.Context(), "teller")
	must(n.t, err)
	equal(n.t, "the transaction", described["teller"].State, "Ongoing")
	stable, err := n.adm.ListCommittedOffsets(n.t.Context(), "ledger")
	must(n.t, err)
	equal(n.t, "the last stable offset", stable["ledger"][0].Offset, 4)
	successor := n.Client(n.t, kgo.TransactionalID("teller"))
	must(n.t, successor.BeginTransaction())
	write(n.t, successor, "ledger", "later")
	must(n.t, successor.EndTransaction(n.t.Context(), kgo.TryCommit))
	n.awaitRecords("ledger", "0 committed", "6 later")
}

func (n *node) checkAccess() {
	alice := brokertest.NewClient(n.t, []string{n.saslAddr}, kgo.SASL(scram.Auth{User: "alice", Pass: "golden"}.AsSha256Mechanism()))
	topics, err := kadm.NewClient(alice).ListTopics(n.t.Context())
	must(n.t, err)
	equal(n.t, "the topics that alice may see", topics.Names(), []string{"trimmed"})
}

func (n *node) checkMirrorAlone() {
	for topic, state := range map[string]admin.State{
		"preparing": admin.Preparing,
		"mirroring": admin.Mirroring,
		"paused":    admin.Paused,
		"failed":    admin.Failed,
	} {
		n.awaitState(topic, state)
		n.awaitRecords(topic, "0 first", "1 second")
		if err := n.Client(n.t).ProduceSync(n.t.Context(), &kgo.Record{Topic: topic}).FirstErr(); !errors.Is(err, kerr.PolicyViolation) {
			n.t.Errorf("a write to %s: got %v, want it refused", topic, err)
		}
	}
	equal(n.t, "why it failed", n.awaitState("failed", admin.Failed).Causes[0].Kind, "source-topic-deleted")
	n.awaitOffset("app", "mirroring", 1)
	n.awaitState("stopping", admin.Stopped) // The failover goes on by itself.
	result, err := n.mirrors.Remove(n.t.Context(), "dr", []string{"stopp.*"}, admin.RemoveOptions{})
	must(n.t, err)
	equal(n.t, "topics with receipts", len(result.Topics), 2)
	for _, topic := range result.Topics {
		equal(n.t, "the receipt of "+topic.Topic, topic.Receipts[0].LastMirroredOffset, 1)
	}
	write(n.t, n.kafka, "stopping", "local")
	n.awaitRecords("stopping", "0 first", "1 second", "2 local")
	n.awaitRecords("stopped", "0 first", "1 second", "2 local")
}

// checkMirrorGoesOn needs the mirror's sealed secret, the pinned cluster id and the topics' ids to have been read.
func (n *node) checkMirrorGoesOn(source *node) {
	t := n.t
	ctx := n.t.Context()
	n.source.Store(source.Addr(1))
	must(t, n.mirrors.Alter(ctx, "dr", map[string]string{"bootstrap.servers": source.Addr(1)}))
	_, err := n.mirrors.Resume(ctx, "dr", []string{"paused"}, admin.ResumeOptions{})
	must(t, err)
	_, err = n.mirrors.Add(ctx, "dr", []string{"stopped"}, admin.AddOptions{Truncate: true})
	must(t, err)
	for _, topic := range []string{"preparing", "mirroring", "paused", "stopped"} {
		write(t, source.kafka, topic, "third")
		n.awaitRecords(topic, "0 first", "1 second", "2 third")
	}
	source.commit("app", "mirroring", 3)
	n.awaitOffset("app", "mirroring", 3) // Sync still owns the offset.
}
