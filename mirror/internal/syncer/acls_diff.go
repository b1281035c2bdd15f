package syncer

// This file decides which ACLs change. Its cost grows with the ACLs plus the topics, and never with their product.

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/remote"
)

// everyone is the principal that matches every user.
const everyone = "User:*"

// An ACLDiff is how the ACLs here must change.
type ACLDiff struct {
	// Missing are the source's that should be here and are not.
	Missing []metadata.ACL
	// Stale are here and should not be. A mirror has copied them, or the source has shared them with us and then removed them.
	Stale []metadata.ACL
	// Held would be Missing or Stale, but for a topic that does not follow the source.
	Held []metadata.ACL
	// LeftOut are the source's grants that would rule this cluster.
	LeftOut []metadata.ACL
	// Unenforceable are the source's denials that no client here can match. They are copied all the same.
	Unenforceable []metadata.ACL

	// toRemember and toForget change only the memory of what is shared. None of them is in Missing or Stale.
	toRemember, toForget []metadata.ACL
}

// aclFacts is what DiffACLs decides on.
type aclFacts struct {
	here map[metadata.ACL]string
	// sharedByUs is our memory of what both clusters have held, and sharedByThem the source's.
	onSource, sharedByUs, sharedByThem map[metadata.ACL]bool
	// liveOwners are the ACL owners of the mirrors that are armed, which would copy their ACLs again.
	liveOwners map[string]bool
	// following and paused are the mirror's topics.
	following, paused sortedNames
	// stopped are the applications of the topics that have failed over from this source. Reversed are those of the topics
	// that the source mirrors from us.
	stopped, reversed applications
}

// DiffACLs compares the ACLs in v with the source's, for those that m's rules select. OpensUncovered is
// allow.everyone.if.no.acl.found.
//
// The source has a say only over what belongs to the topics that follow it. What that holds back would leave half of a change,
// which could give access that the source never gave, so the other half is held back too.
func DiffACLs(v *intent.View, m *intent.Mirror, theirs remote.Access, opensUncovered bool) ACLDiff {
	f := gatherACLFacts(v, m, theirs, opensUncovered)
	rules := m.Settings.ACLs
	var diff ACLDiff
	var notCreated, notRemoved []metadata.ACL
	for _, acl := range theirs.ACLs {
		_, here := f.here[acl]
		_, remembered := f.sharedByUs[acl]
		selected := rules.Match(acl)
		switch {
		case rules.LeavesOut(acl):
			diff.LeftOut = append(diff.LeftOut, acl)
		case !selected, here && remembered:
		case here:
			diff.toRemember = append(diff.toRemember, acl)
		case f.mayCreate(acl):
			diff.Missing = append(diff.Missing, acl)
		default:
			notCreated = append(notCreated, acl)
		}
		if selected && unenforceable(acl) {
			diff.Unenforceable = append(diff.Unenforceable, acl)
		}
	}
	unwanted := map[metadata.ACL]bool{}
	ourOwner := m.ACLOwner()
	for acl, owner := range f.here {
		shared := f.sharedByThem[acl] && !f.reversed.mayUse(acl) && !f.liveOwners[owner]
		revoked := !f.onSource[acl] && rules.Match(acl) && (m.CopiedACL(owner) || shared)
		if !revoked && (owner != ourOwner || !rules.LeavesOut(acl) || selectedByAnother(v, m, acl)) {
			continue
		}
		unwanted[acl] = true
		if f.mayRemove(acl) {
			diff.Stale = append(diff.Stale, acl)
		} else {
			notRemoved = append(notRemoved, acl)
		}
	}
	for acl := range f.sharedByUs {
		if !m.CopiedACL(f.here[acl]) && !f.onSource[acl] && !unwanted[acl] {
			diff.toForget = append(diff.toForget, acl)
		}
	}
	diff.Held = slices.Concat(notCreated, notRemoved)
	diff.Missing = diff.holdBack(diff.Missing, indexACLs(notCreated, kmsg.ACLPermissionTypeDeny))
	diff.Stale = diff.holdBack(diff.Stale, indexACLs(notRemoved, kmsg.ACLPermissionTypeAllow))
	return diff
}

// selectedByAnother reports whether another mirror of m's source would copy an ACL back as soon as m had removed it.
func selectedByAnother(v *intent.View, m *intent.Mirror, acl metadata.ACL) bool {
	for name, other := range v.Mirrors {
		if other.Entry.SourceClusterID == m.Entry.SourceClusterID && !v.Disarmed(name) && other.Settings.ACLs.Match(acl) {
			return true
		}
	}
	return false
}

// holdBack moves to Held those of acls that are the other half of an ACL in held, and returns the rest.
func (d *ACLDiff) holdBack(acls []metadata.ACL, held aclIndex) (rest []metadata.ACL) {
	for _, acl := range acls {
		if held.opposes(acl) {
			d.Held = append(d.Held, acl)
		} else {
			rest = append(rest, acl)
		}
	}
	return rest
}

