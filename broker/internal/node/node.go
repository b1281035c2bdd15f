// Package node is one broker's place in its cluster: its data directories, its part in the quorum, its
// replicas, and its ways to reach the controller and other brokers. Request handlers and coordinators are
// built on it.
//
// Invariants:
//
//   - Logs are touched only after the node has registered and caught up with the metadata, never during replay.
//   - An image is published only after the replicas match it, so whoever sees that we lead can get the Lead.
//   - When ControllerClient.Change returns success, the published image holds the change.
package node

import (
	"context"
	"log/slog"
	"sync/atomic"

	"github.com/kmirror/kmirror/broker/internal/acl"
	"github.com/kmirror/kmirror/broker/internal/controller"
	"github.com/kmirror/kmirror/broker/internal/quorum"
	"github.com/kmirror/kmirror/broker/internal/quota"
	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/watch"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/budget"
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/storage"
	"github.com/kmirror/kmirror/storage/vfs"
)

// Options describe a node.
type Options struct {
	settings.Node
	Given                     map[string]string // The static settings.
	BrokerSchema, TopicSchema *props.Schema
	Endpoints                 map[string]string // Listener name to advertised address, without the controller's.
	Callable                  bool              // Whether the inter-broker listener is at an address that an earlier run may have registered.
	FS                        vfs.FS
	Store                     *quorum.Store // If nil, one is opened in the first data directory.
	Dialer                    protocol.Dialer
	Logger                    *slog.Logger
}

// A Node is a broker without its listeners and handlers.
type Node struct {
	Registry
	opts   Options
	config settings.BrokerConfig
	access *acl.Access
	memory *budget.Budget
	quotas quota.Clients

	dirs []*storage.Dir
	// storedClusterID is the cluster that the directories belonged to when they were opened, if any.
	storedClusterID string
	quorum          *quorum.Quorum
	opened          chan struct{} // Closed once quorum is set.
	// calledByStranger is set once a call from another cluster has been logged.
	calledByStranger atomic.Bool
	// reminded is set once a reminder has been logged.
	reminded   atomic.Bool
	reminders  reminders
	controller *controller.Controller // Acts only while this node leads the quorum.
	client     *ControllerClient
	growth     *growth
	peers      peers
	scrubs     scrubs
	lifecycle

	replicas *replica.Set // Set before ready is closed.

	published watch.Value[*metadata.Image] // The newest image that the replicas match.
}

// ID is the node's id.
func (n *Node) ID() int32 { return n.opts.ID }

// Logger is the broker's logger.
func (n *Node) Logger() *slog.Logger { return n.opts.Logger }

// Dialer opens the broker's outgoing connections.
func (n *Node) Dialer() protocol.Dialer { return n.opts.Dialer }

// Replicas returns the partitions on this broker. Handlers and tasks run only once there are any to return.
func (n *Node) Replicas() *replica.Set { return n.replicas }

// Memory is the budget for requests, decompression and answers.
func (n *Node) Memory() *budget.Budget { return n.memory }

// Quotas holds clients to their byte rates.
func (n *Node) Quotas() *quota.Clients { return &n.quotas }

// Dirs returns the data directories.
func (n *Node) Dirs() []*storage.Dir { return n.dirs }

// Image is the current metadata.
func (n *Node) Image() *metadata.Image { return n.published.Load() }

// Watch returns Image, and a channel that is closed when there is a newer one.
func (n *Node) Watch() (*metadata.Image, <-chan struct{}) { return n.published.Watch() }

// Access authorizes requests.
func (n *Node) Access() *acl.Access { return n.access }

// Controller asks the controller for changes, whichever node that is.
func (n *Node) Controller() *ControllerClient { return n.client }

// awaitIndex returns the first image from watch that is at index or later.
func awaitIndex(ctx context.Context, watch func() (*metadata.Image, <-chan struct{}), index uint64) (*metadata.Image, error) {
	for {
		image, newer := watch()
		if image.Index >= index {
			return image, nil
		}
		select {
		case <-newer:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// RequestContext bounds, by request.timeout.ms, work for a request that states no timeout of its own.
func (n *Node) RequestContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, n.config.Network.RequestTimeout)
}
