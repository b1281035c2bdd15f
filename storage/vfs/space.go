package vfs

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

func (osFS) Space(path string) (totalBytes, usableBytes int64, err error) {
	var volume unix.Statfs_t
	if err := unix.Statfs(path, &volume); err != nil {
		return 0, 0, &os.PathError{Op: "statfs", Path: path, Err: err}
	}
	if volume.Blocks == 0 {
		return 0, 0, errors.ErrUnsupported // Some network and memory filesystems do not say.
	}
	block := uint64(volume.Bsize)
	return int64(volume.Blocks * block), int64(volume.Bavail * block), nil
}

// Allocate makes an empty file take up size bytes of its volume, without writing them where the system allows that.
func Allocate(f File, size int64) error {
	var allocated int64
	if file := OSFile(f); file != nil {
		err := fallocate(file, size)
		if err == nil {
			allocated = size - 1 // The last byte is still written, to prove that writes work.
		} else if !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
	}
	_, err := f.WriteAt(make([]byte, size-allocated), allocated)
	return err
}

// SetCapacity limits the bytes that all files together may hold; 0 means no limit. A write that would pass it writes
// what fits and fails with ENOSPC. It may be set below what is in use, as if another program had filled the disk.
func (m *Mem) SetCapacity(bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.capacity = bytes
}

// Used is the number of bytes in all files that have a name.
func (m *Mem) Used() int64 {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.root.used(map[*node]bool{})
}

// Space implements FS. Without a capacity it returns errors.ErrUnsupported.
func (m *Mem) Space(string) (totalBytes, usableBytes int64, err error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if m.capacity == 0 {
		return 0, 0, errors.ErrUnsupported
	}
	return m.capacity, m.free(), nil
}

// free needs mu, and a capacity.
func (m *Mem) free() int64 { return max(0, m.capacity-m.root.used(map[*node]bool{})) }

func (n *node) used(seen map[*node]bool) int64 {
	if seen[n] {
		return 0
	}
	seen[n] = true
	total := int64(len(n.data))
	for _, child := range n.names {
		total += child.used(seen)
	}
	return total
}
