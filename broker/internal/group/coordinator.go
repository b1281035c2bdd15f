package group

import (
	"context"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/internal/settings"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// Topic is the coordinator's log.
const Topic = "__consumer_offsets"

const (
	// groupKeyType is how FindCoordinator asks for a group.
	groupKeyType = 0
	// tick is how late a timeout may be noticed.
	tick = 200 * time.Millisecond
)

// A Coordinator serves the groups whose partitions of [Topic] this broker leads, and finds the others.
type Coordinator struct {
	node    *node.Node
	env     *environment
	runtime *coord.Runtime[*shard]
}

// Attach gives a node its group coordinator.
func Attach(n *node.Node) *Coordinator {
	v := n.Config()
	c := &Coordinator{node: n}
	mayDescribe := func(who *protocol.Caller, topic string) bool {
		return n.Access().AuthorizeTopic(who, kmsg.ACLOperationDescribe, topic) == nil
	}
	c.env = newEnvironment(n.Settings(), n.Image, mayDescribe, n.Logger())
	c.runtime = coord.New(n.ForCoordinators(), coord.Options{
		Topic: Topic, Partitions: v.Offsets.Partitions, ReplicationFactor: n.InternalReplicas(Topic, "offsets.topic.replication.factor"),
		Configs: map[string]string{"segment.bytes": strconv.Itoa(v.Offsets.SegmentBytes)}, Tick: tick,
	}, func(int32) *shard { return newShard(c.env) })
	n.Coordinators[groupKeyType] = node.Coordinator{Topic: Topic, Locate: c.findCoordinator}
	n.Features["group.version"] = 1
	n.Handle(c.apis()...)
	n.Go(c.runtime.Run)
	return c
}

func (c *Coordinator) findCoordinator(ctx context.Context, who *protocol.Caller, id string) (int32, error) {
	if err := c.authorize(who, kmsg.ACLOperationDescribe, id); err != nil {
		return metadata.NoLeader, err
	}
	_, broker, err := c.runtime.Locate(ctx, id)
	return broker, err
}

// Partition gives the partition of [Topic] that holds a group, and creates the topic if there is none yet.
func (c *Coordinator) Partition(ctx context.Context, id string) (int32, error) {
	t, err := c.runtime.Topic(ctx)
	if err != nil {
		return -1, err
	}
	return coord.PartitionFor(id, len(t.Partitions)), nil
}

// Settings returns the settings in force for a group.
func (c *Coordinator) Settings(id string) settings.GroupConfig {
	return c.env.groupSettings(c.env.image(), id)
}

// apis lists the requests that the coordinator answers by itself. [Coordinator.TxnOffsetCommit] needs transactions too.
func (c *Coordinator) apis() []protocol.API {
	return []protocol.API{
		protocol.Serve(2, 10, c.offsetCommit),
		protocol.Serve(1, 10, c.offsetFetch),
		protocol.Serve(0, 9, c.joinGroup),
		protocol.Serve(0, 4, c.heartbeat),
		protocol.Serve(0, 5, c.leaveGroup),
		protocol.Serve(0, 5, c.syncGroup),
		protocol.Serve(0, 6, c.describeGroups),
		protocol.Serve(0, 5, c.listGroups),
		protocol.Serve(0, 2, c.deleteGroups),
		protocol.Serve(0, 0, c.offsetDelete),
		protocol.Serve(0, 1, c.consumerGroupHeartbeat),
		protocol.Serve(0, 1, c.consumerGroupDescribe),
		protocol.Serve(1, 1, c.shareGroupHeartbeat),
		protocol.Serve(1, 1, c.shareGroupDescribe),
		protocol.Serve(0, 1, c.describeShareOffsets),
		protocol.Serve(0, 0, c.alterShareOffsets),
		protocol.Serve(0, 0, c.deleteShareOffsets),
		shardCall.API(c.node, func(ctx context.Context, e shardRequest) ([]shardResponse, error) {
			return c.serveShardRequest(ctx, &e), nil
		}),
	}
}

func (c *Coordinator) authorize(who *protocol.Caller, op kmsg.ACLOperation, id string) error {
	return c.node.Access().Authorize(who, op, kmsg.ACLResourceTypeGroup, id)
}

// runOn takes one step on a shard, and returns once all that the step saw or wrote is committed.
func (c *Coordinator) runOn(ctx context.Context, partition int32, decide func(*shard) error) error {
	return c.runtime.Write(ctx, partition, func(s *shard) ([]coord.Record, error) { return s.step(time.Now(), decide) })
}

// run is runOn for the shard of a group.
func (c *Coordinator) run(ctx context.Context, id string, decide func(*shard) error) error {
	return c.runOn(ctx, c.runtime.Partition(id), decide)
}

// runAs is run for a caller who must be allowed an operation on the group. That comes
// first, so that a refusal does not reveal which groups exist.
func (c *Coordinator) runAs(ctx context.Context, who *protocol.Caller, op kmsg.ACLOperation, id string, decide func(*shard) error) error {
	if err := c.authorize(who, op, id); err != nil {
		return err
	}
	return c.run(ctx, id, decide)
}

// change is run for a step that may change a group in place. Its records cannot be refused afterwards without dropping
// the shard, so it is refused beforehand if the disk has no room.
func (c *Coordinator) change(ctx context.Context, id string, decide func(*shard) error) error {
	return c.run(ctx, id, c.ifRoom(id, decide))
}

// changeAs is runAs for such a step.
func (c *Coordinator) changeAs(
	ctx context.Context, who *protocol.Caller, op kmsg.ACLOperation, id string, decide func(*shard) error,
) error {
	return c.runAs(ctx, who, op, id, c.ifRoom(id, decide))
}

func (c *Coordinator) ifRoom(id string, decide func(*shard) error) func(*shard) error {
	return func(s *shard) error {
		if err := c.runtime.Room(c.runtime.Partition(id)); err != nil {
			return err
		}
		return decide(s)
	}
}
