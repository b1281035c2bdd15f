package batch

// This file looks at a batch's records for a client, in little memory however far they expand.

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/kmirror/kmirror/protocol/budget"
)

const (
	// smallBytes is the size up to which records are decompressed whole without a claim on the budget.
	smallBytes = 4 << 20
	// skimBytes is the buffer through which records are streamed. A record that fits is parsed in place.
	skimBytes = 256 << 10
)

var (
	smallBuffers = sync.Pool{New: func() any { return new([smallBytes]byte) }}
	skimReaders  = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, skimBytes) }}
)

// Skim shows visit each record until it returns false, and checks that they are well formed and expand to at most
// maxBytes. Of a record's Key and Value it tells only whether they are nil, and it leaves out the Headers.
func (b Batch) Skim(memory *budget.Budget, maxBytes int, visit func(Record) bool) error {
	whole := func(plain []byte) error { return b.walk(plain, false, visit) }
	if b.Codec() == Uncompressed || b.Codec() == Snappy || len(b) == HeaderSize {
		return b.withPlain(memory, maxBytes, whole)
	}
	visited := 0
	err := b.stream(memory, maxBytes, func(r Record) bool {
		visited++
		return visit(r)
	})
	if !errors.Is(err, zstd.ErrWindowSizeExceeded) && !errors.Is(err, zstd.ErrDecoderSizeExceeded) {
		return err
	}
	// A frame needs a wider window than a pooled decoder has.
	return b.withPlain(memory, maxBytes, func(plain []byte) error {
		return b.walk(plain, false, func(r Record) bool {
			visited--
			return visited >= 0 || visit(r)
		})
	})
}

// withPlain gives use the records, uncompressed, in memory that is its own until it returns.
func (b Batch) withPlain(memory *budget.Budget, maxBytes int, use func(plain []byte) error) error {
	if b.Codec() == Uncompressed || len(b) == HeaderSize {
		return use(b[HeaderSize:])
	}
	for size := smallBytes; ; size *= 4 {
		fitted, err := b.tryPlain(memory, min(size, maxBytes), use)
		if fitted {
			return err
		}
		if size >= maxBytes {
			return tooLarge(maxBytes)
		}
	}
}

// tryPlain reports false, and does not call use, if the records take more than size bytes.
func (b Batch) tryPlain(memory *budget.Budget, size int, use func(plain []byte) error) (fitted bool, err error) {
	var buf []byte
	if size <= smallBytes {
		defer memory.Turn()()
		pooled := smallBuffers.Get().(*[smallBytes]byte)
		defer smallBuffers.Put(pooled)
		buf = pooled[:0:size]
	} else {
		defer memory.Work(2 * size)() // As much again for what use makes of them.
		buf = make([]byte, 0, size)
	}
	plain, err := b.decompress(buf)
	if errors.Is(err, errTooLarge) {
		return false, nil
	}
	if err != nil {
		return true, err
	}
	return true, use(plain)
}

// stream is Skim for the codecs that can be read piece by piece.
func (b Batch) stream(memory *budget.Budget, maxBytes int, visit func(Record) bool) error {
	defer memory.Turn()()
	f := inflaters.Get().(*inflater)
	defer f.close()
	inflated, err := f.open(b.Codec(), b[HeaderSize:])
	if err != nil {
		return b.undecodable(err)
	}
	limited := &io.LimitedReader{R: inflated, N: int64(maxBytes) + 1}
	r := skimReaders.Get().(*bufio.Reader)
	defer skimReaders.Put(r)
	defer r.Reset(nil)
	r.Reset(limited)
	err = b.walkStream(r, visit)
	if limited.N == 0 {
		return tooLarge(maxBytes)
	}
	return err
}

func (b Batch) walkStream(r *bufio.Reader, visit func(Record) bool) error {
	for i := range b.Count() {
		record, err := b.nextRecord(r)
		if errors.Is(err, errMalformed) || errors.Is(err, io.EOF) {
			return b.malformed(i)
		}
		if err != nil {
			return b.undecodable(err)
		}
		if !visit(record) {
			return nil
		}
	}
	extra, err := io.Copy(io.Discard, r)
	if err != nil {
		return b.undecodable(err)
	}
	return b.checkEnd(int(extra))
}

var errMalformed = errors.New("malformed record")

func (b Batch) nextRecord(r *bufio.Reader) (Record, error) {
	s := streamCursor{r: r, left: binary.MaxVarintLen64}
	s.left = s.varint()
	if s.err != nil {
		return Record{}, s.err
	}
	if s.left < 0 {
		return Record{}, errMalformed
	}
	if s.left > skimBytes {
		return b.skipRecord(&s)
	}
	body, err := r.Peek(int(s.left))
	if err != nil {
		return Record{}, err
	}
	record, ok := b.parseRecord(body, false)
	if !ok {
		return Record{}, errMalformed
	}
	_, err = r.Discard(len(body))
	return record, err
}

// skipRecord is parseRecord for a record that is too large for the buffer.
func (b Batch) skipRecord(s *streamCursor) (Record, error) {
	s.skip(1) // Attributes, unused.
	record := Record{Timestamp: b.timestampAt(s.varint())}
	record.Offset = b.BaseOffset() + s.varint()
	record.Key = s.field()
	record.Value = s.field()
	headers := s.varint()
	for ; headers > 0 && s.err == nil; headers-- {
		if s.field() == nil {
			s.fail(errMalformed)
		}
		s.field()
	}
	if headers < 0 || s.left != 0 {
		s.fail(errMalformed)
	}
	return record, s.err
}

// A streamCursor reads past a record's fields, and remembers the first error.
type streamCursor struct {
	r    *bufio.Reader
	left int64 // The bytes of the record that have not been read.
	err  error
}

func (s *streamCursor) fail(err error) {
	if s.err == nil {
		s.err = err
	}
}

func (s *streamCursor) varint() int64 {
	ahead, err := s.r.Peek(binary.MaxVarintLen64)
	if err != nil && !errors.Is(err, io.EOF) {
		s.fail(err)
	}
	v, n := binary.Varint(ahead)
	if n <= 0 {
		s.fail(errMalformed)
		return 0
	}
	s.skip(int64(n))
	return v
}

func (s *streamCursor) skip(n int64) {
	if n > s.left {
		s.fail(errMalformed)
		return
	}
	s.left -= n
	if _, err := s.r.Discard(int(n)); err != nil {
		s.fail(err)
	}
}

// field skips a length and that many bytes. It returns nil for a null field, and otherwise an empty one.
func (s *streamCursor) field() []byte {
	n := s.varint()
	if n < 0 {
		return nil
	}
	s.skip(n)
	return []byte{}
}
