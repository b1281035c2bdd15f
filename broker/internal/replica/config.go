package replica

import (
	"math"
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage"
)

// config is a topic's settings in force, parsed once for all its partitions.
type config struct {
	log    storage.Config
	rules  batch.Rules
	minISR int
	// holdsHighWatermark is set once the cluster's format has eligible replicas: the high watermark then waits below minISR.
	holdsHighWatermark bool

	leaderThrottled, followerThrottled throttleList
}

// commitISR is the smallest ISR that moves the high watermark.
func (c *config) commitISR() int {
	if c.holdsHighWatermark {
		return c.minISR
	}
	return 1
}

func (s *Set) newConfig(image *metadata.Image, t *metadata.Topic) *config {
	topic := s.opts.TopicConfig(image, t)
	c := &config{minISR: topic.MinISR, holdsHighWatermark: image.Format >= metadata.FormatEligibleReplicas}
	c.leaderThrottled = parseThrottleList(topic.LeaderThrottled, s.opts.NodeID)
	c.followerThrottled = parseThrottleList(topic.FollowerThrottled, s.opts.NodeID)
	c.log = storage.Config{
		SegmentBytes:     topic.SegmentBytes,
		SegmentAge:       neverAsZero(topic.SegmentAge),
		FlushMessages:    neverAsZero(topic.FlushMessages),
		FlushInterval:    neverAsZero(topic.FlushInterval),
		Delete:           slices.Contains(topic.CleanupPolicy, "delete"),
		Compact:          slices.Contains(topic.CleanupPolicy, "compact"),
		RetentionBytes:   max(topic.RetentionBytes, -1),
		RetentionAge:     topic.Retention,
		DeleteRetention:  topic.DeleteRetention,
		MinDirtyRatio:    topic.MinDirtyRatio,
		MinCompactionLag: topic.MinCompactionLag,
		MaxCompactionLag: neverAsZero(topic.MaxCompactionLag),
		ProducerExpiry:   s.opts.Config.Log.ProducerExpiry,
		Essential:        t.Internal && !writtenForClients(t.Name),
		Coordinator:      t.Internal && writtenForClients(t.Name),
	}
	c.rules = batch.Rules{
		MaxBytes:        topic.MaxMessageBytes,
		MaxDecompressed: topic.MaxDecompressedBytes,
		RequireKeys:     c.log.Compact,
		Codec:           topic.Compression,
		LogAppendTime:   topic.TimestampType == "LogAppendTime",
		MaxBefore:       topic.MaxBeforeMs,
		MaxAfter:        topic.MaxAfterMs,
	}
	return c
}

// writtenForClients reports whether an internal topic grows at the request of clients.
func writtenForClients(topic string) bool {
	return topic == "__consumer_offsets" || topic == "__transaction_state"
}

// neverAsZero turns Kafka's "never", the largest number, into storage's, which is zero.
func neverAsZero[T ~int64](limit T) T {
	if limit == math.MaxInt64 {
		return 0
	}
	return max(limit, 1)
}
