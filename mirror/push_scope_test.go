package mirror_test

// These tests change, behind a push's back, which topics and partitions there are.

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kmirror/kmirror/mirror/admin"
)

var anyTopic = []string{".*"}

// refusesPromotion promotes "home" until it fails for the given reason, since a short timeout may end it sooner.
func (n *node) refusesPromotion(topics []string, reason string) {
	n.t.Helper()
	eventually(n.t, "a promotion to say: "+reason, func() bool {
		_, err := n.Admin.Promote(n.t.Context(), "home", topics, admin.PromoteOptions{Timeout: 300 * time.Millisecond, QuietPeriod: 1e7})
		refused(n.t, err)
		return strings.Contains(err.Error(), reason)
	})
}

func (n *node) verifyPush() admin.Verification {
	n.t.Helper()
	return must(n.Admin.Verify(n.t.Context(), "home", anyTopic, admin.VerifyOptions{}))(n.t)
}

func differsIn(t *testing.T, v admin.Verification, topic, words string) {
	t.Helper()
	if !slices.ContainsFunc(v.Differences, func(d admin.Difference) bool { return d.Topic == topic && strings.Contains(d.Message, words) }) {
		t.Fatalf("no difference in %s says %q: %+v", topic, words, v.Differences)
	}
}

func TestAPushWritesNothingToATopicThatTheTargetHasRecreated(t *testing.T) {
	for name, written := range map[string][]string{"while it is idle": nil, "just before a write": {"a"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n, home := startNode(t, 1), startFake(t)
			n.create("t", 1)
			n.push(home.endpoint)
			must(home.adm.DeleteTopic(t.Context(), "t"))(t)
			home.create("t", 1) // It ends where the old one did.
			n.write(written...)
			refused(t, n.awaitPushCause("target-differs"), "created again", "--recreate")
			connect(t, home.addrs).holds()

			must(n.addPush(admin.AddOptions{Recreate: true}))(t)
			n.write("b")
			n.promotePush()
			connect(t, home.addrs).holds(append(written, "b")...)
		})
	}
}

func TestATopicThatTheTargetHasDeletedHidesNothingElse(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1), startFake(t)
	n.create("t", 1)
	n.create("u", 1)
	n.fill("u", 0, "u", 2)
	n.push(home.endpoint)
	must(n.Admin.Add(t.Context(), "home", []string{"u"}, admin.AddOptions{}))(t)
	eventually(t, "u to be pushed", func() bool { return home.read("u", 0).end == 2 })
	must(n.Admin.Pause(t.Context(), "home", topicT, admin.PauseOptions{}))(t)
	must(home.adm.DeleteTopic(t.Context(), "t"))(t)

	v := n.verifyPush()
	differsIn(t, v, "t", "does not list the topic")
	equal(t, "the compared ranges", fmt.Sprint(v.Ranges), "[{u 0 0 2}]")

	eventually(t, "a resumed push to give only its true cause", func() bool {
		_, err := n.Admin.Resume(t.Context(), "home", topicT, admin.ResumeOptions{Timeout: 200 * time.Millisecond})
		refused(t, err)
		return strings.Contains(err.Error(), "does not list the topic") && !strings.Contains(err.Error(), "paused")
	})
}

func TestAPromotionTakesInTheTopicsThatAPushSelects(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1), startFake(t, kfake.SeedTopics(1, "late-theirs"))
	n.create("t", 1)
	n.push(home.endpoint, "mirror.topics.include=late.*", "mirror.metadata.refresh.interval.ms=3600000")
	n.create("late-theirs", 1)
	n.refusesPromotion(topicT, "late-theirs: mirror.topics.include selects it") // The mirror would never look for it again.
	must(n.adm.DeleteTopic(t.Context(), "late-theirs"))(t)

	n.create("late", 1)
	n.fill("late", 0, "late", 2)
	promoted := must(n.Admin.Promote(t.Context(), "home", anyTopic, admin.PromoteOptions{}))(t).Topics
	equal(t, "promoted topics", len(promoted), 2)
	equal(t, "the last offset of the new one", promoted[0].Receipts[0].LastMirroredOffset, 1)
	equal(t, "its end on the target", home.read("late", 0).end, 2)
}

func TestAMigrationLeavesNoPulledTopicBehind(t *testing.T) {
	source, n := startPair(t)
	target := startFake(t, kfake.ClusterID("target"))
	n.follow(source.endpoint)
	n.alter("mirror.topics.include=late.*")
	n.push(target.endpoint)
	source.create("late", 1)
	source.fill("late", 0, "late", 2)
	n.refusesPromotion(anyTopic, `late: mirror "dr" pulls it, and it is not pushed`)
	differsIn(t, n.verifyPush(), "late", "is not pushed")

	ok(t, n.Admin.Alter(t.Context(), "home", settings("mirror.topics.include=late.*")))
	source.create("later", 1)
	source.fill("later", 0, "later", 3)
	must(n.Admin.Promote(t.Context(), "home", anyTopic, admin.PromoteOptions{QuietPeriod: 1e7}))(t)
	equal(t, "the ends on the target", []int64{target.read("late", 0).end, target.read("later", 0).end}, []int64{2, 3})
}

func TestPartitionsThatOnlyTheTargetHasStopAPromotion(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1, "mirror.metadata.refresh.interval.ms=50"), startFake(t)
	n.create("t", 1)
	n.push(home.endpoint)
	must(home.adm.UpdatePartitions(t.Context(), 2, "t"))(t)
	const reason = "2 partitions on the target and only 1 here"
	n.refusesPromotion(topicT, reason)
	differsIn(t, n.verifyPush(), "t", reason)
	eventually(t, "the cause", func() bool {
		return strings.Contains(fmt.Sprint(must(n.Admin.Describe(t.Context(), "home"))(t).Syncs), reason)
	})
	must(n.adm.UpdatePartitions(t.Context(), 2, "t"))(t)
	n.promotePush()
}

func TestNoGroupIsPromotedPastRecordsThatOnlyTheTargetHasDeleted(t *testing.T) {
	t.Parallel()
	n, home := startNode(t, 1), startFake(t)
	n.create("t", 1)
	n.write("a", "b", "c")
	n.commitAt("app", "t", 1, -1)
	n.push(home.endpoint)
	home.trimTo(2)
	n.refusesPromotion(topicT, `group "app" has yet to read offsets 1 to 1 of partition 0`)
	refused(t, errors.New(strings.Join(n.verifyPush().Notes, "")), "t-0 (2, and 0 here)")
	n.commitAt("app", "t", 2, -1)
	n.promotePush()
}
