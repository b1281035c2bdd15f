package mirror_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/storage/vfs"
)

var quickPromote = admin.PromoteOptions{QuietPeriod: 50 * time.Millisecond}

func (n *node) mustPromote() admin.Result {
	n.t.Helper()
	return must(n.Admin.Promote(n.t.Context(), "dr", topicT, quickPromote))(n.t)
}

// awaitHealthy waits until "t" has caught up and has no cause.
func (n *node) awaitHealthy() {
	n.t.Helper()
	n.AwaitCaughtUp(n.t, "t")
	n.Await(n.t, func(p admin.Partition) bool { return p.State == admin.Mirroring && p.Lag() == 0 && len(p.Causes) == 0 }, "t")
}

// startCompacted starts a source whose cleaner drops tombstones at once.
func startCompacted(t *testing.T, brokers int, pairs ...string) (*fake, *node) {
	t.Parallel()
	source := startFake(t, kfake.SeedTopics(1, "t"))
	ok(t, errors.Join(source.set("t", "cleanup.policy", "compact"), source.set("t", "delete.retention.ms", "1")))
	dr := startNode(t, brokers, pairs...)
	source.write("first=1", "k=1", "j=1", "kept=1")
	dr.follow(source.endpoint)
	return source, dr
}

// deleteKForGood leaves the source with neither a value nor a tombstone for the key k.
func (f *fake) deleteKForGood() {
	f.write("k=", "j=2", "z=1")
	eventually(f.t, "the tombstone is dropped", func() bool {
		f.Compact()
		return len(recordsOf(f.t, f.read("t", 0).batches)) == 4
	})
}

// holdUpNewCopies fails the source's fetches for offset 0, until the function that it returns is called.
func (f *fake) holdUpNewCopies() (release func()) {
	released := make(chan struct{})
	f.ControlKey(kmsg.Fetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		req := r.(*kmsg.FetchRequest)
		select {
		case <-released:
			f.DropControl()
			return nil, nil, false
		default:
		}
		f.KeepControl()
		if req.MaxBytes == 4<<20 && len(req.Topics) > 0 && req.Topics[0].Partitions[0].FetchOffset == 0 {
			return nil, errors.New("held up"), true
		}
		return nil, nil, false
	})
	return func() { close(released) }
}

func TestAKeyThatWasDeletedWhileWeDidNotFollowStaysDeleted(t *testing.T) {
	for name, interrupt := range map[string]func(*fake, *node) (resume func()){
		"a pause": func(_ *fake, dr *node) func() {
			dr.pause()
			return func() { dr.resume(admin.ResumeOptions{}) }
		},
		"a failover": func(source *fake, dr *node) func() {
			dr.FailOver(dr.t, "dr", "t")
			return func() { must(dr.add(source.endpoint, admin.AddOptions{}))(dr.t) }
		},
		"a crash": func(_ *fake, dr *node) func() {
			ok(dr.t, dr.Kill(1))
			return func() { ok(dr.t, dr.Restart(1)) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			source, dr := startCompacted(t, 1)
			resume := interrupt(source, dr)
			source.deleteKForGood()
			resume()
			dr.mustPromote()
			dr.holds("first=1", "kept=1", "j=2", "z=1")
			dr.sameAs(source.endpoint, "t", 1)
			equal(t, "the old copy is saved", slices.Contains(dr.saved(), "k=1"), true)
		})
	}
}

func TestBeingBehindIsNoCauseIfTheSourceHasDroppedNothing(t *testing.T) {
	source, dr := startCompacted(t, 1)
	dr.pause()
	source.write("k=")
	dr.Await(t, func(p admin.Partition) bool { return p.RPO > 10*time.Millisecond })
	dr.resume(admin.ResumeOptions{})
	equal(t, "causes", dr.AwaitCaughtUp(t)[0].Causes, nil)
	equal(t, "saved", dr.saved(), nil)
}

func TestTheOldCopyMirrorsAndFailsOverWhileARepairIsHeldUp(t *testing.T) {
	source, dr := startCompacted(t, 1)
	dr.pause()
	source.deleteKForGood()
	source.holdUpNewCopies()
	dr.resume(admin.ResumeOptions{})
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseStale), "copied again")
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseRepairing), "old copy serves")
	source.write("live=1")
	dr.AwaitCaughtUp(t)
	equal(t, "differences", len(dr.verifyDifferences()), 1)
	hurried := admin.PromoteOptions{QuietPeriod: time.Millisecond, Timeout: runsOut}
	refused(t, errOf(dr.Admin.Promote(t.Context(), "dr", topicT, hurried)), "not promoted", "tombstones")
	refused(t, errors.New(fmt.Sprint(dr.FailOver(t, "dr", "t").Warnings)), "t-0 may have missed tombstones")
	dr.holds("first=1", "k=1", "j=1", "kept=1", "j=2", "z=1", "live=1")
	staged, _ := dr.Disk(1).ReadDir(dr.DataDir(1) + "/staging")
	equal(t, "staged logs", len(staged), 0)
}

