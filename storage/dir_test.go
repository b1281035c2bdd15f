package storage

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/storage/vfs"
)

func TestADirectoryKeepsItsIdentityAndHasOneUser(t *testing.T) {
	path := filepath.Join(t.TempDir(), "a", "b")
	d, err := OpenDir(vfs.OS(), path, DirOptions{})
	must(t, err)
	equal(t, "new identity", d.Identity(), Identity{NodeID: -1})
	must(t, d.SetIdentity(Identity{"c", 4}))
	_, err = OpenDir(vfs.OS(), path, DirOptions{})
	errorIs(t, err, vfs.ErrLocked)
	must(t, d.Close())

	again, err := OpenDir(vfs.OS(), path, DirOptions{})
	must(t, err)
	defer again.Close()
	equal(t, "identity", again.Identity(), Identity{"c", 4})
	equal(t, "id", again.ID(), d.ID())
	equal(t, "clean", []bool{d.WasClean(), again.WasClean()}, []bool{false, true})
}

func TestForeignDirectoriesAreRefused(t *testing.T) {
	for want, file := range map[string][2]string{
		"Apache Kafka":         {"meta.properties", "node.id=1"},
		"format version 3":     {identityName, `{"formatVersion": 3, "directoryId": {}}`},
		"read " + identityName: {identityName, "{"},
		"holds orders-0":       {"orders-0/x", ""},
	} {
		fs := vfs.NewMem()
		path := filepath.Join(dataDir, file[0])
		must(t, vfs.MkdirAll(fs, filepath.Dir(path)))
		must(t, vfs.WriteFile(fs, path, []byte(file[1])))
		for range 2 { // A refusal leaves no lock behind.
			_, err := OpenDir(fs, dataDir, DirOptions{})
			errorHolds(t, err, dataDir, want)
		}
	}
}

func TestLogsComeAndGoByLocalID(t *testing.T) {
	l := openLog(t, vfs.NewMem(), Config{})
	equal(t, "logs before an append", l.dir.List(), nil)
	put(t, l, plain("a=1"))
	must(t, l.dir.Close())

	d := openDir(t, l.dir.fs)
	newer := LogID{testID.Topic, testID.Partition, 8}
	_, err := d.Open(newer, Config{})
	errorHolds(t, err, "local id 0000000000000007")
	must(t, d.Remove(newer))
	equal(t, "logs", d.List(), []LogID{testID})
	l, err = d.Open(testID, Config{})
	must(t, err)
	must(t, d.Remove(testID))
	_, err = l.Append(plain("b=1"), 0, t0)
	errorIs(t, err, ErrClosed, kerr.NotLeaderForPartition)

	l, err = d.Open(newer, Config{})
	must(t, err)
	equal(t, "offsets", l.Offsets(), Offsets{})
	_, err = d.Open(LogID{Topic: "../x"}, Config{})
	errorHolds(t, err, "cannot name a directory")
}

func TestRemovalIsWholeAtEveryPowerCut(t *testing.T) {
	mem := vfs.NewMem()
	var disks []*vfs.Mem
	watching := false
	l := openLog(t, beforeEachChange(mem, func(vfs.Op) {
		for seed := uint64(0); watching && seed < 16; seed++ {
			disks = append(disks, mem.CrashClone(seed))
		}
	}), Config{SegmentBytes: 1})
	put(t, l, plain("a=1"), plain("b=1"))
	must(t, errors.Join(l.Sync(), l.dir.Checkpoint()))
	watching = true
	must(t, l.dir.Remove(testID))
	// The checkpoint still vouches for two records, but not of the log that comes back.
	l, err := l.dir.Open(testID, Config{})
	must(t, err)
	put(t, l, plain("c=1"))
	must(t, l.Sync())
	seen := map[string]bool{}
	for _, fs := range disks {
		seen[contents(t, openLog(t, fs, Config{}))] = true
	}
	equal(t, "outcomes", seen, map[string]bool{"0:a=1 1:b=1": true, "": true, "0:c=1": true})
}

