package mirror

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/prefix"
	"github.com/kmirror/kmirror/mirror/internal/source"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// errNotThere means that one look at the source did not show the topic. Its feed decides what that means.
var errNotThere = protocol.Errorf(kerr.UnknownTopicOrPartition, "the source does not list the topic")

// surveyed is a partition that we lead, and its counterpart.
type surveyed struct {
	client            *source.Client
	lead              *broker.Lead
	ourID             string
	topicID, sourceID protocol.UUID
	stored            record // For its account of an earlier failover.
	// running says that the log is a copy of the source's unless shown otherwise. If not, only what is
	// shown to be common may stay.
	running bool
}

// A survey is how a local log stands to the source's.
type survey struct {
	leader source.Partition
	source source.Offsets
	local  prefix.Log
	// cut is where the local log must end, and reason why, if that is below its end.
	cut    int64
	reason string
	// common is the offset below which a consumer has read nothing but the source's records. It can lie above the cut.
	common int64
	// short says that the only sign of a fork is that the source's log ends below ours.
	short bool
}

func (s survey) asCut(partition int32) mirrormsg.Cut {
	offset := max(s.cut, s.local.Start)
	return mirrormsg.Cut{Partition: partition, Offset: offset, Records: s.local.End - offset, Reason: s.reason}
}

// takeSurvey reads both logs and changes nothing.
func takeSurvey(ctx context.Context, p surveyed) (s survey, err error) {
	s.local = localLog(p.lead)
	if s.leader, s.source, err = sourceOffsets(ctx, p.client, p.lead.ID().Topic, p.sourceID, p.lead.ID().Index); err != nil {
		return s, sourceError{err}
	}
	bound := int64(prefix.NoBound)
	if !p.running && s.local.Start < s.local.End {
		if bound, err = upperBound(ctx, p); err != nil {
			return s, sourceError{err}
		}
	}
	match, err := p.client.Find(ctx, s.local, s.leader, s.source, bound)
	if err != nil {
		return s, sourceError{err}
	}
	if match.Differs == prefix.None && s.source.HighWatermark < min(s.source.End, s.local.End, bound) {
		return s, sourceError{protocol.Errorf(kerr.OffsetNotAvailable,
			"the source's high watermark, %d, has not yet reached the records to compare", s.source.HighWatermark)}
	}
	s.short = p.running && match.Differs == prefix.None && s.source.End < s.local.End
	if p.running && match.Differs == prefix.None && !s.short {
		if straddled, err := s.straddled(ctx, p.client, match); err != nil {
			return s, sourceError{err}
		} else if !straddled {
			s.cut, s.common = s.local.End, s.local.End
			return s, nil
		}
	}
	s.common = max(match.End, s.source.Start)
	if s.cut, s.reason = match.Cut(s.local, p.lead.Log().FinalBelow()); s.short {
		s.reason = fmt.Sprintf("the source's log ends at offset %d, below ours at %d", s.source.End, s.local.End)
	}
	return s, p.lead.Err()
}

// straddled reports whether the source has a batch across our end, which could never be appended.
func (s survey) straddled(ctx context.Context, client *source.Client, match prefix.Match) (bool, error) {
	end := s.local.End
	if match.End == end || end <= max(s.local.Start, s.source.Start) || end >= s.source.HighWatermark {
		return false, nil
	}
	next, err := client.Log(s.leader, s.source).Read(ctx, end, 1)
	return err == nil && len(next) > 0 && batch.Batch(next).BaseOffset() < end, err
}

func localLog(lead *broker.Lead) prefix.Log {
	start, end := lead.Bounds()
	return prefix.Log{Start: start, End: end, Read: func(_ context.Context, offset int64, maxBytes int) ([]byte, error) {
		return lead.ReadBatches(offset, maxBytes)
	}}
}

// sourceOffsets finds a partition's leader on the source, and asks it for its bounds.
func sourceOffsets(ctx context.Context, client *source.Client, topic string, id protocol.UUID, index int32) (source.Partition, source.Offsets, error) {
	t, err := client.Topic(ctx, topic)
	if err == nil && (t.Missing() || t.Err == nil && !t.Is(id)) {
		err = errNotThere
	}
	leader, leaderErr := t.Partition(index)
	if err = cmp.Or(err, leaderErr); err != nil {
		return leader, source.Offsets{}, err
	}
	offsets, err := client.Offsets(ctx, leader)
	return leader, offsets, err
}

// upperBound is where the two clusters last parted, by the account of whichever failed over last.
func upperBound(ctx context.Context, p surveyed) (int64, error) {
	id := p.lead.ID()
	theirs, err := p.client.LastMirrored(ctx, p.ourID, id.Topic)
	if err != nil {
		return 0, err
	}
	newest := mirrormsg.LastMirrored{Offset: p.stored.Receipt.LastMirroredOffset, StoppedMillis: p.stored.StoppedMillis}
	i, found := slices.BinarySearchFunc(theirs.Partitions, id.Index, func(l mirrormsg.LastMirrored, index int32) int { return cmp.Compare(l.Partition, index) })
	if found && theirs.TopicID == p.topicID && theirs.Partitions[i].StoppedMillis > newest.StoppedMillis {
		newest = theirs.Partitions[i]
	}
	if newest.StoppedMillis == 0 {
		return prefix.NoBound, nil
	}
	return newest.Offset + 1, nil
}
