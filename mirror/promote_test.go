package mirror_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
)

func (n *node) promote(quiet, timeout time.Duration) (admin.Result, error) {
	return n.Admin.Promote(n.t.Context(), "dr", []string{".*"}, admin.PromoteOptions{QuietPeriod: quiet, Timeout: timeout})
}

func TestPromoteBringsOverTheLastRecordsPartitionsAndSettings(t *testing.T) {
	source, dr := startPair(t)
	dr.follow(source.endpoint)
	must(dr.Admin.Promote(t.Context(), "dr", topicT, admin.PromoteOptions{QuietPeriod: time.Millisecond, DryRun: true}))(t)
	dr.AwaitCaughtUp(t)
	ok(t, must(source.adm.UpdatePartitions(t.Context(), 2, "t"))(t).Error())
	ok(t, source.set("t", "retention.ms", "999999999"))
	source.write("a")
	connect(t, source.addrs).fill("t", 1, "b", 3)
	equal(t, "receipts", must(dr.promote(100*time.Millisecond, 0))(t).Topics[0].Receipts,
		[]admin.Receipt{{Partition: 0, LastMirroredOffset: 0}, {Partition: 1, LastMirroredOffset: 2}})
	dr.sameAs(source.endpoint, "t", 2)
	equal(t, "retention.ms", dr.setting("t", "retention.ms"), "999999999")
	dr.write("new")
	equal(t, "second run is unchanged", must(dr.promote(0, 0))(t).Topics[0].Unchanged, true)
}

func TestStrayProducerMakesPromoteRefuseAndAllTopicsMirrorOn(t *testing.T) {
	source, dr := startPair(t)
	source.create("quiet", 1)
	dr.Mirror(t, "dr", source.addrs, ".*")
	dr.AwaitCaughtUp(t)
	ctx, stop := context.WithCancel(t.Context())
	var stray sync.WaitGroup
	stray.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			source.kafka.ProduceSync(t.Context(), recordOf("stray"))
		}
	})
	result, err := dr.promote(3*time.Second, 4*time.Second)
	stop()
	stray.Wait()
	refused(t, err, "t: not promoted", "partition 0 still grows")
	refused(t, result.Topics[0].Err, "not promoted")
	dr.AwaitCaughtUp(t)
	dr.sameAs(source.endpoint, "t", 1)
}

// refusesPromote waits until a promotion is refused with words.
func (n *node) refusesPromote(words string) {
	eventually(n.t, "a refusal with "+words, func() bool {
		_, err := n.promote(time.Millisecond, 300*time.Millisecond)
		refused(n.t, err)
		return strings.Contains(err.Error(), words)
	})
}

func TestPromoteRefusesAnOpenTransactionAPausedTopicAndADeadSource(t *testing.T) {
	source, dr := startPair(t)
	source.transactions()
	dr.follow(source.endpoint)
	dr.refusesPromote("1 open transaction(s)")
	dr.pause()
	dr.refusesPromote("paused")
	dr.resume(admin.ResumeOptions{})
	dr.CutLink(source.addrs...)
	dr.refusesPromote("does not answer")
}

// reportLogEnd has the source's leader claim a log end above its high watermark, while end returns one.
func (f *fake) reportLogEnd(end func() int64) {
	f.ControlKey(kmsg.ListOffsets.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		if f.KeepControl(); r.(*kmsg.ListOffsetsRequest).ReplicaID != -2 {
			return nil, nil, false
		}
		offset := end()
		return &kmsg.ListOffsetsResponse{Version: r.GetVersion(), Topics: []kmsg.ListOffsetsResponseTopic{
			{Topic: "t", Partitions: []kmsg.ListOffsetsResponseTopicPartition{{Offset: offset}}},
		}}, nil, offset > 0
	})
}

func TestPromoteGoesByTheSourcesLogEndNotItsHighWatermark(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.follow(source.endpoint)
	source.reportLogEnd(func() int64 { return 3 })
	dr.refusesPromote("ends at offset 3 on the source and at 1 here")
}

func TestWriteThatSlipsPastPromoteIsCounted(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.follow(source.endpoint)
	source.reportLogEnd(func() int64 {
		if d, err := dr.Admin.Describe(t.Context(), "dr"); err == nil && d.Partitions[0].State == admin.Stopped {
			return 3
		}
		return 0
	})
	result, err := dr.promote(time.Millisecond, 0)
	refused(t, err, "it is promoted, but", "2 in partition 0")
	equal(t, "lost", result.Topics[0].Receipts[0].LostRecords, 2)
}
