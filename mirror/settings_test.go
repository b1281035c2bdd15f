package mirror_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func TestFetchSettingsComeFromTheBrokerUnlessTheMirrorOverridesThem(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	dr := startNode(t, 1, "replica.fetch.min.bytes=2", "replica.fetch.max.bytes=3000", "replica.fetch.response.max.bytes=4000",
		"replica.fetch.wait.max.ms=55")
	var limits, partitionBytes atomic.Value
	source.ControlKey(kmsg.Fetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		req := r.(*kmsg.FetchRequest)
		limits.Store([3]int32{req.MinBytes, req.MaxBytes, req.MaxWaitMillis})
		if len(req.Topics) > 0 {
			partitionBytes.Store(req.Topics[0].Partitions[0].PartitionMaxBytes)
		}
		return nil, nil, false
	})
	dr.follow(source.endpoint)
	eventually(t, "the broker's limits", func() bool { return limits.Load() == [3]int32{2, 4000, 55} && partitionBytes.Load() == int32(3000) })
	dr.alter("replica.fetch.min.bytes=5", "replica.fetch.max.bytes=6000", "replica.fetch.response.max.bytes=7000",
		"replica.fetch.wait.max.ms=88")
	eventually(t, "the mirror's limits", func() bool { return limits.Load() == [3]int32{5, 7000, 88} && partitionBytes.Load() == int32(6000) })
}

func TestNumberOfFetchersChangesLive(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(5, "t"))
	dr, link := startBehindNarrowLink(t)
	dr.follow(source.endpoint)
	dr.setOnBrokers("mirror.num.replica.fetchers", "3")
	eventually(t, "three connections", func() bool {
		now, _ := link.fetching()
		return now == 3
	})
	dr.alter("mirror.num.replica.fetchers=2")
	eventually(t, "two connections", func() bool {
		now, _ := link.fetching()
		return now == 2
	})
	dr.AwaitCaughtUp(t)
}

func TestStateTopicHasTheConfiguredShape(t *testing.T) {
	t.Parallel()
	dr := startNode(t, 3, "mirror.topic.num.partitions=7", "mirror.topic.replication.factor=2")
	dr.Mirror(t, "dr", startFake(t).addrs)
	eventually(t, "7 partitions of 2 replicas", func() bool {
		topic := must((&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: new("__mirror_state")}}}).RequestWith(t.Context(),
			dr.kafka))(t).Topics[0]
		return len(topic.Partitions) == 7 && len(topic.Partitions[0].Replicas) == 2
	})
}

// sized is a connection that tells which buffer sizes it is given.
type sized struct {
	net.Conn
	send, receive *atomic.Int64
}

func (c sized) SetWriteBuffer(n int) error {
	c.send.Store(int64(n))
	return nil
}
func (c sized) SetReadBuffer(n int) error {
	c.receive.Store(int64(n))
	return nil
}

func TestSocketBuffersAreLeftToTheKernelUnlessSet(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	var send, receive atomic.Int64
	c := rig.Start(t, rig.Options{Configure: func(_ int32, cfg *broker.Config) {
		dial := cfg.Dialer
		cfg.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			return sized{conn, &send, &receive}, err
		}
	}})
	dr := &node{c, connect(t, c.Addrs())}
	dr.follow(source.endpoint)
	equal(t, "sizes by default", send.Load()+receive.Load(), 0)
	dr.alter("send.buffer.bytes=11111", "receive.buffer.bytes=22222")
	eventually(t, "both sizes", func() bool { return send.Load() == 11111 && receive.Load() == 22222 })
	dr.alter("replica.socket.receive.buffer.bytes=33333")
	eventually(t, "the fetchers' own size", func() bool { return receive.Load() == 33333 })
}

func TestShortTimeoutsEndWaitsThatLongOnesWouldNot(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	dr := startNode(t, 1, "request.timeout.ms=900000", "socket.connection.setup.timeout.ms=900000")
	dr.Mirror(t, "dr", source.addrs)
	dr.BlackholeLink(source.addrs...)
	_, err := dr.Admin.Create(t.Context(), "other", settings("bootstrap.servers="+source.addrs[0], "socket.connection.setup.timeout.ms=50"),
		admin.CreateOptions{})
	refused(t, err, "cannot reach the source")
	dr.alter("request.timeout.ms=50")
	refused(t, errOf(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{Timeout: time.Hour})), "does not answer")
}

func TestBackoffsSpaceTheRetries(t *testing.T) {
	t.Parallel()
	source, dr := startFake(t, kfake.SeedTopics(1, "t")), startNode(t, 1)
	dr.follow(source.endpoint)
	var fetches atomic.Int32
	var hangUp atomic.Bool
	source.ControlKey(kmsg.Fetch.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		fetches.Add(1)
		return nil, net.ErrClosed, hangUp.Load()
	})
	dr.alter("replica.fetch.backoff.ms=1") // At the default, 300 retries would take longer than the test waits.
	source.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Err: kerr.KafkaStorageError, Count: 300})
	source.write("a")
	dr.AwaitCaughtUp(t)
	dr.pause()
	dr.alter("reconnect.backoff.ms=300", "reconnect.backoff.max.ms=300")
	hangUp.Store(true)
	began, before := time.Now(), fetches.Load()
	dr.resume(admin.ResumeOptions{})
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseUnreachable))
	eventually(t, "three more attempts", func() bool { return fetches.Load() >= before+4 })
	if took := time.Since(began); took < 600*time.Millisecond {
		t.Errorf("three reconnections took %v", took)
	}
}
