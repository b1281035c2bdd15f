package node

// This file serves the requests that reach a controller.

import (
	"context"
	"encoding/json"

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
	quorum.Lineage
	Attempt controller.Attempt `json:",omitzero"`
	Changes []metadata.Change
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

// admit refuses a caller of another lineage. Only an active controller can check that, and nothing may skip the check. Propose
// would wait for a controller that is becoming active, and a broker of another cluster that registered would lose all its logs as strays.
func (s controllerServer) admit(caller quorum.Lineage) error {
	s.quorum.Called(caller, nil) // A broker that does not vote makes no other call.
	if !s.controller.Active() {
		return protocol.Errorf(kerr.NotController, "node %d is not the controller", s.nodeID)
	}
	ours := s.quorum.Lineage()
	ours.ClusterID = s.quorum.Image().ClusterID // Not what our directories claim.
	return ours.Check(caller)
}

func (s controllerServer) serveChange(_ context.Context, req changeRequest) (answer changeAnswer, err error) {
	if err := s.admit(req.Lineage); err != nil {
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
	if caller, said := lineageOf(req); err == nil && said {
		err = s.admit(caller)
	}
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
	return append(n.quorumAPIs(),
		changeCall.API(n, local.serveChange), votersCall.API(n, local.serveVoters), n.StandingAPI(), n.RaftAPI(),
		protocol.Serve(0, 1, local.serveHeartbeat), protocol.Serve(1, 2, n.describeControllers))
}

// lineageTag is the tagged field of a heartbeat that holds the JSON of its sender's lineage.
const lineageTag = formatTag + 2

func putLineage(req *kmsg.BrokerHeartbeatRequest, l quorum.Lineage) {
	data, _ := json.Marshal(l) // It is plain data.
	req.UnknownTags.Set(lineageTag, data)
}

func lineageOf(req *kmsg.BrokerHeartbeatRequest) (l quorum.Lineage, said bool) {
	req.UnknownTags.Each(func(tag uint32, value []byte) {
		said = said || tag == lineageTag && json.Unmarshal(value, &l) == nil
	})
	return l, said
}
