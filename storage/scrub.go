package storage

import (
	"context"
	"errors"
	"os"
	"slices"
	"syscall"

	"github.com/kmirror/kmirror/storage/vfs"
)

// Scrub reads every byte of the log's files. Damage to segments goes to Damage, and is not an error; ranges that have
// become sound leave it. Any other file that is damaged is written again from memory, and a segment of format 1 gains
// its sums.
//
// It calls pace, if that is not nil, with each 256 KiB or so that it has read and with no lock held, and stops at the
// first error that pace returns. It leaves out the segments that are created meanwhile.
func (l *Log) Scrub(ctx context.Context, pace func(bytes int) error) error {
	defer l.reportDamage()
	if err := l.recheckAll(); err != nil {
		return err
	}
	failure := l.checkNames(l.allSegments(), true) // A repair that fails is no reason to leave the rest unread.
	p := pacer{ctx: ctx, pace: pace}
	l.mu.Lock()
	segments := l.segments
	closed := l.closed
	l.mu.Unlock()
	if closed {
		return l.closedError()
	}
	for _, s := range segments {
		l.mu.Lock()
		end := s.tip.end
		l.mu.Unlock()
		err := l.checkSegment(s, s.base, end, p.add)
		if p.err != nil {
			return p.err
		}
		if err == nil {
			err = l.scrubSummary(s, &p)
		}
		if !errors.Is(err, errGone) && failure == nil {
			failure = err
		}
	}
	failure = errors.Join(failure, l.scrubSmallFiles(&p), l.restoreHistory())
	failure = errors.Join(failure, l.maintain(func() error { return l.summarize(resummarizeBytes) }))
	if err := p.flush(); err != nil {
		return err
	}
	if errors.Is(failure, ErrClosed) {
		return l.closedError()
	}
	return l.storageError(failure)
}

// A pacer gathers small reads into calls of pace.
type pacer struct {
	ctx     context.Context
	pace    func(bytes int) error
	pending int // Read, and not yet told to pace.
	err     error
}

func (p *pacer) add(bytes int) error {
	p.pending += bytes
	if p.pending < bulkWindow {
		return nil
	}
	return p.flush()
}

func (p *pacer) flush() error {
	if p.err == nil {
		p.err = p.ctx.Err()
	}
	if p.err == nil && p.pace != nil && p.pending > 0 {
		p.err = p.pace(p.pending)
	}
	p.pending = 0
	return p.err
}

// needsRewriting reports whether the error of reading a file that memory can replace is a reason to do so.
func needsRewriting(err error) bool { return isUnsound(err) || errors.Is(err, syscall.EIO) }

func (l *Log) scrubSummary(s *segment, p *pacer) error {
	return l.maintain(func() error {
		l.mu.Lock()
		present := l.has(s)
		copied := *s
		l.mu.Unlock()
		if !present || copied.summarized == 0 {
			return nil
		}
		size, err := copied.checkSummary(l.dir.fs)
		p.pending += size
		addsSums := copied.unsummed && len(copied.holes) == 0
		if err == nil && !addsSums || err != nil && !needsRewriting(err) {
			return err
		}
		if err != nil {
			l.dir.logger.Warn("writing a damaged summary again", "file", s.summaryPath(), "cause", err.Error())
		}
		if err := l.rewriteSummary(s, addsSums); err != nil {
			return err
		}
		return l.summarize(minSummaryBytes)
	})
}

// checkSummary reads every section of the summary, and returns its size.
func (s *segment) checkSummary(fs vfs.FS) (size int, err error) {
	f, err := fs.OpenFile(s.summaryPath(), readOnly)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	last := indexSumsSection
	if s.unsummed {
		last = indexSection
	}
	salt := uint32(s.base)
	for section := range last + 1 {
		body, err := readSection(f, section, salt)
		if err != nil {
			return size, err
		}
		size += sectionHeaderSize + len(body)
		salt = s.salt
	}
	return size, nil
}

