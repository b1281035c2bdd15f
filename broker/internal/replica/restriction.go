package replica

import (
	"encoding/json"
	"errors"
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage"
)

// RestrictionSpace has the metadata entries that hold a Restriction, by topic.
const RestrictionSpace = "restriction"

// A Restriction is what an extension that reads a topic asks of its replicas. It is in the metadata, so that it holds before the
// extension has started. Its JSON is the stored format.
type Restriction struct {
	// LocalID is that of the topic. The restriction is void for a later topic of the same name.
	LocalID uint64 `json:"localId"`
	// Hold, unless zero, keeps retention and compaction from the offsets that MoveHold has not given up under this number.
	Hold int64 `json:"hold,omitempty"`
	// Closed, unless empty, refuses clients' writes, and completes the refusal `topic "t" is read-only ...`. Unlike a ReadOnly it lets
	// the markers of open transactions through, so those end as their coordinators decide. Once none is open, the log stands still.
	Closed string `json:"closed,omitempty"`
}

// A holdPosition says that the hold with some number keeps only the offsets from one on.
type holdPosition struct{ hold, offset int64 }

const holderName = "restriction"

func (p *Partition) restriction() Restriction {
	encoded := p.set.state.Load().image.Entries(RestrictionSpace)[p.id.Topic]
	if encoded == nil {
		return Restriction{}
	}
	var r Restriction
	if json.Unmarshal(encoded, &r) != nil || r.LocalID != p.id.LocalID {
		return Restriction{}
	}
	return r
}

// MoveHold gives up the offsets below offset, for the Restriction whose Hold is given.
func (p *Partition) MoveHold(hold, offset int64) {
	p.holdPosition.Store(&holdPosition{hold: hold, offset: offset})
}

// heldFrom is the lowest offset that a Restriction holds.
func (p *Partition) heldFrom() int64 {
	hold := p.restriction().Hold
	if hold == 0 {
		return math.MaxInt64
	}
	if position := p.holdPosition.Load(); position != nil && position.hold == hold {
		return position.offset
	}
	return 0
}

// holdCompaction passes the hold on to the log. Call it before compacting.
func (p *Partition) holdCompaction() {
	if offset := p.heldFrom(); offset < math.MaxInt64 {
		p.log.HoldCompaction(holderName, offset)
	} else {
		p.log.ReleaseCompaction(holderName)
	}
}

// closure is a closed partition's answer to a client's write.
func (p *Partition) closure() error {
	if reason := p.restriction().Closed; reason != "" {
		return protocol.Errorf(kerr.PolicyViolation, "topic %q is read-only %s", p.id.Topic, reason)
	}
	return nil
}

// endsTransaction reports whether b is the marker of a transaction that is open in the log. It needs writing.
func (p *Partition) endsTransaction(b batch.Batch) bool {
	if !b.Control() {
		return false
	}
	producer, known := p.log.Producer(b.ProducerID())
	return known && producer.TxnFirstOffset >= 0
}

// HeldFrom is the lowest offset that a Restriction holds, or math.MaxInt64.
func (l *Lead) HeldFrom() int64 { return l.p.heldFrom() }

// ClosedOffsets returns the offsets of a closed partition, once every write that was let in has been appended.
func (l *Lead) ClosedOffsets() (offsets storage.Offsets, err error) {
	err = l.writeClosed(func(*Partition, time.Time) error {
		offsets = l.Offsets()
		return nil
	})
	return offsets, err
}

// Skip appends some offsets that hold no record to a closed partition.
func (l *Lead) Skip(offsets int32) error {
	return l.writeClosed(func(p *Partition, now time.Time) error {
		return p.checkedAppend(p.log.AppendAt(batch.BuildEmpty(l.Offsets().End, offsets), l.epoch, now))
	})
}

func (l *Lead) writeClosed(f func(p *Partition, now time.Time) error) error {
	return l.write(func(p *Partition, now time.Time) error {
		if p.readOnly != nil || p.closure() == nil {
			return protocol.Errorf(kerr.InvalidRequest, "%s is not closed to all writers", p.id)
		}
		return f(p, now)
	})
}

// MayReach reports whether an offset that a read has found out of range is in the log by now, or may be soon. An owner that gives a
// partition up may cut its log, and then passes over the offsets that it has cut.
func (l *Lead) MayReach(offset int64) bool {
	l.p.mu.Lock()
	ending := l.p.readOnly != nil && l.p.readOnly.Ending
	l.p.mu.Unlock()
	o := l.Offsets()
	return offset >= o.Start && (ending || offset <= o.End)
}

// ReadCommitted is ReadBatches up to the last stable offset. It adds the aborted transactions that reach into the batches.
func (l *Lead) ReadCommitted(offset int64, maxBytes int) (batches []byte, aborted []storage.AbortedTxn, err error) {
	stable := l.Offsets().LastStable
	batches, err = l.p.readBatches(offset, stable, maxBytes)
	if err == nil && len(batches) > 0 {
		end := offset
		for b := range batch.All(batches) {
			end = b.EndOffset()
		}
		aborted, err = l.p.log.Aborted(offset, end)
	}
	if err == nil && l.Offsets().Start > offset { // The log forgets aborted transactions with their records.
		err = protocol.Errorf(kerr.OffsetOutOfRange, "offset %d of %s was deleted during the read", offset, l.p.id)
	}
	return batches, aborted, errors.Join(l.Err(), err)
}

// Watch tells w when the partition's offsets or leadership may have changed, until stop is called.
func (l *Lead) Watch(w Watcher) (stop func()) {
	l.p.Watch(w)
	return func() { l.p.Unwatch(w) }
}
