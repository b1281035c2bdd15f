package broker_test

import (
	"errors"
	"fmt"
	"maps"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
)

func (f *fixture) topicSetting(topic, name string) string {
	f.t.Helper()
	described, err := f.admin.DescribeTopicConfigs(f.ctx, topic)
	f.must(err)
	for _, c := range described[0].Configs {
		if c.Key == name {
			return fmt.Sprint(c.MaybeValue(), " ", c.Source)
		}
	}
	return fmt.Sprint(described[0].Err)
}

func TestSettingsComeFromTheNearestLayer(t *testing.T) {
	f := start(t, brokertest.Options{Settings: map[string]string{"log.retention.hours": "1"}})
	f.create("t", [][]int32{{1}})
	var got []string
	note := func(responses kadm.AlterConfigsResponses, err error) {
		t.Helper()
		for _, r := range responses {
			err = errors.Join(err, r.Err)
		}
		f.must(err)
		got = append(got, f.topicSetting("t", "retention.ms"))
	}
	note(nil, nil)
	note(f.admin.AlterBrokerConfigs(f.ctx, []kadm.AlterConfig{{Name: "log.retention.ms", Value: new("7")}}))
	note(f.admin.AlterBrokerConfigs(f.ctx, []kadm.AlterConfig{{Name: "log.retention.ms", Value: new("8")}}, 1))
	note(f.admin.ValidateAlterTopicConfigs(f.ctx, []kadm.AlterConfig{{Name: "retention.ms", Value: new("1")}}, "t"))
	note(f.admin.AlterTopicConfigs(f.ctx, []kadm.AlterConfig{{Name: "retention.ms", Value: new("9")}}, "t"))
	note(nil, errors.Join(f.Kill(1), f.Restart(1)))
	note(f.admin.AlterTopicConfigsState(f.ctx, []kadm.AlterConfig{{Name: "segment.ms", Value: new("1000")}}, "t"))
	want := []string{
		"3600000 STATIC_BROKER_CONFIG", "7 DYNAMIC_DEFAULT_BROKER_CONFIG", "8 DYNAMIC_BROKER_CONFIG", "8 DYNAMIC_BROKER_CONFIG",
		"9 DYNAMIC_TOPIC_CONFIG", "9 DYNAMIC_TOPIC_CONFIG", "8 DYNAMIC_BROKER_CONFIG",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("retention.ms (-want +got):\n%s", diff)
	}
}

func TestDynamicBrokerSettingTakesEffect(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}})
	altered, err := f.admin.AlterBrokerConfigs(f.ctx, []kadm.AlterConfig{{Name: "message.max.bytes", Value: new("10")}})
	f.must(errors.Join(err, altered[0].Err))
	wantCode(t, "a batch above the new limit", f.rawProduce(1, "t", 1, plainBatch("v")).ErrorCode, kerr.MessageTooLarge)
}

func TestRecreatedTopicStartsEmpty(t *testing.T) {
	f := start(t, brokertest.Options{Brokers: 3})
	f.create("t", [][]int32{{1, 2}})
	f.produce("t", "old")
	f.must(f.Stop(2)) // It sleeps through the deletion.
	wantCode(t, "delete", ask[*kmsg.DeleteTopicsResponse](f, 1, &kmsg.DeleteTopicsRequest{
		Topics: []kmsg.DeleteTopicsRequestTopic{{Topic: new("t")}},
	}).Topics[0].ErrorCode, nil)
	f.create("t", [][]int32{{1, 2}})
	wantCode(t, "produce", f.rawProduce(1, "t", -1, plainBatch("new")).ErrorCode, nil)
	f.must(f.Restart(2))
	f.awaitSameBytes("t", 1, 2)
	f.wantValues("t", []string{"new"})
}

func TestUnknownTopicIsCreatedOnlyWhenAsked(t *testing.T) {
	f := start(t, brokertest.Options{Settings: map[string]string{"num.partitions": "3"}})
	req := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: new("t")}}}
	wantCode(t, "without auto-creation", ask[*kmsg.MetadataResponse](f, 1, req).Topics[0].ErrorCode, kerr.UnknownTopicOrPartition)
	f.must(f.Client(t, kgo.AllowAutoTopicCreation()).ProduceSync(f.ctx, &kgo.Record{Topic: "t"}).FirstErr())
	if got := len(ask[*kmsg.MetadataResponse](f, 1, req).Topics[0].Partitions); got != 3 {
		t.Errorf("%d partitions, want num.partitions", got)
	}
}

