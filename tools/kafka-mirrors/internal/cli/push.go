package cli

import (
	"cmp"
	"errors"
	"time"

	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/protocol/mirrormsg/report"
)

// printPushes prints what only a mirror that pushes has in its results.
func (c *command) printPushes(result admin.Result) error {
	var conflicts, forecasts [][]any
	for _, t := range result.Topics {
		for _, conflict := range t.Conflicts {
			saved := cmp.Or(conflict.Saved, "-")
			conflicts = append(conflicts, []any{t.Topic, conflict.Partition, conflict.Offset, conflict.Records, saved, conflict.Reason})
		}
		if f := t.Forecast; f != nil {
			lookup := "exact"
			if f.MarkerOffsets > 0 {
				lookup = "early"
			}
			forecasts = append(forecasts, []any{t.Topic, f.Bytes, f.FillerOffsets, report.Span(time.Duration(f.Millis) * time.Millisecond), lookup})
		}
	}
	return errors.Join(c.printRows("TOPIC PARTITION DIFFERS-FROM RECORDS-NOT-HERE SAVED-IN REASON", conflicts),
		c.printRows("TOPIC BYTES FILLER-OFFSETS ESTIMATED-TIME LOOKUP-BY-TIME", forecasts))
}
