package quorum

// This file changes the log's list of nodes, on the leader. Raft takes one change at a time, and only once the one
// before it is committed, so the majorities of any two lists that can be in force together have a node in common.
//
// A change is committed by the new voters, so an old one may never hear of it. Each is therefore announced first, by an entry
// that the old voters commit. A voter whose log has no open announcement knows that its list is the newest.

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/raft"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// MaxVoters bounds the quorum. Every change of metadata waits for a majority of it.
const MaxVoters = 15

// These entries go before and after a change of voters. No image has such a base, so they change none.
const (
	changeBegins = `{"version":2,"base":18446744073709551615}`
	changeEnds   = `{"version":2,"base":18446744073709551614}`
)

// settled reports whether the log shows that no change of its voters has begun, or that the last one was committed. Any entry of
// a controller's shows that, since one writes only when all before is committed.
func (c *contents) settled() bool {
	for _, log := range slices.Backward(c.logs) {
		if log.Type == raft.LogCommand {
			return string(log.Data) != changeBegins
		}
	}
	return false
}

// announced makes a change of voters between changeBegins and changeEnds.
func (q *Quorum) announced(change func() raft.Future) error {
	write := func(data string) error {
		return q.call(func() raft.Future { return q.raft.Apply([]byte(data), enqueueTimeout) })
	}
	// Raft overlooks a new voter's copy of the change if that comes very soon, and would wait until another entry follows.
	followed := func() raft.Future {
		future := change()
		q.raft.Barrier(enqueueTimeout)
		return future
	}
	if err := q.confirmLeadership(); err != nil { // So that no announcement is left open for want of a majority.
		return err
	}
	if err := write(changeBegins); err != nil {
		return err
	}
	if err := q.call(followed); err != nil {
		return err
	}
	return write(changeEnds)
}

// Admit makes the non-voters be exactly the registered brokers that are not voters.
// It must not overlap with AddVoter or RemoveVoter.
func (q *Quorum) Admit(image *metadata.Image) error {
	missing := maps.Clone(image.Brokers)
	for _, s := range q.raft.GetConfiguration().Configuration().Servers {
		delete(missing, nodeID(s.ID))
		if s.Suffrage == raft.Voter || image.Brokers[nodeID(s.ID)] != nil {
			continue
		}
		if err := q.call(func() raft.Future { return q.raft.RemoveServer(s.ID, 0, enqueueTimeout) }); err != nil {
			return err
		}
	}
	for id := range missing {
		address := raftAddress(id, Voter{})
		if err := q.call(func() raft.Future { return q.raft.AddNonvoter(serverID(id), address, 0, enqueueTimeout) }); err != nil {
			return err
		}
	}
	return nil
}

// listedAddress is the address that Raft has for a node, which must stay as it is.
func (q *Quorum) listedAddress(id int32) raft.ServerAddress {
	for _, s := range q.raft.GetConfiguration().Configuration().Servers {
		if s.ID == serverID(id) {
			return s.Address
		}
	}
	return raftAddress(id, Voter{})
}

// AwaitFit returns once a broker that is to vote has shown, at its controller listener, that it holds the committed log.
func (q *Quorum) AwaitFit(ctx context.Context, b *metadata.Broker) error {
	committed := q.raft.CommitIndex()
	address := cmp.Or(b.ControllerAddress, q.opts.Voters[b.ID])
	if address == "" {
		return protocol.Errorf(kerr.InvalidRequest,
			"node %d has no controller listener; add one to its listeners and controller.listener.names, and restart it", b.ID)
	}
	for ended := q.Term().Ended; ; {
		s, err := q.opts.Ask(ctx, address)
		switch {
		case err != nil:
			return protocol.Errorf(kerr.InvalidRequest, "node %d does not answer at its controller listener %s: %v", b.ID, address, err)
		case s.NodeID != b.ID || q.Lineage().Check(s.Lineage) != nil:
			return protocol.Errorf(kerr.InvalidRequest,
				"another node answers at %s, which node %d gives as its controller listener; check its advertised.listeners", address, b.ID)
		case !s.Recovering && s.LastIndex >= committed:
			return nil
		}
		select {
		case <-time.After(redialPause):
		case <-ended:
			return notLeading(raft.ErrLeadershipLost)
		case <-ctx.Done():
			return protocol.Errorf(kerr.RequestTimedOut, "node %d has not caught up with the metadata log, and was not added", b.ID)
		}
	}
}

// AddVoter gives a vote to a broker that has passed AwaitFit. After an error that wraps NOT_CONTROLLER it may have one.
func (q *Quorum) AddVoter(b *metadata.Broker) error {
	voters := q.logged()
	voters[b.ID] = Voter{}
	if len(voters) > MaxVoters {
		return protocol.Errorf(kerr.InvalidRequest, "a quorum has at most %d voters", MaxVoters)
	}
	if err := q.checkRunning(voters); err != nil {
		return err
	}
	return q.announced(func() raft.Future { return q.raft.AddVoter(serverID(b.ID), q.listedAddress(b.ID), 0, enqueueTimeout) })
}

// RemoveVoter takes a node's vote away, and leaves it a broker. A leader that is to lose its own first hands over,
// and fails with NOT_CONTROLLER. After that error the vote may be gone.
func (q *Quorum) RemoveVoter(id int32) error {
	voters := q.logged()
	if _, votes := voters[id]; !votes {
		return nil
	}
	delete(voters, id)
	if len(voters) == 0 {
		return protocol.Errorf(kerr.InvalidRequest, "node %d is the only voter; add another first", id)
	}
	if err := q.checkRunning(voters); err != nil {
		return err
	}
	if id == q.opts.NodeID {
		q.Resign()
		return notLeading(raft.ErrLeadershipLost)
	}
	return q.announced(func() raft.Future { return q.raft.DemoteVoter(serverID(id), 0, enqueueTimeout) })
}

// checkRunning refuses voters of which no majority answers now, since nothing could be committed after the change to them.
func (q *Quorum) checkRunning(voters map[int32]Voter) error {
	ctx, cancel := context.WithTimeout(q.transport.streams.ctx, 2*q.timeout())
	defer cancel()
	ended := q.Term().Ended
	want := confirmation{round: q.confirmations.nextRound(), term: q.barrierTerm.Load()}
	for {
		silent, more := q.confirmations.silent(voters, q.opts.NodeID, want)
		if len(voters)-len(silent) >= majority(len(voters)) {
			return nil
		}
		select {
		case <-more:
		case <-ended:
			return notLeading(raft.ErrLeadershipLost)
		case <-ctx.Done():
			return protocol.Errorf(kerr.InvalidRequest, "the voters would be %v, and have no majority while nodes %v do not answer; "+
				"start or remove those first", slices.Sorted(maps.Keys(voters)), silent)
		}
	}
}

// Resign hands leadership to a running voter, if this node has it, so that stopping costs no election timeout.
func (q *Quorum) Resign() {
	brokers := q.Image().Brokers
	for id := range q.logged() {
		// Raft would wait for one that is behind, and at a second try leaves a goroutine waiting for good.
		current := time.Since(q.progress.of(id, q.raft.CurrentTerm()).LastCaughtUp) < q.timeout()
		if q.raft.State() == raft.Leader && id != q.opts.NodeID && brokers[id].Serving() && current {
			// A failure leaves the next voter to try, and in the end an ordinary election.
			_ = q.call(func() raft.Future { return q.raft.LeadershipTransferToServer(serverID(id), q.listedAddress(id)) })
		}
	}
}
