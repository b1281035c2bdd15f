package mirror_test

// These tests are about copies that hold other records than their source, although each was right when it was fetched.

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// startTable starts a compacted source whose tombstones stay for a day.
func startTable(t *testing.T) (*fake, *node) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	ok(t, errors.Join(source.set("t", "cleanup.policy", "compact"), source.set("t", "delete.retention.ms", "86400000")))
	source.write("first=1", "k=1", "j=1", "kept=1")
	dr := startNode(t, 1, noSync)
	dr.follow(source.endpoint)
	return source, dr
}

// briefly gives "t" another setting while do runs.
func (f *fake) briefly(name, value string, do func()) {
	old := f.setting("t", name)
	ok(f.t, f.set("t", name, value))
	do()
	ok(f.t, f.set("t", name, old))
}

func TestTombstonesThatWereDroppedUnderASettingThatWeNeverSawAreNoticed(t *testing.T) {
	t.Run("by promote, after an outage", func(t *testing.T) {
		source, dr := startTable(t)
		dr.CutLink(source.addrs...)
		source.briefly("delete.retention.ms", "1", source.deleteKForGood)
		dr.HealLinks()
		dr.mustPromote()
		dr.holds("first=1", "kept=1", "j=2", "z=1")
	})
	t.Run("by verify, during a pause", func(t *testing.T) {
		source, dr := startTable(t)
		dr.pause()
		source.briefly("delete.retention.ms", "1", source.deleteKForGood)
		refused(t, fmt.Errorf("%+v", dr.verifyDifferences()), "Offset:1", "the source no longer has")
		_ = dr.awaitCause(admin.Paused, mirrormsg.CauseStale)
		dr.resume(admin.ResumeOptions{})
		dr.awaitHealthy()
		dr.holds("first=1", "kept=1", "j=2", "z=1")
		equal(t, "differences", len(dr.verifyDifferences()), 0)
	})
}

func TestAGapThatHidesNoDeletionNeedsNoRepair(t *testing.T) {
	source, dr := startTable(t)
	dr.pause()
	source.write("k=2", "k=3", "j=", "z=1")
	source.Compact()
	equal(t, "differences while paused", len(dr.verifyDifferences()), 0)
	dr.resume(admin.ResumeOptions{})
	dr.awaitHealthy()
	equal(t, "differences", len(dr.verifyDifferences()), 0)
	equal(t, "saved", dr.saved(), nil)
}

func TestARepairPassesDownAChain(t *testing.T) {
	for _, interruption := range []string{"none", "a pause", "a drill"} {
		t.Run(interruption, func(t *testing.T) {
			source, middle := startTable(t)
			last := startNode(t, 1)
			last.follow(middle.endpoint)
			middle.pause()
			source.briefly("delete.retention.ms", "1", source.deleteKForGood)
			release := source.holdUpNewCopies()
			middle.resume(admin.ResumeOptions{})
			middle.AwaitCaughtUp(t)
			last.awaitHealthy()
			last.holds("first=1", "k=1", "j=1", "kept=1", "j=2", "z=1")
			switch interruption {
			case "a pause":
				last.pause()
			case "a drill":
				last.FailOver(t, "dr", "t")
			}
			release()
			middle.awaitHealthy()
			switch interruption {
			case "a pause":
				last.resume(admin.ResumeOptions{})
			case "a drill":
				last.failBack(middle.endpoint)
			}
			last.awaitHealthy()
			last.holds("first=1", "kept=1", "j=2", "z=1")
		})
	}
}

func TestATopicThatWasCompactedForAWhileIsCopiedAgain(t *testing.T) {
	start := func(t *testing.T) (*fake, *node) {
		source, dr := startPair(t)
		ok(t, source.set("t", "cleanup.policy", "delete"))
		source.write("first=1", "k=1", "k=2", "z=1")
		dr.follow(source.endpoint)
		return source, dr
	}
	compactUnseen := func(source *fake, dr *node) {
		dr.pause()
		source.briefly("cleanup.policy", "compact", source.Compact)
	}
	t.Run("once we meet a gap", func(t *testing.T) {
		source, dr := start(t)
		dr.pause()
		source.write("j=1", "j=2", "y=1")
		compactUnseen(source, dr)
		dr.resume(admin.ResumeOptions{})
		dr.mustPromote()
		dr.sameAs(source.endpoint, "t", 1)
	})
	t.Run("once sync has seen the policy change back", func(t *testing.T) {
		source, dr := start(t)
		dr.alter(quickSync)
		source.briefly("cleanup.policy", "compact", func() {
			dr.awaitSetting("t", "cleanup.policy", "compact")
			source.Compact()
		})
		eventually(t, "the repair", func() bool { return slices.Contains(dr.saved(), "k=1") })
		dr.mustPromote()
		dr.sameAs(source.endpoint, "t", 1)
	})
	t.Run("once verify has found it", func(t *testing.T) {
		source, dr := start(t)
		compactUnseen(source, dr)
		equal(t, "differences", len(dr.verifyDifferences()), 1)
		dr.resume(admin.ResumeOptions{})
		must(dr.promote(time.Millisecond, 0))(t)
		dr.sameAs(source.endpoint, "t", 1)
	})
	t.Run("at --recopy", func(t *testing.T) {
		source, dr := start(t)
		compactUnseen(source, dr)
		dr.resume(admin.ResumeOptions{Recopy: true})
		dr.awaitHealthy()
		dr.sameAs(source.endpoint, "t", 1)
	})
}
