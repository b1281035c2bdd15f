package node

// This file serves the requests that reach a controller.

import (
	"context"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/acl"
	"github.com/kmirror/kmirror/broker/internal/controller"
	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// changeCall carries every change of metadata. Unlike Kafka's Envelope, its answer says which image holds the
// outcome, so the broker that forwards a request can wait until it sees the result itself.
var changeCall = Call[changeRequest, changeAnswer]{Key: protocol.CallChangeMetadata, Name: "ChangeMetadata"}

type changeRequest struct {
	ClusterID string
	Attempt   controller.Attempt `json:",omitzero"`
	Changes   []metadata.Change
}

type changeAnswer struct {
	Index    uint64
	Outcomes []*Failure
}

// A controllerServer answers for this node's controller, active or not.
type controllerServer struct {
	nodeID     int32
	controller *controller.Controller
	quorum     *quorum.Quorum
	access     *acl.Access
	growth     *growth
}

func checkCluster(theirs, ours string) error {
	if theirs != "" && ours != "" && theirs != ours {
		return protocol.Errorf(kerr.InconsistentClusterID,
			"the data in log.dirs belongs to cluster %s, but the controller's cluster is %s; check log.dirs and controller.quorum.voters, "+
				"and that the directory metadata/ in log.dirs has not been lost", theirs, ours)
	}
	return nil
}

func (s controllerServer) serveChange(_ context.Context, req changeRequest) (answer changeAnswer, err error) {
	// Only an active controller can check the cluster id, and no change may skip that check. Propose would wait for a
	// controller that is becoming active, and a broker of another cluster that registered would delete all its logs as strays.
	if !s.controller.Active() {
		return answer, protocol.Errorf(kerr.NotController, "node %d is not the controller", s.nodeID)
	}
	if err := checkCluster(req.ClusterID, s.quorum.Image().ClusterID); err != nil {
		return answer, err
	}
	var outcomes []error
	answer.Index, outcomes, err = s.controller.Propose(req.Attempt, req.Changes)
	for _, outcome := range outcomes {
		answer.Outcomes = append(answer.Outcomes, FailureOf(outcome))
	}
	return answer, err
}

func (s controllerServer) serveHeartbeat(_ context.Context, who *protocol.Caller, req *kmsg.BrokerHeartbeatRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.BrokerHeartbeatResponse)
	err := s.access.AuthorizeCluster(who, kmsg.ACLOperationClusterAction)
	if err == nil {
		resp.IsFenced, err = s.controller.Heartbeat(req.BrokerID, req.BrokerEpoch, formatOf(req))
	}
	if err == nil {
		s.growth.noteVoter(req.BrokerID, hasShortTag(&req.UnknownTags))
		putShortTag(&resp.UnknownTags, s.growth.quorumIsShort())
	}
	resp.ErrorCode = protocol.Code(err)
	resp.IsCaughtUp = req.CurrentMetadataOffset >= req.BrokerEpoch
	return resp
}

// ControllerAPIs are what a controller listener serves.
func (n *Node) ControllerAPIs() []protocol.API {
	local := n.client.local
	return []protocol.API{changeCall.API(n, local.serveChange), protocol.Serve(0, 1, local.serveHeartbeat), n.RaftAPI()}
}
