package cluster

// This file has the two calls with which one broker asks another about the partitions which that one leads.

import (
	"context"
	"encoding/binary"
	"errors"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

var (
	statusCall = broker.Call[statusRequest, statusAnswer]{Key: protocol.CallBrokerStatus, Name: "BrokerStatus", Shared: true}
	cutsCall   = broker.Call[CutsQuery, []mirrormsg.TopicResult]{Key: protocol.CallPreviewCuts, Name: "PreviewCuts"}
)

// A StatusQuery asks a broker about the partitions of Topics that it leads, and about the mirrors that it syncs.
type StatusQuery struct {
	Topics   []string
	Receipts bool // Include each partition's receipt.
	History  bool // Include each mirror's samples.
	// Plans, by topic, make the receipts those of a failover by them.
	Plans map[string]*lifecycle.Plan `json:",omitempty"`
	// Outlines includes each partition's outline, by those plans.
	Outlines bool `json:",omitempty"`
}

// A CutsQuery asks a broker what adding Topics to Mirror would cut from the partitions that it leads.
type CutsQuery struct {
	Mirror        string
	Topics        []string
	TimeoutMillis int32
}

type statusRequest struct {
	Query StatusQuery
	// MaxVersion is the newest DescribeMirrorsResponse that the asker reads.
	MaxVersion int16
}

// A statusAnswer goes as a version and a DescribeMirrorsResponse of that version, since JSON is too slow for 100,000 partitions.
type statusAnswer struct {
	described mirrormsg.DescribeMirrorsResponse
}

// AppendBinary implements encoding.BinaryAppender.
func (a *statusAnswer) AppendBinary(dst []byte) ([]byte, error) {
	return a.described.AppendTo(binary.BigEndian.AppendUint16(dst, uint16(a.described.Version))), nil
}

// UnmarshalBinary implements encoding.BinaryUnmarshaler.
func (a *statusAnswer) UnmarshalBinary(src []byte) error {
	if len(src) < 2 {
		return errors.New("the answer to BrokerStatus has no version")
	}
	a.described.Version = int16(binary.BigEndian.Uint16(src))
	return a.described.ReadFrom(src[2:])
}

// StatusAPI serves the call BrokerStatus.
func StatusAPI(host *broker.Host, serve func(context.Context, StatusQuery) []mirrormsg.DescribedMirror) protocol.API {
	return statusCall.API(host, func(ctx context.Context, req statusRequest) (statusAnswer, error) {
		var answer statusAnswer
		answer.described.Version = min(req.MaxVersion, answer.described.MaxVersion())
		answer.described.Mirrors = serve(ctx, req.Query)
		return answer, nil
	})
}

// CutsAPI serves the call PreviewCuts.
func CutsAPI(host *broker.Host, serve func(context.Context, CutsQuery) ([]mirrormsg.TopicResult, error)) protocol.API {
	return cutsCall.API(host, serve)
}

func (c *Client) askStatus(ctx context.Context, broker int32, q StatusQuery) ([]mirrormsg.DescribedMirror, error) {
	if c.mayHaveOldBrokers() {
		return c.askOldBrokerForStatus(ctx, broker, q)
	}
	req := statusRequest{Query: q, MaxVersion: new(mirrormsg.DescribeMirrorsResponse).MaxVersion()}
	answer, err := statusCall.Send(ctx, c.host, broker, req)
	return answer.described.Mirrors, err
}

func (c *Client) askCuts(ctx context.Context, broker int32, q CutsQuery) ([]mirrormsg.TopicResult, error) {
	if c.mayHaveOldBrokers() {
		return c.askOldBrokerForCuts(ctx, broker, q)
	}
	return cutsCall.Send(ctx, c.host, broker, q)
}
