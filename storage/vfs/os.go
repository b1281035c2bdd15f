package vfs

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/gofrs/flock"
)

// OS returns the real filesystem.
func OS() FS { return osFS{} }

type osFS struct{}

func (osFS) OpenFile(path string, flag int) (File, error) {
	// O_NONBLOCK means nothing for a file on disk, and spares the four calls by which package os would set it and take it back.
	f, err := os.OpenFile(path, flag|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		return nil, err
	}
	return osFile{f}, nil
}

func (osFS) Mkdir(path string) error      { return os.Mkdir(path, 0o700) }
func (osFS) Rename(from, to string) error { return os.Rename(from, to) }
func (osFS) Link(from, to string) error   { return os.Link(from, to) }
func (osFS) RemoveAll(path string) error  { return os.RemoveAll(path) }
func (osFS) SyncDir(path string) error    { return withOpen(path, (*os.File).Sync) }
func (osFS) SyncAll(path string) error    { return withOpen(path, syncfs) }

func (osFS) ReadDir(path string) ([]Entry, error) {
	found, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	entries := make([]Entry, len(found))
	for i, e := range found {
		entries[i] = Entry{e.Name(), e.IsDir()}
		if e.Type()&os.ModeSymlink != 0 {
			target, err := os.Stat(filepath.Join(path, e.Name()))
			entries[i].IsDir = err == nil && target.IsDir()
		}
	}
	return entries, nil
}

func (osFS) Lock(path string) (io.Closer, error) {
	lock := flock.New(path)
	if ok, err := lock.TryLock(); err != nil {
		return nil, err
	} else if !ok {
		return nil, &os.PathError{Op: "lock", Path: path, Err: ErrLocked}
	}
	return lock, nil
}

func withOpen(path string, use func(*os.File) error) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(use(f), f.Close())
}

type osFile struct{ *os.File }

// Size seeks, which is cheaper than Stat. Nothing uses the file's position.
func (f osFile) Size() (int64, error) { return f.Seek(0, io.SeekEnd) }

func (f osFile) Stat() (Info, error) { return infoOf(f.File.Stat()) }

func (osFS) Stat(path string) (Info, error) { return infoOf(os.Stat(path)) }

func infoOf(info os.FileInfo, err error) (Info, error) {
	if err != nil {
		return Info{}, err
	}
	return Info{Size: info.Size(), onDisk: info}, nil
}
