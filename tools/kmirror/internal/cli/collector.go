package cli

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

const (
	// A heap may gather as much garbage between collections as it has live data, within these bounds.
	leastHeadroomBytes, mostHeadroomBytes = 16 << 20, 80 << 20
	// A large heap is mostly partitions at rest, and Go's default would let it double.
	leastGCPercent, mostGCPercent = 40, 400
)

func gcPercent(liveBytes uint64) int {
	headroomBytes := min(max(liveBytes, leastHeadroomBytes), mostHeadroomBytes)
	return int(min(max(100*headroomBytes/max(liveBytes, 1), leastGCPercent), mostGCPercent))
}

// paceCollector fits the garbage collector to the heap until ctx ends, unless the operator has set GOGC.
func paceCollector(ctx context.Context) {
	if os.Getenv("GOGC") != "" {
		return
	}
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	ticks := time.Tick(250 * time.Millisecond)
	for percent := 0; ctx.Err() == nil; <-ticks {
		metrics.Read(live)
		if next := gcPercent(live[0].Value.Uint64()); next != percent {
			percent = next
			debug.SetGCPercent(percent)
		}
	}
}
