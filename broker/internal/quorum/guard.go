package quorum

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// A guard is the store as Raft sees it, and decides what follows from a write that fails.
//
// In a shortage the write is refused: a leader steps down, a follower refuses entries, and both try again. Any other
// failure is fatal, and stops the node with its cause.
type guard struct {
	*Store
	state    *state
	shortage *shortage
	// mayVoteFor is asked before a vote is stored, without which Raft does not give it.
	mayVoteFor func(candidate int32) bool
}

// write is for a write without which the metadata cannot advance.
func (g guard) write(do func() error) error {
	err := g.writeOptional(do)
	if IsShortage(err) {
		g.shortage.begin(err)
	}
	return err
}

// writeOptional is for a write that can wait.
func (g guard) writeOptional(do func() error) error {
	if err := g.state.failure(); err != nil {
		return err
	}
	err := do()
	if err != nil && !IsShortage(err) && !errors.Is(err, errOldSnapshot) {
		g.state.fail(fmt.Errorf("write the metadata log: %w; repair its disk, and start the broker again", err))
	}
	return err
}

// advance is for a write that moves the metadata on, and so shows that a shortage has passed.
func (g guard) advance(do func() error) error {
	err := g.write(do)
	if err == nil {
		g.shortage.end()
	}
	return err
}

// writeCompaction is for a write that only shortens the log. Raft comes back to it with the next snapshot.
func (g guard) writeCompaction(do func() error) error {
	err := g.writeOptional(do)
	if IsShortage(err) {
		g.shortage.logger.Warn("cannot shorten the metadata log for now", "error", err)
	}
	return err
}

func (g guard) StoreLog(log *raft.Log) error { return g.StoreLogs([]*raft.Log{log}) }

func (g guard) StoreLogs(logs []*raft.Log) error {
	return g.advance(func() error { return g.storeLogs(logs) })
}

// DeleteRange leaves a conflicting end of the log to the StoreLogs that follows, which replaces it in one write.
// If that failed after the end was gone, Raft would go on believing that it has those entries.
func (g guard) DeleteRange(first, last uint64) error {
	held := g.held.Load()
	if i, _ := held.position(first); i > 0 || last > held.snapshotIndex() {
		return nil
	}
	return g.writeCompaction(func() error { return g.dropThrough(last) })
}

func (g guard) Set(key, value []byte) error {
	if string(key) == voteCandidateKey && !g.mayVoteFor(nodeID(raft.ServerID(value))) {
		return errRecovering
	}
	return g.write(func() error { return g.set(string(key), value) })
}

// SetUint64 hides a failure to store the term, on which Raft would panic. No vote or entry of that term can be
// durable before it is, since every write takes all the stable values along.
func (g guard) SetUint64(key []byte, number uint64) error {
	value := encodeNumber(number)
	if string(key) != termKey {
		return g.Set(key, value)
	}
	if !bytes.Equal(g.held.Load().values[termKey], value) && g.Set(key, value) != nil {
		g.setLater(termKey, value)
	}
	return nil
}

// Create implements raft.SnapshotStore.
func (g guard) Create(
	version raft.SnapshotVersion, index, term uint64, nodes raft.Configuration, nodesIndex uint64, _ raft.Transport,
) (raft.SnapshotSink, error) {
	meta := raft.SnapshotMeta{Version: version, Index: index, Term: term, Configuration: nodes, ConfigurationIndex: nodesIndex}
	return newSnapshotSink(meta, func(meta raft.SnapshotMeta, state []byte) error {
		store := func() error { return g.storeSnapshot(meta, state) }
		if held := g.held.Load(); index > max(held.lastIndex(), held.snapshotIndex()) {
			return g.advance(store) // It is the leader's, in place of entries.
		}
		return g.writeCompaction(store)
	}), nil
}

// A shortage lasts from a write that fails for want of room or descriptors until entries are stored again.
type shortage struct {
	logger *slog.Logger

	mu sync.Mutex
	// writable ends, with the cause, when a shortage begins. It is replaced when that has passed.
	writable context.Context
	cancel   context.CancelCauseFunc
	// endedAt is when the last shortage passed, or zero.
	endedAt time.Time
	// relapsed is set if the current or last shortage began within relapseWindow of the one before.
	relapsed bool
}

// relapseWindow keeps the log quiet on a disk where small writes succeed between larger ones that fail.
const relapseWindow = 10 * time.Second

func newShortage(logger *slog.Logger) *shortage {
	s := &shortage{logger: logger}
	s.writable, s.cancel = context.WithCancelCause(context.Background())
	return s
}

func (s *shortage) begin(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.writable.Err() != nil {
		return
	}
	again := time.Since(s.endedAt) < relapseWindow
	switch {
	case !again:
		s.logger.Error("cannot write the metadata log; this node's metadata is not updated until it can", "error", cause)
	case !s.relapsed:
		s.logger.Error("cannot write the metadata log again; this is not logged while it comes and goes", "error", cause)
	}
	s.relapsed = again
	s.cancel(fmt.Errorf("this node cannot write its metadata log: %w", cause))
}

func (s *shortage) end() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.writable.Err() == nil {
		return
	}
	if !s.relapsed {
		s.logger.Info("the metadata log can be written again")
	}
	s.endedAt = time.Now()
	s.writable, s.cancel = context.WithCancelCause(context.Background())
}

// Writable ends when this node finds that it lacks the disk space or the descriptors to write its log, and its cause
// says so. The image then stops advancing. Once the shortage has passed, Writable returns a new context.
func (q *Quorum) Writable() context.Context {
	q.shortage.mu.Lock()
	defer q.shortage.mu.Unlock()
	return q.shortage.writable
}
