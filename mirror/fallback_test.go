package mirror_test

// These tests are about the followers of a partition whose leader has put a new copy in place.

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/storage/vfs"
)

// replaceOnTheLeaderAlone calls begin, and returns the leader of "t" once that has a new copy. The followers cannot store it until release.
func (n *node) replaceOnTheLeaderAlone(begin func()) (leader int32, release func()) {
	eventually(n.t, "all replicas are in sync", func() bool { return len(n.partitionOf("t").ISR) == 3 })
	leader = n.leaderOf("t")
	var released atomic.Bool
	var heldUp atomic.Int32
	for _, id := range n.IDs() {
		if id == leader {
			continue
		}
		count := sync.OnceFunc(func() { heldUp.Add(1) })
		n.Disk(id).Inject(func(op vfs.Op, path string) error {
			if op == vfs.OpWrite && strings.Contains(path, "staging") && !released.Load() {
				count()
				return errors.New("held up")
			}
			return nil
		})
	}
	begin()
	eventually(n.t, "the followers begin their new copies", func() bool { return heldUp.Load() == 2 })
	n.Await(n.t, func(p admin.Partition) bool {
		return p.State == admin.Mirroring && p.Lag() == 0 && strings.Contains(fmt.Sprint(p.Causes), "still fetching the new copy")
	})
	return leader, func() { released.Store(true) }
}

func repairTheLeaderAlone(source *fake, dr *node) (leader int32, release func()) {
	dr.pause()
	source.deleteKForGood()
	return dr.replaceOnTheLeaderAlone(func() { dr.resume(admin.ResumeOptions{}) })
}

func TestLosingTheLeaderJustAfterARepairLeavesAWholeCopyThatFailsOver(t *testing.T) {
	source, dr := startCompacted(t, 3, "min.insync.replicas=2")
	leader, _ := repairTheLeaderAlone(source, dr)
	refused(t, errOf(dr.promote(time.Millisecond, time.Second)), "not promoted")
	dr.CutLink(source.addrs...)
	ok(t, dr.Kill(leader))
	_ = dr.awaitCause(admin.Mirroring, mirrormsg.CauseStale)
	warnings := dr.FailOver(t, "dr", "t").Warnings
	equal(t, "it warns of the old copy", slices.ContainsFunc(warnings, func(w string) bool { return strings.Contains(w, "tombstones") }), true)
	served := valuesOf(recordsOf(t, dr.read("t", 0).batches))
	equal(t, "the records from before the repair", served[:min(4, len(served))], []string{"first=1", "k=1", "j=1", "kept=1"})
}

func TestAnOldCopyThatLeadsAgainIsRepairedAgain(t *testing.T) {
	source, dr := startCompacted(t, 3)
	leader, release := repairTheLeaderAlone(source, dr)
	dr.CutLink(source.addrs...)
	ok(t, dr.Stop(leader))
	_ = dr.awaitCause(admin.Mirroring, mirrormsg.CauseStale)
	release()
	ok(t, dr.Restart(leader))
	dr.HealLinks()
	dr.awaitHealthy()
	eventually(t, "all replicas are in sync", func() bool { return len(dr.partitionOf("t").ISR) == 3 })
	ok(t, dr.Stop(dr.leaderOf("t")))
	dr.awaitHealthy()
	dr.holds("first=1", "kept=1", "j=2", "z=1")
}

// drillUntilCompacted fails "t" over, and writes until the leader's cleaner has dropped a record of the source's.
func drillUntilCompacted(dr *node) {
	dr.FailOver(dr.t, "dr", "t")
	ok(dr.t, errors.Join(dr.set("t", "segment.ms", "1"), dr.set("t", "min.cleanable.dirty.ratio", "0.01")))
	dr.write("k=drill")
	eventually(dr.t, "our cleaner acts on the drill's write", func() bool {
		dr.write("filler=1")
		return !slices.Contains(valuesOf(recordsOf(dr.t, dr.read("t", 0).batches)), "k=1")
	})
}

func TestAFailoverBeforeADrillsWritesAreGoneDoesNotCountThemAsMirrored(t *testing.T) {
	check := func(dr *node) {
		for _, dryRun := range []bool{true, false} {
			result := must(dr.Admin.Remove(dr.t.Context(), "dr", topicT, admin.RemoveOptions{DryRun: dryRun}))(dr.t)
			equal(dr.t, "last mirrored offset", result.Topics[0].Receipts[0].LastMirroredOffset, 3)
			refused(dr.t, errors.New(fmt.Sprint(result.Warnings)), "t-0", "written here")
		}
	}
	t.Run("during the recopy", func(t *testing.T) {
		source, dr := startCompacted(t, 1, "log.cleaner.backoff.ms=10")
		drillUntilCompacted(dr)
		release := source.holdUpNewCopies()
		_, _ = dr.add(source.endpoint, admin.AddOptions{Truncate: true, Timeout: runsOut}) // It times out.
		_ = dr.awaitCause(admin.Preparing, mirrormsg.CauseRepairing)
		check(dr)
		release()
		dr.failBack(source.endpoint)
		dr.holds("first=1", "k=1", "j=1", "kept=1")
	})
	t.Run("after the leader was lost with the only new copy", func(t *testing.T) {
		source, dr := startCompacted(t, 3, "log.cleaner.backoff.ms=10")
		drillUntilCompacted(dr)
		leader, _ := dr.replaceOnTheLeaderAlone(func() { must(dr.add(source.endpoint, admin.AddOptions{Truncate: true}))(t) })
		dr.CutLink(source.addrs...)
		ok(t, dr.Stop(leader))
		_ = dr.awaitCause(admin.Preparing, mirrormsg.CauseUnreachable)
		check(dr)
	})
}