func TestReplicasSpreadOverRacksAndLeadersOverBrokers(t *testing.T) {
	rack := func(id int32) string { return fmt.Sprint("rack-", (id-1)/2) }
	f := start(t, brokertest.Options{Brokers: 4, Configure: func(id int32, cfg *broker.Config) { cfg.Settings["broker.rack"] = rack(id) }})
	create := &kmsg.CreateTopicsRequest{Topics: []kmsg.CreateTopicsRequestTopic{{Topic: "t", NumPartitions: 6, ReplicationFactor: 2}}}
	wantCode(t, "create through a broker that is no voter", ask[*kmsg.CreateTopicsResponse](f, 4, create).Topics[0].ErrorCode, nil)
	grow := &kmsg.CreatePartitionsRequest{Topics: []kmsg.CreatePartitionsRequestTopic{{Topic: "t", Count: 12}}}
	wantCode(t, "add partitions", ask[*kmsg.CreatePartitionsResponse](f, 4, grow).Topics[0].ErrorCode, nil)

	led := map[int32]int{}
	for page := (&kmsg.DescribeTopicPartitionsRequest{ResponsePartitionLimit: 5}); page != nil; {
		resp := ask[*kmsg.DescribeTopicPartitionsResponse](f, 4, page)
		for _, p := range resp.Topics[0].Partitions {
			led[p.LeaderID]++
			if rack(p.Replicas[0]) == rack(p.Replicas[1]) {
				t.Errorf("partition %d has both replicas in one rack: %v", p.Partition, p.Replicas)
			}
		}
		if c := resp.NextCursor; c == nil {
			page = nil
		} else {
			page.Cursor = &kmsg.DescribeTopicPartitionsRequestCursor{Topic: c.Topic, Partition: c.Partition}
		}
	}
	if !maps.Equal(led, map[int32]int{1: 3, 2: 3, 3: 3, 4: 3}) {
		t.Errorf("partitions led by each broker: %v", led)
	}
}

func TestACLsAreStoredAndFiltered(t *testing.T) {
	f := start(t, brokertest.Options{Settings: withAuthorizer()})
	for _, b := range []*kadm.ACLBuilder{
		kadm.NewACLs().Allow("User:a").Topics("orders").ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpRead),
		kadm.NewACLs().Deny("User:b").Topics("ord").ResourcePatternType(kadm.ACLPatternPrefixed).Operations(kadm.OpWrite),
		kadm.NewACLs().Allow("User:c").Groups("orders").ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpRead),
	} {
		created, err := f.admin.CreateACLs(f.ctx, b)
		f.must(errors.Join(err, created[0].Err))
	}
	f.must(errors.Join(f.Kill(1), f.Restart(1)))
	filter := func() *kadm.ACLBuilder { return kadm.NewACLs().Allow().AllowHosts().Deny().DenyHosts().Operations() }
	deleted, err := f.admin.DeleteACLs(f.ctx, filter().Topics("orders").ResourcePatternType(kadm.ACLPatternMatch))
	f.must(err)
	if len(deleted[0].Deleted) != 2 {
		t.Errorf("deleted %+v, want the literal and the prefixed ACL", deleted)
	}
	left, err := f.admin.DescribeACLs(f.ctx, filter().AnyResource().ResourcePatternType(kadm.ACLPatternAny))
	f.must(err)
	if len(left[0].Described) != 1 || left[0].Described[0].Principal != "User:c" {
		t.Errorf("left %+v, want the group's ACL", left)
	}
}

func TestACLWithAnOperationThatHasNoNameHereLeavesTheMetadataLogReadable(t *testing.T) {
	f := start(t, brokertest.Options{Settings: withAuthorizer()})
	const twoPhaseCommit = 15
	creation := kmsg.CreateACLsRequestCreation{
		ResourceType: kmsg.ACLResourceTypeTransactionalId, ResourceName: "id", ResourcePatternType: kmsg.ACLResourcePatternTypeLiteral,
		Principal: "User:a", Host: "*", Operation: twoPhaseCommit, PermissionType: kmsg.ACLPermissionTypeAllow,
	}
	nonsense := creation
	nonsense.Operation = 99
	results := ask[*kmsg.CreateACLsResponse](f, 1, &kmsg.CreateACLsRequest{
		Creations: []kmsg.CreateACLsRequestCreation{creation, nonsense},
	}).Results
	wantCode(t, "Kafka's TWO_PHASE_COMMIT", results[0].ErrorCode, nil)
	wantCode(t, "operation 99", results[1].ErrorCode, kerr.InvalidRequest)
	f.must(errors.Join(f.Stop(1), f.Restart(1)))
	deleted := ask[*kmsg.DeleteACLsResponse](f, 1, &kmsg.DeleteACLsRequest{Filters: []kmsg.DeleteACLsRequestFilter{{
		ResourceType: kmsg.ACLResourceTypeAny, ResourcePatternType: kmsg.ACLResourcePatternTypeAny,
		Operation: kmsg.ACLOperationAny, PermissionType: kmsg.ACLPermissionTypeAny,
	}}}).Results[0].MatchingACLs
	if len(deleted) != 1 || deleted[0].Operation != twoPhaseCommit || deleted[0].ErrorCode != 0 {
		t.Errorf("deleted %+v, want the one ACL", deleted)
	}
}
