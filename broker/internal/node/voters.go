package node

// This file serves Kafka's requests about the quorum. Any node takes them, on any listener, and asks the controller.

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/controller"
	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/protocol"
)

// metadataTopic is Kafka's name for the metadata log.
const metadataTopic = "__cluster_metadata"

// votersCall makes a change of voters, if it has one, and describes the quorum.
var votersCall = Call[votersRequest, quorum.Description]{Key: protocol.CallVoters, Name: "Voters"}

type votersRequest struct {
	quorum.Lineage
	Change *controller.VoterChange `json:",omitempty"`
}

func (s controllerServer) serveVoters(ctx context.Context, req votersRequest) (quorum.Description, error) {
	err := s.admit(req.Lineage)
	if err == nil && req.Change != nil {
		err = s.controller.ChangeVoter(ctx, *req.Change)
	} else if err == nil {
		_, _, err = s.controller.Propose(controller.Attempt{}, nil) // A leader that has been replaced must not describe.
	}
	return s.quorum.Describe(), err
}

func (c *ControllerClient) askVoters(ctx context.Context, change *controller.VoterChange) (d quorum.Description, err error) {
	if image := c.quorum.Image(); image.ClusterID != "" && image.Format < metadata.FormatChangingVoters {
		return d, protocol.Errorf(kerr.UnsupportedVersion, "this needs format version %d; finish upgrading every node first",
			metadata.FormatChangingVoters)
	}
	err = c.toController(ctx, c.config.Network.RequestTimeout, func(ctx context.Context, address string) (err error) {
		if deadline, ok := ctx.Deadline(); ok && change != nil {
			change.Timeout = time.Until(deadline) * 9 / 10 // So that its answer arrives.
		}
		req := votersRequest{Lineage: c.quorum.Lineage(), Change: change}
		if address == "" {
			d, err = c.local.serveVoters(ctx, req)
		} else {
			d, err = votersCall.answer(c.exchange(ctx, address, votersCall.request(req)))
		}
		return err
	})
	return d, err
}

// changeVoter asks first whether the change is due, and then for a change that may be sent again. So one whose
// answer was lost is not refused as a duplicate.
func (c *ControllerClient) changeVoter(ctx context.Context, change controller.VoterChange) error {
	change.ValidateOnly = true
	if _, err := c.askVoters(ctx, &change); err != nil {
		return err
	}
	change.ValidateOnly = false
	_, err := c.askVoters(ctx, &change)
	return err
}

// quorumAPIs are served on every listener.
func (n *Node) quorumAPIs() []protocol.API {
	return []protocol.API{
		protocol.Serve(0, 2, n.describeQuorum),
		protocol.Serve(0, 1, n.addRaftVoter),
		protocol.Serve(0, 0, n.removeRaftVoter),
	}
}

// describeQuorum serves DescribeQuorum v0-2. Version 1 adds times, and 2 directories and addresses.
func (n *Node) describeQuorum(ctx context.Context, who *protocol.Caller, req *kmsg.DescribeQuorumRequest) kmsg.Response {
	ctx, cancel := n.RequestContext(ctx)
	defer cancel()
	resp := req.ResponseKind().(*kmsg.DescribeQuorumResponse)
	var d quorum.Description
	err := n.access.AuthorizeCluster(who, kmsg.ACLOperationDescribe)
	if err == nil && (len(req.Topics) != 1 || len(req.Topics[0].Partitions) != 1) {
		err = protocol.Errorf(kerr.InvalidRequest, "the request must name one partition, %s-0", metadataTopic)
	}
	if err == nil {
		d, err = n.client.askVoters(ctx, nil)
	}
	if err != nil {
		resp.ErrorCode = protocol.Code(err)
		resp.ErrorMessage = protocol.Message(err)
		return resp
	}
	out := kmsg.NewDescribeQuorumResponseTopicPartition()
	out.Partition = req.Topics[0].Partitions[0].Partition
	if req.Topics[0].Topic == metadataTopic && out.Partition == 0 {
		describeReplicas(&out, d, n.quorum.Image())
		resp.Nodes = n.describeVoters(d.Voters)
	} else {
		out.ErrorCode = kerr.UnknownTopicOrPartition.Code
	}
	resp.Topics = []kmsg.DescribeQuorumResponseTopic{
		{Topic: req.Topics[0].Topic, Partitions: []kmsg.DescribeQuorumResponseTopicPartition{out}},
	}
	return resp
}

func describeReplicas(out *kmsg.DescribeQuorumResponseTopicPartition, d quorum.Description, image *metadata.Image) {
	out.LeaderID = d.Leader
	out.LeaderEpoch = int32(d.Term)
	out.HighWatermark = d.HighWatermark
	for _, id := range slices.Sorted(maps.Keys(d.Progress)) {
		p := d.Progress[id]
		state := kmsg.DescribeQuorumResponseTopicPartitionReplicaState{
			ReplicaID: id, LogEndOffset: p.EndOffset,
			LastFetchTimestamp: max(p.LastContact.UnixMilli(), -1), LastCaughtUpTimestamp: max(p.LastCaughtUp.UnixMilli(), -1),
		}
		v, votes := d.Voters[id]
		var directory protocol.UUID
		_ = directory.UnmarshalText([]byte(controller.DirectoryOf(image.Brokers[id], v))) // An unknown one stays zero, as in Kafka.
		state.ReplicaDirectoryID = directory
		if votes {
			out.CurrentVoters = append(out.CurrentVoters, state)
		} else {
			out.Observers = append(out.Observers, state)
		}
	}
}

