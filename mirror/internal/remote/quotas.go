package remote

import (
	"cmp"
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

// Quotas returns the source's client quotas, from the first of its brokers that answers, without those that could not be set
// here. It fails with UNSUPPORTED_VERSION before Kafka 2.6.
func (c *Client) Quotas(ctx context.Context, brokers map[int32]string) (quotas map[metadata.Quota]metadata.QuotaValue, err error) {
	err = errors.New("it lists no broker")
	for _, id := range slices.Sorted(maps.Keys(brokers)) {
		quotas, err = c.quotasAt(ctx, brokers[id])
		if err == nil {
			return quotas, nil
		}
		if errors.Is(err, kerr.UnsupportedVersion) || errors.Is(err, kerr.ClusterAuthorizationFailed) {
			break
		}
	}
	return nil, fmt.Errorf("read the source's client quotas: %w", err)
}

func (c *Client) quotasAt(ctx context.Context, address string) (map[metadata.Quota]metadata.QuotaValue, error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	conn, err := c.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	resp, err := request[*kmsg.DescribeClientQuotasResponse](ctx, conn, &kmsg.DescribeClientQuotasRequest{})
	if err != nil {
		return nil, err
	}
	quotas := map[metadata.Quota]metadata.QuotaValue{}
	for _, e := range resp.Entries {
		var entity metadata.QuotaEntity
		var invalid error
		for _, part := range e.Entity {
			invalid = cmp.Or(invalid, entity.Add(part.Type, part.Name))
		}
		for _, v := range e.Values {
			if q := (metadata.Quota{QuotaEntity: entity, Kind: v.Key}); cmp.Or(invalid, q.Check(), q.CheckValue(v.Value)) == nil {
				quotas[q] = metadata.QuotaValue{Value: v.Value, Origin: originOf(v)}
			}
		}
	}
	return quotas, protocol.ErrorFor(resp.ErrorCode, resp.ErrorMessage)
}

func originOf(v kmsg.DescribeClientQuotasResponseEntryValue) (origin string) {
	v.UnknownTags.Each(func(tag uint32, value []byte) {
		if tag == metadata.QuotaOriginTag {
			origin = string(value)
		}
	})
	return origin
}
