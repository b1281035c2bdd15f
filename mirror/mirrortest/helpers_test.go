package mirrortest_test

import (
	"context"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kgo"
	"go.uber.org/goleak"

	"github.com/kmirror/kmirror/mirror/mirrortest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// must(f())(t) is f's value, or ends the test.
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		ok(t, err)
		return value
	}
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func clientOf(t *testing.T, c mirrortest.Source, opts ...kgo.Opt) *kgo.Client {
	return mirrortest.NewClient(t, c, append(opts, kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression()),
		kgo.DisableClientMetrics())...)
}

// write puts each value in a batch of its own, in the topic "t".
func write(t *testing.T, c mirrortest.Source, values ...string) {
	t.Helper()
	client := clientOf(t, c)
	defer client.Close()
	for _, v := range values {
		ok(t, client.ProduceSync(t.Context(), &kgo.Record{Topic: "t", Value: []byte(v)}).FirstErr())
	}
}

// holds checks the values in the topic "t".
func holds(t *testing.T, c mirrortest.Source, want ...string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	client := clientOf(t, c, kgo.ConsumeTopics("t"))
	defer client.Close()
	var got []string
	for len(got) < len(want) && ctx.Err() == nil {
		client.PollFetches(ctx).EachRecord(func(r *kgo.Record) { got = append(got, string(r.Value)) })
	}
	equal(t, "values", got, want)
}
