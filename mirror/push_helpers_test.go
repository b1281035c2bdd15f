package mirror_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/batch"
)

// The tests of pushes push the topic "t", in the mirror "home".

func (n *node) createPush(target *endpoint, pairs ...string) {
	n.t.Helper()
	pairs = append(pairs, "mirror.direction=push", "bootstrap.servers="+strings.Join(target.addrs, ","))
	must(n.Admin.Create(n.t.Context(), "home", settings(pairs...), admin.CreateOptions{}))(n.t)
}

func (n *node) addPush(o admin.AddOptions) (admin.Result, error) {
	return n.Admin.Add(n.t.Context(), "home", topicT, o)
}

// push pushes "t", and waits until the target has all of it.
func (n *node) push(target *endpoint, pairs ...string) {
	n.t.Helper()
	n.createPush(target, pairs...)
	must(n.addPush(admin.AddOptions{}))(n.t)
	n.awaitPushed()
}

func (n *node) awaitPush(holds func(admin.Partition) bool) (partitions []admin.Partition) {
	n.t.Helper()
	brokertest.Eventually(n.t, func() error {
		d, err := n.Admin.Describe(n.t.Context(), "home", "t")
		partitions = d.Partitions
		if i := slices.IndexFunc(partitions, func(p admin.Partition) bool { return !holds(p) }); i >= 0 {
			return fmt.Errorf("waiting for %+v", partitions[i])
		}
		return err
	})
	return partitions
}

func (n *node) awaitPushed() {
	n.t.Helper()
	n.awaitPush(func(p admin.Partition) bool { return p.State == admin.Mirroring && p.Lag() == 0 && len(p.Causes) == 0 })
}

func (n *node) awaitPushCause(kind string) error {
	n.t.Helper()
	has := func(c admin.Cause) bool { return c.Kind == kind }
	causes := n.awaitPush(func(p admin.Partition) bool { return slices.ContainsFunc(p.Causes, has) })[0].Causes
	return errors.New(causes[slices.IndexFunc(causes, has)].Message)
}

func (n *node) promotePush() admin.Result {
	n.t.Helper()
	return must(n.Admin.Promote(n.t.Context(), "home", topicT, admin.PromoteOptions{QuietPeriod: 1e7}))(n.t)
}

// verifies checks that a mirror finds no difference in "t".
func (n *node) verifies(mirror string) {
	n.t.Helper()
	v := must(n.Admin.Verify(n.t.Context(), mirror, topicT, admin.VerifyOptions{}))(n.t)
	if len(v.Differences) > 0 || len(v.Ranges) == 0 {
		n.t.Fatalf("verify %s: %+v", mirror, v)
	}
}

// transact writes values to partition 0 of "t" in one transaction, and waits for its marker.
func (e *endpoint) transact(end kgo.TransactionEndTry, values ...string) {
	e.t.Helper()
	before := e.read("t", 0).end
	producer := e.client(kgo.TransactionalID("app"))
	defer producer.Close()
	ok(e.t, producer.BeginTransaction())
	for _, v := range values {
		ok(e.t, producer.ProduceSync(e.t.Context(), recordOf(v)).FirstErr())
	}
	ok(e.t, producer.EndTransaction(e.t.Context(), end))
	eventually(e.t, "the marker", func() bool { return e.read("t", 0).end > before+int64(len(values)) })
}

// placed returns "offset:value" for each record in a partition of "t", those of aborted transactions too.
func (e *endpoint) placed(partition int32) (records []string) {
	e.t.Helper()
	log := e.read("t", partition)
	for _, r := range slices.DeleteFunc(recordsOf(e.t, log.batches), func(r batch.Record) bool { return r.Offset < log.start }) {
		records = append(records, fmt.Sprintf("%d:%s", r.Offset, r.Value))
	}
	return records
}

func (e *endpoint) holdsAt(want ...string) {
	e.t.Helper()
	equal(e.t, "records", e.placed(0), want)
}
