// Package api serves the Kafka requests that need no coordinator: metadata, records, topics and settings.
//
// A handler authorizes, delegates and encodes. It authorizes before it looks anything up, so that a refusal
// does not reveal what exists. Each topic or partition in a request succeeds or fails alone.
package api

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/acl"
	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/internal/txn"
	"github.com/kmirror/kmirror/protocol"
)

type handlers struct {
	*node.Node
	*acl.Access
	sessions *sessions
	txns     *txn.Coordinator

	reservations *Reservations
}

// Attach registers the handlers with a node.
func Attach(n *node.Node, txns *txn.Coordinator, reservations *Reservations) {
	h := &handlers{
		Node:         n,
		Access:       n.Access(),
		sessions:     newSessions(n.Config().Network.FetchSessions),
		txns:         txns,
		reservations: reservations,
	}
	n.Go(h.sessions.expire)
	h.addConfigResources()
	n.Handle(
		// As in Kafka 4, versions 0 to 2 are listed and then refused: librdkafka turns off compression without them.
		protocol.Serve(0, 13, h.produce),
		protocol.Serve(4, 18, h.fetch),
		protocol.Serve(1, 11, h.listOffsets),
		protocol.Serve(0, 13, h.metadata),
		protocol.Serve(0, 6, h.findCoordinator),
		protocol.Serve(2, 7, h.createTopics),
		protocol.Serve(1, 6, h.deleteTopics),
		protocol.Serve(0, 2, h.deleteRecords),
		protocol.Serve(2, 4, h.offsetForLeaderEpoch),
		protocol.Serve(1, 3, h.describeACLs),
		protocol.Serve(1, 3, h.createACLs),
		protocol.Serve(1, 3, h.deleteACLs),
		protocol.Serve(1, 4, h.describeConfigs),
		protocol.Serve(0, 2, h.alterConfigs),
		protocol.Serve(1, 4, h.describeLogDirs),
		protocol.Serve(0, 3, h.createPartitions),
		protocol.Serve(0, 2, h.electLeaders),
		protocol.Serve(0, 1, h.incrementalAlterConfigs),
		protocol.Serve(0, 1, h.alterReassignments),
		protocol.Serve(0, 0, h.listReassignments),
		protocol.Serve(0, 1, h.describeQuotas),
		protocol.Serve(0, 1, h.alterQuotas),
		protocol.Serve(0, 0, h.describeUsers),
		protocol.Serve(0, 0, h.alterUsers),
		protocol.Serve(0, 2, h.describeCluster),
		protocol.Serve(0, 0, h.unregisterBroker),
		protocol.Serve(0, 1, h.listConfigResources),
		protocol.Serve(0, 0, h.describeTopicPartitions),
	)
}

// Versions serves ApiVersions for one listener's table. It needs no metadata, and so answers at once.
func Versions(table protocol.Table, n *node.Node) protocol.API {
	features := n.Features
	return protocol.Serve(0, 5, func(_ context.Context, _ *protocol.Caller, req *kmsg.ApiVersionsRequest) kmsg.Response {
		resp := req.ResponseKind().(*kmsg.ApiVersionsResponse)
		if refusal := checkRoute(req, n); refusal != nil {
			resp.ErrorCode = refusal.Code
			return resp
		}
		resp.ApiKeys = table.Versions()
		resp.FinalizedFeaturesEpoch = 1
		for _, name := range slices.Sorted(maps.Keys(features)) {
			level := features[name]
			resp.SupportedFeatures = append(resp.SupportedFeatures, kmsg.ApiVersionsResponseSupportedFeature{
				Name: name, MinVersion: level, MaxVersion: level,
			})
			resp.FinalizedFeatures = append(resp.FinalizedFeatures, kmsg.ApiVersionsResponseFinalizedFeature{
				Name: name, MinVersionLevel: level, MaxVersionLevel: level,
			})
		}
		return resp
	})
}

// checkRoute sends a client back to its bootstrap address if it has meant to reach another cluster or node (KIP-1242).
func checkRoute(req *kmsg.ApiVersionsRequest, n *node.Node) *kerr.Error {
	namesCluster := req.ClusterID != nil
	namesNode := req.NodeID != -1
	switch {
	case req.Version < 5, !namesCluster && !namesNode:
		return nil
	case namesCluster != namesNode:
		return kerr.InvalidRequest
	case req.NodeID != n.ID():
		return kerr.RebootstrapRequired
	}
	// A node that is starting does not know its cluster yet.
	if image := n.Image(); image != nil && image.ClusterID != "" && image.ClusterID != *req.ClusterID {
		return kerr.RebootstrapRequired
	}
	return nil
}

// maxWait caps any wait that a request asks for.
const maxWait = 30 * time.Minute

func millis(ms int32) time.Duration { return min(time.Duration(ms)*time.Millisecond, maxWait) }

// adminContext bounds a change of metadata by its request's timeout. Some clients send none.
func (h *handlers) adminContext(ctx context.Context, timeoutMillis int32) (context.Context, context.CancelFunc) {
	if timeoutMillis <= 0 {
		return h.RequestContext(ctx)
	}
	return context.WithTimeout(ctx, millis(timeoutMillis))
}

// counts tallies how often each key occurs among items, for the requests that refuse duplicates.
func counts[T any, K comparable](items []T, key func(T) K) map[K]int {
	seen := make(map[K]int, len(items))
	for _, item := range items {
		seen[key(item)]++
	}
	return seen
}
