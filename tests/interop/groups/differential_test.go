//go:build interop

package groups

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/apache"
	"github.com/kmirror/kmirror/protocol"
)

// A script sends requests to one broker, and keeps the answers without what two brokers may differ in.
type script struct {
	t       *testing.T
	ctx     context.Context
	conn    *protocol.Conn
	topic   [16]byte
	answers map[string]string
}

// incidental matches wording, random ids, and the epochs of broker-assigned groups, which need only grow.
var incidental = regexp.MustCompile(`"\w*Message":(null|"(\\.|[^"])*")|"TopicID":\[[\d,]*\]|[0-9a-f]{8}-[0-9a-f-]{27}|` +
	`"(Member|Group|Assignment)?Epoch":[1-9]\d*|"UnknownTags":{}|"ThrottleMillis":0`)

func (s *script) exchange(req kmsg.Request) kmsg.Response {
	s.t.Helper()
	resp, err := s.conn.Exchange(s.ctx, req)
	if err != nil {
		s.t.Fatalf("%T: %v", req, err)
	}
	return resp
}

func (s *script) ask(name string, req kmsg.Request) kmsg.Response {
	s.t.Helper()
	resp := s.exchange(req)
	text, _ := json.Marshal(resp)
	s.answers[name] = incidental.ReplaceAllString(string(text), "_")
	return resp
}

func play(t *testing.T, addr string) map[string]string {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	client, err := kgo.NewClient(kgo.SeedBrokers(addr), kgo.DefaultProduceTopic("t"))
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	admin := kadm.NewClient(client)
	created, err := admin.CreateTopic(ctx, 1, 1, nil, "t")
	if err == nil {
		err = client.ProduceSync(ctx, kgo.StringRecord("a")).FirstErr()
	}
	if err != nil {
		t.Fatal(err)
	}
	for i := range 8 { // Until every shard has loaded.
		brokertest.Eventually(t, func() error {
			_, err := admin.FetchOffsets(ctx, fmt.Sprint(i))
			return err
		})
	}
	s := &script{t: t, ctx: ctx, topic: created.ID, answers: map[string]string{}}
	if s.conn, err = protocol.Dial(ctx, addr, protocol.ConnOptions{}); err != nil {
		t.Fatal(err)
	}
	defer s.conn.Close()
	s.offsets()
	s.classic()
	s.consumer()
	s.share()
	return s.answers
}

func commit(version int16, group, member string, generation int32, partitions ...int32) *kmsg.OffsetCommitRequest {
	t := kmsg.OffsetCommitRequestTopic{Topic: "t"}
	for _, p := range partitions {
		t.Partitions = append(t.Partitions, kmsg.OffsetCommitRequestTopicPartition{Partition: p, Offset: 1, LeaderEpoch: -1})
	}
	return &kmsg.OffsetCommitRequest{Version: version, Group: group, MemberID: member, Generation: generation, RetentionTimeMillis: -1,
		Topics: []kmsg.OffsetCommitRequestTopic{t}}
}

func deleteOffset(group string) *kmsg.OffsetDeleteRequest {
	return &kmsg.OffsetDeleteRequest{
		Group:  group,
		Topics: []kmsg.OffsetDeleteRequestTopic{{Topic: "t", Partitions: []kmsg.OffsetDeleteRequestTopicPartition{{}}}},
	}
}

// inspect asks everything that an admin may about a group.
func (s *script) inspect(name, group string) {
	groups := []string{group}
	s.ask(name+": describe v5", &kmsg.DescribeGroupsRequest{Version: 5, Groups: groups})
	s.ask(name+": describe v6", &kmsg.DescribeGroupsRequest{Version: 6, Groups: groups, IncludeAuthorizedOperations: true})
	s.ask(name+": describe consumer", &kmsg.ConsumerGroupDescribeRequest{Version: 1, Groups: groups})
	s.ask(name+": describe share", &kmsg.ShareGroupDescribeRequest{Version: 1, GroupIDs: groups})
	s.ask(name+": fetch all", &kmsg.OffsetFetchRequest{Version: 9, Groups: []kmsg.OffsetFetchRequestGroup{{Group: group, MemberEpoch: -1}}})
	s.ask(name+": fetch v1", &kmsg.OffsetFetchRequest{Version: 1, Group: group, Topics: []kmsg.OffsetFetchRequestTopic{
		{Topic: "t", Partitions: []int32{0, 9}}, {Topic: "none", Partitions: []int32{0}}}})
	s.ask(name+": list", &kmsg.ListGroupsRequest{Version: 5})
	s.ask(name+": commit as admin", commit(9, group, "", -1, 0))
	s.ask(name+": delete offset", deleteOffset(group))
	s.ask(name+": delete", &kmsg.DeleteGroupsRequest{Version: 2, Groups: groups})
}

