package storage

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"golang.org/x/sync/errgroup"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

var flips = flag.Int("flips", 12, "how many bits to flip in each kind of log, open and closed")

// filesUnder returns the contents of the files under a directory, by path.
func filesUnder(t tb, fs vfs.FS, dir string) map[string][]byte {
	files := map[string][]byte{}
	entries, _ := fs.ReadDir(dir) // It may not exist.
	for _, e := range entries {
		path := filepath.Join(dir, e.Name)
		if e.IsDir {
			maps.Copy(files, filesUnder(t, fs, path))
			continue
		}
		data, err := vfs.ReadFile(fs, path)
		must(t, err)
		files[path] = data
	}
	return files
}

// copyOf reads a log as a mirror reads its source: in small pieces, and with other epochs.
func copyOf(twin *Log) func(int64) ([]byte, error) {
	return func(offset int64) ([]byte, error) {
		s, err := twin.Read(offset, noLimit, 500, true)
		if err != nil {
			return nil, err
		}
		defer s.Release()
		data, err := s.AppendTo(nil)
		for b := range batch.All(data) {
			b.SetLeaderEpoch(77)
		}
		return data, err
	}
}

func mendAll(t tb, l, twin *Log) {
	t.Helper()
	for _, d := range l.Damage() {
		must(t, l.Mend(d, copyOf(twin)))
	}
	equal(t, "damage once mended", l.Damage(), nil)
}

// sampleLog returns the disk of a closed log of some kind, with summarized segments and a small last one.
func sampleLog(t *testing.T, kind string, seed uint64) (*vfs.Mem, Config) {
	mem := vfs.NewMem()
	cfg := Config{SegmentBytes: 20_000, Compact: kind == "compacted", DeleteRetention: time.Hour}
	l := openLog(t, mem, cfg)
	pick := picker(seed)
	for i := range 150 {
		record := fmt.Sprintf("%d=%s", pick(60), strings.Repeat("v", pick(600)))
		b := plain(record, "x=1")
		id := int64(pick(4))
		if p, known := l.Producer(id); kind == "transactional" && known && p.TxnFirstOffset >= 0 && pick(2) == 0 {
			b = marker(id, pick(2) == 0)
		} else if kind == "transactional" {
			b = inTxn(id, int32(i), record)
		}
		offset := l.Offsets().End
		if kind == "gapped" {
			offset += int64(pick(3) * pick(300))
		}
		must(t, l.AppendAt(at(offset, b), int32(i/35), t0))
	}
	l.SetHighWatermark(noLimit)
	must(t, l.AdvanceStart(1))
	for range 3 { // Until there is nothing left to merge.
		must(t, l.Compact(t.Context(), t0, 1<<20))
	}
	must(t, l.dir.Close())
	return mem, cfg
}

// checkNothingWrong demands that all that l gives out is what its twin does, and returns how many batches it refuses.
func checkNothingWrong(t tb, l, twin *Log) (refused int) {
	t.Helper()
	o := l.Offsets()
	want := twin.Offsets()
	if o.Start != want.Start || o.End != want.End || o.LastStable > want.LastStable {
		t.Fatalf("offsets = %+v, want %+v", o, want)
	}
	all := readAll(t, twin)
	rest := concat(all...)
	for _, b := range all {
		want := rest
		rest = rest[len(b):]
		s, err := l.Read(max(o.Start, b.BaseOffset()), noLimit, 1500, true)
		if err != nil {
			errorIs(t, err, ErrDamaged, kerr.KafkaStorageError)
			refused++
			continue
		}
		got := make([]byte, s.size) // Not through AppendTo, whose own check would hide a fault of Read's.
		must(t, s.file.use(func(f vfs.File) error { return s.readAt(f, got, s.pos) }))
		s.Release()
		if !bytes.HasPrefix(want, got) {
			t.Fatalf("wrong bytes at offset %d", b.BaseOffset())
		}
	}
	got, err := l.Aborted(o.Start, o.LastStable)
	must(t, err)
	aborted, err := twin.Aborted(o.Start, o.LastStable)
	must(t, err)
	equal(t, "aborted", got, aborted)
	if found, _, err := l.OffsetForTime(startMs, noLimit); err == nil && found.Offset != firstOffset(t, twin) {
		t.Fatalf("found offset %d by time", found.Offset)
	}
	return refused
}

