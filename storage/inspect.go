package storage

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage/vfs"
)

// An Inspection is a look at the data directory of a broker that is not running. It holds the directory's lock until
// it is closed, and changes nothing.
type Inspection struct {
	io.Closer
	Identity
	DirectoryID string

	fs   vfs.FS
	path string
}

// Inspect locks a data directory that exists.
func Inspect(fs vfs.FS, path string) (*Inspection, error) {
	data, err := vfs.ReadFile(fs, filepath.Join(path, identityName))
	if errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("%s is no data directory: it has no %s; check log.dirs", path, identityName)
	}
	if err != nil {
		return nil, err
	}
	f, err := parseIdentity(data)
	if healed, ok := healIdentity(slices.Clone(data)); err != nil && ok {
		f = healed
	} else if err != nil {
		return nil, fmt.Errorf("read %s in %s: %w", identityName, path, err)
	}
	lock, err := fs.Lock(filepath.Join(path, lockName))
	if errors.Is(err, vfs.ErrLocked) {
		return nil, fmt.Errorf("a broker is using %s; stop it first", path)
	}
	if err != nil {
		return nil, err
	}
	return &Inspection{Closer: lock, Identity: f.Identity, DirectoryID: f.DirectoryID, fs: fs, path: path}, nil
}

// Offsets returns where a log starts and ends, by its batches' headers. Its error wraps os.ErrNotExist if the directory lacks the log.
func (in *Inspection) Offsets(id LogID) (start, end int64, err error) {
	dir := filepath.Join(in.path, id.String())
	ls, err := listLog(in.fs, dir)
	if err == nil && ls.incarnation != 0 && ls.localID != id.LocalID {
		err = os.ErrNotExist // It is an earlier topic's.
	}
	if err != nil || len(ls.bases) == 0 {
		return 0, 0, err
	}
	start, err = ReadStart(in.fs, dir)
	if err != nil {
		return 0, 0, err
	}
	start = max(start, ls.bases[0])
	last := ls.bases[len(ls.bases)-1]
	end, err = in.segmentEnd(filepath.Join(dir, fmt.Sprintf("%0*d%s", baseDigits, last, logSuffix)))
	return start, max(start, last, end), err
}

// segmentEnd is the offset after the last whole batch that follows from those before it, or 0.
func (in *Inspection) segmentEnd(path string) (end int64, err error) {
	file, err := in.fs.OpenFile(path, os.O_RDONLY)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }()
	size, err := file.Size()
	header := make(batch.Batch, batch.HeaderSize)
	for pos := int64(0); err == nil && pos+batch.HeaderSize <= size; {
		if _, err := file.ReadAt(header, pos); err != nil {
			return end, err
		}
		length, bad := batch.Peek(header)
		pos += int64(length)
		if bad != nil || pos > size || header.EndOffset() <= end {
			break
		}
		end = header.EndOffset()
	}
	return end, err
}
