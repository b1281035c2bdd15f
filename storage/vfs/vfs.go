// Package vfs makes the filesystem a parameter: the real one, one in memory that
// can lose power, and a wrapper that injects faults. It exists for
// broker.Config and for tests, and may change.
//
// The model of durability is the weakest that POSIX allows. A file's bytes are
// durable after File.Sync, and a name, or its removal, after SyncDir of the
// directory that holds it. Everything else may or may not survive a crash, in
// any order, except that a rename is atomic.
package vfs

import (
	"errors"
	"io"
	"os"
	"path/filepath"
)

// ErrLocked is Lock's error when someone else holds the lock.
var ErrLocked = errors.New("locked by another process")

// An FS is safe for concurrent use. Its errors match fs.ErrNotExist and
// fs.ErrExist as the os package's do. What it creates, only the owner can read.
type FS interface {
	// OpenFile takes the flags of os.OpenFile.
	OpenFile(path string, flag int) (File, error)
	// Stat describes the file that a name leads to. It needs no descriptor.
	Stat(path string) (Info, error)
	Mkdir(path string) error
	// ReadDir lists a directory in order of name.
	ReadDir(path string) ([]Entry, error)
	// Rename replaces the file at to, if there is one, atomically.
	Rename(from, to string) error
	// Link gives a file a second name, which must be free.
	Link(from, to string) error
	// RemoveAll removes a file or a tree, and succeeds if there is none.
	RemoveAll(path string) error
	SyncDir(path string) error
	// SyncAll makes the whole filesystem that holds path durable, or returns
	// errors.ErrUnsupported.
	SyncAll(path string) error
	// Space gives the size of the volume that holds path and how much of it is
	// free to use, or returns errors.ErrUnsupported.
	Space(path string) (totalBytes, usableBytes int64, err error)
	// Lock takes an exclusive lock that lasts until Close or the process's end.
	Lock(path string) (io.Closer, error)
}

// A File is safe for concurrent use, and stays usable once its name is gone.
type File interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	Size() (int64, error)
	Stat() (Info, error)
	Truncate(size int64) error
	Sync() error
}

// An Info describes a file. The zero Info describes none.
type Info struct {
	Size int64

	// One of these tells the file from all others.
	onDisk   os.FileInfo
	inMemory *node
}

// SameFile reports whether both describe one file, whatever its names.
func (i Info) SameFile(other Info) bool {
	return os.SameFile(i.onDisk, other.onDisk) || i.inMemory != nil && i.inMemory == other.inMemory
}

// An Entry is a name in a directory. A link to a directory counts as one.
type Entry struct {
	Name  string
	IsDir bool
}

// IsOS reports whether fs is the real filesystem, perhaps behind wrappers that
// have a method Unwrap() FS.
func IsOS(fs FS) bool {
	if w, ok := fs.(interface{ Unwrap() FS }); ok {
		return IsOS(w.Unwrap())
	}
	_, ok := fs.(osFS)
	return ok
}

// OSFile returns the real file behind f and its wrappers, or nil.
func OSFile(f File) *os.File {
	if w, ok := f.(interface{ Unwrap() File }); ok {
		return OSFile(w.Unwrap())
	}
	file, _ := f.(osFile)
	return file.File
}

// ReadFile returns the whole of a file.
func ReadFile(fs FS, path string) (_ []byte, err error) {
	f, err := fs.OpenFile(path, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	size, err := f.Size()
	if err != nil {
		return nil, err
	}
	data := make([]byte, size)
	_, err = f.ReadAt(data, 0)
	return data, err
}

// WriteFile creates or overwrites a file, without making it durable.
func WriteFile(fs FS, path string, data []byte) error {
	f, err := fs.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return err
	}
	_, err = f.WriteAt(data, 0)
	return errors.Join(err, f.Close())
}

// Replace durably gives path the contents that fill writes. After a crash or an
// error, path is either as it was or complete, and path.tmp may be left.
func Replace(fs FS, path string, fill func(io.Writer) error) error {
	tmp := path + ".tmp"
	f, err := fs.OpenFile(tmp, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return err
	}
	if err = fill(io.NewOffsetWriter(f, 0)); err == nil {
		err = f.Sync()
	}
	if err = errors.Join(err, f.Close()); err != nil {
		_ = fs.RemoveAll(tmp) // Gives the space back if it can; err is what matters.
		return err
	}
	if err := fs.Rename(tmp, path); err != nil {
		return err
	}
	return fs.SyncDir(filepath.Dir(path))
}

// MkdirAll durably creates a directory and those above it that are missing.
func MkdirAll(fs FS, path string) error {
	parent := filepath.Dir(filepath.Clean(path))
	err := fs.Mkdir(path)
	if errors.Is(err, os.ErrNotExist) && parent != path {
		if err = MkdirAll(fs, parent); err == nil {
			err = fs.Mkdir(path)
		}
	}
	if errors.Is(err, os.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return fs.SyncDir(parent)
}
