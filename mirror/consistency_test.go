package mirror_test

// These tests kill a source under transactional applications while one topic lags, fail over, and audit what is left.

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/internal/workload"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
	"github.com/kmirror/kmirror/storage/vfs"
)

var everyKill = flag.Bool("every-kill", false, "kill a leader at each of its disk operations in a rollback, and not at a few")

var allTopics = []string{".*"}

// A disaster is a source under load, and its standby.
type disaster struct {
	t          *testing.T
	estate     workload.Estate
	source, dr *node
	stop       func() error
}

func startDisaster(t *testing.T, estate workload.Estate, brokers int) *disaster {
	estate.Pause = 20 * time.Millisecond
	d := &disaster{t: t, estate: estate}
	d.source = startNode(t, 1, "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
		"allow.everyone.if.no.acl.found=true")
	d.dr = startNode(t, brokers, "mirror.metadata.refresh.interval.ms=200", "log.cleaner.backoff.ms=50")
	ok(t, estate.Create(t.Context(), d.source.addrs, 1))
	d.dr.mirrorWith(d.source.endpoint, estate.Topics(), "mirror.acl.include=")
	if estate.OlderFlow { // Marks are then so far apart that none falls between two transactions of every producer.
		d.dr.alter("replica.fetch.wait.max.ms=250")
	}
	return d
}

// mirrorWith creates a mirror with some settings, and adds topics to it.
func (n *node) mirrorWith(source *endpoint, topics []string, pairs ...string) {
	n.t.Helper()
	pairs = append(pairs, "bootstrap.servers="+strings.Join(source.addrs, ","))
	must(n.Admin.Create(n.t.Context(), "dr", settings(pairs...), admin.CreateOptions{}))(n.t)
	must(n.Admin.Add(n.t.Context(), "dr", topics, admin.AddOptions{ReplicationFactor: n.Replicas()}))(n.t)
}

func (d *disaster) run() {
	d.stop = d.estate.Start(d.t.Context(), d.source.addrs)
	d.t.Cleanup(func() { _ = d.stop() }) // The applications fail once their cluster is gone.
}

func (n *node) plan() admin.Plan {
	n.t.Helper()
	if plans := must(n.Admin.Describe(n.t.Context(), "dr"))(n.t).Plans; len(plans) > 0 {
		return plans[0]
	}
	return admin.Plan{}
}

func (n *node) awaitGuarantee(want string) {
	n.t.Helper()
	eventually(n.t, "the guarantee "+want, func() bool {
		plan := n.plan()
		return plan.Guarantee == want && len(plan.Joining) == 0
	})
}

func aclsOn(topics ...string) *kadm.ACLBuilder {
	return kadm.NewACLs().Topics(topics...).ResourcePatternType(kadm.ACLPatternLiteral)
}

// denyReading leaves topics open to all else.
func (e *endpoint) denyReading(topics ...string) {
	must(e.adm.CreateACLs(e.t.Context(), aclsOn(topics...).Allow("User:ANONYMOUS").Operations(kadm.OpAll)))(e.t)
	must(e.adm.CreateACLs(e.t.Context(), aclsOn(topics...).Deny("User:ANONYMOUS").Operations(kadm.OpRead)))(e.t)
}

// returnSource starts the source again, without the denials and without the dead copier's membership.
func (d *disaster) returnSource() {
	ctx := d.t.Context()
	ok(d.t, d.source.Restart(1))
	must(d.source.adm.DeleteACLs(ctx, aclsOn(workload.Credits, workload.CopyB).Deny().DenyHosts().Operations(kadm.OpRead)))(d.t)
	leave := &kmsg.LeaveGroupRequest{Group: d.estate.Group()}
	for _, member := range must(d.source.adm.DescribeGroups(ctx, leave.Group))(d.t)[leave.Group].Members {
		leave.Members = append(leave.Members, kmsg.LeaveGroupRequestMember{MemberID: member.MemberID})
	}
	must(leave.RequestWith(ctx, d.source.kafka))(d.t)
}