func firstOffset(t tb, l *Log) int64 {
	found, _, err := l.OffsetForTime(startMs, noLimit)
	must(t, err)
	return found.Offset
}

func checkEqual(t tb, l, twin *Log) {
	t.Helper()
	if !bytes.Equal(concat(readAll(t, l)...), concat(readAll(t, twin)...)) {
		t.Fatalf("the batches are not the twin's")
	}
	l.SetHighWatermark(noLimit)
	equal(t, "offsets", l.Offsets(), twin.Offsets())
	equal(t, "producers", l.Producers(), twin.Producers())
	got, err := l.Aborted(0, noLimit)
	want, twinErr := twin.Aborted(0, noLimit)
	must(t, errors.Join(err, twinErr))
	equal(t, "aborted", got, want)
	equal(t, "epochs", fmt.Sprint(l.epochs), fmt.Sprint(twin.epochs))
}

// chooseBit favours segments, and in them the fields that the CRC leaves out.
func chooseBit(files map[string][]byte, pick func(int) int) (path string, bit int64) {
	paths := slices.DeleteFunc(slices.Sorted(maps.Keys(files)), func(path string) bool { return len(files[path]) == 0 })
	path = paths[pick(len(paths))]
	if pick(2) == 0 {
		paths = slices.DeleteFunc(paths, func(path string) bool { return !strings.HasSuffix(path, logSuffix) })
		path = paths[max(pick(len(paths)), pick(len(paths)))]
	}
	if !strings.HasSuffix(path, logSuffix) || pick(4) == 0 {
		return path, int64(pick(8 * len(files[path])))
	}
	batches := slices.Collect(batch.All(files[path]))
	before := len(concat(batches[:pick(len(batches))]...))
	return path, int64(8*before + pick(8*[]int{crcFrom, crcFrom, batch.HeaderSize + 9}[pick(3)]))
}

func TestAFlippedBitIsFoundNeverServedAndMended(t *testing.T) {
	for seed, kind := range []string{"plain", "gapped", "transactional", "compacted"} {
		sound, cfg := sampleLog(t, kind, uint64(seed))
		twin := openLog(t, sound.Clone(), cfg)
		pick := picker(uint64(seed))
		files := filesUnder(t, sound, dataDir)
		for i := range 2 * *flips {
			path, bit := chooseBit(files, pick)
			running := i%2 == 0
			c := prefixed{t, fmt.Sprintf("%s log, running %v, bit %d of %s", kind, running, bit, path)}
			mem := sound.Clone()
			var l *Log
			if running {
				l = openLog(c, mem, cfg)
			} else if pick(2) == 0 {
				must(c, mem.RemoveAll(filepath.Join(dataDir, cleanName)))
			}
			must(c, mem.FlipBit(path, bit))
			if !running {
				l = openLog(c, mem, cfg)
			}
			if pick(2) == 0 {
				checkNothingWrong(c, l, twin)
			}
			must(c, errors.Join(l.Scrub(t.Context(), nil), l.dir.Scrub()))
			want := 0
			if strings.HasSuffix(path, logSuffix) {
				want = 1
			}
			if pick(2) == 0 {
				l = restart(c, l)
			}
			equal(c, "damaged ranges", len(l.Damage()), want)
			equal(c, "batches refused", checkNothingWrong(c, l, twin), want)
			must(c, l.Compact(t.Context(), t0, 1<<20))
			mendAll(c, l, twin)
			checkEqual(c, l, twin)
			checkEqual(c, openLog(c, mem.CrashClone(0), cfg), twin)
			after := filesUnder(c, mem, dataDir)
			for name, data := range files {
				if strings.HasSuffix(name, logSuffix) && !bytes.Equal(after[name], data) {
					c.Fatalf("%s differs from the twin's", name)
				}
			}
			equal(c, "saved files", len(filesUnder(c, mem, filepath.Join(dataDir, truncatedName))), want)
			checkSummaries(c, l)
		}
	}
}

func checkSummaries(t tb, l *Log) {
	for _, s := range l.segments[:len(l.segments)-1] {
		_, err := s.checkSummary(l.dir.fs)
		must(t, err)
		equal(t, "unsummed", s.unsummed, false)
	}
}

