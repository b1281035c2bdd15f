package cluster

// A broker of format version 1 has neither BrokerStatus nor PreviewCuts. It asks, and is asked, with DescribeMirrors and
// AddTopicsToMirror, which the flag LeadersOnly turns into those two calls. This file is all that knows of that flag, in both directions.

import (
	"context"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// callsFormat is the format version from which every broker has the calls.
const callsFormat = 2

func (c *Client) mayHaveOldBrokers() bool { return c.host.Image().FormatVersion() < callsFormat }

func (c *Client) askOldBrokerForStatus(ctx context.Context, broker int32, q StatusQuery) ([]mirrormsg.DescribedMirror, error) {
	answer, err := c.host.Send(ctx, broker, &mirrormsg.DescribeMirrorsRequest{
		Selection:   mirrormsg.Selection{Topics: q.Topics},
		Receipts:    q.Receipts,
		History:     q.History,
		LeadersOnly: true,
	})
	if err != nil {
		return nil, err
	}
	resp := answer.(*mirrormsg.DescribeMirrorsResponse)
	return resp.Mirrors, resp.Err()
}

func (c *Client) askOldBrokerForCuts(ctx context.Context, broker int32, q CutsQuery) ([]mirrormsg.TopicResult, error) {
	answer, err := c.host.Send(ctx, broker, &mirrormsg.AddTopicsToMirrorRequest{
		Selection:     mirrormsg.Selection{Mirror: q.Mirror, Topics: q.Topics},
		ValidateOnly:  true,
		LeadersOnly:   true,
		TimeoutMillis: q.TimeoutMillis,
	})
	if err != nil {
		return nil, err
	}
	resp := answer.(*mirrormsg.AddTopicsToMirrorResponse)
	return resp.Topics, resp.Err()
}

type (
	describeHandler = func(context.Context, *mirrormsg.DescribeMirrorsRequest, *mirrormsg.DescribeMirrorsResponse) error
	addHandler      = func(context.Context, *mirrormsg.AddTopicsToMirrorRequest, *mirrormsg.AddTopicsToMirrorResponse) error
)

// OrBrokerStatus returns a handler of DescribeMirrors that gives an old broker's request to status, and any other to describe.
func OrBrokerStatus(describe describeHandler, status func(StatusQuery) []mirrormsg.DescribedMirror) describeHandler {
	return func(ctx context.Context, req *mirrormsg.DescribeMirrorsRequest, resp *mirrormsg.DescribeMirrorsResponse) error {
		if !req.LeadersOnly {
			return describe(ctx, req, resp)
		}
		resp.Mirrors = status(StatusQuery{Topics: req.Topics, Receipts: req.Receipts, History: req.History})
		return nil
	}
}

// OrPreviewCuts returns a handler of AddTopicsToMirror that gives an old broker's request to preview, and any other to add.
func OrPreviewCuts(add addHandler, preview func(context.Context, CutsQuery) ([]mirrormsg.TopicResult, error)) addHandler {
	return func(ctx context.Context, req *mirrormsg.AddTopicsToMirrorRequest, resp *mirrormsg.AddTopicsToMirrorResponse) error {
		if !req.LeadersOnly {
			return add(ctx, req, resp)
		}
		var err error
		resp.Topics, err = preview(ctx, CutsQuery{Mirror: req.Mirror, Topics: req.Topics, TimeoutMillis: req.TimeoutMillis})
		return err
	}
}
