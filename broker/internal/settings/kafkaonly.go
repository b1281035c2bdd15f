package settings

import (
	"strings"

	"github.com/kmirror/kmirror/protocol/props"
	"github.com/kmirror/kmirror/protocol/security"
)

// kafkaOnlyDefs names settings that have no meaning here: those of Apache Kafka's brokers, and some that installers add.
// Knowing them tells a real name from a near miss of one. Any other unknown name is ignored just as they are.
func kafkaOnlyDefs() []props.Def {
	const names = `
		add.partitions.to.txn.retry.backoff.max.ms add.partitions.to.txn.retry.backoff.ms alter.config.policy.class.name
		background.threads client.quota.callback.class controller.quorum.append.linger.ms
		controller.quorum.election.backoff.max.ms controller.quorum.fetch.max.bytes controller.quorum.fetch.snapshot.max.bytes
		controller.quorum.fetch.timeout.ms controller.quorum.request.timeout.ms controller.quorum.retry.backoff.ms
		controller.socket.timeout.ms cordoned.log.dirs create.topic.policy.class.name
		delete.records.purgatory.purge.interval.requests early.start.listeners fetch.purgatory.purge.interval.requests
		follower.fetch.last.tiered.offset.enable group.consumer.assignment.interval.ms group.consumer.max.assignment.interval.ms
		group.consumer.migration.policy group.consumer.min.assignment.interval.ms group.coordinator.append.linger.ms
		group.coordinator.background.threads group.coordinator.cached.buffer.max.bytes group.coordinator.rebalance.protocols
		group.coordinator.threads group.share.assignment.interval.ms group.share.assignors
		group.share.max.assignment.interval.ms group.share.min.assignment.interval.ms initial.broker.registration.timeout.ms
		kafka.metrics.polling.interval.secs kafka.metrics.reporters log.cleaner.io.buffer.load.factor log.cleaner.io.buffer.size
		log.cleaner.io.max.bytes.per.second log.cleaner.threads log.dir.failure.timeout.ms
		log.flush.offset.checkpoint.interval.ms log.flush.scheduler.interval.ms log.flush.start.offset.checkpoint.interval.ms
		max.connection.creation.rate metadata.log.dir metadata.log.max.record.bytes.between.snapshots
		metadata.log.max.snapshot.interval.ms metadata.log.segment.bytes metadata.log.segment.ms metadata.max.idle.interval.ms
		metadata.max.retention.bytes metadata.max.retention.ms metric.reporters metrics.num.samples metrics.recording.level
		metrics.sample.window.ms num.io.threads num.network.threads num.recovery.threads.per.data.dir
		num.replica.alter.log.dirs.threads offsets.load.buffer.size offsets.topic.compression.codec
		producer.purgatory.purge.interval.requests queued.max.requests replica.selector.class share.coordinator.append.linger.ms
		share.coordinator.cached.buffer.max.bytes share.coordinator.load.buffer.size
		share.coordinator.snapshot.update.records.per.snapshot share.coordinator.state.topic.compression.codec
		share.coordinator.state.topic.min.isr share.coordinator.state.topic.num.partitions
		share.coordinator.state.topic.replication.factor share.coordinator.state.topic.segment.bytes share.coordinator.threads
		share.coordinator.write.timeout.ms share.fetch.purgatory.purge.interval.requests socket.connection.setup.timeout.max.ms
		socket.connection.setup.timeout.ms socket.listen.backlog.size telemetry.max.bytes transaction.state.log.load.buffer.size
		transaction.two.phase.commit.enable
		fetch.min.bytes logs.dir sasl.mechanism security.protocol`
	var defs []props.Def
	for _, name := range append(strings.Fields(names), security.Inert()...) {
		defs = append(defs, props.Def{Name: name})
	}
	return defs
}
