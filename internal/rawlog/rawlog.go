// Package rawlog reads partitions as the batches that they are stored in, and compares them byte for byte.
// It shares no code with mirroring's own comparison, so that it can judge it.
//
// It exists for kmirror's own tests and benchmarks.
package rawlog

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"os"
	"path/filepath"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kmirror/kmirror/protocol/batch"
)

// Batches is a partition's batches in order. An error ends it.
type Batches = iter.Seq2[batch.Batch, error]

// Fetch reads a partition from its leader, from its start up to the high watermark that it has at first.
func Fetch(ctx context.Context, client *kgo.Client, topic string, partition int32) Batches {
	return func(yield func(batch.Batch, error) bool) {
		admin := kadm.NewClient(client)
		starts, startErr := admin.ListStartOffsets(ctx, topic)
		ends, endErr := admin.ListEndOffsets(ctx, topic)
		described, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}).RequestWith(ctx, client)
		if err = errors.Join(err, startErr, endErr, starts.Error(), ends.Error()); err != nil {
			yield(nil, err)
			return
		}
		var leader *kgo.Broker
		for _, p := range described.Topics[0].Partitions {
			if p.Partition == partition {
				leader = client.Broker(int(p.Leader))
			}
		}
		for offset, end := starts[topic][partition].Offset, ends[topic][partition].Offset; offset < end; {
			p := kmsg.NewFetchRequestTopicPartition()
			req := kmsg.NewPtrFetchRequest()
			p.Partition = partition
			p.FetchOffset = offset
			p.PartitionMaxBytes = 4 << 20
			topicID := described.Topics[0].TopicID
			req.Topics = []kmsg.FetchRequestTopic{{Topic: topic, TopicID: topicID, Partitions: []kmsg.FetchRequestTopicPartition{p}}}
			records, err := fetchOnce(ctx, leader, req)
			before := offset
			for b := range batch.All(records) {
				if offset < end && !yield(b, nil) {
					return
				}
				offset = b.EndOffset()
			}
			if offset == before {
				yield(nil, errors.Join(fmt.Errorf("%s-%d gave no batch at offset %d, below its end of %d", topic, partition, offset, end), err))
				return
			}
		}
	}
}

func fetchOnce(ctx context.Context, leader *kgo.Broker, req *kmsg.FetchRequest) ([]byte, error) {
	resp, err := req.RequestWith(ctx, leader)
	if err != nil {
		return nil, err
	}
	if len(resp.Topics) == 0 {
		return nil, kerr.ErrorForCode(resp.ErrorCode)
	}
	p := resp.Topics[0].Partitions[0]
	return p.RecordBatches, kerr.ErrorForCode(p.ErrorCode)
}

// Files reads a replica's segments from a data directory.
func Files(dataDir, topic string, partition int32) Batches {
	return func(yield func(batch.Batch, error) bool) {
		names, _ := filepath.Glob(filepath.Join(dataDir, fmt.Sprint(topic, "-", partition), "*.log"))
		for _, name := range names {
			data, err := os.ReadFile(name)
			for len(data) > 0 && err == nil {
				var b batch.Batch
				if b, data, err = batch.Next(data); err == nil && !yield(b, nil) {
					return
				}
			}
			if err != nil {
				yield(nil, fmt.Errorf("%s: %w", name, err))
				return
			}
		}
	}
}

// Compare fails unless both sides have the same batches, their leader epochs aside. It returns their size.
func Compare(want, got Batches) (size int64, err error) {
	const epochFrom, epochTo = 12, 16
	next, stop := iter.Pull2(got)
	defer stop()
	for w, err := range want {
		g, gotErr, ok := next()
		switch {
		case err != nil || gotErr != nil:
			return size, errors.Join(err, gotErr)
		case !ok:
			return size, fmt.Errorf("the copy ends before offset %d", w.BaseOffset())
		case !bytes.Equal(w[:epochFrom], g[:epochFrom]) || !bytes.Equal(w[epochTo:], g[epochTo:]):
			return size, fmt.Errorf("the batch at offset %d differs from the copy's at offset %d", w.BaseOffset(), g.BaseOffset())
		}
		size += int64(len(w))
	}
	g, err, ok := next()
	if err != nil {
		return size, err
	}
	if ok {
		return size, fmt.Errorf("the copy goes on with offset %d", g.BaseOffset())
	}
	return size, nil
}

// CompareTopic fails unless a topic has the same id, partitions, start offsets and batches in both clusters.
// It returns the size of the batches.
func CompareTopic(ctx context.Context, source, copied *kgo.Client, topic string) (size int64, err error) {
	var ids [2][16]byte
	var starts [2]map[int32]kadm.ListedOffset
	for i, client := range []*kgo.Client{source, copied} {
		described, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}).RequestWith(ctx, client)
		listed, listErr := kadm.NewClient(client).ListStartOffsets(ctx, topic)
		if err = errors.Join(err, listErr, listed.Error()); err != nil {
			return 0, err
		}
		ids[i] = described.Topics[0].TopicID
		starts[i] = listed[topic]
	}
	if ids[0] != ids[1] && ids[0] != [16]byte{} || len(starts[0]) != len(starts[1]) || len(starts[0]) == 0 {
		return 0, fmt.Errorf("topic %s has id %x and %d partitions, and its copy id %x and %d",
			topic, ids[0], len(starts[0]), ids[1], len(starts[1]))
	}
	for partition, start := range starts[0] {
		if got := starts[1][partition].Offset; got != start.Offset {
			return size, fmt.Errorf("%s-%d starts at %d, and its copy at %d", topic, partition, start.Offset, got)
		}
		n, err := Compare(Fetch(ctx, source, topic, partition), Fetch(ctx, copied, topic, partition))
		size += n
		if err != nil {
			return size, fmt.Errorf("%s-%d: %w", topic, partition, err)
		}
	}
	return size, nil
}
