package storage

// This file keeps part of the reserve as a file, where no other program can take it.

import (
	"errors"
	"os"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	reserveName = "reserve"

	maxReserveFileBytes = 8 << 20
	// reservePiece is the least that the file gives up at a time. Whatever a write leaves of it, another program may take.
	reservePiece = 16 << 10
	// looseBytes stay free when the file is taken back in a shortage, so that small writes do not release it again at once.
	looseBytes = 64 << 10
)

// fileBytes is the size of a whole reserve file.
func (m measurement) fileBytes() int64 {
	return max(min(m.reserve/4, maxReserveFileBytes), newFileBytes)
}

// holdReserve makes the reserve file whole. A volume of unknown size gets none, but after a shortage
// a small one is tried, to learn whether that has passed. It needs reserve.mu.
func (d *Dir) holdReserve(m measurement) error {
	r := &d.reserve
	if r.held >= m.fileBytes() || !m.known && !r.short {
		return nil
	}
	if err := d.growReserve(m.fileBytes()); err != nil || m.known {
		return err
	}
	r.held = 0
	return d.fs.RemoveAll(d.join(reserveName))
}

// growReserve makes the reserve file larger, or leaves it as it was. It needs reserve.mu.
func (d *Dir) growReserve(size int64) error {
	r := &d.reserve
	f, err := d.fs.OpenFile(d.join(reserveName), os.O_RDWR|os.O_CREATE)
	if err != nil {
		return err
	}
	err = vfs.Allocate(f, size)
	if err == nil {
		r.held = size
		return f.Close()
	}
	if r.held == 0 {
		return errors.Join(err, f.Close(), d.fs.RemoveAll(d.join(reserveName)))
	}
	return errors.Join(err, f.Truncate(r.held), f.Close())
}

// findReserve notes the reserve file that an earlier run left. One that cannot be opened is made again.
func (d *Dir) findReserve() {
	d.reserve.held, _ = fileSize(d.fs, d.join(reserveName))
}

// ReleaseReserve gives up a piece of the reserve file, for an essential write that found the disk full. The piece doubles
// with each attempt of that write, from 0. Ordinary appends are refused until the file is whole again.
// It reports whether there was anything to give up.
func (d *Dir) ReleaseReserve(attempt int) bool {
	r := &d.reserve
	r.mu.Lock()
	defer r.mu.Unlock()
	r.short = true
	r.allowance.Store(0)
	if r.held == 0 {
		return false
	}
	if rest := r.held - int64(reservePiece)<<min(attempt, 20); rest > 0 && d.shrinkReserve(rest) == nil {
		r.held = rest
		return true
	}
	if d.fs.RemoveAll(d.join(reserveName)) != nil {
		return false
	}
	r.held = 0
	return true
}

func (d *Dir) shrinkReserve(size int64) error {
	f, err := d.fs.OpenFile(d.join(reserveName), readWrite)
	if err != nil {
		return err
	}
	return errors.Join(f.Truncate(size), f.Close())
}

// RetakeReserve takes back as much of the reserve file as there is space for. It reports whether ordinary appends
// have stopped for lack of room, or are about to.
func (d *Dir) RetakeReserve() (scarce bool) {
	r := &d.reserve
	r.mu.Lock()
	defer r.mu.Unlock()
	m := d.measure()
	if !m.known {
		return false
	}
	if size := min(m.fileBytes(), m.free()-looseBytes); size > r.held {
		_ = d.growReserve(size) // The next call tries again.
	}
	return m.spare < m.reserve/4
}