func TestManyLogsCostOneSync(t *testing.T) {
	mem := vfs.NewMem()
	syncs := 0
	d := openDir(t, beforeEachChange(mem, func(op vfs.Op) {
		if op == vfs.OpSync {
			syncs++
		}
	}))
	syncs = 0
	for i := range int32(parallelSyncs + 1) {
		l, err := d.Open(LogID{Topic: "t", Partition: i}, Config{})
		must(t, err)
		put(t, l, plain("a"))
		must(t, l.Upkeep(t0))
	}
	equal(t, "syncs to create", syncs, 0)
	must(t, errors.Join(d.Sync(), d.Sync()))
	equal(t, "syncs", syncs, 1)
	must(t, errors.Join(d.Checkpoint(), d.Checkpoint()))
	equal(t, "syncs with two checkpoints", syncs, 3)

	after := openDir(t, mem.CrashClone(0))
	equal(t, "logs", after.List(), d.List())
	must(t, after.Close())
	equal(t, "clean though never recovered", openDir(t, after.fs).WasClean(), false)
	if size := unsafe.Sizeof(Log{}); size > 448 {
		t.Errorf("an idle Log takes %d bytes", size)
	}
}

// threeSegments returns a closed directory whose log has six records in three segments.
func threeSegments(t tb) (*vfs.Mem, func(base int64) string) {
	fs := vfs.NewMem()
	l := openLog(t, fs, Config{SegmentBytes: 150})
	put(t, l, plain("a=1"), plain("b=1"), plain("c=1"), plain("d=1"), plain("e=1"), plain("f=1"))
	must(t, l.dir.Close())
	return fs, func(base int64) string { return l.path(segmentName(base, logSuffix)) }
}

func TestAVanishedLogIsRememberedUntilForgotten(t *testing.T) {
	fs, segment := threeSegments(t)
	must(t, fs.RemoveAll(filepath.Dir(segment(0))))
	must(t, openDir(t, fs).Close())
	d := openDir(t, fs)
	equal(t, "vanished", d.Vanished(), []LogID{testID})
	d.ForgetVanished()
	must(t, d.Close())
	equal(t, "vanished once forgotten", openDir(t, fs).Vanished(), nil)
}

func TestALogThatLostItsIDFileHasVanished(t *testing.T) {
	fs, segment := threeSegments(t)
	dir := filepath.Dir(segment(0))
	entries, err := fs.ReadDir(dir)
	must(t, errors.Join(err, fs.RemoveAll(filepath.Join(dataDir, cleanName))))
	for _, e := range entries {
		if strings.HasSuffix(e.Name, ".id") {
			must(t, fs.RemoveAll(filepath.Join(dir, e.Name)))
		}
	}
	equal(t, "vanished", openDir(t, fs).Vanished(), []LogID{testID})
}

func edit(t tb, fs vfs.FS, path string, change func([]byte) []byte) {
	data, err := vfs.ReadFile(fs, path)
	must(t, err)
	must(t, vfs.WriteFile(fs, path, change(data)))
}

