package remote

import (
	"context"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/logmatch"
)

// StartOffset returns where a copy of a partition starts that is to hold the records from a time on, or with lifecycle.Latest
// only new ones. A time past the end means the end. The offset is inside no transaction. Paced may slow the reads that this takes.
func (c *Client) StartOffset(ctx context.Context, p Partition, millis int64, paced func(logmatch.Log) logmatch.Log) (int64, error) {
	offset, err := c.stableOffset(ctx, p, latest)
	if err != nil {
		return 0, err
	}
	if millis != lifecycle.Latest {
		found, err := c.stableOffset(ctx, p, millis)
		if err != nil {
			return 0, err
		}
		if found >= 0 {
			offset = min(offset, found)
		}
	}
	bounds, err := c.Offsets(ctx, p)
	if err != nil {
		return 0, err
	}
	return logmatch.BetweenTransactions(ctx, paced(c.Log(p, bounds)), max(offset, bounds.Start))
}

// stableOffset looks a timestamp up below the last stable offset, and returns -1 if no record there is so new.
func (c *Client) stableOffset(ctx context.Context, p Partition, timestamp int64) (int64, error) {
	const readCommitted = 1
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	req := offsetsRequest([]Partition{p}, consumer, timestamp)
	req.IsolationLevel = readCommitted
	resp, err := request[*kmsg.ListOffsetsResponse](ctx, c.kafka.Broker(int(p.Leader)), req)
	if err != nil {
		return 0, fmt.Errorf("ask source broker %d where to start: %w", p.Leader, err)
	}
	if len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1 {
		return 0, fmt.Errorf("source broker %d does not say where to start", p.Leader)
	}
	answer := resp.Topics[0].Partitions[0]
	return answer.Offset, kerr.ErrorForCode(answer.ErrorCode)
}
