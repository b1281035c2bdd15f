package quorum

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openStore(t testing.TB, dir string) *Store {
	t.Helper()
	s, err := OpenStore(dir, slog.New(slog.DiscardHandler))
	must(t, err)
	return s
}

func sampleLog(index uint64) *raft.Log {
	return &raft.Log{Index: index, Term: 2, Data: bytes.Repeat([]byte{byte(index)}, int(index*index*7%900))}
}

// sampleStore has a snapshot, stable values, and entries on several pages. Its last write is an entry.
func sampleStore(t testing.TB, dir string) *Store {
	s := openStore(t, dir)
	must(t, s.set(termKey, encodeNumber(2)))
	must(t, s.set(voteTermKey, encodeNumber(2)))
	must(t, s.set(voteCandidateKey, []byte("1")))
	must(t, s.SetCleanEpoch(7))
	must(t, s.storeSnapshot(raft.SnapshotMeta{Version: 1, ID: "2-5-1000", Index: 5, Term: 2, ConfigurationIndex: 1}, []byte("the state")))
	for index := uint64(4); index < 30; index++ {
		must(t, s.storeLogs([]*raft.Log{sampleLog(index)}))
	}
	return s
}

// dump is all that Raft can learn from its stores.
func dump(t testing.TB, logs raft.LogStore, stable raft.StableStore, snapshots raft.SnapshotStore) string {
	t.Helper()
	var text strings.Builder
	first, _ := logs.FirstIndex()
	last, _ := logs.LastIndex()
	for index := first; index <= last && last > 0; index++ {
		var log raft.Log
		must(t, logs.GetLog(index, &log))
		fmt.Fprintln(&text, log.Index, log.Term, log.Type, string(log.Data))
	}
	for _, key := range []string{termKey, voteTermKey, voteCandidateKey, cleanEpochKey} {
		value, _ := stable.Get([]byte(key))
		fmt.Fprintf(&text, "%s %x\n", key, value)
	}
	list, err := snapshots.List()
	must(t, err)
	for _, listed := range list[:min(1, len(list))] {
		meta, reader, err := snapshots.Open(listed.ID)
		must(t, err)
		state, err := io.ReadAll(reader)
		must(t, errors.Join(err, reader.Close()))
		fmt.Fprintln(&text, meta.Index, meta.Term, meta.Configuration, meta.ConfigurationIndex, string(state))
	}
	return text.String()
}

func dumpStore(t testing.TB, s *Store) string {
	t.Helper()
	must(t, s.damage)
	return dump(t, guard{Store: s}, guard{Store: s}, guard{Store: s})
}

func flipBit(t testing.TB, path string, bit int) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	must(t, err)
	var b [1]byte
	_, err = file.ReadAt(b[:], int64(bit/8))
	must(t, err)
	b[0] ^= 1 << (bit % 8)
	_, err = file.WriteAt(b[:], int64(bit/8))
	must(t, errors.Join(err, file.Close()))
}

// randomBit picks a file of a store and a bit of it. In raft.db it favours the start of pages, where the structure is.
func randomBit(t testing.TB, random *rand.Rand, dir string) (string, int) {
	t.Helper()
	files, err := filepath.Glob(filepath.Join(dir, snapshotsName, "*", "*"))
	must(t, err)
	path := filepath.Join(dir, dbName)
	if len(files) > 0 && random.IntN(5) == 0 {
		path = files[random.IntN(len(files))]
	}
	data, err := os.ReadFile(path)
	must(t, err)
	at := random.IntN(len(bytes.TrimRight(data, "\x00")))
	if filepath.Base(path) == dbName && random.IntN(3) > 0 {
		at = min(at-at%os.Getpagesize()+random.IntN(96), len(data)-1)
	}
	return path, 8*at + random.IntN(8)
}

