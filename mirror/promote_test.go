package mirror_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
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
	equal(t, "receipts", must(dr.promote(100*time.Millisecond, 0))(t).Topics[0].Receipts, []admin.Receipt{
		{Partition: 0, LastMirroredOffset: 0, Guarantee: admin.GuaranteeExactlyOnce},
		{Partition: 1, LastMirroredOffset: 2, Guarantee: admin.GuaranteeExactlyOnce},
	})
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

func TestPromoteDoesNotSkipTheLastSyncOfATopicThatOneListingLacks(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(1, "t")), startNode(t, 1, "mirror.metadata.refresh.interval.ms=3600000")
	source.fill("t", 0, "v", 10)
	dr.follow(source.endpoint)
	eventually(t, "the only round of sync", func() bool { return len(must(dr.Admin.Describe(t.Context(), "dr"))(t).Syncs) == 6 })
	time.Sleep(300 * time.Millisecond) // One more round may follow the --add.
	source.commitAt("g", "t", 10, -1)
	// After each of the first looks at the log's end, one listing comes from a broker that does not know the topic.
	var looks, stale atomic.Int32
	source.reportLogEnd(func() int64 {
		if looks.Add(1) <= 5 {
			stale.Store(1)
		}
		return 0
	})
	listing := must(new(kmsg.MetadataRequest).RequestWith(t.Context(), source.kafka))(t)
	listing.Topics = []kmsg.MetadataResponseTopic{{Topic: new("t"), ErrorCode: kerr.UnknownTopicOrPartition.Code}}
	source.ControlKey(kmsg.Metadata.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		resp := *listing
		resp.Version = r.GetVersion()
		return &resp, nil, len(r.(*kmsg.MetadataRequest).Topics) == 1 && stale.Swap(0) == 1
	})
	must(dr.promote(time.Millisecond, 0))(t)
	equal(t, "offsets", dr.offsetsOf("g"), map[string]int64{"t": 10})
}

// A newLeaderConn leads to another broker. While moving is set, that broker's answers to sync, whose BrokerStatus asks for no receipts,
// show a partition as PREPARING.
type newLeaderConn struct {
	net.Conn
	moving *atomic.Bool
	edit   atomic.Bool // The next frame is such an answer.
	edited bytes.Buffer
}

func (c *newLeaderConn) Write(frame []byte) (int, error) {
	if c.moving.Load() && bytes.Contains(frame, []byte(`"Receipts":false`)) {
		c.edit.Store(true)
	}
	return c.Conn.Write(frame)
}

func (c *newLeaderConn) Read(p []byte) (int, error) {
	if c.edit.Swap(false) {
		if err := c.editAnswer(); err != nil {
			return 0, err
		}
	}
	if c.edited.Len() > 0 {
		return c.edited.Read(p)
	}
	return c.Conn.Read(p)
}

func (c *newLeaderConn) editAnswer() error {
	size, err := protocol.ReadFrameSize(c.Conn, 1<<20)
	if err != nil {
		return err
	}
	frame, err := protocol.ReadFrameBody(c.Conn, size, nil)
	if err != nil {
		return err
	}
	const correlationIDBytes = 4
	_, answer, _ := bytes.Cut(frame[correlationIDBytes:], []byte("\n"))
	var resp mirrormsg.DescribeMirrorsResponse
	resp.Version = int16(binary.BigEndian.Uint16(answer))
	if err := resp.ReadFrom(answer[2:]); err != nil {
		return err
	}
	for _, m := range resp.Mirrors {
		for _, topic := range m.Topics {
			topic.Partitions[0].State = mirrormsg.Preparing
		}
	}
	copy(answer[2:], resp.AppendTo(nil)) // It is as long as it was.
	c.edited.Write(binary.BigEndian.AppendUint32(nil, uint32(size)))
	c.edited.Write(frame)
	return nil
}

func TestPromoteDoesNotSkipTheOffsetsOfAPartitionThatChangesLeader(t *testing.T) {
	t.Parallel()
	// While moving is set, leaders tell sync what a new leader does before it has loaded the partition's state.
	var moving atomic.Bool
	c := rig.Start(t, rig.Options{Brokers: 3, Configure: func(_ int32, cfg *broker.Config) {
		dial := cfg.Dialer
		cfg.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return &newLeaderConn{Conn: conn, moving: &moving}, nil
		}
	}})
	source, dr := startFake(t, kfake.SeedTopics(3, "t")), &node{c, connect(t, c.Addrs())}
	dr.follow(source.endpoint)
	moving.Store(true)
	commits := kadm.Offsets{}
	for p := range int32(3) {
		source.fill("t", p, "v", 10)
		commits.AddOffset("t", p, 10, -1)
	}
	ok(t, source.adm.CommitAllOffsets(t.Context(), "g", commits))
	dr.refusesPromote("the last sync failed")
	moving.Store(false)
	must(dr.promote(time.Millisecond, 0))(t)
	equal(t, "partitions with an offset", len(must(dr.adm.FetchOffsets(t.Context(), "g"))(t)["t"]), 3)
}

// reportLogEnd has the source's leader claim a log end above its high watermark, while end returns one.
func (f *fake) reportLogEnd(end func() int64) {
	f.ControlKey(kmsg.ListOffsets.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		f.KeepControl()
		if r.(*kmsg.ListOffsetsRequest).ReplicaID != -2 {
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

func TestSlowRoundOfSyncDoesNotUndoPromotesLastOne(t *testing.T) {
	source, dr := startPair(t, kfake.SleepOutOfOrder())
	source.fill("t", 0, "v", 10)
	source.commitAt("g", "t", 3, -1)
	dr.follow(source.endpoint)
	id := source.TopicInfo("t").TopicID
	// A periodic round reads offset 3, and gets its answer only after the last sync.
	held, release := make(chan struct{}), make(chan struct{})
	var holding, released atomic.Bool
	source.ControlKey(kmsg.OffsetFetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		if holding.Swap(true) {
			return nil, nil, false
		}
		close(held)
		source.SleepControl(func() {
			select {
			case <-release:
			case <-t.Context().Done():
			}
		})
		old := kmsg.OffsetFetchResponseGroupTopic{Topic: "t", TopicID: id, Partitions: []kmsg.OffsetFetchResponseGroupTopicPartition{{Offset: 3}}}
		return &kmsg.OffsetFetchResponse{Version: r.GetVersion(),
			Groups: []kmsg.OffsetFetchResponseGroup{{Group: "g", Topics: []kmsg.OffsetFetchResponseGroupTopic{old}}}}, nil, true
	})
	dr.alter("mirror.metadata.refresh.interval.ms=3600000")
	<-held
	source.commitAt("g", "t", 10, -1)
	source.ControlKey(kmsg.ListOffsets.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		source.SleepControl(func() {
			if dr.offsetsOf("g")["t"] != 10 || released.Swap(true) {
				return
			}
			since := time.Now().UnixMilli()
			close(release)
			eventually(t, "the round's end", func() bool {
				return slices.ContainsFunc(must(dr.Admin.Describe(t.Context(), "dr"))(t).Syncs, func(s admin.Sync) bool {
					return s.Kind == "groups" && s.LastSuccessMillis >= since
				})
			})
		})
		return nil, nil, false
	})
	must(dr.promote(50*time.Millisecond, 0))(t)
	equal(t, "the round ended before the failover", released.Load(), true)
	equal(t, "offsets", dr.offsetsOf("g"), map[string]int64{"t": 10})
}
