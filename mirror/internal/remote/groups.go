package remote

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// groupsPerRequest keeps one answer small, and its failure that of few groups.
const groupsPerRequest = 100

// A Commit is a consumer group's offset, or a share group's start offset, in one partition.
type Commit struct {
	Group, Topic string
	Partition    int32
	Offset       int64
	Metadata     string
}

// Commits returns the offsets of the consumer groups, or the share groups, that wanted picks, from all the
// source's coordinators. With an error it still returns those that it could read.
func (c *Client) Commits(ctx context.Context, share bool, wanted func(group string) bool) (commits []Commit, err error) {
	groups, err := c.listGroups(ctx, share, wanted)
	for chunk := range slices.Chunk(groups, groupsPerRequest) {
		ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
		for _, shard := range c.kafka.RequestSharded(ctx, CommitsRequest(share, chunk)) {
			if shard.Err == nil {
				commits, shard.Err = AppendCommits(commits, shard.Resp, nil)
			}
			if err == nil && shard.Err != nil {
				err = fmt.Errorf("read the source's offsets: %w", shard.Err)
			}
		}
		cancel()
	}
	return commits, err
}

func (c *Client) listGroups(ctx context.Context, share bool, wanted func(string) bool) (groups []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	for _, shard := range c.kafka.RequestSharded(ctx, kmsg.NewPtrListGroupsRequest()) {
		if resp, ok := shard.Resp.(*kmsg.ListGroupsResponse); ok && shard.Err == nil {
			shard.Err = kerr.ErrorForCode(resp.ErrorCode)
			for _, g := range resp.Groups {
				if (g.GroupType == "share" || g.ProtocolType == "share") == share && wanted(g.Group) {
					groups = append(groups, g.Group)
				}
			}
		}
		if shard.Err != nil {
			err = errors.Join(err, fmt.Errorf("list the groups of source broker %d: %w", shard.Meta.NodeID, shard.Err))
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(groups))), err
}

// CommitsRequest asks for all the offsets of some groups.
func CommitsRequest(share bool, groups []string) kmsg.Request {
	consumers := kmsg.NewPtrOffsetFetchRequest()
	shares := kmsg.NewPtrDescribeShareGroupOffsetsRequest()
	for _, group := range groups {
		consumers.Groups = append(consumers.Groups, kmsg.OffsetFetchRequestGroup{Group: group, MemberEpoch: -1})
		shares.Groups = append(shares.Groups, kmsg.DescribeShareGroupOffsetsRequestGroup{GroupID: group})
	}
	if share {
		return shares
	}
	return consumers
}

// AppendCommits appends the offsets in the answer to a CommitsRequest, and returns the first error in it.
// nameOf is for an answer that gives topics by id.
func AppendCommits(commits []Commit, resp kmsg.Response, nameOf func([16]byte) string) (_ []Commit, first error) {
	sound := func(group string, code int16) bool {
		// A group or topic may be deleted between being listed and being read.
		if gone := code == kerr.GroupIDNotFound.Code || code == kerr.UnknownTopicOrPartition.Code; code != 0 && !gone && first == nil {
			first = fmt.Errorf("group %q: %w", group, kerr.ErrorForCode(code))
		}
		return code == 0
	}
	switch resp := resp.(type) {
	case *kmsg.OffsetFetchResponse:
		for _, g := range resp.Groups {
			sound(g.Group, g.ErrorCode)
			for _, t := range g.Topics {
				if t.Topic == "" && nameOf != nil {
					t.Topic = nameOf(t.TopicID)
				}
				for _, p := range t.Partitions {
					if sound(g.Group, p.ErrorCode) && p.Offset >= 0 {
						commits = append(commits, Commit{Group: g.Group, Topic: t.Topic, Partition: p.Partition, Offset: p.Offset})
						if p.Metadata != nil {
							commits[len(commits)-1].Metadata = *p.Metadata
						}
					}
				}
			}
		}
	case *kmsg.DescribeShareGroupOffsetsResponse:
		for _, g := range resp.Groups {
			sound(g.GroupID, g.ErrorCode)
			for _, t := range g.Topics {
				for _, p := range t.Partitions {
					if sound(g.GroupID, p.ErrorCode) && p.StartOffset >= 0 {
						commits = append(commits, Commit{Group: g.GroupID, Topic: t.Topic, Partition: p.Partition, Offset: p.StartOffset})
					}
				}
			}
		}
	}
	return commits, first
}
