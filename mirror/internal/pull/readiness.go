package pull

// This file finds what, in this cluster, would stop a failover or leave a partition of little use after one.

import (
	"fmt"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/intent"
	"github.com/kmirror/kmirror/mirror/internal/state"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// failoverCauses returns what stands in the way of a failover of t on this broker.
func (e *Engine) failoverCauses(t *intent.Topic) (causes []mirrormsg.Cause) {
	add := func(format string, args ...any) {
		causes = append(causes, mirrormsg.Cause{Kind: mirrormsg.CauseCannotFailOver, Message: fmt.Sprintf(format, args...)})
	}
	if err := e.host.Ready(); err != nil {
		add("broker %d could not fail over now: %v; check the voters and their disks", e.host.ID(), err)
	}
	image := e.host.Image()
	if shards := image.Topics[state.Topic]; shards != nil {
		index := state.ShardOf(t.StateKey(), len(shards.Partitions))
		if why := whyUnavailable(shards.Partitions[index]); why != "" {
			add("a failover must write to %s-%d, %s", state.Topic, index, why)
		}
		plans := state.ShardOfPlan(t.Entry.Mirror, len(shards.Partitions))
		if why := whyUnavailable(shards.Partitions[plans]); why != "" && plans != index {
			add("a failover that keeps transactions whole must read %s-%d, %s", state.Topic, plans, why)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(coordinatorTopics)) {
		if shards := image.Topics[name]; shards != nil {
			index := slices.IndexFunc(shards.Partitions, func(p metadata.Partition) bool { return whyUnavailable(p) != "" })
			if index >= 0 {
				add("after a failover, %s need %s-%d, %s", coordinatorTopics[name], name, index, whyUnavailable(shards.Partitions[index]))
			}
		}
	}
	return causes
}

// coordinatorTopics names those who need each.
var coordinatorTopics = map[string]string{"__consumer_offsets": "groups", "__transaction_state": "transactional producers"}

// whyUnavailable completes a sentence that names a coordinator's partition, or is empty if that has a sound leader.
func whyUnavailable(p metadata.Partition) string {
	const advice = "; that broker's log says whether it is damaged or its disk is full, and docs/storage.md what to do"
	switch {
	case p.Leader == metadata.NoLeader && len(p.Offline) == 0:
		return "which has no leader; start a broker that holds it"
	case p.Leader == metadata.NoLeader:
		return fmt.Sprintf("whose log is offline on broker %d%s", p.Offline[0], advice)
	case slices.Contains(p.Offline, p.Leader):
		return fmt.Sprintf("whose log is offline on broker %d%s", p.Leader, advice)
	}
	return ""
}

// replicaCauses returns what is wrong with the followers of a partition.
func replicaCauses(p metadata.Partition, minISR int) (causes []mirrormsg.Cause) {
	add := func(format string, args ...any) {
		causes = append(causes, mirrormsg.Cause{Kind: mirrormsg.CauseReplicas, Message: fmt.Sprintf(format, args...)})
	}
	if offline := metadata.Without(p.Offline, p.Leader); len(offline) > 0 {
		add("the replicas on brokers %v are offline; those brokers' logs say whether they are damaged or their disks are full", offline)
	}
	if len(p.Fallback) > 0 {
		const format = "the replicas on brokers %v are still fetching the new copy, and keep the old one meanwhile; " +
			"if that lasts, their logs say why"
		causes = append(causes, mirrormsg.Cause{Kind: mirrormsg.CauseRepairing, Message: fmt.Sprintf(format, p.Fallback)})
	}
	if need := min(minISR, len(p.Replicas)); len(p.ISR) < need {
		const format = "%d replica(s) are in sync, and min.insync.replicas is %d, so consumers see nothing new and after a failover " +
			"writes with acks=all are refused; bring the others back"
		add(format, len(p.ISR), need)
	}
	return causes
}
