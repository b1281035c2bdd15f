package broker_test

import (
	"errors"
	"flag"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/brokertest"
)

var quotaFor = flag.Duration("quota-for", 0, "how long TestByteRates runs at each rate, which it then wants within 10%")

// alterQuota takes an entity such as "user=alice,client-id", where a part with no name is the default. 0 removes the quota.
func (f *fixture) alterQuota(entity, kind string, value float64) int16 {
	entry := kmsg.AlterClientQuotasRequestEntry{Ops: []kmsg.AlterClientQuotasRequestEntryOp{{Key: kind, Value: value, Remove: value == 0}}}
	for part := range strings.SplitSeq(entity, ",") {
		entityType, name, named := strings.Cut(part, "=")
		entry.Entity = append(entry.Entity, kmsg.AlterClientQuotasRequestEntryEntity{Type: entityType})
		if named {
			entry.Entity[len(entry.Entity)-1].Name = &name
		}
	}
	req := &kmsg.AlterClientQuotasRequest{Entries: []kmsg.AlterClientQuotasRequestEntry{entry}}
	return ask[*kmsg.AlterClientQuotasResponse](f, 1, req).Entries[0].ErrorCode
}

func TestQuotasAreCheckedKeptAndDescribed(t *testing.T) {
	f := start(t, brokertest.Options{})
	for i, entity := range []string{"user=a", "user", "user=a,client-id=c", "client-id", "user=gone"} {
		wantCode(t, entity, f.alterQuota(entity, "producer_byte_rate", float64(i+1)), nil)
	}
	wantCode(t, "removing", f.alterQuota("user=gone", "producer_byte_rate", 0), nil)
	for _, entity := range []string{"user=", "group=g", "user=a,user=b", "ip=10.0.0.1", "user=a,ip"} {
		wantCode(t, entity, f.alterQuota(entity, "producer_byte_rate", 1), kerr.InvalidRequest)
	}
	for _, value := range []float64{-1, 1.5, math.NaN(), math.Inf(1)} {
		wantCode(t, fmt.Sprint(value), f.alterQuota("user=a", "producer_byte_rate", value), kerr.InvalidRequest)
	}
	wantCode(t, "an unknown kind", f.alterQuota("user=a", "producer_rate", 1), kerr.InvalidRequest)
	f.must(errors.Join(f.Kill(1), f.Restart(1)))

	type components = []kmsg.DescribeClientQuotasRequestComponent
	for want, req := range map[string]kmsg.DescribeClientQuotasRequest{
		"[1 2 3 4]": {},
		"[]":        {Strict: true},
		"[1 3]":     {Components: components{{EntityType: "user", Match: new("a")}}},
		"[1 2]":     {Components: components{{EntityType: "user", MatchType: kmsg.QuotasMatchTypeAny}}, Strict: true},
		"[4]":       {Components: components{{EntityType: "client-id", MatchType: kmsg.QuotasMatchTypeDefault}}},
	} {
		var values []float64
		for _, e := range ask[*kmsg.DescribeClientQuotasResponse](f, 1, &req).Entries {
			values = append(values, e.Values[0].Value)
		}
		slices.Sort(values)
		if got := fmt.Sprint(values); got != want {
			t.Errorf("%+v describes %s, want %s", req, got, want)
		}
	}
}

type throttleCounter struct{ atomic.Int64 }

func (c *throttleCounter) OnBrokerThrottle(kgo.BrokerMetadata, time.Duration, bool) { c.Add(1) }

const (
	testRate    = 200_000
	recordBytes = 10_000
)

// produceFor writes so many seconds' worth of testRate, one record to a batch.
func (f *fixture) produceFor(topic string, seconds float64, opts ...kgo.Opt) {
	client := f.Client(f.t, append(opts, kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.ProducerLinger(0))...)
	for range int(seconds * testRate / recordBytes) {
		f.must(client.ProduceSync(f.ctx, &kgo.Record{Topic: topic, Value: make([]byte, recordBytes)}).FirstErr())
	}
}

