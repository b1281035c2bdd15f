package cli

import (
	"context"
	"errors"

	"github.com/kmirror/kmirror/mirror/admin"
)

func (c *command) reverseAndStart(ctx context.Context) error {
	return c.reverse(ctx, false, "They take writes here, and the old primary follows. Point the clients at this cluster.")
}

func (c *command) reverseAndPause(ctx context.Context) error {
	return c.reverse(ctx, true, "They take writes here. The old primary is read-only, and copies nothing until --resume is run there.")
}

func (c *command) reverse(ctx context.Context, pause bool, afterwards string) error {
	result, err := c.client.Reverse(ctx, c.mirror, c.topics, admin.ReverseOptions{Pause: pause, DryRun: c.dryRun, Timeout: c.timeout})
	err = errors.Join(err, c.report(result, wording{"Swapped", "Would swap", "of", "Already swapped in"}))
	changed := false
	for _, t := range result.Topics {
		changed = changed || !t.Unchanged
	}
	if err == nil && changed && !c.dryRun && !c.json {
		c.say("%s", afterwards)
	}
	return err
}

func (c *command) undoReverse(ctx context.Context) error {
	result, err := c.client.UndoReverse(ctx, c.mirror, admin.UndoReverseOptions{Timeout: c.timeout})
	switch {
	case err != nil || len(result.Topics) > 0:
		return errors.Join(err, c.report(result, wording{"Undid the swap of", "", "of", ""}))
	case c.json:
		return c.printJSON([]topicJSON{})
	}
	c.say("Mirror %s has no unfinished swap.", c.mirror)
	return nil
}
