package mirror_test

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
)

// commitAt commits an offset in partition 0 for a group that has no members.
func (e *endpoint) commitAt(group, topic string, offset int64, leaderEpoch int32) {
	e.t.Helper()
	ok(e.t, e.adm.CommitAllOffsets(e.t.Context(), group,
		kadm.Offsets{topic: {0: {Topic: topic, At: offset, LeaderEpoch: leaderEpoch, Metadata: "note"}}}))
}

// offsetsOf returns a group's offsets in partition 0, by topic.
func (e *endpoint) offsetsOf(group string) map[string]int64 {
	e.t.Helper()
	fetched, err := e.adm.FetchOffsets(e.t.Context(), group)
	if !errors.Is(err, kerr.GroupIDNotFound) {
		ok(e.t, err)
	}
	offsets := map[string]int64{}
	for topic, partitions := range fetched {
		offsets[topic] = partitions[0].At
	}
	return offsets
}

func (e *endpoint) awaitOffset(group string, want int64) {
	e.t.Helper()
	awaitEqual(e.t, func() map[string]int64 { return e.offsetsOf(group) }, map[string]int64{"t": want})
}

func awaitEqual[T any](t *testing.T, get func() T, want T) {
	t.Helper()
	brokertest.Eventually(t, func() error {
		if diff := cmp.Diff(want, get()); diff != "" {
			return fmt.Errorf("(-want +got):\n%s", diff)
		}
		return nil
	})
}

// awaitSync returns once a whole round of sync has begun and succeeded since the call.
func (n *node) awaitSync() admin.Description {
	n.t.Helper()
	var d admin.Description
	for range 2 {
		since := time.Now().UnixMilli()
		brokertest.Eventually(n.t, func() (err error) {
			d, err = n.Admin.Describe(n.t.Context(), "dr")
			if len(d.Syncs) < 6 || slices.ContainsFunc(d.Syncs, func(s admin.Sync) bool { return s.LastSuccessMillis <= since }) {
				return errors.Join(err, fmt.Errorf("syncs: %+v", d.Syncs))
			}
			return nil
		})
	}
	return d
}

// syncingPair mirrors 100 records of "t", and syncs without pause.
func syncingPair(t *testing.T, opts ...kfake.Opt) (*fake, *node) {
	source, n := startPair(t, opts...)
	source.fill("t", 0, "v", 100)
	n.follow(source.endpoint)
	n.alter("mirror.metadata.refresh.interval.ms=20")
	return source, n
}

func TestGroupsFollowTheSourceRewindsIncluded(t *testing.T) {
	for name, opts := range map[string][]kfake.Opt{"on three brokers": {kfake.NumBrokers(3)}, "on Kafka 2.1": {kafka21()}} {
		t.Run(name, func(t *testing.T) {
			source, n := syncingPair(t, opts...)
			for _, offset := range []int64{10, 60, 20} { // The first sync leaves an empty group here, and later commits still arrive.
				for group := range 6 {
					source.commitAt(fmt.Sprint("g", group), "t", offset, -1)
				}
				for group := range 6 {
					n.awaitOffset(fmt.Sprint("g", group), offset)
				}
			}
		})
	}
}

func TestOnlyMirroredTopicsOfPickedGroupsArrive(t *testing.T) {
	source, n := syncingPair(t, kfake.SeedTopics(1, "other"))
	n.create("other", 1)
	n.alter("mirror.groups.include=app-.*", "mirror.groups.exclude=app-test")
	n.awaitSync()
	for _, group := range []string{"app-1", "app-test", "tool"} {
		source.commitAt(group, "other", 0, -1)
		source.commitAt(group, "t", 5, -1)
	}
	n.awaitSync()
	equal(t, "app-1", n.offsetsOf("app-1"), map[string]int64{"t": 5})
	equal(t, "groups here", must(n.adm.ListGroups(t.Context()))(t).Groups(), []string{"app-1"})
}

func TestGroupThatMovedHereKeepsItsOffsetUntilThatIsDeleted(t *testing.T) {
	source, n := syncingPair(t)
	source.commitAt("g", "t", 50, -1)
	n.awaitOffset("g", 50)
	n.commitAt("g", "t", 80, -1)
	n.restart()
	d := n.awaitSync()
	equal(t, "offsets", n.offsetsOf("g"), map[string]int64{"t": 80})
	if len(d.MovedOffsets) != 1 || d.MovedOffsets[0].Group != "g" || !slices.Equal(d.MovedOffsets[0].Partitions, []int32{0}) {
		t.Errorf("moved offsets = %+v", d.MovedOffsets)
	}
	ok(t, must(n.adm.DeleteOffsets(t.Context(), "g", kadm.TopicsSet{"t": {0: {}}}))(t)["t"][0])
	n.awaitOffset("g", 50)
}

