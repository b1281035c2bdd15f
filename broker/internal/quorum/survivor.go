package quorum

// This file works on the log of a node that is not running, to make it the only voter.

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/hashicorp/raft"

	"github.com/kmirror/kmirror/broker/metadata"
)

// unseenEntries is added to the index and the term at a recovery. It is more than the lost voters can have been ahead
// in practice, so that no broker epoch or term is used twice.
const unseenEntries = 1_000_000

// Remains is all that a stopped node's log says.
type Remains struct {
	// Image holds every entry, since the node cannot know which of the last ones were committed.
	Image  *metadata.Image
	Voters map[int32]Voter
	// Partial is set if the node had lost its log, and had not yet fetched all of it again.
	Partial bool
	// LastWrite is when a leader wrote the last entry, or zero if that is not known.
	LastWrite time.Time
}

// Remains replays the store. It changes nothing.
func (s *Store) Remains() (Remains, error) {
	if s.damage != nil {
		return Remains{}, s.damage
	}
	held := s.held.Load()
	r := Remains{Voters: votersOf(held.nodes()), Partial: held.values[recoveringKey] != nil}
	replay := newState(func() int { return maxSnapshotBytes })
	if held.snapshot != nil {
		if err := replay.Restore(io.NopCloser(bytes.NewReader(held.snapshot.state))); err != nil {
			return r, err
		}
	}
	for _, log := range held.logs {
		if log.Index > held.snapshotIndex() && log.Type == raft.LogCommand {
			replay.Apply(&log.Log)
			r.LastWrite = log.AppendedAt
		}
	}
	r.Image, _ = replay.watch()
	new(registrations).locate(r.Voters, r.Image)
	return r, replay.failure()
}

// Restart replaces the whole log, in one write, by a snapshot of image whose only voter is this node. It first copies
// the old files to a directory, which it returns. A store in memory has none.
func (s *Store) Restart(id int32, image metadata.Image) (kept string, err error) {
	if d, onDisk := s.medium.(*disk); onDisk {
		if kept, err = d.keepCopy(); err != nil {
			return "", fmt.Errorf("keep a copy of the metadata log: %w", err)
		}
	}
	held := s.held.Load()
	image.Index = max(held.lastIndex(), held.snapshotIndex()) + unseenEntries
	meta := raft.SnapshotMeta{
		Version: raft.SnapshotVersionMax, Index: image.Index, Term: s.number(termKey) + unseenEntries, ConfigurationIndex: image.Index,
		Configuration: raft.Configuration{Servers: []raft.Server{{ID: serverID(id), Address: raftAddress(id, Voter{})}}},
	}
	return kept, snapshot{&image}.Persist(newSnapshotSink(meta, func(meta raft.SnapshotMeta, state []byte) error {
		only, err := holdSnapshot(meta, state)
		if err != nil {
			return err
		}
		return s.update(func(next *contents) error {
			*next = contents{snapshot: only}
			next.setValue(snapshotKey, only.reference())
			next.setValue(termKey, encodeNumber(meta.Term))
			next.setValue(cleanEpochKey, held.values[cleanEpochKey])
			return nil
		})
	}))
}

func (d *disk) keepCopy() (string, error) {
	kept, err := os.MkdirTemp(d.dir, "before-recovery-"+time.Now().UTC().Format("20060102T150405Z")+"-")
	if err != nil {
		return "", err
	}
	data, err := os.ReadFile(d.dbPath())
	if err == nil {
		err = replaceFile(filepath.Join(kept, dbName), data)
	}
	r, readErr := d.read()
	if err = errors.Join(err, readErr); err == nil && r.snapshot != nil {
		err = writeSnapshot(kept, r.snapshot)
	}
	if err != nil {
		return "", errors.Join(err, os.RemoveAll(kept))
	}
	return kept, syncDir(kept)
}

// ReadStore returns a copy in memory of the store in a directory, which it leaves untouched.
func ReadStore(dir string) (*Store, error) {
	r, err := (&disk{dir: dir}).read()
	if err != nil {
		return nil, err
	}
	s := NewMemoryStore()
	s.held.Store(&r.contents)
	return s, nil
}
