package cli

import (
	"context"
	"errors"
	"strings"

	"github.com/kmirror/kmirror/mirror/admin"
)

// wording is how an action on topics is told.
type wording struct{ did, would, preposition, already string }

func (c *command) add(ctx context.Context) error {
	result, err := c.client.Add(ctx, c.mirror, c.topics, admin.AddOptions{
		ReplicationFactor: c.replicationFactor, Truncate: c.truncate, Recreate: c.recreate, DryRun: c.dryRun, Timeout: c.timeout,
	})
	return errors.Join(err, c.report(result, wording{"Added", "Would add", "to", "Already in"}))
}

func (c *command) remove(ctx context.Context) error {
	result, err := c.client.Remove(ctx, c.mirror, c.topics,
		admin.RemoveOptions{DryRun: c.dryRun, Timeout: c.timeout, Consistency: c.consistency})
	return errors.Join(err, c.report(result, wording{"Removed", "Would remove", "from", "Already removed from"}))
}

func (c *command) promote(ctx context.Context) error {
	result, err := c.client.Promote(ctx, c.mirror, c.topics,
		admin.PromoteOptions{QuietPeriod: c.quietPeriod, DryRun: c.dryRun, Timeout: c.timeout})
	return errors.Join(err, c.report(result, wording{"Promoted", "Would promote", "from", "Already removed from"}))
}

func (c *command) pause(ctx context.Context) error {
	result, err := c.client.Pause(ctx, c.mirror, c.topics, admin.PauseOptions{Timeout: c.timeout})
	return errors.Join(err, c.report(result, wording{"Paused", "", "in", "Already paused in"}))
}

func (c *command) resume(ctx context.Context) error {
	result, err := c.client.Resume(ctx, c.mirror, c.topics, admin.ResumeOptions{Truncate: c.truncate, Recopy: c.recopy, Timeout: c.timeout})
	return errors.Join(err, c.report(result, wording{"Resumed", "", "in", ""}))
}

// report prints what happened to each topic. The errors are left to Run.
func (c *command) report(result admin.Result, w wording) error {
	if len(result.Topics) == 0 {
		return nil
	}
	c.warn(result.Warnings...)
	if c.json {
		return c.printJSON(c.topicsJSON(result))
	}
	var changed, unchanged []string
	var cuts, receipts [][]any
	cutHeader := "TOPIC PARTITION CUT-AT-OFFSET RECORDS REASON"
	for _, t := range result.Topics {
		if t.Err == nil && t.Unchanged {
			unchanged = append(unchanged, t.Topic)
		} else if t.Err == nil {
			changed = append(changed, t.Topic)
		}
		for _, cut := range t.Cuts {
			cuts = append(cuts, []any{t.Topic, cut.Partition, cut.Offset, cut.Records, cut.Reason})
			if t.Err != nil || c.dryRun {
				cutHeader = "TOPIC PARTITION WOULD-CUT-AT-OFFSET RECORDS REASON"
			}
		}
		for _, r := range t.Receipts {
			receipts = append(receipts, []any{t.Topic, r.Partition, r.LastMirroredOffset, known(r.LostRecords), r.AbortedTransactions,
				r.ExpiringRecords, r.RolledBackRecords, r.Guarantee})
		}
	}
	if c.dryRun {
		w.did = w.would
	}
	if len(changed) > 0 {
		c.say("%s %d topic(s) %s mirror %s: [%s]", w.did, len(changed), w.preposition, c.mirror, strings.Join(changed, ", "))
	}
	if len(unchanged) > 0 {
		c.say("%s mirror %s: [%s]", w.already, c.mirror, strings.Join(unchanged, ", "))
	}
	return errors.Join(c.printRows(cutHeader, cuts), c.printPushes(result),
		c.printRows("TOPIC PARTITION LAST-MIRRORED-OFFSET KNOWN-LOST ABORTED-TRANSACTIONS RETENTION-DELETES ROLLED-BACK GUARANTEE", receipts))
}

type topicJSON struct {
	Mirror       string           `json:"mirror"`
	Topic        string           `json:"topic"`
	Partitions   int32            `json:"partitions"`
	DryRun       bool             `json:"dryRun"`
	Unchanged    bool             `json:"unchanged"`
	Cuts         []admin.Cut      `json:"cuts,omitempty"`
	Receipts     []admin.Receipt  `json:"receipts,omitempty"`
	Conflicts    []admin.Conflict `json:"conflicts,omitempty"`
	Forecast     *admin.Forecast  `json:"forecast,omitempty"`
	ErrorMessage *string          `json:"errorMessage"`
}

func (c *command) topicsJSON(result admin.Result) []topicJSON {
	var all []topicJSON
	for _, t := range result.Topics {
		row := topicJSON{c.mirror, t.Topic, t.Partitions, c.dryRun, t.Unchanged, t.Cuts, t.Receipts, t.Conflicts, t.Forecast, nil}
		if t.Err != nil {
			row.ErrorMessage = new(t.Err.Error())
		}
		all = append(all, row)
	}
	return all
}
