package target

import (
	"context"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// aclsPerRequest stays below what a KRaft controller takes at once.
const aclsPerRequest = 1000

// ACLs returns all the target's, or an error that wraps remote.ErrNoACLs. OurID is this cluster's.
func (c *Client) ACLs(ctx context.Context, ourID string) ([]metadata.ACL, error) {
	listing, err := c.remote.List(ctx, []string{})
	if err != nil {
		return nil, Blame(err)
	}
	access, err := c.remote.Access(ctx, listing.Brokers, ourID)
	return access.ACLs, Blame(err)
}

// CreateACLs stops at the first that fails.
func (c *Client) CreateACLs(ctx context.Context, acls []metadata.ACL) error {
	for chunk := range slices.Chunk(acls, aclsPerRequest) {
		req := kmsg.NewPtrCreateACLsRequest()
		for _, a := range chunk {
			req.Creations = append(req.Creations, kmsg.CreateACLsRequestCreation{
				ResourceType: a.ResourceType, ResourceName: a.ResourceName, ResourcePatternType: a.PatternType,
				Principal: a.Principal, Host: a.Host, Operation: a.Operation, PermissionType: a.Permission,
			})
		}
		resp, err := askPinned[*kmsg.CreateACLsResponse](ctx, c, req)
		for i := 0; err == nil && i < len(resp.Results); i++ {
			err = protocol.ErrorFor(resp.Results[i].ErrorCode, resp.Results[i].ErrorMessage)
		}
		if err != nil {
			return failed("create ACLs", err)
		}
	}
	return nil
}

// DeleteACLs stops at the first that fails.
func (c *Client) DeleteACLs(ctx context.Context, acls []metadata.ACL) error {
	for chunk := range slices.Chunk(acls, aclsPerRequest) {
		req := kmsg.NewPtrDeleteACLsRequest()
		for _, a := range chunk {
			req.Filters = append(req.Filters, kmsg.DeleteACLsRequestFilter{
				ResourceType: a.ResourceType, ResourceName: &a.ResourceName, ResourcePatternType: a.PatternType,
				Principal: &a.Principal, Host: &a.Host, Operation: a.Operation, PermissionType: a.Permission,
			})
		}
		resp, err := askPinned[*kmsg.DeleteACLsResponse](ctx, c, req)
		for i := 0; err == nil && i < len(resp.Results); i++ {
			err = protocol.ErrorFor(resp.Results[i].ErrorCode, resp.Results[i].ErrorMessage)
		}
		if err != nil {
			return failed("delete ACLs", err)
		}
	}
	return nil
}
