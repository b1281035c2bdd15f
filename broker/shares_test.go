package broker_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// setGroup sets one of group g's settings, and waits until broker 1 has it.
func (f *fixture) setGroup(name, value string) {
	f.t.Helper()
	out := ask[*kmsg.IncrementalAlterConfigsResponse](f,
		1, &kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
			ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: "g",
			Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: name, Value: &value}},
		}}}).Resources[0]
	f.must(protocol.ErrorFor(out.ErrorCode, out.ErrorMessage))
}

// awaitShareStart waits until share group g's start offset and lag in partition 0 of topic t are as given.
func (f *fixture) awaitShareStart(start, lag int64) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		resp, err := f.Request(f.ctx, f.coordinator("g"),
			&kmsg.DescribeShareGroupOffsetsRequest{Groups: []kmsg.DescribeShareGroupOffsetsRequestGroup{{
				GroupID: "g", Topics: []kmsg.DescribeShareGroupOffsetsRequestGroupTopic{{Topic: "t", Partitions: []int32{0}}},
			}}})
		if err != nil {
			return err
		}
		if g := resp.(*kmsg.DescribeShareGroupOffsetsResponse).Groups[0]; g.ErrorCode != 0 || g.Topics[0].Partitions[0].StartOffset != start ||
			g.Topics[0].Partitions[0].Lag != lag {
			return fmt.Errorf("described %+v, want start %d and lag %d", g, start, lag)
		}
		return nil
	})
}

// A sharer is a member of share group g that speaks the protocol itself, about partition 0 of topic t.
type sharer struct {
	*fixture
	name   string
	leader int32
	topic  [16]byte
	epoch  int32
}

func (f *fixture) sharer(name string, leader int32) *sharer {
	f.t.Helper()
	s := &sharer{fixture: f, name: name, leader: leader}
	brokertest.Eventually(f.t, func() error {
		resp := s.heartbeat(0)
		if resp.Assignment == nil || len(resp.Assignment.TopicPartitions) == 0 {
			return fmt.Errorf("no assignment in %+v", resp)
		}
		s.topic = resp.Assignment.TopicPartitions[0].TopicID
		return nil
	})
	return s
}

func (s *sharer) heartbeat(epoch int32) *kmsg.ShareGroupHeartbeatResponse {
	return ask[*kmsg.ShareGroupHeartbeatResponse](s.fixture, s.coordinator("g"),
		&kmsg.ShareGroupHeartbeatRequest{GroupID: "g", MemberID: s.name, MemberEpoch: epoch, SubscribedTopicNames: []string{"t"}})
}

// expect fetches at most limit records until it gets some, which must be those in want: "first-last xDeliveries".
func (s *sharer) expect(limit int32, want ...string) {
	s.t.Helper()
	var got []string
	for len(got) == 0 {
		resp := ask[*kmsg.ShareFetchResponse](s.fixture, s.leader, &kmsg.ShareFetchRequest{
			GroupID: new("g"), MemberID: &s.name, ShareSessionEpoch: s.epoch, MaxWaitMillis: 1000, MaxBytes: 1 << 20,
			MaxRecords: limit, ShareAcquireMode: 1,
			Topics: []kmsg.ShareFetchRequestTopic{{TopicID: s.topic, Partitions: []kmsg.ShareFetchRequestTopicPartition{{}}}},
		})
		s.must(protocol.ErrorFor(resp.ErrorCode, resp.ErrorMessage))
		s.epoch++
		for _, t := range resp.Topics {
			for _, a := range t.Partitions[0].AcquiredRecords {
				got = append(got, fmt.Sprintf("%d-%d x%d", a.FirstOffset, a.LastOffset, a.DeliveryCount))
			}
		}
	}
	if !slices.Equal(got, want) {
		s.t.Fatalf("%s acquired %v, want %v", s.name, got, want)
	}
}

func (s *sharer) ack(first, last int64, kind kgo.AckStatus) error {
	resp := ask[*kmsg.ShareAcknowledgeResponse](s.fixture, s.leader, &kmsg.ShareAcknowledgeRequest{
		GroupID: new("g"), MemberID: &s.name, ShareSessionEpoch: s.epoch,
		Topics: []kmsg.ShareAcknowledgeRequestTopic{{TopicID: s.topic, Partitions: []kmsg.ShareAcknowledgeRequestTopicPartition{{
			AcknowledgementBatches: []kmsg.ShareAcknowledgeRequestTopicPartitionAcknowledgementBatch{
				{FirstOffset: first, LastOffset: last, AcknowledgeTypes: []int8{int8(kind)}},
			},
		}}}},
	})
	if resp.ErrorCode != 0 {
		return kerr.ErrorForCode(resp.ErrorCode)
	}
	s.epoch++
	return kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode)
}

