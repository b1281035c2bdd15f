// Package consistency decides what a failover keeps, so that each of the source's transactions is visible wholly or not at all and no
// input is skipped or repeated. It is pure, with no I/O and no clock. docs/consistency.md gives the guarantee and the reasoning.
//
// A mark is a moment in every covered partition at once. Mark k+1 holds all that the source had when mark k ended. A piece is one
// producer's batches in one partition, up to their marker. A unit is pieces that stand or fall together. A Window takes in marks, and
// gives a Plan after each. A Scan carries a partition's part of that plan out.
//
// It rests on what Kafka promises:
//
//   - All of a committed transaction's data is below the source's high watermarks before any of its markers exists.
//   - A producer's next transaction waits until every marker of the last is replicated.
//   - Under transaction version 2, a marker has its data's epoch plus one, so a producer id and an epoch name one transaction.
//
// Invariants:
//
//   - The floor only rises, and no plan drops a transaction that was decided before the mark after the floor began.
//     So offsets that were read by then, and deletions that were seen by the floor, can be applied.
//   - A plan never has a COMMIT written that was not seen.
package consistency

import "cmp"

// A Partition names one in either cluster.
type Partition struct {
	Topic string
	Index int32
}

// Compare orders partitions by topic and index.
func (p Partition) Compare(other Partition) int {
	return cmp.Or(cmp.Compare(p.Topic, other.Topic), cmp.Compare(p.Index, other.Index))
}