func (e *endpoint) endOf(topic string) (sum int64) {
	ends, _ := e.adm.ListEndOffsets(e.t.Context(), topic)
	for _, end := range ends[topic] {
		sum += end.Offset
	}
	return sum
}

// strike lets the applications work under a guarantee, holds two topics back until the others are well ahead, and kills the source.
func (d *disaster) strike(guarantee string) {
	d.t.Helper()
	d.run()
	eventually(d.t, "the applications work", func() bool { return d.dr.endOf(workload.CopyB) > 40 })
	d.dr.AwaitCaughtUp(d.t)
	d.dr.awaitGuarantee(guarantee)
	d.source.denyReading(workload.Credits, workload.CopyB)
	d.dr.Await(d.t, func(p admin.Partition) bool { return len(p.Causes) > 0 && p.Causes[0].Kind == mirrormsg.CauseDenied },
		workload.Credits, workload.CopyB)
	eventually(d.t, "the others are ahead", func() bool {
		return d.dr.endOf(workload.Debits) > d.dr.endOf(workload.Credits)+80 && d.dr.endOf(workload.CopyA) > d.dr.endOf(workload.CopyB)+20
	})
	ok(d.t, d.source.Kill(1))
	_ = d.stop()
}

func (d *disaster) audit(cluster *node) workload.Audit {
	d.t.Helper()
	ctx, cancel := context.WithTimeout(d.t.Context(), time.Minute)
	defer cancel()
	audit := must(d.estate.Audit(ctx, cluster.addrs))(d.t)
	if audit.Transfers == 0 {
		d.t.Error("no transfer is left")
	}
	return audit
}

func (d *disaster) wantFlawless(cluster *node) {
	d.t.Helper()
	audit := d.audit(cluster)
	equal(d.t, "audit", audit, workload.Audit{Transfers: audit.Transfers})
}

// summed returns the guarantees in a result's receipts, each once, and the records rolled back.
func summed(result admin.Result) (guarantees []string, rolledBack int64) {
	for _, topic := range result.Topics {
		for _, r := range topic.Receipts {
			guarantees = append(guarantees, r.Guarantee)
			rolledBack += r.RolledBackRecords
		}
	}
	slices.Sort(guarantees)
	return slices.Compact(guarantees), rolledBack
}

func wantRollback(t *testing.T, result admin.Result, guarantee string) {
	t.Helper()
	guarantees, rolledBack := summed(result)
	equal(t, fmt.Sprint("guarantees, with the warnings ", result.Warnings), guarantees, []string{guarantee})
	if rolledBack == 0 {
		t.Error("nothing was rolled back")
	}
}

func wantLine(t *testing.T, lines []string, words string) {
	t.Helper()
	if !slices.ContainsFunc(lines, func(line string) bool { return strings.Contains(line, words) }) {
		t.Errorf("no line of %q says %q", lines, words)
	}
}

