package controller

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// Options are a controller's settings.
type Options struct {
	Policy
	NodeID         int32
	SessionTimeout time.Duration
	// RebalanceInterval is the time between moves to preferred leaders, or 0 for none.
	RebalanceInterval time.Duration
	Logger            *slog.Logger
}

// A Controller runs on every node, and acts while that node leads the quorum.
type Controller struct {
	opts   Options
	quorum *quorum.Quorum
	active atomic.Bool

	deciding sync.Mutex // Held from reading the image until the decision is in it.

	mu    sync.Mutex
	heard map[int32]time.Time // When each broker's session was last renewed.
}

// New returns a controller that does nothing until Run.
func New(q *quorum.Quorum, opts Options) *Controller { return &Controller{opts: opts, quorum: q} }

// Active reports whether this node is the controller.
func (c *Controller) Active() bool { return c.active.Load() }

func (c *Controller) notController() error {
	return protocol.Errorf(kerr.NotController, "node %d is not the controller", c.opts.NodeID)
}

// Run takes office whenever this node is elected, until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	for ctx.Err() == nil {
		term := c.quorum.Term()
		if term.Leader == c.opts.NodeID {
			if err := c.takeOffice(term); err != nil {
				c.opts.Logger.Debug("could not take over as controller", "error", err)
				select {
				case <-time.After(50 * time.Millisecond):
				case <-ctx.Done():
				}
				continue
			}
			c.serve(ctx, term)
			c.active.Store(false)
		}
		select {
		case <-term.Ended:
		case <-ctx.Done():
		}
	}
}

func (c *Controller) takeOffice(term quorum.Term) error {
	c.deciding.Lock()
	defer c.deciding.Unlock()
	if err := c.quorum.Barrier(); err != nil {
		return err
	}
	image := c.quorum.Image()
	heard := map[int32]time.Time{}
	for id := range image.Brokers {
		heard[id] = time.Now()
	}
	// The old controller is the one broker that we know to have been silent during the election.
	if image.Controller != c.opts.NodeID && !term.LastContact.IsZero() {
		heard[image.Controller] = later(term.LastContact, time.Now().Add(-c.opts.SessionTimeout/2))
	}
	c.mu.Lock()
	c.heard = heard
	c.mu.Unlock()

	cluster := image.Cluster
	cluster.Controller = c.opts.NodeID
	if cluster.ClusterID == "" {
		cluster.ClusterID = protocol.NewUUID().String()
		cluster.Format = metadata.NewestFormat
		// Ids far from those of any other cluster, so that no local producer is taken for a mirrored one.
		cluster.NextProducerID = 1<<40 + rand.Int64N(1<<61)
	}
	if cluster != image.Cluster {
		if _, err := c.quorum.Commit(image, []metadata.Record{{Cluster: &cluster}}); err != nil {
			return err
		}
	}
	c.active.Store(true)
	c.opts.Logger.Info("this node is the controller", "cluster", cluster.ClusterID)
	return nil
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// serve does the controller's timed work for one term.
func (c *Controller) serve(ctx context.Context, term quorum.Term) {
	ticker := time.NewTicker(min(100*time.Millisecond, c.opts.SessionTimeout/4))
	defer ticker.Stop()
	var tidied *metadata.Image
	rebalanced := time.Now()
	for {
		select {
		case <-ticker.C:
		case <-term.Ended:
			return
		case <-ctx.Done():
			return
		}
		err := c.expireSessions()
		rebalance := c.opts.RebalanceInterval > 0 && time.Since(rebalanced) >= c.opts.RebalanceInterval
		if image := c.quorum.Image(); err == nil && (rebalance || image != tidied) {
			if rebalance {
				rebalanced = time.Now()
			}
			if err = c.tidy(rebalance); err == nil {
				tidied = image
			}
		}
		if err != nil && !errors.Is(err, kerr.NotController) {
			c.opts.Logger.Error("controller cannot write to the metadata log", "error", err)
		}
	}
}

func (c *Controller) tidy(rebalance bool) error {
	c.deciding.Lock()
	defer c.deciding.Unlock()
	image := c.quorum.Image()
	if err := c.quorum.Admit(image.Brokers); err != nil {
		return err
	}
	d := c.opts.Tidy(image, rebalance)
	if len(d.Records) == 0 {
		return nil
	}
	_, err := c.commit(image, d)
	return err
}

func (c *Controller) commit(base *metadata.Image, d Decision) (uint64, error) {
	index, err := c.quorum.Commit(base, d.Records)
	if err == nil {
		for _, risk := range d.Risks {
			c.opts.Logger.Warn("records may have been lost", "partition", risk)
		}
	}
	return index, err
}

func (c *Controller) alive(id int32) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Since(c.heard[id]) < c.opts.SessionTimeout
}

