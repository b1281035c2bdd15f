package node

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/controller"
	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/watch"
)

// A ControllerClient finds the active controller, and sends it this node's changes and heartbeats.
type ControllerClient struct {
	ctx       context.Context // The node's.
	nodeID    int32
	config    *settings.BrokerConfig
	quorum    *quorum.Quorum
	published *watch.Value[*metadata.Image]
	// exchange reaches another node's controller, and local is this node's own.
	exchange func(ctx context.Context, address string, req kmsg.Request) (kmsg.Response, error)
	local    controllerServer
	growth   *growth

	// epoch is the broker's. It is set when the node has registered, before any change with a serial number is sent.
	epoch int64
	// lastError says why the last attempt to reach the controller failed, or is nil.
	lastError watch.Value[error]
	proposer  proposer
	ids       producerIDs
}

// controllerPause spaces the rounds of looking for the controller.
const controllerPause = 50 * time.Millisecond

// toController calls try on one voter after another until the controller has answered. try gets an empty
// address for this node. An attempt ends after its time, or when another voter is elected.
func (c *ControllerClient) toController(
	ctx context.Context, attempt time.Duration, try func(ctx context.Context, address string) error,
) error {
	for turn := 0; ; turn++ {
		term := c.quorum.Term()
		target, address := c.nextTry(term, turn)
		err := c.attempt(ctx, attempt, target, func(ctx context.Context) error { return try(ctx, address) })
		// An address that a voter once had may now be another cluster's. That cluster has no say about a member of ours.
		elsewhere := errors.Is(err, kerr.NotController) ||
			errors.Is(err, kerr.InconsistentClusterID) && address != "" && !c.quorum.Lineage().NoLog
		if _, coded := errors.AsType[*kerr.Error](err); err == nil || coded && !elsewhere {
			c.lastError.Store(nil)
			return err
		}
		if ctx.Err() != nil {
			return fmt.Errorf("no controller: %v: %w", err, ctx.Err()) //nolint:errorlint // The code is the timeout's, not the last voter's.
		}
		c.lastError.Store(err)
		pause := controllerPause
		if term.Leader == c.nodeID {
			pause = time.Millisecond // It is about to become the active controller.
		}
		select {
		case <-time.After(pause):
		case <-term.Ended:
		case <-ctx.Done():
		}
	}
}

// nextTry picks the leader, if one is known, at every other turn, and otherwise each place in turn. Its node is -1 if unknown.
func (c *ControllerClient) nextTry(term quorum.Term, turn int) (node int32, address string) {
	if term.Leader == c.nodeID {
		return c.nodeID, ""
	}
	if places := c.quorum.Addresses(term.Leader); term.Leader >= 0 && turn%2 == 0 && len(places) > 0 {
		return term.Leader, places[turn/2%len(places)]
	}
	places := c.quorum.Others()
	if len(places) == 0 || c.quorum.Alone() {
		return c.nodeID, ""
	}
	return -1, places[turn/2%len(places)]
}

func (c *ControllerClient) attempt(ctx context.Context, timeout time.Duration, target int32, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	watched := make(chan struct{})
	defer func() {
		cancel()
		<-watched
	}()
	go func(ended <-chan struct{}) {
		defer close(watched)
		for {
			select {
			case <-ended:
			case <-ctx.Done():
				return
			}
			term := c.quorum.Term()
			ended = term.Ended
			if term.Leader >= 0 && term.Leader != target {
				cancel()
			}
		}
	}(c.quorum.Term().Ended)
	return try(ctx)
}

// propose sends changes to the controller until it has answered. Only the proposer sends changes with serial
// numbers; any other must be harmless to repeat.
func (c *ControllerClient) propose(ctx context.Context, changes []metadata.Change) (index uint64, outcomes []error, err error) {
	var answer changeAnswer
	err = c.toController(ctx, c.config.Network.RequestTimeout, func(ctx context.Context, address string) (err error) {
		req := changeRequest{Lineage: c.quorum.Lineage(), Changes: changes}
		if changes[0].Serial != 0 {
			c.proposer.attempts++
			req.Attempt = controller.Attempt{Broker: c.nodeID, Epoch: c.epoch, Number: c.proposer.attempts}
		}
		if address == "" {
			answer, err = c.local.serveChange(ctx, req)
		} else {
			answer, err = changeCall.answer(c.exchange(ctx, address, changeCall.request(req)))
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

// heartbeat renews the broker's session, and reports whether it is fenced. Each voter gets attempt to answer.
func (c *ControllerClient) heartbeat(ctx context.Context, attempt time.Duration) (fenced bool, err error) {
	err = c.toController(ctx, attempt, func(ctx context.Context, address string) (err error) {
		if address == "" {
			fenced, err = c.local.controller.Heartbeat(c.nodeID, c.epoch, metadata.NewestFormat)
			c.growth.refused.Store(err == nil && c.growth.quorumIsShort())
			return err
		}
		req := &kmsg.BrokerHeartbeatRequest{BrokerID: c.nodeID, BrokerEpoch: c.epoch, CurrentMetadataOffset: int64(c.published.Load().Index)}
		putFormat(req)
		putLineage(req, c.quorum.Lineage())
		putShortTag(&req.UnknownTags, c.growth.isShort())
		answer, err := c.exchange(ctx, address, req)
		if err != nil {
			return err
		}
		resp := answer.(*kmsg.BrokerHeartbeatResponse)
		fenced = resp.IsFenced
		c.growth.refused.Store(hasShortTag(&resp.UnknownTags))
		return kerr.ErrorForCode(resp.ErrorCode)
	})
	return fenced, err
}
