package quorum

import (
	"encoding/binary"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/raft"

	"github.com/kmirror/kmirror/internal/watch"
)

// A Store holds a node's copy of the metadata log: entries, stable values and a snapshot.
//
// All of it is in memory, and is read from there. The disk is read once, and checked, when the store is opened. So
// damage to the disk cannot reach the image or a peer, and a running node can always write its files anew.
type Store struct {
	held atomic.Pointer[contents]
	// written is stored to after each durable change of held.
	written watch.Value[struct{}]
	// damage is why the disk's copy could not be opened. While it is set the store is empty, and must not be written.
	damage error

	writing  sync.Mutex // Held from reading held until its successor is stored.
	medium   medium
	makeRoom func(attempt int) bool // May be nil.
}

// A medium keeps a store's contents across restarts.
type medium interface {
	// write durably replaces held by next. After an error the medium has either of the two, and may be written again.
	write(held, next *contents) error
	// scrub reads everything, and mends from held what is damaged.
	scrub(held *contents) error
	// setAside moves a damaged copy out of the way, and says where to.
	setAside() (string, error)
	close() error
}

// OpenStore opens, or creates, the store in a directory of the real filesystem. What follows from damage
// depends on the voters, so that is left to Open.
func OpenStore(dir string, logger *slog.Logger) (*Store, error) {
	disk, held, err := openDisk(dir, logger)
	s := &Store{medium: disk}
	if errors.Is(err, errDamaged) {
		s.damage = err
		held = &contents{}
	} else if err != nil {
		return nil, err
	}
	s.held.Store(held)
	return s, nil
}

// NewMemoryStore returns a store that keeps its contents when closed, so that it survives a simulated restart.
func NewMemoryStore() *Store {
	s := &Store{medium: noMedium{}}
	s.held.Store(&contents{})
	return s
}

type noMedium struct{}

func (noMedium) write(_, _ *contents) error { return nil }
func (noMedium) scrub(*contents) error      { return nil }
func (noMedium) setAside() (string, error)  { return "", nil }
func (noMedium) close() error               { return nil }

// update lets edit change a copy of the contents, and makes that durable. After an error the contents are as before.
func (s *Store) update(edit func(next *contents) error) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.damage != nil {
		return s.damage
	}
	held := s.held.Load()
	next := *held
	if err := edit(&next); err != nil {
		return err
	}
	if err := s.withRoom(func() error { return s.medium.write(held, &next) }); err != nil {
		return err
	}
	s.held.Store(&next)
	s.written.Store(struct{}{})
	return nil
}

func (s *Store) withRoom(write func() error) error {
	err := write()
	for attempt := 0; isDiskFull(err) && s.makeRoom != nil; attempt++ {
		made := s.makeRoom(attempt)
		err = write()
		if !made {
			break
		}
	}
	return err
}

// FirstIndex implements raft.LogStore.
func (s *Store) FirstIndex() (uint64, error) {
	if logs := s.held.Load().logs; len(logs) > 0 {
		return logs[0].Index, nil
	}
	return 0, nil
}

// LastIndex implements raft.LogStore.
func (s *Store) LastIndex() (uint64, error) { return s.held.Load().lastIndex(), nil }

// GetLog implements raft.LogStore.
func (s *Store) GetLog(index uint64, log *raft.Log) error {
	held := s.held.Load()
	i, found := held.position(index)
	if !found {
		return raft.ErrLogNotFound
	}
	*log = held.logs[i].Log
	return nil
}

// storeLogs appends entries, in place of any from the first one's index on.
func (s *Store) storeLogs(logs []*raft.Log) error {
	return s.update(func(next *contents) error {
		if i, _ := next.position(logs[0].Index); i < len(next.logs) {
			next.logs = slices.Clone(next.logs[:i])
		}
		for _, log := range logs {
			next.logs = append(next.logs, hold(log))
		}
		return nil
	})
}

// dropThrough removes the entries up to and including an index.
func (s *Store) dropThrough(index uint64) error {
	return s.update(func(next *contents) error {
		i, _ := next.position(index + 1)
		next.logs = slices.Clone(next.logs[i:])
		return nil
	})
}

// Get implements raft.StableStore. It returns nil for a key that has no value.
func (s *Store) Get(key []byte) ([]byte, error) { return s.held.Load().values[string(key)], nil }

// GetUint64 implements raft.StableStore. It returns 0 for a key that has no value.
func (s *Store) GetUint64(key []byte) (uint64, error) { return s.number(string(key)), nil }

func (s *Store) number(key string) uint64 {
	if value := s.held.Load().values[key]; value != nil {
		return binary.BigEndian.Uint64(value)
	}
	return 0
}

func encodeNumber(n uint64) []byte { return binary.BigEndian.AppendUint64(nil, n) }

func (s *Store) set(key string, value []byte) error {
	return s.update(func(next *contents) error {
		next.setValue(key, value)
		return nil
	})
}

// setLater sets a value that becomes durable with the next write that succeeds.
func (s *Store) setLater(key string, value []byte) {
	s.writing.Lock()
	defer s.writing.Unlock()
	next := *s.held.Load()
	next.setValue(key, value)
	s.held.Store(&next)
}

// CleanEpoch is the last value given to SetCleanEpoch. It is 0, which claims nothing, if there is none.
func (s *Store) CleanEpoch() int64 { return int64(s.number(cleanEpochKey)) }

// SetCleanEpoch records the broker epoch that ended with every log on disk.
func (s *Store) SetCleanEpoch(epoch int64) error {
	return s.set(cleanEpochKey, encodeNumber(uint64(epoch)))
}

func (s *Store) scrub() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.damage != nil {
		return nil
	}
	return s.withRoom(func() error { return s.medium.scrub(s.held.Load()) })
}

// Close mends any damage while there is still a sound copy in memory, and releases the store's files.
func (s *Store) Close() error {
	err := s.scrub()
	if IsShortage(err) && !errors.Is(err, errDamaged) {
		err = nil // Nothing is known to be wrong, and the next start checks.
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	return errors.Join(err, s.medium.close())
}
