package broker_test

import (
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// It counts the whole process's allocations, and so does not run in parallel.
func TestASmallRequestCostsLittle(t *testing.T) {
	f := &fixture{Cluster: brokertest.Start(t, brokertest.Options{}), t: t, ctx: t.Context()}
	f.client = f.Client(t)
	f.admin = kadm.NewClient(f.client)
	f.create("t", slices.Repeat([][]int32{{1}}, 100))
	var offsets kadm.Offsets
	for i := range int32(100) {
		offsets.Add(kadm.Offset{Topic: "t", Partition: i, LeaderEpoch: -1, Metadata: strings.Repeat("m", 4000)})
	}
	f.must(f.admin.CommitAllOffsets(f.ctx, "g", offsets))

	const mentions = 10_000
	resource := func(kind kmsg.ConfigResourceType, name string) []kmsg.DescribeConfigsRequestResource {
		return []kmsg.DescribeConfigsRequestResource{{ResourceType: kind, ResourceName: name}}
	}
	groups := &kmsg.DescribeConfigsRequest{Version: 4}
	topics := &kmsg.CreateTopicsRequest{Version: 7, ValidateOnly: true, TimeoutMillis: 60_000}
	for i := range mentions {
		groups.Resources = append(groups.Resources, resource(kmsg.ConfigResourceTypeGroupConfig, fmt.Sprint(i))...)
		topics.Topics = append(topics.Topics, kmsg.CreateTopicsRequestTopic{Topic: fmt.Sprint(i), NumPartitions: 1, ReplicationFactor: 1})
	}
	requests := map[string]kmsg.Request{
		"one broker's settings, again and again": &kmsg.DescribeConfigsRequest{
			Version: 4, IncludeDocumentation: true, Resources: slices.Repeat(resource(kmsg.ConfigResourceTypeBroker, "1"), mentions),
		},
		"one topic's settings, again and again": &kmsg.DescribeConfigsRequest{
			Version: 4, IncludeSynonyms: true, Resources: slices.Repeat(resource(kmsg.ConfigResourceTypeTopic, "t"), mentions),
		},
		"the settings of many groups": groups,
		"the settings of many topics": topics,
		"one group's offsets, again and again": &kmsg.OffsetFetchRequest{
			Version: 8, Groups: slices.Repeat([]kmsg.OffsetFetchRequestGroup{{Group: "g"}}, mentions/10),
		},
		"an error that quotes a long name, for many partitions": &kmsg.DescribeProducersRequest{
			Topics: []kmsg.DescribeProducersRequestTopic{{Topic: strings.Repeat("n", 30_000), Partitions: indexes(mentions)}},
		},
	}
	maps.Copy(requests, f.longIDRequests(mentions))
	for name, req := range requests {
		conn := f.dial(1)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := conn.Exchange(f.ctx, req)
		runtime.ReadMemStats(&after)
		f.must(err)
		const limit = 160 << 20 // For both ends, garbage included.
		got := after.TotalAlloc - before.TotalAlloc
		t.Logf("%s: %d MB", name, got>>20)
		if got > limit {
			t.Errorf("%s: %d MB were allocated for a request of %d KB", name, got>>20, len(req.AppendTo(nil))>>10)
		}
	}
}

// longIDRequests name a long id once and many partitions. The group has an offset in t, and the transaction is open.
func (f *fixture) longIDRequests(mentions int) map[string]kmsg.Request {
	long := strings.Repeat("g", 32_000)
	f.must(f.admin.CommitAllOffsets(f.ctx, long, offsetOfT(1)))
	p := f.rawProducer()
	added := ask[*kmsg.AddOffsetsToTxnResponse](f, 1,
		&kmsg.AddOffsetsToTxnRequest{TransactionalID: "x", ProducerID: p.ID, ProducerEpoch: p.Epoch, Group: long})
	wantCode(f.t, "adding offsets to a transaction", added.ErrorCode, nil)
	inTxn := batch.Build(p.Producer, []batch.Record{{Timestamp: time.Now().UnixMilli()}})
	return map[string]kmsg.Request{
		"a long group's commits": &kmsg.OffsetCommitRequest{
			Version: 8, Group: long, Generation: -1,
			Topics: []kmsg.OffsetCommitRequestTopic{{Topic: "t", Partitions: make([]kmsg.OffsetCommitRequestTopicPartition, mentions)}},
		},
		"a long group's commits in a transaction": &kmsg.TxnOffsetCommitRequest{
			Version: 3, TransactionalID: "x", ProducerID: p.ID, ProducerEpoch: p.Epoch, Group: long, Generation: -1,
			Topics: []kmsg.TxnOffsetCommitRequestTopic{{Topic: "t", Partitions: make([]kmsg.TxnOffsetCommitRequestTopicPartition, mentions)}},
		},
		"a long group's offset, deleted again and again": &kmsg.OffsetDeleteRequest{
			Group:  long,
			Topics: []kmsg.OffsetDeleteRequestTopic{{Topic: "t", Partitions: make([]kmsg.OffsetDeleteRequestTopicPartition, mentions)}},
		},
		"a long share group's start offsets": &kmsg.AlterShareGroupOffsetsRequest{
			GroupID: long[1:],
			Topics: []kmsg.AlterShareGroupOffsetsRequestTopic{
				{Topic: "t", Partitions: make([]kmsg.AlterShareGroupOffsetsRequestTopicPartition, mentions)},
			},
		},
		"many members leaving a long group": &kmsg.LeaveGroupRequest{
			Version: 4, Group: long, Members: make([]kmsg.LeaveGroupRequestMember, mentions),
		},
		"a long topic's partitions, added to a transaction": &kmsg.AddPartitionsToTxnRequest{
			Version: 3, TransactionalID: long, Topics: []kmsg.AddPartitionsToTxnRequestTopic{{Topic: long, Partitions: indexes(int32(mentions))}},
		},
		"many writes with a long transactional id": &kmsg.ProduceRequest{
			Version: 11, TransactionID: &long, Acks: 1, TimeoutMillis: 30_000,
			Topics: []kmsg.ProduceRequestTopic{
				{Topic: "t", Partitions: slices.Repeat([]kmsg.ProduceRequestTopicPartition{{Records: inTxn}}, mentions/2)},
			},
		},
		"one coordinator, again and again": &kmsg.FindCoordinatorRequest{Version: 4, CoordinatorKeys: make([]string, 50*mentions)},
	}
}

func indexes(n int32) (all []int32) {
	for i := range n {
		all = append(all, i)
	}
	return all
}

func TestAnAnswerAboveTheLimitClosesItsConnection(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}})
	var offsets kadm.Offsets
	offsets.Add(kadm.Offset{Topic: "t", LeaderEpoch: -1, Metadata: strings.Repeat("m", 4000)})
	f.must(f.admin.CommitAllOffsets(f.ctx, "g", offsets))
	req := &kmsg.OffsetFetchRequest{Version: 7, Group: "g", Topics: []kmsg.OffsetFetchRequestTopic{{Topic: "t"}}}
	req.Topics[0].Partitions = make([]int32, 1000)
	_, err := f.dial(1).Exchange(f.ctx, req)
	f.must(err)
	req.Topics[0].Partitions = make([]int32, 100_000)
	if _, err := f.dial(1).Exchange(f.ctx, req); err == nil {
		t.Error("an answer of 400 MB was sent")
	}
}

