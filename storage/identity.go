package storage

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/kmirror/kmirror/storage/vfs"
)

const (
	identityName  = "kmirror.json"
	formatVersion = 1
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
	return d.saveIdentity(identityFile{formatVersion, d.ID(), id})
}

func (d *Dir) saveIdentity(f identityFile) error {
	data, err := json.MarshalIndent(f, "", "  ")
	if err != nil {
		return err
	}
	if err := replaceFile(d.fs, d.join(identityName), append(data, '\n')); err != nil {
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
	} else if err != nil {
		return err
	}
	// The version is judged first, because a newer format may not fit the rest.
	err = json.Unmarshal(data, &d.identity)
	switch {
	case d.identity.Version > formatVersion:
		return fmt.Errorf("it has format version %d, but this kmirror reads only up to %d; run a newer kmirror", d.identity.Version, formatVersion)
	case err != nil:
		return fmt.Errorf("read %s: %w", identityName, err)
	case d.identity.Version < 1 || d.identity.DirectoryID == "":
		return fmt.Errorf("%s lacks its formatVersion or directoryId", identityName)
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
	return d.saveIdentity(identityFile{formatVersion, base64.RawURLEncoding.EncodeToString(id[:]), Identity{NodeID: -1}})
}