func TestAPartialFailoverAndTheRestKeepTransactionsWholeAndFailBack(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	d := startDisaster(t, workload.Estate{}, 3)
	d.strike(admin.GuaranteeExactlyOnce)
	ends := must(d.dr.adm.ListEndOffsets(ctx, workload.Debits))(t)

	dryRun := must(d.dr.Admin.Remove(ctx, "dr", []string{workload.Debits}, admin.RemoveOptions{DryRun: true}))(t)
	wantLine(t, dryRun.Warnings, "transactions tie debits to ")
	first := d.dr.FailOver(t, "dr", workload.Debits)
	wantRollback(t, first, admin.GuaranteeExactlyOnce)
	equal(t, "the dry run's receipts", dryRun.Topics[0].Receipts, first.Topics[0].Receipts)
	wantRollback(t, d.dr.FailOver(t, "dr", allTopics...), admin.GuaranteeExactlyOnce)

	for _, r := range first.Topics[0].Receipts {
		for _, record := range recordsAfter(d.dr.endpoint, workload.Debits, r.Partition, r.LastMirroredOffset) {
			if record < ends[workload.Debits][r.Partition].Offset {
				t.Errorf("offset %d of partition %d is used twice", record, r.Partition)
			}
		}
	}
	if _, rolledBack := summed(first); int64(len(d.dr.saved())) < rolledBack {
		t.Errorf("%d records are saved, and %d were rolled back", len(d.dr.saved()), rolledBack)
	}
	d.wantFlawless(d.dr)

	d.returnSource()
	d.source.Mirror(t, "dr", d.dr.addrs)
	must(d.source.Admin.Add(ctx, "dr", d.estate.Topics(), admin.AddOptions{Truncate: true}))(t)
	d.source.AwaitCaughtUp(t)
	must(d.source.Admin.Promote(ctx, "dr", allTopics, admin.PromoteOptions{QuietPeriod: 50 * time.Millisecond}))(t)
	must(d.dr.Admin.Add(ctx, "dr", d.estate.Topics(), admin.AddOptions{}))(t)
	d.dr.AwaitCaughtUp(t)
	equal(t, "differences", must(d.dr.Admin.Verify(ctx, "dr", allTopics, admin.VerifyOptions{}))(t).Differences, []admin.Difference{})
	d.wantFlawless(d.source)
}

// recordsAfter returns the first offset of each batch beyond one that has records or a marker.
func recordsAfter(e *endpoint, topic string, partition int32, offset int64) (offsets []int64) {
	for b := range batch.All(e.read(topic, partition).batches) {
		if b.BaseOffset() > offset && b.Count() > 0 {
			offsets = append(offsets, b.BaseOffset())
		}
	}
	return offsets
}

func TestARollbackSurvivesAKillAtAnyStep(t *testing.T) {
	t.Parallel()
	// failOver reports whether the leader of a partition that is cut got as far as its n-th disk operation for that, and died there.
	failOver := func(t *testing.T, n int32) bool {
		d := startDisaster(t, workload.Estate{}, 3)
		d.strike(admin.GuaranteeExactlyOnce)
		victim := d.dr.leaderOf(workload.Debits)
		reached := make(chan struct{})
		release := make(chan struct{})
		var operations atomic.Int32
		d.dr.Disk(victim).Inject(func(op vfs.Op, path string) error {
			changes := op == vfs.OpWrite || op == vfs.OpRename || op == vfs.OpTruncate || op == vfs.OpSync
			if changes && (strings.Contains(path, "debits-0") || strings.Contains(path, "__mirror_state")) && operations.Add(1) == n {
				close(reached)
				<-release
			}
			return nil
		})
		done := make(chan struct{})
		died := false
		var dying sync.WaitGroup
		dying.Go(func() {
			select {
			case <-reached:
				died = true
				d.dr.Isolate(victim)
				close(release)
				_ = d.dr.Kill(victim)
			case <-done:
				close(release)
			}
		})
		result, err := d.dr.Admin.Remove(t.Context(), "dr", allTopics, admin.RemoveOptions{})
		close(done)
		dying.Wait()
		ok(t, err)
		wantRollback(t, result, admin.GuaranteeExactlyOnce)
		if died {
			d.dr.Rejoin(victim)
			ok(t, d.dr.Restart(victim))
		}
		d.wantFlawless(d.dr)
		return died
	}
	if !*everyKill {
		equal(t, "the leader died", failOver(t, 8), true)
		return
	}
	for n, died := int32(1), true; died; n++ {
		t.Run(fmt.Sprint(n), func(t *testing.T) { died = failOver(t, n) })
	}
}

func TestTheOlderFlowIsKeptWholeEvenAfterTheStandbyRestarts(t *testing.T) {
	t.Parallel()
	d := startDisaster(t, workload.Estate{OlderFlow: true}, 1)
	d.strike(admin.GuaranteeExactlyOnce)
	d.dr.restart()
	wantRollback(t, d.dr.FailOver(t, "dr", allTopics...), admin.GuaranteeExactlyOnce)
	d.wantFlawless(d.dr)
}

