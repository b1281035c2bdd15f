package group

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/coord"
	"github.com/kmirror/kmirror/broker/internal/node"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

const (
	// routeWait bounds a shardRequest. It outlasts an election or two.
	routeWait = time.Minute
	// maxRoutedCommits keeps a request between brokers, and the batch that it writes, to a few MB unless metadata is long.
	maxRoutedCommits = 5000
)

var shardCall = node.Call[shardRequest, []shardResponse]{Key: protocol.CallGroupShards, Name: "GroupShards"}

// A shardRequest is work that a broker asks of shards, wherever they are. It has one kind of work, which is safe to repeat.
type shardRequest struct {
	Shards    []int32
	Owner     string                  `json:",omitempty"`
	Commits   map[int32][]OwnedOffset `json:",omitempty"` // By shard.
	Bounds    []Bound                 `json:",omitempty"`
	Beyond    []Bound                 `json:",omitempty"` // Only asks for the producers.
	Consumers []metadata.PartitionID  `json:",omitempty"`
	Share     *shareCall              `json:",omitempty"`
	Owned     *ownedQuery             `json:",omitempty"`

	MembersOnly bool `json:",omitempty"` // Modifies Consumers.
}

// A shardResponse is one shard's answer to a shardRequest.
type shardResponse struct {
	Failure  *node.Failure `json:",omitempty"`
	Outcomes []outcome     `json:",omitempty"`
	Beyond   []int64       `json:",omitempty"` // See producersBeyond.
	Groups   []string      `json:",omitempty"`
	Owned    []Owned       `json:",omitempty"`
	State    ShareState    `json:",omitzero"`
}

type outcome struct {
	Outcome Outcome
	Failure *node.Failure `json:",omitempty"`
}

func (s *shard) serveShardRequest(e *shardRequest, index int32) (r shardResponse, err error) {
	for _, c := range e.Commits[index] {
		result, err := s.commitAsOwner(e.Owner, c)
		r.Outcomes = append(r.Outcomes, outcome{result, node.FailureOf(err)})
	}
	switch {
	case e.Bounds != nil:
		lowered := s.lower(e.Bounds, e.Owner)
		if lowered > 0 && s.noRoom != nil {
			s.records = nil // Nothing has changed in place.
			return shardResponse{}, s.noRoom
		}
		if e.Owner == "" { // What a transaction holds is no owner's.
			r.Beyond = s.producersBeyond(e.Bounds)
		}
	case e.Beyond != nil:
		r.Beyond = s.producersBeyond(e.Beyond)
	case e.Consumers != nil:
		r.Groups = s.consumers(e.Consumers, e.MembersOnly)
	case e.Owned != nil:
		r.Owned = s.owned(e.Owner, e.Owned)
	case e.Share != nil:
		r.State, err = s.serveLeader(e.Share)
	}
	return r, err
}

// serveShardRequest runs a request on shards of this broker.
func (c *Coordinator) serveShardRequest(ctx context.Context, e *shardRequest) []shardResponse {
	responses := make([]shardResponse, len(e.Shards))
	var wg sync.WaitGroup
	for i, index := range e.Shards {
		wg.Go(func() {
			responses[i].Failure = node.FailureOf(c.runOn(ctx, index, func(s *shard) (err error) {
				s.noRoom = c.roomFor(e, index)
				responses[i], err = s.serveShardRequest(e, index)
				return err
			}))
		})
	}
	wg.Wait()
	return responses
}

// roomFor fails if the disk has no room for what a request may write to a shard.
func (c *Coordinator) roomFor(e *shardRequest, index int32) error {
	switch {
	case e.Consumers != nil, e.Beyond != nil:
		return nil
	case e.Bounds != nil, e.Share != nil && !e.Share.Save:
		return c.runtime.Room(index)
	}
	var bytes int64
	for _, o := range e.Commits[index] {
		bytes += offsetRecordBytes(o.Group, o.Partition.Topic, o.Metadata)
	}
	return c.runtime.RoomForClient(index, bytes)
}

// route takes a request to the leaders of its shards, and follows those that move, until ctx ends or routeWait has passed.
func (c *Coordinator) route(ctx context.Context, e shardRequest) map[int32]shardResponse {
	ctx, cancel := context.WithTimeout(ctx, routeWait)
	defer cancel()
	return coord.Route(ctx, c.node.ForCoordinators(), coord.Request[shardResponse]{
		Topic:  Topic,
		Shards: e.Shards,
		Send: func(ctx context.Context, leader int32, shards []int32) []shardResponse {
			return c.deliver(ctx, leader, e.only(shards))
		},
		Again: func(r shardResponse) bool { return coord.IsRetriable(r.Failure.Err()) },
	})
}

// only returns the part of the request that concerns some of its shards.
func (e shardRequest) only(shards []int32) *shardRequest {
	e.Shards = shards
	e.Commits = maps.Clone(e.Commits)
	maps.DeleteFunc(e.Commits, func(index int32, _ []OwnedOffset) bool { return !slices.Contains(shards, index) })
	return &e
}

// deliver returns a response for each shard of a request that one broker leads.
func (c *Coordinator) deliver(ctx context.Context, leader int32, e *shardRequest) []shardResponse {
	if leader == c.node.ID() {
		return c.serveShardRequest(ctx, e)
	}
	responses, err := shardCall.Send(ctx, c.node, leader, *e)
	if err == nil && len(responses) != len(e.Shards) {
		err = fmt.Errorf("got %d answers to %d questions", len(responses), len(e.Shards))
	}
	if err != nil {
		err = protocol.Errorf(kerr.CoordinatorNotAvailable, "reach the group coordinator on broker %d: %w", leader, err)
		return slices.Repeat([]shardResponse{{Failure: node.FailureOf(err)}}, len(e.Shards))
	}
	return responses
}

