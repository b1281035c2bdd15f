package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/storage"
)

// waitNotice is how often a node that cannot join says so.
const waitNotice = 5 * time.Second

// lifecycle is the state of a node's own goroutines.
type lifecycle struct {
	ctx    context.Context // Ends when the node stops or fails.
	cancel context.CancelCauseFunc
	wg     sync.WaitGroup
	ready  chan struct{} // Closed when join has succeeded.

	// stateMu is held while the node asks for a change of its own state. stopping is set under it.
	stateMu  sync.Mutex
	stopping atomic.Bool
	renewed  atomic.Pointer[time.Time] // When we sent the last heartbeat that a controller took.
	// format is the format version in force here. Only join, and after it followMetadata, use it.
	format int
}

// ErrStopped is why a node that was told to stop is done.
var ErrStopped = errors.New("the broker has been stopped")

func (l *lifecycle) init() {
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	l.ready = make(chan struct{})
}

// Ready is closed once the node has joined its cluster and opened its logs.
func (n *Node) Ready() <-chan struct{} { return n.ready }

// Context ends when the node stops or cannot go on, and its cause says which.
func (n *Node) Context() context.Context { return n.ctx }

// Stale reports whether other brokers may have been given the node's partitions without its knowing: it has been
// out of touch with the controller for too long, or there is a MetadataShortage.
func (n *Node) Stale() bool {
	at := n.renewed.Load()
	return at == nil || time.Since(*at) > n.config.Controller.SessionTimeout || n.MetadataShortage() != nil
}

// MetadataShortage is set while the node's metadata cannot advance for lack of disk space or file descriptors.
func (n *Node) MetadataShortage() error { return context.Cause(n.quorum.Writable()) }

// Start joins the cluster in the background.
func (n *Node) Start() error {
	if n.err != nil {
		return n.err
	}
	n.wg.Go(func() { n.controller.Run(n.ctx) })
	n.wg.Go(n.client.runProposer)
	n.wg.Go(func() {
		if err := n.join(); err != nil {
			n.cancel(err)
		}
	})
	return nil
}

func (n *Node) join() error {
	joined := make(chan struct{})
	defer close(joined)
	n.wg.Go(func() { n.watchQuorum(joined) })
	select {
	case <-n.quorum.Vetted():
	case <-n.ctx.Done():
	}
	if err := cmp.Or(n.quorum.Err(), context.Cause(n.ctx)); err != nil {
		return err
	}
	lost := n.lostLogs()
	image, err := n.register(lost)
	if err != nil {
		return err
	}
	n.wg.Go(n.heartbeats)
	n.keepIrreplaceable(image, lost)
	for _, dir := range n.dirs {
		dir.ForgetVanished() // The controller has acted on them.
		if identity := (storage.Identity{ClusterID: image.ClusterID, NodeID: n.ID()}); dir.Identity() != identity {
			if err := dir.SetIdentity(identity); err != nil {
				return err
			}
		}
	}
	if n.opts.ControllerAddress != "" {
		if err := n.writeMetaProperties(image.ClusterID); err != nil {
			n.opts.Logger.Warn("cannot write meta.properties, which kafka-metadata-quorum.sh add-controller reads", "error", err)
		}
	}
	n.adoptFormat(image)
	n.replicas = replica.NewSet(replica.Options{
		NodeID: n.ID(), BrokerEpoch: n.client.epoch, Dirs: n.dirs, Logger: n.opts.Logger, Config: &n.config,
		TopicConfig: n.TopicConfig, Throttles: n.throttles, Change: n.client.Change, Dial: n.dialLeader, Settled: n.Settled,
	})
	n.replicas.Apply(image)
	n.published.Store(image)
	n.wg.Go(n.followMetadata)
	n.wg.Go(func() { n.replicas.Run(n.ctx) })
	if err := n.activate(); err != nil {
		return err
	}
	n.opts.Logger.Info("broker is ready", "cluster", image.ClusterID, "listeners", n.opts.Endpoints)
	for _, task := range n.tasks {
		n.wg.Go(func() { task(n.ctx) })
	}
	close(n.ready)
	return nil
}