func TestAClientWithNoGrantGetsNoFollowersSession(t *testing.T) {
	f := startFort(t, 1, map[string]string{"max.incremental.fetch.session.cache.slots": "1"})
	f.create("t", [][]int32{{1}})
	fetch := func(conn *protocol.Conn, replica, session, epoch int32) *kmsg.FetchResponse {
		t.Helper()
		req := &kmsg.FetchRequest{Version: 11, ReplicaID: replica, MaxBytes: 1 << 20, SessionID: session, SessionEpoch: epoch}
		req.Topics = []kmsg.FetchRequestTopic{{Topic: "t", Partitions: []kmsg.FetchRequestTopicPartition{{CurrentLeaderEpoch: -1}}}}
		resp, err := conn.Exchange(f.ctx, req)
		f.must(err)
		return resp.(*kmsg.FetchResponse)
	}
	consumer := f.dial(1)
	session := fetch(consumer, -1, 0, 0).SessionID
	stranger, err := f.connect(1, f.as("PLAIN", "bob", "s3cret"))
	f.must(err)
	refused := fetch(stranger, 7, 0, 0)
	wantCode(t, "a fetch as a replica", refused.Topics[0].Partitions[0].ErrorCode, kerr.TopicAuthorizationFailed)
	if refused.SessionID != 0 {
		t.Error("it got a session")
	}
	wantCode(t, "the consumer's next fetch", fetch(consumer, -1, session, 1).ErrorCode, nil)
}

func TestALongGroupIDIsNotRepeatedWithoutLimit(t *testing.T) {
	f, tap := startGroups(t, 1, nil)
	f.create("t", slices.Repeat([][]int32{{1}}, 40))
	long := strings.Repeat("g", 32_000)
	commit := func(from, to int32) error {
		var offsets kadm.Offsets
		for i := from; i < to; i++ {
			offsets.AddOffset("t", i, 1, -1)
		}
		return f.admin.CommitAllOffsets(f.ctx, long, offsets)
	}
	f.must(commit(0, 30))
	f.must(commit(0, 30))
	for _, from := range []int32{0, 30} { // In one request, and a few at a time.
		if err := commit(from, 40); !errors.Is(err, kerr.InvalidCommitOffsetSize) {
			t.Errorf("committing partitions %d to 40: %v", from, err)
		}
	}
	var owned []broker.OwnedOffset
	for i := range int32(40) {
		owned = append(owned, broker.OwnedOffset{Group: long[1:], Share: true, Partition: metadata.PartitionID{Topic: "t", Index: i}})
	}
	results := tap.CommitOffsets(f.ctx, "owner", owned)
	if results[0].Err != nil || !errors.Is(results[39].Err, kerr.InvalidCommitOffsetSize) {
		t.Errorf("an owner's first and last commits: %v and %v", results[0].Err, results[39].Err)
	}
	var code int16
	for i := 0; i < 40 && code == 0; i++ {
		code = ask[*kmsg.ShareGroupHeartbeatResponse](f, 1, &kmsg.ShareGroupHeartbeatRequest{
			GroupID: long[2:], MemberID: fmt.Sprint(i), SubscribedTopicNames: []string{"t"},
		}).ErrorCode
	}
	wantCode(t, "the 40th member", code, kerr.GroupMaxSizeReached)
}
