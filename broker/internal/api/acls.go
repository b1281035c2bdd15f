package api

// Without an authorizer these requests are refused, as in Kafka. A mirror still stores its copy of a source's ACLs,
// ready for the day that one enforces them.

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/internal/acl"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// maxACLs bounds what one request creates or deletes, as in Kafka.
const maxACLs = 10_000

// authorizeACLs decides whether who may describe or alter ACLs.
func (h *handlers) authorizeACLs(who *protocol.Caller, op kmsg.ACLOperation) error {
	if h.Config().Authorizer.Class == "" {
		return protocol.Errorf(kerr.SecurityDisabled, "the broker has no authorizer, so no ACL is enforced; set authorizer.class.name")
	}
	return h.AuthorizeCluster(who, op)
}

// createACLs serves CreateAcls v1-3.
func (h *handlers) createACLs(ctx context.Context, who *protocol.Caller, req *kmsg.CreateACLsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.CreateACLsResponse)
	resp.Results = make([]kmsg.CreateACLsResponseResult, len(req.Creations))
	refusal := cmp.Or(h.authorizeACLs(who, kmsg.ACLOperationAlter), tooManyACLs(len(req.Creations)))
	var list changeList
	for i, c := range req.Creations {
		created := metadata.ACL{
			ResourceType: c.ResourceType, ResourceName: c.ResourceName, PatternType: c.ResourcePatternType,
			Principal: c.Principal, Host: c.Host, Operation: c.Operation, Permission: c.PermissionType,
		}
		list.add(metadata.Change{CreateACL: &metadata.OwnedACL{ACL: created}}, cmp.Or(refusal, checkACL(created)), func(err error) {
			resp.Results[i] = kmsg.CreateACLsResponseResult{ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err)}
		})
	}
	h.send(ctx, 0, list)
	return resp
}

func tooManyACLs(n int) error {
	if n > maxACLs {
		return protocol.Errorf(kerr.PolicyViolation, "one request can change at most %d ACLs, not %d", maxACLs, n)
	}
	return nil
}

// lastACLOperation is Kafka's TWO_PHASE_COMMIT.
const lastACLOperation = 15

func checkACL(a metadata.ACL) error {
	problem := ""
	switch {
	case a.ResourceType <= kmsg.ACLResourceTypeAny || a.ResourceType > kmsg.ACLResourceTypeUser:
		problem = "a definite resource type"
	case a.PatternType != kmsg.ACLResourcePatternTypeLiteral && a.PatternType != kmsg.ACLResourcePatternTypePrefixed:
		problem = "the pattern type LITERAL or PREFIXED"
	case a.Operation <= kmsg.ACLOperationAny || a.Operation > lastACLOperation:
		problem = "a definite operation"
	case a.Permission != kmsg.ACLPermissionTypeAllow && a.Permission != kmsg.ACLPermissionTypeDeny:
		problem = "the permission ALLOW or DENY"
	case a.ResourceName == "" || a.ResourceType == kmsg.ACLResourceTypeCluster && a.ResourceName != acl.ClusterName:
		problem = "a resource name, which for the cluster is " + acl.ClusterName
	case !strings.Contains(a.Principal, ":"):
		problem = "a principal such as User:alice"
	default:
		return nil
	}
	return protocol.Errorf(kerr.InvalidRequest, "an ACL needs %s", problem)
}

// matchingACLs returns, in a fixed order, the ACLs that a filter picks.
func matchingACLs(image *metadata.Image, f kmsg.DeleteACLsRequestFilter) (found []metadata.ACL, err error) {
	if f.ResourceType == 0 || f.ResourcePatternType == 0 || f.Operation == 0 || f.PermissionType == 0 {
		return nil, protocol.Errorf(kerr.InvalidRequest, "an ACL filter has a field set to UNKNOWN; use ANY")
	}
	is := func(want *string, have string) bool { return want == nil || *want == have }
	for a := range image.ACLs {
		named := is(f.ResourceName, a.ResourceName) &&
			(f.ResourcePatternType == kmsg.ACLResourcePatternTypeAny || f.ResourcePatternType == a.PatternType)
		if f.ResourcePatternType == kmsg.ACLResourcePatternTypeMatch {
			named = f.ResourceName == nil || a.Covers(a.ResourceType, *f.ResourceName)
		}
		if named && is(f.Principal, a.Principal) && is(f.Host, a.Host) &&
			(f.ResourceType == kmsg.ACLResourceTypeAny || f.ResourceType == a.ResourceType) &&
			(f.Operation == kmsg.ACLOperationAny || f.Operation == a.Operation) &&
			(f.PermissionType == kmsg.ACLPermissionTypeAny || f.PermissionType == a.Permission) {
			found = append(found, a)
		}
	}
	slices.SortFunc(found, func(a, b metadata.ACL) int {
		return cmp.Or(compareResources(a, b), cmp.Compare(a.Principal, b.Principal), cmp.Compare(a.Host, b.Host),
			cmp.Compare(a.Operation, b.Operation), cmp.Compare(a.Permission, b.Permission))
	})
	return found, nil
}

