package cluster

// This file has the two calls that concern a mirror's plan: from its sync broker for a mark, and to it for a failover.

import (
	"context"
	"maps"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

var (
	markCall     = broker.Call[consistency.Call, consistency.Answer]{Key: protocol.CallMark, Name: "Mark", Shared: true}
	failOverCall = broker.Call[FailOverQuery, FailOverAnswer]{Key: protocol.CallFailOver, Name: "FailOver"}
)

// followerPatience is how long a mark waits for a broker that leads none of its partitions, once the leaders have answered.
const followerPatience = 100 * time.Millisecond

// MarkAPI serves the call Mark.
func MarkAPI(host *broker.Host, serve func(context.Context, consistency.Call) (consistency.Answer, error)) protocol.API {
	return markCall.API(host, serve)
}

// A Placement says which brokers hold the partitions of a mirror that follow the source, in one view.
type Placement struct {
	// Index is that of the view's image. The view itself is not kept, or each of many mirrors would keep another.
	Index uint64

	topics     []*intent.Topic
	leaders    brokerSet
	followers  brokerSet // Those that serve, and lead none.
	leaderless bool      // Some partition is.
}

// PlacementOf goes through all of the mirror's partitions.
func PlacementOf(v *intent.View, mirror string) Placement {
	topics := v.Following(mirror)
	placed := Placement{Index: v.Image.Index, topics: topics, leaders: leadersOf(topics), followers: brokerSet{}}
	for _, t := range placed.topics {
		for _, p := range t.Partitions {
			placed.leaderless = placed.leaderless || p.Leader < 0
			for _, id := range p.Replicas {
				if id != p.Leader && !placed.leaders[id] && v.Image.Brokers[id].Serving() {
					placed.followers[id] = true
				}
			}
		}
	}
	return placed
}

// CallMark joins the leaders' answers. The partitions that have no leader, or whose leader does not answer, are Behind. It calls
// followers too, which need the floor for their compaction.
func (c *Client) CallMark(ctx context.Context, placed Placement, call consistency.Call) consistency.Answer {
	askingFollowers, cancel := context.WithCancel(ctx)
	defer cancel()
	followersDone := make(chan struct{})
	go func() {
		defer close(followersDone)
		ask := func(id int32) (consistency.Answer, error) { return markCall.Send(askingFollowers, c.host, id, call) }
		askAll(placed.followers, ask, func(int32, consistency.Answer, error) {})
	}()

	all := consistency.Answer{Behind: map[string][]int32{}, Gone: map[string]bool{}}
	answered := brokerSet{}
	ask := func(id int32) (consistency.Answer, error) { return markCall.Send(ctx, c.host, id, call) }
	askAll(placed.leaders, ask, func(id int32, answer consistency.Answer, err error) {
		if err != nil {
			return
		}
		answered[id] = true
		if all.Reports == nil {
			all.Reports = answer.Reports
		} else {
			all.Reports = append(all.Reports, answer.Reports...)
		}
		all.Waiting = all.Waiting || answer.Waiting
		maps.Copy(all.Gone, answer.Gone)
		for topic, indexes := range answer.Behind {
			all.Behind[topic] = append(all.Behind[topic], indexes...)
		}
	})
	if placed.leaderless || len(answered) < len(placed.leaders) {
		for _, t := range placed.topics {
			for i, p := range t.Partitions {
				if !answered[p.Leader] {
					all.Behind[t.Name] = append(all.Behind[t.Name], int32(i))
				}
			}
		}
	}
	impatient := time.AfterFunc(followerPatience, cancel)
	defer impatient.Stop()
	<-followersDone
	return all
}

// A FailOverQuery asks a mirror's sync broker to remove Topics from it, each with its part of the plan.
type FailOverQuery struct {
	Mirror        string
	Topics        []string
	DryRun        bool
	Drill         bool `json:",omitempty"` // The dry run is to be as fresh as a failover, and to give the groups' offsets.
	TimeoutMillis int32
}

// A FailOverAnswer says what the sync broker has recorded or, in a dry run, would.
type FailOverAnswer struct {
	Failures map[string]mirrormsg.Status        `json:",omitempty"` // By topic.
	Plans    map[string]*lifecycle.Plan         `json:",omitempty"` // By topic, in a dry run.
	Offsets  map[string][]mirrormsg.GroupOffset `json:",omitempty"` // By topic, for a drill.
	Warnings []string                           `json:",omitempty"`
}

// FailOverAPI serves the call FailOver.
func FailOverAPI(host *broker.Host, serve func(context.Context, FailOverQuery) (FailOverAnswer, error)) protocol.API {
	return failOverCall.API(host, serve)
}

// FailOver makes that call on a broker. It can be repeated.
func (c *Client) FailOver(ctx context.Context, syncBroker int32, q FailOverQuery) (FailOverAnswer, error) {
	return failOverCall.Send(ctx, c.host, syncBroker, q)
}
