package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A Cut is the removal of a partition's tail, which its leader saves under truncated/.
type Cut struct {
	Partition int32  `json:"partition"`
	Offset    int64  `json:"offset"` // The first offset that is cut.
	Records   int64  `json:"records"`
	Reason    string `json:"reason"`
}

// A Receipt accounts for one partition's failover. A count that is unknown is -1.
type Receipt struct {
	Partition           int32 `json:"partition"`
	LastMirroredOffset  int64 `json:"lastMirroredOffset"`
	LostRecords         int64 `json:"lostRecords"` // Offsets that the source was seen to hold beyond it.
	AbortedTransactions int32 `json:"abortedTransactions"`
	ExpiringRecords     int64 `json:"expiringRecords"` // Offsets that retention deletes once it runs again.
	// Guarantee is the one that was reached in the partition.
	Guarantee string `json:"guarantee"`
	// RolledBackRecords were here, and consumers no longer get them. They are saved under truncated/.
	RolledBackRecords int64 `json:"rolledBackRecords"`
}

// The guarantees that a failover can give, each of which includes those before it.
const (
	// GuaranteeNone means that a transaction may be partly visible, and a group may be ahead of its output.
	GuaranteeNone = mirrormsg.GuaranteeNone
	// GuaranteeAtLeastOnce means that an application which commits with or after its output skips no input that is in the copy.
	GuaranteeAtLeastOnce = mirrormsg.GuaranteeAtLeastOnce
	// GuaranteeWholeTransactions means that each transaction is visible wholly or not at all.
	GuaranteeWholeTransactions = mirrormsg.GuaranteeWholeTransactions
	// GuaranteeExactlyOnce means that an application which commits its offsets in its transactions repeats nothing.
	GuaranteeExactlyOnce = mirrormsg.GuaranteeExactlyOnce
)

// The values of RemoveOptions.Consistency.
const (
	// ConsistencyTransactions rolls back, so that each transaction is whole.
	ConsistencyTransactions = mirrormsg.ConsistencyTransactions
	// ConsistencyNone keeps all that was copied.
	ConsistencyNone = mirrormsg.ConsistencyNone
)

// A Conflict is why a push cannot go on from the end of a partition on its target.
type Conflict struct {
	Partition int32  `json:"partition"`
	Offset    int64  `json:"offset"`  // From here on, the target's log is not known to be ours.
	Records   int64  `json:"records"` // Those of the target that this cluster lacks.
	Reason    string `json:"reason"`
	Saved     string `json:"saved,omitempty"` // Where they were saved before the topic was recreated.
}

// A Forecast is what pushing a topic would take.
type Forecast struct {
	Bytes         int64 `json:"bytes"`
	FillerOffsets int64 `json:"fillerOffsets"`
	MarkerOffsets int64 `json:"markerOffsets"` // Those of FillerOffsets that get a marker, which makes a lookup by time early.
	Millis        int64 `json:"millis"`
}

// A Result says what a call did to each topic or, in a dry run, would do. Each topic succeeds or fails
// alone: a call returns its Result even with an error, which then joins those of the topics.
type Result struct {
	Topics   []TopicResult
	Warnings []string
}

// A TopicResult is one topic's part of a Result.
type TopicResult struct {
	Topic      string
	Err        error
	Unchanged  bool // The topic was already as asked.
	Partitions int32
	Cuts       []Cut
	Receipts   []Receipt
	// These are of a mirror that pushes. Forecast is nil but in a dry run of Add.
	Conflicts []Conflict
	Forecast  *Forecast
}

func resultOf(o mirrormsg.Outcome) (Result, error) {
	result := Result{Warnings: o.Warnings}
	failures := []error{o.Err()}
	for _, t := range o.Topics {
		result.Topics = append(result.Topics, topicResultOf(t))
		if t.Err() != nil {
			failures = append(failures, fmt.Errorf("%s: %w", t.Topic, t.Err()))
		}
	}
	return result, errors.Join(failures...)
}

func topicResultOf(t mirrormsg.TopicResult) TopicResult {
	result := TopicResult{Topic: t.Topic, Err: t.Err(), Unchanged: t.Unchanged, Partitions: t.Partitions}
	for _, c := range t.Cuts {
		result.Cuts = append(result.Cuts, Cut{Partition: c.Partition, Offset: c.Offset, Records: c.Records, Reason: c.Reason})
	}
	for _, c := range t.Conflicts {
		result.Conflicts = append(result.Conflicts, Conflict{c.Partition, c.Offset, c.Records, c.Reason, c.Saved})
	}
	for _, f := range t.Forecasts {
		result.Forecast = &Forecast{f.Bytes, f.FillerOffsets, f.MarkerOffsets, f.Millis}
	}
	for _, r := range t.Receipts {
		result.Receipts = append(result.Receipts, Receipt{
			Partition:           r.Partition,
			LastMirroredOffset:  r.LastMirroredOffset,
			LostRecords:         r.LostRecords,
			AbortedTransactions: r.AbortedTransactions,
			ExpiringRecords:     r.ExpiringRecords,
			Guarantee:           cmp.Or(r.Guarantee, GuaranteeNone),
			RolledBackRecords:   r.RolledBackRecords,
		})
	}
	return result
}