func TestEveryBitOfABatchIsCovered(t *testing.T) {
	sound := vfs.NewMem()
	l := openLog(t, sound, Config{})
	must(t, l.AppendAt(concat(at(0, plain("a=1")), at(100, plain("b=1")), at(900, plain("c=1"))), 4, t0))
	l.SetHighWatermark(noLimit)
	must(t, l.dir.Checkpoint()) // Nothing is synced, and there is no summary.
	size := int64(len(plain("a=1")))
	for bit := 8 * size; bit < 3*8*size; bit++ { // Of the middle batch and the last.
		mem := sound.Clone()
		must(t, mem.FlipBit(l.segments[0].file.path, bit))
		damaged := openLog(t, mem, Config{})
		c := prefixed{t, fmt.Sprint("bit ", bit)}
		equal(c, "ranges", len(damaged.Damage()), 1)
		equal(c, "batches refused", checkNothingWrong(c, damaged, l), 1)
	}
}

func TestAMarkerInAHoleHoldsBackTheLastStableOffset(t *testing.T) {
	mem := vfs.NewMem()
	l := openLog(t, mem, Config{})
	put(t, l, plain("a=1"), inTxn(1, 0, "b=1"), marker(1, false), inTxn(1, 1, "c=1"), marker(1, true), plain("d=1"))
	must(t, l.dir.Close())
	twin := openLog(t, mem.Clone(), Config{})
	must(t, mem.FlipBit(l.segments[0].file.path, 8*(2*70+68)))

	l = openLog(t, mem, Config{SegmentBytes: 1})
	for _, log := range []*Log{l, twin} {
		put(t, log, plain("e=1"), plain("f=1"))
		must(t, errors.Join(log.Upkeep(t0), log.TruncateTo(7)))
	}
	l = restart(t, l)
	equal(t, "last stable", l.Offsets().LastStable, 1)
	_, err := l.Aborted(0, 6)
	errorIs(t, err, ErrDamaged)

	trimmed := openLog(t, mem.Clone(), Config{})
	must(t, trimmed.AdvanceStart(3))
	equal(t, "once trimmed", []Offsets{trimmed.Offsets(), restart(t, trimmed).Offsets()}, []Offsets{{3, 7, 7, 7}, {3, 7, 7, 7}})
	equal(t, "damage once trimmed", trimmed.Damage(), nil)

	mendAll(t, l, twin)
	checkEqual(t, l, twin)
	checkEqual(t, restart(t, l), twin)
}

func TestMendRefusesOtherBatches(t *testing.T) {
	mem, segment := threeSegments(t)
	must(t, mem.FlipBit(segment(2), 8*66))
	var logged strings.Builder
	d, err := OpenDir(mem, dataDir, DirOptions{Logger: slog.New(slog.NewTextHandler(&logged, nil))})
	must(t, err)
	l, err := d.Open(testID, Config{})
	must(t, err)
	read := 0
	for range 2 {
		must(t, l.Scrub(t.Context(), func(bytes int) error {
			read += bytes
			return nil
		}))
	}
	equal(t, "times reported", strings.Count(logged.String(), "found damage"), 1)
	if read < 2*5*70 {
		t.Errorf("two scrubs told of %d bytes", read)
	}
	for name, b := range map[string]batch.Batch{
		"another value": at(2, plain("c=2")),
		"more records":  at(2, plain("c=1", "d=1")),
		"a gap":         at(3, plain("d=1")),
	} {
		errorIs(prefixed{t, name}, l.Mend(l.Damage()[0], func(int64) ([]byte, error) { return b, nil }), ErrMismatch)
	}
	equal(t, "saved", filesUnder(t, mem, filepath.Join(dataDir, truncatedName)), nil)
	_, err = l.Cut(2, t0)
	must(t, err)
	equal(t, "damage once cut", restart(t, l).Damage(), nil)
}

