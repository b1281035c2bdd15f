package quorum

// A snapshot's files are those of raft.FileSnapshotStore, which older releases read: a directory
// snapshots/TERM-INDEX-MILLISECONDS with state.bin, and a meta.json that holds the checksum of state.bin.

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc64"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"
)

const (
	snapshotsName = "snapshots"
	metaName      = "meta.json"
	stateName     = "state.bin"
	tempSuffix    = ".tmp"
)

// A heldSnapshot is a snapshot's two files, and what the first one says.
type heldSnapshot struct {
	meta     raft.SnapshotMeta
	metaJSON []byte
	state    []byte
}

type snapshotMeta struct {
	raft.SnapshotMeta
	CRC []byte
}

func stateCRC(state []byte) []byte {
	return encodeNumber(crc64.Checksum(state, crc64.MakeTable(crc64.ECMA)))
}

// reference is the value of snapshotKey.
func (s *heldSnapshot) reference() []byte {
	return fmt.Appendf(nil, "%s %08x", s.meta.ID, updateCRC(0, s.metaJSON))
}

func referencedID(reference []byte) string {
	id, _, _ := strings.Cut(string(reference), " ")
	return id
}

// List implements raft.SnapshotStore.
func (s *Store) List() ([]*raft.SnapshotMeta, error) {
	if held := s.held.Load().snapshot; held != nil {
		return []*raft.SnapshotMeta{new(held.meta)}, nil
	}
	return nil, nil
}

// Open implements raft.SnapshotStore.
func (s *Store) Open(id string) (*raft.SnapshotMeta, io.ReadCloser, error) {
	held := s.held.Load().snapshot
	if held == nil || held.meta.ID != id {
		return nil, nil, fmt.Errorf("snapshot %s has been replaced", id)
	}
	return new(held.meta), io.NopCloser(bytes.NewReader(held.state)), nil
}

var errOldSnapshot = errors.New("this node has a newer snapshot")

func holdSnapshot(meta raft.SnapshotMeta, state []byte) (*heldSnapshot, error) {
	meta.Size = int64(len(state))
	metaJSON, err := json.Marshal(snapshotMeta{meta, stateCRC(state)})
	return &heldSnapshot{meta, metaJSON, state}, err
}

func (s *Store) storeSnapshot(meta raft.SnapshotMeta, state []byte) error {
	snapshot, err := holdSnapshot(meta, state)
	if err != nil {
		return err
	}
	return s.update(func(next *contents) error {
		if meta.Index < next.snapshotIndex() {
			return errOldSnapshot
		}
		if next.snapshot != nil && next.snapshot.meta.ID == meta.ID {
			return nil // The same again, within a millisecond.
		}
		next.snapshot = snapshot
		next.setValue(snapshotKey, next.snapshot.reference())
		return nil
	})
}

// A snapshotSink collects a snapshot in memory, and stores it when it is closed.
type snapshotSink struct {
	bytes.Buffer
	meta  raft.SnapshotMeta
	store func(raft.SnapshotMeta, []byte) error // Nil once the sink is closed or cancelled.
}

func newSnapshotSink(meta raft.SnapshotMeta, store func(raft.SnapshotMeta, []byte) error) *snapshotSink {
	meta.ID = fmt.Sprintf("%d-%d-%d", meta.Term, meta.Index, time.Now().UnixMilli())
	return &snapshotSink{meta: meta, store: store}
}

func (s *snapshotSink) ID() string { return s.meta.ID }

func (s *snapshotSink) Cancel() error {
	s.store = nil
	return nil
}

func (s *snapshotSink) Close() error {
	store := s.store
	if store == nil {
		return nil
	}
	s.store = nil
	return store(s.meta, bytes.Clone(s.Bytes())) // Without the buffer's spare room.
}

// newestSnapshot returns the id of the newest whole snapshot in a store's directory, or "".
func newestSnapshot(dir string) (string, error) {
	entries, err := os.ReadDir(filepath.Join(dir, snapshotsName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	var newest string
	var newestOrder []uint64
	for _, entry := range entries {
		order := make([]uint64, 3)
		_, err := fmt.Sscanf(entry.Name(), "%d-%d-%d", &order[0], &order[1], &order[2])
		if err == nil && !strings.HasSuffix(entry.Name(), tempSuffix) && slices.Compare(order, newestOrder) > 0 {
			newest = entry.Name()
			newestOrder = order
		}
	}
	return newest, nil
}

// readSnapshot reads and checks a snapshot. Its meta.json has a checksum if reference names it.
func readSnapshot(dir, id string, reference []byte) (*heldSnapshot, error) {
	metaPath := filepath.Join(dir, snapshotsName, id, metaName)
	statePath := filepath.Join(dir, snapshotsName, id, stateName)
	metaJSON, err := readFromDisk(metaPath)
	if err != nil {
		return nil, err
	}
	var meta snapshotMeta
	if err := json.Unmarshal(metaJSON, &meta); err != nil {
		return nil, damaged(metaPath, err)
	}
	held := &heldSnapshot{meta: meta.SnapshotMeta, metaJSON: metaJSON}
	if meta.ID != id || meta.Version != 1 || !strings.HasPrefix(id, fmt.Sprintf("%d-%d-", meta.Term, meta.Index)) {
		return nil, damaged(metaPath, errors.New("it describes another snapshot"))
	}
	if referencedID(reference) == id && !bytes.Equal(held.reference(), reference) {
		return nil, damaged(metaPath, errChecksum)
	}
	held.state, err = readFromDisk(statePath)
	if err != nil {
		return nil, err
	}
	if meta.Size != int64(len(held.state)) || !bytes.Equal(meta.CRC, stateCRC(held.state)) {
		return nil, damaged(statePath, errChecksum)
	}
	return held, nil
}

// writeSnapshot writes a snapshot's directory, or replaces its files one by one.
func writeSnapshot(dir string, s *heldSnapshot) error {
	parent := filepath.Join(dir, snapshotsName)
	path := filepath.Join(parent, s.meta.ID)
	if _, err := os.Stat(path); err == nil {
		return writeSnapshotFiles(path, s)
	}
	temp := path + tempSuffix
	err := os.MkdirAll(temp, 0o700)
	if err == nil {
		err = writeSnapshotFiles(temp, s)
	}
	if err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		return errors.Join(err, os.RemoveAll(temp))
	}
	return cmp.Or(syncDir(parent), syncDir(dir))
}

func writeSnapshotFiles(path string, s *heldSnapshot) error {
	if err := replaceFile(filepath.Join(path, stateName), s.state); err != nil {
		return err
	}
	if err := replaceFile(filepath.Join(path, metaName), s.metaJSON); err != nil {
		return err
	}
	return syncDir(path)
}

// pruneSnapshots removes every snapshot but keep, which may be nil.
func pruneSnapshots(dir string, keep *heldSnapshot) error {
	entries, err := os.ReadDir(filepath.Join(dir, snapshotsName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if keep == nil || entry.Name() != keep.meta.ID {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, snapshotsName, entry.Name())))
		}
	}
	return err
}
