package controller

// This file moves replicas between the ISR, the ELR and the last known ELR.

import (
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
)

// keepsEligible reports whether every leader in the cluster makes its high watermark wait for eligible replicas.
func (d *decision) keepsEligible() bool { return d.image.Format >= metadata.FormatEligibleReplicas }

// leave takes a replica out of the ISR unless it is the last member. It stays eligible however large the ISR
// is, since the other members may have crashed unnoticed. A leader that lives drops it at once if it can.
func (d *decision) leave(p *metadata.Partition, id int32) {
	p.Fallback = metadata.Without(p.Fallback, id)
	if len(p.ISR) < 2 || !slices.Contains(p.ISR, id) {
		return
	}
	p.ISR = metadata.Without(p.ISR, id)
	if d.keepsEligible() {
		p.ELR = append(slices.Clone(p.ELR), id)
	}
}

// distrust makes a replica that may have lost records show its log before it leads. An only replica has none to be compared with.
func (d *decision) distrust(p *metadata.Partition, id int32) {
	if !d.keepsEligible() || len(p.Replicas) == 1 || !slices.Contains(p.ISR, id) && !slices.Contains(p.ELR, id) {
		return
	}
	p.ISR = metadata.Without(p.ISR, id)
	p.ELR = metadata.Without(p.ELR, id)
	p.LastKnownELR = append(slices.Clone(p.LastKnownELR), id)
}

// disqualify forgets that a replica outside the ISR ever was eligible.
func disqualify(p *metadata.Partition, id int32) {
	p.Fallback = metadata.Without(p.Fallback, id)
	p.ELR = metadata.Without(p.ELR, id)
	p.LastKnownELR = metadata.Without(p.LastKnownELR, id)
}

// outsideISR returns those of ids that are replicas of p and not in its ISR.
func outsideISR(p metadata.Partition, ids []int32) []int32 {
	var kept []int32
	for _, id := range ids {
		if slices.Contains(p.Replicas, id) && !slices.Contains(p.ISR, id) {
			kept = append(kept, id)
		}
	}
	return kept
}
