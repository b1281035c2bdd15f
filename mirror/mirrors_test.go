package mirror_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func TestCreateNamesWhatIsWrongWithItsSettings(t *testing.T) {
	source, dr := startPair(t)
	servers := "bootstrap.servers=" + source.addrs[0]
	for want, pairs := range map[string][]string{
		"bootstrap.servers is missing": {"client.id=x"},
		"bootstrap.servers":            {"bootstrap.servers=no-port"},
		"mirror.topics.include":        {servers, "mirror.topics.include=orders(["},
		"mirror.topics.exclude":        {servers, "mirror.topic.exclude=x"},
		"mirror.no.such.thing":         {servers, "mirror.no.such.thing=1"},
		"mirror.divergence.policy":     {servers, "mirror.divergence.policy=maybe"},
		"sasl.mechanism is not set":    {servers, "security.protocol=SASL_SSL"},
		"sasl.jaas.config":             {servers, `sasl.jaas.config=PlainLoginModule required password="s3cret";`},
		"this very cluster":            {"bootstrap.servers=" + dr.addrs[0]},
	} {
		_, err := dr.Admin.Create(t.Context(), "dr", settings(pairs...), admin.CreateOptions{})
		refused(t, err, want)
		if !errors.Is(err, kerr.InvalidConfig) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%v: got %v, want INVALID_CONFIG and no secret", pairs, err)
		}
	}
	refused(t, errOf(dr.Admin.Create(t.Context(), "../dr", settings(servers), admin.CreateOptions{})), "is not allowed")
	created := must(dr.Admin.Create(t.Context(), "dr", settings(servers, "acks=all", "security.protocol=plaintext "),
		admin.CreateOptions{DryRun: true}))(t)
	equal(t, "warnings", created.Warnings, []string{"these settings mean nothing to a mirror, and are ignored: acks"})
	equal(t, "mirrors", must(dr.Admin.List(t.Context()))(t), nil)
}

func TestCreateNamesTheStepThatFails(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.NumBrokers(2))
	mute := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	defer mute.Close()
	go func() {
		for conn, err := mute.Accept(); err == nil; conn, err = mute.Accept() {
			_ = conn.Close()
		}
	}()
	dr := rig.Start(t, rig.Options{Configure: func(_ int32, cfg *broker.Config) {
		dial := cfg.Dialer
		cfg.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
			if !strings.HasPrefix(address, "127.0.0.1:") {
				return nil, &net.DNSError{Err: "no such host", Name: address}
			}
			return dial(ctx, network, address)
		}
	}})
	dr.CutLink(source.addrs[1])
	for address, want := range map[string]string{
		"typo.invalid:9092":  "DNS failed",
		source.addrs[1]:      "TCP failed",
		mute.Addr().String(): "Kafka handshake failed",
		source.addrs[0]:      "advertised.listeners",
	} {
		refused(t, errOf(dr.Admin.Create(t.Context(), "dr", settings("bootstrap.servers="+address), admin.CreateOptions{})), want)
	}
	dr.HealLinks()
	created := must(dr.Admin.Create(t.Context(), "dr", settings("bootstrap.servers=typo.invalid:9092,"+source.addrs[0]),
		admin.CreateOptions{}))(t)
	equal(t, "brokers and warnings", []int{len(created.SourceBrokers), len(created.Warnings)}, []int{2, 1})
}

func TestMirrorIsDeletedOnlyOnceItsTopicsHaveStopped(t *testing.T) {
	source, dr := startPair(t)
	dr.follow(source.endpoint)
	equal(t, "mirrors", must(dr.Admin.List(t.Context()))(t),
		[]admin.Mirror{{Mirror: "dr", Topics: 1, SourceBootstrap: source.addrs[0], SourceClusterID: "kfake"}})
	refused(t, errOf(dr.Admin.Delete(t.Context(), "dr")), "have not stopped: t")
	dr.FailOver(t, "dr", "t")
	refused(t, errOf(dr.Admin.Resume(t.Context(), "dr", topicT, admin.ResumeOptions{})), "--add mirrors it again")
	equal(t, "existed", []bool{must(dr.Admin.Delete(t.Context(), "dr"))(t), must(dr.Admin.Delete(t.Context(), "dr"))(t)}, []bool{true, false})
	refused(t, errOf(dr.Admin.Describe(t.Context(), "dr")), `mirror "dr" does not exist`)
}

