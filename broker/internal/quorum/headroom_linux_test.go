package quorum

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestTheLogKeepsRoomBeyondItsEnd(t *testing.T) {
	dir := t.TempDir()
	probe, err := os.Create(filepath.Join(t.TempDir(), "probe"))
	must(t, err)
	err = unix.Fallocate(int(probe.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, 1)
	must(t, probe.Close())
	if errors.Is(err, errors.ErrUnsupported) {
		t.Skip("the filesystem cannot allocate ahead")
	}
	store, err := OpenStore(dir, slog.New(slog.DiscardHandler))
	must(t, err)
	q := openAlone(t, store)
	check := func(when string) {
		t.Helper()
		var file syscall.Stat_t
		must(t, syscall.Stat(filepath.Join(dir, dbName), &file))
		if ahead := file.Blocks*512 - file.Size; ahead < minHeadroom {
			t.Errorf("%s, %d bytes are allocated beyond the end", when, ahead)
		}
	}
	check("at first")
	must(t, put(q, "key", make([]byte, 200<<10)))
	must(t, q.Close())
	check("after it has grown")
	must(t, store.dropThrough(1))
	check("after it has been written anew")
	must(t, store.Close())
}
