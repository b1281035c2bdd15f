package settings

// This file has the settings as the code reads them, through props.Decode. Each one's meaning is in its definition.
// A duration that is too long for its type is the longest there is.

import "time"

// BrokerConfig holds the broker's settings that are fixed while it runs.
type BrokerConfig struct {
	Network      NetworkConfig
	Authorizer   AuthorizerConfig
	Controller   ControllerConfig
	Topics       TopicsConfig
	Replica      ReplicaConfig
	Log          LogConfig
	Offsets      OffsetsConfig
	Groups       GroupsConfig
	Transactions TransactionsConfig
	Metrics      MetricsConfig
}

// NetworkConfig is what the listeners allow.
type NetworkConfig struct {
	MaxRequestBytes        int           `setting:"socket.request.max.bytes"`
	MaxQueuedBytes         int64         `setting:"queued.max.request.bytes"`
	MaxConnections         int           `setting:"max.connections"`
	MaxPerIP               int           `setting:"max.connections.per.ip"`
	MaxPerIPOverrides      string        `setting:"max.connections.per.ip.overrides"`
	IdleTimeout            time.Duration `setting:"connections.max.idle.ms"`
	HandshakeTimeout       time.Duration `setting:"connections.max.handshake.ms"`
	SendBufferBytes        int           `setting:"socket.send.buffer.bytes"`
	ReceiveBufferBytes     int           `setting:"socket.receive.buffer.bytes"`
	RequestTimeout         time.Duration `setting:"request.timeout.ms"`
	FetchMaxBytes          int           `setting:"fetch.max.bytes"`
	FetchSessions          int           `setting:"max.incremental.fetch.session.cache.slots"`
	MaxDescribedPartitions int           `setting:"max.request.partition.size.limit"`
}

// AuthorizerConfig says whether ACLs are enforced, and on whom.
type AuthorizerConfig struct {
	Class          string `setting:"authorizer.class.name"`
	SuperUsers     string `setting:"super.users"`
	AllowUncovered bool   `setting:"allow.everyone.if.no.acl.found"`
}

// ControllerConfig governs brokers' sessions and leadership.
type ControllerConfig struct {
	SessionTimeout     time.Duration `setting:"broker.session.timeout.ms"`
	HeartbeatInterval  time.Duration `setting:"broker.heartbeat.interval.ms"`
	ElectionTimeout    time.Duration `setting:"controller.quorum.election.timeout.ms"`
	AutoJoin           bool          `setting:"controller.quorum.auto.join.enable"`
	Rebalance          bool          `setting:"auto.leader.rebalance.enable"`
	RebalanceInterval  time.Duration `setting:"leader.imbalance.check.interval.seconds"`
	ControlledShutdown bool          `setting:"controlled.shutdown.enable"`
}

// TopicsConfig governs creating and deleting topics.
type TopicsConfig struct {
	Partitions        int  `setting:"num.partitions"`
	ReplicationFactor int  `setting:"default.replication.factor"`
	AutoCreate        bool `setting:"auto.create.topics.enable"`
	Delete            bool `setting:"delete.topic.enable"`
}

// ReplicaConfig governs replication.
type ReplicaConfig struct {
	DurableAcks        bool          `setting:"durable.acks.enable"`
	MaxLag             time.Duration `setting:"replica.lag.time.max.ms"`
	Fetchers           int           `setting:"num.replica.fetchers"`
	FetchMinBytes      int32         `setting:"replica.fetch.min.bytes"`
	FetchMaxBytes      int32         `setting:"replica.fetch.response.max.bytes"`
	PartitionMaxBytes  int32         `setting:"replica.fetch.max.bytes"`
	FetchMaxWait       time.Duration `setting:"replica.fetch.wait.max.ms"`
	FetchBackoff       time.Duration `setting:"replica.fetch.backoff.ms"`
	SocketTimeout      time.Duration `setting:"replica.socket.timeout.ms"`
	ReceiveBufferBytes int           `setting:"replica.socket.receive.buffer.bytes"`
	CheckpointInterval time.Duration `setting:"replica.high.watermark.checkpoint.interval.ms"`
}

// ThrottleConfig holds the replication throttles, which change while the broker runs, in bytes a second.
type ThrottleConfig struct {
	LeaderRate   int64 `setting:"leader.replication.throttled.rate"`
	FollowerRate int64 `setting:"follower.replication.throttled.rate"`
}

// LogConfig governs the upkeep of logs.
type LogConfig struct {
	RetentionInterval   time.Duration `setting:"log.retention.check.interval.ms"`
	Cleaner             bool          `setting:"log.cleaner.enable"`
	CleanerBackoff      time.Duration `setting:"log.cleaner.backoff.ms"`
	CleanerMapBytes     int           `setting:"log.cleaner.dedupe.buffer.size"`
	MaxOpenFiles        int           `setting:"log.max.open.files"`
	ReserveBytes        int64         `setting:"log.disk.reserve.bytes"`
	ScrubInterval       time.Duration `setting:"log.scrub.interval.ms"`
	ScrubBytesPerSecond int           `setting:"log.scrub.bytes.per.second"`
	ProducerExpiry      time.Duration `setting:"producer.id.expiration.ms"`
}

