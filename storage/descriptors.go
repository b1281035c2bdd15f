package storage

import (
	"errors"
	"syscall"

	"github.com/kmirror/kmirror/storage/vfs"
)

// isBusy reports whether err only says that no descriptor was to be had.
func isBusy(err error) bool { return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) }

// A yieldingFS answers a shortage of descriptors by closing the cache's idle files and trying again.
type yieldingFS struct {
	vfs.FS
	cache *fileCache
}

func (y yieldingFS) Unwrap() vfs.FS { return y.FS }

func (y yieldingFS) retry(do func() error) error {
	err := do()
	if isBusy(err) {
		y.cache.closeIdle()
		err = do()
	}
	return err
}

func (y yieldingFS) OpenFile(path string, flag int) (f vfs.File, err error) {
	err = y.retry(func() error {
		f, err = y.FS.OpenFile(path, flag)
		return err
	})
	return f, err
}

func (y yieldingFS) ReadDir(path string) (entries []vfs.Entry, err error) {
	err = y.retry(func() error {
		entries, err = y.FS.ReadDir(path)
		return err
	})
	return entries, err
}

func (y yieldingFS) RemoveAll(path string) error {
	return y.retry(func() error { return y.FS.RemoveAll(path) })
}

func (y yieldingFS) SyncDir(path string) error {
	return y.retry(func() error { return y.FS.SyncDir(path) })
}

func (y yieldingFS) SyncAll(path string) error {
	return y.retry(func() error { return y.FS.SyncAll(path) })
}
