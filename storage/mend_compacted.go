package storage

import (
	"errors"
	"slices"

	"github.com/kmirror/kmirror/protocol/batch"
)

// A copy that has compacted further may lack a tombstone or a marker that the hole had. It dropped that only after all
// that it ruled over, but this log may still have some of that, before the hole. The checks here refuse such a copy.

// maxOrphanedKeys bounds the memory of checkNoKeyComesBack, at bytesPerKey each.
const maxOrphanedKeys = 1 << 20

// mayBeCleanedFrom reports whether two headers agree in all that compaction leaves alone.
func mayBeCleanedFrom(b, original batch.Batch) bool {
	return b.BaseOffset() == original.BaseOffset() && b.LastOffset() == original.LastOffset() &&
		b.ProducerID() == original.ProducerID() && b.ProducerEpoch() == original.ProducerEpoch() &&
		b.BaseSequence() == original.BaseSequence() && b.Control() == original.Control() && b.Count() <= original.Count()
}

// looksCompacted reports whether compaction can be why the fetched batches differ from the lost ones.
func (m *mending) looksCompacted() bool {
	switch {
	case m.unrelated:
		return false
	case m.hasHorizon || m.unsized:
		return true
	case m.header != nil:
		return m.records < int64(m.header.Count())
	}
	return m.got.pos < m.to.pos
}

// mayHaveMore reports whether the fetched batches may have records that the lost ones had not.
func (m *mending) mayHaveMore() bool {
	return m.header == nil && (m.unsized || m.got.pos > m.to.pos)
}

// checkNoTxnIsOpen refuses a hole that may have held the marker of an earlier batch.
func (m *mending) checkNoTxnIsOpen() error {
	l := m.log
	var h history
	err := l.maintain(func() error {
		l.mu.Lock()
		before := l.segments[:holding(l.segments, m.segment.base)]
		l.mu.Unlock()
		return l.storageError(l.checked(func() (err error) {
			if h, err = l.producersAt(before, l.start); err != nil {
				return err
			}
			return l.viewing(m.segment, func(v *view) error { return v.replay(v.origin(), m.from, &h, nil) })
		}))
	})
	if err == nil && (len(h.producers.open) > 0 || h.blind != nil) {
		return m.mismatch("it differs, and may lack the marker of a transaction that began earlier")
	}
	return err
}

// checkNoKeyComesBack demands a later record here for each value before the hole that the copy no longer has.
func (m *mending) checkNoKeyComesBack() error {
	hasher := newCleaner(new(history), 0, 0, 0)
	orphans := map[keyHash]bool{} // The keys whose latest record so far is a value that the copy lacks.
	var copied []int64            // The offsets of the copy's records in the stretch that is being compared.
	note := func(b batch.Batch) error {
		return m.eachLiveRecord(b, func(r batch.Record) {
			_, inCopy := slices.BinarySearch(copied, r.Offset)
			if r.Offset < m.from.end && r.Value != nil && !inCopy {
				orphans[hasher.hash(r.Key)] = true
			} else {
				delete(orphans, hasher.hash(r.Key))
			}
		})
	}
	err := m.eachOwnStretch(m.start, m.from.end, func(data []byte, from, to int64) (more bool, err error) {
		copied = copied[:0]
		err = m.eachCopied(from, to, func(b batch.Batch) error {
			return m.eachLiveRecord(b, func(r batch.Record) { copied = append(copied, r.Offset) })
		})
		if err == nil {
			err = eachBatch(data, note)
		}
		return len(orphans) <= maxOrphanedKeys, err
	})
	if err != nil || len(orphans) == 0 {
		return err
	}
	if len(orphans) > maxOrphanedKeys {
		return m.mismatch("it has compacted away more than %d keys that this log has", maxOrphanedKeys)
	}
	err = m.fetched.scan(0, m.got.pos-m.from.pos, bulkWindow, func(sc *scanner, b batch.Batch) (_ bool, err error) {
		if b, err = sc.whole(b); err != nil {
			return false, err
		}
		return true, note(b)
	})
	if err != nil {
		return err
	}
	// Only what is stable: a later record that may yet be cut or aborted replaces nothing.
	err = m.eachOwnStretch(m.to.end, m.log.Offsets().LastStable, func(data []byte, _, _ int64) (bool, error) {
		err := eachBatch(data, note)
		return len(orphans) > 0, err
	})
	if err == nil && len(orphans) > 0 {
		return m.mismatch("it has compacted further, and may lack the tombstones of %d keys that this log has", len(orphans))
	}
	return err
}

func eachBatch(data []byte, visit func(batch.Batch) error) error {
	for b := range batch.All(data) {
		if err := visit(b); err != nil {
			return err
		}
	}
	return nil
}

// eachLiveRecord visits the records of b that have a key, are not deleted, and are no part of an aborted transaction.
func (m *mending) eachLiveRecord(b batch.Batch, visit func(batch.Record)) error {
	if b.Control() {
		return nil
	}
	if b.Transactional() {
		aborted, err := m.log.Aborted(b.BaseOffset(), b.EndOffset())
		if err != nil {
			return m.mismatch("it differs, and %v", err)
		}
		if slices.ContainsFunc(aborted, func(a AbortedTxn) bool { return a.ProducerID == b.ProducerID() }) {
			return nil
		}
	}
	for r, err := range b.Records(batch.MaxDecompressed) {
		if err != nil {
			return err
		}
		if r.Key != nil && r.Offset >= m.start {
			visit(r)
		}
	}
	return nil
}

// eachOwnStretch visits this log's batches in [from, to), some at a time. It stops early at damage after the hole,
// and refuses damage before it.
func (m *mending) eachOwnStretch(from, to int64, visit func(data []byte, from, to int64) (more bool, err error)) error {
	var data []byte
	for more := true; more && from < to; {
		slice, err := m.log.read(from, to, 4*bulkWindow, true)
		if err == nil {
			data, err = slice.AppendTo(data[:0])
			slice.Release()
		}
		switch {
		case errors.Is(err, ErrDamaged) && from >= m.to.end:
			return nil
		case err != nil || len(data) == 0:
			return err
		}
		if more, err = visit(data, from, slice.EndOffset()); err != nil {
			return err
		}
		from = slice.EndOffset()
	}
	return nil
}
