package mirror_test

// These tests cut a log while an open transaction holds a group's offset in it.

import (
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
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

func TestFailbackAbortsOnlyTheTransactionsThatHoldAnOffsetBeyondTheCut(t *testing.T) {
	home, dr := startTwo(t)
	home.fill("t", 0, "shared", 100)
	dr.follow(home.endpoint)
	dr.FailOver(t, "dr", "t")
	home.fill("t", 0, "lost", 20)
	home.commitAt("beyond", "t", 90, -1)
	commitBeyond := home.holdOffset("beyond", 101)
	commitAtTheCut := home.holdOffset("at-the-cut", 100)
	home.restart()
	home.endpoint = connect(t, home.addrs) // The client does not retry every request on a connection that has died.

	equal(t, "cut", home.failBack(dr.endpoint), [2]int64{100, 20})
	refused(t, commitBeyond(), "PRODUCER_FENCED")
	equal(t, "the aborted group's offset", home.offsetsOf("beyond")["t"], 90)
	ok(t, commitAtTheCut())
	eventually(t, "the other group's offset", func() bool { return home.offsetsOf("at-the-cut")["t"] == 100 })
}

func TestAForkThatIsFollowedLetsNoTransactionCommitAnOffsetBeyondTheCut(t *testing.T) {
	t.Parallel()
	source := startFake(t, kafka21(), kfake.SeedTopics(1, "t"))
	dr := startNode(t, 3)
	source.write("a", "b")
	dr.follow(source.endpoint)
	dr.alter("mirror.divergence.policy=follow")
	dr.commitAt("g", "t", 0, -1)
	commit := dr.holdOffset("g", 2)

	forkSource(source, dr, "a", "x", "y")
	dr.AwaitCaughtUp(t)
	dr.holds("a", "x", "y")
	refused(t, commit(), "PRODUCER_FENCED")
	equal(t, "the group's offset", dr.offsetsOf("g")["t"], 0)
}
