package mirror_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kmirror/kmirror/internal/workload"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

func (e *endpoint) commitInT(group string, offset int64) {
	e.t.Helper()
	ok(e.t, e.adm.CommitAllOffsets(e.t.Context(), group, kadm.Offsets{"t": {0: {Topic: "t", At: offset, LeaderEpoch: -1}}}))
}

func (e *endpoint) offsetInT(group string) int64 {
	e.t.Helper()
	offset, _ := must(e.adm.FetchOffsets(e.t.Context(), group))(e.t).Lookup("t", 0)
	return offset.At
}

func TestASwapTakesOffsetsAndNewTopicsAlongAndBack(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 1)
	equal(t, "topics of a dry run", len(must(b.swap(admin.ReverseOptions{DryRun: true}))(t).Topics), 1)
	a.write("second", "third")
	a.commitInT("app", 1)
	equal(t, "history after a dry run", append(a.lastActions(1), b.lastActions(1)...), []string{"create", "add"})

	closed := a.setTrap(mirrormsg.SwapDrain, true)
	outcome := b.swapUntil(t.Context(), closed, admin.ReverseOptions{})
	refused(t, a.tryWrite("late"), "read-only while a swap moves it")
	refused(t, b.tryWrite("early"), "read-only while mirror")
	a.wantSwapCause("unfinished swap, since")
	b.wantSwapCause("--reverse-undo")
	refused(t, errOf(a.Admin.Delete(t.Context(), "dr")), "unfinished swap")
	a.create("t-early", 1)
	a.writeOne("t-early")
	a.commitInT("app", 2)
	closed.release()
	ok(t, <-outcome)
	wantRoles(t, b, a)
	equal(t, "offset on the new primary", b.offsetInT("app"), 2)
	b.writeOne("t-early")
	a.AwaitCaughtUp(t, "t-early")
	equal(t, "history", append(a.lastActions(2), b.lastActions(1)...), []string{"reverse", "add", "reverse"})
	for _, r := range must(b.swap(admin.ReverseOptions{}))(t).Topics {
		equal(t, "a second run leaves "+r.Topic+" unchanged", r.Unchanged, true)
	}

	// A consumer commits on the old primary before it comes over. One that has come further there is not overruled.
	a.commitInT("app", 3)
	refused(t, errOf(a.swap(admin.ReverseOptions{DryRun: true})), `group "app" has moved here`)
	b.commitInT("app", 4)
	b.create("t-late", 1)
	b.writeOne("t-late")
	equal(t, "topics", len(must(a.swap(admin.ReverseOptions{Pause: true}))(t).Topics), 3)
	equal(t, "offset back home", a.offsetInT("app"), 4)
	a.write("while paused")
	b.Await(t, func(p admin.Partition) bool { return p.State == admin.Paused })
	refused(t, b.tryWrite("refused"), "read-only while mirror")
	b.holds("first", "second", "third", "probe")
	b.resume(admin.ResumeOptions{})
	wantRoles(t, a, b)
	a.writeOne("t-late")
}

func TestASwapLetsTransactionsEndOrAbortsThem(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 1)
	begin := func(id string) *kgo.Client {
		client := a.client(kgo.TransactionalID(id), kgo.TransactionTimeout(10*time.Minute), kgo.MaxVersions(kversion.V3_5_0()))
		ok(t, client.BeginTransaction())
		ok(t, client.ProduceSync(t.Context(), recordOf(id)).FirstErr())
		return client
	}
	prompt := begin("prompt")
	begin("idle")
	// This one joins the partition after the logs have been compared, and writes nothing.
	late := must((&kmsg.InitProducerIDRequest{
		TransactionalID: new("late"), TransactionTimeoutMillis: 600_000, ProducerID: -1, ProducerEpoch: -1,
	}).RequestWith(t.Context(), a.kafka))(t)
	older := a.client(kgo.MaxVersions(kversion.V3_5_0()))

	closed := a.setTrap(mirrormsg.SwapClose, true)
	outcome := b.swapUntil(t.Context(), closed, admin.ReverseOptions{})
	ok(t, prompt.EndTransaction(t.Context(), kgo.TryCommit))
	decided := a.setTrap(mirrormsg.SwapHandOver, true)
	closed.release()
	<-decided.sprung
	end := a.read("t", 0).end
	joined := must((&kmsg.AddPartitionsToTxnRequest{
		TransactionalID: "late", ProducerID: late.ProducerID, ProducerEpoch: late.ProducerEpoch,
		Topics: []kmsg.AddPartitionsToTxnRequestTopic{{Topic: "t", Partitions: []int32{0}}},
	}).RequestWith(t.Context(), older))(t)
	ok(t, kerr.ErrorForCode(joined.Topics[0].Partitions[0].ErrorCode))
	must((&kmsg.EndTxnRequest{
		TransactionalID: "late", ProducerID: late.ProducerID, ProducerEpoch: late.ProducerEpoch,
	}).RequestWith(t.Context(), older))(t)
	eventually(t, "the late transaction to end", func() bool {
		return must(a.adm.DescribeTransactions(t.Context(), "late"))(t)["late"].State == "CompleteAbort"
	})
	equal(t, "the end of a log that has been handed over", a.read("t", 0).end, end)
	decided.release()
	ok(t, <-outcome)

	wantRoles(t, b, a)
	var values []string
	for _, r := range must(workload.ReadCommitted(t.Context(), b.addrs, "t"))(t)["t"] {
		values = append(values, string(r.Value))
	}
	equal(t, "committed values", values, []string{"first", "prompt", "probe"})
	events := must(b.Admin.History(t.Context(), "dr"))(t)
	refused(t, errors.New(strings.Join(events[len(events)-1].Notes, "; ")), "have been aborted: idle")
}

