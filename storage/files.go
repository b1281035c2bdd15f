package storage

import (
	"container/list"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	readOnly  = os.O_RDONLY
	readWrite = os.O_RDWR
	createNew = os.O_RDWR | os.O_CREATE | os.O_EXCL
	overwrite = os.O_RDWR | os.O_CREATE | os.O_TRUNC
)

var errGone = errors.New("the segment was removed")

// A fileCache keeps at most limit segment files open, or as many as are in use
// at one moment if that is more. The least recently used is closed first.
type fileCache struct {
	fs    vfs.FS
	limit int

	mu     sync.Mutex
	open   int
	idle   list.List // Of *handle, the most recently used last.
	pinned map[*handle]bool
}

// A handle is a segment's file, open or not.
type handle struct {
	cache *fileCache
	path  string
	// holds counts readers and Slices. A hold costs no descriptor until the
	// file loses its name; then one is pinned for as long as there are holds.
	holds atomic.Int32

	opening sync.Mutex // Keeps the name from going away during an open. Taken before cache.mu.
	// Guarded by cache.mu:
	file    vfs.File
	users   int32
	retired bool
	stale   bool // The name is now another file's, with the same bytes. This one is closed when it is next idle.
	idle    *list.Element
	// detached is set while file has no name, and so is the only way to its bytes. It is not closed unless it is retired.
	detached bool
	former   []vfs.File // Those that replace has taken out of use. They are closed once there are no users.
}

// use runs do with the file open.
func (h *handle) use(do func(vfs.File) error) error {
	f, err := h.acquire(readWrite)
	if err != nil {
		return err
	}
	defer h.release()
	return do(f)
}

func (h *handle) acquire(flag int) (vfs.File, error) {
	h.opening.Lock()
	defer h.opening.Unlock()
	c := h.cache
	c.mu.Lock()
	f := h.file
	retired := h.retired
	if f != nil {
		h.users++
		c.unlist(h)
	}
	c.mu.Unlock()
	if f != nil {
		return f, nil
	}
	if retired {
		return nil, fmt.Errorf("read %s: %w", h.path, errGone)
	}
	f, err := c.fs.OpenFile(h.path, flag)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	h.file = f
	h.users = 1
	c.open++
	c.unlockAndTrim(nil)
	return f, nil
}

func (h *handle) release() {
	h.cache.mu.Lock()
	h.users--
	h.cache.unlockAndTrim(h)
}

func (h *handle) hold() { h.holds.Add(1) }

func (h *handle) unhold() {
	if h.holds.Add(-1) > 0 {
		return
	}
	c := h.cache
	c.mu.Lock()
	delete(c.pinned, h)
	c.unlockAndTrim(h)
}

// retire is called before the file loses its name, once no new hold can begin.
// If readable, those who hold it can go on reading, as long as that pins no more
// than half of the cache.
func (h *handle) retire(readable bool) {
	c := h.cache
	opened := false
	if readable && h.holds.Load() > 0 {
		_, err := h.acquire(readWrite) // On failure the holders get errGone.
		opened = err == nil
	}
	h.opening.Lock()
	defer h.opening.Unlock()
	c.mu.Lock()
	h.retired = true
	if opened {
		h.users--
		if h.holds.Load() > 0 && len(c.pinned) <= c.limit/2 {
			c.pinned[h] = true
		}
	}
	c.unlockAndTrim(h)
}

// unpinAll closes the files that unreleased Slices still hold.
func (c *fileCache) unpinAll() {
	c.mu.Lock()
	pinned := c.pinned
	c.pinned = map[*handle]bool{}
	c.mu.Unlock()
	for h := range pinned {
		c.mu.Lock()
		c.unlockAndTrim(h)
	}
}

func (c *fileCache) closeIdle() {
	c.mu.Lock()
	c.unlockAndTrimTo(0, nil)
}

// reopen makes later users open the file by its name again.
func (h *handle) reopen() {
	h.opening.Lock()
	defer h.opening.Unlock()
	h.cache.mu.Lock()
	h.stale = h.file != nil
	h.cache.unlockAndTrim(h)
}

func (h *handle) isOpen() bool {
	h.cache.mu.Lock()
	defer h.cache.mu.Unlock()
	return h.file != nil
}

// stat describes the file if it is open, and its name should lead to it. It does not count as a use.
func (h *handle) stat() (_ vfs.Info, isOpen bool) {
	h.cache.mu.Lock()
	f := h.file
	meant := f != nil && !h.stale && !h.retired
	h.cache.mu.Unlock()
	if !meant {
		return vfs.Info{}, false
	}
	info, err := f.Stat() // It fails if the file has just been closed.
	return info, err == nil
}

// keepOpen keeps a file that has lost its name from being closed, until replace. It reports false if it is too late.
func (h *handle) keepOpen() bool {
	h.cache.mu.Lock()
	defer h.cache.mu.Unlock()
	h.cache.unlist(h)
	h.detached = h.file != nil
	return h.detached
}

// replace gives later users f, a copy of the file that keepOpen has kept.
func (h *handle) replace(f vfs.File) {
	h.cache.mu.Lock()
	h.former = append(h.former, h.file)
	h.file = f
	h.detached = false
	h.cache.unlockAndTrim(h)
}

func (c *fileCache) unlist(h *handle) {
	if h.idle != nil {
		c.idle.Remove(h.idle)
		h.idle = nil
	}
}

// unlockAndTrim puts changed, if any, where it now belongs, and closes what is
// surplus after letting go of the lock.
func (c *fileCache) unlockAndTrim(changed *handle) { c.unlockAndTrimTo(c.limit, changed) }

func (c *fileCache) unlockAndTrimTo(limit int, changed *handle) {
	surplus := make([]vfs.File, 0, 2)
	evict := func(h *handle) {
		c.unlist(h)
		surplus = append(surplus, h.file)
		h.file = nil
		h.stale = false
		h.detached = false
		c.open--
	}
	if h := changed; h != nil && h.users == 0 {
		surplus = append(surplus, h.former...)
		h.former = nil
	}
	if h := changed; h != nil && h.file != nil && h.users == 0 && !c.pinned[h] {
		if h.retired || h.stale {
			evict(h)
		} else if h.idle == nil && !h.detached {
			h.idle = c.idle.PushBack(h)
		}
	}
	for c.open > limit && c.idle.Len() > 0 {
		evict(c.idle.Front().Value.(*handle))
	}
	c.mu.Unlock()
	for _, f := range surplus {
		_ = f.Close() // A failed write-back is reported by the next fsync, on any descriptor.
	}
}

func fileSize(fs vfs.FS, path string) (int64, error) {
	f, err := fs.OpenFile(path, readOnly)
	if err != nil {
		return 0, err
	}
	size, err := f.Size()
	return size, errors.Join(err, f.Close())
}
