package mirror

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/aclrule"
	"github.com/kmirror/kmirror/mirror/internal/source"
)

// aclOwner names the source too, so that a later mirror of this name, from another cluster, leaves these ACLs alone.
func (m *mirror) aclOwner() string { return m.owner() + " of " + m.SourceClusterID }

func (r *round) syncACLs(ctx context.Context) error {
	missing, stale, err := r.compareACLs(ctx)
	if err != nil || len(missing)+len(stale) == 0 {
		return err
	}
	// If the topics have all failed over since the source was read, nothing may flow in.
	v, _ := r.view()
	active := slices.IndexFunc(r.topics, func(t *topic) bool { return v.topics[t.Name] != nil && v.topics[t.Name].Goal == follow })
	if active < 0 {
		return nil
	}
	changes := aclChanges(missing, stale, r.m.aclOwner(), v.entry(topicSpace, r.topics[active].Name))
	for _, err := range r.host.Change(ctx, changes...) {
		if errors.Is(err, metadata.ErrConflict) {
			return r.syncACLs(ctx) // That topic has just been paused or stopped; go by another.
		} else if err != nil {
			return fmt.Errorf("store the source's ACLs: %w", err)
		}
	}
	return nil
}

// aclChanges puts what takes access away before what gives it, since very many changes do not land all at once.
func aclChanges(missing, stale []metadata.ACL, owner string, still ...metadata.Entry) []metadata.Change {
	gives := map[bool][]metadata.Change{}
	for _, acl := range missing {
		grant := acl.Permission == kmsg.ACLPermissionTypeAllow
		gives[grant] = append(gives[grant], metadata.Change{Require: still, CreateACL: &metadata.OwnedACL{ACL: acl, Owner: owner}})
	}
	for _, acl := range stale {
		denial := acl.Permission == kmsg.ACLPermissionTypeDeny
		gives[denial] = append(gives[denial], metadata.Change{Require: still, DeleteACL: &metadata.OwnedACL{ACL: acl, Owner: owner}})
	}
	return slices.Concat(gives[false], gives[true])
}

// compareACLs returns the source's ACLs that should be here and are not, and those that this mirror has copied
// and should now remove.
func (r *round) compareACLs(ctx context.Context) (missing, stale []metadata.ACL, err error) {
	rules, _ := aclrule.Parse(r.m.settings.String("mirror.acl.include")) // Checked when it was set.
	if len(r.topics) == 0 || len(rules) == 0 {
		return nil, nil, nil
	}
	theirs, err := r.client.ACLs(ctx, r.listing.Brokers)
	if errors.Is(err, source.ErrNoACLs) {
		return nil, nil, nil
	} else if err != nil {
		return nil, nil, err
	}
	v, _ := r.view()
	all := v.topicsOf(r.m.name)
	halted := slices.DeleteFunc(slices.Clone(all), func(t *topic) bool { return t.Goal == follow })
	covers := func(acl metadata.ACL, topics []*topic, following bool) bool {
		return slices.ContainsFunc(topics, func(t *topic) bool {
			return (t.Goal == follow) == following && acl.Covers(kmsg.ACLResourceTypeTopic, t.Name)
		})
	}
	wanted := map[metadata.ACL]bool{}
	var heldOut, heldIn []metadata.ACL
	for _, acl := range theirs {
		wanted[acl] = true
		// Nothing takes access away from a topic that is paused or has failed over, and a grant reaches one
		// only if it is also for a topic that still follows.
		switch _, have := v.ACLs[acl]; {
		case have || !rules.Match(acl):
		case covers(acl, halted, false) && (acl.Permission != kmsg.ACLPermissionTypeAllow || !covers(acl, all, true)):
			heldOut = append(heldOut, acl)
		default:
			missing = append(missing, acl)
		}
	}
	for acl, owner := range v.ACLs {
		switch {
		case owner != r.m.aclOwner() || wanted[acl] || !rules.Match(acl):
		case covers(acl, halted, false):
			heldIn = append(heldIn, acl)
		default:
			stale = append(stale, acl)
		}
	}
	// Half of a change could give access that the source never gave, so the other half waits too.
	missing = slices.DeleteFunc(missing, func(grant metadata.ACL) bool {
		return slices.ContainsFunc(heldOut, func(denial metadata.ACL) bool { return narrows(denial, grant) })
	})
	stale = slices.DeleteFunc(stale, func(denial metadata.ACL) bool {
		return slices.ContainsFunc(heldIn, func(grant metadata.ACL) bool { return narrows(denial, grant) })
	})
	return missing, stale, nil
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