func TestShareConsumersGetEachRecordOnceUnlessTheyReleaseIt(t *testing.T) {
	f, _ := startGroups(t, 1, nil)
	f.create("t", [][]int32{{1}})
	f.produce("t", "before the group")
	consumer := f.Client(t, kgo.ShareGroup("g"), kgo.ConsumeTopics("t"), kgo.FetchMaxWait(100*time.Millisecond))
	f.awaitShareStart(1, 0)
	f.produce("t", "accept", "reject", "poison")
	deliveries := map[string]int32{}
	for deliveries["poison"] < 5 {
		fetches := consumer.PollFetches(f.ctx)
		f.must(fetches.Err())
		for r := range fetches.RecordsAll() {
			deliveries[string(r.Value)]++
			if r.DeliveryCount() != deliveries[string(r.Value)] {
				t.Errorf("%s has delivery count %d", r.Value, r.DeliveryCount())
			}
			r.Ack(map[string]kgo.AckStatus{"accept": kgo.AckAccept, "reject": kgo.AckReject, "poison": kgo.AckRelease}[string(r.Value)])
		}
		f.must(consumer.FlushAcks(f.ctx))
	}
	f.awaitShareStart(4, 0)
	if len(deliveries) != 3 || deliveries["accept"] != 1 || deliveries["reject"] != 1 {
		t.Errorf("deliveries = %v", deliveries)
	}
	groups, err := f.admin.DescribeShareGroups(f.ctx, "g")
	if g := groups["g"]; err != nil || len(g.Members) != 1 || g.GroupState != "Stable" {
		t.Errorf("described %+v, %v", g, err)
	}
}

func TestSharedRecordsAreOneMembersUntilItsSessionCloses(t *testing.T) {
	f, _ := startGroups(t, 1, nil)
	f.create("t", [][]int32{{1}})
	f.setGroup("share.auto.offset.reset", "by_duration:PT1H")
	f.must(f.client.ProduceSync(f.ctx, &kgo.Record{Topic: "t", Timestamp: time.Now().Add(-2 * time.Hour)}).FirstErr())
	f.produce("t", numbers(1, 10)...)
	a := f.sharer("a", 1)
	b := f.sharer("b", 1)
	a.expect(4, "1-4 x1")
	b.expect(2, "5-6 x1")
	if err := b.ack(4, 5, kgo.AckAccept); !errors.Is(err, kerr.InvalidRecordState) {
		t.Errorf("acknowledging another's record: %v", err)
	}
	a.epoch = 7
	if err := a.ack(2, 2, kgo.AckAccept); !errors.Is(err, kerr.InvalidShareSessionEpoch) {
		t.Errorf("skipping session epochs: %v", err)
	}
	a.epoch = -1
	f.must(a.ack(2, 2, kgo.AckAccept))
	b.expect(100, "1-1 x2", "3-4 x2", "7-9 x1")
	f.awaitShareStart(1, 8)
}

func TestASharedRecordIsDeliveredAgainWhenItsLockRunsOut(t *testing.T) {
	f, _ := startGroups(t, 1, map[string]string{"group.share.record.lock.duration.ms": "50", "group.share.delivery.count.limit": "2"})
	f.create("t", [][]int32{{1}})
	f.setGroup("share.auto.offset.reset", "earliest")
	f.produce("t", "0")
	f.sharer("a", 1).expect(1, "0-0 x1")
	f.sharer("b", 1).expect(1, "0-0 x2")
	f.awaitShareStart(1, 0)
}

func TestAcknowledgementsOutliveTheLeaderAndTheCoordinator(t *testing.T) {
	f, _ := startGroups(t, 3, map[string]string{"group.share.record.lock.duration.ms": "600000"})
	first := f.coordinator("g")
	second := first%3 + 1
	f.create("t", [][]int32{{first, second, second%3 + 1}})
	_, err := f.admin.AlterShareGroupOffsets(f.ctx, "g", offsetOfT(0))
	f.must(err)
	f.produce("t", numbers(0, 10)...)
	a := f.sharer("a", first)
	a.expect(8, "0-7 x1")
	f.must(errors.Join(a.ack(0, 1, kgo.AckAccept), a.ack(3, 3, kgo.AckRelease), a.ack(4, 5, kgo.AckReject), f.Kill(first)))
	a.leader = second
	a.epoch = 0
	a.expect(100, "2-2 x1", "3-3 x2", "6-9 x1")
	f.must(errors.Join(a.ack(2, 3, kgo.AckAccept), a.ack(6, 9, kgo.AckAccept)))
	f.awaitShareStart(10, 0)
}

