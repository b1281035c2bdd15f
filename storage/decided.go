package storage

import (
	"context"
	"math"

	"github.com/kmirror/kmirror/protocol/batch"
)

// MinTruncationOffset is the lowest offset at which a cut leaves the records before it as they would be had the later
// ones never been written. The cleaner has acted on what lies below: the records up to CleanedTo, and the
// markers that told it which of those were committed.
func (l *Log) MinTruncationOffset() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cleanedTo <= l.start {
		return 0
	}
	return max(l.cleanedTo, l.decidedTo)
}

// track notes whether a producer's transaction is open after b.
func (c *compaction) track(b batch.Batch) {
	if b.Control() {
		delete(c.undecided, b.ProducerID())
	} else if b.Transactional() {
		c.undecided[b.ProducerID()] = true
	}
}

// findMarkers returns the offset by which every transaction that is open at mappedTo has ended.
func (c *compaction) findMarkers(ctx context.Context) (end int64, err error) {
	var buf []byte
	for end = c.mappedTo; len(c.undecided) > 0 && ctx.Err() == nil; {
		slice, err := c.log.read(end, math.MaxInt64, bulkWindow, true)
		if err == nil {
			buf, err = slice.AppendTo(buf[:0])
			slice.Release()
		}
		if end < c.log.Offsets().Start {
			return 0, errOvertaken
		}
		if err != nil || len(buf) == 0 {
			return end, err
		}
		for b := range batch.All(buf) {
			if b.Control() {
				c.track(b)
			}
			end = b.EndOffset()
			if len(c.undecided) == 0 {
				break
			}
		}
	}
	return end, ctx.Err()
}
