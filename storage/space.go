package storage

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/kmirror/kmirror/storage/vfs"
)

// Space gives the size of the volume that holds the directory, and how much of it is free to use.
func (d *Dir) Space() (totalBytes, usableBytes int64, err error) {
	if !vfs.IsOS(d.fs) {
		return 0, 0, errors.ErrUnsupported
	}
	var volume unix.Statfs_t
	if err := unix.Statfs(d.Path(), &volume); err != nil {
		return 0, 0, fmt.Errorf("measure the volume of %s: %w", d.Path(), err)
	}
	block := uint64(volume.Bsize)
	return int64(volume.Blocks * block), int64(volume.Bavail * block), nil
}
