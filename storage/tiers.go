package storage

// This file shares out the reserve. Each kind of write stops while this much is still free, the reserve file included:
//
//	ordinary appends and their compaction    the whole reserve
//	additions to the metadata                7/8 of it
//	what clients ask coordinators to store   3/4 of it
//	any append to a coordinator's log        1/2 of it
//	compaction of an internal topic          half of a whole reserve file, which is the core
//	periodic checkpoints                     the core
//	essential writes                         nothing
//
// Another program can take all but the reserve file at once. So that groups go on working then, coordinators may borrow
// a little below their marks, though never from the core, and pay it back by compaction.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"
)

// minShrinkBytes is the least that is worth a compaction. A new segment costs about as much.
const minShrinkBytes = newFileBytes

func (m measurement) free() int64            { return m.spare + m.reserve }
func (m measurement) growthMark() int64      { return m.reserve / 8 * 7 }
func (m measurement) clientMark() int64      { return m.reserve / 4 * 3 }
func (m measurement) coordinatorMark() int64 { return m.reserve / 2 }
func (m measurement) core() int64            { return m.fileBytes() / 2 }

// clientCredit and coordinatorCredit limit reserve.borrowed.
func (m measurement) clientCredit() int64      { return m.fileBytes() / 8 }
func (m measurement) coordinatorCredit() int64 { return m.fileBytes() / 4 }

// leaves fails unless a write would leave mark bytes free.
func (d *Dir) leaves(m measurement, bytes, mark int64) error {
	if !m.known || m.free()-bytes >= mark {
		return nil
	}
	return d.noRoom(fmt.Errorf("%d bytes are free, and %d are needed besides the %d kept for a failover and for deletion; free some space",
		m.free(), bytes, mark))
}

// leavesOrBorrows is leaves for a coordinator. It needs reserve.mu.
func (d *Dir) leavesOrBorrows(m measurement, bytes, mark, credit int64) error {
	if d.reserve.borrowed+bytes <= credit {
		mark = m.core()
	}
	return d.leaves(m, bytes, mark)
}

// check runs judge, with reserve.mu, on a fresh measurement, unless even an ordinary append of this size is known to fit.
func (d *Dir) check(bytes int64, judge func(measurement) error) error {
	if d.reserve.allowance.Load() > bytes {
		return nil
	}
	d.reserve.mu.Lock()
	defer d.reserve.mu.Unlock()
	return judge(d.measure())
}

// RoomToGrow fails with ErrNoRoom if there is no room for something that can wait and that no compaction takes back,
// such as a new topic's metadata.
func (d *Dir) RoomToGrow(bytes int64) error {
	d.reserve.mu.Lock()
	defer d.reserve.mu.Unlock()
	m := d.measure()
	return d.leaves(m, bytes, m.growthMark())
}

// RoomForClient fails with ErrNoRoom if a coordinator should refuse to store this much for a client.
func (d *Dir) RoomForClient(bytes int64) error {
	return d.check(bytes, func(m measurement) error { return d.leavesOrBorrows(m, bytes, m.clientMark(), m.clientCredit()) })
}

// RoomForCoordinator fails with ErrNoRoom if a coordinator's log would refuse an append of this size.
func (d *Dir) RoomForCoordinator(bytes int64) error {
	return d.check(bytes, func(m measurement) error {
		return d.leavesOrBorrows(m, bytes, m.coordinatorMark(), m.coordinatorCredit())
	})
}

// Overrun reports whether less is free than clients alone could have left.
func (d *Dir) Overrun() bool {
	return d.check(0, func(m measurement) error { return d.leaves(m, 0, m.coordinatorMark()) }) != nil
}

// admitCoordinator accounts for an append to a coordinator's log that needs the reserve, or refuses it.
func (d *Dir) admitCoordinator(bytes int64) error {
	r := &d.reserve
	r.mu.Lock()
	defer r.mu.Unlock()
	m := d.measure()
	if d.leaves(m, bytes, m.clientMark()) == nil {
		r.borrowed = 0
		return nil
	}
	if err := d.leavesOrBorrows(m, bytes, m.coordinatorMark(), m.coordinatorCredit()); err != nil {
		return err
	}
	r.borrowed += bytes
	return nil
}

