//go:build interop

package upgrade

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/rawlog"
)

// A growing cluster follows docs/cluster.md, with Kafka's tools. Its Nodes are those that run.
type growing struct {
	*cluster
	// addrs has two addresses for each node that there will ever be: for clients, and for the quorum.
	addrs []string
}

func (g *growing) clientAddrs() (addrs []string) {
	for i := 0; i < len(g.addrs); i += 2 {
		addrs = append(addrs, g.addrs[i])
	}
	return addrs
}

func (g *growing) controllerAddr(id int32) string { return g.addrs[2*id-1] }

func (g *growing) settings(id int32, bootstrap []*process.Node) map[string]string {
	var servers []string
	for _, n := range bootstrap {
		servers = append(servers, g.controllerAddr(n.ID))
	}
	return map[string]string{
		"listeners":                           fmt.Sprintf("PLAINTEXT://%s,CONTROLLER://%s", g.addrs[2*id-2], g.controllerAddr(id)),
		"controller.listener.names":           "CONTROLLER",
		"controller.quorum.bootstrap.servers": strings.Join(servers, ","),
		"process.roles":                       "broker,controller",
	}
}

func (g *growing) tool(class string, args ...string) string {
	g.t.Helper()
	out, err := apache.Run(g.t.Context(), "", class, slices.Concat([]string{"--bootstrap-server", g.Bootstrap()}, args)...)
	must(g.t, err)
	return out
}

func (g *growing) addVoter(id int32) {
	g.t.Helper()
	n, err := g.Add(g.t.Context(), id, g.addrs[2*id-2], g.settings(id, g.Nodes))
	must(g.t, err)
	g.tool("metadata-quorum", "--command-config", n.SettingsFile(), "add-controller")
}

// spread puts every partition, internal ones too, on these nodes.
func (g *growing) spread(nodes []*process.Node) {
	g.t.Helper()
	var ids []int32
	for _, n := range nodes {
		ids = append(ids, n.ID)
	}
	admin := kadm.NewClient(brokertest.NewClient(g.t, g.Addrs()))
	defer admin.Close()
	listed, err := admin.Metadata(g.t.Context())
	must(g.t, err)
	var moves []any
	listed.Topics.EachPartition(func(p kadm.PartitionDetail) {
		moves = append(moves, map[string]any{"topic": p.Topic, "partition": p.Partition, "replicas": ids})
	})
	plan, err := json.Marshal(map[string]any{"version": 1, "partitions": moves})
	file := filepath.Join(g.t.TempDir(), "plan.json")
	must(g.t, errors.Join(err, os.WriteFile(file, plan, 0o600)))
	g.tool("reassign-partitions", "--execute", "--reassignment-json-file", file)
	brokertest.Eventually(g.t, func() error {
		listed, err := admin.Metadata(g.t.Context())
		listed.Topics.EachPartition(func(p kadm.PartitionDetail) {
			if !slices.Equal(p.Replicas, ids) || len(p.ISR) != len(ids) {
				err = fmt.Errorf("%s-%d has the replicas %v and the ISR %v", p.Topic, p.Partition, p.Replicas, p.ISR)
			}
		})
		return err
	})
}

// retireOldest takes away the vote of a node that holds no partition, and destroys it.
func (g *growing) retireOldest() {
	g.t.Helper()
	n := g.Nodes[0]
	meta, err := os.ReadFile(filepath.Join(n.DataDir, "meta.properties"))
	must(g.t, err)
	directory := regexp.MustCompile(`directory.id=(.*)`).FindSubmatch(meta)[1]
	g.tool("metadata-quorum", "remove-controller", "--controller-id", fmt.Sprint(n.ID), "--controller-directory-id="+string(directory))
	must(g.t, errors.Join(n.Stop(), os.RemoveAll(n.DataDir)))
	g.Nodes = g.Nodes[1:]
	_, err = apache.Run(g.t.Context(), "", "cluster", "unregister", "--bootstrap-server", g.Bootstrap(), "--id", fmt.Sprint(n.ID))
	must(g.t, err)
}

// wantVoters also waits until both kinds of write have gone on.
func (g *growing) wantVoters(want string) {
	g.t.Helper()
	status := g.tool("metadata-quorum", "describe", "--status")
	line := regexp.MustCompile(`CurrentVoters:.*`).FindString(status)
	var ids []string
	for _, m := range regexp.MustCompile(`"id": (\d+)`).FindAllStringSubmatch(line, -1) {
		ids = append(ids, m[1])
	}
	if strings.Join(ids, ",") != want {
		g.t.Fatalf("want the voters %s in\n%s", want, status)
	}
	admin := kadm.NewClient(brokertest.NewClient(g.t, g.Addrs()))
	defer admin.Close()
	written := g.local.acknowledged.Load()
	copied := g.copied(admin)
	brokertest.Eventually(g.t, func() error {
		if g.local.acknowledged.Load() < written+30 || g.copied(admin) < copied+30 {
			return errors.New("writing or mirroring has stopped")
		}
		return nil
	})
}

