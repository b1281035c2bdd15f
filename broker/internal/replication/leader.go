// Package replication holds the decisions of Kafka's replication protocol: who is in sync, how far the high
// watermark may go, and where a follower must truncate. It does no I/O, reads no clock and knows nothing of
// mirrors, so that a seeded simulation can drive it.
//
// Safety rests on six rules:
//
//  1. The high watermark waits for every replica that the controller may elect: the ISR, any replica that has
//     been proposed for it, and those that are still eligible.
//  2. A replica joins only once it has reached both the high watermark and the start of the leader's epoch.
//  3. A fetch counts as progress only if the follower's last epoch ends no earlier on the leader.
//  4. Progress belongs to one leader epoch and one start of the follower's broker.
//  5. A follower leaves the ISR before it discards records that it cannot fetch back by truncating.
//  6. Below min.insync.replicas the high watermark stays at an offset that the controller knows, and a replica
//     stays in the ELR only if it holds all below that offset.
package replication

import (
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
)

// unknown is the end of a follower that has not yet fetched in agreement with us.
const unknown = -1

type follower struct {
	id          int32
	brokerEpoch int64
	start, end  int64
	// caughtUp is the last time at which the follower is known to have held all that we had.
	caughtUp time.Time
	// At its previous fetch the time was fetched, and our log ended at ourEnd.
	fetched time.Time
	ourEnd  int64
}

// A Leader is a partition's leader for one epoch. It is not safe for concurrent use.
type Leader struct {
	partition  *metadata.Partition // Never changed.
	minISR     int                 // At most the number of replicas.
	epochStart int64
	mustCommit int64 // See Commit.
	followers  []follower
	// proposal is with the controller. It stays until the partition's Epoch moves, whatever answer comes.
	proposal *Proposal
}

// A Proposal asks for a new ISR, and says which other replicas stay eligible.
type Proposal struct {
	Epoch   int32 // Of the partition.
	ISR     []int32
	Joining map[int32]int64 // To the broker epoch with which each new member fetched.
	metadata.Eligibility
}

// Lead starts an epoch on a log that ends at end.
func Lead(p *metadata.Partition, minISR int, end int64, now time.Time) *Leader {
	l := &Leader{partition: p, epochStart: end}
	l.Observe(p, minISR, now)
	return l
}

// Observe takes in a newer version of the partition or of its min.insync.replicas, in the same leader epoch.
func (l *Leader) Observe(p *metadata.Partition, minISR int, now time.Time) {
	l.minISR = min(minISR, len(p.Replicas))
	if l.proposal != nil && p.Epoch != l.proposal.Epoch {
		l.proposal = nil
	}
	l.followers = slices.DeleteFunc(l.followers, func(f follower) bool { return !slices.Contains(p.Replicas, f.id) })
	for _, id := range p.Replicas {
		f := l.follower(id)
		switch {
		case id == p.Leader:
		case f == nil:
			l.followers = append(l.followers, follower{id: id, end: unknown, caughtUp: now})
		case slices.Contains(p.ISR, id) && !slices.Contains(l.partition.ISR, id):
			f.caughtUp = now // A new member gets the full time allowed.
		}
	}
	l.partition = p
}

func (l *Leader) follower(id int32) *follower {
	if i := slices.IndexFunc(l.followers, func(f follower) bool { return f.id == id }); i >= 0 {
		return &l.followers[i]
	}
	return nil
}

// Epochs is the part of a log that replication decides by.
type Epochs interface {
	// EpochEnd gives the largest known epoch that is at most epoch, and where the next one starts.
	EpochEnd(epoch int32) (found int32, endOffset int64)
}

// A Fetch is a follower's statement of what it holds.
type Fetch struct {
	Replica     int32
	BrokerEpoch int64
	Start, End  int64
	LastEpoch   int32
}

// A Divergence tells a follower that our Epoch, the last one that it may share, ends at End.
type Divergence struct {
	Epoch int32
	End   int64
}