func millis(d time.Duration) int32 { return int32(min(d.Milliseconds(), math.MaxInt32)) }

// AddOptions modify Add.
type AddOptions struct {
	ReplicationFactor int16 // For topics that are created; the broker's default if 0.
	// Truncate allows a topic that has data to be cut back to what it shares with the source.
	Truncate bool
	DryRun   bool
	Timeout  time.Duration
	// Recreate allows a push to delete a topic on its target that holds other records, once it has saved them.
	Recreate bool
}

// Add starts to mirror topics of the source, which are read-only here from then on. For a mirror that pushes, the topics are this
// cluster's, and go on taking writes.
func (c *Client) Add(ctx context.Context, mirror string, topics []string, o AddOptions) (Result, error) {
	wait := cmp.Or(o.Timeout, DefaultTimeout)
	resp, err := send[*mirrormsg.AddTopicsToMirrorResponse](ctx, c, &mirrormsg.AddTopicsToMirrorRequest{
		Selection:         mirrormsg.Selection{Mirror: mirror, Topics: topics},
		ReplicationFactor: o.ReplicationFactor, Truncate: o.Truncate, ValidateOnly: o.DryRun, TimeoutMillis: millis(wait),
		Recreate: o.Recreate,
	}, wait)
	if err != nil {
		return Result{}, err
	}
	return resultOf(resp.Outcome)
}

// RemoveOptions modify Remove.
type RemoveOptions struct {
	DryRun  bool
	Timeout time.Duration
	// Consistency, if set, overrides mirror.failover.consistency.
	Consistency string
}

// Remove fails topics over, without contacting the source. It returns once they take writes; after a
// timeout the failover goes on by itself.
func (c *Client) Remove(ctx context.Context, mirror string, topics []string, o RemoveOptions) (Result, error) {
	return c.remove(ctx, &mirrormsg.RemoveTopicsFromMirrorRequest{
		Selection: mirrormsg.Selection{Mirror: mirror, Topics: topics}, ValidateOnly: o.DryRun, Consistency: o.Consistency,
	}, o.Timeout)
}

// PromoteOptions modify Promote.
type PromoteOptions struct {
	QuietPeriod time.Duration
	DryRun      bool
	Timeout     time.Duration
}

// Promote fails topics over once the source has stood still and all of it is here. If that does not
// come about in time, they all go on mirroring. For a mirror that pushes, it closes them here and moves them to the target.
func (c *Client) Promote(ctx context.Context, mirror string, topics []string, o PromoteOptions) (Result, error) {
	return c.remove(ctx, &mirrormsg.RemoveTopicsFromMirrorRequest{
		Selection: mirrormsg.Selection{Mirror: mirror, Topics: topics}, ValidateOnly: o.DryRun,
		Promote: true, QuietPeriodMillis: millis(cmp.Or(o.QuietPeriod, DefaultQuietPeriod)),
	}, o.Timeout)
}

func (c *Client) remove(ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, timeout time.Duration) (Result, error) {
	wait := cmp.Or(timeout, DefaultTimeout)
	req.TimeoutMillis = millis(wait)
	if req.Promote {
		wait *= 2 // Once for the source to stand still, and once for the failover.
	}
	resp, err := send[*mirrormsg.RemoveTopicsFromMirrorResponse](ctx, c, req, wait)
	if err != nil {
		return Result{}, err
	}
	return resultOf(resp.Outcome)
}

// PauseOptions modify Pause.
type PauseOptions struct {
	Timeout time.Duration
}

// Pause stops copying and syncing topics, which stay read-only.
func (c *Client) Pause(ctx context.Context, mirror string, topics []string, o PauseOptions) (Result, error) {
	wait := cmp.Or(o.Timeout, DefaultTimeout)
	resp, err := send[*mirrormsg.PauseMirrorTopicsResponse](ctx, c, &mirrormsg.PauseMirrorTopicsRequest{
		Selection: mirrormsg.Selection{Mirror: mirror, Topics: topics}, TimeoutMillis: millis(wait),
	}, wait)
	if err != nil {
		return Result{}, err
	}
	return resultOf(resp.Outcome)
}

// ResumeOptions modify Resume.
type ResumeOptions struct {
	// Truncate allows a partition whose source has forked to be cut back to what they share.
	Truncate bool
	// Recopy starts afresh each partition that has failed or is under repair, and any other that turns out to differ.
	Recopy  bool
	Timeout time.Duration
}

// Resume restarts the paused and failed partitions of topics.
func (c *Client) Resume(ctx context.Context, mirror string, topics []string, o ResumeOptions) (Result, error) {
	wait := cmp.Or(o.Timeout, DefaultTimeout)
	resp, err := send[*mirrormsg.ResumeMirrorTopicsResponse](ctx, c, &mirrormsg.ResumeMirrorTopicsRequest{
		Selection: mirrormsg.Selection{Mirror: mirror, Topics: topics}, Truncate: o.Truncate, Recopy: o.Recopy, TimeoutMillis: millis(wait),
	}, wait)
	if err != nil {
		return Result{}, err
	}
	return resultOf(resp.Outcome)
}
