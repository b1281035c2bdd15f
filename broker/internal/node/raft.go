package node

// This file carries the quorum's own traffic.

import (
	"context"
	"errors"
	"net"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

var (
	// raftCall turns its connection into a Raft stream, after whatever handshake the listener demands.
	raftCall = Call[raftRequest, struct{}]{Key: protocol.CallRaftStream, Name: "RaftStream"}
	// standingCall asks a node what it knows of the quorum.
	standingCall = Call[standingRequest, quorum.Standing]{Key: protocol.CallQuorumStanding, Name: "QuorumStanding"}
)

type standingRequest struct {
	Reminder *reminder `json:",omitempty"`
}

type raftRequest struct {
	quorum.Lineage
	To int32
	// Directory, unless empty, must be one of the receiver's.
	Directory string                 `json:",omitempty"`
	Voters    map[int32]quorum.Voter `json:",omitempty"`
}

// RaftAPI accepts Raft streams. A node with no controller listener serves it on its inter-broker listener.
func (n *Node) RaftAPI() protocol.API {
	api := raftCall.API(n, func(_ context.Context, req raftRequest) (struct{}, error) { return struct{}{}, n.admitRaft(req) })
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

func (n *Node) admitRaft(req raftRequest) error {
	if req.To != n.ID() {
		return protocol.Errorf(kerr.InconsistentVoterSet, "this is node %d, not node %d; check controller.quorum.voters", n.ID(), req.To)
	}
	if err := n.admitCaller(req.Lineage); err != nil {
		return err
	}
	n.quorum.Called(req.Lineage, req.Voters)
	if req.Directory != "" && !slices.ContainsFunc(n.dirs, func(d *storage.Dir) bool { return d.ID() == req.Directory }) &&
		!n.quorum.Recovering() {
		return protocol.Errorf(kerr.InconsistentVoterSet, "this is not the node %d that has directory %s", req.To, req.Directory)
	}
	return nil
}

// admitCaller refuses a node that takes this one for a member, and is of another lineage.
func (n *Node) admitCaller(caller quorum.Lineage) error {
	ours := n.quorum.Lineage()
	err := ours.Check(caller)
	if err != nil && caller.ClusterID != ours.ClusterID && n.calledByStranger.CompareAndSwap(false, true) {
		n.opts.Logger.Error("a node of another cluster takes this one for a member; if this node belongs there, and has formed "+
			"a cluster of its own on an empty disk, stop it and empty log.dirs again", "theirs", caller.ClusterID)
	}
	return err
}

type raftStream struct {
	kmsg.Response
	node *Node
}

func (s raftStream) TakeOver(conn net.Conn) { s.node.quorum.Accept(conn) }

func (n *Node) dialRaft(ctx context.Context, to quorum.Target) (net.Conn, error) {
	select {
	case <-n.opened: // Raft may dial before n.quorum is set.
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	conn, err := n.dial(ctx, peer{to.Address, to.Controller})
	if err != nil {
		return nil, err
	}
	req := raftCall.request(raftRequest{Lineage: n.quorum.Lineage(), To: to.Node, Directory: to.Directory, Voters: n.quorum.Reachable()})
	if _, err := raftCall.answer(conn.Exchange(ctx, req)); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn.Stream(), nil
}

// askStanding uses a connection of its own, since the node at an address may be another one each time.
func (n *Node) askStanding(ctx context.Context, address string) (quorum.Standing, error) {
	conn, err := n.dial(ctx, peer{address, true})
	if err != nil {
		return quorum.Standing{}, err
	}
	defer func() { _ = conn.Close() }()
	if _, err := conn.Version(kmsg.BrokerHeartbeat.Int16(), 0); err != nil {
		return quorum.Standing{}, errors.New("it is a listener for clients; name that node's controller listener")
	}
	if _, err := conn.Version(kmsg.DescribeQuorum.Int16(), 0); err != nil {
		return quorum.Standing{}, quorum.ErrOldRelease
	}
	return standingCall.answer(conn.Exchange(ctx, standingCall.request(standingRequest{})))
}
