package quorum

import (
	"fmt"

	"github.com/hashicorp/raft"
)

// termKey is where Raft keeps its current term.
const termKey = "CurrentTerm"

// A guard is the store as Raft sees it. The first write that fails is the last, and stops the node with its
// cause. Left to itself Raft would try for ever, while the node served metadata that no longer moves.
type guard struct {
	raft.LogStore
	raft.StableStore
	state *state
}

func (g guard) write(do func() error) error {
	if err := g.state.failure(); err != nil {
		return err
	} else if err := do(); err != nil {
		g.state.fail(fmt.Errorf("write the metadata log: %w; free or repair its disk, and start the broker again", err))
	}
	return g.state.failure()
}

func (g guard) StoreLog(log *raft.Log) error { return g.StoreLogs([]*raft.Log{log}) }

func (g guard) StoreLogs(logs []*raft.Log) error {
	return g.write(func() error { return g.LogStore.StoreLogs(logs) })
}

func (g guard) DeleteRange(first, last uint64) error {
	return g.write(func() error { return g.LogStore.DeleteRange(first, last) })
}

func (g guard) Set(key, value []byte) error {
	return g.write(func() error { return g.StableStore.Set(key, value) })
}

// SetUint64 hides a failure to store the term, on which Raft would panic. Nothing can come of that term,
// since no vote or entry is stored afterwards.
func (g guard) SetUint64(key []byte, value uint64) error {
	err := g.write(func() error { return g.StableStore.SetUint64(key, value) })
	if string(key) == termKey {
		return nil
	}
	return err
}
