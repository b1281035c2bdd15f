package broker

import (
	"context"
	"log/slog"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/internal/api"
	"github.com/kmirror/kmirror/broker/internal/group"
	"github.com/kmirror/kmirror/broker/internal/monitor"
	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/internal/txn"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

// An Extension adds to one broker.
type Extension interface {
	// Settings defines the extension's own. Clients cannot set a topic setting that is not Dynamic.
	Settings() (broker, topic []props.Def)
	// Attach registers what the extension serves and runs. The broker has no metadata yet.
	Attach(*Host) error
}

// A Host is a broker as its extensions see it. Handle, Go and the Add methods are for Attach only.
// It is a coord.Broker.
type Host struct {
	monitor   *monitor.Monitor
	node      *node.Node
	groups    *group.Coordinator
	txns      *txn.Coordinator
	listeners *listeners

	reservations api.Reservations
}

type (
	// A Coordinator answers FindCoordinator for one key type.
	Coordinator = node.Coordinator
	// A ConfigResource is a kind of thing whose settings the config RPCs describe and alter.
	ConfigResource = node.ConfigResource
)

// Handle serves APIs. Their handlers are not called before the broker is ready.
func (h *Host) Handle(apis ...protocol.API) { h.node.Handle(apis...) }

// Go runs a task from when the broker is ready. Its context ends when the broker stops, which waits for it.
func (h *Host) Go(task func(context.Context)) { h.node.Go(task) }

// AddCoordinator serves a key type of FindCoordinator.
func (h *Host) AddCoordinator(keyType int8, c Coordinator) { h.node.Coordinators[keyType] = c }

// AddConfigResource serves a resource type of the config RPCs.
func (h *Host) AddConfigResource(kind kmsg.ConfigResourceType, r ConfigResource) {
	h.node.ConfigResources[kind] = r
}

// ID is the broker's node.id.
func (h *Host) ID() int32 { return h.node.ID() }

// Ready returns why the broker cannot do all its work, such as changing the metadata, or nil.
func (h *Host) Ready() error { return h.monitor.Ready() }

// Logger is the broker's logger.
func (h *Host) Logger() *slog.Logger { return h.node.Logger() }

// Dialer opens the broker's outgoing connections.
func (h *Host) Dialer() protocol.Dialer { return h.node.Dialer() }

// Settings returns the broker's settings in force now. A dynamic one changes with the image.
func (h *Host) Settings() props.Values { return h.node.Settings() }

// TopicSchema defines the settings of topics.
func (h *Host) TopicSchema() *props.Schema {
	_, topic := h.node.Schemas()
	return topic
}

// TopicSettings returns a topic's settings in force.
func (h *Host) TopicSettings(t *metadata.Topic) props.Values {
	return h.node.TopicSettings(h.Image(), t)
}

// InternalReplicas reads the replication factor of an internal topic from a broker setting. One that was
// left at its default gives -1, for which a new internal topic gets three replicas, or as many as there are voters then.
func (h *Host) InternalReplicas(topic, setting string) int {
	return h.node.InternalReplicas(topic, setting)
}

// AuthorizeCluster returns CLUSTER_AUTHORIZATION_FAILED if who may not do op on the cluster.
func (h *Host) AuthorizeCluster(who *protocol.Caller, op kmsg.ACLOperation) error {
	return h.node.Access().AuthorizeCluster(who, op)
}

// Image is the current metadata. The broker's replicas already match it.
func (h *Host) Image() *metadata.Image { return h.node.Image() }

// Watch returns Image, and a channel that is closed when there is a newer one.
func (h *Host) Watch() (*metadata.Image, <-chan struct{}) { return h.node.Watch() }

// Change asks the controller for changes, and returns the outcome of each once Image reflects it.
// It keeps trying until ctx ends; a change that then fails with REQUEST_TIMED_OUT may still happen.
func (h *Host) Change(ctx context.Context, changes ...metadata.Change) []error {
	return h.node.Controller().Change(ctx, changes...)
}

// CatchUp returns once Image holds every change that had been made, through any broker, before the call.
func (h *Host) CatchUp(ctx context.Context) error { return h.node.Controller().CatchUp(ctx) }

// Send sends a request that can be repeated to a broker, which may be this one, with this broker's authority.
// Without a deadline in ctx it has request.timeout.ms, and it ends early if that broker is fenced.
func (h *Host) Send(ctx context.Context, broker int32, req kmsg.Request) (kmsg.Response, error) {
	return h.node.Send(ctx, broker, req)
}

// Lead returns this broker's leadership of a partition, read-only or not. It is the same value throughout an epoch.
func (h *Host) Lead(topic string, partition int32) (*Lead, error) {
	lead, err := h.node.Replicas().Lead(topic, partition, replica.AnyEpoch)
	return (*Lead)(lead), err
}

// SyncAll makes every log on this broker durable. For many logs it is much faster than Lead.Sync on each,
// which afterwards has nothing left to do.
func (h *Host) SyncAll() error {
	for _, dir := range h.node.Dirs() {
		if err := dir.Sync(); err != nil {
			return err
		}
	}
	return nil
}

// CoordinatorLog implements coord.Broker.
func (h *Host) CoordinatorLog(topic string, partition int32) (coord.Log, error) {
	return h.node.ForCoordinators().CoordinatorLog(topic, partition)
}
