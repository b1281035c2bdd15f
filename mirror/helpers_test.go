package mirror_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
	"go.uber.org/goleak"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// runsOut is the timeout of a request that is to make its change, and then wait in vain. It allows a busy machine to get that far.
const runsOut = 4 * time.Second

// The tests mirror the topic "t", in the mirror "dr".
var topicT = []string{"t"}

// An endpoint is a cluster as its clients see it.
type endpoint struct {
	t     *testing.T
	addrs []string
	kafka *kgo.Client
	adm   *kadm.Client
}

func connect(t *testing.T, addrs []string) *endpoint {
	e := &endpoint{t: t, addrs: addrs}
	e.kafka = e.client(kgo.DisableIdempotentWrite(), kgo.ProducerBatchMaxBytes(16<<20)) // So that equal records make equal batches.
	e.adm = kadm.NewClient(e.kafka)
	return e
}

func (e *endpoint) client(opts ...kgo.Opt) *kgo.Client {
	client := must(kgo.NewClient(append([]kgo.Opt{
		kgo.SeedBrokers(e.addrs...), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0), kgo.DisableClientMetrics(),
		kgo.MetadataMinAge(10 * time.Millisecond), kgo.FetchMaxWait(100 * time.Millisecond), kgo.ProducerBatchCompression(kgo.NoCompression()),
		kgo.RetryBackoffFn(func(int) time.Duration { return 20 * time.Millisecond }), kgo.RequestRetries(500),
	}, opts...)...))(e.t)
	e.t.Cleanup(client.Close)
	return client
}

// must(f())(t) is f's value, or ends the test.
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		ok(t, err)
		return value
	}
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func refused(t *testing.T, err error, words ...string) {
	t.Helper()
	if err == nil || slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(err.Error(), w) }) {
		t.Fatalf("got %v, want an error with %q", err, words)
	}
}

func errOf[T any](_ T, err error) error { return err }

// A node is a kmirror cluster and a client of it.
type node struct {
	*rig.Cluster
	*endpoint
}

// settings turns "k=v" into a map.
func settings(pairs ...string) map[string]string {
	m := map[string]string{}
	for _, pair := range pairs {
		k, v, _ := strings.Cut(pair, "=")
		m[k] = v
	}
	return m
}

func startNode(t *testing.T, brokers int, pairs ...string) *node {
	c := rig.Start(t, rig.Options{Brokers: brokers, Settings: settings(pairs...)})
	return &node{c, connect(t, c.Addrs())}
}

// A fake is a kfake cluster and a client of it.
type fake struct {
	*kfake.Cluster
	*endpoint
}

func startFake(t *testing.T, opts ...kfake.Opt) *fake {
	c := rig.StartSource(t, opts...)
	return &fake{c, connect(t, c.ListenAddrs())}
}

// kafka21 holds kfake to the oldest source that we support, which has no topic ids.
func kafka21() kfake.Opt { return kfake.MaxVersions(kversion.V2_1_0()) }

// startPair starts a source with one partition of "t", and a destination that is yet to mirror it.
func startPair(t *testing.T, opts ...kfake.Opt) (*fake, *node) {
	t.Parallel()
	return startFake(t, append(opts, kfake.SeedTopics(1, "t"))...), startAuthorizingNode(t, 1)
}

// startAuthorizingNode starts a node that serves ACL requests, and lets the test's clients do anything.
func startAuthorizingNode(t *testing.T, brokers int, pairs ...string) *node {
	pairs = append(pairs, "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer", "super.users=User:ANONYMOUS")
	return startNode(t, brokers, pairs...)
}

// follow mirrors "t" from a source, and waits until it has caught up.
func (n *node) follow(source *endpoint) {
	n.t.Helper()
	n.Mirror(n.t, "dr", source.addrs, "t")
	n.AwaitCaughtUp(n.t, "t")
}

func (n *node) alter(pairs ...string) {
	n.t.Helper()
	ok(n.t, n.Admin.Alter(n.t.Context(), "dr", settings(pairs...)))
}

func (n *node) pause() {
	n.t.Helper()
	must(n.Admin.Pause(n.t.Context(), "dr", topicT, admin.PauseOptions{}))(n.t)
}

func (n *node) resume(o admin.ResumeOptions) admin.Result {
	n.t.Helper()
	return must(n.Admin.Resume(n.t.Context(), "dr", topicT, o))(n.t)
}

func (n *node) restart() {
	n.t.Helper()
	ok(n.t, errors.Join(n.Kill(1), n.Restart(1)))
}

// awaitCause waits until every partition of "t" has the state and a cause of the kind, and returns the first one's message.
func (n *node) awaitCause(state admin.State, kind string) error {
	n.t.Helper()
	has := func(c admin.Cause) bool { return c.Kind == kind }
	causes := n.Await(n.t, func(p admin.Partition) bool { return p.State == state && slices.ContainsFunc(p.Causes, has) }, "t")[0].Causes
	return errors.New(causes[slices.IndexFunc(causes, has)].Message)
}

