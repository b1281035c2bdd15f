package replication

import (
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
)

// LeaderLog is what a proposal needs of the leader's log.
type LeaderLog interface {
	Epochs
	// EpochAt gives the leader epoch that covers offset, or -1.
	EpochAt(offset int64) int32
}

// View is what a proposal depends on besides the followers' fetches.
type View struct {
	Log                LeaderLog
	End, HighWatermark int64
	Brokers            map[int32]*metadata.Broker
	MaxLag             time.Duration
	Now                time.Time
}

// Propose returns a change of the ISR, or of the eligible replicas, if one is due and none is pending. The caller
// sends it until the controller has answered.
func (l *Leader) Propose(v View) (Proposal, bool) {
	if l.proposal != nil {
		return Proposal{}, false
	}
	lagging, joining := l.changesOfISR(v)
	isr := l.partition.ISR
	changed := len(lagging)+len(joining) > 0
	if changed {
		isr = append(metadata.Without(isr, lagging...), joining...)
	}
	var eligibility metadata.Eligibility
	if len(isr) < l.minISR {
		eligibility = l.eligibility(v, isr, lagging)
	}
	if !changed && eligibility.SameEligibility(l.partition.Eligibility) {
		return Proposal{}, false
	}
	l.proposal = &Proposal{Epoch: l.partition.Epoch, ISR: isr, Joining: map[int32]int64{}, Eligibility: eligibility}
	for _, id := range joining {
		l.proposal.Joining[id] = l.follower(id).brokerEpoch
	}
	return *l.proposal, true
}

func (l *Leader) changesOfISR(v View) (lagging, joining []int32) {
	for _, f := range l.followers {
		inTime := f.end >= v.End || v.Now.Sub(f.caughtUp) <= v.MaxLag
		if slices.Contains(l.partition.ISR, f.id) {
			if !inTime {
				lagging = append(lagging, f.id)
			}
			continue
		}
		b := v.Brokers[f.id]
		eligible := b != nil && b.State == metadata.Active && b.Epoch == f.brokerEpoch && !slices.Contains(l.partition.Offline, f.id)
		if eligible && inTime && f.end >= max(v.HighWatermark, l.epochStart) {
			joining = append(joining, f.id)
		}
	}
	return lagging, joining
}

// eligibility says who stays eligible beside isr, which is below min.insync.replicas, and where the high watermark waits.
func (l *Leader) eligibility(v View, isr, lagging []int32) metadata.Eligibility {
	next := l.partition.Eligibility
	next.ELR = metadata.Without(slices.Concat(next.ELR, lagging), isr...)
	next.LastKnownELR = metadata.Without(next.LastKnownELR, isr...)

	// Unless an earlier leader has said how far it got, it may have committed all that we inherited.
	target := max(v.HighWatermark, l.epochStart, l.mustCommit)
	if next.Committed != nil && Holds(v.Log, *next.Committed) {
		if l.mustCommit <= next.Committed.End {
			return next
		}
		target = max(v.HighWatermark, l.mustCommit)
	}
	lacks := func(id int32) bool {
		f := l.follower(id)
		return target > v.HighWatermark && f != nil && f.end < target
	}
	if slices.ContainsFunc(isr, lacks) {
		return next
	}
	next.Committed = &metadata.EpochEnd{Epoch: v.Log.EpochAt(target - 1), End: target}
	for _, id := range next.ELR {
		if lacks(id) {
			next.LastKnownELR = append(next.LastKnownELR, id)
		}
	}
	next.ELR = metadata.Without(next.ELR, next.LastKnownELR...)
	return next
}
