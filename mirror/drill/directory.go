package drill

// This file keeps a drill's data, which is a copy of production's, from outliving it.

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"
)

const (
	directoryPrefix = "kmirror-drill-"
	// A directory is in use while its lockName is locked. It gets dataName only after that.
	lockName = "drill.lock"
	dataName = "data"
)

// A directory is a drill's own, which only its owner can read.
type directory struct {
	path string
	lock *flock.Flock
}

// makeDirectory also removes what drills that were killed have left in parent.
func makeDirectory(parent string) (*directory, error) {
	if parent == "" {
		parent = os.TempDir()
	}
	if strings.Contains(parent, ",") {
		return nil, fmt.Errorf("the directory %q has a comma, which a data directory cannot; give another with --dir", parent)
	}
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, fmt.Errorf("make the drill's directory: %w", err)
	}
	removeAbandoned(parent)
	path, err := os.MkdirTemp(parent, directoryPrefix)
	if err != nil {
		return nil, fmt.Errorf("make the drill's directory: %w", err)
	}
	d := directoryAt(path)
	if err := d.lock.Lock(); err != nil {
		return nil, errors.Join(err, os.RemoveAll(path))
	}
	return d, nil
}

func directoryAt(path string) *directory {
	return &directory{path: path, lock: flock.New(filepath.Join(path, lockName))}
}

// removeAbandoned passes over what it cannot read or remove, such as another user's drill.
func removeAbandoned(parent string) {
	entries, _ := os.ReadDir(parent)
	for _, entry := range entries {
		if !entry.IsDir() || !strings.HasPrefix(entry.Name(), directoryPrefix) {
			continue
		}
		d := directoryAt(filepath.Join(parent, entry.Name()))
		_, lockErr := os.Stat(d.lock.Path())
		_, dataErr := os.Stat(d.data())
		if lockErr != nil || dataErr != nil {
			continue
		}
		if abandoned, _ := d.lock.TryLock(); abandoned {
			_ = d.remove()
		}
	}
}

func (d *directory) data() string { return filepath.Join(d.path, dataName) }

// remove takes the data first, so that a later drill finishes a removal that was cut short.
func (d *directory) remove() error {
	defer d.lock.Close()
	if err := errors.Join(os.RemoveAll(d.data()), os.RemoveAll(d.path)); err != nil {
		return fmt.Errorf("remove the drill's data: %w", err)
	}
	return nil
}
