package quorum

// This file knows who votes, and where each node is reached.

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/raft"
)

// A Voter is a node that votes.
type Voter struct {
	// Address is its controller listener, and Directory the id of its first data directory. Both may be empty until it has registered.
	Address   string `json:",omitempty"`
	Directory string `json:",omitempty"`
}

// raftAddress is the bare id, or "id@host:port" for one of the bootstrap servers that formed the cluster.
func raftAddress(id int32, v Voter) raft.ServerAddress {
	if v.Address == "" {
		return raft.ServerAddress(serverID(id))
	}
	return raft.ServerAddress(fmt.Sprintf("%d@%s", id, v.Address))
}

func parseRaftAddress(address raft.ServerAddress) (int32, Voter) {
	id, rest, _ := strings.Cut(string(address), "@")
	return nodeID(raft.ServerID(id)), Voter{Address: rest}
}

func votersOf(nodes raft.Configuration) map[int32]Voter {
	voters := map[int32]Voter{}
	for _, s := range nodes.Servers {
		if s.Suffrage == raft.Voter {
			id, v := parseRaftAddress(s.Address)
			voters[id] = v
		}
	}
	return voters
}

// nodes is the newest list of nodes in the log, committed or not. It is empty if the log is.
func (c *contents) nodes() raft.Configuration {
	for _, log := range slices.Backward(c.logs) {
		if log.Index > c.snapshotIndex() && log.Type == raft.LogConfiguration {
			return raft.DecodeConfiguration(log.Data)
		}
	}
	if c.snapshot != nil {
		return c.snapshot.meta.Configuration
	}
	return raft.Configuration{}
}

// peers is what this node has found out about the others, beyond its log and its settings.
type peers struct {
	mu sync.Mutex
	// voters is what the best informed node last said, or nil.
	voters map[int32]Voter
	// failures counts the failed dials of each node, and so picks the address to try next.
	failures map[int32]int
}

func (p *peers) learn(voters map[int32]Voter) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(voters) > 0 {
		p.voters = voters
	}
}

func (p *peers) learned() map[int32]Voter {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.voters
}

func (p *peers) pick(id int32, targets []Target) Target {
	p.mu.Lock()
	defer p.mu.Unlock()
	return targets[p.failures[id]%len(targets)]
}

func (p *peers) failed(id int32) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failures[id]++
}

// logged is the voters by this node's log.
func (q *Quorum) logged() map[int32]Voter {
	if r := q.started.Load(); r != nil {
		return q.registered.locate(votersOf(r.GetConfiguration().Configuration()), q.Image())
	}
	return q.registered.locate(votersOf(q.opts.Store.held.Load().nodes()), q.Image())
}

// voters is the voters by the log or, while that is missing or on its way, by what other nodes or else the settings say.
func (q *Quorum) voters() map[int32]Voter {
	voters := q.logged()
	if learned := q.peers.learned(); learned != nil && (len(voters) == 0 || q.Recovering()) {
		return learned
	}
	if len(voters) == 0 {
		for id := range q.opts.Voters {
			voters[id] = Voter{}
		}
	}
	return voters
}

// Voters lists the voters in order.
func (q *Quorum) Voters() []int32 { return slices.Sorted(maps.Keys(q.voters())) }

// Alone reports whether this node is the only voter.
func (q *Quorum) Alone() bool { return !q.Recovering() && onlyVoter(q.logged(), q.opts.NodeID) }

func onlyVoter[V any](voters map[int32]V, id int32) bool {
	_, votes := voters[id]
	return votes && len(voters) == 1
}

func sameIDs(a, b map[int32]Voter) bool {
	return maps.EqualFunc(a, b, func(Voter, Voter) bool { return true })
}

func majority(voters int) int { return voters/2 + 1 }

// Seeds lists the other nodes' controller listeners that the settings name.
func (o Options) Seeds() []string {
	seeds := slices.Clone(o.Bootstrap)
	for id, address := range o.Voters {
		if id != o.NodeID {
			seeds = append(seeds, address)
		}
	}
	slices.Sort(seeds)
	return slices.Compact(seeds)
}

// A Target is one place where a node may be.
type Target struct {
	Node    int32
	Address string
	// Controller is set if Address is a controller listener, and not an inter-broker one.
	Controller bool
	// Directory, unless empty, must be one of the node's. It keeps a former holder of the id from standing in.
	Directory string
}

// voterTargets lists where a voter may be, the likeliest place first.
func (q *Quorum) voterTargets(id int32, voters map[int32]Voter) (targets []Target) {
	add := func(address, directory string) {
		if address != "" && !slices.ContainsFunc(targets, func(t Target) bool { return t.Address == address }) {
			targets = append(targets, Target{Node: id, Address: address, Controller: true, Directory: directory})
		}
	}
	// The log's addresses are those of the original if this is a copy of a cluster, started somewhere else.
	if address := q.opts.Voters[id]; address != "" && q.moved {
		add(address, "")
		return targets
	}
	v := voters[id]
	add(v.Address, "")
	add(q.peers.learned()[id].Address, v.Directory)
	add(q.opts.Voters[id], v.Directory)
	taken := map[string]bool{}
	for _, other := range voters {
		taken[other.Address] = true
	}
	for _, address := range q.opts.Bootstrap {
		if !taken[address] {
			add(address, v.Directory)
		}
	}
	return targets
}

// targets lists where a node may be. One that does not vote is where it has registered.
func (q *Quorum) targets(id int32) []Target {
	voters := q.voters()
	var targets []Target
	_, votes := voters[id]
	if votes {
		targets = q.voterTargets(id, voters)
	}
	switch b := q.Image().Brokers[id]; {
	case b == nil:
	case b.ControllerAddress == "" && voters[id].Address == "" && len(targets) > 0: // A voter that registered under format version 1.
	case b.ControllerAddress == "":
		targets = append(targets, Target{Node: id, Address: b.PeerAddress})
		if !votes && q.opts.Voters[id] != "" { // Such a voter, since removed.
			targets = append(targets, Target{Node: id, Address: q.opts.Voters[id], Controller: true})
		}
	case !votes || b.ControllerAddress != voters[id].Address:
		targets = append(targets, Target{Node: id, Address: b.ControllerAddress, Controller: true})
	}
	return targets
}

// Addresses lists the controller listeners at which a voter may be, the likeliest first.
func (q *Quorum) Addresses(id int32) (addresses []string) {
	for _, t := range q.voterTargets(id, q.voters()) {
		addresses = append(addresses, t.Address)
	}
	return addresses
}

// Others lists, in order, every other controller listener at which the controller may be.
func (q *Quorum) Others() []string {
	addresses := q.opts.Seeds()
	for id := range q.voters() {
		if id != q.opts.NodeID {
			addresses = append(addresses, q.Addresses(id)...)
		}
	}
	for id, v := range q.peers.learned() {
		if id != q.opts.NodeID && v.Address != "" && !q.moved {
			addresses = append(addresses, v.Address)
		}
	}
	slices.Sort(addresses)
	return slices.Compact(addresses)
}

// Reachable is the voters, each with the likeliest address that this node knows for it.
func (q *Quorum) Reachable() map[int32]Voter {
	voters := maps.Clone(q.voters())
	for id, v := range voters {
		v.Address = cmp.Or(v.Address, q.opts.Voters[id])
		voters[id] = v
	}
	return voters
}