// rewriteSummary leaves s, or a copy of it with sums, due for a new summary. The caller holds maintaining.
func (l *Log) rewriteSummary(s *segment, addsSums bool) error {
	l.appending.Lock()
	defer l.appending.Unlock()
	saved, kept, _ := s.savedProducers(l.dir.fs) // A summary can do without them.
	if err := l.dropSummary(s); err != nil {
		return err
	}
	out := s
	if addsSums {
		err := l.checked(func() error {
			return l.viewing(s, func(v *view) error {
				out = v.blankCopy(v.file)
				return v.copyInto(out, v.origin(), v.tip)
			})
		})
		if err != nil {
			return err
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if out != s && len(s.holes) == 0 {
		segments := slices.Clone(l.segments)
		segments[slices.Index(segments, s)] = out
		l.setSegments(segments)
	}
	if kept && out.sealed {
		out.producers = saved.encode()
	}
	return nil
}

// scrubSmallFiles checks the id, state and damage files.
func (l *Log) scrubSmallFiles(p *pacer) error {
	return l.exclusively(func() error {
		if l.incarnation == 0 {
			return nil
		}
		ls, err := l.dir.listMarked(l.id.String(), l.mark())
		if err != nil {
			return err
		}
		if ls.incarnation == 0 {
			if err := vfs.WriteFile(l.dir.fs, l.path(l.idName()), nil); err != nil {
				return err
			}
		}
		if _, err := l.loadDamage(); ls.hasDamage && needsRewriting(err) || !ls.hasDamage && len(l.allHoles()) > 0 {
			l.mu.Lock()
			l.damageUnsaved = true
			l.mu.Unlock()
		}
		if !ls.hasState && !l.needsStateFile() {
			return nil
		}
		body, intact, err := readStateFile(l.dir.fs, l.path(stateName))
		p.pending += 2 * len(body)
		if intact {
			intact, err = l.stateFileIsCurrent()
		}
		if intact || err != nil && !needsRewriting(err) {
			return err
		}
		l.dir.logger.Warn("writing a state file again that is out of date, or lacks two sound copies", "file", l.path(stateName))
		return l.changeState(l.currentState())
	})
}

// stateFileIsCurrent tells the state file from an older one that has been put in its place. The caller holds maintaining.
func (l *Log) stateFileIsCurrent() (bool, error) {
	f, err := loadState(l.dir.fs, l.path(stateName))
	return err == nil && f.generation == l.generation && f.start == l.start && f.cleanedTo == l.cleanedTo, err
}

// Scrub reads the directory's own files. One that is damaged, or lacks the checksums of this release, is written
// again from memory.
func (d *Dir) Scrub() error {
	d.saving.Lock()
	defer d.saving.Unlock()
	d.mu.Lock()
	closed := d.closed
	d.mu.Unlock()
	if closed {
		return nil
	}
	return errors.Join(d.scrubIdentity(), d.scrubCheckpoint())
}

func (d *Dir) scrubIdentity() error {
	data, err := vfs.ReadFile(d.fs, d.join(identityName))
	if err != nil && !needsRewriting(err) {
		return err
	}
	stored, err := parseIdentity(data)
	if err == nil && stored == d.identity && stored.Checksum != "" {
		return nil
	}
	if err != nil {
		d.logger.Warn("writing a damaged file again", "file", d.join(identityName), "cause", err.Error())
	}
	return d.saveIdentity(d.identity)
}

func (d *Dir) scrubCheckpoint() error {
	_, hasAnchors, err := d.readCheckpoint()
	if err == nil && hasAnchors || err != nil && !needsRewriting(err) {
		return err
	}
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		d.logger.Warn("writing a damaged file again", "file", d.join(checkpointName), "cause", err.Error())
	}
	d.changed.Store(true)
	return d.checkpoint(true)
}
