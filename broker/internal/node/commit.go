package node

import (
	"context"

	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

var commitLogsCall = Call[[]metadata.PartitionID, struct{}]{Key: protocol.CallCommitLogs, Name: "CommitLogs"}

// CommitLogs asks the leaders of those read-only partitions whose high watermarks wait below min.insync.replicas to commit
// what they hold. The caller learns of the outcome from the high watermarks.
func (n *Node) CommitLogs(ctx context.Context, partitions []metadata.PartitionID) {
	image := n.Image()
	byLeader := map[int32][]metadata.PartitionID{}
	for _, id := range partitions {
		if _, p, err := image.Partition(id.Topic, id.Index); err == nil && p.Committed != nil {
			byLeader[p.Leader] = append(byLeader[p.Leader], id)
		}
	}
	for leader, ids := range byLeader {
		_, _ = commitLogsCall.Send(ctx, n, leader, ids)
	}
}

func (n *Node) serveCommitLogs(_ context.Context, partitions []metadata.PartitionID) (struct{}, error) {
	for _, id := range partitions {
		if lead, err := n.replicas.Lead(id.Topic, id.Index, replica.AnyEpoch); err == nil && lead.ID() == id && lead.ReadOnly() {
			lead.CommitSoon()
		}
	}
	return struct{}{}, nil
}
