package node

// This file is the traffic between replicas about damage: asking them to check their logs, and for what one has lost.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kmirror/kmirror/broker/internal/replica"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/internal/sleep"
	"github.com/kmirror/kmirror/protocol"
)

// mendInterval spaces the attempts to mend damaged logs.
const mendInterval = time.Second

var (
	readCopyCall  = Call[replica.CopyRequest, []byte]{Key: protocol.CallReadCopy, Name: "ReadCopy"}
	checkLogsCall = Call[[]replica.Range, []*Failure]{Key: protocol.CallCheckLogs, Name: "CheckLogs"}
)

func (n *Node) serveReadCopy(_ context.Context, req replica.CopyRequest) ([]byte, error) {
	return n.replicas.ReadCopy(req)
}

func (n *Node) runMending(ctx context.Context) {
	for sleep.For(ctx, mendInterval) {
		n.replicas.Mend(ctx, func(ctx context.Context, broker int32, req replica.CopyRequest) ([]byte, error) {
			return readCopyCall.Send(ctx, n, broker, req)
		})
	}
}

func (n *Node) serveCheckLogs(ctx context.Context, ranges []replica.Range) ([]*Failure, error) {
	failures := make([]*Failure, len(ranges))
	for i, r := range ranges {
		failures[i] = FailureOf(n.replicas.Check(ctx, r))
	}
	return failures, ctx.Err()
}

// A ReplicaFault says why one replica of a partition is not known to be sound.
type ReplicaFault struct {
	Partition metadata.PartitionID
	Broker    int32
	Err       error
}

// CheckReplicas has each running replica read its own batches in some ranges. It returns, by broker, those that are
// damaged or offline or did not answer.
func (n *Node) CheckReplicas(ctx context.Context, ranges []replica.Range) []ReplicaFault {
	image := n.Image()
	if image.Format < metadata.FormatEligibleReplicas {
		return nil // Some brokers cannot be asked until the upgrade is complete.
	}
	held := map[int32][]replica.Range{}
	for _, r := range ranges {
		_, p, _ := image.Partition(r.Partition.Topic, r.Partition.Index) // One that has been deleted has no replicas.
		for _, broker := range p.Replicas {
			if image.Brokers[broker].Serving() {
				held[broker] = append(held[broker], r)
			}
		}
	}
	var faults []ReplicaFault
	var mu sync.Mutex
	var wg sync.WaitGroup
	for broker, asked := range held {
		wg.Go(func() {
			failures, err := checkLogsCall.Send(ctx, n, broker, asked)
			mu.Lock()
			defer mu.Unlock()
			for i, r := range asked {
				if err != nil {
					faults = append(faults, ReplicaFault{r.Partition, broker, fmt.Errorf("it could not be asked to check its log: %w", err)})
				} else if i < len(failures) && failures[i] != nil {
					faults = append(faults, ReplicaFault{r.Partition, broker, failures[i].Err()})
				}
			}
		})
	}
	wg.Wait()
	slices.SortStableFunc(faults, func(a, b ReplicaFault) int { return cmp.Compare(a.Broker, b.Broker) })
	return faults
}
