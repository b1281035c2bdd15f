package golden

import (
	"archive/zip"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/storage/vfs"
)

const dataFile = "data.zip"

// writeData stores data directories. The source has a broker's own state, and was stopped in good order.
// The destination mirrors it, with a topic in each state, and was killed.
func writeData(t *testing.T, release string) {
	dir := t.TempDir()
	source, dr := startNode(t, dir, "source"), startNode(t, dir, "destination")
	source.writeLogs()
	source.writeTransactions()
	source.writeGroups()
	source.writeAccess()
	source.snapshot()
	dr.writeMirror(source)
	writeFormat2(t, dir)

	file, err := os.Create(filepath.Join(release, dataFile))
	must(t, err)
	archive := zip.NewWriter(file)
	must(t, errors.Join(archive.AddFS(os.DirFS(dir)), archive.Close(), file.Close()))
}

func (n *node) create(topic string, settings ...string) {
	configs := map[string]*string{}
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		configs[name] = &value
	}
	_, err := n.adm.CreateTopic(n.t.Context(), 1, 1, configs, topic)
	must(n.t, err)
}

func (n *node) writeLogs() {
	n.create("trimmed", "max.message.bytes=12345")
	write(n.t, n.kafka, "trimmed", "a", "b", "c")
	deleted, err := n.adm.DeleteRecords(n.t.Context(), kadm.Offsets{"trimmed": {0: {Topic: "trimmed", At: 1}}})
	must(n.t, errors.Join(err, deleted.Error()))
	n.create("compacted", "cleanup.policy=compact", "segment.bytes=100", "min.cleanable.dirty.ratio=0")
	write(n.t, n.kafka, "compacted", "a1", "b1", "a2", "c1")
	n.awaitRecords("compacted", "1 b1", "2 a2", "3 c1")
}

func (n *node) writeTransactions() {
	n.create("ledger", "segment.bytes=200")
	client := n.Client(n.t, kgo.TransactionalID("teller"), kgo.ProducerLinger(0))
	for _, value := range []string{"committed", "aborted", "open"} {
		must(n.t, client.BeginTransaction())
		write(n.t, client, "ledger", value)
		if value != "open" {
			must(n.t, client.EndTransaction(n.t.Context(), value == "committed"))
		}
	}
}

// writeGroups leaves a classic and a consumer group with their members, and a share group that has read all.
func (n *node) writeGroups() {
	ctx := n.t.Context()
	for _, group := range [][]kgo.Opt{{kgo.ConsumerGroup("classic")}, {kgo.ConsumerGroup("consumer"), kgo.ServerSideBalancer()}} {
		client := n.Client(n.t, append(group, kgo.ConsumeTopics("trimmed"), kgo.DisableAutoCommit(), kgo.RetryTimeout(2*time.Second))...)
		must(n.t, client.CommitRecords(ctx, client.PollRecords(ctx, 1).Records()...))
	}
	set, err := (&kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: "share",
		Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: "share.auto.offset.reset", Value: new("earliest")}},
	}}}).RequestWith(ctx, n.kafka)
	must(n.t, err)
	must(n.t, kerr.ErrorForCode(set.Resources[0].ErrorCode))
	client := n.Client(n.t, kgo.ShareGroup("share"), kgo.ConsumeTopics("trimmed"))
	for read := 0; read < 2; {
		client.PollFetches(ctx).EachRecord(func(r *kgo.Record) {
			read++
			r.Ack(kgo.AckAccept)
		})
	}
	must(n.t, client.FlushAcks(ctx))
	client.Close()
}

func (n *node) writeAccess() {
	users, err := n.adm.AlterUserSCRAMs(n.t.Context(), nil, []kadm.UpsertSCRAM{
		{User: "alice", Mechanism: kadm.ScramSha256, Iterations: 4096, Password: "golden"},
	})
	must(n.t, errors.Join(err, users.Error()))
	acls, err := n.adm.CreateACLs(n.t.Context(), kadm.NewACLs().Allow("User:alice").AllowHosts("*").Topics("trim").
		ResourcePatternType(kadm.ACLPatternPrefixed).Operations(kadm.OpDescribe))
	must(n.t, err)
	must(n.t, acls[0].Err)
}

// snapshot pads the metadata log until Raft has taken a snapshot of all that came before.
func (n *node) snapshot() {
	n.create("padding")
	blanks := strings.Repeat(" ,", 1<<17)
	brokertest.Eventually(n.t, func() error {
		blanks += ","
		set, err := n.adm.AlterTopicConfigs(n.t.Context(), []kadm.AlterConfig{
			{Name: "leader.replication.throttled.replicas", Value: &blanks},
		}, "padding")
		must(n.t, err)
		must(n.t, set[0].Err)
		if found, _ := filepath.Glob(filepath.Join(n.DataDir(1), "metadata", "snapshots", "*[0-9]")); len(found) == 0 {
			return errors.New("there is no snapshot")
		}
		return nil
	})
	_, err := n.adm.DeleteTopic(n.t.Context(), "padding")
	must(n.t, err)
}

// writeMirror leaves each topic in the state that it is named for, and stops both clusters.
func (n *node) writeMirror(source *node) {
	t := n.t
	ctx := n.t.Context()
	topics := []string{"preparing", "mirroring", "paused", "failed", "stopping", "stopped"}
	for _, topic := range topics {
		source.create(topic)
		write(t, source.kafka, topic, "first", "second")
	}
	source.commit("app", "mirroring", 1)
	n.source.Store(source.Addr(1))
	_, err := n.mirrors.Create(ctx, "dr", map[string]string{
		"bootstrap.servers": source.Addr(1),
		"ssl.key.password":  "sealed",
	}, admin.CreateOptions{})
	must(t, err)
	_, err = n.mirrors.Add(ctx, "dr", topics, admin.AddOptions{})
	must(t, err)
	for _, topic := range topics {
		n.awaitRecords(topic, "0 first", "1 second")
	}
	n.awaitOffset("app", "mirroring", 1)
	n.snapshot()

	_, err = n.mirrors.Pause(ctx, "dr", []string{"paused", "preparing"}, admin.PauseOptions{})
	must(t, err)
	_, err = n.mirrors.Remove(ctx, "dr", []string{"stopped"}, admin.RemoveOptions{})
	must(t, err)
	write(t, n.kafka, "stopped", "local")
	_, err = source.adm.DeleteTopic(ctx, "failed")
	must(t, err)
	n.awaitState("failed", admin.Failed)

	// The last two cannot end: one lacks its disk, and the other its source, whose loss would sync the first.
	n.Disk(1).Inject(func(op vfs.Op, path string) error {
		if op == vfs.OpSync && strings.Contains(path, "stopping-0") {
			return errors.New("the test holds this sync back")
		}
		return nil
	})
	_, err = n.mirrors.Remove(ctx, "dr", []string{"stopping"}, admin.RemoveOptions{Timeout: time.Second})
	t.Log("remove:", err)
	n.awaitState("stopping", admin.Stopping)
	must(t, source.Stop(1))
	_, err = n.mirrors.Resume(ctx, "dr", []string{"preparing"}, admin.ResumeOptions{Truncate: true, Timeout: time.Second})
	t.Log("resume:", err)
	n.awaitState("preparing", admin.Preparing)
	must(t, n.Kill(1))
}
