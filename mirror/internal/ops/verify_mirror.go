package ops

// The broker that takes a VerifyMirror reads both clusters itself. Each request compares one slice, and returns a cursor for the next.

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/cluster"
	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/mirror/internal/syncer"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

const (
	// A slice ends after sliceBytes, unless the request asks for less, or soon after sliceTime.
	sliceBytes = 64 << 20
	sliceTime  = 2 * time.Second
	// stepBytes is how much is compared between two readings of the clock.
	stepBytes = 4 << 20
	// lookahead is how many partitions' bounds are asked of the source at once.
	lookahead = 256
	// maxTrimRetries bounds the attempts in a row that retention may spoil, by moving a log's start after we have asked for it.
	maxTrimRetries = 3
)

// A verifyCursor is the JSON that a client hands back to go on.
type verifyCursor struct {
	Topic     string `json:"topic"`
	Partition int32  `json:"partition"`
	// Offset and End are what is left of the partition, and are zero before it is begun. End is fixed then, so that a busy
	// partition is finished.
	Offset int64 `json:"offset"`
	End    int64 `json:"end"`
	// OneSided says that one cluster lacks records of the partition, so that it needs an audit, which Ticket names once it has
	// been asked for. Reported says that the partition has a difference.
	OneSided bool                  `json:"oneSided,omitzero"`
	Reported bool                  `json:"reported,omitzero"`
	Ticket   lifecycle.AuditTicket `json:"ticket,omitzero"`
	// Done and Total count offsets over all topics, for a progress bar.
	Done  int64 `json:"done"`
	Total int64 `json:"total"`
}

// A verification is one slice.
type verification struct {
	server *Server
	mirror *intent.Mirror
	client *remote.Client
	resp   *mirrormsg.VerifyMirrorResponse

	cursor    verifyCursor
	groups    int // Those that were found on the source.
	bytesLeft int
	deadline  time.Time
	// covered is the part of our logs that this slice has got through, which every replica is to check.
	covered []broker.LogRange
}

// verifyMirror serves VerifyMirror. The first slice also compares settings, group offsets and ACLs.
func (s *Server) verifyMirror(ctx context.Context, req *mirrormsg.VerifyMirrorRequest, resp *mirrormsg.VerifyMirrorResponse) error {
	ctx, cancel := context.WithTimeout(ctx, defaultTimeout)
	defer cancel()
	v, m, err := s.intents.CurrentMirror(ctx, req.Mirror)
	if err != nil {
		return err
	}
	topics, err := v.Select(m.Name, req.Topics, false)
	if err != nil {
		return err
	}
	x := &verification{server: s, mirror: m, client: s.openSource(m), resp: resp, bytesLeft: sliceBytes}
	defer x.client.Close()
	if req.MaxBytes > 0 {
		x.bytesLeft = min(x.bytesLeft, int(req.MaxBytes))
	}
	if len(req.Cursor) == 0 {
		for _, span := range s.cluster.Spans(ctx, topics) {
			x.cursor.Total += span.End - span.Start
		}
		x.covered = coordinatorLogs(v.Image)
		x.reportRepairs(ctx, v, topics)
		err = x.compareMetadata(ctx, topics, req.Topics)
		if warning := syncer.HiddenGroupsWarning(ctx, m, x.client, x.groups); warning != "" {
			resp.Notes = append(resp.Notes, warning)
		}
	} else if json.Unmarshal(req.Cursor, &x.cursor) != nil || x.cursor.Partition < 0 {
		err = protocol.Errorf(kerr.InvalidRequest, "the cursor is not one that VerifyMirror returned")
	}
	if err == nil {
		err = x.compareRecords(ctx, topics)
	}
	if err == nil {
		x.checkReplicas(ctx)
	}
	resp.OffsetsDone = x.cursor.Done
	resp.OffsetsTotal = max(x.cursor.Done, x.cursor.Total)
	return err
}

// differ reports a difference. Partition and offset are -1 where they do not apply.
func (x *verification) differ(kind, topic string, partition int32, offset int64, format string, args ...any) {
	d := mirrormsg.Difference{Kind: kind, Topic: topic, Partition: partition, Offset: offset, Message: fmt.Sprintf(format, args...)}
	x.resp.Differences = append(x.resp.Differences, d)
}

