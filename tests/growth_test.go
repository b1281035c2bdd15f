package tests

// These benchmarks show that cost grows no faster than the work. Each runs at two sizes, and reports the CPU time and the peak memory
// of one kmirror process. It fails if the larger, which is ten times the smaller, breaks a limit of docs/performance.md.

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/internal/process"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage"
	"github.com/kmirror/kmirror/storage/vfs"
)

// The sizing rule, in bytes.
const (
	baseBytes      = 100e6
	partitionBytes = 8e3
	topicBytes     = 28e3
	groupBytes     = 4e3
	producerBytes  = 400
	mirrorBytes    = 500e3
)

// maxGrowth is the most CPU time that ten times the size may cost, as a factor.
const maxGrowth = 15

// usage is what a process has used so far.
type usage struct{ cpuSeconds, peakBytes float64 }

func usageOf(b *testing.B, n *process.Node) usage {
	p, err := procfs.NewProc(n.PID())
	if err != nil {
		b.Skipf("needs /proc: %v", err)
	}
	stat, statErr := p.Stat()
	status, statusErr := p.NewStatus()
	must(b, errors.Join(statErr, statusErr))
	return usage{cpuSeconds: stat.CPUTime(), peakBytes: float64(status.VmHWM)}
}

// A growthRun is a source, and the broker that is measured.
type growthRun struct {
	*testing.B
	source, copy *process.Cluster
	client       *kgo.Client // The source's.
	admin        *admin.Client
}

// measureGrowth gives the source what fill makes for a size, and measures the copy over work.
func measureGrowth(b *testing.B, size int, bytesEach float64, fill, work func(r growthRun, size int)) {
	var smallSeconds float64
	_, err := process.Bin() // The build is no part of the time.
	must(b, err)
	for _, size := range []int{size, 10 * size} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			var used usage
			for b.Loop() {
				r := startGrowthRun(b)
				fill(r, size)
				work(r, size)
				used = usageOf(b, r.copy.Nodes[0])
				r.copy.Close()
				r.source.Close()
			}
			b.ReportMetric(used.cpuSeconds, "CPU-s")
			b.ReportMetric(used.peakBytes/1e6, "peak-MB")
			if limit := baseBytes + float64(size)*bytesEach; used.peakBytes > limit {
				b.Errorf("%.0f MB at the peak, where the sizing rule gives %.0f", used.peakBytes/1e6, limit/1e6)
			}
			if smallSeconds == 0 {
				smallSeconds = used.cpuSeconds
			} else if used.cpuSeconds > maxGrowth*smallSeconds {
				b.Errorf("%.2f s of CPU, after %.2f s for a tenth of the size", used.cpuSeconds, smallSeconds)
			}
		})
	}
}

func startGrowthRun(b *testing.B) growthRun {
	r := growthRun{B: b}
	r.source = process.StartT(b, process.Options{Settings: map[string]string{"durable.acks.enable": "false"}}) // To fill it quickly.
	r.copy = process.StartT(b, process.Options{})
	r.client = brokertest.NewClient(b, r.source.Addrs(), kgo.RequiredAcks(kgo.LeaderAck()), kgo.DisableIdempotentWrite())
	var err error
	r.admin, err = admin.New(admin.Config{Bootstrap: r.copy.Bootstrap()})
	must(b, err)
	return r
}

func oneRecord() []batch.Record {
	return []batch.Record{{Timestamp: time.Now().UnixMilli(), Value: []byte("v")}}
}

func topicName(i int) string { return fmt.Sprintf("t-%06d", i) }

// createTopics makes topics of one partition and one record.
func (r growthRun) createTopics(count int) {
	var all []string
	for i := range count {
		all = append(all, topicName(i))
	}
	for names := range slices.Chunk(all, 1000) {
		created, err := kadm.NewClient(r.client).CreateTopics(r.Context(), 1, 1, nil, names...)
		must(r, errors.Join(err, created.Error()))
		req := kmsg.NewPtrProduceRequest()
		req.Acks = 1
		for _, name := range names {
			partitions := []kmsg.ProduceRequestTopicPartition{{Records: batch.Build(batch.NoProducer(), oneRecord())}}
			req.Topics = append(req.Topics, kmsg.ProduceRequestTopic{Topic: name, TopicID: created[name].ID, Partitions: partitions})
		}
		resp, err := req.RequestWith(r.Context(), r.client.Broker(1))
		must(r, err)
		for _, t := range resp.Topics {
			must(r, kerr.ErrorForCode(t.Partitions[0].ErrorCode))
		}
	}
}

func (r growthRun) mirror(name, topics string) error {
	_, err := r.admin.Create(r.Context(), name, map[string]string{"bootstrap.servers": r.source.Bootstrap()}, admin.CreateOptions{})
	if err == nil {
		_, err = r.admin.Add(r.Context(), name, []string{topics}, admin.AddOptions{Timeout: 10 * time.Minute})
	}
	return err
}

// awaitSynced waits until every partition has caught up, and each kind of sync has succeeded since the call. It asks ever less often.
func (r growthRun) awaitSynced() {
	began := time.Now()
	for {
		time.Sleep(100*time.Millisecond + time.Since(began)/2)
		d, err := r.admin.Describe(r.Context(), "")
		must(r, err)
		lags := slices.ContainsFunc(d.Partitions, func(p admin.Partition) bool { return p.Lag() != 0 })
		if !lags && !slices.ContainsFunc(d.Syncs, func(s admin.Sync) bool { return s.LastSuccessMillis == 0 }) {
			return
		}
		if time.Since(began) > 10*time.Minute {
			r.Fatalf("still waiting: %v", d.Troubles())
		}
	}
}

