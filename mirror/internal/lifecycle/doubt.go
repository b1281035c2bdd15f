package lifecycle

// This file decides when a copy is in doubt: it may differ from its source, and only reading both logs in full can tell.

import (
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// trustedLag is how far a copy may fall behind and still take a gap on trust. No cleaner drops a tombstone that soon, since that
// takes a new segment and two passes.
const trustedLag = 10 * time.Second

// DoubtsGaps reports whether a gap could hide a deletion, whatever the source's settings are now: they may have been others meanwhile.
// CaughtUp is when the copy last held all that the source had, and interrupted when it last held records and did not follow. Either
// may be zero, so a first copy that runs through is trusted.
func DoubtsGaps(caughtUp, interrupted, now time.Time) bool {
	return caughtUp.Before(interrupted) || !caughtUp.IsZero() && now.Sub(caughtUp) > trustedLag
}

// InDoubt is the cause of a copy whose Record.DoubtMillis is set.
func InDoubt(sinceMillis int64) Cause {
	const message = "the source may have dropped records that are still here; both logs are compared in full once the copy has " +
		"caught up, and it serves meanwhile"
	return NewCause(mirrormsg.CauseInDoubt, time.UnixMilli(sinceMillis), message)
}

// Differs is the cause of a copy that is known to hold other records than its source.
func Differs(compacted bool, why string, now time.Time) Cause {
	kind := mirrormsg.CauseDiffers
	if compacted {
		kind = mirrormsg.CauseStale
	}
	return NewCause(kind, now, "%s; it is copied again while it mirrors, and serves meanwhile", why)
}

// RecordDiffers is the cause of a partition that fails because both logs hold a record at one offset, and not the same.
func RecordDiffers(why string, now time.Time) Cause {
	const format = "%s; the copy is intact: --remove keeps it, and --resume --recopy moves it to truncated/ and copies the source again"
	return NewCause(mirrormsg.CauseFork, now, format, why)
}

// NewSourceEpoch is the source's first leader epoch under which the log has not been confirmed.
func (r Record) NewSourceEpoch() int32 {
	if r.ConfirmedBelow > 0 {
		return r.ConfirmedBelow
	}
	return r.SourceEpoch + 1
}

// Faults returns why the log may differ from the source's.
func (r Record) Faults() (faults []Cause) {
	for _, c := range r.Causes {
		if NeedsRepair(c.Kind) {
			faults = append(faults, c)
		}
	}
	if len(faults) == 0 && r.DoubtMillis > 0 {
		return []Cause{InDoubt(r.DoubtMillis)}
	}
	return faults
}

// An AuditTicket names one request for an audit. The zero ticket makes a new request.
type AuditTicket struct {
	LeaderEpoch int32
	Number      int64
}

// An AuditAnswer has the outcome of an audit that began after it was asked for, or else the ticket with which to ask again.
type AuditAnswer struct {
	Ticket AuditTicket
	Done   bool
	// Problem is empty if the logs agree. Offset is where it lies, or NotKnown.
	Problem string
	Offset  int64
}