func TestNothingIsClaimedForWhatAFailoverOrAClientHasPartedFromThePlan(t *testing.T) {
	t.Parallel()
	d := startDisaster(t, workload.Estate{}, 1)
	d.run()
	dryRun := func(topics ...string) admin.Result {
		return must(d.dr.Admin.Remove(t.Context(), "dr", topics, admin.RemoveOptions{DryRun: true}))(t)
	}
	awaitWarning := func(words string, topics ...string) {
		t.Helper()
		eventually(t, words, func() bool { return strings.Contains(fmt.Sprint(dryRun(topics...).Warnings), words) })
	}
	awaitWarning("tie copy-a, copy-b to credits, debits, totals", workload.CopyA, workload.CopyB) // Only offsets tie those.

	d.source.create("unmirrored", 1)
	producer := d.source.client(kgo.TransactionalID("other"))
	ok(t, producer.BeginTransaction())
	records := []*kgo.Record{{Topic: workload.Totals, Key: []byte("k")}, {Topic: "unmirrored"}}
	ok(t, producer.ProduceSync(t.Context(), records...).FirstErr())
	d.dr.awaitGuarantee(admin.GuaranteeExactlyOnce)
	ok(t, producer.EndTransaction(t.Context(), kgo.TryCommit))
	awaitWarning("also written to unmirrored", workload.Totals)

	d.dr.commitAt("smoke test", workload.Debits, 0, -1)
	awaitWarning("group(s) smoke test have offsets that were committed here", workload.Debits)

	d.dr.FailOver(t, "dr", workload.CopyA, workload.CopyB)
	awaitWarning("tie debits to topics that failed over earlier", workload.Debits)
	guarantees, _ := summed(dryRun(workload.Debits))
	equal(t, "guarantees", guarantees, []string{admin.GuaranteeNone})
	equal(t, "not covered", d.dr.plan().Uncovered, []string{workload.Credits, workload.Debits, workload.Totals})
}

func TestConsistencyNoneKeepsAllThatWasCopied(t *testing.T) {
	t.Parallel()
	d := startDisaster(t, workload.Estate{}, 1)
	d.strike(admin.GuaranteeExactlyOnce)
	guarantees, rolledBack := summed(must(d.dr.Admin.Remove(t.Context(), "dr", allTopics, admin.RemoveOptions{Consistency: "none"}))(t))
	equal(t, "guarantees", guarantees, []string{admin.GuaranteeNone})
	equal(t, "rolled back", rolledBack, 0)
	if audit := d.audit(d.dr); audit.Torn == 0 || audit.Skipped > 0 {
		t.Errorf("%+v: want transfers that are torn, and none skipped", audit)
	}
}

func TestWithoutTheGrantsLessIsPromisedAndThatHolds(t *testing.T) {
	for name, olderFlow := range map[string]bool{"KIP-890": false, "the older flow": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := startDisaster(t, workload.Estate{OlderFlow: olderFlow}, 1)
			d.source.denyReading("__consumer_offsets", "__transaction_state")
			if olderFlow {
				d.strike(admin.GuaranteeAtLeastOnce)
				wantLine(t, d.dr.plan().Notes, "READ on the source's __transaction_state")
			} else {
				d.strike(admin.GuaranteeWholeTransactions)
			}
			wantLine(t, d.dr.plan().Notes, "READ on the source's __consumer_offsets")
			result := d.dr.FailOver(t, "dr", allTopics...)
			wantLine(t, result.Warnings, "every group may repeat")
			audit := d.audit(d.dr)
			equal(t, "skipped", audit.Skipped, 0)
			if guarantees, _ := summed(result); !olderFlow || !slices.Contains(guarantees, admin.GuaranteeAtLeastOnce) {
				equal(t, "guarantees", guarantees, []string{admin.GuaranteeWholeTransactions})
				equal(t, "torn", audit.Torn, 0)
			} else {
				wantLine(t, result.Warnings, "the transactions of producer(s) ")
			}
		})
	}
}