// BenchmarkMirrors creates mirrors, and adds a topic to each. A tenth go at a time, so that the first do not run for longer the more
// there are.
func BenchmarkMirrors(b *testing.B) {
	measureGrowth(b, 100, mirrorBytes+topicBytes+partitionBytes, growthRun.createTopics, func(r growthRun, mirrors int) {
		var adds errgroup.Group
		adds.SetLimit(mirrors / 10)
		for i := range mirrors {
			adds.Go(func() error { return r.mirror(fmt.Sprint("m-", i), topicName(i)) })
		}
		must(r, adds.Wait())
	})
}

// BenchmarkTopics mirrors topics of one partition, and fails them over.
func BenchmarkTopics(b *testing.B) {
	measureGrowth(b, 3000, topicBytes+partitionBytes, growthRun.createTopics, growthRun.copyAndFailOver)
}

func (r growthRun) copyAndFailOver(int) {
	must(r, r.mirror("dr", "t-.*"))
	r.awaitSynced()
	_, err := r.admin.Remove(r.Context(), "dr", []string{"t-.*"}, admin.RemoveOptions{Timeout: 10 * time.Minute})
	must(r, err)
}

// BenchmarkGroups syncs groups that have one offset each.
func BenchmarkGroups(b *testing.B) {
	fill := func(r growthRun, groups int) {
		r.createTopics(1)
		var offsets kadm.Offsets
		offsets.AddOffset(topicName(0), 0, 1, -1)
		must(r, kadm.NewClient(r.client).CommitAllOffsets(r.Context(), "group-0", offsets))
		conn, err := protocol.Dial(r.Context(), r.source.Bootstrap(), protocol.ConnOptions{})
		must(r, err)
		defer conn.Close()
		details, err := kadm.NewClient(r.client).ListTopics(r.Context(), topicName(0))
		must(r, err)
		req := kmsg.NewPtrOffsetCommitRequest()
		partitions := []kmsg.OffsetCommitRequestTopicPartition{{Offset: 1, LeaderEpoch: -1}}
		req.Topics = []kmsg.OffsetCommitRequestTopic{{Topic: topicName(0), TopicID: details[topicName(0)].ID, Partitions: partitions}}
		for i := range groups {
			req.Group = fmt.Sprint("group-", i)
			resp, err := req.RequestWith(r.Context(), conn)
			must(r, err)
			must(r, kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode))
		}
	}
	measureGrowth(b, 10_000, groupBytes, fill, func(r growthRun, groups int) {
		must(r, r.mirror("dr", "t-.*"))
		here := kadm.NewClient(brokertest.NewClient(r, r.copy.Addrs()))
		for began := time.Now(); ; time.Sleep(100*time.Millisecond + time.Since(began)/2) {
			listed, err := here.ListGroups(r.Context())
			if len(listed) == groups {
				return
			}
			if time.Since(began) > 10*time.Minute {
				r.Fatalf("only %d groups have arrived: %v", len(listed), err)
			}
		}
	})
}

// BenchmarkProducers copies a partition in which each batch is from another producer, and fails it over.
func BenchmarkProducers(b *testing.B) {
	fill := func(r growthRun, producers int) { // Through a client this would take a request for each.
		r.createTopics(1)
		node := r.source.Nodes[0]
		must(r, node.Stop())
		dir, err := storage.OpenDir(vfs.OS(), node.DataDir, storage.DirOptions{})
		must(r, err)
		ids := dir.List()
		log, err := dir.Open(ids[slices.IndexFunc(ids, func(id storage.LogID) bool { return id.Topic == topicName(0) })], storage.Config{})
		must(r, err)
		var batches []byte
		for id := range int64(producers) {
			one := batch.Build(batch.Producer{ID: id}, oneRecord())
			one.SetBaseOffset(1 + id)
			batches = append(batches, one...)
		}
		must(r, errors.Join(log.AppendAt(batches, 0, time.Now()), dir.Close(), node.Start(r.Context())))
	}
	measureGrowth(b, 100_000, producerBytes, fill, growthRun.copyAndFailOver)
}

// BenchmarkIdleLoneVoter measures a voter that has nothing to do, beside two nodes that do not vote.
func BenchmarkIdleLoneVoter(b *testing.B) {
	const maxPercent = 2
	addrs, err := loopback.FreeAddrs(6)
	must(b, err)
	settings := func(node int) map[string]string {
		return map[string]string{
			"listeners":                 fmt.Sprintf("PLAINTEXT://%s,CONTROLLER://%s", addrs[2*node], addrs[2*node+1]),
			"controller.listener.names": "CONTROLLER",
			"controller.quorum.voters":  "1@" + addrs[1],
		}
	}
	c := process.StartT(b, process.Options{Settings: settings(0)})
	for node := 1; node <= 2; node++ {
		_, err := c.Add(b.Context(), int32(node+1), addrs[2*node], settings(node))
		must(b, err)
	}
	before := usageOf(b, c.Nodes[0])
	for b.Loop() {
		time.Sleep(10 * time.Second)
	}
	percent := 100 * (usageOf(b, c.Nodes[0]).cpuSeconds - before.cpuSeconds) / b.Elapsed().Seconds()
	b.ReportMetric(percent, "%CPU")
	if percent > maxPercent {
		b.Errorf("it takes %.1f%% of a core", percent)
	}
}
