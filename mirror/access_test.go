package mirror_test

// These tests are about who has a say over ACLs, before and after a failover.

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// quickSync is the broker setting that makes its mirrors sync without pause.
const quickSync = "mirror.metadata.refresh.interval.ms=20"

// awaitSyncCause waits until a kind of sync of the mirror "dr" fails with all the words.
func (n *node) awaitSyncCause(kind string, words ...string) {
	n.t.Helper()
	brokertest.Eventually(n.t, func() error {
		syncs := must(n.Admin.Describe(n.t.Context(), "dr"))(n.t).Syncs
		for _, s := range syncs {
			lacks := func(word string) bool { return !strings.Contains(s.Causes[0].Message, word) }
			if s.Kind == kind && len(s.Causes) > 0 && !slices.ContainsFunc(words, lacks) {
				return nil
			}
		}
		return fmt.Errorf("waiting for %q in %+v", words, syncs)
	})
}

func (n *node) cutOver(topics ...string) error {
	options := admin.PromoteOptions{QuietPeriod: 20 * time.Millisecond}
	return errOf(n.Admin.Promote(n.t.Context(), "dr", topics, options))
}

// verifyAll returns the answer to the first slice, which has all but records.
func (n *node) verifyAll() *mirrormsg.VerifyMirrorResponse {
	n.t.Helper()
	req := &mirrormsg.VerifyMirrorRequest{Selection: mirrormsg.Selection{Mirror: "dr", Topics: []string{".*"}}}
	resp := must(n.Request(n.t.Context(), 1, req))(n.t).(*mirrormsg.VerifyMirrorResponse)
	ok(n.t, resp.Err())
	return resp
}

func groupGrant(principal, group string) *kadm.ACLBuilder {
	return kadm.NewACLs().Allow(principal).AllowHosts("*").Groups(group).ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpRead)
}

func (e *endpoint) createACLs(builders ...*kadm.ACLBuilder) {
	e.t.Helper()
	for _, b := range builders {
		for _, result := range must(e.adm.CreateACLs(e.t.Context(), b))(e.t) {
			ok(e.t, result.Err)
		}
	}
}

func (e *endpoint) deleteACLs(builders ...*kadm.ACLBuilder) {
	e.t.Helper()
	for _, b := range builders {
		equal(e.t, "deleted ACLs", len(must(e.adm.DeleteACLs(e.t.Context(), b))(e.t)[0].Deleted), 1)
	}
}

func (e *endpoint) topics() []string { return must(e.adm.ListTopics(e.t.Context()))(e.t).Names() }

// startTwins starts two clusters that enforce ACLs and sync without pause. The first has the topics.
func startTwins(t *testing.T, topics ...string) (main, dr *node) {
	t.Parallel()
	main = startAuthorizingNode(t, 1, quickSync)
	for _, topic := range topics {
		main.create(topic, 1)
		main.fill(topic, 0, "v", 1)
	}
	return main, startAuthorizingNode(t, 1, quickSync)
}

// standBy adds topics of source to the mirror "dr", which it creates with pairs if need be, and waits for a round of sync.
func (n *node) standBy(source *node, topics string, pairs ...string) {
	n.t.Helper()
	given := settings(append(pairs, "bootstrap.servers="+source.addrs[0])...)
	must(n.Admin.Create(n.t.Context(), "dr", given, admin.CreateOptions{}))(n.t)
	must(n.Admin.Add(n.t.Context(), "dr", []string{topics}, admin.AddOptions{Truncate: true}))(n.t)
	n.awaitSync()
}

func TestAMirrorWhoseTopicsHaveAllStoppedIsDisarmedUntilAdd(t *testing.T) {
	main, dr := startTwins(t, "t")
	main.createACLs(groupGrant("User:revoked", "g"), groupGrant("User:live", "g"))
	dr.standBy(main, ".*", "mirror.topics.include=.*")
	dr.FailOver(t, "dr", ".*")
	dr.deleteACLs(groupGrant("User:revoked", "g"))
	main.deleteACLs(groupGrant("User:live", "g"))
	main.create("new", 1)
	unchanged := func(topics ...string) {
		t.Helper()
		dr.awaitSync()
		equal(t, "ACLs", dr.grants(), []string{"User:live g"})
		equal(t, "topics", len(dr.topics()), len(topics))
	}
	unchanged("t")
	dr.restart()
	dr.alter("client.id=other")
	unchanged("t")
	must(dr.adm.DeleteTopic(t.Context(), "t"))(t)
	dr.restart()
	unchanged()

	must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	dr.awaitSync()
	equal(t, "topics after --add", dr.topics(), []string{"new", "t"})
	equal(t, "ACLs after --add", dr.grants(), []string{"User:revoked g"})
}

