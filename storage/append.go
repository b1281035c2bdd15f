package storage

import (
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/protocol/batch"
)

// KeepEpoch, as AppendAt's epoch, leaves each batch the leader epoch that it has.
const KeepEpoch int32 = math.MinInt32

var errOffsetsUsedUp = errors.New("the log has used up its offsets")

// Appended says where a batch is. For a Duplicate, that is where it went the first time.
type Appended struct {
	BaseOffset, EndOffset int64
	Duplicate             bool
}

// Append stamps b, in place, with the next offsets and with epoch, and writes it
// unless Kafka's rules for idempotent producers and markers refuse it. The
// batch must come from batch.Admit or a builder: its CRC is not checked again.
func (l *Log) Append(b batch.Batch, epoch int32, now time.Time) (Appended, error) {
	if size, err := batch.Peek(b); err != nil || size != len(b) || b.LastOffset() < b.BaseOffset() {
		return Appended{}, fmt.Errorf("append to %s: %w: not one batch with records", l.id, batch.ErrCorrupt)
	}
	var done Appended
	err := l.appendAndFlush(func() error {
		if original, err := l.producers.admit(b); l.blind != nil && errors.Is(err, kerr.OutOfOrderSequenceNumber) {
			// That refusal is final, and the batches that seem to be missing may be in the hole.
			return l.storageError(fmt.Errorf("%w: the sequence numbers of producer %d are unknown", ErrDamaged, b.ProducerID()))
		} else if err != nil {
			return err
		} else if original != nil {
			done = Appended{original.baseOffset, original.endOffset, true}
			return nil
		}
		if l.end > maxBaseOffset { // Recovery would take the batch for damage.
			return fmt.Errorf("append to %s, which ends at %d: %w", l.id, l.end, errOffsetsUsedUp)
		}
		b.SetBaseOffset(l.end)
		b.SetLeaderEpoch(epoch)
		done = Appended{BaseOffset: b.BaseOffset(), EndOffset: b.EndOffset()}
		return l.write(b, now.UnixMilli(), b.Control())
	})
	if err != nil {
		return Appended{}, err
	}
	return done, nil
}

// AppendAt writes whole batches at their own offsets, which may have gaps, and
// stamps them in place with epoch unless that is KeepEpoch. Producers and
// transactions are followed but not judged. An empty log takes a first batch
// that straddles its start; any other overlap is ErrOverlap. Bad bytes wrap
// batch.ErrCorrupt. After either error the log is unchanged and healthy.
func (l *Log) AppendAt(batches []byte, epoch int32, now time.Time) error {
	if len(batches) == 0 {
		l.reconcileIfNeeded()
		return l.writable()
	}
	var end int64
	skips := false // A batch leaves a gap after the one before it.
	for rest := batches; len(rest) > 0; {
		b, next, err := batch.Next(rest)
		if err != nil && !errors.Is(err, batch.ErrCorrupt) {
			err = fmt.Errorf("%w: %w", batch.ErrCorrupt, err)
		}
		if err == nil {
			err = checkOffsets(b, end, false)
		}
		if err == nil {
			if err = b.Check(); err != nil {
				err = fmt.Errorf("offset %d: %w", b.BaseOffset(), err)
			}
		}
		if err != nil {
			return fmt.Errorf("append to %s, byte %d of %d: %w", l.id, len(batches)-len(rest), len(batches), err)
		}
		if epoch != KeepEpoch {
			b.SetLeaderEpoch(epoch)
		}
		skips = skips || end > 0 && b.BaseOffset() > end
		rest = next
		end = b.EndOffset()
	}
	return l.appendAndFlush(func() error {
		l.mu.Lock() // The state changes without appending.
		empty := l.end == l.start
		l.mu.Unlock()
		if err := checkOffsets(batches, l.end, empty); err != nil {
			return fmt.Errorf("append to %s: %w", l.id, err)
		}
		if !l.hasGaps && (skips || batch.Batch(batches).BaseOffset() > l.end) {
			err := l.dir.essentially(l.createDir)
			if err == nil {
				err = l.dir.essentially(l.announceGaps)
			}
			if err != nil {
				return l.refuse(err)
			}
		}
		return l.write(batches, now.UnixMilli(), false)
	})
}

