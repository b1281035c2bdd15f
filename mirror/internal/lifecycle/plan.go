package lifecycle

// This file decides what a failover's plan means for one partition.

import (
	"github.com/kmirror/kmirror/mirror/internal/consistency"
	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// A Plan is one topic's part of a failover. It is stored with the request, and never changes.
type Plan struct {
	// Promoted says that the source stood still and all of it was here, so that there is nothing to decide.
	Promoted bool `json:"promoted,omitzero"`
	// Serial is the same for topics that fail over by one plan.
	Serial int64 `json:"serial,omitzero"`
	// Guarantee holds in the partitions that are covered and proven.
	Guarantee string                `json:"guarantee,omitempty"`
	Topic     consistency.TopicPlan `json:"topic,omitzero"`
	Unknown   stored.Unknown        `json:"-"`
}

// For returns a partition's part, and the guarantee once that is carried out. It reports whether the log may have to be cut.
// The plan may be nil.
func (p *Plan) For(index int32) (part consistency.PartitionPlan, guarantee string, mayCut bool) {
	if p == nil {
		return part, "", false
	}
	part = p.Topic.Of(index)
	switch {
	case p.Promoted:
		return part, mirrormsg.GuaranteeExactlyOnce, false
	case part.Uncovered:
		return part, "", false
	case part.Unproven:
		return part, mirrormsg.GuaranteeAtLeastOnce, false
	}
	return part, p.Guarantee, true
}

// WhyVoid returns why a log that ends at end is not the one that its part of a plan was made for, or "".
func WhyVoid(part consistency.PartitionPlan, r Record, end int64) string {
	switch {
	case part.Rewrites != r.Rewrites:
		return "its log has been cut, repaired or overtaken by the source's retention since the plan was made"
	case end < part.End:
		return "its log has lost records since the plan was made"
	}
	return ""
}

// RolledBack returns the receipt after a rollback that takes some records from consumers.
func (r Receipt) RolledBack(rollback consistency.Rollback, records int64, abortedTransactions int) Receipt {
	if r.LostRecords != NotKnown {
		r.LostRecords += rollback.End - rollback.Offset
	}
	r.LastMirroredOffset = rollback.Offset - 1
	r.RolledBackRecords = records
	r.AbortedTransactions = int32(abortedTransactions)
	return r
}

// FallenShort returns the receipt of a partition in which the plan could not be carried out.
func (r Receipt) FallenShort(why string) Receipt {
	r.Guarantee = ""
	r.Shortfall = why
	return r
}

// WithoutRollback returns the record of a failover whose cut cannot be made, in a log that ends at end.
func (r Record) WithoutRollback(end int64, why string) Record {
	if r.Receipt.LostRecords != NotKnown {
		r.Receipt.LostRecords -= end - r.Rollback.Offset
	}
	r.Receipt.LastMirroredOffset = end - 1
	r.Receipt.RolledBackRecords = 0
	r.Receipt = r.Receipt.FallenShort(why)
	r.Rollback = consistency.Rollback{}
	return r
}