func (c *Controller) renew(id int32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.heard[id] = time.Now()
}

func (c *Controller) expireSessions() error {
	var changes []metadata.Change
	for id, b := range c.quorum.Image().Brokers {
		// Our own broker needs no session: it runs if we do.
		if b.State != metadata.Fenced && id != c.opts.NodeID && !c.alive(id) {
			c.opts.Logger.Warn("fencing a broker whose heartbeats have stopped", "broker", id, "timeout", c.opts.SessionTimeout)
			changes = append(changes, metadata.Change{SetBrokerState: &metadata.SetBrokerState{Broker: id, Epoch: b.Epoch, State: metadata.Fenced}})
		}
	}
	if len(changes) == 0 {
		return nil
	}
	_, _, err := c.Propose(changes)
	return err
}

// Heartbeat renews a broker's session. It reports whether the broker must ask to become active.
func (c *Controller) Heartbeat(id int32, epoch int64) (fenced bool, err error) {
	image := c.quorum.Image()
	if !c.Active() || int64(image.Index) < epoch { // A later controller gave out that epoch.
		return false, c.notController()
	}
	b, err := (&decision{image: image}).broker(id, epoch)
	if err != nil {
		return false, err
	}
	c.renew(id)
	return !b.Serving(), nil
}

// Propose decides changes in order and commits them together. Each has its own outcome, which is in every
// image from index on. If err is set the outcomes are unknown.
func (c *Controller) Propose(changes []metadata.Change) (index uint64, outcomes []error, err error) {
	c.deciding.Lock()
	defer c.deciding.Unlock()
	if !c.Active() {
		return 0, nil, c.notController()
	}
	base := c.quorum.Image()
	draft, all := base.Draft(), Decision{}
	outcomes = make([]error, len(changes))
	for i, change := range changes {
		if outcomes[i] = c.checkSession(&draft.Image, change); outcomes[i] != nil {
			continue
		}
		var d Decision
		d, outcomes[i] = c.opts.Decide(&draft.Image, change)
		for _, r := range d.Records {
			if r.Broker != nil && r.Broker.State != metadata.Fenced {
				c.renew(r.Broker.ID)
			}
			if err := draft.Apply(r); err != nil {
				return 0, nil, err
			}
		}
		all.Records, all.Risks = append(all.Records, d.Records...), append(all.Risks, d.Risks...)
	}
	index, err = c.commit(base, all)
	return index, outcomes, err
}

// checkSession refuses a second process under a live node's id. One with the same directories is no second
// process: it holds their lock, so the first has died.
func (c *Controller) checkSession(image *metadata.Image, change metadata.Change) error {
	if r := change.Register; r != nil {
		old := image.Brokers[r.ID]
		if old != nil && old.State != metadata.Fenced && !keptDirs(old, &r.Broker) && c.alive(r.ID) {
			return protocol.Errorf(kerr.DuplicateBrokerRegistration,
				"node.id %d is in use by the running broker at %s; give this one another id", r.ID, old.PeerAddress)
		}
	}
	return nil
}