// wantRate runs work, which moves so many seconds' worth of testRate. A slow machine cannot make it too quick.
func wantRate(t *testing.T, what string, seconds float64, work func()) {
	t.Helper()
	began := time.Now()
	work()
	took := time.Since(began).Seconds()
	t.Logf("%s: %.1f%% of the rate over %.1f s", what, 100*seconds/took, took)
	if took < seconds-1.4 || *quotaFor > 0 && math.Abs(seconds/took-1) > 0.1 {
		t.Errorf("%s took %.1f s for %.1f s worth of bytes", what, took, seconds)
	}
}

func TestByteRatesHoldOneClientAndNoOther(t *testing.T) {
	f := start(t, brokertest.Options{})
	seconds := max(2, quotaFor.Seconds())
	wantCode(t, "producing", f.alterQuota("user=ANONYMOUS,client-id=slow", "producer_byte_rate", testRate), nil)
	wantCode(t, "consuming", f.alterQuota("client-id=slow", "consumer_byte_rate", testRate), nil)
	var throttled throttleCounter
	f.create("t", [][]int32{{1}})
	read := func(opts ...kgo.Opt) {
		client := f.Client(t, append(opts, kgo.ConsumeTopics("t"))...)
		defer client.Close()
		for left := int(seconds * testRate / recordBytes); left > 0; {
			left -= client.PollFetches(f.ctx).NumRecords()
			f.must(f.ctx.Err())
		}
	}
	wantRate(t, "producing", seconds, func() { f.produceFor("t", seconds, kgo.ClientID("slow")) })
	wantRate(t, "consuming", seconds, func() { read(kgo.ClientID("slow")) })
	f.produceFor("t", seconds, kgo.WithHooks(&throttled))
	read(kgo.WithHooks(&throttled))
	if throttled.Load() > 0 {
		t.Error("a client with no quota was throttled")
	}
}

func TestAClientThatIgnoresItsThrottleTimeIsMuted(t *testing.T) {
	f := start(t, brokertest.Options{})
	f.create("t", [][]int32{{1}})
	wantCode(t, "the default", f.alterQuota("user", "producer_byte_rate", 1000), nil)
	conn := f.dial(1)
	req := &kmsg.ProduceRequest{Version: 11, Acks: 1, Topics: []kmsg.ProduceRequestTopic{
		{Topic: "t", Partitions: []kmsg.ProduceRequestTopicPartition{{Records: make([]byte, 1300)}}},
	}}
	began := time.Now()
	resp, err := conn.Exchange(f.ctx, req)
	f.must(err)
	_, err = conn.Exchange(f.ctx, req)
	f.must(err)
	if told, took := resp.(*kmsg.ProduceResponse).ThrottleMillis, time.Since(began); told != 300 || took < 300*time.Millisecond {
		t.Errorf("told to wait %d ms, and served again after %v", told, took)
	}
}

func TestByteRatesOfAReassignment(t *testing.T) {
	for side, rated := range map[string]int32{"leader": 1, "follower": 2} {
		t.Run(side, func(t *testing.T) {
			f := start(t, brokertest.Options{Brokers: 2})
			seconds := max(2.5, quotaFor.Seconds())
			listed := fmt.Sprintf("%s.replication.throttled.replicas=0:%d", side, rated)
			f.create("moved", [][]int32{{1}}, listed)
			f.create("in-sync", [][]int32{{1, 2}}, listed)
			f.produceFor("moved", seconds)
			setRate := func(rate int) {
				altered, err := f.admin.AlterBrokerConfigs(f.ctx, []kadm.AlterConfig{
					{Name: side + ".replication.throttled.rate", Value: new(fmt.Sprint(rate))},
				}, rated)
				f.must(err)
				f.must(altered[0].Err)
			}
			setRate(testRate)
			wantRate(t, "moving", seconds, func() { f.move("moved", 1, 2) })

			setRate(1)
			f.produceFor("in-sync", 0.5)
			f.awaitPartition(1, "in-sync", 1, 1, 2)
			f.awaitSameBytes("in-sync", 1, 2)
		})
	}
}