func TestGroupGoesOnHereFromACommitInAHighSourceEpochAndIsThenLeftAlone(t *testing.T) {
	source, n := syncingPair(t)
	source.commitAt("g", "t", 97, 50)
	n.awaitOffset("g", 97)
	if got := must(n.adm.FetchOffsets(t.Context(), "g"))(t)["t"][0]; got.LeaderEpoch != -1 || got.Metadata != "note" {
		t.Errorf("the commit here is %+v", got)
	}
	member := n.client(kgo.ConsumerGroup("g"), kgo.ConsumeTopics("t"), kgo.DisableAutoCommit(), kgo.ConsumeResetOffset(kgo.NoResetOffset()))
	equal(t, "values", consume(t, member, 3), []string{"v97", "v98", "v99"})
	source.commitAt("g", "t", 99, 50)
	n.awaitSync()
	equal(t, "offsets while it has a member", n.offsetsOf("g"), map[string]int64{"t": 97})
}

func TestGroupAheadOfTheCopyWaitsAtItsEnd(t *testing.T) {
	source, n := syncingPair(t)
	source.commitAt("g", "t", 120, -1)
	n.awaitOffset("g", 100)
	source.fill("t", 0, "w", 30)
	n.awaitOffset("g", 120)
}

func TestGroupOfRecordsThatExpiredBeforeMirroringIsAtTheirEnd(t *testing.T) {
	source, n := startPair(t)
	source.fill("t", 0, "v", 100)
	source.commitAt("done", "t", 100, -1)
	source.commitAt("late", "t", 40, -1)
	must(source.adm.DeleteRecords(t.Context(), kadm.Offsets{"t": {0: {Topic: "t", At: 100}}}))(t)
	n.follow(source.endpoint)
	n.awaitOffset("done", 100)
	n.awaitOffset("late", 100)
	l := n.read("t", 0)
	equal(t, "start and end", []int64{l.start, l.end}, []int64{100, 100})
}

func TestCommitJustBeforePromoteArrives(t *testing.T) {
	t.Parallel()
	source, n := startFake(t, kfake.SeedTopics(1, "t")), startAuthorizingNode(t, 3, "mirror.metadata.refresh.interval.ms=3600000")
	source.fill("t", 0, "v", 10)
	n.follow(source.endpoint)
	source.commitAt("g", "t", 10, -1)
	source.grant("User:late", "t")
	must(n.Admin.Promote(t.Context(), "dr", topicT, admin.PromoteOptions{QuietPeriod: 50 * time.Millisecond}))(t)
	equal(t, "offsets", n.offsetsOf("g"), map[string]int64{"t": 10})
	awaitEqual(t, n.grants, []string{"User:late t"})
}

func TestShareGroupsStartAndConsumerGroupsPassDownAChain(t *testing.T) {
	t.Parallel()
	const often = "mirror.metadata.refresh.interval.ms=20"
	a, b, c := startAuthorizingNode(t, 1), startAuthorizingNode(t, 1, often), startAuthorizingNode(t, 1, often)
	a.create("t", 1)
	a.fill("t", 0, "v", 10)
	a.commitAt("g", "t", 4, -1)
	a.grant("User:a", "t")
	placed := must((&kmsg.AlterShareGroupOffsetsRequest{GroupID: "workers", Topics: []kmsg.AlterShareGroupOffsetsRequestTopic{
		{Topic: "t", Partitions: []kmsg.AlterShareGroupOffsetsRequestTopicPartition{{StartOffset: 7}}},
	}}).RequestWith(t.Context(), a.kafka))(t)
	ok(t, errors.Join(kerr.ErrorForCode(placed.ErrorCode), kerr.ErrorForCode(placed.Topics[0].Partitions[0].ErrorCode)))
	b.follow(a.endpoint)
	b.awaitSync()
	c.follow(b.endpoint)
	c.awaitSync()
	equal(t, "offsets", c.offsetsOf("g"), map[string]int64{"t": 4})
	equal(t, "ACLs", c.grants(), []string{"User:a t"})
	equal(t, "shared values", consume(t, c.client(kgo.ShareGroup("workers"), kgo.ConsumeTopics("t")), 3), []string{"v7", "v8", "v9"})
}

func readGrant(principal, topic string) *kadm.ACLBuilder {
	return kadm.NewACLs().Allow(principal).AllowHosts("*").Topics(topic).ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpRead)
}

func (e *endpoint) grant(principal, topic string) {
	e.t.Helper()
	ok(e.t, must(e.adm.CreateACLs(e.t.Context(), readGrant(principal, topic)))(e.t)[0].Err)
}

func (e *endpoint) revoke(principal, topic string) {
	e.t.Helper()
	equal(e.t, "revoked", len(must(e.adm.DeleteACLs(e.t.Context(), readGrant(principal, topic)))(e.t)[0].Deleted), 1)
}

