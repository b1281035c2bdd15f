package node

// This file is the traffic with the controller: reaching it, and serving as it.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/controller"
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

// controllerPause spaces the rounds of looking for the controller.
const controllerPause = 50 * time.Millisecond

// toController calls try on one voter after another until the controller has answered. try gets an empty
// address for this node. An attempt ends after its time, or when another voter is elected.
func (n *Node) toController(ctx context.Context, attempt time.Duration, try func(ctx context.Context, address string) error) error {
	voters := slices.Sorted(maps.Keys(n.opts.Voters))
	for turn := 0; ; turn++ {
		term := n.quorum.Term()
		target := voters[turn/2%len(voters)]
		if term.Leader >= 0 && turn%2 == 0 {
			target = term.Leader
		}
		address := n.opts.Voters[target]
		if target == n.ID() && (term.Leader == target || len(voters) == 1) {
			address = ""
		}
		err := n.attempt(ctx, attempt, target, func(ctx context.Context) error { return try(ctx, address) })
		if _, coded := errors.AsType[*kerr.Error](err); err == nil || coded && !errors.Is(err, kerr.NotController) {
			n.peers.setControllerError(nil)
			return err
		} else if ctx.Err() != nil {
			return fmt.Errorf("no controller: %v: %w", err, ctx.Err()) //nolint:errorlint // The code is the timeout's, not the last voter's.
		}
		n.peers.setControllerError(err)
		pause := controllerPause
		if term.Leader == n.ID() {
			pause = time.Millisecond // It is about to take office.
		}
		select {
		case <-time.After(pause):
		case <-term.Ended:
		case <-ctx.Done():
		}
	}
}

func (n *Node) attempt(ctx context.Context, timeout time.Duration, target int32, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	watched := make(chan struct{})
	defer func() { cancel(); <-watched }()
	go func(ended <-chan struct{}) {
		defer close(watched)
		for {
			select {
			case <-ended:
			case <-ctx.Done():
				return
			}
			term := n.quorum.Term()
			if ended = term.Ended; term.Leader >= 0 && term.Leader != target {
				cancel()
			}
		}
	}(n.quorum.Term().Ended)
	return try(ctx)
}

// propose sends changes to the controller until it has answered. Only the proposer sends changes with serial
// numbers; any other must be harmless to repeat.
func (n *Node) propose(ctx context.Context, changes []metadata.Change) (index uint64, outcomes []error, err error) {
	var answer changeAnswer
	err = n.toController(ctx, n.config.Network.RequestTimeout, func(ctx context.Context, address string) (err error) {
		req := changeRequest{ClusterID: n.clusterID(), Changes: changes}
		if changes[0].Serial != 0 {
			n.proposer.attempts++
			req.Attempt = controller.Attempt{Broker: n.ID(), Epoch: n.epoch, Number: n.proposer.attempts}
		}
		if address == "" {
			answer, err = n.serveChange(ctx, req)
		} else {
			answer, err = changeCall.answer(n.exchange(ctx, address, changeCall.request(req)))
		}
		return err
	})
	if err == nil && len(answer.Outcomes) != len(changes) {
		err = fmt.Errorf("the controller answered %d of %d changes", len(answer.Outcomes), len(changes))
	}
	for _, failure := range answer.Outcomes {
		outcomes = append(outcomes, failure.Err())
	}
	return answer.Index, outcomes, err
}

// clusterID is the cluster that our data belongs to, or "" if we have none yet.
func (n *Node) clusterID() string { return cmp.Or(n.storedClusterID, n.quorum.Image().ClusterID) }

func checkCluster(theirs, ours string) error {
	if theirs != "" && ours != "" && theirs != ours {
		return protocol.Errorf(kerr.InconsistentClusterID,
			"the data in log.dirs belongs to cluster %s, but the controller's cluster is %s; check log.dirs and controller.quorum.voters, "+
				"and that the directory metadata/ in log.dirs has not been lost", theirs, ours)
	}
	return nil
}

func (n *Node) serveChange(_ context.Context, req changeRequest) (answer changeAnswer, err error) {
	// Only a controller can judge the cluster id, and no change may go on unjudged: Propose would wait for a
	// controller that is taking office, and a stranger that registers deletes all its logs as strays.
	if !n.controller.Active() {
		return answer, protocol.Errorf(kerr.NotController, "node %d is not the controller", n.ID())
	} else if err := checkCluster(req.ClusterID, n.quorum.Image().ClusterID); err != nil {
		return answer, err
	}
	var outcomes []error
	answer.Index, outcomes, err = n.controller.Propose(req.Attempt, req.Changes)
	for _, outcome := range outcomes {
		answer.Outcomes = append(answer.Outcomes, FailureOf(outcome))
	}
	return answer, err
}

func (n *Node) serveHeartbeat(_ context.Context, who *protocol.Caller, req *kmsg.BrokerHeartbeatRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.BrokerHeartbeatResponse)
	err := n.AuthorizeCluster(who, kmsg.ACLOperationClusterAction)
	if err == nil {
		resp.IsFenced, err = n.controller.Heartbeat(req.BrokerID, req.BrokerEpoch, formatOf(req))
	}
	resp.ErrorCode, resp.IsCaughtUp = protocol.Code(err), req.CurrentMetadataOffset >= req.BrokerEpoch
	return resp
}

// ControllerAPIs are what a controller listener serves.
func (n *Node) ControllerAPIs() []protocol.API {
	return []protocol.API{changeCall.API(n, n.serveChange), protocol.Serve(0, 1, n.serveHeartbeat), n.RaftAPI()}
}
