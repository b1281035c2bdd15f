package cli

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/schollz/progressbar/v3"

	"github.com/kmirror/kmirror/mirror/admin"
)

// progressBar returns the functions that redraw a bar on a terminal and that erase it.
func progressBar(terminal io.Writer) (draw func(done, total int64), erase func()) {
	bar := progressbar.NewOptions64(1, progressbar.OptionSetWriter(terminal), progressbar.OptionSetDescription("Comparing"),
		progressbar.OptionShowCount(), progressbar.OptionClearOnFinish())
	draw = func(done, total int64) {
		bar.ChangeMax64(max(total, 1))
		_ = bar.Set64(done) // A bar that cannot be drawn is no reason to stop.
	}
	return draw, func() { _ = bar.Clear() }
}

func (c *command) verify(ctx context.Context) error {
	var options admin.VerifyOptions
	done := func() {}
	if isTerminal(c.stderr) {
		options.Progress, done = progressBar(c.stderr)
	}
	v, err := c.client.Verify(ctx, c.mirror, c.topics, options)
	done()
	c.warn(v.Notes...)
	if err != nil && len(v.Ranges)+len(v.Differences) == 0 {
		return err
	}
	if len(v.Differences) > 0 {
		err = errors.Join(err, fmt.Errorf("the copy differs from the source in %d place(s)", len(v.Differences)))
	}
	if c.json {
		return errors.Join(err, c.printJSON(v))
	}
	var ranges, differences [][]any
	for _, r := range v.Ranges {
		ranges = append(ranges, []any{r.Topic, r.Partition, r.StartOffset, r.EndOffset})
	}
	for _, d := range v.Differences {
		if d.Topic == "" {
			d.Topic = "-"
		}
		differences = append(differences, []any{d.Kind, d.Topic, known(int64(d.Partition)), known(d.Offset), d.Message})
	}
	if err == nil {
		c.say("The copy in mirror %s equals the source over these offsets:", c.mirror)
	}
	return errors.Join(err, c.printRows("TOPIC PARTITION EQUAL-FROM UP-TO", ranges),
		c.printRows("DIFFERENCE TOPIC PARTITION OFFSET DETAIL", differences))
}
