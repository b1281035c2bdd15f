package pushplan

import (
	"context"
	"errors"
	"math"

	"github.com/kmirror/kmirror/protocol/batch"
)

// This file compares two logs as consumers at read_committed see them, since a push keeps neither batches nor transactions.

// CompareOptions modify Compare.
type CompareOptions struct {
	// Compacted says that either log may lack records that the other has. From Trusted on, that is believed only of those which a
	// record in common follows.
	Compacted bool
	Trusted   int64
	// MaxBytes, unless zero, ends the comparison after about so much of the target's log.
	MaxBytes int
	// Count goes on after a difference, to count the records that we lack.
	Count bool
}

// A Comparison is the outcome of Compare.
type Comparison struct {
	// Next is the offset up to which the logs were compared.
	Next int64
	// Differs is the first offset at which they differ, or None, and Problem says how.
	Differs int64
	Problem string
	// Common counts the records below Differs that both hold, and LastCommon is the offset of the last of them, or None.
	Common, LastCommon int64
	// Lacking counts the target's records from Differs on that are not here.
	Lacking int64
	Bytes   int
}

// An item is a record, or the COMMIT marker of a producer. The item after a log's last has the largest offset.
type item struct {
	record   batch.Record
	isCommit bool
	producer int64
	// isAborted says that the record is of an aborted transaction. It then has only its offset.
	isAborted bool
}

func (i item) equals(other item) bool {
	return i.isCommit == other.isCommit && i.producer == other.producer && sameRecord(i.record, other.record)
}

// An itemCursor walks a log's items.
type itemCursor struct {
	batches cursor
	// items are the rest of the batch that batches has just passed.
	items []item
}

func (c *itemCursor) peek(ctx context.Context) (item, error) {
	for len(c.items) == 0 {
		b, err := c.batches.peekBatch(ctx)
		if b == nil {
			return item{record: batch.Record{Offset: math.MaxInt64}}, err
		}
		if err := c.take(b); err != nil {
			return item{}, err
		}
	}
	return c.items[0], nil
}

func (c *itemCursor) take(b batch.Batch) error {
	from := c.batches.offset
	c.batches.offset = b.EndOffset()
	if marker, ok := b.Marker(); ok && marker.Commit {
		c.items = []item{{record: batch.Record{Offset: b.BaseOffset()}, isCommit: true, producer: marker.ProducerID}}
	}
	if !holdsRecords(b) {
		return nil
	}
	if c.batches.aborted[b.BaseOffset()] {
		for offset := max(from, b.BaseOffset()); offset < min(b.EndOffset(), c.batches.log.End); offset++ {
			c.items = append(c.items, item{record: batch.Record{Offset: offset}, isAborted: true})
		}
		return nil
	}
	records, err := decode(b)
	for _, r := range records {
		if r.Offset >= from && r.Offset < c.batches.log.End && !IsFiller(r) {
			c.items = append(c.items, item{record: r})
		}
	}
	return err
}

// A comparer is one run of Compare.
type comparer struct {
	options      CompareOptions
	ours, theirs itemCursor
	result       Comparison
	// doubt is the first record since the last common one that only one log holds, and that compaction may explain.
	doubt        int64
	doubtLacking int64
}

// Compare compares the offsets from an offset that both logs have reached up to the end of the target's.
func Compare(ctx context.Context, ours, theirs Log, from int64, options CompareOptions) (Comparison, error) {
	ours.End = min(ours.End, theirs.End)
	c := comparer{
		options: options,
		ours:    itemCursor{batches: cursor{log: ours, offset: from, withAborted: true}},
		theirs:  itemCursor{batches: cursor{log: theirs, offset: from}},
		result:  Comparison{Next: from, Differs: None, LastCommon: None},
		doubt:   None,
	}
	for c.result.Next < theirs.End && (c.result.Differs == None || options.Count) {
		c.result.Bytes = c.theirs.batches.bytes
		if options.MaxBytes > 0 && c.result.Bytes > options.MaxBytes && c.result.Next > from {
			return c.result, nil
		}
		if err := c.advance(ctx); err != nil {
			return c.result, err
		}
	}
	if c.doubt != None {
		c.differ(c.doubt, "only one log has a record there, and no later record shows that they agree")
	}
	return c.result, nil
}

