package storage

import (
	"hash/maphash"
	"slices"
	"sort"
	"time"

	"github.com/kmirror/kmirror/protocol/batch"
)

// bytesPerKey is the most that one entry of the key table takes, just after the map has grown.
const bytesPerKey = 64

// A keyHash stands for a key. The seeds are random, so nobody can craft a collision.
type keyHash [2]uint64

// A cleaner decides what compaction keeps. It does no I/O, and must be shown the
// log's batches in order from the first.
type cleaner struct {
	nowMs, horizonMs int64

	seeds    [2]maphash.Seed
	latest   map[keyHash]int64
	maxKeys  int
	mappedTo int64 // latest covers the dirty records below this; those from here on are kept.
	// dropped has, in order, the offsets of the next batch that are superseded. It takes the place of latest if that is nil.
	dropped []int64

	aborted   map[int64][]AbortedTxn // By producer, in order.
	producers map[int64]lastWrite
	inTxn     map[int64]bool // The producers with a batch since their last marker.

	droppedMarkers map[int64]bool // The offsets of abort markers.
	dueMs          int64          // The earliest horizon of anything kept, or 0.
	keyless        int
}

// A lastWrite identifies the batch from which a replica would learn a producer's state.
type lastWrite struct {
	epoch     int16
	endOffset int64 // Of its last data batch, or -1 if only markers have this epoch.
}

func newCleaner(h *history, nowMs int64, deleteRetention time.Duration, maxMapBytes int) *cleaner {
	c := &cleaner{
		nowMs: nowMs, horizonMs: nowMs + deleteRetention.Milliseconds(),
		seeds:   [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()},
		maxKeys: max(1, maxMapBytes/bytesPerKey),
		aborted: map[int64][]AbortedTxn{}, producers: map[int64]lastWrite{}, inTxn: map[int64]bool{},
		droppedMarkers: map[int64]bool{},
	}
	for _, a := range h.aborted {
		c.aborted[a.ProducerID] = append(c.aborted[a.ProducerID], a.AbortedTxn)
	}
	for id, p := range h.producers.byID {
		last := lastWrite{p.Epoch, -1}
		if n := len(p.recent); n > 0 {
			last.endOffset = p.recent[n-1].endOffset
		}
		c.producers[id] = last
	}
	return c
}

func (c *cleaner) hash(key []byte) keyHash {
	return keyHash{maphash.Bytes(c.seeds[0], key), maphash.Bytes(c.seeds[1], key)}
}

// note records r as the latest of its key, or reports that the table is full.
func (c *cleaner) note(r batch.Record) bool {
	if r.Key == nil {
		return true
	}
	h := c.hash(r.Key)
	if len(c.latest) >= c.maxKeys {
		if _, known := c.latest[h]; !known {
			c.mappedTo = r.Offset
			return false
		}
	}
	c.latest[h] = r.Offset
	return true
}

// isAborted reports whether b is the data or the marker of an aborted transaction.
func (c *cleaner) isAborted(b batch.Batch) bool {
	txns := c.aborted[b.ProducerID()]
	i := sort.Search(len(txns), func(i int) bool { return txns[i].LastOffset >= b.BaseOffset() })
	return b.Transactional() && i < len(txns) && txns[i].FirstOffset <= b.BaseOffset()
}

// clean returns what is left of b: itself (same), a smaller batch, or nil. With
// keepHeader, or if a producer's state rests on it, at least the header is left.
func (c *cleaner) clean(b batch.Batch, keepHeader bool) (kept batch.Batch, same bool, err error) {
	if b.BaseOffset() >= c.mappedTo {
		return b, true, nil
	}
	keep, mortal := c.judge(b)
	horizon, hasHorizon := b.DeleteHorizon()
	// Only a batch that is wholly mapped has surely displaced all that it deletes.
	mapped := b.EndOffset() <= c.mappedTo
	expired := mapped && hasHorizon && c.nowMs >= horizon
	survives := func(r batch.Record) bool { return keep(r) && (!expired || !mortal(r)) }

	var count int32
	waiting := false
	for r, err := range b.Records(batch.MaxDecompressed) {
		if err != nil {
			return nil, false, err
		}
		if survives(r) {
			count++
			waiting = waiting || mapped && mortal(r)
		} else if r.Key == nil {
			c.keyless++
		}
	}
	newHorizon := int64(-1)
	if waiting && !hasHorizon {
		horizon = c.horizonMs
		newHorizon = c.horizonMs
	}
	if waiting && (c.dueMs == 0 || horizon < c.dueMs) {
		c.dueMs = horizon
	}
	if count == 0 && b.Control() && c.isAborted(b) {
		c.droppedMarkers[b.LastOffset()] = true
	}
	switch {
	case count == 0 && !keepHeader && !c.isLastWrite(b):
		return nil, false, nil
	case count == b.Count() && newHorizon < 0:
		return b, true, nil
	}
	kept, err = b.Filter(survives, newHorizon)
	return kept, false, err
}

// judge says which of b's records are needed now, and which of those only until
// the delete horizon: tombstones, and markers whose transaction has no batch left.
func (c *cleaner) judge(b batch.Batch) (keep, mortal func(batch.Record) bool) {
	always := func(answer bool) func(batch.Record) bool { return func(batch.Record) bool { return answer } }
	if b.Control() {
		_, isMarker := b.Marker()
		needed := !isMarker || c.inTxn[b.ProducerID()]
		if isMarker {
			delete(c.inTxn, b.ProducerID())
		}
		return always(true), always(!needed)
	}
	if b.Transactional() {
		c.inTxn[b.ProducerID()] = true
	}
	if c.isAborted(b) {
		return always(false), always(false)
	}
	keep = func(r batch.Record) bool {
		return r.Offset >= c.mappedTo || r.Key != nil && !c.isSuperseded(r)
	}
	return keep, func(r batch.Record) bool { return r.Value == nil }
}

func (c *cleaner) isSuperseded(r batch.Record) bool {
	if c.latest == nil {
		_, found := slices.BinarySearch(c.dropped, r.Offset)
		return found
	}
	return r.Offset < c.latest[c.hash(r.Key)]
}

func (c *cleaner) isLastWrite(b batch.Batch) bool {
	last, ok := c.producers[b.ProducerID()]
	return ok && (last.endOffset == b.EndOffset() || last.endOffset < 0 && b.Control() && last.epoch == b.ProducerEpoch())
}
