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
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// ErrNoACLs means that the source has no authorizer, which is not the same as having an empty list of ACLs.
var ErrNoACLs = errors.New("the source keeps no ACLs")

// Access is what the source says of ACLs.
type Access struct {
	ACLs []metadata.ACL
	// Shared and Mirrored are empty unless the source has mirrored us or a former source of ours.
	// See mirrormsg.LastMirroredOffsetsResponse.
	Shared   []metadata.ACL
	Mirrored []string
}

// Access returns all the source's ACLs, from the first of its brokers that answers. OurID is this cluster's, and formerSources are
// those of the clusters that it used to mirror.
func (c *Client) Access(ctx context.Context, brokers map[int32]string, ourID string, formerSources ...string) (Access, error) {
	req := &mirrormsg.LastMirroredOffsetsRequest{ClusterID: ourID, Access: true, FormerSources: formerSources}
	var failure error
	for _, id := range slices.Sorted(maps.Keys(brokers)) {
		access, err := c.accessAt(ctx, brokers[id], req)
		switch {
		case err == nil:
			return access, nil
		case errors.Is(err, kerr.SecurityDisabled) || errors.Is(err, kerr.UnsupportedVersion):
			return Access{}, ErrNoACLs
		case errors.Is(err, kerr.ClusterAuthorizationFailed):
			const format = "read the source's ACLs: %w; grant DESCRIBE on the cluster there, or set mirror.acl.include to nothing"
			return Access{}, fmt.Errorf(format, err)
		}
		failure = err
	}
	return Access{}, fmt.Errorf("read the source's ACLs: %w", failure)
}

func (c *Client) accessAt(ctx context.Context, address string, req *mirrormsg.LastMirroredOffsetsRequest) (access Access, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	conn, err := c.Dial(ctx, address)
	if err != nil {
		return access, err
	}
	defer func() { _ = conn.Close() }()
	// This comes first. A source that drops its copy of one of our ACLs between the two answers then shows it as shared and gone,
	// and never as an ACL of its own.
	if canMirror(conn) {
		resp, err := request[*mirrormsg.LastMirroredOffsetsResponse](ctx, conn, req)
		if err != nil {
			return access, err
		}
		if err := resp.Err(); err != nil {
			return access, err
		}
		access.Mirrored = resp.Mirrored
		for _, acl := range resp.SharedACLs {
			access.Shared = append(access.Shared, aclFromWire(acl))
		}
	}
	access.ACLs, err = describeACLs(ctx, conn)
	return access, err
}

func aclFromWire(a mirrormsg.ACL) metadata.ACL {
	return metadata.ACL{
		ResourceType: kmsg.ACLResourceType(a.ResourceType),
		ResourceName: a.ResourceName,
		PatternType:  kmsg.ACLResourcePatternType(a.PatternType),
		Principal:    a.Principal,
		Host:         a.Host,
		Operation:    kmsg.ACLOperation(a.Operation),
		Permission:   kmsg.ACLPermissionType(a.Permission),
	}
}

// ACLToWire returns an ACL as one kmirror cluster sends it to another.
func ACLToWire(a metadata.ACL) mirrormsg.ACL {
	return mirrormsg.ACL{
		ResourceType: int8(a.ResourceType),
		ResourceName: a.ResourceName,
		PatternType:  int8(a.PatternType),
		Principal:    a.Principal,
		Host:         a.Host,
		Operation:    int8(a.Operation),
		Permission:   int8(a.Permission),
	}
}

func describeACLs(ctx context.Context, conn *protocol.Conn) (acls []metadata.ACL, err error) {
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
