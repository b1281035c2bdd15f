package metadata

// This file holds the changes to one partition's leader and replicas.

// Elect moves leadership to the preferred replica or, if Unclean, gives a leaderless partition any live replica.
type Elect struct {
	PartitionID
	Unclean bool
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

// SetISR is a leader's proposal. Whether it is accepted or not, the partition's Epoch moves on, so that no
// delayed copy of it can be accepted later.
type SetISR struct {
	Leadership
	Epoch int32
	ISR   []int32
	// Joining gives, for a replica that is added, the broker epoch with which it fetched.
	Joining map[int32]int64
}

// LeaveISR takes a replica out of the ISR, unless it is the last member.
type LeaveISR struct {
	PartitionID
	Broker      int32
	BrokerEpoch int64
	Failed      bool // Its log has failed, and stays offline until the broker registers again.
}

// MaxRaisedEpoch caps RaiseEpoch.AtLeast, to leave room for a billion elections.
const MaxRaisedEpoch = 1 << 30

// RaiseEpoch begins a new leader epoch of at least AtLeast, under the same leader.
type RaiseEpoch struct {
	Leadership
	AtLeast int32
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
}
