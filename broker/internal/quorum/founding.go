package quorum

// This file decides whether a node that has no log is at the start of a new cluster, or has yet to join one that exists.
//
// It forms a cluster only if nothing speaks of one: not its data directories, not a node that it asks, and not a node
// that calls it. Until it has decided, it takes no part in Raft.

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"
)

// foundingTerm is the term of the log's first entry, which each founder writes for itself.
const foundingTerm = 1

// founders names the nodes with which the settings would have this one form a cluster, so that two nodes can compare.
func (o Options) founders() string {
	if len(o.Voters) > 0 {
		return fmt.Sprint(slices.Sorted(maps.Keys(o.Voters)))
	}
	return strings.Join(o.bootstrapServers(), ",")
}

// bootstrapServers is the whole setting, in order.
func (o Options) bootstrapServers() []string {
	servers := slices.Clone(o.Bootstrap)
	if o.InBootstrap != "" {
		servers = append(servers, o.InBootstrap)
	}
	slices.Sort(servers)
	return servers
}

// WouldFoundAlone reports whether the settings name this node as a voter, and no other node.
func (o Options) WouldFoundAlone() bool {
	return onlyVoter(o.Voters, o.NodeID) && len(o.Bootstrap) == 0
}

// Called tells the quorum of a peer's call, and of the voters if the call names them. That is how a node whose settings name
// nobody else learns that it has been in a cluster.
func (q *Quorum) Called(caller Lineage, voters map[int32]Voter) {
	if caller.ClusterID == "" || !q.Recovering() {
		return
	}
	q.called.Store(true)
	if q.peers.learned() == nil {
		q.peers.learn(voters)
	}
}

// A founding is all that the decision to form a cluster goes by.
type founding struct {
	Options
	answers map[string]Standing // By address.
	waited  time.Duration       // Since the node began to ask and to listen.
}

// exists reports whether any node knows of a cluster.
func (f founding) exists() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(f.answers)), func(s Standing) bool { return s.Formed })
}

// unheard reports whether a bootstrap server, other than one of the first voters, has yet to say that it knows of no cluster.
func (f founding) unheard(address string) bool {
	_, answered := f.answers[address]
	return !answered && !slices.Contains(slices.Collect(maps.Values(f.Voters)), address)
}

// firstVoters returns the voters of the new cluster, or nil if it must not be formed yet.
func (f founding) firstVoters() map[int32]Voter {
	voters := map[int32]Voter{}
	willing := map[int32]bool{f.NodeID: true}
	for id := range f.Voters {
		voters[id] = Voter{}
	}
	for address, s := range f.answers {
		if len(f.Voters) == 0 {
			voters[s.NodeID] = Voter{Address: address}
		}
		if _, votes := voters[s.NodeID]; votes && s.Founders == f.founders() {
			willing[s.NodeID] = true
		}
	}
	named := len(f.Voters)
	if named == 0 {
		named = len(f.bootstrapServers())
	}
	if len(f.Voters) == 0 && f.InBootstrap != "" {
		voters[f.NodeID] = Voter{Address: f.InBootstrap}
	}
	_, votes := voters[f.NodeID]
	switch {
	case !votes || f.exists() || slices.ContainsFunc(f.Bootstrap, f.unheard):
		return nil
	case len(willing) == named && named >= 3:
		return voters
	case len(willing) == named && f.waited >= 2*f.ElectionTimeout:
		return voters // Such a cluster may have grown, and its other voters call at least once in each election timeout.
	case len(f.Voters) > 0 && len(willing) < named && len(willing) >= majority(named) && f.waited >= f.Patience:
		return voters
	}
	return nil
}

// Decided is closed once the node has formed a cluster, or knows that it must join one.
func (q *Quorum) Decided() <-chan struct{} { return q.decided }

// foundOrJoin is for a node with no log. It returns once the node is a member, or the quorum has been closed or has failed.
func (q *Quorum) foundOrJoin() {
	began := time.Now()
	var voters map[int32]Voter
	decided := q.retry(q.foundingObstacle, func() bool {
		f := founding{Options: q.opts, waited: time.Since(began)}
		f.answers = q.survey(patiently)
		if f.exists() || q.called.Load() || q.peers.learned() != nil {
			return true
		}
		voters = f.firstVoters()
		return voters != nil
	})
	if !decided {
		return
	}
	if voters == nil {
		q.opts.Store.setLater(recoveringKey, []byte{1})
		// Should this fail, the flag goes to disk with the first entry.
		_ = q.opts.Store.update(func(*contents) error { return nil })
		q.opts.Logger.Info("this node has no metadata log, and joins the cluster that exists")
		close(q.decided)
		q.recover()
		return
	}
	if err := q.found(voters); err != nil {
		q.state.fail(err)
	}
}

func (q *Quorum) foundingObstacle() string {
	if len(q.opts.Voters) > 0 {
		return "this node has no metadata log, and too few of controller.quorum.voters answer to join a cluster or form one"
	}
	return "this node has no metadata log, and none of controller.quorum.bootstrap.servers has a cluster for it to join; " +
		"they form a new one only if all of them are empty, are running, and have the same list"
}

func (q *Quorum) found(voters map[int32]Voter) error {
	if q.opts.ClusterID != "" {
		return errLostLog(q.opts.ClusterID)
	}
	if q.opts.MeantToJoin != "" {
		return fmt.Errorf("this node has no metadata log, and %s says that it is to join a cluster, but no setting says where; "+
			"list that cluster's controller listeners in controller.quorum.bootstrap.servers, or remove that setting to form a new one",
			q.opts.MeantToJoin)
	}
	// Every founder must write the same first entry.
	var first raft.Configuration
	for _, id := range slices.Sorted(maps.Keys(voters)) {
		first.Servers = append(first.Servers, raft.Server{ID: serverID(id), Address: raftAddress(id, voters[id])})
	}
	if err := q.call(func() raft.Future { return q.raft.BootstrapCluster(first) }); err != nil {
		return fmt.Errorf("form the cluster: %w", err)
	}
	q.recovery.active.Store(false)
	close(q.decided)
	q.standNow()
	return nil
}

func errLostLog(cluster string) error {
	return fmt.Errorf("the data in log.dirs belongs to cluster %s, but its metadata/ has been lost, and no other node of that cluster "+
		"is known; put metadata/ back, or name the other voters in controller.quorum.bootstrap.servers", cluster)
}
