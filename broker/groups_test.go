package broker_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/props"
)

// A hostTap is an extension that only keeps the Host of each broker's latest run. It acts as broker 1's.
type hostTap struct {
	*broker.Host
	byID sync.Map
}

func (*hostTap) Settings() (_, _ []props.Def) { return nil, nil }

func (tap *hostTap) Attach(h *broker.Host) error {
	tap.byID.Store(h.ID(), h)
	if h.ID() == 1 {
		tap.Host = h
	}
	return nil
}

// startGroups starts a cluster whose group members send heartbeats often.
func startGroups(t *testing.T, brokers int, more map[string]string) (*fixture, *hostTap) {
	t.Helper()
	settings := map[string]string{"group.consumer.heartbeat.interval.ms": "50", "group.share.heartbeat.interval.ms": "50"}
	maps.Copy(settings, more)
	tap := &hostTap{}
	return start(t, brokertest.Options{
		Brokers: brokers, Settings: settings, Extensions: func() []broker.Extension { return []broker.Extension{tap} },
	}), tap
}

func (f *fixture) coordinator(group string) (id int32) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		found := f.admin.FindGroupCoordinators(f.ctx, group)[group]
		id = found.NodeID
		return found.Err
	})
	return id
}

// awaitCommitted waits until a group's offset in partition 0 of topic t is want, which is -1 for none.
func (f *fixture) awaitCommitted(group string, want int64) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		resp, err := f.Request(f.ctx, f.coordinator(group), &kmsg.OffsetFetchRequest{
			Groups: []kmsg.OffsetFetchRequestGroup{{Group: group, MemberEpoch: -1}},
		})
		if err != nil {
			return err
		}
		g := resp.(*kmsg.OffsetFetchResponse).Groups[0]
		got := int64(-1)
		if len(g.Topics) > 0 && g.Topics[0].Partitions[0].Partition == 0 {
			got = g.Topics[0].Partitions[0].Offset
		}
		if g.ErrorCode != 0 || got != want {
			return fmt.Errorf("fetched %+v, want offset %d", g, want)
		}
		return nil
	})
}

func offsetOfT(at int64) (offsets kadm.Offsets) {
	offsets.AddOffset("t", 0, at, -1)
	return offsets
}

// A team is the consumers of group g. It fails the test if two of them ever own one partition.
type team struct {
	*fixture
	mu     sync.Mutex
	owners map[int32]string
	read   []string
}

func (f *fixture) team() *team { return &team{fixture: f, owners: map[int32]string{}} }

// hire starts a consumer of topic t, and returns what stops it.
func (tm *team) hire(name string, opts ...kgo.Opt) (stop func()) {
	give := func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
		tm.mu.Lock()
		defer tm.mu.Unlock()
		for _, p := range partitions["t"] {
			if other, owned := tm.owners[p]; owned {
				tm.t.Errorf("%s was given partition %d, which %s owns", name, p, other)
			}
			tm.owners[p] = name
		}
	}
	take := func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
		tm.mu.Lock()
		defer tm.mu.Unlock()
		for _, p := range partitions["t"] {
			delete(tm.owners, p)
		}
	}
	client := tm.Client(tm.t, append([]kgo.Opt{
		kgo.ConsumerGroup("g"), kgo.ConsumeTopics("t"), kgo.ClientID(name), kgo.HeartbeatInterval(50 * time.Millisecond),
		kgo.FetchMaxWait(100 * time.Millisecond), kgo.GreedyAutoCommit(), kgo.AutoCommitInterval(100 * time.Millisecond),
		kgo.OnPartitionsAssigned(give), kgo.OnPartitionsRevoked(take), kgo.OnPartitionsLost(take),
	}, opts...)...)
	var wg sync.WaitGroup
	wg.Go(func() {
		for fetches := kgo.Fetches(nil); !fetches.IsClientClosed(); {
			fetches = client.PollFetches(context.Background())
			tm.mu.Lock()
			fetches.EachRecord(func(r *kgo.Record) { tm.read = append(tm.read, string(r.Value)) })
			tm.mu.Unlock()
		}
	})
	stop = sync.OnceFunc(func() {
		client.Close()
		wg.Wait()
	})
	tm.t.Cleanup(stop)
	return stop
}

// awaitShares waits until each consumer owns so many partitions.
func (tm *team) awaitShares(want map[string]int) {
	tm.t.Helper()
	brokertest.Eventually(tm.t, func() error {
		tm.mu.Lock()
		defer tm.mu.Unlock()
		got := map[string]int{}
		for _, name := range tm.owners {
			got[name]++
		}
		if !maps.Equal(got, want) {
			return fmt.Errorf("partitions by consumer = %v, want %v", got, want)
		}
		return nil
	})
}

