package consistency

// This file applies a partition's part of a plan to its log.

import (
	"slices"

	"github.com/kmirror/kmirror/mirror/internal/stored"
	"github.com/kmirror/kmirror/protocol/batch"
)

// A Rollback is how a log is changed: it is cut at Offset, filled with nothing up to End, and given Commits. Whatever is then
// open is aborted. The zero Rollback changes nothing. Its JSON is stored.
type Rollback struct {
	Offset  int64          `json:"offset"`
	End     int64          `json:"end"` // The log's before the cut, so that no offset is used twice.
	Commits []Commit       `json:"commits,omitempty"`
	Unknown stored.Unknown `json:"-"`
}

// Cuts reports whether r changes anything.
func (r Rollback) Cuts() bool { return r.Offset < r.End }

// A Commit is a COMMIT that was cut, and is written again.
type Commit struct {
	Producer         int64          `json:"producer"`
	Epoch            int16          `json:"epoch"`
	CoordinatorEpoch int32          `json:"coordinatorEpoch"`
	Unknown          stored.Unknown `json:"-"`
}

// A Scan finds a partition's Rollback. It must be shown the log's batches in order, from the plan's From on.
type Scan struct {
	plan     PartitionPlan
	open     map[int64]*openPiece // By producer.
	rollback Rollback
	found    bool  // The rollback's Offset has been.
	next     int64 // The end of the last batch shown.

	// Undone has the first offset of each producer's piece that is open at the cut and is not kept.
	Undone map[int64]int64
	// Records counts those that a read_committed consumer would have got, and does not after the rollback.
	Records int64
}

type openPiece struct{ first, records int64 }

// NewScan is for a plan that is neither Uncovered nor Unproven.
func NewScan(plan PartitionPlan) *Scan {
	return &Scan{plan: plan, open: map[int64]*openPiece{}, Undone: map[int64]int64{}}
}

// Note takes in the next batch.
func (s *Scan) Note(b batch.Batch) {
	s.next = b.EndOffset()
	producer := b.ProducerID()
	marker, isMarker := b.Marker()
	switch {
	case isMarker:
		s.noteMarker(marker, b.BaseOffset())
		delete(s.open, producer)
	case b.Control():
	case b.Transactional():
		if s.open[producer] == nil {
			s.open[producer] = &openPiece{first: b.BaseOffset()}
		}
		s.open[producer].records += int64(b.Count())
	case s.found:
		s.Records += int64(b.Count())
	}
}

func (s *Scan) noteMarker(m batch.Marker, offset int64) {
	if !m.Commit || offset < s.plan.Cut() {
		return
	}
	if _, kept := slices.BinarySearch(s.plan.Keep, offset); kept {
		commit := Commit{Producer: m.ProducerID, Epoch: m.ProducerEpoch, CoordinatorEpoch: m.CoordinatorEpoch}
		s.rollback.Commits = append(s.rollback.Commits, commit)
		delete(s.Undone, m.ProducerID)
		return
	}
	piece := s.open[m.ProducerID]
	if piece == nil { // It is repeated, or has no data.
		return
	}
	s.Records += piece.records
	if !s.found {
		s.found = true
		s.rollback.Offset = offset
		for producer, open := range s.open {
			s.Undone[producer] = open.first
		}
	}
}

// Decided reports whether further batches can change only Records.
func (s *Scan) Decided() bool { return s.found && s.next >= s.plan.End }

// Finish returns the rollback of a log that ends at end. Offsets that were not shown count as one record each.
func (s *Scan) Finish(end int64) Rollback {
	if !s.found {
		return Rollback{}
	}
	s.Records += max(0, end-s.next)
	s.rollback.End = end
	return s.rollback
}