func TestACompactedLogTakesFewerRecordsOnlyIfThatIsSafe(t *testing.T) {
	for name, tc := range map[string]struct {
		batches []batch.Batch // The second is damaged.
		want    string        // Empty for a mismatch.
	}{
		"a value that was replaced":    {[]batch.Batch{plain("a=1"), plain("b=1"), plain("b=2")}, "0:a=1 2:b=2 3:z=1"},
		"an earlier one replaced too":  {[]batch.Batch{plain("a=1"), plain("a=2"), plain("a=3")}, "0:a=1 2:a=3 3:z=1"},
		"a tombstone that is needed":   {[]batch.Batch{plain("a=1"), plain("a"), plain("b=1")}, ""},
		"a tombstone that is not":      {[]batch.Batch{plain("b=1"), plain("a"), plain("c=1")}, "0:b=1 2:c=1 3:z=1"},
		"the marker of an earlier one": {[]batch.Batch{inTxn(1, 0, "a=1"), marker(1, false), inTxn(1, 1, "b=1"), marker(1, true)}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			mem := vfs.NewMem()
			l := openLog(t, mem, compacted())
			put(t, l, append(tc.batches, plain("z=1"))...)
			must(t, l.dir.Close())
			ahead := openLog(t, mem.Clone(), compacted())
			for _, after := range []time.Duration{time.Hour, 1000 * time.Hour, 2000 * time.Hour} {
				must(t, errors.Join(ahead.Upkeep(t0.Add(after)), ahead.Compact(t.Context(), t0.Add(after), 1<<20)))
			}
			var disks []*vfs.Mem
			l = openLog(t, beforeEachChange(mem, func(vfs.Op) { disks = append(disks, mem.CrashClone(uint64(len(disks)))) }), compacted())
			must(t, mem.FlipBit(l.segments[0].file.path, int64(8*(len(tc.batches[0])+64))))
			must(t, l.Scrub(t.Context(), nil))
			disks = nil
			err := l.Mend(l.Damage()[0], copyOf(ahead))
			if tc.want == "" {
				errorIs(t, err, ErrMismatch)
				return
			}
			must(t, err)
			equal(t, "log", contents(t, l), tc.want)
			for _, fs := range append(disks, mem.CrashClone(0)) {
				l := openLog(t, fs, compacted())
				mendAll(t, l, ahead)
				equal(t, "log after a power cut", contents(t, l), tc.want)
			}
		})
	}
}

func TestACompactedLogRefusesOtherRecords(t *testing.T) {
	mem, segment := threeSegments(t)
	must(t, mem.FlipBit(segment(2), 8*66))
	l := openLog(t, mem, compacted())
	twin := openLog(t, vfs.NewMem(), Config{})
	put(t, twin, plain("a=1"), plain("b=1"), plain("c=2"), plain("d=1"))
	must(t, l.Scrub(t.Context(), nil))
	errorIs(t, l.Mend(l.Damage()[0], copyOf(twin)), ErrMismatch)
}

func TestADamagedLogCanBeCutAnywhere(t *testing.T) {
	for name, spoil := range map[string]func(mem *vfs.Mem, path string) error{
		"a flipped length": func(mem *vfs.Mem, path string) error { return mem.FlipBit(path, 8*10) },
		"a lost file":      (*vfs.Mem).RemoveAll,
	} {
		for offset := range int64(7) {
			c := prefixed{t, fmt.Sprintf("%s, offset %d", name, offset)}
			mem, segment := threeSegments(c)
			twin := openLog(c, mem.Clone(), Config{})
			must(c, spoil(mem, segment(2)))
			l := openLog(c, mem, Config{})
			_, err := openLog(c, mem.Clone(), Config{}).ResetSaving(offset, t0)
			must(c, err)
			_, err = l.Cut(offset, t0)
			must(c, err)
			l = openLog(c, mem.CrashClone(0), Config{})
			if end := l.Offsets().End; end != offset && (end != 2 || offset != 3) {
				c.Fatalf("the log ends at %d", end)
			}
			must(c, errors.Join(l.Scrub(t.Context(), nil), twin.TruncateTo(l.Offsets().End)))
			mendAll(c, l, twin)
			checkEqual(c, l, twin)
		}
	}
}

func TestBytesThatCannotBeReadAreDamageUntilTheyCan(t *testing.T) {
	mem, segment := threeSegments(t)
	fs := vfs.NewFaulty(mem)
	l := openLog(t, fs, Config{})
	whole := contents(t, l)
	failures := 1
	fs.Inject(func(op vfs.Op, path string) error {
		if op != vfs.OpRead || path != segment(2) || failures == 0 {
			return nil
		}
		failures--
		return syscall.EIO
	})
	equal(t, "log despite one failure", contents(t, l), whole)
	failures = 1000
	_, err := l.Read(2, noLimit, 1000, true)
	errorIs(t, err, ErrDamaged, syscall.EIO)
	equal(t, "ranges", len(l.Damage()), 1)
	failures = 0
	equal(t, "log", contents(t, l), whole)
	equal(t, "damage", l.Damage(), nil)
}

