package mirror_test

// These tests hold describe, verify, promote and its dry run to the same account of what is unprotected.

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
)

const (
	everyTopic = ".*"
	// noSync is the setting under which only a command starts a round of sync.
	noSync = "mirror.metadata.refresh.interval.ms=3600000"
)

// allRefuse checks that verify, promote and its dry run name the same trouble.
func (n *node) allRefuse(words ...string) {
	n.t.Helper()
	refused(n.t, fmt.Errorf("%v", n.differences()), words...)
	for _, dryRun := range []bool{true, false} {
		options := admin.PromoteOptions{QuietPeriod: time.Millisecond, Timeout: 100 * time.Millisecond, DryRun: dryRun}
		brokertest.Eventually(n.t, func() error {
			options.Timeout *= 2 // A slow machine may not get that far within it.
			_, err := n.Admin.Promote(n.t.Context(), "dr", []string{everyTopic}, options)
			refused(n.t, err)
			if slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(err.Error(), word) }) {
				return err
			}
			return nil
		})
	}
}

func TestPromoteAddsANewTopicAndWaitsForIt(t *testing.T) {
	source, dr := startPair(t)
	dr.follow(source.endpoint)
	dr.alter("mirror.topics.include=.*", noSync)
	dr.awaitSyncedOnce()
	source.create("new", 2)
	source.fill("new", 1, "v", 3)
	for _, dryRun := range []bool{true, false} {
		options := admin.PromoteOptions{QuietPeriod: time.Millisecond, DryRun: dryRun}
		result := must(dr.Admin.Promote(t.Context(), "dr", []string{everyTopic}, options))(t)
		equal(t, "the first topic of the result", result.Topics[0].Topic, map[bool]string{true: "new", false: "later"}[dryRun])
		if dryRun {
			source.create("later", 1)
			source.fill("later", 0, "v", 3)
		}
	}
	dr.Await(t, func(p admin.Partition) bool { return p.State == admin.Stopped })
	dr.sameAs(source.endpoint, "new", 2)
	dr.sameAs(source.endpoint, "later", 1)
}

// awaitSyncedOnce waits until every kind of sync has succeeded in a round that it starts.
func (n *node) awaitSyncedOnce() {
	n.t.Helper()
	since := time.Now().UnixMilli()
	n.alter(fmt.Sprint("mirror.groups.exclude=", since))
	eventually(n.t, "a round of sync", func() bool {
		syncs := must(n.Admin.Describe(n.t.Context(), "dr"))(n.t).Syncs
		return len(syncs) >= 5 && !slices.ContainsFunc(syncs, func(s admin.Sync) bool { return s.LastSuccessMillis < since })
	})
}

func TestANewTopicWaitsForNoPeriodicSync(t *testing.T) {
	source, dr := startPair(t)
	dr.follow(source.endpoint)
	dr.alter("mirror.topics.include=.*", noSync)
	dr.create("written", 1)
	dr.fill("written", 0, "ours", 1)
	dr.awaitSyncedOnce()
	source.create("new", 1)
	dr.AwaitCaughtUp(t, "new")
	dr.awaitSyncedOnce()
	source.create("written", 1)
	dr.awaitSyncCause("topics", "has been written to here")
}

func TestASelectedTopicThatHasStoppedAndIsBehindIsNamedByEveryCommand(t *testing.T) {
	main, dr := startTwins(t, "t", "still")
	dr.standBy(main, everyTopic, "mirror.topics.include=.*")
	dr.AwaitCaughtUp(t)
	dr.FailOver(t, "dr", "t")
	dr.awaitSync()
	equal(t, "differences while the source has nothing more", dr.differences(), nil)
	main.fill("t", 0, "v", 7)
	dr.awaitSyncCause("topics", "lacks 7 record(s)")
	dr.allRefuse("lacks 7 record(s)")
}

func TestAStoppedTopicIsNotBehindASourceThatHasCopiedItBack(t *testing.T) {
	main, dr := startTwins(t, "t")
	dr.standBy(main, "t")
	ok(t, dr.cutOver("t"))
	dr.write("more")
	main.standBy(dr, "t")
	main.AwaitCaughtUp(t)
	equal(t, "differences", dr.differences(), nil)
}

func TestAGroupThatHasMovedHereStopsAPromoteWhileTheSourceHasOtherOffsets(t *testing.T) {
	for name, here := range map[string]int64{"behind": 10, "ahead": 90} {
		t.Run(name, func(t *testing.T) {
			source, dr := syncingPair(t)
			dr.commitAt("g", "t", here, -1)
			source.commitAt("g", "t", 50, -1)
			dr.allRefuse(`group "g"`, fmt.Sprintf("at %d here and at 50 on the source", here))
			if name == "ahead" {
				dr.alter("mirror.groups.exclude=g")
			} else {
				source.commitAt("g", "t", here, -1)
			}
			equal(t, "differences", dr.differences(), nil)
			dr.mustPromote()
			equal(t, "offset", dr.offsetsOf("g")["t"], here)
		})
	}
	t.Run("with members that have not committed", func(t *testing.T) {
		source, dr := syncingPair(t)
		source.commitAt("g", "t", 5, -1)
		dr.awaitOffset("g", 5)
		dr.join("g", "t")
		source.commitAt("g", "t", 50, -1)
		dr.allRefuse(`group "g": its members here read t`)
	})
}

func TestDeletingAMirrorThatHasFailedOverGivesItsSourceNoSay(t *testing.T) {
	main, dr := startTwins(t, "t")
	main.createACLs(readGrant("User:revoked", "t"), groupGrant("User:revoked", "g"), groupGrant("User:live", "g"))
	dr.standBy(main, "t")
	dr.FailOver(t, "dr", "t")
	dr.deleteACLs(readGrant("User:revoked", "t"), groupGrant("User:revoked", "g"))
	ok(t, errOf(dr.Admin.Delete(t.Context(), "dr")))
	dr.restart()
	main.deleteACLs(groupGrant("User:live", "g"))
	main.create("new", 1)
	dr.standBy(main, "new")
	equal(t, "ACLs", dr.grants(), []string{"User:live g"})

	main.standBy(dr, "t")
	equal(t, "the old source keeps the revoked grant", slices.Contains(main.grants(), "User:revoked t"), false)
	dr.awaitSync()
	equal(t, "ACLs after the failback", dr.grants(), []string{"User:live g"})
}

func TestATopicThatWasDeletedAfterItsFailoverComesBackOnlyByName(t *testing.T) {
	for _, deleteMirror := range []bool{false, true} {
		t.Run(fmt.Sprint("the mirror is deleted too: ", deleteMirror), func(t *testing.T) {
			main, dr := startTwins(t, "t", "kept")
			dr.standBy(main, everyTopic, "mirror.topics.include=.*")
			dr.FailOver(t, "dr", everyTopic)
			if deleteMirror {
				ok(t, errOf(dr.Admin.Delete(t.Context(), "dr")))
			}
			must(dr.adm.DeleteTopic(t.Context(), "t"))(t)
			given := settings("mirror.topics.include=.*", "bootstrap.servers="+main.addrs[0])
			must(dr.Admin.Create(t.Context(), "dr", given, admin.CreateOptions{}))(t)
			const why = "deleted here after its failover"
			refused(t, errOf(dr.Admin.Add(t.Context(), "dr", []string{everyTopic}, admin.AddOptions{})), why)
			dr.awaitSyncCause("topics", why)
			equal(t, "topics", dr.topics(), []string{"kept"})
			must(dr.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
			dr.awaitSync()
		})
	}
}
