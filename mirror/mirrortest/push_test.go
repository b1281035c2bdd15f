package mirrortest_test

import (
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kmirror/kmirror/mirror/mirrortest"
)

func TestPushBackTakesTopicsHomeToKfake(t *testing.T) {
	t.Parallel()
	source := mirrortest.StartSource(t, kfake.SeedTopics(1, "orders"))
	dr := mirrortest.Start(t, mirrortest.Options{})
	order := func(on mirrortest.Source, value string, wantOffset int64) {
		t.Helper()
		r, err := mirrortest.NewClient(t, on).ProduceSync(t.Context(), &kgo.Record{Topic: "orders", Value: []byte(value)}).First()
		if err != nil || r.Offset != wantOffset {
			t.Fatalf("%q got offset %d, want %d: %v", value, r.Offset, wantOffset, err)
		}
	}
	order(source, "first", 0)
	dr.Mirror(t, "dr", source, "orders")
	dr.AwaitCaughtUp(t, "orders")
	dr.FailOver(t, "dr", "orders")
	order(source, "never copied", 1)
	order(dr, "second", 1)
	order(dr, "third", 2)
	offsets := kadm.Offsets{"orders": {0: {Topic: "orders", At: 1, LeaderEpoch: -1}}}
	if err := kadm.NewClient(mirrortest.NewClient(t, dr)).CommitAllOffsets(t.Context(), "app", offsets); err != nil {
		t.Fatal(err)
	}

	if conflicts := dr.PushBack(t, "home", source, "orders").Topics[0].Conflicts; len(conflicts) != 1 || conflicts[0].Records != 1 {
		t.Errorf("conflicts: %+v", conflicts)
	}
	app := mirrortest.NewClient(t, source, kgo.ConsumeTopics("orders"), kgo.ConsumerGroup("app"))
	if r := app.PollRecords(t.Context(), 1).Records()[0]; r.Offset != 1 || string(r.Value) != "second" {
		t.Errorf("resumed with %q at offset %d", r.Value, r.Offset)
	}
	dr.Mirror(t, "dr", source, "orders")
	order(source, "fourth", 3)
	dr.AwaitCaughtUp(t, "orders")
}
