package cluster

// This file has what a mirror that pushes asks of our own brokers.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/gather"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/push"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// DescribePushes is Describe for topics that are pushed.
func (c *Client) DescribePushes(ctx context.Context, pushes []*intent.Push) map[string][]mirrormsg.DescribedPartition {
	described := map[string][]mirrormsg.DescribedPartition{}
	byName := map[string]*intent.Push{}
	leaders := brokerSet{}
	for _, p := range pushes {
		described[p.Name] = make([]mirrormsg.DescribedPartition, len(p.Partitions))
		byName[p.Name] = p
		leaders.addLeaders(p.Topic)
	}
	askingLeaders, cancel := context.WithTimeout(ctx, DescribeTimeout)
	defer cancel()
	ask := func(broker int32) ([]mirrormsg.DescribedTopic, error) {
		return push.AskStatus(askingLeaders, c.host, broker, intent.PushNames(pushes))
	}
	silent := map[int32]error{}
	askAll(leaders, ask, func(broker int32, answer []mirrormsg.DescribedTopic, err error) {
		silent[broker] = err
		for _, t := range answer {
			all := described[t.Topic]
			for _, p := range t.Partitions {
				if int(p.Partition) < len(all) && byName[t.Topic].Partitions[p.Partition].Leader == p.Leader {
					all[p.Partition] = p
				}
			}
		}
	})
	askingCoordinators, cancel := context.WithTimeout(ctx, DescribeTimeout)
	defer cancel()
	gather.Each(pushes, func(p *intent.Push) { c.completePush(askingCoordinators, p, described[p.Name], silent) })
	return described
}

// completePush fills in, from __mirror_state, the partitions whose leader did not answer.
func (c *Client) completePush(ctx context.Context, p *intent.Push, partitions []mirrormsg.DescribedPartition, silent map[int32]error) {
	if !slices.ContainsFunc(partitions, func(d mirrormsg.DescribedPartition) bool { return d.State == mirrormsg.Unknown }) {
		return
	}
	found, _ := c.states.Read(ctx, p.StateKey()) // The missing leader is cause enough.
	records := map[int32]lifecycle.Record{}
	for _, r := range found {
		records[r.Partition] = r
	}
	for i, heard := range partitions {
		if heard.State != mirrormsg.Unknown {
			continue
		}
		d := push.DescribeRecord(p, int32(i), records[int32(i)], time.Now())
		if !p.Stopped() {
			d.Causes = slices.Insert(d.Causes, 0, whyLeaderless(heard, p.Partitions[i].Leader, silent))
		}
		partitions[i] = d
	}
}

// AllCommits returns the offsets here of every consumer group, or share group, that wanted picks. It fails unless every coordinator
// answers.
func (c *Client) AllCommits(ctx context.Context, share bool, wanted func(group string) bool) ([]remote.Commit, error) {
	const offsetsTopic, groupsPerRequest = "__consumer_offsets", 100
	t := c.host.Image().Topics[offsetsTopic]
	if t == nil {
		return nil, nil
	}
	coordinators := brokerSet{}
	for i, p := range t.Partitions {
		if p.Leader < 0 {
			return nil, fmt.Errorf("list the groups here: %s-%d has no leader", offsetsTopic, i)
		}
		coordinators[p.Leader] = true
	}
	var groups []string
	for broker := range coordinators {
		answer, err := c.host.Send(ctx, broker, kmsg.NewPtrListGroupsRequest())
		if err == nil {
			err = kerr.ErrorForCode(answer.(*kmsg.ListGroupsResponse).ErrorCode)
		}
		if err != nil {
			return nil, fmt.Errorf("list the groups of broker %d: %w", broker, err)
		}
		for _, g := range answer.(*kmsg.ListGroupsResponse).Groups {
			if (g.GroupType == "share") == share && wanted(g.Group) {
				groups = append(groups, g.Group)
			}
		}
	}
	if now := c.host.Image().Topics[offsetsTopic]; now != t { // A coordinator that moved may have been missed on both brokers.
		return nil, errors.New("list the groups here: their coordinators have moved meanwhile")
	}
	slices.Sort(groups)
	var commits []remote.Commit
	for chunk := range slices.Chunk(slices.Compact(groups), groupsPerRequest) {
		more, err := c.Commits(ctx, share, chunk)
		if err != nil {
			return nil, fmt.Errorf("read the groups' offsets here: %w", err)
		}
		commits = append(commits, more...)
	}
	return commits, nil
}
