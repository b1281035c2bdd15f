package mirror_test

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/batch"
)

// backlog writes batches of about the given size to each partition of a topic.
func (e *endpoint) backlog(topic string, partitions int32, batches, batchBytes int) {
	detail := must(e.adm.ListTopics(e.t.Context(), topic))(e.t)[topic]
	req := &kmsg.ProduceRequest{Acks: -1, TimeoutMillis: 30_000, Topics: []kmsg.ProduceRequestTopic{{Topic: topic, TopicID: detail.ID}}}
	b := batchOf(batch.NoProducer(), slices.Repeat([]string{strings.Repeat("x", 990)}, batchBytes/1000)...)
	for p := range partitions {
		req.Topics[0].Partitions = append(req.Topics[0].Partitions, kmsg.ProduceRequestTopicPartition{Partition: p, Records: b})
	}
	for range batches {
		equal(e.t, "error code", must(req.RequestWith(e.t.Context(), e.kafka.SeedBrokers()[0]))(e.t).Topics[0].Partitions[0].ErrorCode, 0)
	}
}

func (n *node) setOnBrokers(name, value string) {
	ok(n.t, must(n.adm.AlterBrokerConfigs(n.t.Context(), []kadm.AlterConfig{{Name: name, Value: &value}}))(n.t)[0].Err)
}

func TestListedPartitionsShareTheBrokersRateAndNoOtherIsSlowed(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(5, "t")), startNode(t, 1)
	dr.follow(source.endpoint)
	dr.pause()
	source.backlog("t", 5, 400, 10_000)
	ok(t, dr.set("t", "mirror.replication.throttled.replicas", "0:1, 1:1,2:1,3:1,4:2")) // Partition 4 is listed only for another broker.
	dr.setOnBrokers("mirror.replication.throttled.rate", "50000")
	began := time.Now()
	dr.resume(admin.ResumeOptions{})
	partitions := dr.Await(t, func(p admin.Partition) bool {
		return p.DestinationOffset >= 4000 || p.Partition < 4 && p.DestinationOffset >= 20
	})
	var copied int64
	for _, p := range partitions[:4] {
		copied += p.DestinationOffset * 1000
	}
	if allowed := 50_000 * (time.Since(began).Seconds() + 0.5); float64(copied) > allowed {
		t.Errorf("copied %d bytes of the listed partitions, where the rate allows %.0f", copied, allowed)
	}
	ok(t, dr.set("t", "mirror.replication.throttled.replicas", ""))
	dr.AwaitCaughtUp(t)
	dr.sameAs(source.endpoint, "t", 5)
	refused(t, dr.set("t", "mirror.replication.throttled.replicas", "0-1"))
}

func TestMirrorsRateLetsAnOversizedBatchThroughAndAppliesToVerify(t *testing.T) {
	source, dr := startPair(t)
	source.backlog("t", 1, 2, 500_000)
	dr.Mirror(t, "dr", source.addrs)
	dr.alter("mirror.throttled.rate=400000")
	began := time.Now()
	must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	dr.AwaitCaughtUp(t)
	if took := time.Since(began); took < time.Second {
		t.Errorf("two batches of 1.25 s each came within %v", took)
	}
	began = time.Now()
	must(dr.Admin.Verify(t.Context(), "dr", topicT, admin.VerifyOptions{}))(t)
	if took := time.Since(began); took < time.Second {
		t.Errorf("verify read them within %v", took)
	}
}

// kfake does not rotate a session's partitions, as Kafka does, and serves first those that it served last.
func TestNoThrottledPartitionStarvesAmongManyIdleOnes(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(200, "t")), startNode(t, 1)
	dr.follow(source.endpoint)
	dr.pause()
	source.backlog("t", 4, 200, 10_000) // Each would take 100 s by itself.
	dr.alter("mirror.throttled.rate=20000")
	dr.resume(admin.ResumeOptions{})
	dr.Await(t, func(p admin.Partition) bool { return p.Partition >= 4 || p.DestinationOffset > 0 })
}

var throttleFor = flag.Duration("throttle-for", 0, "measure the throttle at 1, 10 and 50 MB/s for this long each")

// TestThrottleOnTheWire checks by default only what no slow machine can break: that the rate is not exceeded.
func TestThrottleOnTheWire(t *testing.T) {
	t.Parallel()
	rates, window := []int{1e6}, 2*time.Second
	if *throttleFor > 0 {
		rates, window = []int{50e6, 10e6, 1e6}, *throttleFor
	}
	source := startFake(t, kfake.SeedTopics(8, "t"), kfake.SyntheticFetch(kfake.SyntheticBatch{Records: 10, RecordBytes: 1000}))
	c := rig.Start(t, rig.Options{Dir: t.TempDir()})
	dr := &node{c, connect(t, c.Addrs())}
	dr.Mirror(t, "dr", source.addrs)
	dr.alter("mirror.throttled.rate=1000000")
	must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	for _, rate := range rates {
		dr.alter(fmt.Sprint("mirror.throttled.rate=", rate))
		if *throttleFor > 0 {
			time.Sleep(2 * time.Second) // Within which a change must take effect.
		}
		type reading struct {
			at    time.Time
			bytes int64
		}
		readings := []reading{{time.Now(), dr.BytesFrom(source.addrs...)}}
		for worst := 0.0; ; time.Sleep(20 * time.Millisecond) {
			bytes := dr.BytesFrom(source.addrs...)
			now := time.Now()
			i := slices.IndexFunc(readings, func(r reading) bool { return now.Sub(r.at) <= time.Second })
			readings = append(readings, reading{now, bytes})
			if i >= 0 {
				worst = max(worst, float64(bytes-readings[i].bytes)/float64(rate))
			}
			if took := now.Sub(readings[0].at); took >= window {
				mean := float64(bytes-readings[0].bytes) / took.Seconds() / float64(rate)
				t.Logf("%d MB/s: %.3f of the rate over %v, and at most %.2f of it in a second", rate/1e6, mean, took.Round(time.Second), worst)
				if worst > 2 || mean > 1+1/took.Seconds() || *throttleFor > 0 && (mean < 0.95 || mean > 1.05) {
					t.Error("that is outside the promise")
				}
				break
			}
		}
	}
	var copied []int64
	for _, p := range dr.Await(t, func(p admin.Partition) bool { return p.DestinationOffset > 0 }) {
		copied = append(copied, p.DestinationOffset)
	}
	t.Logf("the partition that got least has %.2f of the most", float64(slices.Min(copied))/float64(slices.Max(copied)))
}
