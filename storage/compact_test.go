package storage

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kmirror/kmirror/storage/vfs"
)

const day = 24 * time.Hour

func compacted() Config {
	return Config{Compact: true, SegmentAge: time.Minute, DeleteRetention: day, MinDirtyRatio: 0.5}
}

// compactAt rolls the log, compacts it, and returns what a restart finds.
func compactAt(t tb, l *Log, after time.Duration) string {
	t.Helper()
	must(t, l.Upkeep(t0.Add(after)))
	must(t, l.Compact(context.Background(), t0.Add(after), 1<<20))
	return contents(t, openLog(t, memOf(l).Clone(), *l.cfg))
}

func TestTombstonesLastUntilTheirHorizon(t *testing.T) {
	l := openLog(t, vfs.NewMem(), compacted())
	put(t, l, plain("a=1", "b=1"), plain("a=2", "c=1"), plain("b"))
	equal(t, "due with only an active segment", l.NeedsCompaction(t0), false)
	equal(t, "log", compactAt(t, l, time.Hour), "2:a=2 3:c=1 4:b")
	l = restart(t, l)
	equal(t, "cleaned to", l.CleanedTo(), 5)
	equal(t, "due before the horizon", l.NeedsCompaction(t0.Add(day)), false)
	equal(t, "log", compactAt(t, l, day), "2:a=2 3:c=1 4:b")
	equal(t, "due at the horizon", l.NeedsCompaction(t0.Add(day+time.Hour)), true)
	equal(t, "log", compactAt(t, l, day+time.Hour), "2:a=2 3:c=1 (4)")
	equal(t, "due afterwards", l.NeedsCompaction(t0.Add(9*day)), false)
}

func TestMarkersGoOnlyAfterTheirTransactions(t *testing.T) {
	cfg := compacted()
	cfg.ProducerExpiry = 2 * day
	l := openLog(t, vfs.NewMem(), cfg)
	put(t, l, plain("a=1"), inTxn(1, 0, "a=x"), inTxn(2, 0, "b=1"), marker(1, false), marker(2, true), plain("c=1"))
	equal(t, "with the producer's last batch", compactAt(t, l, time.Hour), "0:a=1 (1) 2:b=1 3:abort 4:commit 5:c=1")
	equal(t, "once the producer has expired", compactAt(t, l, 2*day), "0:a=1 2:b=1 3:abort 4:commit 5:c=1")
	equal(t, "as the horizon is set", compactAt(t, l, 3*day), "0:a=1 2:b=1 3:abort 4:commit 5:c=1")
	equal(t, "after it", compactAt(t, l, 4*day), "0:a=1 2:b=1 4:commit 5:c=1")
	aborted, err := l.Aborted(0, 6)
	must(t, err)
	equal(t, "aborted", aborted, nil)
}

func TestCompactionStopsAtAnOpenTransactionAndAtYoungRecords(t *testing.T) {
	cfg := compacted()
	cfg.SegmentBytes = 1
	cfg.MinCompactionLag = day
	l := openLog(t, vfs.NewMem(), cfg)
	put(t, l, plain("a=1"), plain("a=2"), inTxn(1, 0, "a=3"), plain("a=4"))
	equal(t, "young", compactAt(t, l, time.Hour), "0:a=1 1:a=2 2:a=3 3:a=4")
	equal(t, "old", compactAt(t, l, 2*day), "(0) 1:a=2 2:a=3 3:a=4")
}

func TestDirtyRatioAndMaxLagDecideWhenToCompact(t *testing.T) {
	cfg := compacted()
	cfg.MaxCompactionLag = day
	l := openLog(t, vfs.NewMem(), cfg)
	put(t, l, plain("a=1"), plain("b=1"), plain("c=1"))
	compactAt(t, l, time.Hour)
	put(t, l, plain("a=2"))
	must(t, l.Upkeep(t0.Add(time.Hour)))
	equal(t, "due", []bool{l.NeedsCompaction(t0.Add(time.Hour)), l.NeedsCompaction(t0.Add(day))}, []bool{false, true})
}