func TestAShareGroupStartsWhereItWasPutWhileEmpty(t *testing.T) {
	f, host := startGroups(t, 1, map[string]string{"group.share.record.lock.duration.ms": "600000"})
	f.create("t", [][]int32{{1}})
	f.produce("t", numbers(0, 10)...)
	t0 := metadata.PartitionID{Topic: "t"}
	synced := []broker.OwnedOffset{{Group: "g", Share: true, Partition: t0, Offset: 6, Since: time.Now().Add(-time.Minute)}}
	wantOutcome := func(want any) {
		t.Helper()
		if got := host.CommitOffsets(f.ctx, "m", synced)[0]; got.Outcome != want {
			t.Fatalf("result = %+v, want outcome %d", got, want)
		}
	}
	consumeFrom := func(start int64) {
		t.Helper()
		a := f.sharer("a", 1)
		a.expect(100, fmt.Sprintf("%d-9 x1", start))
		f.must(a.ack(start, 9, kgo.AckAccept))
		wantOutcome(broker.OffsetMoved)
		if _, err := f.admin.AlterShareGroupOffsets(f.ctx, "g", offsetOfT(0)); !errors.Is(err, kerr.NonEmptyGroup) {
			t.Errorf("altering a group with a member: %v", err)
		}
		wantCode(t, "leave", a.heartbeat(-1).ErrorCode, nil)
		wantOutcome(broker.OffsetMoved)
	}
	wantOutcome(broker.OffsetApplied)
	consumeFrom(6)
	_, err := f.admin.AlterShareGroupOffsets(f.ctx, "g", offsetOfT(2))
	f.must(err)
	consumeFrom(2)
	err = host.LowerOffsets(f.ctx, "", []broker.OffsetBound{{Partition: t0, Offset: 8}})
	f.must(err)
	consumeFrom(8)
	_, err = f.admin.DeleteShareGroupOffsets(f.ctx, "g", "t")
	f.must(err)
	f.awaitShareStart(-1, -1)
	wantOutcome(broker.OffsetApplied)
	_, err = f.admin.DeleteRecords(f.ctx, offsetOfT(7))
	f.must(err)
	consumeFrom(7)
}

func TestAShareGroupThatReadsCommittedPassesOverAbortedRecordsAndMarkers(t *testing.T) {
	f, host := startGroups(t, 1, map[string]string{"group.share.record.lock.duration.ms": "600000"})
	f.create("t", [][]int32{{1}})
	f.setGroup("share.auto.offset.reset", "earliest")
	f.setGroup("share.isolation.level", "read_committed")
	lead, err := host.Lead("t", 0)
	f.must(err)
	now := time.Now().UnixMilli()
	write := func(batches ...batch.Batch) {
		for _, b := range batches {
			_, err := lead.Replica().AppendOwn(b)
			f.must(err)
		}
	}
	record := func(producer int64) batch.Batch {
		return batch.Build(batch.Producer{ID: producer, Transactional: true}, []batch.Record{{Timestamp: now}})
	}
	end := func(producer int64, commit bool) batch.Batch {
		return batch.BuildMarker(batch.Marker{ProducerID: producer, Commit: commit}, now)
	}
	write(record(1), record(2), end(1, false), end(2, true), record(3))
	a := f.sharer("a", 1)
	a.expect(100, "1-1 x1")
	f.must(a.ack(1, 1, kgo.AckAccept))
	f.awaitShareStart(4, 1)
	write(end(3, true))
	a.expect(100, "4-4 x1")
}

func TestAShareGroupCrossesTheGapsOfACompactedTopic(t *testing.T) {
	f, _ := startGroups(t, 1, map[string]string{"log.cleaner.backoff.ms": "20", "group.share.record.lock.duration.ms": "600000"})
	f.create("t", [][]int32{{1}}, "cleanup.policy=compact", "segment.bytes=14", "min.cleanable.dirty.ratio=0")
	f.setGroup("share.auto.offset.reset", "earliest")
	for _, key := range []string{"a", "b", "b", "b", "c"} {
		f.produce("t", key)
	}
	brokertest.Eventually(t, func() error {
		data, err := f.logBytes(1, "t")
		var records int32
		for b := range batch.All(data) {
			records += b.Count()
		}
		if records != 3 {
			return fmt.Errorf("%d records are left (%w)", records, err)
		}
		return nil
	})
	a := f.sharer("a", 1)
	a.expect(100, "0-0 x1", "3-4 x1")
	f.must(errors.Join(a.ack(0, 0, kgo.AckAccept), a.ack(3, 4, kgo.AckAccept)))
	f.awaitShareStart(5, 0)
}
