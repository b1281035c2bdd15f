package remote

// This file has what package target builds on.

import (
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/internal/sleep"
)

// Kafka returns the client that finds controllers and coordinators. It does not check which cluster it has reached, as List does.
func (c *Client) Kafka() *kgo.Client { return c.kafka }

// FetchOnce fetches from the broker at p.Address, which may be a follower, and does not wait for records. It does wait out a quota.
func (c *Client) FetchOnce(
	ctx context.Context, p Partition, offset int64, maxBytes int32, committed bool,
) (none kmsg.FetchResponseTopicPartition, _ error) {
	req := fetchRequest(p, offset, maxBytes, 0)
	if committed {
		req.IsolationLevel = 1
	}
	for {
		resp, err := c.readers.exchange(ctx, c, p.Address, req)
		if err != nil {
			return none, err
		}
		if len(resp.Topics) == 1 && len(resp.Topics[0].Partitions) == 1 {
			answer := resp.Topics[0].Partitions[0]
			return answer, kerr.ErrorForCode(answer.ErrorCode)
		}
		if resp.ThrottleMillis == 0 {
			return none, errors.Join(kerr.ErrorForCode(resp.ErrorCode), errors.New("its answer leaves the partition out"))
		}
		if !sleep.For(ctx, min(time.Duration(resp.ThrottleMillis)*time.Millisecond, maxThrottle)) {
			return none, ctx.Err()
		}
	}
}

// EndsRequest asks a leader where the logs of partitions end.
func EndsRequest(partitions []Partition) *kmsg.ListOffsetsRequest {
	return offsetsRequest(partitions, debugger, latest)
}