func (tm *team) wantRead(want []string) {
	tm.t.Helper()
	tm.mu.Lock()
	defer tm.mu.Unlock()
	if !slices.Equal(tm.read, want) {
		tm.t.Errorf("the group read %v, want %v", tm.read, want)
	}
}

func (f *fixture) awaitGroupType(want string) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		groups, err := f.admin.ListGroupsByType(f.ctx, []string{want}, "stable")
		if _, listed := groups["g"]; err == nil && !listed {
			return fmt.Errorf("g is not a stable %s group", want)
		}
		return err
	})
}

func TestConsumersSplitATopicAndResumeFromTheirCommits(t *testing.T) {
	for name, opts := range map[string][]kgo.Opt{
		"eager":           {kgo.Balancers(kgo.RangeBalancer())},
		"cooperative":     nil,
		"as of Kafka 2.1": {kgo.Balancers(kgo.RangeBalancer()), kgo.MaxVersions(kversion.V2_1_0())},
		"uniform":         {kgo.ServerSideBalancer()},
		"range":           {kgo.ServerSideBalancer(), kgo.Balancers(kgo.RangeBalancer())},
		"pattern":         {kgo.ServerSideBalancer(), kgo.ConsumeRegex(), kgo.ConsumeTopics("^t$")},
	} {
		t.Run(name, func(t *testing.T) {
			f, _ := startGroups(t, 1, nil)
			f.create("t", slices.Repeat([][]int32{{1}}, 4))
			f.produce("t", numbers(0, 10)...)
			tm := f.team()
			stopA := tm.hire("a", opts...)
			f.awaitCommitted("g", 10)
			tm.hire("b", opts...)
			tm.awaitShares(map[string]int{"a": 2, "b": 2})
			stopA()
			tm.awaitShares(map[string]int{"b": 4})
			f.produce("t", numbers(10, 20)...)
			f.awaitCommitted("g", 20)
			tm.wantRead(numbers(0, 20))
		})
	}
}

func TestAGroupChangesProtocolInARollingRestart(t *testing.T) {
	for name, balancer := range map[string]kgo.GroupBalancer{"eager": kgo.RangeBalancer(), "cooperative": kgo.CooperativeStickyBalancer()} {
		t.Run(name, func(t *testing.T) {
			f, _ := startGroups(t, 1, nil)
			f.create("t", slices.Repeat([][]int32{{1}}, 6))
			tm := f.team()
			tm.hire("old", kgo.Balancers(balancer))
			tm.awaitShares(map[string]int{"old": 6})
			stopNew := tm.hire("new", kgo.ServerSideBalancer())
			tm.awaitShares(map[string]int{"old": 3, "new": 3})
			tm.hire("older", kgo.Balancers(balancer))
			tm.awaitShares(map[string]int{"old": 2, "new": 2, "older": 2})
			f.awaitGroupType("consumer")
			f.produce("t", numbers(0, 10)...)
			f.awaitCommitted("g", 10)
			stopNew()
			tm.awaitShares(map[string]int{"old": 3, "older": 3})
			f.awaitGroupType("classic")
			tm.wantRead(numbers(0, 10))
		})
	}
}

func TestAGroupOutlivesItsCoordinator(t *testing.T) {
	for groupType, opts := range map[string][]kgo.Opt{"classic": nil, "consumer": {kgo.ServerSideBalancer()}} {
		t.Run(groupType, func(t *testing.T) {
			f, _ := startGroups(t, 3, nil)
			f.create("t", slices.Repeat([][]int32{{1, 2, 3}}, 2))
			f.produce("t", numbers(0, 10)...)
			tm := f.team()
			tm.hire("a", opts...)
			f.awaitCommitted("g", 10)
			f.must(f.Kill(f.coordinator("g")))
			f.awaitGroupType(groupType)
			f.awaitCommitted("g", 10)
			// Records come first: kgo's KIP-848 heartbeats go on dialing a dead coordinator until a commit looks up the new one.
			f.produce("t", numbers(10, 20)...)
			f.awaitCommitted("g", 20)
			tm.hire("b", opts...)
			tm.awaitShares(map[string]int{"a": 1, "b": 1})
			tm.wantRead(numbers(0, 20))
		})
	}
}

