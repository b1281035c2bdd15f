//go:build interop

package differential

import (
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// topic takes settings as key=value, or as a bare key for a null value.
func topic(name string, partitions int32, replicas int16, settings ...string) kmsg.CreateTopicsRequestTopic {
	t := kmsg.CreateTopicsRequestTopic{Topic: name, NumPartitions: partitions, ReplicationFactor: replicas}
	for _, setting := range settings {
		key, value := split(setting)
		t.Configs = append(t.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: key, Value: value})
	}
	return t
}

func split(setting string) (string, *string) {
	if key, value, ok := strings.Cut(setting, "="); ok {
		return key, &value
	}
	return setting, nil
}

func create(topics ...kmsg.CreateTopicsRequestTopic) *kmsg.CreateTopicsRequest {
	return &kmsg.CreateTopicsRequest{Version: 7, TimeoutMillis: 30_000, Topics: topics}
}

func assigned(name string, partitions, index int32, replicas ...int32) kmsg.CreateTopicsRequestTopic {
	t := topic(name, partitions, -1)
	t.ReplicaAssignment = []kmsg.CreateTopicsRequestTopicReplicaAssignment{{Partition: index, Replicas: replicas}}
	return t
}

func (s *script) topics() {
	s.topicID = ask[*kmsg.CreateTopicsResponse](s, "create t", create(topic("t", 2, 1)), "Configs").Topics[0].TopicID
	for i, t := range []kmsg.CreateTopicsRequestTopic{
		topic("t", 1, 1), topic("defaults", -1, -1), topic("a.b", 1, 1), topic("a_b", 1, 1),
		topic("", 1, 1), topic("..", 1, 1), topic("a b", 1, 1),
		topic(strings.Repeat("x", 250), 1, 1), topic("none", 0, 1), topic("none", -2, 1), topic("none", 1, 0), topic("none", 1, 2),
		topic("none", 1, 1, "no.such=1"), topic("none", 1, 1, "retention.ms=soon"), topic("none", 1, 1, "retention.ms"),
		topic("none", 1, 1, "retention.ms=-2"), topic("none", 1, 1, "cleanup.policy=never"), topic("none", 1, 1, "min.insync.replicas=0"),
		topic("none", 1, 1, "min.compaction.lag.ms=10", "max.compaction.lag.ms=5"),
		topic("compacted", 1, 1, "cleanup.policy=compact"), topic("small", 1, 1, "max.message.bytes=100"),
		topic("stamped", 1, 1, "message.timestamp.type=LogAppendTime"), topic("strict", 1, 1, "min.insync.replicas=2"),
		topic("ids", 1, 1), topic("x1", 2, 1), topic("x2", 2, 1),
		assigned("placed", -1, 0, 1), assigned("none", 1, 0, 1), assigned("none", -1, 1, 1), assigned("none", -1, 0, 9),
		assigned("none", -1, 0, 1, 1), assigned("none", -1, 0),
	} {
		s.ask(fmt.Sprintf("create %d: %.20s", i, t.Topic), create(t), "Configs")
	}
	s.ask("create twice in one request", create(topic("none", 1, 1), topic("none", 1, 1)))
	dry := create(topic("none", 3, 1))
	dry.ValidateOnly = true
	s.ask("create, validating only", dry, "Configs", "TopicID")
	for i, t := range []kmsg.CreatePartitionsRequestTopic{
		{Topic: "placed", Count: 2}, {Topic: "placed", Count: 2}, {Topic: "placed", Count: 1}, {Topic: "none", Count: 2},
		{Topic: "placed", Count: 3, Assignment: []kmsg.CreatePartitionsRequestTopicAssignment{{Replicas: []int32{9}}}},
		{Topic: "placed", Count: 4, Assignment: []kmsg.CreatePartitionsRequestTopicAssignment{{Replicas: []int32{1}}}},
	} {
		s.ask(fmt.Sprint("add partitions ", i), &kmsg.CreatePartitionsRequest{
			Version:       3,
			TimeoutMillis: 30_000,
			Topics:        []kmsg.CreatePartitionsRequestTopic{t},
		})
	}
	s.settle()
}

