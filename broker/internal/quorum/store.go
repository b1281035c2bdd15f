package quorum

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"
)

// A Store holds a node's copy of the metadata log.
type Store struct {
	logs      raft.LogStore
	stable    raft.StableStore
	snapshots raft.SnapshotStore
	close     func() error
}

const dbName = "raft.db"

// StoreExists reports whether a directory of the real filesystem holds a store.
func StoreExists(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, dbName))
	return err == nil
}

// OpenStore opens, or creates, the store in a directory of the real filesystem.
func OpenStore(dir string, logger *slog.Logger) (*Store, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	snapshots, err := raft.NewFileSnapshotStoreWithLogger(dir, 2, newLogger(logger))
	if err != nil {
		return nil, fmt.Errorf("open the metadata snapshots in %s: %w", dir, err)
	}
	db, err := raftboltdb.New(raftboltdb.Options{Path: filepath.Join(dir, dbName), BoltOptions: &bbolt.Options{Timeout: time.Second}})
	if err != nil {
		return nil, fmt.Errorf("open the metadata log in %s: %w", dir, err)
	}
	// bbolt syncs its file, but not the entries that lead to it.
	if err := errors.Join(syncDir(dir), syncDir(filepath.Dir(dir))); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return &Store{logs: db, stable: db, snapshots: snapshots, close: db.Close}, nil
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// NewMemoryStore returns a store that keeps its contents when closed, so that it survives a simulated restart.
func NewMemoryStore() *Store {
	db := raft.NewInmemStore()
	return &Store{logs: db, stable: db, snapshots: raft.NewInmemSnapshotStore(), close: func() error { return nil }}
}

const cleanEpochKey = "CleanBrokerEpoch"

// CleanEpoch is the last value given to SetCleanEpoch. It is 0, which claims nothing, if there is none or it cannot be read.
func (s *Store) CleanEpoch() int64 {
	epoch, _ := s.stable.GetUint64([]byte(cleanEpochKey))
	return int64(epoch)
}

// SetCleanEpoch records the broker epoch that ended with every log on disk.
func (s *Store) SetCleanEpoch(epoch int64) error {
	return s.stable.SetUint64([]byte(cleanEpochKey), uint64(epoch))
}

// Close releases the store's files.
func (s *Store) Close() error { return s.close() }
