package quota

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

func TestConnectionsThatPauseAsToldKeepTheRate(t *testing.T) {
	const rate = 1e6
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		var b Bucket
		b.SetRate(rate)
		start := time.Unix(1e9, 0)
		b.Spend(0, start.Add(-time.Hour))
		next := slices.Repeat([]time.Time{start}, 1+random.IntN(3))
		total := 0
		for {
			now := slices.MinFunc(next, time.Time.Compare)
			if now.Sub(start) > 20*time.Second {
				break
			}
			bytes := 10_000 + random.IntN(b.Portion()-10_000)
			total += bytes
			next[slices.Index(next, now)] = now.Add(b.Spend(bytes, now) + time.Millisecond)
		}
		if share := float64(total) / (20 * rate); share < 1 || share > 1.1 {
			t.Errorf("seed %d: %d connections got %.2f of the rate", seed, len(next), share)
		}
	}
}

func TestDebtsAreBounded(t *testing.T) {
	now := time.Unix(1e9, 0)
	var b Bucket
	b.SetRate(10)
	b.Overdraw(1e9, now)
	if got := b.Pause(now); got != maxOverdraftSeconds*time.Second {
		t.Errorf("after an overdraft the pause is %v", got)
	}
	if got := b.Spend(1e9, now); got != maxPause {
		t.Errorf("after a huge request the pause is %v", got)
	}
	b.SetRate(20)
	if got := b.Pause(now); got != 0 {
		t.Errorf("after a new rate the pause is %v", got)
	}
}

func TestQuotasApplyInKafkasOrder(t *testing.T) {
	user, id, anyone := metadata.QuotaName{Name: "u"}, metadata.QuotaName{Name: "c"}, metadata.QuotaName{Default: true}
	order := []struct{ entity, sharers metadata.QuotaEntity }{
		{metadata.QuotaEntity{User: user, ClientID: id}, metadata.QuotaEntity{User: user, ClientID: id}},
		{metadata.QuotaEntity{User: user, ClientID: anyone}, metadata.QuotaEntity{User: user, ClientID: id}},
		{metadata.QuotaEntity{User: user}, metadata.QuotaEntity{User: user}},
		{metadata.QuotaEntity{User: anyone, ClientID: id}, metadata.QuotaEntity{User: user, ClientID: id}},
		{metadata.QuotaEntity{User: anyone, ClientID: anyone}, metadata.QuotaEntity{User: user, ClientID: id}},
		{metadata.QuotaEntity{User: anyone}, metadata.QuotaEntity{User: user}},
		{metadata.QuotaEntity{ClientID: id}, metadata.QuotaEntity{ClientID: id}},
		{metadata.QuotaEntity{ClientID: anyone}, metadata.QuotaEntity{ClientID: id}},
	}
	quotas := map[metadata.Quota]metadata.QuotaValue{}
	for i, step := range slices.Backward(order) {
		quotas[metadata.Quota{QuotaEntity: step.entity, Kind: "k"}] = metadata.QuotaValue{Value: float64(i + 1)}
		if sharers, rate := find(quotas, "k", "u", "c"); rate != float64(i+1) || sharers.QuotaEntity != step.sharers {
			t.Errorf("with quotas from number %d on, number %v applies, to %+v", i+1, rate, sharers)
		}
	}
	if _, rate := find(quotas, "k", "u", ""); rate != 2 {
		t.Errorf("with no client id, number %v applies", rate)
	}
}

func TestIdleClientsAreForgotten(t *testing.T) {
	draft := new(metadata.Image).Draft()
	q := metadata.Quota{QuotaEntity: metadata.QuotaEntity{ClientID: metadata.QuotaName{Default: true}}, Kind: metadata.ProducerByteRate}
	if err := draft.Apply(metadata.Record{Entry: new(q.Entry(&metadata.QuotaValue{Value: 100}))}); err != nil {
		t.Fatal(err)
	}
	var c Clients
	now := time.Unix(1e9, 0)
	debtor := &protocol.Caller{ClientID: "debtor"}
	c.Charge(&draft.Image, q.Kind, debtor, 1e9, now)
	for i := range 10 * minSweep {
		now = now.Add(time.Second)
		c.Charge(&draft.Image, q.Kind, &protocol.Caller{ClientID: fmt.Sprint(i)}, 100, now)
	}
	if len(c.buckets) > minSweep || c.Charge(&draft.Image, q.Kind, debtor, 0, now) == 0 {
		t.Errorf("there are %d buckets, or the debt is gone", len(c.buckets))
	}
}
