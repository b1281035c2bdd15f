package lifecycle

// This file decides whether a log is cut, and with whose permission.

import (
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A Verdict is what to do with a log that has been compared with the source's.
type Verdict int8

// The verdicts.
const (
	// Keep says that the log is a prefix of the source's, so copying can go on from its end.
	Keep Verdict = iota
	// Truncate says that the log must be cut, and may be.
	Truncate
	// Replace says that no record of the log can stay, and that all may go. They go only once a new copy is whole.
	Replace
	// Refuse says that records would have to be cut, and nobody has allowed it. The partition fails, with its log intact.
	Refuse
)

// A Decision is a verdict, and what it is about.
type Decision struct {
	Verdict Verdict
	// CutOffset is where the log is to end, and Cut is what that removes. Neither is set with Keep.
	CutOffset int64
	Cut       Cut
}

// DecideCut is the decision of the action Align. FollowForks is mirror.divergence.policy=follow.
func DecideCut(f Facts, c Comparison, partition int32, followForks bool) Decision {
	if f.Recopy() {
		c.CutOffset = 0
		c.Reason = "--recopy starts the partition afresh"
	}
	// After a cut to the start, an earlier attempt may have moved the empty log up to the source's start. To cut again would
	// lower group offsets further, and the new leader epoch would restart replica.lag.time.max.ms for a stuck follower.
	alreadyEmptied := f.Record.Emptied && c.Local.Empty() && c.Local.End <= c.Source.Start
	if alreadyEmptied || c.CutOffset == c.Local.End {
		return Decision{Verdict: Keep}
	}
	d := Decision{Verdict: Truncate, CutOffset: c.CutOffset, Cut: c.Cut(partition)}
	switch {
	case d.Cut.Records == 0:
	case !mayTruncate(f, followForks):
		d.Verdict = Refuse
	case d.CutOffset == 0 && !c.Source.Empty():
		d.Verdict = Replace
	}
	return d
}

// mayTruncate reports whether records that the source lacks may be removed.
func mayTruncate(f Facts, followForks bool) bool {
	switch {
	case f.Recopy():
		return true
	case f.PendingRequest() && f.Intent.Truncate:
		return true
	default:
		return f.Record.Aligned && followForks // Never on a first add: those records may be local writes.
	}
}

// DecideDivergence is the decision of the action CheckDivergence, for a partition that is MIRRORING. It cuts nothing itself:
// Truncate sends the partition back to PREPARING, where DecideCut has the last word.
func DecideDivergence(c Comparison, partition int32, followForks bool) Decision {
	if c.CutOffset == c.Local.End {
		return Decision{Verdict: Keep}
	}
	d := Decision{Verdict: Truncate, CutOffset: c.CutOffset, Cut: c.Cut(partition)}
	if d.Cut.Records > 0 && !followForks {
		d.Verdict = Refuse
	}
	return d
}

// Forked is the cause of a partition whose cut was refused.
func Forked(cut Cut, now time.Time) Cause {
	const format = "the source's log has forked from the copy, which is intact: %s; --remove keeps the copy, and " +
		"--resume --truncate moves its %d record(s) from offset %d on to truncated/ and goes on"
	return NewCause(mirrormsg.CauseFork, now, format, cut.Reason, cut.Records, cut.Offset)
}

// OldFormat is the cause of a partition whose source holds batches older than format v2.
func OldFormat(err error, now time.Time) Cause {
	const format = "the source's log cannot be copied byte for byte: %v; delete those records there, then --resume"
	return NewCause(mirrormsg.CauseOldFormat, now, format, err)
}
