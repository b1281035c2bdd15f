package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg/report"
)

type eventJSON struct {
	Time      string      `json:"time"`
	Principal string      `json:"principal"`
	Host      string      `json:"host"`
	Mirror    string      `json:"mirror"`
	Action    string      `json:"action"`
	Topics    []topicJSON `json:"topics,omitempty"`
	Notes     []string    `json:"notes,omitempty"`
}

func (c *command) showHistory(ctx context.Context) error {
	events, err := c.client.History(ctx, c.mirror)
	if err != nil {
		return err
	}
	if len(events) == 0 && c.mirror != "" && !c.json {
		c.warn(fmt.Sprintf("the history has nothing of a mirror %q; without --mirror it shows them all", c.mirror))
	}
	if c.json {
		rows := []eventJSON{}
		for _, e := range events {
			of := command{mirror: e.Mirror}
			rows = append(rows, eventJSON{
				Time:      report.Moment(e.Time.UnixMilli()),
				Principal: e.Principal,
				Host:      e.Host,
				Mirror:    e.Mirror,
				Action:    e.Action,
				Topics:    of.topicsJSON(admin.Result{Topics: e.Topics}),
				Notes:     e.Notes,
			})
		}
		return c.printJSON(rows)
	}
	for _, e := range events {
		who := cmp.Or(e.Principal, "the mirror itself")
		if e.Host != "" {
			who += " from " + e.Host
		}
		c.say("%s %s %s, by %s", report.Moment(e.Time.UnixMilli()), e.Action, e.Mirror, who)
		for _, line := range append(topicLines(e.Topics), e.Notes...) {
			c.say("    %s", line)
		}
	}
	return nil
}

func topicLines(topics []admin.TopicResult) (lines []string) {
	var names []string
	for _, t := range topics {
		switch {
		case t.Err != nil:
			lines = append(lines, fmt.Sprintf("%s: failed: %v", t.Topic, t.Err))
			continue
		case t.Unchanged:
			names = append(names, t.Topic+" (already so)")
		default:
			names = append(names, t.Topic)
		}
		for _, cut := range t.Cuts {
			const format = "%s-%d: cut %d record(s) at offset %d: %s"
			lines = append(lines, fmt.Sprintf(format, t.Topic, cut.Partition, cut.Records, cut.Offset, cut.Reason))
		}
		for _, r := range t.Receipts {
			const format = "%s-%d: last mirrored offset %d, known lost %v, aborted transactions %d, rolled back %d, guarantee %s"
			lines = append(lines, fmt.Sprintf(format, t.Topic, r.Partition, r.LastMirroredOffset, known(r.LostRecords), r.AbortedTransactions,
				r.RolledBackRecords, r.Guarantee))
		}
	}
	if len(names) > 0 {
		lines = append([]string{"topics: " + strings.Join(names, ", ")}, lines...)
	}
	return lines
}