func (s *script) offsets() {
	s.ask("commit to no group v8", commit(8, "o", "m", 1, 0))
	s.ask("commit to no group v9", commit(9, "o", "m", 1, 0))
	s.ask("commit by unknown id", commit(10, "o", "", -1, 0))
	s.ask("delete offset of no group", deleteOffset("o"))
	s.ask("delete no group", &kmsg.DeleteGroupsRequest{Groups: []string{"o"}})
	s.inspect("no group", "o")
	s.ask("commit to unknown partition", commit(9, "o", "", -1, 5))
	s.ask("commit alone", commit(2, "o", "", -1, 0))
	s.inspect("simple group", "o")
}

func (s *script) classic() {
	join := func(name string, edit func(*kmsg.JoinGroupRequest)) *kmsg.JoinGroupResponse {
		metadata := (&kmsg.ConsumerMemberMetadata{Topics: []string{"t"}}).AppendTo(nil)
		req := &kmsg.JoinGroupRequest{
			Version:                9,
			Group:                  "c",
			SessionTimeoutMillis:   60_000,
			RebalanceTimeoutMillis: 60_000,
			ProtocolType:           "consumer",
			Protocols:              []kmsg.JoinGroupRequestProtocol{{Name: "range", Metadata: metadata}},
		}
		edit(req)
		return s.ask("join "+name, req).(*kmsg.JoinGroupResponse)
	}
	join("without a group", func(r *kmsg.JoinGroupRequest) { r.Group = "" })
	join("with a short session", func(r *kmsg.JoinGroupRequest) { r.Version, r.SessionTimeoutMillis = 5, 1 })
	join("as a stranger", func(r *kmsg.JoinGroupRequest) { r.MemberID = "m" })
	id := join("for an id", func(*kmsg.JoinGroupRequest) {}).MemberID
	join("with the id", func(r *kmsg.JoinGroupRequest) { r.MemberID = id })
	join("with another protocol", func(r *kmsg.JoinGroupRequest) { r.Protocols[0].Name = "other" })
	s.inspect("completing", "c")
	s.ask("commit before sync", commit(9, "c", id, 1, 0))
	s.ask("heartbeat before sync", &kmsg.HeartbeatRequest{Version: 4, Group: "c", MemberID: id, Generation: 1})
	s.ask("sync a wrong generation", &kmsg.SyncGroupRequest{
		Version:      5,
		Group:        "c",
		MemberID:     id,
		Generation:   2,
		ProtocolType: new("consumer"),
		Protocol:     new("range"),
	})
	s.ask("sync a wrong protocol", &kmsg.SyncGroupRequest{
		Version:      5,
		Group:        "c",
		MemberID:     id,
		Generation:   1,
		ProtocolType: new("consumer"),
		Protocol:     new("other"),
	})
	s.ask("sync without a protocol", &kmsg.SyncGroupRequest{Version: 5, Group: "c", MemberID: "m", Generation: 1})
	s.ask("sync", &kmsg.SyncGroupRequest{Version: 3, Group: "c", MemberID: id, Generation: 1,
		GroupAssignment: []kmsg.SyncGroupRequestGroupAssignment{{MemberID: id, MemberAssignment: []byte("x")}}})
	s.ask("heartbeat of a stranger", &kmsg.HeartbeatRequest{Group: "c", MemberID: "m", Generation: 1})
	s.ask("heartbeat to no group", &kmsg.HeartbeatRequest{Group: "none", MemberID: "m"})
	s.ask("commit a wrong generation", commit(9, "c", id, 2, 0))
	s.ask("commit as a member", commit(9, "c", id, 1, 0))
	s.inspect("stable", "c")
	s.ask("leave no group", &kmsg.LeaveGroupRequest{Version: 5, Group: "none", Members: []kmsg.LeaveGroupRequestMember{{MemberID: "m"}}})
	s.ask("leave as a stranger", &kmsg.LeaveGroupRequest{Group: "c", MemberID: "m"})
	s.ask("leave", &kmsg.LeaveGroupRequest{
		Version: 5,
		Group:   "c",
		Members: []kmsg.LeaveGroupRequestMember{{MemberID: id}, {InstanceID: new("i")}},
	})
	s.inspect("empty", "c")
}

