package storage

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

// uncheckpointed returns a log with four batches that no checkpoint knows of, each perhaps synced.
func uncheckpointed(t tb, synced bool) (*vfs.Mem, *Log) {
	mem := vfs.NewMem()
	l := openLog(t, mem, Config{})
	must(t, l.dir.RaiseFormat(FormatVersion))
	for i := range 4 {
		put(t, l, plain(fmt.Sprint("a=", i)))
		if synced {
			must(t, l.Sync())
		}
	}
	return mem, l
}

func TestAFlippedBitInSyncedRecordsBeyondTheCheckpointIsDamage(t *testing.T) {
	sound, twin := uncheckpointed(t, true)
	for bit := range 8 * twin.Size() {
		c := prefixed{t, fmt.Sprint("bit ", bit)}
		mem := sound.Clone()
		must(c, mem.FlipBit(twin.segments[0].file.path, bit))
		openLog(c, mem, Config{}) // It dies before its first checkpoint too.
		l := openLog(c, mem.Clone(), Config{})
		equal(c, "ranges", len(l.Damage()), 1)
		errorHolds(c, l.Damage()[0].Cause, "salvage", "docs/storage.md")
		equal(c, "batches refused", checkNothingWrong(c, l, twin), 1)
		mendAll(c, l, twin)
		checkEqual(c, l, twin)
	}
}

func TestSyncedRecordsBeyondTheCheckpointAreMissed(t *testing.T) {
	sound, twin := uncheckpointed(t, true)
	path := twin.segments[0].file.path
	for name, change := range map[string]func([]byte) []byte{
		"cut short": func(b []byte) []byte { return b[:100] },
		"zeroed": func(b []byte) []byte {
			clear(b[128:])
			return b
		},
	} {
		c := prefixed{t, name}
		mem := sound.Clone()
		edit(c, mem, path, change)
		l := openLog(c, mem, Config{})
		equal(c, "end", l.Offsets().End, 4)
		mendAll(c, l, twin)
		checkEqual(c, l, twin)
	}
	must(t, sound.RemoveAll(filepath.Dir(path)))
	equal(t, "vanished", openDir(t, sound.Clone()).Vanished(), []LogID{testID})
}

func TestWithoutNotesAFlippedBitIsToldFromALostWrite(t *testing.T) {
	sound, twin := uncheckpointed(t, true)
	path := twin.segments[0].file.path
	must(t, sound.RemoveAll(filepath.Join(dataDir, notesName)))
	for _, at := range []int64{11, 16, 30, 68} {
		c := prefixed{t, fmt.Sprint("byte ", at)}
		mem := sound.Clone()
		must(c, mem.FlipBit(path, 8*at))
		l := openLog(c, mem, Config{})
		equal(c, "end", l.Offsets().End, 4)
		equal(c, "ranges", len(l.Damage()), 1)
	}
	for from, want := range map[int]string{0: "", 70: "0:a=0"} {
		mem := sound.Clone()
		edit(t, mem, path, func(b []byte) []byte {
			clear(b[from:sectorBytes])
			return b
		})
		l := openLog(t, mem, Config{})
		equal(t, "damage after a lost sector", l.Damage(), nil)
		equal(t, "log after a lost sector", contents(t, l), want)
	}
}

func TestAGapBeforeTheLastBatchIsBelievedOnlyOfALogThatHasGaps(t *testing.T) {
	sound, twin := uncheckpointed(t, false)
	for bit := range int64(64) {
		mem := sound.Clone()
		must(t, mem.FlipBit(twin.segments[0].file.path, 8*3*70+bit))
		l := openLog(t, mem, Config{})
		put(t, l, plain("b=1"))
		equal(t, fmt.Sprint("log after bit ", bit), contents(t, restart(t, l)), "0:a=0 1:a=1 2:a=2 3:b=1")
	}
	inner := sound.Clone()
	must(t, openLog(t, inner, Config{}).AppendAt(concat(at(4, plain("b=1")), at(69, plain("c=1"))), 0, t0))
	equal(t, "end after a gap inside an append", openLog(t, inner.Clone(), Config{}).Offsets().End, 70)
	must(t, twin.AppendAt(at(68, plain("b=1")), 0, t0))
	const want = "0:a=0 1:a=1 2:a=2 3:a=3 68:b=1"
	equal(t, "after a kill", contents(t, openLog(t, sound.Clone(), Config{})), want)
	must(t, twin.Sync())
	equal(t, "after a power cut", contents(t, openLog(t, sound.CrashClone(0), Config{})), want)
}

func TestAGapThatAnOlderReleaseWroteIsBelieved(t *testing.T) {
	mem := vfs.NewMem()
	l := openLog(t, mem, Config{})
	must(t, errors.Join(l.AppendAt(at(64, plain("a=1")), 0, t0), mem.RemoveAll(l.path(gapsName))))
	for range 2 {
		mem = mem.Clone()
		d := openDir(t, mem)
		must(t, d.RaiseFormat(FormatVersion))
		l, err := d.Open(testID, Config{})
		must(t, err)
		equal(t, "log", contents(t, l), "64:a=1")
	}
}

func TestACheckpointDropsOnlyTheNotesThatItCovers(t *testing.T) {
	mem := vfs.NewMem()
	fs := vfs.NewFaulty(mem)
	l := openLog(t, fs, Config{})
	put(t, l, plain("a=1"))
	must(t, l.Sync())
	fs.Inject(func(op vfs.Op, path string) error {
		if op != vfs.OpRename || !strings.HasSuffix(path, checkpointName) {
			return nil
		}
		put(t, l, plain("b=1"))
		return l.Sync()
	})
	must(t, l.dir.Checkpoint())
	fs.Inject(nil)
	notes, err := vfs.ReadFile(mem, l.dir.join(notesName))
	must(t, err)
	_, m, size := parseNote(notes)
	equal(t, "the note that is left", []int64{m.synced, int64(size)}, []int64{2, int64(len(notes))})
	must(t, l.dir.Checkpoint())
	if _, err := mem.Stat(l.dir.join(notesName)); err == nil {
		t.Error("notes are left that the checkpoint covers")
	}
}

func FuzzNote(f *testing.F) {
	mem, _ := uncheckpointed(f, true)
	notes, err := vfs.ReadFile(mem, filepath.Join(dataDir, notesName))
	must(f, err)
	_, _, size := parseNote(notes)
	f.Add(notes[sectionHeaderSize:size])
	f.Fuzz(func(t *testing.T, body []byte) {
		for _, data := range [][]byte{body, appendSection(nil, body, 0), slices.Concat(body, make([]byte, batch.HeaderSize))} {
			if _, _, size := parseNote(data); size > len(data) {
				t.Fatalf("a note of %d bytes in %d", size, len(data))
			}
		}
	})
}