// activate asks the controller for the Active state. It retries for as long as the metadata log cannot be written.
func (n *Node) activate() error {
	for {
		err := n.setState(n.ctx, metadata.Active)
		if !errors.Is(err, kerr.KafkaStorageError) || n.ctx.Err() != nil {
			return err
		}
		sleep.For(n.ctx, controllerPause)
	}
}

// watchQuorum stops the node if its copy of the metadata log fails, and says why joining takes long.
func (n *Node) watchQuorum(joined <-chan struct{}) {
	notices := time.NewTicker(waitNotice)
	defer notices.Stop()
	for {
		_, newer := n.quorum.Watch()
		if err := n.quorum.Err(); err != nil {
			n.cancel(err)
		}
		select {
		case <-newer:
		case <-joined:
			joined = nil
			notices.Stop()
		case <-notices.C:
			if n.MetadataShortage() == nil && n.renewed.Load() == nil { // The quorum logs a shortage, once.
				n.opts.Logger.Warn("waiting for a controller; a majority of the voters must be running",
					"voters", n.quorum.Voters(), "error", n.client.lastError.Load())
			}
		case <-n.ctx.Done():
			return
		}
	}
}

// register registers this process with the controller, and returns an image that holds its new broker epoch.
func (n *Node) register(lost []metadata.PartitionID) (*metadata.Image, error) {
	r := &metadata.Register{CleanEpoch: n.opts.Store.CleanEpoch(), Lost: lost, Broker: metadata.Broker{
		ID: n.ID(), Incarnation: protocol.NewUUID(), Rack: n.opts.Rack, Endpoints: n.opts.Endpoints,
		PeerAddress: n.opts.Endpoints[n.opts.InterBroker], ControllerAddress: n.opts.ControllerAddress,
	}}
	r.NewestFormat = metadata.NewestFormat
	for _, dir := range n.dirs {
		r.Dirs = append(r.Dirs, dir.ID())
		if !dir.WasClean() {
			r.CleanEpoch = 0
		}
	}
	session := n.config.Controller.SessionTimeout
	var firstRefusal time.Time
	for {
		sent := time.Now()
		index, outcomes, err := n.client.propose(n.ctx, []metadata.Change{{Register: r}})
		if err == nil {
			err = outcomes[0]
		}
		if err == nil {
			image, err := awaitIndex(n.ctx, n.quorum.Watch, index)
			if err != nil {
				return nil, err
			}
			if b := image.Brokers[n.ID()]; b == nil || b.Incarnation != r.Incarnation {
				return nil, fmt.Errorf("another process has registered as node %d", n.ID())
			}
			n.client.epoch = image.Brokers[n.ID()].Epoch
			n.renewed.Store(&sent)
			return image, nil
		}
		// The holder of our id may be our own last run, on a disk that has been replaced. Its session will end.
		if firstRefusal.IsZero() {
			firstRefusal = sent
		}
		if !errors.Is(err, kerr.DuplicateBrokerRegistration) || time.Since(firstRefusal) > session*3/2 {
			return nil, err
		}
		sleep.For(n.ctx, session/10)
	}
}

// lostLogs lists the logs that have vanished from one data directory, and were not moved to another.
func (n *Node) lostLogs() (lost []metadata.PartitionID) {
	vanished := map[storage.LogID]bool{}
	for _, dir := range n.dirs {
		for _, id := range dir.Vanished() {
			vanished[id] = true
		}
	}
	for _, dir := range n.dirs {
		for _, id := range dir.List() {
			delete(vanished, id)
		}
	}
	for id := range vanished {
		lost = append(lost, metadata.PartitionID{Topic: id.Topic, LocalID: id.LocalID, Index: id.Partition})
	}
	return lost
}

