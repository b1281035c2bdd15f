package node

// This file gathers what the controller needs to elect a leader where no running replica is known to be whole.

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/protocol"
)

const (
	// electionPause spaces the searches for partitions that need a leader, and electionRetry the attempts for one.
	electionPause = 100 * time.Millisecond
	electionRetry = time.Second
	// logsPerCall bounds the partitions that one call asks about.
	logsPerCall = 10_000
)

// reportLogsCall asks a broker about its logs. The answer has nil for each that it cannot yet describe.
var reportLogsCall = Call[[]metadata.Leadership, []*metadata.LogReport]{Key: protocol.CallReportLogs, Name: "ReportLogs"}

func (n *Node) serveReportLogs(_ context.Context, asked []metadata.Leadership) ([]*metadata.LogReport, error) {
	reports := make([]*metadata.LogReport, len(asked))
	for i, in := range asked {
		reports[i] = n.replicas.Report(in)
	}
	return reports, nil
}

// AttachLogs gives each of some unclean elections the reports of its partition's replicas, so that the best one wins.
func (n *Node) AttachLogs(ctx context.Context, elections []*metadata.Elect) {
	ids := make([]metadata.PartitionID, len(elections))
	for i, e := range elections {
		ids[i] = e.PartitionID
	}
	for i, logs := range n.reportLogs(ctx, n.Image(), ids) {
		elections[i].Logs = logs
	}
}

// reportLogs asks the running replicas of some partitions about their logs, and returns the answers for each partition.
func (n *Node) reportLogs(ctx context.Context, image *metadata.Image, ids []metadata.PartitionID) [][]metadata.LogReport {
	logs := make([][]metadata.LogReport, len(ids))
	if image.Format < metadata.FormatEligibleReplicas {
		return logs
	}
	asked := make([]metadata.Leadership, len(ids))
	held := map[int32][]int{} // By broker, indexes into ids.
	for i, id := range ids {
		t, p, err := image.Partition(id.Topic, id.Index)
		if err != nil {
			continue
		}
		id.LocalID = t.LocalID
		asked[i] = metadata.Leadership{PartitionID: id, LeaderEpoch: p.LeaderEpoch}
		for _, broker := range p.Replicas {
			held[broker] = append(held[broker], i)
		}
	}
	var mu sync.Mutex
	var wg sync.WaitGroup
	for broker, indexes := range held {
		wg.Go(func() {
			for chunk := range slices.Chunk(indexes, logsPerCall) {
				var request []metadata.Leadership
				for _, i := range chunk {
					request = append(request, asked[i])
				}
				reports, err := reportLogsCall.Send(ctx, n, broker, request)
				if err != nil || len(reports) != len(chunk) {
					return // The controller knows whether it can do without this broker's answer.
				}
				mu.Lock()
				for j, report := range reports {
					if report != nil {
						logs[chunk[j]] = append(logs[chunk[j]], *report)
					}
				}
				mu.Unlock()
			}
		})
	}
	wg.Wait()
	return logs
}

// runElections does its work while this node is the controller.
func (n *Node) runElections(ctx context.Context) {
	registered := map[int32]registration{}
	for ctx.Err() == nil {
		image, newer := n.Watch()
		for id, b := range image.Brokers {
			if registered[id].epoch != b.Epoch {
				registered[id] = registration{b.Epoch, time.Now()}
			}
		}
		var retry <-chan time.Time
		if image.Controller == n.ID() && image.Format >= metadata.FormatEligibleReplicas {
			if ids := n.leaderless(image); len(ids) > 0 {
				n.electByLogs(ctx, image, ids, registered)
				retry = time.After(electionRetry)
			}
		}
		select {
		case <-newer:
		case <-retry:
		case <-ctx.Done():
		}
		sleep.For(ctx, electionPause)
	}
}

// A registration is one start of a broker, and when this node learned of it.
type registration struct {
	epoch int64
	seen  time.Time
}

// leaderless lists the partitions that a comparison of logs might give a leader.
func (n *Node) leaderless(image *metadata.Image) []metadata.PartitionID {
	var ids []metadata.PartitionID
	for _, t := range image.Topics {
		unclean := sync.OnceValue(func() bool { return n.allowsUnclean(image, t) })
		for i, p := range t.Partitions {
			if p.Leader != metadata.NoLeader && (!slices.Contains(p.Offline, p.Leader) || !unclean()) {
				continue
			}
			if slices.ContainsFunc(p.Replicas, func(id int32) bool { return id != p.Leader && image.Brokers[id].Serving() }) {
				ids = append(ids, metadata.PartitionID{Topic: t.Name, LocalID: t.LocalID, Index: int32(i)})
			}
		}
	}
	return ids
}

func (n *Node) allowsUnclean(image *metadata.Image, t *metadata.Topic) bool {
	return n.TopicConfig(image, t).UncleanElection
}

func (n *Node) electByLogs(ctx context.Context, image *metadata.Image, ids []metadata.PartitionID, registered map[int32]registration) {
	ctx, cancel := n.RequestContext(ctx)
	defer cancel()
	session := n.config.Controller.SessionTimeout
	justStarted := func(r metadata.LogReport) bool { return time.Since(registered[r.Broker].seen) < session }
	var changes []metadata.Change
	for i, logs := range n.reportLogs(ctx, image, ids) {
		epoch := image.Topics[ids[i].Topic].Partitions[ids[i].Index].LeaderEpoch
		changes = append(changes, metadata.Change{ElectByLogs: &metadata.ElectByLogs{
			Leadership: metadata.Leadership{PartitionID: ids[i], LeaderEpoch: epoch},
			Logs:       logs,
			Waited:     !slices.ContainsFunc(logs, justStarted),
		}})
	}
	n.client.Change(ctx, changes...) // A partition that is refused stays offline, which shows, and is tried again.
}
