package storage

import (
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	spoolName    = "keys" + tmpSuffix
	spoolStreams = 256
)

// A spool is many streams of bytes, which are written and then read, in one file that has no name.
type spool struct {
	file          vfs.File
	to            io.Writer // Appends to file.
	size, maxSize int64
	chunkBytes    int
	streams       [spoolStreams]spoolStream
}

// A spoolStream is its chunks, and then what is pending.
type spoolStream struct {
	chunks  []spoolChunk
	pending []byte
}

type spoolChunk struct {
	pos  int64
	size int
	sum  uint32
}

// newSpool makes a spool in the log's directory, which leaves producers half of the free space. The caller holds maintaining.
func (l *Log) newSpool(chunkBytes int) (*spool, error) {
	f, err := l.dir.fs.OpenFile(l.path(spoolName), overwrite)
	if err != nil {
		return nil, err
	}
	if err := l.dir.fs.RemoveAll(l.path(spoolName)); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	s := &spool{file: f, to: sparingWriter{l.dir, io.NewOffsetWriter(f, 0)}, maxSize: math.MaxInt64, chunkBytes: chunkBytes}
	if _, usable, err := l.dir.Space(); err == nil {
		s.maxSize = usable / 2
	}
	return s, nil
}

// write adds bytes to a stream. They stay together in one chunk.
func (s *spool) write(stream int, data []byte) error {
	st := &s.streams[stream]
	if len(st.pending) > 0 && len(st.pending)+len(data) > s.chunkBytes {
		if s.size > s.maxSize {
			return ErrNoRoom
		}
		if _, err := s.to.Write(st.pending); err != nil {
			return err
		}
		st.chunks = append(st.chunks, spoolChunk{pos: s.size, size: len(st.pending), sum: sectionSum(st.pending, 0)})
		s.size += int64(len(st.pending))
		st.pending = st.pending[:0]
	}
	st.pending = append(st.pending, data...)
	return nil
}

// read returns a stream's nth chunk, in buf if that has room. There is none after the stream's end.
func (s *spool) read(stream, n int, buf []byte) ([]byte, error) {
	st := &s.streams[stream]
	switch {
	case n == len(st.chunks):
		return append(buf[:0], st.pending...), nil
	case n > len(st.chunks):
		return buf[:0], nil
	}
	c := st.chunks[n]
	buf = append(buf[:0], make([]byte, c.size)...)
	if _, err := s.file.ReadAt(buf, c.pos); err != nil {
		return nil, fmt.Errorf("read compaction's temporary file: %w", err)
	}
	if sectionSum(buf, 0) != c.sum {
		return nil, fmt.Errorf("compaction's temporary file has changed at byte %d; check the disk", c.pos)
	}
	return buf, nil
}

// close frees the file's space. The spool may be nil.
func (s *spool) close() {
	if s != nil {
		_ = s.file.Close() // Nothing in it is needed any more.
	}
}
