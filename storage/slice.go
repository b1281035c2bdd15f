package storage

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

var (
	errTruncated        = errors.New("the log was truncated during the read")
	errChangedSinceRead = errors.New("the batches from there on have changed since they were checked")
)

// A Slice is a run of whole batches in a segment file. It pins no descriptor.
// It stays readable if its segment is deleted or compacted, and fails if its
// bytes are truncated away. The zero Slice is empty.
type Slice struct {
	file *handle
	pos  int64
	size int
	end  int64
	sum  uint64 // Of headerSum over the batches.
}

// Len is the number of bytes.
func (s Slice) Len() int { return s.size }

// EndOffset is the end of the last batch or, if there is none, the offset asked for.
func (s Slice) EndOffset() int64 { return s.end }

// Release lets the segment go. Call it once for each Read, on any copy.
func (s Slice) Release() {
	if s.file != nil {
		s.file.unhold()
	}
}

// AppendTo appends the batches to dst, and checks them once more. On an error it returns dst as it was.
func (s Slice) AppendTo(dst []byte) ([]byte, error) {
	if s.size == 0 {
		return dst, nil
	}
	grown := slices.Grow(dst, s.size)[:len(dst)+s.size]
	if err := s.file.use(func(f vfs.File) error { return s.readAt(f, grown[len(dst):], s.pos) }); err != nil {
		return dst, protocol.Errorf(kerr.KafkaStorageError, "%w", err)
	}
	if !s.matches(grown[len(dst):]) {
		return dst, protocol.Errorf(kerr.KafkaStorageError, "%w", &damageError{s.file.path, s.pos, errChangedSinceRead})
	}
	return grown, nil
}

func (s Slice) matches(data []byte) bool {
	var sum uint64
	for b := range batch.All(data) {
		if b.Check() != nil {
			return false
		}
		sum += headerSum(b)
	}
	return sum == s.sum
}

func (s Slice) readAt(f vfs.File, p []byte, pos int64) error {
	_, err := f.ReadAt(p, pos)
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("read %s: %w", s.file.path, errTruncated)
	}
	return err
}

// WriteTo writes the batches to w: by sendfile if w is a *net.TCPConn and the
// file is real, and otherwise through a buffer.
func (s Slice) WriteTo(w io.Writer) (written int64, err error) {
	if s.size == 0 {
		return 0, nil
	}
	err = s.file.use(func(f vfs.File) (err error) {
		if conn, ok := w.(*net.TCPConn); ok && vfs.OSFile(f) != nil {
			written, err = sendfile(conn, vfs.OSFile(f), s.pos, int64(s.size))
			if !errors.Is(err, errors.ErrUnsupported) {
				return err
			}
		}
		buf := bulkBuffers.Get().(*[bulkWindow]byte)
		defer bulkBuffers.Put(buf)
		for written < int64(s.size) {
			chunk := buf[:min(bulkWindow, int64(s.size)-written)]
			if err := s.readAt(f, chunk, s.pos+written); err != nil {
				return err
			}
			n, err := w.Write(chunk)
			written += int64(n)
			if err != nil {
				return err
			}
		}
		return nil
	})
	return written, err
}
