//go:build interop

package interop

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/mirror/admin"
)

// tieredSettings compiles a remote store for Apache Kafka, whose reads hang while stallFile exists.
func tieredSettings(t *testing.T, stallFile string) map[string]string {
	jars, err := apache.Jars(t.Context(), apache.Latest)
	must(t, err)
	classes := t.TempDir()
	source := filepath.Join("testdata", "SlowStore.java")
	javac := exec.CommandContext(t.Context(), "javac", "-proc:none", "-cp", filepath.Join(jars, "*"), "-d", classes, source)
	if out, err := javac.CombinedOutput(); err != nil {
		t.Fatalf("compile %s: %v\n%s", source, err, out)
	}
	return map[string]string{
		"remote.log.storage.system.enable":                         "true",
		"remote.log.storage.manager.class.name":                    "SlowStore",
		"remote.log.storage.manager.class.path":                    classes,
		"rsm.config.stall.file":                                    stallFile,
		"remote.log.metadata.manager.listener.name":                "PLAINTEXT",
		"rlmm.config.remote.log.metadata.topic.replication.factor": "1",
		"rlmm.config.remote.log.metadata.topic.min.isr":            "1",
		"rlmm.config.remote.log.metadata.topic.num.partitions":     "1",
		"remote.log.manager.task.interval.ms":                      "200",
		"log.retention.check.interval.ms":                          "200",
		"log.initial.task.delay.ms":                                "0",
	}
}

func TestASlowReadFromTieredStorageIsNoEvidence(t *testing.T) {
	stallFile := filepath.Join(t.TempDir(), "stall")
	p := startMirrorPair(t, apache.Options{Settings: tieredSettings(t, stallFile)})
	p.createTopic(t, "tiered", 1, "remote.storage.enable=true", "local.retention.ms=100", "segment.ms=100")
	writeValues(t, p.source, "tiered", series("v", 1000)...)
	p.act(t, "--add", "tiered")
	p.awaitEqual(t, "tiered")
	p.act(t, "--remove", "tiered")
	writeValues(t, p.copied, "tiered", series("drill", 5)...)
	brokertest.Eventually(t, func() error {
		local, err := kadm.NewClient(p.source).ListLocalLogStartOffsets(t.Context(), "tiered")
		if start := local["tiered"][0].Offset; start < 1000 {
			return errors.Join(err, fmt.Errorf("the source's disk has the records from offset %d on", start))
		}
		return nil
	})

	must(t, os.WriteFile(stallFile, nil, 0o600))
	out, err := p.ours.Mirrors(t.Context(), "--verify", "--mirror", "dr", "--topic", "tiered")
	if said := fmt.Sprint(out, err); err == nil || !strings.Contains(said, "neither records nor an error") {
		t.Fatalf("--verify says %s", said)
	}
	out, err = p.ours.Mirrors(t.Context(), "--add", "--truncate", "--timeout", "10s", "--mirror", "dr", "--topic", "tiered")
	if err == nil {
		t.Fatalf("--add says %s", out)
	}
	must(t, os.Remove(stallFile))
	mirrors, err := admin.New(admin.Config{Bootstrap: p.ours.Bootstrap()})
	must(t, err)
	result, err := mirrors.Add(t.Context(), "dr", []string{"tiered"}, admin.AddOptions{Truncate: true})
	must(t, err)
	if cuts := result.Topics[0].Cuts; len(cuts) != 1 || cuts[0].Offset != 1000 || cuts[0].Records != 5 {
		t.Errorf("the cuts are %+v", cuts)
	}
	p.act(t, "--verify", "tiered")
}

// During a reassignment, Kafka 2.1 gives an old leader epoch in its metadata, and fences a fetch that names it.
func TestCopyingGoesOnDuringAReassignmentInTheOldestKafka(t *testing.T) {
	settings := map[string]string{"replica.fetch.max.bytes": "10000", "replica.fetch.response.max.bytes": "10000"}
	p := startMirrorPair(t, apache.Options{Version: apache.Oldest, Settings: settings})
	p.createTopic(t, "moving", 1)
	producer := newClient(t, p.kafka.Addr, kgo.ProducerBatchMaxBytes(10_000), kgo.ProducerBatchCompression(kgo.NoCompression()))
	writeValues(t, producer, "moving", series("v", 10_000)...)
	p.act(t, "--add", "moving")
	settings["broker.id"] = "2"
	apache.StartT(t, apache.Options{Version: apache.Oldest, Settings: settings, ZooKeeper: p.kafka.ZooKeeper})

	plan := filepath.Join(t.TempDir(), "plan.json")
	must(t, os.WriteFile(plan, []byte(`{"version":1,"partitions":[{"topic":"moving","partition":0,"replicas":[2]}]}`), 0o600))
	must(t, p.kafka.Tool(t.Context(), "kafka.admin.ReassignPartitionsCommand",
		"--zookeeper", p.kafka.ZooKeeper, "--execute", "--reassignment-json-file", plan, "--throttle", "1000"))
	isMoving := func() error { // The leader is asked, since the new broker may not have heard of it yet.
		req := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: new("moving")}}}
		resp, err := req.RequestWith(t.Context(), p.source.Broker(1))
		if err != nil {
			return err
		}
		if partition := resp.Topics[0].Partitions[0]; len(partition.Replicas) != 2 || len(partition.ISR) != 1 {
			return fmt.Errorf("it is not being reassigned: %+v", partition)
		}
		return nil
	}
	brokertest.Eventually(t, isMoving)
	writeValues(t, producer, "moving", "meanwhile")
	brokertest.Eventually(t, func() error {
		ends, err := kadm.NewClient(p.copied).ListEndOffsets(t.Context(), "moving")
		if end := ends["moving"][0].Offset; end != 10_001 {
			return errors.Join(err, fmt.Errorf("the copy ends at %d", end))
		}
		return nil
	})
	p.act(t, "--verify", "moving")
	must(t, isMoving())
}
