package storage

import (
	"errors"
	"io"
	"path/filepath"
	"time"

	"github.com/kmirror/kmirror/storage/vfs"
)

// salvageName is the file with which an operator allows one recovery to cut synced data.
const salvageName = "salvage"

// salvage ends the log before the damage, after copying the damaged segment and
// all later ones to truncated/. Until the operator's file is removed, a crash
// only makes it happen again.
func (r *recovery) salvage(damage *damageError) error {
	to, err := r.dir.newTruncatedDir(r.id.String(), time.Now())
	if err != nil {
		return err
	}
	for _, base := range r.listing.bases {
		name := segmentName(base, logSuffix)
		if base >= r.end || r.path(name) == damage.path {
			if err := copyFile(r.dir.fs, r.path(name), filepath.Join(to, name)); err != nil {
				return err
			}
		}
	}
	r.dir.logger.Warn("salvaging a damaged log as asked", "partition", r.id.String(), "end", r.end, "saved", to, "cause", damage.Error())
	r.generation++
	r.synced, r.cleanedTo, r.dirtyFrom = min(r.synced, r.end), min(r.cleanedTo, r.end), min(r.dirtyFrom, r.end)
	r.decidedTo = min(r.decidedTo, r.end)
	if r.snapshotAt > r.end {
		r.snapshotAt, r.snapshot, r.current = r.firstBase, nil, false
	}
	if err := r.saveState(r.currentState()); err != nil {
		return err
	}
	return r.cutTail()
}

func copyFile(fs vfs.FS, from, to string) (err error) {
	f, err := fs.OpenFile(from, readOnly)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	size, err := f.Size()
	if err != nil {
		return err
	}
	return vfs.Replace(fs, to, func(w io.Writer) error {
		_, err := io.Copy(w, io.NewSectionReader(f, 0, size))
		return err
	})
}