// reportRepairs reports the partitions that differ from the source outside the offsets and records that both hold.
func (x *verification) reportRepairs(ctx context.Context, v *intent.View, topics []*intent.Topic) {
	described := x.server.cluster.Describe(ctx, v, topics, cluster.DescribeOptions{})
	for _, t := range topics {
		for _, p := range described.Partitions[t.Name] {
			if cause, found := findCause(p, lifecycle.NeedsRepair); found {
				x.differ("records", t.Name, p.Partition, -1, "%s", cause.Message)
			}
		}
	}
}

// checkReplicas has each replica read its own bytes, since the comparison has read only the leader's.
func (x *verification) checkReplicas(ctx context.Context) {
	for _, fault := range x.server.host.CheckReplicas(ctx, x.covered) {
		x.differ("replica", fault.Partition.Topic, fault.Partition.Index, -1, "on broker %d: %v", fault.Broker, fault.Err)
	}
}

func (x *verification) spent() bool { return x.bytesLeft <= 0 || time.Now().After(x.deadline) }

// compareRecords goes on from the cursor until every topic is done, or else until the slice is spent and the response has a cursor.
func (x *verification) compareRecords(ctx context.Context, topics []*intent.Topic) error {
	x.deadline = time.Now().Add(sliceTime)
	for _, t := range topics {
		if t.Name < x.cursor.Topic {
			continue
		}
		if t.Name > x.cursor.Topic {
			x.cursor = verifyCursor{Topic: t.Name, Done: x.cursor.Done, Total: x.cursor.Total}
		}
		err := x.compareTopic(ctx, t)
		if err != nil || int(x.cursor.Partition) < len(t.Partitions) {
			x.resp.Cursor = stored.Encode(x.cursor)
			return err
		}
	}
	return nil
}

// compareTopic goes on from the cursor until the topic is done or the slice is spent.
func (x *verification) compareTopic(ctx context.Context, t *intent.Topic) error {
	if x.spent() {
		return nil
	}
	theirs, err := x.client.Topic(ctx, t.Name)
	if err != nil || theirs.Err != nil && !theirs.Missing() {
		return fmt.Errorf("look up %s on the source: %w", t.Name, cmp.Or(err, theirs.Err))
	}
	if !theirs.Is(t.Entry.SourceTopicID) {
		x.differ("topic", t.Name, -1, -1, "the source has deleted or recreated the topic")
		x.cursor.Partition = int32(len(t.Partitions))
		return nil
	}
	compacted, err := x.compactedOnEitherSide(ctx, t)
	if err != nil {
		return err
	}
	shared := int32(min(len(t.Partitions), len(theirs.Partitions)))
	trimRetries := 0
	for x.cursor.Partition < shared && !x.spent() {
		err := x.comparePartitions(ctx, t, theirs, min(shared, x.cursor.Partition+lookahead), compacted)
		switch {
		case err == nil:
			trimRetries = 0
		case errors.Is(err, kerr.OffsetOutOfRange) && trimRetries < maxTrimRetries:
			trimRetries++
		default:
			return fmt.Errorf("compare %s-%d: %w", t.Name, x.cursor.Partition, err)
		}
	}
	if x.cursor.Partition >= shared {
		x.cursor.Partition = int32(len(t.Partitions))
	}
	return nil
}

func (x *verification) compactedOnEitherSide(ctx context.Context, t *intent.Topic) (bool, error) {
	host := x.server.host
	if intent.ParseTopicSettings(host.TopicSettings(t.Topic)).Compacted {
		return true, nil
	}
	return intent.IsCompactedOnSource(ctx, x.client, host.TopicSchema(), t.Name)
}

// A sourceLog is one partition on the source, or why it cannot be read.
type sourceLog struct {
	index int32
	log   logmatch.Log
	err   error
}

