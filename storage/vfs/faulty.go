package vfs

import (
	"errors"
	"io"
	"os"
	"sync/atomic"
)

// ErrCrashed is the error of every operation from a simulated crash on.
var ErrCrashed = errors.New("the filesystem has crashed")

// An Op is a kind of operation that can be made to fail.
type Op string

// The kinds of operation.
const (
	OpRead     Op = "read" // Also opening without creating, and listing.
	OpCreate   Op = "create"
	OpWrite    Op = "write"
	OpSync     Op = "sync"
	OpTruncate Op = "truncate"
	OpRename   Op = "rename"
	OpRemove   Op = "remove"
)

// Faulty wraps a filesystem and fails its operations on request, at any time.
// A write that fails leaves its first half behind.
type Faulty struct {
	inner FS
	hook  atomic.Pointer[func(Op, string) error]
}

// NewFaulty wraps fs, with no fault as yet.
func NewFaulty(fs FS) *Faulty { return &Faulty{inner: fs} }

// Unwrap returns the wrapped filesystem.
func (f *Faulty) Unwrap() FS { return f.inner }

// Inject calls hook before each operation, which fails if hook returns an error
// and waits if hook does. It replaces any earlier fault; nil heals.
func (f *Faulty) Inject(hook func(op Op, path string) error) { f.hook.Store(&hook) }

// Fail makes creations, writes and syncs fail with err, such as syscall.ENOSPC
// or syscall.EIO. Nil heals.
func (f *Faulty) Fail(err error) {
	f.Inject(func(op Op, _ string) error {
		if op == OpCreate || op == OpWrite || op == OpSync {
			return err
		}
		return nil
	})
}

// CrashAt lets n more operations other than reads succeed. The next, and all
// operations after it, fail with ErrCrashed.
func (f *Faulty) CrashAt(n int) {
	var done atomic.Int64
	f.Inject(func(op Op, _ string) error {
		if op != OpRead {
			done.Add(1)
		}
		if done.Load() > int64(n) {
			return ErrCrashed
		}
		return nil
	})
}

func (f *Faulty) check(op Op, path string) error {
	if hook := f.hook.Load(); hook != nil && *hook != nil {
		if err := (*hook)(op, path); err != nil {
			return &os.PathError{Op: string(op), Path: path, Err: err}
		}
	}
	return nil
}

func (f *Faulty) do(op Op, path string, run func(path string) error) error {
	if err := f.check(op, path); err != nil {
		return err
	}
	return run(path)
}

// OpenFile implements FS.
func (f *Faulty) OpenFile(path string, flag int) (File, error) {
	op := OpRead
	if flag&(os.O_CREATE|os.O_TRUNC) != 0 {
		op = OpCreate
	}
	if err := f.check(op, path); err != nil {
		return nil, err
	}
	file, err := f.inner.OpenFile(path, flag)
	if err != nil {
		return nil, err
	}
	return &faultyFile{file, f, path}, nil
}

// ReadDir implements FS.
func (f *Faulty) ReadDir(path string) ([]Entry, error) {
	if err := f.check(OpRead, path); err != nil {
		return nil, err
	}
	return f.inner.ReadDir(path)
}

// Stat implements FS.
func (f *Faulty) Stat(path string) (Info, error) {
	if err := f.check(OpRead, path); err != nil {
		return Info{}, err
	}
	return f.inner.Stat(path)
}

// Mkdir implements FS.
func (f *Faulty) Mkdir(path string) error { return f.do(OpCreate, path, f.inner.Mkdir) }

// Rename implements FS.
func (f *Faulty) Rename(from, to string) error {
	return f.do(OpRename, to, func(to string) error { return f.inner.Rename(from, to) })
}

// Link implements FS.
func (f *Faulty) Link(from, to string) error {
	return f.do(OpCreate, to, func(to string) error { return f.inner.Link(from, to) })
}

// Space implements FS, and never fails by injection.
func (f *Faulty) Space(path string) (totalBytes, usableBytes int64, err error) {
	return f.inner.Space(path)
}

// RemoveAll implements FS.
func (f *Faulty) RemoveAll(path string) error { return f.do(OpRemove, path, f.inner.RemoveAll) }

// SyncDir implements FS.
func (f *Faulty) SyncDir(path string) error { return f.do(OpSync, path, f.inner.SyncDir) }

// SyncAll implements FS.
func (f *Faulty) SyncAll(path string) error { return f.do(OpSync, path, f.inner.SyncAll) }

// Lock implements FS, and never fails by injection.
func (f *Faulty) Lock(path string) (io.Closer, error) { return f.inner.Lock(path) }

type faultyFile struct {
	File
	fs   *Faulty
	path string
}

func (f *faultyFile) Unwrap() File { return f.File }

func (f *faultyFile) ReadAt(p []byte, at int64) (int, error) {
	if err := f.fs.check(OpRead, f.path); err != nil {
		return 0, err
	}
	return f.File.ReadAt(p, at)
}

func (f *faultyFile) WriteAt(p []byte, at int64) (int, error) {
	if fault := f.fs.check(OpWrite, f.path); fault != nil {
		n, err := f.File.WriteAt(p[:len(p)/2], at)
		return n, errors.Join(fault, err)
	}
	return f.File.WriteAt(p, at)
}

func (f *faultyFile) Truncate(size int64) error {
	return f.fs.do(OpTruncate, f.path, func(string) error { return f.File.Truncate(size) })
}

func (f *faultyFile) Sync() error {
	return f.fs.do(OpSync, f.path, func(string) error { return f.File.Sync() })
}