func TestAnUndecidedSwapIsUndone(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 1)
	undo := func(n *side) error { return errOf(n.Admin.UndoReverse(t.Context(), "dr", admin.UndoReverseOptions{})) }
	for name, interrupt := range map[string]func(){
		"on the standby": func() { ok(t, undo(b)) },
		"on the primary": func() { ok(t, undo(a)) },
		"by a failover on the primary": func() {
			equal(t, "topics", len(a.FailOver(t, "dr", ".*").Topics), 1)
		},
	} {
		drained := a.setTrap(mirrormsg.SwapHandOver, false)
		outcome := b.swapUntil(t.Context(), drained, admin.ReverseOptions{})
		interrupt()
		ok(t, a.tryWrite(name))
		drained.release()
		refused(t, <-outcome, "not swapped, and the source takes writes again")
		wantRoles(t, a, b)
	}

	// The standby settles it when it is back, and the primary does if it is not.
	ctx, hangUp := context.WithCancel(t.Context())
	closed := a.setTrap(mirrormsg.SwapClose, true)
	outcome := b.swapUntil(ctx, closed, admin.ReverseOptions{Timeout: 10 * time.Minute})
	ok(t, b.Kill(1))
	hangUp()
	<-outcome
	ok(t, b.Restart(1))
	eventually(t, "the standby to undo the swap", func() bool { return a.tryWrite("after a restart") == nil })
	wantRoles(t, a, b)

	topic := must(a.adm.ListTopics(t.Context(), "t"))(t)["t"]
	resp := must(a.Request(t.Context(), 1, &mirrormsg.AddTopicsToMirrorRequest{Swap: mirrormsg.SwapStep{
		Step:        mirrormsg.SwapClose,
		ClusterID:   must(b.adm.BrokerMetadata(t.Context()))(t).Cluster,
		ID:          1,
		Topics:      []mirrormsg.SwapTopic{{Topic: "t", TopicID: topic.ID}},
		LeaseMillis: 1,
	}}))(t)
	ok(t, resp.(*mirrormsg.AddTopicsToMirrorResponse).Err())
	eventually(t, "the lease to end", func() bool { return a.tryWrite("after the lease") == nil })
	wantRoles(t, a, b)
}

func TestADecidedSwapIsOnlyFinished(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 1)
	ctx, hangUp := context.WithCancel(t.Context())
	outcome := b.swapUntil(ctx, a.setTrap(mirrormsg.SwapHandOver, true), admin.ReverseOptions{})
	for _, n := range []*side{a, b} {
		refused(t, errOf(n.Admin.UndoReverse(t.Context(), "dr", admin.UndoReverseOptions{})), "too late")
	}
	ok(t, b.Kill(1))
	hangUp()
	<-outcome
	a.restart()
	refused(t, a.tryWrite("refused"), "read-only while a swap moves it")
	a.wantSwapCause("has been handed over")

	a.CutLink(b.addrs...)
	ok(t, b.Restart(1))
	eventually(t, "the standby to take writes by itself", func() bool { return b.tryWrite("on the standby") == nil })
	b.wantSwapCause("the source does not follow yet")
	refused(t, a.tryWrite("refused"), "read-only while a swap moves it")
	a.HealLinks()
	must(b.swap(admin.ReverseOptions{}))(t)
	wantRoles(t, b, a)

	// If the standby is lost for good, a failover opens the primary. The standby then stays one.
	ctx, hangUp = context.WithCancel(t.Context())
	outcome = a.swapUntil(ctx, b.setTrap(mirrormsg.SwapHandOver, true), admin.ReverseOptions{})
	ok(t, a.Kill(1))
	hangUp()
	<-outcome
	refused(t, errors.New(strings.Join(b.FailOver(t, "dr", "t").Warnings, "; ")), "may have taken writes since")
	ok(t, a.Restart(1))
	wantRoles(t, b, a)
}

