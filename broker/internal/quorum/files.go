package quorum

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"
)

var (
	errDamaged  = errors.New("is damaged")
	errChecksum = errors.New("wrong checksum")
)

func damaged(path string, cause error) error { return fmt.Errorf("%s %w: %w", path, errDamaged, cause) }

// hasErrno also looks at the text, since bbolt does not wrap the error of growing its file.
func hasErrno(err error, errno syscall.Errno) bool {
	return err != nil && (errors.Is(err, errno) || strings.HasSuffix(err.Error(), ": "+errno.Error()))
}

func isDiskFull(err error) bool {
	return hasErrno(err, syscall.ENOSPC) || hasErrno(err, syscall.EDQUOT)
}

// IsShortage reports whether a write failed for want of disk space or of file descriptors, which may pass.
func IsShortage(err error) bool {
	return isDiskFull(err) || hasErrno(err, syscall.EMFILE) || hasErrno(err, syscall.ENFILE)
}

// readFromDisk reads a file that must exist, past the page cache where it can.
func readFromDisk(path string) ([]byte, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, damaged(path, errors.New("it is missing"))
	}
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	dropCache(file)
	data, err := io.ReadAll(file)
	if err != nil {
		return nil, damaged(path, err)
	}
	return data, nil
}

// replaceFile gives a file new contents, whole or not at all. The caller syncs the directory.
func replaceFile(path string, data []byte) error {
	temp := path + tempSuffix
	file, err := os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		return errors.Join(err, os.Remove(temp))
	}
	return os.Rename(temp, path)
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
