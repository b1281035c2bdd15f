package storage

// This file lets one pass of compaction take more keys than its table holds. Passes of a table each would rewrite the log's head
// again and again. So the keys go to disk, in streams by their hashes, and each stream gets the table in turn.

import (
	"container/heap"
	"context"
	"encoding/binary"
	"errors"

	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	// minSpillKeys is the smallest table that is worth a file.
	minSpillKeys = 1 << 10
	// spilledKeyBytes is a key's hash and its record's offset.
	spilledKeyBytes = 24
	// maxChunkBytes, times spoolStreams, is the most memory that a spool takes.
	maxChunkBytes = 32 << 10
)

var errOffsetsNotRising = errors.New("a batch's records are not in order of offset")

// spillKeys is mapKeys for a log whose dirty keys do not fit the table. It sets c.superseded in place of c.latest.
func (c *compaction) spillKeys(ctx context.Context) error {
	keys, err := c.newSpool()
	defer keys.close()
	if err == nil {
		err = c.spoolKeys(ctx, keys)
	}
	if err != nil {
		return err
	}
	offsets, err := c.newSpool()
	latest := map[keyHash]int64{}
	for stream := 0; stream < spoolStreams && err == nil; stream++ {
		clear(latest)
		err = errors.Join(c.findSuperseded(keys, offsets, stream, latest), ctx.Err())
	}
	if err == nil {
		c.superseded, err = mergeOffsets(offsets)
	}
	if err != nil {
		offsets.close()
	}
	return err
}

func (c *compaction) newSpool() (s *spool, err error) {
	err = c.step(nil, func(int) error {
		s, err = c.log.newSpool(min(maxChunkBytes, c.maxKeys*bytesPerKey/spoolStreams/4))
		return err
	})
	return s, err
}

// spoolKeys writes out the key of every record, clean or dirty. It stops while any stream's dirty keys are sure to fit the table.
func (c *compaction) spoolKeys(ctx context.Context, keys *spool) error {
	var failure error
	var dirty [spoolStreams]int
	last := int64(-1)
	entry := make([]byte, 0, spilledKeyBytes)
	err := c.eachRecord(ctx, 0, func(r batch.Record) bool {
		if r.Offset <= last { // An offset would not stand for one record.
			failure = errOffsetsNotRising
			return false
		}
		last = r.Offset
		if r.Key == nil {
			return true
		}
		h := c.hash(r.Key)
		stream := int(h[0] % spoolStreams)
		if r.Offset >= c.dirtyFrom {
			if dirty[stream] == c.maxKeys {
				c.mappedTo = r.Offset
				return false
			}
			dirty[stream]++
		}
		entry = binary.LittleEndian.AppendUint64(entry[:0], h[0])
		entry = binary.LittleEndian.AppendUint64(entry, h[1])
		entry = binary.LittleEndian.AppendUint64(entry, uint64(r.Offset))
		failure = keys.write(stream, entry)
		return failure == nil
	})
	return errors.Join(err, failure)
}

// eachSpooledKey visits one stream of keys, in order of offset.
func eachSpooledKey(keys *spool, stream int, visit func(h keyHash, offset int64) error) (err error) {
	var chunk []byte
	for n := 0; ; n++ {
		if chunk, err = keys.read(stream, n, chunk); len(chunk) == 0 {
			return err
		}
		for entry := chunk; len(entry) > 0; entry = entry[spilledKeyBytes:] {
			h := keyHash{binary.LittleEndian.Uint64(entry), binary.LittleEndian.Uint64(entry[8:])}
			if err := visit(h, int64(binary.LittleEndian.Uint64(entry[16:]))); err != nil {
				return err
			}
		}
	}
}

// findSuperseded writes out, each as its distance from the one before, the offsets of a stream's records whose key has a later,
// dirty one.
func (c *compaction) findSuperseded(keys, offsets *spool, stream int, latest map[keyHash]int64) error {
	err := eachSpooledKey(keys, stream, func(h keyHash, offset int64) error {
		if offset >= c.dirtyFrom {
			latest[h] = offset
		}
		return nil
	})
	if err != nil {
		return err
	}
	var last int64
	var distance []byte
	return eachSpooledKey(keys, stream, func(h keyHash, offset int64) error {
		if offset >= latest[h] {
			return nil
		}
		distance = binary.AppendUvarint(distance[:0], uint64(offset-last))
		last = offset
		return offsets.write(stream, distance)
	})
}

// An offsetReader goes through one stream of offsets.
type offsetReader struct {
	stream, chunks int // Chunks counts those that have been read.
	buf, rest      []byte
	offset         int64
}

// next moves to the next offset, if there is one.
func (r *offsetReader) next(from *spool) (ok bool, err error) {
	if len(r.rest) == 0 {
		if r.buf, err = from.read(r.stream, r.chunks, r.buf); len(r.buf) == 0 {
			return false, err
		}
		r.chunks++
		r.rest = r.buf
	}
	distance, size := binary.Uvarint(r.rest)
	r.rest = r.rest[size:]
	r.offset += int64(distance)
	return true, nil
}

// An offsetMerger gives the offsets of all streams in order. It is a heap of the readers that have an offset.
type offsetMerger struct {
	spool   *spool
	readers []*offsetReader
}

func mergeOffsets(from *spool) (*offsetMerger, error) {
	m := &offsetMerger{spool: from}
	for stream := range spoolStreams {
		r := &offsetReader{stream: stream}
		ok, err := r.next(from)
		if err != nil {
			return nil, err
		}
		if ok {
			heap.Push(m, r)
		}
	}
	return m, nil
}

// appendBelow appends the offsets below end that it has not given yet.
func (m *offsetMerger) appendBelow(offsets []int64, end int64) ([]int64, error) {
	for len(m.readers) > 0 && m.readers[0].offset < end {
		offsets = append(offsets, m.readers[0].offset)
		ok, err := m.readers[0].next(m.spool)
		switch {
		case err != nil:
			return nil, err
		case ok:
			heap.Fix(m, 0)
		default:
			heap.Pop(m)
		}
	}
	return offsets, nil
}

func (m *offsetMerger) Len() int           { return len(m.readers) }
func (m *offsetMerger) Less(i, j int) bool { return m.readers[i].offset < m.readers[j].offset }
func (m *offsetMerger) Swap(i, j int)      { m.readers[i], m.readers[j] = m.readers[j], m.readers[i] }
func (m *offsetMerger) Push(r any)         { m.readers = append(m.readers, r.(*offsetReader)) }

func (m *offsetMerger) Pop() any {
	last := m.readers[len(m.readers)-1]
	m.readers = m.readers[:len(m.readers)-1]
	return last
}
