package api

import (
	"context"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// findCoordinator serves FindCoordinator v0-6. From version 4 it takes many keys.
func (h *handlers) findCoordinator(ctx context.Context, who *protocol.Caller, req *kmsg.FindCoordinatorRequest) kmsg.Response {
	ctx, cancel := h.adminContext(ctx, autoCreateMillis)
	defer cancel()
	resp := req.ResponseKind().(*kmsg.FindCoordinatorResponse)
	keys := req.CoordinatorKeys
	if req.Version < 4 {
		keys = []string{req.CoordinatorKey}
	}
	seen := map[string]bool{}
	for _, key := range keys {
		if seen[key] {
			continue // Its answer is a hundred times its size, and clients match answers by key.
		}
		seen[key] = true
		out, err := h.locate(ctx, who, req.CoordinatorType, key)
		if err != nil {
			out = kmsg.FindCoordinatorResponseCoordinator{
				Key: key, NodeID: -1, Port: -1, ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err),
			}
		}
		resp.Coordinators = append(resp.Coordinators, out)
		resp.ErrorCode = out.ErrorCode
		resp.ErrorMessage = out.ErrorMessage
		resp.NodeID = out.NodeID
		resp.Host = out.Host
		resp.Port = out.Port
	}
	return resp
}

func (h *handlers) locate(
	ctx context.Context, who *protocol.Caller, keyType int8, key string,
) (out kmsg.FindCoordinatorResponseCoordinator, err error) {
	coordinator, ok := h.Coordinators[keyType]
	if !ok {
		return out, protocol.Errorf(kerr.InvalidRequest, "this broker has no coordinator for key type %d", keyType)
	}
	out.NodeID, err = coordinator.Locate(ctx, who, key)
	if err != nil {
		return out, err
	}
	if b := h.Image().Brokers[out.NodeID]; b.Serving() {
		out.Host, out.Port, ok = endpoint(b, who)
		if ok {
			out.Key = key
			return out, nil
		}
	}
	return out, protocol.Errorf(kerr.CoordinatorNotAvailable, "broker %d is not running, or has no listener %s", out.NodeID, who.Listener)
}
