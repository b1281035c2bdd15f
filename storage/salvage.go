package storage

import (
	"fmt"
	"time"
)

// salvageName is the file with which an operator allows one recovery to give up what is damaged, and all after it.
const salvageName = "salvage"

// cannotOpen adds the operator's choices to the cause.
func (r *recovery) cannotOpen(cause error) error {
	return fmt.Errorf("%w; if no other replica has the partition, create the file %s to keep what is sound", cause, r.path(salvageName))
}

// salvageState replaces a state file that is damaged or missing with what the segments' names tell, if the operator
// has asked for that. Records that were deleted from the first segment come back.
func (r *recovery) salvageState(m mark, cause error) (stateFile, error) {
	if !r.listing.salvage {
		return stateFile{}, r.cannotOpen(cause)
	}
	var saved string
	if r.listing.hasState {
		size, err := fileSize(r.dir.fs, r.path(stateName))
		if err == nil {
			saved, err = r.saveDiscards([]discard{{path: r.path(stateName), size: size}}, time.Now())
		}
		if err != nil {
			return stateFile{}, err
		}
	}
	r.dir.logger.Warn("salvaging a log without its state as asked", "partition", r.id.String(), "saved", saved, "cause", cause.Error())
	first := max(m.highWatermark, m.synced)
	if len(r.listing.bases) > 0 {
		first = r.listing.bases[0]
	}
	r.stateInDoubt = true
	f := stateFile{highWatermark: m.highWatermark, synced: max(first, m.synced)}
	f.state = state{generation: m.generation + 1, start: first, firstBase: first, snapshotAt: first}
	return f, nil
}

// overlap deals with a segment that is named below the end of the one before it.
func (r *recovery) overlap(base int64) error {
	cause := fmt.Errorf("%w: %s overlaps the segment before it, which ends at %d", ErrDamaged, r.path(segmentName(base, logSuffix)), r.end)
	if !r.listing.salvage {
		return r.cannotOpen(cause)
	}
	r.torn = cause
	r.synced = min(r.synced, r.end)
	return nil
}

// salvage ends the log before its first known damage, after saving the rest under truncated/. Until the operator's
// file is removed, a crash only makes it happen again.
func (r *recovery) salvage() error {
	if holes := r.allHoles(); len(holes) > 0 {
		offset := max(r.start, holes[0].from.end)
		plan, err := r.planTruncation(offset)
		if err != nil {
			return err
		}
		saved, err := r.saveAndCut(plan, offset, time.Now())
		if err != nil {
			return err
		}
		r.dir.logger.Warn("salvaging a damaged log as asked",
			"partition", r.id.String(), "end", r.end, "saved", saved, "cause", holes[0].err().Error())
	}
	if err := r.dir.fs.RemoveAll(r.path(salvageName)); err != nil {
		return err
	}
	return r.dir.fs.SyncDir(r.path(""))
}
