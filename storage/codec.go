package storage

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"

	"github.com/kmirror/kmirror/storage/vfs"
)

// Every file of ours that is not a segment is a row of sections: a length, a
// CRC, and that many bytes of varints.
const sectionHeaderSize = 8

var errBadSection = errors.New("its checksum or layout is wrong")

// The salt ties sections together that were written together.
func sectionSum(body []byte, salt uint32) uint32 {
	return crc32.Update(salt, crc32.IEEETable, body) + 1 // Plus one, or zeroes would pass.
}

func appendSection(dst, body []byte, salt uint32) []byte {
	dst = binary.BigEndian.AppendUint32(dst, uint32(len(body)))
	dst = binary.BigEndian.AppendUint32(dst, sectionSum(body, salt))
	return append(dst, body...)
}

// readSection returns the body of a file's nth section.
func readSection(f vfs.File, n int, salt uint32) ([]byte, error) {
	size, err := f.Size()
	if err != nil {
		return nil, err
	}
	var header [sectionHeaderSize]byte
	var at, length int64
	for range n + 1 {
		if at += length + sectionHeaderSize; at > size {
			return nil, errBadSection
		}
		if _, err := f.ReadAt(header[:], at-sectionHeaderSize); err != nil {
			return nil, err
		}
		length = int64(binary.BigEndian.Uint32(header[:]))
	}
	if at+length > size {
		return nil, errBadSection
	}
	body := make([]byte, length)
	if _, err := f.ReadAt(body, at); err != nil {
		return nil, err
	}
	if sectionSum(body, salt) != binary.BigEndian.Uint32(header[4:]) {
		return nil, errBadSection
	}
	return body, nil
}

func loadSection(fs vfs.FS, path string, n int, salt uint32) (_ []byte, err error) {
	f, err := fs.OpenFile(path, readOnly)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	return readSection(f, n, salt)
}

// errInDoubt marks the error of a rename that may have happened, or may not survive a crash.
var errInDoubt = errors.New("the change may not be on disk")

// replaceFile durably gives path new contents, with the reserve if need be. After an error the file is as it was,
// unless the error wraps errInDoubt.
func (d *Dir) replaceFile(path string, data []byte) error {
	tmp := path + tmpSuffix
	err := d.essentially(func() error {
		return d.writeSynced(tmp, func(w io.Writer) error {
			_, err := w.Write(data)
			return err
		})
	})
	if err != nil {
		return err
	}
	err = d.essentially(func() error { return d.fs.Rename(tmp, path) })
	if err == nil {
		err = d.fs.SyncDir(filepath.Dir(path))
	}
	if err != nil {
		return fmt.Errorf("%w: %w", errInDoubt, err)
	}
	return nil
}

// writeSynced creates a file with what fill writes, and syncs it but not its name. It removes the file after an error.
func (d *Dir) writeSynced(path string, fill func(io.Writer) error) error {
	f, err := d.fs.OpenFile(path, overwrite)
	if err != nil {
		return err
	}
	if err = fill(io.NewOffsetWriter(f, 0)); err == nil {
		err = f.Sync()
	}
	if err = errors.Join(err, f.Close()); err != nil {
		_ = d.fs.RemoveAll(path) // Gives the space back if it can; err is what matters.
	}
	return err
}

// isUnsound reports whether the error of reading a cache says that it is missing or wrong. Any other error says
// nothing about the file.
func isUnsound(err error) bool {
	return errors.Is(err, errBadSection) || errors.Is(err, os.ErrNotExist)
}

type encoder []byte

func (e *encoder) ints(values ...int64) {
	for _, v := range values {
		*e = binary.AppendVarint(*e, v)
	}
}

func (e *encoder) bytes(b []byte) {
	e.ints(int64(len(b)))
	*e = append(*e, b...)
}

// A decoder yields zeroes once it has met bad bytes, and reports them in finish.
type decoder struct {
	rest []byte
	bad  bool
}

func (d *decoder) int() int64 {
	v, n := binary.Varint(d.rest)
	if n <= 0 {
		d.rest = nil
		d.bad = true
		return 0
	}
	d.rest = d.rest[n:]
	return v
}

func (d *decoder) ints(into ...*int64) {
	for _, p := range into {
		*p = d.int()
	}
}

// count reads the length of a list whose items take at least a byte each.
func (d *decoder) count() int {
	n := d.int()
	if n < 0 || n > int64(len(d.rest)) {
		d.rest = nil
		d.bad = true
		return 0
	}
	return int(n)
}

func (d *decoder) bytes() []byte {
	n := d.count()
	b := d.rest[:n:n]
	d.rest = d.rest[n:]
	return b
}

func (d *decoder) finish() error {
	if d.bad || len(d.rest) > 0 {
		return errBadSection
	}
	return nil
}
