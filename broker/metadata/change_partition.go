package metadata

// This file holds the changes to one partition's leader and replicas.

// Elect moves leadership to the preferred replica or, if Unclean, gives a leaderless partition the best live replica.
type Elect struct {
	PartitionID
	Unclean bool
	Logs    []LogReport `json:",omitempty"` // Of the replicas that answered, for an unclean election.
}

// Reassign starts moving a partition, or with no Replicas cancels the move.
type Reassign struct {
	PartitionID
	Replicas  []int32
	KeepCount bool // Refuse a change of replication factor.
}

// Leadership is one leader epoch of a partition. A change that carries one fails once that epoch has ended.
type Leadership struct {
	PartitionID
	LeaderEpoch int32
}

// AlterPartition is a leader's proposal. Whether it is accepted or not, the partition's Epoch moves on, so that no
// delayed copy of it can be accepted later.
type AlterPartition struct {
	Leadership
	Epoch int32
	ISR   []int32
	// Joining gives, for a replica that is added, the broker epoch with which it fetched.
	Joining map[int32]int64
	Eligibility
}

// LeaveISR takes a replica out of the ISR, unless it is the last member. Without Failed, the replica is about to
// discard its log, and so stops being eligible too.
type LeaveISR struct {
	PartitionID
	Broker      int32
	BrokerEpoch int64
	// Failed makes the replica offline until RestoreReplica, or until the broker registers again.
	Failed bool
	// Unreadable adds that its log does not open, so that it leaves even as the last member if there are other replicas.
	Unreadable bool `json:",omitempty"`
}

// MaxRaisedEpoch caps RaiseEpoch.AtLeast, to leave room for a billion elections.
const MaxRaisedEpoch = 1 << 30

// RaiseEpoch begins a new leader epoch of at least AtLeast, under the same leader.
type RaiseEpoch struct {
	Leadership
	AtLeast int32
	// Alone makes the rest of the ISR the partition's Fallback, since the leader is about to replace its log. A leader that is
	// shutting down gets only the new epoch.
	Alone bool `json:",omitempty"`
}

// MakeWritable ends a partition's being read-only, if its topic's ReadOnly is ending.
type MakeWritable struct {
	Leadership
	Grace *RetentionGrace `json:",omitempty"`
}

// RestoreReplica says that a log that had failed works again, so that its replica may rejoin the ISR.
type RestoreReplica struct {
	PartitionID
	Broker      int32
	BrokerEpoch int64
}

// ElectByLogs gives a partition that has no replica known to be whole the leader with the best log.
type ElectByLogs struct {
	Leadership
	Logs []LogReport
	// Waited is set if the replicas that are down have had a session's time to come back with the others.
	Waited bool
}