// comparePartitions goes on from the cursor's partition up to end, which is exclusive.
func (x *verification) comparePartitions(ctx context.Context, t *intent.Topic, theirs remote.Topic, end int32, compacted bool) error {
	var sourceLogs []*sourceLog
	for index := x.cursor.Partition; index < end; index++ {
		sourceLogs = append(sourceLogs, &sourceLog{index: index})
	}
	spans := x.server.cluster.Spans(ctx, []*intent.Topic{t})
	gather.Each(sourceLogs, func(s *sourceLog) { s.log, s.err = x.openSourceLog(ctx, theirs, s.index) })
	settings := intent.ParseTopicSettings(x.server.host.TopicSettings(t.Topic))
	for _, source := range sourceLogs {
		span, answered := spans[cluster.PartitionName{Topic: t.Name, Index: source.index}]
		if !answered || source.err != nil {
			return cmp.Or(source.err, protocol.Errorf(kerr.LeaderNotAvailable, "it has no leader here that answers"))
		}
		pacer := x.server.meters.NewPacer(x.mirror.Name, settings.Throttled(source.index, t.Partitions[source.index].Leader))
		rate, _ := pacer.Rate()
		covered := broker.LogRange{Partition: metadata.PartitionID{Topic: t.Name, LocalID: t.LocalID, Index: source.index}}
		covered.Start = x.cursor.Offset
		done, err := x.compareLogs(ctx, x.localLog(t, source.index, span), pacer.Paced(source.log), compacted, int(min(stepBytes, rate)))
		pacer.Close()
		if errors.Is(err, errUnreadable) {
			x.differ("records", t.Name, source.index, x.cursor.Offset, "%v", err)
			done = true
		} else if done {
			done, err = x.awaitAudit(ctx, t)
		}
		covered.End = x.cursor.Offset
		if done {
			covered.End = math.MaxInt64
		}
		x.covered = append(x.covered, covered)
		if !done {
			return err
		}
		x.cursor = verifyCursor{Topic: t.Name, Partition: source.index + 1, Done: x.cursor.Done, Total: x.cursor.Total}
		if x.spent() {
			break
		}
	}
	return nil
}

func (x *verification) openSourceLog(ctx context.Context, t remote.Topic, index int32) (logmatch.Log, error) {
	leader, err := t.Partition(index)
	if err != nil {
		return logmatch.Log{}, err
	}
	offsets, err := x.client.Offsets(ctx, leader)
	return x.client.Log(leader, offsets), err
}

var errUnreadable = errors.New("the leader here cannot read its log, so the rest of it has not been compared")

func (x *verification) localLog(t *intent.Topic, index int32, span lifecycle.Span) logmatch.Log {
	return logmatch.Log{Start: span.Start, End: span.End, Read: func(ctx context.Context, offset int64, maxBytes int) ([]byte, error) {
		batches, err := x.server.cluster.ReadBatches(ctx, t, index, offset, maxBytes)
		if errors.Is(err, kerr.KafkaStorageError) {
			return nil, errUnreadable
		}
		return batches, err
	}}
}

// compareLogs goes on within the cursor's partition. That is done at the end of what both logs hold, or at their first difference.
func (x *verification) compareLogs(
	ctx context.Context, local, source logmatch.Log, compacted bool, maxStepBytes int,
) (done bool, err error) {
	at := &x.cursor
	if at.Reported {
		return true, nil
	}
	at.Offset = max(at.Offset, local.Start, source.Start)
	at.End = min(cmp.Or(at.End, local.End), local.End, source.End)
	compared := mirrormsg.ComparedRange{Topic: at.Topic, Partition: at.Partition, StartOffset: at.Offset}
	defer func() {
		compared.EndOffset = at.Offset
		x.resp.Ranges = append(x.resp.Ranges, compared)
	}()
	for at.Offset < at.End {
		step, err := x.auditStep(ctx, local, source, compacted, min(x.bytesLeft, maxStepBytes))
		if err != nil {
			return false, err
		}
		at.Done += step.Next - at.Offset
		at.Offset = step.Next
		x.bytesLeft -= step.Bytes
		at.OneSided = at.OneSided || step.OneSided
		if step.Problem != "" {
			at.Reported = true
			x.differ("records", at.Topic, at.Partition, step.Next, "%s", step.Problem)
			return true, nil
		}
		if x.spent() {
			break
		}
	}
	return at.Offset >= at.End, nil
}
