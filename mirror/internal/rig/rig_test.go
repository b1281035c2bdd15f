package rig

import (
	"testing"
	"time"

	"github.com/kmirror/kmirror/mirror/admin"
)

func TestACopyIsCaughtUpThoughItsSourceNeverStandsStill(t *testing.T) {
	called := time.Now()
	holds := holdsAllOf(called)
	for i, step := range []struct {
		source, destination int64
		rpo                 time.Duration
		want                bool
	}{
		{10, 10, 2 * time.Second, false}, // The source's end is from before the call.
		{20, 18, 0, false},
		{25, 19, 0, false},
		{30, 20, 0, true},
	} {
		p := admin.Partition{State: admin.Mirroring, SourceOffset: step.source, DestinationOffset: step.destination, RPO: step.rpo}
		if got := holds(p, called.Add(time.Second)); got != step.want {
			t.Errorf("step %d: got %v, want %v", i, got, step.want)
		}
	}
}
