package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg/report"
)

// progressRow shows t, given how it stood a while ago.
func progressRow(t, before report.Total, elapsed time.Duration) []any {
	const width = 20
	bar := "-"
	rate := int64(-1)
	left := time.Duration(-1)
	if t.Lag >= 0 {
		share := 1 - float64(t.Lag)/float64(max(1, t.Copied+t.Lag))
		bar = fmt.Sprintf("[%-*s] %3d%%", width, strings.Repeat("#", int(share*width)), int(share*100))
	}
	if before.Topic != "" {
		rate = int64(float64(t.Copied-before.Copied) / elapsed.Seconds())
	}
	if t.Lag == 0 {
		left = 0
	} else if t.Lag > 0 && before.Lag > t.Lag {
		left = time.Duration(float64(elapsed) * float64(t.Lag) / float64(before.Lag-t.Lag))
	}
	return []any{t.Mirror, t.Topic, bar, known(t.Lag), known(rate), report.Span(left), report.Span(t.RPO), strings.Join(t.States, ",")}
}

// watchProgress redraws a terminal every second, and appends to anything else.
func (c *command) watchProgress(ctx context.Context) error {
	before := map[string]report.Total{}
	then := time.Time{}
	for ctx.Err() == nil {
		d, err := c.client.Describe(ctx, c.mirror, c.topics...)
		switch {
		case ctx.Err() != nil:
		case err != nil && then.IsZero():
			return err
		case err != nil:
			c.warn(err.Error())
		default:
			if isTerminal(c.stdout) {
				fmt.Fprint(c.stdout, "\x1b[H\x1b[2J")
			}
			topics := d.Topics()
			elapsed := time.Since(then)
			if err := c.printTable("MIRROR TOPIC PROGRESS LAG RECORDS/S TIME-LEFT RPO STATE", len(topics), func(i int) []any {
				return progressRow(topics[i], before[topics[i].Topic], elapsed)
			}); err != nil {
				return err
			}
			c.printNotes(lines(d.Troubles()))
			for _, t := range topics {
				before[t.Topic] = t
			}
			then = time.Now()
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
	return nil
}
