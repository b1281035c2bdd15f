package node

import (
	"context"
	"errors"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

// A Registry is what handlers, coordinators and extensions add to a node. It is written only before Start.
type Registry struct {
	APIs            protocol.Table
	Coordinators    map[int8]Coordinator
	ConfigResources map[kmsg.ConfigResourceType]ConfigResource
	// Features are the finalized feature levels that ApiVersions reports.
	Features map[string]int16
	// Settled holds back the compaction of read-only topics. It may be nil.
	Settled replica.SettledFunc

	// givenReplicas holds the replication factor of each internal topic whose setting is given.
	givenReplicas map[string]int

	tasks []func(context.Context)
	err   error // Why Handle refused some APIs. Start returns it.
}

// A Coordinator answers FindCoordinator for one key type.
type Coordinator struct {
	// Topic is its internal topic, whose name clients cannot take.
	Topic string
	// Locate authorizes the caller, and names the broker that coordinates key.
	Locate func(ctx context.Context, who *protocol.Caller, key string) (int32, error)
}

// A ConfigResource is a kind of thing whose settings the config RPCs describe and alter.
type ConfigResource struct {
	// Schema types the settings. A Password is never described, and nor is the value of a name that it lacks.
	Schema *props.Schema
	// Source is what DescribeConfigs calls a resource's own settings.
	Source kmsg.ConfigSource
	// Authorize decides DESCRIBE_CONFIGS and ALTER_CONFIGS.
	Authorize func(who *protocol.Caller, op kmsg.ACLOperation, name string) error
	List      func() []string
	// Own returns the settings that a resource has been given.
	Own func(name string) (map[string]string, error)
	// Alter checks an edit and, unless validateOnly is set, makes it.
	Alter func(ctx context.Context, name string, edit metadata.Edit, validateOnly bool) error
}

// Handle serves APIs on the listeners for clients. Their handlers wait until the node is ready,
// unless a shortage keeps it from that.
func (n *Node) Handle(apis ...protocol.API) {
	for _, api := range apis {
		serve := api.Serve
		api.Serve = func(ctx context.Context, who *protocol.Caller, req kmsg.Request) kmsg.Response {
			select {
			case <-n.ready:
				return serve(ctx, who, req)
			default:
			}
			writable := n.quorum.Writable()
			select {
			case <-n.ready:
				return serve(ctx, who, req)
			case <-writable.Done():
				return n.cannotStart(who, req, context.Cause(writable))
			case <-ctx.Done():
				return nil
			}
		}
		n.err = errors.Join(n.err, n.APIs.Add(api))
	}
}

// Go runs a task from when the node is ready. Its context ends when the node stops, which waits for it.
func (n *Node) Go(task func(context.Context)) { n.tasks = append(n.tasks, task) }