func TestASmallKeyTableConvergesAndSegmentsMerge(t *testing.T) {
	l := openLog(t, vfs.NewMem(), Config{SegmentBytes: 1})
	for i := range 10 {
		put(t, l, plain(fmt.Sprint("a=", i), fmt.Sprint("b=", i), fmt.Sprint("c=", i)))
	}
	l.SetConfig(Config{Compact: true, SegmentAge: time.Minute})
	must(t, l.Upkeep(t0.Add(time.Hour)))
	passes := 0
	for ; l.NeedsCompaction(t0); passes++ {
		must(t, l.Compact(t.Context(), t0, 2*bytesPerKey))
	}
	equal(t, "passes", passes, 15)
	equal(t, "log", contents(t, l), "27:a=9 28:b=9 29:c=9")
	entries, err := l.dir.fs.ReadDir(l.path(""))
	must(t, err)
	equal(t, "files (id, state, segment, summary)", len(entries), 4)
}

func TestCompactionCanBeInterrupted(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	for name, tc := range map[string]struct {
		meanwhile func(*Log) error // Its error fails the write.
		err       error
		want      string
	}{
		"by a full disk":      {func(*Log) error { return syscall.ENOSPC }, syscall.ENOSPC, "0:a=1 1:a=2 2:a=3"},
		"by a truncation":     {func(l *Log) error { return l.TruncateTo(2) }, nil, "0:a=1 1:a=2"},
		"by a move of start":  {func(l *Log) error { return l.AdvanceStart(3) }, nil, ""},
		"but not by a writer": {func(l *Log) error { return l.AppendAt(at(3, plain("a=4")), 0, t0) }, nil, "2:a=3 3:a=4"},
	} {
		t.Run(name, func(t *testing.T) {
			fs := vfs.NewFaulty(vfs.NewMem())
			l := openLog(t, fs, compacted())
			put(t, l, plain("a=1"), plain("a=2"), plain("a=3"))
			must(t, l.Upkeep(t0.Add(time.Hour)))
			fs.Inject(func(op vfs.Op, path string) error {
				if op == vfs.OpWrite && strings.HasSuffix(path, cleanedName) {
					return tc.meanwhile(l)
				}
				return nil
			})
			errorIs(t, l.Compact(ctx, t0, 1<<20), tc.err)
			must(t, l.Err())
			equal(t, "log", contents(t, restart(t, l)), tc.want)
		})
	}
	l := openLog(t, vfs.NewMem(), compacted())
	put(t, l, plain("a=1"), plain("a=2"))
	must(t, l.Upkeep(t0.Add(time.Hour)))
	cancel()
	errorIs(t, l.Compact(ctx, t0, 1<<20), context.Canceled)
}

func TestMarkersThatTheCleanerActedOnAreFinal(t *testing.T) {
	cfg := compacted()
	l := openLog(t, vfs.NewMem(), cfg)
	put(t, l, plain("a=1"), inTxn(1, 0, "a=2"), inTxn(2, 0, "b=1"))
	must(t, l.Upkeep(t0.Add(time.Hour)))
	put(t, l, marker(2, false), inTxn(2, 1, "b=2"), marker(1, true), marker(2, true), plain("c=1"))
	must(t, l.Compact(t.Context(), t0, 1<<20))
	l = restart(t, l)
	equal(t, "cleaned to, and final below", []int64{l.CleanedTo(), l.MinTruncationOffset()}, []int64{3, 6})
	must(t, l.AdvanceStart(3))
	equal(t, "final below, with the cleaned part gone", l.MinTruncationOffset(), 0)
}

func TestCompactionStopsAtTheLowestHold(t *testing.T) {
	cfg := compacted()
	cfg.SegmentBytes = 1
	l := openLog(t, vfs.NewMem(), cfg)
	put(t, l, plain("a=1"), plain("a=2"), plain("a=3"), plain("a=4"))
	l.HoldCompaction("one", 1)
	l.HoldCompaction("two", 2)
	equal(t, "under both", compactAt(t, l, time.Hour), "0:a=1 1:a=2 2:a=3 3:a=4")
	l.ReleaseCompaction("one")
	equal(t, "under the higher", compactAt(t, l, time.Hour), "(0) 1:a=2 2:a=3 3:a=4")
	l.ReleaseCompaction("two")
	equal(t, "under none", compactAt(t, l, time.Hour), "(0) (1) (2) 3:a=4")
}