// appendAndFlush runs do as the only writer, and then obeys FlushMessages
// without holding up the next writer.
func (l *Log) appendAndFlush(do func() error) error {
	l.reconcileIfNeeded()
	l.appending.Lock()
	err := l.writable()
	if err == nil {
		err = do()
	}
	l.appending.Unlock()
	if err != nil {
		return err
	}
	l.mu.Lock()
	due := l.cfg.FlushMessages > 0 && l.end-l.synced >= l.cfg.FlushMessages
	l.mu.Unlock()
	if due {
		return l.Sync()
	}
	return nil
}

// write puts checked batches at the end of the log, or leaves no trace of them. The caller holds appending.
func (l *Log) write(batches []byte, nowMs int64, essential bool) error {
	size := int64(len(batches))
	l.mu.Lock()
	essential = essential || l.cfg.Essential
	coordinator := l.cfg.Coordinator
	s := l.active()
	if s != nil && (s.tip.pos+size > l.cfg.segmentBytes() || l.aged(s, nowMs)) {
		l.seal(s)
		s = nil
	}
	l.mu.Unlock()
	if s == nil {
		size += newFileBytes
	}
	switch {
	case essential:
		l.dir.reserve.allowance.Add(-size)
	case coordinator:
		if l.dir.admit(size) == nil {
			if err := l.writeTo(s, batches, nowMs); !isFull(err) {
				return err
			}
		}
		if err := l.dir.admitCoordinator(int64(len(batches))); err != nil {
			return l.storageError(err)
		}
	default:
		if err := l.dir.admit(size); err != nil {
			return l.storageError(err)
		}
		return l.writeTo(s, batches, nowMs)
	}
	return l.dir.essentially(func() error {
		if err := l.writable(); err != nil {
			return err // The first attempt could not be undone.
		}
		return l.writeTo(s, batches, nowMs)
	})
}

// writeTo appends to s, or to a new segment if that is nil.
func (l *Log) writeTo(s *segment, batches []byte, nowMs int64) error {
	flag := readWrite
	if s == nil {
		if err := l.createDir(); err != nil {
			return l.refuse(err)
		}
		s = l.newSegment(l.end)
		s.createdMs = nowMs
		flag = createNew
	}
	f, err := s.file.acquire(flag)
	if err != nil {
		return l.refuse(err)
	}
	if size, err := f.Size(); err == nil && size < s.tip.pos {
		l.mu.Lock()
		s.shrunk = true // The write fills the file up with zeroes, after which its size tells nothing.
		l.mu.Unlock()
	}
	_, err = f.WriteAt(batches, s.tip.pos)
	s.file.release()
	if err != nil {
		if flag == createNew {
			s.file.retire(false)
		}
		err = l.refuse(err)
		_ = l.owe(func() error { return l.undoWrite(s) }) // The log remembers this error, and err is the cause.
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.publish(s, batches, nowMs)
	return nil
}

// refuse is for the error of a write that left the files as they were. Unless it is a shortage, the disk is failing.
func (l *Log) refuse(err error) error {
	if isBusy(err) || isFull(err) {
		return l.storageError(l.dir.noteFull(err))
	}
	return l.goOffline(err)
}

// publish shows readers the batches just written to s. The caller holds mu.
func (l *Log) publish(s *segment, batches []byte, nowMs int64) {
	if s.tip.pos == 0 {
		l.unsummarized = l.unsummarized || len(l.segments) > 0
		l.segments = append(l.segments, s)
	}
	for b := range batch.All(batches) {
		l.apply(b, s.tip.end, nowMs)
		s.extend(b)
	}
	s.writtenMs = nowMs
	s.appended = true
	l.end = s.tip.end
	l.size += int64(len(batches))
}

// aged reports whether s is due to roll. That goes by our clock and not by the
// records' timestamps, or a mirror of old records would roll at every append.
func (l *Log) aged(s *segment, nowMs int64) bool {
	over := func(limit time.Duration) bool { return limit > 0 && nowMs-s.createdMs >= limit.Milliseconds() }
	return s.createdMs > 0 && (over(l.cfg.SegmentAge) || l.cfg.Compact && over(l.cfg.MaxCompactionLag))
}

// seal rolls the log. The next append creates a file, and Upkeep syncs this one.
// The caller holds appending and mu.
func (l *Log) seal(s *segment) {
	s.sealed = true
	l.unsummarized = true
	if l.blind == nil {
		s.producers = l.producers.encode()
	}
}
