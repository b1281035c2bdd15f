package storage

import "math"

// HoldCompaction keeps compaction from every segment that reaches beyond offset, until the same holder moves or releases its hold.
// Holds are not stored, and a pass that has begun is not held.
func (l *Log) HoldCompaction(holder string, offset int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.holds == nil {
		l.holds = map[string]int64{}
	}
	l.holds[holder] = offset
}

// ReleaseCompaction ends a holder's hold, if it has one.
func (l *Log) ReleaseCompaction(holder string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.holds, holder)
}

// heldFrom is the lowest offset of any hold. The caller holds mu.
func (l *Log) heldFrom() int64 {
	lowest := int64(math.MaxInt64)
	for _, offset := range l.holds {
		lowest = min(lowest, offset)
	}
	return lowest
}
