package storage

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/kmirror/kmirror/storage/vfs"
)

// Whatever an unsynced segment holds, recovery keeps a sound prefix of it, which
// every reader can then be let loose on.
func FuzzSegmentRecovery(f *testing.F) {
	f.Add(concat(inTxn(1, 0, "a=1", "b"), at(5, marker(1, false)), at(6, plain("a=2"))))
	f.Add(concat(plain("a=1"), plain("a=1")))
	f.Add(make([]byte, 100))
	f.Fuzz(func(t *testing.T, data []byte) {
		fs := vfs.NewMem()
		l := openLog(t, fs, compacted())
		put(t, l, plain("a=1"))
		must(t, vfs.WriteFile(fs, l.segments[0].file.path, data))
		l = openLog(t, fs.Clone(), compacted())
		if !bytes.HasPrefix(data, concat(readAll(t, l)...)) {
			t.Fatal("the log is not a prefix of the file")
		}
		if l.Offsets().End <= maxBaseOffset {
			put(t, l, plain("z=1"))
		} else if _, err := l.Append(plain("z=1"), 0, t0); !errors.Is(err, errOffsetsUsedUp) {
			t.Fatalf("an append that recovery would refuse got %v", err)
		}
		must(t, l.Upkeep(t0.Add(time.Hour)))
		// A sound CRC does not make the records sound, so these may fail, but not panic.
		_, _, _ = l.MaxTimestamp(noLimit)
		_ = l.Compact(context.Background(), t0, 1<<20)
		equal(t, "end", restart(t, l).Offsets().End, l.Offsets().End)
	})
}

// The section is given a sound CRC, so that the decoders behind it are reached.
func FuzzSectionDecoders(f *testing.F) {
	l := openLog(f, vfs.NewMem(), Config{SegmentBytes: 1})
	put(f, l, inTxn(1, 0, "a"), marker(1, false), plain("b"))
	must(f, l.dir.Close())
	for _, path := range []string{l.segments[0].summaryPath(), l.dir.join(checkpointName)} {
		body, err := loadSection(l.dir.fs, path, 0, 0)
		must(f, err)
		f.Add(body)
	}
	f.Add(l.producers.encode())
	f.Fuzz(func(t *testing.T, body []byte) {
		l := openLog(t, vfs.NewMem(), Config{})
		put(t, l, plain("a"))
		fs := l.dir.fs
		s := *l.segments[0]
		for _, data := range [][]byte{body, bytes.Repeat(appendSection(nil, body, 0), 5)} {
			for _, path := range []string{s.summaryPath(), l.path(stateName), l.path(damageName), l.dir.join(checkpointName)} {
				must(t, vfs.WriteFile(fs, path, data))
			}
			_, _ = readSummary(fs, &s)
			_, _ = loadState(fs, l.path(stateName))
			_, _ = l.dir.loadCheckpoint()
			_, _ = s.readIndex(fs)
			_, _ = s.checkSummary(fs)
			_, _ = l.loadDamage()
			_, _ = parseIdentity(data)
		}
		if ps, err := decodeProducers(body); err == nil {
			again, err := decodeProducers(ps.encode())
			must(t, err)
			equal(t, "producers", len(again.byID), len(ps.byID))
		}
	})
}

// Whatever overwrites a stretch of a synced segment, the log opens, gives out nothing wrong, and can be mended.
func FuzzOverwrittenSegment(f *testing.F) {
	f.Add(uint16(60), bytes.Repeat([]byte{0x55}, 14), false)
	f.Add(uint16(300), bytes.Repeat([]byte{0x01}, 69), false)
	f.Add(uint16(100), make([]byte, 200), true)
	f.Add(uint16(8), []byte{0, 0, 1, 2}, false)
	f.Fuzz(func(t *testing.T, pos uint16, data []byte, summarized bool) {
		mem := vfs.NewMem()
		l := openLog(t, mem, Config{})
		put(t, l, plain("a=1"), inTxn(1, 0, "b=1"), plain("c=1", "d=1"), marker(1, false), plain("e=1"), plain("f=1"))
		if summarized {
			l.SetConfig(Config{SegmentBytes: 1})
			put(t, l, plain("g=1"))
		}
		must(t, l.dir.Close())
		twin := openLog(t, mem.Clone(), Config{})
		edit(t, mem, l.segments[0].file.path, func(b []byte) []byte {
			copy(b[int(pos)%len(b):], data)
			return b
		})
		l = openLog(t, mem, Config{})
		checkNothingWrong(t, l, twin)
		mendAll(t, l, twin)
		checkEqual(t, l, twin)
	})
}
