package storage

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

var shortageWorkloads = flag.Uint64("shortage.workloads", 2, "how many workloads to run for each kind of failing call")

func diskOf(capacity int64) *vfs.Mem {
	mem := vfs.NewMem()
	mem.SetCapacity(capacity)
	return mem
}

// fill appends until the log refuses, and returns the refusal.
func fill(l *Log) error {
	for {
		if _, err := l.Append(batchOf(10_000), 0, t0); err != nil {
			return err
		}
	}
}

// hog takes all the free space, as another program might.
func hog(t tb, mem *vfs.Mem) {
	_, free, err := mem.Space("/")
	must(t, err)
	must(t, vfs.WriteFile(mem, fmt.Sprint("/hog", mem.Used()), make([]byte, free)))
}

func TestTheDefaultReserveSuitsTheVolume(t *testing.T) {
	got := []int64{defaultReserve(20 << 20), defaultReserve(1 << 30), defaultReserve(2 << 40)}
	equal(t, "reserves", got, []int64{4 << 20, 64 << 20, 1 << 30})
}

func TestOnlyEssentialWritesUseTheReserve(t *testing.T) {
	mem := diskOf(2 << 20)
	l := openLog(t, mem, Config{SegmentBytes: 100_000})
	err := fill(l)
	errorIs(t, err, ErrNoRoom, kerr.KafkaStorageError)
	errorHolds(t, err, dataDir, "reserve")
	errorIs(t, l.AppendAt(at(l.Offsets().End, plain("a")), 0, t0), ErrNoRoom)
	errorIs(t, l.dir.Room(), ErrNoRoom)
	must(t, l.Err())
	if size := l.Size(); size < 1_600_000 || size > 2<<20-defaultReserve(2<<20) {
		t.Fatalf("the log took %d bytes", size)
	}
	put(t, l, marker(1, false))
	internal, err := l.dir.Open(LogID{Topic: "__internal"}, Config{Essential: true})
	must(t, err)
	hog(t, mem)
	put(t, internal, batchOf(50_000))
	must(t, l.dir.Checkpoint())

	must(t, l.AdvanceStart(20))
	errorIs(t, l.dir.Room(), ErrNoRoom)
	must(t, l.AdvanceStart(100))
	must(t, l.dir.Room())
	equal(t, "the reserve file is back", l.dir.ReleaseReserve(0), true)
	put(t, l, plain("a=1"))
}

func TestACoordinatorsLogLeavesHalfOfTheReserve(t *testing.T) {
	for name, appendTo := range map[string]func(*Log) error{
		"leader": func(l *Log) error {
			_, err := l.Append(batchOf(10_000), 0, t0)
			return err
		},
		"follower": func(l *Log) error { return l.AppendAt(at(l.Offsets().End, batchOf(10_000)), 0, t0) },
	} {
		const capacity = 4 << 20
		l := openLog(t, diskOf(capacity), Config{Coordinator: true})
		var err error
		for err == nil {
			err = appendTo(l)
		}
		errorIs(t, err, ErrNoRoom)
		errorIs(t, l.dir.RoomForClient(1), ErrNoRoom)
		if left, half := capacity-l.Size(), defaultReserve(capacity)/2; left < half || left > half+20_000 {
			t.Errorf("the %s left %d bytes, want about %d", name, left, half)
		}
	}
}

func TestTheReserveFileOutlastsAProgramThatTakesAllItFinds(t *testing.T) {
	mem := diskOf(20 << 20)
	l := openLog(t, mem, Config{Essential: true})
	whole := l.dir.reserve.held
	for range 20 {
		hog(t, mem)
		put(t, l, plain("a=1"))
	}
	for range 200 { // Checkpoints stop before they have fed it the rest.
		hog(t, mem)
		l.dir.changed.Store(true)
		if err := l.dir.CheckpointSparingly(); err != nil {
			errorIs(t, err, ErrNoRoom)
		}
	}
	hog(t, mem)
	put(t, l, batchOf(200_000))

	mem.SetCapacity(mem.Used() + 2*whole)
	equal(t, "scarce", l.dir.RetakeReserve(), true)
	equal(t, "the reserve file", l.dir.reserve.held, l.dir.measure().fileBytes())
}

