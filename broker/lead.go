package broker

import (
	"context"
	"time"

	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/storage"
)

// A Lead is this broker's leadership of a partition for one leader epoch, as far as an extension may use it. It changes
// only the log of a read-only partition. Once the epoch has ended, its writes and waits fail with NOT_LEADER_OR_FOLLOWER.
// It is safe for concurrent use.
type Lead replica.Lead

func (l *Lead) inner() *replica.Lead { return (*replica.Lead)(l) }

// ID names the partition.
func (l *Lead) ID() metadata.PartitionID { return l.inner().ID() }

// Epoch is the leader epoch.
func (l *Lead) Epoch() int32 { return l.inner().Epoch() }

// Err is NOT_LEADER_OR_FOLLOWER once the epoch has ended. What was read before it returns nil was the leader's.
func (l *Lead) Err() error { return l.inner().Err() }

// Offsets gives the log's start, last stable offset, high watermark and end.
func (l *Lead) Offsets() storage.Offsets { return l.inner().Offsets() }

// Bounds gives the log's start and end.
func (l *Lead) Bounds() (start, end int64) { return l.inner().Bounds() }

// ReadBatches returns about maxBytes of whole batches, from the one that holds offset or the next after it, up to the
// log's end. It returns at least one if there is any.
func (l *Lead) ReadBatches(offset int64, maxBytes int) ([]byte, error) {
	return l.inner().ReadBatches(offset, maxBytes)
}

// TransactionalProducers returns, by id, those that have a transaction open or have ended one.
func (l *Lead) TransactionalProducers() []storage.ProducerState {
	return l.inner().Log().TransactionalProducers()
}

// RetainedFrom is where retention would put the log's start now, were it not suspended.
func (l *Lead) RetainedFrom(now time.Time) int64 { return l.inner().Log().RetainedFrom(now) }

// MinTruncationOffset is the lowest offset at which a cut undoes all that was written after it. Below it, compaction may have
// dropped a record for the sake of a later one.
func (l *Lead) MinTruncationOffset() int64 { return l.inner().Log().MinTruncationOffset() }

// Damage lists the ranges of the log that cannot be read.
func (l *Lead) Damage() []storage.Damage { return l.inner().Damage() }

// Mend replaces a damaged range with the batches that read gives, if they are the ones that were lost. Origin names
// them in the broker's log. After an error the log is as it was.
func (l *Lead) Mend(d storage.Damage, origin string, read func(offset int64) ([]byte, error)) error {
	return l.inner().Mend(d, origin, read)
}

// AppendAt appends whole batches at their own offsets, which may leave gaps. It checks their CRCs, and stamps them in
// place with the leader epoch. After an error nothing has been appended.
func (l *Lead) AppendAt(batches []byte) error { return l.inner().AppendAt(batches) }

// AdvanceStart durably moves the log's start up. Beyond the end, it leaves an empty log there. Within the log, it stops at HeldFrom.
func (l *Lead) AdvanceStart(offset int64) error { return l.inner().AdvanceStart(offset) }

// AbortOpenTxns ends each open transaction with an ABORT marker, and returns their producer ids. It can be repeated.
func (l *Lead) AbortOpenTxns() ([]int64, error) { return l.inner().AbortOpenTxns() }

// Cut saves the batches that do not end at or below offset under truncated/, removes them, and begins a new leader epoch,
// which ends this Lead. It returns the directory of the saved files, or "" if there were no such batches.
//
// If there is no room to save them, nothing has changed and the Lead goes on. After any other error the cut may have
// happened. Either way nothing is lost, and the caller may look at the log and try again.
func (l *Lead) Cut(ctx context.Context, offset int64) (saved string, err error) {
	return l.inner().Cut(ctx, offset)
}

// A Replacement is a new log that is filled beside a partition's, and then takes its place at once.
type Replacement = replica.Replacement

// NewReplacement starts an empty replacement, which the caller must discard. The error wraps ErrNoRoom unless expectedBytes fit.
func (l *Lead) NewReplacement(expectedBytes int64) (*Replacement, error) {
	return l.inner().NewReplacement(expectedBytes)
}

// FirstEpoch is the leader epoch at the log's start, or -1.
func (l *Lead) FirstEpoch() int32 { return l.inner().Log().EpochAt(l.Offsets().Start) }

// Size is the number of bytes in the log.
func (l *Lead) Size() int64 { return l.inner().Log().Size() }

// AwaitISR returns once every member of the ISR, whatever its size, holds the whole log and nothing else, and the high
// watermark is at its end.
func (l *Lead) AwaitISR(ctx context.Context) error { return l.inner().AwaitISR(ctx) }

// Sync makes the log durable on this broker's disk.
func (l *Lead) Sync() error { return l.inner().Sync() }

// SyncSoon has the log made durable in the background, together with others.
func (l *Lead) SyncSoon() { l.inner().SyncSoon() }

// Synced reports whether the whole log is durable on this broker's disk.
func (l *Lead) Synced() bool { return l.inner().Log().Synced() >= l.Offsets().End }

// EpochRaise returns the change, for Host.Change, that begins a leader epoch of at least atLeast and so ends this Lead. It is not due
// if the epoch is that high already.
func (l *Lead) EpochRaise(atLeast int32) (_ metadata.Change, due bool) {
	return l.inner().EpochRaise(atLeast)
}

// WritableChange returns the change, for Host.Change, that makes the partition writable if its topic is becoming so. Retention then
// runs again, with the given grace, which may be zero.
func (l *Lead) WritableChange(grace metadata.RetentionGrace) metadata.Change {
	return l.inner().WritableChange(grace)
}
