package vfs

import (
	"bytes"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
)

// sectorSize is the unit in which unsynced writes tear. It is smaller than any
// disk's so that small tests tear too.
const sectorSize = 128

// Mem is a filesystem in memory that knows what has been synced. Relative paths
// start at its root.
type Mem struct {
	mu       sync.RWMutex
	root     *node
	locks    map[string]bool
	capacity int64 // 0 for no limit.
}

// A node is a file or, if names is not nil, a directory.
type node struct {
	data, syncedData   []byte
	shared             bool // syncedData is a prefix of data's own array.
	names, syncedNames map[string]*node
	// movedTo is the directory that the node was last moved to from another, until that directory is synced.
	movedTo *node
}

// NewMem returns an empty filesystem.
func NewMem() *Mem { return &Mem{root: newDir(), locks: map[string]bool{}} }

func newDir() *node { return &node{names: map[string]*node{}} }

// CrashClone returns what a power cut might leave: all that was synced and a
// share, chosen by seed, of the other bytes and names. It holds no locks.
func (m *Mem) CrashClone(seed uint64) *Mem {
	m.mu.RLock()
	defer m.mu.RUnlock()
	rng := rand.New(rand.NewPCG(seed, 0))
	share := []float64{0, 0.5, 0.9, 0.75}[seed%4]
	return &Mem{root: m.root.crash(rng, share), locks: map[string]bool{}, capacity: m.capacity}
}

// Clone returns what the death of the process would leave: everything, synced no
// further than it was, and no locks.
func (m *Mem) Clone() *Mem {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return &Mem{root: m.root.clone(map[*node]*node{}), locks: map[string]bool{}, capacity: m.capacity}
}

func (n *node) clone(seen map[*node]*node) *node {
	if seen[n] == nil {
		c := &node{data: bytes.Clone(n.data), syncedData: bytes.Clone(n.syncedData)}
		c.names = maps.Clone(n.names)
		c.syncedNames = maps.Clone(n.syncedNames)
		seen[n] = c
		if n.movedTo != nil {
			c.movedTo = n.movedTo.clone(seen)
		}
		for _, names := range []map[string]*node{c.names, c.syncedNames} {
			for name, child := range names {
				names[name] = child.clone(seen)
			}
		}
	}
	return seen[n]
}

func (n *node) crash(rng *rand.Rand, share float64) *node {
	survives := func() bool { return rng.Float64() < share }
	out := new(node)
	defer out.sync()
	if n.names != nil {
		out.names = map[string]*node{}
		either := maps.Clone(n.names)
		maps.Copy(either, n.syncedNames)
		for _, name := range slices.Sorted(maps.Keys(either)) {
			child := n.syncedNames[name]
			// A rename is atomic, so its old name cannot go while its new one may still be lost.
			moving := child != nil && child.movedTo != nil && child.movedTo != n && n.names[name] == nil
			if survives() && !moving {
				child = n.names[name]
			}
			if child != nil {
				out.names[name] = child.crash(rng, share)
			}
		}
		return out
	}
	size := len(n.syncedData)
	if survives() {
		size = len(n.data)
	} else if survives() && len(n.data) > size {
		size += rng.IntN(len(n.data) - size)
	}
	out.data = make([]byte, size)
	copy(out.data, n.syncedData)
	whole := survives()
	for at := 0; at < min(size, len(n.data)); at += sectorSize {
		if whole || survives() {
			copy(out.data[at:], n.data[at:min(at+sectorSize, len(n.data))])
		}
	}
	return out
}

func (n *node) sync() {
	n.syncedData = n.data
	n.shared = true
	n.syncedNames = maps.Clone(n.names)
	for _, child := range n.names {
		if child.movedTo == n {
			child.movedTo = nil
		}
	}
}

func (n *node) syncTree() {
	n.sync()
	for _, child := range n.names {
		child.syncTree()
	}
}