func TestACoordinatorBorrowsAndPaysBackOnADiskThatAnotherProgramFilled(t *testing.T) {
	mem := diskOf(20 << 20)
	l := openLog(t, mem, Config{Coordinator: true, Compact: true})
	hog(t, mem)
	record := "key=" + strings.Repeat("v", 4000)
	for range 500 { // Twice the reserve file.
		must(t, l.dir.RoomForClient(4100))
		put(t, l, plain(record))
		l.SetHighWatermark(l.Offsets().End)
		must(t, l.Shrink(t.Context(), t0, 1<<20))
	}
	for l.dir.RoomForClient(4100) == nil {
		put(t, l, plain(record))
	}
	if l.Size() > 150_000 {
		t.Errorf("the log borrowed %d bytes", l.Size())
	}
}

func TestAFullDiskOpensAndServesReads(t *testing.T) {
	mem := diskOf(1 << 20)
	l := openLog(t, mem, Config{})
	put(t, l, plain("a=1"))
	must(t, l.Sync())
	put(t, l, plain("b=1"))
	must(t, l.dir.Checkpoint())
	for l.dir.ReleaseReserve(0) {
	}
	mem = mem.CrashClone(0) // The lost tail makes recovery want to write.
	mem.SetCapacity(1)

	l = openLog(t, mem, Config{})
	equal(t, "log", contents(t, l), "0:a=1")
	_, err := l.Append(plain("c=1"), 0, t0)
	errorIs(t, err, ErrNoRoom)
	mem.SetCapacity(1 << 20)
	put(t, l, plain("d=1"))
	equal(t, "log", contents(t, restart(t, l)), "0:a=1 1:d=1")
}

func TestAnAppendThatFindsTheDiskFullLeavesNoTrace(t *testing.T) {
	for _, segmentBytes := range []int64{1, 1 << 20} {
		mem := diskOf(1 << 20)
		l := openLog(t, mem, Config{SegmentBytes: segmentBytes})
		put(t, l, plain("a=1"))
		used := mem.Used()
		mem.SetCapacity(used + 100)
		errorIs(t, l.AppendAt(concat(at(1, plain("b=1")), at(2, plain("c=1"))), 0, t0), ErrNoRoom, syscall.ENOSPC)
		must(t, l.Err())
		equal(t, "bytes used", mem.Used(), used)
		mem.SetCapacity(1 << 20)
		put(t, l, plain("d=1"))
		equal(t, "log", contents(t, openLog(t, mem.Clone(), Config{})), "0:a=1 1:d=1")
	}
}

func TestIdleFilesAreClosedWhenDescriptorsRunOut(t *testing.T) {
	fs := vfs.NewFaulty(vfs.NewMem())
	l := openLog(t, fs, Config{SegmentBytes: 1})
	fs.Inject(func(op vfs.Op, _ string) error {
		if op == vfs.OpCreate && l.dir.files.open >= 2 {
			return syscall.EMFILE
		}
		return nil
	})
	put(t, l, plain("a"), plain("b"), plain("c"), plain("d"), plain("e"))
}

// savedBatches returns the batches of the segment files under a directory, in order.
func savedBatches(t tb, fs vfs.FS, dir string) (all []batch.Batch) {
	entries, _ := fs.ReadDir(dir) // There is none before the first cut.
	for _, e := range entries {
		if e.IsDir {
			all = append(all, savedBatches(t, fs, filepath.Join(dir, e.Name))...)
		} else if strings.HasSuffix(e.Name, logSuffix) {
			data, err := vfs.ReadFile(fs, filepath.Join(dir, e.Name))
			must(t, err)
			all = slices.AppendSeq(all, batch.All(data))
		}
	}
	return all
}

