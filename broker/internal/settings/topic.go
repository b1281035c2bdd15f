package settings

import (
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/kmirror/kmirror/protocol/props"
)

const noEffect = "Accepted for compatibility; it has no effect."

func from(d props.Def, fallback ...string) props.Def {
	d.Fallback = fallback
	return d
}

func dynamic(defs []props.Def) []props.Def {
	for i := range defs {
		defs[i].Dynamic = true
	}
	return defs
}

// Topic returns the settings of a topic, with those that extensions add.
func Topic(extra ...props.Def) *props.Schema { return props.NewSchema(topicDefs(), extra) }

func topicDefs() []props.Def {
	ratio := props.Def{Name: "min.cleanable.dirty.ratio", Type: props.Double, Default: "0.5", Max: 1,
		Doc: "The share of a log that must be uncompacted before the cleaner takes it."}
	return dynamic([]props.Def{
		from(list("cleanup.policy", "delete", "Whether old records are deleted, compacted, or both.", "compact", "delete"), "log.cleanup.policy"),
		from(long("retention.ms", "604800000", -1, "The age at which segments are deleted; -1 for never."),
			"log.retention.ms", "log.retention.minutes", "log.retention.hours"),
		from(long("retention.bytes", "-1", math.MinInt64,
			"The size beyond which a partition's oldest segments are deleted; -1 for none."), "log.retention.bytes"),
		// Kafka 4 wants 1 MiB, but the topics of older clusters may have as little as 14 bytes.
		from(integer("segment.bytes", "1073741824", 14, "The size at which a new segment begins."), "log.segment.bytes"),
		from(long("segment.ms", "604800000", 1, "The age at which a new segment begins."), "log.roll.ms", "log.roll.hours"),
		from(long("flush.messages", maxLong, 1, "The records written between syncs to disk."), "log.flush.interval.messages"),
		from(long("flush.ms", maxLong, 0, "The time between syncs to disk."), "log.flush.interval.ms"),
		from(long("delete.retention.ms", "86400000", 0, "How long compaction keeps tombstones and transaction markers."),
			"log.cleaner.delete.retention.ms"),
		from(long("min.compaction.lag.ms", "0", 0, "Records younger than this are not compacted."), "log.cleaner.min.compaction.lag.ms"),
		from(long("max.compaction.lag.ms", maxLong, 1, "A log with uncompacted records older than this is compacted."),
			"log.cleaner.max.compaction.lag.ms"),
		from(ratio, "log.cleaner.min.cleanable.ratio"),
		from(integer("max.message.bytes", "1048588", 0, "The largest batch that a producer may send."), "message.max.bytes"),
		from(integer("max.decompressed.message.bytes", "2147483639", 1,
			"The largest batch that a producer may send, once decompressed. 256 MiB is the most in any case."), "max.decompressed.message.bytes"),
		from(text("message.timestamp.type", "CreateTime", "Whether the producer or the broker sets timestamps.", "CreateTime", "LogAppendTime"),
			"log.message.timestamp.type"),
		from(long("message.timestamp.before.max.ms", maxLong, 0, "How far in the past a record's timestamp may be."),
			"log.message.timestamp.before.max.ms"),
		from(long("message.timestamp.after.max.ms", "3600000", 0, "How far in the future a record's timestamp may be."),
			"log.message.timestamp.after.max.ms"),
		from(integer("min.insync.replicas", "1", 1, "The in-sync replicas that a write with acks=all needs."), "min.insync.replicas"),
		from(boolean("unclean.leader.election.enable", "false", "Whether a replica that is out of sync may lead, which loses records."),
			"unclean.leader.election.enable"),
		from(text("compression.type", "producer", "The codec of stored batches; producer keeps them as they came.",
			"uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"), "compression.type"),
		from(atMost(9, integer("compression.gzip.level", "-1", -1, noEffect)), "compression.gzip.level"),
		from(atMost(17, integer("compression.lz4.level", "9", 1, noEffect)), "compression.lz4.level"),
		from(atMost(22, integer("compression.zstd.level", "3", -131072, noEffect)), "compression.zstd.level"),
		from(integer("index.interval.bytes", "4096", 0, noEffect), "log.index.interval.bytes"),
		from(integer("segment.index.bytes", "10485760", 4, noEffect), "log.index.size.max.bytes"),
		from(long("segment.jitter.ms", "0", 0, noEffect), "log.roll.jitter.ms", "log.roll.jitter.hours"),
		from(long("file.delete.delay.ms", "60000", 0, noEffect), "log.segment.delete.delay.ms"),
		from(boolean("preallocate", "false", noEffect), "log.preallocate"),
		from(long("local.retention.ms", "-2", -2, noEffect), "log.local.retention.ms"),
		from(long("local.retention.bytes", "-2", -2, noEffect), "log.local.retention.bytes"),
		boolean("remote.storage.enable", "false", noEffect),
		boolean("remote.log.copy.disable", "false", noEffect),
		boolean("remote.log.delete.on.disable", "false", noEffect),
		{Name: "leader.replication.throttled.replicas", Type: props.List, Check: checkReplicaList,
			Doc: "The replicas that leader.replication.throttled.rate limits while they lead, as partition:broker,... or *."},
		{Name: "follower.replication.throttled.replicas", Type: props.List, Check: checkReplicaList,
			Doc: "The replicas that follower.replication.throttled.rate limits while they follow, as partition:broker,... or *."},
	})
}

func checkReplicaList(value string) error {
	if !regexp.MustCompile(`^(\*|[\s,]*(\d+:\d+\s*(,[\s,]*|$))*)$`).MatchString(value) {
		return errors.New("must be * or a list of partition:broker")
	}
	return nil
}

// topicDefaultDefs returns the broker settings that topics fall back to. As in Kafka, the
// first name of each can change live, and its forms in minutes and hours cannot.
func topicDefaultDefs() []props.Def {
	defs := []props.Def{
		integer("log.retention.minutes", "", math.MinInt32, "Used when log.retention.ms is not set."),
		integer("log.retention.hours", "168", math.MinInt32, "Used when neither log.retention.ms nor log.retention.minutes is set."),
		integer("log.roll.hours", "168", 1, "Used when log.roll.ms is not set."),
		integer("log.roll.jitter.hours", "0", 0, noEffect),
	}
	for _, d := range topicDefs() {
		if len(d.Fallback) > 1 || d.Name == "flush.ms" {
			d.Default = "" // The form in hours has the default, or in Kafka only the topic has one.
		}
		if len(d.Fallback) > 0 {
			d.Name = d.Fallback[0]
			d.Fallback = nil
			defs = append(defs, d)
		}
	}
	return defs
}

// TopicValues returns a topic's settings in force: its overrides, then what the
// broker sets, then the defaults. It serves the schema of [Group] too.
func TopicValues(topic *props.Schema, overrides map[string]string, broker props.Values) props.Values {
	inherited := map[string]string{}
	for d := range topic.All() {
		for _, name := range d.Fallback {
			if broker.IsSet(name) {
				inherited[d.Name] = inherit(broker, name)
				break
			}
		}
	}
	return topic.Values(overrides, inherited)
}

// inherit returns a broker setting in the topic's unit. A negative time means "never".
func inherit(broker props.Values, name string) string {
	switch {
	case strings.HasSuffix(name, ".minutes"):
		return strconv.FormatInt(max(-1, broker.Long(name)*60_000), 10)
	case strings.HasSuffix(name, ".hours"):
		return strconv.FormatInt(max(-1, broker.Long(name)*3_600_000), 10)
	}
	return broker.String(name)
}
