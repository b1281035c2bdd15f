package storage

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"sync"
	"syscall"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/budget"
	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	// lookupWindow covers the headers between two index entries in one read.
	lookupWindow = indexInterval + batch.HeaderSize
	bulkWindow   = 256 << 10
	// smallWindow is the size of the buffer for lookups and for short stretches, which are most scans.
	smallWindow = 2 * lookupWindow

	// crcFrom is where the bytes of a batch that its CRC covers begin.
	crcFrom = 21
)

var (
	bulkBuffers  = sync.Pool{New: func() any { return new([bulkWindow]byte) }}
	smallBuffers = sync.Pool{New: func() any { return new([smallWindow]byte) }}

	errWrongCRC   = fmt.Errorf("%w: its checksum is wrong", batch.ErrCorrupt)
	errUnreadable = errors.New("the disk cannot read it")
)

// A damageError is bytes of a segment that are bad, missing, or refused by the disk with EIO. Other failures to read
// them say nothing about the segment.
type damageError struct {
	path  string
	pos   int64
	cause error
}

func (e *damageError) Error() string {
	return fmt.Sprintf("%s is damaged at byte %d: %v", e.path, e.pos, e.cause)
}

func (e *damageError) Unwrap() []error { return []error{ErrDamaged, e.cause} }

// A scanner walks the batches of a segment file through a buffer.
type scanner struct {
	file      vfs.File
	path      string
	pos, size int64 // The current batch begins at pos. Nothing past size is read.
	window    int
	buf       []byte // The file's bytes from bufPos on.
	bufPos    int64
	header    [batch.HeaderSize]byte
}

// A patch is a header to be used in place of the one stored at pos.
type patch struct {
	pos    int64
	header batch.Batch
}

func (h *handle) withScanner(from, size int64, window int, use func(*scanner) error) error {
	return h.use(func(f vfs.File) error {
		s := &scanner{file: f, path: h.path, pos: from, size: size, window: window}
		if min(int64(window), size-from) <= smallWindow {
			buf := smallBuffers.Get().(*[smallWindow]byte)
			defer smallBuffers.Put(buf)
			s.buf = buf[:0]
		} else {
			buf := bulkBuffers.Get().(*[bulkWindow]byte)
			defer bulkBuffers.Put(buf)
			s.buf = buf[:0]
		}
		return use(s)
	})
}

// scan visits the header of each batch that begins in [from, size), until visit returns false or an error. A header
// is valid during its visit. It checks only that batches fit; view.walk is for those who must believe them.
func (h *handle) scan(from, size int64, window int, visit func(*scanner, batch.Batch) (more bool, err error)) error {
	return h.scanPatched(from, size, window, patch{}, visit)
}

func (h *handle) scanPatched(from, size int64, window int, p patch, visit func(*scanner, batch.Batch) (bool, error)) error {
	if from >= size {
		return nil
	}
	return h.withScanner(from, size, window, func(s *scanner) error {
		for s.pos < size {
			stored, err := s.read(int(min(batch.HeaderSize, size-s.pos)))
			if err != nil {
				return err
			}
			if p.header != nil && s.pos == p.pos {
				stored = p.header
			}
			header := s.header[:copy(s.header[:], stored)]
			n, err := batch.Peek(header)
			if err == nil && int64(n) > size-s.pos {
				err = batch.ErrPartial
			}
			if err != nil {
				return s.damaged(err)
			}
			if more, err := visit(s, header); err != nil || !more {
				return err
			}
			s.pos += int64(n)
		}
		return nil
	})
}

func (s *scanner) damaged(cause error) error { return &damageError{s.path, s.pos, cause} }

// read returns the n bytes at pos. They are valid until the next read.
func (s *scanner) read(n int) ([]byte, error) {
	if s.pos < s.bufPos || s.pos+int64(n) > s.bufPos+int64(len(s.buf)) {
		if err := s.fill(s.pos, n, max(n, s.window)); err != nil {
			return nil, err
		}
	}
	return s.buf[s.pos-s.bufPos:][:n], nil
}

// fill reads up to want bytes at a position, and fails if the file has fewer than need.
func (s *scanner) fill(at int64, need, want int) error {
	want = int(min(int64(want), s.size-at))
	if want > cap(s.buf) {
		s.buf = make([]byte, want)
	}
	var n int
	var err error
	for range readAttempts {
		if n, err = s.file.ReadAt(s.buf[:want], at); !errors.Is(err, syscall.EIO) {
			break
		}
	}
	s.buf = s.buf[:n]
	s.bufPos = at
	switch {
	case n >= need:
		return nil
	case err == nil || errors.Is(err, io.EOF):
		return s.damaged(io.ErrUnexpectedEOF)
	case errors.Is(err, syscall.EIO):
		return s.damaged(fmt.Errorf("%w: %w", errUnreadable, err))
	}
	return err
}

// check compares the current batch with its CRC. However large the batch, it needs only the buffer.
func (s *scanner) check(header batch.Batch) error {
	var sum uint32
	end := s.pos + int64(header.Size())
	for at := s.pos + crcFrom; at < end; {
		if at < s.bufPos || at >= s.bufPos+int64(len(s.buf)) {
			if err := s.fill(at, 1, max(s.window, int(min(end-at, int64(cap(s.buf)))))); err != nil {
				return err
			}
		}
		chunk := s.buf[at-s.bufPos : min(int64(len(s.buf)), end-s.bufPos)]
		sum = crc32.Update(sum, castagnoli, chunk)
		at += int64(len(chunk))
	}
	if sum != header.CRC() {
		return s.damaged(errWrongCRC)
	}
	return nil
}

// whole returns all of the current batch, with its CRC checked. It is valid until the next read.
func (s *scanner) whole(header batch.Batch) (batch.Batch, error) {
	if header.Size() > bulkWindow { // A damaged length must not cost its size in memory.
		if err := s.check(header); err != nil {
			return nil, err
		}
	}
	b, err := s.read(header.Size())
	if err != nil {
		return nil, err
	}
	if batch.Batch(b).Check() != nil {
		return nil, s.damaged(errWrongCRC)
	}
	return b, nil
}

// records visits the current batch's records until visit returns false.
func (s *scanner) records(b batch.Batch, visit func(batch.Record) bool) error {
	for r, err := range b.Records(batch.MaxDecompressed) {
		if err != nil {
			return s.badRecords(err)
		}
		if !visit(r) {
			break
		}
	}
	return nil
}

// skim is records for a client's lookup, which needs no keys or values.
func (s *scanner) skim(b batch.Batch, memory *budget.Budget, visit func(batch.Record) bool) error {
	if err := b.Skim(memory, batch.MaxDecompressed, visit); err != nil {
		return s.badRecords(err)
	}
	return nil
}

// badRecords is for a batch that passes its CRC, and so was written that way: it is not damage.
func (s *scanner) badRecords(cause error) error {
	return fmt.Errorf("read the records of %s at byte %d: %w", s.path, s.pos, cause)
}