func TestACutDoesNotFillTheDisk(t *testing.T) {
	for name, tc := range map[string]struct {
		segmentBytes, offset int64
		fits                 bool
	}{
		"whole segments":            {30_000, 5, true},
		"most of one segment":       {1 << 30, 5, true},
		"the end of one segment":    {1 << 30, 135, true},
		"everything":                {1 << 30, 0, true},
		"the middle of one segment": {1 << 30, 70, false},
	} {
		t.Run(name, func(t *testing.T) {
			mem := diskOf(220_000)
			cfg := Config{SegmentBytes: tc.segmentBytes}
			var disks []*vfs.Mem
			watching := false
			l := openLog(t, beforeEachChange(mem, func(vfs.Op) {
				if watching {
					disks = append(disks, mem.Clone(), mem.CrashClone(uint64(len(disks)/2)))
				}
			}), cfg)
			for range 140 {
				put(t, l, batchOf(1000))
			}
			must(t, l.Sync())
			all := readAll(t, l)
			used := mem.Used()
			watching = true
			saved, err := l.Cut(tc.offset, t0)
			watching = false
			if !tc.fits {
				errorIs(t, err, ErrNoRoom)
				equal(t, "bytes used, and the end", []int64{mem.Used(), l.Offsets().End}, []int64{used, 140})
				return
			}
			must(t, err)
			equal(t, "end", l.Offsets().End, tc.offset)
			errorHolds(t, errors.New(saved), "/data/truncated/orders-3/")
			put(t, l, plain("a=1"))
			must(t, l.TruncateTo(max(0, tc.offset-1)))
			if !bytes.HasSuffix(concat(savedBatches(t, mem, saved)...), concat(all[tc.offset:]...)) {
				t.Fatal("the tail was not saved")
			}
			for i, fs := range disks {
				end := openLog(t, fs, cfg).Offsets().End
				if end != 140 && (end != tc.offset || !bytes.HasSuffix(concat(savedBatches(t, fs, saved)...), concat(all[end:]...))) {
					t.Fatalf("after crash %d the log ends at %d, and the rest is not saved", i, end)
				}
			}
		})
	}
}

func TestResetSavingKeepsTheWholeLog(t *testing.T) {
	mem := vfs.NewMem()
	l := openLog(t, mem, Config{SegmentBytes: 150})
	put(t, l, plain("a=1"), plain("b=1"), plain("c=1"), plain("d=1"))
	must(t, l.AdvanceStart(1))
	want := readAll(t, l)
	saved, err := l.ResetSaving(9, t0)
	must(t, err)
	equal(t, "saved", savedBatches(t, mem.CrashClone(0), saved), want)
	equal(t, "offsets", l.Offsets(), Offsets{9, 9, 9, 9})
}

// A forgetfulFS drops what a failed fsync should have written, as Linux does: the bytes can still be read, but no
// later fsync makes them durable unless they are written again.
type forgetfulFS struct {
	vfs.FS
	failing bool
	owed    map[string]int // By path: the bytes written since the last fsync that succeeded.
	dropped map[string]int
}

type forgetfulFile struct {
	vfs.File
	fs   *forgetfulFS
	path string
}

func (fs *forgetfulFS) OpenFile(path string, flag int) (vfs.File, error) {
	f, err := fs.FS.OpenFile(path, flag)
	return forgetfulFile{f, fs, path}, err
}

func (f forgetfulFile) WriteAt(p []byte, at int64) (int, error) {
	f.fs.owed[f.path] += len(p)
	f.fs.dropped[f.path] = max(0, f.fs.dropped[f.path]-len(p))
	return f.File.WriteAt(p, at)
}

func (f forgetfulFile) Sync() error {
	owed := f.fs.owed[f.path]
	f.fs.owed[f.path] = 0
	if f.fs.failing {
		f.fs.dropped[f.path] += owed
		return syscall.EIO
	}
	if f.fs.dropped[f.path] > 0 {
		return nil
	}
	return f.File.Sync()
}

func TestReviveWritesUnsyncedBytesAgain(t *testing.T) {
	mem := vfs.NewMem()
	fs := &forgetfulFS{FS: mem, owed: map[string]int{}, dropped: map[string]int{}}
	l := openLog(t, fs, Config{})
	put(t, l, plain("a=1"), plain("b=1"))
	fs.failing = true
	errorIs(t, l.Sync(), syscall.EIO)
	errorIs(t, l.Revive(), syscall.EIO)
	fs.failing = false
	must(t, l.Revive())
	must(t, l.Err())
	equal(t, "log after a power cut", contents(t, openLog(t, mem.CrashClone(0), Config{})), "0:a=1 1:b=1")
}

func TestEveryShortagePassesWithoutHarm(t *testing.T) {
	for _, cause := range []error{syscall.ENOSPC, syscall.EMFILE, syscall.EIO} {
		for _, op := range []vfs.Op{vfs.OpRead, vfs.OpCreate, vfs.OpWrite, vfs.OpSync, vfs.OpTruncate, vfs.OpRename, vfs.OpRemove} {
			failures := 0
			for seed := range *shortageWorkloads {
				failures += runShortages(prefixed{t, fmt.Sprintf("%s failing with %q, seed %d", op, cause, seed)}, op, cause, seed)
			}
			if failures == 0 {
				t.Errorf("no %s failed with %q", op, cause)
			}
		}
	}
}

