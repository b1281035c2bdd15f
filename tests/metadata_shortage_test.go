package tests

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/protocol"
)

// startWithSmallMetadataDisks gives each node's metadata log a filesystem of 16 MB, in a mount namespace of the node's own.
func startWithSmallMetadataDisks(t *testing.T, nodes int) *process.Cluster {
	t.Parallel()
	if out, err := exec.Command("unshare", "-rm", "mount", "-t", "tmpfs", "none", t.TempDir()).CombinedOutput(); err != nil {
		t.Skipf("this test needs a mount namespace: %v: %s", err, out)
	}
	const script = `d=$(dirname "$3")/data/metadata && mkdir -p "$d" && mount -t tmpfs -o size=16m none "$d" && exec "$@"`
	prefix := []string{"unshare", "-rm", "sh", "-c", script, "sh"}
	return process.StartT(t, process.Options{Nodes: nodes, Prefix: prefix, Settings: quickFailures()})
}

// fillMetadataDisk returns the function that frees the room again.
func fillMetadataDisk(t *testing.T, n *process.Node) (free func()) {
	path := fmt.Sprintf("/proc/%d/root%s/metadata/filler", n.PID(), n.DataDir)
	if err := os.WriteFile(path, make([]byte, 16<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("fill the disk: %v", err)
	}
	return func() { must(t, os.Remove(path)) }
}

// createBulkyTopic asks one node for a change too large for the room that its log keeps ahead.
func createBulkyTopic(t *testing.T, n *process.Node, name string) error {
	conn, err := protocol.Dial(t.Context(), n.Addr, protocol.ConnOptions{})
	must(t, err)
	defer func() { _ = conn.Close() }()
	replicas := strings.Repeat("0:1,", 250_000) + "0:1"
	bulk := kmsg.CreateTopicsRequestTopicConfig{Name: "leader.replication.throttled.replicas", Value: &replicas}
	topic := kmsg.CreateTopicsRequestTopic{Topic: name, NumPartitions: 1, ReplicationFactor: 1}
	topic.Configs = append(topic.Configs, bulk)
	resp, err := (&kmsg.CreateTopicsRequest{Topics: []kmsg.CreateTopicsRequestTopic{topic}}).RequestWith(t.Context(), conn)
	must(t, err)
	return protocol.ErrorFor(resp.Topics[0].ErrorCode, resp.Topics[0].ErrorMessage)
}

func wantRefusedForWantOfRoom(t *testing.T, n *process.Node) {
	t.Helper()
	err := createBulkyTopic(t, n, "refused")
	if !errors.Is(err, kerr.KafkaStorageError) || !strings.Contains(err.Error(), "no space left") {
		t.Fatalf("a change on a full disk: %v", err)
	}
}

func TestLoneBrokerOutlivesAFullMetadataDisk(t *testing.T) {
	c := startWithSmallMetadataDisks(t, 1)
	client := newClient(t, c.Addrs(), kgo.AllowAutoTopicCreation(), kgo.ConsumeTopics("t"))
	must(t, client.ProduceSync(t.Context(), &kgo.Record{Topic: "t", Value: []byte("kept")}).FirstErr())
	free := fillMetadataDisk(t, c.Nodes[0])
	wantRefusedForWantOfRoom(t, c.Nodes[0])
	reader := newClient(t, c.Addrs(), kgo.ConsumeTopics("t"))
	if records := reader.PollFetches(t.Context()).Records(); len(records) != 1 {
		t.Errorf("read %d records", len(records))
	}
	free()
	brokertest.Eventually(t, func() error { return createBulkyTopic(t, c.Nodes[0], "taken") })
	must(t, c.Nodes[0].Stop())
}

func TestBrokerWithAFullMetadataDiskStepsAsideAndReturns(t *testing.T) {
	c := startWithSmallMetadataDisks(t, 3)
	full, sound := c.Nodes[0], c.Nodes[1]
	admin := kadm.NewClient(newClient(t, c.Addrs()))
	_, err := admin.CreateTopic(t.Context(), 3, 3, nil, "t")
	must(t, err)
	client := newClient(t, []string{sound.Addr})
	awaitPlace := func(inSync bool) {
		t.Helper()
		brokertest.Eventually(t, func() error {
			req := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: new("t")}}}
			resp, err := req.RequestWith(t.Context(), client.SeedBrokers()[0])
			if err != nil || len(resp.Topics[0].Partitions) == 0 {
				return fmt.Errorf("describe the topic: %w", errors.Join(err, kerr.UnknownTopicOrPartition))
			}
			for _, p := range resp.Topics[0].Partitions {
				if slices.Contains(p.ISR, full.ID) != inSync {
					return fmt.Errorf("partition %d has the ISR %v", p.Partition, p.ISR)
				}
			}
			return nil
		})
	}
	awaitPlace(true)
	free := fillMetadataDisk(t, full)
	wantRefusedForWantOfRoom(t, full)
	must(t, createBulkyTopic(t, sound, "elsewhere"))
	awaitPlace(false)
	free()
	awaitPlace(true)
	must(t, createBulkyTopic(t, full, "taken"))
}