// grants lists the ACLs as "principal resource".
func (e *endpoint) grants() []string {
	e.t.Helper()
	all := kadm.NewACLs().Allow().AllowHosts().Deny().DenyHosts().Operations().AnyResource().ResourcePatternType(kadm.ACLPatternAny)
	found := map[string]bool{}
	for _, a := range must(e.adm.DescribeACLs(e.t.Context(), all))(e.t)[0].Described {
		found[a.Principal+" "+a.Name] = true
	}
	return slices.Sorted(maps.Keys(found))
}

func TestMirrorCopiesPickedACLsAndRemovesOnlyItsOwn(t *testing.T) {
	source, n := syncingPair(t)
	n.alter("mirror.acl.include=topic;t|orders-.*;read")
	n.awaitSync()
	n.grant("User:local", "t")
	n.grant("User:both", "t")
	for _, grant := range [][2]string{{"User:both", "t"}, {"User:a", "t"}, {"User:a", "orders-1"}, {"User:a", "unpicked"}} {
		source.grant(grant[0], grant[1])
	}
	n.awaitSync()
	equal(t, "ACLs", n.grants(), []string{"User:a orders-1", "User:a t", "User:both t", "User:local t"})
	source.revoke("User:both", "t")
	source.revoke("User:a", "t")
	n.awaitSync()
	equal(t, "ACLs after the source's were revoked", n.grants(), []string{"User:a orders-1", "User:both t", "User:local t"})
}

func TestSourceWithoutAnAuthorizerIsNoErrorAndRevokesNothing(t *testing.T) {
	source, n := syncingPair(t)
	source.grant("User:a", "t")
	n.awaitSync()
	source.ControlKey(kmsg.DescribeACLs.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		source.KeepControl()
		return &kmsg.DescribeACLsResponse{Version: req.GetVersion(), ErrorCode: kerr.SecurityDisabled.Code}, nil, true
	})
	n.awaitSync()
	equal(t, "ACLs", n.grants(), []string{"User:a t"})
}

func TestNothingFlowsInForATopicThatHasFailedOver(t *testing.T) {
	source, n := syncingPair(t, kfake.SeedTopics(1, "still"))
	must(n.Admin.Add(t.Context(), "dr", []string{"still"}, admin.AddOptions{}))(t)
	source.commitAt("g", "t", 50, -1)
	source.grant("User:a", "t")
	source.grant("User:all", "*")
	n.awaitSync()
	n.FailOver(t, "dr", "t")
	n.awaitSync()

	source.commitAt("g", "t", 90, -1)
	source.revoke("User:a", "t")
	source.revoke("User:all", "*")
	source.grant("User:b", "t")
	source.grant("User:b", "still")
	ok(t, source.set("t", "retention.ms", "1"))
	n.awaitSync()
	equal(t, "offsets", n.offsetsOf("g"), map[string]int64{"t": 50})
	equal(t, "ACLs", n.grants(), []string{"User:a t", "User:all *", "User:b still"})
	equal(t, "retention.ms", n.setting("t", "retention.ms"), "604800000")
}

func TestAHaltedTopicNeverPartsAGrantFromItsDenial(t *testing.T) {
	source, n := syncingPair(t, kfake.SeedTopics(1, "still"))
	must(n.Admin.Add(t.Context(), "dr", []string{"still"}, admin.AddOptions{}))(t)
	denial := func(principal, topic string) *kadm.ACLBuilder {
		return kadm.NewACLs().Deny(principal).DenyHosts("*").Topics(topic).ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpRead)
	}
	must(source.adm.CreateACLs(t.Context(), denial("User:old", "still")))(t)
	source.grant("User:old", "*")
	n.awaitSync()
	must(n.Admin.Pause(t.Context(), "dr", topicT, admin.PauseOptions{}))(t)

	source.revoke("User:old", "*")
	must(source.adm.DeleteACLs(t.Context(), denial("User:old", "still")))(t)
	must(source.adm.CreateACLs(t.Context(), denial("User:new", "t")))(t)
	source.grant("User:new", "*")
	source.grant("User:other", "*")
	n.awaitSync()
	equal(t, "ACLs", n.grants(), []string{"User:old *", "User:old still", "User:other *"})
	n.resume(admin.ResumeOptions{})
	n.awaitSync()
	equal(t, "ACLs once the topic follows again", n.grants(), []string{"User:new *", "User:new t", "User:other *"})
}

func TestFilterThatDoesNotParseIsRefusedAtCreate(t *testing.T) {
	source, n := startPair(t)
	for key, value := range map[string]string{"mirror.groups.include": "(", "mirror.groups.exclude": "*-test",
		"mirror.acl.include": "TOPICS;.*"} {
		refused(t, errOf(n.Admin.Create(t.Context(), "dr", map[string]string{"bootstrap.servers": source.addrs[0], key: value},
			admin.CreateOptions{})), key)
	}
}