// advance passes the next offset at which either log has an item.
func (c *comparer) advance(ctx context.Context) error {
	if skipped, err := c.skipSameBatch(ctx); skipped || err != nil {
		return err
	}
	a, errOurs := c.ours.peek(ctx)
	b, errTheirs := c.theirs.peek(ctx)
	if err := errors.Join(errOurs, errTheirs); err != nil {
		return err
	}
	offset := min(a.record.Offset, b.record.Offset)
	if offset == math.MaxInt64 {
		c.result.Next = c.theirs.batches.log.End
		return nil
	}
	c.result.Next = offset + 1
	var ours, theirs *item
	if a.record.Offset == offset {
		ours = &a
		c.ours.items = c.ours.items[1:]
	}
	if b.record.Offset == offset {
		theirs = &b
		c.theirs.items = c.theirs.items[1:]
	}
	c.judge(offset, ours, theirs)
	return nil
}

// skipSameBatch passes a batch that was sent as it is stored, without decompressing it.
func (c *comparer) skipSameBatch(ctx context.Context) (bool, error) {
	if len(c.ours.items)+len(c.theirs.items) > 0 {
		return false, nil
	}
	a, errOurs := c.ours.batches.peekBatch(ctx)
	b, errTheirs := c.theirs.batches.peekBatch(ctx)
	if a == nil || b == nil || !holdsRecords(a) || !holdsRecords(b) || c.ours.batches.aborted[a.BaseOffset()] || !a.SameRecords(b) {
		return false, errors.Join(errOurs, errTheirs)
	}
	c.ours.batches.offset = a.EndOffset()
	c.theirs.batches.offset = a.EndOffset()
	c.result.Next = min(a.EndOffset(), c.theirs.batches.log.End)
	c.agree(a.LastOffset(), int64(a.Count()))
	return true, nil
}

// judge takes in an offset at which one log has an item, or both do.
func (c *comparer) judge(offset int64, ours, theirs *item) {
	var lacking int64
	if theirs != nil && !theirs.isCommit {
		lacking = 1
	}
	switch {
	case ours != nil && ours.isAborted && theirs == nil:
		return
	case ours != nil && ours.isAborted:
		c.differ(offset, "the target has committed a transaction there that is aborted here")
	case ours != nil && theirs != nil && ours.equals(*theirs):
		if !ours.isCommit {
			c.agree(offset, 1)
		}
		return
	case ours != nil && theirs != nil:
		c.differ(offset, "the logs hold different records there")
	case ours != nil && ours.isCommit: // A push leaves no COMMIT markers.
		return
	case c.options.Compacted && c.result.Differs == None:
		if offset >= c.options.Trusted {
			c.doubtLacking += lacking
			if c.doubt == None {
				c.doubt = offset
			}
		}
		return
	case ours != nil:
		c.differ(offset, "the target lacks the record that is there")
	case theirs.isCommit:
		c.differ(offset, "the target has committed a transaction there that is not committed here")
	default:
		c.differ(offset, "the target has a record there that is not here")
	}
	c.result.Lacking += lacking
}

func (c *comparer) agree(lastOffset, records int64) {
	if c.result.Differs == None {
		c.result.Common += records
		c.result.LastCommon = lastOffset
		c.doubt = None
		c.doubtLacking = 0
	}
}

func (c *comparer) differ(offset int64, problem string) {
	if c.result.Differs != None {
		return
	}
	if c.doubt != None {
		offset = c.doubt
	}
	c.result.Differs = offset
	c.result.Problem = problem
	c.result.Lacking += c.doubtLacking
	c.doubt = None
}
