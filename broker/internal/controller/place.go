package controller

import (
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// place assigns replicas to the partitions from first up to count. Leaders take turns, starting where seed
// says. A partition's replicas go to running brokers before stopped ones, and within that to as many racks
// as there are. Stopped brokers count, so that a cluster that has lost one can still create topics.
func place(image *metadata.Image, seed uint64, first, count, replicas int) ([][]int32, error) {
	if replicas < 1 || replicas > len(image.Brokers) {
		return nil, protocol.Errorf(kerr.InvalidReplicationFactor,
			"a replication factor of %d cannot be met: it must be from 1 to the %d registered broker(s)", replicas, len(image.Brokers))
	}
	running := alternateRacks(image, true)
	stopped := alternateRacks(image, false)
	if len(running) == 0 {
		return nil, protocol.Errorf(kerr.InvalidReplicationFactor, "no broker is running")
	}
	assignment := make([][]int32, 0, count-first)
	for partition := first; partition < count; partition++ {
		turn := int(seed%(1<<30)) + partition
		ring := rotated(running, turn)
		// Followers shift with each round, so that a dead leader's partitions spread over all the others.
		candidates := slices.Concat(ring[:1], rotated(ring[1:], turn/len(running)))
		chosen := pick(image, make([]int32, 0, replicas), candidates, replicas)
		assignment = append(assignment, pick(image, chosen, rotated(stopped, turn), replicas))
	}
	return assignment, nil
}

// pick extends chosen up to n, each time with the first candidate from a rack that has the fewest replicas.
func pick(image *metadata.Image, chosen, candidates []int32, n int) []int32 {
	sharing := func(id int32) (count int) {
		for _, other := range chosen {
			if image.Brokers[other].Rack == image.Brokers[id].Rack {
				count++
			}
		}
		return count
	}
	for len(chosen) < n && len(candidates) > 0 {
		best := slices.MinFunc(candidates, func(a, b int32) int { return sharing(a) - sharing(b) })
		chosen = append(chosen, best)
		candidates = metadata.Without(candidates, best)
	}
	return chosen
}

// alternateRacks lists the brokers that are, or are not, active, taking one from each rack in turn.
func alternateRacks(image *metadata.Image, active bool) []int32 {
	racks := map[string][]int32{}
	for _, id := range slices.Sorted(maps.Keys(image.Brokers)) {
		if b := image.Brokers[id]; (b.State == metadata.Active) == active {
			racks[b.Rack] = append(racks[b.Rack], id)
		}
	}
	var order []int32
	for len(racks) > 0 {
		for _, rack := range slices.Sorted(maps.Keys(racks)) {
			order = append(order, racks[rack][0])
			racks[rack] = racks[rack][1:]
			if len(racks[rack]) == 0 {
				delete(racks, rack)
			}
		}
	}
	return order
}

func rotated(ids []int32, by int) []int32 {
	if len(ids) == 0 {
		return nil
	}
	return slices.Concat(ids[by%len(ids):], ids[:by%len(ids)])
}
