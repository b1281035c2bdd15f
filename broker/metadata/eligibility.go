package metadata

import "slices"

// Eligibility says which replicas outside the ISR may still lead (KIP-966). The controller adds every replica that
// it takes out of the ISR. Only the leader removes one that has kept its log, and until then the high watermark
// waits for it.
type Eligibility struct {
	// ELR lists the eligible leader replicas, each of which holds every committed record.
	ELR []int32 `json:"elr,omitempty"`
	// LastKnownELR lists replicas that did, but may no longer: their logs must be compared before one leads.
	LastKnownELR []int32 `json:"lk,omitempty"`
	// Committed is where the high watermark waits while the ISR is below min.insync.replicas, once the leader has
	// said so. A log that reaches it holds every committed record.
	Committed *EpochEnd `json:"c,omitempty"`
}

// SameEligibility reports whether two values say the same.
func (e Eligibility) SameEligibility(other Eligibility) bool {
	if (e.Committed == nil) != (other.Committed == nil) || e.Committed != nil && *e.Committed != *other.Committed {
		return false
	}
	return slices.Equal(e.ELR, other.ELR) && slices.Equal(e.LastKnownELR, other.LastKnownELR)
}

// Candidates lists the replicas that held every committed record when the controller last knew of their logs.
func (p Partition) Candidates() []int32 { return slices.Concat(p.ISR, p.ELR, p.LastKnownELR) }

// An EpochEnd is the exclusive end of some records, and the leader epoch of the last of them, or -1 if there is none.
type EpochEnd struct {
	Epoch int32 `json:"e"`
	End   int64 `json:"o"`
}

// A LogReport is what a replica says of its log while its partition has no leader.
type LogReport struct {
	Broker      int32
	BrokerEpoch int64
	// Epochs says where the log's latest leader epochs end, oldest first, and Start where the oldest begins.
	// The last is the end of the log, so there is at least one.
	Start  int64
	Epochs []EpochEnd
	// Damaged is set if some of its records cannot be read.
	Damaged bool `json:",omitempty"`
	// Unreadable is set if the log does not open. Its end is then the last one checkpointed, with no epoch.
	Unreadable bool `json:",omitempty"`
}

// Last is the end of the log.
func (r LogReport) Last() EpochEnd { return r.Epochs[len(r.Epochs)-1] }

// EpochEnd gives the largest known epoch that is at most epoch, and where it ends. If there is none, it gives epoch and Start.
func (r LogReport) EpochEnd(epoch int32) (found int32, endOffset int64) {
	for _, e := range slices.Backward(r.Epochs) {
		if e.Epoch <= epoch {
			return e.Epoch, e.End
		}
	}
	return epoch, r.Start
}
