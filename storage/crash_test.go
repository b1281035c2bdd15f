package storage

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/kmirror/kmirror/storage/vfs"
)

func picker(seed uint64) func(int) int { return rand.New(rand.NewPCG(seed, 1)).IntN }

// prefixed names the case in a failure.
type prefixed struct {
	tb
	prefix string
}

func (p prefixed) Fatalf(format string, args ...any) {
	p.Helper()
	p.tb.Fatalf("%s: %s", p.prefix, fmt.Sprintf(format, args...))
}

// beforeEachChange calls visit before every operation that changes a filesystem.
func beforeEachChange(mem *vfs.Mem, visit func(op vfs.Op)) vfs.FS {
	fs := vfs.NewFaulty(mem)
	fs.Inject(func(op vfs.Op, _ string) error {
		if op != vfs.OpRead {
			visit(op)
		}
		return nil
	})
	return fs
}

// A disk is what a crash left, and the models that it may hold.
type disk struct {
	name       string
	fs         *vfs.Mem
	candidates []model
}

// recoverAndCheck opens the disk, and goes on to use it. With again, it cuts the
// power during the recovery too.
func (k disk) recoverAndCheck(test tb, cfg Config, pick func(int) int, again bool) {
	t := prefixed{test, k.name}
	var later []disk
	recovering := again
	l := openLog(t, beforeEachChange(k.fs, func(vfs.Op) {
		if recovering {
			later = append(later, disk{k.name + ", and in recovery", k.fs.CrashClone(uint64(pick(1000))), k.candidates})
		}
	}), cfg)
	recovering = false
	m, err := afterCrash(l, k.candidates...)
	must(t, err)
	m.check(t, l, pick)

	b := at(m.end, plain("after=crash"))
	must(t, l.AppendAt(b, 1000, t0))
	must(t, l.Sync())
	m.appended(b).check(t, openLog(t, k.fs.CrashClone(uint64(pick(1000))), cfg), pick)
	for _, k := range later {
		k.recoverAndCheck(test, cfg, pick, false)
	}
}

func TestPowerCutAtEveryOperationKeepsASyncedPrefix(t *testing.T) {
	seen := map[vfs.Op]int{}
	for seed := range *crashWorkloads {
		mem := vfs.NewMem()
		cfg := modelConfig([]int64{300, 12_000}[seed%2])
		luck := picker(seed + 1000)
		var disks []disk
		count := 0
		fs := beforeEachChange(mem, func(op vfs.Op) {
			seen[op]++
			count++
			name := fmt.Sprintf("seed %d, operation %d (%s)", seed, count, op)
			disks = append(disks, disk{name: name, fs: mem.CrashClone(uint64(luck(1000)))})
			if luck(4) == 0 {
				disks = append(disks, disk{name: name + " without loss of power", fs: mem.Clone()})
			}
		})
		d := &driver{pick: picker(seed), log: openLog(t, fs, cfg), now: t0}
		must(t, d.log.dir.RaiseFormat(FormatVersion))
		for step := range 61 {
			before := d.model
			if step < 60 {
				must(t, d.step())
			} else {
				must(t, d.log.dir.Close())
			}
			after := d.model
			after.synced = min(after.synced, before.synced)
			for _, k := range disks {
				k.candidates = []model{before, after}
				if len(after.batches) >= len(before.batches) && after.start == before.start && after.end >= before.end {
					k.candidates = []model{after, before}
				}
				k.recoverAndCheck(t, cfg, luck, luck(8) == 0)
			}
			// An operation that has returned is decided, whatever else is lost.
			disks = nil
			disk{fmt.Sprintf("seed %d, after step %d", seed, step), mem.CrashClone(0), []model{d.model}}.recoverAndCheck(t, cfg, luck, false)
		}
	}
	for _, op := range []vfs.Op{vfs.OpCreate, vfs.OpWrite, vfs.OpSync, vfs.OpTruncate, vfs.OpRename, vfs.OpRemove} {
		if seen[op] == 0 {
			t.Errorf("no workload did a %s", op)
		}
	}
}

var crashWorkloads = flag.Uint64("crash.workloads", 2, "how many random workloads to cut the power in")

// Unlike a power cut, a failing operation is seen by the code, which must not
// make things worse or claim success.
func TestFailureOfEveryOperationIsReportedAndRecoverable(t *testing.T) {
	cfg := modelConfig(300)
	for n := 0; ; n++ {
		mem := vfs.NewMem()
		fs := vfs.NewFaulty(mem)
		d := &driver{pick: picker(4), log: openLog(t, fs, cfg), now: t0}
		fs.CrashAt(n)
		var before model
		var err error
		for step := 0; step < 50 && err == nil; step++ {
			before = d.model
			err = d.step()
		}
		if err == nil {
			return // The workload outran the crash: every point is covered.
		}
		if !errors.Is(err, vfs.ErrCrashed) {
			t.Fatalf("operation %d: %v", n, err)
		}
		_ = d.log.dir.Close() // It may have nothing left to write.
		equal(t, "files left open", d.log.dir.files.open, 0)
		before.cleanedTo = max(before.cleanedTo, d.model.cleanedTo)
		disk{fmt.Sprint("operation ", n), mem.CrashClone(uint64(n)), []model{before, d.model}}.recoverAndCheck(t, cfg, picker(0), false)
	}
}

// Random workloads seldom hit the few operations in which a cut or a compaction
// swaps files, with the right ones lost. So these get many power cuts each.
func TestPowerCutsWhileFilesAreSwapped(t *testing.T) {
	compact := func(l *Log) error { return l.Compact(t.Context(), t0, 1<<20) }
	for name, tc := range map[string]struct {
		summarized bool
		change     func(*Log) error
		after      func(model) model
	}{
		"compaction of unsynced segments":   {false, compact, func(m model) model { return m }},
		"compaction of summarized segments": {true, compact, func(m model) model { return m }},
		"truncation":                        {true, func(l *Log) error { return l.TruncateTo(1) }, func(m model) model { return m.truncated(1) }},
		"deletion": {
			false, func(l *Log) error { return l.AdvanceStart(3) }, func(m model) model { return m.advanced(3) },
		},
	} {
		mem := vfs.NewMem()
		cfg := modelConfig(150)
		luck := picker(1)
		var disks []*vfs.Mem
		watching := false
		l := openLog(t, beforeEachChange(mem, func(vfs.Op) {
			for i := 0; watching && i < 24; i++ {
				disks = append(disks, mem.CrashClone(uint64(luck(1<<20))))
			}
		}), cfg)
		m := model{cleanedTo: 6}
		for i := range 7 {
			// Of unequal sizes, so that the old summary of a merged segment ends inside a batch.
			b := plain(fmt.Sprintf("%c=%d", "aabcddd"[i], []int{0, 1, 222, 3, 4, 5, 6}[i]))
			put(t, l, b)
			m = m.appended(b)
		}
		if tc.summarized {
			must(t, l.Upkeep(t0))
			must(t, mem.SyncAll(dataDir)) // As in time the kernel does, to the summaries too.
			m.synced = 6
		}
		watching = true
		l.SetConfig(modelConfig(300))
		must(t, tc.change(l))
		for i, fs := range disks {
			k := disk{fmt.Sprintf("%s, cut %d", name, i), fs, []model{m, tc.after(m)}}
			if l := openLog(t, fs.Clone(), cfg); l.CleanedTo() > l.Offsets().End {
				t.Fatalf("%s: cleaned to %d, beyond %+v", k.name, l.CleanedTo(), l.Offsets())
			}
			k.recoverAndCheck(t, cfg, luck, false)
		}
	}
}
