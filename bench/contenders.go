package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/internal/rawlog"
)

func contenderNames() []string {
	return []string{"kmirror", "bare", "bare-2", "follower", "mm2-tuned", "mm2-default"}
}

// A job is one topic to copy.
type job struct {
	*backlog
	dir   string
	tls   bool
	nodes int // Of kmirror, each with a replica.
	// target is the Kafka to write to. Without one, MirrorMaker starts its own.
	target *apache.Broker
}

// A runningCopy is a contender at work. It is returned even with an error, so that it can be stopped.
type runningCopy struct {
	addr     string           // Where consumers read the copy, if they can.
	pids     []int            // The processes whose CPU and memory count as its cost.
	copied   func() int64     // In the source's stored bytes.
	check    func() error     // Compares the copy with the source. Nil for all but kmirror.
	cluster  *process.Cluster // Nil for all but kmirror.
	added    time.Time        // When kmirror's --add began.
	cleanups []func()
}

func (c *runningCopy) stop() {
	for _, cleanup := range slices.Backward(c.cleanups) {
		cleanup()
	}
}

func (c *runningCopy) launch(cmd *exec.Cmd, dir string) error {
	out, err := os.Create(filepath.Join(dir, "output.log"))
	if err != nil {
		return err
	}
	defer func() { _ = out.Close() }()
	cmd.Stdout, cmd.Stderr = out, out
	loopback.DieWithParent(cmd)
	if err := cmd.Start(); err != nil {
		return err
	}
	c.pids = append(c.pids, cmd.Process.Pid)
	c.cleanups = append(c.cleanups, func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return nil
}

func segmentBytes(dataDir, topic string) int64 {
	return bytesIn(filepath.Join(dataDir, topic+"-*"), ".log")
}

func (b *bench) start(contender string, j job) (*runningCopy, error) {
	c := new(runningCopy)
	switch contender {
	case "kmirror":
		return c, b.startKmirror(c, j)
	case "kmirror-push":
		return c, b.startPush(c, j)
	case "bare":
		return c, b.startBare(c, j, 1)
	case "bare-2":
		return c, b.startBare(c, j, 2)
	case "follower":
		return c, b.startFollower(c, j)
	}
	return c, b.startMirrorMaker(c, j, contender)
}

// overLink is the command prefix that puts a process across the long link, if there is one.
func (b *bench) overLink() []string {
	if b.inside == "" {
		return nil
	}
	return []string{"ip", "netns", "exec", b.inside}
}

func (b *bench) startKmirror(c *runningCopy, j job) error {
	listenAcrossLink := func(n *process.Node, s map[string]string) {
		if b.inside != "" {
			n.Addr = copyIP + ":9092"
			s["listeners"] = "PLAINTEXT://" + n.Addr
		}
	}
	options := process.Options{Nodes: j.nodes, Dir: j.dir, Settings: b.settings, Prefix: b.overLink(), Configure: listenAcrossLink}
	cluster, err := process.Start(b.ctx, options)
	if err != nil {
		return err
	}
	c.addr = cluster.Nodes[0].Addr
	c.cluster = cluster
	c.cleanups = append(c.cleanups, cluster.Close)
	for _, n := range cluster.Nodes {
		c.pids = append(c.pids, n.PID())
	}
	var replicas []func() int64
	for _, n := range cluster.Nodes {
		replicas = append(replicas, watchSegments(n.DataDir, j.topic, j.partitions))
	}
	c.copied = func() (size int64) {
		for _, replica := range replicas {
			size += replica()
		}
		return size / int64(len(cluster.Nodes))
	}
	c.check = func() (err error) {
		for _, n := range cluster.Nodes {
			for p := int32(0); int(p) < j.partitions && err == nil; p++ {
				_, err = rawlog.Compare(rawlog.Fetch(b.ctx, b.source.client, j.topic, p), rawlog.Files(n.DataDir, j.topic, p))
			}
		}
		return err
	}
	settings := map[string]string{"bootstrap.servers": b.source.addr}
	if j.tls {
		settings = map[string]string{
			"bootstrap.servers":           b.source.tlsAddr,
			"security.protocol":           "SSL",
			"ssl.truststore.type":         "PEM",
			"ssl.truststore.certificates": b.source.certPEM,
		}
	}
	_, err = cluster.CreateMirror(b.ctx, "bench", settings)
	if err = errors.Join(err, touchMemory(j)); err != nil {
		return err
	}
	add := func() error {
		replicas := fmt.Sprint(len(cluster.Nodes))
		_, err := cluster.Mirrors(b.ctx, "--add", "--mirror", "bench", "--topic", j.topic, "--replication-factor", replicas)
		return err
	}
	c.added = time.Now()
	if b.inside != "" { // The operator is on the copy's side of the link.
		return inNamespace(b.inside, add)
	}
	return add()
}

func (b *bench) startBare(c *runningCopy, j job, connections int) error {
	bare := bareJob{Addr: b.source.addr, Topic: j.topic, Dir: j.dir, Partitions: j.partitions, Connections: connections}
	if j.tls {
		bare.Addr, bare.CertPEM = b.source.tlsAddr, b.source.certPEM
	}
	text, err := json.Marshal(bare)
	self, selfErr := os.Executable()
	if err = errors.Join(err, selfErr, touchMemory(j)); err != nil {
		return err
	}
	args := append(b.overLink(), self)
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = append(os.Environ(), bareJobVariable+"="+string(text))
	c.copied = watchSegments(j.dir, j.topic, j.partitions)
	if b.inside != "" { // Across the link, a response is seconds on its way, and is written only at its end.
		before := sentOverLink()
		c.copied = func() int64 { return int64(sentOverLink() - before) }
	}
	return c.launch(cmd, j.dir)
}

// startFollower adds a second broker to the source's cluster. It copies the topic once to warm up, and is measured on the second pass.
func (b *bench) startFollower(c *runningCopy, j job) error {
	addrs, err := loopback.FreeAddrs(1)
	if err != nil {
		return err
	}
	settings := map[string]string{
		"node.id":                     "2",
		"process.roles":               "broker",
		"listeners":                   "PLAINTEXT://" + addrs[0],
		"controller.quorum.voters":    b.source.voters,
		"log.segment.delete.delay.ms": "0",
	}
	options := apache.Options{Java: serverJVM(), Dir: j.dir, Addr: addrs[0], ClusterID: b.source.clusterID, Settings: settings}
	follower, err := apache.Start(b.ctx, options)
	if err != nil {
		return err
	}
	assign := func(brokers ...int32) error {
		var moves kadm.AlterPartitionAssignmentsReq
		for p := range int32(j.partitions) {
			moves.Assign(j.topic, p, brokers)
		}
		moved, err := kadm.NewClient(b.source.client).AlterPartitionAssignments(b.ctx, moves)
		return errors.Join(err, moved.Error())
	}
	c.pids = []int{follower.PID()}
	c.copied = func() int64 { return segmentBytes(follower.DataDir, j.topic) }
	c.cleanups = append(c.cleanups, follower.Close, follower.Stop, func() { _ = assign(1) })
	settled := func(want int64) error {
		return b.await(100*time.Millisecond, func() error {
			described, err := kadm.NewClient(b.source.client).ListTopics(b.ctx, j.topic)
			moving, movingErr := kadm.NewClient(b.source.client).ListPartitionReassignments(b.ctx, described.TopicsSet())
			if got := c.copied(); got != want || len(moving) > 0 {
				return fmt.Errorf("the follower holds %d bytes of %d, and %d partitions are moving", got, want, len(moving[j.topic]))
			}
			return errors.Join(err, movingErr)
		})
	}
	for _, step := range []func() error{
		func() error { return assign(1, 2) },
		func() error { return settled(j.bytes) },
		func() error { return assign(1) },
		func() error { return settled(0) },
		func() error { return touchMemory(j) },
		func() error { return assign(1, 2) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func mirrorMakerSettings(mode, from, to string, j job) map[string]string {
	s := map[string]string{
		"clusters":                    "a,b",
		"a.bootstrap.servers":         from,
		"b.bootstrap.servers":         to,
		"a->b.enabled":                "true",
		"a->b.topics":                 j.topic,
		"replication.policy.class":    "org.apache.kafka.connect.mirror.IdentityReplicationPolicy",
		"offset-syncs.topic.location": "target",
		"emit.heartbeats.enabled":     "false",
		"emit.checkpoints.enabled":    "false",
		"sync.topic.acls.enabled":     "false",
	}
	for _, prefix := range []string{
		"", "checkpoints.topic.", "heartbeats.topic.", "offset-syncs.topic.", "offset.storage.", "status.storage.", "config.storage.",
	} {
		s[prefix+"replication.factor"] = "1"
	}
	if j.codec != "uncompressed" {
		s["b.producer.compression.type"] = j.codec
	}
	maps.Copy(s, map[string]map[string]string{
		"mm2-tuned": {
			"tasks.max":                            "2",
			"a.consumer.max.poll.records":          "10000",
			"a.consumer.max.partition.fetch.bytes": "4194304",
			"a.consumer.receive.buffer.bytes":      "-1",
			"b.producer.batch.size":                "524288",
			"b.producer.linger.ms":                 "50",
			"b.producer.buffer.memory":             "134217728",
			"b.producer.send.buffer.bytes":         "-1",
		},
		"mm2-prompt": {"b.producer.linger.ms": "0"},
	}[mode])
	return s
}

// startMirrorMaker starts a worker and the Kafka that it writes to. Both count as its cost.
func (b *bench) startMirrorMaker(c *runningCopy, j job, mode string) error {
	target := j.target
	if target == nil {
		var err error
		if target, err = apache.Start(b.ctx, apache.Options{Java: serverJVM(), Dir: filepath.Join(j.dir, "target")}); err != nil {
			return err
		}
		c.cleanups = append(c.cleanups, target.Close)
	}
	client := newClient(target.Addr)
	c.addr = target.Addr
	c.pids = []int{target.PID()}
	c.cleanups = append(c.cleanups, client.Close)
	c.copied = func() int64 {
		n, _ := records(b.ctx, client, j.topic) // The topic is not there at first.
		return int64(float64(n) / float64(j.records) * float64(j.bytes))
	}
	file := filepath.Join(j.dir, "mm2.properties")
	cmd, err := serverJVM().Command(b.ctx, "org.apache.kafka.connect.mirror.MirrorMaker", file, "--clusters", "b")
	if err = errors.Join(err, process.WriteProperties(file, mirrorMakerSettings(mode, b.source.addr, target.Addr, j))); err != nil {
		return err
	}
	return c.launch(cmd, j.dir)
}
