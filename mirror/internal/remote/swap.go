package remote

// This file has what the two clusters of a swap ask each other.

import (
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// anyConn connects to some broker of the source.
func (c *Client) anyConn(ctx context.Context) (*protocol.Conn, error) {
	l, err := c.List(ctx, []string{})
	if err != nil {
		return nil, err
	}
	err = errors.New("the source lists no broker")
	for _, address := range l.Brokers {
		var conn *protocol.Conn
		if conn, err = c.Dial(ctx, address); err == nil {
			return conn, nil
		}
	}
	return nil, err
}

// Swap asks the source for one step of a swap. It is the only request of this package that changes anything there.
// If the source does not answer, the error is BROKER_NOT_AVAILABLE, and the step may still have been taken.
func (c *Client) Swap(ctx context.Context, step mirrormsg.SwapStep, timeoutMillis int32) (*mirrormsg.AddTopicsToMirrorResponse, error) {
	conn, err := c.anyConn(ctx)
	if err != nil {
		return nil, protocol.Errorf(kerr.BrokerNotAvailable, "the source cannot be reached: %v", err)
	}
	defer conn.Close()
	if !canMirror(conn) {
		const problem = "the source is not a kmirror cluster, so it cannot be made read-only or follow this one; " +
			"stop its producers and use --promote"
		return nil, protocol.Errorf(kerr.UnsupportedVersion, problem)
	}
	req := &mirrormsg.AddTopicsToMirrorRequest{Swap: step, TimeoutMillis: timeoutMillis}
	resp, err := request[*mirrormsg.AddTopicsToMirrorResponse](ctx, conn, req)
	switch {
	case errors.Is(err, kerr.UnsupportedVersion):
		return nil, protocol.Errorf(kerr.UnsupportedVersion, "the source's release of kmirror cannot swap; upgrade it")
	case err != nil:
		return nil, protocol.Errorf(kerr.BrokerNotAvailable, "the source does not answer: %v", err)
	case resp.ErrorCode == kerr.ClusterAuthorizationFailed.Code:
		return nil, fmt.Errorf("a swap needs ALTER on the source's cluster for the mirror's login; grant it there: %w", resp.Err())
	}
	return resp, resp.Err()
}

// Unreadable returns those of topics on which a kmirror source does not grant READ.
func (c *Client) Unreadable(ctx context.Context, topics []string) (denied []string, _ error) {
	conn, err := c.anyConn(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	req := &kmsg.MetadataRequest{IncludeTopicAuthorizedOperations: true}
	for _, name := range topics {
		req.Topics = append(req.Topics, kmsg.MetadataRequestTopic{Topic: &name})
	}
	resp, err := request[*kmsg.MetadataResponse](ctx, conn, req)
	if err != nil {
		return nil, err
	}
	for _, t := range resp.Topics {
		if t.Topic != nil && t.AuthorizedOperations&(1<<kmsg.ACLOperationRead) == 0 {
			denied = append(denied, *t.Topic)
		}
	}
	return denied, nil
}