// willChange keeps syncedData apart from a change to data at or after at.
func (n *node) willChange(at int64) {
	if n.shared && at < int64(len(n.syncedData)) {
		n.syncedData = bytes.Clone(n.syncedData)
		n.shared = false
	}
}

func (n *node) resize(size int64) {
	n.willChange(size)
	if grow := int(size) - len(n.data); grow > 0 {
		n.data = append(n.data, make([]byte, grow)...)
	}
	n.data = n.data[:size]
}

// A place is a name in a directory, and the node there if any.
type place struct {
	dir  *node
	name string
	node *node
}

func (m *Mem) find(op, path string, mustExist bool) (place, error) {
	p := place{node: m.root}
	for name := range strings.FieldsFuncSeq(filepath.ToSlash(filepath.Join("/", path)), func(r rune) bool { return r == '/' }) {
		if p.node == nil {
			return p, &os.PathError{Op: op, Path: path, Err: syscall.ENOENT}
		}
		if p.node.names == nil {
			return p, &os.PathError{Op: op, Path: path, Err: syscall.ENOTDIR}
		}
		p = place{p.node, name, p.node.names[name]}
	}
	if mustExist && p.node == nil {
		return p, &os.PathError{Op: op, Path: path, Err: syscall.ENOENT}
	}
	return p, nil
}

// OpenFile implements FS.
func (m *Mem) OpenFile(path string, flag int) (File, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p, err := m.find("open", path, flag&os.O_CREATE == 0)
	switch {
	case err != nil:
		return nil, err
	case p.node == nil:
		p.node = new(node)
		p.dir.names[p.name] = p.node
	case flag&os.O_EXCL != 0:
		return nil, &os.PathError{Op: "open", Path: path, Err: syscall.EEXIST}
	case p.node.names != nil:
		return nil, &os.PathError{Op: "open", Path: path, Err: syscall.EISDIR}
	case flag&os.O_TRUNC != 0:
		p.node.resize(0)
	}
	return &memFile{fs: m, node: p.node}, nil
}

// Stat implements FS.
func (m *Mem) Stat(path string) (Info, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	p, err := m.find("stat", path, true)
	if err != nil {
		return Info{}, err
	}
	return p.node.info(), nil
}

func (n *node) info() Info { return Info{Size: int64(len(n.data)), inMemory: n} }

// Mkdir implements FS.
func (m *Mem) Mkdir(path string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	p, err := m.find("mkdir", path, false)
	if err != nil {
		return err
	}
	if p.node != nil {
		return &os.PathError{Op: "mkdir", Path: path, Err: syscall.EEXIST}
	}
	p.dir.names[p.name] = newDir()
	return nil
}

// ReadDir implements FS.
func (m *Mem) ReadDir(path string) ([]Entry, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	p, err := m.find("readdir", path, true)
	if err != nil {
		return nil, err
	}
	if p.node.names == nil {
		return nil, &os.PathError{Op: "readdir", Path: path, Err: syscall.ENOTDIR}
	}
	var entries []Entry
	for _, name := range slices.Sorted(maps.Keys(p.node.names)) {
		entries = append(entries, Entry{name, p.node.names[name].names != nil})
	}
	return entries, nil
}

// Rename implements FS.
func (m *Mem) Rename(from, to string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	src, err := m.find("rename", from, true)
	if err != nil {
		return err
	}
	dst, err := m.find("rename", to, false)
	if err != nil {
		return err
	}
	if src.dir == nil || dst.node != nil && dst.node.names != nil {
		return &os.PathError{Op: "rename", Path: to, Err: syscall.EEXIST}
	}
	delete(src.dir.names, src.name)
	dst.dir.names[dst.name] = src.node
	if dst.dir != src.dir {
		src.node.movedTo = dst.dir
	}
	return nil
}

