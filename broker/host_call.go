package broker

import (
	"context"

	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/protocol"
)

// A Call is a request that an extension sends to its like on another broker of the cluster, which answers with an A or a coded error.
// Q and A go as JSON, so either can gain a field, unless *A is an encoding.BinaryAppender and BinaryUnmarshaler.
//
// ApiVersions does not list calls, and a broker hangs up on one that it does not know. So a call is sent only once the cluster's format
// version shows that every broker has it.
type Call[Q, A any] struct {
	Key  int16 // One of package protocol's Call constants.
	Name string
	// Shared lets a broker that calls itself skip the encoding, so that both sides have the same Q and A. Neither may then change
	// what the other keeps.
	Shared bool
}

// API serves the call to those who have CLUSTER_ACTION. Pass it to Host.Handle.
func (c Call[Q, A]) API(h *Host, serve func(context.Context, Q) (A, error)) protocol.API {
	return node.Call[Q, A](c).API(h.node, serve)
}

// Send makes the call on a broker, which may be this one, as Host.Send does.
func (c Call[Q, A]) Send(ctx context.Context, h *Host, broker int32, request Q) (A, error) {
	return node.Call[Q, A](c).Send(ctx, h.node, broker, request)
}
