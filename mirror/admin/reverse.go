package admin

import (
	"cmp"
	"context"
	"time"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// undoMargin is how long a broker may take over undoing a swap that has run out of time.
const undoMargin = 10 * time.Second

// ReverseOptions modify Reverse.
type ReverseOptions struct {
	// Pause leaves the old primary read-only and paused, until Resume is called there.
	Pause  bool
	DryRun bool
	// Timeout bounds each of three stages: catching up, the time in which the source is closed to writes, and the rest.
	Timeout time.Duration
}

// Reverse swaps this cluster, the standby, with the mirror's source, a kmirror cluster that has a mirror of this one. The source turns
// read-only, this cluster copies the rest and takes writes, and the source follows it.
// Calling it again finishes a swap that was interrupted.
func (c *Client) Reverse(ctx context.Context, mirror string, topics []string, o ReverseOptions) (Result, error) {
	wait := cmp.Or(o.Timeout, DefaultTimeout)
	req := &mirrormsg.RemoveTopicsFromMirrorRequest{
		Selection:     mirrormsg.Selection{Mirror: mirror, Topics: topics},
		Reverse:       mirrormsg.ReverseAndStart,
		ValidateOnly:  o.DryRun,
		TimeoutMillis: millis(wait),
	}
	if o.Pause {
		req.Reverse = mirrormsg.ReverseAndPause
	}
	return c.reverse(ctx, req, 3*wait+undoMargin)
}

// UndoReverseOptions modify UndoReverse.
type UndoReverseOptions struct {
	Timeout time.Duration
}

// UndoReverse lets the primary of a mirror's unfinished swap take writes again, unless it has handed its topics over. It can be called
// on either cluster, with the name of the mirror there. The result has no topics if there is no such swap.
func (c *Client) UndoReverse(ctx context.Context, mirror string, o UndoReverseOptions) (Result, error) {
	wait := cmp.Or(o.Timeout, DefaultTimeout)
	return c.reverse(ctx, &mirrormsg.RemoveTopicsFromMirrorRequest{
		Selection: mirrormsg.Selection{Mirror: mirror}, Reverse: mirrormsg.ReverseUndo, TimeoutMillis: millis(wait),
	}, wait)
}

func (c *Client) reverse(ctx context.Context, req *mirrormsg.RemoveTopicsFromMirrorRequest, wait time.Duration) (Result, error) {
	resp, err := send[*mirrormsg.RemoveTopicsFromMirrorResponse](ctx, c, req, wait)
	if err != nil {
		return Result{}, err
	}
	return resultOf(resp.Outcome)
}
