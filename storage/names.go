package storage

// This file notices files that someone has deleted, replaced or shortened while their log is open. A descriptor goes
// on working when its file has lost its name, so reads and syncs alone would never tell.

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	rescuedName = "rescued" + tmpSuffix
	// nameCheckInterval spaces Upkeep's checks of a log that is being written to.
	nameCheckInterval = 5 * time.Second
)

// CheckFiles confirms that the log's directory, .id and state files and segments are where a restart will look for them.
// It writes back what memory or an open descriptor still has. What is gone goes to Damage, and is not an error.
// It reads no batches unless something is amiss.
func (l *Log) CheckFiles() error {
	if err := l.checkNames(l.allSegments(), true); err != nil {
		return err
	}
	return l.storageError(l.scrubSmallFiles(&pacer{}))
}

func (l *Log) allSegments() []*segment {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.segments
}

// checkUnsyncedNames comes before a sync, so that nothing is acknowledged into a file that has no name.
func (l *Log) checkUnsyncedNames() error {
	l.mu.Lock()
	unsynced := l.segments[holding(l.segments, l.synced):]
	l.mu.Unlock()
	return l.checkNames(unsynced, false)
}

// checkOpenNames checks a log that has open files. The loss of any other file shows when it is next opened.
func (l *Log) checkOpenNames() error {
	open := slices.DeleteFunc(slices.Clone(l.allSegments()), func(s *segment) bool { return !s.file.isOpen() })
	if len(open) == 0 {
		return nil
	}
	return l.checkNames(open, true)
}

// checkNames looks at some segments, and perhaps at the small files, and restores the log's files if anything seems amiss.
// The caller holds no lock, so a compaction or a cut can raise a false alarm, which costs only a closer look.
func (l *Log) checkNames(segments []*segment, smallFiles bool) error {
	amiss := slices.ContainsFunc(segments, func(s *segment) bool { return l.condition(s) != inPlace })
	if !amiss && (!smallFiles || !l.lacksSmallFile()) {
		return nil
	}
	defer l.reportDamage()
	l.maintaining.Lock()
	defer l.maintaining.Unlock()
	l.appending.Lock()
	defer l.appending.Unlock()
	if l.closed || l.Err() != nil {
		return l.Err() // Revive restores the files.
	}
	known := l.unsyncedHoles()
	if err := l.restoreFiles(); err != nil {
		return l.failUnlessBusy(err)
	}
	if lost := l.unsyncedHoles(); len(lost) > len(known) {
		return l.goOffline(lost[len(lost)-1].err()) // Like a failed fsync: writers may be waiting to hear of these records.
	}
	return nil
}

func (l *Log) unsyncedHoles() []placedHole {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.holesIn(l.synced, l.end)
}

// A condition is what has become of a segment's file.
type condition int

const (
	inPlace  condition = iota // Or it cannot be told just now, or the loss is a known hole.
	detached                  // It is open, and its name is gone or leads to another file.
	lacking                   // It is missing or too short, or it was too short when it was appended to.
)

func (l *Log) condition(s *segment) condition {
	l.mu.Lock()
	size := s.tip.pos
	shrunk := s.shrunk
	endsInHole := len(s.holes) > 0 && s.holes[len(s.holes)-1].to.pos == size
	l.mu.Unlock()
	named, err := l.dir.fs.Stat(s.file.path)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return inPlace
	}
	if open, isOpen := s.file.stat(); isOpen && !open.SameFile(named) {
		return detached
	}
	if shrunk || named.Size < size && !endsInHole {
		return lacking
	}
	return inPlace
}

func (l *Log) idName() string { return fmt.Sprintf(idFormat, l.id.LocalID, l.incarnation) }

// needsStateFile needs mu or maintaining.
func (l *Log) needsStateFile() bool { return l.generation > 0 || l.start > 0 || l.cleanedTo > 0 }

