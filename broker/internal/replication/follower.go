package replication

// FollowerLog is what a follower knows of its own log.
type FollowerLog struct {
	Epochs
	Start, End int64
	// CleanedTo is the offset below which the cleaner may have acted on records and markers.
	CleanedTo int64
}

// Truncation says where a follower that diverges must cut its log.
//
// If mustRefetch is set, cutting is not enough: the follower leaves the ISR, and then empties its log and starts
// at the leader's start. Its cleaner may have dropped a record for the sake of a later one that is being
// cut, or the cut lies below its start.
func Truncation(log FollowerLog, d Divergence) (offset int64, mustRefetch bool) {
	// The leader may name an epoch that we never had. Then what we share ends with our last one before it,
	// at the latest, and the next fetch narrows it down.
	_, ourEnd := log.EpochEnd(d.Epoch)
	offset = min(d.End, ourEnd, log.End)
	// A cut that removes nothing would be asked for again and again: only the epoch of an empty log differs.
	return offset, offset < log.CleanedTo || offset < log.Start || offset == log.End
}

// MustSave reports whether the records that a follower cuts from offset on, the first of which has firstEpoch, may
// have been committed or be a mirror's only copy. A follower's high watermark lags its leader's, and a crash sets it
// back, so it proves nothing about records from before an election from outside the ISR.
func MustSave(offset, highWatermark int64, firstEpoch, riskEpoch int32) bool {
	return offset < highWatermark || firstEpoch < riskEpoch
}