// saved returns the values in all brokers' truncated/ directories.
func (n *node) saved() (values []string) {
	var walk func(fs vfs.FS, path string)
	walk = func(fs vfs.FS, path string) {
		if strings.HasSuffix(path, ".log") {
			values = append(values, valuesOf(recordsOf(n.t, must(vfs.ReadFile(fs, path))(n.t)))...)
			return
		}
		entries, _ := fs.ReadDir(path) // There is no directory before the first cut.
		for _, entry := range entries {
			walk(fs, filepath.Join(path, entry.Name))
		}
	}
	for _, id := range n.IDs() {
		walk(n.Disk(id), filepath.Join(n.DataDir(id), "truncated"))
	}
	return values
}

func (e *endpoint) create(topic string, partitions int32, pairs ...string) {
	e.t.Helper()
	configs := map[string]*string{}
	for k, v := range settings(pairs...) {
		configs[k] = &v
	}
	must(e.adm.CreateTopic(e.t.Context(), partitions, -1, configs, topic))(e.t)
	brokertest.AwaitListed(e.t, e.addrs, topic)
}

// epoch is the timestamp of every record that the tests write.
var epoch = time.Now()

// recordOf makes a record of "t" from "value", "key=value" or, for a tombstone, "key=".
func recordOf(text string) *kgo.Record {
	r := &kgo.Record{Topic: "t", Value: []byte(text), Timestamp: epoch}
	if key, value, keyed := strings.Cut(text, "="); keyed {
		r.Key = []byte(key)
		if value == "" {
			r.Value = nil
		}
	}
	return r
}

// write puts each value in a batch of its own, in partition 0 of "t".
func (e *endpoint) write(values ...string) {
	e.t.Helper()
	for _, v := range values {
		ok(e.t, e.kafka.ProduceSync(e.t.Context(), recordOf(v)).FirstErr())
	}
}

// fill writes n numbered records to a partition, in few batches.
func (e *endpoint) fill(topic string, partition int32, tag string, n int) {
	e.t.Helper()
	records := make([]*kgo.Record, n)
	for i := range records {
		records[i] = recordOf(fmt.Sprint(tag, i))
		records[i].Topic, records[i].Partition = topic, partition
	}
	ok(e.t, e.kafka.ProduceSync(e.t.Context(), records...).FirstErr())
}

// send writes one batch as it is to partition 0 of "t", with no retry.
func (e *endpoint) send(b batch.Batch) error { return e.sendTo(0, b) }

func (e *endpoint) sendTo(partition int32, b batch.Batch) error {
	detail := must(e.adm.ListTopics(e.t.Context(), "t"))(e.t)["t"]
	resp, err := e.kafka.Broker(int(detail.Partitions[partition].Leader)).RetriableRequest(e.t.Context(), &kmsg.ProduceRequest{
		Acks: -1, TimeoutMillis: 30_000,
		Topics: []kmsg.ProduceRequestTopic{{Topic: "t", TopicID: detail.ID,
			Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: partition, Records: b}}}},
	})
	if err != nil {
		return err
	}
	p := resp.(*kmsg.ProduceResponse).Topics[0].Partitions[0]
	if p.ErrorMessage != nil && p.ErrorCode != 0 {
		return fmt.Errorf("%w: %s", kerr.ErrorForCode(p.ErrorCode), *p.ErrorMessage)
	}
	return kerr.ErrorForCode(p.ErrorCode)
}

func batchOf(p batch.Producer, values ...string) batch.Batch {
	var records []batch.Record
	for _, v := range values {
		records = append(records, batch.Record{Timestamp: epoch.UnixMilli(), Value: []byte(v)})
	}
	b := batch.Build(p, records)
	b.SetLeaderEpoch(-1)
	return b
}

// A logCopy is a partition as a consumer gets it, with the leader epochs blanked.
type logCopy struct {
	start, end int64
	batches    []byte
}

func (e *endpoint) read(topic string, partition int32) (l logCopy) {
	e.t.Helper()
	brokertest.Eventually(e.t, func() (err error) {
		l, err = e.tryRead(e.t.Context(), topic, partition)
		return err
	})
	return l
}

