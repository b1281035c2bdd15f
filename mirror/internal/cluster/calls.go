package cluster

// This file has the two questions that one broker asks another about the partitions which that one leads.

import (
	"context"

	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A StatusQuery asks a broker about the partitions of Topics that it leads, and about the mirrors that it syncs.
type StatusQuery struct {
	Topics   []string
	Receipts bool // Include each partition's receipt.
	History  bool // Include each mirror's samples.
}

// A CutsQuery asks a broker what adding Topics to Mirror would cut from the partitions that it leads.
type CutsQuery struct {
	Mirror        string
	Topics        []string
	TimeoutMillis int32
}

func (c *Client) askStatus(ctx context.Context, broker int32, q StatusQuery) ([]mirrormsg.DescribedMirror, error) {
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

func (c *Client) askCuts(ctx context.Context, broker int32, q CutsQuery) ([]mirrormsg.TopicResult, error) {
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
