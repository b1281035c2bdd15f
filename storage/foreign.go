package storage

import (
	"io"
	"path/filepath"
	"time"
)

// SaveForeign durably keeps batches of another cluster's log in a new directory under truncated/, and returns that. Fill writes them
// in order, and baseOffset names their file. After an error nothing is kept.
func (l *Log) SaveForeign(baseOffset int64, now time.Time, fill func(io.Writer) error) (dir string, err error) {
	if dir, err = l.dir.newTruncatedDir(l.id.String(), now); err != nil {
		return "", l.dir.noteFull(err)
	}
	err = l.writeCopy(filepath.Join(dir, segmentName(baseOffset, logSuffix)), 0, fill)
	if err == nil {
		err = l.dir.fs.SyncDir(dir)
	}
	if err != nil {
		_ = l.dir.fs.RemoveAll(dir) // The other cluster still has the batches.
		return "", err
	}
	return dir, nil
}
