package target

import (
	"context"
	"fmt"
	"net"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/mirror/internal/pushplan"
	"github.com/kmirror/kmirror/mirror/internal/remote"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

// readBytes is about the most that one read brings.
const readBytes = 1 << 20

// Log returns what a consumer at read_committed can read of a partition, within the given bounds. It ends below o.HighWatermark if a
// transaction is open.
func (c *Client) Log(ctx context.Context, p remote.Partition, o remote.Offsets) (pushplan.Log, error) {
	return CommittedLog(ctx, c.remote, p, o)
}

// CommittedLog is Client.Log for a cluster that is only read.
func CommittedLog(ctx context.Context, client *remote.Client, p remote.Partition, o remote.Offsets) (pushplan.Log, error) {
	log := logOf(client, p, o, true)
	if o.Start == o.HighWatermark {
		return log, nil
	}
	answer, err := client.FetchOnce(ctx, p, o.HighWatermark, 1, true)
	log.End = max(o.Start, min(log.End, answer.LastStableOffset))
	return log, failed("read the last stable offset", err)
}

// UncommittedLog is Log at read_uncommitted.
func (c *Client) UncommittedLog(p remote.Partition, o remote.Offsets) pushplan.Log {
	return logOf(c.remote, p, o, false)
}

func logOf(client *remote.Client, p remote.Partition, o remote.Offsets, committed bool) pushplan.Log {
	read := func(ctx context.Context, offset int64) (pushplan.Chunk, error) {
		answer, err := client.FetchOnce(ctx, p, offset, readBytes, committed)
		chunk := pushplan.Chunk{Batches: answer.RecordBatches}
		for _, txn := range answer.AbortedTransactions {
			chunk.Aborted = append(chunk.Aborted, pushplan.Aborted{ProducerID: txn.ProducerID, FirstOffset: txn.FirstOffset})
		}
		if err == nil {
			err = checkBatches(chunk.Batches, offset)
		}
		return chunk, failed(fmt.Sprint("read offset ", offset), err)
	}
	return pushplan.Log{Start: o.Start, End: o.HighWatermark, Read: read}
}

// checkBatches never takes an empty answer for the end of the records. Kafka keeps a log's last batch, and a slow read from tiered
// storage gives such an answer too.
func checkBatches(batches []byte, offset int64) error {
	if len(batches) == 0 {
		return protocol.Errorf(kerr.OffsetNotAvailable, "it gives neither records nor an error")
	}
	if _, _, err := batch.Next(batches); err != nil {
		return err
	}
	end := offset
	for b := range batch.All(batches) {
		if err := b.Check(); err != nil {
			return err
		}
		end = b.EndOffset()
	}
	if end <= offset {
		return fmt.Errorf("%w: the answer ends at offset %d", batch.ErrCorrupt, end-1)
	}
	return nil
}

// Replicas returns a partition as it is read from each of its in-sync replicas, by broker.
func (c *Client) Replicas(ctx context.Context, p remote.Partition) (map[int32]remote.Partition, error) {
	resp, err := c.metadata(ctx, p.Topic)
	if err != nil {
		return nil, err
	}
	addresses := map[int32]string{}
	for _, b := range resp.Brokers {
		addresses[b.NodeID] = net.JoinHostPort(b.Host, strconv.Itoa(int(b.Port)))
	}
	replicas := map[int32]remote.Partition{p.Leader: p}
	for _, listed := range resp.Topics[0].Partitions {
		for _, id := range listed.ISR {
			if listed.Partition == p.Index && addresses[id] != "" {
				replica := p
				replica.Address = addresses[id]
				replicas[id] = replica
			}
		}
	}
	return replicas, nil
}

// metadata returns an answer that has the one topic, and its partitions.
func (c *Client) metadata(ctx context.Context, topic string) (*kmsg.MetadataResponse, error) {
	req := kmsg.NewPtrMetadataRequest()
	req.Topics = []kmsg.MetadataRequestTopic{{Topic: &topic}}
	resp, err := ask[*kmsg.MetadataResponse](ctx, c, c.remote.Kafka(), req)
	if err == nil && (len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) == 0) {
		err = ErrGone
	}
	return resp, failed("look up the topic's replicas", err)
}
