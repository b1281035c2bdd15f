package remote

// This file reads a source's log outside a fetch session, for comparisons and repairs. Those decide what is cut, so an answer
// without records is never taken at its word: a broker gives one when a read from tiered storage is slow.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/logmatch"
	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/batch"
)

const (
	// maxReads bounds the reads of one client at once, and so its connections for them.
	maxReads = 16
	// lastFetchByName is the last version of Fetch that takes names, which every source has.
	lastFetchByName = 12
	// A read that brings nothing is made readAttempts times. The source may take firstReadWait for the first, and twice as long each time.
	readAttempts  = 3
	firstReadWait = 500 * time.Millisecond
	// probeWait is for the reads that only look for the end of a log's records.
	probeWait = 100 * time.Millisecond
	// maxThrottle bounds how long a source's quota can make a read wait.
	maxThrottle = 5 * time.Minute
)

// Log is what a consumer can read of a partition, all of it under the leader epoch in p.
func (c *Client) Log(p Partition, o Offsets) logmatch.Log {
	r := &logReader{client: c, partition: p, offsets: o, recordsEnd: o.HighWatermark}
	return logmatch.Log{Start: o.Start, End: o.HighWatermark, Read: func(ctx context.Context, offset int64, maxBytes int) ([]byte, error) {
		batches, err := r.read(ctx, offset, int32(maxBytes))
		if err != nil {
			return nil, fmt.Errorf("read offset %d from source broker %d: %w", offset, p.Leader, err)
		}
		return batches, nil
	}}
}

// A logReader is for one goroutine.
type logReader struct {
	client    *Client
	partition Partition
	offsets   Offsets
	// recordsEnd is the offset from which the log is known to have no record below its high watermark.
	recordsEnd int64
}

func (r *logReader) read(ctx context.Context, offset int64, maxBytes int32) ([]byte, error) {
	if offset >= r.recordsEnd {
		return nil, nil
	}
	for attempt := range readAttempts {
		batches, err := r.client.fetch(ctx, r.partition, offset, maxBytes, firstReadWait<<attempt)
		if err != nil || len(batches) > 0 {
			return batches, err
		}
	}
	end, err := r.findRecordsEnd(ctx)
	if err != nil {
		return nil, err
	}
	if end > offset || r.client.isTiered(ctx, r.partition, end) {
		const format = "the source gives neither records nor an error, although its log goes on to offset %d"
		return nil, protocol.Errorf(kerr.RequestTimedOut, format, r.offsets.HighWatermark)
	}
	r.recordsEnd = end
	return nil, nil
}

// findRecordsEnd returns the end of the last batch that the source gives, or the high watermark if it gives none. A log ends in a gap
// if its last batches were compacted away, or are of a kind that consumers do not see.
func (r *logReader) findRecordsEnd(ctx context.Context) (int64, error) {
	o := r.offsets
	from := o.HighWatermark
	var batches []byte
	var err error
	for back := int64(1); len(batches) == 0 && from > o.Start; back *= 4 {
		from = max(o.Start, o.HighWatermark-back)
		if batches, err = r.client.fetch(ctx, r.partition, from, 1<<20, probeWait); err != nil {
			return 0, err
		}
	}
	end := o.HighWatermark
	for len(batches) > 0 {
		end = lifecycle.LastBatchOf(batches).EndOffset
		if end >= o.HighWatermark {
			break
		}
		if batches, err = r.client.fetch(ctx, r.partition, end, 1<<20, firstReadWait); err != nil {
			return 0, err
		}
	}
	return end, nil
}

// isTiered reports whether the source says that it keeps offset only in remote storage.
func (c *Client) isTiered(ctx context.Context, p Partition, offset int64) bool {
	const earliestLocal, firstVersionWithIt = -4, 8
	ctx, cancel := context.WithTimeout(ctx, c.cfg.RequestTimeout)
	defer cancel()
	req := offsetsRequest([]Partition{p}, consumer, earliestLocal)
	resp, err := request[*kmsg.ListOffsetsResponse](ctx, c.kafka.Broker(int(p.Leader)), req)
	if err != nil || len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1 {
		return true // It may.
	}
	return resp.Version >= firstVersionWithIt && resp.Topics[0].Partitions[0].Offset > offset
}