func TestUnsyncedBytesThatAreGoneBecomeDamage(t *testing.T) {
	mem := vfs.NewMem()
	fs := vfs.NewFaulty(mem)
	l := openLog(t, fs, Config{})
	put(t, l, plain("a=1"), plain("b=1"))
	twin := openLog(t, mem.Clone(), Config{})
	fs.Fail(syscall.EIO)
	errorIs(t, l.Sync(), syscall.EIO)
	fs.Fail(nil)
	edit(t, mem, l.segments[0].file.path, func(b []byte) []byte { return b[:80] })
	must(t, l.Revive())
	put(t, l, plain("c=1"))
	errorHolds(t, l.Damage()[0].Cause, "offsets 1 to 1")
	mendAll(t, l, twin)
	equal(t, "log", contents(t, restart(t, l)), "0:a=1 1:b=1 2:c=1")
}

// keepSections cuts a file down to its first n sections, as format 1 wrote it.
func keepSections(n int) func([]byte) []byte {
	return func(data []byte) []byte {
		end := 0
		for range n {
			end += sectionHeaderSize + int(binary.BigEndian.Uint32(data[end:]))
		}
		return data[:end]
	}
}

func TestFormatOneOpensWholeAndGainsSumsAsItIsScrubbed(t *testing.T) {
	old, cfg := sampleLog(t, "plain", 1)
	twin := openLog(t, old.Clone(), cfg)
	for path := range filesUnder(t, old, dataDir) {
		if strings.HasSuffix(path, summarySuffix) {
			edit(t, old, path, keepSections(3))
		}
	}
	edit(t, old, filepath.Join(dataDir, checkpointName), keepSections(1))
	must(t, vfs.WriteFile(old, filepath.Join(dataDir, identityName), []byte(`{"formatVersion": 1, "directoryId": "a", "nodeId": 1}`)))

	second := int64(8 * len(readAll(t, twin)[0]))
	for _, bit := range []int64{-1, second + 7*8, second + 11*8, second + 15*8 + 3, second + 26*8, second + 70*8} {
		c := prefixed{t, fmt.Sprint("bit ", bit)}
		mem := old.Clone()
		l := openLog(c, mem, cfg)
		if bit >= 0 {
			must(c, mem.FlipBit(l.segments[0].file.path, bit))
		}
		equal(c, "any batch refused", checkNothingWrong(c, l, twin) > 0, bit >= 0)
		mendAll(c, l, twin)
		must(c, errors.Join(l.Scrub(t.Context(), nil), l.dir.Scrub()))
		l = restart(c, l)
		checkEqual(c, l, twin)
		checkSummaries(c, l)
		equal(c, "checksum", len(l.dir.identity.Checksum), 8)
	}
}

func TestDamagedNamesLoseNothing(t *testing.T) {
	sound, segment := threeSegments(t)
	for path, data := range filesUnder(t, sound, dataDir) {
		name := []byte(filepath.Base(path))
		for bit := range eachFlip(name) {
			if len(data) > 0 || bit%5 > 0 || bytes.ContainsAny(name, "/\x00") {
				continue
			}
			mem := sound.Clone()
			must(t, mem.Rename(path, filepath.Join(filepath.Dir(path), string(name))))
			if bit%2 == 0 {
				must(t, mem.RemoveAll(filepath.Join(dataDir, cleanName)))
			}
			equal(t, "log with "+string(name), contents(t, openLog(t, mem, Config{})), "0:a=1 1:b=1 2:c=1 3:d=1 4:e=1 5:f=1")
		}
	}
	must(t, sound.FlipBit(filepath.Join(dataDir, checkpointName), 99))
	l := openLog(t, sound, Config{})
	equal(t, "clean with a damaged checkpoint", l.dir.WasClean(), false)
	equal(t, "end", l.Offsets().End, 6)
	_, err := vfs.ReadFile(sound, filepath.Join(filepath.Dir(segment(0)), "..", checkpointName+damagedSuffix))
	must(t, err)
}