func TestASwapIsRefusedBeforeAnythingChanges(t *testing.T) {
	t.Parallel()
	kafka := startFake(t)
	kafka.create("t", 1)
	a := startNode(t, 1)
	a.follow(kafka.endpoint)
	refused(t, errOf(a.swap(admin.ReverseOptions{})), "not a kmirror cluster", "--promote")

	b := startNode(t, 1)
	b.follow(a.endpoint)
	refused(t, errOf(b.swap(admin.ReverseOptions{})), "no mirror of this cluster")
	a.Mirror(t, "back", b.addrs)
	refused(t, errOf(b.swap(admin.ReverseOptions{})), "itself a copy")
	refused(t, errOf(a.Admin.Reverse(t.Context(), "back", topicT, admin.ReverseOptions{})), "run on the standby")

	a.FailOver(t, "dr", "t")
	a.CutLink(b.addrs...)
	refused(t, errOf(b.swap(admin.ReverseOptions{})), `mirror "back" could not follow`)
	a.HealLinks()
	b.pause()
	refused(t, errOf(b.swap(admin.ReverseOptions{})), "paused")
	b.FailOver(t, "dr", "t")
	refused(t, errOf(b.swap(admin.ReverseOptions{})), "both may take writes")
	a.write("still the primary")
	equal(t, "the primary's history", len(must(a.Admin.History(t.Context(), "back"))(t)), 1)
}

func TestAPrimaryIsNotClosedForAStandbyThatIsFarBehind(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 1)
	b.pause()
	b.alter("mirror.throttled.rate=1024", "replica.fetch.max.bytes=1024")
	for range 20 {
		a.write(strings.Repeat("x", 100_000))
	}
	b.resume(admin.ResumeOptions{})
	refused(t, errOf(b.swap(admin.ReverseOptions{Timeout: time.Second}))) // Wherever the time runs out.
	equal(t, "the primary's history", a.lastActions(2), []string{"create"})
}

func TestAPrimaryHandsOverOnlyWhatTheStandbyHolds(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 1)
	drained := a.setTrap(mirrormsg.SwapHandOver, false)
	outcome := b.swapUntil(t.Context(), drained, admin.ReverseOptions{})
	must(a.adm.CreatePartitions(t.Context(), 1, "t"))(t)
	drained.release()
	ok(t, <-outcome)
	b.fill("t", 1, "new", 1)
	wantRoles(t, b, a)
	a.sameAs(b.endpoint, "t", 2)
}

func TestASwapLosesNothingToAStartOffset(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 2)
	a.alter("mirror.start.offset.spec=latest")
	following := a.setTrap(mirrormsg.SwapFollow, false)
	outcome := b.swapUntil(t.Context(), following, admin.ReverseOptions{})
	b.fill("t", 1, "in a partition that was empty", 1)
	following.release()
	ok(t, <-outcome)
	wantRoles(t, b, a)
	a.sameAs(b.endpoint, "t", 2)
	described := must(b.Request(t.Context(), 1, new(mirrormsg.DescribeMirrorsRequest)))(t).(*mirrormsg.DescribeMirrorsResponse)
	equal(t, "swapped", described.Mirrors[0].Topics[0].Swapped, true)

	b.create("tail", 1)
	b.fill("tail", 0, "old", 2)
	must(a.Admin.Add(t.Context(), "dr", []string{"tail"}, admin.AddOptions{}))(t)
	refused(t, errOf(a.swap(admin.ReverseOptions{})), "starts at offset 2 here and at 0 on the source")
}

