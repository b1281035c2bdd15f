package storage

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kmirror/kmirror/storage/vfs"
)

const smallTable = minSpillKeys * bytesPerKey

// putManyKeys writes values, tombstones and transactions, with several times the keys of a small table.
func putManyKeys(t tb, l *Log, r *rand.Rand, firstProducer int64) {
	for i := range int64(200) {
		var records []string
		for range 100 {
			records = append(records, fmt.Sprint("k", r.IntN(8*minSpillKeys), []string{"", "=a", "=b", "=c"}[r.IntN(4)]))
		}
		id := firstProducer + i
		if r.IntN(4) == 0 {
			put(t, l, inTxn(id, 0, records...), marker(id, r.IntN(2) == 0))
		} else {
			put(t, l, plain(records...))
		}
	}
}

func TestKeysBeyondTheTableAreCompactedInOnePass(t *testing.T) {
	cfg := compacted()
	cfg.SegmentBytes = 32 << 10
	var results []string
	for _, mapBytes := range []int{1 << 20, smallTable} {
		r := rand.New(rand.NewPCG(1, 1))
		l := openLog(t, vfs.NewMem(), cfg)
		for round := range int64(3) { // The later ones meet a clean part, and the last its tombstones' horizon.
			putManyKeys(t, l, r, 1000*round)
			now := t0.Add(time.Hour + time.Duration(round)*day*3/4)
			must(t, l.Upkeep(now))
			must(t, l.Compact(t.Context(), now, mapBytes))
			equal(t, "cleaned to", l.CleanedTo(), l.Offsets().End)
		}
		results = append(results, contents(t, restart(t, l)))
	}
	if results[0] != results[1] {
		t.Error("a small table leaves other records than a large one")
	}
}

func TestCompactionWithoutRoomForItsKeysTakesSeveralPasses(t *testing.T) {
	var results []string
	for _, full := range []bool{false, true} {
		fs := vfs.NewFaulty(vfs.NewMem())
		l := openLog(t, fs, compacted())
		putManyKeys(t, l, rand.New(rand.NewPCG(1, 1)), 0)
		fs.Inject(func(op vfs.Op, path string) error {
			if full && op == vfs.OpWrite && strings.HasSuffix(path, spoolName) {
				return syscall.ENOSPC
			}
			return nil
		})
		must(t, l.Upkeep(t0.Add(time.Hour)))
		passes := 0
		for ; l.CleanedTo() < l.Offsets().End; passes++ {
			must(t, l.Compact(t.Context(), t0.Add(time.Hour), smallTable))
		}
		equal(t, "several passes", passes > 1, full)
		results = append(results, contents(t, l))
	}
	if results[0] != results[1] {
		t.Error("several passes leave other records than one")
	}
}

func TestASpoolNoticesChangedBytes(t *testing.T) {
	l := openLog(t, vfs.NewMem(), Config{})
	put(t, l, plain("a=1"))
	s, err := l.newSpool(4)
	must(t, err)
	defer s.close()
	must(t, s.write(0, []byte("four")))
	must(t, s.write(0, []byte("more")))
	_, err = s.file.WriteAt([]byte("p"), 0)
	must(t, err)
	_, err = s.read(0, 0, nil)
	errorHolds(t, err, "has changed")
}