// An OwnedResult answers an OwnedOffset. Err is set if the outcome is Failed.
type OwnedResult struct {
	Outcome Outcome
	Err     error
}

// CommitAsOwner commits offsets under an owner's name, each unless its group is active or a client has moved it.
func (c *Coordinator) CommitAsOwner(ctx context.Context, owner string, offsets []OwnedOffset) []OwnedResult {
	if len(offsets) == 0 {
		return nil
	}
	t, err := c.runtime.Topic(ctx)
	if owner == "" {
		err = errors.New("an owner needs a name")
	}
	if err != nil {
		return slices.Repeat([]OwnedResult{{Err: err}}, len(offsets))
	}
	results := make([]OwnedResult, 0, len(offsets))
	for chunk := range slices.Chunk(offsets, maxRoutedCommits) {
		commits := map[int32][]OwnedOffset{}
		for _, o := range chunk {
			index := coord.PartitionFor(o.Group, len(t.Partitions))
			commits[index] = append(commits[index], o)
		}
		responses := c.route(ctx, shardRequest{Shards: slices.Collect(maps.Keys(commits)), Owner: owner, Commits: commits})
		taken := map[int32]int{}
		for _, o := range chunk {
			index := coord.PartitionFor(o.Group, len(t.Partitions))
			result := OwnedResult{Err: responses[index].Failure.Err()}
			if result.Err == nil {
				answer := responses[index].Outcomes[taken[index]]
				result = OwnedResult{answer.Outcome, answer.Failure.Err()}
			}
			results = append(results, result)
			taken[index]++
		}
	}
	return results
}

// broadcast routes a request to all shards, of which there are none before the first group. It returns one of their errors.
func (c *Coordinator) broadcast(ctx context.Context, e shardRequest, take func(shardResponse)) (err error) {
	e.Shards = coord.AllShards(c.node.ForCoordinators(), Topic)
	for _, r := range c.route(ctx, e) {
		take(r)
		err = cmp.Or(err, r.Failure.Err())
	}
	return err
}

// Lower brings every group's offsets and share start offsets down to the bounds. Unless owner is empty, it touches only what that
// owner wrote. After an error it may have done a part. It lists, in order, the producers whose open transaction must end before its
// group is within the bounds for good.
func (c *Coordinator) Lower(ctx context.Context, owner string, bounds []Bound) ([]int64, error) {
	return c.gatherProducers(ctx, shardRequest{Owner: owner, Bounds: bounds})
}

// Holders lists, in order, the producers whose open transaction holds an offset in any of the partitions.
func (c *Coordinator) Holders(ctx context.Context, partitions []metadata.PartitionID) ([]int64, error) {
	bounds := make([]Bound, len(partitions))
	for i, p := range partitions {
		bounds[i] = Bound{Partition: p, Offset: math.MinInt64}
	}
	return c.gatherProducers(ctx, shardRequest{Beyond: bounds})
}

// gatherProducers broadcasts a request, and lists in order the producers that the shards name.
func (c *Coordinator) gatherProducers(ctx context.Context, req shardRequest) (producers []int64, err error) {
	err = c.broadcast(ctx, req, func(r shardResponse) { producers = append(producers, r.Beyond...) })
	slices.Sort(producers)
	return slices.Compact(producers), err
}

// Owned lists the offsets, or share start offsets, that an owner has written in some topics, which must be in order.
func (c *Coordinator) Owned(ctx context.Context, owner string, topics []string, share bool) (owned []Owned, err error) {
	req := shardRequest{Owner: owner, Owned: &ownedQuery{Topics: topics, Share: share}}
	err = c.broadcast(ctx, req, func(r shardResponse) { owned = append(owned, r.Owned...) })
	return owned, err
}

// Consumers lists, in order, the groups whose members read any of the partitions. Unless membersOnly is set, it adds those that have
// an offset for one in an open transaction.
func (c *Coordinator) Consumers(ctx context.Context, partitions []metadata.PartitionID, membersOnly bool) (groups []string, err error) {
	req := shardRequest{Consumers: partitions, MembersOnly: membersOnly}
	err = c.broadcast(ctx, req, func(r shardResponse) { groups = append(groups, r.Groups...) })
	slices.Sort(groups)
	return groups, err
}

// LoadShare returns a share group's state in a partition for its leader, and fences earlier leaders.
func (c *Coordinator) LoadShare(ctx context.Context, id string, p metadata.PartitionID, leaderEpoch int32) (ShareState, error) {
	return c.callShare(ctx, &shareCall{Group: id, Partition: p, State: ShareState{LeaderEpoch: leaderEpoch}})
}

// SaveShare stores a later form of what LoadShare returned. It fails with FENCED_STATE_EPOCH if someone else has set the state since.
func (c *Coordinator) SaveShare(ctx context.Context, id string, p metadata.PartitionID, state ShareState) error {
	_, err := c.callShare(ctx, &shareCall{Group: id, Partition: p, Save: true, State: state})
	return err
}

func (c *Coordinator) callShare(ctx context.Context, call *shareCall) (ShareState, error) {
	index := c.runtime.Partition(call.Group)
	if index < 0 {
		return ShareState{}, notFound(call.Group)
	}
	r := c.route(ctx, shardRequest{Shards: []int32{index}, Share: call})[index]
	return r.State, r.Failure.Err()
}