// runShortages runs a workload in which one kind of call fails now and then, and returns how many did.
func runShortages(t tb, failing vfs.Op, cause error, seed uint64) (failures int) {
	mem := vfs.NewMem()
	cfg := modelConfig([]int64{300, 12_000}[seed%2])
	luck := picker(seed + 500)
	fs := vfs.NewFaulty(mem)
	d := &driver{pick: picker(seed), log: openLog(t, fs, cfg), now: t0}
	other := LogID{Topic: "other", LocalID: 1}
	for range 8 {
		spared := luck(6)
		fs.Inject(func(op vfs.Op, _ string) error {
			if op != failing {
				return nil
			}
			spared--
			if spared >= 0 {
				return nil
			}
			failures++
			return cause
		})
		for range 10 {
			before := d.model
			if err := d.step(); err != nil {
				errorIs(t, err, cause)
				// A change that fails has happened wholly or not at all.
				if o := d.log.Offsets(); o.Start == before.start && o.End == before.end && d.log.generation == d.generation {
					before.cleanedTo = d.model.cleanedTo
					if d.model.end < before.end || d.model.start != before.start {
						before.cleanedTo = max(before.cleanedTo, d.log.CleanedTo())
					}
					d.model = before
				}
			}
		}
		if l, err := d.log.dir.Open(other, Config{}); err == nil {
			_, _ = l.Append(plain("a=1"), 0, t0) // It may fail, and so may the removal.
			_ = d.log.dir.Remove(other)
		}
		fs.Inject(nil)
		if errors.Is(cause, syscall.EMFILE) {
			must(t, d.log.Err())
		}
		must(t, d.log.Revive())
		must(t, d.log.dir.Room())
		must(t, d.log.dir.Remove(other))
		d.model.check(t, d.log, luck)
		d.model.check(t, openLog(t, mem.Clone(), cfg), luck)
		disk{"after a power cut", mem.CrashClone(uint64(luck(1000))), []model{d.model}}.recoverAndCheck(t, cfg, luck, false)
		failures += openDespite(t, mem.Clone(), d.model, cfg, failing, cause, luck)
	}
	must(t, d.log.dir.Close())
	l := openLog(t, mem, cfg)
	equal(t, "clean", l.dir.WasClean(), true)
	d.model.check(t, l, luck)
	return failures
}

// openDespite recovers a log while one kind of call fails, and again once it works.
func openDespite(t tb, mem *vfs.Mem, m model, cfg Config, failing vfs.Op, cause error, luck func(int) int) (failures int) {
	fs := vfs.NewFaulty(mem)
	dir := openDir(t, fs)
	spared := luck(20)
	fs.Inject(func(op vfs.Op, _ string) error {
		if op != failing {
			return nil
		}
		spared--
		if spared >= 0 {
			return nil
		}
		failures++
		return cause
	})
	if _, err := dir.Open(testID, cfg); err != nil && (!errors.Is(err, cause) || errors.Is(err, io.ErrUnexpectedEOF)) {
		t.Fatalf("Open failed with %v", err)
	}
	fs.Inject(nil)
	l, err := dir.Open(testID, cfg)
	must(t, err)
	must(t, l.Revive())
	m.check(t, l, luck)
	return failures
}

func TestTheFormatRisesOnlyWhenAsked(t *testing.T) {
	mem := vfs.NewMem()
	d := openDir(t, mem)
	equal(t, "version", d.identity.Version, 1)
	must(t, errors.Join(d.RaiseFormat(2), d.RaiseFormat(1), d.SetIdentity(Identity{"c", 1})))
	equal(t, "version", openDir(t, mem.CrashClone(0)).identity.Version, 2)
	errorHolds(t, d.RaiseFormat(3), "only up to 2")
}

func TestEveryFlipOfTheIdentityIsHealed(t *testing.T) {
	mem := vfs.NewMem()
	d := openDir(t, mem)
	must(t, d.SetIdentity(Identity{"cluster", 1}))
	size, err := fileSize(mem, d.join(identityName))
	must(t, err)
	for bit := int64(0); bit < 8*size; bit += 11 {
		fs := mem.Clone()
		must(t, fs.FlipBit(d.join(identityName), bit))
		equal(t, fmt.Sprint("identity with a flip of bit ", bit), openDir(t, fs).identity, d.identity)
	}
}
