package quorum

// This file asks the other nodes how they stand, and checks this node's log against the answers as it starts.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
)

// A Standing is what a node says of its part in the quorum. Any node answers, with or without a leader.
type Standing struct {
	NodeID int32
	Lineage
	// Formed is set once the node knows that its cluster exists, whether or not it has the log.
	Formed     bool
	Recovering bool
	// Founders names the nodes with which its settings would have it form a cluster.
	Founders                  string
	Term, LastTerm, LastIndex uint64
	// Voters is empty unless the node has the log.
	Voters map[int32]Voter `json:",omitempty"`
	// Settled is set if its log shows no change of Voters under way.
	Settled bool
}

// ErrOldRelease is for an Ask of a node whose release cannot answer.
var ErrOldRelease = errors.New("it runs an older kmirror")

// Standing is this node's.
func (q *Quorum) Standing() Standing {
	held := q.opts.Store.held.Load()
	s := Standing{
		NodeID: q.opts.NodeID, Lineage: q.Lineage(), Recovering: q.Recovering(), Founders: q.opts.founders(),
		Term: q.opts.Store.number(termKey), LastTerm: held.lastTerm(), LastIndex: max(held.lastIndex(), held.snapshotIndex()),
	}
	s.Formed = s.Term > foundingTerm || s.ClusterID != "" || held.values[recoveringKey] != nil
	if !s.Recovering {
		s.Voters = q.Reachable()
		s.Settled = held.settled()
	}
	return s
}

// ahead reports whether s has a later log than other.
func (s Standing) ahead(other Standing) bool {
	return slices.Compare([]uint64{s.LastTerm, s.LastIndex}, []uint64{other.LastTerm, other.LastIndex}) > 0
}

// survey asks at every address that may be another voter's, and returns the answers by address.
func (q *Quorum) survey(timeout func(context.Context) (context.Context, context.CancelFunc)) map[string]Standing {
	ctx, cancel := timeout(q.transport.streams.ctx)
	defer cancel()
	answers := map[string]Standing{}
	var mu sync.Mutex
	var wg sync.WaitGroup
	for _, address := range q.Others() {
		wg.Go(func() {
			s, err := q.ask(ctx, address)
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				answers[address] = s
			} else {
				q.lastSurveyError.Store(fmt.Errorf("%s: %w", address, err))
			}
		})
	}
	wg.Wait()
	return answers
}

// briefly bounds a survey that the node can do without, and patiently one that it cannot.
func (q *Quorum) briefly(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, 2*q.timeout())
}

func patiently(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, ioTimeout)
}

// ask makes do with Raft's own answer from a voter of an older release, whose voters are those of the settings.
func (q *Quorum) ask(ctx context.Context, address string) (Standing, error) {
	s, err := q.opts.Ask(ctx, address)
	for id, named := range q.opts.Voters {
		if errors.Is(err, ErrOldRelease) && named == address {
			resp, err := q.probe(id)
			return Standing{NodeID: id, Formed: resp.Term > foundingTerm, Founders: q.opts.founders(), Term: resp.Term, Settled: true}, err
		}
	}
	return s, err
}

// Vetted is closed once the other nodes have had their chance to object to this one's log. Err then holds any objection.
func (q *Quorum) Vetted() <-chan struct{} { return q.vetted }

// vet stops a node whose log is another cluster's, or has been left behind.
func (q *Quorum) vet() {
	defer close(q.vetted)
	ours := q.Standing()
	answers := q.survey(q.briefly)
	if err := q.objection(ours, answers); err != nil {
		q.state.fail(err)
	}
	if best, found := bestInformed(ours.Lineage, answers); found && best.ahead(ours) {
		q.peers.learn(best.Voters)
	}
}

func (q *Quorum) objection(ours Standing, answers map[string]Standing) error {
	alone := onlyVoter(ours.Voters, ours.NodeID)
	seeds := q.opts.Seeds()
	var foreign []error
	for address, s := range answers {
		err := s.Check(ours.Lineage)
		switch {
		case errors.Is(err, ErrLeftBehind):
			return err
		case err != nil && s.ClusterID != ours.ClusterID && slices.Contains(seeds, address):
			foreign = append(foreign, err)
		case err == nil && alone && s.ahead(ours) && len(s.Voters) > 0 && !onlyVoter(s.Voters, ours.NodeID):
			return fmt.Errorf("this node's metadata log makes it the only voter, but node %d has a later one, whose voters are %v; "+
				"metadata/ is an old copy: move it away, and the node fetches the log", s.NodeID, slices.Sorted(maps.Keys(s.Voters)))
		}
	}
	// A survivor's settings still name its former peers, whatever has become of them.
	if 2*len(foreign) > len(seeds) && (!alone || ours.Recovery.Count == 0) {
		return foreign[0]
	}
	return nil
}

// bestInformed picks, of the answers that fit our lineage, the one with the latest recovery and log.
func bestInformed(ours Lineage, answers map[string]Standing) (best Standing, found bool) {
	for _, s := range answers {
		if s.Check(ours) != nil || !s.Formed || s.Recovering {
			continue
		}
		later := s.Recovery.Count - best.Recovery.Count
		if !found || later > 0 || later == 0 && s.ahead(best) {
			best = s
			found = true
		}
	}
	return best, found
}