func (e *endpoint) tryRead(ctx context.Context, topic string, partition int32) (l logCopy, err error) {
	meta, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}).RequestWith(ctx, e.kafka)
	if err != nil {
		return l, err
	}
	i := slices.IndexFunc(meta.Topics[0].Partitions, func(p kmsg.MetadataResponseTopicPartition) bool { return p.Partition == partition })
	if i < 0 {
		return l, fmt.Errorf("there is no %s-%d", topic, partition)
	}
	leader := e.kafka.Broker(int(meta.Topics[0].Partitions[i].Leader))
	for timestamp, offset := range map[int64]*int64{-2: &l.start, -1: &l.end} {
		resp, err := (&kmsg.ListOffsetsRequest{ReplicaID: -1, Topics: []kmsg.ListOffsetsRequestTopic{{
			Topic: topic, Partitions: []kmsg.ListOffsetsRequestTopicPartition{{Partition: partition, CurrentLeaderEpoch: -1, Timestamp: timestamp}},
		}}}).RequestWith(ctx, leader)
		if err != nil {
			return l, err
		} else if p := resp.Topics[0].Partitions[0]; p.ErrorCode != 0 {
			return l, kerr.ErrorForCode(p.ErrorCode)
		}
		*offset = resp.Topics[0].Partitions[0].Offset
	}
	for offset := l.start; offset < l.end; {
		rp := kmsg.NewFetchRequestTopicPartition()
		rp.Partition, rp.FetchOffset, rp.PartitionMaxBytes = partition, offset, 1<<20
		req := kmsg.NewPtrFetchRequest()
		req.Topics = []kmsg.FetchRequestTopic{{Topic: topic, TopicID: meta.Topics[0].TopicID, Partitions: []kmsg.FetchRequestTopicPartition{rp}}}
		resp, err := req.RequestWith(ctx, leader)
		if err != nil {
			return l, err
		}
		p := resp.Topics[0].Partitions[0]
		if len(p.RecordBatches) == 0 {
			return l, errors.Join(kerr.ErrorForCode(p.ErrorCode), io.ErrUnexpectedEOF)
		}
		for b := range batch.All(p.RecordBatches) {
			b.SetLeaderEpoch(0)
			l.batches, offset = append(l.batches, b...), b.EndOffset()
		}
	}
	return l, nil
}

func recordsOf(t *testing.T, batches []byte) (records []batch.Record) {
	for b := range batch.All(batches) {
		for r, err := range b.Records(batch.MaxDecompressed) {
			ok(t, err)
			if !b.Control() {
				records = append(records, r)
			}
		}
	}
	return records
}

func valuesOf(records []batch.Record) (values []string) {
	for _, r := range records {
		values = append(values, string(r.Value))
	}
	return values
}

// holds checks the values in partition 0 of "t".
func (e *endpoint) holds(want ...string) {
	e.t.Helper()
	equal(e.t, "values", valuesOf(recordsOf(e.t, e.read("t", 0).batches)), want)
}

// sameAs checks that some partitions of a topic have the same bounds and bytes in both clusters.
func (e *endpoint) sameAs(source *endpoint, topic string, partitions int32) {
	e.t.Helper()
	for p := range partitions {
		got := e.read(topic, p)
		want := source.read(topic, p)
		if got.start != want.start || got.end != want.end || !bytes.Equal(got.batches, want.batches) {
			e.t.Fatalf("%s-%d holds %d bytes at offsets %d to %d; the source holds %d at %d to %d",
				topic, p, len(got.batches), got.start, got.end, len(want.batches), want.start, want.end)
		}
	}
}

// consume polls until it has n values.
func consume(t *testing.T, client *kgo.Client, n int) (values []string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for len(values) < n {
		client.PollFetches(ctx).EachRecord(func(r *kgo.Record) { values = append(values, string(r.Value)) })
		if ctx.Err() != nil {
			t.Fatalf("consumed only %q, want %d values", values, n)
		}
	}
	return values
}

// setting returns a topic's setting in force.
func (e *endpoint) setting(topic, name string) string {
	e.t.Helper()
	for _, c := range must(e.adm.DescribeTopicConfigs(e.t.Context(), topic))(e.t)[0].Configs {
		if c.Key == name {
			return c.MaybeValue()
		}
	}
	return ""
}

func (e *endpoint) awaitSetting(topic, name, want string) {
	e.t.Helper()
	brokertest.Eventually(e.t, func() error {
		if got := e.setting(topic, name); got != want {
			return fmt.Errorf("%s of %s is %q, want %q", name, topic, got, want)
		}
		return nil
	})
}

// set gives a topic a setting or, with an empty value, takes it away.
func (e *endpoint) set(topic, name, value string) error {
	change := kadm.AlterConfig{Name: name, Value: &value}
	if value == "" {
		change = kadm.AlterConfig{Op: kadm.DeleteConfig, Name: name}
	}
	return must(e.adm.AlterTopicConfigs(e.t.Context(), []kadm.AlterConfig{change}, topic))(e.t)[0].Err
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	brokertest.Eventually(t, func() error {
		if !done() {
			return errors.New("waiting for " + what)
		}
		return nil
	})
}
