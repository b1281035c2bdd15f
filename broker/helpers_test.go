package broker_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage/vfs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fixture is a cluster with a client that writes where it is told to.
type fixture struct {
	*brokertest.Cluster
	t      *testing.T
	ctx    context.Context
	client *kgo.Client
	admin  *kadm.Client
}

func start(t *testing.T, opts brokertest.Options) *fixture {
	t.Helper()
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	f := &fixture{Cluster: brokertest.Start(t, opts), t: t, ctx: ctx}
	f.connect()
	return f
}

func (f *fixture) connect() {
	f.client = f.Client(f.t, kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0), kgo.UnknownTopicRetries(-1))
	f.admin = kadm.NewClient(f.client)
}

func (f *fixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func wantCode(t *testing.T, what string, code int16, want *kerr.Error) {
	t.Helper()
	if want == nil && code != 0 || want != nil && code != want.Code {
		t.Errorf("%s: got %v, want %v", what, kerr.ErrorForCode(code), want)
	}
}

// ask sends a request to one broker.
func ask[R kmsg.Response](f *fixture, id int32, req kmsg.Request) R {
	f.t.Helper()
	resp, err := f.Request(f.ctx, id, req)
	f.must(err)
	return resp.(R)
}

// create makes a topic with one list of replicas for each partition. Settings are given as key=value.
func (f *fixture) create(topic string, assignment [][]int32, settings ...string) {
	f.t.Helper()
	t := kmsg.CreateTopicsRequestTopic{Topic: topic, NumPartitions: -1, ReplicationFactor: -1}
	for i, replicas := range assignment {
		t.ReplicaAssignment = append(t.ReplicaAssignment, kmsg.CreateTopicsRequestTopicReplicaAssignment{Partition: int32(i), Replicas: replicas})
	}
	for _, s := range settings {
		name, value, _ := strings.Cut(s, "=")
		t.Configs = append(t.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: name, Value: &value})
	}
	out := ask[*kmsg.CreateTopicsResponse](f, assignment[0][0],
		&kmsg.CreateTopicsRequest{Topics: []kmsg.CreateTopicsRequestTopic{t}}).Topics[0]
	f.must(protocol.ErrorFor(out.ErrorCode, out.ErrorMessage))
	brokertest.AwaitListed(f.t, f.Addrs(), topic)
}

// numbers returns the values "from" up to "to".
func numbers(from, to int) (values []string) {
	for i := from; i < to; i++ {
		values = append(values, fmt.Sprint(i))
	}
	return values
}

func (f *fixture) produce(topic string, values ...string) {
	f.t.Helper()
	var records []*kgo.Record
	for _, v := range values {
		records = append(records, &kgo.Record{Topic: topic, Key: []byte(v), Value: []byte(v)})
	}
	f.must(f.client.ProduceSync(f.ctx, records...).FirstErr())
}

// wantValues reads partition 0 from its start to its high watermark.
func (f *fixture) wantValues(topic string, want []string) {
	f.t.Helper()
	consumer := f.Client(f.t, kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: {0: kgo.NewOffset().AtStart()}}))
	defer consumer.Close()
	var got []string
	for done := false; !done; {
		fetches := consumer.PollFetches(f.ctx)
		if f.ctx.Err() != nil {
			f.t.Fatalf("read %d of %d values", len(got), len(want))
		}
		fetches.EachPartition(func(p kgo.FetchTopicPartition) {
			for _, r := range p.Records {
				got = append(got, string(r.Value))
				done = r.Offset+1 >= p.HighWatermark && len(got) >= len(want)
			}
		})
	}
	if !slices.Equal(got, want) {
		f.t.Fatalf("topic %s holds %v, want %v", topic, got, want)
	}
}

// awaitPartition waits until a broker's view of partition 0 has this leader and these in-sync replicas.
func (f *fixture) awaitPartition(via int32, topic string, leader int32, isr ...int32) (p kmsg.MetadataResponseTopicPartition) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		t := ask[*kmsg.MetadataResponse](f, via, &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}).Topics[0]
		if t.ErrorCode != 0 {
			return kerr.ErrorForCode(t.ErrorCode)
		}
		if p = t.Partitions[0]; p.Leader != leader || !slices.Equal(slices.Sorted(slices.Values(p.ISR)), isr) {
			return fmt.Errorf("leader %d and ISR %v, want %d and %v", p.Leader, p.ISR, leader, isr)
		}
		return nil
	})
	return p
}

// logBytes returns a broker's segments of partition 0, joined.
func (f *fixture) logBytes(id int32, topic string) ([]byte, error) {
	dir := filepath.Join(f.DataDir(id), topic+"-0")
	entries, err := f.Disk(id).ReadDir(dir)
	var all []byte
	for _, e := range entries {
		if strings.HasSuffix(e.Name, ".log") {
			data, readErr := vfs.ReadFile(f.Disk(id), filepath.Join(dir, e.Name))
			all = append(all, data...)
			err = errors.Join(err, readErr)
		}
	}
	return all, err
}

func (f *fixture) awaitSameBytes(topic string, ids ...int32) {
	f.t.Helper()
	brokertest.Eventually(f.t, func() error {
		want, err := f.logBytes(ids[0], topic)
		for _, id := range ids[1:] {
			got, gotErr := f.logBytes(id, topic)
			err = errors.Join(err, gotErr)
			if !bytes.Equal(got, want) || len(want) == 0 {
				return fmt.Errorf("broker %d has %d bytes that differ from broker %d's %d", id, len(got), ids[0], len(want))
			}
		}
		return err
	})
}

// rawProduce sends records to partition 0 on one broker, with no retry.
func (f *fixture) rawProduce(id int32, topic string, acks int16, records []byte) kmsg.ProduceResponseTopicPartition {
	f.t.Helper()
	req := &kmsg.ProduceRequest{Version: 11, Acks: acks, TimeoutMillis: 30_000, Topics: []kmsg.ProduceRequestTopic{
		{Topic: topic, Partitions: []kmsg.ProduceRequestTopicPartition{{Records: records}}},
	}}
	resp, err := f.dial(id).Exchange(f.ctx, req)
	f.must(err)
	return resp.(*kmsg.ProduceResponse).Topics[0].Partitions[0]
}

func (f *fixture) dial(id int32) *protocol.Conn {
	f.t.Helper()
	conn, err := protocol.Dial(f.ctx, f.Addr(id), protocol.ConnOptions{})
	f.must(err)
	f.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// logBuffer collects a logger's lines.
type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) await(t *testing.T, want string) {
	t.Helper()
	brokertest.Eventually(t, func() error {
		b.mu.Lock()
		defer b.mu.Unlock()
		if !strings.Contains(b.text.String(), want) {
			return fmt.Errorf("the log lacks %q:\n%s", want, b.text.String())
		}
		return nil
	})
}
