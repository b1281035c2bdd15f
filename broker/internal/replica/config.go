package replica

import (
	"math"
	"slices"
	"time"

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
}

// commitISR is the smallest ISR that moves the high watermark.
func (c *config) commitISR() int {
	if c.holdsHighWatermark {
		return c.minISR
	}
	return 1
}

func (s *Set) newConfig(image *metadata.Image, t *metadata.Topic) *config {
	topic, broker := s.opts.TopicSettings(image, t), s.opts.Settings
	// never turns Kafka's "never", the largest number, into storage's.
	never := func(name string) time.Duration {
		if topic.Long(name) == math.MaxInt64 {
			return 0
		}
		return max(topic.Millis(name), time.Nanosecond)
	}
	policy := topic.List("cleanup.policy")
	c := &config{minISR: topic.Int("min.insync.replicas"), holdsHighWatermark: image.Format >= metadata.FormatEligibleReplicas}
	c.log = storage.Config{
		SegmentBytes: topic.Long("segment.bytes"), SegmentAge: never("segment.ms"),
		FlushMessages: topic.Long("flush.messages"), FlushInterval: never("flush.ms"),
		Delete: slices.Contains(policy, "delete"), Compact: slices.Contains(policy, "compact"),
		RetentionBytes: max(topic.Long("retention.bytes"), -1), RetentionAge: topic.Millis("retention.ms"),
		DeleteRetention: topic.Millis("delete.retention.ms"), MinDirtyRatio: topic.Float("min.cleanable.dirty.ratio"),
		MinCompactionLag: topic.Millis("min.compaction.lag.ms"), MaxCompactionLag: never("max.compaction.lag.ms"),
		ProducerExpiry: broker.Millis("producer.id.expiration.ms"),
		Essential:      t.Internal,
	}
	if c.log.FlushMessages == math.MaxInt64 {
		c.log.FlushMessages = 0
	}
	c.rules = batch.Rules{
		MaxBytes: topic.Int("max.message.bytes"), RequireKeys: c.log.Compact, Codec: topic.String("compression.type"),
		MaxDecompressed: topic.Int("max.decompressed.message.bytes"),
		LogAppendTime:   topic.String("message.timestamp.type") == "LogAppendTime",
		MaxBefore:       topic.Long("message.timestamp.before.max.ms"), MaxAfter: topic.Long("message.timestamp.after.max.ms"),
	}
	return c
}