func TestDamageToSyncedDataIsNamedAndStaysUntilMendedOrSalvaged(t *testing.T) {
	size := len(plain("a=1"))
	const five = "0:a=1 1:b=1 2:c=1 3:d=1 4:e=1"
	for name, tc := range map[string]struct {
		base           int64
		change         func([]byte) []byte // Nil deletes the file.
		where, salvage string
	}{
		"a flipped bit": {4, func(b []byte) []byte {
			b[size+65]++
			return b
		}, "4.log is damaged at byte 70, offsets 5 to 5", five},
		"a short last file":    {4, func(b []byte) []byte { return b[:size] }, "4.log is damaged at byte 70, offsets 5 to 5", five},
		"a short earlier file": {2, func(b []byte) []byte { return b[:size+9] }, "2.log is damaged at byte 70", "0:a=1 1:b=1 2:c=1"},
		"zeroes": {4, func(b []byte) []byte {
			clear(b[:size])
			return b
		}, "offsets 4 to 4", "0:a=1 1:b=1 2:c=1 3:d=1"},
		"a lost last file":   {4, nil, "offsets 4 to 5", "0:a=1 1:b=1 2:c=1 3:d=1"},
		"a lost middle file": {2, nil, "offsets 2 to 3", "0:a=1 1:b=1"},
		"a lost first file":  {0, nil, "offsets 0 to 1", ""},
	} {
		for _, summaries := range []bool{true, false} {
			t.Run(fmt.Sprint(name, ", summaries ", summaries), func(t *testing.T) {
				fs, segment := threeSegments(t)
				twin := openLog(t, fs.Clone(), Config{})
				dir := filepath.Dir(segment(0))
				if tc.change == nil {
					must(t, fs.RemoveAll(segment(tc.base)))
				} else {
					edit(t, fs, segment(tc.base), tc.change)
				}
				if !summaries {
					must(t, fs.RemoveAll(filepath.Join(dir, segmentName(tc.base, summarySuffix))))
				}
				l := openLog(t, fs, Config{})
				for range 2 {
					equal(t, "end", l.Offsets().End, 6)
					equal(t, "damaged ranges", len(l.Damage()), 1)
					errorIs(t, l.Damage()[0].Cause, ErrDamaged, kerr.KafkaStorageError)
					errorHolds(t, l.Damage()[0].Cause, tc.where)
					l = restart(t, l)
				}

				mended := openLog(t, fs.Clone(), Config{})
				put(t, mended, plain("g=1"))
				mendAll(t, mended, twin)
				equal(t, "mended", contents(t, restart(t, mended)), five+" 5:f=1 6:g=1")

				must(t, l.dir.Close())
				must(t, vfs.WriteFile(fs, filepath.Join(dir, salvageName), nil))
				equal(t, "damage once salvaged", openLog(t, fs, Config{}).Damage(), nil)
				equal(t, "salvaged", contents(t, openLog(t, fs.CrashClone(0), Config{})), tc.salvage)
				_, err := vfs.ReadFile(fs, filepath.Join(dir, salvageName))
				errorIs(t, err, os.ErrNotExist)
				if saved := filesUnder(t, fs, filepath.Join(dataDir, truncatedName)); tc.base < 4 && len(saved) == 0 {
					t.Fatal("the later segments were not saved")
				}
			})
		}
	}
}

func TestDamageUnderASummaryFailsTheRead(t *testing.T) {
	fs, segment := threeSegments(t)
	edit(t, fs, segment(0), func(b []byte) []byte {
		b[8] = 0x70
		return b
	})
	_, err := openLog(t, fs, Config{}).Read(0, noLimit, 1000, true)
	errorIs(t, err, kerr.KafkaStorageError)
	errorHolds(t, err, segment(0)+" is damaged at byte 0")
}

func TestWhatRecoveryDiscardsIsLogged(t *testing.T) {
	fs, segment := threeSegments(t)
	edit(t, fs, segment(4), func(b []byte) []byte { return append(b, at(6, plain("g=1"))[:40]...) })
	must(t, errors.Join(fs.Mkdir(dataDir+"/stray-1"), vfs.WriteFile(fs, dataDir+"/stray-1/notes", nil), fs.Mkdir(dataDir+"/metadata")))
	var logged strings.Builder
	d, err := OpenDir(fs, dataDir, DirOptions{Logger: slog.New(slog.NewTextHandler(&logged, nil))})
	must(t, err)
	l, err := d.Open(testID, Config{})
	must(t, err)
	equal(t, "end", l.Offsets().End, 6)
	errorHolds(t, errors.New(logged.String()), "cutting a tail", segment(4), "saved=/data/truncated/orders-3/", "to=/data/truncated/stray-1/")
	_, err = fs.ReadDir(dataDir + "/metadata")
	must(t, err)
}

func TestCutSavesWhatItDrops(t *testing.T) {
	fs := vfs.NewMem()
	l := openLog(t, fs, Config{SegmentBytes: 160})
	for _, want := range []string{"/data/truncated/orders-3/20231114T221320.000Z", "/data/truncated/orders-3/20231114T221320.001Z"} {
		must(t, l.Reset(0))
		put(t, l, plain("a=1"), plain("b=1", "c=1"), plain("d=1"), plain("e=1"))
		tail := readAll(t, l)[1:]
		saved, err := l.Cut(2, t0)
		must(t, err)
		equal(t, "path", saved, want)
		equal(t, "saved", savedBatches(t, fs.CrashClone(0), saved), tail)
		equal(t, "log", contents(t, l), "0:a=1")
	}
	saved, err := l.Cut(1, t0)
	must(t, err)
	equal(t, "path of no tail", saved, "")
}