func TestARepairGoesOnAfterACrash(t *testing.T) {
	source, dr := startCompacted(t, 1)
	dr.pause()
	source.deleteKForGood()
	release := source.holdUpNewCopies()
	dr.resume(admin.ResumeOptions{})
	_ = dr.awaitCause(admin.Mirroring, mirrormsg.CauseRepairing)
	ok(t, dr.Kill(1))
	release()
	ok(t, dr.Restart(1))
	dr.awaitHealthy()
	dr.sameAs(source.endpoint, "t", 1)
}

func TestEveryReplicaEndsWithTheRepairedCopy(t *testing.T) {
	source, dr := startCompacted(t, 3, "min.insync.replicas=2")
	dr.pause()
	source.deleteKForGood()
	dr.resume(admin.ResumeOptions{})
	dr.awaitHealthy()
	source.write("live=1")
	dr.awaitHealthy()
	eventually(t, "all replicas are in sync", func() bool { return len(dr.partitionOf("t").ISR) == 3 })
	for _, id := range dr.IDs() {
		eventually(t, "the replica has the new copy", func() bool {
			segment, _ := vfs.ReadFile(dr.Disk(id), dr.firstSegment(id, "t-0"))
			return slices.Equal(valuesOf(recordsOf(t, segment)), []string{"first=1", "kept=1", "j=2", "z=1", "live=1"})
		})
	}
	ok(t, dr.Stop(dr.leaderOf("t")))
	dr.awaitHealthy()
	dr.sameAs(source.endpoint, "t", 1)
}

func TestARepairThatHasNoRoomForBothCopiesIsACause(t *testing.T) {
	source, dr := startCompacted(t, 1)
	dr.memory(1).SetCapacity(10 << 20)
	for i := range 50 {
		source.write(fmt.Sprint("large", i, "=", strings.Repeat("v", 100_000)))
	}
	dr.AwaitCaughtUp(t)
	dr.pause()
	source.write("k=", "z=1")
	eventually(t, "the tombstone is dropped", func() bool {
		source.Compact()
		return len(recordsOf(t, source.read("t", 0).batches)) == 54
	})
	dr.resume(admin.ResumeOptions{})
	refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseDisk), "room for both copies")
	source.write("live=1")
	dr.AwaitCaughtUp(t)
	dr.memory(1).SetCapacity(60 << 20)
	dr.awaitHealthy()
	dr.sameAs(source.endpoint, "t", 1)
}

func TestAFailbackThatMustStartAfreshKeepsTheOldCopyUntilTheNewIsWhole(t *testing.T) {
	source, dr := startCompacted(t, 1, "log.cleaner.backoff.ms=10")
	drillUntilCompacted(dr)
	release := source.holdUpNewCopies()
	refused(t, errOf(dr.add(source.endpoint, admin.AddOptions{Truncate: true, Timeout: runsOut})), "not yet mirroring")
	_ = dr.awaitCause(admin.Preparing, mirrormsg.CauseRepairing)
	if served := valuesOf(recordsOf(t, dr.read("t", 0).batches)); !slices.Contains(served, "kept=1") {
		t.Fatalf("only %q are served", served)
	}
	release()
	dr.awaitHealthy()
	dr.holds("first=1", "k=1", "j=1", "kept=1")
	equal(t, "the drill's write is saved", slices.Contains(dr.saved(), "k=drill"), true)
}

func TestAFailbackFetchesTheHeadThatOnlyTheOtherSideHolds(t *testing.T) {
	home, dr := startTwo(t)
	home.write(numbered(10)...)
	dr.follow(home.endpoint)
	dr.FailOver(t, "dr", "t")
	dr.write("10")
	home.trimTo(7)
	home.failBack(dr.endpoint)
	home.mustPromote()
	home.holds(numbered(11)...)
}

func TestDamageThatTheSourceHasCompactedAwayIsRepairedByANewCopy(t *testing.T) {
	source, dr := startCompacted(t, 1)
	ok(t, source.set("t", "delete.retention.ms", "86400000"))
	dr.awaitSetting("t", "cleanup.policy", "compact")
	ok(t, dr.Stop(1))
	source.write("k=2", "z=1")
	source.Compact()
	dr.flip(1, "t-0", 45)
	ok(t, dr.Restart(1))
	dr.verifyDifferences()
	dr.awaitHealthy()
	dr.sameAs(source.endpoint, "t", 1)
	equal(t, "differences", len(dr.verifyDifferences()), 0)
}

