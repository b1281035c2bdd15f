package cluster

// This file has the call with which a swap makes sure of the logs on either side.

import (
	"context"
	"errors"
	"fmt"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

var stillCall = broker.Call[stillQuery, []stillLog]{Key: protocol.CallStillLogs, Name: "StillLogs"}

// A stillQuery asks a broker about those partitions of Topics that it leads.
type stillQuery struct {
	Topics []string
	// Copies says that they are a mirror's, and are to be synced to disk. Otherwise they must be closed.
	Copies bool
}

// A stillLog ends at End for good, unless there is an Obstacle.
type stillLog struct {
	Partition PartitionName
	End       int64
	Obstacle  string `json:",omitempty"`
}

// StillAPI serves the call StillLogs.
func StillAPI(host *broker.Host) protocol.API {
	return stillCall.API(host, func(ctx context.Context, q stillQuery) (logs []stillLog, _ error) {
		if err := host.CatchUp(ctx); err != nil { // A leader that has been deposed must not answer.
			return nil, err
		}
		for _, name := range q.Topics {
			t := host.Image().Topics[name]
			for i := 0; t != nil && i < len(t.Partitions); i++ {
				if lead, err := host.Lead(name, int32(i)); err == nil {
					logs = append(logs, inspectLog(lead, q.Copies))
				}
			}
		}
		if q.Copies {
			return logs, host.SyncAll()
		}
		return logs, nil
	})
}

func inspectLog(lead *broker.Lead, isCopy bool) stillLog {
	offsets := lead.Offsets()
	var err error
	if !isCopy {
		offsets, err = lead.ClosedOffsets()
	}
	log := stillLog{Partition: PartitionName{Topic: lead.ID().Topic, Index: lead.ID().Index}, End: offsets.End}
	switch {
	case err != nil:
		log.Obstacle = err.Error()
	case offsets.HighWatermark < offsets.End:
		log.Obstacle = fmt.Sprintf("it is replicated up to offset %d of %d", offsets.HighWatermark, offsets.End)
	case offsets.LastStable < offsets.End:
		log.Obstacle = "it has an open transaction"
	}
	return log
}

// ClosedEnds returns the end of each partition, by topic, if all are closed, replicated and without open transactions.
// They then cannot grow while they stay closed.
func (c *Client) ClosedEnds(ctx context.Context, topics []*metadata.Topic) (map[string][]int64, error) {
	return c.stillEnds(ctx, topics, false)
}

// DurableEnds is ClosedEnds for a mirror's copies, which it has their leaders sync to disk.
func (c *Client) DurableEnds(ctx context.Context, topics []*metadata.Topic) (map[string][]int64, error) {
	return c.stillEnds(ctx, topics, true)
}

func (c *Client) stillEnds(ctx context.Context, topics []*metadata.Topic, copies bool) (map[string][]int64, error) {
	query := stillQuery{Copies: copies}
	leaders := brokerSet{}
	for _, t := range topics {
		query.Topics = append(query.Topics, t.Name)
		leaders.addLeaders(t)
	}
	logs := map[PartitionName]stillLog{}
	var failures []error
	ask := func(broker int32) ([]stillLog, error) { return stillCall.Send(ctx, c.host, broker, query) }
	askAll(leaders, ask, func(broker int32, answer []stillLog, err error) {
		if err != nil {
			failures = append(failures, fmt.Errorf("broker %d does not answer: %w", broker, err))
			return
		}
		for _, log := range answer {
			logs[log.Partition] = log
		}
	})
	if len(failures) > 0 {
		return nil, errors.Join(failures...)
	}
	ends := map[string][]int64{}
	for _, t := range topics {
		for i := range int32(len(t.Partitions)) {
			log, answered := logs[PartitionName{Topic: t.Name, Index: i}]
			if !answered {
				return nil, fmt.Errorf("%s-%d has no leader", t.Name, i)
			}
			if log.Obstacle != "" {
				return nil, fmt.Errorf("%s-%d: %s", t.Name, i, log.Obstacle)
			}
			ends[t.Name] = append(ends[t.Name], log.End)
		}
	}
	return ends, nil
}
