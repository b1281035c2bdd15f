package controller

// This file decides changes of the voters.

import (
	"context"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// A VoterChange adds or removes one voter.
type VoterChange struct {
	Node int32
	// Directory is one of the node's. It shows that the operator means this holder of the id.
	Directory protocol.UUID
	Remove    bool `json:",omitempty"`
	// ValidateOnly changes nothing, and refuses a change that is in force already. Without it, that is a success.
	ValidateOnly bool `json:",omitempty"`
	// Timeout bounds the wait for a new voter to catch up.
	Timeout time.Duration
}

// DirectoryOf is the directory id by which a node is known, or "". Either argument may be empty.
func DirectoryOf(b *metadata.Broker, v quorum.Voter) string {
	if b != nil && len(b.Dirs) > 0 {
		return b.Dirs[0]
	}
	return v.Directory
}

// check reports whether the change is still to be made.
func (c VoterChange) check(image *metadata.Image, voters map[int32]quorum.Voter) (due bool, err error) {
	b := image.Brokers[c.Node]
	v, votes := voters[c.Node]
	directory := DirectoryOf(b, v)
	// Kafka's tools show zeros for a voter whose directory they have not been told.
	meant := directory == "" || directory == c.Directory.String() || b != nil && slices.Contains(b.Dirs, c.Directory.String())
	switch {
	case votes != c.Remove && !c.ValidateOnly:
		return false, nil
	case c.Remove && !votes:
		return false, protocol.Errorf(kerr.VoterNotFound, "node %d is not a voter", c.Node)
	case c.Remove && !meant:
		return false, protocol.Errorf(kerr.VoterNotFound, "voter %d has the directory id %s, not %s", c.Node, directory, c.Directory)
	case c.Remove:
		return true, nil
	case votes:
		return false, protocol.Errorf(kerr.DuplicateVoter, "node %d is a voter already", c.Node)
	case !b.Serving():
		return false, protocol.Errorf(kerr.InvalidRequest, "node %d is not running in this cluster; start it, and wait until it is ready", c.Node)
	case !meant:
		return false, protocol.Errorf(kerr.InvalidRequest, "node %d has the directory id %s, not %s", c.Node, directory, c.Directory)
	}
	return true, nil
}

// ChangeVoter makes a change, and returns once it is committed. After NOT_CONTROLLER the outcome is unknown.
func (c *Controller) ChangeVoter(ctx context.Context, change VoterChange) error {
	// Half of the time is kept for the answer, so that the wait for copies cannot make a change seem to have failed.
	copying, cancel := context.WithTimeout(ctx, change.Timeout/2)
	defer cancel()
	if err := c.changeVoter(ctx, change); err != nil || change.Remove || change.ValidateOnly {
		return err
	}
	if err := c.shareInternalTopics(change.Node); err != nil {
		return err
	}
	c.awaitInternalCopies(copying, change.Node)
	return nil
}

func (c *Controller) changeVoter(ctx context.Context, change VoterChange) error {
	image, due, err := c.checkVoter(change)
	if !due || change.ValidateOnly {
		return err
	}
	fit := image.Brokers[change.Node]
	if !change.Remove { // Other changes go on during this wait.
		ctx, cancel := context.WithTimeout(ctx, change.Timeout)
		defer cancel()
		if err := c.quorum.AwaitFit(ctx, fit); err != nil {
			return err
		}
	}
	c.deciding.Lock()
	defer c.deciding.Unlock()
	image = c.quorum.Image()
	due, err = change.check(image, c.quorum.Reachable())
	switch {
	case !c.Active():
		return c.notController()
	case !due:
		return err
	case change.Remove:
		err = c.quorum.RemoveVoter(change.Node)
	case image.Brokers[change.Node].Epoch != fit.Epoch:
		return c.notController() // It has restarted meanwhile. The caller asks again, and it is checked again.
	default:
		err = c.quorum.AddVoter(fit)
	}
	if err == nil {
		c.opts.Logger.Info("the voters have changed", "voters", c.quorum.Voters())
	}
	return err
}

// checkVoter decides on a list of nodes that is committed, and the newest anywhere.
func (c *Controller) checkVoter(change VoterChange) (image *metadata.Image, due bool, err error) {
	c.deciding.Lock()
	defer c.deciding.Unlock()
	if !c.Active() {
		return nil, false, c.notController()
	}
	image = c.quorum.Image()
	if _, err := c.quorum.Commit(image, nil); err != nil {
		return nil, false, err
	}
	if image.Format < metadata.FormatChangingVoters {
		return nil, false, protocol.Errorf(kerr.UnsupportedVersion, "voters cannot change until every node has been upgraded")
	}
	due, err = change.check(image, c.quorum.Reachable())
	return image, due, err
}