func compareResources(a, b metadata.ACL) int {
	return cmp.Or(cmp.Compare(a.ResourceType, b.ResourceType), cmp.Compare(a.ResourceName, b.ResourceName),
		cmp.Compare(a.PatternType, b.PatternType))
}

// describeACLs serves DescribeAcls v1-3.
func (h *handlers) describeACLs(_ context.Context, who *protocol.Caller, req *kmsg.DescribeACLsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.DescribeACLsResponse)
	var found []metadata.ACL
	err := h.authorizeACLs(who, kmsg.ACLOperationDescribe)
	if err == nil {
		found, err = matchingACLs(h.Image(), kmsg.DeleteACLsRequestFilter{
			ResourceType: req.ResourceType, ResourceName: req.ResourceName, ResourcePatternType: req.ResourcePatternType,
			Principal: req.Principal, Host: req.Host, Operation: req.Operation, PermissionType: req.PermissionType,
		})
	}
	resp.ErrorCode = protocol.Code(err)
	resp.ErrorMessage = protocol.Message(err)
	for i, a := range found {
		if i == 0 || compareResources(found[i-1], a) != 0 {
			resp.Resources = append(resp.Resources,
				kmsg.DescribeACLsResponseResource{ResourceType: a.ResourceType, ResourceName: a.ResourceName, ResourcePatternType: a.PatternType})
		}
		r := &resp.Resources[len(resp.Resources)-1]
		r.ACLs = append(r.ACLs, kmsg.DescribeACLsResponseResourceACL{
			Principal: a.Principal, Host: a.Host, Operation: a.Operation, PermissionType: a.Permission,
		})
	}
	return resp
}

// deleteACLs serves DeleteAcls v1-3. It deletes what matched when the request arrived, and leaves out of its
// answer what another request deleted first.
func (h *handlers) deleteACLs(ctx context.Context, who *protocol.Caller, req *kmsg.DeleteACLsRequest) kmsg.Response {
	ctx, cancel := h.RequestContext(ctx)
	defer cancel()
	resp := req.ResponseKind().(*kmsg.DeleteACLsResponse)
	resp.Results = make([]kmsg.DeleteACLsResponseResult, len(req.Filters))
	refusal := h.authorizeACLs(who, kmsg.ACLOperationAlter)
	if refusal == nil {
		refusal = h.Controller().CatchUp(ctx) // A grant that was just made through another broker must not escape its revocation.
	}
	image := h.Image()
	matches := make([][]metadata.ACL, len(req.Filters))
	matchCount := 0
	outcomes := map[metadata.ACL]error{}
	var list changeList
	for i, filter := range req.Filters {
		var found []metadata.ACL
		err := refusal
		if err == nil { // Each filter costs a pass over all ACLs.
			found, err = matchingACLs(image, filter)
		}
		if err = cmp.Or(err, tooManyACLs(matchCount+len(found))); err != nil {
			resp.Results[i].ErrorCode, resp.Results[i].ErrorMessage = protocol.Code(err), protocol.Message(err)
			continue
		}
		matches[i] = found
		matchCount += len(found)
		for _, a := range found {
			if _, listed := outcomes[a]; !listed {
				outcomes[a] = nil
				list.add(metadata.Change{DeleteACL: &metadata.OwnedACL{ACL: a}, MustExist: true}, nil, func(err error) { outcomes[a] = err })
			}
		}
	}
	h.send(ctx, 0, list)
	for i, found := range matches {
		for _, a := range found {
			if err := outcomes[a]; !errors.Is(err, kerr.ResourceNotFound) {
				resp.Results[i].MatchingACLs = append(resp.Results[i].MatchingACLs, deletedACL(a, err))
			}
		}
	}
	return resp
}

func deletedACL(a metadata.ACL, err error) kmsg.DeleteACLsResponseResultMatchingACL {
	return kmsg.DeleteACLsResponseResultMatchingACL{
		ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err),
		ResourceType: a.ResourceType, ResourceName: a.ResourceName, ResourcePatternType: a.PatternType,
		Principal: a.Principal, Host: a.Host, Operation: a.Operation, PermissionType: a.Permission,
	}
}
