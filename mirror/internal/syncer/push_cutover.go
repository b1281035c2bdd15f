package syncer

// This file writes group offsets and ACLs to the target of a push, for its promotion.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/push"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/target"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
)

// PushCommits gives the groups that m selects their offsets on the target. Ends has the end of each partition, by topic. No offset is
// written beyond it, since the target would reset such a group.
func (s *Syncer) PushCommits(ctx context.Context, m *intent.Mirror, client *target.Client, ends map[string][]int64) error {
	for _, share := range []bool{false, true} {
		commits, err := s.cluster.AllCommits(ctx, share, m.Settings.Groups.Match)
		if err != nil {
			return err
		}
		slices.SortFunc(commits, compareCommits)
		byGroup := map[string][]remote.Commit{}
		for _, c := range commits {
			if int(c.Partition) < len(ends[c.Topic]) {
				c.Offset = min(c.Offset, ends[c.Topic][c.Partition])
				byGroup[c.Group] = append(byGroup[c.Group], c)
			}
		}
		groups := slices.Sorted(maps.Keys(byGroup))
		failures := make([]error, len(groups))
		push.EachTopic(groups, func(group string) {
			i, _ := slices.BinarySearch(groups, group)
			failures[i] = s.pushGroup(ctx, client, share, group, byGroup[group])
		})
		if err := cmp.Or(failures...); err != nil {
			return err
		}
	}
	return nil
}

// pushGroup also gives a share group its settings, which decide what records it gets.
func (s *Syncer) pushGroup(ctx context.Context, client *target.Client, share bool, group string, commits []remote.Commit) error {
	if !share {
		return client.Commit(ctx, group, commits)
	}
	if err := client.CommitShares(ctx, group, commits); err != nil {
		return err
	}
	return client.SetGroupSettings(ctx, group, s.host.Image().Configs[metadata.Resource{Type: remote.GroupResource, Name: group}])
}

// A TargetACLDiff is how the ACLs of a push's target must change.
type TargetACLDiff struct {
	// Missing are here and not there. Revoked are there, and were here too until they were removed.
	Missing, Revoked []metadata.ACL
}

// DiffTargetACLs compares the ACLs in v with the target's, for those that m's rules select. One that both clusters have held and
// that only one holds now has been revoked, and does not come back.
func DiffTargetACLs(v *intent.View, m *intent.Mirror, theirs []metadata.ACL) (diff TargetACLDiff) {
	shared := v.SharedACLs(m.Entry.SourceClusterID)
	onTarget := setOf(theirs)
	for acl := range v.Image.ACLs {
		if _, wasShared := shared[acl]; m.Settings.ACLs.Match(acl) && !onTarget[acl] && !wasShared {
			diff.Missing = append(diff.Missing, acl)
		}
	}
	for _, acl := range theirs {
		if _, here := v.Image.ACLs[acl]; m.Settings.ACLs.Match(acl) && !here && shared[acl] {
			diff.Revoked = append(diff.Revoked, acl)
		}
	}
	return diff
}

// CheckTargetExposure fails if this cluster has ACLs that m selects, and its target cannot take them.
func (s *Syncer) CheckTargetExposure(ctx context.Context, m *intent.Mirror, client *target.Client) error {
	_, err := s.compareTargetACLs(ctx, m, client)
	return err
}

func (s *Syncer) compareTargetACLs(ctx context.Context, m *intent.Mirror, client *target.Client) (TargetACLDiff, error) {
	v := s.intents.View()
	shared := slices.Collect(v.RememberedACLs(m.Entry.SourceClusterID))
	ours := slices.DeleteFunc(slices.Collect(maps.Keys(v.Image.ACLs)), func(acl metadata.ACL) bool { return !m.Settings.ACLs.Match(acl) })
	if len(ours) == 0 && !slices.ContainsFunc(shared, m.Settings.ACLs.Match) {
		return TargetACLDiff{}, nil
	}
	theirs, err := client.ACLs(ctx, v.Image.ClusterID)
	switch {
	case errors.Is(err, remote.ErrNoACLs) && len(ours) > 0:
		const problem = "this cluster has ACLs, and the target has no authorizer, so whoever connects there could read the topics; " +
			"give it one, or accept that with an empty mirror.acl.include"
		return TargetACLDiff{}, protocol.Errorf(kerr.PolicyViolation, problem)
	case errors.Is(err, remote.ErrNoACLs):
		return TargetACLDiff{}, nil
	}
	return DiffTargetACLs(v, m, theirs), err
}

// PushACLs makes on the target the grants and revocations of this cluster, with what takes access away first. It returns a warning
// that names what it has deleted there, or "".
func (s *Syncer) PushACLs(ctx context.Context, m *intent.Mirror, client *target.Client) (warning string, _ error) {
	diff, err := s.compareTargetACLs(ctx, m, client)
	if err != nil {
		return "", err
	}
	only := func(permission kmsg.ACLPermissionType, acls []metadata.ACL) []metadata.ACL {
		return slices.DeleteFunc(slices.Clone(acls), func(acl metadata.ACL) bool { return acl.Permission != permission })
	}
	const allow, deny = kmsg.ACLPermissionTypeAllow, kmsg.ACLPermissionTypeDeny
	for _, step := range []struct {
		apply func(context.Context, []metadata.ACL) error
		acls  []metadata.ACL
	}{
		{client.CreateACLs, only(deny, diff.Missing)},
		{client.DeleteACLs, only(allow, diff.Revoked)},
		{client.CreateACLs, only(allow, diff.Missing)},
		{client.DeleteACLs, only(deny, diff.Revoked)},
	} {
		if err := step.apply(ctx, step.acls); err != nil {
			return "", err
		}
	}
	if len(diff.Revoked) == 0 {
		return "", nil
	}
	var revoked []string
	for _, acl := range diff.Revoked {
		revoked = append(revoked, acl.String())
	}
	return fmt.Sprintf("%d ACL(s) that were removed here have been removed on the target: %s", len(revoked), text.Some(revoked)), nil
}
