// Package replication holds the decisions of Kafka's replication protocol: who is in sync, how far the high
// watermark may go, and where a follower must truncate. It does no I/O, reads no clock and knows nothing of
// mirrors, so that a seeded simulation can drive it.
//
// Safety rests on five rules:
//
//  1. The high watermark waits for every replica that the controller may count as in sync: the ISR, and any
//     replica that has been proposed for it.
//  2. A replica joins only once it has reached both the high watermark and the start of the leader's epoch.
//  3. A fetch counts as progress only if the follower's last epoch ends no earlier on the leader.
//  4. Progress belongs to one leader epoch and one start of the follower's broker.
//  5. A follower leaves the ISR before it discards records that it cannot fetch back by truncating.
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
	partition  metadata.Partition
	epochStart int64
	followers  []follower
	// proposal is with the controller. It stays until the partition's Epoch moves, whatever answer comes.
	proposal *Proposal
}

// A Proposal asks for a new ISR.
type Proposal struct {
	Epoch   int32 // Of the partition.
	ISR     []int32
	Joining map[int32]int64 // To the broker epoch with which each new member fetched.
}

// Lead starts an epoch on a log that ends at end.
func Lead(p metadata.Partition, end int64, now time.Time) *Leader {
	l := &Leader{epochStart: end}
	l.Observe(p, now)
	return l
}

// Observe takes in a newer version of the partition, in the same leader epoch.
func (l *Leader) Observe(p metadata.Partition, now time.Time) {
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

// Fetched takes in a follower's fetch while our log ends at end. It reports whether the follower diverges.
func (l *Leader) Fetched(req Fetch, log Epochs, end int64, now time.Time) (Divergence, bool) {
	d, diverges := Diverges(log, req.End, req.LastEpoch)
	f := l.follower(req.Replica)
	if f == nil || req.BrokerEpoch < f.brokerEpoch {
		return d, diverges
	}
	if f.brokerEpoch, f.start, f.end = req.BrokerEpoch, req.Start, req.End; diverges {
		f.end = unknown
	}
	if f.end >= end {
		f.caughtUp = now
	} else if f.end >= f.ourEnd && f.fetched.After(f.caughtUp) {
		f.caughtUp = f.fetched // Under steady writes a follower is never at the end, but keeps reaching where it was.
	}
	f.fetched, f.ourEnd = now, end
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
// It is -1 until each has fetched in this epoch. The high watermark is the highest value it has had.
func (l *Leader) Replicated(end int64) int64 {
	for _, f := range l.followers {
		if l.counts(f.id) {
			end = min(end, f.end)
		}
	}
	return end
}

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
func (l *Leader) Settled(highWatermark int64) bool { return highWatermark >= l.epochStart }

// View is what a proposal depends on besides the followers' fetches.
type View struct {
	End, HighWatermark int64
	Brokers            map[int32]*metadata.Broker
	MaxLag             time.Duration
	Now                time.Time
}

// Propose returns a change of the ISR if one is due and none is pending. The caller sends it until the
// controller has answered.
func (l *Leader) Propose(v View) (Proposal, bool) {
	if l.proposal != nil {
		return Proposal{}, false
	}
	var lagging, joining []int32
	for _, f := range l.followers {
		inTime := f.end >= v.End || v.Now.Sub(f.caughtUp) <= v.MaxLag
		if slices.Contains(l.partition.ISR, f.id) {
			if !inTime {
				lagging = append(lagging, f.id)
			}
		} else if b := v.Brokers[f.id]; inTime && f.end >= max(v.HighWatermark, l.epochStart) &&
			b != nil && b.State == metadata.Active && b.Epoch == f.brokerEpoch && !slices.Contains(l.partition.Offline, f.id) {
			joining = append(joining, f.id)
		}
	}
	if len(lagging)+len(joining) == 0 {
		return Proposal{}, false
	}
	l.proposal = &Proposal{
		Epoch: l.partition.Epoch, ISR: append(metadata.Without(l.partition.ISR, lagging...), joining...), Joining: map[int32]int64{},
	}
	for _, id := range joining {
		l.proposal.Joining[id] = l.follower(id).brokerEpoch
	}
	return *l.proposal, true
}