func TestOneNodeGrowsIsReplacedAndShrinks(t *testing.T) {
	source, err := kfake.NewCluster(kfake.SeedTopics(partitions, "mirrored"))
	must(t, err)
	t.Cleanup(source.Close)
	addrs, err := loopback.FreeAddrs(12)
	must(t, err)
	g := &growing{addrs: addrs}
	g.cluster = &cluster{t: t, source: brokertest.NewClient(t, source.ListenAddrs()), Cluster: process.StartT(t, process.Options{
		Configure: func(n *process.Node, settings map[string]string) {
			n.Addr = addrs[0]
			settings["listeners"] = "PLAINTEXT://" + n.Addr
		},
	})}
	_, err = kadm.NewClient(brokertest.NewClient(t, g.Addrs())).CreateTopic(t.Context(), partitions, 1, nil, "local")
	must(t, err)
	_, err = g.CreateMirror(t.Context(), "dr", map[string]string{"bootstrap.servers": strings.Join(source.ListenAddrs(), ",")})
	must(t, err)
	_, err = g.Mirrors(t.Context(), "--add", "--mirror", "dr", "--topic", "mirrored")
	must(t, err)
	g.remote = startWriter(t, source.ListenAddrs(), "mirrored")
	g.local = startWriter(t, g.clientAddrs(), "local")
	g.wantVoters("1")

	first := g.Nodes[0]
	must(t, errors.Join(first.Stop(), first.Set(g.settings(1, g.Nodes)), g.start(first, "")))
	g.addVoter(2)
	g.addVoter(3)
	g.spread(g.Nodes)
	g.wantVoters("1,2,3")
	for id := int32(4); id <= 6; id++ {
		g.addVoter(id)
		g.spread(g.Nodes[1:])
		g.retireOldest()
	}
	g.wantVoters("4,5,6")
	out, err := apache.Run(t.Context(), "", "metadata-quorum", "--bootstrap-controller", g.controllerAddr(5), "describe", "--replication")
	if err != nil || strings.Count(out, "Leader") != 1 || strings.Count(out, "Follower") != 2 {
		t.Errorf("describe --replication: %v\n%s", err, out)
	}
	g.spread(g.Nodes[2:])
	g.retireOldest()
	g.retireOldest()
	g.wantVoters("6")
	g.check()
	_, err = g.Mirrors(t.Context(), "--promote", "--mirror", "dr", "--topic", "mirrored")
	must(t, err)
}

func TestTheLastNodeRecoversAndFailsOver(t *testing.T) {
	source, err := kfake.NewCluster(kfake.SeedTopics(partitions, "mirrored"))
	must(t, err)
	c := &cluster{t: t, Cluster: process.StartT(t, process.Options{
		Nodes: 3, Settings: map[string]string{"default.replication.factor": "3", "min.insync.replicas": "2"},
	})}
	c.source = brokertest.NewClient(t, source.ListenAddrs())
	_, err = c.CreateMirror(t.Context(), "dr", map[string]string{"bootstrap.servers": strings.Join(source.ListenAddrs(), ",")})
	must(t, err)
	_, err = c.Mirrors(t.Context(), "--add", "--mirror", "dr", "--topic", "mirrored")
	must(t, err)
	startWriter(t, source.ListenAddrs(), "mirrored")
	admin := kadm.NewClient(brokertest.NewClient(t, c.Addrs()))
	brokertest.Eventually(t, func() error {
		if copied := c.copied(admin); copied < 300 {
			return fmt.Errorf("%d records are copied", copied)
		}
		return nil
	})
	for _, n := range c.Nodes {
		n.Kill()
	}
	source.Close()
	former, last := c.Nodes[0], c.Nodes[2]
	must(t, os.RemoveAll(c.Nodes[1].DataDir))
	held := map[int32]int64{}
	for partition := range int32(partitions) {
		for batch, err := range rawlog.Files(last.DataDir, "mirrored", partition) {
			must(t, err)
			held[partition] = batch.EndOffset()
		}
	}

	out, err := process.Run(t.Context(), "kmirror", "recover", last.SettingsFile())
	want := regexp.MustCompile(fmt.Sprintf(`(?s)mirrored +0 +0 +%d +leads; was in sync.*Nothing has been changed`, held[0]))
	if err != nil || !want.MatchString(out) {
		t.Fatalf("%v\n%s\nwant %s", err, out, want)
	}
	_, err = process.Run(t.Context(), "kmirror", "recover", last.SettingsFile(), "--force")
	must(t, errors.Join(err, c.start(last, "")))
	_, err = process.Run(t.Context(), "kafka-mirrors.sh", "--bootstrap-server", last.Addr, "--remove", "--mirror", "dr", "--topic", ".*")
	must(t, err)

	client := brokertest.NewClient(t, []string{last.Addr}, kgo.RecordPartitioner(kgo.ManualPartitioner()))
	read := map[int32]int64{}
	for partition := range held {
		for batch, err := range rawlog.Fetch(t.Context(), client, "mirrored", partition) {
			must(t, err)
			if batch.BaseOffset() == read[partition] {
				read[partition] = batch.EndOffset()
			}
		}
		must(t, client.ProduceSync(t.Context(), &kgo.Record{Topic: "mirrored", Partition: partition}).FirstErr())
	}
	if len(held) != partitions || !maps.Equal(read, held) {
		t.Errorf("it held records up to %v, and serves them up to %v", held, read)
	}
	if err := c.start(former, ""); err == nil || !strings.Contains(err.Error(), "was recovered on node 3 without this node") {
		t.Errorf("a former peer: %v", err)
	}
}
