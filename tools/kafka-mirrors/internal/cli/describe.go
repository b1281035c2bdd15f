package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg/report"
)

func (c *command) describe(ctx context.Context) error {
	if c.settings {
		return c.describeSettings(ctx)
	}
	if c.watch {
		return c.watchProgress(ctx)
	}
	d, err := c.client.Describe(ctx, c.mirror, c.topics...)
	if err != nil {
		return err
	}
	if c.unhealthy {
		d.Partitions = slices.DeleteFunc(d.Partitions, func(p admin.Partition) bool { return len(p.Causes) == 0 })
	}
	if c.json {
		c.warn(lines(d.SyncTroubles())...)
		err = c.printJSON(partitionsJSON(d))
	} else {
		err = c.printTable("MIRROR TOPIC PARTITION SOURCE-OFFSET DESTINATION-OFFSET LAG STATE RPO", len(d.Partitions), func(i int) []any {
			p := d.Partitions[i]
			return []any{p.Mirror, p.Topic, p.Partition, known(p.SourceOffset), known(p.DestinationOffset), known(p.Lag()), p.State,
				report.Span(p.RPO)}
		})
		c.printNotes(lines(d.Troubles()))
		if !c.unhealthy {
			c.printNotes(history(d))
		}
	}
	if c.unhealthy && len(d.Partitions) > 0 {
		err = errors.Join(err, fmt.Errorf("%d partition(s) are unhealthy", len(d.Partitions)))
	} else if c.unhealthy && len(d.SyncTroubles()) > 0 {
		err = errors.Join(err, errors.New("sync fails"))
	}
	return err
}

func lines(troubles []report.Trouble) (lines []string) {
	for _, t := range troubles {
		lines = append(lines, t.String())
	}
	return lines
}

// history tells what is worth knowing but is no trouble now.
func history(d admin.Description) []string {
	var notes []string
	for _, plan := range d.Plans {
		for _, line := range plan.Lines() {
			notes = append(notes, plan.Mirror+": "+line)
		}
	}
	for _, p := range d.Partitions {
		for _, lost := range p.LostRanges {
			notes = append(notes, fmt.Sprintf("%s: %s-%d: offsets %d to %d were never copied (found %s)",
				p.Mirror, p.Topic, p.Partition, lost.StartOffset, lost.EndOffset-1, report.Moment(lost.FoundMillis)))
		}
	}
	for _, o := range d.MovedOffsets {
		notes = append(notes, fmt.Sprintf("%s: group %q has moved here for %s %v; delete those offsets to sync them again", o.Mirror, o.Group,
			o.Topic, o.Partitions))
	}
	return notes
}

type partitionJSON struct {
	Mirror            string      `json:"mirror"`
	Topic             string      `json:"topic"`
	Partition         int32       `json:"partition"`
	SourceOffset      *int64      `json:"sourceOffset"`
	DestinationOffset *int64      `json:"destinationOffset"`
	Lag               *int64      `json:"lag"`
	State             admin.State `json:"state"`
	RPOSeconds        *float64    `json:"rpoSeconds"`
	ErrorMessage      *string     `json:"errorMessage"`
	Guarantee         *string     `json:"guarantee"`
}

func nullIfNegative[N int64 | float64](n N) *N {
	if n < 0 {
		return nil
	}
	return &n
}

func partitionsJSON(d admin.Description) []partitionJSON {
	plans := map[string]admin.Plan{}
	for _, plan := range d.Plans {
		plans[plan.Mirror] = plan
	}
	rows := make([]partitionJSON, len(d.Partitions))
	for i, p := range d.Partitions {
		rows[i] = partitionJSON{
			p.Mirror, p.Topic, p.Partition, nullIfNegative(p.SourceOffset), nullIfNegative(p.DestinationOffset), nullIfNegative(p.Lag()),
			p.State, nullIfNegative(p.RPO.Seconds()), nil, nil,
		}
		if plan, known := plans[p.Mirror]; known && p.State != admin.Stopping && p.State != admin.Stopped {
			rows[i].Guarantee = new(plan.GuaranteeOf(p.Topic))
		}
		var messages []string
		for _, cause := range p.Causes {
			messages = append(messages, cause.Message)
			rows[i].ErrorMessage = new(strings.Join(messages, "; "))
		}
	}
	return rows
}
