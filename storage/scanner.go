package storage

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	// lookupWindow covers the headers between two index entries in one read.
	lookupWindow = indexInterval + batch.HeaderSize
	bulkWindow   = 256 << 10
)

var bulkBuffers = sync.Pool{New: func() any { return new([bulkWindow]byte) }}

// A damageError is bad bytes in a segment, as opposed to a failure to read them.
type damageError struct {
	path  string
	pos   int64
	cause error
}

func (e *damageError) Error() string {
	return fmt.Sprintf("%s is damaged at byte %d: %v", e.path, e.pos, e.cause)
}

func (e *damageError) Unwrap() []error { return []error{batch.ErrCorrupt, e.cause} }

// A scanner walks the batches of a segment file through a buffer.
type scanner struct {
	file      vfs.File
	path      string
	pos, size int64 // The current batch begins at pos. Nothing past size is read.
	window    int
	buf       []byte // The file's bytes from bufPos on.
	bufPos    int64
}

// scan visits the header of each batch that begins in [from, size), until visit
// returns false or an error. A header is valid until the next read.
func (h *handle) scan(from, size int64, window int, visit func(*scanner, batch.Batch) (more bool, err error)) error {
	if from >= size {
		return nil
	}
	return h.use(func(f vfs.File) error {
		buf := bulkBuffers.Get().(*[bulkWindow]byte)
		defer bulkBuffers.Put(buf)
		s := scanner{file: f, path: h.path, pos: from, size: size, window: window, buf: buf[:0]}
		for s.pos < size {
			header, err := s.read(int(min(batch.HeaderSize, size-s.pos)))
			if err != nil {
				return err
			}
			n, err := batch.Peek(header)
			if err == nil && int64(n) > size-s.pos {
				err = batch.ErrPartial
			}
			if err != nil {
				return s.damaged(err)
			}
			if more, err := visit(&s, header); err != nil || !more {
				return err
			}
			s.pos += int64(n)
		}
		return nil
	})
}

func (s *scanner) damaged(cause error) error { return &damageError{s.path, s.pos, cause} }

// read returns the n bytes at pos.
func (s *scanner) read(n int) ([]byte, error) {
	if s.pos+int64(n) > s.bufPos+int64(len(s.buf)) {
		want := int(min(int64(max(n, s.window)), s.size-s.pos))
		if want > cap(s.buf) {
			s.buf = make([]byte, want)
		}
		s.buf, s.bufPos = s.buf[:want], s.pos
		if _, err := s.file.ReadAt(s.buf, s.pos); errors.Is(err, io.EOF) {
			return nil, s.damaged(io.ErrUnexpectedEOF)
		} else if err != nil {
			return nil, err
		}
	}
	return s.buf[s.pos-s.bufPos:][:n], nil
}

// whole returns all of the current batch, with its CRC checked.
func (s *scanner) whole(header batch.Batch) (batch.Batch, error) {
	b, err := s.read(header.Size())
	if err != nil {
		return nil, err
	}
	if err := batch.Batch(b).Check(); err != nil {
		return nil, s.damaged(err)
	}
	return b, nil
}

// records visits the current batch's records until visit returns false.
func (s *scanner) records(b batch.Batch, visit func(batch.Record) bool) error {
	for r, err := range b.Records(batch.MaxDecompressed) {
		if err != nil {
			return fmt.Errorf("read the records of %s at byte %d: %w", s.path, s.pos, err)
		}
		if !visit(r) {
			break
		}
	}
	return nil
}
