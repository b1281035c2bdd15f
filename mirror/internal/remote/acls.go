package remote

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// ErrNoACLs means that the source has no authorizer, which is not the same as having an empty list of ACLs.
var ErrNoACLs = errors.New("the source keeps no ACLs")

// ACLs returns all the source's ACLs, from the first of its brokers that answers.
func (c *Client) ACLs(ctx context.Context, brokers map[int32]string) (acls []metadata.ACL, err error) {
	for _, id := range slices.Sorted(maps.Keys(brokers)) {
		if acls, err = c.aclsAt(ctx, brokers[id]); err == nil {
			return acls, nil
		} else if errors.Is(err, kerr.SecurityDisabled) || errors.Is(err, kerr.UnsupportedVersion) {
			return nil, ErrNoACLs
		} else if errors.Is(err, kerr.ClusterAuthorizationFailed) {
			return nil, fmt.Errorf("read the source's ACLs: %w; grant DESCRIBE on the cluster there, or set mirror.acl.include to nothing", err)
		}
	}
	return nil, fmt.Errorf("read the source's ACLs: %w", err)
}

func (c *Client) aclsAt(ctx context.Context, address string) (acls []metadata.ACL, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	conn, err := c.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	resp, err := request[*kmsg.DescribeACLsResponse](ctx, conn, &kmsg.DescribeACLsRequest{
		ResourceType: kmsg.ACLResourceTypeAny, ResourcePatternType: kmsg.ACLResourcePatternTypeAny,
		Operation: kmsg.ACLOperationAny, PermissionType: kmsg.ACLPermissionTypeAny,
	})
	if err != nil {
		return nil, err
	}
	for _, r := range resp.Resources {
		for _, a := range r.ACLs {
			acls = append(acls, metadata.ACL{
				ResourceType: r.ResourceType, ResourceName: r.ResourceName, PatternType: r.ResourcePatternType,
				Principal: a.Principal, Host: a.Host, Operation: a.Operation, Permission: a.PermissionType,
			})
		}
	}
	return acls, protocol.ErrorFor(resp.ErrorCode, resp.ErrorMessage)
}
