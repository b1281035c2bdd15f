package group

import (
	"cmp"
	"maps"
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
	"github.com/kmirror/kmirror/protocol"
)

// A subscriber is one member as an assignor sees it.
type subscriber struct {
	topics []*metadata.Topic
	had    partitionSet // Its last target.
}

// A topicSubscribers is a topic and its subscribers, as ascending indexes.
type topicSubscribers struct {
	*metadata.Topic
	members []int
}

// assign returns each subscriber's target. The result depends only on the arguments and their order.
func assign(assignor string, subscribers []subscriber) []partitionSet {
	byID := map[protocol.UUID]*topicSubscribers{}
	targets := make([]partitionSet, len(subscribers))
	for i, sub := range subscribers {
		targets[i] = partitionSet{}
		for _, t := range sub.topics {
			if byID[t.ID] == nil {
				byID[t.ID] = &topicSubscribers{Topic: t}
			}
			byID[t.ID].members = append(byID[t.ID].members, i)
		}
	}
	// The topics that fewest can take come first, while those few still have room.
	topics := slices.SortedFunc(maps.Values(byID), func(a, b *topicSubscribers) int {
		return cmp.Or(cmp.Compare(len(a.members), len(b.members)), cmp.Compare(a.Name, b.Name))
	})
	switch assignor {
	case "range":
		assignRanges(topics, targets)
	case "simple":
		assignShared(topics, targets)
	default:
		u := uniform{topics: byID, held: make([][]topicPartition, len(subscribers))}
		u.place(topics, u.keep(subscribers))
		u.balance()
		for i, held := range u.held {
			for _, p := range held {
				targets[i][p] = 0
			}
		}
	}
	return targets
}

// assignRanges gives each subscriber a run of each topic, so that topics of equal size stay co-partitioned.
func assignRanges(topics []*topicSubscribers, targets []partitionSet) {
	for _, t := range topics {
		each := len(t.Partitions) / len(t.members)
		extra := len(t.Partitions) % len(t.members)
		next := int32(0)
		for rank, i := range t.members {
			n := each
			if rank < extra {
				n++
			}
			for range n {
				targets[i][topicPartition{t.ID, next}] = 0
				next++
			}
		}
	}
}

// assignShared gives every partition a subscriber and every subscriber a partition of each of its topics.
func assignShared(topics []*topicSubscribers, targets []partitionSet) {
	turn := 0 // Carried from topic to topic, so that the odd partitions do not all land on the first members.
	for _, t := range topics {
		for n := range max(len(t.Partitions), len(t.members)) {
			targets[t.members[turn%len(t.members)]][topicPartition{t.ID, int32(n % len(t.Partitions))}] = 0
			turn++
		}
	}
}

// uniform spreads partitions as evenly as subscriptions allow, and moves few of them.
type uniform struct {
	topics map[protocol.UUID]*topicSubscribers
	held   [][]topicPartition
}

func (u *uniform) mayTake(member int, p topicPartition) bool {
	t := u.topics[p.topic]
	if t == nil || int(p.index) >= len(t.Partitions) {
		return false
	}
	_, subscribed := slices.BinarySearch(t.members, member)
	return subscribed
}

func (u *uniform) byLoad(a, b int) int { return cmp.Compare(len(u.held[a]), len(u.held[b])) }

// keep leaves partitions where they were, and returns those.
func (u *uniform) keep(subscribers []subscriber) map[topicPartition]bool {
	kept := map[topicPartition]bool{}
	for i, sub := range subscribers {
		for _, p := range sub.had.sorted() {
			if !kept[p] && u.mayTake(i, p) {
				u.held[i] = append(u.held[i], p)
				kept[p] = true
			}
		}
	}
	return kept
}

// place gives each of the other partitions to the subscriber that has least.
func (u *uniform) place(topics []*topicSubscribers, kept map[topicPartition]bool) {
	for _, t := range topics {
		for index := range int32(len(t.Partitions)) {
			if p := (topicPartition{t.ID, index}); !kept[p] {
				i := slices.MinFunc(t.members, u.byLoad)
				u.held[i] = append(u.held[i], p)
			}
		}
	}
}

// balance moves partitions until none could go to a member that has two fewer. Each move
// lowers the sum of the squares of the loads, so it ends.
func (u *uniform) balance() {
	for moved := true; moved; {
		moved = false
		givers := make([]int, len(u.held))
		for i := range givers {
			givers[i] = i
		}
		for len(givers) > 0 {
			from := slices.MaxFunc(givers, u.byLoad)
			if !slices.ContainsFunc(u.held, func(held []topicPartition) bool { return len(held)+1 < len(u.held[from]) }) {
				break
			}
			if u.shed(from) {
				moved = true
			} else {
				givers = slices.DeleteFunc(givers, func(i int) bool { return i == from })
			}
		}
	}
}

// shed moves one partition from a member to the least loaded that can take one, if that evens them out.
func (u *uniform) shed(from int) bool {
	held := u.held[from]
	to := from
	index := -1
	seen := map[protocol.UUID]bool{}
	for n, p := range slices.Backward(held) { // The last are those that it did not have before.
		if !seen[p.topic] {
			seen[p.topic] = true
			if i := slices.MinFunc(u.topics[p.topic].members, u.byLoad); u.byLoad(i, to) < 0 {
				to = i
				index = n
			}
		}
	}
	if len(u.held[to])+1 >= len(held) {
		return false
	}
	u.held[to] = append(u.held[to], held[index])
	u.held[from] = slices.Delete(held, index, index+1)
	return true
}
