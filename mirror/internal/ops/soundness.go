package ops

// This file has what verify, promote and remove share in judging whether this cluster's own copy can be trusted.

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/mirror/internal/lifecycle"
	"github.com/kmirror/kmirror/mirror/internal/text"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// wholeLogs returns the ranges that cover every partition of t.
func wholeLogs(t *metadata.Topic) (ranges []broker.LogRange) {
	for i := range int32(len(t.Partitions)) {
		id := metadata.PartitionID{Topic: t.Name, LocalID: t.LocalID, Index: i}
		ranges = append(ranges, broker.LogRange{Partition: id, End: math.MaxInt64})
	}
	return ranges
}

// coordinatorLogs returns the ranges that cover the internal topics, on which a failover and its applications depend.
func coordinatorLogs(image *metadata.Image) (ranges []broker.LogRange) {
	for _, name := range slices.Sorted(maps.Keys(image.Topics)) {
		if t := image.Topics[name]; t.Internal {
			ranges = append(ranges, wholeLogs(t)...)
		}
	}
	return ranges
}

// findCause returns a partition's first cause whose kind is wanted.
func findCause(p mirrormsg.DescribedPartition, wanted func(kind string) bool) (mirrormsg.Cause, bool) {
	i := slices.IndexFunc(p.Causes, func(c mirrormsg.Cause) bool { return wanted(c.Kind) })
	if i < 0 {
		return mirrormsg.Cause{}, false
	}
	return p.Causes[i], true
}

// stopsPromotion reports whether a cause means that a cutover now could lose something, or would not finish.
func stopsPromotion(kind string) bool {
	others := []string{mirrormsg.CauseInDoubt, mirrormsg.CauseRepairing, mirrormsg.CauseDamaged, mirrormsg.CauseCannotFailOver}
	return lifecycle.NeedsRepair(kind) || slices.Contains(others, kind)
}

// failoverWarnings tells what a receipt's offsets do not, of partitions that have failed over or would.
func failoverWarnings(topics map[string][]mirrormsg.DescribedPartition) (warnings []string) {
	for _, w := range []struct{ kind, format string }{
		{mirrormsg.CauseDamaged, "some records of %s are damaged here and cannot be read, which KNOWN-LOST does not count"},
		{mirrormsg.CauseStale, "%s may have missed tombstones, so keys that the source had deleted may be there"},
		{mirrormsg.CauseInDoubt, "%s had yet to be compared with the source, so keys that the source had deleted may be there"},
		{mirrormsg.CauseDiffers, "%s had yet to be copied again, so it may lack records of the source's, or hold some that are gone there"},
		{mirrormsg.CauseHeadMissing, "the source held older records of %s than are here, which KNOWN-LOST does not count"},
		{mirrormsg.CauseUnaligned, "%s had not been aligned with the source since --add, so the records after the last mirrored offset " +
			"may have been written here, as in a drill, and compaction may have dropped the source's records for them"},
		{mirrormsg.CauseReplicas, "replicas of %s are offline or out of sync, so writes with acks=all may be refused"},
	} {
		var names []string
		for _, topic := range slices.Sorted(maps.Keys(topics)) {
			for _, p := range topics[topic] {
				if _, found := findCause(p, func(kind string) bool { return kind == w.kind }); found {
					names = append(names, fmt.Sprint(topic, "-", p.Partition))
				}
			}
		}
		if len(names) > 0 {
			warnings = append(warnings, fmt.Sprintf(w.format, text.Some(names)))
		}
	}
	return warnings
}
