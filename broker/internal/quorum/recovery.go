package quorum

// This file brings the log to a node that has none, in a cluster that exists.
//
// Such a node may have forgotten entries that it acknowledged, and terms in which it voted.
// Acting as a new member, it could help elect a leader that lacks committed entries, or help a deposed one commit.
// So it takes three steps:
//
//  1. It answers nothing until it has the terms of a majority of the voters, without itself. Any majority that it was part of
//     has one of them, even after the next change of voters. The highest is its floor.
//  2. It takes entries from a leader at the floor or above, but neither votes nor stands.
//  3. Once it holds, as committed, all that this leader had when asked, it is a member as before.
//
// recoveringKey makes a restart begin again. With two voters the other one has every committed entry, and cannot lead
// without our vote, so there its term is enough, and the node votes for it from step 2 on. That holds only while the other
// knows that they are still the two voters.

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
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
	// partner is set, with the floor, for one of exactly two voters. It is the other.
	partner atomic.Pointer[int32]
	// floor is the lowest term of a leader from which the node takes entries. It is 0 until step 1 is complete.
	floor atomic.Uint64
}

// prepareStore refuses a damaged store that has no other copy, and otherwise begins or resumes its recovery.
func (q *Quorum) prepareStore() error {
	s := q.opts.Store
	s.writing.Lock()
	s.makeRoom = q.opts.MakeRoom
	s.writing.Unlock()
	held := s.held.Load()
	empty := len(held.logs) == 0 && held.snapshot == nil
	lost := empty && q.opts.ClusterID != "" && !q.opts.WouldFoundAlone()
	if s.damage != nil {
		if q.opts.WouldFoundAlone() {
			return fmt.Errorf("%w; no other voter is known to have a copy of the metadata log, and nothing has been changed; "+
				"restore its directory from a backup, or name any other voters in controller.quorum.bootstrap.servers", s.damage)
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
	if empty && s.number(termKey) == foundingTerm {
		s.setLater(termKey, nil) // A founding that was cut short leaves a term, and Raft would not begin again.
	}
	q.recovery.active.Store(empty || s.held.Load().values[recoveringKey] != nil)
	// This gives checksums to what an older release wrote. In a shortage the first write that succeeds does.
	if err := s.update(func(*contents) error { return nil }); err != nil && !IsShortage(err) {
		return fmt.Errorf("write the metadata log: %w", err)
	}
	return nil
}

// Recovering reports whether this node began with no log, and has neither formed a cluster nor caught up with one.
func (q *Quorum) Recovering() bool { return q.recovery.active.Load() }

// mayVoteFor keeps a recovering node from electing itself, as it could while its log ends where it once was the only voter.
func (q *Quorum) mayVoteFor(candidate int32) bool {
	return candidate != q.opts.NodeID || !q.Recovering()
}

// admits reports whether Raft may see a request. If it may not, admits has answered the request itself.
func (r *recovery) admits(rpc raft.RPC) bool {
	if !r.active.Load() {
		return true
	}
	var term uint64 // Of the leader, if one sent the request.
	switch req := rpc.Command.(type) {
	case *raft.AppendEntriesRequest:
		term = req.Term
	case *raft.InstallSnapshotRequest:
		term = req.Term
	case *raft.RequestPreVoteRequest, *raft.RequestVoteRequest:
		candidate := nodeID(raft.ServerID(req.(raft.WithRPCHeader).GetRPCHeader().ID))
		if partner := r.partner.Load(); partner != nil && *partner == candidate {
			return true
		}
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
	because := func(obstacle string) func() string {
		return func() string { return "this node has not yet fetched the metadata log: " + obstacle }
	}
	if !q.retry(because("too few of the other voters answer; if most are lost for good, see kmirror recover"), q.findFloor) {
		return
	}
	var goal raft.AppendEntriesResponse
	if !q.retry(because("it has not caught up with a leader, which the other voters must elect"), func() bool { return q.caughtUp(&goal) }) {
		return
	}
	if !q.retry(because("it cannot write the log"), func() bool { return q.opts.Store.set(recoveringKey, nil) == nil }) {
		return
	}
	q.recovery.active.Store(false)
	q.opts.Logger.Info("this node has recovered the metadata log from the other voters")
}

// retry calls done until it holds, and reports false if the quorum is closed first.
func (q *Quorum) retry(obstacle func() string, done func() bool) bool {
	for noticed := time.Now(); !done(); {
		if time.Since(noticed) > recoveryNotice {
			noticed = time.Now()
			q.opts.Logger.Warn(obstacle(), "error", q.lastSurveyError.Load())
		}
		select {
		case <-time.After(redialPause):
		case <-q.done:
			return false
		}
	}
	return true
}

// findFloor sets the floor, if enough of the voters that the best informed node names give their terms.
func (q *Quorum) findFloor() bool {
	answers := q.survey(patiently)
	best, found := bestInformed(q.Lineage(), answers)
	if !found {
		return false
	}
	q.peers.learn(best.Voters)
	voters := q.voters()
	_, votes := voters[q.opts.NodeID]
	paired := votes && len(voters) == 2
	terms := map[int32]uint64{}
	for _, s := range answers {
		_, votes := voters[s.NodeID]
		sound := votes && s.NodeID != q.opts.NodeID && !s.Recovering && s.Term > 0 && s.Check(best.Lineage) == nil
		if sound && (!paired || s.Settled && (s.Voters == nil || sameIDs(s.Voters, voters))) {
			terms[s.NodeID] = s.Term
		}
	}
	if len(terms) == 0 || !paired && len(terms) < majority(len(voters)) {
		return false
	}
	q.recovery.floor.Store(slices.Max(slices.Collect(maps.Values(terms))))
	if paired {
		q.recovery.partner.Store(&slices.Collect(maps.Keys(terms))[0])
	}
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
			if best, found := bestInformed(q.Lineage(), q.survey(q.briefly)); found { // The leader may be a new voter.
				q.peers.learn(best.Voters)
			}
			return false
		}
		*goal = resp
	}
	// A leader commits only through an entry of its own term, and we hold one once we are past its last index.
	return q.raft.CommitIndex() >= goal.LastLog && q.opts.Store.held.Load().lastTerm() == term
}
