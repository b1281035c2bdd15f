package settings

import "github.com/kmirror/kmirror/protocol/props"

func transactionDefs() []props.Def {
	return []props.Def{
		integer("transaction.max.timeout.ms", "900000", 1, "The longest transaction timeout that a producer may ask for."),
		integer("transaction.abort.timed.out.transaction.cleanup.interval.ms", "10000", 1, "How often transactions that timed out are aborted."),
		integer("transaction.remove.expired.transaction.cleanup.interval.ms", "3600000", 1, "How often expired transactional ids are removed."),
		integer("transactional.id.expiration.ms", "604800000", 1, "A transactional id expires after being idle this long."),
		boolean("transaction.partition.verification.enable", "true", "Whether a write must belong to an open transaction."),
		integer("transaction.state.log.num.partitions", "50", 1, "The partitions of __transaction_state."),
		atMost(1<<15-1, integer("transaction.state.log.replication.factor", "3", 1, "The replicas of __transaction_state.")),
		integer("transaction.state.log.min.isr", "2", 1, "The min.insync.replicas of __transaction_state."),
		integer("transaction.state.log.segment.bytes", "104857600", 1, "The segment size of __transaction_state."),
	}
}
