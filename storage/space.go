package storage

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
)

// ErrNoRoom is the error of a write that would eat into the disk's reserve, or that found the disk full.
// It comes with the code KAFKA_STORAGE_ERROR.
var ErrNoRoom = errors.New("no room on the disk")

const (
	// maxAllowance is the most that is written between two measurements of the volume.
	maxAllowance = 16 << 20
	// unmeasuredAllowance takes its place on a volume that could not be measured.
	unmeasuredAllowance = 64 << 10
	// newFileBytes is what a new segment is reckoned to cost besides its bytes: a block, and one for its directory.
	newFileBytes = 8 << 10
)

// A reserve is the part of a volume that ordinary appends leave free. tiers.go says who may use how much of it.
// Some of it is held as a file, out of the reach of other programs.
type reserve struct {
	configured int64 // DirOptions.ReserveBytes.
	// allowance is how much may be written before the volume is measured again. It is not positive while short is set.
	allowance atomic.Int64

	mu    sync.Mutex // Guards all below. It is held across I/O, and no other lock but the file cache's is taken under it.
	held  int64      // The size of the reserve file, or 0 if there is none.
	short bool       // Ordinary appends were refused, or the disk was full, and there has not been room since.
	// borrowed is what coordinators' logs have grown by since commits last had room of their own. It is never negative.
	borrowed int64
	// refused holds the kinds of work for which FirstRefusal has been called in this shortage.
	refused map[string]bool
}

// defaultReserve is 2% of a volume, within 64 MiB and 1 GiB, but never more than a fifth of it.
func defaultReserve(totalBytes int64) int64 {
	return min(max(totalBytes/50, 64<<20), 1<<30, totalBytes/5)
}

func isFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) || errors.Is(err, ErrNoRoom)
}

// Space gives the size of the volume that holds the directory, and how much of it is free to use.
func (d *Dir) Space() (totalBytes, usableBytes int64, err error) {
	totalBytes, usableBytes, err = d.fs.Space(d.path)
	if err != nil {
		return 0, 0, fmt.Errorf("measure the volume of %s: %w", d.path, err)
	}
	return totalBytes, usableBytes, nil
}

// A measurement is the state of the volume at one moment.
type measurement struct {
	known   bool
	reserve int64
	spare   int64 // What is free beyond the reserve. It is negative once that has been eaten into.
}

// measure needs reserve.mu.
func (d *Dir) measure() measurement {
	total, usable, err := d.Space()
	if err != nil {
		return measurement{} // The writes themselves will tell.
	}
	size := cmp.Or(d.reserve.configured, defaultReserve(total))
	return measurement{known: true, reserve: size, spare: usable + d.reserve.held - size}
}

func (m measurement) allowance() int64 {
	if !m.known {
		return unmeasuredAllowance
	}
	return min(m.spare, m.reserve/4, maxAllowance)
}

func (d *Dir) noRoom(cause error) error {
	return protocol.Errorf(kerr.KafkaStorageError, "%w of %s: %w", ErrNoRoom, d.path, cause)
}

func (d *Dir) refusal(m measurement, wanted int64) error {
	return d.noRoom(fmt.Errorf("%d bytes are free, and %d are needed besides the %d kept in reserve; free some space",
		m.spare+m.reserve, wanted, m.reserve))
}

// Room returns nil if ordinary appends are welcome, and otherwise an error that wraps ErrNoRoom. After a shortage
// it asks for a quarter more than the reserve, and makes the reserve file again. It measures the volume each time.
func (d *Dir) Room() error {
	d.mu.Lock()
	closed := d.closed
	d.mu.Unlock()
	if closed {
		return protocol.Errorf(kerr.NotLeaderForPartition, "%s: %w", d.path, ErrClosed)
	}
	d.reserve.mu.Lock()
	defer d.reserve.mu.Unlock()
	return d.makeRoom(0)
}

// admit accounts for an ordinary append, or refuses it.
func (d *Dir) admit(bytes int64) error {
	if d.reserve.allowance.Add(-bytes) >= 0 {
		return nil
	}
	d.reserve.mu.Lock()
	defer d.reserve.mu.Unlock()
	return d.makeRoom(bytes)
}

// makeRoom decides again whether an ordinary append of some size fits. It needs reserve.mu.
func (d *Dir) makeRoom(bytes int64) error {
	r := &d.reserve
	r.allowance.Store(0)
	m := d.measure()
	wanted := bytes
	if r.short {
		wanted = max(wanted, m.reserve/4)
	}
	if m.known && m.spare < wanted {
		r.short = true
		return d.refusal(m, wanted)
	}
	if err := d.holdReserve(m); isFull(err) {
		r.short = true
		return d.noRoom(err)
	}
	// Any other failure says nothing of space, and the next measurement tries again.
	if r.short {
		r.refused = nil
	}
	r.short = false
	r.borrowed = 0
	r.allowance.Store(m.allowance() - bytes)
	return nil
}

// noteFull returns err, which wraps ErrNoRoom if it says that the disk is full. Then ordinary appends stop.
func (d *Dir) noteFull(err error) error {
	if !isFull(err) || errors.Is(err, ErrNoRoom) {
		return err
	}
	d.reserve.mu.Lock()
	defer d.reserve.mu.Unlock()
	d.reserve.short = true
	d.reserve.allowance.Store(0)
	return d.noRoom(err)
}

// essentially runs a write that can be repeated, and again with more and more of the reserve file while the disk is full.
func (d *Dir) essentially(write func() error) error {
	err := write()
	for attempt := 0; isFull(err); attempt++ {
		released := d.ReleaseReserve(attempt)
		err = write() // If another write has just released the last piece, its space may serve this one too.
		if !released {
			break
		}
	}
	return d.noteFull(err)
}

// fits refuses a copy that would eat into the reserve. That does not stop appends, which may well be smaller.
func (d *Dir) fits(bytes int64) error {
	d.reserve.mu.Lock()
	defer d.reserve.mu.Unlock()
	if m := d.measure(); m.known && m.spare < bytes {
		return d.refusal(m, bytes)
	}
	return nil
}

// A sparingWriter writes a copy, and stops before the reserve.
type sparingWriter struct {
	dir *Dir
	to  io.Writer
}

func (w sparingWriter) Write(p []byte) (int, error) {
	if w.dir.reserve.allowance.Add(-int64(len(p))) < 0 {
		if err := w.dir.fits(int64(len(p))); err != nil {
			return 0, err
		}
	}
	n, err := w.to.Write(p)
	return n, w.dir.noteFull(err)
}

// An essentialWriter writes with the reserve if need be.
type essentialWriter struct {
	dir *Dir
	to  io.Writer
}

func (w essentialWriter) Write(p []byte) (written int, err error) {
	w.dir.reserve.allowance.Add(-int64(len(p)))
	err = w.dir.essentially(func() error {
		n, err := w.to.Write(p[written:])
		written += n
		return err
	})
	return written, err
}