// Diverges reports whether a log that ends at end, in lastEpoch, holds records that ours does not.
func Diverges(ours Epochs, end int64, lastEpoch int32) (Divergence, bool) {
	epoch, epochEnd := ours.EpochEnd(lastEpoch)
	return Divergence{epoch, epochEnd}, epoch < lastEpoch || epochEnd < end
}

// Holds reports whether a log has all the records of one that ends at other.
func Holds(log Epochs, other metadata.EpochEnd) bool {
	_, diverges := Diverges(log, other.End, other.Epoch)
	return !diverges
}

// Fetched takes in a follower's fetch while our log ends at end. It reports whether the follower diverges.
func (l *Leader) Fetched(req Fetch, log Epochs, end int64, now time.Time) (Divergence, bool) {
	d, diverges := Diverges(log, req.End, req.LastEpoch)
	f := l.follower(req.Replica)
	if f == nil || req.BrokerEpoch < f.brokerEpoch {
		return d, diverges
	}
	f.brokerEpoch = req.BrokerEpoch
	f.start = req.Start
	f.end = req.End
	if diverges {
		f.end = unknown
	}
	if f.end >= end {
		f.caughtUp = now
	} else if f.end >= f.ourEnd && f.fetched.After(f.caughtUp) {
		f.caughtUp = f.fetched // Under steady writes a follower is never at the end, but keeps reaching where it was.
	}
	f.fetched = now
	f.ourEnd = end
	return d, diverges
}

// Appending is called before our log grows from end. A follower that is there has been in sync until now,
// although an idle fetch session does not mention the partition.
func (l *Leader) Appending(end int64, now time.Time) {
	for i := range l.followers {
		if f := &l.followers[i]; f.end >= end {
			f.caughtUp = now
		}
	}
}

// counts reports whether the controller may hold a replica to be in sync.
func (l *Leader) counts(id int32) bool {
	return slices.Contains(l.partition.ISR, id) || l.proposal != nil && slices.Contains(l.proposal.ISR, id)
}

// Replicated is the offset up to which every replica that counts holds our log, which ends at end.
// It is -1 until each has fetched in this epoch.
func (l *Leader) Replicated(end int64) int64 {
	for _, f := range l.followers {
		if l.counts(f.id) {
			end = min(end, f.end)
		}
	}
	return end
}

// Copied reports whether a replica that counts holds our log up to end.
func (l *Leader) Copied(end int64) bool {
	return slices.ContainsFunc(l.followers, func(f follower) bool { return f.end >= end && l.counts(f.id) })
}

// HighWatermark is how far the high watermark may go now, on a log that ends at end, or -1 if it must wait.
// The high watermark is the highest value that this has had.
func (l *Leader) HighWatermark(log Epochs, end int64) int64 {
	p := l.partition
	switch {
	case p.Committed != nil && Holds(log, *p.Committed):
		return p.Committed.End
	case p.Committed != nil, len(p.ISR) < l.minISR, l.proposal != nil && l.proposal.Committed != nil:
		return unknown
	}
	end = l.Replicated(end)
	for _, f := range l.followers {
		if slices.Contains(p.ELR, f.id) || slices.Contains(p.LastKnownELR, f.id) {
			end = min(end, f.end)
		}
	}
	return end
}

// Commit lets the high watermark reach end as soon as the ISR holds that much, however small the ISR is.
func (l *Leader) Commit(end int64) { l.mustCommit = end }

// LowWatermark is the lowest log start among the replicas that count.
func (l *Leader) LowWatermark(start int64) int64 {
	for _, f := range l.followers {
		if l.counts(f.id) {
			start = min(start, f.start)
		}
	}
	return start
}

// Settled reports whether the high watermark is at least what any earlier leader gave out.
func (l *Leader) Settled(highWatermark int64) bool {
	committed := l.partition.Committed
	return highWatermark >= l.epochStart || committed != nil && highWatermark >= committed.End
}