func TestAPartialFailoverChangesNoACLThatTheStoppedTopicsApplicationsMayUse(t *testing.T) {
	main, dr := startTwins(t, "t", "still")
	revoked := []*kadm.ACLBuilder{
		readGrant("User:revoked", "t"), readGrant("User:revoked", "still"), groupGrant("User:revoked", "g"), readGrant("User:wide", "*"),
	}
	live := []*kadm.ACLBuilder{
		readGrant("User:live", "t"), readGrant("User:live", "still"), readGrant("User:live", "output"), groupGrant("User:live", "g"),
	}
	leaving := []*kadm.ACLBuilder{readGrant("User:leaving", "still"), groupGrant("User:leaving", "g")}
	main.createACLs(slices.Concat(revoked, live, leaving)...)
	dr.standBy(main, ".*")
	dr.FailOver(t, "dr", "t")
	dr.deleteACLs(revoked...)
	main.deleteACLs(live...)
	main.deleteACLs(leaving[1], leaving[0])
	main.createACLs(groupGrant("User:joining", "g"), readGrant("User:joining", "still"))
	dr.awaitSync()
	want := []string{"User:joining g", "User:joining still", "User:live g", "User:live output", "User:live still", "User:live t"}
	equal(t, "ACLs", dr.grants(), want)
	verified := dr.verifyAll()
	equal(t, "differences", len(verified.Differences), 0)
	refused(t, fmt.Errorf("%q", verified.Notes), "User:revoked", "User:wide", "User:live")

	// Another mirror of the same source has no more say.
	main.create("third", 1)
	dr.Mirror(t, "second", main.addrs, "third")
	eventually(t, "the second mirror's sync", func() bool {
		syncs := must(dr.Admin.Describe(t.Context(), "second"))(t).Syncs
		return len(syncs) >= 5 && !slices.ContainsFunc(syncs, func(s admin.Sync) bool { return s.LastSuccessMillis == 0 })
	})
	dr.awaitSync()
	equal(t, "ACLs with a second mirror", dr.grants(), want)
}

func TestSharedGrantsFollowThePrimaryThroughFailoversAndFailbacks(t *testing.T) {
	primary, standby := startTwins(t, "t")
	const rounds = 4
	for i := range rounds {
		primary.grant(fmt.Sprint("User:first", i), "t")
	}
	primary.grant("User:made0", "t")
	standby.standBy(primary, "t")
	for i := range rounds {
		if i%2 == 0 {
			standby.FailOver(t, "dr", "t")
		} else {
			ok(t, standby.cutOver("t"))
		}
		primary, standby = standby, primary
		primary.revoke(fmt.Sprint("User:first", i), "t")
		primary.revoke(fmt.Sprint("User:made", i), "t") // The standby's own, which was made while it was the primary.
		primary.grant(fmt.Sprint("User:made", i+1), "t")
		if i == 2 { // What was shared is not forgotten with the mirror.
			ok(t, errOf(primary.Admin.Delete(t.Context(), "dr")))
			primary.restart()
		}
		want := primary.grants()
		standby.standBy(primary, "t")
		equal(t, fmt.Sprint("the standby's ACLs in round ", i), standby.grants(), want)
	}
	equal(t, "the primary's ACLs", primary.grants(), []string{"User:made4 t"})
	standby.grant("User:local", "t")
	standby.awaitSync()
	equal(t, "ACLs with one that was never shared", standby.grants(), []string{"User:local t", "User:made4 t"})
}

func TestASecondStandbyThatTurnsToTheNewPrimaryTakesItsRevocations(t *testing.T) {
	main, dr := startTwins(t, "t")
	third := startAuthorizingNode(t, 1, quickSync)
	for _, user := range []string{"User:early", "User:late", "User:kept"} {
		main.grant(user, "t")
	}
	dr.standBy(main, "t")
	third.standBy(main, "t")
	dr.FailOver(t, "dr", "t")
	dr.revoke("User:early", "t")
	third.FailOver(t, "dr", "t")
	ok(t, errOf(third.Admin.Delete(t.Context(), "dr")))
	third.standBy(dr, "t")
	dr.revoke("User:late", "t")
	third.awaitSync()
	equal(t, "ACLs", third.grants(), []string{"User:kept t"})
}

func TestGrantsThatAnEarlierReleaseCopiedFollowThePrimaryToo(t *testing.T) {
	t.Parallel()
	main := startAuthorizingNode(t, 1, quickSync)
	const authorizer = "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer"
	dr, hosts := startNodeWithHosts(t, 1, quickSync, authorizer, "super.users=User:ANONYMOUS")
	main.create("t", 1)
	main.grant("User:a", "t")
	dr.standBy(main, "t")
	dr.FailOver(t, "dr", "t")
	space := "mirror.acl " + must(main.adm.BrokerMetadata(t.Context()))(t).Cluster
	remembered := hosts.of(1).Image().Entries(space)
	equal(t, "remembered ACLs", len(remembered), 1)
	for key := range remembered {
		ok(t, hosts.of(1).Change(t.Context(), metadata.Change{Put: []metadata.Entry{{Space: space, Key: key}}})[0])
	}
	dr.awaitSync()
	dr.revoke("User:a", "t")
	main.standBy(dr, "t")
	equal(t, "ACLs", len(main.grants()), 0)
}

