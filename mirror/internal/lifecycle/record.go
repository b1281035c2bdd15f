package lifecycle

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// NotKnown stands for an offset, a count or a time span that is not known.
const NotKnown = -1

const (
	// maxLostRanges bounds a record. Beyond it, the oldest ranges are merged.
	maxLostRanges = 16
	// lostNoticeFor is how long a lost range counts as a cause. It stays listed until the topic is added again.
	lostNoticeFor = 24 * time.Hour
)

// A Record is how far one partition has got. Its JSON is the stored format of __mirror_state, so a field may be added, but never
// renamed or given another meaning. Package state carries an added field between brokers with no change to the wire.
type Record struct {
	Partition int32 `json:"-"` // It is stored in the key.

	// AddEpoch is the request that added the topic. Of two records, the one with the greater AddEpoch, LeaderEpoch and Revision,
	// in that order, is the newer.
	AddEpoch    int64 `json:"run"`
	LeaderEpoch int32 `json:"leaderEpoch"`
	Revision    int64 `json:"revision"`

	State       mirrormsg.State `json:"state"`
	SinceMillis int64           `json:"sinceMillis"` // When State began.
	// Request is the operator's last request that has had its effect here.
	Request int64 `json:"request,omitzero"`
	// Aligned is set once the partition has got through PREPARING in this AddEpoch. From then on its log holds no local writes.
	Aligned bool `json:"aligned,omitzero"`
	// Emptied is set from a cut to the log's start until copying has been readied again. Meanwhile, what lies below the source's
	// start is no loss.
	Emptied bool `json:"afresh,omitzero"`
	// StartOffset is the offset below which the source's records are not wanted. It is chosen once in an AddEpoch.
	StartOffset int64 `json:"startOffset,omitzero"`

	// SourceEpoch is the highest leader epoch that was seen on the source.
	SourceEpoch int32 `json:"sourceEpoch,omitzero"`
	// SourceOffset is the source's high watermark as last seen, and CaughtUpMillis is when the copy last held all that the source
	// had. Both are 0 while copying goes on.
	SourceOffset   int64 `json:"sourceOffset,omitzero"`
	CaughtUpMillis int64 `json:"caughtUpMillis,omitzero"`

	// WholeMillis is a moment at which the log held nothing that the source's cleaner had dropped, or 0. It is set when copying
	// begins. For delete.retention.ms from then, and from each catching up, no tombstone can be missed.
	WholeMillis int64       `json:"wholeMillis,omitzero"`
	Replacement Replacement `json:"replacement,omitzero"`
	Superseded  Superseded  `json:"superseded,omitzero"`
	// Rewrites counts the cuts, the replacements and the lost ranges of this AddEpoch. A plan from before one is void.
	Rewrites int32 `json:"rewrites,omitzero"`

	// DoubtMillis is since when the log may hold records that the source has dropped, or 0. It outlives the AddEpoch.
	DoubtMillis int64 `json:"doubtMillis,omitzero"`
	// ConfirmedBelow is NewSourceEpoch, or 0 if that is the one after SourceEpoch.
	ConfirmedBelow int32 `json:"confirmedBelow,omitzero"`
	// Compacted says that the topic was, when the record was written.
	Compacted bool `json:"compacted,omitzero"`

	// Causes are the lasting ones: why the partition has failed, which comes first, and why it needs a repair.
	Causes     []Cause     `json:"causes,omitempty"`
	LostRanges []LostRange `json:"lostRanges,omitempty"` // In order of offset.
	Cuts       []Cut       `json:"cuts,omitempty"`       // At most one: the cut that the last request led to.

	// StoppedMillis is when Receipt was made, or 0 before the first failover. Both outlive the AddEpoch, to bound a failback's cut.
	StoppedMillis int64   `json:"stoppedMillis,omitzero"`
	Receipt       Receipt `json:"receipt,omitzero"`
	// Groups are those whose offsets had been copied by then. They outlive the AddEpoch too.
	Groups []string `json:"groups,omitempty"`
	// Rollback is how the failover changes the log.
	Rollback consistency.Rollback `json:"rollback,omitzero"`
	// StopEpoch is the leader epoch that the failover must reach.
	StopEpoch int32 `json:"stopEpoch,omitzero"`

	Push PushProgress `json:"push,omitzero"`

	Unknown stored.Unknown `json:"-"`
}

// A Cause tells an operator what is wrong, since when, and what to do next. The zero Cause is none.
type Cause struct {
	Kind        string         `json:"kind"` // One of mirrormsg's Cause constants.
	Message     string         `json:"message"`
	SinceMillis int64          `json:"sinceMillis"`
	Unknown     stored.Unknown `json:"-"`
}

// A LostRange holds offsets that the source deleted before they were copied.
type LostRange struct {
	StartOffset int64 `json:"startOffset"`
	EndOffset   int64 `json:"endOffset"` // Exclusive.
	FoundMillis int64 `json:"foundMillis"`
	// Gap says that the source's log has no such offsets, although it holds earlier ones and its topic is not compacted.
	Gap bool `json:"gap,omitzero"`
	// Acknowledged is set once an operator has ended the range's being a cause.
	Acknowledged bool           `json:"acknowledged,omitzero"`
	Unknown      stored.Unknown `json:"-"`
}

// A Cut is the removal of a partition's tail.
type Cut struct {
	Partition int32          `json:"partition"`
	Offset    int64          `json:"offset"`  // The first offset that is removed.
	Records   int64          `json:"records"` // How many offsets are.
	Reason    string         `json:"reason"`
	Unknown   stored.Unknown `json:"-"`
}