func (s *script) consumer() {
	beat := func(name string, edit func(*kmsg.ConsumerGroupHeartbeatRequest)) int32 {
		req := &kmsg.ConsumerGroupHeartbeatRequest{Version: 1, Group: "n", MemberID: "m", InstanceID: new("i"), RebalanceTimeoutMillis: 60_000,
			SubscribedTopicNames: []string{"t"}, Topics: []kmsg.ConsumerGroupHeartbeatRequestTopic{}}
		edit(req)
		return s.ask("consumer heartbeat "+name, req).(*kmsg.ConsumerGroupHeartbeatResponse).MemberEpoch
	}
	type request = *kmsg.ConsumerGroupHeartbeatRequest
	beat("without a member id", func(r request) { r.MemberID = "" })
	beat("without a subscription", func(r request) { r.SubscribedTopicNames = nil })
	beat("with an unknown assignor", func(r request) { r.ServerAssignor = new("other") })
	beat("with a bad pattern", func(r request) { r.SubscribedTopicRegex = new("(") })
	beat("to no group", func(r request) { r.Group, r.MemberEpoch = "none", 1 })
	epoch := beat("that joins", func(request) {})
	beat("that says nothing", func(r request) {
		r.MemberEpoch = epoch
		r.SubscribedTopicNames = nil
		r.Topics = nil
		r.RebalanceTimeoutMillis = -1
	})
	beat("from the future", func(r request) { r.MemberEpoch = epoch + 1 })
	beat("of a stranger", func(r request) { r.MemberID, r.InstanceID, r.MemberEpoch = "x", nil, epoch })
	beat("with a taken instance id", func(r request) { r.MemberID = "x" })
	beat("with another's instance id", func(r request) { r.MemberID, r.MemberEpoch = "x", epoch })
	s.ask("consumer commit v8", commit(8, "n", "m", epoch, 0))
	s.ask("consumer commit from the future", commit(9, "n", "m", epoch+1, 0))
	s.ask("consumer commit", commit(9, "n", "m", epoch, 0))
	s.ask("consumer fetch from the future", &kmsg.OffsetFetchRequest{
		Version: 9,
		Groups:  []kmsg.OffsetFetchRequestGroup{{Group: "n", MemberID: new("m"), MemberEpoch: epoch + 1}},
	})
	s.inspect("consumer group", "n")
	beat("that goes away", func(r request) { r.MemberEpoch = -2 })
	beat("that takes over", func(r request) { r.MemberID = "x" })
	beat("that leaves", func(r request) { r.MemberID, r.MemberEpoch = "x", -1 })
	s.inspect("empty consumer group", "n")
}

