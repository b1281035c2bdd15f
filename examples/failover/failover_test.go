package failover

import (
	"testing"

	"github.com/kmirror/kmirror/mirror/mirrortest"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
)

func TestGroupResumesAfterFailover(t *testing.T) {
	source := mirrortest.StartSource(t, kfake.SeedTopics(1, "orders"))
	dr := mirrortest.Start(t, mirrortest.Options{})
	dr.Mirror(t, "dr", source, "orders")
	app := []kgo.Opt{kgo.DefaultProduceTopic("orders"), kgo.ConsumeTopics("orders"), kgo.ConsumerGroup("app"), kgo.DisableAutoCommit()}
	before := mirrortest.NewClient(t, source, app...)
	if err := before.ProduceSync(t.Context(), kgo.StringRecord("first"), kgo.StringRecord("second")).FirstErr(); err != nil {
		t.Fatal(err)
	} else if err := before.CommitRecords(t.Context(), before.PollRecords(t.Context(), 1).Records()...); err != nil {
		t.Fatal(err)
	}
	before.Close()
	dr.AwaitCaughtUp(t, "orders")
	source.Close()
	dr.FailOver(t, "dr", "orders")
	if r := mirrortest.NewClient(t, dr, app...).PollRecords(t.Context(), 1).Records()[0]; r.Offset != 1 || string(r.Value) != "second" {
		t.Errorf("resumed with %q at offset %d", r.Value, r.Offset)
	}
}
