package quorum

import (
	"bytes"
	"encoding/json"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// ErrLeftBehind is the code for a node whose cluster has been recovered without it. Such a node must stop.
var ErrLeftBehind = kerr.InvalidVoterKey

// A Lineage says which history a node's log is part of. Nodes of two lineages exchange nothing.
type Lineage struct {
	// ClusterID is empty until the node knows its cluster.
	ClusterID string
	Recovery  metadata.Recovery `json:",omitzero"`
	// NoLog is set if the node has none of the log, and so can take any recovery of its cluster.
	NoLog bool `json:",omitempty"`
}

// Lineage is this node's.
func (q *Quorum) Lineage() Lineage {
	l := q.opts.Store.held.Load().lineage()
	if q.opts.ClusterID != "" {
		l.ClusterID = q.opts.ClusterID
	} else if l.ClusterID == "" {
		l.ClusterID = q.Image().ClusterID
	}
	return l
}

// lineage goes by the snapshot, with which the log of a recovered cluster begins.
func (c *contents) lineage() Lineage {
	if c.snapshot == nil {
		return Lineage{NoLog: len(c.logs) == 0}
	}
	// The cluster's record follows the snapshot's head. A snapshot that does not parse stops the node when Raft restores it.
	lines := bytes.SplitN(c.snapshot.state, []byte("\n"), 3)
	var first metadata.Record
	if len(lines) < 2 || json.Unmarshal(lines[1], &first) != nil || first.Cluster == nil {
		return Lineage{}
	}
	return Lineage{ClusterID: first.Cluster.ClusterID, Recovery: first.Cluster.Recovery}
}

// Check refuses a caller of another lineage. The error is worded for the caller.
func (l Lineage) Check(caller Lineage) error {
	switch {
	case l.ClusterID != "" && caller.ClusterID != "" && l.ClusterID != caller.ClusterID:
		return protocol.Errorf(kerr.InconsistentClusterID,
			"the data in log.dirs belongs to cluster %s, but the controller's cluster is %s; check log.dirs, controller.quorum.voters "+
				"and controller.quorum.bootstrap.servers", caller.ClusterID, l.ClusterID)
	case l.NoLog || caller.NoLog || l.Recovery == caller.Recovery:
		return nil
	case l.Recovery.Count > caller.Recovery.Count:
		return protocol.Errorf(ErrLeftBehind, "the cluster was recovered on node %d without this node, which is refused; "+
			"its logs are kept as they are; to rejoin as a new node, start it with an empty log.dirs", l.Recovery.Node)
	}
	return protocol.Errorf(kerr.InconsistentClusterID, "the cluster was recovered on node %d without the node that was called",
		caller.Recovery.Node)
}