func TestTopicDeletedAfterFailoverIsCopiedAfreshUnderTheSameID(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	dr.follow(source.endpoint)
	dr.FailOver(t, "dr", "t")
	dr.write("b")
	must(dr.adm.DeleteTopic(t.Context(), "t"))(t)
	equal(t, "partitions", must(dr.Admin.Describe(t.Context(), "dr"))(t).Partitions, nil)
	dr.follow(source.endpoint)
	dr.holds("a")
}

func TestAddWaitsForASourceBrokerThatHasNotHeardOfANewTopic(t *testing.T) {
	source, dr := startPair(t)
	source.write("a")
	source.ControlKey(kmsg.DescribeConfigs.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		resp := req.ResponseKind().(*kmsg.DescribeConfigsResponse)
		resp.Resources = []kmsg.DescribeConfigsResponseResource{{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: "t",
			ErrorCode: kerr.UnknownTopicOrPartition.Code}}
		return resp, nil, true
	})
	dr.follow(source.endpoint)
	dr.holds("a")
}

func TestSeveralMirrorsFeedOneClusterAndATopicHasOnlyOne(t *testing.T) {
	east, dr := startPair(t)
	west := startFake(t, kfake.ClusterID("west"), kfake.SeedTopics(1, "t", "w", "__hidden"))
	east.write("e")
	west.fill("w", 0, "w", 1)
	dr.follow(east.endpoint)
	dr.Mirror(t, "west", west.addrs)
	refused(t, errOf(dr.Admin.Add(t.Context(), "west", []string{"w", "typo"}, admin.AddOptions{})), `matches "typo"`)
	result, err := dr.Admin.Add(t.Context(), "west", []string{".*"}, admin.AddOptions{})
	refused(t, err, `t: it belongs to mirror "dr"`)
	equal(t, "topics that the pattern took", len(result.Topics), 2)
	east.Close()
	dr.AwaitCaughtUp(t, "w")
	dr.sameAs(west.endpoint, "w", 1)
	refused(t, errOf(dr.Admin.Remove(t.Context(), "west", topicT, admin.RemoveOptions{})), `no topic in mirror "west"`)
}

func TestStaleLeaderCannotOverwriteAPartitionsState(t *testing.T) {
	source, dr := startPair(t)
	dr.follow(source.endpoint)
	dr.FailOver(t, "dr", "t")
	found := must(dr.Request(t.Context(), 1, &kmsg.FindCoordinatorRequest{CoordinatorType: mirrormsg.CoordinatorType,
		CoordinatorKeys: []string{"dr"}}))(t)
	equal(t, "coordinator", found.(*kmsg.FindCoordinatorResponse).Coordinators[0].NodeID, 1)
	key := mirrormsg.StateKey{SourceClusterID: "kfake", TopicID: source.TopicInfo("t").TopicID}
	read := func() mirrormsg.PartitionState {
		resp := must(dr.Request(t.Context(), 1, &mirrormsg.ReadMirrorStatesRequest{Topics: []mirrormsg.StateQuery{{StateKey: key}}}))(t)
		return resp.(*mirrormsg.ReadMirrorStatesResponse).Topics[0].States[0]
	}
	stale := read()
	stale.State, stale.LeaderEpoch, stale.Revision = admin.Mirroring, 0, stale.Revision+1
	must(dr.Request(t.Context(), 1, &mirrormsg.WriteMirrorStatesRequest{Topics: []mirrormsg.TopicStates{{StateKey: key,
		States: []mirrormsg.PartitionState{stale}}}}))(t)
	equal(t, "state", read().State, admin.Stopped)
}

