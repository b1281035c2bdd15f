package quorum

import (
	"os"

	"golang.org/x/sys/unix"
)

// dropCache makes the next read of a file go to the disk. It is advice, so a failure is none.
func dropCache(file *os.File) { _ = unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED) }

// allocateAhead gives the first size bytes of a file their blocks without making it longer, if the volume has minFree
// bytes free. It reports whether it has.
func allocateAhead(file *os.File, size, minFree int64) bool {
	var volume unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &volume) != nil || volume.Bavail*uint64(volume.Bsize) < uint64(minFree) {
		return false
	}
	return unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, size) == nil
}