// Link implements FS. After a power cut the two names are of separate files.
func (m *Mem) Link(from, to string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	src, err := m.find("link", from, true)
	if err != nil {
		return err
	}
	dst, err := m.find("link", to, false)
	if err != nil {
		return err
	}
	if dst.node != nil {
		return &os.PathError{Op: "link", Path: to, Err: syscall.EEXIST}
	}
	dst.dir.names[dst.name] = src.node
	return nil
}

// FlipBit inverts one bit of a file, counted from its start, as a failing disk would: for those who have it open,
// and in what a power cut leaves.
func (m *Mem) FlipBit(path string, bit int64) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	p, err := m.find("flip", path, true)
	if err != nil {
		return err
	}
	at := bit / 8
	mask := byte(1) << (bit & 7)
	if bit < 0 || at >= int64(len(p.node.data)) {
		return &os.PathError{Op: "flip", Path: path, Err: syscall.EINVAL}
	}
	p.node.willChange(at)
	p.node.data[at] ^= mask
	if at < int64(len(p.node.syncedData)) {
		p.node.syncedData[at] ^= mask
	}
	return nil
}

// RemoveAll implements FS.
func (m *Mem) RemoveAll(path string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p, err := m.find("remove", path, true); err == nil {
		p.node.empty()
		if p.dir != nil {
			delete(p.dir.names, p.name)
		}
	}
	return nil
}

// empty unlinks a tree name by name, so that a crash can bring back a part of it.
func (n *node) empty() {
	for _, child := range n.names {
		child.empty()
	}
	clear(n.names)
}

// SyncDir implements FS.
func (m *Mem) SyncDir(path string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	p, err := m.find("sync", path, true)
	if err == nil {
		p.node.sync()
	}
	return err
}

// SyncAll implements FS.
func (m *Mem) SyncAll(string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.root.syncTree()
	return nil
}

// Lock implements FS.
func (m *Mem) Lock(path string) (io.Closer, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	key := filepath.Join("/", path)
	if m.locks[key] {
		return nil, &os.PathError{Op: "lock", Path: path, Err: ErrLocked}
	}
	m.locks[key] = true
	return unlocker(sync.OnceFunc(func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.locks, key)
	})), nil
}

type unlocker func()

func (u unlocker) Close() error {
	u()
	return nil
}

type memFile struct {
	fs   *Mem
	node *node // Nil once closed.
}

func (f *memFile) with(lock sync.Locker, use func(*node)) error {
	lock.Lock()
	defer lock.Unlock()
	if f.node == nil {
		return os.ErrClosed
	}
	use(f.node)
	return nil
}

func (f *memFile) ReadAt(p []byte, at int64) (n int, err error) {
	err = f.with(f.fs.mu.RLocker(), func(file *node) { n = copy(p, file.data[min(at, int64(len(file.data))):]) })
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

func (f *memFile) WriteAt(p []byte, at int64) (n int, err error) {
	err = f.with(&f.fs.mu, func(file *node) {
		end := at + int64(len(p))
		if f.fs.capacity > 0 {
			end = min(end, int64(len(file.data))+f.fs.free())
		}
		if end < at {
			return
		}
		file.willChange(at)
		file.resize(max(int64(len(file.data)), end))
		n = copy(file.data[at:], p)
	})
	if err == nil && n < len(p) {
		err = os.NewSyscallError("write", syscall.ENOSPC)
	}
	return n, err
}

func (f *memFile) Size() (size int64, err error) {
	err = f.with(f.fs.mu.RLocker(), func(file *node) { size = int64(len(file.data)) })
	return size, err
}

func (f *memFile) Stat() (info Info, err error) {
	err = f.with(f.fs.mu.RLocker(), func(file *node) { info = file.info() })
	return info, err
}

func (f *memFile) Truncate(size int64) error {
	return f.with(&f.fs.mu, func(file *node) { file.resize(size) })
}

func (f *memFile) Sync() error  { return f.with(&f.fs.mu, (*node).sync) }
func (f *memFile) Close() error { return f.with(&f.fs.mu, func(*node) { f.node = nil }) }