func TestSyncBringsNewTopicsAndPartitionsButNeverATopicWithDataHere(t *testing.T) {
	source, dr := startPair(t)
	source.create("ours", 1)
	dr.create("ours", 1)
	dr.fill("ours", 0, "local", 1)
	dr.follow(source.endpoint)
	dr.alter("mirror.topics.include=.*", "mirror.topics.exclude=skip.*", "mirror.metadata.refresh.interval.ms=20")
	source.create("skipped", 1)
	source.create("new", 2)
	ok(t, must(source.adm.UpdatePartitions(t.Context(), 3, "t"))(t).Error())
	connect(t, source.addrs).fill("t", 2, "late", 1)
	eventually(t, "five partitions", func() bool { return len(dr.AwaitCaughtUp(t)) == 5 })
	dr.sameAs(source.endpoint, "t", 3)
	equal(t, "topics", must(dr.adm.ListTopics(t.Context()))(t).Names(), []string{"new", "ours", "t"})
	equal(t, "mirror.name of our own topic", dr.setting("ours", "mirror.name"), "")
}

func TestSettingsFollowTheSourceButForThoseExcluded(t *testing.T) {
	t.Parallel()
	source, dr := startNode(t, 1, "log.retention.ms=-1", "log.segment.bytes=5000000"), startNode(t, 1)
	source.create("t", 1, "segment.ms=1234567", "min.insync.replicas=2")
	dr.follow(source.endpoint)
	for name, want := range settings("segment.ms=1234567", "retention.ms=-1", "segment.bytes=5000000", "min.insync.replicas=1") {
		equal(t, name, dr.setting("t", name), want)
	}
	ok(t, errors.Join(source.set("t", "segment.ms", ""), source.set("t", "retention.ms", "7654321")))
	setting := kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: "mirror.metadata.refresh.interval.ms", Value: new("20")}
	must(dr.Request(t.Context(), 1, &kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{
		{ResourceType: kmsg.ConfigResourceTypeBroker, Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{setting}},
	}}))(t)
	dr.awaitSetting("t", "segment.ms", "604800000")
	dr.awaitSetting("t", "retention.ms", "7654321")
	dr.alter("mirror.topic.properties.exclude=retention.*")
	eventually(t, "retention to be ours", func() bool { return dr.set("t", "retention.ms", "99999999") == nil })
	dr.awaitSetting("t", "min.insync.replicas", "2")
	equal(t, "retention.ms", dr.setting("t", "retention.ms"), "99999999")
}

func TestUnknownSourceSettingIsNamedAndAFailingSyncFailsAlone(t *testing.T) {
	source, dr := startPair(t)
	source.ControlKey(kmsg.DescribeConfigs.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		return &kmsg.DescribeConfigsResponse{Version: r.GetVersion(), Resources: []kmsg.DescribeConfigsResponseResource{{
			ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: "t",
			Configs: []kmsg.DescribeConfigsResponseResourceConfig{{Name: "vendor.tier", Value: new("hot"),
				Source: kmsg.ConfigSourceDynamicTopicConfig}},
		}}}, nil, true
	})
	refused(t, errors.New(must(dr.add(source.endpoint, admin.AddOptions{}))(t).Warnings[0]), "vendor.tier")
	source.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.DescribeConfigs}, Err: kerr.TopicAuthorizationFailed, Count: -1})
	dr.alter("mirror.metadata.refresh.interval.ms=20")
	eventually(t, "only the sync of settings to fail", func() bool {
		failing := slices.DeleteFunc(must(dr.Admin.Describe(t.Context(), "dr"))(t).Syncs, func(s admin.Sync) bool { return len(s.Causes) == 0 })
		return len(failing) == 1 && failing[0].Kind == "settings" && failing[0].Errors > 1
	})
	dr.AwaitCaughtUp(t)
}
