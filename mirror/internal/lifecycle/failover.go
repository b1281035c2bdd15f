package lifecycle

import (
	"math"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// epochLeap puts our leader epoch beyond any that a client can have seen on the source. A client that comes over without a restart
// would otherwise take our metadata for stale, and hang.
const epochLeap = 10_000

// StopEpoch is the leader epoch that a failover must reach, given ours and the highest that was seen on the source.
func StopEpoch(ours, source int32) int32 {
	return int32(min(math.MaxInt32, int64(max(ours, source))+epochLeap))
}

// LoweredTo corrects a receipt for a log that ends at endOffset, and reports whether that changed it. It does if the leader that
// made the receipt died before its followers had every record.
func (r Receipt) LoweredTo(endOffset int64) (Receipt, bool) {
	missing := r.LastMirroredOffset + 1 - endOffset
	if missing <= 0 {
		return r, false
	}
	r.LastMirroredOffset -= missing
	r.LostRecords = max(0, r.LostRecords) + missing
	return r, true
}

// mirroredEnd is the offset below which the log is known to have come from the source.
func (r Receipt) mirroredEnd() int64 {
	if r.Unaligned {
		return min(r.MirroredEnd, r.LastMirroredOffset+1)
	}
	return r.LastMirroredOffset + 1
}

// MirroredEnd is the offset below which the log had come from the source at its last failover, or 0 before the first.
func (r Record) MirroredEnd() int64 {
	if r.StoppedMillis == 0 {
		return 0
	}
	return r.Receipt.mirroredEnd()
}

// Causes returns what goes with the receipt, since its offsets cannot tell it.
func (r Receipt) Causes() []mirrormsg.Cause {
	if r.mirroredEnd() > r.LastMirroredOffset {
		return nil
	}
	const message = "it had not been aligned with the source, so its records after the last mirrored offset may have been written here"
	return []mirrormsg.Cause{{Kind: mirrormsg.CauseUnaligned, Message: message}}
}
