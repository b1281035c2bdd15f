// Package acl decides what a caller may do, by the ACLs in the metadata and Kafka's rules: a matching DENY
// wins, and otherwise a matching ALLOW is needed.
//
// Invariants:
//
//   - A decision depends only on the image that it is given, so a change of ACLs holds from the next request on.
//   - Until a node has metadata, only super users are allowed anything.
//   - A check looks only at the ACLs that cover its resource.
package acl

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// ClusterName is the name of the one cluster resource.
const ClusterName = "kafka-cluster"

// An Authorizer applies ACLs. A nil one allows everything, as a Kafka broker with no authorizer.class.name does.
type Authorizer struct {
	SuperUsers []string
	// AllowUncovered opens to everyone a resource that no ACL covers.
	AllowUncovered bool

	index    atomic.Pointer[index]
	indexing sync.Mutex
}

// Check returns the error, with the resource type's own code, if who may not do op.
func (a *Authorizer) Check(
	image *metadata.Image, who *protocol.Caller, op kmsg.ACLOperation, kind kmsg.ACLResourceType, name string,
) error {
	if a == nil || who.Self || slices.Contains(a.SuperUsers, who.Principal) {
		return nil
	}
	// An image with no record says nothing of ACLs, so until a node has joined its cluster it trusts only super users.
	if image.Index == 0 {
		return protocol.Errorf(kerr.ClusterAuthorizationFailed, "%s is not in super.users, as the principal of every node must be", who.Principal)
	}
	if a.allows(a.indexOf(image), who, op, kind, name) {
		return nil
	}
	code := kerr.ClusterAuthorizationFailed
	switch kind {
	case kmsg.ACLResourceTypeTopic:
		code = kerr.TopicAuthorizationFailed
	case kmsg.ACLResourceTypeGroup:
		code = kerr.GroupAuthorizationFailed
	case kmsg.ACLResourceTypeTransactionalId:
		code = kerr.TransactionalIDAuthorizationFailed
	}
	return protocol.Errorf(code, "%s lacks %s on %s %.300q", who.Principal, op, kind, name)
}

func (a *Authorizer) allows(x *index, who *protocol.Caller, op kmsg.ACLOperation, kind kmsg.ACLResourceType, name string) bool {
	covered := false
	allowed := false
	for acl := range x.covering(kind, name) {
		covered = true
		if !applies(acl, who, op) {
			continue
		}
		if allowed = acl.Permission == kmsg.ACLPermissionTypeAllow; !allowed {
			break
		}
	}
	return allowed || !covered && a.AllowUncovered
}

// AllowsSome reports whether there could be a resource of a kind on which who may do op.
func (a *Authorizer) AllowsSome(image *metadata.Image, who *protocol.Caller, op kmsg.ACLOperation, kind kmsg.ACLResourceType) bool {
	const unnamed = "\x00" // Only a wildcard, or nothing, covers it.
	if a.Check(image, who, op, kind, unnamed) == nil {
		return true
	}
	x := a.indexOf(image)
	for p := range x.patterns {
		if p.kind == kind && (a.allows(x, who, op, kind, p.name) || p.prefixed && a.allows(x, who, op, kind, p.name+unnamed)) {
			return true
		}
	}
	return false
}

func applies(acl *metadata.ACL, who *protocol.Caller, op kmsg.ACLOperation) bool {
	if acl.Principal != who.Principal && acl.Principal != "User:*" || acl.Host != who.Host && acl.Host != "*" {
		return false
	}
	// Being allowed to use or change something implies being allowed to see it. A DENY implies nothing.
	implied := false
	switch acl.Operation {
	case kmsg.ACLOperationRead, kmsg.ACLOperationWrite, kmsg.ACLOperationDelete, kmsg.ACLOperationAlter:
		implied = op == kmsg.ACLOperationDescribe
	case kmsg.ACLOperationAlterConfigs:
		implied = op == kmsg.ACLOperationDescribeConfigs
	}
	return acl.Operation == op || acl.Operation == kmsg.ACLOperationAll || implied && acl.Permission == kmsg.ACLPermissionTypeAllow
}
