package quorum

// This file follows, on the leader, how much of the log each node has.

import (
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// Progress is what a leader knows of one node's log.
type Progress struct {
	// EndOffset is the index of its last entry. That is also the number of entries, and so Kafka's exclusive end. It is -1 if unknown.
	EndOffset int64
	// LastContact is when it last accepted a request, and LastCaughtUp when it then held all that we did. Either may be zero.
	LastContact, LastCaughtUp time.Time

	term uint64
	// commit is the commit index that the node was last told.
	commit uint64
}

type progress struct {
	mu     sync.Mutex
	byNode map[int32]Progress
}

func (p *progress) of(id int32, term uint64) Progress {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.inTerm(id, term)
}

func (p *progress) inTerm(id int32, term uint64) Progress {
	if known := p.byNode[id]; known.term == term {
		return known
	}
	return Progress{EndOffset: -1, term: term}
}

// accepted notes that a node has taken a request while our log ends at lastIndex.
func (p *progress) accepted(id int32, req *raft.AppendEntriesRequest, lastIndex uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	known := p.inTerm(id, req.Term)
	known.LastContact = time.Now()
	if end := req.PrevLogEntry + uint64(len(req.Entries)); end > 0 { // A heartbeat says nothing of the log.
		known.EndOffset = int64(end)
		known.commit = req.LeaderCommitIndex
	}
	if known.EndOffset >= int64(lastIndex) {
		known.LastCaughtUp = known.LastContact
	}
	p.byNode[id] = known
}

// A Description is the quorum as its leader sees it.
type Description struct {
	Leader        int32
	Term          uint64
	HighWatermark int64
	Voters        map[int32]Voter
	// Progress has every node, whether it votes or not.
	Progress map[int32]Progress
}

// Describe is for the leader.
func (q *Quorum) Describe() Description {
	d := Description{
		Leader: q.opts.NodeID, Term: q.raft.CurrentTerm(), HighWatermark: int64(q.raft.CommitIndex()),
		Voters: q.Reachable(), Progress: map[int32]Progress{},
	}
	for _, s := range q.raft.GetConfiguration().Configuration().Servers {
		d.Progress[nodeID(s.ID)] = q.progress.of(nodeID(s.ID), d.Term)
	}
	now := time.Now()
	d.Progress[d.Leader] = Progress{EndOffset: int64(q.raft.LastIndex()), LastContact: now, LastCaughtUp: now}
	return d
}
