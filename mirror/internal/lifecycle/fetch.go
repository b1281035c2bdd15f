package lifecycle

// This file decides whether a fetch response may be appended, or shows that the source may have forked.

import (
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol/batch"
)

// A LastBatch tells the last batch of a log from any other. The zero LastBatch is that of an empty log.
type LastBatch struct {
	Present bool
	// Empty says that it has no record, as one has that stands for offsets which the source's log ends in.
	Empty                 bool
	CRC                   uint32
	BaseOffset, EndOffset int64
	MaxTimestamp          int64
}

// LastBatchOf returns the last of some whole batches.
func LastBatchOf(batches []byte) LastBatch {
	var last LastBatch
	for b := range batch.All(batches) {
		last = LastBatch{
			Present:      true,
			CRC:          b.CRC(),
			BaseOffset:   b.BaseOffset(),
			EndOffset:    b.EndOffset(),
			MaxTimestamp: b.MaxTimestamp(),
			Empty:        b.Count() == 0,
		}
	}
	return last
}

// A Tail is the end of the local log, to which a response must fit.
type Tail struct {
	Log  Span
	Last LastBatch
	// MustRefetchLast says that the fetch began at Last and not after it, so that Last must come back the same.
	MustRefetchLast bool
}

// A Response is what a fetch brought for one partition.
type Response struct {
	Err                     error
	Diverging               bool // The source has named a diverging epoch.
	Throttled               bool // The source's quota has held the fetch back.
	LogStart, HighWatermark int64
	Batches                 []byte
}

// A FetchVerdict is what to do with a Response.
type FetchVerdict int8

// The verdicts on a fetch.
const (
	// FetchAppend says that the response continues the log. If the last batch had to be confirmed, it now is.
	FetchAppend FetchVerdict = iota
	// FetchMayHaveDiverged says that the response does not fit the log. Nothing is appended until the logs have been compared.
	FetchMayHaveDiverged
	// FetchFailed says that the response is an error which tells nothing of the log.
	FetchFailed
	// FetchThrottled says that the response is empty because of a quota, and so does not show that the copy has caught up.
	FetchThrottled
	// FetchAgain says that the response had no room for the batch that is to be confirmed.
	FetchAgain
)

// Impossible returns an error that wraps batch.ErrCorrupt if the offsets contradict each other in a response for a log that ends at
// logEnd. No checksum covers them.
func (r Response) Impossible(logEnd int64) error {
	if r.Err != nil {
		return nil
	}
	if r.LogStart > max(0, r.HighWatermark) {
		return fmt.Errorf("%w: its log starts at %d, above its high watermark, %d", batch.ErrCorrupt, r.LogStart, r.HighWatermark)
	}
	var end int64
	for b := range batch.All(r.Batches) {
		if b.BaseOffset() < end {
			return fmt.Errorf("%w: a batch at offset %d follows one that ends at %d", batch.ErrCorrupt, b.BaseOffset(), end-1)
		}
		// Kafka notes its high watermark before it reads, so batches may run on beyond it. They cannot leap there.
		if b.BaseOffset() > max(end, logEnd) && b.EndOffset() > r.HighWatermark {
			const format = "%w: after a gap, a batch ends at offset %d, beyond its high watermark, %d"
			return fmt.Errorf(format, batch.ErrCorrupt, b.LastOffset(), r.HighWatermark)
		}
		end = b.EndOffset()
	}
	return nil
}

// UnexplainedGap returns the first offsets from offset on that no batch covers, unless the batches show that the log was compacted.
func UnexplainedGap(batches []byte, offset int64) (gap Span) {
	for b := range batch.All(batches) {
		if b.Thinned() {
			return Span{}
		}
		if b.BaseOffset() > offset && gap.Empty() {
			gap = Span{Start: offset, End: b.BaseOffset()}
		}
		offset = b.EndOffset()
	}
	return gap
}

// CheckFetch judges a response. With FetchAppend it also returns the batches that are new, which may be none.
func CheckFetch(t Tail, r Response) (FetchVerdict, []byte) {
	switch {
	case errors.Is(r.Err, kerr.OffsetOutOfRange), errors.Is(r.Err, batch.ErrOldFormat), r.Diverging:
		return FetchMayHaveDiverged, nil
	case r.Err != nil:
		return FetchFailed, nil
	case len(r.Batches) == 0 && r.Throttled:
		return FetchThrottled, nil
	case r.HighWatermark < t.Log.End:
		return FetchMayHaveDiverged, nil
	case len(r.Batches) == 0 && t.MustRefetchLast && t.Last.Empty: // The source may have no such batch.
		return FetchMayHaveDiverged, nil
	case len(r.Batches) == 0 && t.MustRefetchLast:
		return FetchAgain, nil
	}
	fresh := r.Batches
	if t.MustRefetchLast {
		first, rest, _ := batch.Next(r.Batches) // The fetcher hands on only whole batches.
		if first.BaseOffset() != t.Last.BaseOffset || first.CRC() != t.Last.CRC {
			return FetchMayHaveDiverged, nil
		}
		fresh = rest
	}
	// An empty log may begin in the middle of a batch, where the source's log was trimmed.
	if len(fresh) > 0 && !t.Log.Empty() && batch.Batch(fresh).BaseOffset() < t.Log.End {
		return FetchMayHaveDiverged, nil
	}
	return FetchAppend, fresh
}