func TestNoFlippedBitOfTheDatabaseIsBelieved(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := sampleStore(t, dir)
	want := s.held.Load().checksum()
	must(t, s.Close())
	data, err := os.ReadFile(filepath.Join(dir, dbName))
	must(t, err)
	random := rand.New(rand.NewPCG(1, 1))
	found := 0
	for at := range len(bytes.TrimRight(data, "\x00")) {
		if at%os.Getpagesize() >= 400 && random.IntN(20) > 0 {
			continue
		}
		mask := byte(1 << random.IntN(8))
		data[at] ^= mask
		if r, err := readDatabase(data); err != nil {
			found++
		} else if !r.sealed || r.checksum() != want {
			t.Fatalf("byte %d, mask %#x: believed, with sealed=%v", at, mask, r.sealed)
		}
		data[at] ^= mask
	}
	if found < 500 {
		t.Errorf("only %d flips did harm", found)
	}
}

func TestStoppedStoreWithAFlippedBitIsRefusedOrWhole(t *testing.T) {
	t.Parallel()
	sample := t.TempDir()
	s := sampleStore(t, sample)
	want := dumpStore(t, s)
	must(t, s.Close())
	refused := map[string]int{}
	for seed := range uint64(150) {
		dir := t.TempDir()
		must(t, os.CopyFS(dir, os.DirFS(sample)))
		path, bit := randomBit(t, rand.New(rand.NewPCG(seed, 2)), dir)
		flipBit(t, path, bit)
		before, err := os.ReadFile(path)
		must(t, err)
		s := openStore(t, dir)
		if s.damage != nil {
			_, err := Open(alone(s))
			must(t, s.Close())
			after, _ := os.ReadFile(path)
			if err == nil || !strings.Contains(err.Error(), path) || !bytes.Equal(before, after) {
				t.Fatalf("seed %d: the refusal must name %s and leave it alone: %v", seed, path, err)
			}
			refused[filepath.Base(path)]++
			continue
		}
		if dumpStore(t, s) != want {
			t.Fatalf("seed %d: bit %d of %s was believed", seed, bit, path)
		}
		must(t, s.storeLogs([]*raft.Log{sampleLog(30)}))
		wantReopens(t, s, dir, seed)
	}
	if len(refused) != 3 {
		t.Errorf("refusals by file: %v", refused)
	}
}

// wantReopens drops a store as a crash would, with no scrub, and checks that its disk holds what its memory did.
func wantReopens(t *testing.T, s *Store, dir string, seed uint64) {
	t.Helper()
	want := dumpStore(t, s)
	must(t, s.medium.close())
	again := openStore(t, dir)
	if again.damage != nil || dumpStore(t, again) != want {
		t.Fatalf("seed %d: the disk differs from memory: %v", seed, again.damage)
	}
	must(t, again.Close())
}

func TestRunningStoreIsMendedFromMemory(t *testing.T) {
	t.Parallel()
	sample := t.TempDir()
	must(t, sampleStore(t, sample).Close())
	for seed := range uint64(100) {
		dir := t.TempDir()
		must(t, os.CopyFS(dir, os.DirFS(sample)))
		s := openStore(t, dir)
		want := dumpStore(t, s)
		path, bit := randomBit(t, rand.New(rand.NewPCG(seed, 3)), dir)
		switch seed % 20 {
		case 0:
			must(t, os.Remove(path))
		case 1:
			must(t, os.Truncate(path, int64(bit/8)))
		default:
			flipBit(t, path, bit)
		}
		if dumpStore(t, s) != want {
			t.Fatalf("seed %d: the damage was read", seed)
		}
		for index := range seed % 3 {
			must(t, s.storeLogs([]*raft.Log{sampleLog(30 + index)}))
		}
		must(t, s.scrub())
		wantReopens(t, s, dir, seed)
	}
}

func TestMissingFilesAreDamage(t *testing.T) {
	for _, name := range []string{dbName, snapshotsName} {
		dir := t.TempDir()
		must(t, sampleStore(t, dir).Close())
		must(t, os.RemoveAll(filepath.Join(dir, name)))
		if err := openStore(t, dir).damage; err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("without %s: %v", name, err)
		}
	}
}

// asOlderRelease opens a directory with the stores that releases without checksums used, and dumps it after use.
func asOlderRelease(t *testing.T, dir string, use func(*raftboltdb.BoltStore, *raft.FileSnapshotStore)) string {
	snapshots, err := raft.NewFileSnapshotStore(dir, 2, io.Discard)
	must(t, err)
	db, err := raftboltdb.NewBoltStore(filepath.Join(dir, dbName))
	must(t, err)
	defer func() { must(t, db.Close()) }()
	use(db, snapshots)
	return dump(t, db, db, snapshots)
}

