package quorum

// Raft's VerifyLeader counts the replies of non-voters, and replies to requests that were sent before it was called.
// A leader that the other voters have replaced could pass it. This file counts only replies that prove something.

import (
	"maps"
	"slices"
	"sync"

	"github.com/hashicorp/raft"
)

// confirmations notes which nodes have accepted us as their leader, and since when.
type confirmations struct {
	mu sync.Mutex
	// round grows with each check of leadership.
	round  uint64
	latest map[int32]confirmation
	// more is closed, and replaced, when latest changes.
	more chan struct{}
}

// A confirmation is a node's acceptance of a request that was sent in a round and a term.
type confirmation struct{ round, term uint64 }

func newConfirmations() *confirmations {
	return &confirmations{latest: map[int32]confirmation{}, more: make(chan struct{})}
}

func (c *confirmations) currentRound() uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.round
}

func (c *confirmations) nextRound() uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.round++
	return c.round
}

func (c *confirmations) note(node int32, given confirmation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if have := c.latest[node]; given.term > have.term || given.term == have.term && given.round > have.round {
		c.latest[node] = given
		close(c.more)
		c.more = make(chan struct{})
	}
}

// silent lists the voters, other than self, that have given neither the wanted confirmation nor one of a later round.
func (c *confirmations) silent(voters map[int32]Voter, self int32, want confirmation) (ids []int32, more <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(voters)) {
		if have := c.latest[id]; id != self && (have.term != want.term || have.round < want.round) {
			ids = append(ids, id)
		}
	}
	return ids, c.more
}

// confirmLeadership returns nil if a majority of the voters has accepted us since the call, in the term of the last Barrier.
func (q *Quorum) confirmLeadership() error {
	ended := q.Term().Ended
	want := confirmation{round: q.confirmations.nextRound(), term: q.barrierTerm.Load()}
	if err := q.call(q.raft.VerifyLeader); err != nil { // This sends every node a heartbeat at once.
		return err
	}
	for q.raft.CurrentTerm() == want.term {
		voters := q.logged()
		silent, more := q.confirmations.silent(voters, q.opts.NodeID, want)
		if len(voters)-len(silent) >= majority(len(voters)) {
			return nil
		}
		select {
		case <-more:
		case <-ended:
			return notLeading(raft.ErrLeadershipLost)
		case <-q.done:
			return notLeading(raft.ErrRaftShutdown)
		}
	}
	return notLeading(raft.ErrLeadershipLost)
}
