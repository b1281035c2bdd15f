package storage

import (
	"cmp"
	"slices"

	"github.com/kmirror/kmirror/protocol/batch"
)

// A blindSpot is the first hole that a history was replayed across without knowing what it holds. It may hold a
// marker or begin a transaction, so the last stable offset waits before it, and nothing that follows from later
// batches is saved in a summary or a snapshot. A restart then finds the same blind spot.
type blindSpot struct {
	offset int64 // Where the hole begins.
	stable int64 // No transaction whose fate it could hide begins below this. At most offset.
}

// earlier returns whichever blind spot comes first. Either may be nil.
func earlier(a, b *blindSpot) *blindSpot {
	if a == nil || b == nil {
		return cmp.Or(a, b)
	}
	return &blindSpot{min(a.offset, b.offset), min(a.stable, b.stable)}
}

// skip takes a hole in a log that starts at start.
func (h *history) skip(damaged hole, start int64) error {
	if b := damaged.header; b != nil {
		if !b.Control() {
			h.apply(b, damaged.from.end, b.MaxTimestamp())
			return nil
		}
		h.epochs.observe(b.LeaderEpoch(), damaged.from.end)
	}
	switch {
	case damaged.to.end > start:
		h.blind = earlier(h.blind, &blindSpot{damaged.from.end, h.producers.firstOpen(damaged.from.end)})
	case damaged.unreadable():
		return damaged.err() // Forgetting is for good, and this may pass.
	default:
		// It will never be mended, and all that it could hide is deleted. A transaction that goes on opens again.
		h.producers = producers{}
	}
	return nil
}

// replay applies what lies between two points to h, and extends out over it unless that is nil.
func (v *view) replay(from, to point, h *history, out *segment) error {
	return v.walk(from, to, lookupWindow, visitor{
		batch: func(sc *scanner, b batch.Batch, at point) (_ bool, err error) {
			if b.Control() {
				if b, err = sc.whole(b); err != nil {
					return false, err
				}
			}
			h.apply(b, at.end, b.MaxTimestamp())
			if out != nil {
				out.extend(b)
			}
			return true, nil
		},
		hole: func(damaged hole) (bool, error) {
			if out != nil {
				out.skip(damaged)
			}
			return true, h.skip(damaged, v.start)
		},
	})
}

// producersAt returns a history that has only the producers, and any blind spot, as of the end of segments. Those
// are sealed and begin the log, whose start is taken to be start.
func (l *Log) producersAt(segments []*segment, start int64) (h history, err error) {
	err = l.checked(func() error {
		var from int
		h = history{}
		h.producers, from, err = l.latestSnapshot(segments)
		if err != nil {
			return err
		}
		for _, s := range segments[from:] {
			if err := l.replayWhole(s, start, &h); err != nil {
				return err
			}
		}
		return nil
	})
	return history{producers: h.producers, blind: h.blind}, err
}

func (l *Log) replayWhole(s *segment, start int64, h *history) error {
	return l.viewing(s, func(v *view) error {
		v.start = start
		return v.replay(v.origin(), v.tip, h, nil)
	})
}

// latestSnapshot returns the producers before segments[from], for the highest from that can be trusted: a snapshot
// from below cleanedTo may hold a transaction whose marker has since been removed.
func (l *Log) latestSnapshot(segments []*segment) (ps producers, from int, err error) {
	for from = len(segments); ; from-- {
		boundary := l.firstBase
		if from > 0 {
			boundary = segments[from-1].tip.end
		}
		if boundary == l.snapshotAt {
			ps, err = decodeProducers(l.snapshot)
			return ps, from, err
		}
		if from == 0 {
			return producers{}, 0, nil
		}
		if boundary >= l.cleanedTo {
			saved, kept, err := segments[from-1].savedProducers(l.dir.fs)
			if kept || err != nil {
				return saved, from, err
			}
		}
	}
}

// canSeeAgain reports whether the hole of the blind spot has been mended or deleted. The caller holds mu.
func (l *Log) canSeeAgain() bool {
	if l.blind == nil {
		return false
	}
	return !slices.ContainsFunc(l.holesIn(l.blind.offset, l.end), func(h placedHole) bool { return h.from.end <= l.blind.offset })
}

// restoreHistory replays the log from its blind spot on, if that has gone. The caller holds no lock.
func (l *Log) restoreHistory() error {
	l.mu.Lock()
	due := l.canSeeAgain()
	l.mu.Unlock()
	if !due {
		return nil
	}
	return l.exclusively(l.replayFromBlindSpot)
}

// replayFromBlindSpot needs maintaining and appending.
func (l *Log) replayFromBlindSpot() error {
	l.mu.Lock()
	due := l.canSeeAgain()
	old := l.history
	l.mu.Unlock()
	if !due {
		return nil
	}
	var h history
	rebuild := func() (err error) {
		h, err = l.historyAgain(old)
		return err
	}
	if err := l.checked(rebuild); err != nil {
		return l.storageError(err)
	}
	l.mu.Lock()
	l.history = h
	l.aborted = l.abortedIn(l.start, l.end)
	l.settle(l.highWatermark)
	l.unsummarized = true
	l.mu.Unlock()
	return l.changeState(l.currentState()) // It may hold epochs that were blind.
}

// historyAgain keeps what old knows of the segments before its blind spot, and replays the others.
func (l *Log) historyAgain(old history) (history, error) {
	i := holding(l.segments, old.blind.offset)
	if i == len(l.segments) {
		return history{epochs: old.epochs}, nil
	}
	h, err := l.producersAt(l.segments[:i], l.start)
	if err != nil {
		return h, err
	}
	base := l.segments[i].base
	h.aborted = old.abortedIn(0, base)
	h.epochs = old.epochs.before(max(old.blind.offset, l.cleanedTo, l.firstBase))
	h.ended = slices.DeleteFunc(slices.Clone(old.ended), func(e endedTxn) bool { return e.endOffset > base })
	for _, s := range l.segments[i:] {
		if err := l.replayWhole(s, l.start, &h); err != nil {
			return h, err
		}
		if s.tip.end == l.snapshotAt { // The state file knows better than a compacted segment.
			h.producers, err = decodeProducers(l.snapshot)
			if err != nil {
				return h, err
			}
		}
	}
	return h, nil
}
