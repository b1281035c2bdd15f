package lifecycle

// This file keeps what was wrong with a log that has been replaced, since a replica that still has it may come to lead.

import (
	"time"

	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// Superseded describes the logs of this AddEpoch that have been replaced. A log is known by the leader epoch of its first batch.
type Superseded struct {
	// Causes hold for a log from before Epoch.
	Epoch  int32   `json:"epoch"`
	Causes []Cause `json:"causes,omitempty"`
	// A log from before AlignedEpoch may hold local writes, and Request is the last that it had answered. AlignedEpoch <= Epoch.
	AlignedEpoch int32 `json:"alignedEpoch,omitzero"`
	Request      int64 `json:"request,omitzero"`
	// MirroredEnd is that log's Receipt.MirroredEnd.
	MirroredEnd int64          `json:"mirroredEnd,omitzero"`
	Unknown     stored.Unknown `json:"-"`
}

// supersede returns r.Superseded once the log that r describes has been replaced by one of the given epoch.
func (r Record) supersede(epoch int32) Superseded {
	s := r.Superseded
	s.Epoch = epoch
	wrong := Record{Causes: s.Causes}
	for _, c := range r.Causes {
		if NeedsRepair(c.Kind) {
			wrong = wrong.WithCause(c)
		}
	}
	s.Causes = wrong.Causes
	if !r.Aligned {
		s.AlignedEpoch = epoch
		s.Request = r.Request
		s.MirroredEnd = r.MirroredEnd()
	}
	return s
}

// Reinstate returns the record for a log whose first batch has firstEpoch, and reports whether that is one which had been replaced.
func (r Record) Reinstate(firstEpoch int32, now time.Time) (Record, bool) {
	s := r.Superseded
	if firstEpoch < 0 || firstEpoch >= s.Epoch {
		return r, false
	}
	r.Superseded = Superseded{} // From here on the record itself describes that log.
	r.Rewrites++
	for _, c := range s.Causes {
		r = r.WithCause(c)
	}
	failingOver := r.State == mirrormsg.Stopping || r.State == mirrormsg.Stopped
	if failingOver {
		r.State = mirrormsg.Stopping // Its receipt is of the other log.
	}
	if firstEpoch >= s.AlignedEpoch {
		return r, true
	}
	r.Aligned = false
	if failingOver {
		r.Receipt.Unaligned = true
		r.Receipt.MirroredEnd = s.MirroredEnd
		return r, true
	}
	r.State = mirrormsg.Preparing
	r.SinceMillis = now.UnixMilli()
	r.Request = s.Request // The cut that the last request allowed is still to be made in this log.
	return r, true
}