// A Receipt accounts for one partition's failover.
type Receipt struct {
	// Unaligned is set if the log failed over before it had been aligned. LastMirroredOffset is then only its last offset, and
	// the records from MirroredEnd on may have been written here.
	Unaligned   bool  `json:"unaligned,omitzero"`
	MirroredEnd int64 `json:"mirroredEnd,omitzero"`

	Partition           int32 `json:"partition"`
	LastMirroredOffset  int64 `json:"lastMirroredOffset"`
	LostRecords         int64 `json:"lostRecords"` // Offsets that the source was seen to hold beyond it, or NotKnown.
	AbortedTransactions int32 `json:"abortedTransactions"`
	ExpiringRecords     int64 `json:"expiringRecords"` // Offsets that retention deletes once it runs again.
	// OutageMillis is how long the copy had not been up to date. That time does not count against the retention of what it holds.
	OutageMillis int64 `json:"outageMillis,omitzero"`
	// Guarantee is one of mirrormsg's, or empty for none. Shortfall says why the plan could not be carried out, if so.
	Guarantee         string         `json:"guarantee,omitempty"`
	Shortfall         string         `json:"shortfall,omitempty"`
	RolledBackRecords int64          `json:"rolledBackRecords,omitzero"`
	Unknown           stored.Unknown `json:"-"`
}

// NewerThan reports whether r was written after other.
func (r Record) NewerThan(other Record) bool {
	return cmp.Or(
		cmp.Compare(r.AddEpoch, other.AddEpoch),
		cmp.Compare(r.LeaderEpoch, other.LeaderEpoch),
		cmp.Compare(r.Revision, other.Revision),
	) > 0
}

// Resume returns the record from which a partition's leader starts, given the stored one, which is zero if there is none.
func Resume(last Record, addEpoch, nowMillis int64) Record {
	if last.AddEpoch == addEpoch {
		return last
	}
	return Record{
		AddEpoch:       addEpoch,
		State:          mirrormsg.Preparing,
		SinceMillis:    nowMillis,
		SourceEpoch:    last.SourceEpoch,
		Causes:         last.causesOfLog(),
		DoubtMillis:    last.DoubtMillis,
		ConfirmedBelow: last.ConfirmedBelow,
		StoppedMillis:  last.StoppedMillis,
		Receipt:        last.Receipt,
		Groups:         last.Groups,
		Unknown:        last.Unknown,
	}
}

// WithLost returns ranges with one more, and leaves its argument unchanged.
func WithLost(ranges []LostRange, lost LostRange) []LostRange {
	ranges = slices.Clone(ranges)
	switch n := len(ranges); {
	case n > 0 && ranges[n-1].EndOffset >= lost.StartOffset: // Lost in a row, or found again after a crash.
		lost.StartOffset = min(lost.StartOffset, ranges[n-1].StartOffset)
		ranges = ranges[:n-1]
	case n == maxLostRanges:
		ranges[1].StartOffset = ranges[0].StartOffset
		ranges = ranges[1:]
	}
	return append(ranges, lost)
}

// NewCause returns a cause that begins now.
func NewCause(kind string, now time.Time, format string, args ...any) Cause {
	return Cause{Kind: kind, Message: fmt.Sprintf(format, args...), SinceMillis: now.UnixMilli()}
}

// IsSet reports whether c is a cause at all.
func (c Cause) IsSet() bool { return c.Kind != "" }

// Renew returns the cause that follows c after another error. It keeps c's time if it is of the same kind.
func (c Cause) Renew(kind string, err error, advice string, now time.Time) Cause {
	renewed := NewCause(kind, now, "%s; %s", strings.TrimSuffix(err.Error(), "."), advice)
	if c.Kind == kind {
		renewed.SinceMillis = c.SinceMillis
	}
	return renewed
}

// Describe returns what a partition's record alone can tell.
func (r Record) Describe(now time.Time) mirrormsg.DescribedPartition {
	d := mirrormsg.DescribedPartition{
		Partition:         r.Partition,
		Leader:            NotKnown,
		State:             r.State,
		SinceMillis:       r.SinceMillis,
		Request:           r.Request,
		SourceOffset:      NotKnown,
		DestinationOffset: NotKnown,
		RPOMillis:         NotKnown,
		Causes:            convert(r.Causes, Cause.Wire),
		LostRanges:        convert(r.LostRanges, LostRange.Wire),
		Cuts:              convert(r.Cuts, Cut.Wire),
	}
	if r.DoubtMillis > 0 && !r.NeedsRepair() {
		d.Causes = append(d.Causes, InDoubt(r.DoubtMillis).Wire())
	}
	if r.State == mirrormsg.Paused {
		const message = "it is paused, so a failover would lose all that the source has taken since; --resume goes on"
		d.Causes = append(d.Causes, NewCause(mirrormsg.CausePaused, time.UnixMilli(r.SinceMillis), message).Wire())
	}
	for _, lost := range r.LostRanges {
		found := time.UnixMilli(lost.FoundMillis)
		format := "the source deleted offsets %d to %d before they were copied; " +
			"copying goes on, a longer retention there would prevent it, and --resume acknowledges it"
		if lost.Gap {
			format = "the source's log lacks offsets %d to %d, although its topic is not compacted; unless it once was, " +
				"check that log for damage; copying goes on, and --resume acknowledges it"
		}
		if now.Sub(found) < lostNoticeFor && !lost.Acknowledged {
			d.Causes = append(d.Causes, NewCause(mirrormsg.CauseLost, found, format, lost.StartOffset, lost.EndOffset-1).Wire())
		}
	}
	return d
}