func TestClustersThatMirrorEachOtherRevokeWhatTheyArePrimaryFor(t *testing.T) {
	a, b := startTwins(t, "t")
	b.create("u", 1)
	a.grant("User:a", "t")
	b.grant("User:b", "u")
	b.standBy(a, "t")
	a.standBy(b, "u")
	b.awaitSync()
	b.alter("mirror.metadata.refresh.interval.ms=3600000")
	brokertest.Eventually(t, func() error { // The alteration starts one more round.
		for _, s := range must(b.Admin.Describe(t.Context(), "dr"))(t).Syncs {
			if time.Since(time.UnixMilli(s.LastSuccessMillis)) < 300*time.Millisecond {
				return fmt.Errorf("%s has just been synced", s.Kind)
			}
		}
		return nil
	})
	a.revoke("User:a", "t")
	a.awaitSync()
	equal(t, "ACLs while the other cluster still has its copy", a.grants(), []string{"User:b u"})
	b.alter(quickSync)
	b.revoke("User:b", "u")
	b.awaitSync()
	a.awaitSync()
	equal(t, "ACLs on both", len(a.grants())+len(b.grants()), 0)
}

func TestGrantsThatRuleAClusterAreCopiedOnlyByARuleThatNamesIt(t *testing.T) {
	main, dr := startTwins(t, "t")
	for principal, op := range map[string]kadm.ACLOperation{
		"User:action": kadm.OpClusterAction, "User:alter": kadm.OpAlter, "User:configs": kadm.OpAlterConfigs, "User:all": kadm.OpAll,
		"User:describe": kadm.OpDescribe,
	} {
		main.createACLs(kadm.NewACLs().Allow(principal).AllowHosts("*").Clusters().ResourcePatternType(kadm.ACLPatternLiteral).Operations(op))
	}
	dr.standBy(main, "t")
	harmless := []string{"User:describe kafka-cluster"}
	equal(t, "ACLs", dr.grants(), harmless)
	verified := dr.verifyAll()
	equal(t, "differences and notes", []int{len(verified.Differences), len(verified.Notes)}, []int{0, 4})
	refused(t, fmt.Errorf("%q", verified.Notes), "User:action", "User:alter", "User:configs", "User:all", "CLUSTER")

	dr.alter("mirror.acl.include=*,CLUSTER;*;*;*;User:alter")
	dr.awaitSync()
	equal(t, "ACLs under a rule for one", dr.grants(), []string{"User:alter kafka-cluster", "User:describe kafka-cluster"})
	dr.alter("mirror.acl.include=*") // As after an upgrade from a release that copied them all.
	dr.awaitSync()
	equal(t, "ACLs once that rule has gone", dr.grants(), harmless)
}

func TestTopicsWithACLsAreNotCopiedToAClusterThatServesAnyone(t *testing.T) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t", "u"))
	c := rig.Start(t, rig.Options{Settings: settings(quickSync), Configure: func(_ int32, cfg *broker.Config) {
		// The socket that the rig hands over stays on loopback.
		cfg.Settings["advertised.listeners"] = cfg.Settings["listeners"]
		cfg.Settings["listeners"] = "PLAINTEXT://0.0.0.0:9092"
	}})
	dr := &node{c, connect(t, c.Addrs())}
	dr.follow(source.endpoint)
	dr.awaitSync()
	source.grant("User:a", "u")
	words := []string{"0.0.0.0:9092", "authorizer.class.name", "mirror.acl.include"}
	refused(t, errOf(dr.Admin.Add(t.Context(), "dr", []string{"u"}, admin.AddOptions{})), words...)
	dr.alter("mirror.topics.include=.*")
	dr.awaitSyncCause("topics", words...)
	dr.awaitSyncCause("ACLs", words...)
	refused(t, fmt.Errorf("%+v", dr.verifyAll().Differences), words...)
	equal(t, "topics", dr.topics(), topicT)

	dr.alter("mirror.acl.include=")
	dr.awaitSync()
	equal(t, "topics once that is accepted", dr.topics(), []string{"t", "u"})
	loopbackOnly := startNode(t, 1)
	loopbackOnly.follow(source.endpoint)
}

func TestADenialThatCanNeverMatchHereIsACause(t *testing.T) {
	source, dr := syncingPair(t)
	for _, who := range [][2]string{{"Group:contractors", "*"}, {"User:a", "10.0.0.0/8"}} {
		denial := kadm.NewACLs().Deny(who[0]).DenyHosts(who[1]).Topics("t").ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpRead)
		source.createACLs(denial)
		dr.awaitSyncCause("ACLs", who[0], "can never match")
		refused(t, fmt.Errorf("%+v", dr.verifyAll().Differences), who[0])
		source.deleteACLs(denial)
		dr.awaitSync()
	}
}

func TestMirrorSettingsOfATopicGoWithItsFailover(t *testing.T) {
	source, dr := startPair(t)
	dr.follow(source.endpoint)
	ok(t, dr.set("t", "mirror.replication.throttled.replicas", "*"))
	dr.FailOver(t, "dr", "t")
	for _, c := range must(dr.adm.DescribeTopicConfigs(t.Context(), "t"))(t)[0].Configs {
		if strings.HasPrefix(c.Key, "mirror.") && c.MaybeValue() != "" {
			t.Errorf("%s is still %q", c.Key, c.MaybeValue())
		}
	}
}
