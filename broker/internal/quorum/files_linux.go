package quorum

import (
	"os"

	"golang.org/x/sys/unix"
)

// dropCache makes the next read of a file go to the disk. It is advice, so a failure is none.
func dropCache(file *os.File) { _ = unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED) }
