package golden

// This file has what format version 2 added, in two more data directories. Releases before it have neither.

import (
	"errors"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// writeFormat2 leaves a standby with a plan, a push, a history, a quota, and metadata records that stand for several partitions.
// It was killed.
func writeFormat2(t *testing.T, dir string) {
	ctx := t.Context()
	primary, standby := startNode(t, dir, "primary"), startNode(t, dir, "standby")
	_, err := primary.adm.CreateTopic(ctx, 8, 1, nil, "wide")
	must(t, err)
	primary.create("planned")
	teller := primary.Client(t, kgo.TransactionalID("teller"))
	must(t, teller.BeginTransaction())
	write(t, teller, "planned", "committed")
	must(t, teller.EndTransaction(ctx, kgo.TryCommit))

	standby.source.Store(primary.Addr(1))
	_, err = standby.mirrors.Create(ctx, "dr", map[string]string{"bootstrap.servers": primary.Addr(1)}, admin.CreateOptions{})
	must(t, err)
	_, err = standby.mirrors.Add(ctx, "dr", []string{"planned", "wide"}, admin.AddOptions{})
	must(t, err)
	standby.awaitRecords("planned", "0 committed")
	brokertest.Eventually(t, func() error {
		d, err := standby.mirrors.Describe(ctx, "dr")
		if len(d.Plans) == 0 || len(d.Plans[0].Joining) > 0 {
			return errors.Join(err, errors.New("the plan does not cover every topic"))
		}
		return nil
	})
	_, err = standby.mirrors.Remove(ctx, "dr", []string{"wide"}, admin.RemoveOptions{})
	must(t, err)

	standby.create("pushed")
	write(t, standby.kafka, "pushed", "first", "second")
	push := map[string]string{"bootstrap.servers": primary.Addr(1), "mirror.direction": "push"}
	_, err = standby.mirrors.Create(ctx, "home", push, admin.CreateOptions{})
	must(t, err)
	_, err = standby.mirrors.Add(ctx, "home", []string{"pushed"}, admin.AddOptions{})
	must(t, err)
	primary.awaitRecords("pushed", "0 first", "1 second")

	set, err := standby.adm.AlterClientQuotas(ctx, []kadm.AlterClientQuotaEntry{{
		Entity: kadm.ClientQuotaEntity{{Type: "user", Name: new("alice")}},
		Ops:    []kadm.AlterClientQuotaOp{{Key: "producer_byte_rate", Value: 12345}},
	}})
	must(t, err)
	must(t, errors.Join(set[0].Err, standby.Kill(1), primary.Stop(1)))
}

func checkFormat2(t *testing.T, dir string) {
	ctx := t.Context()
	standby := startNode(t, dir, "standby")
	events, err := standby.mirrors.History(ctx, "dr")
	must(t, err)
	var actions []string
	for _, e := range events {
		actions = append(actions, e.Action)
	}
	equal(t, "the history", actions, []string{mirrormsg.ActionCreate, mirrormsg.ActionAdd, mirrormsg.ActionRemove})
	quotas, err := standby.adm.DescribeClientQuotas(ctx, false, nil)
	must(t, err)
	equal(t, "the quota", quotas[0].Values, kadm.ClientQuotaValues{{Key: "producer_byte_rate", Value: 12345}})

	producer := standby.Client(t, kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0))
	for partition := range int32(8) {
		must(t, producer.ProduceSync(ctx, &kgo.Record{Topic: "wide", Partition: partition}).FirstErr())
	}
	result, err := standby.mirrors.Remove(ctx, "dr", []string{"planned"}, admin.RemoveOptions{}) // Only the stored plan can tell.
	must(t, err)
	guarantee := result.Topics[0].Receipts[0].Guarantee
	if guarantee != mirrormsg.GuaranteeExactlyOnce && guarantee != mirrormsg.GuaranteeWholeTransactions {
		t.Errorf("the failover's guarantee is %q", guarantee)
	}
	standby.awaitRecords("planned", "0 committed")

	primary := startNode(t, dir, "primary")
	standby.source.Store(primary.Addr(1))
	must(t, standby.mirrors.Alter(ctx, "home", map[string]string{"bootstrap.servers": primary.Addr(1)}))
	write(t, standby.kafka, "pushed", "third")
	primary.awaitRecords("pushed", "0 first", "1 second", "2 third")
}