func TestADamagedStateFileNeedsAnotherReplicaOrSalvage(t *testing.T) {
	mem, _ := threeSegments(t)
	l := openLog(t, mem, Config{})
	must(t, errors.Join(l.AdvanceStart(2), l.dir.Close(), mem.FlipBit(l.path(stateName), 70)))
	size, err := fileSize(mem, l.path(stateName))
	must(t, errors.Join(err, mem.FlipBit(l.path(stateName), 8*size-1))) // In its second copy too.
	d := openDir(t, mem)
	_, err = d.Open(testID, Config{})
	errorIs(t, err, ErrDamaged, kerr.KafkaStorageError)
	errorHolds(t, err, l.path(stateName), l.path(salvageName))
	must(t, vfs.WriteFile(mem, l.path(salvageName), nil))
	l, err = d.Open(testID, Config{})
	must(t, err)
	equal(t, "log", contents(t, restart(t, l)), "2:c=1 3:d=1 4:e=1 5:f=1")
}

func TestReadersNeverSeeAMixtureWhileALogIsMended(t *testing.T) {
	mem, cfg := sampleLog(t, "transactional", 1)
	twin := openLog(t, mem.Clone(), cfg)
	l := openLog(t, mem, cfg)
	all := readAll(t, twin)
	files := filesUnder(t, mem, l.path(""))
	maps.DeleteFunc(files, func(path string, _ []byte) bool { return !strings.HasSuffix(path, logSuffix) })
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var g errgroup.Group
	g.Go(func() error {
		for i := 1; ctx.Err() == nil; i = 1 + (i+7)%(len(all)-1) {
			s, err := l.Read(all[i].BaseOffset(), all[i].EndOffset(), 1, true)
			var data []byte
			if err == nil {
				data, err = s.AppendTo(nil)
				s.Release()
			}
			if !errors.Is(err, ErrDamaged) && !bytes.Equal(data, all[i]) {
				return errors.Join(err, fmt.Errorf("wrong bytes at offset %d", all[i].BaseOffset()))
			}
		}
		return nil
	})
	g.Go(func() (err error) {
		for i := 0; i < 300 && err == nil; i++ {
			_, err = l.Append(plain("a=1"), 9, t0)
			err = errors.Join(err, l.Upkeep(t0), l.dir.Sync(), l.dir.Checkpoint())
		}
		return err
	})
	pick := picker(1)
	for range 30 {
		must(t, mem.FlipBit(chooseBit(files, pick)))
		must(t, l.Scrub(ctx, nil))
		for _, d := range l.Damage() {
			must(t, l.Mend(d, copyOf(twin)))
		}
	}
	stop()
	must(t, g.Wait())
	must(t, l.Scrub(t.Context(), nil))
	equal(t, "batches", readAll(t, restart(t, l))[:len(all)], all)
}

func TestAMendThatFailsCanBeRepeated(t *testing.T) {
	for _, summary := range []bool{true, false} { // With it the bytes are restored in place.
		for _, cause := range []error{syscall.ENOSPC, syscall.EMFILE, syscall.EIO} {
			for n, failed := 0, true; failed; n++ {
				c := prefixed{t, fmt.Sprintf("summary %v, %q from operation %d on", summary, cause, n)}
				mem, segment := threeSegments(c)
				twin := openLog(c, mem.Clone(), Config{})
				fs := vfs.NewFaulty(mem)
				edit(c, mem, segment(2), func(b []byte) []byte { return b[:30] })
				if !summary {
					must(c, mem.RemoveAll(strings.TrimSuffix(segment(2), logSuffix)+summarySuffix))
				}
				l := openLog(c, fs, Config{})
				spared := n
				fs.Inject(func(vfs.Op, string) error {
					spared--
					if spared < 0 {
						return cause
					}
					return nil
				})
				failed = l.Mend(l.Damage()[0], copyOf(twin)) != nil
				fs.Inject(nil)
				crashed := openLog(c, mem.CrashClone(uint64(n)), Config{})
				must(c, l.Revive())
				for _, l := range []*Log{l, crashed} {
					checkNothingWrong(c, l, twin)
					mendAll(c, l, twin)
					checkEqual(c, restart(c, l), twin)
				}
			}
		}
	}
}
