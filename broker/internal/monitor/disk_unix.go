//go:build linux || darwin

package monitor

import "golang.org/x/sys/unix"

func diskSpace(path string) (free, size int64, ok bool) {
	var s unix.Statfs_t
	err := unix.Statfs(path, &s)
	return int64(s.Bavail * uint64(s.Bsize)), int64(s.Blocks * uint64(s.Bsize)), err == nil
}