func (s *script) share() {
	alter := &kmsg.AlterShareGroupOffsetsRequest{GroupID: "s", Topics: []kmsg.AlterShareGroupOffsetsRequestTopic{
		{Topic: "t", Partitions: []kmsg.AlterShareGroupOffsetsRequestTopicPartition{{}}}}}
	forget := &kmsg.DeleteShareGroupOffsetsRequest{GroupID: "s", Topics: []kmsg.DeleteShareGroupOffsetsRequestTopic{{Topic: "t"}}}
	s.ask("forget share offsets of no group", forget)
	brokertest.Eventually(s.t, func() error { // Kafka first creates a topic for share state.
		return kerr.ErrorForCode(s.ask("alter share offsets", alter).(*kmsg.AlterShareGroupOffsetsResponse).ErrorCode)
	})
	s.ask("share heartbeat without topics", &kmsg.ShareGroupHeartbeatRequest{Version: 1, GroupID: "s", MemberID: "m"})
	s.ask("share heartbeat", &kmsg.ShareGroupHeartbeatRequest{Version: 1, GroupID: "s", MemberID: "m", SubscribedTopicNames: []string{"t"}})
	s.ask("alter share offsets with a member", alter)
	s.ask("forget share offsets with a member", forget)
	s.inspect("share group", "s")
	member := protocol.NewUUID().String()
	epoch := int32(0)
	fetch := func(epoch int32) kmsg.Request {
		return &kmsg.ShareFetchRequest{
			Version:           2,
			GroupID:           new("s"),
			MemberID:          &member,
			ShareSessionEpoch: epoch,
			MaxWaitMillis:     1000,
			MaxBytes:          1 << 20,
			MaxRecords:        10,
			BatchSize:         10,
			Topics:            []kmsg.ShareFetchRequestTopic{{TopicID: s.topic, Partitions: []kmsg.ShareFetchRequestTopicPartition{{}}}},
		}
	}
	s.ask("share fetch without a session", fetch(1))
	brokertest.Eventually(s.t, func() error {
		resp := s.exchange(fetch(epoch)).(*kmsg.ShareFetchResponse)
		epoch++
		if len(resp.Topics) == 0 || len(resp.Topics[0].Partitions[0].AcquiredRecords) == 0 {
			return fmt.Errorf("no record in %+v", resp)
		}
		s.answers["share fetch"] = fmt.Sprint(resp.AcquisitionLockTimeoutMillis, resp.Topics[0].Partitions[0].AcquiredRecords)
		return nil
	})
	s.ask("share fetch in a wrong epoch", fetch(epoch+5))
	for _, a := range []struct {
		name        string
		first, last int64
		kind        int8
	}{
		{"backwards", 1, 0, 1},
		{"an unknown type", 0, 0, 9},
		{"beyond the end", 5, 5, 1},
		{"a release", 0, 0, 2},
		{"what was released", 0, 0, 1},
	} {
		s.ask("acknowledge "+a.name, &kmsg.ShareAcknowledgeRequest{Version: 2, GroupID: new("s"), MemberID: &member, ShareSessionEpoch: epoch,
			Topics: []kmsg.ShareAcknowledgeRequestTopic{{TopicID: s.topic, Partitions: []kmsg.ShareAcknowledgeRequestTopicPartition{{
				AcknowledgementBatches: []kmsg.ShareAcknowledgeRequestTopicPartitionAcknowledgementBatch{
					{FirstOffset: a.first, LastOffset: a.last, AcknowledgeTypes: []int8{a.kind}},
				},
			}}}}})
		epoch++
	}
	s.ask("describe share offsets", &kmsg.DescribeShareGroupOffsetsRequest{
		Version: 1,
		Groups:  []kmsg.DescribeShareGroupOffsetsRequestGroup{{GroupID: "s"}},
	})
	s.ask("share heartbeat that leaves", &kmsg.ShareGroupHeartbeatRequest{Version: 1, GroupID: "s", MemberID: "m", MemberEpoch: -1})
	s.ask("forget share offsets", forget)
	s.ask("forget share offsets again", forget)
}

func TestGroupRequestsGetApacheKafkasAnswers(t *testing.T) {
	// Without these Kafka puts off assigning, and what it answers depends on timing.
	kafka := apache.StartT(t, apache.Options{Settings: map[string]string{
		"group.consumer.assignment.interval.ms": "0", "group.share.assignment.interval.ms": "0"}})
	want := play(t, kafka.Addr)
	got := play(t, brokertest.Start(t, brokertest.Options{}).Addr(1))
	for name := range want {
		if got[name] != want[name] {
			t.Errorf("%s (-Kafka +kmirror):\n%s", name, cmp.Diff(strings.Split(want[name], ","), strings.Split(got[name], ",")))
		}
	}
}
