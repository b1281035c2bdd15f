package lifecycle

// This file decides when a copy may differ from its source in a way that fetching on cannot mend, and so must be made again.

import (
	"slices"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// smallLogBytes is the size up to which a log is copied again even for a head that retention would delete.
const smallLogBytes = 256 << 20

// A Replacement is on record from just before a new copy is installed until the next leader has seen whether it was.
type Replacement struct {
	// Epoch is the leader epoch of the new copy's batches. The old copy has only earlier ones.
	Epoch int32 `json:"epoch"`
	// WholeMillis becomes the record's.
	WholeMillis int64          `json:"wholeMillis"`
	Unknown     stored.Unknown `json:"-"`
}

// NeedsRepair reports whether a cause is one that a new copy ends.
func NeedsRepair(kind string) bool {
	return kind == mirrormsg.CauseStale || kind == mirrormsg.CauseHeadMissing || kind == mirrormsg.CauseDiffers
}

// NeedsRepair reports whether the log may differ from the source's.
func (r Record) NeedsRepair() bool {
	return slices.ContainsFunc(r.Causes, func(c Cause) bool { return NeedsRepair(c.Kind) })
}

// HasCause reports whether r has a cause of a kind.
func (r Record) HasCause(kind string) bool {
	return slices.ContainsFunc(r.Causes, func(c Cause) bool { return c.Kind == kind })
}

// causesOfLog returns those that a failover does not end, and that no later comparison would find again.
func (r Record) causesOfLog() (causes []Cause) {
	for _, c := range r.Causes {
		if c.Kind == mirrormsg.CauseStale || c.Kind == mirrormsg.CauseDiffers {
			causes = append(causes, c)
		}
	}
	return causes
}

// WithCause returns r with a lasting cause, unless it has one of that kind.
func (r Record) WithCause(c Cause) Record {
	if !r.HasCause(c.Kind) {
		r.Causes = append(slices.Clip(r.Causes), c)
	}
	return r
}

// SettleReplacement returns the record for a log whose first batch has firstEpoch, and reports whether that differs from r.
func (r Record) SettleReplacement(firstEpoch int32) (Record, bool) {
	replacement := r.Replacement
	if replacement.Epoch == 0 {
		return r, false
	}
	r.Replacement = Replacement{}
	if firstEpoch < replacement.Epoch {
		return r, true
	}
	r.Superseded = r.supersede(replacement.Epoch)
	r.Aligned = true
	r.Emptied = false
	r.Causes = nil
	r.DoubtMillis = 0
	r.WholeMillis = replacement.WholeMillis
	return r, true
}

// WholeAtAlignment returns Record.WholeMillis for a log that is about to follow the source for the first time since it was added.
// A log with records has missed all that the source did since the two parted, which was no sooner than its last record was written.
func WholeAtAlignment(r Record, last LastBatch, now time.Time) int64 {
	if !last.Present {
		return now.UnixMilli()
	}
	whole := int64(1) // Long ago.
	if last.MaxTimestamp > 0 && last.MaxTimestamp <= now.UnixMilli() {
		whole = last.MaxTimestamp
	}
	if r.StoppedMillis > 0 {
		whole = min(whole, r.StoppedMillis)
	}
	return whole
}

// HasGaps reports whether batches lack any offset from the given one on. Only in a gap can the source's cleaner have dropped
// a tombstone or a marker.
func HasGaps(batches []byte, offset int64) bool {
	for b := range batch.All(batches) {
		offset += int64(b.Count())
		if offset != b.EndOffset() {
			return true
		}
	}
	return false
}

// Stale is the cause of a compacted copy that met a gap after it had been behind for longer than delete.retention.ms.
func Stale(now time.Time) Cause {
	const message = "the copy was behind for longer than delete.retention.ms, and may have missed tombstones and transaction markers; " +
		"it is copied again while it mirrors, and serves meanwhile"
	return NewCause(mirrormsg.CauseStale, now, message)
}

// Retention is a topic's limits on what it keeps. Each is negative if there is none.
type Retention struct {
	Age   time.Duration
	Bytes int64
}

// Expires reports whether retention would delete the oldest records of a log of logBytes, up to one with the given timestamp.
func (r Retention) Expires(logBytes, newestMillis int64, now time.Time) bool {
	byAge := r.Age >= 0 && newestMillis > 0 && now.Sub(time.UnixMilli(newestMillis)) > r.Age
	bySize := r.Bytes >= 0 && logBytes >= r.Bytes
	return byAge || bySize
}

// WorthFetchingHead reports whether a log of logBytes is to be copied again for the sake of records that the source has below
// its start, the newest of which has the given timestamp. Two clusters delete whole segments at different moments, so most
// failbacks lack a head that is only waiting to be deleted.
func WorthFetchingHead(logBytes, newestMillis int64, keep Retention, now time.Time) bool {
	return logBytes <= smallLogBytes || !keep.Expires(logBytes, newestMillis, now)
}

// HeadMissing is the cause of a copy that starts above its source.
func HeadMissing(c Comparison, now time.Time) Cause {
	const format = "the copy lacks offsets %d to %d, which the source holds; it is copied again while it mirrors, and serves meanwhile"
	return NewCause(mirrormsg.CauseHeadMissing, now, format, c.Source.Start, c.Local.Start-1)
}
