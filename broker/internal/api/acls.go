package api

// ACLs are stored and served whether or not an authorizer enforces them, so that a mirror's copy of them is
// ready for the day that one does.

import (
	"cmp"
	"context"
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

// createACLs serves CreateAcls v1-3.
func (h *handlers) createACLs(ctx context.Context, who *protocol.Caller, req *kmsg.CreateACLsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.CreateACLsResponse)
	resp.Results = make([]kmsg.CreateACLsResponseResult, len(req.Creations))
	refusal := cmp.Or(h.AuthorizeCluster(who, kmsg.ACLOperationAlter), tooManyACLs(len(req.Creations)))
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
		named := is(f.ResourceName, a.ResourceName) && (f.ResourcePatternType == kmsg.ACLResourcePatternTypeAny || f.ResourcePatternType == a.PatternType)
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
	return cmp.Or(cmp.Compare(a.ResourceType, b.ResourceType), cmp.Compare(a.ResourceName, b.ResourceName), cmp.Compare(a.PatternType, b.PatternType))
}

// describeACLs serves DescribeAcls v1-3.
func (h *handlers) describeACLs(_ context.Context, who *protocol.Caller, req *kmsg.DescribeACLsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.DescribeACLsResponse)
	var found []metadata.ACL
	err := h.AuthorizeCluster(who, kmsg.ACLOperationDescribe)
	if err == nil {
		found, err = matchingACLs(h.Image(), kmsg.DeleteACLsRequestFilter{
			ResourceType: req.ResourceType, ResourceName: req.ResourceName, ResourcePatternType: req.ResourcePatternType,
			Principal: req.Principal, Host: req.Host, Operation: req.Operation, PermissionType: req.PermissionType,
		})
	}
	resp.ErrorCode, resp.ErrorMessage = protocol.Code(err), protocol.Message(err)
	for i, a := range found {
		if i == 0 || compareResources(found[i-1], a) != 0 {
			resp.Resources = append(resp.Resources,
				kmsg.DescribeACLsResponseResource{ResourceType: a.ResourceType, ResourceName: a.ResourceName, ResourcePatternType: a.PatternType})
		}
		r := &resp.Resources[len(resp.Resources)-1]
		r.ACLs = append(r.ACLs, kmsg.DescribeACLsResponseResourceACL{Principal: a.Principal, Host: a.Host, Operation: a.Operation, PermissionType: a.Permission})
	}
	return resp
}

// deleteACLs serves DeleteAcls v1-3. It deletes what matched when the request arrived.
func (h *handlers) deleteACLs(ctx context.Context, who *protocol.Caller, req *kmsg.DeleteACLsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.DeleteACLsResponse)
	resp.Results = make([]kmsg.DeleteACLsResponseResult, len(req.Filters))
	refusal := h.AuthorizeCluster(who, kmsg.ACLOperationAlter)
	if refusal == nil {
		// A grant that was just made through another broker must not escape its revocation.
		ctx, cancel := h.RequestContext(ctx)
		defer cancel()
		refusal = h.CatchUp(ctx)
	}
	var list changeList
	for i, filter := range req.Filters {
		out := &resp.Results[i]
		var found []metadata.ACL
		err := refusal
		if err == nil { // Each filter costs a pass over all ACLs.
			found, err = matchingACLs(h.Image(), filter)
		}
		if err = cmp.Or(err, tooManyACLs(len(list.changes)+len(found))); err != nil {
			out.ErrorCode, out.ErrorMessage = protocol.Code(err), protocol.Message(err)
			continue
		}
		for _, a := range found {
			list.add(metadata.Change{DeleteACL: &metadata.OwnedACL{ACL: a}}, nil, func(err error) {
				out.MatchingACLs = append(out.MatchingACLs, kmsg.DeleteACLsResponseResultMatchingACL{
					ErrorCode: protocol.Code(err), ErrorMessage: protocol.Message(err), ResourceType: a.ResourceType, ResourceName: a.ResourceName,
					ResourcePatternType: a.PatternType, Principal: a.Principal, Host: a.Host, Operation: a.Operation, PermissionType: a.Permission,
				})
			})
		}
	}
	h.send(ctx, 0, list)
	return resp
}