func TestStoreGoesBackAndForthBetweenReleases(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	_, transport := raft.NewInmemTransport("")
	next := uint64(1)
	for round := range uint64(3) {
		want := asOlderRelease(t, dir, func(db *raftboltdb.BoltStore, snapshots *raft.FileSnapshotStore) {
			must(t, db.SetUint64([]byte(termKey), 2+round))
			for range 40 {
				must(t, db.StoreLog(sampleLog(next)))
				next++
			}
			if round != 1 {
				sink, err := snapshots.Create(1, next-5, 2, raft.Configuration{}, 1, transport)
				must(t, err)
				_, err = sink.Write([]byte("old state"))
				must(t, errors.Join(err, sink.Close(), db.DeleteRange(0, next-20)))
			}
		})
		s := openStore(t, dir)
		if dumpStore(t, s) != want {
			t.Fatalf("round %d: what the older release wrote is read differently", round)
		}
		must(t, s.storeLogs([]*raft.Log{sampleLog(next)}))
		if r, err := s.medium.(*disk).read(); err != nil || !r.sealed {
			t.Fatalf("round %d: the store has not gained checksums: %v", round, err)
		}
		meta := raft.SnapshotMeta{Version: 1, ID: fmt.Sprintf("2-%d-1", next), Index: next, Term: 2}
		must(t, s.storeSnapshot(meta, []byte("new state")))
		next++
		want = dumpStore(t, s)
		must(t, s.Close())
		if asOlderRelease(t, dir, func(*raftboltdb.BoltStore, *raft.FileSnapshotStore) {}) != want {
			t.Fatalf("round %d: the older release reads our store differently", round)
		}
	}
}

func TestConflictingEntriesAreReplacedInOneWrite(t *testing.T) {
	dir := t.TempDir()
	s := sampleStore(t, dir)
	disk := &failingDisk{medium: s.medium}
	s.medium = disk
	g := guard{s, newState(nil), newShortage(slog.New(slog.DiscardHandler)), func(int32) bool { return true }}
	replace := func() error { return errors.Join(g.DeleteRange(20, 29), g.StoreLog(&raft.Log{Index: 20, Term: 3})) }
	disk.failWith(errNoSpace)
	if err := replace(); err == nil || s.held.Load().lastIndex() != 29 {
		t.Fatalf("on a full disk: %v, and the log ends at %d", err, s.held.Load().lastIndex())
	}
	disk.failWith(nil)
	must(t, replace())
	if held := s.held.Load(); held.lastIndex() != 20 || held.lastTerm() != 3 {
		t.Errorf("the log ends at %d in term %d", held.lastIndex(), held.lastTerm())
	}
	wantReopens(t, s, dir, 0)
}

func TestStoreTakesLittleRoom(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := openStore(t, dir)
	q := openAlone(t, s)
	var most int64
	for range 400 { // 10 MB in all.
		must(t, put(q, "key", make([]byte, 20<<10)))
		var size int64
		_ = fs.WalkDir(os.DirFS(dir), ".", func(_ string, entry fs.DirEntry, err error) error {
			if err == nil {
				if info, err := entry.Info(); err == nil {
					size += info.Size()
				}
			}
			return nil // A file may go while we look.
		})
		most = max(most, size)
	}
	must(t, errors.Join(q.Close(), s.Close()))
	if most > 9<<20 {
		t.Errorf("the store took %d bytes", most)
	}
	t.Logf("at most %d bytes", most)
}

func FuzzReadDatabase(f *testing.F) {
	dir := f.TempDir()
	must(f, sampleStore(f, dir).Close())
	sample, err := os.ReadFile(filepath.Join(dir, dbName))
	must(f, err)
	f.Add(uint16(8192), []byte{1})
	f.Fuzz(func(t *testing.T, at uint16, patch []byte) {
		data := bytes.Clone(sample)
		copy(data[min(int(at), len(data)):], patch)
		if r, err := readDatabase(data); err == nil && r.sealed && len(r.logs) != 26 {
			t.Errorf("%d entries passed for the 26", len(r.logs))
		}
		_, _ = readDatabase(patch)
	})
}
