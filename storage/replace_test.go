package storage

import (
	"fmt"
	"slices"
	"syscall"
	"testing"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	oldContents = "0:a=old 1:b=old"
	newContents = "0:a=new 2:c=new"
)

func oldLog(t tb, fs vfs.FS) *Log {
	l := openLog(t, fs, Config{SegmentBytes: 50})
	put(t, l, plain("a=old"), plain("b=old"))
	l.SetHighWatermark(2)
	must(t, l.Sync())
	must(t, l.dir.Checkpoint())
	return l
}

// replace stops at the first error.
func replace(l *Log) error {
	r, err := l.NewReplacement(0)
	if err != nil {
		return err
	}
	defer r.Discard()
	for _, step := range []func() error{
		func() error { return r.AppendAt(at(0, plain("a=new")), 5, t0) },
		func() error { return r.AppendAt(at(2, plain("c=new")), 5, t0) },
		r.Seal,
		r.Install,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	_, err = l.dir.Open(testID, *l.cfg)
	return err
}

// holdsOneWholeLog also checks that the old log is saved if it has been replaced.
func holdsOneWholeLog(t tb, l *Log) (replaced bool) {
	got := contents(t, l)
	if !slices.Contains([]string{oldContents, newContents}, got) || len(l.Damage()) > 0 {
		t.Fatalf("the log holds %q, with the damage %v", got, l.Damage())
	}
	if got == oldContents {
		return false
	}
	saved, _ := l.dir.fs.ReadDir(dataDir + "/truncated/" + testID.String())
	for _, e := range saved {
		ls, _ := listLog(l.dir.fs, dataDir+"/truncated/"+testID.String()+"/"+e.Name)
		if len(ls.bases) == 2 {
			return true
		}
	}
	t.Fatalf("the old log is not among %v", saved)
	return true
}

func TestAPowerCutDuringAReplacementLeavesTheOldLogOrTheNew(t *testing.T) {
	mem := vfs.NewMem()
	var disks []*vfs.Mem
	replacing := false
	l := oldLog(t, beforeEachChange(mem, func(vfs.Op) {
		if replacing {
			disks = append(disks, mem.Clone(), mem.CrashClone(0), mem.CrashClone(uint64(len(disks))), mem.CrashClone(uint64(len(disks)+1)))
		}
	}))
	replacing = true
	must(t, replace(l))
	replacing = false
	outcomes := map[bool]int{}
	for i, disk := range disks {
		t := prefixed{t, fmt.Sprint("disk ", i)}
		outcomes[holdsOneWholeLog(t, openLog(t, disk, *l.cfg))]++
		staged, _ := disk.ReadDir(dataDir + "/" + stagingName)
		equal(t, "staged logs after a start", len(staged), 0)
	}
	if outcomes[true] == 0 || outcomes[false] == 0 {
		t.Errorf("outcomes, by whether the log was replaced: %v", outcomes)
	}
	equal(t, "replaced for good", holdsOneWholeLog(t, openLog(t, mem.CrashClone(0), *l.cfg)), true)
}

func TestAReplacementOnAFailingDiskLeavesTheOldLogOrTheNew(t *testing.T) {
	for failFrom := 0; ; failFrom++ {
		fs := vfs.NewFaulty(vfs.NewMem())
		l := oldLog(t, fs)
		calls := 0
		fs.Inject(func(vfs.Op, string) error {
			calls++
			if calls > failFrom {
				return syscall.ENOSPC
			}
			return nil
		})
		err := replace(l)
		fs.Inject(nil)
		t := prefixed{t, fmt.Sprint("failing from call ", failFrom)}
		reopened, openErr := l.dir.Open(testID, *l.cfg)
		must(t, openErr)
		replaced := holdsOneWholeLog(t, reopened)
		if err == nil {
			equal(t, "replaced", replaced, true)
			equal(t, "offsets", reopened.Offsets(), Offsets{0, 3, 3, 3})
			return
		}
	}
}