func (l *Log) lacksSmallFile() bool {
	var names []string
	l.mu.Lock()
	if l.incarnation != 0 {
		names = append(names, l.idName())
	}
	if l.needsStateFile() {
		names = append(names, stateName)
	}
	if l.hasGaps {
		names = append(names, gapsName)
	}
	l.mu.Unlock()
	return slices.ContainsFunc(names, func(name string) bool {
		_, err := l.dir.fs.Stat(l.path(name))
		return errors.Is(err, os.ErrNotExist)
	})
}

// restoreFiles durably puts back all that it can, and turns the rest into holes. It can be repeated. The caller holds
// maintaining and appending.
func (l *Log) restoreFiles() error {
	if l.incarnation == 0 {
		return nil
	}
	var rescues []*segment
	for _, s := range l.segments {
		if l.condition(s) == detached && s.file.keepOpen() {
			rescues = append(rescues, s)
		}
	}
	ls, err := l.restoreDirectory()
	if err != nil {
		return err
	}
	for _, s := range rescues {
		if err := l.rescue(s); err != nil {
			return err
		}
	}
	for _, s := range l.segments {
		if err := l.findLosses(s, ls); err != nil {
			return err
		}
	}
	if !ls.hasState && l.needsStateFile() {
		l.dir.logger.Warn("writing a missing state file again", "file", l.path(stateName))
		if err := l.saveState(l.currentState()); err != nil {
			return err
		}
	}
	l.mu.Lock()
	l.damageUnsaved = l.everDamaged
	l.mu.Unlock()
	return errors.Join(l.dir.fs.SyncDir(l.path("")), l.dir.fs.SyncDir(l.dir.path))
}

// restoreDirectory makes sure that the log has its directory, with the empty files that say what it is, and lists what else is there.
func (l *Log) restoreDirectory() (listing, error) {
	fs := l.dir.fs
	ls, err := l.dir.listMarked(l.id.String(), l.mark())
	if err == nil && ls.incarnation != 0 && ls.incarnation != l.incarnation {
		if err := l.dir.moveAside(l.id.String(), "it has taken the place of an open log's directory"); err != nil {
			return ls, err
		}
		ls = listing{}
		err = os.ErrNotExist
	}
	if errors.Is(err, os.ErrNotExist) {
		err = fs.Mkdir(l.path(""))
	}
	if err == nil && ls.incarnation == 0 {
		l.dir.logger.Warn("writing a missing id file again", "file", l.path(l.idName()))
		err = vfs.WriteFile(fs, l.path(l.idName()), nil)
	}
	if err == nil && l.hasGaps && !ls.hasGaps {
		err = l.announceGaps()
	}
	return ls, err
}

// rescue copies a detached segment from its descriptor to its name. A file that has taken the name is saved under truncated/.
func (l *Log) rescue(s *segment) error {
	fs := l.dir.fs
	open, _ := s.file.stat()
	size := min(open.Size, s.tip.pos)
	err := l.writeCopy(l.path(rescuedName), size, func(w io.Writer) error { return s.file.copyRaw(w, 0, size) })
	if err != nil {
		return err
	}
	var saved string
	other, err := fs.Stat(s.file.path)
	if err == nil {
		saved, err = l.saveDiscards([]discard{{path: s.file.path, size: other.Size, wholeFile: true}}, time.Now())
	}
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	f, err := fs.OpenFile(l.path(rescuedName), readWrite)
	if err != nil {
		return err
	}
	if err := fs.Rename(l.path(rescuedName), s.file.path); err != nil {
		return errors.Join(err, f.Close())
	}
	s.file.replace(f)
	l.dir.logger.Warn("a segment was deleted or replaced while it was open, and has been written back", "file", s.file.path, "saved", saved)
	return nil
}

// findLosses makes holes of the bytes that a segment's file lacks, and leaves it to Upkeep to replace a missing summary.
func (l *Log) findLosses(s *segment, ls listing) error {
	if l.condition(s) == lacking {
		if err := l.checkSegment(s, s.base, s.tip.end, nil); err != nil {
			return err
		}
		l.mu.Lock()
		s.shrunk = false
		if !s.sealed {
			l.seal(s)
		}
		l.mu.Unlock()
	}
	if _, found := slices.BinarySearch(ls.summaries, s.base); found || s.summarized == 0 {
		return nil
	}
	return l.dropSummary(s)
}