// FirstRefusal reports whether this is the first call for a kind of work since a shortage last passed. It is for logging once.
func (d *Dir) FirstRefusal(work string) bool {
	r := &d.reserve
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.refused[work] {
		return false
	}
	if r.refused == nil {
		r.refused = map[string]bool{}
	}
	r.refused[work] = true
	return true
}

// leavesCore fails if a write would eat into the core of the reserve.
func (d *Dir) leavesCore(bytes int64) error {
	return d.check(bytes, func(m measurement) error { return d.leaves(m, bytes, m.core()) })
}

// CheckpointSparingly is Checkpoint for a timer, which must not feed the last of the reserve file to a program that
// takes all the space it finds.
func (d *Dir) CheckpointSparingly() error {
	refusal := d.leavesCore(0)
	if refusal == nil {
		return d.Checkpoint()
	}
	d.saving.Lock()
	defer d.saving.Unlock()
	return errors.Join(d.emptyTrash(), refusal)
}

// compactionWriter lets an internal topic's compaction use the reserve, since that is how it gives some back.
func (l *Log) compactionWriter(to io.Writer) io.Writer {
	if l.isEssential() {
		return coreSparingWriter{essentialWriter{l.dir, to}}
	}
	return sparingWriter{l.dir, to}
}

// A coreSparingWriter writes a copy, and stops before the core of the reserve.
type coreSparingWriter struct{ essentialWriter }

func (w coreSparingWriter) Write(p []byte) (int, error) {
	if err := w.dir.leavesCore(int64(len(p))); err != nil {
		return 0, err
	}
	return w.essentialWriter.Write(p)
}

// Shrink rolls and compacts a log without waiting for a full segment, if enough of it is dirty. It is for an internal
// topic in a shortage. The less room there is, the less is enough.
func (l *Log) Shrink(ctx context.Context, now time.Time, maxMapBytes int) error {
	r := &l.dir.reserve
	r.mu.Lock()
	m := l.dir.measure()
	r.mu.Unlock()
	end, before := l.rollToShrink(m, now.UnixMilli())
	if before == 0 {
		return nil
	}
	err := l.Compact(ctx, now, maxMapBytes)
	freed := max(before-l.bytesBelow(end), 0)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.borrowed = max(r.borrowed-freed, 0)
	return err
}

// rollToShrink returns the end and the size of what a compaction would now work on, or zeroes if none is due.
func (l *Log) rollToShrink(m measurement, nowMs int64) (end, bytes int64) {
	l.appending.Lock()
	defer l.appending.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.cfg.Compact || l.closed || l.err != nil {
		return 0, 0
	}
	var dirty int64
	for _, s := range l.segments[holding(l.segments, l.dirtyFrom):] {
		dirty += s.tip.pos
	}
	clean := l.size - dirty
	enough := max(minShrinkBytes, clean/2, m.reserve/1024)
	if m.free() < m.growthMark() {
		enough = max(minShrinkBytes, clean/64)
	}
	if dirty < enough {
		return 0, 0
	}
	// Behind a segment that cannot be cleaned yet, as for an open transaction, more small ones would gain nothing.
	if s := l.active(); s != nil && s.tip.pos >= minShrinkBytes && len(l.cleanable(nowMs)) == len(l.segments)-1 {
		l.seal(s)
	}
	for _, s := range l.cleanable(nowMs) {
		end = s.tip.end
		bytes += s.tip.pos
	}
	if end <= l.dirtyFrom {
		return 0, 0
	}
	return end, bytes
}

// bytesBelow is the size of the segments that end at offset or before.
func (l *Log) bytesBelow(offset int64) (bytes int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.segments {
		if s.tip.end <= offset {
			bytes += s.tip.pos
		}
	}
	return bytes
}
