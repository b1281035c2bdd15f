package quorum

// This file brings back a node that has lost its copy of the log.
//
// Such a node has forgotten entries that it acknowledged, and terms in which it voted. Acting as a new member, it
// could help elect a leader that lacks committed entries, or help a deposed one commit. So it takes three steps:
//
//  1. It answers nothing until it has the terms of so many other voters that any majority that it was part of has
//     one of them. The highest is its floor.
//  2. It takes entries from a leader at the floor or above, but neither votes nor stands.
//  3. Once it holds, as committed, all that this leader had when asked, it is a member as before.
//
// recoveringKey makes a restart begin again. With two voters the other one has every committed entry, and cannot lead
// without our vote, so there the node only refrains from standing.

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
)

// recoveryNotice is how often a node that cannot recover yet says so.
const recoveryNotice = 10 * time.Second

var errRecovering = errors.New("this node is recovering its metadata log")

// recovery is the node's progress through the three steps above.
type recovery struct {
	// active is set until step 3 is complete.
	active atomic.Bool
	// cautious is set for one of three or more voters. Only such a node needs all three steps.
	cautious bool
	// floor is the lowest term of a leader from which the node takes entries. It is 0 until step 1 is complete.
	floor atomic.Uint64
}

// prepareStore refuses a damaged store that has no other copy, and otherwise begins or resumes its recovery.
func (q *Quorum) prepareStore() error {
	s := q.opts.Store
	s.writing.Lock()
	s.makeRoom = q.opts.MakeRoom
	s.writing.Unlock()
	lost := q.opts.Joined && !q.alone() && len(s.held.Load().values) == 0
	if s.damage != nil {
		if q.alone() {
			return fmt.Errorf("%w; no other voter has a copy of the metadata log, and nothing has been changed; "+
				"restore its directory from a backup", s.damage)
		}
		aside, err := s.medium.setAside()
		if err != nil {
			return fmt.Errorf("%w; and it could not be set aside: %w", s.damage, err)
		}
		q.opts.Logger.Error("the metadata log is damaged; this node has set it aside and recovers from the other voters",
			"error", s.damage, "kept", aside)
		s.damage = nil
		lost = true
	}
	if lost {
		s.setLater(recoveringKey, []byte{1})
	}
	_, votes := q.opts.Voters[q.opts.NodeID]
	q.recovery.cautious = votes && len(q.opts.Voters) > 2
	q.recovery.active.Store(s.held.Load().values[recoveringKey] != nil)
	// This gives checksums to what an older release wrote. In a shortage the first write that succeeds does.
	if err := s.update(func(*contents) error { return nil }); err != nil && !IsShortage(err) {
		return fmt.Errorf("write the metadata log: %w", err)
	}
	return nil
}

// Recovering reports whether this node has lost its copy of the log, and has not yet caught up.
func (q *Quorum) Recovering() bool { return q.recovery.active.Load() }

// admits reports whether Raft may see a request. If it may not, admits has answered the request itself.
func (r *recovery) admits(rpc raft.RPC) bool {
	if !r.active.Load() || !r.cautious {
		return true
	}
	var term uint64 // Of the leader, if one sent the request.
	switch req := rpc.Command.(type) {
	case *raft.AppendEntriesRequest:
		term = req.Term
	case *raft.InstallSnapshotRequest:
		term = req.Term
	}
	if floor := r.floor.Load(); floor > 0 && term >= floor {
		return true
	}
	if rpc.Reader != nil {
		_, _ = io.Copy(io.Discard, rpc.Reader) // The next request follows the snapshot on its stream.
	}
	rpc.Respond(nil, errRecovering)
	return false
}

// probe asks a node for its term and last index, with a request that any version of Raft refuses and takes no note of.
func (q *Quorum) probe(node int32) (raft.AppendEntriesResponse, error) {
	req := &raft.AppendEntriesRequest{RPCHeader: raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax}}
	var resp raft.AppendEntriesResponse
	err := q.transport.NetworkTransport.AppendEntries(serverID(node), raft.ServerAddress(serverID(node)), req, &resp)
	return resp, err
}

// recover takes the three steps of recovery, and returns when they are done or the quorum is closed.
func (q *Quorum) recover() {
	terms := map[int32]uint64{}
	if q.recovery.cautious && !q.retry("too few of the other voters answer", func() bool { return q.findFloor(terms) }) {
		return
	}
	var goal raft.AppendEntriesResponse
	if !q.retry("it has not caught up with a leader, which the other voters must elect", func() bool { return q.caughtUp(&goal) }) {
		return
	}
	if !q.retry("it cannot write the log", func() bool { return q.opts.Store.set(recoveringKey, nil) == nil }) {
		return
	}
	q.recovery.active.Store(false)
	q.opts.Logger.Info("this node has recovered the metadata log from the other voters")
}

// retry calls done until it holds, and reports false if the quorum is closed first.
func (q *Quorum) retry(obstacle string, done func() bool) bool {
	for noticed := time.Now(); !done(); {
		if time.Since(noticed) > recoveryNotice {
			noticed = time.Now()
			q.opts.Logger.Warn("this node has not yet recovered the metadata log: " + obstacle)
		}
		select {
		case <-time.After(redialPause):
		case <-q.done:
			return false
		}
	}
	return true
}

// findFloor adds to the terms that other voters have given, and sets the floor once they are enough.
func (q *Quorum) findFloor(terms map[int32]uint64) bool {
	var highest uint64
	for id := range q.opts.Voters {
		if id != q.opts.NodeID && terms[id] == 0 {
			if resp, err := q.probe(id); err == nil && resp.Term > 0 {
				terms[id] = resp.Term
			}
		}
		highest = max(highest, terms[id])
	}
	if len(terms) <= len(q.opts.Voters)-q.majority() {
		return false
	}
	q.recovery.floor.Store(highest)
	return true
}

// caughtUp keeps in goal the term and last index of the current leader, and reports whether we have reached them.
func (q *Quorum) caughtUp(goal *raft.AppendEntriesResponse) bool {
	term := q.raft.CurrentTerm()
	_, leader := q.raft.LeaderWithID()
	if leader == "" {
		return false
	}
	if goal.Term != term {
		resp, err := q.probe(nodeID(leader))
		if err != nil || resp.Term != term {
			return false
		}
		*goal = resp
	}
	// A leader commits only through an entry of its own term, and we hold one once we are past its last index.
	return q.raft.CommitIndex() >= goal.LastLog && q.opts.Store.held.Load().lastTerm() == term
}