func gatherACLFacts(v *intent.View, m *intent.Mirror, theirs remote.Access, opensUncovered bool) *aclFacts {
	f := &aclFacts{
		here:         v.Image.ACLs,
		onSource:     setOf(theirs.ACLs),
		sharedByUs:   v.SharedACLs(m.Entry.SourceClusterID),
		sharedByThem: setOf(theirs.Shared),
		liveOwners:   map[string]bool{},
	}
	for name, other := range v.Mirrors {
		if !v.Disarmed(name) {
			f.liveOwners[other.ACLOwner()] = true
		}
	}
	var mirrored, stopped sortedNames
	for _, name := range slices.Sorted(maps.Keys(v.Topics)) {
		t := v.Topics[name]
		switch {
		case t.Entry.SourceClusterID != m.Entry.SourceClusterID:
			continue
		case t.Removed(): // Under any mirror of this source, since each copies ACLs that are not about its own topics.
			stopped = append(stopped, name)
			continue
		case t.Entry.Mirror != m.Name:
		case t.Follows():
			f.following = append(f.following, name)
		default:
			f.paused = append(f.paused, name)
		}
		mirrored = append(mirrored, name)
	}
	stopped = append(stopped, v.FailedOverWithoutMirror(m.Entry.SourceClusterID)...)
	slices.Sort(stopped)
	f.stopped = f.applicationsOf(stopped, mirrored, opensUncovered)
	f.reversed = f.applicationsOf(slices.Sorted(slices.Values(theirs.Mirrored)), mirrored, opensUncovered)
	return f
}

func setOf(acls []metadata.ACL) map[metadata.ACL]bool {
	set := make(map[metadata.ACL]bool, len(acls))
	for _, acl := range acls {
		set[acl] = true
	}
	return set
}

// mayCreate is for an ACL of the source that is not here.
func (f *aclFacts) mayCreate(acl metadata.ACL) bool {
	_, removedHere := f.sharedByUs[acl]
	switch {
	case f.stopped.mayUse(acl):
		return false
	case removedHere && f.stopped.users[acl.Principal]: // A revoked user does not return on the topics that still follow.
		return false
	case f.sharedByThem[acl] && f.reversed.mayUse(acl): // It is the source's copy of an ACL that we have removed.
		return false
	case acl.Permission == kmsg.ACLPermissionTypeAllow:
		return !f.paused.anyCoveredBy(acl) || f.following.anyCoveredBy(acl)
	}
	return !f.paused.anyCoveredBy(acl) && !f.stopped.usersHere[acl.Principal]
}

// mayRemove is for an ACL here that should not be.
func (f *aclFacts) mayRemove(acl metadata.ACL) bool {
	inUse := acl.Permission == kmsg.ACLPermissionTypeAllow && f.stopped.usersHere[acl.Principal]
	return !inUse && !f.stopped.mayUse(acl) && !f.paused.anyCoveredBy(acl)
}

// unenforceable reports whether acl is a denial that our authorizer can never apply.
func unenforceable(acl metadata.ACL) bool {
	if acl.Permission != kmsg.ACLPermissionTypeDeny {
		return false
	}
	address, err := netip.ParseAddr(acl.Host)
	knownHost := acl.Host == "*" || err == nil && address.Unmap().String() == acl.Host
	return !strings.HasPrefix(acl.Principal, "User:") || !knownHost
}

// applications are the clients of some topics for which this cluster is the primary. They are known only by their grants.
type applications struct {
	// topics are theirs, and mirrored those that this cluster still takes from the source.
	topics, mirrored sortedNames
	// users have, or have had, a grant on one of topics in either cluster. UsersHere are those who have one here now.
	// Neither has the principal that matches everyone.
	users, usersHere map[string]bool
	// mirroredUsers have, or have had, a grant on one of mirrored.
	mirroredUsers map[string]bool
	// anyone is set if a user needs no grant of its own to use one of topics.
	anyone bool
}

func (f *aclFacts) applicationsOf(topics, mirrored sortedNames, opensUncovered bool) applications {
	if len(topics) == 0 {
		return applications{}
	}
	a := applications{
		topics:        topics,
		mirrored:      mirrored,
		users:         map[string]bool{},
		usersHere:     map[string]bool{},
		mirroredUsers: map[string]bool{},
		anyone:        opensUncovered,
	}
	for acl := range f.here {
		a.note(acl, true)
	}
	for _, acls := range []map[metadata.ACL]bool{f.onSource, f.sharedByUs, f.sharedByThem} {
		for acl := range acls {
			a.note(acl, false)
		}
	}
	return a
}

func (a *applications) note(acl metadata.ACL, here bool) {
	if acl.Permission != kmsg.ACLPermissionTypeAllow {
		return
	}
	switch covers := a.topics.anyCoveredBy(acl); {
	case acl.Principal == everyone:
		a.anyone = a.anyone || covers
	case covers:
		a.users[acl.Principal] = true
		a.usersHere[acl.Principal] = a.usersHere[acl.Principal] || here
	case a.mirrored.anyCoveredBy(acl):
		a.mirroredUsers[acl.Principal] = true
	}
}

// mayUse reports whether the applications may depend on an ACL. Nothing says whose a group, a transactional id or some third topic
// is, so an ACL on one is theirs unless its principal is known to use only mirrored topics.
func (a *applications) mayUse(acl metadata.ACL) bool {
	switch {
	case len(a.topics) == 0:
		return false
	case a.topics.anyCoveredBy(acl):
		return true
	case a.mirrored.anyCoveredBy(acl):
		return false
	}
	return a.anyone || a.users[acl.Principal] || !a.mirroredUsers[acl.Principal]
}
