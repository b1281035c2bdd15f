// Package settings defines the settings of brokers, topics and groups, under Apache
// Kafka 4.x's names and defaults, and turns a server.properties into a [Node].
//
// A topic or group setting has the same default as the broker setting that it falls back to.
package settings

import (
	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

const (
	maxInt  = "2147483647"
	maxLong = "9223372036854775807"
)

// Broker returns the broker's settings, with those that extensions add.
func Broker(extra ...props.Def) *props.Schema {
	return props.NewSchema(nodeDefs(), networkDefs(), controllerDefs(), replicaDefs(), logDefs(), topicDefaultDefs(),
		offsetDefs(), groupDefs(), shareDefs(), transactionDefs(), securityDefs(), extra)
}

// integer defines a 32-bit setting that is at least lo.
func integer(name, value string, lo int64, doc string) props.Def {
	return props.Def{Name: name, Type: props.Int, Default: value, Min: lo, Max: 1<<31 - 1, Doc: doc}
}

// long defines a 64-bit setting that is at least lo.
func long(name, value string, lo int64, doc string) props.Def {
	return props.Def{Name: name, Type: props.Long, Default: value, Min: lo, Max: 1<<63 - 1, Doc: doc}
}

func boolean(name, value, doc string) props.Def {
	return props.Def{Name: name, Type: props.Bool, Default: value, Doc: doc}
}

func text(name, value, doc string, oneOf ...string) props.Def {
	return props.Def{Name: name, Default: value, Doc: doc, OneOf: oneOf}
}

func list(name, value, doc string, oneOf ...string) props.Def {
	return props.Def{Name: name, Type: props.List, Default: value, Doc: doc, OneOf: oneOf}
}

func atMost(hi int64, d props.Def) props.Def {
	d.Max = hi
	return d
}

func nodeDefs() []props.Def {
	return []props.Def{
		integer("node.id", "1", 0, "This node's id, unique in the cluster."),
		integer("broker.id", "-1", -1, "An older name for node.id."),
		text("broker.rack", "", "The rack or zone of this node. Replicas are spread across racks."),
		list("process.roles", "broker,controller", "Every node is a broker. One that has a controller listener can be a voter too.",
			"broker", "controller"),
		list("log.dirs", "./kmirror-data", "The directories that hold this node's data."),
		list("log.dir", "", "Used when log.dirs is not set."),
		list("listeners", "PLAINTEXT://127.0.0.1:9092", "The addresses to listen on, each as NAME://host:port. Port 0 picks a free port."),
		list("advertised.listeners", "", "The addresses that clients and other nodes are given, where they differ from listeners."),
		list("listener.security.protocol.map", "", "The protocol of each listener that is not named after one, as NAME:PROTOCOL."),
		text("inter.broker.listener.name", "", "The listener that brokers use to reach each other."),
		text("security.inter.broker.protocol", "PLAINTEXT", "Picks the inter-broker listener when inter.broker.listener.name is not set.",
			security.Protocols()...),
		list("controller.listener.names", "", "The listeners that carry the metadata quorum's traffic."),
		list("controller.quorum.voters", "", "The voters that form a new cluster, as id@host:port. Afterwards the metadata log says who votes."),
		list("controller.quorum.bootstrap.servers", "", "Controller listeners at which to find the cluster, as host:port. "+
			"With no other node here or in controller.quorum.voters, a node with no data forms a cluster of one."),
	}
}

func networkDefs() []props.Def {
	return []props.Def{
		text("metrics.listener", "", "The host:port that serves metrics, health checks and the status page over HTTP; off when unset."),
		text("web.config.file", "", "Prometheus's web configuration file, which gives metrics.listener TLS and users."),
		boolean("metrics.pprof.enable", "false", "Whether metrics.listener also serves Go's profiles, under /debug/pprof/."),
		integer("socket.send.buffer.bytes", "-1", -1, "The send buffer of accepted connections; -1 leaves it to the kernel."),
		integer("socket.receive.buffer.bytes", "-1", -1, "The receive buffer of accepted connections; -1 leaves it to the kernel."),
		integer("socket.request.max.bytes", "104857600", 1, "The largest request."),
		long("connections.max.idle.ms", "600000", -1, "A connection is closed after being idle this long."),
		integer("max.connections", maxInt, 0, "The most connections open at once."),
		long("queued.max.request.bytes", "536870912", -1,
			"The memory that large requests, their decompressed batches and their answers may hold at once; -1 for no limit."),
		integer("request.timeout.ms", "30000", 1, "How long a broker waits for another's response."),
		integer("fetch.max.bytes", "57671680", 1024, "The most bytes in a fetch response, unless its first batch is larger."),
		integer("max.incremental.fetch.session.cache.slots", "1000", 0, "The most fetch sessions kept."),
		integer("max.request.partition.size.limit", "2000", 1, "The most partitions in one DescribeTopicPartitions response."),
	}
}

func controllerDefs() []props.Def {
	return []props.Def{
		integer("num.partitions", "1", 1, "The partitions of a topic created without a count."),
		atMost(1<<15-1, integer("default.replication.factor", "1", 1, "The replicas of a topic created without a count.")),
		boolean("auto.create.topics.enable", "true", "Whether asking for an unknown topic creates it."),
		boolean("delete.topic.enable", "true", "Whether topics can be deleted."),
		integer("broker.session.timeout.ms", "9000", 1, "A broker that sends no heartbeat for this long loses its partitions."),
		integer("broker.heartbeat.interval.ms", "2000", 1, "The time between a broker's heartbeats."),
		boolean("auto.leader.rebalance.enable", "true", "Whether leadership returns to each partition's first replica."),
		long("leader.imbalance.check.interval.seconds", "300", 1, "How often leadership returns to first replicas."),
		boolean("controlled.shutdown.enable", "true", "Whether a stopping broker first hands over its partitions."),
		integer("controller.quorum.election.timeout.ms", "1000", 1, "A voter that hears from no leader for this long starts an election."),
		boolean("controller.quorum.auto.join.enable", "false", "Whether a node with a controller listener makes itself a voter when it starts."),
	}
}

func replicaDefs() []props.Def {
	return append(dynamic([]props.Def{
		long("leader.replication.throttled.rate", maxLong, 1, "The bytes a second that this broker sends for its throttled leaders."),
		long("follower.replication.throttled.rate", maxLong, 1, "The bytes a second that this broker fetches for its throttled followers."),
		long("replica.alter.log.dirs.io.max.bytes.per.second", maxLong, 1, noEffect),
	}),
		long("replica.lag.time.max.ms", "30000", 1, "A follower that has not caught up for this long leaves the in-sync replicas."),
		boolean("durable.acks.enable", "true", "Whether a write with acks=all, or a coordinator's, that only one replica holds is synced "+
			"to disk before it is answered. Apache Kafka does not do so."),
		integer("num.replica.fetchers", "1", 1, "The connections that fetch from each leader."),
		integer("replica.fetch.max.bytes", "1048576", 0, "The bytes that a follower asks for per partition."),
		integer("replica.fetch.min.bytes", "1", 0, "The bytes that a follower's fetch waits for."),
		integer("replica.fetch.wait.max.ms", "500", 0, "The longest that a follower's fetch waits."),
		integer("replica.fetch.backoff.ms", "1000", 0, "The pause after a failed fetch."),
		integer("replica.fetch.response.max.bytes", "10485760", 0, "The bytes that a follower asks for per fetch."),
		integer("replica.socket.timeout.ms", "30000", 1, "How long a follower waits for a response."),
		integer("replica.socket.receive.buffer.bytes", "-1", -1, "A follower's receive buffer; -1 leaves it to the kernel."),
		long("replica.high.watermark.checkpoint.interval.ms", "5000", 1, "How often high watermarks are saved."),
	)
}

func logDefs() []props.Def {
	return []props.Def{
		long("log.retention.check.interval.ms", "300000", 1, "How often logs are checked for segments to delete."),
		boolean("log.cleaner.enable", "true", "Whether compacted topics are compacted."),
		long("log.cleaner.backoff.ms", "15000", 0, "The cleaner's pause when there is nothing to compact."),
		long("log.cleaner.dedupe.buffer.size", "134217728", 1, "The memory for the cleaner's map of keys."),
		integer("log.max.open.files", "1024", 1, "The most segment files kept open while idle. "+
			"At most a quarter of the process's limit on open files is used."),
		long("log.disk.reserve.bytes", "0", 0, "The space on each data directory's disk that is kept for metadata, internal topics and "+
			"a failover. 0 stands for 2% of the disk, within 64 MiB and 1 GiB, and at most a fifth of it."),
		long("log.scrub.interval.ms", "604800000", 1, "How often every stored file is read and checked for damage."),
		integer("log.scrub.bytes.per.second", "33554432", 65536, "How fast the scrub reads each data directory."),
		integer("producer.id.expiration.ms", "86400000", 1, "A partition forgets a producer that has been idle this long."),
	}
}