func (s *script) metadata() {
	for _, version := range []int16{4, 8, 10, 13} {
		s.ask(fmt.Sprint("metadata v", version), &kmsg.MetadataRequest{Version: version, IncludeTopicAuthorizedOperations: true,
			Topics: []kmsg.MetadataRequestTopic{{Topic: new("t")}, {Topic: new("none")}, {Topic: new("a b")}}})
	}
	s.ask("metadata by id", &kmsg.MetadataRequest{
		Version: 12,
		Topics:  []kmsg.MetadataRequestTopic{{TopicID: s.topicID}, {TopicID: [16]byte{9}}},
	})
	s.ask("metadata of no topic", &kmsg.MetadataRequest{Version: 12, Topics: []kmsg.MetadataRequestTopic{}})
	s.ask("describe cluster", &kmsg.DescribeClusterRequest{Version: 2, EndpointType: 1, IncludeClusterAuthorizedOperations: true})
	s.ask("describe controllers", &kmsg.DescribeClusterRequest{Version: 2, EndpointType: 2})
	page := &kmsg.DescribeTopicPartitionsRequest{
		ResponsePartitionLimit: 1,
		Topics:                 []kmsg.DescribeTopicPartitionsRequestTopic{{Topic: "t"}, {Topic: "none"}},
	}
	s.ask("describe partitions, first page", page)
	page.Cursor = &kmsg.DescribeTopicPartitionsRequestCursor{Topic: "t", Partition: 1}
	s.ask("describe partitions, second page", page)
	page.Cursor.Topic = "unlisted"
	s.ask("describe partitions from a stray cursor", page)
	s.ask("describe log dirs", &kmsg.DescribeLogDirsRequest{
		Version: 4,
		Topics:  []kmsg.DescribeLogDirsRequestTopic{{Topic: "t", Partitions: []int32{0, 9}}},
	},
		"Dir", "TotalBytes", "UsableBytes")
	for _, kind := range []int8{0, 1} {
		s.ask(fmt.Sprint("elect, type ", kind), &kmsg.ElectLeadersRequest{Version: 2, ElectionType: kind, TimeoutMillis: 30_000,
			Topics: []kmsg.ElectLeadersRequestTopic{{Topic: "t", Partitions: []int32{0, 9}}, {Topic: "none", Partitions: []int32{0}}}})
	}
	for i, p := range []kmsg.AlterPartitionAssignmentsRequestTopicPartition{
		{Replicas: []int32{1}},
		{Replicas: []int32{9}},
		{},
		{Partition: 9, Replicas: []int32{1}},
	} {
		s.ask(fmt.Sprint("reassign ", i), &kmsg.AlterPartitionAssignmentsRequest{TimeoutMillis: 30_000,
			Topics: []kmsg.AlterPartitionAssignmentsRequestTopic{
				{Topic: "placed", Partitions: []kmsg.AlterPartitionAssignmentsRequestTopicPartition{p}},
			}})
	}
	s.ask("list reassignments", &kmsg.ListPartitionReassignmentsRequest{TimeoutMillis: 30_000})
	s.ask("find a transaction's coordinator", &kmsg.FindCoordinatorRequest{Version: 4, CoordinatorType: 1, CoordinatorKeys: []string{"x"}})
	s.ask("find a group's coordinator", &kmsg.FindCoordinatorRequest{Version: 3, CoordinatorKey: "g"})
}

