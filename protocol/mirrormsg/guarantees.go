package mirrormsg

// The guarantees that a failover can give, each of which includes those before it. They are stored, so none may be renamed.
const (
	// GuaranteeNone: a transaction may be partly visible, and a group may be ahead of its output.
	GuaranteeNone = "none"
	// GuaranteeAtLeastOnce: an application that commits with or after its output skips no input that is in the copy.
	GuaranteeAtLeastOnce = "at-least-once"
	// GuaranteeWholeTransactions: each transaction is visible wholly or not at all, and each producer keeps a prefix of its own.
	GuaranteeWholeTransactions = "whole-transactions"
	// GuaranteeExactlyOnce: an application that commits its offsets in its transactions repeats nothing.
	GuaranteeExactlyOnce = "exactly-once"
)

// The values of mirror.failover.consistency.
const (
	ConsistencyTransactions = "transactions"
	ConsistencyNone         = "none"
)

// ReadinessPrefix begins each warning of what would break for applications after a failover, although the copy is sound.
const ReadinessPrefix = "readiness: "
