package vfs

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
)

func expect(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("error = %v, want %v", got, want)
	}
}

func TestMemBehavesLikeTheOS(t *testing.T) {
	for name, fs := range map[string]FS{"os": OS(), "mem": NewMem(), "faulty": NewFaulty(OS())} {
		t.Run(name, func(t *testing.T) {
			dir := filepath.Join(t.TempDir(), "x")
			a := filepath.Join(dir, "a")
			b := filepath.Join(dir, "b")
			expect(t, WriteFile(fs, a, nil), os.ErrNotExist)
			expect(t, MkdirAll(fs, filepath.Join(dir, "sub")), nil)
			expect(t, fs.Mkdir(dir), os.ErrExist)
			expect(t, errors.Join(WriteFile(fs, a, []byte("new")), WriteFile(fs, b, []byte("older"))), nil)
			_, err := fs.OpenFile(a, os.O_RDWR|os.O_CREATE|os.O_EXCL)
			expect(t, err, os.ErrExist)

			f, err := fs.OpenFile(b, os.O_RDWR)
			expect(t, errors.Join(err, fs.Rename(a, b), f.Truncate(3), f.Truncate(4)), nil)
			buf := make([]byte, 9)
			n, err := f.ReadAt(buf, 0)
			expect(t, err, io.EOF)
			renamed, err := ReadFile(fs, b)
			entries, listErr := fs.ReadDir(dir)
			expect(t, errors.Join(err, listErr, f.Close()), nil)
			expect(t, f.Sync(), os.ErrClosed)
			if string(buf[:n]) != "old\x00" || string(renamed) != "new" || !slices.Equal(entries, []Entry{{"b", false}, {"sub", true}}) {
				t.Errorf("the replaced file has %q, its name %q, and the directory %v", buf[:n], renamed, entries)
			}
			if real := name != "mem"; IsOS(fs) != real || (OSFile(f) != nil) != real {
				t.Errorf("IsOS = %v, OSFile = %v", IsOS(fs), OSFile(f))
			}

			lock, err := fs.Lock(a)
			expect(t, err, nil)
			_, err = fs.Lock(a)
			expect(t, err, ErrLocked)
			expect(t, errors.Join(lock.Close(), fs.RemoveAll(dir), fs.RemoveAll(dir)), nil)
			expect(t, fs.SyncDir(dir), os.ErrNotExist)
		})
	}
}

func TestACrashKeepsWhatWasSyncedAndAnyShareOfTheRest(t *testing.T) {
	fs := NewMem()
	ones := bytes.Repeat([]byte{1}, 1000)
	f, err := fs.OpenFile("synced", os.O_RDWR|os.O_CREATE)
	expect(t, err, nil)
	_, err = f.WriteAt(ones, 0)
	expect(t, errors.Join(err, f.Sync(), fs.SyncDir("/")), nil)
	_, err = f.WriteAt(ones, 1000)
	expect(t, errors.Join(err, WriteFile(fs, "unsynced", ones)), nil)

	seen := map[string]bool{}
	for seed := range uint64(100) {
		after := fs.CrashClone(seed)
		data, err := ReadFile(after, "synced")
		again, _ := ReadFile(fs.CrashClone(seed), "synced")
		if err != nil || !bytes.HasPrefix(data, ones) || !bytes.Equal(data, again) {
			t.Fatalf("seed %d left %d bytes, then %d: %v", seed, len(data), len(again), err)
		}
		_, err = ReadFile(after, "unsynced")
		for outcome, happened := range map[string]bool{
			"lost": len(data) == 1000, "torn": len(data)%1000 != 0, "holed": bytes.Contains(data, []byte{0, 1}),
			"whole": bytes.Count(data, ones) == 2, "name lost": err != nil, "name kept": err == nil,
		} {
			seen[outcome] = seen[outcome] || happened
		}
	}
	for outcome, happened := range seen {
		if !happened {
			t.Errorf("no seed gave the outcome %q", outcome)
		}
	}
}

func TestReplaceIsAtomicAtEveryCrash(t *testing.T) {
	put := func(fs FS, text string) error {
		return Replace(fs, "/f", func(w io.Writer) error {
			_, err := io.WriteString(w, text)
			return err
		})
	}
	for n, err := 0, ErrCrashed; err != nil; n++ {
		expect(t, err, ErrCrashed)
		mem := NewMem()
		fs := NewFaulty(mem)
		expect(t, put(fs, "old"), nil)
		fs.CrashAt(n)
		err = put(fs, "new")
		for seed := range uint64(16) {
			if got, _ := ReadFile(mem.CrashClone(seed), "/f"); string(got) != "new" && (string(got) != "old" || err == nil) {
				t.Fatalf("operation %d, seed %d: the file has %q after %v", n, seed, got, err)
			}
		}
	}
}

func TestFaultsSwitchOnAndOff(t *testing.T) {
	fs := NewFaulty(NewMem())
	expect(t, WriteFile(fs, "f", nil), nil)
	fs.Fail(syscall.ENOSPC)
	expect(t, WriteFile(fs, "g", nil), syscall.ENOSPC)
	_, err := ReadFile(fs, "f")
	expect(t, errors.Join(err, fs.RemoveAll("f")), nil)
	fs.Fail(nil)
	expect(t, WriteFile(fs, "g", nil), nil)
}

func TestAPowerCutLeavesAMovedFileUnderOneOfItsNames(t *testing.T) {
	m := NewMem()
	if err := errors.Join(m.Mkdir("/a"), m.Mkdir("/b"), WriteFile(m, "/a/f", nil), m.SyncAll("/"), m.Rename("/a/f", "/b/f")); err != nil {
		t.Fatal(err)
	}
	for seed := range uint64(100) {
		crashed := m.Clone().CrashClone(seed)
		_, errA := crashed.Stat("/a/f")
		_, errB := crashed.Stat("/b/f")
		if errA != nil && errB != nil {
			t.Fatalf("seed %d loses both names", seed)
		}
	}
}
