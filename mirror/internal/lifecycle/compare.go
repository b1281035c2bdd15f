package lifecycle

// This file decides where a log must end to be a prefix of the source's. Whether it may be cut there is decided in cut.go.

import (
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// shortLogGrace is how long the source's log must end below ours to have forked. A new leader may only be slow to say where it ends.
const shortLogGrace = 3 * time.Second

// A Span is the offsets of a log, from Start up to but not including End.
type Span struct{ Start, End int64 }

// Empty reports whether the log holds no offset.
func (s Span) Empty() bool { return s.Start >= s.End }

// Evidence is what was read of a local log and of its counterpart on the source.
type Evidence struct {
	Local, Source Span
	// SourceHighWatermark <= Source.End. Only the records below it could be read.
	SourceHighWatermark int64
	// Aligned says that the local log is a copy of the source's unless shown otherwise. If not, it may hold local writes, and only
	// what is shown to be common may stay.
	Aligned bool
	// Bound is the highest offset at which the common prefix can end, or logmatch.NoBound.
	Bound int64
	// Match is how far the logs were found to agree, up to Bound.
	Match logmatch.Match
	// Straddled says that the source has a batch across Local.End, which could never be appended. It is read only if MayStraddle.
	Straddled bool
	// CleanedEnd is the offset below which compaction here has acted on records.
	CleanedEnd int64
	// SharedGroups are those whose offsets the source had copied from us when it failed over, unless we have failed over since.
	SharedGroups []string
}

// UpperBound returns where the two clusters last parted, by the account of whichever failed over last. Ours is the partition's
// record here, and theirs is the source's account, or zero.
func UpperBound(ours Record, theirs mirrormsg.LastMirrored) int64 {
	switch {
	case theirs.StoppedMillis > ours.StoppedMillis:
		return theirs.Offset + 1
	case ours.StoppedMillis != 0:
		return ours.Receipt.LastMirroredOffset + 1
	}
	return logmatch.NoBound
}

func (e Evidence) differs() bool { return e.Match.Differs != logmatch.None }

// MayStraddle reports whether Compare needs Straddled: the local log's end was not seen to be a batch boundary on the source,
// and the source can show what it has there.
func (e Evidence) MayStraddle() bool {
	end := e.Local.End
	return e.Aligned && !e.differs() && e.Match.End != end && end > max(e.Local.Start, e.Source.Start) && end < e.SourceHighWatermark
}

// A Comparison is how a local log stands to the source's.
type Comparison struct {
	Local, Source Span
	// CutOffset is where the local log must end: Local.End if it can stay as it is, and 0 to empty it.
	CutOffset int64
	// Reason says why, if CutOffset is not Local.End.
	Reason string
	// CommonEnd is the offset below which a consumer here has read nothing but the source's records. It can lie above CutOffset.
	CommonEnd int64
	// SourceIsShort says that the only sign of a fork is that the source's log ends below ours.
	SourceIsShort bool
	// SourceHighWatermark and SharedGroups are the evidence's.
	SourceHighWatermark int64
	SharedGroups        []string
}

// Compare decides where the local log must end. It fails, with a retriable error of the source's, if the evidence cannot tell yet.
func Compare(e Evidence) (Comparison, error) {
	c := Comparison{Local: e.Local, Source: e.Source, SourceHighWatermark: e.SourceHighWatermark, SharedGroups: e.SharedGroups}
	if !e.differs() && e.SourceHighWatermark < min(e.Source.End, e.Local.End, e.Bound) {
		const format = "the source's high watermark, %d, has not yet reached the records to compare"
		return c, protocol.Errorf(kerr.OffsetNotAvailable, format, e.SourceHighWatermark)
	}
	presumedCopy := e.Aligned && !e.differs()
	c.SourceIsShort = presumedCopy && e.Source.End < e.Local.End
	if presumedCopy && !c.SourceIsShort && !e.Straddled {
		c.CutOffset = e.Local.End
		c.CommonEnd = e.Local.End
		return c, nil
	}
	c.CommonEnd = max(e.Match.End, e.Source.Start)
	c.CutOffset, c.Reason = e.cutOffset()
	if c.SourceIsShort {
		c.Reason = fmt.Sprintf("the source's log ends at offset %d, below ours at %d", e.Source.End, e.Local.End)
	}
	return c, nil
}

// cutOffset keeps only what is shown to be common.
func (e Evidence) cutOffset() (offset int64, reason string) {
	switch m := e.Match; {
	case m.End == e.Local.End:
		return e.Local.End, ""
	case m.End == logmatch.None && e.differs():
		return 0, fmt.Sprintf("the logs differ at offset %d and have no record in common", m.Differs)
	case m.End == logmatch.None:
		return 0, "the logs have no record in common, so nothing shows that they agree"
	case CompactionPassed(m.End, e.CleanedEnd):
		return 0, fmt.Sprintf("the logs agree below offset %d, but compaction here has already acted on records beyond it", m.End)
	case e.differs():
		return m.End, fmt.Sprintf("the logs differ at offset %d", m.Differs)
	default:
		return m.End, fmt.Sprintf("the source is not known to hold these records from offset %d on", m.End)
	}
}

// CompactionPassed reports whether a cut at cutOffset would keep records that compaction has thinned out because of records
// which the cut removes. Such a log has lost values for good, and must be emptied instead.
func CompactionPassed(cutOffset, cleanedEnd int64) bool {
	return cutOffset > 0 && cutOffset < cleanedEnd
}

// Unsettled returns a retriable error of the source's while a short source log is not yet to be taken for a fork. ShortFor is
// how long every comparison has found it short.
func (c Comparison) Unsettled(shortFor time.Duration) error {
	if c.SourceIsShort && shortFor < shortLogGrace {
		return protocol.Errorf(kerr.OffsetNotAvailable, "%s", c.Reason)
	}
	return nil
}

// Cut returns what ending the log at CutOffset removes, which may be nothing.
func (c Comparison) Cut(partition int32) Cut {
	offset := max(c.CutOffset, c.Local.Start)
	return Cut{Partition: partition, Offset: offset, Records: c.Local.End - offset, Reason: c.Reason}
}

// Lost returns the offsets that the source's retention has deleted before they were copied, if there are any. A log that has never
// mirrored, or was just emptied, starts wherever the source does and loses nothing by it.
func (c Comparison) Lost(r Record, now time.Time) (LostRange, bool) {
	lost := LostRange{StartOffset: c.Local.End, EndOffset: c.Source.Start, FoundMillis: now.UnixMilli()}
	return lost, c.Source.Start > c.Local.End && r.Aligned && !r.Emptied
}
