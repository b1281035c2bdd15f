package storage

import (
	"slices"
	"sort"

	"github.com/kmirror/kmirror/protocol/batch"
)

// An epochStart is the log's end before the first batch of a leader epoch.
type epochStart struct {
	epoch int32
	start int64
}

// epochs rise in both fields. The first may start below the log's start.
// Entries are never changed in place, so a copy of the slice is a snapshot.
type epochs []epochStart

func (es epochs) last() int32 {
	if len(es) == 0 {
		return -1
	}
	return es[len(es)-1].epoch
}

// observe ignores all but a new highest epoch, which makes replay repeatable.
func (es *epochs) observe(epoch int32, start int64) {
	if epoch > es.last() {
		*es = append(*es, epochStart{epoch, start})
	}
}

// before returns the epochs that start below offset.
func (es epochs) before(offset int64) epochs {
	return slices.Clip(es[:sort.Search(len(es), func(i int) bool { return es[i].start >= offset })])
}

// from returns the epoch that holds offset, and the later ones.
func (es epochs) from(offset int64) epochs {
	return es[max(0, len(es.before(offset+1))-1):]
}

// of returns the epoch that a batch of this log should have.
func (es epochs) of(b batch.Batch) int32 { return es.before(b.EndOffset()).last() }

func (es epochs) encode(e *encoder) {
	e.ints(int64(len(es)))
	for _, s := range es {
		e.ints(int64(s.epoch), s.start)
	}
}

func decodeEpochs(d *decoder) (es epochs) {
	for range d.count() {
		es = append(es, epochStart{int32(d.int()), d.int()})
	}
	return es
}

// LastEpoch is the highest leader epoch of any batch, or -1. It survives
// AdvanceStart emptying the log.
func (l *Log) LastEpoch() int32 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.epochs.last()
}

// EpochAt returns the leader epoch that covers offset, or -1 if none is known.
// From End on, that is the last epoch.
func (l *Log) EpochAt(offset int64) int32 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.epochs.before(min(offset, l.end) + 1).last()
}

// EpochEnd returns the largest known epoch that is at most epoch, and where the
// next one starts, or End. If there is none it returns epoch itself and the
// start of the first known epoch, or End. The offset is never below Start.
func (l *Log) EpochEnd(epoch int32) (found int32, endOffset int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	next := sort.Search(len(l.epochs), func(i int) bool { return l.epochs[i].epoch > epoch })
	found = epoch
	endOffset = l.end
	if next > 0 {
		found = l.epochs[next-1].epoch
	}
	if next < len(l.epochs) {
		endOffset = max(l.start, l.epochs[next].start)
	}
	return found, endOffset
}
