package syncer

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
)

// An ACLDiff is how the ACLs here must change.
type ACLDiff struct {
	// Missing are the source's that should be here and are not.
	Missing []metadata.ACL
	// Stale are those that the mirror has copied and should now remove.
	Stale []metadata.ACL
}

// DiffACLs compares the ACLs in v with the source's, for those that m's rules select.
//
// Nothing takes access away from a topic that is paused or has failed over, and a grant reaches such a topic only if it is also for
// one that still follows. What that holds back would leave half of a change, which could give access that the source never gave,
// so the other half is held back too.
func DiffACLs(v *intent.View, m *intent.Mirror, theirs []metadata.ACL) ACLDiff {
	var following, halted []*intent.Topic
	for _, t := range v.TopicsOf(m.Name) {
		if t.Follows() {
			following = append(following, t)
		} else {
			halted = append(halted, t)
		}
	}
	var diff ACLDiff
	var notCreated, notRemoved []metadata.ACL
	onSource := map[metadata.ACL]bool{}
	for _, acl := range theirs {
		onSource[acl] = true
		switch _, here := v.Image.ACLs[acl]; {
		case here || !m.Settings.ACLs.Match(acl):
		case coversAny(acl, halted) && (acl.Permission != kmsg.ACLPermissionTypeAllow || !coversAny(acl, following)):
			notCreated = append(notCreated, acl)
		default:
			diff.Missing = append(diff.Missing, acl)
		}
	}
	us := m.ACLOwner()
	for acl, owner := range v.Image.ACLs {
		switch {
		case owner != us || onSource[acl] || !m.Settings.ACLs.Match(acl):
		case coversAny(acl, halted):
			notRemoved = append(notRemoved, acl)
		default:
			diff.Stale = append(diff.Stale, acl)
		}
	}
	diff.Missing = slices.DeleteFunc(diff.Missing, func(grant metadata.ACL) bool {
		return slices.ContainsFunc(notCreated, func(denial metadata.ACL) bool { return narrows(denial, grant) })
	})
	diff.Stale = slices.DeleteFunc(diff.Stale, func(denial metadata.ACL) bool {
		return slices.ContainsFunc(notRemoved, func(grant metadata.ACL) bool { return narrows(denial, grant) })
	})
	return diff
}

func coversAny(acl metadata.ACL, topics []*intent.Topic) bool {
	return slices.ContainsFunc(topics, func(t *intent.Topic) bool { return acl.Covers(kmsg.ACLResourceTypeTopic, t.Name) })
}

// changes puts what takes access away before what gives it, since very many changes do not land all at once.
func (d ACLDiff) changes(owner string, require ...metadata.Entry) []metadata.Change {
	var taking, giving []metadata.Change
	add := func(gives bool, change metadata.Change) {
		if gives {
			giving = append(giving, change)
		} else {
			taking = append(taking, change)
		}
	}
	for _, acl := range d.Missing {
		owned := &metadata.OwnedACL{ACL: acl, Owner: owner}
		add(acl.Permission == kmsg.ACLPermissionTypeAllow, metadata.Change{Require: require, CreateACL: owned})
	}
	for _, acl := range d.Stale {
		owned := &metadata.OwnedACL{ACL: acl, Owner: owner}
		add(acl.Permission == kmsg.ACLPermissionTypeDeny, metadata.Change{Require: require, DeleteACL: owned})
	}
	return slices.Concat(taking, giving)
}

// CompareACLs reads the source's ACLs, and returns DiffACLs for them. A source without an authorizer has no differences.
func (r *Round) CompareACLs(ctx context.Context) (ACLDiff, error) {
	if len(r.Topics) == 0 || len(r.Mirror.Settings.ACLs) == 0 {
		return ACLDiff{}, nil
	}
	theirs, err := r.client.ACLs(ctx, r.Listing.Brokers)
	if errors.Is(err, remote.ErrNoACLs) {
		return ACLDiff{}, nil
	}
	if err != nil {
		return ACLDiff{}, err
	}
	return DiffACLs(r.syncer.intents.View(), r.Mirror, theirs), nil
}

func (r *Round) syncACLs(ctx context.Context) error {
	diff, err := r.CompareACLs(ctx)
	if err != nil || len(diff.Missing)+len(diff.Stale) == 0 {
		return err
	}
	// If the topics have all failed over since the source was read, nothing may flow in. So the changes require one that follows.
	v := r.syncer.intents.View()
	i := slices.IndexFunc(r.Topics, func(t *intent.Topic) bool { return v.Topics[t.Name] != nil && v.Topics[t.Name].Follows() })
	if i < 0 {
		return nil
	}
	for _, err := range r.syncer.host.Change(ctx, diff.changes(r.Mirror.ACLOwner(), v.TopicEntryAsIs(r.Topics[i].Name))...) {
		if errors.Is(err, metadata.ErrConflict) {
			return r.syncACLs(ctx) // That topic has just been paused or removed; go by another.
		}
		if err != nil {
			return fmt.Errorf("store the source's ACLs: %w", err)
		}
	}
	return nil
}

// narrows reports whether denial may take back some of what grant allows.
func narrows(denial, grant metadata.ACL) bool {
	const everyone, all = "User:*", kmsg.ACLOperationAll
	implied := denial.Operation == kmsg.ACLOperationDescribe || denial.Operation == kmsg.ACLOperationDescribeConfigs
	return denial.Permission == kmsg.ACLPermissionTypeDeny && grant.Permission == kmsg.ACLPermissionTypeAllow &&
		(denial.Principal == grant.Principal || denial.Principal == everyone || grant.Principal == everyone) &&
		(denial.Operation == grant.Operation || denial.Operation == all || grant.Operation == all || implied) &&
		(denial.Covers(grant.ResourceType, grant.ResourceName) || grant.Covers(denial.ResourceType, denial.ResourceName))
}