// keepIrreplaceable keeps an empty log from taking the place of a lost one that neither another replica nor a mirror's
// source can refill. Such a replica stays offline.
func (n *Node) keepIrreplaceable(image *metadata.Image, lost []metadata.PartitionID) {
	for _, id := range lost {
		t, p, err := image.Partition(id.Topic, id.Index)
		if err != nil || t.LocalID != id.LocalID || p.ReadOnly || !slices.Equal(p.Replicas, []int32{n.ID()}) {
			continue
		}
		for _, dir := range n.dirs {
			dir.KeepVanished(storage.LogID{Topic: id.Topic, Partition: id.Index, LocalID: id.LocalID})
		}
	}
}

func (n *Node) followMetadata() {
	for {
		image, err := awaitIndex(n.ctx, n.quorum.Watch, n.Image().Index+1)
		if err != nil {
			return
		}
		// The partitions that this image gives to our id are meant for that other process.
		if b := image.Brokers[n.ID()]; b == nil || b.Epoch != n.client.epoch {
			n.cancel(fmt.Errorf("another process has registered as node %d, or it has been unregistered", n.ID()))
			return
		}
		n.adoptFormat(image)
		n.replicas.Apply(image)
		n.published.Store(image)
	}
}

// setState asks the controller for a state. Once the node is stopping, it no longer asks to be active.
func (n *Node) setState(ctx context.Context, state metadata.BrokerState) error {
	n.stateMu.Lock()
	defer n.stateMu.Unlock()
	if state == metadata.Active && n.stopping.Load() {
		return nil
	}
	return n.client.Change(ctx, metadata.Change{
		SetBrokerState: &metadata.SetBrokerState{Broker: n.ID(), Epoch: n.client.epoch, State: state},
	})[0]
}

func (n *Node) heartbeats() {
	session := n.config.Controller.SessionTimeout
	interval := min(n.config.Controller.HeartbeatInterval, session/3)
	for unreachable := false; n.ctx.Err() == nil; {
		sent := time.Now()
		ctx, cancel := context.WithTimeout(n.ctx, session)
		fenced, err := n.client.heartbeat(ctx, session/3)
		select {
		case <-n.ready:
			if err == nil {
				err = n.keepState(ctx, fenced)
			}
		default:
		}
		cancel()
		switch {
		case errors.Is(err, kerr.StaleBrokerEpoch), errors.Is(err, kerr.BrokerIDNotRegistered):
			n.cancel(fmt.Errorf("the controller no longer knows this process as node %d: %w", n.ID(), err))
		case errors.Is(err, quorum.ErrLeftBehind):
			n.cancel(errors.New("the cluster was recovered without this node, which is refused; its logs are kept as they are; " +
				"to rejoin as a new node, start it with an empty log.dirs"))
		case err != nil && !unreachable && n.ctx.Err() == nil:
			n.opts.Logger.Warn("no controller answers; this broker's metadata is stale", "error", err)
		case err == nil:
			n.renewed.Store(&sent)
		}
		unreachable = err != nil
		// An attempt that has run out of time is followed at once: a voter on an empty disk listens only briefly for a call.
		if time.Since(sent) < session {
			sleep.For(n.ctx, interval)
		}
	}
}

// keepState asks for the state that the node should have, after a heartbeat.
func (n *Node) keepState(ctx context.Context, fenced bool) error {
	image := n.Image()
	short := n.MetadataShortage() != nil
	switch {
	case short && len(image.Brokers) > 1:
		// This node cannot apply new metadata, so it would not notice being made a leader. It asks for the Stopping state,
		// in which the controller gives it no new leaderships and moves away those that another replica can take.
		// It calls propose because Change would wait for the new image, which this node cannot store.
		stepAside := &metadata.SetBrokerState{Broker: n.ID(), Epoch: n.client.epoch, State: metadata.Stopping}
		_, _, err := n.client.propose(ctx, []metadata.Change{{SetBrokerState: stepAside}})
		return err
	case short || n.stopping.Load():
		return nil
	case fenced:
		n.opts.Logger.Warn("the controller has fenced this broker, which asks to come back")
		return n.setState(ctx, metadata.Active)
	case image.Brokers[n.ID()].State == metadata.Stopping:
		return n.setState(ctx, metadata.Active)
	}
	return nil
}
