package storage

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// smallTailBytes is the size up to which the tail of a split segment is copied even though its head is smaller,
// so that the saved file holds nothing else.
const smallTailBytes = 1 << 20

// Cut saves the batches that do not end at or below offset under truncated/, and then drops them as TruncateTo does.
// Below Start it leaves an empty log at offset, as Reset does. It returns the directory of the saved files, or ""
// if there was nothing to save.
//
// Whole segments are linked, not copied. If what must be copied would eat into the reserve, the error wraps ErrNoRoom.
// After an error with no directory, nothing has changed. With one, the cut may have happened.
func (l *Log) Cut(offset int64, now time.Time) (saved string, err error) {
	if offset < 0 {
		return "", fmt.Errorf("cut %s: negative offset %d", l.id, offset)
	}
	defer l.reportDamage()
	if err := l.checkOpenNames(); err != nil { // Files are saved by name.
		return "", err
	}
	err = l.exclusively(func() error {
		if offset >= l.end {
			return nil
		}
		plan := l.planEmpty(offset, nil)
		if offset >= l.start {
			if plan, err = l.planTruncation(offset); err != nil {
				return err
			}
		}
		saved, err = l.saveAndCut(plan, offset, now)
		return err
	})
	return saved, err
}

// ResetSaving saves the whole log as Cut does, and leaves an empty one at offset, with no history.
func (l *Log) ResetSaving(offset int64, now time.Time) (saved string, err error) {
	if offset < 0 {
		return "", fmt.Errorf("reset %s: negative offset %d", l.id, offset)
	}
	defer l.reportDamage()
	if err := l.checkOpenNames(); err != nil {
		return "", err
	}
	err = l.exclusively(func() error {
		if l.incarnation == 0 && offset == 0 {
			return nil
		}
		saved, err = l.saveAndCut(l.planEmpty(offset, nil), l.start, now)
		return err
	})
	return saved, err
}

func (l *Log) saveAndCut(plan cutPlan, offset int64, now time.Time) (saved string, err error) {
	if l.start == l.end {
		return "", l.applyCut(plan)
	}
	i, at, err := l.locate(max(offset, l.start))
	if err != nil {
		return "", l.storageError(err)
	}
	if err := l.syncTo(l.end); err != nil { // A link is only as durable as its file.
		return "", err
	}
	saved, err = l.dir.newTruncatedDir(l.id.String(), now)
	if err != nil {
		return "", l.storageError(l.dir.noteFull(err))
	}
	generation := l.generation
	if err = l.saveFrom(i, at, *plan.next.cut, saved); err != nil {
		err = l.storageError(l.dir.noteFull(err))
	} else {
		err = l.applyCut(plan)
	}
	if err == nil || l.generation != generation || l.stateInDoubt {
		return saved, err
	}
	_ = l.dir.fs.RemoveAll(saved) // It holds only what the log still has.
	return "", errors.Join(err, l.fail(l.dir.fs.RemoveAll(l.path(plan.next.cut.headName()))))
}

// saveFrom durably puts everything from a point in the ith segment on into the directory to.
func (l *Log) saveFrom(i int, at point, c cut, to string) error {
	err := l.saveSplit(l.segments[i], at, c, filepath.Join(to, segmentName(at.end, logSuffix)))
	if err != nil && !errors.Is(err, os.ErrNotExist) { // A file that is missing has nothing to save.
		return err
	}
	for _, s := range l.segments[i+1:] {
		if err := l.dir.linkOrCopy(s.file.path, filepath.Join(to, segmentName(s.base, logSuffix))); err != nil {
			return err
		}
	}
	return l.dir.fs.SyncDir(to)
}

// saveSplit saves the bytes of s from a point on. If they are the larger side, the whole file is linked instead, and
// the bytes that stay in the log are copied to a file that takes the segment's place when the cut is carried out.
func (l *Log) saveSplit(s *segment, at point, c cut, to string) error {
	if at.pos == 0 {
		return l.dir.linkOrCopy(s.file.path, to)
	}
	tail := s.tip.pos - at.pos
	if tail <= c.size || tail <= smallTailBytes && l.dir.fits(tail) == nil {
		err := l.dir.copyRange(s.file.path, at.pos, tail, to)
		if !errors.Is(err, syscall.EIO) {
			return err
		}
		// A link needs no reading.
	}
	if l.dir.fs.Link(s.file.path, to) != nil {
		return l.dir.copyRange(s.file.path, at.pos, tail, to)
	}
	if c.size == 0 {
		return nil
	}
	if err := l.dir.copyRange(s.file.path, 0, c.size, l.path(c.headName())); err != nil {
		return err
	}
	return l.dir.fs.SyncDir(l.path(""))
}

// headName names the copy of the bytes that a cut keeps of its segment. There is one only if the segment's own file
// has been linked under truncated/, and so must not be shortened.
func (c cut) headName() string { return fmt.Sprintf("head-%d-%d%s", c.base, c.size, tmpSuffix) }

// linkOrCopy gives a file a second name, or copies it on a filesystem that has no hard links. A file that is missing
// has nothing to save.
func (d *Dir) linkOrCopy(from, to string) error {
	if d.fs.Link(from, to) == nil {
		return nil
	}
	size, err := fileSize(d.fs, from)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return d.copyRange(from, 0, size, to)
}

// copyRange writes and syncs a new file with size bytes of another, or as many as that has. It stays out of the reserve.
func (d *Dir) copyRange(from string, pos, size int64, to string) (err error) {
	if err := d.fits(size); err != nil {
		return err
	}
	f, err := d.fs.OpenFile(from, readOnly)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	return d.writeSynced(to, func(w io.Writer) error {
		buf := bulkBuffers.Get().(*[bulkWindow]byte)
		defer bulkBuffers.Put(buf)
		_, err := io.CopyBuffer(sparingWriter{d, w}, io.NewSectionReader(f, pos, size), buf[:])
		return err
	})
}