func TestAdminsDescribeResetAndDeleteGroups(t *testing.T) {
	f, _ := startGroups(t, 1, nil)
	f.create("t", [][]int32{{1}})
	stop := f.team().hire("a", kgo.InstanceID("i"))
	f.awaitGroupType("classic")
	described, err := f.admin.DescribeGroups(f.ctx, "g")
	f.must(err)
	if g := described["g"]; len(g.Members) != 1 || g.Members[0].ClientHost != "/127.0.0.1" || !g.AssignedPartitions().Lookup("t", 0) {
		t.Errorf("described %+v", g)
	}
	stop() // A static member stays in its group.
	if _, err := f.admin.DeleteGroup(f.ctx, "g"); !errors.Is(err, kerr.NonEmptyGroup) {
		t.Errorf("deleting a group with a member: %v", err)
	}
	if err := f.admin.CommitAllOffsets(f.ctx, "g", offsetOfT(7)); !errors.Is(err, kerr.UnknownMemberID) {
		t.Errorf("resetting a group with a member: %v", err)
	}
	_, err = f.admin.LeaveGroup(f.ctx, kadm.LeaveGroup("g").InstanceIDs("i"))
	f.must(errors.Join(err, f.admin.CommitAllOffsets(f.ctx, "g", offsetOfT(7)), f.admin.CommitAllOffsets(f.ctx, "h", offsetOfT(8))))
	_, err = f.admin.DeleteGroup(f.ctx, "h")
	f.must(errors.Join(err, f.Stop(1), f.Restart(1)))
	f.awaitCommitted("g", 7)
	f.awaitCommitted("h", -1)
	_, err = f.admin.DeleteTopic(f.ctx, "t")
	f.must(err)
	f.create("t", [][]int32{{1}})
	f.awaitCommitted("g", -1)
}

func TestEachPartitionOfACommitSucceedsOrFailsAlone(t *testing.T) {
	f, _ := startGroups(t, 1, map[string]string{"offset.metadata.max.bytes": "3"})
	f.create("t", [][]int32{{1}, {1}})
	type partitions = []kmsg.OffsetCommitRequestTopicPartition
	req := &kmsg.OffsetCommitRequest{Version: 2, Group: "g", Generation: -1, RetentionTimeMillis: -1, Topics: []kmsg.OffsetCommitRequestTopic{
		{Topic: "t", Partitions: partitions{{Offset: 5, Metadata: new("abc")}, {Partition: 1, Metadata: new("abcd")}, {Partition: 2}}},
		{Topic: "none", Partitions: partitions{{}}},
	}}
	f.coordinator("g")
	f.awaitCommitted("g", -1)
	resp, err := f.dial(1).Exchange(f.ctx, req)
	f.must(err)
	topics := resp.(*kmsg.OffsetCommitResponse).Topics
	wantCode(t, "long metadata", topics[0].Partitions[1].ErrorCode, kerr.OffsetMetadataTooLarge)
	wantCode(t, "unknown partition", topics[0].Partitions[2].ErrorCode, kerr.UnknownTopicOrPartition)
	wantCode(t, "unknown topic", topics[1].Partitions[0].ErrorCode, kerr.UnknownTopicOrPartition)
	resp, err = f.dial(1).Exchange(f.ctx, &kmsg.OffsetFetchRequest{Version: 2, Group: "g"})
	f.must(err)
	if got := resp.(*kmsg.OffsetFetchResponse).Topics; len(got) != 1 || len(got[0].Partitions) != 1 ||
		*got[0].Partitions[0].Metadata != "abc" {
		t.Errorf("all offsets = %+v, want that of t-0", got)
	}
}

func TestAnExtensionCommitsThroughAnyBrokerAndGivesWayToClients(t *testing.T) {
	f, host := startGroups(t, 3, nil)
	f.create("t", [][]int32{{1, 2, 3}})
	since := time.Now().Add(-time.Minute)
	t0 := metadata.PartitionID{Topic: "t"}
	f.team().hire("a")
	f.awaitGroupType("classic")
	f.must(f.admin.CommitAllOffsets(f.ctx, "moved", offsetOfT(80)))
	offsets := []broker.OwnedOffset{
		{Group: "g", Partition: t0}, {Group: "moved", Partition: t0, Since: since}, {Group: "x", Partition: metadata.PartitionID{Topic: "none"}},
	}
	want := []any{broker.OffsetGroupActive, broker.OffsetMoved, broker.OffsetFailed}
	for _, group := range numbers(0, 8) { // Enough to reach every shard.
		offsets = append(offsets, broker.OwnedOffset{Group: group, Partition: t0, Offset: 50, Since: since})
		want = append(want, broker.OffsetApplied)
	}
	f.must(f.Kill(2)) // The calls must wait for its shards to move.
	var got []any
	for _, result := range host.CommitOffsets(f.ctx, "m", offsets) {
		got = append(got, result.Outcome)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("outcomes (-want +got):\n%s", diff)
	}
	if groups, err := host.ConsumingGroups(f.ctx, []metadata.PartitionID{t0}); err != nil || !slices.Equal(groups, []string{"g"}) {
		t.Errorf("consuming groups = %v, %v, want g", groups, err)
	}
	err := host.LowerOffsets(f.ctx, "m", []broker.OffsetBound{{Partition: t0, Offset: 40}})
	f.must(err)
	f.awaitCommitted("moved", 80)
	err = host.LowerOffsets(f.ctx, "", []broker.OffsetBound{{Partition: t0, Offset: 45}})
	f.must(err)
	f.awaitCommitted("moved", 45)
	for _, group := range numbers(0, 8) {
		f.awaitCommitted(group, 40)
	}
}