func TestASwapNamesTheGrantsThatItLacks(t *testing.T) {
	t.Parallel()
	a := startGuarded(t, "SASL_PLAINTEXT", encoderSecret)
	b := startGuarded(t, "SASL_PLAINTEXT", encoderSecret)
	must(b.adm.DeleteTopic(t.Context(), "t"))(t)
	a.grant(kadm.NewACLs().Topics("t"), kadm.OpRead, kadm.OpDescribeConfigs)
	a.grant(kadm.NewACLs().Clusters(), kadm.OpDescribe)
	must(b.Admin.Create(t.Context(), "dr", a.login("mirror.acl.include="), admin.CreateOptions{}))(t)
	must(a.Admin.Create(t.Context(), "dr", b.login("mirror.acl.include="), admin.CreateOptions{}))(t)
	must(b.Admin.Add(t.Context(), "dr", topicT, admin.AddOptions{}))(t)
	a.write("first")

	refused(t, errOf(b.swap(admin.ReverseOptions{})), "ALTER on the source's cluster", "User:dr")
	a.grant(kadm.NewACLs().Clusters(), kadm.OpAlter)
	b.grant(kadm.NewACLs().Topics("t"), kadm.OpDescribe, kadm.OpDescribeConfigs)
	refused(t, errOf(b.swap(admin.ReverseOptions{})), "User:dr lacks DESCRIBE")
	b.grant(kadm.NewACLs().Clusters(), kadm.OpDescribe)
	refused(t, errOf(b.swap(admin.ReverseOptions{})), "lacks READ on t")
	b.grant(kadm.NewACLs().Topics("t"), kadm.OpRead)
	must(b.swap(admin.ReverseOptions{}))(t)
	wantRoles(t, &side{node: b.node}, &side{node: a.node})
}

func TestASwapAndAPushRestrictATopicTogether(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 1)
	target := startNode(t, 1)
	file := settings("bootstrap.servers="+target.addrs[0], "mirror.direction=push")
	must(a.Admin.Create(t.Context(), "out", file, admin.CreateOptions{}))(t)
	must(a.Admin.Add(t.Context(), "out", topicT, admin.AddOptions{}))(t)

	closed := a.setTrap(mirrormsg.SwapClose, true)
	outcome := b.swapUntil(t.Context(), closed, admin.ReverseOptions{})
	refused(t, errOf(a.Admin.Promote(t.Context(), "out", topicT, admin.PromoteOptions{})), "a swap is moving it")
	a.FailOver(t, "out", "t")
	must(a.Admin.Delete(t.Context(), "out"))(t)
	refused(t, a.tryWrite("refused"), "read-only while a swap moves it")
	closed.release()
	ok(t, <-outcome)
	wantRoles(t, b, a)
}

func TestATopicThatStaysOnTheOldPrimaryIsNamedUntilItIsSwapped(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 1)
	a.create("unselected", 1)
	a.alter("mirror.metadata.refresh.interval.ms=50")
	failedOver := a.setTrap(mirrormsg.SwapFollow, false)
	var swapped admin.Result
	outcome := make(chan error, 1)
	go func() {
		var err error
		swapped, err = b.swap(admin.ReverseOptions{})
		outcome <- err
	}()
	<-failedOver.sprung
	a.create("t-during", 1)
	failedOver.release()
	ok(t, <-outcome)
	mentions(t, swapped.Warnings, "1 topic(s) came too late for the swap", "t-during")

	a.create("t-after", 1)
	a.writeOne("t-after")
	a.awaitSyncCause("topics", "2 topic(s) take writes on this old primary", "t-after, t-during")

	must(b.Admin.Add(t.Context(), "dr", []string{"t-.*"}, admin.AddOptions{}))(t)
	a.awaitSync()
	equal(t, "topics of the next swap", len(must(b.swap(admin.ReverseOptions{}))(t).Topics), 3)
	b.writeOne("t-after")
}

func TestAFailoverInTheMiddleOfASwapSaysThatBothSidesTakeWrites(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 1)
	closed := a.setTrap(mirrormsg.SwapDrain, true)
	outcome := b.swapUntil(t.Context(), closed, admin.ReverseOptions{})
	mentions(t, b.FailOver(t, "dr", "t").Warnings, "a swap of t is unfinished", "keep clients from")
	closed.release()
	refused(t, <-outcome, "not swapped", "has failed over to this cluster meanwhile, so both take writes", "--add")
	ok(t, a.tryWrite("there"))
	ok(t, b.tryWrite("here"))
}

func TestReadinessMissesNoTopicThatIsHereAlready(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 1)
	third := startFake(t, kfake.SeedTopics(1, "shared"))
	for _, n := range []*side{a, b} {
		must(n.Admin.Create(t.Context(), "third", settings("bootstrap.servers="+third.addrs[0]), admin.CreateOptions{}))(t)
		must(n.Admin.Add(t.Context(), "third", []string{"shared"}, admin.AddOptions{}))(t)
	}
	b.create("ours", 1)
	b.create("moved", 1)
	must(a.Admin.Add(t.Context(), "dr", []string{"ours", "moved"}, admin.AddOptions{}))(t)
	a.FailOver(t, "dr", "moved")
	dryRun := must(b.Admin.Remove(t.Context(), "dr", topicT, admin.RemoveOptions{DryRun: true}))(t)
	mentions(t, dryRun.Warnings, "1 topic(s) of the source are in no mirror", ": moved")
}
