package mirror_test

// These tests cut or close a log while an open transaction holds a group's offset in it.

import (
	"errors"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kmirror/kmirror/mirror/admin"
)

// holdOffset opens a transaction, under the group's name, that has an offset in topic t. It returns the transaction's commit.
// The group has no members, as when its application has died.
func (e *endpoint) holdOffset(group string, offset int64) (commit func() error) {
	e.t.Helper()
	ctx := e.t.Context()
	olderFlow := kgo.MaxVersions(kversion.V3_6_0())
	client := e.client(kgo.TransactionalID(group), kgo.TransactionTimeout(15*time.Minute), olderFlow)
	id, epoch, err := client.ProducerID(ctx)
	ok(e.t, err)
	add := &kmsg.AddOffsetsToTxnRequest{TransactionalID: group, ProducerID: id, ProducerEpoch: epoch, Group: group}
	ok(e.t, kerr.ErrorForCode(must(add.RequestWith(ctx, client))(e.t).ErrorCode))
	write := &kmsg.TxnOffsetCommitRequest{
		TransactionalID: group, ProducerID: id, ProducerEpoch: epoch, Group: group, Generation: -1,
		Topics: []kmsg.TxnOffsetCommitRequestTopic{{Topic: "t", Partitions: []kmsg.TxnOffsetCommitRequestTopicPartition{{Offset: offset}}}},
	}
	ok(e.t, kerr.ErrorForCode(must(write.RequestWith(ctx, client))(e.t).Topics[0].Partitions[0].ErrorCode))
	return func() error {
		end := &kmsg.EndTxnRequest{TransactionalID: group, ProducerID: id, ProducerEpoch: epoch, Commit: true}
		return kerr.ErrorForCode(must(end.RequestWith(ctx, e.client(olderFlow)))(e.t).ErrorCode) // The broker may have restarted.
	}
}

func TestFailbackAbortsTheTransactionsThatHoldAnOffsetAndGroupsFollowTheSource(t *testing.T) {
	home, dr := startTwo(t)
	home.fill("t", 0, "shared", 100)
	dr.follow(home.endpoint)
	dr.FailOver(t, "dr", "t")
	home.fill("t", 0, "lost", 20)
	commits := map[string]func() error{}
	for group, held := range map[string]int64{"beyond": 101, "below": 95} {
		home.commitAt(group, "t", 90, -1)
		commits[group] = home.holdOffset(group, held)
		dr.commitAt(group, "t", 80, -1)
	}
	home.restart()
	home.endpoint = connect(t, home.addrs) // The client does not retry every request on a connection that has died.

	equal(t, "cut", home.failBack(dr.endpoint), [2]int64{100, 20})
	for group, commit := range commits {
		refused(t, commit(), "PRODUCER_FENCED")
		eventually(t, "the source's offset for "+group, func() bool { return home.offsetsOf(group)["t"] == 80 })
	}
}

func TestAForkAbortsOnlyTheTransactionsWhoseOffsetItWouldMakeWrong(t *testing.T) {
	t.Parallel()
	source := startFake(t, kafka21(), kfake.SeedTopics(1, "t"))
	dr := startNode(t, 3)
	source.write("a", "b")
	dr.follow(source.endpoint)
	dr.alter("mirror.divergence.policy=follow")
	groups := []struct {
		name                  string
		committed, held, want int64
		aborted               bool
		commit                func() error
	}{
		{name: "beyond", committed: 0, held: 2, want: 0, aborted: true},
		{name: "rewinding", committed: 2, held: 0, want: 1, aborted: true},
		{name: "at-the-cut", committed: 0, held: 1, want: 1},
	}
	for i, g := range groups {
		dr.commitAt(g.name, "t", g.committed, -1)
		groups[i].commit = dr.holdOffset(g.name, g.held)
	}

	forkSource(source, dr, "a", "x", "y")
	dr.AwaitCaughtUp(t)
	dr.holds("a", "x", "y")
	for _, g := range groups {
		equal(t, g.name+" is fenced", errors.Is(g.commit(), kerr.ProducerFenced), g.aborted)
		eventually(t, "the offset of "+g.name, func() bool { return dr.offsetsOf(g.name)["t"] == g.want })
	}
}

func TestASwapAbortsATransactionThatOnlyHoldsAnOffset(t *testing.T) {
	t.Parallel()
	a, b := startSides(t, 1, 1)
	a.commitAt("dead", "t", 0, -1)
	commit := a.holdOffset("dead", 1)
	result := must(b.swap(admin.ReverseOptions{Timeout: 30 * time.Second}))(t)
	wantLine(t, result.Warnings, "have been aborted: dead")
	refused(t, commit(), "PRODUCER_FENCED")
	equal(t, "offsets", b.offsetsOf("dead"), map[string]int64{"t": 0})
	wantRoles(t, b, a)
}