func TestTransactionalOffsetsAreUnstableUntilTheirMarker(t *testing.T) {
	f, host := startGroups(t, 1, nil)
	f.create("t", [][]int32{{1}})
	f.must(f.admin.CommitAllOffsets(f.ctx, "g", offsetOfT(1)))
	partition, err := host.Groups().Partition(f.ctx, "g")
	f.must(err)
	for at, commits := range map[int64]bool{5: true, 9: false} {
		f.must(f.admin.CommitAllOffsets(f.ctx, "g", offsetOfT(1)))
		api := host.Groups().TxnOffsetCommit(func(_ context.Context, _ *kmsg.TxnOffsetCommitRequest, _ int32, write func() error) error {
			return write()
		})
		resp := api.Serve(f.ctx, &protocol.Caller{}, &kmsg.TxnOffsetCommitRequest{Version: 4, Group: "g", ProducerID: 7, Generation: -1,
			Topics: []kmsg.TxnOffsetCommitRequestTopic{{Topic: "t", Partitions: []kmsg.TxnOffsetCommitRequestTopicPartition{{Offset: at}}}}})
		wantCode(t, "commit", resp.(*kmsg.TxnOffsetCommitResponse).Topics[0].Partitions[0].ErrorCode, nil)
		f.must(errors.Join(f.Kill(1), f.Restart(1)))
		f.awaitCommitted("g", 1)
		stable := ask[*kmsg.OffsetFetchResponse](f, 1, &kmsg.OffsetFetchRequest{
			RequireStable: true, Groups: []kmsg.OffsetFetchRequestGroup{{Group: "g", MemberEpoch: -1}},
		})
		wantCode(t, "stable fetch", stable.Groups[0].Topics[0].Partitions[0].ErrorCode, kerr.UnstableOffsetCommit)
		f.must(host.Groups().EndTxn(f.ctx, partition, batch.Marker{ProducerID: 7, Commit: commits}))
		f.awaitCommitted("g", map[bool]int64{true: at, false: 1}[commits])
	}
}

func TestLagMonitorsFindAClassicGroupsMembersInKafkasFormat(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}})
	f.produce("t", "v")
	member := f.Client(t, kgo.ConsumerGroup("g"), kgo.ConsumeTopics("t"), kgo.ClientID("app"))
	member.PollFetches(f.ctx)
	member.Close()
	f.must(errors.Join(f.Kill(1), f.Restart(1)))
	brokertest.Eventually(t, func() error {
		_, err := f.admin.DeleteGroup(f.ctx, "g")
		return err
	})

	monitor := f.Client(t, kgo.ConsumeTopics("__consumer_offsets"))
	var seen []string
	for !slices.Contains(seen, "deleted") && f.ctx.Err() == nil {
		for _, r := range monitor.PollFetches(f.ctx).Records() {
			var key kmsg.GroupMetadataKey
			var value kmsg.GroupMetadataValue
			switch {
			case key.ReadFrom(r.Key) != nil || key.Version != 2 || key.Group != "g":
			case r.Value == nil:
				seen = append(seen, "deleted")
			case value.ReadFrom(r.Value) == nil && len(value.Members) == 0:
				seen = append(seen, "empty")
			default:
				var assignment kmsg.ConsumerMemberAssignment
				f.must(assignment.ReadFrom(value.Members[0].Assignment))
				seen = append(seen, value.Members[0].ClientID+" reads "+assignment.Topics[0].Topic)
			}
		}
	}
	if want := []string{"app reads t", "empty", "deleted"}; !slices.Equal(slices.Compact(seen), want) {
		t.Errorf("the monitor saw %q, want %q", seen, want)
	}
}