// fetch makes one fetch that the source's quota does not hold back. What it returns begins with a whole batch that ends after offset.
func (c *Client) fetch(ctx context.Context, p Partition, offset int64, maxBytes int32, wait time.Duration) ([]byte, error) {
	req := fetchRequest(p, offset, maxBytes, wait)
	for address := p.Address; ; {
		resp, err := c.readers.exchange(ctx, c, address, req)
		if err != nil {
			return nil, err
		}
		answer := kmsg.NewFetchResponseTopicPartition()
		answered := len(resp.Topics) == 1 && len(resp.Topics[0].Partitions) == 1
		if answered {
			answer = resp.Topics[0].Partitions[0]
		}
		preferred := c.brokers.address(answer.PreferredReadReplica)
		switch {
		case answer.ErrorCode != 0:
			return nil, kerr.ErrorForCode(answer.ErrorCode)
		case len(answer.RecordBatches) > 0:
			return answer.RecordBatches, checkFirstBatch(answer.RecordBatches, offset)
		case resp.ThrottleMillis > 0:
			if !sleep.For(ctx, min(time.Duration(resp.ThrottleMillis)*time.Millisecond, maxThrottle)) {
				return nil, ctx.Err()
			}
		case !answered:
			return nil, errors.Join(kerr.ErrorForCode(resp.ErrorCode), errors.New("its answer leaves the partition out"))
		case address == p.Address && preferred != "" && preferred != address:
			address = preferred
		default:
			return nil, nil
		}
	}
}

func fetchRequest(p Partition, offset int64, maxBytes int32, wait time.Duration) *kmsg.FetchRequest {
	asked := kmsg.NewFetchRequestTopicPartition()
	asked.Partition = p.Index
	asked.CurrentLeaderEpoch = p.Epoch
	asked.FetchOffset = offset
	asked.PartitionMaxBytes = maxBytes
	req := kmsg.NewPtrFetchRequest()
	req.ReplicaID = consumer
	req.SessionEpoch = -1
	req.MinBytes = 1
	req.MaxBytes = maxBytes
	req.MaxWaitMillis = int32(wait.Milliseconds())
	req.Topics = []kmsg.FetchRequestTopic{{Topic: p.Topic, Partitions: []kmsg.FetchRequestTopicPartition{asked}}}
	return req
}

func checkFirstBatch(batches []byte, offset int64) error {
	if _, _, err := batch.Next(batches); err != nil {
		return err
	}
	end := lifecycle.LastBatchOf(batches).EndOffset
	if end <= offset {
		return fmt.Errorf("%w: the answer ends at offset %d", batch.ErrCorrupt, end-1)
	}
	return nil
}

// readers are the connections for reads. Unlike kgo's, they time out on silence and not on a slow answer, and one read's wait holds
// up no other.
type readers struct {
	turns chan struct{} // Holds a token for each read in progress.

	mu     sync.Mutex
	idle   []*protocol.Conn // At most maxReads, the newest last.
	closed bool
}

func (r *readers) exchange(ctx context.Context, c *Client, address string, req *kmsg.FetchRequest) (*kmsg.FetchResponse, error) {
	select {
	case r.turns <- struct{}{}:
		defer func() { <-r.turns }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if conn := r.take(address); conn != nil {
		if resp, err := r.exchangeOn(ctx, conn, req, c.cfg.RequestTimeout); err == nil { // The source may have closed it as idle.
			return resp, nil
		}
	}
	conn, err := c.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	return r.exchangeOn(ctx, conn, req, c.cfg.RequestTimeout)
}

// exchangeOn keeps conn for another read, or closes it. If req has a version, that is the newest to use.
func (r *readers) exchangeOn(
	ctx context.Context, conn *protocol.Conn, req *kmsg.FetchRequest, silence time.Duration,
) (_ *kmsg.FetchResponse, err error) {
	defer func() { r.release(conn, err == nil) }()
	if req.Version, err = conn.Version(req.Key(), cmp.Or(req.Version, lastFetchByName)); err != nil {
		return nil, err
	}
	if err := conn.SetPatience(time.Duration(req.MaxWaitMillis)*time.Millisecond, silence); err != nil {
		return nil, err
	}
	resp, err := conn.Exchange(ctx, req)
	if err != nil {
		return nil, err
	}
	return resp.(*kmsg.FetchResponse), nil
}

func (r *readers) take(address string) *protocol.Conn {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, conn := range slices.Backward(r.idle) {
		if conn.Address() == address {
			r.idle = slices.Delete(r.idle, i, i+1)
			return conn
		}
	}
	return nil
}

func (r *readers) release(conn *protocol.Conn, sound bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !sound || r.closed {
		_ = conn.Close()
		return
	}
	if len(r.idle) == maxReads {
		_ = r.idle[0].Close()
		r.idle = slices.Delete(r.idle, 0, 1)
	}
	r.idle = append(r.idle, conn)
}

// closeIdle closes the connections that are not in use and, if final, the others once they are.
func (r *readers) closeIdle(final bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, conn := range r.idle {
		_ = conn.Close()
	}
	r.idle = nil
	r.closed = r.closed || final
}
