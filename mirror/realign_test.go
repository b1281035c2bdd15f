package mirror_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// startStallable starts three brokers whose followers fetch nothing while stalled is set, and yet stay in sync.
func startStallable(t *testing.T) (dr *node, stalled *atomic.Bool) {
	stalled = new(atomic.Bool)
	c := rig.Start(t, rig.Options{
		Brokers: 3, Settings: settings("mirror.topic.replication.factor=1", "replica.lag.time.max.ms=600000"),
		Configure: func(_ int32, cfg *broker.Config) {
			cfg.Intercept = func(_ context.Context, req kmsg.Request, serve func() kmsg.Response) (kmsg.Response, error) {
				resp := serve()
				if fetch, is := req.(*kmsg.FetchRequest); is && fetch.ReplicaState.ID >= 0 && stalled.Load() {
					return nil, errors.New("stalled")
				}
				return resp, nil
			}
		},
	})
	return &node{c, connect(t, c.Addrs())}, stalled
}

func (e *endpoint) trimTo(offset int64) {
	e.t.Helper()
	ok(e.t, must(e.adm.DeleteRecords(e.t.Context(), kadm.Offsets{"t": {0: {Topic: "t", At: offset}}}))(e.t).Error())
}

func TestCutToTheStartIsNotMadeAgainWhileFollowersAreSlow(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	dr, stalled := startStallable(t)
	source.write("a", "b")
	dr.follow(source.endpoint)
	dr.FailOver(t, "dr", "t")
	source.write("c", "d")
	source.trimTo(4) // With no record to copy, there is no new copy to wait for.
	stalled.Store(true)
	_, _ = dr.add(source.endpoint, admin.AddOptions{Truncate: true, Timeout: runsOut}) // It cannot finish yet.
	dr.Await(t, func(p admin.Partition) bool { return p.State == admin.Preparing && p.DestinationOffset == 4 })
	// A new request starts the step again, as its timeout would.
	refused(t, errOf(dr.Admin.Resume(t.Context(), "dr", topicT, admin.ResumeOptions{Timeout: runsOut})), "not yet mirroring")
	stalled.Store(false)
	dr.AwaitCaughtUp(t)
	described := must(dr.Request(t.Context(), 1, &mirrormsg.DescribeMirrorsRequest{}))(t).(*mirrormsg.DescribeMirrorsResponse)
	if cuts := described.Mirrors[0].Topics[0].Partitions[0].Cuts; len(cuts) != 1 || cuts[0].Records != 2 {
		t.Errorf("got the cuts %+v, want the one of 2 records", cuts)
	}
}

func TestSourceThatHoldsOurLastRecordsInALongerBatchHasForked(t *testing.T) {
	source, dr := startPair(t, kafka21())
	source.write("a", "b")
	dr.follow(source.endpoint)
	dr.CutLink(source.addrs...)
	source.recreate("a")
	ok(t, source.send(batchOf(batch.NoProducer(), "b", "c")))
	dr.HealLinks()
	refused(t, dr.awaitCause(admin.Failed, mirrormsg.CauseFork), "from offset 1 on")
	dr.resume(admin.ResumeOptions{Truncate: true})
	dr.AwaitCaughtUp(t)
	dr.sameAs(source.endpoint, "t", 1)
}

func TestFollowerThatEndsInsideTheLeadersFirstBatchCatchesUp(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"), kafka21())
	dr, stalled := startStallable(t)
	source.write("a", "b")
	dr.follow(source.endpoint)
	dr.CutLink(source.addrs...)
	stalled.Store(true)
	source.recreate()
	ok(t, source.send(batchOf(batch.NoProducer(), "x", "y", "z")))
	source.trimTo(2)
	dr.HealLinks()
	leader := dr.leaderOf("t")
	eventually(t, "the leader to hold the batch", func() bool {
		resp := must(dr.Request(t.Context(), leader, &kmsg.ListOffsetsRequest{ReplicaID: -2, Topics: []kmsg.ListOffsetsRequestTopic{{
			Topic: "t", Partitions: []kmsg.ListOffsetsRequestTopicPartition{{CurrentLeaderEpoch: -1, Timestamp: -1}},
		}}}))(t)
		return resp.(*kmsg.ListOffsetsResponse).Topics[0].Partitions[0].Offset == 3
	})
	stalled.Store(false)
	dr.AwaitCaughtUp(t)
	dr.sameAs(source.endpoint, "t", 1)
}
