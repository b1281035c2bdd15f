package pushplan

import (
	"cmp"
	"slices"

	"github.com/kmirror/kmirror/protocol/batch"
)

// This file builds the batches that are not sent as they are stored. Filler has the timestamp 0, so no lookup by time lands on it.

// recordOverhead is about what a record takes besides its key, value and headers.
const recordOverhead = 24

func firstAtOrAfter(records []batch.Record, offset int64) int {
	i, _ := slices.BinarySearchFunc(records, offset, func(r batch.Record, offset int64) int { return cmp.Compare(r.Offset, offset) })
	return i
}

// A builder gathers the records of consecutive offsets.
type builder struct {
	rules   Rules
	records []batch.Record
	// next is the offset of the next record.
	next int64
	// bytes is about the size of records.
	bytes      int
	lastRecord int64
}

// add reports whether there was room for r, as there always is for the first.
func (b *builder) add(r batch.Record) bool {
	size := recordOverhead + len(r.Key) + len(r.Value)
	for _, h := range r.Headers {
		size += recordOverhead + len(h.Key) + len(h.Value)
	}
	if len(b.records) == maxRecords || len(b.records) > 0 && b.bytes+size > b.rules.MergeBytes {
		return false
	}
	b.records = append(b.records, r)
	b.bytes += size
	b.next++
	return true
}

// fillTo adds tombstones up to offset as far as it may, and reports whether it got there. It leaves the last one to lastFiller.
func (b *builder) fillTo(offset int64) bool {
	tombstone := batch.Record{Key: []byte(fillerKey)}
	for b.next < min(offset, b.rules.FillerEnd-1) {
		if !b.add(tombstone) {
			return false
		}
	}
	return b.next == offset
}

// addAll reports whether all of records, and the gaps before them, went in.
func (b *builder) addAll(records []batch.Record) bool {
	for _, r := range records {
		if !b.fillTo(r.Offset) || !b.add(r) {
			return false
		}
		b.lastRecord = r.Offset
	}
	return true
}

// merge builds one batch of as many offsets as can go together. The first is a record's, or is to get a tombstone.
func (pl *Planner) merge(at Position, rules Rules) (Step, error) {
	b := builder{rules: rules, next: at.Offset, lastRecord: None}
	codec := rules.FillerCodec
	open := true
	for i := 0; i < len(pl.batches) && open; i++ {
		stored := pl.batches[i]
		open = b.fillTo(max(b.next, stored.BaseOffset()))
		if !open || len(b.records) > 0 && pl.goesRaw(i, b.next) || b.lastRecord != None && stored.Codec() != codec {
			open = false
			break
		}
		records, err := pl.recordsFrom(i, b.next)
		if err != nil {
			return Step{}, err
		}
		open = b.addAll(records)
		if b.lastRecord != None {
			codec = stored.Codec()
		}
	}
	if open {
		b.fillTo(pl.end)
	}
	built, err := batch.Build(at.Producer, b.records).Compress(codec)
	if err != nil {
		return Step{}, err
	}
	return appendStep(at, built, b.lastRecord), nil
}

// LastFiller returns the tombstone that ends all filler. Its delete horizon has passed, so one pass of the cleaner removes it together
// with the others, which it supersedes.
func LastFiller(p batch.Producer) (batch.Batch, error) {
	const longAgoMillis = 1
	return batch.Build(p, []batch.Record{{Key: []byte(fillerKey)}}).Filter(func(batch.Record) bool { return true }, longAgoMillis)
}

func lastFiller(at Position) (Step, error) {
	b, err := LastFiller(at.Producer)
	if err != nil {
		return Step{}, err
	}
	return appendStep(at, b, None), nil
}

// fillHead returns the next batch below HeadEnd. Its records have a key, of no bytes, since a compacted topic takes none without.
func (pl *Planner) fillHead(at Position, rules Rules) (Step, error) {
	count := min(rules.HeadEnd-at.Offset, maxRecords)
	if pl.head == nil || int64(pl.head.Count()) != count {
		records := slices.Repeat([]batch.Record{{Key: []byte{}, Value: []byte{}}}, int(count))
		var err error
		if pl.head, err = batch.Build(batch.NoProducer(), records).Compress(rules.FillerCodec); err != nil {
			return Step{}, err
		}
	}
	return appendStep(at, pl.head.Reissue(at.Producer), None), nil
}