func (s *script) configs() {
	const topicType, brokerType = kmsg.ConfigResourceTypeTopic, kmsg.ConfigResourceTypeBroker
	alter := func(kind kmsg.ConfigResourceType, name string, op kmsg.IncrementalAlterConfigOp, settings ...string) {
		r := kmsg.IncrementalAlterConfigsRequestResource{ResourceType: kind, ResourceName: name}
		for _, setting := range settings {
			key, value := split(setting)
			r.Configs = append(r.Configs, kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: key, Op: op, Value: value})
		}
		s.ask(fmt.Sprint("alter ", kind, name, op, settings), &kmsg.IncrementalAlterConfigsRequest{
			Version:   1,
			Resources: []kmsg.IncrementalAlterConfigsRequestResource{r},
		})
	}
	describe := func(title string, kind kmsg.ConfigResourceType, name string, keys ...string) {
		s.ask("describe "+title, &kmsg.DescribeConfigsRequest{Version: 4, IncludeSynonyms: true,
			Resources: []kmsg.DescribeConfigsRequestResource{{ResourceType: kind, ResourceName: name, ConfigNames: keys}}})
	}
	const set, remove, add, subtract = 0, 1, 2, 3
	alter(topicType, "placed", set, "retention.ms=1000000", "compression.type=zstd")
	alter(topicType, "placed", add, "cleanup.policy=compact")
	alter(topicType, "placed", remove, "compression.type", "no.such")
	alter(topicType, "placed", set, "retention.ms=soon")
	alter(topicType, "placed", set, "no.such=1")
	alter(topicType, "placed", set, "retention.ms")
	alter(topicType, "placed", set, "retention.ms=1", "retention.ms=2")
	alter(topicType, "placed", add, "retention.ms=1")
	alter(topicType, "none", set, "retention.ms=1")
	alter(topicType, "defaults", subtract, "cleanup.policy=compact")
	alter(brokerType, "", set, "log.retention.bytes=9000000000")
	alter(brokerType, "1", set, "log.retention.bytes=8000000000")
	alter(brokerType, "1", set, "log.dirs=/elsewhere")
	alter(brokerType, "one", set, "log.retention.bytes=1")
	s.ask("replace settings", &kmsg.AlterConfigsRequest{Version: 2, Resources: []kmsg.AlterConfigsRequestResource{
		{ResourceType: topicType, ResourceName: "a.b", Configs: []kmsg.AlterConfigsRequestResourceConfig{{Name: "flush.ms", Value: new("5")}}}}})
	s.settle()
	describe("a changed topic", topicType, "placed", "retention.ms", "cleanup.policy", "compression.type", "retention.bytes", "no.such")
	describe("a replaced topic", topicType, "a.b", "flush.ms")
	describe("topic defaults", topicType, "t", strings.Fields(`cleanup.policy
		delete.retention.ms flush.messages max.compaction.lag.ms max.message.bytes
		message.timestamp.after.max.ms message.timestamp.before.max.ms message.timestamp.type min.cleanable.dirty.ratio min.compaction.lag.ms
		segment.bytes unclean.leader.election.enable`)...)
	describe("an unknown topic", topicType, "none")
	describe("a bad name", topicType, "a b")
	describe("a broker", brokerType, "1", "log.retention.bytes", "auto.create.topics.enable", "transaction.max.timeout.ms")
	describe("every broker", brokerType, "", "log.retention.bytes")
	describe("another broker", brokerType, "9")
	s.ask("list brokers as resources", &kmsg.ListConfigResourcesRequest{Version: 1, ResourceTypes: []int8{int8(brokerType)}})
	s.ask("list an unknown kind of resource", &kmsg.ListConfigResourcesRequest{Version: 1, ResourceTypes: []int8{99}})
}

func (s *script) deletion() {
	for i, topics := range [][]kmsg.DeleteTopicsRequestTopic{
		{{Topic: new("placed")}}, {{Topic: new("placed")}}, {{TopicID: [16]byte{9}}}, {{}}, {{Topic: new("t"), TopicID: s.topicID}},
		{{Topic: new("a.b")}, {Topic: new("a.b")}}, {{TopicID: s.topicID}},
	} {
		s.ask(fmt.Sprint("delete ", i), &kmsg.DeleteTopicsRequest{Version: 6, TimeoutMillis: 30_000, Topics: topics})
	}
	s.ask("delete in an old version", &kmsg.DeleteTopicsRequest{Version: 3, TimeoutMillis: 30_000, TopicNames: []string{"small", "none"}})
	s.settle()
	s.ask("produce to a deleted topic", produce(12, "t", 0, records("a")))
}