func (n *Node) describeVoters(voters map[int32]quorum.Voter) (nodes []kmsg.DescribeQuorumResponseNode) {
	for _, id := range slices.Sorted(maps.Keys(voters)) {
		node := kmsg.DescribeQuorumResponseNode{NodeID: id}
		host, portText, _ := net.SplitHostPort(voters[id].Address)
		if port, err := strconv.ParseUint(portText, 10, 16); err == nil {
			node.Listeners = []kmsg.DescribeQuorumResponseNodeListener{{Name: n.opts.ToVoters, Host: host, Port: uint16(port)}}
		}
		nodes = append(nodes, node)
	}
	return nodes
}

// addRaftVoter serves AddRaftVoter v0-1. It answers once the change is committed, whatever the request prefers. The
// voter's address is the one with which it has registered, so the request's only has to be there.
func (n *Node) addRaftVoter(ctx context.Context, who *protocol.Caller, req *kmsg.AddRaftVoterRequest) kmsg.Response {
	timeout := n.config.Network.RequestTimeout
	if req.TimeoutMillis > 0 {
		timeout = min(timeout, time.Duration(req.TimeoutMillis)*time.Millisecond)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := n.mayChangeVoters(who, req.ClusterID)
	if err == nil && len(req.Listeners) == 0 {
		err = protocol.Errorf(kerr.InvalidRequest, "the request names no listener of node %d", req.VoterID)
	}
	if err == nil {
		err = n.client.changeVoter(ctx, controller.VoterChange{Node: req.VoterID, Directory: req.VoterDirectoryID})
	}
	return &kmsg.AddRaftVoterResponse{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
}

// removeRaftVoter serves RemoveRaftVoter v0.
func (n *Node) removeRaftVoter(ctx context.Context, who *protocol.Caller, req *kmsg.RemoveRaftVoterRequest) kmsg.Response {
	ctx, cancel := n.RequestContext(ctx)
	defer cancel()
	err := n.mayChangeVoters(who, req.ClusterID)
	if err == nil {
		err = n.client.changeVoter(ctx, controller.VoterChange{Node: req.VoterID, Directory: req.VoterDirectoryID, Remove: true})
	}
	return &kmsg.RemoveRaftVoterResponse{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
}

func (n *Node) mayChangeVoters(who *protocol.Caller, cluster *string) error {
	err := n.access.AuthorizeCluster(who, kmsg.ACLOperationAlter)
	if ours := n.quorum.Lineage().ClusterID; cluster != nil && *cluster != ours {
		err = cmp.Or(err, protocol.Errorf(kerr.InconsistentClusterID, "this is cluster %s, not %.100q", ours, *cluster))
	}
	return err
}

// describeControllers serves DescribeCluster v1-2 on a controller listener, which is how --bootstrap-controller begins.
func (n *Node) describeControllers(_ context.Context, who *protocol.Caller, req *kmsg.DescribeClusterRequest) kmsg.Response {
	const controllers = 2
	resp := req.ResponseKind().(*kmsg.DescribeClusterResponse)
	err := n.access.AuthorizeCluster(who, kmsg.ACLOperationAlter) // As in Kafka.
	if req.EndpointType != controllers {
		err = protocol.Errorf(kerr.MismatchedEndpointType, "this is a controller's endpoint; use --bootstrap-controller")
	}
	if err != nil {
		resp.ErrorCode = protocol.Code(err)
		resp.ErrorMessage = protocol.Message(err)
		return resp
	}
	resp.EndpointType = controllers
	resp.ClusterID = n.quorum.Lineage().ClusterID
	resp.ControllerID = n.quorum.Term().Leader
	for _, node := range n.describeVoters(n.quorum.Reachable()) {
		for _, l := range node.Listeners {
			resp.Brokers = append(resp.Brokers, kmsg.DescribeClusterResponseBroker{NodeID: node.NodeID, Host: l.Host, Port: int32(l.Port)})
		}
	}
	return resp
}

// autoJoin makes this node a voter, once in each run, as controller.quorum.auto.join.enable asks.
func (n *Node) autoJoin(ctx context.Context) {
	change := controller.VoterChange{Node: n.ID()}
	if change.Directory.UnmarshalText([]byte(n.dirs[0].ID())) != nil {
		return
	}
	for ctx.Err() == nil {
		err := n.client.changeVoter(ctx, change)
		if err == nil || errors.Is(err, kerr.DuplicateVoter) || ctx.Err() != nil {
			return
		}
		n.opts.Logger.Warn("this node cannot become a voter yet", "error", err)
		sleep.For(ctx, waitNotice)
	}
}

// warnOfFounding says, once, that this node's settings are still those of a cluster of one when it has company.
func (n *Node) warnOfFounding(ctx context.Context) {
	for slices.Equal(n.quorum.Voters(), []int32{n.ID()}) {
		sleep.For(ctx, waitNotice)
		if ctx.Err() != nil {
			return
		}
	}
	n.opts.Logger.Warn("this node's settings name no other voter, so on an empty disk it would form a new cluster unless another "+
		"node called it at once; remove controller.quorum.voters, and list the voters in controller.quorum.bootstrap.servers",
		"voters", n.quorum.Others())
}
