package controller

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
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
	// attempts holds each broker's latest attempt here, which may have left no receipt. It is guarded by deciding.
	attempts map[int32]Attempt

	mu    sync.Mutex
	heard map[int32]time.Time // When each broker's session was last renewed.
	// readers holds what each node has said of its format in this term.
	readers map[int32]reader
}

// New returns a controller that does nothing until Run.
func New(q *quorum.Quorum, opts Options) *Controller {
	return &Controller{opts: opts, quorum: q, attempts: map[int32]Attempt{}}
}

// Active reports whether this node is the controller.
func (c *Controller) Active() bool { return c.active.Load() }

func (c *Controller) notController() error {
	return protocol.Errorf(kerr.NotController, "node %d is not the controller", c.opts.NodeID)
}

// Run makes this node the active controller whenever it is elected, until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	for ctx.Err() == nil {
		term := c.quorum.Term()
		if term.Leader == c.opts.NodeID {
			if err := c.activate(term); err != nil {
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

func (c *Controller) activate(term quorum.Term) error {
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
	c.readers = map[int32]reader{}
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
	var checked *metadata.Image // The last image for which electPending succeeded.
	var heldBackBy []int32      // As last logged.
	began := time.Now()
	rebalanced := began
	for {
		select {
		case <-ticker.C:
		case <-term.Ended:
			return
		case <-ctx.Done():
			return
		}
		err := c.expireSessions()
		if err == nil {
			var nodes []int32
			nodes, err = c.raiseFormat()
			// Until every running node has had time for a heartbeat, the list would name some for no reason.
			if len(nodes) > 0 && !slices.Equal(nodes, heldBackBy) && time.Since(began) > c.opts.SessionTimeout/2 {
				heldBackBy = nodes
				c.logHeldBack(nodes)
			}
		}
		rebalance := c.opts.RebalanceInterval > 0 && time.Since(rebalanced) >= c.opts.RebalanceInterval
		if image := c.quorum.Image(); err == nil && (rebalance || image != checked) {
			if rebalance {
				rebalanced = time.Now()
			}
			if err = c.electPending(rebalance); err == nil {
				checked = image
			}
		}
		if err != nil && !errors.Is(err, kerr.NotController) {
			c.opts.Logger.Error("controller cannot write to the metadata log", "error", err)
		}
	}
}

func (c *Controller) electPending(rebalance bool) error {
	c.deciding.Lock()
	defer c.deciding.Unlock()
	image := c.quorum.Image()
	if err := c.quorum.Admit(image); err != nil {
		return err
	}
	d := c.opts.ElectPending(image, rebalance)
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
	_, _, err := c.Propose(Attempt{}, changes)
	return err
}

// Heartbeat renews a broker's session. It reports whether the broker must ask to become active.
// format is the newest format version that the broker reads, or 0 if it does not say.
func (c *Controller) Heartbeat(id int32, epoch int64, format int) (fenced bool, err error) {
	image := c.quorum.Image()
	if !c.Active() || int64(image.Index) < epoch { // A later controller gave out that epoch.
		return false, c.notController()
	}
	b, err := (&decision{image: image}).broker(id, epoch)
	if err != nil {
		return false, err
	}
	c.renew(id)
	c.noteReader(b, format)
	return !b.Serving(), nil
}

// Propose decides changes in order and commits them together. Each has its own outcome, which is in every
// image from index on. If err is set the outcomes are unknown, and a later attempt learns them.
func (c *Controller) Propose(attempt Attempt, changes []metadata.Change) (index uint64, outcomes []error, err error) {
	c.deciding.Lock()
	defer c.deciding.Unlock()
	if !c.Active() {
		return 0, nil, c.notController()
	}
	base := c.quorum.Image()
	earlier, err := c.begin(base, attempt)
	if err != nil {
		return 0, nil, err
	}
	b := &batch{draft: base.Draft()}
	next := receipt{Attempt: attempt}
	for _, change := range changes {
		recordsBefore := len(b.Records)
		repeated, outcome := earlier.outcome(change.Serial)
		if !repeated {
			outcome = c.decide(b, change)
		}
		if b.err != nil {
			return 0, nil, b.err
		}
		if repeated || outcome == nil || len(b.Records) > recordsBefore {
			next.add(change.Serial, outcome)
		}
		outcomes = append(outcomes, outcome)
	}
	if attempt != (Attempt{}) && len(b.Records) > 0 {
		record, err := next.record()
		if err != nil {
			return 0, nil, err
		}
		b.Records = append(b.Records, record)
	}
	index, err = c.commit(base, b.Decision)
	return index, outcomes, err
}

// A batch is the decisions that go into one entry of the log.
type batch struct {
	Decision
	draft *metadata.Draft // Holds every record so far.
	err   error           // Set if a record did not follow from the draft. The batch is then void.
}

func (b *batch) add(d Decision) {
	for _, r := range d.Records {
		b.err = errors.Join(b.err, b.draft.Apply(r))
	}
	b.Records = append(b.Records, d.Records...)
	b.Risks = append(b.Risks, d.Risks...)
}

// decide adds one change to a batch, and returns its outcome.
func (c *Controller) decide(b *batch, change metadata.Change) error {
	image := &b.draft.Image
	if err := c.checkSession(image, change); err != nil {
		return err
	}
	if change.Register != nil {
		records, err := c.admit(image, change.Register)
		if err != nil {
			return err
		}
		b.add(Decision{Records: records})
	}
	d, outcome := c.opts.Decide(image, change)
	for _, r := range d.Records {
		if r.Broker != nil && r.Broker.State != metadata.Fenced {
			c.renew(r.Broker.ID)
		}
		if r.RemoveBroker != nil {
			d.Records = append(d.Records, metadata.Record{Entry: &metadata.Entry{Space: receiptSpace, Key: receiptKey(*r.RemoveBroker)}})
		}
	}
	b.add(d)
	return outcome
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
