package storage

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"iter"
	"os"
	"path/filepath"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	identityName = "kmirror.json"

	// firstFormat is the version of a new directory, which every release reads.
	firstFormat = 1
	// FormatVersion is the highest version that this release reads.
	FormatVersion = 2

	// maxHealedBytes is the size above which an identity file is not searched for a flipped bit.
	maxHealedBytes = 1 << 10
)

// Identity says whose data a directory holds.
type Identity struct {
	ClusterID string `json:"clusterId"`
	NodeID    int32  `json:"nodeId"` // -1 until it is set.
}

type identityFile struct {
	Version     int    `json:"formatVersion"`
	DirectoryID string `json:"directoryId"`
	Identity
	Checksum string `json:"checksum,omitempty"` // Of the other fields. Only a file of the first format may lack it.
}

func (f identityFile) sum() string {
	return fmt.Sprintf("%08x", crc32.ChecksumIEEE(fmt.Appendf(nil, "%d %q %q %d", f.Version, f.DirectoryID, f.ClusterID, f.NodeID)))
}

// parseIdentity refuses a field that it does not know, which may be the checksum under a damaged name.
func parseIdentity(data []byte) (f identityFile, err error) {
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.DisallowUnknownFields()
	if err := dec.Decode(&f); err != nil {
		return f, err
	}
	switch {
	case !json.Valid(data):
		return f, errors.New("something follows its last brace")
	case f.Checksum != f.sum() && (f.Checksum != "" || f.Version > firstFormat):
		return f, errors.New("its checksum is wrong")
	case f.Version < firstFormat || f.DirectoryID == "":
		return f, errors.New("it lacks its formatVersion or directoryId")
	}
	return f, nil
}

// healIdentity looks for the one flipped bit that keeps a file from matching its checksum.
func healIdentity(data []byte) (f identityFile, ok bool) {
	if len(data) > maxHealedBytes {
		return f, false
	}
	for range eachFlip(data) {
		if f, err := parseIdentity(data); err == nil && f.Checksum != "" {
			return f, true
		}
	}
	return f, false
}

// eachFlip inverts each bit of data in turn, and yields its number. If the loop is left early, that bit stays inverted.
func eachFlip(data []byte) iter.Seq[int] {
	return func(yield func(int) bool) {
		for bit := range 8 * len(data) {
			data[bit/8] ^= 1 << (bit % 8)
			if !yield(bit) {
				return
			}
			data[bit/8] ^= 1 << (bit % 8)
		}
	}
}

// ID is random, and fixed when the directory is created. It is written as Kafka
// writes a UUID.
func (d *Dir) ID() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.identity.DirectoryID
}

// Identity returns what SetIdentity last saved.
func (d *Dir) Identity() Identity {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.identity.Identity
}

// SetIdentity durably records whose data this is.
func (d *Dir) SetIdentity(id Identity) error {
	d.saving.Lock()
	defer d.saving.Unlock()
	f := d.identity
	f.Identity = id
	return d.saveIdentity(f)
}

// RaiseFormat durably records that the directory has at least the given format version, which releases that read
// only lower ones refuse. It does no I/O if that is so already.
func (d *Dir) RaiseFormat(version int) error {
	if version > FormatVersion {
		return fmt.Errorf("raise %s to format version %d: this kmirror knows only up to %d", d.path, version, FormatVersion)
	}
	d.saving.Lock()
	defer d.saving.Unlock()
	f := d.identity
	if version <= f.Version {
		return nil
	}
	f.Version = version
	return d.saveIdentity(f)
}

func (d *Dir) saveIdentity(f identityFile) error {
	f.Checksum = f.sum()
	data, err := json.MarshalIndent(f, "", "  ")
	if err != nil {
		return err
	}
	if err := d.replaceFile(d.join(identityName), append(data, '\n')); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.identity = f
	return nil
}

func (d *Dir) loadIdentity(entries []vfs.Entry) error {
	data, err := vfs.ReadFile(d.fs, d.join(identityName))
	if errors.Is(err, os.ErrNotExist) {
		return d.format(entries)
	}
	if err != nil {
		return err
	}
	d.identity, err = parseIdentity(data)
	if err != nil {
		if healed, ok := healIdentity(data); ok {
			d.logger.Warn("correcting a flipped bit", "file", d.join(identityName), "cause", err.Error())
			d.identity = healed
			err = nil
			_ = d.saveIdentity(healed) // Scrub, or the next start, tries again.
		}
	}
	// The version is judged first, because a newer format may not fit the rest.
	if d.identity.Version > FormatVersion {
		return fmt.Errorf("it has format version %d, but this kmirror reads only up to %d; run a newer kmirror",
			d.identity.Version, FormatVersion)
	}
	if err != nil {
		return fmt.Errorf("read %s: %w: %w; restore it from a backup", identityName, ErrDamaged, err)
	}
	return nil
}

// format claims a directory, unless it holds someone's data.
func (d *Dir) format(entries []vfs.Entry) error {
	for _, e := range entries {
		if e.Name == "meta.properties" {
			return errors.New("it belongs to Apache Kafka (it has a meta.properties), and kmirror does not take over " +
				"Kafka's files; set log.dirs to an empty directory, and copy the topics with a mirror")
		}
	}
	for _, e := range entries {
		if _, ok := ParseLogName(e.Name); ok && e.IsDir {
			return fmt.Errorf("it holds %s, which looks like a partition, but no %s; restore that file, or set log.dirs to an empty directory",
				e.Name, identityName)
		}
	}
	// Whoever created the directory may not have synced its name. We may not be allowed to.
	if err := d.fs.SyncDir(filepath.Dir(d.path)); err != nil && !errors.Is(err, os.ErrPermission) {
		return err
	}
	var id [16]byte
	_, _ = rand.Read(id[:]) // It never fails.
	return d.saveIdentity(identityFile{
		Version:     firstFormat,
		DirectoryID: base64.RawURLEncoding.EncodeToString(id[:]),
		Identity:    Identity{NodeID: -1},
	})
}