// OffsetsConfig governs committed offsets, and the topic that holds them.
type OffsetsConfig struct {
	Partitions        int           `setting:"offsets.topic.num.partitions"`
	SegmentBytes      int           `setting:"offsets.topic.segment.bytes"`
	CommitTimeout     time.Duration `setting:"offsets.commit.timeout.ms"`
	Retention         time.Duration `setting:"offsets.retention.minutes"`
	RetentionInterval time.Duration `setting:"offsets.retention.check.interval.ms"`
	MaxMetadataBytes  int           `setting:"offset.metadata.max.bytes"`
}

// GroupsConfig holds what is the same for all groups.
type GroupsConfig struct {
	InitialRebalanceDelay time.Duration `setting:"group.initial.rebalance.delay.ms"`
	MinSessionTimeout     time.Duration `setting:"group.min.session.timeout.ms"`
	MaxSessionTimeout     time.Duration `setting:"group.max.session.timeout.ms"`
	MaxClassicSize        int           `setting:"group.max.size"`
	MaxConsumerSize       int           `setting:"group.consumer.max.size"`
	MaxShareSize          int           `setting:"group.share.max.size"`
	Assignors             []string      `setting:"group.consumer.assignors"`
	MaxShareSessions      int           `setting:"group.share.max.share.sessions"`
	LockDuration          time.Duration `setting:"group.share.record.lock.duration.ms"`
	MaxLockDuration       time.Duration `setting:"group.share.max.record.lock.duration.ms"`
}

// TransactionsConfig governs transactions, and the topic that holds their states.
type TransactionsConfig struct {
	MaxTimeoutMs   int           `setting:"transaction.max.timeout.ms"`
	IDExpiry       time.Duration `setting:"transactional.id.expiration.ms"`
	Verify         bool          `setting:"transaction.partition.verification.enable"`
	AbortInterval  time.Duration `setting:"transaction.abort.timed.out.transaction.cleanup.interval.ms"`
	ExpiryInterval time.Duration `setting:"transaction.remove.expired.transaction.cleanup.interval.ms"`
	Partitions     int           `setting:"transaction.state.log.num.partitions"`
	MinISR         int           `setting:"transaction.state.log.min.isr"`
	SegmentBytes   int           `setting:"transaction.state.log.segment.bytes"`
}

// MetricsConfig governs the HTTP listener.
type MetricsConfig struct {
	Listener      string `setting:"metrics.listener"`
	WebConfigFile string `setting:"web.config.file"`
	Pprof         bool   `setting:"metrics.pprof.enable"`
}

// TopicConfig holds a topic's settings in force.
type TopicConfig struct {
	CleanupPolicy        []string      `setting:"cleanup.policy"`
	Retention            time.Duration `setting:"retention.ms"`
	RetentionBytes       int64         `setting:"retention.bytes"`
	SegmentBytes         int64         `setting:"segment.bytes"`
	SegmentAge           time.Duration `setting:"segment.ms"`
	FlushMessages        int64         `setting:"flush.messages"`
	FlushInterval        time.Duration `setting:"flush.ms"`
	DeleteRetention      time.Duration `setting:"delete.retention.ms"`
	MinCompactionLag     time.Duration `setting:"min.compaction.lag.ms"`
	MaxCompactionLag     time.Duration `setting:"max.compaction.lag.ms"`
	MinDirtyRatio        float64       `setting:"min.cleanable.dirty.ratio"`
	MaxMessageBytes      int           `setting:"max.message.bytes"`
	MaxDecompressedBytes int           `setting:"max.decompressed.message.bytes"`
	Compression          string        `setting:"compression.type"`
	TimestampType        string        `setting:"message.timestamp.type"`
	MaxBeforeMs          int64         `setting:"message.timestamp.before.max.ms"`
	MaxAfterMs           int64         `setting:"message.timestamp.after.max.ms"`
	MinISR               int           `setting:"min.insync.replicas"`
	LeaderThrottled      []string      `setting:"leader.replication.throttled.replicas"`
	FollowerThrottled    []string      `setting:"follower.replication.throttled.replicas"`
	UncleanElection      bool          `setting:"unclean.leader.election.enable"`
}

// GroupConfig holds a group's settings in force.
type GroupConfig struct {
	ConsumerSessionTimeout    time.Duration `setting:"consumer.session.timeout.ms"`
	ConsumerHeartbeatInterval time.Duration `setting:"consumer.heartbeat.interval.ms"`
	ShareSessionTimeout       time.Duration `setting:"share.session.timeout.ms"`
	ShareHeartbeatInterval    time.Duration `setting:"share.heartbeat.interval.ms"`
	ShareOffsetReset          string        `setting:"share.auto.offset.reset"`
	ShareIsolationLevel       string        `setting:"share.isolation.level"`
	ShareRenew                bool          `setting:"share.renew.acknowledge.enable"`
	LockDuration              time.Duration `setting:"share.record.lock.duration.ms"`
	DeliveryLimit             int           `setting:"share.delivery.count.limit"`
	MaxLocks                  int64         `setting:"share.partition.max.record.locks"`
}
