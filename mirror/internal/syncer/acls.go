package syncer

// This file reads the source's ACLs and applies the difference. acls_diff.go decides what that is.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol"
)

// ErrExposed means that the source guards its topics with ACLs, and that this cluster would serve their copies to anyone.
var ErrExposed = errors.New("the source has ACLs, and this cluster would not enforce them")

// CheckExposure fails with ErrExposed if m must not take on topics. Listing is the source's.
func (s *Syncer) CheckExposure(ctx context.Context, m *intent.Mirror, client *remote.Client, listing remote.Listing) error {
	if len(m.Settings.ACLs) == 0 || s.host.UnguardedAddress() == "" {
		return nil
	}
	theirs, err := client.Access(ctx, listing.Brokers, s.host.Image().ClusterID)
	switch {
	case errors.Is(err, remote.ErrNoACLs):
		return nil
	case len(theirs.ACLs) > 0, errors.Is(err, kerr.ClusterAuthorizationFailed): // Only an authorizer refuses.
		return s.exposure()
	}
	return err
}

// exposure is for a source that has ACLs. It returns nil if they are enforced here, or if only this machine can connect.
func (s *Syncer) exposure() error {
	address := s.host.UnguardedAddress()
	if address == "" {
		return nil
	}
	const format = "%w: broker %d has no authorizer, so whoever connects at %s can read the copy; " +
		"set authorizer.class.name on every broker, or accept that with an empty mirror.acl.include"
	return protocol.Errorf(kerr.PolicyViolation, format, ErrExposed, s.host.ID(), address)
}

// sourceAccess reports false if there is nothing to compare: no topic follows, no ACL is wanted, or the source has no authorizer.
func (r *Round) sourceAccess(ctx context.Context) (remote.Access, bool, error) {
	if len(r.Topics) == 0 || len(r.Mirror.Settings.ACLs) == 0 {
		return remote.Access{}, false, nil
	}
	v := r.syncer.intents.View()
	theirs, err := r.client.Access(ctx, r.Listing.Brokers, v.Image.ClusterID, v.FormerSources()...)
	if errors.Is(err, remote.ErrNoACLs) {
		return theirs, false, nil
	}
	return theirs, err == nil, err
}

// CompareACLs reads the source's ACLs, and returns DiffACLs for them. A source without an authorizer has no differences.
func (r *Round) CompareACLs(ctx context.Context) (ACLDiff, error) {
	theirs, found, err := r.sourceAccess(ctx)
	if !found {
		return ACLDiff{}, err
	}
	if len(theirs.ACLs) > 0 {
		err = r.syncer.exposure()
	}
	return DiffACLs(r.syncer.intents.View(), r.Mirror, theirs, r.syncer.host.OpensUncovered()), err
}

func (r *Round) syncACLs(ctx context.Context) error {
	if err := r.rememberCopiedACLs(ctx); err != nil {
		return err
	}
	theirs, found, err := r.sourceAccess(ctx)
	if !found {
		return err
	}
	diff, err := r.applyACLs(ctx, theirs)
	if len(theirs.ACLs) > 0 {
		err = errors.Join(err, r.syncer.exposure())
	}
	if len(diff.Unenforceable) == 0 {
		return err
	}
	denials := make([]string, len(diff.Unenforceable))
	for i, acl := range diff.Unenforceable {
		denials[i] = acl.String()
	}
	const format = "%d DENY ACL(s) of the source can never match here, where a client is a User: at one IP address: %s; " +
		"deny those users by name, and leave these out of mirror.acl.include"
	return errors.Join(err, fmt.Errorf(format, len(denials), text.Some(denials)))
}

// applyACLs decides again whenever a topic has been paused or removed between its view and its changes.
func (r *Round) applyACLs(ctx context.Context, theirs remote.Access) (ACLDiff, error) {
	for {
		v := r.syncer.intents.View()
		i := slices.IndexFunc(r.Topics, func(t *intent.Topic) bool { return v.Topics[t.Name] != nil && v.Topics[t.Name].Follows() })
		if i < 0 {
			return ACLDiff{}, nil
		}
		diff := DiffACLs(v, r.Mirror, theirs, r.syncer.host.OpensUncovered())
		changes := diff.changes(v.Image, r.Mirror, v.NoFailoverSince(r.Mirror), v.TopicEntryAsIs(r.Topics[i].Name))
		if err := r.changeACLs(ctx, changes); !errors.Is(err, metadata.ErrConflict) {
			return diff, err
		}
	}
}

// rememberCopiedACLs records as shared the ACLs that an earlier release has copied. It needs no source, so it also serves a
// mirror that had failed over by then.
func (r *Round) rememberCopiedACLs(ctx context.Context) error {
	source := r.Mirror.Entry.SourceClusterID
	var changes []metadata.Change
	for acl, recorded := range r.syncer.intents.View().SharedACLs(source) {
		if !recorded {
			changes = append(changes, metadata.Change{Put: []metadata.Entry{intent.SharedACLEntry(source, acl, true)}})
		}
	}
	return r.changeACLs(ctx, changes)
}

func (r *Round) changeACLs(ctx context.Context, changes []metadata.Change) error {
	if len(changes) == 0 {
		return nil
	}
	for _, err := range r.syncer.host.Change(ctx, changes...) {
		if err != nil {
			return fmt.Errorf("store the source's ACLs: %w", err)
		}
	}
	return nil
}

// changes puts what takes access away before what gives it, since very many changes do not land all at once. An ACL and the
// memory of it change together.
func (d ACLDiff) changes(image *metadata.Image, m *intent.Mirror, require ...metadata.Entry) []metadata.Change {
	remembering := func(acl metadata.ACL, shared bool) metadata.Change {
		return metadata.Change{Require: require, Put: []metadata.Entry{intent.SharedACLEntry(m.Entry.SourceClusterID, acl, shared)}}
	}
	var taking, giving, neither []metadata.Change
	add := func(gives bool, change metadata.Change) {
		if gives {
			giving = append(giving, change)
		} else {
			taking = append(taking, change)
		}
	}
	for _, acl := range d.Missing {
		change := remembering(acl, true)
		change.CreateACL = &metadata.OwnedACL{ACL: acl, Owner: m.ACLOwner()}
		add(acl.Permission == kmsg.ACLPermissionTypeAllow, change)
	}
	for _, acl := range d.Stale {
		change := remembering(acl, false)
		change.DeleteACL = &metadata.OwnedACL{ACL: acl, Owner: image.ACLs[acl]}
		add(acl.Permission == kmsg.ACLPermissionTypeDeny, change)
	}
	for _, acl := range d.toRemember {
		neither = append(neither, remembering(acl, true))
	}
	for _, acl := range d.toForget {
		neither = append(neither, remembering(acl, false))
	}
	return slices.Concat(taking, giving, neither)
}