func TestPromoteFindsDamageThatNobodyHasRead(t *testing.T) {
	source, dr := startPair(t)
	source.write(numbered(20)...)
	dr.follow(source.endpoint)
	dr.flip(1, "t-0", 50)
	dr.mustPromote()
	dr.holds(numbered(20)...)
}

func TestDamageStaysNamedAfterAFailover(t *testing.T) {
	source, dr := startPair(t)
	source.write(numbered(20)...)
	dr.follow(source.endpoint)
	dr.CutLink(source.addrs...)
	ok(t, dr.Stop(1))
	dr.flip(1, "t-0", 100)
	ok(t, dr.Restart(1))
	refused(t, errors.New(fmt.Sprint(dr.FailOver(t, "dr", "t").Warnings)), "t-0 are damaged")
	_ = dr.awaitCause(admin.Stopped, mirrormsg.CauseDamaged)
}

func TestWhatWouldStopAFailoverIsACause(t *testing.T) {
	t.Run("damaged mirror states", func(t *testing.T) {
		t.Parallel()
		source := startFake(t, kfake.SeedTopics(1, "t"))
		dr := startNode(t, 1, "mirror.topic.num.partitions=1")
		dr.follow(source.endpoint)
		dr.flip(1, "__mirror_state-0", 50)
		found := dr.verifyDifferences()
		if len(found) != 1 || found[0].Topic != "__mirror_state" {
			t.Fatalf("verify finds %+v", found)
		}
		refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseCannotFailOver), "__mirror_state-0", "docs/storage.md")
	})
	t.Run("no quorum", func(t *testing.T) {
		t.Parallel()
		source := startFake(t, kfake.SeedTopics(1, "t"))
		dr := startNode(t, 3)
		dr.follow(source.endpoint)
		replicas := dr.partitionOf("t").Replicas
		ok(t, errors.Join(dr.Kill(replicas[1]), dr.Kill(replicas[2])))
		refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseCannotFailOver), "controller")
	})
	t.Run("too few replicas", func(t *testing.T) {
		t.Parallel()
		source := startFake(t, kfake.SeedTopics(1, "t"))
		dr := startNode(t, 3, "min.insync.replicas=3")
		dr.follow(source.endpoint)
		ok(t, dr.Stop(dr.partitionOf("t").Replicas[1]))
		refused(t, dr.awaitCause(admin.Mirroring, mirrormsg.CauseReplicas), "min.insync.replicas is 3")
		refused(t, errors.New(fmt.Sprint(dr.mustPromote().Warnings)), "acks=all")
	})
}

func TestARepairThatADrillInterruptsBeginsAgain(t *testing.T) {
	source, dr := startCompacted(t, 1)
	dr.pause()
	source.deleteKForGood()
	release := source.holdUpNewCopies()
	dr.resume(admin.ResumeOptions{})
	_ = dr.awaitCause(admin.Mirroring, mirrormsg.CauseRepairing)
	dr.FailOver(t, "dr", "t")
	release()
	must(dr.add(source.endpoint, admin.AddOptions{}))(t)
	dr.mustPromote()
	dr.holds("first=1", "kept=1", "j=2", "z=1")
}

func TestACrashJustAfterAGapWasFetchedDoesNotHideIt(t *testing.T) {
	source, dr := startCompacted(t, 1)
	dr.CutLink(source.addrs...)
	_ = dr.awaitCause(admin.Mirroring, mirrormsg.CauseUnreachable)
	source.deleteKForGood()
	eventually(t, "the outage is on record", func() bool { return dr.stateOfT().States[0].SourceOffset > 0 })
	held, release := dr.holdWrites(1, "__mirror_state")
	defer release()
	dr.HealLinks()
	<-held
	segment := must(vfs.ReadFile(dr.Disk(1), dr.firstSegment(1, "t-0")))(t)
	equal(t, "what a crash would leave while the cause is not stored", valuesOf(recordsOf(t, segment)),
		[]string{"first=1", "k=1", "j=1", "kept=1"})
	release()
	dr.awaitHealthy()
	dr.holds("first=1", "kept=1", "j=2", "z=1")
}

func TestBatchesThatWaitForTheirCauseToBeStoredAreStillCopied(t *testing.T) {
	source, dr := startCompacted(t, 1)
	dr.FailOver(t, "dr", "t")
	source.deleteKForGood()
	source.holdUpNewCopies()
	must(dr.add(source.endpoint, admin.AddOptions{}))(t) // After a comparison, the first fetch does not confirm the last batch.
	_ = dr.awaitCause(admin.Mirroring, mirrormsg.CauseStale)
	source.write("live=1")
	dr.AwaitCaughtUp(t)
	dr.holds("first=1", "k=1", "j=1", "kept=1", "j=2", "z=1", "live=1")
}
