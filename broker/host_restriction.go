package broker

import (
	"encoding/json"
	"io"
	"time"

	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/storage"
)

// This file is for an extension that reads a topic which it does not own.

type (
	// A Restriction holds a topic's retention and compaction back, or closes it to clients' writes.
	Restriction = replica.Restriction
	// A LogWatcher is told, with the partition locked, that its offsets or leadership may have changed.
	LogWatcher = replica.Watcher
)

// RestrictionSpace has the entries that RestrictionEntry makes, by topic.
const RestrictionSpace = replica.RestrictionSpace

// RestrictionEntry returns the entry that a Change puts to give a topic a restriction or, if that asks for nothing, to end it.
func RestrictionEntry(topic string, r Restriction) metadata.Entry {
	entry := metadata.Entry{Space: replica.RestrictionSpace, Key: topic}
	if r.Hold != 0 || r.Closed != "" {
		entry.Value, _ = json.Marshal(r) // Strings and numbers always have a JSON form.
	}
	return entry
}

// MoveHold lets this broker's replica of a partition delete and compact below offset, under the Restriction whose Hold is given.
// The replica forgets that when it is opened again.
func (h *Host) MoveHold(topic string, partition int32, hold, offset int64) {
	if p, err := h.node.Replicas().Partition(topic, partition); err == nil {
		p.MoveHold(hold, offset)
	}
}

// HeldFrom is the lowest offset that a Restriction holds, or math.MaxInt64.
func (l *Lead) HeldFrom() int64 { return l.inner().HeldFrom() }

// ClosedOffsets returns the offsets of a partition that a Restriction has closed, once every write that was let in has been appended.
func (l *Lead) ClosedOffsets() (storage.Offsets, error) { return l.inner().ClosedOffsets() }

// Skip appends some offsets that hold no record to a partition that a Restriction has closed.
func (l *Lead) Skip(offsets int32) error { return l.inner().Skip(offsets) }

// ReadCommitted is ReadBatches up to the last stable offset. It adds the aborted transactions that reach into the batches.
func (l *Lead) ReadCommitted(offset int64, maxBytes int) ([]byte, []storage.AbortedTxn, error) {
	return l.inner().ReadCommitted(offset, maxBytes)
}

// Watch tells w of changes, until stop is called.
func (l *Lead) Watch(w LogWatcher) (stop func()) { return l.inner().Watch(w) }

// SaveForeign durably keeps the batches that fill writes, which are another cluster's, under truncated/. It returns their directory.
func (l *Lead) SaveForeign(baseOffset int64, fill func(io.Writer) error) (string, error) {
	return l.inner().Log().SaveForeign(baseOffset, time.Now(), fill)
}
