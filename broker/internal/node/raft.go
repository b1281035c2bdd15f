package node

import (
	"cmp"
	"context"
	"net"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// raftCall turns its connection into a Raft stream, after whatever handshake the listener demands.
var raftCall = Call[raftRequest, struct{}]{Key: protocol.CallRaftStream, Name: "RaftStream"}

type raftRequest struct {
	ClusterID string
	To        int32
}

// RaftAPI accepts Raft streams. A node that is no voter serves it on its inter-broker listener.
func (n *Node) RaftAPI() protocol.API {
	api := raftCall.API(n, func(_ context.Context, req raftRequest) (struct{}, error) {
		if req.To != n.ID() {
			return struct{}{}, protocol.Errorf(kerr.InconsistentVoterSet,
				"this is node %d, not node %d; check controller.quorum.voters", n.ID(), req.To)
		}
		return struct{}{}, checkCluster(req.ClusterID, cmp.Or(n.storedClusterID, n.quorum.Image().ClusterID))
	})
	serve := api.Serve
	api.Serve = func(ctx context.Context, who *protocol.Caller, req kmsg.Request) kmsg.Response {
		resp := serve(ctx, who, req)
		if _, err := raftCall.answer(resp, nil); err != nil {
			return resp
		}
		return raftStream{resp, n}
	}
	return api
}

type raftStream struct {
	kmsg.Response
	node *Node
}

func (s raftStream) TakeOver(conn net.Conn) { s.node.quorum.Accept(conn) }

func (n *Node) dialRaft(ctx context.Context, node int32, address, cluster string) (net.Conn, error) {
	conn, err := protocol.Dial(ctx, address, n.connOptions(address))
	if err != nil {
		return nil, err
	}
	req := raftCall.request(raftRequest{ClusterID: cmp.Or(n.storedClusterID, cluster), To: node})
	if _, err := raftCall.answer(conn.Exchange(ctx, req)); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn.Stream(), nil
}
