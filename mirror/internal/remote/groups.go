package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol"
)

// groupsPerRequest keeps one answer small, and its failure that of few groups.
const groupsPerRequest = 100

// A Commit is a consumer group's offset, or a share group's start offset, in one partition.
type Commit struct {
	Group, Topic string
	Partition    int32
	Offset       int64
	Metadata     string
	// Drained says that a share group has acknowledged every record, though its start offset may not show that.
	Drained bool
}

// A CommitsQuery says which offsets to read.
type CommitsQuery struct {
	Share bool
	// Stable fails a group whose offsets an open transaction is about to change.
	Stable bool
}

// Commits returns the offsets of the consumer groups, or the share groups, that wanted picks, from all the
// source's coordinators. With an error it still returns those that it could read.
func (c *Client) Commits(ctx context.Context, q CommitsQuery, wanted func(group string) bool) ([]Commit, error) {
	groups, listErr := c.listGroups(ctx, q.Share, wanted)
	commits, err := c.CommitsOf(ctx, q, groups)
	return commits, cmp.Or(listErr, err)
}

// CommitsOf is Commits for groups that are named. One that does not exist has no offsets.
func (c *Client) CommitsOf(ctx context.Context, q CommitsQuery, groups []string) (commits []Commit, err error) {
	for chunk := range slices.Chunk(groups, groupsPerRequest) {
		ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
		req := CommitsRequest(q.Share, chunk)
		if fetch, ok := req.(*kmsg.OffsetFetchRequest); ok {
			fetch.RequireStable = q.Stable
		}
		for _, shard := range c.kafka.RequestSharded(ctx, req) {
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

func (c *Client) listGroups(ctx context.Context, share bool, wanted func(string) bool) (names []string, err error) {
	groups, err := c.ListGroups(ctx)
	for _, g := range groups {
		if (g.Type == "share") == share && wanted(g.Name) {
			names = append(names, g.Name)
		}
	}
	return distinct(names), err
}

// A Group is one of the source's.
type Group struct {
	Name string
	Type string // In lower case: classic, consumer, share or streams. It is empty before Kafka 3.8.
}

// ListGroups returns those of all the source's coordinators. With an error it still returns those that it could list.
func (c *Client) ListGroups(ctx context.Context) (groups []Group, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	for _, shard := range c.kafka.RequestSharded(ctx, kmsg.NewPtrListGroupsRequest()) {
		if resp, ok := shard.Resp.(*kmsg.ListGroupsResponse); ok && shard.Err == nil {
			shard.Err = kerr.ErrorForCode(resp.ErrorCode)
			for _, g := range resp.Groups {
				group := Group{Name: g.Group, Type: strings.ToLower(g.GroupType)}
				if g.ProtocolType == "share" {
					group.Type = "share"
				}
				groups = append(groups, group)
			}
		}
		if shard.Err != nil {
			err = errors.Join(err, fmt.Errorf("list the groups of source broker %d: %w", shard.Meta.NodeID, shard.Err))
		}
	}
	return groups, err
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
						drained := resp.Version >= 1 && p.Lag == 0
						commits = append(commits, Commit{Group: g.GroupID, Topic: t.Topic, Partition: p.Partition, Offset: p.StartOffset, Drained: drained})
					}
				}
			}
		}
	}
	return commits, first
}

// MayHideGroups reports whether the source says that the mirror lacks DESCRIBE on its cluster. It then lists only the groups on
// which the mirror has DESCRIBE, and gives no sign of the others.
func (c *Client) MayHideGroups(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	req := kmsg.NewPtrDescribeClusterRequest()
	req.IncludeClusterAuthorizedOperations = true
	resp, err := request[*kmsg.DescribeClusterResponse](ctx, c.kafka, req)
	if err != nil { // Before Kafka 2.8 there is no such request, but ACLs need the same grant.
		acls, err := request[*kmsg.DescribeACLsResponse](ctx, c.kafka, &kmsg.DescribeACLsRequest{
			ResourceType: kmsg.ACLResourceTypeCluster, ResourcePatternType: kmsg.ACLResourcePatternTypeAny,
			Operation: kmsg.ACLOperationAny, PermissionType: kmsg.ACLPermissionTypeAny,
		})
		return err == nil && acls.ErrorCode == kerr.ClusterAuthorizationFailed.Code
	}
	return resp.ClusterAuthorizedOperations >= 0 && resp.ClusterAuthorizedOperations&(1<<kmsg.ACLOperationDescribe) == 0
}

// GroupResource is the type by which the config requests name a group.
const GroupResource kmsg.ConfigResourceType = 32

// GroupSettings returns each group's overrides. With an error it still returns those that it could read.
func (c *Client) GroupSettings(ctx context.Context, groups []string) (all map[string]map[string]string, first error) {
	const groupOverride kmsg.ConfigSource = 8
	all = map[string]map[string]string{}
	for chunk := range slices.Chunk(groups, groupsPerRequest) {
		req := kmsg.NewPtrDescribeConfigsRequest()
		for _, group := range chunk {
			req.Resources = append(req.Resources, kmsg.DescribeConfigsRequestResource{ResourceType: GroupResource, ResourceName: group})
		}
		bounded, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
		resp, err := request[*kmsg.DescribeConfigsResponse](bounded, c.kafka, req)
		cancel()
		if err != nil {
			return all, fmt.Errorf("read group settings from the source: %w", err)
		}
		for _, r := range resp.Resources {
			if err := protocol.ErrorFor(r.ErrorCode, r.ErrorMessage); err != nil {
				first = cmp.Or(first, fmt.Errorf("read the settings of group %q, which needs DESCRIBE_CONFIGS on it: %w", r.ResourceName, err))
				continue
			}
			all[r.ResourceName] = map[string]string{}
			for _, s := range r.Configs {
				if s.Value != nil && s.Source == groupOverride {
					all[r.ResourceName][s.Name] = *s.Value
				}
			}
		}
	}
	return all, first
}
